"""The checks that a GPS receiver's messages allow without vision: validity, order and jumps."""

import math
from collections import deque
from dataclasses import replace

from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.core.time_series import blend_linearly, interpolate_samples
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsFix, GpsTrust

HISTORY_LENGTH = 256
"""Five seconds at 50 Hz, which is longer than any frame's latency."""
TIMELINE_MESSAGE_COUNT = 3
"""This many ordered messages before the newest stamp are a new timeline, not late messages."""
MAX_LEAD_NS = 2_500_000_000
"""A fix may be newer than the estimate by the camera's time offset (up to 2 s) and its latency."""
SAME_INSTANT_NS = 20_000_000
"""Stamps this close are paired without interpolation: 0.4 m at 20 m/s."""
MAX_SPEED_M_S = 100.0
JUMP_MARGIN_M = 25.0
"""A step longer than this plus `MAX_SPEED_M_S` is a jump. The margin covers stamp jitter."""
MAX_ALTITUDE_M = 100_000.0


def is_valid_gps_fix(fix: GpsFix) -> bool:
    """NaN fails every comparison. (0, 0) is what many receivers report without a fix."""
    return (
        fix.has_fix
        and abs(fix.latitude) <= 90
        and abs(fix.longitude) <= 360
        and (fix.latitude, fix.longitude) != (0, 0)
        and (fix.altitude_m is None or abs(fix.altitude_m) <= MAX_ALTITUDE_M)
        and (fix.sigma_m is None or 0 <= fix.sigma_m < math.inf)
    )


class GpsReceiver:
    """The recent messages of one receiver. A message out of order is dropped, and nothing else."""

    def __init__(self, settings: FailoverSettings) -> None:
        self._settings = settings
        self._timeout_ns = settings.gps_timeout_s * 1e9
        self._messages: deque[GpsFix] = deque(maxlen=HISTORY_LENGTH)
        self._fixes: deque[tuple[float, GpsFix]] = deque(maxlen=HISTORY_LENGTH)
        self._late_stamps_ns: list[int] = []
        self._first_check_ns: int | None = None
        self._was_silent = False
        self._recovery_s = 0.0

    @property
    def is_recovering(self) -> bool:
        """Whether the receiver has been free of faults for less than `recover_s`."""
        return self._recovery_s > 0

    def add_message(self, message: GpsFix) -> None:
        if not self._accept_stamp(message.stamp_ns):
            return
        previous = self._messages[-1] if self._messages else None
        gap_ns = message.stamp_ns - previous.stamp_ns if previous else math.inf
        is_valid = is_valid_gps_fix(message)
        # A gap that no check fell into is only a low rate, such as one fix for each photo.
        was_interrupted = self._was_silent and gap_ns > self._timeout_ns
        if not is_valid or was_interrupted or self._is_jump(message) or self.is_uncertain(message):
            self._recovery_s = self._settings.recover_s
        elif previous:
            self._recovery_s -= gap_ns / 1e9
        self._was_silent = False
        self._messages.append(message)
        if is_valid:
            self._fixes.append((message.stamp_ns, message))

    def check_health(self, stamp_ns: int) -> tuple[GpsTrust, GpsFix | None]:
        """Return WAITING, SILENT, NO_FIX or TRUSTED at `stamp_ns`, and the fix if TRUSTED."""
        if self._first_check_ns is None:
            self._first_check_ns = stamp_ns
        if not self._messages and abs(stamp_ns - self._first_check_ns) < self._timeout_ns:
            return GpsTrust.WAITING, None
        limit_ns = stamp_ns + MAX_LEAD_NS
        newest = next((m for m in reversed(self._messages) if m.stamp_ns <= limit_ns), None)
        if newest is None or stamp_ns - newest.stamp_ns > self._timeout_ns:
            self._was_silent = True
            return GpsTrust.SILENT, None
        return (GpsTrust.TRUSTED, newest) if is_valid_gps_fix(newest) else (GpsTrust.NO_FIX, None)

    def is_uncertain(self, fix: GpsFix) -> bool:
        return fix.sigma_m is not None and fix.sigma_m > self._settings.max_gps_sigma_m

    def has_reached(self, stamp_ns: int) -> bool:
        return bool(self._messages) and self._messages[-1].stamp_ns >= stamp_ns - SAME_INSTANT_NS

    def interpolate_fix(self, stamp_ns: int) -> GpsFix | None:
        return interpolate_samples(
            self._fixes, stamp_ns, self._timeout_ns, SAME_INSTANT_NS, _blend_fixes
        )

    def _accept_stamp(self, stamp_ns: int) -> bool:
        messages = self._messages
        if messages and stamp_ns <= messages[-1].stamp_ns:
            late_ns = [late for late in self._late_stamps_ns if late < stamp_ns] + [stamp_ns]
            newest_was_wrong = (
                len(messages) > 1
                and messages[-2].stamp_ns < stamp_ns < messages[-1].stamp_ns - self._timeout_ns
            )
            if not newest_was_wrong and len(late_ns) < TIMELINE_MESSAGE_COUNT:
                self._late_stamps_ns = late_ns
                return False
            while messages and messages[-1].stamp_ns >= stamp_ns:
                messages.pop()
            while self._fixes and self._fixes[-1][0] >= stamp_ns:
                self._fixes.pop()
        self._late_stamps_ns = []
        return True

    def _is_jump(self, fix: GpsFix) -> bool:
        if not self._fixes:
            return False
        previous = self._fixes[-1][1]
        step_m = compute_distance_m(
            (previous.latitude, previous.longitude), (fix.latitude, fix.longitude)
        )
        return step_m > JUMP_MARGIN_M + MAX_SPEED_M_S * (fix.stamp_ns - previous.stamp_ns) / 1e9


def _blend_fixes(first: GpsFix, second: GpsFix, fraction: float) -> GpsFix:
    east_deg = math.remainder(second.longitude - first.longitude, 360)
    altitude_m = None
    if first.altitude_m is not None and second.altitude_m is not None:
        altitude_m = blend_linearly(first.altitude_m, second.altitude_m, fraction)
    return replace(
        first,
        latitude=blend_linearly(first.latitude, second.latitude, fraction),
        longitude=first.longitude + fraction * east_deg,
        altitude_m=altitude_m,
    )
