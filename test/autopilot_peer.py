"""A pymavlink peer that acts as the autopilot, and the rules that firmware applies to a sender."""

import itertools
import math
import struct
import time
from dataclasses import dataclass, field

import numpy as np
from integrity_support import HOME
from pymavlink.dialects.v20 import ardupilotmega as mav

from agcosplace_ros.core.geo import apply_offset_m, compute_offset_m

HOME_MSL_M = 580.0
FIRMWARE = {"ardupilot": mav.MAV_AUTOPILOT_ARDUPILOTMEGA, "px4": mav.MAV_AUTOPILOT_PX4}
VERSIONS = {"ardupilot": (4, 6), "px4": (1, 18)}
PARAMETERS = {
    "GPS2_TYPE": 14,
    "GPS_AUTO_SWITCH": 1,
    "GPS_PRIMARY": 0,
    "GPS2_DELAY_MS": 20,
    "EK3_SRC1_POSZ": 1,
    "EK3_SRC1_YAW": 1,
    "EK3_AFFINITY": 0,
    "SCR_ENABLE": 1,
    "ARMING_CHECK": 1,
    "EKF2_AGP0_CTRL": 1,
    "EKF2_AGP0_ID": 111,
    "EKF2_AGP0_DELAY": 0.0,
    "EKF2_EV_CTRL": 1,
    "EKF2_EV_NOISE_MD": 0,
    "EKF2_EV_DELAY": 0.0,
    "EKF2_HGT_REF": 0,
    "COM_POS_FS_EPH": 5.0,
}
POSITION_MESSAGES = {
    "ardupilot": ("GPS_INPUT",),
    "px4": ("GLOBAL_POSITION_SENSOR", "VISION_POSITION_ESTIMATE"),
}


def convert_to_offset_m(latitude_e7, longitude_e7, origin=HOME):
    return np.array(compute_offset_m(origin, (latitude_e7 / 1e7, longitude_e7 / 1e7)))


@dataclass
class AutopilotPeer:
    kind: str = "ardupilot"
    system_id: int = 1
    armed: bool = False
    origin: tuple = HOME
    gps_m: tuple | None = (0.0, 0.0)
    """East and north of `origin`; None is no fix."""
    is_gps_unplugged: bool = False
    height_m: float = 0.0
    pitch_deg: float = 0.0
    roll_deg: float = 0.0
    version: tuple | None = None
    unix_s: float = 0.0
    switch_pwm_us: int = 1000
    has_script: bool = True
    parameters: dict = field(default_factory=PARAMETERS.copy)
    muted: set = field(default_factory=set)
    received: list = field(default_factory=list)

    def __post_init__(self):
        self.codec = mav.MAVLink(None, self.system_id, 1)
        self.codec.robust_parsing = True
        self.version = self.version or VERSIONS[self.kind]
        self.queued_messages = []
        self._boot_s = self._gps_input = self._gps_raw = None

    def receive_bytes(self, data, now_s):
        for message in self.codec.parse_buffer(data) or ():
            self.received.append((now_s, message))
            self.queued_messages += self._make_replies(message)

    def get_messages(self, name, since_s=-math.inf):
        return [(t, m) for t, m in list(self.received) if m.get_type() == name and t >= since_s]

    def get_texts(self, since_s=-math.inf):
        return [message.text for _, message in self.get_messages("STATUSTEXT", since_s)]

    def encode_telemetry(self, now_s=None):
        """Return one message of each stream, and the replies that are due."""
        now_s = time.monotonic() if now_s is None else now_s
        self._boot_s = now_s - 10 if self._boot_s is None else self._boot_s
        boot_ms, codec = round((now_s - self._boot_s) * 1000), self.codec
        altitude_m = HOME_MSL_M + self.height_m
        pressure_hpa = 1013.25 * (1 - 0.0065 * altitude_m / 288.15) ** 5.25588
        angles = np.radians([self.roll_deg, self.pitch_deg, 77])
        mode = mav.MAV_MODE_FLAG_SAFETY_ARMED * self.armed
        messages = [
            codec.heartbeat_encode(2, FIRMWARE[self.kind], mode, 0, 4),
            codec.attitude_encode(boot_ms, *angles, 0, 0, 0),
            # The estimator's position and velocity are wrong, to expose any use of them.
            codec.global_position_int_encode(
                0, 10**8, 10**8, round(altitude_m * 1e3), round(self.height_m * 1e3), 3000, 0, 0, 0
            ),
            self._make_gps_raw(boot_ms),
            codec.scaled_pressure_encode(0, pressure_hpa, 0, 1500),
            codec.system_time_encode(round(self.unix_s * 1e6), 0),
            codec.rc_channels_encode(0, 8, *[1500] * 6, self.switch_pwm_us, *[0] * 11, 255),
            # Not in the common dialect.
            codec.hwstatus_encode(5000, 0),
        ]
        if self.has_script:
            messages.append(codec.named_value_float_encode(0, b"VPR_HOLD", 0))
        if (sent := self._gps_input) and self.parameters.get("GPS2_TYPE") == 14:
            messages.append(codec.gps2_raw_encode(0, sent.fix_type, sent.lat, sent.lon, *[0] * 8))
        queued, self.queued_messages = self.queued_messages, []
        return b"".join(m.pack(codec) for m in messages + queued if m.get_type() not in self.muted)

    def check_protocol(self):
        """Check everything except timing. No other message, such as PARAM_SET, is allowed."""
        assert self.received
        for _, message in self.received:
            assert message.get_srcSystem() == self.system_id
            assert message.get_srcComponent() != 1
            _RULES[message.get_type()](message)
        other_kind = "px4" if self.kind == "ardupilot" else "ardupilot"
        assert not any(self.get_messages(name) for name in POSITION_MESSAGES[other_kind])

    def _make_gps_raw(self, boot_ms):
        if not self.is_gps_unplugged:
            position = apply_offset_m(self.origin, *(self.gps_m or (0, 0)))
            self._gps_raw = self.codec.gps_raw_int_encode(
                *(1000 * boot_ms, 3 if self.gps_m else 1, *(round(v * 1e7) for v in position)),
                *(583_000, 80, 120, 10, 9000, 21),
                h_acc=900,
                v_acc=1500,
                vel_acc=200,
            )
        return self._gps_raw

    def _make_replies(self, message):
        name, codec = message.get_type(), self.codec
        if name == "GPS_INPUT":
            self._gps_input = message
        elif name == "TIMESYNC":
            return [codec.timesync_encode(1, message.ts1)]
        elif name == "PARAM_REQUEST_READ" and message.param_id in self.parameters:
            value, kind = self.parameters[message.param_id], mav.MAV_PARAM_TYPE_REAL32
            if isinstance(value, int):
                kind = mav.MAV_PARAM_TYPE_INT32
                if self.kind == "px4":
                    (value,) = struct.unpack("<f", struct.pack("<i", value))
            return [codec.param_value_encode(message.param_id.encode(), value, kind, 0, 0)]
        elif name == "COMMAND_LONG" and message.command == mav.MAV_CMD_REQUEST_MESSAGE:
            if message.param1 == mav.MAVLINK_MSG_ID_GPS_GLOBAL_ORIGIN:
                origin_e7 = (round(degrees * 1e7) for degrees in self.origin)
                return [codec.gps_global_origin_encode(*origin_e7, round(HOME_MSL_M * 1000))]
            number, blank = self.version[0] << 24 | self.version[1] << 16 | 255, [0] * 8
            return [codec.autopilot_version_encode(0, number, 0, 0, 0, *[blank] * 3, 0, 0, 0)]
        return []


def get_gps_unix_time_s(message):
    return message.time_week * 604_800 + message.time_week_ms / 1e3 + 315_964_800 - 18


def is_gps_rate_healthy(times_s):
    """A mean interval under 215 ms, and never two gaps over 245 ms in a row."""
    gaps = np.diff(times_s)
    late_twice = any(a > 0.245 and b > 0.245 for a, b in itertools.pairwise(gaps))
    return len(gaps) > 5 and gaps.min() > 0 and gaps.mean() < 0.215 and not late_twice


def _check_heartbeat(message):
    assert message.autopilot == mav.MAV_AUTOPILOT_INVALID
    assert message.type != mav.MAV_TYPE_GCS


def _check_text(message):
    assert message.text.startswith("VPR: ")


def _check_command(message):
    assert message.command in (mav.MAV_CMD_SET_MESSAGE_INTERVAL, mav.MAV_CMD_REQUEST_MESSAGE)


def _check_timesync(message):
    assert message.tc1 == 0


def _check_parameter_request(message):
    assert message.param_index == -1


def _check_gps_input(message):
    assert message.gps_id == 1
    assert message.time_week > 2000 and message.time_week_ms < 604_800_000
    assert 0 <= message.yaw <= 36_000
    if message.fix_type != 1:
        assert (message.fix_type, message.satellites_visible) in ((2, 6), (3, 6), (6, 99))
        assert message.ignore_flags == mav.GPS_INPUT_IGNORE_FLAG_VEL_VERT
        assert 0 < message.hdop <= 2.5 and 0 < message.speed_accuracy <= 2
        assert 0 < message.horiz_accuracy <= 100 and 0 < message.vert_accuracy <= 7.5
        assert math.isfinite(message.vn + message.ve + message.alt)


def _check_sensor(message):
    assert (message.id, message.source, message.flags) == (111, 2, 0)
    assert message.eph > 0 and abs(message.lat) <= 9e8
    assert message.processing_time == 0


def _check_vision_position(message):
    assert math.isfinite(message.x + message.y + message.z) and math.isnan(message.yaw)
    assert min(message.covariance[index] for index in (0, 6, 11)) > 0


_RULES = {
    "HEARTBEAT": _check_heartbeat,
    "STATUSTEXT": _check_text,
    "COMMAND_LONG": _check_command,
    "TIMESYNC": _check_timesync,
    "PARAM_REQUEST_READ": _check_parameter_request,
    "GPS_INPUT": _check_gps_input,
    "GLOBAL_POSITION_SENSOR": _check_sensor,
    "VISION_POSITION_ESTIMATE": _check_vision_position,
}
