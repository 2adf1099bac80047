"""One node with default settings, through everything that a camera can do to it."""

import array
import math
import signal
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from geometry_msgs.msg import PoseWithCovarianceStamped
from node_support import (
    CAMERA_TOPICS,
    ERROR,
    WARN,
    call_service,
    compute_error_m,
    fly_frames,
    get_frame_stamp_ns,
    make_frame_messages,
    publish_and_wait,
    wait_for_fix,
    wait_for_response,
)
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_srvs.srv import Trigger

from agcosplace_ros.messages.geometry import UNKNOWN_VARIANCE
from agcosplace_ros.messages.inputs import get_stamp_ns
from agcosplace_ros.messages.outputs import TOPIC_TYPES
from agcosplace_ros.ros.run import open_ros_node
from agcosplace_ros.ros.tools.harness import make_node_command, start_node_harness

INFO, IMAGE = CAMERA_TOPICS


@pytest.fixture(scope="module")
def running(survey_map):
    with start_node_harness(make_node_command({"map": survey_map})) as harness:
        for topic in TOPIC_TYPES.keys() - harness.received.keys():
            harness.subscribe(topic)
        yield harness
        assert harness.node.stop() == 0
        assert "Traceback" not in harness.node.log


@pytest.fixture
def harness(running, frames):
    messages = make_frame_messages(*frames[0])
    running.connect({topic: messages[topic] for topic in CAMERA_TOPICS})
    call_service(running, Trigger, "/vpr/reset", Trigger.Request())
    return running


def swap_camera(harness, topic, kind, qos=5):
    harness.unadvertise(IMAGE)
    harness.wait_until(lambda: harness.get_status()["image_topic"].startswith("nothing"))
    harness.advertise(topic, kind, qos)
    harness.wait_for_subscribers(topic)


def test_a_flight_gives_every_topic(harness, frames):
    flown = list(fly_frames(harness, frames[:20]))
    fixed = [(fix, pose) for fix, pose in flown if fix.status.status == 0]
    assert len(fixed) >= 10
    for fix, pose in fixed:
        assert compute_error_m(fix, pose) < min(
            10, 4 * math.sqrt(max(fix.position_covariance[[0, 4]]))
        )
        assert math.isfinite(fix.altitude)
        assert fix.header.frame_id == "base_link"
    fix, truth = fixed[-1]
    pose = wait_for_response(harness, get_stamp_ns(fix), "/vpr/pose").pose.pose
    assert math.dist((pose.position.x, pose.position.y), (truth.east_m, truth.north_m)) < 10
    odom = wait_for_response(harness, get_stamp_ns(fix), "/vpr/odom")
    turn = odom.pose.pose.orientation
    heading_deg = 90 - math.degrees(2 * math.atan2(turn.z, turn.w))
    assert abs(math.remainder(heading_deg - truth.heading_deg, 360)) < 3
    assert odom.twist.twist.linear.x == pytest.approx(12, abs=3)
    search = harness.received["/vpr/candidates"][0]
    scores = wait_for_response(harness, search.stamp_ns, "/vpr/candidate_scores").status
    poses = harness.received["/vpr/candidate_poses"][: len(scores)]
    assert len(scores) == 20
    assert [entry.msg.pose.pose for entry in poses] == search.msg.poses
    assert [status.message for status in scores].count("verified") == 1
    harness.wait_until(lambda: harness.get_status()["lens"] != "unknown")
    status = harness.get_status()
    assert (status["utm_zone"], status["lens"], status["heading"]) == ("32N", "CameraInfo", "body")
    assert {"state", "reason", "rate_hz", "latency_ms", "dropped_frames"} <= status.keys()


def test_the_flight_libraries_are_all_that_it_loads(harness, frames):
    wait_for_fix(harness, frames)
    loaded = Path(f"/proc/{harness.node.process.pid}/maps").read_text()
    on_cpu = harness.get_status()["engine"].startswith("onnx")
    for library in ["pycolmap", "rasterio", "scipy", "matplotlib"] + ["torch"] * on_cpu:
        assert f"/{library}/" not in loaded


def test_a_silent_camera_gives_no_fix(harness, frames):
    wait_for_fix(harness, frames)
    harness.wait_until(lambda: harness.get_status()["reason"] == "camera_silent")
    assert harness.get_status()["level"] == ERROR
    harness.wait_until(lambda: harness.received["/vpr/fix"][-1].msg.status.status == -1)
    assert math.isnan(harness.received["/vpr/fix"][-1].msg.latitude)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("data", b"", "empty"), ("data", bytes(1000), "truncated"), ("encoding", "h264", "h264")],
    ids=["empty", "truncated", "unknown"],
)
def test_a_bad_frame_is_reported_and_skipped(harness, frames, field, value, cause):
    messages = make_frame_messages(*frames[0])
    setattr(messages[IMAGE], field, array.array("B", value) if field == "data" else value)
    assert publish_and_wait(harness, messages).status.status == -1
    harness.wait_until(lambda: cause in harness.get_status()["last_note"])
    wait_for_fix(harness, frames)


def test_the_camera_may_change_size_and_encoding(harness, frames):
    def to_padded_mono(messages):
        msg = messages[IMAGE]
        rgb = np.reshape(msg.data, (msg.height, msg.width, 3))
        grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (1920, 1440))
        msg.height, msg.width, msg.step, msg.encoding = 1440, 1920, 1984, "mono8"
        msg.data = array.array("B", np.pad(grey, ((0, 0), (0, 64))).tobytes())

    # Stamps are the wall clock's, so skipping frames would be a jump that no aircraft can make.
    remaining = iter(frames)
    wait_for_fix(harness, remaining)
    for _ in range(5):
        wait_for_fix(harness, remaining, change=to_padded_mono)


def test_a_camera_may_come_back_compressed_or_best_effort(harness, frames):
    def under_the_plain_name(messages):
        messages[IMAGE] = messages.pop(f"{IMAGE}/compressed")

    swap_camera(harness, f"{IMAGE}/compressed", CompressedImage)
    wait_for_fix(harness, frames, encoding="jpeg")
    harness.unadvertise(f"{IMAGE}/compressed")
    swap_camera(harness, IMAGE, CompressedImage, qos_profile_sensor_data)
    harness.wait_until(
        lambda: "CompressedImage, best effort" in harness.get_status()["image_topic"]
    )
    wait_for_fix(harness, frames, encoding="jpeg", change=under_the_plain_name)
    swap_camera(harness, IMAGE, Image)


def test_a_publisher_that_lingers_does_not_hide_the_camera(harness, frames):
    """As after a crash: the old one is still listed, and the new one is of another type."""
    messages = make_frame_messages(*frames[0], encoding="jpeg")
    with open_ros_node("restarted_camera") as ros:
        camera = ros.create_publisher(CompressedImage, IMAGE, qos_profile_sensor_data)

        def answered():
            camera.publish(messages[f"{IMAGE}/compressed"])
            time.sleep(0.1)
            return any(
                received.stamp_ns == get_frame_stamp_ns(messages)
                for received in harness.received["/vpr/fix"]
            )

        harness.wait_until(answered)
    harness.wait_until(lambda: "(Image, reliable)" in harness.get_status()["image_topic"])
    harness.wait_for_subscribers(IMAGE)
    stamps_ns = set()

    # It counts as a second camera until the other has been silent for a while.
    def is_first_camera_used():
        fresh = make_frame_messages(*frames[0])
        stamps_ns.add(get_frame_stamp_ns(fresh))
        harness.publish(fresh)
        time.sleep(0.2)
        return any(received.stamp_ns in stamps_ns for received in harness.received["/vpr/fix"])

    harness.wait_until(is_first_camera_used)


def test_the_newest_frame_wins(harness, frames):
    rng, (frame, pose) = np.random.default_rng(0), frames[0]
    burst = [
        make_frame_messages(
            replace(frame, image=rng.integers(0, 256, (480, 640, 3), np.uint8)), pose
        )
        for _ in range(20)
    ]
    for messages in burst:
        harness.publish(messages)
    assert wait_for_response(harness, get_frame_stamp_ns(burst[-1])).status.status == -1
    answered = {received.stamp_ns for received in harness.received["/vpr/fix"]} & set(
        map(get_frame_stamp_ns, burst)
    )
    assert len(answered) < len(burst)


def test_the_debug_image_is_drawn_for_a_subscriber(harness, frames):
    images = harness.subscribe("/vpr/debug_image", "sensor_msgs/msg/Image")
    assert any(images for _ in fly_frames(harness, frames))
    image = images[0].msg
    assert image.width > 2 * image.height
    assert len(image.data) == image.step * image.height


def test_a_reset_forgets_the_track(harness, frames):
    def has_velocity(fix):
        return (
            wait_for_response(harness, get_stamp_ns(fix), "/vpr/odom").twist.covariance[0]
            < UNKNOWN_VARIANCE
        )

    fixes = (fix for fix, _ in fly_frames(harness, frames) if fix.status.status == 0)
    assert any(map(has_velocity, fixes))
    assert call_service(harness, Trigger, "/vpr/reset", Trigger.Request()).success
    assert not has_velocity(next(fixes))


def test_a_looping_bag_starts_afresh(harness, frames):
    for start_s, segment in ((1000, frames[-10:]), (500, frames[:25])):
        for frame, pose in segment:
            at_ns = start_s * 10**9 + round(pose.time_s * 1e9)
            fix = publish_and_wait(harness, make_frame_messages(frame, pose, at_ns))
            assert fix.status.status < 0 or compute_error_m(fix, pose) < 10
            time.sleep(0.05)
        assert fix.status.status == 0
    harness.wait_until(lambda: harness.get_status()["stamps"] == "another clock's")


def test_frames_since_boot_are_still_old_after_a_stall(harness, frames):
    def make_messages(index):
        return make_frame_messages(*frames[index], time.monotonic_ns())

    publish_and_wait(harness, make_messages(0))
    harness.node.process.send_signal(signal.SIGSTOP)
    try:
        harness.publish(make_messages(1))
        time.sleep(3)
    finally:
        harness.node.process.send_signal(signal.SIGCONT)
    harness.wait_until(lambda: "after their stamps" in harness.get_status()["warnings"])


def test_a_constant_stamp_is_named(harness, frames):
    for frame, pose in frames[:4]:
        harness.publish(make_frame_messages(frame, pose, 5 * 10**9))
    harness.wait_until(lambda: "same stamp" in harness.get_status()["warnings"])
    assert harness.get_status()["level"] >= WARN


def test_a_second_camera_is_ignored_and_named(harness, frames):
    harness.publishers["rear"] = harness.ros.create_publisher(Image, IMAGE, 5)
    harness.wait_for_subscribers("rear")
    for _, pose in fly_frames(harness, frames):
        rear = make_frame_messages(*frames[-1])[IMAGE]
        rear.header.frame_id = "rear"
        harness.publish({"rear": rear})
        if pose.time_s and "'rear' is ignored" in harness.get_status()["warnings"]:
            break
    else:
        pytest.fail("the conflict was never named")
    wait_for_fix(harness, frames[round(pose.time_s * 10) + 1 :])
    assert get_stamp_ns(rear) not in {
        received.stamp_ns for received in harness.received["/vpr/fix"]
    }
    harness.ros.destroy_publisher(harness.publishers.pop("rear"))


def test_an_initial_pose_confirms_the_track(harness, frames):
    msg, truth = PoseWithCovarianceStamped(), frames[0][1]
    msg.header.frame_id, msg.pose.covariance[[0, 7]] = "utm", 25
    msg.pose.pose.position.x, msg.pose.pose.position.y = truth.east_m + 3, truth.north_m
    harness.connect({"/initialpose": msg})
    harness.publish({"/initialpose": msg})
    harness.wait_until(lambda: "Initial position" in harness.node.log)
    wait_for_fix(harness, frames)
    harness.wait_until(
        lambda: any(
            "initial position" in harness.get_status("integrity", received)["reason"]
            for received in harness.diagnostics
        )
    )


def set_parameter(harness, name, value):
    request = SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
    return call_service(harness, SetParameters, "/agcosplace/set_parameters", request).results[0]


def test_only_a_valid_map_can_be_set_while_running(harness, frames, survey_map, raster_map):
    assert not set_parameter(harness, "top_k", 3).successful
    assert not set_parameter(harness, "map", 3).successful
    refusal = set_parameter(harness, "map", "/nowhere")
    assert not refusal.successful
    assert "/nowhere" in refusal.reason
    wait_for_fix(harness, frames)
    assert harness.get_status()["map"] == str(survey_map)
    assert set_parameter(harness, "map", str(raster_map)).successful
    harness.wait_until(lambda: harness.get_status()["map"] == str(raster_map))
    call_service(harness, Trigger, "/vpr/reset", Trigger.Request())
    wait_for_fix(harness, frames)
    assert set_parameter(harness, "map", str(survey_map)).successful
