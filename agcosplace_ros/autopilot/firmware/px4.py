"""PX4: vision as an auxiliary global position from 1.18, and as external vision before it.

Neither route overrides a healthy GPS: the first is fused beside it, and for the second EKF2
estimates a bias while GPS is in use.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.firmware.interface import (
    Cycle,
    Output,
    encode_position_e7,
    format_disagreement,
)
from agcosplace_ros.autopilot.mavlink.parameters import ParameterReader, Requirement
from agcosplace_ros.autopilot.mavlink.telemetry import Message, Telemetry
from agcosplace_ros.autopilot.pilot import CRITICAL, NOTICE, WARNING, Notice
from agcosplace_ros.core.geo import EARTH_RADIUS_M
from agcosplace_ros.core.records import Fix
from agcosplace_ros.integrity.status import GpsTrust

SENSOR_ID = 111
"""Any nonzero number, equal to EKF2_AGP0_ID."""
SOURCE_VISION = 2
OLDEST_VERSION, FIRST_VERSION_WITH_SENSOR = (1, 15), (1, 18)
SENSOR_PERIOD_S = 0.15
"""Every second cycle. The EKF takes samples as independent, so more would only add confidence."""
ORIGIN_REQUEST_PERIOD_S = 2.0
ORIGIN_TIMEOUT_S = 7.0
"""The origin can be moved, so it is used only while the requests are answered."""
ALTITUDE_SIGMA_M = 10.0
"""The altitude sent is the autopilot's own, and only initialises a missing origin (assumed)."""
DEFAULT_FAILSAFE_EPH_M = 5.0
FAILSAFE_EPH_FACTOR = 2.0
"""PX4's position failsafe trips at 2.5 times COM_POS_FS_EPH, and warns at 2.25 times."""


def list_px4_requirements(version: tuple[int, ...]) -> list[Requirement]:
    if version < FIRST_VERSION_WITH_SENSOR:
        route = [
            Requirement("EKF2_EV_CTRL", 1, "it fuses only vision's horizontal position"),
            Requirement("EKF2_EV_NOISE_MD", 0, "it uses the variance in the message"),
            Requirement("EKF2_EV_DELAY", 0, "positions are current", lambda v: v <= 50),
        ]
    else:
        route = [
            Requirement("EKF2_AGP0_CTRL", 1, "it fuses the horizontal position"),
            Requirement("EKF2_AGP0_ID", SENSOR_ID, "it accepts the node's sensor id"),
            Requirement("EKF2_AGP0_DELAY", 0, "positions are current", lambda v: v <= 50),
        ]
    return [
        *route,
        Requirement("EKF2_HGT_REF", 0, "height does not come from GPS", lambda v: v == 2),
        Requirement("COM_POS_FS_EPH", 5, "vision is within the failsafe", lambda v: not 0 <= v < 5),
    ]


class Px4:
    autopilot_type: ClassVar[int] = mavlink.MAV_AUTOPILOT_PX4
    stream_rates_hz: ClassVar[Mapping[str, float]] = {
        "HIGHRES_IMU": 50,
        "ATTITUDE": 20,
        "GLOBAL_POSITION_INT": 5,
        "GPS_RAW_INT": 5,
        "SCALED_PRESSURE": 5,
    }

    def __init__(self, telemetry: Telemetry, parameters: ParameterReader) -> None:
        self._telemetry, self._parameters = telemetry, parameters
        self._ground_hpa: float | None = None
        self._sensor_s = self._origin_request_s = -math.inf

    def list_requirements(self) -> list[Requirement]:
        version = self._telemetry.get_version()
        return list_px4_requirements(version) if version and version >= OLDEST_VERSION else []

    def list_setup_faults(self, now_s: float) -> list[str]:
        version = self._telemetry.get_version()
        return ["update PX4 to 1.15 or later"] if version and version < OLDEST_VERSION else []

    def receive_message(self, message: Message, now_s: float) -> float | None:
        """Raw pressure is used, since PX4's own height follows GPS by default."""
        if message.get_type() != "SCALED_PRESSURE" or not message.press_abs > 0:
            return None
        if self._telemetry.is_disarmed(now_s):
            self._ground_hpa = message.press_abs
        if self._ground_hpa is None:
            return None
        return _compute_altitude_m(message.press_abs) - _compute_altitude_m(self._ground_hpa)

    def is_echo(self, gps: Message) -> bool:
        """PX4 never reports an auxiliary position as a receiver's."""
        return False

    def run_cycle(self, cycle: Cycle) -> Output:
        """No fix is sent as silence, since PX4 fuses a sample whatever its flags say."""
        version, now_s = self._telemetry.get_version(), cycle.now_s
        is_local = version is not None and OLDEST_VERSION <= version < FIRST_VERSION_WITH_SENSOR
        origin = self._telemetry.get_latest("GPS_GLOBAL_ORIGIN", now_s, ORIGIN_TIMEOUT_S)
        messages = []
        if is_local and now_s - self._origin_request_s >= ORIGIN_REQUEST_PERIOD_S:
            self._origin_request_s = now_s
            request = mavlink.MAV_CMD_REQUEST_MESSAGE
            messages.append(self._telemetry.make_command(request, "GPS_GLOBAL_ORIGIN"))
        reason = self._get_withholding_reason(cycle, is_local and origin is None)
        if cycle.fix and not reason:
            if is_local:
                messages.append(self._make_local_position(cycle.fix, origin, cycle))
            elif now_s - self._sensor_s >= SENSOR_PERIOD_S:
                self._sensor_s = now_s
                messages.append(self._make_global_position(cycle.fix, cycle))
        gps_notice = None
        if cycle.status.gps_trust is GpsTrust.DISTRUSTED:
            distance = format_disagreement(cycle.status)
            gps_notice = Notice(CRITICAL, "GPS and vision disagree", distance, repeats=True)
        if reason:
            notice = Notice(WARNING, "no fix", f": {reason}")
            return Output(messages, f"no fix: {reason}", notice, gps_notice)
        # PX4 does not report over MAVLink whether it fuses the position, so it is not "ready".
        return Output(messages, "vision", Notice(NOTICE, "sending vision to PX4"), gps_notice)

    def _get_withholding_reason(self, cycle: Cycle, lacks_origin: bool) -> str:
        version = self._telemetry.get_version()
        if cycle.fix is None:
            return cycle.withholding_reason
        if version is None or version < OLDEST_VERSION:
            return "PX4 is older than 1.15" if version else "the PX4 version is unknown"
        eph_m = self._parameters.values.get("COM_POS_FS_EPH", DEFAULT_FAILSAFE_EPH_M)
        if eph_m >= 0 and cycle.fix.sigma_m > FAILSAFE_EPH_FACTOR * eph_m:
            return "the position is too uncertain"
        return "PX4 has no global origin" if lacks_origin else ""

    def _make_global_position(self, fix: Fix, cycle: Cycle) -> Message:
        """PX4 stamps a sample on arrival and ignores the processing time."""
        altitude_m = self._telemetry.get_altitude_msl_m(cycle.now_s)
        latitude_e7, longitude_e7 = encode_position_e7(fix)
        return mavlink.MAVLink_global_position_sensor_message(
            target_system=self._telemetry.system_id,
            target_component=self._telemetry.component_id,
            id=SENSOR_ID,
            time_usec=round(cycle.unix_s * 1e6),
            processing_time=0,
            source=SOURCE_VISION,
            flags=0,
            lat=latitude_e7,
            lon=longitude_e7,
            alt_ellipsoid=math.nan,
            alt=math.nan if altitude_m is None else altitude_m,
            eph=fix.sigma_m,
            epv=math.nan if altitude_m is None else ALTITUDE_SIGMA_M,
        )

    def _make_local_position(self, fix: Fix, origin: Message, cycle: Cycle) -> Message:
        """EKF2 needs a finite height, though it does not fuse it. NaN angles mean no attitude."""
        north_m, east_m = project_to_local_m(origin.latitude / 1e7, origin.longitude / 1e7, fix)
        altitude_m = self._telemetry.get_altitude_msl_m(cycle.now_s)
        down_m = 0 if altitude_m is None else origin.altitude / 1000 - altitude_m
        covariance = [0.0] * 21  # The upper triangle of 6 x 6, by rows.
        covariance[0] = covariance[6] = fix.sigma_m**2
        covariance[11] = ALTITUDE_SIGMA_M**2
        return mavlink.MAVLink_vision_position_estimate_message(
            round(cycle.unix_s * 1e6),
            *(north_m, east_m, down_m, math.nan, math.nan, math.nan),
            covariance,
            cycle.status.estimate.reset_count % 256,
        )


def project_to_local_m(latitude: float, longitude: float, fix: Fix) -> tuple[float, float]:
    """Return (north, east) in PX4's local frame, an azimuthal equidistant projection."""
    origin_rad, point_rad = math.radians(latitude), math.radians(fix.latitude)
    step_rad = math.radians(fix.longitude - longitude)
    east, outward = (
        math.cos(point_rad) * math.sin(step_rad),
        math.cos(point_rad) * math.cos(step_rad),
    )
    north = math.cos(origin_rad) * math.sin(point_rad) - math.sin(origin_rad) * outward
    up = math.sin(origin_rad) * math.sin(point_rad) + math.cos(origin_rad) * outward
    sine = math.hypot(east, north)
    scale_m = EARTH_RADIUS_M * (math.atan2(sine, up) / sine if sine else 1)
    return scale_m * north, scale_m * east


def _compute_altitude_m(pressure_hpa: float) -> float:
    """In the standard atmosphere."""
    return 44_330 * (1 - (pressure_hpa / 1013.25) ** 0.190263)
