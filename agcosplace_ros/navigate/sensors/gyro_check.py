"""Compares the gyro with the rotation that the images show, and explains a mismatch.

Fog and water do not rotate the view, so this needs no map. Only a mismatch that one cause explains
is reported: a time offset, a wrong unit, or wrong axes.
"""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.navigate.rotations import compute_rotation_vector
from agcosplace_ros.navigate.sensors.imu import MAX_CLOCK_OFFSET_S, RATES
from agcosplace_ros.navigate.sensors.sample_buffer import SampleBuffer

WINDOW_S, MIN_WINDOW_S, MIN_PAIR_COUNT = 10.0, 2.8, 8
"""Assumed: a few periods of the wobble that gusts cause."""
CHECK_INTERVAL_S = 1.0
OFFSETS_S = np.arange(-MAX_CLOCK_OFFSET_S, MAX_CLOCK_OFFSET_S + 0.01, 0.02)
MIN_RATE_RAD_S = 0.015
"""Slower rotation is lost in the gyro's bias."""
MAX_AGREEING_RESIDUAL = 0.1
"""As a fraction of the summed squares of the images' rotation."""
MAX_EXPLAINED_RESIDUAL = 0.2
"""As a fraction both of that sum and of the residual without the explanation."""
MIN_AXES_ERROR_RAD = math.radians(10)
"""Assumed: the filter's noise and biases absorb less."""


@dataclass(frozen=True)
class GyroDiagnosis:
    """With no field set, the two agree."""

    time_offset_s: float | None = None
    scale: float | None = None
    """The gyro's readings over the true rates."""
    R_gyro_from_body: Array | None = None
    """From the body's axes, as the camera's extrinsics imply them. It may be a reflection."""
    is_rotation_complete: bool = False
    """Whether the flight turned about enough axes to determine `R_gyro_from_body`."""


class GyroCheck:
    def __init__(self) -> None:
        self._pairs: deque[tuple[int, int, Array]] = deque()
        self._checked_ns = 0

    def add_rotation(self, start_ns: int, end_ns: int, rotation_rad: Array) -> None:
        """The stamps are the camera's; `rotation_rad` is in the body's axes."""
        self._pairs.append((start_ns, end_ns, rotation_rad))
        while end_ns - self._pairs[0][1] > WINDOW_S * 1e9:
            self._pairs.popleft()

    def diagnose_gyro(self, samples: SampleBuffer, time_offset_s: float) -> GyroDiagnosis | None:
        """None if no check is due, or if it is inconclusive."""
        if abs(self._pairs[-1][1] - self._checked_ns) < CHECK_INTERVAL_S * 1e9:
            return None
        self._checked_ns, margin_ns = self._pairs[-1][1], round(MAX_CLOCK_OFFSET_S * 1e9)
        # Samples that have yet to arrive would look like a stopped gyro, and so like an offset.
        newest_ns = int(samples.stamps_ns[-1]) - round(time_offset_s * 1e9)
        pairs = [pair for pair in self._pairs if pair[1] <= newest_ns]
        if len(pairs) < MIN_PAIR_COUNT or pairs[-1][1] - pairs[0][0] < MIN_WINDOW_S * 1e9:
            return None
        first_ns, last_ns = pairs[0][0], pairs[-1][1]
        times_s, rows = samples.get_window(first_ns - margin_ns, last_ns + margin_ns)
        spans_s = (np.array([pair[:2] for pair in pairs]) - (first_ns - margin_ns)) / 1e9
        seen_rad = np.array([pair[2] for pair in pairs])
        if len(rows) < 2 or np.sum(seen_rad**2) < MIN_RATE_RAD_S**2 * np.sum(np.diff(spans_s) ** 2):
            return None
        turns_rad = (rows[1:, RATES] + rows[:-1, RATES]) / 2 * np.diff(times_s)[:, None]
        angles_rad = np.vstack([np.zeros(3), turns_rad.cumsum(axis=0)])
        sensed_rad = _sample_turns(times_s, angles_rad, spans_s + time_offset_s)
        if np.sum((seen_rad - sensed_rad) ** 2) < MAX_AGREEING_RESIDUAL * np.sum(seen_rad**2):
            return GyroDiagnosis()
        shifted_rad = _sample_turns(times_s, angles_rad, spans_s + OFFSETS_S[:, None, None])
        return _explain_mismatch(seen_rad, sensed_rad, shifted_rad)


def _sample_turns(times_s: Array, angles_rad: Array, spans_s: Array) -> Array:
    """Return (..., 3) rotations over (..., 2) spans."""
    ends_rad = np.stack([np.interp(spans_s, times_s, axis) for axis in angles_rad.T], axis=-1)
    return ends_rad[..., 1, :] - ends_rad[..., 0, :]


def _explain_mismatch(
    seen_rad: Array, sensed_rad: Array, shifted_rad: Array
) -> GyroDiagnosis | None:
    limit = MAX_EXPLAINED_RESIDUAL * min(np.sum(seen_rad**2), np.sum((seen_rad - sensed_rad) ** 2))
    by_offset = np.sum((shifted_rad - seen_rad) ** 2, axis=(1, 2))
    explanations = [(by_offset.min(), GyroDiagnosis(float(OFFSETS_S[by_offset.argmin()])))]
    gain = float(np.sum(seen_rad * sensed_rad) / max(np.sum(sensed_rad**2), 1e-12))
    if gain > 0 and not 2 / 3 < gain < 3 / 2:
        residual = np.sum((seen_rad - gain * sensed_rad) ** 2)
        explanations.append((residual, GyroDiagnosis(scale=1 / gain)))
    left, strengths, right = np.linalg.svd(sensed_rad.T @ seen_rad)
    if strengths[2] < 0.05 * strengths[0]:
        left[:, 2] *= np.linalg.det(left @ right)
    axes = left @ right
    if np.linalg.det(axes) < 0 or math.hypot(*compute_rotation_vector(axes)) > MIN_AXES_ERROR_RAD:
        # Three parameters fit more easily than one, so they must fit twice as well.
        residual = 2 * np.sum((seen_rad - sensed_rad @ axes) ** 2)
        is_complete = bool(strengths[1] > 0.05 * strengths[0])
        explanations.append((residual, GyroDiagnosis(None, None, axes, is_complete)))
    residual, diagnosis = min(explanations, key=lambda explanation: explanation[0])
    return diagnosis if residual < limit else None
