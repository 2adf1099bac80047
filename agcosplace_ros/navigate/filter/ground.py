"""The ground in view: the map's terrain, and the plane by which the real ground differs."""

import math

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.state import (
    CAMERA_POSITION,
    DEPTH_SCALE,
    GROUND_HEIGHT,
    GROUND_SLOPE,
    KEY_POSITION,
    FilterState,
)
from agcosplace_ros.navigate.steps import CameraGeometry

MIN_VIEW_DIP_RAD = math.radians(30)
"""A camera aimed nearer the horizon is matched and tracked by the lower part of its image."""
MIN_RAY_DIP_RAD = math.radians(8)
"""Assumed: along a flatter ray, a small error of tilt makes the depth meaningless."""
MIN_HEIGHT_M = 0.5
DEPTH_SCALE_SIGMA = 0.04
"""Assumed: corners on 3 m of roofs and trees, seen from 70 m."""
RELIEF_SLOPE_SIGMA = 0.01
"""Assumed: the least that the ground's height wanders, per footprint flown."""
MAX_SLOPE_SIGMA = 0.3
"""Assumed: two sigmas are a hillside of 31 degrees."""
SLOPE_ADAPTATION_FOOTPRINTS = 0.3
"""Assumed. The sigma rises at once, and falls over this distance."""
UNKNOWN_HEIGHT_FOOTPRINTS = 20.0
"""With no terrain model the ground returns to the map's level this slowly, which bounds the
drift of the altitude."""


def compute_view_centre_m(state: FilterState) -> Array:
    """Return where the camera looks, on level ground at the altitude of the last view."""
    position_m = state.mean[CAMERA_POSITION]
    return project_view_centre_m(state.R_map_from_camera, position_m, state.height_m)


def project_view_centre_m(R_map_from_camera: Array, position_m: Array, height_m: float) -> Array:
    axis, height_m = R_map_from_camera[:, 2], max(height_m, MIN_HEIGHT_M)
    reach = axis[:2] / max(-axis[2], math.hypot(*axis[:2]) * math.tan(MIN_VIEW_DIP_RAD), 1e-6)
    return position_m + height_m * np.array([*reach, -1])


def compute_footprint_m(state: FilterState, camera: CameraGeometry) -> float:
    """Return the side of a square as large as the ground in view."""
    range_m = math.dist(compute_view_centre_m(state), state.mean[CAMERA_POSITION])
    return range_m * camera.footprint_per_range


def move_ground_pivot(
    state: FilterState, terrain: Terrain, point_m: Array, footprint_m: float
) -> None:
    """Carry the ground's states to the view centred on `point_m`; new ground decorrelates them."""
    shift_m = point_m[:2] - state.ground_pivot_m[:2]
    footprints = max(math.hypot(*shift_m) / footprint_m, 1e-9)
    correlation = math.exp(-footprints)
    run_m = shift_m * (1 - correlation) / footprints
    state.mean[GROUND_HEIGHT] += run_m @ state.mean[GROUND_SLOPE]
    for side in state.covariance, state.covariance.T:
        side[GROUND_HEIGHT] += run_m @ side[GROUND_SLOPE]
    _adapt_slope_sigma(state, footprints)
    length = 1 if state.is_terrain_known else UNKNOWN_HEIGHT_FOOTPRINTS
    height_sigma_m = math.hypot(state.slope_sigma / 2, RELIEF_SLOPE_SIGMA) * footprint_m
    state.decay_entries(GROUND_HEIGHT, math.exp(-footprints / length), height_sigma_m * length**0.5)
    state.decay_entries(GROUND_SLOPE, correlation, state.slope_sigma)
    depth_sigma = math.hypot(DEPTH_SCALE_SIGMA, state.slope_sigma / 2)
    state.decay_entries(DEPTH_SCALE, correlation, depth_sigma)
    place_ground_pivot(state, terrain, point_m)


def place_ground_pivot(state: FilterState, terrain: Terrain, point_m: Array) -> None:
    altitude_m = terrain.sample_altitudes_m(point_m[None, :2])[0] + state.terrain_offset_m
    state.ground_pivot_m = np.array([point_m[0], point_m[1], altitude_m])


def _adapt_slope_sigma(state: FilterState, footprints: float) -> None:
    """Follow the slopes met so far. Over a plain, a match then measures the camera's tilt."""
    target = max(math.hypot(*state.mean[GROUND_SLOPE]), state.min_slope_sigma)
    if target < state.slope_sigma:
        retained = math.exp(-footprints / SLOPE_ADAPTATION_FOOTPRINTS)
        target *= (state.slope_sigma / target) ** retained
    state.slope_sigma = min(target, MAX_SLOPE_SIGMA)


def intersect_ground(state: FilterState, terrain: Terrain, directions: Array) -> Array:
    """Return the vectors from the keyframe's camera to the ground; NaN where a ray misses it."""
    slope = state.mean[GROUND_SLOPE]
    origin_m = state.mean[KEY_POSITION] - (0, 0, state.terrain_offset_m + state.mean[GROUND_HEIGHT])
    points_m = terrain.intersect_rays(origin_m, directions)
    vectors_m = points_m - origin_m
    drops_m = vectors_m[:, :2] @ slope - vectors_m[:, 2]
    rises_m = (points_m[:, :2] - state.ground_pivot_m[:2]) @ slope
    is_steep = drops_m > math.sin(MIN_RAY_DIP_RAD) * np.linalg.norm(vectors_m, axis=1)
    scales = 1 - rises_m / np.where(is_steep, drops_m, np.nan)
    return vectors_m * np.where(scales > 0, scales, np.nan)[:, None]
