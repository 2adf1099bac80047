"""The live node over real DDS: rate, latency, time to the first fix, CPU and memory.

The camera and IMU are simulated and share the machine. `latency` runs from just before a frame is
published until its fix is received, so it includes DDS both ways; `node_latency` is the node's own
figure, from the frame's arrival.
"""

import argparse
import json
import math
import threading
import time
from contextlib import closing
from typing import Any

import numpy as np
import orbit

from agcosplace_ros.core import geo
from agcosplace_ros.messages.geometry import GeometryMessageFactory
from agcosplace_ros.messages.outputs import FIX_TOPIC, ODOM_TOPIC
from agcosplace_ros.replay.score import compute_accuracy
from agcosplace_ros.ros.subscriptions import get_message_class
from agcosplace_ros.ros.tools.harness import (
    NodeHarness,
    isolate_dds,
    make_node_command,
    start_node_harness,
)
from agcosplace_ros.simulate.sensor_messages import CAMERA_INFO_TOPIC, IMAGE_TOPIC, IMU_TOPIC

SETTLE_S, START_TIMEOUT_S, GRAVITY_M_S2 = 2, 60, 9.81
COUNTS = ("frames", "dropped_frames", "lost_frames")
Lap = list[tuple[Any, tuple[float, float]]]


class OrbitPlayer:
    """Publishes the camera and the IMU in real time, from the moment that the node is started."""

    def __init__(self, harness: NodeHarness, lap: Lap, info: Any, args: argparse.Namespace) -> None:
        self.sent: dict[int, tuple[float, tuple[float, float]]] = {}
        """By stamp: when the frame was published, and its true position."""
        self._harness, self._lap, self._info = harness, lap, info
        self._start_s, self._start_ns = time.monotonic(), time.time_ns()
        self._stop = threading.Event()
        harness.advertise(CAMERA_INFO_TOPIC, type(info))
        harness.advertise(IMAGE_TOPIC, type(lap[0][0]), 5)
        self._threads = [threading.Thread(target=self._run_camera, args=(args.rate_hz,))]
        if args.imu_rate_hz:
            harness.advertise(IMU_TOPIC, get_message_class("sensor_msgs/msg/Imu"))
            self._threads.append(threading.Thread(target=self._run_imu, args=(args.imu_rate_hz,)))
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _wait_for_time(self, time_s: float) -> bool:
        return not self._stop.wait(max(self._start_s + time_s - time.monotonic(), 0))

    def _run_camera(self, rate_hz: float) -> None:
        tick = 0
        while self._wait_for_time(tick / rate_hz):
            image, position = self._lap[tick % len(self._lap)]
            stamp_ns = self._start_ns + round(tick * 1e9 / rate_hz)
            self.sent[stamp_ns] = time.monotonic(), position
            image = orbit.set_stamp(image, stamp_ns)
            self._harness.publish({CAMERA_INFO_TOPIC: self._info, IMAGE_TOPIC: image})
            # Like a real camera, it skips a frame that it is too late for.
            tick = max(tick + 1, int((time.monotonic() - self._start_s) * rate_hz))

    def _run_imu(self, rate_hz: float) -> None:
        """In a coordinated turn the rates and the specific force are constant, but for noise."""
        turn_rad_s, rng, tick = 2 * math.pi / orbit.PERIOD_S, np.random.default_rng(0), 0
        bank = math.atan(turn_rad_s**2 * orbit.RADIUS_M / GRAVITY_M_S2)
        rate = geo.make_enu_from_body(0, 0, math.degrees(bank)).T @ [0, 0, -turn_rad_s]
        force = [0, 0, GRAVITY_M_S2 / math.cos(bank)]
        factory = GeometryMessageFactory(get_message_class)
        msg = factory.make_message("sensor_msgs/Imu")
        while self._wait_for_time(tick / rate_hz):
            msg.angular_velocity = factory.make_vector(rng.normal(rate, 0.003))
            msg.linear_acceleration = factory.make_vector(rng.normal(force, 0.1))
            stamp_ns = self._start_ns + round(tick * 1e9 / rate_hz)
            self._harness.publish({IMU_TOPIC: orbit.set_stamp(msg, stamp_ns)})
            tick += 1


def measure_node(harness: NodeHarness, player: OrbitPlayer, duration_s: float) -> dict[str, Any]:
    fixes, odometry = harness.subscribe(FIX_TOPIC), harness.subscribe(ODOM_TOPIC)
    first_s = harness.wait_until(
        lambda: next((fix.steady_s for fix in fixes if fix.msg.status.status >= 0), None),
        START_TIMEOUT_S,
    )
    time.sleep(SETTLE_S)
    cold_dropped_count = int(harness.get_status()["dropped_frames"])
    from_s, cpu_s, memory_mb = time.monotonic(), harness.node.read_cpu_s(), []
    for _ in range(40):
        time.sleep(duration_s / 40)
        memory_mb.append(harness.node.read_memory_mb())
    until_s, cpu_s = time.monotonic(), harness.node.read_cpu_s() - cpu_s
    time.sleep(0.5)
    sent = {key: value for key, value in list(player.sent.items()) if from_s <= value[0] < until_s}
    timed, span_s = [fix for fix in fixes if fix.stamp_ns in sent], until_s - from_s
    latency_ms = [(fix.steady_s - sent[fix.stamp_ns][0]) * 1e3 for fix in timed]
    percentiles = np.percentile(latency_ms, [50, 95, 99, 100]).round(1).tolist()
    reports = [harness.get_status(received=d) for d in harness.diagnostics if d.steady_s > from_s]
    own_ms = [float(report["latency_p95_ms"]) for report in reports if report["latency_p95_ms"]]
    errors = [orbit.compute_error_and_sigma_m(fix.msg, sent[fix.stamp_ns][1]) for fix in timed]
    return {
        "first_fix_s": round(first_s - harness.node.started_s, 2),
        "dropped_in_cold_search": cold_dropped_count,
        "camera_hz": round(len(sent) / span_s, 1),
        "output_hz": round(len(timed) / span_s, 1),
        "odom_hz": round(sum(from_s <= odom.steady_s < until_s for odom in odometry) / span_s, 1),
        "cpu_cores": round(cpu_s / span_s, 2),
        "latency_ms": dict(zip(("p50", "p95", "p99", "max"), percentiles, strict=True)),
        "node_latency_p95_ms": {
            "typical_5_s": np.median(own_ms).round(1),
            "worst_5_s": max(own_ms),
        },
        "peak_memory_mb": round(harness.node.read_memory_mb("VmHWM"), 1),
        **orbit.summarize_memory(memory_mb),
        "counts": {"sent": len(player.sent)} | {name: int(reports[-1][name]) for name in COUNTS},
        "engine": reports[-1]["engine"],
        "propagation": harness.get_status("integrity")["propagation"],
        "warnings": reports[-1]["warnings"],
        "accuracy": compute_accuracy(*np.array(errors).T, np.ones(len(timed), bool)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    orbit.add_site_arguments(parser)
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("W", "H"))
    parser.add_argument("--encoding", choices=orbit.ENCODINGS, default="bgr8")
    parser.add_argument("--rate-hz", type=float, default=30, help="20 s of frames stay in memory")
    parser.add_argument("--imu-rate-hz", type=float, default=200, help="0 is no IMU")
    parser.add_argument("--duration-s", type=float, default=40)
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    isolate_dds()
    lens = orbit.make_lens(*args.size)
    with orbit.open_site(args) as (raster, map_path):
        views = orbit.render_orbit(raster, lens, args.rate_hz)
        lap = [(orbit.make_image_message(v.image, args.encoding), v.position) for v in views]
        settings = {"map": map_path, "threads": args.threads}
        settings |= {"imu_topic": IMU_TOPIC} if args.imu_rate_hz else {}
        with (
            start_node_harness(make_node_command(settings)) as harness,
            closing(OrbitPlayer(harness, lap, orbit.make_info_message(lens), args)) as player,
        ):
            figures = measure_node(harness, player, args.duration_s)
    print(json.dumps({"size": args.size, "encoding": args.encoding} | figures, indent=2))


if __name__ == "__main__":
    main()
