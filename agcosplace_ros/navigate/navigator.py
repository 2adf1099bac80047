"""The only state of navigation: sensor samples, frames and map matches in, an estimate out.

It knows nothing of threads or the wall clock. The caller runs each `SearchRequest`, and hands back
its outcome whenever that is ready.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import UTM_LATITUDES_DEG, Array, compute_distance_m
from agcosplace_ros.core.records import (
    Estimate,
    Frame,
    ImuSample,
    OdometrySample,
    Reason,
)
from agcosplace_ros.core.settings import InitialPositionSettings, Settings
from agcosplace_ros.localize.ortho.matcher import TERRAIN_DATUM_SIGMA_M, UNKNOWN_TERRAIN_SIGMA_M
from agcosplace_ros.maps.store import Map
from agcosplace_ros.navigate.filter.estimator import (
    PROBATION_STEP_COUNT,
    advance_state,
    choose_step_interval_s,
)
from agcosplace_ros.navigate.filter.initialization import SPEED_SIGMAS_M_S, initialize_at_position
from agcosplace_ros.navigate.filter.propagation import propagate_state, reset_inertial_errors
from agcosplace_ros.navigate.filter.state import TIME_OFFSET, FilterState
from agcosplace_ros.navigate.frame_motion import FrameMotion, MotionDetector
from agcosplace_ros.navigate.hypotheses.association import AssociationContext
from agcosplace_ros.navigate.hypotheses.evidence import EvidenceUpdate, weigh_outcome
from agcosplace_ros.navigate.hypotheses.hypothesis import MAX_LOG_ODDS, Hypothesis, MapUncertainty
from agcosplace_ros.navigate.hypotheses.search import SearchOutcome, SearchRequest, SearchScheduler
from agcosplace_ros.navigate.report import EstimateReporter
from agcosplace_ros.navigate.sensors.optical_flow import Keyframe
from agcosplace_ros.navigate.sensors.suite import SensorSuite
from agcosplace_ros.navigate.steps import Step

ISOLATED_FRAME_S = 0.45
"""Frames further apart than this are each matched."""
HISTORY_STEP_COUNT = 200
"""At least 16 s: the longest that a match may be late."""
MAX_OFFSET_CHANGE_S = 0.005
"""In one step: far less than a step's length, so that time never runs backward."""
MAX_INITIAL_DISTANCE_M = 500_000.0
"""Further from the map than this, an initial position is a typing error."""
PROBATION_CONFLICT_WEIGHT = 0.25
"""Against one that a match decided: the images may be the ones at fault."""


@dataclass(frozen=True)
class _Checkpoint:
    """Everything that a frame with a wrong stamp would have changed."""

    hypotheses: tuple[Hypothesis, ...]
    last_step: Step | None
    keyframe: Keyframe | None


class Navigator:
    def __init__(self, site: Map, settings: Settings, reset_count: int = 0) -> None:
        self._site, self._settings = site, settings
        self._map_origin = site.zone.to_latlon(*site.origin_utm_m[:2])
        self._sensors = SensorSuite(settings.camera)
        self._detector, self._scheduler = MotionDetector(site.terrain), SearchScheduler()
        self._reporter = EstimateReporter(site.zone, settings, reset_count)
        self._hypotheses: tuple[Hypothesis, ...] = ()
        self._steps: deque[Step] = deque(maxlen=HISTORY_STEP_COUNT)
        self._pending: tuple[SearchRequest, tuple[Hypothesis, ...]] | None = None
        self._checkpoint = _Checkpoint((), None, None)
        self._initial_position: tuple[Array, float, int | None] | None = None
        self._prediction: FilterState | None = None
        self._frame_fault: Reason | None = None
        self._search_reason = Reason.NO_MATCH
        self._is_frame_linked = False
        self._frame_stamp_ns = 0
        self._frame_estimate: Estimate | None = None

    @property
    def pending_request(self) -> SearchRequest | None:
        """The search whose outcome `process_match` awaits. No other is planned meanwhile."""
        return self._pending[0] if self._pending else None

    @property
    def reset_count(self) -> int:
        return self._reporter.reset_count

    @reset_count.setter
    def reset_count(self, count: int) -> None:
        self._reporter.reset_count = count

    @property
    def is_frame_located(self) -> bool:
        """False if the last frame shows ground that nothing ties to the track."""
        track = self._hypotheses[0].state if self._hypotheses else None
        return self._is_frame_linked or (track is not None and track.aided_ns == track.stamp_ns)

    def process_imu(self, sample: ImuSample) -> None:
        self._sensors.imu.add_sample(sample)

    def process_odometry(self, sample: OdometrySample) -> None:
        self._sensors.odometry.add_sample(sample)

    def set_initial_position(self, stated: InitialPositionSettings, stamp_ns: int | None) -> None:
        """At the next frame, replace every hypothesis by one at `stated`.

        It held at `stamp_ns` on the IMU's clock, or with None it holds at that frame.
        """
        if not UTM_LATITUDES_DEG[0] < stated.latitude < UTM_LATITUDES_DEG[1] or (
            compute_distance_m((stated.latitude, stated.longitude), self._map_origin)
            > MAX_INITIAL_DISTANCE_M
        ):
            raise InputError(
                f"The initial position {stated.latitude:.5f}, {stated.longitude:.5f} is far from "
                f"the map, at {self._map_origin[0]:.5f}, {self._map_origin[1]:.5f}. "
                "Check the order and the signs of latitude and longitude."
            )
        point_m = np.array(self._site.zone.to_utm(stated.latitude, stated.longitude))
        self._initial_position = point_m, stated.sigma_m, stamp_ns

    def process_frame(self, frame: Frame, fault: Reason | None = None) -> None:
        """Take a preprocessed frame whose stamp is later than the last; with `fault`, its stamp."""
        last_step = self._steps[-1] if self._steps else None
        self._checkpoint = _Checkpoint(self._hypotheses, last_step, self._detector.flow.keyframe)
        stamp_ns = self._sensors.to_imu_clock(frame.stamp_ns)
        is_isolated = stamp_ns - self._frame_stamp_ns > ISOLATED_FRAME_S * 1e9
        self._frame_stamp_ns, self._frame_estimate = stamp_ns, None
        track = self._hypotheses[0].state if self._hypotheses else None
        interval_s = choose_step_interval_s(None if self._initial_position else track)
        if last_step and stamp_ns - last_step.stamp_ns < interval_s * 1e9:
            return
        step = self._sensors.make_frame_step(frame, last_step.stamp_ns if last_step else None)
        seen = FrameMotion(step, fault) if fault else self._detector.add_motion(frame, step, track)
        step = self._mark_rest(seen.step, track)
        self._frame_fault, self._is_frame_linked = seen.fault, bool(seen.fault or step.motion)
        self._steps.append(step)
        self._set_hypotheses(self._advance_hypotheses(self._hypotheses, step))
        if self._initial_position:
            self._apply_initial_position()
        if not seen.fault and self._pending is None:
            request = self._scheduler.plan_search(frame, step, self._hypotheses, is_isolated)
            self._pending = (request, self._hypotheses) if request else None
        if track:
            self._check_sensors(step, seen.key_stamp_ns, frame.stamp_ns)

    def discard_last_frame(self) -> None:
        """Undo `process_frame`, for a frame whose stamp has proved wrong."""
        checkpoint = self._checkpoint
        if self._steps and self._steps[-1] is not checkpoint.last_step:
            self._steps.pop()
        self._set_hypotheses(checkpoint.hypotheses)
        self._pending, self._detector.flow.keyframe = None, checkpoint.keyframe

    def cancel_search(self) -> None:
        self._pending = None

    def process_match(self, outcome: SearchOutcome) -> EvidenceUpdate | None:
        """Fuse at the exposure, then repeat the later steps. None if `outcome` is obsolete."""
        if self._pending is None or self._pending[0] is not outcome.request:
            return None
        hypotheses, exposure = self._pending[1], outcome.request.step
        self._pending = None
        self._scheduler.record_outcome(outcome)
        if exposure.stamp_ns < self._steps[0].stamp_ns:
            return None
        max_speed_m_s = self._settings.tracking.max_speed_m_s
        context = AssociationContext(self._site.terrain, max_speed_m_s, self._steps)
        update = weigh_outcome(hypotheses, outcome, context)
        hypotheses = update.hypotheses
        for step in self._steps:
            if step.stamp_ns > exposure.stamp_ns:
                hypotheses = self._advance_hypotheses(hypotheses, step)
        self._set_hypotheses(hypotheses)
        self._search_reason = outcome.result.reason or Reason.WEAK_GEOMETRY
        if any(observation.is_aliased for observation in outcome.observations):
            self._search_reason = outcome.result.reason or Reason.AMBIGUOUS
        if update.is_contradicted:
            self._search_reason = Reason.CONTRADICTS_TRACK
        if association := update.association:
            match, sensors = association.observation.match, self._sensors
            if association.overruled_source:
                sensors.report_conflict(association.overruled_source, 1)
            if match.has_pose and association.observation.is_unique:
                is_stated = sensors.is_stated_gimbal
                sensors.extrinsics_check.add_match(match.R_map_from_camera, exposure, is_stated)
        return update

    def get_frame_estimate(self) -> Estimate:
        """Return the estimate at the exposure of the last frame."""
        self._frame_estimate = self._frame_estimate or self.get_estimate(self._frame_stamp_ns)
        return self._frame_estimate

    def get_estimate(self, stamp_ns: int) -> Estimate:
        """Return the estimate at `stamp_ns` on the IMU's clock, even after the last frame."""
        sensors, state = self._sensors, None
        if self._hypotheses and self._hypotheses[0].is_established:
            state = self._predict_state(stamp_ns)
        reason = self._frame_fault or self._search_reason
        estimate = self._reporter.make_estimate(
            stamp_ns, self._hypotheses, state, sensors.camera, reason
        )
        warnings = (*sensors.get_warnings(), *estimate.warnings)
        return replace(estimate, time_offset_s=sensors.time_offset_s, warnings=warnings)

    def _set_hypotheses(self, hypotheses: tuple[Hypothesis, ...]) -> None:
        self._hypotheses, self._prediction, self._frame_estimate = hypotheses, None, None

    def _advance_hypotheses(
        self, hypotheses: tuple[Hypothesis, ...], step: Step
    ) -> tuple[Hypothesis, ...]:
        terrain = self._site.terrain
        return tuple(replace(h, state=advance_state(h.state, step, terrain)) for h in hypotheses)

    def _mark_rest(self, step: Step, track: FilterState | None) -> Step:
        if track is None or not (track.is_before_take_off or track.is_near_ground):
            return step
        if step.motion:
            return replace(step, is_at_rest=step.motion.is_still)
        return replace(
            step, is_at_rest=step.has_imu and self._sensors.imu.is_at_rest(step.stamp_ns)
        )

    def _apply_initial_position(self) -> None:
        assert self._initial_position is not None
        point_m, sigma_m, stamp_ns = self._initial_position
        terrain, step = self._site.terrain, self._steps[-1]
        if stamp_ns is not None:
            sigma_m = math.hypot(sigma_m, SPEED_SIGMAS_M_S[0] * (step.stamp_ns - stamp_ns) / 1e9)
        state = initialize_at_position(point_m, sigma_m, step, terrain)
        datum_sigma_m = TERRAIN_DATUM_SIGMA_M if terrain.has_dem else UNKNOWN_TERRAIN_SIGMA_M
        uncertainty = MapUncertainty(0.0, datum_sigma_m)
        stated = Hypothesis(object(), state, state, uncertainty, MAX_LOG_ODDS, is_supported=True)
        self._set_hypotheses((replace(stated, is_confirmed=True, is_from_initial_position=True),))
        self._initial_position = self._pending = None

    def _check_sensors(self, step: Step, key_stamp_ns: int, frame_stamp_ns: int) -> None:
        sensors, state = self._sensors, self._hypotheses[0].state
        if state.has_inertial_conflict:
            sensors.report_conflict(step.propagation, PROBATION_CONFLICT_WEIGHT)
        if state.inertial_agreement_count >= PROBATION_STEP_COUNT:
            change_s = float(state.mean[TIME_OFFSET]) - sensors.time_offset_s
            sensors.time_offset_s += min(max(change_s, -MAX_OFFSET_CHANGE_S), MAX_OFFSET_CHANGE_S)
        if state.image_rotation_rad is None:
            return
        offset_s = sensors.check_gyro(key_stamp_ns, frame_stamp_ns, state.image_rotation_rad)
        if offset_s is not None:
            self._shift_clock(offset_s)

    def _shift_clock(self, time_offset_s: float) -> None:
        """Adopt a coarse time offset. The steps so far were integrated at the wrong times."""
        shift_ns = round((time_offset_s - self._sensors.time_offset_s) * 1e9)
        self._sensors.time_offset_s, hypotheses = time_offset_s, []
        for hypothesis in self._hypotheses:
            state = hypothesis.state.copy()
            state.shift_stamps(shift_ns)
            reset_inertial_errors(state, time_offset_s)
            hypotheses.append(replace(hypothesis, state=state, matched_state=state))
        self._frame_stamp_ns += shift_ns
        last_step = replace(self._steps[-1], stamp_ns=self._steps[-1].stamp_ns + shift_ns)
        self._steps, self._pending = deque([last_step], HISTORY_STEP_COUNT), None
        self._set_hypotheses(tuple(hypotheses))

    def _predict_state(self, stamp_ns: int) -> FilterState:
        """What the samples already cover is cached, so that a silent camera costs little."""
        state, sensors = self._hypotheses[0].state, self._sensors
        if state.is_before_take_off and abs(stamp_ns - state.stamp_ns) < 2e9:
            return state
        if self._prediction and self._prediction.stamp_ns <= stamp_ns:
            state = self._prediction
        for end_ns, is_cached in (sensors.get_covered_stamp_ns(stamp_ns), True), (stamp_ns, False):
            if end_ns > state.stamp_ns:
                step, state = sensors.make_blind_step(state.stamp_ns, end_ns), state.copy()
                propagate_state(state, step)
                self._prediction = state if is_cached else self._prediction
        return state
