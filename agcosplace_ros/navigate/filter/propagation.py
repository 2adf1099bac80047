"""Time update: from the IMU, else from odometry, else from a motion model.

The noise figures are assumed for a consumer MEMS IMU and a small drone, unless a line says more.
"""

import math

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Propagation
from agcosplace_ros.navigate.filter.state import (
    ACCELEROMETER_BIAS,
    BODY_ATTITUDE,
    CAMERA_ATTITUDE,
    CAMERA_POSITION,
    CAMERA_RATE,
    GYRO_BIAS,
    IDENTITY,
    ODOMETRY_BIAS,
    POSITION,
    SURFACE_VELOCITY,
    TILT_BIAS,
    TIME_OFFSET,
    VELOCITY,
    FilterState,
)
from agcosplace_ros.navigate.rotations import UP, align_heading, make_cross_matrix, make_rotation
from agcosplace_ros.navigate.sensors.imu import GRAVITY_M_S2
from agcosplace_ros.navigate.steps import ImuIncrement, OdometryIncrement, Step

GYRO_BIAS_SIGMA_RAD_S, GYRO_BIAS_WALK_RAD2_S3 = 0.01, 1e-4**2
ACCELEROMETER_BIAS_SIGMA_M_S2, ACCELEROMETER_BIAS_WALK_M2_S5 = 0.2, 3e-3**2
"""The sigma also absorbs a degree of error in the camera's extrinsics."""
IMU_SCALE_SIGMA = 0.01
"""Scale and alignment error, as noise in proportion to the rate and the acceleration."""
ODOMETRY_DRIFT, ODOMETRY_DRIFT_M_S, ODOMETRY_DRIFT_TIME_S = 0.03, 0.1, 20.0
ODOMETRY_POSITION_NOISE_M2_S, ODOMETRY_ROTATION_NOISE_RAD2_S = 0.15**2, 0.002**2
ACCELERATION_NOISE_M2_S3, TURN_RATE_RAD_S, MANOEUVRE_TIME_S = 4.0, 0.15, 3.0
"""The motion model: random acceleration, more at speed, and sustained for up to this time."""
CAMERA_RATE_SIGMA_RAD_S, CAMERA_RATE_TIME_S = 0.6, 0.5
CAMERA_JITTER_RAD, STAMP_JITTER_S = 3e-4, 0.002
"""Vibration of the camera against the IMU, and the noise of each frame's stamp."""
TIME_OFFSET_SIGMA_S, TIME_OFFSET_WALK_S2_S = 0.03, 2e-4**2
TILT_BIAS_SIGMA_RAD, TILT_BIAS_TIME_S = math.radians(2), 30.0
"""The persistent error of a stated attitude."""
STATED_HEADING_SIGMA_RAD = math.radians(25)
MAX_STEP_S = 300.0
"""Longer gaps count as this long, which already leaves no information and stays well scaled."""

_EYE = np.eye(3)


def propagate_state(state: FilterState, step: Step) -> None:
    """Advance `state` to `step.stamp_ns`, and derive the camera's pose from the body's."""
    duration_s = min((step.stamp_ns - state.stamp_ns) / 1e9, MAX_STEP_S)
    if step.propagation not in (state.propagation, Propagation.MOTION_MODEL):
        _attach_body(state, step)
    state.stamp_ns, state.propagation = step.stamp_ns, step.propagation
    rate_rad_s = None
    for increment in step.imu:
        rate_rad_s = _propagate_imu(state, increment)
    if step.propagation is Propagation.ODOMETRY and step.odometry:
        rate_rad_s = _propagate_odometry(state, step.odometry, duration_s)
    if rate_rad_s is None:
        _propagate_velocity(state, duration_s)
    else:
        state.aided_ns = step.stamp_ns
    if rate_rad_s is None or step.camera.is_gimbal:
        _propagate_camera_attitude(state, duration_s)
    _derive_camera_pose(state, step, rate_rad_s)
    state.coast_s += 0 if state.is_near_ground else duration_s
    state.decay_entries(TILT_BIAS, math.exp(-duration_s / TILT_BIAS_TIME_S), TILT_BIAS_SIGMA_RAD)
    variances = state.variances
    variances[SURFACE_VELOCITY] += state.surface_noise_m2_s3 * duration_s
    variances[TIME_OFFSET] += TIME_OFFSET_WALK_S2_S * duration_s


def reset_inertial_errors(state: FilterState, time_offset_s: float) -> None:
    """Forget what was learnt about the IMU and the odometry, and put them on probation."""
    state.reset_entries(GYRO_BIAS, 0, GYRO_BIAS_SIGMA_RAD_S)
    state.reset_entries(ACCELEROMETER_BIAS, 0, ACCELEROMETER_BIAS_SIGMA_M_S2)
    state.reset_entries(ODOMETRY_BIAS, 0, _compute_odometry_drift_m_s(state))
    state.reset_entries(TIME_OFFSET, time_offset_s, TIME_OFFSET_SIGMA_S)
    state.inertial_agreement_count, state.propagation = 0, Propagation.MOTION_MODEL


def _attach_body(state: FilterState, step: Step) -> None:
    """Initialize the body's attitude, which only an inertial source maintains."""
    from_camera = state.R_map_from_camera @ step.camera.R_body_from_camera.T
    if not (step.camera.is_gimbal and step.attitude):
        state.R_map_from_body = from_camera
        state.clone_entries(CAMERA_ATTITUDE, BODY_ATTITUDE)
        return
    attitude = step.attitude
    state.R_map_from_body = attitude.R_enu_from_body
    if not attitude.has_heading:
        # A gimbal usually follows the nose. If this one does not, probation finds that out.
        state.R_map_from_body = align_heading(attitude.R_enu_from_body, from_camera)
    sigmas_rad = [attitude.tilt_sigma_rad, attitude.tilt_sigma_rad, STATED_HEADING_SIGMA_RAD]
    state.reset_entries(BODY_ATTITUDE, 0, np.array(sigmas_rad))


def _propagate_imu(state: FilterState, increment: ImuIncrement) -> Array:
    """Return the angular velocity in the map's axes."""
    mean, rotation, duration_s = state.mean, state.R_map_from_body, increment.duration_s
    half_square_s2 = duration_s**2 / 2
    turn_rad = increment.rotation_rad - mean[GYRO_BIAS] * duration_s
    velocity_m_s = rotation @ (increment.velocity_m_s - mean[ACCELEROMETER_BIAS] * duration_s)
    position_m = rotation @ (increment.position_m - mean[ACCELEROMETER_BIAS] * half_square_s2)
    velocity_change_m_s = velocity_m_s - UP * (GRAVITY_M_S2 * duration_s)
    mean[POSITION] += mean[VELOCITY] * duration_s + position_m - UP * GRAVITY_M_S2 * half_square_s2
    mean[VELOCITY] += velocity_change_m_s
    state.R_map_from_body = rotation @ make_rotation(turn_rad)

    transition = IDENTITY.copy()
    transition[POSITION, VELOCITY] = _EYE * duration_s
    transition[POSITION, BODY_ATTITUDE] = -make_cross_matrix(position_m)
    transition[POSITION, ACCELEROMETER_BIAS] = -rotation * half_square_s2
    transition[VELOCITY, BODY_ATTITUDE] = -make_cross_matrix(velocity_m_s)
    transition[VELOCITY, ACCELEROMETER_BIAS] = -rotation * duration_s
    transition[BODY_ATTITUDE, GYRO_BIAS] = -rotation * duration_s
    state.transform_covariance(transition)

    scale_per_s = IMU_SCALE_SIGMA**2 / duration_s
    velocity_variance = increment.accelerometer_noise_m2_s3 * duration_s
    velocity_variance += scale_per_s * (velocity_change_m_s @ velocity_change_m_s)
    variances = state.variances
    variances[VELOCITY] += velocity_variance
    variances[POSITION] += velocity_variance * duration_s**2 / 3
    variances[BODY_ATTITUDE] += increment.gyro_noise_rad2_s * duration_s
    variances[BODY_ATTITUDE] += scale_per_s * (turn_rad @ turn_rad)
    variances[GYRO_BIAS] += GYRO_BIAS_WALK_RAD2_S3 * duration_s
    variances[ACCELEROMETER_BIAS] += ACCELEROMETER_BIAS_WALK_M2_S5 * duration_s
    return rotation @ turn_rad / duration_s


def _propagate_odometry(
    state: FilterState, increment: OdometryIncrement, duration_s: float
) -> Array:
    """Return the angular velocity in the map's axes."""
    correlation = math.exp(-duration_s / ODOMETRY_DRIFT_TIME_S)
    state.decay_entries(ODOMETRY_BIAS, correlation, _compute_odometry_drift_m_s(state))
    mean, rotation = state.mean, state.R_map_from_body
    measured_m_s = rotation @ increment.position_m / duration_s
    mean[VELOCITY] = measured_m_s - mean[ODOMETRY_BIAS]
    mean[POSITION] += mean[VELOCITY] * duration_s
    state.R_map_from_body = rotation @ make_rotation(increment.rotation_rad)

    transition = IDENTITY.copy()
    transition[VELOCITY] = 0
    transition[VELOCITY, BODY_ATTITUDE] = -make_cross_matrix(measured_m_s)
    transition[VELOCITY, ODOMETRY_BIAS] = -_EYE
    transition[POSITION] += transition[VELOCITY] * duration_s
    state.transform_covariance(transition)

    variances = state.variances
    variances[POSITION] += ODOMETRY_POSITION_NOISE_M2_S * duration_s
    variances[VELOCITY] += ODOMETRY_POSITION_NOISE_M2_S / max(duration_s, 0.1)
    variances[BODY_ATTITUDE] += ODOMETRY_ROTATION_NOISE_RAD2_S * duration_s
    return rotation @ increment.rotation_rad / duration_s


def _compute_odometry_drift_m_s(state: FilterState) -> float:
    return ODOMETRY_DRIFT_M_S + ODOMETRY_DRIFT * math.hypot(*state.mean[VELOCITY])


def _propagate_velocity(state: FilterState, duration_s: float) -> None:
    noise = ACCELERATION_NOISE_M2_S3 + (TURN_RATE_RAD_S * math.hypot(*state.mean[VELOCITY])) ** 2
    noise *= duration_s * min(max(duration_s, 1), MANOEUVRE_TIME_S)
    state.mean[POSITION] += state.mean[VELOCITY] * duration_s
    model = (1, duration_s), (noise * duration_s**2 / 3, noise * duration_s / 2, noise)
    _integrate_covariance(state, POSITION, VELOCITY, *model)


def _propagate_camera_attitude(state: FilterState, duration_s: float) -> None:
    """The angular velocity is an Ornstein-Uhlenbeck process, integrated in closed form."""
    time_s, variance = CAMERA_RATE_TIME_S, CAMERA_RATE_SIGMA_RAD_S**2
    lost = -math.expm1(-duration_s / time_s)
    turn = make_rotation(state.mean[CAMERA_RATE] * time_s * lost)
    state.R_map_from_camera = turn @ state.R_map_from_camera
    state.mean[CAMERA_RATE] *= 1 - lost
    noise = (
        variance * time_s**2 * max(2 * duration_s / time_s - 2 * lost - lost**2, 0),
        variance * time_s * lost**2,
        variance * lost * (2 - lost),
    )
    _integrate_covariance(state, CAMERA_ATTITUDE, CAMERA_RATE, (1 - lost, time_s * lost), noise)


def _integrate_covariance(
    state: FilterState,
    value: slice,
    rate: slice,
    gains: tuple[float, float],
    noise: tuple[float, float, float],
) -> None:
    """`gains` take the rate to itself and to the value; `noise` is (value, cross, rate)."""
    covariance = state.covariance
    for side in covariance, covariance.T:
        side[value] += gains[1] * side[rate]
        side[rate] *= gains[0]
    covariance[value, value] += noise[0] * _EYE
    covariance[value, rate] += noise[1] * _EYE
    covariance[rate, value] += noise[1] * _EYE
    covariance[rate, rate] += noise[2] * _EYE


def _derive_camera_pose(state: FilterState, step: Step, rate_rad_s: Array | None) -> None:
    mean, camera = state.mean, step.camera
    if rate_rad_s is None:
        state.R_map_from_body = state.R_map_from_camera @ camera.R_body_from_camera.T
        state.clone_entries(POSITION, CAMERA_POSITION)
        mean[CAMERA_POSITION] += state.R_map_from_body @ camera.camera_in_body_m
        return
    # The exposure lies this far from the step's stamp, by the present estimate of the offset.
    lead_s = mean[TIME_OFFSET] - step.time_offset_s
    lever_arm_m = state.R_map_from_body @ camera.camera_in_body_m
    mean[CAMERA_POSITION] = mean[POSITION] + lever_arm_m + mean[VELOCITY] * lead_s
    transition = IDENTITY.copy()
    transition[CAMERA_POSITION] = IDENTITY[POSITION]
    transition[CAMERA_POSITION, TIME_OFFSET] = mean[VELOCITY]
    if not camera.is_gimbal:
        R_map_from_body = make_rotation(rate_rad_s * lead_s) @ state.R_map_from_body
        state.R_map_from_camera = R_map_from_body @ camera.R_body_from_camera
        transition[CAMERA_ATTITUDE] = IDENTITY[BODY_ATTITUDE]
        transition[CAMERA_ATTITUDE, TIME_OFFSET] = rate_rad_s
        state.reset_entries(CAMERA_RATE, rate_rad_s, CAMERA_RATE_SIGMA_RAD_S)
    state.transform_covariance(transition)
    variances = state.variances
    variances[CAMERA_POSITION] += (mean[VELOCITY] * STAMP_JITTER_S) ** 2
    variances[CAMERA_ATTITUDE] += CAMERA_JITTER_RAD**2 + (rate_rad_s * STAMP_JITTER_S) ** 2
