"""Flight logs of a simulated flight, in each firmware's binary format."""

import struct

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink
from scipy.spatial.transform import Rotation

BOOT_S, GROUND_MSL_M, PERIOD_S = 100, 600, 0.04
GIMBAL_PITCH_DEG, GIMBAL_YAW_DEG = -60, 30
"""The gimbal's yaw is from the body's."""
RATE_FRD, FORCE_FRD = (0.01, 0.02, 0.03), (0.1, 0.2, -9.8)


def sample_poses(flight):
    return [
        flight.compute_pose(time_s) for time_s in np.arange(0, flight.options.duration_s, PERIOD_S)
    ]


def make_quaternion(yaw_deg, pitch_deg, roll_deg):
    """Return w, x, y, z, the order of both firmwares."""
    return np.roll(Rotation.from_euler("ZYX", [yaw_deg, pitch_deg, roll_deg], True).as_quat(), 1)


def get_stamp_us(pose):
    return round((BOOT_S + pose.time_s) * 1e6)


def write_dataflash_log(path, poses, has_gimbal=False, trigger_times_s=()):
    formats = {
        "GPS": ("QBBLLe", "<QBBiii", "TimeUS,I,Status,Lat,Lng,Alt"),
        "GPA": ("QBC", "<QBH", "TimeUS,I,HAcc"),
        "ATT": ("Qfff", "<Qfff", "TimeUS,Roll,Pitch,Yaw"),
        "IMU": ("QBffffff", "<QB6f", "TimeUS,I,GyrX,GyrY,GyrZ,AccX,AccY,AccZ"),
        "POS": ("Qf", "<Qf", "TimeUS,RelHomeAlt"),
        "MNT": ("QBfff", "<QBfff", "TimeUS,I,Roll,Pitch,YawE"),
        "CAM": ("QB", "<QB", "TimeUS,I"),
    }
    data = bytearray()
    for number, (name, (codes, layout, columns)) in enumerate(formats.items()):
        texts = name.encode(), codes.encode(), columns.encode()
        data += b"\xa3\x95\x80" + struct.pack(
            "<BB4s16s64s", number, struct.calcsize(layout) + 3, *texts
        )

    def append_record(name, *values):
        data.extend(bytes([0xA3, 0x95, list(formats).index(name)]))
        data.extend(struct.pack(formats[name][1], *values))

    for index, pose in enumerate(poses):
        stamp_us = get_stamp_us(pose)
        append_record("ATT", stamp_us, pose.roll_deg, pose.pitch_deg, pose.heading_deg)
        append_record("IMU", stamp_us, 0, *RATE_FRD, *FORCE_FRD)
        append_record("POS", stamp_us, pose.height_agl_m)
        if has_gimbal:
            append_record(
                "MNT", stamp_us, 0, 0, GIMBAL_PITCH_DEG, pose.heading_deg + GIMBAL_YAW_DEG
            )
        if index % 5 == 0:
            position = round(pose.latitude * 1e7), round(pose.longitude * 1e7)
            altitude_cm = round((GROUND_MSL_M + pose.height_agl_m) * 100)
            append_record("GPS", stamp_us, 0, 3, *position, altitude_cm)
            append_record("GPA", stamp_us, 0, 150)
            # A second receiver, such as this package's own output.
            append_record("GPS", stamp_us + 1, 1, 3, 10**8, 10**8, 0)
    for time_s in trigger_times_s:
        append_record("CAM", round((BOOT_S + time_s) * 1e6), 0)
    path.write_bytes(data)
    return path


def write_telemetry_log(path, poses, has_gimbal=False, reboot_at_s=np.inf, system_id=1):
    """A 5 Hz link with a varying delay. GPS is stamped in Unix time, and starts in MAVLink 1."""
    link, data, rng = mavlink.MAVLink(None, system_id, 1), bytearray(), np.random.default_rng(0)
    for index, pose in enumerate(poses[::5]):
        unix_us = round((1.7e9 + pose.time_s) * 1e6)
        stamp_us = get_stamp_us(pose) - BOOT_S * 10**6 * (pose.time_s >= reboot_at_s)
        position = round(pose.latitude * 1e7), round(pose.longitude * 1e7)
        height_mm = round(pose.height_agl_m * 1000)
        angles = np.radians([pose.roll_deg, pose.pitch_deg, pose.heading_deg])
        gps = unix_us + 18 * 10**6, 3, *position, GROUND_MSL_M * 1000 + height_mm
        messages = [
            link.attitude_encode(stamp_us // 1000, *angles, 0, 0, 0),
            link.gps_raw_int_encode(*gps, 0, 0, 0, 0, 9, h_acc=1500),
            link.global_position_int_encode(stamp_us // 1000, 0, 0, 0, height_mm, 0, 0, 0, 0),
            link.raw_imu_encode(stamp_us, 10, 20, -1000, 10, 20, 30, 0, 0, 0),
        ]
        if has_gimbal:
            quaternion = make_quaternion(GIMBAL_YAW_DEG, GIMBAL_PITCH_DEG, 0)
            messages.append(
                link.gimbal_device_attitude_status_encode(0, 0, 7, 32, quaternion, 0, 0, 0, 0)
            )
        for message in messages:
            is_version_1 = index == 0 and message is messages[0]
            data += struct.pack(">Q", unix_us + int(rng.exponential(30_000)))
            data += message.pack(link, force_mavlink1=is_version_1)
    path.write_bytes(data)
    return path


def write_ulog(path, poses, has_gimbal=False, has_integer_gps=False):
    gps_fields = "double latitude_deg;double longitude_deg;double altitude_msl_m;", "<QdddfB"
    if has_integer_gps:
        gps_fields = "int32_t lat;int32_t lon;int32_t alt;", "<QiiifB"
    formats = {
        "vehicle_gps_position": (f"{gps_fields[0]}float eph;uint8_t fix_type;", gps_fields[1]),
        "vehicle_attitude": ("float[4] q;", "<Q4f"),
        "sensor_combined": ("float[3] gyro_rad;float[3] accelerometer_m_s2;", "<Q6f"),
        "vehicle_local_position": ("float z;", "<Qf"),
        "gimbal_device_attitude_status": ("float[4] q;uint16_t device_flags;", "<Q4fH"),
    }
    data = bytearray(b"ULog\x01\x12\x35\x01" + struct.pack("<Q", BOOT_S * 10**6))

    def append_message(kind, body):
        data.extend(struct.pack("<Hc", len(body), kind) + body)

    def append_row(name, *values):
        body = struct.pack("<H", list(formats).index(name)) + struct.pack(formats[name][1], *values)
        append_message(b"D", body)

    for name, (fields, _) in formats.items():
        append_message(b"F", f"{name}:uint64_t timestamp;{fields}".encode())
    for number, name in enumerate(formats):
        append_message(b"A", struct.pack("<BH", 0, number) + name.encode())
    for index, pose in enumerate(poses):
        stamp_us, angles_deg = get_stamp_us(pose), (pose.heading_deg, pose.pitch_deg, pose.roll_deg)
        append_row("vehicle_attitude", stamp_us, *make_quaternion(*angles_deg))
        append_row("sensor_combined", stamp_us, *RATE_FRD, *FORCE_FRD)
        append_row("vehicle_local_position", stamp_us, -pose.height_agl_m)
        if has_gimbal:
            quaternion = make_quaternion(pose.heading_deg + GIMBAL_YAW_DEG, GIMBAL_PITCH_DEG, 0)
            append_row("gimbal_device_attitude_status", stamp_us, *quaternion, 64)
        if index % 5 == 0:
            position = pose.latitude, pose.longitude, GROUND_MSL_M + pose.height_agl_m
            if has_integer_gps:
                position = np.rint(np.multiply(position, (1e7, 1e7, 1e3))).astype(int)
            append_row("vehicle_gps_position", stamp_us, *position, 1.5, 3)
    path.write_bytes(data)
    return path
