"""Poses from an outside odometry, such as a VIO, as increments between two stamps."""

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import OdometrySample
from agcosplace_ros.navigate.rotations import blend_rotations, compute_rotation_vector
from agcosplace_ros.navigate.sensors.imu import ORIENTATION_SIGMA_RAD
from agcosplace_ros.navigate.sensors.sample_buffer import SampleBuffer
from agcosplace_ros.navigate.steps import BodyAttitude, OdometryIncrement

CAPACITY = 6000
"""30 s at 200 Hz."""
MAX_GAP_S = 0.5
MAX_LAG_S = 0.15
"""A VIO's pose arrives after its own image, so the last two poses are extrapolated this far."""
MAX_ACCELERATION_M_S2, MAX_POSE_NOISE_M = 30.0, 1.0
"""Assumed. A larger departure from constant velocity is a reset or a loop closure."""


class OdometryBuffer:
    def __init__(self) -> None:
        self.samples = SampleBuffer(12, CAPACITY)
        """Rows of a position and a rotation matrix."""

    def add_sample(self, sample: OdometrySample) -> None:
        row = np.append(sample.position_m, sample.R_odom_from_body)
        if np.isfinite(row).all() and abs(row[3:] @ row[3:] - 3) < 0.1:
            self.samples.add_sample(sample.stamp_ns, row)

    def compute_increment(self, start_ns: int, end_ns: int) -> OdometryIncrement | None:
        """None if the poses do not cover the interval, or jump within it."""
        start, end = self._get_pose(start_ns), self._get_pose(end_ns)
        if start is None or end is None or end_ns <= start_ns:
            return None
        times_s, rows = self.samples.get_window(start_ns - round(MAX_LAG_S * 1e9), end_ns)
        spans_s = np.diff(times_s)
        velocities_m_s = np.diff(rows[:, :3], axis=0) / spans_s[:, None]
        jumps_m = np.linalg.norm(np.diff(velocities_m_s, axis=0), axis=1) * spans_s[1:]
        limits_m = MAX_POSE_NOISE_M + MAX_ACCELERATION_M_S2 * spans_s[1:] ** 2
        if (spans_s > MAX_GAP_S).any() or (jumps_m > limits_m).any():
            return None
        to_body = start[1].T
        return OdometryIncrement(
            compute_rotation_vector(to_body @ end[1]), to_body @ (end[0] - start[0])
        )

    def get_attitude(self, stamp_ns: int) -> BodyAttitude | None:
        pose = self._get_pose(stamp_ns)
        return BodyAttitude(pose[1], ORIENTATION_SIGMA_RAD, has_heading=False) if pose else None

    def _get_pose(self, stamp_ns: int) -> tuple[Array, Array] | None:
        stamps_ns, rows = self.samples.stamps_ns, self.samples.rows
        if len(rows) < 2:
            return None
        after = min(max(int(stamps_ns.searchsorted(stamp_ns)), 1), len(rows) - 1)
        span_s = int(stamps_ns[after] - stamps_ns[after - 1]) / 1e9
        elapsed_s = (stamp_ns - int(stamps_ns[after - 1])) / 1e9
        if span_s > MAX_GAP_S or abs(elapsed_s - span_s / 2) > span_s / 2 + MAX_LAG_S:
            return None
        first, second, fraction = rows[after - 1], rows[after], elapsed_s / span_s
        rotation = blend_rotations(first[3:].reshape(3, 3), second[3:].reshape(3, 3), fraction)
        return first[:3] + fraction * (second[:3] - first[:3]), rotation
