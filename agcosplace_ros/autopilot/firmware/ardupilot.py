"""ArduPilot: vision as a second receiver, whose reported fix type selects the receiver in use.

With GPS_AUTO_SWITCH 1 the autopilot uses the receiver with the better fix type. Vision reports the
lowest usable type while GPS is trusted, and the highest while it is not. No parameter is written,
and if the node dies its receiver times out and the autopilot returns to GPS by itself.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import ClassVar

from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.firmware.gps_input import (
    NO_FIX_FIELDS,
    STANDBY_SATELLITE_COUNT,
    Fields,
    make_gps_input,
    make_mirror_fields,
    make_vision_fields,
)
from agcosplace_ros.autopilot.firmware.interface import Cycle, Output, format_disagreement
from agcosplace_ros.autopilot.host import LinkHost
from agcosplace_ros.autopilot.mavlink.parameters import ParameterReader, Requirement
from agcosplace_ros.autopilot.mavlink.telemetry import Message, Telemetry
from agcosplace_ros.autopilot.pilot import CRITICAL, INFO, NOTICE, WARNING, Notice, Override
from agcosplace_ros.integrity.status import GpsTrust

EXCLUDING_SATELLITE_COUNT = 99
"""Wins against a receiver that also reports RTK fixed, and tells the hold script to hold."""
HOLD_SCRIPT, HOLD_SCRIPT_VALUE = "agcosplace_gps_hold.lua", "VPR_HOLD"
HOLD_SCRIPT_TIMEOUT_S = 5.0
"""The script reports once a second."""
HAND_BACK_S = 0.45
"""At equal fix types the autopilot waits 5 to 20 s to switch, so vision reports 2D for this long:
several periods of the hold script, and far less than the EKF's timeout."""
ACCEPTANCE_TIMEOUT_S = 3.0
"""GPS2_RAW is requested at 2 Hz, and within 2 s of connecting."""
SENT_POSITION_COUNT = 50
"""Five seconds: the autopilot repeats a receiver's last position for four."""
CLOCK_TOLERANCE_S = 2.0
"""SYSTEM_TIME has a variable delay; only a companion clock that is really wrong is replaced."""
_HELD_PARAMETERS = ("GPS_AUTO_SWITCH", "GPS_PRIMARY")
_GPS_ARMING_CHECKS = 1 << 3 | 1 << 12
_OTHER_ARMING_CHECKS = (1 << 20) - 2 - _GPS_ARMING_CHECKS
_GPS_FAULTS = {
    GpsTrust.SILENT: "GPS lost",
    GpsTrust.NO_FIX: "GPS lost",
    GpsTrust.UNCERTAIN: "GPS being checked",
    GpsTrust.UNPROVEN: "GPS being checked",
    GpsTrust.DISTRUSTED: "GPS is wrong",
}


def list_ardupilot_requirements(version: tuple[int, ...], without_gps: bool) -> list[Requirement]:
    is_old = version < (4, 6)
    requirements = [
        Requirement("GPS_TYPE2" if is_old else "GPS2_TYPE", 14, "vision is the second receiver"),
        Requirement("GPS_AUTO_SWITCH", 1, "the node can take a wrong GPS out of use"),
        Requirement("GPS_PRIMARY", 0, "the real receiver is the first"),
        Requirement("GPS_DELAY_MS2" if is_old else "GPS2_DELAY_MS", 20, "positions are current"),
        Requirement("EK3_SRC1_POSZ", 1, "height does not come from GPS", lambda v: v != 3),
        Requirement("EK3_SRC1_YAW", 1, "heading comes from the compass"),
        Requirement("EK3_AFFINITY", 0, "no EKF lane keeps its own GPS", cleared_bits=1),
        Requirement("SCR_ENABLE", 1, f"{HOLD_SCRIPT} runs"),
    ]
    purpose = "it arms while the real receiver has no fix"
    if without_gps and version < (4, 7):
        # Bit 0 enables every check.
        value, accepts = _OTHER_ARMING_CHECKS, lambda v: not int(v) & (_GPS_ARMING_CHECKS | 1)
        requirements.append(Requirement("ARMING_CHECK", value, purpose, accepts))
    elif without_gps:
        value, accepts = _GPS_ARMING_CHECKS, lambda v: not ~int(v) & _GPS_ARMING_CHECKS
        requirements.append(Requirement("ARMING_SKIPCHK", value, purpose, accepts))
    return requirements


class ArduPilot:
    autopilot_type: ClassVar[int] = mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA
    stream_rates_hz: ClassVar[Mapping[str, float]] = {
        "RAW_IMU": 50,
        "ATTITUDE": 20,
        "GLOBAL_POSITION_INT": 5,
        "GPS_RAW_INT": 5,
        "GPS2_RAW": 2,
        "SYSTEM_TIME": 1,
    }

    def __init__(self, telemetry: Telemetry, parameters: ParameterReader, host: LinkHost) -> None:
        self._telemetry, self._parameters, self._host = telemetry, parameters, host
        self._unix_offset_s: float | None = None
        self._sent_e7: deque[tuple[float, float]] = deque(maxlen=SENT_POSITION_COUNT)
        self._is_excluding = False
        self._excluded_s = self._script_s = self._expected_s = -math.inf
        self._is_script_holding = False

    def list_requirements(self) -> list[Requirement]:
        version, initial = self._telemetry.get_version(), self._host.settings.initial_position
        requirements = list_ardupilot_requirements(version, initial.is_stated) if version else []
        # During a hold these two have the script's values, which are not the stored ones.
        may_hold = self._is_script_holding or self._is_excluding
        return [r for r in requirements if not (may_hold and r.name in _HELD_PARAMETERS)]

    def list_setup_faults(self, now_s: float) -> list[str]:
        if now_s - self._script_s > HOLD_SCRIPT_TIMEOUT_S:
            return [f"install {HOLD_SCRIPT}"]
        is_foreign = self._is_script_holding and now_s - self._excluded_s > HOLD_SCRIPT_TIMEOUT_S
        return ["the script is holding GPS out of use"] if is_foreign else []

    def receive_message(self, message: Message, now_s: float) -> float | None:
        name = message.get_type()
        if name == "NAMED_VALUE_FLOAT" and message.name == HOLD_SCRIPT_VALUE:
            self._script_s, self._is_script_holding = now_s, bool(message.value)
        return message.relative_alt / 1000 if name == "GLOBAL_POSITION_INT" else None

    def is_echo(self, gps: Message) -> bool:
        """Set up as the first receiver by mistake, we would receive our own position as GPS."""
        counts = STANDBY_SATELLITE_COUNT, EXCLUDING_SATELLITE_COUNT
        return gps.satellites_visible in counts and (gps.lat, gps.lon) in self._sent_e7

    def run_cycle(self, cycle: Cycle) -> Output:
        """Send one GPS_INPUT, fix or not: the autopilot judges a receiver's health by its rate."""
        now_s = cycle.now_s
        sending, fields = self._select_fields(cycle)
        has_vision = sending == "vision"
        if has_vision:
            self._sent_e7.append((fields["lat"], fields["lon"]))
        self._is_excluding = self._should_exclude_gps(cycle, has_vision)
        if self._is_excluding:
            self._excluded_s = now_s
            fields = fields | {"satellites_visible": EXCLUDING_SATELLITE_COUNT}
            if has_vision:
                fields["fix_type"] = mavlink.GPS_FIX_TYPE_RTK_FIXED
        elif has_vision and now_s - self._excluded_s < HAND_BACK_S and self._get_gps(now_s):
            fields["fix_type"] = mavlink.GPS_FIX_TYPE_2D_FIX
        message = make_gps_input(self._get_unix_time_s(cycle), fields)
        backup_notice = self._make_backup_notice(sending, now_s)
        gps_notice = self._make_gps_notice(cycle, has_vision)
        return Output([message], sending, backup_notice, gps_notice, self._is_excluding)

    def _select_fields(self, cycle: Cycle) -> tuple[str, Fields]:
        now_s = cycle.now_s
        is_disarmed, gps = self._telemetry.is_disarmed(now_s), self._get_gps(now_s)
        altitude_m = self._telemetry.get_altitude_msl_m(now_s)
        if cycle.fix and is_disarmed and not gps and not self._has_position(now_s):
            altitude_m = cycle.fix.altitude_m  # The autopilot has none of its own yet.
        is_gps_usable = gps and cycle.status.gps_trust is not GpsTrust.DISTRUSTED
        if is_disarmed and cycle.camera_fault:
            return f"no fix: {cycle.camera_fault}", NO_FIX_FIELDS
        if cycle.fix and altitude_m is not None:
            has_body_heading = not self._host.settings.camera.gimbal
            return "vision", make_vision_fields(cycle.fix, altitude_m, has_body_heading)
        reason = cycle.withholding_reason or "no altitude from the autopilot"
        # Arming needs a fix from every receiver, and a camera on the ground has none.
        if is_disarmed and is_gps_usable and self._host.contains(gps.lat / 1e7, gps.lon / 1e7):
            return "mirrored GPS", make_mirror_fields(gps)
        if is_disarmed and is_gps_usable:
            reason = "GPS is outside the map"
        elif is_disarmed and not gps and not self._host.settings.initial_position.is_stated:
            reason = "no GPS to mirror"
        return f"no fix: {reason}", NO_FIX_FIELDS

    def _should_exclude_gps(self, cycle: Cycle, has_vision: bool) -> bool:
        """Only a position that reaches the autopilot starts an exclusion; a fault continues it."""
        is_faulty = cycle.override is Override.VISION or (
            cycle.override is Override.AUTOMATIC and cycle.status.gps_trust in _GPS_FAULTS
        )
        is_armed = not self._telemetry.is_disarmed(cycle.now_s)
        return is_faulty and (has_vision or (self._is_excluding and is_armed))

    def _make_backup_notice(self, sending: str, now_s: float) -> Notice | None:
        if sending.startswith("no fix"):
            self._expected_s = now_s
            # In flight the reason changes often, and only the loss itself is announced.
            is_disarmed = self._telemetry.is_disarmed(now_s)
            reason = sending.removeprefix("no fix")
            return Notice(WARNING, sending) if is_disarmed else Notice(WARNING, "no fix", reason)
        echo = self._telemetry.get_latest("GPS2_RAW", now_s)
        has_fix = echo is not None and echo.fix_type >= mavlink.GPS_FIX_TYPE_2D_FIX
        if has_fix and (sending != "vision" or (echo.lat, echo.lon) in self._sent_e7):
            self._expected_s = now_s
            if sending == "vision":
                return Notice(NOTICE, "vision fix, GPS backup ready")
            return Notice(INFO, "mirroring GPS until armed")
        if self._expected_s == -math.inf:
            self._expected_s = now_s
        if now_s - self._expected_s < ACCEPTANCE_TIMEOUT_S:
            return None
        return Notice(WARNING, "no backup: the autopilot ignores GPS 2", repeats=True)

    def _make_gps_notice(self, cycle: Cycle, has_vision: bool) -> Notice | None:
        trust, now_s = cycle.status.gps_trust, cycle.now_s
        is_wrong = trust is GpsTrust.DISTRUSTED
        distance = format_disagreement(cycle.status) if is_wrong else ""
        if cycle.override is Override.GPS:
            text = "pilot selected GPS" + ", which is wrong" * is_wrong
            return Notice(CRITICAL if is_wrong else WARNING, text, distance, is_wrong)
        if not self._is_excluding:
            return Notice(CRITICAL, "GPS and vision disagree", distance, True) if is_wrong else None
        cause = "pilot's choice" if cycle.override is Override.VISION else _GPS_FAULTS[trust]
        can_switch = has_vision and self._parameters.values.get("GPS_AUTO_SWITCH", 1) == 1
        has_script = now_s - self._script_s <= HOLD_SCRIPT_TIMEOUT_S
        if self._get_gps(now_s) and not (can_switch or has_script):
            return Notice(CRITICAL, f"{cause}, but still in use", distance, True)
        if not has_vision:
            return Notice(CRITICAL, f"{cause}, and no vision", repeats=True)
        return Notice(
            CRITICAL if is_wrong else WARNING, f"{cause}, using vision", distance, is_wrong
        )

    def _get_gps(self, now_s: float) -> Message:
        """Return the real receiver's GPS_RAW_INT, or None if it has no 3D fix."""
        gps = self._telemetry.get_latest("GPS_RAW_INT", now_s)
        has_fix = gps and gps.fix_type >= mavlink.GPS_FIX_TYPE_3D_FIX and not self.is_echo(gps)
        return gps if has_fix else None

    def _has_position(self, now_s: float) -> bool:
        position = self._telemetry.get_latest("GLOBAL_POSITION_INT", now_s)
        return position is not None and (position.lat, position.lon) != (0, 0) and position.alt != 0

    def _get_unix_time_s(self, cycle: Cycle) -> float:
        """Prefer the autopilot's clock: a companion's is often unset, and would be copied."""
        now_s = cycle.now_s
        if self._unix_offset_s is None:
            self._unix_offset_s = cycle.unix_s - now_s
        clock = self._telemetry.get_latest("SYSTEM_TIME", now_s, CLOCK_TOLERANCE_S / 4)
        if clock and clock.time_unix_usec and self._telemetry.is_disarmed(now_s):
            offset_s = clock.time_unix_usec / 1e6 - now_s
            if abs(offset_s - self._unix_offset_s) > CLOCK_TOLERANCE_S:
                self._unix_offset_s = offset_s
        return now_s + self._unix_offset_s
