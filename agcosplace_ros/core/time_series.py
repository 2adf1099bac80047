"""Interpolation of time-stamped samples."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")


def blend_linearly(first: Any, second: Any, fraction: float) -> Any:
    return first + (second - first) * fraction


def interpolate_samples(
    samples: Sequence[tuple[float, Value]],
    time: float,
    max_gap: float,
    max_extrapolation: float,
    blend: Callable[[Value, Value, float], Value] = blend_linearly,
) -> Value | None:
    """Return the value at `time` from sorted (time, value) `samples`, all in one time unit.

    Samples at most `max_gap` apart are blended. Otherwise the nearest sample is returned if it is
    within `max_extrapolation`, and None if it is not.
    """
    if not samples:
        return None
    index = bisect.bisect_left(samples, time, key=lambda sample: sample[0])
    before, after = samples[max(index - 1, 0)], samples[min(index, len(samples) - 1)]
    if before[0] < time < after[0] and after[0] - before[0] <= max_gap:
        return blend(before[1], after[1], (time - before[0]) / (after[0] - before[0]))
    nearest_time, nearest = min(before, after, key=lambda sample: abs(sample[0] - time))
    return nearest if abs(nearest_time - time) <= max_extrapolation else None
