"""A pose candidate as a measurement.

An image fixes where one ground point lies in the camera's frame far better than it fixes the tilt.
The measurement is therefore that vector and the attitude, which stays linear when a hill or a
wrong focal length tilts the candidate by many degrees about the point.
"""

import math
from dataclasses import dataclass

import numpy as np

from agcosplace_ros.core.geo import Array, compute_worst_axis_sigma
from agcosplace_ros.localize.candidates import ORTHOPHOTO_SUBMAP_ID, PoseCandidate
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.ground import (
    DEPTH_SCALE_SIGMA,
    MAX_SLOPE_SIGMA,
    move_ground_pivot,
    place_ground_pivot,
    project_view_centre_m,
)
from agcosplace_ros.navigate.filter.initialization import (
    GROUND_SPEED_SIGMA_M_S,
    INITIAL_SLOPE_SIGMA,
    UNKNOWN_ANGLE_SIGMA_RAD,
    initialize_state,
)
from agcosplace_ros.navigate.filter.propagation import TILT_BIAS_SIGMA_RAD
from agcosplace_ros.navigate.filter.state import (
    CAMERA_ATTITUDE,
    CAMERA_POSITION,
    DEPTH_SCALE,
    GROUND_HEIGHT,
    GROUND_SLOPE,
    LOG_FOCAL,
    MATCH_ERROR,
    MAX_LINEAR_TILT_RAD,
    POSITION,
    SIZE,
    SURFACE_VELOCITY,
    FilterState,
)
from agcosplace_ros.navigate.filter.tilt_update import fuse_stated_tilt
from agcosplace_ros.navigate.rotations import (
    UP,
    align_heading,
    compute_aligning_vector,
    compute_rotation_vector,
    make_cross_matrix,
)
from agcosplace_ros.navigate.steps import Step

MAX_CHI_SQUARED, MAX_HORIZONTAL_CHI_SQUARED = 28.0, 18.0
"""The 1e-4 tails for six and for two degrees of freedom."""
SHARED_ERROR_FRACTION = 0.7
"""Assumed: the part of a candidate's variance that frames of the same ground share."""
MIN_ANGLE_SIGMA_RAD, MIN_RANGE_FRACTION_SIGMA = 0.002, 0.002
"""Assumed: half a pixel at the matcher's size."""
SLOPE_MODEL_ERROR = 0.4
"""Assumed: the relative error of a candidate's linear dependence on the slope."""
PLAIN_SLOPE_SIGMA, LANDMARK_SLOPE_SIGMA = 0.004, 0.04
"""The least slope sigma where gravity is known, and that of the ground on a photo map."""
STEEPEST_SLOPE_RAD = math.radians(30)
"""Assumed: a stated tilt further than this from a match's is wrong, not a hillside."""
UNKNOWN_POSITION_SIGMA_M = 300.0


@dataclass(frozen=True)
class MatchMeasurement:
    candidate: PoseCandidate
    step: Step
    """Of the exposure."""
    lens_log_focal: float
    """By which the stated focal length was corrected for this match."""

    @property
    def is_on_terrain(self) -> bool:
        """Whether its altitudes are the map's terrain rather than triangulated landmarks."""
        return self.candidate.submap_id == ORTHOPHOTO_SUBMAP_ID

    @property
    def range_m(self) -> float:
        return math.dist(self.candidate.ground_point_m, self.candidate.position_m)

    @property
    def view_centre_m(self) -> Array:
        """Unlike the inliers' centroid, it keeps moving as the view crosses the map's edge."""
        candidate = self.candidate
        if not self.has_pose:
            return candidate.ground_point_m
        height_m = candidate.position_m[2] - candidate.ground_point_m[2]
        return project_view_centre_m(self.R_map_from_camera, candidate.position_m, height_m)

    @property
    def ground_point_in_camera_m(self) -> Array:
        candidate = self.candidate
        return (candidate.ground_point_m - candidate.position_m) @ self.R_map_from_camera

    @property
    def R_map_from_camera(self) -> Array:
        assert self.candidate.R_map_from_camera is not None
        return self.candidate.R_map_from_camera

    @property
    def has_pose(self) -> bool:
        return self.candidate.R_map_from_camera is not None

    @property
    def marginal_covariance(self) -> Array:
        """6 x 6, with the slope and the focal length unknown."""
        return self.candidate.compute_marginal_covariance(self.candidate.slope_sigma)

    def compute_point_error_m(self, R_map_from_camera: Array, position_m: Array) -> float:
        """Return how far horizontally a camera at that pose would misplace the ground point."""
        point_m = position_m + R_map_from_camera @ self.ground_point_in_camera_m
        return math.dist(point_m[:2], self.candidate.ground_point_m[:2])


def initialize_from_match(match: MatchMeasurement, terrain: Terrain) -> FilterState:
    candidate, step = match.candidate, match.step
    if not match.has_pose:
        return initialize_state(candidate.position_m, candidate.covariance[3:, 3:], step, terrain)
    covariance_m2 = UNKNOWN_POSITION_SIGMA_M**2 * np.eye(3)
    state = initialize_state(candidate.position_m, covariance_m2, step, terrain)
    state.has_map_pose = True
    _reset_attitude(state, match, terrain)
    state.mean[POSITION] -= state.R_map_from_body @ step.camera.camera_in_body_m
    _adopt_ground(state, match, terrain)
    is_slope_observable = state.has_gravity_reference and not state.is_terrain_known
    state.slope_sigma = max(state.min_slope_sigma, is_slope_observable * INITIAL_SLOPE_SIGMA)
    state.reset_entries(GROUND_SLOPE, 0, state.slope_sigma)
    _fuse_focal_length(state, match, 1)
    _fuse_pose(state, match, math.inf)
    _finish_update(state, match)
    return state


def fuse_match(
    previous: FilterState, match: MatchMeasurement, terrain: Terrain, map_shift_sigma_m: float = 0
) -> FilterState | None:
    """Return the updated state, or None if `match` fails the gate.

    `map_shift_sigma_m` admits a change of the map's offset since the last match.
    """
    state, candidate = previous.copy(), match.candidate
    state.add_position_noise(np.full(3, map_shift_sigma_m))
    footprint_m = match.range_m * match.step.camera.footprint_per_range
    footprints = math.dist(candidate.ground_point_m, state.matched_point_m) / footprint_m
    state.decay_entries(MATCH_ERROR, math.exp(-footprints), 1)
    move_ground_pivot(state, terrain, candidate.ground_point_m, footprint_m)
    if state.tilt_sigma_rad > MAX_LINEAR_TILT_RAD:
        _reset_attitude(state, match, terrain)
    _adopt_ground(state, match, terrain)
    _fuse_focal_length(state, match, min(footprints, 1))
    if not _fuse_pose(state, match, MAX_CHI_SQUARED):
        if state.is_terrain_known:
            return None
        state.variances[GROUND_SLOPE] += MAX_SLOPE_SIGMA**2
        state.variances[GROUND_HEIGHT] += (MAX_SLOPE_SIGMA * footprint_m / 4) ** 2
        if not _fuse_pose(state, match, MAX_CHI_SQUARED):
            return None
    _finish_update(state, match)
    return state


def is_position_consistent(
    state: FilterState, match: MatchMeasurement, extra_sigma_m: float = 0
) -> bool:
    """Gate the horizontal position alone."""
    residual_m = (match.candidate.position_m - state.mean[CAMERA_POSITION])[:2]
    covariance_m2 = state.covariance[POSITION, POSITION] + match.marginal_covariance[3:, 3:]
    covariance_m2 = covariance_m2[:2, :2] + extra_sigma_m**2 * np.eye(2)
    chi_squared = residual_m @ np.linalg.solve(covariance_m2, residual_m)
    return bool(chi_squared < MAX_HORIZONTAL_CHI_SQUARED)


def _reset_attitude(state: FilterState, match: MatchMeasurement, terrain: Terrain) -> None:
    """Restart an unconstrained attitude at the candidate's, with the stated tilt if plausible."""
    step = match.step
    state.R_map_from_camera, state.has_gravity_reference = match.R_map_from_camera, False
    state.reset_entries(CAMERA_ATTITUDE, 0, UNKNOWN_ANGLE_SIGMA_RAD)
    if step.down_in_camera is not None:
        tilt_rad = compute_aligning_vector(match.R_map_from_camera @ step.down_in_camera, -UP)
        to_map = match.R_map_from_camera
        sigma_rad = compute_worst_axis_sigma(to_map @ match.marginal_covariance[:3, :3] @ to_map.T)
        limit_rad = 3.5 * math.hypot(sigma_rad, TILT_BIAS_SIGMA_RAD)
        if match.is_on_terrain and not terrain.has_dem:
            limit_rad = max(limit_rad, STEEPEST_SLOPE_RAD)
        if math.hypot(*tilt_rad) < limit_rad:
            fuse_stated_tilt(state, step, is_checked=True)
    state.R_map_from_body = state.R_map_from_camera @ step.camera.R_body_from_camera.T


def _adopt_ground(state: FilterState, match: MatchMeasurement, terrain: Terrain) -> None:
    point_m = match.candidate.ground_point_m
    state.terrain_offset_m = 0
    place_ground_pivot(state, terrain, point_m)
    state.is_terrain_known = terrain.has_dem or not match.is_on_terrain
    state.min_slope_sigma = max(match.candidate.slope_sigma, PLAIN_SLOPE_SIGMA)
    if not match.is_on_terrain:
        state.terrain_offset_m = point_m[2] - state.ground_pivot_m[2]
        state.ground_pivot_m, state.min_slope_sigma = point_m, LANDMARK_SLOPE_SIGMA
        state.reset_entries(GROUND_HEIGHT, 0, DEPTH_SCALE_SIGMA * match.range_m)
    elif state.has_gravity_reference:
        state.min_slope_sigma = PLAIN_SLOPE_SIGMA


def _fuse_focal_length(state: FilterState, match: MatchMeasurement, new_fraction: float) -> None:
    """Fuse what the image adds to the lens's own prior; only an oblique view adds anything."""
    candidate = match.candidate
    if not (candidate.log_focal_sigma and match.step.camera.focal_sigma):
        return
    prior = match.step.camera.focal_sigma**-2
    information = candidate.log_focal_sigma**-2 - prior
    if information * new_fraction < 0.01 * prior:
        return
    measured = match.lens_log_focal + candidate.log_focal * (information + prior) / information
    state.fuse_measurement(
        np.array([measured - state.mean[LOG_FOCAL]]),
        np.eye(1, SIZE, LOG_FOCAL),
        np.array([[1 / (information * new_fraction)]]),
        MAX_HORIZONTAL_CHI_SQUARED,
    )


def _fuse_pose(state: FilterState, match: MatchMeasurement, max_chi_squared: float) -> bool:
    candidate, mean, measured = match.candidate, state.mean, match.R_map_from_camera
    sight_m = candidate.ground_point_m - candidate.position_m
    # From the candidate's error (rotation in camera axes, position) to the measurement's.
    to_measurement = np.zeros((6, 6))
    to_measurement[:3, :3], to_measurement[3:, 3:] = measured, -measured.T
    to_measurement[3:, :3] = measured.T @ make_cross_matrix(sight_m) @ measured
    by_focal = to_measurement @ candidate.focal_jacobian
    by_slope = to_measurement @ candidate.slope_jacobian
    covariance = to_measurement @ candidate.covariance @ to_measurement.T
    by_shared_error = np.linalg.cholesky(SHARED_ERROR_FRACTION * covariance + 1e-9 * np.eye(6))

    rotation = _choose_linearization_attitude(state, measured)
    point_m = candidate.ground_point_m + UP * (mean[GROUND_HEIGHT] * match.is_on_terrain)
    in_camera_m = match.ground_point_in_camera_m
    jacobian = np.zeros((6, SIZE))
    jacobian[:3, CAMERA_ATTITUDE] = np.eye(3)
    jacobian[3:, CAMERA_ATTITUDE] = make_cross_matrix(in_camera_m) @ rotation.T
    jacobian[3:, CAMERA_POSITION] = -rotation.T
    jacobian[3:, GROUND_HEIGHT] = rotation[2] * match.is_on_terrain
    jacobian[:, LOG_FOCAL], jacobian[:, GROUND_SLOPE] = -by_focal, -by_slope
    jacobian[:, MATCH_ERROR] = -by_shared_error

    # The pose about which this is linear sees the point exactly as measured.
    offset = np.append(
        compute_rotation_vector(rotation @ state.R_map_from_camera.T),
        point_m - rotation @ in_camera_m - mean[CAMERA_POSITION],
    )
    slope_change = (mean[GROUND_SLOPE] - candidate.slope) * match.is_on_terrain
    residual = jacobian[:, :6] @ offset + by_slope @ slope_change
    residual += by_focal * (mean[LOG_FOCAL] - match.lens_log_focal - candidate.log_focal)
    residual += by_shared_error @ mean[MATCH_ERROR]
    residual[:3] += compute_rotation_vector(measured @ rotation.T)

    slope = math.hypot(*slope_change)
    angle_rad = math.hypot(MIN_ANGLE_SIGMA_RAD, SLOPE_MODEL_ERROR * slope)
    across_m, along_m = match.range_m * np.hypot(MIN_RANGE_FRACTION_SIGMA, [slope**2 / 8, slope**2])
    sigmas = np.array([angle_rad, angle_rad, angle_rad, across_m, across_m, along_m])
    noise = (1 - SHARED_ERROR_FRACTION) * covariance + np.diag(sigmas**2)
    return state.fuse_measurement(residual, jacobian, noise, max_chi_squared)


def _choose_linearization_attitude(state: FilterState, measured: Array) -> Array:
    """Return the attitude that the update will roughly end at: the better known of the two."""
    if state.tilt_sigma_rad > MAX_LINEAR_TILT_RAD / 2:
        return measured
    return align_heading(state.R_map_from_camera, measured)


def _finish_update(state: FilterState, match: MatchMeasurement) -> None:
    """The map has matched, so what the camera tracks is the ground, and that stands still."""
    if state.has_rejected_motion:
        state.reset_entries(DEPTH_SCALE, 0, DEPTH_SCALE_SIGMA)
    state.reset_entries(SURFACE_VELOCITY, 0, GROUND_SPEED_SIGMA_M_S)
    state.surface_noise_m2_s3, state.has_rejected_motion, state.is_continuous = 0, False, True
    state.matched_ns = state.aided_ns = state.stamp_ns
    state.surface_change_count = 0
    state.coast_s, state.matched_point_m = 0, match.candidate.ground_point_m
    if match.step.is_keyframe:
        state.set_keyframe()
