"""The numbers kept for each frame, and the metrics computed from them."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import SIGMAS_FOR_95_PERCENT, Reason
from agcosplace_ros.replay.options import LIMITS

COLUMNS = (
    *("time_s", "latency_ms", "error_m", "sigma_m", "reason", "sensor_height_m"),
    *("latitude", "longitude", "altitude_m", "east_m", "north_m", "heading_deg"),
    *("true_latitude", "true_longitude", "true_altitude_m", "true_east_m", "true_north_m"),
    *("integrity_state", "protection_level_m", "vision_error_m", "vision_sigma_m", "is_sent"),
    *("gps_error_m", "failover_error_m", "failover_source"),
)
"""`reason`, `integrity_state` and `failover_source` are indices into their enumerations."""
REASONS = list(Reason)
MIN_OFFSET_M = 2.0
"""A smaller offset is within the error of a receiver without corrections."""
MIN_OFFSET_FIX_COUNT = 10
MAX_STRAIGHT_RESULTANT = 0.8
"""The mean of unit heading vectors is shorter than this once a flight has turned 75 degrees."""
RECORD = np.dtype([(name, float) for name in COLUMNS])
Summary = dict[str, Any]


class FrameLog:
    """One record for each frame, NaN where unknown. It is kept on disk, so memory stays flat."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def append(self, values: Mapping[str, float | None]) -> None:
        self._file.write(np.array([values.get(name) for name in COLUMNS], float).data)

    def read_records(self) -> Array:
        self._file.flush()
        return np.memmap(self._file, RECORD, mode="r")

    def close(self) -> None:
        self._file.close()


def is_false_fix(error_m: Any, sigma_m: Any) -> Any:
    """Off by more than both 25 m and 3.5 sigma, or by more than 100 m."""
    return error_m > np.clip(3.5 * sigma_m, 25, 100)


def drop_nan(values: Array) -> Array:
    return values[~np.isnan(values)]


def compute_percentile(values: Array, percent: float) -> float | None:
    """Return the nearest-rank percentile, or None if `values` is empty."""
    rank = math.ceil(percent / 100 * len(values)) - 1
    return float(np.partition(values, rank)[rank]) if len(values) else None


def compute_median(values: Array) -> float | None:
    return float(np.median(values)) if len(values) else None


def compute_percent(count: Any, total: int) -> float | None:
    return 100 * int(count) / total if total else None


def compute_accuracy(error_m: Array, sigma_m: Array, has_truth: Array) -> Summary:
    """The arrays hold one value for each frame. Metrics that need missing truth are None."""
    errors, sigmas, truth_count = drop_nan(error_m), drop_nan(sigma_m), int(has_truth.sum())
    checkable = len(errors) > 0 or (truth_count > 0 and len(sigmas) == 0)
    return {
        "frames": len(sigma_m),
        "frames_with_truth": truth_count,
        "fixes": len(sigmas),
        "fixes_with_truth": len(errors),
        "fixed": compute_percent(len(sigmas), len(sigma_m)),
        "within_5m": compute_percent((errors < 5).sum(), truth_count),
        "within_25m": compute_percent((errors < 25).sum(), truth_count),
        "median_m": compute_median(errors),
        "p95_m": compute_percentile(errors, 95),
        "max_m": compute_percentile(errors, 100),
        "false_fixes": int(is_false_fix(error_m, sigma_m).sum()) if checkable else None,
        "covered": compute_percent((error_m <= SIGMAS_FOR_95_PERCENT * sigma_m).sum(), len(errors)),
        "median_sigma_m": compute_median(sigmas),
    }


def score_frame_log(log: Array) -> Summary:
    time_s, fixed = log["time_s"], ~np.isnan(log["sigma_m"])
    gaps_s = np.diff(np.concatenate([time_s[:1], time_s[fixed], time_s[-1:]]))
    skipped = np.diff(np.concatenate([[-1], np.flatnonzero(fixed), [len(log)]])) > 1
    latency_ms, reasons = drop_nan(log["latency_ms"]), drop_nan(log["reason"]).astype(int)
    percentiles = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
    return compute_accuracy(log["error_m"], log["sigma_m"], ~np.isnan(log["true_latitude"])) | {
        "duration_s": float(time_s[-1] - time_s[0]),
        "frame_interval_s": compute_median(np.diff(time_s)) or 0.0,
        "longest_gap_s": float(gaps_s.max()),
        "longest_outage_s": float(gaps_s[skipped].max(initial=0)),
        "main_reason": REASONS[np.bincount(reasons).argmax()].value if len(reasons) else None,
        "latency_ms": {key: compute_percentile(latency_ms, p) for key, p in percentiles.items()},
    }


def estimate_constant_offset(log: Array) -> Summary | None:
    """Return the median vector from the truth to the fixes, along the UTM grid's axes."""
    errors_m = np.column_stack([log[axis] - log[f"true_{axis}"] for axis in ("east_m", "north_m")])
    errors_m = errors_m[np.isfinite(errors_m).all(axis=1)]
    if len(errors_m) < MIN_OFFSET_FIX_COUNT:
        return None
    east_m, north_m = np.median(errors_m, axis=0).tolist()
    distance_m = math.hypot(east_m, north_m)
    residual_m = float(np.median(np.linalg.norm(errors_m - (east_m, north_m), axis=1)))
    headings = np.exp(1j * np.radians(drop_nan(log["heading_deg"])))
    return {
        "east_m": east_m,
        "north_m": north_m,
        "distance_m": distance_m,
        "residual_m": residual_m,
        "is_constant": distance_m > max(MIN_OFFSET_M, 2 * residual_m),
        "has_turned": bool(len(headings) and abs(headings.mean()) < MAX_STRAIGHT_RESULTANT),
    }


def check_limits(summary: Summary, bounds: Mapping[str, float]) -> list[Summary]:
    """A limit on a metric that could not be measured is not met."""
    checks = []
    for limit in (limit for limit in LIMITS if limit.name in bounds):
        value, bound = summary[limit.metric], bounds[limit.name]
        met = value is not None and (value <= bound if limit.is_maximum else value >= bound)
        checks.append({"limit": limit.flag, "bound": bound, "value": value, "met": met})
    return checks
