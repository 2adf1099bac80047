"""Whether a pose candidate belongs to a hypothesis, and the filter's state if it does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from agcosplace_ros.core.geo import compute_worst_axis_sigma
from agcosplace_ros.core.records import Propagation
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.estimator import advance_state, remove_inertial_sources
from agcosplace_ros.navigate.filter.match_update import (
    MAX_HORIZONTAL_CHI_SQUARED,
    MatchMeasurement,
    fuse_match,
    initialize_from_match,
    is_position_consistent,
)
from agcosplace_ros.navigate.filter.propagation import reset_inertial_errors
from agcosplace_ros.navigate.filter.state import CAMERA_POSITION, POSITION, VELOCITY, FilterState
from agcosplace_ros.navigate.hypotheses.hypothesis import (
    CONFIRMED_LOG_ODDS,
    VIEW_EVIDENCE,
    Hypothesis,
    MapOffset,
    MapUncertainty,
)
from agcosplace_ros.navigate.hypotheses.search import Observation
from agcosplace_ros.navigate.steps import Step

MAP_SHIFT_FRACTION = 0.3
"""Assumed: how much of a submap's offset may change between two matches, as at a mosaic's seam."""
MIN_ALIAS_SIGMA_M = 1.0
"""A track tighter than this cannot slip by a period: the finest that matches is a few metres."""
MIN_INERTIAL_ERROR_M = 1.0
"""A smaller miss is within a match's own noise, and decides nothing."""
INITIAL_SPEED_SIGMA_M_S = 3.0
"""Assumed: how far a faulty source may already have dragged the velocity."""


@dataclass(frozen=True)
class AssociationContext:
    terrain: Terrain
    max_speed_m_s: float
    steps: Sequence[Step]
    """The recent steps, which may go on past the exposure."""


@dataclass(frozen=True)
class Association:
    hypothesis: Hypothesis
    """With the match fused, and its evidence not yet counted."""
    observation: Observation
    overruled_source: Propagation | None = None
    """The inertial source that this match showed to be wrong."""


def associate_observations(
    hypothesis: Hypothesis, observations: Sequence[Observation], context: AssociationContext
) -> Association | None:
    """Fuse the nearest of `observations` that passes the gate, accepted ones first."""
    position_m = hypothesis.state.mean[CAMERA_POSITION][:2]

    def rank_observation(observation: Observation) -> tuple[bool, float]:
        candidate = observation.match.candidate
        return not candidate.is_accepted, math.dist(candidate.position_m[:2], position_m)

    for observation in sorted(observations, key=rank_observation):
        if association := _associate_observation(hypothesis, observation, context):
            return association
    return None


def get_map_uncertainty(match: MatchMeasurement) -> MapUncertainty:
    candidate = match.candidate
    return MapUncertainty(
        candidate.map_sigma_m,
        candidate.map_altitude_sigma_m,
        candidate.map_heading_sigma_deg,
        candidate.submap_id,
    )


def _associate_observation(
    hypothesis: Hypothesis, observation: Observation, context: AssociationContext
) -> Association | None:
    state, match, terrain = hypothesis.state, observation.match, context.terrain
    candidate, fused, overruled_source = match.candidate, None, None
    if not candidate.is_accepted:
        # It was sought where the track expects it, so fusing it would only entrench the track.
        is_near = not hypothesis.is_vague and is_position_consistent(state, match)
        return Association(hypothesis, observation) if is_near else None
    shift_sigma_m = _compute_map_shift_sigma_m(hypothesis, match)
    if state.has_map_pose and match.has_pose:
        fused = fuse_match(state, match, terrain)
        is_disputed = fused is None or state.has_rejected_motion
        if is_disputed and (visual := _fuse_without_inertial_sources(hypothesis, match, context)):
            fused, overruled_source = visual, state.propagation
        if fused is None and observation.is_unique:
            fused = fuse_match(state, match, terrain, shift_sigma_m)
    if fused is None:
        # One outlier must not discard what a running filter has learnt, but a second does.
        is_failing = hypothesis.miss_count > 0 or not (state.is_continuous and match.has_pose)
        is_restartable = (observation.is_unique and is_failing) or not state.has_map_pose
        if is_restartable and is_position_consistent(state, match, shift_sigma_m):
            if state.has_map_pose and state.is_continuous and not match.has_pose:
                return Association(hypothesis, observation)  # A `place` is too coarse to fuse.
            fused = initialize_from_match(match, terrain)
            # A stated tilt may move the camera far within the candidate's own covariance.
            if not _are_positions_consistent(state, fused, shift_sigma_m):
                return None
        elif observation.is_unique and _is_reachable(state, match, context.max_speed_m_s):
            hypothesis, fused = _demote(hypothesis), initialize_from_match(match, terrain)
    if fused is None:
        return None
    return Association(_adopt_state(hypothesis, fused, observation), observation, overruled_source)


def _compute_map_shift_sigma_m(hypothesis: Hypothesis, match: MatchMeasurement) -> float:
    last, sigma_m = hypothesis.map_uncertainty, match.candidate.map_sigma_m
    if last.submap_id != match.candidate.submap_id:
        return math.hypot(last.sigma_m, sigma_m)
    alias_sigma_m = hypothesis.alias_sigma_m if math.isfinite(hypothesis.alias_sigma_m) else 0
    return math.hypot(MAP_SHIFT_FRACTION * sigma_m, alias_sigma_m)


def _fuse_without_inertial_sources(
    hypothesis: Hypothesis, match: MatchMeasurement, context: AssociationContext
) -> FilterState | None:
    """Let the match decide a conflict: rerun the steps since the last match by the images alone.

    Return that state, with the match fused, if it predicted the match clearly better.
    """
    inertial, state = hypothesis.state, hypothesis.matched_state.copy()
    error_m = match.compute_point_error_m(
        inertial.R_map_from_camera, inertial.mean[CAMERA_POSITION]
    )
    if inertial.propagation is Propagation.MOTION_MODEL or error_m < MIN_INERTIAL_ERROR_M:
        return None
    if context.steps[0].stamp_ns > state.stamp_ns:
        return None
    reset_inertial_errors(state, match.step.time_offset_s)
    state.variances[VELOCITY] += INITIAL_SPEED_SIGMA_M_S**2
    for step in context.steps:
        if state.stamp_ns < step.stamp_ns <= inertial.stamp_ns:
            state = advance_state(state, remove_inertial_sources(step), context.terrain)
    if not state.is_continuous or state.aided_ns != state.stamp_ns:
        return None
    if (
        match.compute_point_error_m(state.R_map_from_camera, state.mean[CAMERA_POSITION])
        > error_m / 2
    ):
        return None
    return fuse_match(state, match, context.terrain)


def _are_positions_consistent(
    first: FilterState, second: FilterState, extra_sigma_m: float
) -> bool:
    distance_m = math.dist(first.mean[POSITION][:2], second.mean[POSITION][:2])
    sigma_m = math.hypot(first.position_sigma_m, second.position_sigma_m, extra_sigma_m)
    return (distance_m / sigma_m) ** 2 < MAX_HORIZONTAL_CHI_SQUARED


def _is_reachable(state: FilterState, match: MatchMeasurement, max_speed_m_s: float) -> bool:
    """Whether an aircraft that nothing has followed could have flown to the match."""
    distance_m = math.dist(state.mean[POSITION][:2], match.candidate.position_m[:2])
    gap_s = (state.stamp_ns - state.aided_ns) / 1e9
    return not state.is_continuous and distance_m < max_speed_m_s * gap_s


def _demote(hypothesis: Hypothesis) -> Hypothesis:
    """Make it a new track, which one further view confirms no sooner than a cold start."""
    return replace(
        hypothesis,
        identity=object(),
        log_odds=min(hypothesis.log_odds, CONFIRMED_LOG_ODDS - VIEW_EVIDENCE - 1),
        is_confirmed=False,
        is_from_initial_position=False,
        view_count=0.0,
        view_centres_m=(),
        map_offset=MapOffset(),
    )


def _adopt_state(
    hypothesis: Hypothesis, fused: FilterState, observation: Observation
) -> Hypothesis:
    prior, candidate = hypothesis.state, observation.match.candidate
    if hypothesis.is_vague:
        hypothesis = _demote(hypothesis)
    alias_sigma_m, prior_sigma_m = hypothesis.alias_sigma_m, prior.position_sigma_m
    if hypothesis.is_from_initial_position and not hypothesis.match_count:
        hypothesis = replace(hypothesis, map_offset=_estimate_map_offset(prior, fused, observation))
        prior_sigma_m = math.hypot(prior_sigma_m, candidate.map_sigma_m)
    if observation.is_unique and (observation.is_global or math.isfinite(alias_sigma_m)):
        alias_sigma_m = 0.0
    elif observation.is_aliased and prior_sigma_m > MIN_ALIAS_SIGMA_M:
        shift_m = math.dist(prior.mean[POSITION][:2], fused.mean[POSITION][:2])
        alias_sigma_m = max(alias_sigma_m, prior_sigma_m, shift_m / 2)
    return replace(
        hypothesis,
        state=fused,
        matched_state=fused,
        map_uncertainty=get_map_uncertainty(observation.match),
        alias_sigma_m=alias_sigma_m,
        match_count=hypothesis.match_count + 1,
    )


def _estimate_map_offset(
    stated: FilterState, matched: FilterState, observation: Observation
) -> MapOffset:
    """An initial position is on the Earth and a match is on the map: they differ by its offset."""
    if observation.is_aliased:
        return MapOffset()
    map_variance_m2 = observation.match.candidate.map_sigma_m**2
    covariance_m2 = stated.covariance[POSITION, POSITION] + matched.covariance[POSITION, POSITION]
    gain = map_variance_m2 / (map_variance_m2 + compute_worst_axis_sigma(covariance_m2) ** 2)
    difference_m = stated.mean[POSITION][:2] - matched.mean[POSITION][:2]
    return MapOffset(gain * difference_m, gain, np.array(matched.mean[POSITION][:2]))
