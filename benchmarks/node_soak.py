"""Fly the live node for a long time, with every kind of camera fault mixed in.

It fails on a false fix, a silence on /vpr/fix, a fault that it never recovers from, growing
memory, an internal error, or an unclean stop.
"""

import argparse
import itertools
import json
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import orbit
from rclpy.qos import qos_profile_sensor_data
from std_srvs.srv import Trigger
from tqdm import tqdm

from agcosplace_ros.replay.score import compute_accuracy
from agcosplace_ros.ros.tools.harness import (
    NodeHarness,
    isolate_dds,
    make_node_command,
    start_node_harness,
)
from agcosplace_ros.simulate.sensor_messages import CAMERA_INFO_TOPIC, IMAGE_TOPIC

FAULTS = (
    *("stop", "restart", "best_effort_jpeg", "smaller", "cropped", "bayer_rggb8", "nv12", "mono8"),
    *("empty", "truncated", "unknown_encoding", "frozen", "blank", "noise", "mirrored"),
    *("time_back", "jump", "reset"),
)
LENS = orbit.make_lens(1280, 720)
FAULT_S, RECOVERY_S = (2, 6), 8
MAX_SILENCE_S, MAX_GROWTH_MB = 3, 30


class FaultyCamera:
    """Flies the lap in real time, and injects the given fault."""

    def __init__(self, harness: NodeHarness, lap: list[orbit.View], rate_hz: float) -> None:
        self.truth: dict[int, tuple[float, float]] = {}
        self._harness, self._lap, self._rate_hz = harness, lap, rate_hz
        self._reset = harness.ros.create_client(Trigger, "/vpr/reset")
        self._messages = self._make_messages(lap[0].image, "")
        self._noise = np.random.default_rng(0).integers(0, 256, (1440, 1280, 3), np.uint8)
        harness.connect(self._messages)
        self._start_s, self._start_ns = time.monotonic(), time.time_ns()
        self._tick = self._lap_shift = 0

    def fly(self, duration_s: float, fault: str = "") -> None:
        self._begin_fault(fault)
        for view, stamp_ns in self._iterate_frames(duration_s):
            if fault != "frozen":
                self._messages = self._make_messages(view.image, fault)
            if fault not in ("stop", "restart"):
                self.truth[stamp_ns] = view.position
                orbit.set_stamp(self._messages[IMAGE_TOPIC], stamp_ns)
                self._harness.publish(self._messages)
        if fault in ("restart", "best_effort_jpeg"):
            self._harness.advertise(
                IMAGE_TOPIC, type(orbit.make_image_message(self._noise[:2], "rgb8"))
            )

    def _begin_fault(self, fault: str) -> None:
        if fault == "restart":
            self._harness.unadvertise(IMAGE_TOPIC)
        elif fault == "best_effort_jpeg":
            kind = type(orbit.make_image_message(self._noise[:2], "jpeg"))
            self._harness.advertise(IMAGE_TOPIC, kind, qos_profile_sensor_data)
        elif fault == "time_back":
            self._start_ns -= 100 * 10**9 + 1  # The odd nanosecond keeps every stamp unique.
        elif fault == "jump":
            self._lap_shift += len(self._lap) // 2
        elif fault == "reset":
            self._reset.call_async(Trigger.Request())

    def _iterate_frames(self, duration_s: float) -> Iterator[tuple[orbit.View, int]]:
        end_s = time.monotonic() + duration_s
        while time.monotonic() < end_s:
            due = int((time.monotonic() - self._start_s) * self._rate_hz)
            self._tick = max(self._tick + 1, due)
            time_s = self._tick / self._rate_hz
            time.sleep(max(self._start_s + time_s - time.monotonic(), 0))
            view = self._lap[(self._tick + self._lap_shift) % len(self._lap)]
            yield view, self._start_ns + round(time_s * 1e9)

    def _make_messages(self, image: np.ndarray, fault: str) -> dict[str, Any]:
        info = orbit.make_info_message(LENS)
        if fault == "smaller":
            image, info.binning_x, info.binning_y = cv2.resize(image, (640, 360)), 2, 2
        elif fault == "cropped":
            image, info.roi.x_offset, info.roi.width, info.roi.height = (
                image[:, 320:],
                320,
                960,
                720,
            )
        elif fault == "blank":
            image = np.full_like(image, 200)
        elif fault == "noise":
            image = self._noise[random.randrange(720) :][:720]
        elif fault == "mirrored":
            image = cv2.flip(image, 1)
        encoding = fault.removeprefix("best_effort_")
        msg = orbit.make_image_message(image, encoding if encoding in orbit.ENCODINGS else "rgb8")
        if fault in ("empty", "truncated"):
            del msg.data[0 if fault == "empty" else len(msg.data) // 2 :]
        elif fault == "unknown_encoding":
            msg.encoding = "h264"
        return {CAMERA_INFO_TOPIC: info, IMAGE_TOPIC: msg}


def run_soak_test(
    harness: NodeHarness, lap: list[orbit.View], rate_hz: float, minutes: float
) -> dict[str, Any]:
    fixes, camera = harness.subscribe("/vpr/fix"), FaultyCamera(harness, lap, rate_hz)
    camera.fly(RECOVERY_S)
    end_s, memory_mb, by_fault = time.monotonic() + 60 * minutes, [], defaultdict(list)
    rounds = itertools.chain.from_iterable(random.sample(FAULTS, len(FAULTS)) for _ in range(10**6))
    for fault in tqdm(rounds, unit="fault", disable=None):
        if time.monotonic() > end_s and len(memory_mb) >= 4:
            break
        first = len(fixes)
        camera.fly(random.uniform(*FAULT_S), fault)
        over_s = time.monotonic()
        camera.fly(RECOVERY_S)
        memory_mb.append(harness.node.read_memory_mb())
        good = (
            received
            for received in fixes[first:]
            if received.steady_s > over_s and received.msg.status.status >= 0
        )
        recovery_s = next((round(received.steady_s - over_s, 2) for received in good), float("inf"))
        by_fault[fault].append((recovery_s, score_fixes(fixes[first:], camera)["false_fixes"]))
    return {
        "accuracy": score_fixes(fixes, camera),
        "longest_silence_s": round(
            float(np.diff([received.steady_s for received in fixes]).max()), 2
        ),
        "peak_memory_mb": round(harness.node.read_memory_mb("VmHWM"), 1),
        **orbit.summarize_memory(memory_mb),
        "internal_errors": int(harness.get_status()["faults"]),
        "exit_status": harness.node.stop(),
        "faults": {
            fault: {
                "times": len(runs),
                "worst_recovery_s": max(recovery_s for recovery_s, _ in runs),
                "false_fixes": sum(false for _, false in runs),
            }
            for fault, runs in sorted(by_fault.items())
        },
    }


def score_fixes(fixes: list[Any], camera: FaultyCamera) -> dict[str, Any]:
    answers = [received for received in fixes if received.stamp_ns in camera.truth]
    pairs = [
        orbit.compute_error_and_sigma_m(received.msg, camera.truth[received.stamp_ns])
        for received in answers
    ]
    return compute_accuracy(*np.reshape(pairs, (-1, 2)).T, np.ones(len(answers), bool))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    orbit.add_site_arguments(parser)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate-hz", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    isolate_dds()
    random.seed(args.seed)
    with orbit.open_site(args) as (raster, map_path):
        lap = list(orbit.render_orbit(raster, LENS, args.rate_hz))
        with start_node_harness(make_node_command({"map": map_path})) as harness:
            figures = run_soak_test(harness, lap, args.rate_hz, args.minutes)
            if figures["internal_errors"] or figures["exit_status"]:
                print(harness.node.log, file=sys.stderr)
    failures = {
        "false fixes": figures["accuracy"]["false_fixes"],
        "silence": figures["longest_silence_s"] > MAX_SILENCE_S,
        "no recovery": any(f["worst_recovery_s"] > RECOVERY_S for f in figures["faults"].values()),
        "memory growth": figures["memory_growth_mb"] > MAX_GROWTH_MB,
        "internal errors": figures["internal_errors"],
        "unclean stop": figures["exit_status"],
    }
    failed = [name for name, happened in failures.items() if happened]
    print(json.dumps(figures | {"failed": failed}, indent=2))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
