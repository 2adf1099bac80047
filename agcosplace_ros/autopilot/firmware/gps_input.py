"""GPS_INPUT messages for ArduPilot's second receiver."""

import math

from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.firmware.interface import encode_position_e7
from agcosplace_ros.autopilot.mavlink.telemetry import Message
from agcosplace_ros.core.records import Fix

Fields = dict[str, float]

SECOND_RECEIVER = 1
GPS_EPOCH_UNIX_MS = 315_964_800_000
LEAP_MS = 18_000
WEEK_MS = 604_800_000
UNKNOWN = 65_535
STANDBY_SATELLITE_COUNT = 6
"""The fewest that the EKF accepts: a larger count could displace a healthy receiver."""
DILUTION = 2.0
"""The EKF accepts an HDOP of up to 2.5."""
BAROMETER_SIGMA_M = 3.0
"""The altitude sent is the autopilot's own. The EKF's checks accept up to 7.5 m."""
MAX_YAW_SIGMA_DEG = 5.0
"""The message has no yaw accuracy, and the EKF assumes 5 degrees."""

NO_FIX_FIELDS: Fields = {
    "fix_type": mavlink.GPS_FIX_TYPE_NO_FIX,
    "ignore_flags": 255,
    "hdop": UNKNOWN,
    "vdop": UNKNOWN,
}


def make_gps_input(unix_s: float, fields: Fields) -> Message:
    week, week_ms = divmod(max(round(unix_s * 1000) - GPS_EPOCH_UNIX_MS + LEAP_MS, 0), WEEK_MS)
    message = mavlink.MAVLink_gps_input_message
    header = {
        "time_usec": round(unix_s * 1e6),
        "gps_id": SECOND_RECEIVER,
        "time_week": week,
        "time_week_ms": week_ms,
        "fix_type": mavlink.GPS_FIX_TYPE_3D_FIX,
    }
    return message(**dict.fromkeys(message.fieldnames, 0) | header | fields)


def make_vision_fields(fix: Fix, altitude_msl_m: float, has_body_heading: bool) -> Fields:
    """The climb rate is left out: the barometer measures it better than a camera."""
    assert fix.velocity_enu_m_s is not None and fix.velocity_sigma_m_s is not None
    latitude_e7, longitude_e7 = encode_position_e7(fix)
    return {
        "ignore_flags": mavlink.GPS_INPUT_IGNORE_FLAG_VEL_VERT,
        "lat": latitude_e7,
        "lon": longitude_e7,
        "alt": altitude_msl_m,
        "vn": fix.velocity_enu_m_s[1],
        "ve": fix.velocity_enu_m_s[0],
        "speed_accuracy": fix.velocity_sigma_m_s,
        "horiz_accuracy": fix.sigma_m,
        "vert_accuracy": BAROMETER_SIGMA_M,
        "hdop": DILUTION,
        "vdop": DILUTION,
        "satellites_visible": STANDBY_SATELLITE_COUNT,
        "yaw": _encode_yaw_cdeg(fix) if has_body_heading else 0,
    }


def make_mirror_fields(gps: Message) -> Fields:
    """Copy a GPS_RAW_INT as a plain 3D fix, so that the copy cannot outrank the original."""
    speed_m_s = gps.vel / 100 if UNKNOWN not in (gps.vel, gps.cog) else 0
    course_rad = math.radians(gps.cog / 100)
    ignored = (
        mavlink.GPS_INPUT_IGNORE_FLAG_VEL_VERT
        | mavlink.GPS_INPUT_IGNORE_FLAG_HDOP * (gps.eph == UNKNOWN)
        | mavlink.GPS_INPUT_IGNORE_FLAG_VDOP * (gps.epv == UNKNOWN)
        | mavlink.GPS_INPUT_IGNORE_FLAG_SPEED_ACCURACY * (not gps.vel_acc)
        | mavlink.GPS_INPUT_IGNORE_FLAG_HORIZONTAL_ACCURACY * (not gps.h_acc)
        | mavlink.GPS_INPUT_IGNORE_FLAG_VERTICAL_ACCURACY * (not gps.v_acc)
    )
    return {
        "ignore_flags": ignored,
        "lat": gps.lat,
        "lon": gps.lon,
        "alt": gps.alt / 1000,
        "vn": speed_m_s * math.cos(course_rad),
        "ve": speed_m_s * math.sin(course_rad),
        "speed_accuracy": gps.vel_acc / 1000,
        "horiz_accuracy": gps.h_acc / 1000,
        "vert_accuracy": gps.v_acc / 1000,
        "hdop": gps.eph / 100,
        "vdop": gps.epv / 100,
        "satellites_visible": min(gps.satellites_visible, STANDBY_SATELLITE_COUNT),
    }


def _encode_yaw_cdeg(fix: Fix) -> int:
    """0 means absent, and 36000 north."""
    heading_deg, sigma_deg = fix.heading_deg, fix.heading_sigma_deg
    if heading_deg is None or sigma_deg is None or not sigma_deg <= MAX_YAW_SIGMA_DEG:
        return 0
    return round(heading_deg * 100) % 36_000 or 36_000
