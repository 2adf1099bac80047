"""Fields that many messages share, and buffers that are interpolated at each frame's stamp."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.core.time_series import blend_linearly, interpolate_samples

HEIGHT_TYPES = (
    "std_msgs/msg/Float64",
    "std_msgs/msg/Float32",
    "sensor_msgs/msg/Range",
    "geometry_msgs/msg/PointStamped",
)
ATTITUDE_TOLERANCE_S = 0.15
"""Assumed: more than one period of a 10 Hz attitude stream."""
GIMBAL_TOLERANCE_S = 0.25
"""Assumed: more than one period of a 5 Hz gimbal."""
HEIGHT_TOLERANCE_S = 1.0
"""Assumed: height changes by a few metres per second and is only a prior."""
MAX_SAMPLE_COUNT = 4096
"""Ten seconds at 400 Hz, which covers the longest camera latency that is accepted."""
RESTART_SAMPLE_COUNT = 3
"""This many consecutive samples from over a second ago are a new timeline, not late messages."""


def get_stamp_ns(msg: Any) -> int:
    stamp = msg.header.stamp if hasattr(msg, "header") else msg.timestamp
    return int(stamp.sec) * 10**9 + int(stamp.nanosec)


def get_frame_id(msg: Any) -> str:
    return str(getattr(msg, "header", msg).frame_id)


def parse_vector(vector: Any) -> Array:
    return np.array([vector.x, vector.y, vector.z], float)


def parse_quaternion(quaternion: Any) -> Array | None:
    """Return the rotation matrix, or None unless `quaternion` has unit length."""
    x, y, z, w = quaternion.x, quaternion.y, quaternion.z, quaternion.w
    norm = math.hypot(x, y, z, w)
    if not abs(norm - 1) < 0.05:
        return None
    rows = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    return np.array(rows) / norm**2


def blend_rotations(first: Array, second: Array, fraction: float) -> Array:
    return first @ cv2.Rodrigues(cv2.Rodrigues(first.T @ second)[0] * fraction)[0]


class SampleBuffer:
    """Recent samples in time order. One thread may add while another reads."""

    def __init__(
        self, tolerance_s: float, blend: Callable[[Any, Any, float], Any] = blend_linearly
    ) -> None:
        self._tolerance_ns, self._blend = tolerance_s * 1e9, blend
        self._samples: deque[tuple[int, Any]] = deque(maxlen=MAX_SAMPLE_COUNT)
        self._late_count = 0
        self._lock = threading.Lock()

    def add_sample(self, stamp_ns: int, value: Any) -> None:
        with self._lock:
            is_late = bool(self._samples) and stamp_ns < self._samples[-1][0] - 10**9
            self._late_count = self._late_count + 1 if is_late else 0
            if self._late_count >= RESTART_SAMPLE_COUNT:
                self._samples.clear()
            if not self._samples or stamp_ns > self._samples[-1][0]:
                self._samples.append((stamp_ns, value))

    def interpolate_at(self, stamp_ns: int) -> Any:
        """Return the value at `stamp_ns`, or None if no sample is within the tolerance."""
        with self._lock:
            return interpolate_samples(
                self._samples, stamp_ns, 2 * self._tolerance_ns, self._tolerance_ns, self._blend
            )


class TelemetryBuffer:
    """Collects attitude and height from any source, and completes frames with them."""

    def __init__(self, camera: CameraSettings) -> None:
        self._has_gimbal = camera.gimbal
        self._R_body_from_camera = geo.make_body_from_camera(
            camera.yaw_deg, camera.pitch_deg, camera.roll_deg
        )
        self._down_in_body = SampleBuffer(ATTITUDE_TOLERANCE_S)
        self._gimbal_rotations = SampleBuffer(GIMBAL_TOLERANCE_S, blend_rotations)
        self._height_m = SampleBuffer(HEIGHT_TOLERANCE_S)

    def add_attitude(self, stamp_ns: int, down_in_body: Array) -> None:
        """Add gravity's unit direction in the forward-left-up body frame."""
        self._down_in_body.add_sample(stamp_ns, down_in_body)

    def add_gimbal_attitude(self, stamp_ns: int, R_body_from_camera: Array) -> None:
        """Ignored without `camera.gimbal`, since the gimbal may carry some other camera."""
        if self._has_gimbal:
            self._gimbal_rotations.add_sample(stamp_ns, R_body_from_camera)

    def add_height(self, stamp_ns: int, height_m: float) -> None:
        if math.isfinite(height_m):
            self._height_m.add_sample(stamp_ns, float(height_m))

    def add_height_message(self, msg: Any, stamp_ns: int) -> None:
        """Add a message of one of `HEIGHT_TYPES`."""
        if hasattr(msg, "point"):
            self.add_height(stamp_ns, msg.point.z)
        elif not hasattr(msg, "range"):
            self.add_height(stamp_ns, msg.data)
        elif msg.min_range < msg.range < msg.max_range:
            # A rangefinder tilts with the body.
            down = self._down_in_body.interpolate_at(stamp_ns)
            self.add_height(stamp_ns, msg.range * (1 if down is None else -down[2]))

    def get_height_m(self, stamp_ns: int) -> float | None:
        height_m = self._height_m.interpolate_at(stamp_ns)
        # Below the take-off point, it says nothing of the ground.
        return height_m if height_m is not None and height_m > 0 else None

    def make_frame(
        self, image: Array, stamp_ns: int, lens: Lens | None, body_from_camera: Array | None = None
    ) -> Frame:
        """`body_from_camera` is a 4 x 4 transform that replaces the settings' extrinsics."""
        rotation, lever_arm_m, down = self._gimbal_rotations.interpolate_at(stamp_ns), None, None
        if body_from_camera is not None:
            rotation, lever_arm_m = body_from_camera[:3, :3], body_from_camera[:3, 3]
        if rotation is not None or not self._has_gimbal:
            down = self._down_in_body.interpolate_at(stamp_ns)
        if down is not None:
            down = down @ (self._R_body_from_camera if rotation is None else rotation)
            down = down / max(float(np.linalg.norm(down)), 1e-9)
        height_m = self.get_height_m(stamp_ns)
        return Frame(image, stamp_ns, lens, down, height_m, rotation, lever_arm_m)
