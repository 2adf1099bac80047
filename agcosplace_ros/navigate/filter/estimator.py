"""One step of the filter: propagate, then gate and fuse image motion and the stated attitude."""

import math
from dataclasses import replace

import numpy as np

from agcosplace_ros.core.records import Propagation
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.ground import (
    MAX_SLOPE_SIGMA,
    MIN_HEIGHT_M,
    compute_footprint_m,
    compute_view_centre_m,
    move_ground_pivot,
)
from agcosplace_ros.navigate.filter.initialization import hold_before_take_off
from agcosplace_ros.navigate.filter.motion_update import MotionMeasurement, measure_motion
from agcosplace_ros.navigate.filter.propagation import propagate_state, reset_inertial_errors
from agcosplace_ros.navigate.filter.state import (
    CAMERA_RATE,
    DEPTH_SCALE,
    GROUND_SLOPE,
    MAX_LINEAR_TILT_RAD,
    SURFACE_VELOCITY,
    VELOCITY,
    FilterState,
)
from agcosplace_ros.navigate.filter.tilt_update import fuse_stated_tilt
from agcosplace_ros.navigate.steps import Step

MIN_STEP_S, MAX_INERTIAL_STEP_S, STEP_FLOW_RAD = 0.08, 0.48, 0.075
"""Frames between steps are answered by prediction. The flow is about 17 px at the working size."""
PROBATION_STEP_COUNT = 10
"""Until image motion has agreed with an inertial source this often, the image wins a conflict."""
SURFACE_SPEED_SIGMA_M_S, SURFACE_DEPTH_SIGMA = 10.0, 0.3
"""Assumed for a surface that proves not to be the ground: fog in a wind, or a river."""
MOVING_SURFACE_NOISE_M2_S3 = 1.0
"""Assumed: gusts and eddies change it by 1 m/s in a second."""
MAX_SURFACE_CHANGE_COUNT = 3
"""Motion that keeps changing is no surface's, but a sensor's pattern or a false link. An inertial
source then goes on alone until the map matches."""
MAX_PARKED_HEIGHT_M, PARKED_SPEED_SIGMA_M_S, MAX_REST_CHI_SQUARED = 4.0, 0.1, 14.0
"""The height allows for drift since the last match; the gate is the 1e-3 tail."""
MIN_PIVOT_SHIFT_FOOTPRINTS = 0.03
"""Smaller shifts of the view are left to accumulate, which saves time."""


def advance_state(previous: FilterState, step: Step, terrain: Terrain) -> FilterState:
    """Return the state at `step`. `previous` is left as it is."""
    state = previous.copy()
    state.has_inertial_conflict, state.image_rotation_rad = False, None
    if state.is_before_take_off and hold_before_take_off(state, step):
        return state
    propagate_state(state, step)
    is_inertial = step.propagation is not Propagation.MOTION_MODEL
    measurement = _measure_step(state, step, terrain)
    if measurement and is_inertial and state.surface_change_count >= MAX_SURFACE_CHANGE_COUNT:
        state.image_rotation_rad, measurement = measurement.rotation_rad, None
    is_fused = measurement is not None and measurement.fuse_into(state)
    if measurement and is_inertial and not is_fused and _is_on_probation(state):
        state = previous.copy()
        reset_inertial_errors(state, step.time_offset_s)
        state = advance_state(state, remove_inertial_sources(step), terrain)
        state.has_inertial_conflict = True
        return state
    if measurement:
        state.image_rotation_rad = measurement.rotation_rad
        state.inertial_agreement_count += is_fused and is_inertial
        state.rejected_motion_count = 0 if is_fused else state.rejected_motion_count + 1
        state.has_rejected_motion |= not is_fused
        is_fused = is_fused or _fuse_moving_surface(state, measurement)
    if step.is_at_rest and state.is_near_ground and state.height_m < MAX_PARKED_HEIGHT_M:
        is_fused |= _fuse_zero_velocity(state)
    if is_fused:
        state.aided_ns = step.stamp_ns
    elif step.is_keyframe and not is_inertial and not step.motion:
        state.is_continuous = False
    if step.propagation is not Propagation.IMU or step.camera.is_gimbal:
        fuse_stated_tilt(state, step)
    _follow_view(state, step, terrain)
    if step.is_keyframe:
        state.set_keyframe()
    return state


def choose_step_interval_s(state: FilterState | None) -> float:
    """Return how long after `state` the next frame is worth measuring.

    A trusted inertial source bridges longer steps. Their longer baseline tells moving water from
    its bank, and outweighs the distortion of a rolling shutter.
    """
    if state is None or state.propagation is Propagation.MOTION_MODEL:
        return MIN_STEP_S
    if state.inertial_agreement_count < PROBATION_STEP_COUNT:
        return MIN_STEP_S
    flow_rad_s = math.hypot(*state.mean[VELOCITY]) / max(state.height_m, MIN_HEIGHT_M)
    flow_rad_s += math.hypot(*state.mean[CAMERA_RATE]) / 2
    return min(max(STEP_FLOW_RAD / max(flow_rad_s, 1e-6), MIN_STEP_S), MAX_INERTIAL_STEP_S)


def remove_inertial_sources(step: Step) -> Step:
    return replace(step, imu=(), odometry=None)


def is_motion_contradicted(previous: FilterState, step: Step, terrain: Terrain) -> bool:
    """Return whether the image motion of `step` fails the gate."""
    state = previous.copy()
    propagate_state(state, step)
    measurement = _measure_step(state, step, terrain)
    return measurement is not None and not measurement.fuse_into(state)


def _is_on_probation(state: FilterState) -> bool:
    return state.has_map_pose and state.inertial_agreement_count < PROBATION_STEP_COUNT


def _measure_step(state: FilterState, step: Step, terrain: Terrain) -> MotionMeasurement | None:
    if step.motion is None or state.key_stamp_ns is None:
        return None
    return measure_motion(state, terrain, step.motion, bool(step.imu) and not step.camera.is_gimbal)


def _fuse_moving_surface(state: FilterState, measurement: MotionMeasurement) -> bool:
    """A second rejection in a row means that the tracked surface moves, so free its velocity.

    The aircraft's velocity then keeps its value, and the image constrains only its changes.
    """
    if state.rejected_motion_count < 2:
        return False
    state.variances[SURFACE_VELOCITY] += SURFACE_SPEED_SIGMA_M_S**2
    state.variances[DEPTH_SCALE] = max(state.variances[DEPTH_SCALE], SURFACE_DEPTH_SIGMA**2)
    state.variances[GROUND_SLOPE] += MAX_SLOPE_SIGMA**2
    state.surface_change_count += 1
    state.surface_noise_m2_s3 = MOVING_SURFACE_NOISE_M2_S3
    return measurement.fuse_into(state)


def _fuse_zero_velocity(state: FilterState) -> bool:
    """Horizontal only, since an IMU cannot tell rest from a steady climb."""
    noise = PARKED_SPEED_SIGMA_M_S**2 * np.eye(2)
    jacobian = np.eye(2, VELOCITY.stop, VELOCITY.start)
    return state.fuse_measurement(-state.mean[VELOCITY][:2], jacobian, noise, MAX_REST_CHI_SQUARED)


def _follow_view(state: FilterState, step: Step, terrain: Terrain) -> None:
    if state.tilt_sigma_rad > MAX_LINEAR_TILT_RAD:
        return
    centre_m, footprint_m = compute_view_centre_m(state), compute_footprint_m(state, step.camera)
    if math.dist(centre_m[:2], state.ground_pivot_m[:2]) > MIN_PIVOT_SHIFT_FOOTPRINTS * footprint_m:
        move_ground_pivot(state, terrain, centre_m, footprint_m)
