"""What a camera would see of a map's own imagery, degraded as another date and sensor would be."""

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.maps.backdrop import draw_backdrop
from agcosplace_ros.maps.store import Map

RAY_STEP_PX = 16
MAX_RANGE_HEIGHTS = 6.0
"""Ground beyond a dip of about 10 degrees is too foreshortened to match."""
MAX_BACKDROP_PX = 1400
UNMAPPED_GREY = 128
BLUR_PX, NOISE_GREY_LEVELS, GAMMA, CHANNEL_GAINS = 1.2, 5.0, 0.85, (1.06, 1.0, 0.92)
"""Assumed. Without them, JPEG blocks and faint ripples in the map would match themselves."""


def render_view(
    site: Map, lens: Lens, position_m: Array, R_map_from_camera: Array, height_agl_m: float
) -> tuple[Array, float]:
    """Return the RGB image, and the fraction of its ground that the map has imagery for."""
    size_px = np.array([lens.width_px, lens.height_px])
    columns, rows = size_px // RAY_STEP_PX
    cells = np.mgrid[:rows, :columns][::-1].reshape(2, -1).T
    rays = lens.unproject_pixels((cells + 0.5) * size_px / (columns, rows) - 0.5)
    directions = np.column_stack([rays, np.ones(len(rays))]) @ R_map_from_camera.T
    points_m = site.terrain.intersect_rays(position_m, directions)[:, :2]
    is_ground = np.linalg.norm(points_m - position_m[:2], axis=1) < MAX_RANGE_HEIGHTS * height_agl_m
    image = np.full((lens.height_px, lens.width_px, 3), UNMAPPED_GREY, np.uint8)
    if not is_ground.any():
        return image, 0.0

    pad_m = 0.1 * height_agl_m
    west_m, south_m = points_m[is_ground].min(axis=0) - pad_m
    east_m, north_m = points_m[is_ground].max(axis=0) + pad_m
    span_m = max(east_m - west_m, north_m - south_m)
    pixel_m = max(height_agl_m / lens.fx_px, span_m / MAX_BACKDROP_PX)
    pixels, valid = draw_backdrop(site, (west_m, south_m, east_m, north_m), pixel_m)
    sources_px = (points_m - (west_m, north_m)) * (1, -1) / pixel_m - 0.5
    sources_px[~is_ground] = -1e6
    grid = cv2.resize(sources_px.reshape(rows, columns, 2).astype(np.float32), size_px.tolist())
    is_mapped = cv2.remap(valid.astype(np.uint8), grid, None, cv2.INTER_NEAREST) > 0
    image[is_mapped] = cv2.remap(pixels, grid, None, cv2.INTER_LINEAR)[is_mapped]
    return _degrade_image(image), min(float(is_mapped.mean() / is_ground.mean()), 1.0)


def _degrade_image(image: Array) -> Array:
    blurred: Array = cv2.GaussianBlur(image, (0, 0), BLUR_PX)
    noise: Array = np.random.default_rng(0).normal(0, NOISE_GREY_LEVELS, (*image.shape[:2], 1))
    degraded: Array = 255 * (blurred / 255) ** GAMMA * CHANNEL_GAINS + noise
    return degraded.clip(0, 255).astype(np.uint8)
