"""The autopilot's raw sensor streams as records, stamped on the host's clock."""

import math
from collections import deque

import numpy as np
from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.host import LinkHost
from agcosplace_ros.autopilot.mavlink.telemetry import Message
from agcosplace_ros.core.geo import Array, make_enu_from_body, make_enu_from_camera
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.integrity.status import GpsFix

BUCKET_NS, BUCKET_COUNT = 90_000_000, 30
"""The least delay is taken per 0.1 s of arrival, so a burst after a stall fills one bucket."""
MAX_SLEW_NS = 1_000_000
"""Per bucket. It is far below the IMU's period, so stamps stay in order."""
CLOCK_STEP_NS = 200_000_000
"""A larger change is a reboot or a step of the host's clock, and is adopted at once."""
MAX_GPS_AGE_NS = 1_000_000_000
"""A `time_usec` further than this from now is not boot time: PX4 sends UTC."""
GPS_LATENCY_NS = 120_000_000
"""The delay that ArduPilot assumes for u-blox M8 and later receivers."""
MAX_ATTITUDE_AGE_NS = 200_000_000
STANDARD_GRAVITY_M_S2 = 9.80665
_FLU_FROM_FRD = np.array([1.0, -1.0, -1.0])


class BootClock:
    """Maps the autopilot's boot time to the host's clock, by the least delayed messages."""

    def __init__(self) -> None:
        self._offsets_ns: deque[int] = deque(maxlen=BUCKET_COUNT)
        self._bucket_ns = self._offset_ns = 0

    def add_message(self, boot_ns: int, arrival_ns: int) -> None:
        offsets_ns, observed_ns = self._offsets_ns, arrival_ns - boot_ns
        if offsets_ns and 0 <= arrival_ns - self._bucket_ns < BUCKET_NS:
            offsets_ns[-1] = min(offsets_ns[-1], observed_ns)
            return
        # The lower quartile and not the minimum: a simulated clock can itself arrive late.
        target_ns = sorted(offsets_ns)[len(offsets_ns) // 4] if offsets_ns else observed_ns
        change_ns = target_ns - self._offset_ns
        if abs(change_ns) < CLOCK_STEP_NS and len(offsets_ns) > BUCKET_COUNT // 4:
            change_ns = min(max(change_ns, -MAX_SLEW_NS), MAX_SLEW_NS)
        self._offset_ns += change_ns
        self._bucket_ns = arrival_ns
        offsets_ns.append(observed_ns)

    def convert_to_host_ns(self, boot_ns: int) -> int:
        return boot_ns + self._offset_ns


class SensorStreams:
    """Passes the IMU and the gimbal to the host, and converts the receiver's messages."""

    def __init__(self, host: LinkHost) -> None:
        self._host = host
        self._clock = BootClock()
        self._attitude: Message = None
        self._attitude_ns = self._imu_ns = self._gps_time_us = 0

    def receive_message(self, message: Message) -> None:
        name = message.get_type()
        if name == "ATTITUDE" and math.isfinite(message.roll + message.pitch + message.yaw):
            self._attitude_ns = self._stamp_message(message.time_boot_ms * 1_000_000)
            self._attitude = message
            if abs(self._attitude_ns - self._imu_ns) > MAX_ATTITUDE_AGE_NS:
                # Without an IMU stream, the tilt alone is still useful.
                rotation = self._compute_attitude(self._attitude_ns)
                self._host.on_imu(ImuSample(self._attitude_ns, R_enu_from_body=rotation))
        elif name in ("RAW_IMU", "HIGHRES_IMU") and message.id == 0:
            self._imu_ns = stamp_ns = self._stamp_message(message.time_usec * 1000)
            rate = _FLU_FROM_FRD * (message.xgyro, message.ygyro, message.zgyro)
            force = _FLU_FROM_FRD * (message.xacc, message.yacc, message.zacc)
            if name == "RAW_IMU":  # ArduPilot's units are mrad/s and mg.
                rate, force = rate / 1000, force * STANDARD_GRAVITY_M_S2 / 1000
            self._host.on_imu(ImuSample(stamp_ns, rate, force, self._compute_attitude(stamp_ns)))

    def receive_gimbal(self, message: Message) -> None:
        """Roll and pitch are relative to the horizon, and yaw to the nose or to north."""
        stamp_ns = self._host.get_time_ns()
        R_enu_from_body = self._compute_attitude(stamp_ns)
        w, x, y, z = message.q
        if R_enu_from_body is None or not abs(math.hypot(w, x, y, z) - 1) < 0.01:
            return
        # Z-X-Y angles, which unlike aviation's Z-Y-X are not singular at nadir.
        yaw_rad = math.atan2(2 * (w * z - x * y), 1 - 2 * (x * x + z * z))
        roll_rad = math.asin(min(max(2 * (w * x + y * z), -1), 1))
        pitch_rad = math.atan2(2 * (w * y - x * z), 1 - 2 * (x * x + y * y))
        if not _is_yaw_from_north(message.flags):
            yaw_rad += self._attitude.yaw
        R_enu_from_roll = make_enu_from_body(math.degrees(yaw_rad), 0, math.degrees(roll_rad))
        R_roll_from_camera = make_enu_from_camera(90, math.degrees(pitch_rad), 0)
        self._host.on_gimbal(stamp_ns, R_enu_from_body.T @ R_enu_from_roll @ R_roll_from_camera)

    def convert_gps(self, message: Message) -> GpsFix | None:
        """Return None for a repeat: ArduPilot repeats a silent receiver's last fix for 4 s."""
        has_fix = message.fix_type >= mavlink.GPS_FIX_TYPE_3D_FIX
        if has_fix and message.time_usec and message.time_usec == self._gps_time_us:
            return None
        self._gps_time_us = message.time_usec
        now_ns = self._host.get_time_ns()
        stamp_ns = self._clock.convert_to_host_ns(message.time_usec * 1000)
        if not (has_fix and message.time_usec and abs(now_ns - stamp_ns) < MAX_GPS_AGE_NS):
            stamp_ns = now_ns
        return GpsFix(
            stamp_ns - GPS_LATENCY_NS,
            message.lat / 1e7,
            message.lon / 1e7,
            message.alt_ellipsoid / 1000 or None,
            message.h_acc / 1000 or None,
            has_fix,
        )

    def _stamp_message(self, boot_ns: int) -> int:
        arrival_ns = self._host.get_time_ns()
        if not boot_ns:
            return arrival_ns
        self._clock.add_message(boot_ns, arrival_ns)
        return self._clock.convert_to_host_ns(boot_ns)

    def _compute_attitude(self, stamp_ns: int) -> Array | None:
        """Return `R_enu_from_body` at `stamp_ns`, extrapolated by the body rates."""
        attitude, age_ns = self._attitude, stamp_ns - self._attitude_ns
        if attitude is None or abs(age_ns) > MAX_ATTITUDE_AGE_NS:
            return None
        angles = attitude.yaw, attitude.pitch, attitude.roll
        rates = attitude.yawspeed, attitude.pitchspeed, attitude.rollspeed
        yaw_deg, pitch_deg, roll_deg = (math.degrees(rate * age_ns / 1e9) for rate in rates)
        step = make_enu_from_body(90 + yaw_deg, pitch_deg, roll_deg)
        return make_enu_from_body(*map(math.degrees, angles)) @ step


def _is_yaw_from_north(flags: int) -> bool:
    if flags & mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME:
        return False
    # Gimbals from before the two frame flags report a locked yaw from north.
    north = mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME | mavlink.GIMBAL_DEVICE_FLAGS_YAW_LOCK
    return bool(flags & north)
