"""A stated direction of gravity as a loose, biased measurement of the camera's tilt."""

import math

import numpy as np

from agcosplace_ros.navigate.filter.state import (
    CAMERA_ATTITUDE,
    MAX_LINEAR_TILT_RAD,
    SIZE,
    TILT_BIAS,
    FilterState,
)
from agcosplace_ros.navigate.rotations import UP, compute_aligning_vector
from agcosplace_ros.navigate.steps import Step

TILT_NOISE_RAD = math.radians(1.5)
"""Assumed: the frame-to-frame error of an interpolated attitude."""
MAX_CHI_SQUARED = 14.0
"""The 1e-3 tail for two degrees of freedom."""


def fuse_stated_tilt(state: FilterState, step: Step, is_checked: bool = False) -> None:
    """An unconstrained attitude cannot gate it, so there it needs `is_checked` by a match."""
    if step.down_in_camera is None:
        return
    if state.tilt_sigma_rad > MAX_LINEAR_TILT_RAD and not is_checked:
        return
    rotation = state.R_map_from_camera
    residual = compute_aligning_vector(rotation @ step.down_in_camera, -UP)
    residual -= rotation @ state.mean[TILT_BIAS]
    jacobian = np.zeros((2, SIZE))
    jacobian[:, CAMERA_ATTITUDE], jacobian[:, TILT_BIAS] = np.eye(2, 3), rotation[:2]
    noise = TILT_NOISE_RAD**2 * np.eye(2)
    state.has_gravity_reference = state.fuse_measurement(
        residual[:2], jacobian, noise, MAX_CHI_SQUARED
    )
