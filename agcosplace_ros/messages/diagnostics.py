"""The integrity and failover entries of /diagnostics, for the node and for replay's bag."""

from typing import NamedTuple

from agcosplace_ros.core.records import NavigationState
from agcosplace_ros.integrity.status import IntegrityStatus, Source

_STATE_LEVELS = {NavigationState.CONFIRMED: "OK", NavigationState.LOST: "ERROR"}
_SOURCE_LEVELS = {Source.GPS: "OK", Source.VISION: "WARN", Source.NONE: "ERROR"}


class DiagnosticReport(NamedTuple):
    level: str
    message: str
    values: dict[str, str]


def report_integrity(status: IntegrityStatus) -> DiagnosticReport:
    estimate, offset_m = status.estimate, status.map_offset_m
    values = {
        "state": status.state.value,
        "reason": status.reason,
        "protection_level_m": _format_metres(status.protection_level_m),
        "propagation": estimate.propagation.value,
        "gps": status.gps_trust.value,
        "map_offset_m": f"{offset_m[0]:.1f}, {offset_m[1]:.1f}" if offset_m else "",
        "time_offset_s": f"{estimate.time_offset_s:.3f}",
        "focal_scale": f"{estimate.focal_scale:.3f}",
        "reset_count": str(estimate.reset_count),
    }
    level = _STATE_LEVELS.get(status.state, "WARN")
    level = "WARN" if level == "OK" and status.vision_fix is None else level
    return DiagnosticReport(level, f"{status.state.value}: {status.reason}", values)


def report_failover(status: IntegrityStatus) -> DiagnosticReport:
    values = {
        "source": status.source.value,
        "reason": status.source_reason,
        "disagreement_m": _format_metres(status.disagreement_m),
    }
    message = f"{status.source.value}: {status.source_reason}"
    return DiagnosticReport(_SOURCE_LEVELS[status.source], message, values)


def _format_metres(value_m: float | None) -> str:
    return "" if value_m is None else f"{value_m:.1f}"
