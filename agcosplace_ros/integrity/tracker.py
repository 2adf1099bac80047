"""The facade that the node, replay and Python use: sensors in, results and one status out."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

import numpy as np

from agcosplace_ros.core.configuration import build_settings
from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.records import (
    Estimate,
    Frame,
    ImuSample,
    NavigationState,
    OdometrySample,
    Reason,
    Result,
)
from agcosplace_ros.core.settings import InitialPositionSettings
from agcosplace_ros.core.timing import time_stage
from agcosplace_ros.integrity.monitor import IntegrityMonitor
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsFix, IntegrityStatus
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.navigate.hypotheses.search import SearchOutcome, SearchRequest, run_search
from agcosplace_ros.navigate.navigator import ISOLATED_FRAME_S, Navigator
from agcosplace_ros.navigate.report import MAX_UNAIDED_S
from agcosplace_ros.navigate.timeline import StampOrder, Timeline

REPLAY_MATCH_LATENCY_S = 0.2
"""Replay withholds each match this long: about a search of the whole map on two cores."""
POLL_INTERVAL_S = 0.002
SINGLE_FIX_LIFETIME_S = 0.2
"""A frame matched alone has no velocity to carry it further."""
CONSTANT_STAMP_WARNING = (
    "The camera's stamps do not advance, so each frame is matched alone. "
    "Stamp each image at its exposure."
)
_NO_IMAGE = np.zeros((0, 0, 3), np.uint8)


class Tracker:
    """Call `process` and `process_bad_frame` from one thread, and the rest from any.

    With `background` the map is matched on another thread. Without, each match runs at once and is
    withheld for `match_latency_s` of the frames' time, so that results repeat exactly.
    """

    def __init__(
        self,
        localizer: Localizer,
        background: bool = False,
        *,
        failover: FailoverSettings | None = None,
        match_latency_s: float = 0.0,
    ) -> None:
        self.localizer = localizer
        self._background, self._latency_ns = background, round(match_latency_s * 1e9)
        self._executor = ThreadPoolExecutor(1, "map-matching")
        self._lock = threading.RLock()
        self._monitor = IntegrityMonitor(failover or FailoverSettings())
        self._timeline = Timeline()
        self._start_navigator(0)
        if (stated := localizer.settings.initial_position).is_stated:
            self.set_initial_position(stated.latitude, stated.longitude, stated.sigma_m)

    def reset(self) -> None:
        """Forget the track, and all that was learnt about GPS."""
        with self._lock:
            self._monitor.reset()
            self._timeline = Timeline()
            self._start_navigator(self._navigator.reset_count + 1)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def replace_localizer(self, localizer: Localizer) -> None:
        """Go on with another map, from the present fix if it is confirmed. GPS distrust stays."""
        with self._lock:
            estimate = self._status.estimate if self._status else None
            self.localizer = localizer
            self._monitor.forget_map_offset()
            self._start_navigator(self._navigator.reset_count + 1)
            if estimate and estimate.fix and estimate.state is not NavigationState.TENTATIVE:
                fix = estimate.fix
                stated = InitialPositionSettings(fix.latitude, fix.longitude, fix.sigma_m)
                with suppress(InputError):  # The new map may be of another region.
                    self._navigator.set_initial_position(stated, estimate.stamp_ns)

    def set_initial_position(self, latitude: float, longitude: float, sigma_m: float) -> None:
        """State where the aircraft is at the next frame. Raises `InputError`."""
        values = {"latitude": latitude, "longitude": longitude, "sigma_m": float(sigma_m)}
        stated = build_settings(InitialPositionSettings, values)
        with self._lock:
            self._navigator.set_initial_position(stated, None)

    def process_imu(self, sample: ImuSample) -> None:
        with self._lock:
            self._navigator.process_imu(sample)

    def process_odometry(self, sample: OdometrySample) -> None:
        with self._lock:
            self._navigator.process_odometry(sample)

    def process_gps(self, fix: GpsFix) -> None:
        """GPS reaches the integrity status alone, never a `Result`."""
        with self._lock:
            self._monitor.process_gps(fix)

    def process(self, frame: Frame, next_frame_ready: threading.Event | None = None) -> Result:
        """Return the fix at the frame's exposure, or the reason for none.

        It waits for the frame's own match if it has no fix otherwise or if frames are far apart,
        and in the background only until `next_frame_ready` is set.
        """
        result = Result(frame.stamp_ns)
        try:
            with time_stage(result.stage_ms, "track"):
                frame = self.localizer.preprocess(frame)
        except FrameError as error:
            return self.process_bad_frame(frame.stamp_ns, str(error))
        return self._process_frame(frame, result, next_frame_ready)

    def process_bad_frame(self, stamp_ns: int, note: str) -> Result:
        """Take the stamp of a frame that could not be decoded. The track may still give a fix."""
        result = Result(stamp_ns, reason=Reason.BAD_FRAME, note=note)
        return self._process_frame(Frame(_NO_IMAGE, stamp_ns), result, None)

    def get_status(self, stamp_ns: int | None = None) -> IntegrityStatus:
        """Return the status at `stamp_ns` on the IMU's clock; by default, at the last frame."""
        with self._lock:
            if stamp_ns is None:
                return self._status or self.get_status(0)
            if self._single_estimate:
                return self._monitor.evaluate_integrity(self._age_single_estimate(stamp_ns))
            search = self._search[1] if self._background and self._search else None
            # A failed search is left for `process`, which raises to its caller.
            if search and search.done() and not search.exception():
                self._deliver_match()
            return self._monitor.evaluate_integrity(self._navigator.get_estimate(stamp_ns))

    def _start_navigator(self, reset_count: int) -> None:
        self._navigator = Navigator(self.localizer.map, self.localizer.settings, reset_count)
        self._search: tuple[SearchRequest, Future[SearchOutcome]] | None = None
        self._delivered: Result | None = None
        self._status: IntegrityStatus | None = None
        self._single_estimate: Estimate | None = None

    def _process_frame(
        self, frame: Frame, result: Result, next_frame_ready: threading.Event | None
    ) -> Result:
        with self._lock:
            order = self._timeline.classify_stamp(frame.stamp_ns)
        if order is StampOrder.CONSTANT or not self.localizer.settings.tracking.enabled:
            return self._process_alone(frame, result)
        if order is StampOrder.LATE:
            note = "the frame's stamp is not after the previous one, so it was skipped"
            return replace(result, reason=Reason.BAD_FRAME, note=note)
        with self._lock, time_stage(result.stage_ms, "track"):
            if order is StampOrder.RESTARTED:
                self._start_navigator(self._navigator.reset_count + 1)
                result = replace(result, note="time went back, so tracking starts afresh")
            elif order is StampOrder.AFTER_OUTLIER:
                self._navigator.discard_last_frame()
            self._single_estimate = None
            if self._search and self._is_match_due(frame.stamp_ns):
                self._deliver_match()
            self._navigator.process_frame(frame, result.reason)
            estimate = self._navigator.get_frame_estimate()
            search = self._start_search()
            must_wait = search is not None and self._must_wait(estimate)
        if search and (must_wait or not self._background):
            interruptible = next_frame_ready if self._background else None
            while not search.done() and not (interruptible and interruptible.is_set()):
                wait([search], POLL_INTERVAL_S if interruptible else None)
        with self._lock, time_stage(result.stage_ms, "track"):
            if must_wait and self._search and self._search[1].done():
                self._deliver_match()
            return self._finish_frame(result)

    def _start_search(self) -> Future[SearchOutcome] | None:
        request = self._navigator.pending_request
        if request is None or (self._search and self._search[0] is request):
            return None
        self._search = request, self._executor.submit(run_search, self.localizer, request)
        return self._search[1]

    def _must_wait(self, estimate: Estimate) -> bool:
        interval_s = self._timeline.interval_s
        if interval_s is None or interval_s > ISOLATED_FRAME_S:
            return True
        has_fix = estimate.fix is not None and self._navigator.is_frame_located
        return not has_fix if self._background else not self._latency_ns

    def _is_match_due(self, stamp_ns: int) -> bool:
        assert self._search is not None
        request, search = self._search
        if self._background:
            return search.done()
        return stamp_ns - request.frame.stamp_ns >= self._latency_ns - 1000

    def _deliver_match(self) -> None:
        assert self._search is not None
        (request, search), self._search = self._search, None
        if search.exception():
            self._navigator.cancel_search()
        outcome = search.result()
        update, note = self._navigator.process_match(outcome), ""
        if update and update.is_contradicted:
            note = "a match contradicts the track, and is held back"
        association = update.association if update else None
        self._delivered = Result(
            request.frame.stamp_ns,
            candidates=outcome.result.retrieved,
            match=association.observation.match.candidate.match if association else None,
            stage_ms=outcome.result.stage_ms,
            agreement=outcome.result.agreement,
            note=note,
        )

    def _finish_frame(self, result: Result) -> Result:
        previous, estimate = self._status, self._navigator.get_frame_estimate()
        self._status = self._monitor.evaluate_integrity(estimate)
        if delivered := self._delivered:
            self._delivered = None
            result = replace(
                delivered,
                stamp_ns=result.stamp_ns,
                reason=result.reason,
                stage_ms=result.stage_ms,
                note=result.note or delivered.note,
                match_stamp_ns=delivered.stamp_ns,
            )
            result.stage_ms.update(delivered.stage_ms)
        has_restarted = previous and previous.estimate.reset_count != estimate.reset_count
        # Photos far apart in time each start a new track, which is no news.
        if has_restarted and not result.note and (self._timeline.interval_s or 0) < MAX_UNAIDED_S:
            result = replace(result, note="the track restarted at another position")
        if estimate.fix and self._navigator.is_frame_located:
            return replace(result, fix=estimate.fix, reason=None)
        return replace(result, reason=result.reason or estimate.reason or Reason.NO_MATCH)

    def _process_alone(self, frame: Frame, result: Result) -> Result:
        if result.reason is None:
            match = self._executor.submit(self.localizer.match_frame, frame).result()
            result = self.localizer.make_result(frame, match)
            result = replace(result, match_stamp_ns=frame.stamp_ns)
        with self._lock:
            self._navigator.reset_count += 1
            self._single_estimate = Estimate(
                frame.stamp_ns,
                NavigationState.TENTATIVE if result.fix else NavigationState.INITIALIZING,
                result.fix,
                result.reason,
                match_age_s=0,
                independent_view_count=1,
                reset_count=self._navigator.reset_count,
                warnings=(CONSTANT_STAMP_WARNING,) * self.localizer.settings.tracking.enabled,
            )
            self._status = self._monitor.evaluate_integrity(self._single_estimate)
        return result

    def _age_single_estimate(self, stamp_ns: int) -> Estimate:
        estimate = self._single_estimate
        assert estimate is not None
        if estimate.fix and abs(stamp_ns - estimate.stamp_ns) > SINGLE_FIX_LIFETIME_S * 1e9:
            estimate = replace(
                estimate, state=NavigationState.LOST, fix=None, reason=Reason.TOO_UNCERTAIN
            )
        return replace(estimate, stamp_ns=stamp_ns)
