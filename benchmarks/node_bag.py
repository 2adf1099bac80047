"""Play a bag into the live node, and score what an armed MAVLink peer on loopback is sent.

The bag has one each of CompressedImage or Image, CameraInfo, Imu and NavSatFix. Its GPS is the
truth, and reaches the node only as the peer's GPS_RAW_INT. Time is simulated and waits for each
frame's answer, so the load of the machine matters little. It fails on a misleading position.
"""

import argparse
import json
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from pymavlink.dialects.v20 import common as mavlink
from rclpy.serialization import deserialize_message
from rosbags.rosbag2 import Reader
from rosgraph_msgs.msg import Clock

from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.messages.images import IMAGE_TYPES
from agcosplace_ros.messages.inputs import get_stamp_ns
from agcosplace_ros.messages.outputs import FIX_TOPIC
from agcosplace_ros.ros.subscriptions import get_message_class
from agcosplace_ros.ros.tools.harness import (
    NodeHarness,
    isolate_dds,
    make_node_command,
    start_node_harness,
)

GPS_TYPE, IMU_TYPE = "sensor_msgs/msg/NavSatFix", "sensor_msgs/msg/Imu"
MISLEADING_M, MISLEADING_SIGMAS = 15, 4


class Peer:
    """An armed ArduPilot, as far as its telemetry shows."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(60)
        connection.connect(connection.recvfrom(2048)[1])
        connection.setblocking(False)
        self._connection = connection
        self._codec = mavlink.MAVLink(SimpleNamespace(write=connection.send), 1, 1)

    def send_telemetry(self, gps: Any, time_s: float, has_fix: bool) -> None:
        position = round(gps.latitude * 1e7), round(gps.longitude * 1e7), round(gps.altitude * 1e3)
        self._codec.heartbeat_send(2, mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA, 128, 0, 4)
        self._codec.global_position_int_send(
            round(time_s * 1e3), *position, position[2], 0, 0, 0, 0
        )
        self._codec.gps_raw_int_send(
            round(time_s * 1e6) + 1, 3 if has_fix else 1, *position, 80, 80, 1200, 0, 14 * has_fix
        )

    def read_gps_inputs(self) -> list[Any]:
        messages = []
        with suppress(BlockingIOError):
            while True:
                messages += self._codec.parse_buffer(self._connection.recv(2048)) or ()
        return [message for message in messages if message.get_type() == "GPS_INPUT"]


def play_bag(harness: NodeHarness, peer: Peer, bag: Reader, cut_s: float) -> dict[str, Any]:
    fixes, clock, truth, rows = harness.subscribe(FIX_TOPIC), Clock(), None, []
    topics = {
        c.topic: get_message_class(c.msgtype)() for c in bag.connections if c.msgtype != GPS_TYPE
    }
    harness.connect(topics | {"/clock": clock})
    clock.clock.sec, clock.clock.nanosec = divmod(bag.start_time - 10**8, 10**9)
    harness.wait_until(
        lambda: harness.publish({"/clock": clock}) or harness.diagnostics[-1].stamp_ns
    )
    for connection, logged_ns, data in bag.messages():
        msg = deserialize_message(bytes(data), get_message_class(connection.msgtype))
        time_s = (logged_ns - bag.start_time) / 1e9
        if connection.msgtype == GPS_TYPE:
            clock.clock.sec, clock.clock.nanosec = divmod(logged_ns + 1, 10**9)
            harness.publish({"/clock": clock})
            time.sleep(0.05)  # Lets the link run a cycle.
            peer.send_telemetry(truth := msg, time_s, time_s < cut_s)
        harness.publish({connection.topic: msg})
        if connection.msgtype in IMAGE_TYPES and truth:
            stamp_ns = get_stamp_ns(msg)
            harness.wait_until(lambda at=stamp_ns: any(f.stamp_ns == at for f in fixes[-5:]))
            for sent in peer.read_gps_inputs():
                position = sent.lat / 1e7, sent.lon / 1e7
                error_m = compute_distance_m((truth.latitude, truth.longitude), position)
                rows.append((error_m if sent.fix_type >= 2 else np.nan, sent.horiz_accuracy))
    error_m, sigma_m = np.reshape(rows, (-1, 2)).T
    states = [harness.get_status("integrity", entry)["state"] for entry in harness.diagnostics]
    return {
        "sent": len(rows),
        "sent_with_fix": int(np.isfinite(error_m).sum()),
        "max_error_m": round(float(np.nanmax([0, *error_m])), 1),
        "misleading": int((error_m > np.maximum(MISLEADING_M, MISLEADING_SIGMAS * sigma_m)).sum()),
        "states": list(dict.fromkeys(states)),
        "internal_errors": int(harness.get_status()["faults"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", type=Path)
    parser.add_argument("bag", type=Path)
    parser.add_argument("--gps-cut-at-s", type=float, default=np.inf)
    args = parser.parse_args()
    isolate_dds()
    with Reader(args.bag) as bag, socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.bind(("127.0.0.1", 0))
        topics = {entry.msgtype: entry.topic for entry in bag.connections}
        settings = {
            "map": args.map,
            "use_sim_time": True,
            "camera_timeout_s": 60,
            "image_topic": next(topics[name] for name in IMAGE_TYPES if name in topics),
            "imu_topic": topics[IMU_TYPE],
            "autopilot.url": f"udpout:127.0.0.1:{connection.getsockname()[1]}",
        }
        with start_node_harness(make_node_command(settings)) as harness:
            figures = play_bag(harness, Peer(connection), bag, args.gps_cut_at_s)
    print(json.dumps({"bag": args.bag.name} | figures))
    return int(bool(figures["misleading"] or figures["internal_errors"]))


if __name__ == "__main__":
    sys.exit(main())
