"""Selection of the bag topics to read."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.messages.images import IMAGE_TYPES
from agcosplace_ros.messages.inputs import HEIGHT_TYPES
from agcosplace_ros.messages.transforms import TF_TYPES
from agcosplace_ros.sources.recordings.bags.records import Topic
from agcosplace_ros.sources.recordings.frame_source import (
    BESIDE_IMAGE_TOPIC,
    RecordingOptions,
    is_disabled,
)

TYPES_BY_ROLE = {
    "image": tuple(IMAGE_TYPES),
    "camera_info": ("sensor_msgs/msg/CameraInfo",),
    "gps": ("sensor_msgs/msg/NavSatFix",),
    "imu": ("sensor_msgs/msg/Imu",),
    "height": HEIGHT_TYPES,
    "odometry": ("nav_msgs/msg/Odometry",),
}
# A bag recorded beside the node holds its output, which is neither a camera nor the truth.
_EXCLUDED_NAME = re.compile(r"(^|/)vpr/|compressedDepth$")
_HEIGHT_NAME = re.compile(r"rel_alt|height|(?<![a-z])agl(?![a-z])", re.IGNORECASE)
_NON_BODY_FRAME = re.compile(r"optical|camera|gimbal|(?<![a-z])(ned|frd)(?![a-z])", re.IGNORECASE)
_TRANSPORT_SUFFIX = re.compile(r"/(compressed|ffmpeg|foxglove)$")


def select_topics(
    topics: Collection[Topic],
    first_messages: Mapping[Topic, Any],
    options: RecordingOptions,
    warnings: list[str],
) -> dict[str, Topic]:
    """Return a topic for each role of `TYPES_BY_ROLE`, and for tf and tf_static, that has one."""
    selected: dict[str, Topic] = {}
    for role, types in TYPES_BY_ROLE.items():
        name = getattr(options, f"{role}_topic").strip()
        flag = f"--{role.replace('_', '-')}-topic"
        matching_type = [topic for topic in topics if topic.type in types]
        if (is_disabled(name) and role != "image") or (role == "odometry" and not name):
            continue
        if name not in ("", BESIDE_IMAGE_TOPIC):
            selected[role] = _find_named_topic(name, flag, matching_type, topics)
            continue
        candidates = [topic for topic in matching_type if not _EXCLUDED_NAME.search(topic.name)]
        if role == "camera_info" and candidates:
            candidates = _filter_camera_infos(candidates, selected["image"], topics, bool(name))
            if not candidates:
                image_name = selected["image"].name
                warnings.append(f"No CameraInfo belongs to {image_name}. Choose with {flag}.")
        elif role == "imu":
            candidates = _filter_imus(candidates, first_messages)
        elif role == "height":
            candidates = [topic for topic in candidates if _HEIGHT_NAME.search(topic.name)]
        names = _format_topic_names(candidates)
        if len(candidates) == 1:
            selected[role] = candidates[0]
        elif candidates and role in ("imu", "height"):
            warnings.append(f"No {role} is used: there are {names}. Choose with {flag}.")
        elif candidates:
            raise InputError(f"has several {role} topics: {names}. Choose one with {flag}.")
        elif role == "image":
            raise InputError(
                f"has no camera images. Its topics are: {_format_topic_names(topics, True)}. "
                "Record an Image or CompressedImage topic."
            )
    transforms = {topic.name.strip("/"): topic for topic in topics if topic.type in TF_TYPES}
    return selected | {role: transforms[role] for role in ("tf", "tf_static") if role in transforms}


def _find_named_topic(
    name: str, flag: str, matching_type: Sequence[Topic], topics: Collection[Topic]
) -> Topic:
    """A camera's compressed transport stands for its raw topic, which few bags record."""
    for get_name in (str, lambda text: _TRANSPORT_SUFFIX.sub("", text)):
        for topic in matching_type:
            if get_name(topic.name).strip("/") == name.strip("/"):
                return topic
    if matching_type:
        choices = f"Choose from: {_format_topic_names(matching_type)}"
    else:
        choices = f"It has only: {_format_topic_names(topics, True)}"
    raise InputError(f"has no topic {name} that suits {flag}. {choices}.")


def _filter_camera_infos(
    infos: list[Topic], image: Topic, topics: Collection[Topic], same_namespace_only: bool
) -> list[Topic]:
    """CameraInfo shares its image topic's namespace. Another camera's would give wrong fixes."""
    same_namespace = [info for info in infos if _get_namespace(info) == _get_namespace(image)]
    if same_namespace or same_namespace_only:
        return same_namespace
    taken = {_get_namespace(topic) for topic in topics if topic.type in TYPES_BY_ROLE["image"]}
    return [info for info in infos if _get_namespace(info) not in taken]


def _filter_imus(imus: list[Topic], first_messages: Mapping[Topic, Any]) -> list[Topic]:
    """Keep those in body axes, and of those the ones with an orientation, if any has one."""
    in_body_axes = [
        topic
        for topic in imus
        if topic in first_messages
        and not _NON_BODY_FRAME.search(f"{topic.name} {first_messages[topic].header.frame_id}")
    ]
    oriented = [t for t in in_body_axes if first_messages[t].orientation_covariance[0] >= 0]
    return oriented or in_body_axes


def _get_namespace(topic: Topic) -> str:
    return _TRANSPORT_SUFFIX.sub("", topic.name).strip("/").rpartition("/")[0]


def _format_topic_names(topics: Collection[Topic], with_types: bool = False) -> str:
    names = (f"{t.name} ({t.type})" if with_types else t.name for t in sorted(topics))
    return " ".join(", ".join(names).split()) or "none"
