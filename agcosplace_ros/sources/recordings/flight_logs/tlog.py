"""A ground station's MAVLink telemetry log (.tlog)."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from pymavlink import mavutil
from pymavlink.dialects.v20 import ardupilotmega as mavlink

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.sources.recordings.flight_logs.log import (
    TABLE_WIDTHS,
    FlightLog,
    convert_euler_angles,
    make_empty_rows,
)

MAX_LINK_DELAY_S = 5.0
"""A larger change in arrival time minus stamp is another clock or a reboot; assumed."""
MIN_CLOCK_SAMPLES = 10
"""Fewer messages on one clock are taken to have corrupt arrival times."""
STANDARD_GRAVITY_M_S2 = 9.80665


def read_telemetry_log(path: Path, has_gimbal: bool) -> FlightLog:
    """MOUNT_STATUS, which old firmware sends even with no gimbal, needs `has_gimbal`."""
    rows, arrivals_s = make_empty_rows(), {name: list[float]() for name in TABLE_WIDTHS}
    system_ids, corrupt_count = set(), 0
    for message in _read_messages(path):
        corrupt_count += message.get_type() == "BAD_DATA"
        latest_stamp_s = rows["attitude"][-1][0] if rows["attitude"] else math.nan
        if (parsed := _parse_message(message, latest_stamp_s, has_gimbal)) is not None:
            rows[parsed[0]].append(parsed[1])
            arrivals_s[parsed[0]].append(message._timestamp)
            system_ids.add(message.get_srcSystem())
    if len(system_ids) > 1:
        raise InputError(
            f"{path}: holds the vehicles with system ids {sorted(system_ids)}. "
            "Give the onboard log of the one that carried the camera."
        )
    tables = {name: np.reshape(rows[name], (-1, width)) for name, width in TABLE_WIDTHS.items()}
    stamps_s = np.concatenate([table[:, 0] for table in tables.values()])
    times_s = _align_stamps(stamps_s, np.concatenate(list(arrivals_s.values())))
    for table in tables.values():
        table[:, 0], times_s = times_s[: len(table)], times_s[len(table) :]
    warning = f"{path.name} has {corrupt_count:,} corrupt records, which are skipped."
    return FlightLog.from_tables(tables, [warning] * bool(corrupt_count))


def _read_messages(path: Path) -> Iterator[Any]:
    with closing(mavutil.mavlogfile(str(path))) as log:
        # A log may start in MAVLink 1 and go on in MAVLink 2. This parser reads both.
        log.mav, log.first_byte = mavlink.MAVLink(None), False
        log.mav.robust_parsing = True
        yield from iter(log.recv_msg, None)


def _parse_message(
    message: Any, latest_stamp_s: float, has_gimbal: bool
) -> tuple[str, tuple[float, ...]] | None:
    """Return a table's name and a row, with the autopilot's own stamp."""
    match message.get_type():
        case "GPS_RAW_INT":
            position = message.lat / 1e7, message.lon / 1e7, message.alt / 1e3
            if message.fix_type < mavlink.GPS_FIX_TYPE_3D_FIX:
                position = math.nan, math.nan, math.nan
            stamp_s = message.time_usec / 1e6 or latest_stamp_s
            return "gps", (stamp_s, *position, message.h_acc / 1e3 or math.nan)
        case "ATTITUDE":
            quaternion = convert_euler_angles(message.roll, message.pitch, message.yaw)
            return "attitude", (message.time_boot_ms / 1e3, *quaternion)
        case "GLOBAL_POSITION_INT":
            return "height", (message.time_boot_ms / 1e3, message.relative_alt / 1e3)
        case "RAW_IMU" if message.id == 0:
            rates = np.array([message.xgyro, message.ygyro, message.zgyro]) / 1e3
            forces_g = np.array([message.xacc, message.yacc, message.zacc]) / 1e3
            return "imu", (message.time_usec / 1e6, *rates, *(forces_g * STANDARD_GRAVITY_M_S2))
        case "GIMBAL_DEVICE_ATTITUDE_STATUS":
            # A gimbal counts `time_boot_ms` from its own start.
            w, x, y, z = message.q
            return "gimbal", (latest_stamp_s, x, y, z, w, is_gimbal_yaw_relative(message.flags))
        case "MOUNT_STATUS" if has_gimbal:
            angles_deg = (
                np.array([message.pointing_b, message.pointing_a, message.pointing_c]) / 100
            )
            return "gimbal", (latest_stamp_s, *convert_euler_angles(*np.radians(angles_deg)), 1)
    return None


def is_gimbal_yaw_relative(flags: Any) -> Any:
    """Return whether GIMBAL_DEVICE_FLAGS, one value or an array, give yaw from the body's."""
    is_in_vehicle_frame = flags & mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME != 0
    earth_flags = (
        mavlink.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME | mavlink.GIMBAL_DEVICE_FLAGS_YAW_LOCK
    )
    return is_in_vehicle_frame | (flags & earth_flags == 0)


def _align_stamps(stamps_s: Array, arrivals_s: Array) -> Array:
    """Move stamps to the ground station's clock, with one offset for each boot and each epoch."""
    delays_s, times_s = arrivals_s - stamps_s, np.full(len(stamps_s), np.nan)
    order = np.argsort(delays_s)[: np.isfinite(delays_s).sum()]
    for indices in np.split(order, np.flatnonzero(np.diff(delays_s[order]) > MAX_LINK_DELAY_S) + 1):
        if len(indices) >= MIN_CLOCK_SAMPLES:
            times_s[indices] = stamps_s[indices] + np.percentile(delays_s[indices], 5)
    return times_s
