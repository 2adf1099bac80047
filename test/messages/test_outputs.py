import math
from dataclasses import replace

import numpy as np
import pytest
from rclpy.serialization import deserialize_message, serialize_message
from rosbags.typesys import Stores, get_typestore

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.core.records import Candidate, Fix, FixKind, Match, Reason, Result
from agcosplace_ros.messages.geometry import UNKNOWN_VARIANCE
from agcosplace_ros.messages.inputs import parse_quaternion, parse_vector
from agcosplace_ros.messages.outputs import TOPIC_TYPES, OutputMessageFactory
from agcosplace_ros.ros.subscriptions import get_message_class

# At the zone's eastern edge, where grid north is 2.1 degrees from true north.
ZONE, ORIGIN = Zone(31, True), (45.0, 5.99)
NORTH_1_KM = (45 + 1000 / 111_131.8, 5.99)
FIX = Fix(
    FixKind.TRACKED,
    *NORTH_1_KM,
    130.0,
    *ZONE.to_utm(*NORTH_1_KM),
    np.diag([9.0, 1.0, 400.0]),
    heading_deg=0.0,
    heading_sigma_deg=2.0,
    velocity_enu_m_s=np.array([1.0, 10.0, 0.5]),
    velocity_sigma_m_s=0.3,
)
RESULT = Result(1_700_000_000_123_456_789, FIX, candidates=(Candidate(0, 0.9, 1, 2, 3, None),))


def make_factory(types=get_message_class, **options):
    return OutputMessageFactory(types, ZONE, (*ZONE.to_utm(*ORIGIN), 100.0), **options)


def compute_yaw_deg(pose):
    return math.degrees(2 * math.atan2(pose.orientation.z, pose.orientation.w))


def test_the_fix_keeps_its_stamp_and_covariance():
    fix = make_factory(frame_id="camera").make_result_messages(RESULT)["/vpr/fix"]
    assert (fix.header.stamp.sec, fix.header.stamp.nanosec) == (1_700_000_000, 123_456_789)
    assert (fix.header.frame_id, fix.status.status, fix.status.service) == ("camera", 0, 0)
    assert (fix.latitude, fix.longitude, fix.altitude) == (*NORTH_1_KM, 130)
    assert list(fix.position_covariance[::4]) == [9, 1, 400]


def test_no_fix_and_an_unverified_match_give_no_position():
    unverified = replace(RESULT, fix=replace(FIX, kind=FixKind.UNVERIFIED))
    for result in (replace(RESULT, fix=None, reason=Reason.NO_MATCH), unverified):
        messages = make_factory().make_result_messages(result)
        assert set(messages) == {"/vpr/fix"}
        assert messages["/vpr/fix"].status.status == -1
        assert math.isnan(messages["/vpr/fix"].latitude)


def test_the_utm_pose_is_about_grid_north():
    pose = make_factory().make_result_messages(RESULT)["/vpr/pose"].pose
    (e0, n0), (e1, n1) = ZONE.to_utm(*ORIGIN), ZONE.to_utm(*NORTH_1_KM)
    true_north = np.array([e1 - e0, n1 - n0]) / math.hypot(e1 - e0, n1 - n0)
    assert compute_yaw_deg(pose.pose) == pytest.approx(
        math.degrees(math.atan2(*true_north[::-1])), abs=0.01
    )
    assert true_north @ pose.covariance.reshape(6, 6)[:2, :2] @ true_north == pytest.approx(1, 1e-4)


def test_odometry_is_about_true_north_with_velocity_along_the_body():
    odom = make_factory().make_result_messages(RESULT)["/vpr/odom"]
    position, linear = odom.pose.pose.position, odom.twist.twist.linear
    assert (position.x, position.y, position.z) == pytest.approx((0, 1000, 30), abs=0.05)
    assert compute_yaw_deg(odom.pose.pose) == pytest.approx(90, abs=0.01)
    assert (linear.x, linear.y, linear.z) == pytest.approx((10, -1, 0.5))


def test_a_gimbal_keeps_its_heading_out_of_odometry():
    odom = make_factory(gimbal=True).make_result_messages(RESULT)["/vpr/odom"]
    assert odom.pose.covariance[35] == odom.twist.covariance[0] == UNKNOWN_VARIANCE


def test_candidates_carry_rank_score_zone_and_a_covariance_that_covers_the_fix():
    candidates = tuple(
        Candidate(view, 0.9 - view / 10, FIX.east_m + offset_m, FIX.north_m, 0, None)
        for view, offset_m in enumerate([800, 20])
    )
    result = replace(RESULT, candidates=candidates, match=Match(1, np.empty(0), np.empty(0)))
    factory = make_factory(map_span_m=5000)
    _, (_, scores), *poses = factory.make_candidate_messages(result, RESULT.stamp_ns)
    rows = [{pair.key: pair.value for pair in status.values} for status in scores.status]
    assert [(r["rank"], r["score"], r["verified"], r["utm_zone"]) for r in rows] == [
        ("1", "0.9000", "false", "31N"),
        ("2", "0.8000", "true", "31N"),
    ]
    for (_, msg), offset_m in zip(poses, [800, 20], strict=True):
        assert np.sqrt(msg.pose.covariance[[0, 14]]) == pytest.approx([offset_m, 130], rel=0.02)
        assert msg.pose.covariance[35] == UNKNOWN_VARIANCE
    no_fix = replace(result, fix=None, reason=Reason.NO_MATCH)
    assert factory.make_candidate_messages(no_fix, 0)[-1][1].pose.covariance[0] == 5000**2


def test_the_transform_to_odom_puts_the_body_at_the_fix():
    factory = make_factory()
    for angles_deg in np.random.default_rng(0).uniform(-180, 180, (20, 6)):
        R_enu_from_body, odom_from_body = geo.make_enu_from_body(*angles_deg[:3]), np.eye(4)
        odom_from_body[:3] = np.c_[geo.make_enu_from_body(*angles_deg[3:]), angles_deg[:3]]
        msg = factory.make_transform(5, FIX, R_enu_from_body, "odom", odom_from_body).transform
        map_from_body = np.c_[parse_quaternion(msg.rotation), parse_vector(msg.translation)]
        expected = np.c_[R_enu_from_body, [0, 1000, 30]]
        assert map_from_body @ odom_from_body == pytest.approx(expected, abs=0.05)


def test_an_initial_pose_is_read_in_either_frame():
    factory = make_factory()
    messages = factory.make_result_messages(RESULT)
    for msg in (messages["/vpr/pose"], messages["/vpr/odom"]):
        position = factory.local_frame.parse_initial_pose(msg, "map")
        assert position == pytest.approx((*NORTH_1_KM, 3), abs=1e-6)
    with pytest.raises(InputError, match="frame"):
        factory.local_frame.parse_initial_pose(msg, "world")
    msg.pose.covariance[0] = 0
    with pytest.raises(InputError, match="positive variances"):
        factory.local_frame.parse_initial_pose(msg, "map")


def test_rosbags_and_rclpy_messages_are_the_same():
    store = get_typestore(Stores.ROS2_JAZZY)
    from_rosbags, from_rclpy = (
        factory.make_result_messages(RESULT)
        | dict(factory.make_candidate_messages(RESULT, 5))
        | {
            "/diagnostics": factory.make_diagnostics(
                5, {"name": ("WARN", "text", {"key": "value"})}
            )
        }
        for factory in (make_factory(store.types.__getitem__), make_factory())
    )
    assert len(from_rosbags) == 7
    for topic, msg in from_rosbags.items():
        kind = get_message_class(TOPIC_TYPES[topic])
        written = deserialize_message(bytes(store.serialize_cdr(msg, TOPIC_TYPES[topic])), kind)
        assert written == deserialize_message(serialize_message(from_rclpy[topic]), kind)
