"""Subscriptions that adopt the publisher's message type and quality of service.

No fixed choice works: a reliable subscriber receives nothing from a best-effort camera, and a
best-effort one loses most large frames from a reliable camera.
"""

import functools
import importlib.util
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rclpy.expand_topic_name import expand_topic_name
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.messages.images import IMAGE_TYPES

IMAGE_DEPTH = 10
"""A large frame is often still being resent when the next begins, and video needs every packet."""
TRANSPORT_SUFFIX = re.compile(r"/(compressed|ffmpeg|foxglove)$")
SILENCE_TIMEOUT_S = 1.0
"""A publisher that crashed stays listed, so after this much silence any other is tried."""


@functools.cache
def get_message_class(name: str) -> Any:
    """`name` reads like 'sensor_msgs/msg/Image'."""
    module, _, class_name = name.rpartition("/")
    return getattr(importlib.import_module(module.replace("/", ".")), class_name)


@dataclass(frozen=True, order=True)
class PublisherInfo:
    topic: str
    type: str
    reliable: bool
    latched: bool

    def __str__(self) -> str:
        reliability = "reliable" if self.reliable else "best effort"
        return f"{self.topic} ({self.type.rpartition('/')[2]}, {reliability})"


class AdaptiveSubscription:
    """Subscribes to the first of `topics` that has a publisher. Call `refresh` often."""

    def __init__(
        self,
        node: Node,
        topics: Sequence[str],
        types: Sequence[str],
        callback: Callable[[Any], None],
        depth: int = 1,
        take_latched: bool = False,
    ) -> None:
        self.topics = [resolve_topic(node, topic) for topic in topics]
        self.publisher_info: PublisherInfo | None = None
        self.wrong_type = ""
        self.sequence_number: int | None = None
        """The publisher's number for the latest message, where rclpy and the RMW give one."""
        self._node, self._callback = node, callback
        self._types = [name for name in types if importlib.util.find_spec(name.split("/")[0])]
        self._depth, self._take_latched = depth, take_latched
        self._subscription: Any = None
        self._last_received_s = 0.0

    @property
    def state(self) -> str:
        if self.publisher_info:
            return str(self.publisher_info)
        if self.wrong_type:
            expected = " or ".join(name.rpartition("/")[2] for name in self._types)
            return f"{self.topics[0]} carries {self.wrong_type}, not {expected}"
        return f"nothing publishes {self.topics[0]}"

    def count_publishers(self) -> int:
        info = self.publisher_info
        return int(self._node.count_publishers(info.topic)) if info else 0

    def refresh(self) -> None:
        if time.monotonic() - self._last_received_s < SILENCE_TIMEOUT_S:
            return
        publishers = self._list_publishers()
        if not self._subscription:
            self.publisher_info = (
                self.publisher_info
                if self.publisher_info in publishers
                else next(iter(publishers), None)
            )
            if self.publisher_info:
                self._subscribe(self.publisher_info)
        elif publishers != [self.publisher_info]:
            # The topic's type can change only after destruction, so subscribe on the next call.
            self._node.destroy_subscription(self._subscription)
            next_index = (
                publishers.index(self.publisher_info) + 1
                if self.publisher_info in publishers
                else 0
            )
            self._subscription, self.publisher_info = (
                None,
                publishers[next_index % len(publishers)] if publishers else None,
            )

    def _list_publishers(self) -> list[PublisherInfo]:
        self.wrong_type = ""
        for topic in self.topics:
            publishers = set()
            for publisher in self._node.get_publishers_info_by_topic(topic):
                qos = publisher.qos_profile
                reliable = qos.reliability == ReliabilityPolicy.RELIABLE
                latched = self._take_latched and qos.durability == DurabilityPolicy.TRANSIENT_LOCAL
                if publisher.topic_type in self._types:
                    publishers.add(PublisherInfo(topic, publisher.topic_type, reliable, latched))
                else:
                    self.wrong_type = publisher.topic_type
            if publishers:
                return sorted(publishers, reverse=True)
        return []

    def _subscribe(self, publisher_info: PublisherInfo) -> None:
        qos = QoSProfile(depth=self._depth)
        if not publisher_info.reliable:
            qos.reliability = ReliabilityPolicy.BEST_EFFORT
        if publisher_info.latched:
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        has_info = hasattr(Subscription, "CallbackType")  # Humble gives no message info.
        callback: Any = self._on_message_with_info if has_info else self._on_message
        self._subscription = self._node.create_subscription(
            get_message_class(publisher_info.type), publisher_info.topic, callback, qos
        )
        self._last_received_s = time.monotonic()
        self._node.get_logger().info(f"Listening to {publisher_info}")

    def _on_message_with_info(self, msg: Any, info: dict[str, Any]) -> None:
        self._on_message(msg, info)

    def _on_message(self, msg: Any, info: dict[str, Any] | None = None) -> None:
        """Also take the rest of the queue, at a twelfth of the executor's cost per message.

        The executor takes one message per topic in each cycle, so on a busy computer a 200 Hz IMU
        would fall behind the camera.
        """
        if self._subscription is None:
            return  # The watchdog destroyed it earlier in this cycle.
        self._last_received_s = time.monotonic()
        self._deliver_message(msg, info or {})
        for _ in range(self._depth):
            with self._subscription.handle:
                taken = self._subscription.handle.take_message(type(msg), False)
            if taken is None:
                break
            self._deliver_message(*taken)

    def _deliver_message(self, msg: Any, info: dict[str, Any]) -> None:
        self.sequence_number = info.get("publication_sequence_number")
        self._callback(msg)


def subscribe_to_camera(
    node: Node, image_topic: str, callback: Callable[[Any], None]
) -> AdaptiveSubscription:
    topic = resolve_topic(node, image_topic)
    return AdaptiveSubscription(
        node, [topic, f"{topic}/compressed"], IMAGE_TYPES, callback, IMAGE_DEPTH
    )


def find_camera_info_topic(node: Node, image_topic: str) -> str:
    """Beside the image topic, wherever that was remapped to, unless it was remapped itself."""
    given, resolved = (
        TRANSPORT_SUFFIX.sub("", topic).rpartition("/")[0] + "/camera_info"
        for topic in (
            expand_topic_name(image_topic, node.get_name(), node.get_namespace()),
            resolve_topic(node, image_topic),
        )
    )
    return given if resolve_topic(node, given) != given else resolved


def resolve_topic(node: Node, topic: str) -> str:
    try:
        return str(node.resolve_topic_name(topic))
    except RuntimeError as error:
        raise InputError(
            f"{topic!r} is not a topic name. Use letters, digits, underscores and slashes."
        ) from error
