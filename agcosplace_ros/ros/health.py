"""The localizer's entry on /diagnostics."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Reason, Result
from agcosplace_ros.messages.diagnostics import DiagnosticReport

WINDOW_S = 5.0
"""Averaging window of rate and latency, and minimum time for which a fault is reported."""
CAMERA_FAULT_DELAY_S = 1.0
"""A few bad frames are not worth a message to the pilot."""
CAMERA_SILENT = "camera silent"


class HealthMonitor:
    """Thread-safe."""

    def __init__(self) -> None:
        self._result = Result(0, reason=Reason.CAMERA_SILENT)
        self._counts: Counter[str] = Counter()
        self._recent: deque[tuple[float, float]] = deque(maxlen=2000)
        self._fault, self._fault_until_s = "", 0.0
        self._note = self._map_damage = ""
        self._timeout, self._timeout_cause = Reason.CAMERA_SILENT.explanation, CAMERA_SILENT
        self._usable_s = -math.inf
        self._lock = threading.Lock()

    def record_frame(self, result: Result, is_bad: bool, latency_s: float) -> None:
        """A bad frame may still have a fix, by dead reckoning."""
        is_bad |= result.reason is Reason.BAD_FRAME
        with self._lock:
            self._result, self._note, self._timeout = result, result.note or self._note, ""
            self._counts.update(frames=1, fixes=int(result.fix is not None), bad_frames=int(is_bad))
            self._recent.append((time.monotonic(), latency_s))
            if not is_bad and result.reason is not Reason.FROZEN_CAMERA:
                self._usable_s = time.monotonic()

    def record_camera_timeout(self, result: Result, cause: str) -> None:
        with self._lock:
            self._result, self._timeout, self._timeout_cause = result, result.note, cause

    def record_fault(self, text: str) -> None:
        with self._lock:
            self._counts.update(faults=1)
            self._fault, self._fault_until_s = text, time.monotonic() + WINDOW_S

    def set_map_damage(self, text: str) -> None:
        """It is reported until another map is loaded."""
        with self._lock:
            self._counts.update(faults=int(bool(text)))
            self._map_damage = text

    def get_camera_fault(self) -> str:
        """Return why frames give nothing, short enough for a message to the pilot, or ''."""
        if self._map_damage:
            return "map is damaged"
        if self._timeout:
            return self._timeout_cause
        if not self._recent or self._recent[-1][0] - self._usable_s < CAMERA_FAULT_DELAY_S:
            return ""
        if time.monotonic() < self._fault_until_s:
            return "internal error"
        return "camera frozen" if self._result.reason is Reason.FROZEN_CAMERA else "bad frames"

    def get_status(self, warnings: Sequence[str]) -> DiagnosticReport:
        with self._lock:
            now_s, result, timeout = time.monotonic(), self._result, self._timeout
            recent = np.array([entry for entry in self._recent if now_s - entry[0] < WINDOW_S])
            counts = {n: str(self._counts[n]) for n in ("frames", "fixes", "bad_frames", "faults")}
            fault = self._map_damage or (self._fault if now_s < self._fault_until_s else "")
        if fault or timeout:
            level, message = "ERROR", fault or timeout
        elif result.fix:
            level = "WARN" if warnings else "OK"
            message = f"Fix within {result.fix.sigma_m:.1f} m (one sigma)."
        else:
            assert result.reason
            level, message = "WARN", f"{result.reason.explanation} {result.note}".strip()
        values = {
            "state": result.status if result.fix else "no_fix",
            "reason": "" if result.fix else result.status,
            "sigma_m": f"{result.fix.sigma_m:.2f}" if result.fix else "",
            "stamp_ns": str(result.stamp_ns),
            "last_note": self._note,
            "warnings": " ".join(warnings),
        }
        message = " ".join([message, *warnings])
        return DiagnosticReport(level, message, values | _summarize_timing(recent) | counts)


class ChangeLog:
    """Logs the reason for no fix, and each warning, only when it first appears."""

    def __init__(self, logger: Any) -> None:
        self._logger, self._logged = logger, {Reason.CAMERA_SILENT.value}

    def log_changes(self, report: DiagnosticReport, warnings: Sequence[str]) -> None:
        reason = report.values["reason"]
        if reason not in self._logged:
            message = report.message.removesuffix(report.values["warnings"]).strip()
            self._logger.info(("No fix. " if reason else "") + message)
        # Compared without digits, so that a drifting figure does not repeat a warning.
        by_key = {"".join(filter(str.isalpha, warning)): warning for warning in warnings}
        for key in by_key.keys() - self._logged:
            self._logger.warning(by_key[key])
        self._logged = {reason, *by_key}


def _summarize_timing(recent: Array) -> dict[str, str]:
    """Return rate and latency from rows of (completion time, latency), in seconds."""
    if not len(recent):
        return {"rate_hz": "0.0", "latency_ms": "", "latency_p95_ms": ""}
    span_s = recent[-1, 0] - recent[0, 0]
    median_ms, p95_ms = np.percentile(recent[:, 1], [50, 95]) * 1e3
    return {
        "rate_hz": f"{(len(recent) - 1) / span_s if span_s else 1 / WINDOW_S:.1f}",
        "latency_ms": f"{median_ms:.1f}",
        "latency_p95_ms": f"{p95_ms:.1f}",
    }
