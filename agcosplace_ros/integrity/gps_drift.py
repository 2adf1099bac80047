"""Detection of a GPS drift from velocity, where vision's position is too uncertain to show it."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from agcosplace_ros.core.geo import Array, compute_offset_m
from agcosplace_ros.integrity.map_offset import OffsetSample
from agcosplace_ros.integrity.status import GpsFix

WINDOW_S = 10.0
"""A longer window would detect slower drifts, but velocity errors add up as fast (assumed)."""
LIMIT_SIGMAS = 2.5
"""Velocity sigmas are summed as fully correlated, which already overstates the error."""
MAX_GAP_S = 1.05
"""Velocity is integrated between samples at 1 Hz or faster; a turn spoils longer steps."""
MAX_STEP_FRACTION = 0.5
"""A larger step restarts the window: GPS that snaps back to the truth is not drifting."""
MIN_POSITION_FRACTION = 0.25
"""The positions must separate by this fraction too, or the fault may be in the velocity."""


@dataclass(frozen=True)
class _RunningSums:
    sample: OffsetSample
    gps: GpsFix
    residual_m: Array
    """The displacement of GPS minus the integral of vision's velocity."""
    sigma_m: float


class GpsDriftDetector:
    def __init__(self, min_drift_m: float) -> None:
        self._min_drift_m = min_drift_m
        self._sums: deque[_RunningSums] = deque()

    def detect_drift(self, sample: OffsetSample, gps: GpsFix, sigma_m_s: float | None) -> bool:
        """Add a sample. A `sigma_m_s` of None means no velocity, and restarts the window."""
        sums = self._sums
        step_s = sample.query.time_s - sums[-1].sample.query.time_s if sums else math.inf
        if sigma_m_s is None or step_s > MAX_GAP_S:
            sums.clear()
            if sigma_m_s is not None:
                sums.append(_RunningSums(sample, gps, np.zeros(2), 0))
            return False
        last = sums[-1]
        moved_m = compute_offset_m(
            (last.gps.latitude, last.gps.longitude), (gps.latitude, gps.longitude)
        )
        flown_m = (sample.query.velocity_m_s + last.sample.query.velocity_m_s) / 2 * step_s
        residual_m = last.residual_m + moved_m - flown_m
        if math.dist(moved_m, flown_m) > MAX_STEP_FRACTION * self._min_drift_m:
            sums.clear()
        sums.append(_RunningSums(sample, gps, residual_m, last.sigma_m + sigma_m_s * step_s))
        while sample.query.time_s - sums[0].sample.query.time_s > WINDOW_S:
            sums.popleft()
        drift_m = residual_m - sums[0].residual_m
        separation_m = sample.difference_m - sums[0].sample.difference_m
        limit_m = max(self._min_drift_m, LIMIT_SIGMAS * (sums[-1].sigma_m - sums[0].sigma_m))
        is_separating = separation_m @ drift_m > MIN_POSITION_FRACTION * (drift_m @ drift_m)
        return bool(math.hypot(*drift_m) > limit_m and is_separating)
