"""A state from a position alone, and the wait for take-off."""

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Propagation
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.ground import DEPTH_SCALE_SIGMA, place_ground_pivot
from agcosplace_ros.navigate.filter.propagation import (
    CAMERA_RATE_SIGMA_RAD_S,
    STATED_HEADING_SIGMA_RAD,
    TILT_BIAS_SIGMA_RAD,
    propagate_state,
    reset_inertial_errors,
)
from agcosplace_ros.navigate.filter.state import (
    CAMERA_ATTITUDE,
    CAMERA_POSITION,
    CAMERA_RATE,
    DEPTH_SCALE,
    GROUND_SLOPE,
    GYRO_BIAS,
    IDENTITY,
    LOG_FOCAL,
    MATCH_ERROR,
    POSITION,
    SURFACE_VELOCITY,
    TILT_BIAS,
    VELOCITY,
    FilterState,
)
from agcosplace_ros.navigate.steps import Step

SPEED_SIGMAS_M_S = np.array([20.0, 20.0, 5.0])
"""Assumed for an aircraft first seen in flight."""
UNKNOWN_HEIGHT_M = 80.0
"""Assumed; its sigma is as large, so no image motion is scaled by it."""
STATED_HEIGHT_SIGMA = 0.3
"""Relative. Assumed: a stated height is often above the take-off point, not the ground."""
UNKNOWN_ANGLE_SIGMA_RAD = 1.0
LEVEL_FLIGHT_SIGMA_RAD = 0.2
INITIAL_SLOPE_SIGMA = 0.1
"""Assumed, as are the two above. It adapts within a footprint."""
CALIBRATION_ERROR_SIGMA = 0.08
"""A gyro measures the focal length, so with one a calibration is trusted only this far."""
GROUND_SPEED_SIGMA_M_S = 0.05
"""Of the surface while the map matches: it absorbs a steady bias of the optical flow."""
UNVERIFIED_SURFACE_SPEED_M_S, UNVERIFIED_SURFACE_NOISE_M2_S3 = 0.8, 0.1
"""Assumed: a surface that the map has not confirmed may start to drift without a sudden change."""
TAKE_OFF_FLOW_RAD_S = 0.04
"""Assumed: slower image motion at an initial position means that the aircraft is on its pad."""
PAD_HEIGHT_M, PAD_HEIGHT_SIGMA_M, PAD_SPEED_SIGMA_M_S = 1.5, 0.7, 0.4
"""Assumed: it covers a camera on a skid and one on a mast."""
REST_SPEED_SIGMA_M_S, REST_RATE_SIGMA_RAD_S = 0.1, 0.005
"""Assumed: what is left of rotor vibration over one step."""


def initialize_state(
    position_m: Array, covariance_m2: Array, step: Step, terrain: Terrain
) -> FilterState:
    """Return a state that knows the camera's position, and its attitude if `step` states it."""
    identity = np.eye(3)
    state = FilterState(step.stamp_ns, identity, identity, identity, step.stamp_ns, step.stamp_ns)
    _reset_attitude(state, step)
    state.mean[POSITION], state.covariance[POSITION, POSITION] = position_m, covariance_m2
    state.clone_entries(POSITION, CAMERA_POSITION)
    state.reset_entries(VELOCITY, 0, SPEED_SIGMAS_M_S)
    state.reset_entries(CAMERA_RATE, 0, CAMERA_RATE_SIGMA_RAD_S)
    state.reset_entries(TILT_BIAS, 0, TILT_BIAS_SIGMA_RAD)
    has_gyro = step.has_imu and not step.camera.is_gimbal
    focal_sigma = max(step.camera.focal_sigma, has_gyro * CALIBRATION_ERROR_SIGMA)
    state.reset_entries(LOG_FOCAL, 0, focal_sigma)
    state.reset_entries(GROUND_SLOPE, 0, INITIAL_SLOPE_SIGMA)
    state.reset_entries(DEPTH_SCALE, 0, DEPTH_SCALE_SIGMA)
    state.reset_entries(SURFACE_VELOCITY, 0, GROUND_SPEED_SIGMA_M_S)
    state.reset_entries(MATCH_ERROR, 0, 1)
    reset_inertial_errors(state, step.time_offset_s)
    state.slope_sigma = state.min_slope_sigma = INITIAL_SLOPE_SIGMA
    state.surface_noise_m2_s3 = UNVERIFIED_SURFACE_NOISE_M2_S3
    place_ground_pivot(state, terrain, position_m)
    return state


def initialize_at_position(
    point_m: Array, sigma_m: float, step: Step, terrain: Terrain
) -> FilterState:
    """Return a state at the user's (east, north), which may be on the ground or in flight."""
    height_m = step.height_m or UNKNOWN_HEIGHT_M
    height_sigma_m = height_m * (STATED_HEIGHT_SIGMA if step.height_m else 1)
    position_m = np.append(point_m, terrain.sample_altitudes_m(point_m[None])[0] + height_m)
    covariance_m2 = np.diag([sigma_m, sigma_m, height_sigma_m]) ** 2
    state = initialize_state(position_m, covariance_m2, step, terrain)
    state.is_before_take_off = True
    state.set_keyframe()
    return state


def hold_before_take_off(state: FilterState, step: Step) -> bool:
    """Keep a state at its initial position while the aircraft rests. False once it has moved."""
    is_slow = False
    if step.motion:
        duration_s = (step.stamp_ns - state.stamp_ns) / 1e9
        is_slow = step.motion.median_flow_rad < TAKE_OFF_FLOW_RAD_S * duration_s
    state.is_before_take_off = step.is_at_rest
    is_calibrating = state.propagation is Propagation.IMU
    if not (step.is_at_rest or (is_slow and not is_calibrating)):
        return False
    position_m, sigmas_m = state.mean[POSITION].copy(), np.sqrt(state.variances[POSITION])
    if step.height_m is None:
        position_m[2], sigmas_m[2] = state.ground_pivot_m[2] + PAD_HEIGHT_M, PAD_HEIGHT_SIGMA_M
    if not is_calibrating:
        state.reset_entries(VELOCITY, 0, PAD_SPEED_SIGMA_M_S)
        _reset_attitude(state, step)
    if step.is_at_rest and step.imu:
        _calibrate_at_rest(state, step)
    state.reset_entries(POSITION, position_m, sigmas_m)
    state.clone_entries(POSITION, CAMERA_POSITION)
    state.stamp_ns = state.matched_ns = state.aided_ns = step.stamp_ns
    state.coast_s = 0
    state.set_keyframe()
    return True


def _calibrate_at_rest(state: FilterState, step: Step) -> None:
    """Zero velocity and rotation give the gyro's bias, and the tilt with the accelerometer's."""
    propagate_state(state, step)
    duration_s = sum(increment.duration_s for increment in step.imu)
    rate_rad_s = np.sum([increment.rotation_rad for increment in step.imu], axis=0) / duration_s
    residual = np.append(-state.mean[VELOCITY], rate_rad_s - state.mean[GYRO_BIAS])
    noise = np.diag(np.repeat([REST_SPEED_SIGMA_M_S, REST_RATE_SIGMA_RAD_S], 3) ** 2)
    state.fuse_measurement(residual, np.vstack([IDENTITY[VELOCITY], IDENTITY[GYRO_BIAS]]), noise)


def _reset_attitude(state: FilterState, step: Step) -> None:
    attitude, tilt_rad, heading_rad = step.attitude, LEVEL_FLIGHT_SIGMA_RAD, UNKNOWN_ANGLE_SIGMA_RAD
    if attitude and not step.camera.is_gimbal:
        state.R_map_from_body, tilt_rad = attitude.R_enu_from_body, attitude.tilt_sigma_rad
        heading_rad = STATED_HEADING_SIGMA_RAD if attitude.has_heading else heading_rad
    state.R_map_from_camera = state.R_map_from_body @ step.camera.R_body_from_camera
    state.reset_entries(CAMERA_ATTITUDE, 0, np.array([tilt_rad, tilt_rad, heading_rad]))
