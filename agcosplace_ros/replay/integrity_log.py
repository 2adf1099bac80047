"""What the integrity stage decided at each frame: its state, the failover and the autopilot."""

import re
from collections import Counter
from dataclasses import dataclass

from agcosplace_ros.autopilot.gate import get_withholding_reason
from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core.configuration import flatten_settings
from agcosplace_ros.core.geo import Array, compute_distance_m
from agcosplace_ros.core.records import Geotag, NavigationState
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsTrust, IntegrityStatus, Source
from agcosplace_ros.replay.options import GpsFault
from agcosplace_ros.replay.score import (
    Summary,
    compute_median,
    compute_percent,
    compute_percentile,
    drop_nan,
    is_false_fix,
)

MAX_SWITCHES_LISTED, MAX_MESSAGES_LISTED = 40, 12
"""Keep the report short; fixes.csv has every frame."""
CSV_COLUMNS = (
    *("failover_source", "failover_latitude", "failover_longitude", "failover_sigma_m"),
    *("integrity_state", "protection_level_m", "autopilot"),
)


class MessageCounter:
    """Counts frames by message. Messages that differ only in their numbers count as one."""

    def __init__(self) -> None:
        self._entries: dict[str, Summary] = {}

    def add_message(self, message: str, time_s: float, **details: bool) -> None:
        key = re.sub(r"[-+]?\d[\d.,]*", "", message)
        if key in self._entries or len(self._entries) < MAX_MESSAGES_LISTED:
            entry = self._entries.setdefault(key, {"frames": 0, "first_s": time_s, **details})
            entry.update(message=message, frames=entry["frames"] + 1)

    def list_entries(self) -> list[Summary]:
        """Return the most frequent first, each with its latest text."""
        return sorted(self._entries.values(), key=lambda entry: -entry["frames"])


@dataclass(frozen=True)
class IntegrityOptions:
    failover: FailoverSettings
    autopilot: AutopilotSettings
    fault: GpsFault
    has_gps: bool
    """Whether the failover is given a receiver."""


class IntegrityLog:
    def __init__(self, options: IntegrityOptions) -> None:
        self._options = options
        self._states: Counter[str] = Counter()
        self._propagations: Counter[str] = Counter()
        self._sources = dict.fromkeys(Source, 0)
        self._warnings, self._withholding_reasons = MessageCounter(), MessageCounter()
        self._source: Source | None = None
        self._switches: list[Summary] = []
        self._change_count = 0
        self._handover: Summary | None = None
        self._is_fault_reached = self._distrusted_recorded_gps = False

    def add_status(
        self, time_s: float, status: IntegrityStatus, truth: Geotag | None
    ) -> tuple[dict[str, str], dict[str, float | None]]:
        """Return the frame's cells of `CSV_COLUMNS`, and its values for the `FrameLog`."""
        self._states[status.state.value] += 1
        self._propagations[status.estimate.propagation.value] += 1
        for warning in status.estimate.warnings:
            self._warnings.add_message(warning, time_s)
        if reason := get_withholding_reason(status, self._options.autopilot):
            self._withholding_reasons.add_message(reason, time_s, has_fix=bool(status.estimate.fix))
        cells = {
            "integrity_state": status.state.value,
            "autopilot": "withheld" if reason else "sent",
        }
        values = {
            "integrity_state": list(NavigationState).index(status.state),
            "protection_level_m": status.protection_level_m,
            "is_sent": not reason,
        }
        if status.protection_level_m is not None:
            cells["protection_level_m"] = f"{status.protection_level_m:.2f}"
        if truth and (fix := status.vision_fix):
            values["vision_sigma_m"] = fix.sigma_m
            values["vision_error_m"] = compute_distance_m(
                (truth.latitude, truth.longitude), (fix.latitude, fix.longitude)
            )
        if self._options.has_gps:
            cells |= _format_failover_cells(status)
            values |= self._add_failover(time_s, status, values.get("vision_error_m"))
        return cells, values

    def _add_failover(
        self, time_s: float, status: IntegrityStatus, vision_error_m: float | None
    ) -> dict[str, float | None]:
        fault, source = self._options.fault, status.source
        gps_error_m = fault.compute_drift_m(time_s)
        self._sources[source] += 1
        self._is_fault_reached = fault.start_s is not None and time_s >= fault.start_s
        if status.gps_trust is GpsTrust.DISTRUSTED and not self._is_fault_reached:
            self._distrusted_recorded_gps = True
        event = {
            "time_s": time_s,
            "source": source.value,
            "reason": status.source_reason,
            "gps_error_m": gps_error_m,
        }
        is_relevant = self._is_fault_reached or fault.start_s is None
        if is_relevant and source is Source.VISION and not self._handover:
            self._handover = event
        if source is not self._source:
            self._change_count += self._source is not None
            self._source = source
            if len(self._switches) < MAX_SWITCHES_LISTED:
                self._switches.append(event)
        errors_m = {Source.GPS: gps_error_m, Source.VISION: vision_error_m}
        return {
            "failover_source": list(Source).index(source),
            "gps_error_m": gps_error_m,
            "failover_error_m": errors_m.get(source),
        }

    def summarize(self, log: Array) -> Summary:
        """Return the summary's `integrity`, `autopilot`, `autopilot_fixed` and `failover`."""
        error_m, is_sent = log["vision_error_m"], log["is_sent"] == 1
        is_too_uncertain = log["sigma_m"] > self._options.autopilot.max_sigma_m
        return {
            "integrity": {
                "frames_by_state": dict(self._states.most_common()),
                "frames_by_propagation": dict(self._propagations.most_common()),
                "median_protection_level_m": compute_median(drop_nan(log["protection_level_m"])),
                "protection_level_exceeded": int((error_m > log["protection_level_m"]).sum()),
                "false_fixes": int(is_false_fix(error_m, log["vision_sigma_m"]).sum()),
                "warnings": self._warnings.list_entries(),
            },
            "autopilot_fixed": compute_percent(is_sent.sum(), len(log)),
            "autopilot": {
                "fixes": int(is_sent.sum()),
                "fixes_needing_gps": int((is_sent & is_too_uncertain).sum()),
                "median_m": compute_median(drop_nan(error_m[is_sent])),
                "max_m": compute_percentile(drop_nan(error_m[is_sent]), 100),
                "withheld": self._withholding_reasons.list_entries(),
                "is_configured": bool(self._options.autopilot.url),
            },
            "failover": self._summarize_failover(log) if self._options.has_gps else None,
        }

    def _summarize_failover(self, log: Array) -> Summary:
        fault, error_m = self._options.fault, log["failover_error_m"]
        is_on_vision = log["failover_source"] == list(Source).index(Source.VISION)
        return {
            "fault": None if fault.start_s is None else fault.to_json(),
            "fault_reached": self._is_fault_reached,
            "handover": self._handover,
            "doubted_recorded_gps": self._distrusted_recorded_gps,
            "max_error_m": float(drop_nan(error_m).max(initial=0)),
            "vision_median_m": compute_median(drop_nan(error_m[is_on_vision])),
            "frames_by_source": {source.value: count for source, count in self._sources.items()},
            "changes": self._change_count,
            "switches": self._switches,
            "settings": flatten_settings(self._options.failover),
        }


def _format_failover_cells(status: IntegrityStatus) -> dict[str, str]:
    cells = {"failover_source": status.source.value}
    if fix := status.failover_fix:
        cells["failover_latitude"] = f"{fix.latitude:.8f}"
        cells["failover_longitude"] = f"{fix.longitude:.8f}"
        cells["failover_sigma_m"] = "" if fix.sigma_m is None else f"{fix.sigma_m:.3f}"
    return cells
