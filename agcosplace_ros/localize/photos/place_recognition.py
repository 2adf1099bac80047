"""`place` fixes: a frame that shows the same scene as a photo whose geometry is unknown.

The camera is taken to be near that photo's geotag. How near grows with how far the scene has
shifted in the image, at a rate (`overlap_reach_m`) measured between the survey's own photos.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import TYPICAL_FOCAL_DIAGONALS
from agcosplace_ros.maps.views import Keypoints

MIN_INLIERS = 30
"""Assumed; higher than for a pose, since a homography is less constrained."""
IMAGE_AREA = 0.48
"""Of a 4:3 image, in squared diagonals."""
MIN_AREA_FRACTION = 0.2
"""Matches in a narrow band may all be far scenery, which looks the same from anywhere."""
MAX_SHIFT = 0.6
"""The height of a 4:3 image, in diagonals."""
PARALLAX_WEIGHT = 14.0
"""Assumed shift, in diagonals, for each radian of parallax."""
SHIFT_UNCERTAINTY_FLOOR = 0.4
"""Assumed uncertainty at zero shift, from geotag error and tilt that cancels translation."""
SIGMAS_IN_RADIUS = 1.7
"""The radius is a 90th percentile: 2.15 sigmas if errors were normal, which they are not."""


def compute_scene_shift(a: Keypoints, b: Keypoints, pairs: Array) -> float | None:
    """How far the scene moved or grew, in image diagonals. None if it is not the same scene."""
    if len(pairs) < MIN_INLIERS:
        return None
    first, second = (
        (side.pixels[pairs[:, i]] - side.size_px / 2) / np.hypot(*side.size_px)
        for i, side in enumerate((a, b))
    )
    homography, mask = cv2.findHomography(first, second, cv2.RANSAC, 0.008, maxIters=500)
    if homography is None or mask.sum() < MIN_INLIERS:
        return None
    first, second = first[mask.ravel() > 0], second[mask.ravel() > 0]
    covered = cv2.contourArea(cv2.convexHull(first.astype(np.float32))) / IMAGE_AREA
    if covered < MIN_AREA_FRACTION:
        return None
    # As complex numbers, the best rotation about the image's centre is one division.
    before, after = first @ (1, 1j), second @ (1, 1j)
    rotation = np.vdot(before - before.mean(), after - after.mean())
    growth = float(np.std(after) / np.std(before))
    if abs(rotation) < 0.8 * len(before) * np.std(after) * np.std(before):
        return None
    moved = np.abs(after - before * rotation / abs(rotation))
    parallax = PARALLAX_WEIGHT * _compute_parallax_rad(first, second)
    return math.hypot(float(np.sqrt(np.mean(moved**2))), math.log(growth), parallax)


def _compute_parallax_rad(first: Array, second: Array) -> float:
    """Return the RMS residual of the best pure rotation of a typical camera.

    Distant scenery hardly shifts as the camera travels, so a shift alone would understate it.
    """
    rays = [
        np.column_stack([side, np.full(len(side), TYPICAL_FOCAL_DIAGONALS)])
        for side in (first, second)
    ]
    before, after = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in rays)
    left, _, right = np.linalg.svd(before.T @ after)
    return math.sqrt(((before @ left @ right - after) ** 2).sum(axis=1).mean())


def blend_geotags(
    positions_m: Array, shifts: Sequence[float], radius_m: float
) -> tuple[Array, float]:
    """A position and its sigma from the geotags of the photos that matched."""
    sigmas_m = radius_m * (np.array(shifts) + SHIFT_UNCERTAINTY_FLOOR) / SIGMAS_IN_RADIUS
    weights = sigmas_m**-4 / (sigmas_m**-4).sum()
    position_m = weights @ positions_m
    scatter_m2 = weights @ ((positions_m - position_m)[:, :2] ** 2).sum(axis=1) / 2
    return position_m, math.sqrt(max(sigmas_m.min() ** 2, scatter_m2))
