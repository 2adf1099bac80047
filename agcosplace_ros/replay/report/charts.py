"""A replay's records as SVG paths, of a size that does not grow with the flight."""

import math
from dataclasses import dataclass

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.replay.score import drop_nan
from agcosplace_ros.replay.tracks import find_runs

CHART_SIZE = 1000
"""Every chart is drawn this many units wide."""
TIME_BINS = 500
MAX_TRACK_POINTS = 3000
# With no more frames than this, each is drawn as a dot.
SPARSE_FRAMES = 300
Tick = tuple[float, str]
"""A percentage of the way along an axis, and its label."""


def make_line_path(x: Array, y: Array) -> str:
    """A path through the points, broken wherever one is NaN. A lone point becomes a dot."""
    parts = []
    for start, end in find_runs(np.isfinite(x) & np.isfinite(y)):
        points = zip(x[start:end].tolist(), y[start:end].tolist(), strict=True)
        parts.append("M" + " ".join(f"{a:.1f},{b:.1f}" for a, b in points) + "h0")
    return "".join(parts)


def make_dot_path(x: Array, y: Array) -> str:
    is_finite = np.isfinite(x) & np.isfinite(y)
    points = zip(
        subsample_values(x[is_finite]).tolist(),
        subsample_values(y[is_finite]).tolist(),
        strict=True,
    )
    return "".join(f"M{a:.1f},{b:.1f}h0" for a, b in points)


def subsample_values(values: Array) -> Array:
    return values[:: len(values) // MAX_TRACK_POINTS + 1]


def round_tick_step(span: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that fits in the span."""
    power = 10.0 ** math.floor(math.log10(span))
    return max((step * power for step in (2, 5) if step * power <= span), default=power)


class TimeAxis:
    """Frames gathered into bins along the flight's time, or by count if they carry no time."""

    def __init__(self, time_s: Array) -> None:
        minutes = time_s[-1] > 600
        if time_s[-1] > time_s[0]:
            self.label = f"{'Minutes' if minutes else 'Seconds'} from the first frame"
            positions = time_s / (60 if minutes else 1)
        else:
            self.label, positions = "Frame", np.arange(len(time_s), dtype=float)
        start, span = float(positions[0]), float(positions[-1] - positions[0]) or 1
        self._x = (positions - start) * (CHART_SIZE / span)
        self.is_sparse = len(time_s) <= SPARSE_FRAMES
        bins = np.arange(len(time_s)) if self.is_sparse else self._x // (CHART_SIZE / TIME_BINS)
        self._starts = np.flatnonzero(np.diff(bins, prepend=-1))
        self.x = self._x[self._starts]
        step = round_tick_step(span / 3)
        ticks = np.arange(math.ceil(start / step) * step, start + span * 1.001, step)
        self.ticks: list[Tick] = [(100 * (tick - start) / span, f"{tick:g}") for tick in ticks]

    def find_bin_maxima(self, values: Array) -> Array:
        """The index of the frame with the largest value in each bin."""
        parts = np.split(np.nan_to_num(values, nan=-np.inf), self._starts[1:])
        return self._starts + np.array([part.argmax() for part in parts])

    def make_band_path(self, marked: Array) -> str:
        """Full-height boxes over every bin that holds a marked frame."""
        edges = np.concatenate([[0], (self.x[1:] + self.x[:-1]) / 2, [CHART_SIZE]])
        spans = edges[find_runs(np.logical_or.reduceat(marked, self._starts))]
        return "".join(f"M{a:.1f},0H{max(b, a + 1):.1f}V{CHART_SIZE}H{a:.1f}z" for a, b in spans)


@dataclass(frozen=True)
class LogDistanceAxis:
    """Logarithmic, so that a false fix and a half-metre error can share one chart."""

    low: int
    high: int
    """Powers of ten."""

    @classmethod
    def from_series(cls, *series_m: Array) -> "LogDistanceAxis":
        values_m = np.concatenate([*map(drop_nan, series_m), [1.0]])
        high = max(math.ceil(math.log10(values_m.max())), 1)
        typical_m = float(np.percentile(values_m[values_m > 0], 3))
        return cls(min(max(math.floor(math.log10(typical_m)), -2), high - 2), high)

    def compute_y(self, values_m: Array) -> Array:
        powers = np.log10(np.maximum(values_m, 10.0**self.low))
        return CHART_SIZE * (self.high - powers) / (self.high - self.low)

    @property
    def ticks(self) -> list[Tick]:
        steps = (1, 3) if self.high - self.low <= 3 else (1,)
        values_m = [step * 10.0**power for power in range(self.low, self.high) for step in steps]
        ticks = [
            (float(self.compute_y(np.array(value_m))) * 100 / CHART_SIZE, format_length(value_m))
            for value_m in (*values_m, 10.0**self.high)
        ]
        return [(100, f"≤{ticks[0][1]}"), *ticks[1:]]


@dataclass(frozen=True)
class HeightAxis:
    """Linear, from the ground up."""

    step_m: float
    step_count: int

    @classmethod
    def from_series(cls, heights_m: Array) -> "HeightAxis":
        top_m = float(drop_nan(heights_m).max(initial=1))
        step_m = round_tick_step(top_m / 2)
        return cls(step_m, math.ceil(top_m / step_m))

    def compute_y(self, heights_m: Array) -> Array:
        return CHART_SIZE * (1 - np.maximum(heights_m, 0) / (self.step_m * self.step_count))

    @property
    def ticks(self) -> list[Tick]:
        return [
            (100 * (1 - index / self.step_count), format_length(index * self.step_m))
            for index in range(self.step_count + 1)
        ]


def format_length(length_m: float) -> str:
    return f"{length_m / 1000:g} km" if length_m >= 1000 else f"{length_m:g} m"
