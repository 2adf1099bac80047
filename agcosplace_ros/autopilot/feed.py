"""What to send to the autopilot in each cycle. It has no clock or connection of its own."""

import math
from dataclasses import replace

from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.firmware.ardupilot import ArduPilot
from agcosplace_ros.autopilot.firmware.interface import Cycle, Firmware, Output
from agcosplace_ros.autopilot.firmware.px4 import Px4
from agcosplace_ros.autopilot.gate import get_withholding_reason
from agcosplace_ros.autopilot.host import LinkHost
from agcosplace_ros.autopilot.mavlink.parameters import ParameterReader
from agcosplace_ros.autopilot.mavlink.sensors import SensorStreams
from agcosplace_ros.autopilot.mavlink.telemetry import Message, Telemetry
from agcosplace_ros.autopilot.pilot import (
    NOTICE,
    WARNING,
    Announcer,
    Notice,
    Override,
    parse_override,
)
from agcosplace_ros.autopilot.reachability import ReachabilityGuard
from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.integrity.gps_receiver import is_valid_gps_fix
from agcosplace_ros.integrity.status import GpsFix, GpsTrust, IntegrityStatus

CYCLE_PERIOD_S = 0.1
"""Twice the rate that ArduPilot needs, so that one late or lost message does no harm."""
HEARTBEAT_PERIOD_S = 0.95
SETUP_CHECK_S = 3.0
"""After connecting, the time that the hold script's first report may take."""
RC_RATE_HZ, GIMBAL_RATE_HZ = 5, 20
_GIMBAL_MESSAGE = "GIMBAL_DEVICE_ATTITUDE_STATUS"


class Feed:
    """Times are seconds on one monotonic clock."""

    def __init__(self, settings: AutopilotSettings, host: LinkHost) -> None:
        self._settings, self._host = settings, host
        self.telemetry = Telemetry(settings.system_id)
        self.parameters = ParameterReader(self.telemetry)
        self.firmware: Firmware = (
            Px4(self.telemetry, self.parameters)
            if settings.kind == "px4"
            else ArduPilot(self.telemetry, self.parameters, host)
        )
        self._rates_hz = dict(self.firmware.stream_rates_hz)
        if settings.override_channel:
            self._rates_hz["RC_CHANNELS"] = RC_RATE_HZ
        if host.settings.camera.gimbal:
            self._rates_hz[_GIMBAL_MESSAGE] = GIMBAL_RATE_HZ
        self._sensors = SensorStreams(host)
        self.reachability = ReachabilityGuard(host.settings.tracking.max_speed_m_s)
        if (initial := host.settings.initial_position).is_stated:
            self.reachability.set_position(initial.latitude, initial.longitude)
        self._backup_announcer, self._gps_announcer = Announcer(), Announcer()
        self._setup_announcer = Announcer()
        self._new_gps_fix: GpsFix | None = None
        self._last: tuple[Cycle, Output] | None = None
        self._heartbeat_s, self._first_cycle_s = -math.inf, math.inf

    def receive_message(self, message: Message, now_s: float) -> bool:
        """Return whether the message was the autopilot's."""
        name = message.get_type()
        is_own_gimbal = name == _GIMBAL_MESSAGE and name in self._rates_hz
        if is_own_gimbal and message.get_srcSystem() == self._settings.system_id:
            self._sensors.receive_gimbal(message)
        if not self.telemetry.receive_message(message, now_s):
            return False
        if self.get_fault(now_s):
            return True
        self._sensors.receive_message(message)
        self.parameters.receive_message(message, is_bytewise=self._settings.kind == "px4")
        is_gps = name == "GPS_RAW_INT" and not self.firmware.is_echo(message)
        if is_gps and (fix := self._sensors.convert_gps(message)):
            self._host.on_gps(fix)
            self._new_gps_fix = fix if is_valid_gps_fix(fix) else None
        if (height_m := self.firmware.receive_message(message, now_s)) is not None:
            self._host.on_height(self._host.get_time_ns(), height_m)
        return True

    def run_cycle(self, now_s: float, unix_s: float) -> list[Message]:
        """Call it every `CYCLE_PERIOD_S`."""
        messages = self.make_requests(now_s)
        if self.get_fault(now_s):
            return messages
        self._first_cycle_s = min(self._first_cycle_s, now_s)
        cycle = self._make_cycle(now_s, unix_s)
        output = self.firmware.run_cycle(cycle)
        self._last = cycle, output
        return output.messages + self._announce_changes(cycle, output) + messages

    def make_requests(self, now_s: float) -> list[Message]:
        """Return the heartbeat, and the requests for streams, the version and parameters."""
        messages = []
        if now_s - self._heartbeat_s >= HEARTBEAT_PERIOD_S:
            self._heartbeat_s = now_s
            messages.append(_make_heartbeat())
        if not self.get_fault(now_s):
            messages += self.telemetry.make_requests(self._rates_hz, now_s)
            messages += self.parameters.make_requests(self.firmware.list_requirements(), now_s)
        return messages

    def make_final_messages(self, reason: str, now_s: float) -> list[Message]:
        """Unless told, ArduPilot would take the last fix as current for four more seconds."""
        if self._last is None or self.get_fault(now_s):
            return []
        cycle = replace(self._last[0], now_s=now_s, fix=None, override=Override.GPS)
        output = self.firmware.run_cycle(
            replace(cycle, withholding_reason=reason, camera_fault=reason)
        )
        return [*output.messages, Notice(WARNING, f"no fix: {reason}").make_message()]

    def get_fault(self, now_s: float) -> str:
        """Return why nothing but heartbeats can be sent, or an empty string."""
        heartbeat, settings = self.telemetry.get_heartbeat(now_s), self._settings
        if heartbeat is None:
            other = self.telemetry.other_system_id
            hint = f"; system {other} is there, so check autopilot.system_id" if other else ""
            return f"no heartbeat from system {settings.system_id}{hint}"
        if heartbeat.autopilot != self.firmware.autopilot_type:
            return f"the autopilot is not {settings.kind}; check autopilot.kind"
        if self.telemetry.has_two_vehicles(now_s):
            return f"two vehicles on this link have system id {settings.system_id}; change one"
        return ""

    def list_setup_faults(self, now_s: float) -> list[str]:
        """Return the remedy for each wrong parameter and other setup fault."""
        requirements = self.firmware.list_requirements()
        if self.telemetry.get_version() is None or now_s - self._first_cycle_s < SETUP_CHECK_S:
            return []
        unmet = self.parameters.list_unmet(requirements)
        values = self.parameters.values
        remedies = [f"set {r.name} to {r.get_correction(values.get(r.name)):.0f}" for r in unmet]
        return remedies + self.firmware.list_setup_faults(now_s)

    def get_status(self, now_s: float) -> dict[str, str]:
        fault = self.get_fault(now_s)
        values = {"link": fault or "connected", "sending": "nothing", "armed": "unknown"}
        values |= {"gps_disagrees": "no", "gps_excluded": "no", "override": "", "setup": ""}
        if self._last:
            cycle, output = self._last
            values["gps_disagrees"] = _format_flag(cycle.status.gps_trust is GpsTrust.DISTRUSTED)
            if not fault:
                values.update(
                    link="stalled" if self.telemetry.is_stalled(now_s) else "connected",
                    sending=output.sending,
                    armed=_format_flag(not self.telemetry.is_disarmed(now_s)),
                    gps_excluded=_format_flag(output.is_gps_excluded),
                    override=cycle.override.value,
                    setup="; ".join(self.list_setup_faults(now_s)),
                )
        return values

    def _make_cycle(self, now_s: float, unix_s: float) -> Cycle:
        status = self._host.get_status(self._host.get_time_ns())
        step_s = now_s - self._last[0].now_s if self._last else 0
        self.reachability.advance_time(step_s, not self.telemetry.is_disarmed(now_s))
        if self._new_gps_fix:
            self.reachability.add_gps_fix(self._new_gps_fix, status.gps_trust)
            self._new_gps_fix = None
        camera_fault = self._host.get_camera_fault()
        reason = self._get_withholding_reason(status, camera_fault, now_s)
        channels = self.telemetry.get_latest("RC_CHANNELS", now_s)
        override = parse_override(channels, self._settings.override_channel)
        fix = None if reason else status.vision_fix
        return Cycle(now_s, unix_s, status, fix, reason, camera_fault, override)

    def _get_withholding_reason(
        self, status: IntegrityStatus, camera_fault: str, now_s: float
    ) -> str:
        if self.telemetry.is_stalled(now_s):
            return "the link has stalled"
        if reason := get_withholding_reason(status, self._settings):
            return camera_fault or reason
        return "" if self._settings.bench_test else self.reachability.check_position(status)

    def _announce_changes(self, cycle: Cycle, output: Output) -> list[Message]:
        now_s, gps_notice, setup_notice = cycle.now_s, output.gps_notice, None
        if gps_notice is None and self._gps_announcer.announced:
            is_trusted = cycle.status.gps_trust is GpsTrust.TRUSTED
            is_checked = cycle.status.disagreement_m is not None and cycle.fix is not None
            detail = ", checked by vision" if is_checked else ", unchecked"
            gps_notice = Notice(NOTICE, "using GPS again", detail) if is_trusted else None
        if self.telemetry.is_disarmed(now_s) and (faults := self.list_setup_faults(now_s)):
            setup_notice = Notice(WARNING, faults[0], repeats=True)
        return [
            *self._gps_announcer.announce_notice(gps_notice, now_s),
            *self._backup_announcer.announce_notice(output.backup_notice, now_s),
            *self._setup_announcer.announce_notice(setup_notice, now_s),
        ]


def _format_flag(value: bool) -> str:
    return "yes" if value else "no"


def _make_heartbeat() -> Message:
    return mavlink.MAVLink_heartbeat_message(
        type=mavlink.MAV_TYPE_ONBOARD_CONTROLLER,
        autopilot=mavlink.MAV_AUTOPILOT_INVALID,
        base_mode=0,
        custom_mode=0,
        system_status=mavlink.MAV_STATE_ACTIVE,
        mavlink_version=3,
    )
