"""The real node in lockstep with the simulator, and the camera that feeds it."""

import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.core.geo import (
    Array,
    apply_offset_m,
    make_body_from_camera,
    make_enu_from_body,
)
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.messages.outputs import FIX_TOPIC
from agcosplace_ros.ros.subscriptions import get_message_class
from agcosplace_ros.ros.tools.harness import (
    NodeHarness,
    make_message_constructor,
    make_node_command,
    start_node_harness,
)
from agcosplace_ros.simulate.camera import SimulatedCamera
from agcosplace_ros.simulate.flight import START_NS
from sitl.simulator import LOOPBACK, TIMEOUT_S

LENS = Lens.from_focal_length(320, 240, 230, focal_sigma=0)
MAP_OFFSET_M = (6.4, 4.8)
LOOK_ALIKE_OFFSET_M = (-120, -90)
CAMERA_HEIGHT_M = 0.3
"""Above the ground when landed."""
COLOUR_MATRIX = (0.75 * np.eye(3) + 0.25 / 3) * [[1.1], [0.95], [0.85]]
NOISE_SIGMA = 2
FOG_HEIGHT_M, FOG_DRIFT_M_S = 15, (5, 5)
GROUND_DETAIL = ((0.02, 25), (0.002, 3))
"""The pixel size of texture that the raster lacks, and the height below which it is visible."""
FRAME_PERIOD_S = 0.19
"""5 Hz: a frame in every second step."""
SEARCH_PERIOD_S = 0.59
"""With no fix, the live node drops the frames that arrive during its search of the whole map."""
CONNECTING_TIMEOUT_S = 0.3
"""Until the node has heard the autopilot, it does not send in every cycle."""


class View(Enum):
    GROUND, BLIND, FOG, LOOK_ALIKE = range(4)


class Camera:
    """Nadir frames that differ from the map in position, colour and sharpness."""

    def __init__(self, raster: Path, ground_altitude_m: float, seed: int) -> None:
        self._camera, self._ground_altitude_m = SimulatedCamera(raster, LENS), ground_altitude_m
        self._rng = np.random.default_rng(seed)
        white = self._rng.normal(size=(512, 512)).astype(np.float32)
        octaves = [
            sigma * cv2.GaussianBlur(np.tile(white, (2, 2)), (0, 0), sigma) for sigma in (2, 8)
        ]
        texture = np.sum(octaves, axis=0)[256:768, 256:768]
        self._texture = texture / texture.std()
        self._origin_m: Array | None = None

    def render_frame(self, time_s: float, truth: Any, view: View) -> Array:
        offset_m = np.add(MAP_OFFSET_M, LOOK_ALIKE_OFFSET_M if view is View.LOOK_ALIKE else 0)
        position = apply_offset_m((truth.lat_int / 1e7, truth.lon_int / 1e7), *offset_m)
        utm_m = np.array(self._camera.zone.to_utm(*position))
        self._origin_m = utm_m if self._origin_m is None else self._origin_m
        height_m = max(truth.alt - self._ground_altitude_m, 0) + CAMERA_HEIGHT_M
        angles_deg = np.degrees([truth.yaw, truth.pitch, truth.roll])
        rotation = make_enu_from_body(*angles_deg) @ make_body_from_camera()
        local_m = utm_m - self._origin_m
        if view is View.BLIND:
            image = np.full((LENS.height_px, LENS.width_px, 3), 200, np.float32)
        elif view is View.FOG:
            drifted_m = local_m - np.multiply(FOG_DRIFT_M_S, time_s)
            fog = self._render_texture(drifted_m, height_m - FOG_HEIGHT_M, rotation, 0.5)
            image = np.repeat(200 + 16 * fog, 3, axis=2)
        else:
            image = self._camera.render_image(*utm_m, height_m, rotation).astype(np.float32)
            for pixel_m, visible_m in GROUND_DETAIL:
                if height_m < visible_m:
                    detail = self._render_texture(local_m, height_m, rotation, pixel_m)
                    image *= 1 + 0.15 * (1 - height_m / visible_m) * detail
        image = cv2.GaussianBlur(cv2.transform(image, COLOUR_MATRIX), (5, 5), 0.7)
        noise = NOISE_SIGMA * self._rng.standard_normal((*image.shape[:2], 1), np.float32)
        return (image + noise).clip(0, 255).astype(np.uint8)

    def _render_texture(
        self, position_m: Array, height_m: float, rotation: Array, pixel_m: float
    ) -> Array:
        plane = np.array(
            [[height_m, 0, -position_m[0]], [0, height_m, -position_m[1]], [0, 0, -pixel_m]]
        )
        return cv2.warpPerspective(
            self._texture,
            plane @ rotation @ np.linalg.inv(LENS.matrix),
            (LENS.width_px, LENS.height_px),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_WRAP,
        )[..., None]


class Companion:
    """Each step waits for the node's answers, so a busy machine does not change the flight."""

    def __init__(self, harness: NodeHarness, connection: socket.socket) -> None:
        self.harness, self._connection = harness, connection
        self._codec = mavlink.MAVLink(None)
        self._fixes = harness.subscribe(FIX_TOPIC)
        self._is_sending, self._next_frame_s = False, 0.0
        frame_messages = _make_frame_messages(START_NS, np.zeros((1, 1, 3), np.uint8))
        harness.connect(_make_clock_message(START_NS) | frame_messages)

    def run_step(
        self, time_s: float, render_frame: Callable[[], Array], from_autopilot: bytes
    ) -> bytes:
        """Return what the node sent to the autopilot."""
        if self.harness.node.process.returncode is not None:
            return b""
        stamp_ns = START_NS + round(time_s * 1e9)
        self.harness.publish(_make_clock_message(stamp_ns))
        output = self._read_cycle()
        self._connection.sendall(from_autopilot)
        if time_s >= self._next_frame_s:
            self._fixes.clear()
            self.harness.publish(_make_frame_messages(stamp_ns, render_frame()))
            fix, *_ = self.harness.wait_until(
                lambda: [each.msg for each in self._fixes if each.stamp_ns == stamp_ns]
            )
            period_s = FRAME_PERIOD_S if fix.status.status >= 0 else SEARCH_PERIOD_S
            self._next_frame_s = time_s + period_s
        return output

    def kill_node(self) -> None:
        self.harness.node.process.kill()
        self.harness.node.process.wait()

    def _read_cycle(self) -> bytes:
        deadline_s = time.monotonic() + (TIMEOUT_S if self._is_sending else CONNECTING_TIMEOUT_S)
        output = b""
        while select.select([self._connection], [], [], max(deadline_s - time.monotonic(), 0))[0]:
            if not (data := self._connection.recv(1 << 16)):
                raise ConnectionError(f"The node closed the link:\n{self.harness.node.log}")
            output += data
            if any(m.get_type() == "GPS_INPUT" for m in self._codec.parse_buffer(data) or ()):
                self._is_sending, deadline_s = True, 0
        return output


@contextmanager
def start_companion(settings: Mapping[str, Any]) -> Iterator[Companion]:
    with socket.create_server((LOOPBACK, 0)) as server:
        server.settimeout(TIMEOUT_S)
        lockstep = {
            "autopilot.url": "tcp:{}:{}".format(*server.getsockname()),
            "use_sim_time": "true",
            "camera_timeout_s": 600.0,
        }
        command = make_node_command({**settings, **lockstep})
        with start_node_harness(command) as harness, server.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield Companion(harness, connection)


def _make_stamp(stamp_ns: int) -> Any:
    seconds, nanoseconds = divmod(stamp_ns, 10**9)
    return get_message_class("builtin_interfaces/msg/Time")(sec=seconds, nanosec=nanoseconds)


def _make_clock_message(stamp_ns: int) -> dict[str, Any]:
    return {"/clock": get_message_class("rosgraph_msgs/msg/Clock")(clock=_make_stamp(stamp_ns))}


def _make_frame_messages(stamp_ns: int, image: Array) -> dict[str, Any]:
    header = get_message_class("std_msgs/msg/Header")(
        stamp=_make_stamp(stamp_ns), frame_id="camera"
    )
    height_px, width_px = image.shape[:2]
    return {
        "/camera/camera_info": get_message_class("sensor_msgs/msg/CameraInfo")(
            header=header,
            height=LENS.height_px,
            width=LENS.width_px,
            distortion_model="plumb_bob",
            k=LENS.matrix.ravel(),
        ),
        "/camera/image_raw": make_message_constructor("sensor_msgs/msg/Image")(
            header=header,
            height=height_px,
            width=width_px,
            encoding="rgb8",
            step=3 * width_px,
            data=image.ravel(),
        ),
    }
