"""Samples the camera's topics through the node's own subscriptions."""

import time
from collections import deque
from dataclasses import dataclass

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import Frame
from agcosplace_ros.messages.adapter import PendingFrame
from agcosplace_ros.messages.images import IMAGE_TYPES
from agcosplace_ros.ros.run import create_executor, open_ros_node
from agcosplace_ros.ros.sensors import CameraInput
from agcosplace_ros.ros.settings import NodeSettings
from agcosplace_ros.ros.subscriptions import AdaptiveSubscription

SAMPLE_S = 3.0
"""Long enough to see lost frames, and a video's first keyframe."""


@dataclass(frozen=True)
class CameraSample:
    frame: Frame
    publisher_info: str
    rate_hz: float
    lens_source: str
    extrinsics_source: str
    warnings: dict[str, str]


def sample_camera(settings: NodeSettings, wait_s: float) -> CameraSample:
    """Raises `InputError` for a bad frame, and if none comes, naming the cameras that there are."""
    newest: deque[PendingFrame] = deque(maxlen=1)
    arrivals_s: list[float] = []

    def on_frame(frame: PendingFrame) -> None:
        newest.append(frame)
        arrivals_s.append(time.monotonic())

    with open_ros_node("agcosplace_doctor") as node:
        camera = CameraInput(node, settings, on_frame)
        camera.adapter.min_side_px = None
        executor, deadline_s = create_executor(node), time.monotonic() + wait_s
        while time.monotonic() < (arrivals_s[0] + SAMPLE_S if arrivals_s else deadline_s):
            camera.refresh_subscriptions()
            executor.spin_once(timeout_sec=0.05)
        if not newest:
            if conflict := camera.get_warnings().get("cameras"):
                raise InputError(conflict)
            topics = node.get_topic_names_and_types()
            image_topics = [name for name, types in topics if set(types) & {*IMAGE_TYPES}]
            raise _make_no_frames_error(camera.image_subscription, image_topics)
    frame = newest[0].decode()
    return CameraSample(
        frame,
        camera.image_subscription.state,
        max(len(arrivals_s) - 1, 1) / (arrivals_s[-1] - arrivals_s[0] or SAMPLE_S),
        camera.adapter.lens_source,
        camera.adapter.extrinsics_source,
        camera.get_warnings(),
    )


def _make_no_frames_error(camera: AdaptiveSubscription, image_topics: list[str]) -> InputError:
    if camera.publisher_info:
        return InputError(
            f"{camera.state} sends no frames. Check the driver; if it is best effort, make it "
            "reliable, since large best-effort frames are lost."
        )
    if image_topics:
        return InputError(f"{camera.state}. Set image_topic to one of {', '.join(image_topics)}.")
    return InputError(f"{camera.state}. Start the camera's driver, in the same ROS_DOMAIN_ID.")
