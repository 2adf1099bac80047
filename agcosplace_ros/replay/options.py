"""The options of `replay`, in their own module so that `--help` imports nothing heavy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import EARTH_RADIUS_M
from agcosplace_ros.integrity.status import GpsFix


@dataclass(frozen=True)
class GpsFault:
    """Faults in the failover's GPS, in seconds from the first frame. Truth is unchanged."""

    cut_at_s: float | None = None
    drift_at_s: float | None = None
    drift_m_s: float = 2.0

    @property
    def start_s(self) -> float | None:
        times_s = self.cut_at_s, self.drift_at_s
        return min((time_s for time_s in times_s if time_s is not None), default=None)

    def compute_drift_m(self, time_s: float) -> float | None:
        """Return how far east the receiver has drifted, or None once it is cut."""
        if self.cut_at_s is not None and time_s >= self.cut_at_s:
            return None
        return 0 if self.drift_at_s is None else max(time_s - self.drift_at_s, 0) * self.drift_m_s

    def apply_to(self, fix: GpsFix, time_s: float) -> GpsFix | None:
        """Return what the faulty receiver reports in place of `fix`."""
        drift_m = self.compute_drift_m(max(time_s, 0))
        if drift_m is None:
            return None
        if not drift_m or not math.isfinite(fix.latitude + fix.longitude):
            return fix
        parallel_radius_m = EARTH_RADIUS_M * math.cos(math.radians(fix.latitude))
        longitude = fix.longitude + math.degrees(drift_m / parallel_radius_m)
        return replace(fix, longitude=math.remainder(longitude, 360))

    def to_json(self) -> dict[str, float | None]:
        """Return the stored form. Its keys are part of summary.json."""
        return {
            "cut_at_s": self.cut_at_s,
            "drift_at_s": self.drift_at_s,
            "drift_m_s": self.drift_m_s,
        }


@dataclass(frozen=True)
class Limit:
    """A bound on one metric of the summary."""

    name: str
    metric: str
    label: str
    unit: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_maximum(self) -> bool:
        return self.name.startswith("max_")


LIMITS = (
    Limit("max_false_fixes", "false_fixes", "False fixes", ""),
    Limit("min_fixed", "fixed", "Frames with a fix", "%"),
    Limit("min_autopilot_fixed", "autopilot_fixed", "Frames with a fix for the autopilot", "%"),
    Limit("min_within_5m", "within_5m", "Frames within 5 m", "%"),
    Limit("min_within_25m", "within_25m", "Frames within 25 m", "%"),
    Limit("max_median_m", "median_m", "Median error", "m"),
    Limit("max_p95_m", "p95_m", "95th percentile of error", "m"),
    Limit("min_covered", "covered", "Fixes inside their 95% circle", "%"),
    Limit("max_gap_s", "longest_gap_s", "Longest time between fixes", "s"),
)
LIMITS_BY_FLAG = {limit.flag: limit for limit in LIMITS}


def check_limit_names(names: Iterable[str]) -> None:
    known = [limit.name for limit in LIMITS]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no limit {unknown[0]!r}. Choose from: {', '.join(known)}.")
