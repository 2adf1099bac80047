"""Deserialization of a bag's records. Only known types are read, so a bag needs no definitions."""

import struct
from contextlib import suppress
from functools import cache
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from agcosplace_ros.messages.transforms import TF_TYPES
from agcosplace_ros.messages.video import VIDEO_DEFINITIONS
from agcosplace_ros.sources.recordings.bags.records import ZSTD_MAGIC, Record, decompress_data

# Range gained a field after Humble.
_STORES = {"ros1": [Stores.ROS1_NOETIC], "cdr": [Stores.ROS2_HUMBLE, Stores.ROS2_JAZZY]}
_EXTRA_DEFINITIONS = VIDEO_DEFINITIONS | dict.fromkeys(
    TF_TYPES, "geometry_msgs/TransformStamped[] transforms"
)


def deserialize_record(record: Record) -> Any:
    """Return the message, or None if it is corrupt."""
    topic, _, data = record
    for name in _STORES.get(topic.encoding, []):
        store = _load_typestore(name, topic.type if topic.type in _EXTRA_DEFINITIONS else "")
        with suppress(SerdeError, ValueError, IndexError, AssertionError, struct.error):
            if topic.encoding == "ros1":
                return store.deserialize_ros1(data, topic.type)
            plain = decompress_data(data, "zstd") if data.startswith(ZSTD_MAGIC) else data
            return store.deserialize_cdr(plain, topic.type)
    return None


@cache
def _load_typestore(name: Stores, extra_type: str) -> Typestore:
    """Return the shared store of `name`, with `extra_type` registered unless it is empty."""
    if not extra_type:
        return get_typestore(name)
    store = _load_typestore(name, "")
    if extra_type not in store.types:
        store.register(get_types_from_msg(_EXTRA_DEFINITIONS[extra_type], extra_type))
    return store
