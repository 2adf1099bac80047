"""Writing bags without ROS."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import stage_output

# Humble cannot read the metadata of later versions.
ROSBAG2_VERSION: Any = 8


class BagWriter:
    """Takes ROS 2 messages. A path ending in .bag makes a ROS 1 file, any other a ROS 2 bag."""

    def __init__(self, path: Path, storage: str = "mcap") -> None:
        self._store = get_typestore(Stores.ROS2_HUMBLE)
        self._connections: dict[str, Any] = {}
        self._is_ros1 = path.suffix.lower() == ".bag"
        self._writer: Any
        if self._is_ros1:
            self._definitions = get_typestore(Stores.ROS1_NOETIC)
            self._writer = rosbag1.Writer(path)
        else:
            self._definitions = self._store
            plugin = rosbag2.StoragePlugin[storage.upper()]
            self._writer = rosbag2.Writer(path, version=ROSBAG2_VERSION, storage_plugin=plugin)
        self._writer.open()

    def get_message_class(self, name: str) -> Any:
        return self._store.types[name]

    def write(self, topic: str, stamp_ns: int, message: Any) -> None:
        message_type = message.__msgtype__
        if topic not in self._connections:
            connection = self._writer.add_connection(
                topic, message_type, typestore=self._definitions
            )
            self._connections[topic] = connection
        data = self._store.serialize_cdr(message, message_type)
        if self._is_ros1:
            data = self._store.cdr_to_ros1(data, message_type)
        self._writer.write(self._connections[topic], stamp_ns, data)

    def close(self) -> None:
        self._writer.close()


@contextmanager
def create_bag(path: Path, storage: str = "mcap", overwrite: bool = False) -> Iterator[BagWriter]:
    """Yield a writer whose bag appears at `path` only once it is complete."""
    path = path.resolve()
    if path.exists() and not overwrite:
        raise InputError(f"{path}: already exists. Choose another name, or pass --overwrite.")
    check_bag_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with stage_output(path) as staged, closing(BagWriter(staged, storage)) as writer:
        yield writer


def holds_only_bag_files(directory: Path) -> bool:
    parts = (file for file in directory.iterdir() if file.name != "metadata.yaml")
    return all(file.suffix in (".mcap", ".db3") and file.is_file() for file in parts)


def check_bag_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` exists and holds anything but a bag."""
    if path.is_dir():
        is_bag = holds_only_bag_files(path)
    else:
        is_bag = not path.exists() or path.suffix.lower() == ".bag"
    if not is_bag:
        raise InputError(f"{path}: is not a bag, so it is not replaced. Choose another name.")
