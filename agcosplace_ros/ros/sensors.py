"""The node's subscriptions, which feed a `SensorAdapter`, and through it the tracker."""

import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.messages.adapter import PendingFrame, SensorAdapter
from agcosplace_ros.messages.camera_info import is_rectified_topic
from agcosplace_ros.messages.inputs import HEIGHT_TYPES, get_frame_id
from agcosplace_ros.messages.transforms import STATIC_TF_TOPIC, TF_TOPIC, TF_TYPES
from agcosplace_ros.ros.settings import NodeSettings
from agcosplace_ros.ros.streams import StreamMonitor
from agcosplace_ros.ros.subscriptions import (
    AdaptiveSubscription,
    find_camera_info_topic,
    get_message_class,
    resolve_topic,
    subscribe_to_camera,
)
from agcosplace_ros.sources.photos.calibration import read_calibration

if TYPE_CHECKING:
    from agcosplace_ros.integrity.tracker import Tracker

TELEMETRY_DEPTH = 200
"""Half a second of a 400 Hz IMU."""
TOPIC_PRIORITY_S = 1.0
"""The autopilot's samples stand in for a topic that has been silent for this long."""
CLOCK_STEP_NS = 500_000_000
"""NTP slews smaller errors. A larger change against the steady clock is a step."""


def is_tf_available() -> bool:
    return importlib.util.find_spec("tf2_msgs") is not None


class CameraInput:
    """Images, CameraInfo and TF: all that a frame needs."""

    def __init__(
        self, node: Node, settings: NodeSettings, on_frame: Callable[[PendingFrame], None]
    ) -> None:
        rectified, lens = is_rectified_topic(resolve_topic(node, settings.image_topic)), None
        if settings.camera.calibration:
            lens = read_calibration(Path(settings.camera.calibration).expanduser(), rectified)
        self.adapter = SensorAdapter(settings.camera, settings.frame_id, lens, rectified)
        self.streams = StreamMonitor()
        self.image_subscription = subscribe_to_camera(node, settings.image_topic, self._on_image)
        self.subscriptions = {"image_topic": self.image_subscription}
        self._node, self._on_frame = node, on_frame
        if lens is None:
            topic = settings.camera_info_topic or find_camera_info_topic(node, settings.image_topic)
            self.subscriptions["camera_info_topic"] = AdaptiveSubscription(
                node,
                [topic],
                ["sensor_msgs/msg/CameraInfo"],
                self.adapter.add_camera_info,
                take_latched=True,
            )
        if is_tf_available():
            self._subscribe_to_tf(TF_TOPIC, reliability=ReliabilityPolicy.BEST_EFFORT)
            self._subscribe_to_tf(STATIC_TF_TOPIC, durability=DurabilityPolicy.TRANSIENT_LOCAL)

    def get_arrival_ns(self) -> int:
        return int(self._node.get_clock().now().nanoseconds)

    def get_time_ns(self) -> int:
        """Return the present on the tracker's timeline."""
        return self.adapter.clocks.get_time_ns(self.get_arrival_ns())

    def refresh_subscriptions(self) -> None:
        for subscription in self.subscriptions.values():
            subscription.refresh()

    def get_warnings(self) -> dict[str, str]:
        return self.adapter.get_warnings() | self.streams.get_warnings()

    def _subscribe_to_tf(self, topic: str, **policies: Any) -> None:
        def on_transforms(msg: Any) -> None:
            self.adapter.add_transforms(msg, self.get_arrival_ns(), topic == STATIC_TF_TOPIC)

        qos = QoSProfile(depth=TELEMETRY_DEPTH, **policies)
        self._node.create_subscription(get_message_class(TF_TYPES[0]), topic, on_transforms, qos)

    def _on_image(self, msg: Any) -> None:
        publisher_id: int | None = 0
        if sequence_number := self.image_subscription.sequence_number:
            publisher_id = self.streams.identify_publisher(
                get_frame_id(msg),
                sequence_number,
                self.image_subscription.count_publishers(),
                time.monotonic(),
            )
        if publisher_id is not None and (
            frame := self.adapter.convert_image(msg, self.get_arrival_ns(), publisher_id)
        ):
            self._on_frame(frame)


class SensorInputs(CameraInput):
    """The camera, with the IMU, odometry, height and GPS from topics or from the autopilot."""

    def __init__(
        self,
        node: Node,
        settings: NodeSettings,
        tracker: "Tracker",
        on_frame: Callable[[PendingFrame], None],
        on_gps_message: Callable[[GpsFix, Any], None],
    ) -> None:
        super().__init__(node, settings, on_frame)
        self._tracker, self._on_gps_message = tracker, on_gps_message
        self.adapter.clocks.is_arrival_clock_used = bool(settings.autopilot.url)
        self.uses_simulated_time = bool(node.get_parameter("use_sim_time").value)
        self._clock_ns, self._steady_ns = self.get_arrival_ns(), time.monotonic_ns()
        self._received_s = {"imu_topic": -math.inf, "gps_topic": -math.inf}
        inputs: list[tuple[str, Sequence[str], Callable[[Any], None]]] = [
            ("imu_topic", ["sensor_msgs/msg/Imu"], self._on_imu),
            ("odometry_topic", ["nav_msgs/msg/Odometry"], self._on_odometry),
            ("height_topic", HEIGHT_TYPES, self._on_height),
            ("gps_topic", ["sensor_msgs/msg/NavSatFix"], self._on_gps),
        ]
        for name, types, callback in inputs:
            if topic := getattr(settings, name):
                self.subscriptions[name] = AdaptiveSubscription(
                    node, [topic], types, callback, TELEMETRY_DEPTH
                )

    def reset(self) -> None:
        self.adapter.clocks.reset()
        self.adapter.cameras.reset()

    def detect_clock_step(self) -> bool:
        """Realign the sensors after a step. Return whether a simulation has been rewound."""
        previous_ns, previous_steady_ns = self._clock_ns, self._steady_ns
        self._clock_ns, self._steady_ns = self.get_arrival_ns(), time.monotonic_ns()
        step_ns = self._clock_ns - previous_ns
        is_rewound = self.uses_simulated_time and step_ns < -CLOCK_STEP_NS
        if self.uses_simulated_time:
            has_stepped = is_rewound or previous_ns == 0 < step_ns
        else:
            has_stepped = abs(step_ns - (self._steady_ns - previous_steady_ns)) > CLOCK_STEP_NS
        if has_stepped:
            self.adapter.clocks.reset()
        return is_rewound

    def on_autopilot_imu(self, sample: ImuSample) -> None:
        if self._is_silent("imu_topic"):
            if sample.R_enu_from_body is not None:
                self.adapter.telemetry.add_attitude(sample.stamp_ns, -sample.R_enu_from_body[2])
            self._tracker.process_imu(sample)

    def on_autopilot_gps(self, fix: GpsFix) -> None:
        if self._is_silent("gps_topic"):
            self._tracker.process_gps(fix)

    def on_autopilot_height(self, stamp_ns: int, height_m: float) -> None:
        if "height_topic" not in self.subscriptions:
            self.adapter.telemetry.add_height(stamp_ns, height_m)

    def _is_silent(self, name: str) -> bool:
        return time.monotonic() - self._received_s[name] > TOPIC_PRIORITY_S

    def _on_imu(self, msg: Any) -> None:
        self._received_s["imu_topic"] = time.monotonic()
        self._tracker.process_imu(self.adapter.convert_imu(msg, self.get_arrival_ns()))

    def _on_odometry(self, msg: Any) -> None:
        if sample := self.adapter.convert_odometry(msg, self.get_arrival_ns()):
            self._tracker.process_odometry(sample)

    def _on_height(self, msg: Any) -> None:
        self.adapter.add_height(msg, self.get_arrival_ns())

    def _on_gps(self, msg: Any) -> None:
        self._received_s["gps_topic"] = time.monotonic()
        self._on_gps_message(self.adapter.convert_gps(msg, self.get_arrival_ns()), msg)
