"""Results to ROS messages, of rclpy's classes or of a rosbags typestore's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.core.records import Candidate, Fix, FixKind, Result
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.messages.geometry import UNKNOWN_VARIANCE, UTM_FRAME, GeometryMessageFactory
from agcosplace_ros.messages.local_frame import LocalFrame

FIX_TOPIC = "/vpr/fix"
POSE_TOPIC = "/vpr/pose"
CANDIDATES_TOPIC = "/vpr/candidates"
CANDIDATE_POSES_TOPIC = "/vpr/candidate_poses"
CANDIDATE_SCORES_TOPIC = "/vpr/candidate_scores"
ODOM_TOPIC = "/vpr/odom"
FAILOVER_TOPIC = "/vpr/failover_fix"
DIAGNOSTICS_TOPIC = "/diagnostics"
TOPIC_TYPES = {
    FIX_TOPIC: "sensor_msgs/msg/NavSatFix",
    POSE_TOPIC: "geometry_msgs/msg/PoseWithCovarianceStamped",
    CANDIDATES_TOPIC: "geometry_msgs/msg/PoseArray",
    CANDIDATE_POSES_TOPIC: "geometry_msgs/msg/PoseWithCovarianceStamped",
    CANDIDATE_SCORES_TOPIC: "diagnostic_msgs/msg/DiagnosticArray",
    ODOM_TOPIC: "nav_msgs/msg/Odometry",
    FAILOVER_TOPIC: "sensor_msgs/msg/NavSatFix",
    DIAGNOSTICS_TOPIC: "diagnostic_msgs/msg/DiagnosticArray",
}
_NO_FIX, _FIX = -1, 0
_COVARIANCE_UNKNOWN, _COVARIANCE_APPROXIMATED, _COVARIANCE_FULL = 0, 1, 3


class OutputMessageFactory(GeometryMessageFactory):
    """`map_span_m` is the map's diagonal: how far off a candidate can be when there is no fix."""

    def __init__(
        self,
        get_message_class: Callable[[str], Any],
        zone: Zone,
        origin_utm_m: Sequence[float],
        frame_id: str = "base_link",
        odom_frame_id: str = "map",
        gimbal: bool = False,
        map_span_m: float = 0,
    ) -> None:
        super().__init__(get_message_class)
        self.local_frame = LocalFrame(zone, origin_utm_m)
        self._zone, self._gimbal, self._map_span_m = zone, gimbal, map_span_m
        self._frame_id, self._odom_frame_id = frame_id, odom_frame_id

    def make_result_messages(self, result: Result) -> dict[str, Any]:
        """Return one frame's position by topic. A NavSatFix is always among the messages."""
        fix = result.fix if result.fix and result.fix.kind is not FixKind.UNVERIFIED else None
        messages = {FIX_TOPIC: self.make_nav_sat_fix(result.stamp_ns, fix)}
        if fix:
            grid_north_deg = self._zone.compute_convergence_deg(fix.latitude, fix.longitude)
            utm_m = fix.east_m, fix.north_m, fix.altitude_m
            pose = self._make_fix_pose(utm_m, fix, fix.heading_deg, grid_north_deg)
            messages[POSE_TOPIC] = self._make_utm_pose(result.stamp_ns, pose)
            messages[ODOM_TOPIC] = self.make_odometry(result.stamp_ns, fix)
        return messages

    def make_candidate_messages(self, result: Result, stamp_ns: int) -> list[tuple[str, Any]]:
        """Return the top-k as (topic, message). `stamp_ns` is that of the searched frame."""
        if not result.candidates:
            return []
        poses, statuses = [], {}
        for rank, candidate in enumerate(result.candidates, 1):
            position_m = candidate.east_m, candidate.north_m, candidate.altitude_m
            covariance_m2 = self._compute_candidate_covariance(candidate, result, stamp_ns)
            # A view's heading says nothing of the aircraft's, since matching allows any rotation.
            heading_deg = candidate.grid_heading_deg
            poses.append(
                self.make_pose_with_covariance(position_m, covariance_m2, heading_deg, None)
            )
            is_verified = result.match is not None and result.match.view == candidate.view
            values = {
                "rank": str(rank),
                "score": f"{candidate.similarity:.4f}",
                "verified": str(is_verified).lower(),
                "utm_zone": str(self._zone),
                "east_m": f"{candidate.east_m:.2f}",
                "north_m": f"{candidate.north_m:.2f}",
                "sigma_m": f"{geo.compute_worst_axis_sigma(covariance_m2):.1f}",
                "view": str(candidate.view),
            }
            level, label = ("OK", "verified") if is_verified else ("WARN", "unverified")
            statuses[f"candidate {rank}"] = level, label, values
        header, bare_poses = self.make_header(stamp_ns, UTM_FRAME), [pose.pose for pose in poses]
        return [
            (CANDIDATES_TOPIC, self.make_message("PoseArray", header=header, poses=bare_poses)),
            (CANDIDATE_SCORES_TOPIC, self.make_diagnostics(stamp_ns, statuses)),
            *((CANDIDATE_POSES_TOPIC, self._make_utm_pose(stamp_ns, pose)) for pose in poses),
        ]

    def make_nav_sat_fix(self, stamp_ns: int, fix: Fix | None) -> Any:
        # None of the service bits, which name satellite systems, fits vision.
        status = _FIX if fix else _NO_FIX
        return self.make_message(
            "sensor_msgs/NavSatFix",
            header=self.make_header(stamp_ns, self._frame_id),
            status=self.make_message("sensor_msgs/NavSatStatus", status=status, service=0),
            latitude=float(fix.latitude) if fix else math.nan,
            longitude=float(fix.longitude) if fix else math.nan,
            altitude=float(fix.altitude_m) if fix else math.nan,
            position_covariance=fix.covariance_enu_m2.astype(float).ravel() if fix else np.zeros(9),
            position_covariance_type=_COVARIANCE_FULL if fix else _COVARIANCE_UNKNOWN,
        )

    def make_gps_fix(self, stamp_ns: int, fix: GpsFix) -> Any:
        """The altitude's datum is not known, so its variance is that of an unknown value."""
        msg = self.make_nav_sat_fix(stamp_ns, None)
        msg.status.status, msg.latitude, msg.longitude = _FIX, fix.latitude, fix.longitude
        msg.altitude = math.nan if fix.altitude_m is None else fix.altitude_m
        if fix.sigma_m is not None:
            msg.position_covariance[::4] = fix.sigma_m**2, fix.sigma_m**2, UNKNOWN_VARIANCE
            msg.position_covariance_type = _COVARIANCE_APPROXIMATED
        return msg

    def make_odometry(self, stamp_ns: int, fix: Fix) -> Any:
        # Odometry steers filters and autopilots, which would take a gimbal's heading as the body's.
        heading_deg = None if self._gimbal else fix.heading_deg
        position_m = self.local_frame.compute_position_m(fix)
        axis_heading_deg = self.local_frame.compute_axis_heading_deg(fix)
        return self.make_message(
            "nav_msgs/Odometry",
            header=self.make_header(stamp_ns, self._odom_frame_id),
            child_frame_id=self._frame_id,
            pose=self._make_fix_pose(position_m, fix, heading_deg, axis_heading_deg),
            twist=self._make_twist(fix, heading_deg),
        )

    def make_transform(
        self, stamp_ns: int, fix: Fix, R_enu_from_body: Array, child: str, child_from_body: Array
    ) -> Any:
        """Return the TransformStamped from the local frame to `child`, an ancestor of the body.

        `child_from_body` is 4 x 4. REP-105 allows a frame one parent, so `child` is usually odom.
        """
        R_local_from_enu = geo.make_axis_rotation(2, self.local_frame.compute_axis_heading_deg(fix))
        rotation = R_local_from_enu @ R_enu_from_body @ child_from_body[:3, :3].T
        translation_m = self.local_frame.compute_position_m(fix) - rotation @ child_from_body[:3, 3]
        return self.make_message(
            "TransformStamped",
            header=self.make_header(stamp_ns, self._odom_frame_id),
            child_frame_id=child,
            transform=self.make_message(
                "Transform",
                translation=self.make_vector(translation_m),
                rotation=self.make_quaternion(rotation),
            ),
        )

    def make_diagnostics(
        self, stamp_ns: int, statuses: Mapping[str, tuple[str, str, Mapping[str, str]]]
    ) -> Any:
        """`statuses` maps a name to its level (OK, WARN or ERROR), message and values."""
        status_class = self._get_message_class("diagnostic_msgs/msg/DiagnosticStatus")
        pair_class = self._get_message_class("diagnostic_msgs/msg/KeyValue")
        return self.make_message(
            "diagnostic_msgs/DiagnosticArray",
            header=self.make_header(stamp_ns, ""),
            status=[
                status_class(
                    level=getattr(status_class, level),
                    name=name,
                    message=message,
                    hardware_id=self._frame_id,
                    values=[pair_class(key=key, value=value) for key, value in values.items()],
                )
                for name, (level, message, values) in statuses.items()
            ],
        )

    def _compute_candidate_covariance(
        self, candidate: Candidate, result: Result, stamp_ns: int
    ) -> Array:
        """Return the mean squared error of taking `candidate` as the aircraft's position."""
        fix = result.fix
        if fix is None or fix.kind is FixKind.UNVERIFIED:
            return np.eye(3) * max(UNKNOWN_VARIANCE, self._map_span_m**2)
        error_m = np.array([fix.east_m, fix.north_m, fix.altitude_m])
        error_m -= candidate.east_m, candidate.north_m, candidate.altitude_m
        if fix.velocity_enu_m_s is not None:
            error_m -= fix.velocity_enu_m_s * (result.stamp_ns - stamp_ns) / 1e9
        horizontal_m2 = error_m[:2] @ error_m[:2] + fix.sigma_m**2
        return np.diag(
            [horizontal_m2, horizontal_m2, error_m[2] ** 2 + fix.covariance_enu_m2[2, 2]]
        )

    def _make_utm_pose(self, stamp_ns: int, pose: Any) -> Any:
        header = self.make_header(stamp_ns, UTM_FRAME)
        return self.make_message("PoseWithCovarianceStamped", header=header, pose=pose)

    def _make_twist(self, fix: Fix, heading_deg: float | None) -> Any:
        """Odometry's velocity is along the body's own axes, so it needs a heading."""
        linear, variances = np.zeros(3), np.full(6, UNKNOWN_VARIANCE)
        if fix.velocity_enu_m_s is not None and heading_deg is not None:
            linear = geo.make_enu_from_body(heading_deg, 0, 0).T @ fix.velocity_enu_m_s
            if fix.velocity_sigma_m_s is not None:
                variances[:3] = fix.velocity_sigma_m_s**2
        twist = self.make_message(
            "Twist", linear=self.make_vector(linear), angular=self.make_vector((0, 0, 0))
        )
        covariance = np.diag(variances).ravel()
        return self.make_message("TwistWithCovariance", twist=twist, covariance=covariance)

    def _make_fix_pose(
        self,
        position_m: Sequence[float] | Array,
        fix: Fix,
        heading_deg: float | None,
        axis_heading_deg: float,
    ) -> Any:
        """`axis_heading_deg` is the true heading of the output frame's y axis at the fix."""
        rotation = geo.make_axis_rotation(2, axis_heading_deg)
        return self.make_pose_with_covariance(
            position_m,
            rotation @ fix.covariance_enu_m2 @ rotation.T,
            None if heading_deg is None else heading_deg - axis_heading_deg,
            fix.heading_sigma_deg,
        )
