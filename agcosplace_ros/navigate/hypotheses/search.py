"""When and where to match the map, and the merging of what the searches of one frame find."""

import math
from dataclasses import dataclass, replace

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Frame
from agcosplace_ros.localize.candidates import MatchResult, SearchRegion
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.navigate.filter.ground import compute_view_centre_m
from agcosplace_ros.navigate.filter.match_update import MatchMeasurement
from agcosplace_ros.navigate.filter.state import (
    CAMERA_ATTITUDE,
    CAMERA_POSITION,
    GROUND_HEIGHT,
    GROUND_SLOPE,
    LOG_FOCAL,
    MAX_LINEAR_TILT_RAD,
)
from agcosplace_ros.navigate.hypotheses.hypothesis import Hypothesis, list_rivals
from agcosplace_ros.navigate.rotations import UP, compute_aligning_vector, make_rotation
from agcosplace_ros.navigate.steps import Step

TRACKING_INTERVAL_S, SEARCHING_INTERVAL_S = 0.95, 0.28
"""Between matches. Just under round figures, so that jitter in the stamps skips no frame."""
GLOBAL_INTERVAL_S, GLOBAL_INTERVAL_AFTER_MISS_S = 10.0, 3.7
"""A failed search of the whole map costs about ten matches at a predicted pose."""
MAX_QUICK_RETRY_COUNT = 2
MIN_REGION_SIGMA_M, MAX_REGION_SIGMA_M = 1.0, 100.0
"""Beyond the larger, the whole map is searched instead."""
TYPICAL_MAP_SIGMA_M = 5.0
"""A raster's default: an initial position is on the Earth, and a region is on the map."""
MAX_HEADING_SIGMA_RAD = 0.15
"""Assumed: an alignment does not converge from a heading further off."""
TRIAL_HEIGHTS_M = np.geomspace(35, 150, 12).tolist()
"""Tried once at an initial position. On like rows, an alignment failed from 14% off in scale."""
TRIAL_SIGMA_FRACTION, MAX_TRIAL_SIGMA_M = 0.04, 8.0
"""Of the height: a region this small is matched at its pose alone, without retrieval."""
LEVELLING_ERROR = 0.2
"""Assumed: a hill is curved, and an orthophoto foreshortens it."""
FOCAL_STEP = 0.01
"""The lens given to the localizer changes in steps, since it caches work for each lens."""
SAME_LOCATION_RANGE_FRACTION, SAME_PLACE_M = 0.06, 30.0
"""4 m from 70 m, which is half the spacing of rows of solar panels."""
RIVAL_SCORE_FRACTION = 0.6
"""Assumed: a candidate with this fraction of the best score could be the true one."""


@dataclass(frozen=True)
class SearchRequest:
    frame: Frame
    step: Step
    lens_log_focal: float
    regions: tuple[SearchRegion, ...]
    view_centres_m: tuple[Array, ...]
    """One for each hypothesis."""
    is_global: bool
    is_global_after_miss: bool


@dataclass(frozen=True)
class Observation:
    """A pose candidate, judged against the others of its frame."""

    match: MatchMeasurement
    is_global: bool
    """A search of the whole map accepted it."""
    is_aliased: bool
    is_dominated: bool = False
    """An accepted candidate elsewhere fits the frame much better."""

    @property
    def is_unique(self) -> bool:
        return self.match.candidate.is_accepted and not (self.is_aliased or self.is_dominated)


@dataclass(frozen=True)
class SearchOutcome:
    request: SearchRequest
    result: MatchResult
    """Of the last search that ran, with the time of all."""
    observations: tuple[Observation, ...]
    detection_probabilities: tuple[float, ...]
    """One for each hypothesis."""
    was_global: bool


class SearchScheduler:
    def __init__(self) -> None:
        self._searched_s = self._searched_globally_s = -math.inf

    def plan_search(
        self, frame: Frame, step: Step, hypotheses: tuple[Hypothesis, ...], is_isolated: bool
    ) -> SearchRequest | None:
        """`is_isolated` says that no other frame is near in time, so none can be waited for."""
        time_s, track = step.stamp_ns / 1e9, hypotheses[0] if hypotheses else None
        is_lost = track is None or not track.is_established or track.is_vague
        is_broken = track is not None and not track.state.is_continuous
        # The first frame whose motion is rejected may be the first of a frozen image.
        is_measured = track is not None and track.state.image_rotation_rad is not None
        if is_measured and hypotheses[0].state.rejected_motion_count == 1 and not is_isolated:
            return None
        is_confirmed = track is not None and track.is_confirmed
        interval_s = SEARCHING_INTERVAL_S
        if track and not is_lost and _is_steady(hypotheses):
            interval_s = TRACKING_INTERVAL_S
        is_urgent = is_isolated or (is_broken and not hypotheses[0].miss_count)
        if abs(time_s - self._searched_s) < interval_s and not is_urgent:
            return None
        miss_count = track.miss_count if track else 0
        is_newly_doubted = int(is_confirmed) <= miss_count < MAX_QUICK_RETRY_COUNT
        self._searched_s, since_global_s = time_s, abs(time_s - self._searched_globally_s)
        log_focal = round(track.state.mean[LOG_FOCAL] / FOCAL_STEP) * FOCAL_STEP if track else 0.0
        assert frame.lens is not None
        lens, scale = frame.lens, math.exp(log_focal)
        lens = replace(lens, fx_px=lens.fx_px * scale, fy_px=lens.fy_px * scale)
        return SearchRequest(
            replace(frame, lens=lens, down_in_camera=step.down_in_camera),
            step,
            log_focal,
            tuple(
                region for hypothesis in hypotheses for region in _list_regions(hypothesis, step)
            ),
            tuple(compute_view_centre_m(hypothesis.state) for hypothesis in hypotheses),
            is_lost or since_global_s >= GLOBAL_INTERVAL_S,
            is_broken
            or is_newly_doubted
            or (is_isolated and not is_confirmed)
            or since_global_s >= GLOBAL_INTERVAL_AFTER_MISS_S,
        )

    def record_outcome(self, outcome: SearchOutcome) -> None:
        if outcome.was_global:
            self._searched_globally_s = outcome.request.step.stamp_ns / 1e9


def run_search(localizer: Localizer, request: SearchRequest) -> SearchOutcome:
    """Do the work of `request`. It touches no state, so any one thread may run it."""
    frame, near, overall = request.frame, None, None
    if request.regions:
        near = localizer.match_frame(frame, request.regions)
    has_hit = near is not None and any(each.is_accepted for each in near.pose_candidates)
    if near is None or request.is_global or (request.is_global_after_miss and not has_hit):
        overall = localizer.match_frame(frame)
    result = overall or near
    assert result is not None
    if near and overall:
        times_ms = near.stage_ms, overall.stage_ms
        names = near.stage_ms | overall.stage_ms
        stage_ms = {name: sum(each.get(name, 0) for each in times_ms) for name in names}
        result = replace(
            overall, stage_ms=stage_ms, agreement=max(near.agreement, overall.agreement)
        )
    return SearchOutcome(
        request,
        result,
        _compare_scores(_merge_candidates(request, near, overall)),
        tuple(localizer.estimate_detection_probability(frame, at) for at in request.view_centres_m),
        overall is not None,
    )


def _is_steady(hypotheses: tuple[Hypothesis, ...]) -> bool:
    """A new doubt is checked at once. One that lasts, as over fog, is not worth the processor."""
    track = hypotheses[0]
    is_doubted = track.miss_count or track.state.has_rejected_motion or track.match_count < 2
    is_doubted = is_doubted and track.miss_count < MAX_QUICK_RETRY_COUNT
    is_contradicted = track.miss_count and any(not other.miss_count for other in hypotheses[1:])
    return not (is_doubted or is_contradicted or list_rivals(hypotheses))


def _list_regions(hypothesis: Hypothesis, step: Step) -> list[SearchRegion]:
    region, state = _make_region(hypothesis), hypothesis.state
    if region is None:
        return []
    is_first_search = not (hypothesis.match_count or hypothesis.miss_count)
    has_heading = step.attitude and step.attitude.has_heading and not step.camera.is_gimbal
    if not (is_first_search and has_heading and region.sigma_m < MAX_TRIAL_SIGMA_M):
        return [region]
    # Retrieval cannot single out one of many like rows, but a pose at the stated position can.
    ground_m, rotation = region.position_m - UP * state.height_m, state.R_map_from_camera
    heights_m = [state.height_m] if step.height_m else TRIAL_HEIGHTS_M
    trials = [
        SearchRegion(ground_m + UP * each, TRIAL_SIGMA_FRACTION * each, rotation)
        for each in heights_m
    ]
    return [region, *trials]


def _make_region(hypothesis: Hypothesis) -> SearchRegion | None:
    state = hypothesis.state
    sigma_m = state.position_sigma_m
    if hypothesis.miss_count and math.isfinite(hypothesis.alias_sigma_m):
        sigma_m = math.hypot(sigma_m, hypothesis.alias_sigma_m)
    if not hypothesis.match_count:
        sigma_m = math.hypot(sigma_m, TYPICAL_MAP_SIGMA_M)
    if sigma_m > MAX_REGION_SIGMA_M:
        return None
    position_m, sigma_m = state.mean[CAMERA_POSITION].copy(), max(sigma_m, MIN_REGION_SIGMA_M)
    has_heading = (
        state.has_map_pose or state.variances[CAMERA_ATTITUDE][2] < MAX_HEADING_SIGMA_RAD**2
    )
    if not has_heading or state.tilt_sigma_rad > MAX_LINEAR_TILT_RAD:
        return SearchRegion(position_m, sigma_m)
    if state.is_terrain_known:
        position_m[2] -= state.mean[GROUND_HEIGHT]
        return SearchRegion(position_m, sigma_m, state.R_map_from_camera)
    # The map is level, so the pose that fits it is the true one with the hillside laid flat.
    slope, centre_m = state.mean[GROUND_SLOPE], compute_view_centre_m(state)
    levelling = make_rotation(compute_aligning_vector(np.append(-slope, 1), UP))
    position_m = centre_m + levelling @ (position_m - centre_m) - UP * state.mean[GROUND_HEIGHT]
    sigma_m = math.hypot(sigma_m, LEVELLING_ERROR * math.hypot(*slope) * state.height_m)
    return SearchRegion(position_m, sigma_m, levelling @ state.R_map_from_camera)


def _merge_candidates(
    request: SearchRequest, near: MatchResult | None, overall: MatchResult | None
) -> list[Observation]:
    """Keep one observation for each location: the better candidate, with the flags of both."""
    observations: list[Observation] = []
    for result in filter(None, (near, overall)):
        for candidate in result.pose_candidates:
            match = MatchMeasurement(candidate, request.step, request.lens_log_focal)
            is_global, is_aliased = (
                result is overall and candidate.is_accepted,
                candidate.is_aliased,
            )
            same = next(
                (each for each in observations if _is_same_location(each.match, match)), None
            )
            if same:
                observations = [each for each in observations if each is not same]
                match = max(same.match, match, key=_rank_match)
                # A search of several regions calls all its candidates aliases, whatever the scores.
                is_aliased = is_aliased or (same.is_aliased and not is_global)
                is_global = is_global or same.is_global
            observations.append(Observation(match, is_global, is_aliased))
    return observations


def _rank_match(match: MatchMeasurement) -> tuple[bool, bool, float]:
    return match.candidate.is_accepted, match.has_pose, match.candidate.score


def _is_same_location(first: MatchMeasurement, second: MatchMeasurement) -> bool:
    if not (first.has_pose and second.has_pose):
        return (
            math.dist(first.candidate.position_m[:2], second.candidate.position_m[:2])
            < SAME_PLACE_M
        )
    error_m = first.compute_point_error_m(second.R_map_from_camera, second.candidate.position_m)
    return error_m < SAME_LOCATION_RANGE_FRACTION * first.range_m


def _compare_scores(observations: list[Observation]) -> tuple[Observation, ...]:
    """Two locations that fit alike are aliases, even if separate searches found them."""
    judged = []
    for observation in observations:
        score = observation.match.candidate.score
        rival_scores = [
            other.match.candidate.score
            for other in observations
            if other is not observation and other.match.candidate.is_accepted
        ]
        best = max(rival_scores, default=0.0)
        is_dominated = score < RIVAL_SCORE_FRACTION * best
        is_aliased = observation.is_aliased or best > RIVAL_SCORE_FRACTION * score
        judged.append(replace(observation, is_aliased=is_aliased, is_dominated=is_dominated))
    return tuple(judged)
