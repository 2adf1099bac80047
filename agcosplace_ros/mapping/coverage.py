"""An image of where a map will give fixes.

Each view's own image is rotated, blurred and given noise, and then localized. Ground that fails
this easy test will fail in flight. Passing it says nothing of how the ground has changed since.
"""

import math
from collections import Counter
from enum import Enum
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from agcosplace_ros.core.files import write_atomically
from agcosplace_ros.core.geo import Array, apply_homography
from agcosplace_ros.core.records import FixKind, Frame, Reason
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.maps.backdrop import draw_backdrop
from agcosplace_ros.maps.pyramid import make_utm_from_pixels
from agcosplace_ros.maps.store import Map

MAX_PROBE_COUNT = 500
"""Bounds the run to about a minute."""
IMAGE_SIDE_PX = 1400
LEGEND_PX = 44
NOISE_GREY_LEVELS = 4.0
"""Assumed sensor noise of a small camera in daylight."""
WIDE_SIGMA_FRACTION = 0.5
"""Of `max_sigma_m`. A real frame is less certain than a probe, so little margin is left."""
MIN_TEXTURE = 0.05
"""Assumed: water and snow are below it, and bare fields mostly above."""
TEXTURE_CELL_PX = 20
WHITE = (255, 255, 255)


class Outcome(Enum):
    GOOD = "gives a fix", (90, 230, 130)
    UNCERTAIN = "wide sigma", (220, 120, 255)
    PLACE_ONLY = "place fix only", (90, 170, 255)
    REPETITIVE = "repetitive", (255, 190, 40)
    BARE = "too bare", (255, 60, 60)


def write_coverage(localizer: Localizer, path: Path) -> str:
    """Write the coverage image to `path`, and return a one-line summary."""
    views = tqdm(_select_probe_views(localizer.map), "coverage", leave=False, disable=None)
    outcomes = {view: probe_view(localizer, view) for view in views}
    image = cv2.cvtColor(_draw_coverage(localizer.map, outcomes), cv2.COLOR_RGB2BGR)
    write_atomically(path, cv2.imencode(".png", image)[1].tobytes())
    counts = Counter(outcomes.values())
    totals = "; ".join(f"{kind.value[0]}: {counts[kind]}" for kind in Outcome if counts[kind])
    return f"Drew {path} from {len(outcomes)} views ({totals})."


def probe_view(localizer: Localizer, view: int) -> Outcome:
    site = localizer.map
    # Water matches a copy of its own ripples, and no real frame.
    if view in site.ortho and site.ortho.get_texture(site.views.position_m[view]) < MIN_TEXTURE:
        return Outcome.BARE
    image = cv2.GaussianBlur(np.rot90(site.read_view_image(view)).astype(np.float32), (0, 0), 0.6)
    noise = np.random.default_rng(view).normal(0, NOISE_GREY_LEVELS, image.shape)
    result = localizer.process(Frame((image + noise).clip(0, 255).astype(np.uint8)))
    if result.reason is Reason.TOO_UNCERTAIN:
        return Outcome.UNCERTAIN
    if result.fix is None or result.match is None:
        return Outcome.REPETITIVE if result.reason is Reason.AMBIGUOUS else Outcome.BARE
    pair = [view, result.match.view]
    if math.dist(*site.views.footprint_centre_m[pair]) > site.views.footprint_side_m[pair].max():
        return Outcome.REPETITIVE
    if result.fix.kind is FixKind.PLACE:
        return Outcome.PLACE_ONLY
    is_wide = result.fix.sigma_m > WIDE_SIGMA_FRACTION * localizer.settings.max_sigma_m
    return Outcome.UNCERTAIN if is_wide else Outcome.GOOD


def _select_probe_views(site: Map) -> list[int]:
    """Return views that cover every layer, subsampled evenly to `MAX_PROBE_COUNT`."""
    views = np.sort(np.concatenate([layer.select_covering_views() for layer in site.layers]))
    return views[:: len(views) // MAX_PROBE_COUNT + 1].tolist()


def _compute_outline_m(site: Map, view: int) -> Array:
    outline_m = site.get_layer(view).read_outline_m(view)
    if view in site.photos:
        return outline_m
    # Covering tiles are 128 of their 176 pixels apart: shrink them so that they abut.
    return outline_m - (outline_m - outline_m.mean(axis=0)) * 3 / 11


def _draw_coverage(site: Map, outcomes: dict[int, Outcome]) -> Array:
    west, south, east, north = site.bounds_m
    side_m = 1.1 * max(east - west, north - south)
    west, east = (west + east - side_m) / 2, (west + east + side_m) / 2
    south, north, pixel_m = south - side_m / 22, north + side_m / 22, side_m / IMAGE_SIDE_PX
    image, valid = draw_backdrop(site, (west, south, east, north), pixel_m)
    image[~valid] = 32
    utm_from_image = make_utm_from_pixels(pixel_m, west / pixel_m, -north / pixel_m)
    from_utm = np.linalg.inv(utm_from_image)
    outlines = {
        v: apply_homography(from_utm, _compute_outline_m(site, v)).astype("i4") for v in outcomes
    }
    # Where footprints overlap, a frame is matched to every photo, so the best outcome is drawn.
    tinted = image.copy()
    for kind in reversed(Outcome):
        mask = np.zeros(valid.shape, np.uint8)
        if kind is Outcome.BARE:
            mask[_find_featureless_pixels(site, utm_from_image, valid)] = 1
        for view in (view for view, outcome in outcomes.items() if outcome is kind):
            cv2.fillConvexPoly(mask, outlines[view], (1,))
        opacity = 0 if kind is Outcome.GOOD else 0.45
        tinted[mask > 0] = (1 - opacity) * image[mask > 0] + opacity * np.array(kind.value[1])
    for view, outcome in outcomes.items():
        cv2.polylines(tinted, [outlines[view]], True, outcome.value[1], 1, cv2.LINE_AA)
        if view in site.photos:
            x, y = apply_homography(from_utm, site.views.position_m[view, :2]).astype(int).tolist()
            cv2.circle(tinted, (x, y), 4, outcome.value[1], -1, cv2.LINE_AA)
    return np.vstack([tinted, _draw_legend(tinted.shape[1], pixel_m)])


def _find_featureless_pixels(site: Map, utm_from_image: Array, valid: Array) -> Array:
    """Blank imagery has no view to probe, so it is found by its texture."""
    step = TEXTURE_CELL_PX
    cells = np.zeros(np.array(valid.shape) // step + 1, bool)
    for row, column in np.ndindex(cells.shape):
        point_m = apply_homography(utm_from_image, step * (np.array([column, row]) + 0.5))
        is_mapped = site.ortho.contains_point(point_m)
        cells[row, column] = is_mapped and site.ortho.get_texture(point_m) < MIN_TEXTURE
    return valid & cells.repeat(step, 0).repeat(step, 1)[: valid.shape[0], : valid.shape[1]]


def _draw_legend(width_px: int, pixel_m: float) -> Array:
    legend = np.zeros((LEGEND_PX, width_px, 3), np.uint8)

    def draw_label(text: str, x: int) -> None:
        cv2.putText(legend, text, (x, 28), cv2.FONT_HERSHEY_SIMPLEX, 0.6, WHITE, 1, cv2.LINE_AA)

    for index, (label, colour) in enumerate(kind.value for kind in Outcome):
        cv2.rectangle(legend, (14 + 170 * index, 14), (30 + 170 * index, 30), colour, -1)
        draw_label(label, 38 + 170 * index)
    bar_m = 10 ** math.floor(math.log10(350 * pixel_m))
    left = width_px - 20 - round(bar_m / pixel_m)
    cv2.line(legend, (left, 22), (width_px - 20, 22), WHITE, 3)
    draw_label(f"north is up   {bar_m:,} m", left - 220)
    return legend
