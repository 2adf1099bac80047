"""Flying short simulated flights into a node in its own process."""

import time
from dataclasses import replace

from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.ros.tools.harness import make_message_constructor
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.simulate.sensor_messages import CAMERA_INFO_TOPIC, IMAGE_TOPIC, SensorMessages

OK, WARN, ERROR = range(3)
CAMERA_TOPICS = (CAMERA_INFO_TOPIC, IMAGE_TOPIC)


def plan_flight(landscape, written_survey, **options):
    options = {"duration_s": 4, "rate_hz": 10, "width_px": 640, "height_px": 480} | options
    return Flight(
        landscape, FlightOptions(height_m=60, **options), bounds_m=written_survey.bounds_m
    )


def make_frame_messages(frame, pose, stamp_ns=None, encoding="rgb8"):
    stamped = replace(frame, stamp_ns=stamp_ns or time.time_ns())
    return SensorMessages(make_message_constructor, encoding).make_frame_messages(stamped, pose)


def wait_for_response(harness, stamp_ns, topic="/vpr/fix"):
    found = harness.wait_until(
        lambda: [received for received in harness.received[topic] if received.stamp_ns == stamp_ns]
    )
    return found[-1].msg


def get_frame_stamp_ns(messages):
    stamp = messages[CAMERA_INFO_TOPIC].header.stamp
    return stamp.sec * 10**9 + stamp.nanosec


def publish_and_wait(harness, messages):
    """Publish one frame, and give the NavSatFix that answers it."""
    harness.publish(messages)
    return wait_for_response(harness, get_frame_stamp_ns(messages))


def fly_frames(harness, frames, change=lambda messages: None, encoding="rgb8"):
    """One frame at a time, so that none is dropped however busy the machine is."""
    start_ns = max(
        [time.time_ns(), *(received.stamp_ns + 10**8 for received in harness.received["/vpr/fix"])]
    )
    offset_ns = None
    for frame, pose in frames:
        offset_ns = offset_ns or start_ns - pose.stamp_ns
        stamp_ns = pose.stamp_ns + offset_ns
        time.sleep(max(stamp_ns - time.time_ns(), 0) / 1e9)
        messages = make_frame_messages(frame, pose, stamp_ns, encoding)
        change(messages)
        yield publish_and_wait(harness, messages), pose


def compute_error_m(fix, pose):
    return compute_distance_m((pose.latitude, pose.longitude), (fix.latitude, fix.longitude))


def wait_for_fix(harness, frames, **options):
    """The first fix of a flight, which must be within 10 m."""
    for fix, pose in fly_frames(harness, frames, **options):
        if fix.status.status >= 0:
            assert compute_error_m(fix, pose) < 10
            return fix, pose
    raise AssertionError(f"no fix:\n{harness.node.log}")


def call_service(harness, kind, name, request):
    client = harness.ros.create_client(kind, name)
    assert client.wait_for_service(60)
    future = client.call_async(request)
    harness.wait_until(future.done)
    return future.result()
