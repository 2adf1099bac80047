"""PX4's onboard log (.ulg)."""

import io
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from pyulog import ULog

from agcosplace_ros.core.geo import Array
from agcosplace_ros.sources.recordings.flight_logs.log import FlightLog
from agcosplace_ros.sources.recordings.flight_logs.tlog import is_gimbal_yaw_relative

TOPICS = [
    *("vehicle_gps_position", "sensor_gps", "vehicle_attitude", "sensor_combined"),
    *("vehicle_local_position", "home_position", "gimbal_device_attitude_status", "camera_capture"),
]
GPS_3D_FIX = 3
QUATERNION_FIELDS = "q[1]", "q[2]", "q[3]", "q[0]"
IMU_FIELDS = [f"{name}[{axis}]" for name in ("gyro_rad", "accelerometer_m_s2") for axis in range(3)]


def read_ulog(path: Path) -> FlightLog:
    with path.open("rb") as file, redirect_stdout(io.StringIO()):
        try:
            log = ULog(file, TOPICS)
        except OSError as error:
            raise ValueError("pyulog sought past the start of a corrupt file") from error
    topics = {data.name: data.data for data in log.data_list if data.multi_id == 0}

    def read_table(topic: str, *names: str) -> Array:
        if topic not in topics:
            return np.empty((0, 1 + len(names)))
        fields = topics[topic]
        return np.column_stack([fields["timestamp"] / 1e6, *(fields[name] for name in names)])

    gps_topic = "vehicle_gps_position" if "vehicle_gps_position" in topics else "sensor_gps"
    # PX4 1.15 changed these fields from scaled integers to degrees and metres.
    if "lat" in topics.get(gps_topic, {}):
        gps = read_table(gps_topic, "lat", "lon", "alt", "eph", "fix_type")
        gps[:, 1:4] /= 1e7, 1e7, 1e3
    else:
        names = "latitude_deg", "longitude_deg", "altitude_msl_m", "eph", "fix_type"
        gps = read_table(gps_topic, *names)
    gps[gps[:, 5] < GPS_3D_FIX, 1:4] = np.nan
    height, home = read_table("vehicle_local_position", "z"), read_table("home_position", "z")
    height[:, 1] = (home[0, 1] if len(home) else 0) - height[:, 1]
    gimbal = read_table("gimbal_device_attitude_status", *QUATERNION_FIELDS, "device_flags")
    gimbal[:, 5] = is_gimbal_yaw_relative(gimbal[:, 5].astype(int))
    tables = {
        "gps": gps[:, :5],
        "attitude": read_table("vehicle_attitude", *QUATERNION_FIELDS),
        "imu": read_table("sensor_combined", *IMU_FIELDS),
        "height": height,
        "gimbal": gimbal,
        "trigger": read_table("camera_capture"),
    }
    warning = f"{path.name} has corrupt records, which are skipped."
    return FlightLog.from_tables(tables, [warning] * log.file_corruption)
