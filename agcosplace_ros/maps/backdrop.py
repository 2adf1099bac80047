"""A north-up image of a map's imagery, for reports."""

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.pyramid import make_utm_from_pixels
from agcosplace_ros.maps.store import Map


def draw_backdrop(
    site: Map, bounds_m: tuple[float, float, float, float], pixel_m: float
) -> tuple[Array, Array]:
    """Return RGB pixels within (west, south, east, north), and the mask of those with imagery."""
    west, south, east, north = bounds_m
    width, height = max(round((east - west) / pixel_m), 1), max(round((north - south) / pixel_m), 1)
    canvas = np.zeros((height, width, 4), np.uint8)
    for layer in site.layers:
        layer.draw_imagery(canvas, make_utm_from_pixels(pixel_m, west / pixel_m, -north / pixel_m))
    valid = canvas[..., 3] > 127
    return canvas[..., :3] * valid[..., None], valid
