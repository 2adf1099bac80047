"""The comparison of GPS with vision at one instant, and which of them is believed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from agcosplace_ros.core.geo import compute_offset_m
from agcosplace_ros.core.records import Estimate, NavigationState
from agcosplace_ros.integrity.gps_drift import GpsDriftDetector
from agcosplace_ros.integrity.map_offset import GPS_NOISE_M, MapOffset, OffsetQuery, OffsetSample
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsFix

LIMIT_SIGMAS = 4.0
"""A two-dimensional normal residual exceeds it with probability 3e-4."""
AGREEMENT_FRACTION = 0.6
"""Hysteresis: agreement is a residual within this fraction of the limit (2.4 sigma, 94%)."""
DRIFT_LIMIT_FACTOR = 1.5
"""The drift test's least limit, in units of `disagreement_m`: it has no offset to refer to."""
OFFSET_PRIOR_SIGMAS = 3.0
"""`max_offset_m` is taken as this many sigmas of the map's offset."""
OVERRULING_VIEW_COUNT = 4.0
"""A 150 m copy of mapped ground gives up to about 2.7 independent views from 70 m."""
INITIAL_POSITION_VIEW_COUNT = 2.0
"""An initial position may be mistyped or out of date, so it needs matches to overrule GPS."""


@dataclass(frozen=True)
class Comparison:
    time_s: float
    distance_m: float
    limit_m: float
    is_drifting: bool = False

    @property
    def agrees(self) -> bool:
        return self.distance_m <= AGREEMENT_FRACTION * self.limit_m and not self.is_drifting

    @property
    def exceeds_limit(self) -> bool:
        return self.distance_m > self.limit_m or self.is_drifting


class GpsConsistencyMonitor:
    """Learns the offset while GPS agrees with vision, and distrusts GPS when it does not."""

    def __init__(self, settings: FailoverSettings) -> None:
        self._settings = settings
        self._clear_offset()
        self._drift = GpsDriftDetector(DRIFT_LIMIT_FACTOR * settings.disagreement_m)
        self.comparison: Comparison | None = None
        self.is_gps_distrusted = False
        self._verified_track: int | None = None
        self._contradicted_track: int | None = None
        self._agreeing_since_s = self._exceeding_since_s = math.inf
        self._suspect_sample: OffsetSample | None = None

    def forget_map(self) -> None:
        self._clear_offset()
        self.comparison = self._suspect_sample = self._verified_track = None

    def is_verified(self, estimate: Estimate) -> bool:
        """Return whether healthy GPS has agreed with this track."""
        return estimate.reset_count == self._verified_track

    def is_contradicted(self, estimate: Estimate) -> bool:
        """Return whether GPS disagrees with this track, and the track cannot overrule it."""
        return estimate.reset_count == self._contradicted_track and not (
            estimate.state is NavigationState.CONFIRMED and self.can_overrule_gps(estimate)
        )

    def can_overrule_gps(self, estimate: Estimate) -> bool:
        from_initial = estimate.is_from_initial_position
        required_count = INITIAL_POSITION_VIEW_COUNT if from_initial else OVERRULING_VIEW_COUNT
        return estimate.state is not NavigationState.TENTATIVE and (
            self.is_verified(estimate) or estimate.independent_view_count >= required_count
        )

    def compare_positions(
        self, estimate: Estimate, gps: GpsFix, time_s: float, is_gps_recovering: bool
    ) -> None:
        sample = _make_sample(estimate, gps, time_s)
        is_gps_trusted = not (is_gps_recovering or self.is_gps_distrusted)
        comparison = self._compute_comparison(sample, self.offset.is_known)
        if is_gps_trusted and not comparison.agrees and not self.is_verified(estimate):
            # The offset was learnt on another track, which may have been a period of rows off.
            unreferenced = self._compute_comparison(sample, use_offset=False)
            if unreferenced.agrees and self._suspect_sample is None:
                self._clear_offset()
                comparison = unreferenced
        # The step of a new track, or a jump of GPS, must not be taken for a drift.
        is_continuous = self.is_verified(estimate) and not is_gps_recovering
        sigma_m_s = estimate.fix.velocity_sigma_m_s if is_continuous and estimate.fix else None
        is_drifting = self._drift.detect_drift(sample, gps, sigma_m_s)
        self.comparison = comparison = replace(comparison, is_drifting=is_drifting)
        self._update_trust(estimate, comparison, is_gps_recovering)
        if not comparison.agrees:
            if self.is_verified(estimate) and is_gps_trusted:
                self._suspect_sample = sample
        elif is_gps_trusted:
            self._verified_track, self._suspect_sample = estimate.reset_count, None
            if estimate.state is not NavigationState.DEAD_RECKONING or not self.offset.is_known:
                self.offset.add_sample(sample)
        if self.is_gps_distrusted or is_gps_recovering:
            self.roll_back_suspect_samples()

    def roll_back_suspect_samples(self) -> None:
        """If GPS was diverging before it failed, unlearn that divergence."""
        if self._suspect_sample:
            self.offset.roll_back(self._suspect_sample)
            self._suspect_sample = None

    def _update_trust(
        self, estimate: Estimate, comparison: Comparison, is_gps_recovering: bool
    ) -> None:
        time_s, settings = comparison.time_s, self._settings
        agrees, exceeds = comparison.agrees, comparison.exceeds_limit
        self._agreeing_since_s = min(self._agreeing_since_s, time_s) if agrees else math.inf
        if time_s - self._agreeing_since_s >= settings.recover_s:
            self.is_gps_distrusted = False
        # Dead reckoning can be dragged by fog or water, so only a matched track accuses GPS.
        is_accusing = estimate.state is NavigationState.CONFIRMED and self.can_overrule_gps(
            estimate
        )
        is_accusing &= exceeds
        self._exceeding_since_s = min(self._exceeding_since_s, time_s) if is_accusing else math.inf
        if time_s - self._exceeding_since_s >= settings.hold_s:
            self.is_gps_distrusted = True
        if agrees or is_accusing:
            self._contradicted_track = None
        elif exceeds and not (is_gps_recovering or self.is_gps_distrusted):
            self._contradicted_track = estimate.reset_count

    def _compute_comparison(self, sample: OffsetSample, use_offset: bool) -> Comparison:
        settings, query = self._settings, sample.query
        bound_m = max(settings.max_offset_m + LIMIT_SIGMAS * query.sigma_m, settings.disagreement_m)
        difference_m = math.hypot(*sample.difference_m)
        if not use_offset:
            # Any offset within the bound agrees, so there is no hysteresis.
            is_within = difference_m <= bound_m
            limit_m = bound_m / AGREEMENT_FRACTION if is_within else bound_m
            return Comparison(query.time_s, difference_m, limit_m)
        prediction = self.offset.predict_offset(query, include_latency=True)
        residual_m = sample.difference_m - prediction.offset_m
        covariance = prediction.covariance_m2 + query.relative_covariance_m2
        distance_m = math.hypot(*residual_m)
        direction = residual_m / max(distance_m, 1e-9)
        sigma_m = math.sqrt(direction @ covariance @ direction + GPS_NOISE_M**2)
        limit_m = max(settings.disagreement_m, LIMIT_SIGMAS * sigma_m)
        if difference_m > bound_m + settings.disagreement_m:
            # A drift slow enough to be followed still stops at the bound.
            return Comparison(query.time_s, difference_m, bound_m)
        return Comparison(query.time_s, distance_m, limit_m)

    def _clear_offset(self) -> None:
        self.offset = MapOffset(self._settings.max_offset_m / OFFSET_PRIOR_SIGMAS)


def _make_sample(estimate: Estimate, gps: GpsFix, time_s: float) -> OffsetSample:
    fix = estimate.fix
    assert fix is not None
    difference_m = compute_offset_m((fix.latitude, fix.longitude), (gps.latitude, gps.longitude))
    return OffsetSample(
        OffsetQuery.from_estimate(estimate, time_s),
        np.array(difference_m),
        None if gps.altitude_m is None else gps.altitude_m - fix.altitude_m,
    )
