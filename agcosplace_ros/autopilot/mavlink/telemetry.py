"""The autopilot's latest messages, and the requests and probes that keep them current."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from pymavlink.dialects.v20 import common as mavlink

Message = Any

HEARTBEAT_TIMEOUT_S = 3.0
"""Heartbeats come at 1 Hz, so two may be lost."""
STREAM_TIMEOUT_S = 1.5
"""Tolerates a stream at 1 Hz until a faster rate has been requested."""
REQUEST_PERIOD_S = 2.0
FALLBACK_RATE_HZ = 40
"""ArduPilot denies a rate above 0.8 of its loop rate, which is 50 Hz by default on Plane."""
PROBE_PERIOD_S = 0.19
STALL_TIMEOUT_S = 1.0
"""A peer that stops reading is sent at most this much of positions, followed by no fix."""
PENDING_PROBE_COUNT = 10
"""The reply to an older probe would be past `STALL_TIMEOUT_S` in any case."""
RESTART_STEP_MS = 1000
"""Streams are sampled at different times, but a boot time does not go back by this much."""
CONFLICT_RESTART_COUNT, CONFLICT_WINDOW_S = 3, 5.0
"""No autopilot reboots this often: two boot clocks are alternating."""


class Telemetry:
    def __init__(self, system_id: int) -> None:
        self.system_id = system_id
        self.component_id = 0
        self.other_system_id: int | None = None
        self.session = 0
        """Increases whenever the autopilot may have restarted or been replaced."""
        self._latest: dict[str, tuple[float, Message]] = {}
        self._counts: Counter[str] = Counter()
        self._requested_s: float | None = None
        self._requested_streams: set[str] = set()
        self._probes_ns: deque[int] = deque(maxlen=PENDING_PROBE_COUNT)
        self._answered_probe_s: float | None = None
        self._received_s = -math.inf
        self._restarts_s: deque[float] = deque(maxlen=CONFLICT_RESTART_COUNT)

    def receive_message(self, message: Message, now_s: float) -> bool:
        """Return False for messages of other vehicles, ground stations, cameras and gimbals."""
        name, sender = message.get_type(), (message.get_srcSystem(), message.get_srcComponent())
        if is_autopilot_heartbeat(message):
            if sender[0] != self.system_id:
                self.other_system_id = sender[0]
            elif sender[1] == mavlink.MAV_COMP_ID_AUTOPILOT1 or not self.component_id:
                self.component_id = sender[1]
        if not self.component_id or sender != (self.system_id, self.component_id):
            return False
        previous = self.get_latest(name, now_s, math.inf) if name == "ATTITUDE" else None
        if previous and message.time_boot_ms < previous.time_boot_ms - RESTART_STEP_MS:
            self._restarts_s.append(now_s)
            self._start_session()
        elif now_s - self._received_s > HEARTBEAT_TIMEOUT_S:
            self._start_session()
        if name == "TIMESYNC" and message.tc1 and message.ts1 in self._probes_ns:
            self._answered_probe_s = message.ts1 / 1e9
        self._latest[name], self._received_s = (now_s, message), now_s
        self._counts[name] += 1
        return True

    def get_latest(self, name: str, now_s: float, max_age_s: float = STREAM_TIMEOUT_S) -> Message:
        """Return None if there is no such message within `max_age_s`."""
        received_s, message = self._latest.get(name, (-math.inf, None))
        return message if now_s - received_s <= max_age_s else None

    def get_heartbeat(self, now_s: float) -> Message:
        return self.get_latest("HEARTBEAT", now_s, HEARTBEAT_TIMEOUT_S)

    def get_version(self) -> tuple[int, int, int] | None:
        if "AUTOPILOT_VERSION" not in self._latest:
            return None
        number = self._latest["AUTOPILOT_VERSION"][1].flight_sw_version
        return number >> 24, number >> 16 & 255, number >> 8 & 255

    def get_altitude_msl_m(self, now_s: float) -> float | None:
        """The position and velocity in this message follow our own fixes, and are never read."""
        message = self.get_latest("GLOBAL_POSITION_INT", now_s)
        return message.alt / 1000 if message else None

    def is_disarmed(self, now_s: float) -> bool:
        """Return False if the state is unknown."""
        heartbeat = self.get_heartbeat(now_s)
        return (
            heartbeat is not None and not heartbeat.base_mode & mavlink.MAV_MODE_FLAG_SAFETY_ARMED
        )

    def is_stalled(self, now_s: float) -> bool:
        """Return whether the autopilot has stopped reading: its buffer is invisible from here."""
        alive_s = self._received_s if self._answered_probe_s is None else self._answered_probe_s
        return now_s - alive_s > STALL_TIMEOUT_S

    def has_two_vehicles(self, now_s: float) -> bool:
        restarts_s = self._restarts_s
        return len(restarts_s) == restarts_s.maxlen and now_s - restarts_s[0] < CONFLICT_WINDOW_S

    def make_requests(self, rates_hz: Mapping[str, float], now_s: float) -> list[Message]:
        """Only slow streams are requested, so a faster rate that another program set is kept."""
        messages = []
        if not self._probes_ns or now_s - self._probes_ns[-1] / 1e9 >= PROBE_PERIOD_S:
            self._probes_ns.append(round(now_s * 1e9))
            messages.append(mavlink.MAVLink_timesync_message(tc1=0, ts1=self._probes_ns[-1]))
        elapsed_s = math.inf if self._requested_s is None else now_s - self._requested_s
        if elapsed_s < REQUEST_PERIOD_S:
            return messages
        counts, self._counts, self._requested_s = self._counts, Counter(), now_s
        if self.get_version() is None:
            messages.append(self.make_command(mavlink.MAV_CMD_REQUEST_MESSAGE, "AUTOPILOT_VERSION"))
        for name, rate_hz in rates_hz.items():
            if elapsed_s < math.inf and counts[name] < rate_hz * elapsed_s / 2:
                limit_hz = FALLBACK_RATE_HZ if name in self._requested_streams else math.inf
                interval_us = 1e6 / min(rate_hz, limit_hz)
                command = mavlink.MAV_CMD_SET_MESSAGE_INTERVAL
                messages.append(self.make_command(command, name, interval_us))
                self._requested_streams.add(name)
        return messages

    def make_command(self, command: int, message_name: str, argument: float = 0) -> Message:
        message_id = getattr(mavlink, f"MAVLINK_MSG_ID_{message_name}")
        return mavlink.MAVLink_command_long_message(
            self.system_id, self.component_id, command, 0, message_id, argument, 0, 0, 0, 0, 0
        )

    def _start_session(self) -> None:
        self.session += 1
        self._requested_streams.clear()
        for name in "AUTOPILOT_VERSION", "GPS_GLOBAL_ORIGIN":
            self._latest.pop(name, None)


def is_autopilot_heartbeat(message: Message) -> bool:
    return message.get_type() == "HEARTBEAT" and message.autopilot != mavlink.MAV_AUTOPILOT_INVALID
