"""The integrity stage: who may act on an estimate, and whether GPS or vision gives the position.

Time comes from the stamps alone, so the node and replay agree.
"""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from agcosplace_ros.core.geo import apply_offset_m
from agcosplace_ros.core.records import Estimate, Fix, FixKind, NavigationState
from agcosplace_ros.integrity.gps_consistency import Comparison, GpsConsistencyMonitor
from agcosplace_ros.integrity.gps_receiver import GpsReceiver
from agcosplace_ros.integrity.map_offset import OffsetQuery
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsFix, GpsTrust, IntegrityStatus, Source

COMPARISON_PERIOD_S = 0.19
"""Five comparisons a second resolve `hold_s` well enough."""
MAX_LATENESS_S = 5.0
"""An estimate older than the newest by more than this is on a new timeline."""
PENDING_ESTIMATE_COUNT = 32
"""Estimates wait until GPS brackets them; this covers `gps_timeout_s` several times over."""
GPS_SIGMA_M, GPS_ALTITUDE_SIGMA_M = 1.5, 3.0
"""A single-frequency receiver's own error, which the learnt offset and datum inherit (assumed)."""

_GPS_REASONS = {
    GpsTrust.WAITING: "waiting for GPS",
    GpsTrust.TRUSTED: "GPS is healthy",
    GpsTrust.SILENT: "GPS is silent",
    GpsTrust.NO_FIX: "GPS has no fix",
    GpsTrust.UNCERTAIN: "GPS is too uncertain",
    GpsTrust.UNPROVEN: "GPS is back, but not yet proven",
    GpsTrust.DISTRUSTED: "GPS disagrees with vision",
}


class IntegrityMonitor:
    """Takes GPS messages and estimates in any order. Only `reset` clears it. Not thread-safe."""

    def __init__(self, settings: FailoverSettings) -> None:
        self._settings = settings
        self.reset()

    def reset(self) -> None:
        self._receiver = GpsReceiver(self._settings)
        self._consistency = GpsConsistencyMonitor(self._settings)
        self._pending: deque[tuple[float, Estimate]] = deque(maxlen=PENDING_ESTIMATE_COUNT)
        self._queued_stamp_ns: int | None = None
        self._elapsed_s = 0.0
        self._is_gps_unproven = False

    def forget_map_offset(self) -> None:
        """Call it when the map is replaced. Distrust of GPS stays."""
        self._pending.clear()
        self._consistency.forget_map()

    def process_gps(self, fix: GpsFix) -> None:
        self._receiver.add_message(fix)
        self._is_gps_unproven |= self._receiver.is_recovering
        self._compare_pending()

    def evaluate_integrity(self, estimate: Estimate) -> IntegrityStatus:
        self._queue_estimate(estimate)
        self._compare_pending()
        trust, gps_fix = self._receiver.check_health(estimate.stamp_ns)
        if gps_fix is None:
            self._consistency.roll_back_suspect_samples()
            self._consistency.offset.commit_samples(self._elapsed_s)
        state, reason, fix = self._assess_vision(estimate)
        vision_fix, offset_m = self._correct_fix(fix, estimate) if fix else (None, None)
        comparison = self._get_recent_comparison()
        trust = self._assess_gps(trust, gps_fix, vision_fix, estimate)
        source, source_reason = _select_source(trust, vision_fix, comparison is not None)
        return IntegrityStatus(
            estimate,
            state,
            reason,
            vision_fix,
            trust,
            gps_fix,
            source,
            source_reason,
            comparison.distance_m if comparison else None,
            offset_m,
        )

    def _queue_estimate(self, estimate: Estimate) -> None:
        """Advance `_elapsed_s`, a clock that does not follow stamps backward."""
        if self._queued_stamp_ns is not None:
            step_s = (estimate.stamp_ns - self._queued_stamp_ns) / 1e9
            if -MAX_LATENESS_S < step_s < COMPARISON_PERIOD_S:
                return
            self._elapsed_s += min(max(step_s, 0), MAX_LATENESS_S)
            if step_s < 0:
                self._pending.clear()
        self._queued_stamp_ns = estimate.stamp_ns
        if _is_valid_fix(estimate.fix):
            self._pending.append((self._elapsed_s, estimate))

    def _compare_pending(self) -> None:
        while self._pending and self._receiver.has_reached(self._pending[0][1].stamp_ns):
            time_s, estimate = self._pending.popleft()
            if gps := self._receiver.interpolate_fix(estimate.stamp_ns):
                self._consistency.compare_positions(estimate, gps, time_s, self._is_gps_unproven)

    def _get_recent_comparison(self) -> Comparison | None:
        comparison = self._consistency.comparison
        max_age_s = self._settings.gps_timeout_s + self._settings.vision_timeout_s
        is_recent = comparison is not None and self._elapsed_s - comparison.time_s <= max_age_s
        return comparison if is_recent else None

    def _assess_vision(self, estimate: Estimate) -> tuple[NavigationState, str, Fix | None]:
        """Return the state, its reason, and the fix if it may replace GPS."""
        state, fix = estimate.state, estimate.fix
        if not _is_valid_fix(fix):
            return state, estimate.reason.explanation if estimate.reason else "No fix yet.", None
        if self._consistency.is_contradicted(estimate):
            return state, "Healthy GPS disagrees, and the track cannot overrule it.", None
        if state is NavigationState.DEAD_RECKONING:
            return state, f"No map match; propagating by {estimate.propagation.value}.", fix
        if state is NavigationState.CONFIRMED:
            evidence = (
                "the initial position" if estimate.is_from_initial_position else "map matches"
            )
            return state, f"Confirmed by {evidence}.", fix
        if self._consistency.is_verified(estimate):
            return NavigationState.CONFIRMED, "Confirmed by healthy GPS.", fix
        return state, "Too few independent map matches to confirm the track.", None

    def _assess_gps(
        self, health: GpsTrust, gps: GpsFix | None, vision: Fix | None, estimate: Estimate
    ) -> GpsTrust:
        """A fault short of distrust keeps GPS out only while vision can replace it."""
        if self._consistency.is_gps_distrusted:
            return GpsTrust.DISTRUSTED
        if gps is None:
            return health
        if self._is_gps_unproven and not self._receiver.is_recovering:
            # Jamming is often followed by spoofing, so a returning receiver must also agree.
            comparison = self._get_recent_comparison()
            can_check = vision is not None and self._consistency.can_overrule_gps(estimate)
            self._is_gps_unproven = can_check and comparison is not None and not comparison.agrees
        if vision is None:
            return GpsTrust.TRUSTED
        if self._receiver.is_uncertain(gps):
            return GpsTrust.UNCERTAIN if (gps.sigma_m or 0) > vision.sigma_m else GpsTrust.TRUSTED
        return GpsTrust.UNPROVEN if self._is_gps_unproven else GpsTrust.TRUSTED

    def _correct_fix(self, fix: Fix, estimate: Estimate) -> tuple[Fix, tuple[float, float] | None]:
        """Apply the learnt offset and altitude datum, and replace their prior variances."""
        offset = self._consistency.offset
        if not offset.is_known:
            return fix, None
        query = OffsetQuery.from_estimate(estimate, self._elapsed_s)
        prediction = offset.predict_offset(query, include_latency=False)
        east_m, north_m = prediction.offset_m.tolist()
        latitude, longitude = apply_offset_m((fix.latitude, fix.longitude), east_m, north_m)
        covariance = np.diag(np.diag(fix.covariance_enu_m2))
        covariance[:2, :2] = query.relative_covariance_m2 + prediction.covariance_m2
        covariance[:2, :2] += GPS_SIGMA_M**2 * np.eye(2)
        altitude_offset_m = offset.get_altitude_offset_m()
        if altitude_offset_m is not None:
            relative_variance = max(covariance[2, 2] - estimate.altitude_datum_sigma_m**2, 0)
            covariance[2, 2] = relative_variance + GPS_ALTITUDE_SIGMA_M**2
        corrected = replace(
            fix,
            latitude=latitude,
            longitude=longitude,
            altitude_m=fix.altitude_m + (altitude_offset_m or 0),
            east_m=fix.east_m + east_m,
            north_m=fix.north_m + north_m,
            covariance_enu_m2=covariance,
        )
        return corrected, (east_m, north_m)


def _is_valid_fix(fix: Fix | None) -> bool:
    if fix is None or fix.kind is FixKind.UNVERIFIED:
        return False
    speed = 0 if fix.velocity_enu_m_s is None else fix.velocity_enu_m_s.sum()
    return math.isfinite(fix.latitude + fix.longitude + fix.altitude_m + fix.sigma_m + speed)


def _select_source(trust: GpsTrust, vision: Fix | None, is_compared: bool) -> tuple[Source, str]:
    reason = _GPS_REASONS[trust]
    if trust is GpsTrust.TRUSTED:
        return Source.GPS, reason + ("" if is_compared else ", unchecked by vision")
    if trust is GpsTrust.WAITING:
        return Source.NONE, reason
    return (Source.VISION, reason) if vision else (Source.NONE, f"{reason}, and vision has no fix")
