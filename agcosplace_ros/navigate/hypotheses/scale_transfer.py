"""Gives an initial position in flight the scale that its image motion lacks.

A repeat or a look-alike is at the wrong location, but shows the camera's height and heading.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agcosplace_ros.navigate.filter.estimator import advance_state
from agcosplace_ros.navigate.filter.state import (
    CAMERA_ATTITUDE,
    CAMERA_POSITION,
    POSITION,
    SIZE,
    FilterState,
)
from agcosplace_ros.navigate.hypotheses.association import AssociationContext
from agcosplace_ros.navigate.hypotheses.hypothesis import Hypothesis
from agcosplace_ros.navigate.hypotheses.search import Observation
from agcosplace_ros.navigate.rotations import compute_rotation_vector

HEIGHT_SIGMA_FRACTION, HEADING_SIGMA_RAD = 0.1, math.radians(4)
"""Assumed: how alike in size and orientation two things that match are."""
MAX_HEADING_CHI_SQUARED = 1.0
"""The stated heading's sigma is generous, and a look-alike may be turned."""


def transfer_scale(
    hypothesis: Hypothesis, observations: Sequence[Observation], context: AssociationContext
) -> Hypothesis:
    """Rerun the steps since an initial position with no height, at that of the best match."""
    state = hypothesis.state
    matches = [o.match for o in observations if o.match.candidate.is_accepted and o.match.has_pose]
    if hypothesis.match_count or state.key_stamp_ns is not None or not matches:
        return hypothesis
    match, start = max(matches, key=lambda each: each.candidate.score), hypothesis.matched_state
    has_heading = match.step.attitude is not None and match.step.attitude.has_heading
    if context.steps[0].stamp_ns > start.stamp_ns or match.step.camera.is_gimbal or not has_heading:
        return hypothesis
    height_m = match.candidate.position_m[2] - match.candidate.ground_point_m[2]
    rerun = start.copy()
    altitude_m = rerun.ground_pivot_m[2] + height_m
    rerun.reset_entries(POSITION.stop - 1, altitude_m, HEIGHT_SIGMA_FRACTION * height_m)
    rerun.clone_entries(POSITION, CAMERA_POSITION)
    rerun.is_before_take_off = False
    rerun.set_keyframe()
    for step in context.steps:
        if start.stamp_ns < step.stamp_ns <= state.stamp_ns:
            rerun = advance_state(rerun, step, context.terrain)
    turn_rad = compute_rotation_vector(match.R_map_from_camera @ rerun.R_map_from_camera.T)
    _fuse_heading(rerun, turn_rad[2])
    return replace(hypothesis, state=rerun)


def _fuse_heading(state: FilterState, residual_rad: float) -> None:
    jacobian, noise = np.eye(1, SIZE, CAMERA_ATTITUDE.stop - 1), np.array([[HEADING_SIGMA_RAD**2]])
    state.fuse_measurement(np.array([residual_rad]), jacobian, noise, MAX_HEADING_CHI_SQUARED)
