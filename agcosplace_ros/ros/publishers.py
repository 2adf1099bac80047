"""The node's output topics."""

import array
import math
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from rclpy.node import Node

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Estimate, Propagation, Result
from agcosplace_ros.localize.drawing import draw_match
from agcosplace_ros.maps.store import Map
from agcosplace_ros.messages import outputs
from agcosplace_ros.messages.adapter import PendingFrame
from agcosplace_ros.messages.transforms import TF_TOPIC, TF_TYPES, TransformTree
from agcosplace_ros.ros.sensors import is_tf_available
from agcosplace_ros.ros.settings import NodeSettings
from agcosplace_ros.ros.subscriptions import get_message_class

DEBUG_TOPIC = "/vpr/debug_image"
CANDIDATE_TOPICS = (
    outputs.CANDIDATES_TOPIC,
    outputs.CANDIDATE_POSES_TOPIC,
    outputs.CANDIDATE_SCORES_TOPIC,
)
QUEUE_DEPTH = 10
MAX_RECENT_FRAMES = 60
"""A match arrives after its frame. This covers two seconds at 30 Hz."""


def is_inertial(estimate: Estimate) -> bool:
    """Return whether an IMU or odometry carries `estimate` between frames."""
    return estimate.propagation is not Propagation.MOTION_MODEL


class OutputPublishers:
    """Topics under /vpr follow the node's namespace; /diagnostics and /tf are shared."""

    def __init__(self, node: Node, settings: NodeSettings, site_map: Map) -> None:
        self._settings = settings
        types = outputs.TOPIC_TYPES | {DEBUG_TOPIC: "sensor_msgs/msg/Image"}
        if not settings.gps_topic:
            del types[outputs.FAILOVER_TOPIC]
        if settings.publish_tf:
            if not is_tf_available():
                raise InputError("publish_tf needs tf2_msgs. Source a ROS 2 installation.")
            types[TF_TOPIC] = TF_TYPES[0]
        depths = {DEBUG_TOPIC: 1, outputs.CANDIDATE_POSES_TOPIC: 2 * settings.top_k}
        self._publishers = {
            topic: node.create_publisher(
                get_message_class(type_name),
                topic[1:] if topic.startswith("/vpr/") else topic,
                depths.get(topic, QUEUE_DEPTH),
            )
            for topic, type_name in types.items()
        }
        self._recent_frames: OrderedDict[int, tuple[int, Array | None]] = OrderedDict()
        """By aligned stamp: the source stamp, and the image while the debug topic needs it."""
        self.set_map(site_map, keep_origin=False)

    def set_map(self, site_map: Map, keep_origin: bool) -> None:
        origin_utm_m, settings = site_map.origin_utm_m, self._settings
        if keep_origin:
            latitude, longitude, altitude_m = self.factory.local_frame.origin
            origin_utm_m = (*site_map.zone.to_utm(latitude, longitude), altitude_m)
        self.factory: outputs.OutputMessageFactory = outputs.OutputMessageFactory(
            get_message_class,
            site_map.zone,
            origin_utm_m,
            settings.frame_id,
            settings.odom_frame_id,
            settings.camera.gimbal,
            math.dist(site_map.bounds_m[:2], site_map.bounds_m[2:]),
        )
        self._map = site_map

    def publishes_topic(self, resolved_topic: str) -> bool:
        return any(resolved_topic == entry.topic_name for entry in self._publishers.values())

    def has_subscribers(self, *topics: str) -> bool:
        return any(self._publishers[topic].get_subscription_count() for topic in topics)

    def publish(self, topic: str, msg: Any) -> None:
        self._publishers[topic].publish(msg)

    def publish_position(self, result: Result, stamp_ns: int, with_odometry: bool) -> None:
        messages = self.factory.make_result_messages(replace(result, stamp_ns=stamp_ns))
        for topic, msg in messages.items():
            if with_odometry or topic != outputs.ODOM_TOPIC:
                self.publish(topic, msg)

    def publish_search(self, result: Result, frame: PendingFrame, image: Array | None) -> None:
        """Publish the top-k and the debug image, if `result` carries a finished search."""
        draws = self.has_subscribers(DEBUG_TOPIC)
        self._recent_frames[frame.stamp_ns] = frame.source_stamp_ns, image if draws else None
        if len(self._recent_frames) > MAX_RECENT_FRAMES:
            self._recent_frames.popitem(last=False)
        if not result.candidates and not result.match:
            return
        searched_ns = frame.stamp_ns if result.match_stamp_ns is None else result.match_stamp_ns
        offset_ns = frame.source_stamp_ns - frame.stamp_ns
        stamp_ns, image = self._recent_frames.get(searched_ns, (searched_ns + offset_ns, None))
        if self.has_subscribers(*CANDIDATE_TOPICS):
            restamped = replace(result, stamp_ns=frame.source_stamp_ns)
            for topic, msg in self.factory.make_candidate_messages(restamped, stamp_ns):
                self.publish(topic, msg)
        if image is not None:
            self._publish_debug_image(draw_match(image, result, self._map), stamp_ns)

    def needs_fast_updates(self, estimate: Estimate) -> bool:
        has_consumer = self._settings.publish_tf or self.has_subscribers(outputs.ODOM_TOPIC)
        return estimate.fix is not None and is_inertial(estimate) and has_consumer

    def publish_estimate(self, estimate: Estimate, stamp_ns: int, tree: TransformTree) -> None:
        """Publish what does not wait for a frame."""
        if estimate.fix and is_inertial(estimate):
            self.publish(outputs.ODOM_TOPIC, self.factory.make_odometry(stamp_ns, estimate.fix))
        if self._settings.publish_tf:
            self._publish_transform(estimate, stamp_ns, tree)

    def _publish_transform(self, estimate: Estimate, stamp_ns: int, tree: TransformTree) -> None:
        """Publish map to odom where TF has odom to body, and otherwise map to body."""
        is_gimbal_attitude = (
            self._settings.camera.gimbal and estimate.propagation is not Propagation.IMU
        )
        if estimate.fix is None or estimate.R_enu_from_body is None or is_gimbal_attitude:
            return
        body, local = self._settings.frame_id, self._settings.odom_frame_id
        child, child_from_body = tree.lookup_root(body, local, estimate.stamp_ns)
        if child_from_body is not None:
            transform = self.factory.make_transform(
                stamp_ns, estimate.fix, estimate.R_enu_from_body, child, child_from_body
            )
            self.publish(TF_TOPIC, get_message_class(TF_TYPES[0])(transforms=[transform]))

    def _publish_debug_image(self, drawing: Array, stamp_ns: int) -> None:
        height, width = drawing.shape[:2]
        msg = self.factory.make_message(
            "sensor_msgs/Image",
            header=self.factory.make_header(stamp_ns, self._settings.frame_id),
            height=height,
            width=width,
            encoding="rgb8",
            step=3 * width,
            data=array.array("B", drawing.tobytes()),  # rclpy checks other types byte by byte.
        )
        self.publish(DEBUG_TOPIC, msg)
