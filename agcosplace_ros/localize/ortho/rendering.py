"""The orthophoto, draped over the terrain, as a camera would see it."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, apply_homography
from agcosplace_ros.localize.ortho.frame_views import TRANSPARENT, FrameView
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.maps.store import Map

MARGIN_PX = 16
"""Covers the error of a proposal, and keeps the rendering a multiple of 16 px."""
GRID_PX = 8
"""Rays are cast this far apart, and interpolated between."""
MIN_DIP_DEG = 10.0
"""Shallower rays see sky, or ground that is foreshortened sixfold and hidden by trees."""
MAX_WINDOW_PX = 1280
"""Bounds the imagery that is decoded for a view that reaches the horizon."""
MAX_MINIFICATION = 1.8
"""Beyond this many map pixels for each rendered pixel, bilinear sampling aliases."""


@dataclass(frozen=True)
class Rendering:
    image: Array
    """RGBA, larger than its view by `MARGIN_PX` on each side. Sky and nodata are transparent."""
    pose: Pose
    offsets_m: Array
    """(rows, columns, 3): the ground point of each grid node from the camera, or NaN."""

    def sample_points_m(self, pixels: Array) -> Array:
        """Return the (N, 3) ground points under `pixels` of `image`; NaN for sky."""
        nodes = (pixels[None] / GRID_PX).astype(np.float32)
        return self.pose.position_m + cv2.remap(self.offsets_m, nodes, None, cv2.INTER_LINEAR)[0]


def render_view(site: Map, view: FrameView, pose: Pose) -> Rendering | None:
    """Return None if `pose` sees no imagery."""
    width, height = (side + 2 * MARGIN_PX for side in view.size_px)
    nodes = np.indices((width // GRID_PX + 1, height // GRID_PX + 1)).T * GRID_PX - MARGIN_PX
    rays = apply_homography(view.rays_from_pixels, nodes.reshape(-1, 2))
    points_m = site.terrain.intersect_rays(
        pose.position_m, pose.compute_ray_directions(rays), MIN_DIP_DEG
    )
    offsets_m = (points_m - pose.position_m).astype(np.float32).reshape(*nodes.shape[:2], 3)
    ground = offsets_m[..., 0] + 1j * offsets_m[..., 1]
    steps_m = np.abs([np.diff(ground, axis=0)[:, 1:], np.diff(ground, axis=1)[1:]]) / GRID_PX
    steps_m = steps_m[:, np.isfinite(steps_m).all(axis=0)]
    if not steps_m.size or not steps_m.min() > 0:
        return None
    low_m: Array = np.nanmin(points_m[:, :2], axis=0)
    high_m: Array = np.nanmax(points_m[:, :2], axis=0)
    corners_m: Array = np.array([low_m, high_m])
    window = _read_window(site, corners_m, float(np.median(steps_m.min(axis=0))))
    if window is None:
        return None
    imagery, pixel_m, corner_m = window
    sources = (offsets_m[..., :2] + (pose.position_m[:2] - corner_m)) * (1, -1) / pixel_m - 0.5
    zoom = 2 if np.percentile(steps_m.max(axis=0), 75) > MAX_MINIFICATION * pixel_m else 1
    # Far outside the window, so that sky comes out transparent.
    sources = np.nan_to_num(sources, nan=-1e6).astype(np.float32)
    step, shift = 1 / (zoom * GRID_PX), (1 / zoom - 1) / (2 * GRID_PX)
    sources = cv2.warpAffine(
        sources,
        np.array([[step, 0, shift], [0, step, shift]]),
        (zoom * width, zoom * height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    image = cv2.remap(imagery, sources, None, cv2.INTER_LINEAR, borderValue=TRANSPARENT)
    return Rendering(cv2.resize(image, (width, height)), pose, offsets_m)


def _read_window(site: Map, corners_m: Array, step_m: float) -> tuple[Array, float, Array] | None:
    """Return imagery for the box `corners_m` with pixels near `step_m`, or else coarser ones;
    its pixel size; and its north-west corner."""
    levels_m = np.array(site.ortho.levels_m)
    (west_m, south_m), (east_m, north_m) = corners_m.tolist()
    step_m = max(step_m, max(east_m - west_m, north_m - south_m) / MAX_WINDOW_PX)
    if step_m > 3 * levels_m[-1]:
        return None
    # A slightly finer level is better than a coarser one.
    for level in range(np.abs(np.log(levels_m / step_m) + 0.1).argmin(), len(levels_m)):
        pixel_m = float(levels_m[level])
        left, top = math.floor(west_m / pixel_m) - 1, math.floor(-north_m / pixel_m) - 1
        width, height = (int(side / pixel_m) + 4 for side in (east_m - west_m, north_m - south_m))
        window = site.ortho.read_window(level, left, top, width, height)
        if window[::4, ::4, 3].any():
            return window, pixel_m, np.array([left, -top]) * pixel_m
    return None
