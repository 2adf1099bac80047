"""Constructors of the small messages that every output is made of."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array

UTM_FRAME = "utm"
UNKNOWN_VARIANCE = 1e6
Vector = Sequence[float] | Array


class GeometryMessageFactory:
    """`get_message_class` maps a name like 'std_msgs/msg/Header' to rclpy's or rosbags' class."""

    def __init__(self, get_message_class: Callable[[str], Any]) -> None:
        self._get_message_class = get_message_class

    def make_message(self, type_name: str, /, **fields: Any) -> Any:
        """`type_name` is like 'std_msgs/Header', or like 'Pose' for geometry_msgs."""
        package, _, name = type_name.rpartition("/")
        return self._get_message_class(f"{package or 'geometry_msgs'}/msg/{name}")(**fields)

    def make_header(self, stamp_ns: int, frame_id: str) -> Any:
        sec, nanosec = divmod(int(stamp_ns), 10**9)
        stamp = self.make_message("builtin_interfaces/Time", sec=sec, nanosec=nanosec)
        return self.make_message("std_msgs/Header", stamp=stamp, frame_id=frame_id)

    def make_vector(self, values: Vector, type_name: str = "Vector3") -> Any:
        x, y, z = map(float, values)
        return self.make_message(type_name, x=x, y=y, z=z)

    def make_quaternion(self, rotation: Array) -> Any:
        rotation_vector = cv2.Rodrigues(rotation)[0].ravel()
        angle = float(np.linalg.norm(rotation_vector))
        x, y, z = (rotation_vector * np.sinc(angle / (2 * math.pi)) / 2).tolist()
        return self.make_message("Quaternion", x=x, y=y, z=z, w=math.cos(angle / 2))

    def make_pose(self, position_m: Vector, heading_deg: float | None) -> Any:
        """`heading_deg` is clockwise from the frame's y axis."""
        half_yaw = 0.0 if heading_deg is None else math.radians(90 - heading_deg) / 2
        orientation = self.make_message(
            "Quaternion", x=0.0, y=0.0, z=math.sin(half_yaw), w=math.cos(half_yaw)
        )
        position = self.make_vector(position_m, "Point")
        return self.make_message("Pose", position=position, orientation=orientation)

    def make_pose_with_covariance(
        self,
        position_m: Vector,
        covariance_m2: Array,
        heading_deg: float | None,
        heading_sigma_deg: float | None,
    ) -> Any:
        covariance = np.eye(6) * UNKNOWN_VARIANCE
        covariance[:3, :3] = covariance_m2
        if heading_deg is not None and heading_sigma_deg is not None:
            covariance[5, 5] = math.radians(heading_sigma_deg) ** 2
        pose = self.make_pose(position_m, heading_deg)
        return self.make_message("PoseWithCovariance", pose=pose, covariance=covariance.ravel())
