"""The demo's flight: a simulated camera flown into the live node, and the node's responses."""

import bisect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from agcosplace_ros.core.geo import Array, Zone, compute_distance_m
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.core.records import Fix, FixKind, Geotag, Reason, Result
from agcosplace_ros.maps.store import Map
from agcosplace_ros.messages.outputs import CANDIDATES_TOPIC, FIX_TOPIC
from agcosplace_ros.ros.tools.harness import (
    NodeHarness,
    ReceivedMessage,
    make_message_constructor,
    make_node_command,
    start_node_harness,
)
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.sensor_messages import CAMERA_INFO_TOPIC, IMAGE_TOPIC, SensorMessages

THUMBNAIL_PX = 320


@dataclass(frozen=True)
class SentFrame:
    truth: Geotag
    thumbnail: Array
    steady_s: float


@dataclass(frozen=True)
class FrameResponse:
    sent: SentFrame
    result: Result
    latency_ms: float


def fly_demo(
    flight: Flight, site_map: Map, print_line: Callable[[str], None]
) -> list[FrameResponse]:
    """In real time. The node is given the images and the lens, and nothing else."""
    sensors, sent = SensorMessages(make_message_constructor, "rgb8"), dict[int, SentFrame]()
    with start_node_harness(make_node_command({"map": site_map.path})) as harness:
        fixes = harness.subscribe(FIX_TOPIC)
        harness.subscribe(CANDIDATES_TOPIC)
        first = sensors.make_frame_messages(*next(iter(flight)))
        harness.connect({topic: first[topic] for topic in (CAMERA_INFO_TOPIC, IMAGE_TOPIC)})
        print_line(f"{'time':>6}  {'latitude':>11}  {'longitude':>11}  {'sigma':>7}  {'error':>7}")
        start_s, start_ns, printed_s = time.monotonic(), time.time_ns(), 0
        for frame, pose in flight:
            frame = replace(frame, stamp_ns=start_ns + round(pose.time_s * 1e9))
            messages = sensors.make_frame_messages(frame, pose)
            truth = Geotag(pose.latitude, pose.longitude, pose.height_agl_m)
            thumbnail = downscale_image(frame.image, THUMBNAIL_PX)
            time.sleep(max(start_s + pose.time_s - time.monotonic(), 0))
            sent[frame.stamp_ns] = SentFrame(truth, thumbnail, time.monotonic())
            harness.publish(messages)
            if pose.time_s > printed_s and fixes and fixes[-1].stamp_ns in sent:
                printed_s += 1
                print_line(_format_fix(fixes[-1], start_ns, sent[fixes[-1].stamp_ns].truth))
        # The last diagnostics come after the last fix.
        harness.wait_until(lambda: harness.get_status()["reason"] == Reason.CAMERA_SILENT.value)
        return list(_collect_responses(harness, sent, site_map.zone))


def _format_fix(received: ReceivedMessage, start_ns: int, truth: Geotag) -> str:
    msg, time_s = received.msg, (received.stamp_ns - start_ns) / 1e9
    if msg.status.status < 0:
        return f"{time_s:4.1f} s  no fix"
    sigma_m = max(msg.position_covariance[0], msg.position_covariance[4]) ** 0.5
    error_m = compute_distance_m((truth.latitude, truth.longitude), (msg.latitude, msg.longitude))
    position = f"{msg.latitude:11.7f}  {msg.longitude:11.7f}"
    return f"{time_s:4.1f} s  {position}  {sigma_m:5.1f} m  {error_m:5.1f} m"


def _collect_responses(
    harness: NodeHarness, sent: dict[int, SentFrame], zone: Zone
) -> Iterator[FrameResponse]:
    """Results rebuilt from the topics. The node reports at once when its reason changes."""
    matched = {received.stamp_ns for received in harness.received[CANDIDATES_TOPIC]}
    statuses = [harness.get_status(received=received) for received in harness.diagnostics]
    reasons = sorted((int(s["stamp_ns"]), s["reason"]) for s in statuses if s["reason"])
    for msg, stamp_ns, steady_s in harness.received[FIX_TOPIC]:
        if stamp_ns not in sent:
            continue
        if msg.status.status < 0:
            latest = bisect.bisect(reasons, stamp_ns, key=lambda entry: entry[0]) - 1
            result = Result(stamp_ns, reason=Reason(reasons[latest][1]))
        else:
            kind = FixKind.POSE if stamp_ns in matched else FixKind.TRACKED
            east_m, north_m = zone.to_utm(msg.latitude, msg.longitude)
            position = msg.latitude, msg.longitude, msg.altitude, east_m, north_m
            result = Result(stamp_ns, Fix(kind, *position, msg.position_covariance.reshape(3, 3)))
        yield FrameResponse(sent[stamp_ns], result, (steady_s - sent[stamp_ns].steady_s) * 1e3)
