"""ROS 1 and ROS 2 bags as frame sources, through the same adapter as the node's topics."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.records import Frame
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.messages.adapter import SensorAdapter
from agcosplace_ros.messages.camera_info import is_rectified_topic
from agcosplace_ros.messages.inputs import get_stamp_ns
from agcosplace_ros.sources.photos.calibration import read_calibration
from agcosplace_ros.sources.recordings.bags.inventory import BagInventory
from agcosplace_ros.sources.recordings.bags.messages import deserialize_record
from agcosplace_ros.sources.recordings.bags.records import BagFileScan, Record, Topic, zstd
from agcosplace_ros.sources.recordings.bags.topics import select_topics
from agcosplace_ros.sources.recordings.frame_source import (
    EncodedFrame,
    Events,
    FrameSource,
    RecordingOptions,
    SensorSample,
    append_once,
)
from agcosplace_ros.sources.recordings.gps_track import GpsTrack


def open_bag(
    path: Path,
    files: Sequence[Path],
    options: RecordingOptions,
    camera: CameraSettings,
    cleanup: ExitStack,
) -> FrameSource:
    """`files` are the parts, in order, of the bag that the user calls `path`."""
    bag = _BagFiles({file: _decompress_file(file, cleanup) for file in files})
    inventory = BagInventory()
    inventory.add_records(bag.read_records(inventory.needs_data))
    if not inventory.counts:
        raise InputError(
            f"{path}: has no readable message: it is empty, badly damaged or not a bag. "
            "Copy it again."
        )
    try:
        topics = select_topics(inventory.counts, inventory.first_messages, options, bag.warnings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if path.is_dir() and topics["image"].encoding != "ros1":
        bag.check_metadata(path / "metadata.yaml")
    reader = _EventReader(bag, inventory, topics, options, camera)
    gps = GpsTrack()
    if "gps" in topics:
        gps = inventory.make_gps_track(topics["gps"], reader.has_arrival_times)
        bag.warnings += inventory.check_gps_status(topics["gps"])
    names = {role: topic.name for role, topic in topics.items()}
    frame_count = inventory.counts[topics["image"]]
    return FrameSource(
        reader.read_events,
        frame_count,
        gps,
        bag.warnings,
        reader.notes,
        names,
        has_gps_samples=True,
    )


def _decompress_file(file: Path, cleanup: ExitStack) -> Path:
    if file.suffix.lower() != ".zstd":
        return file
    plain = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), file.stem)
    # Truncation is detected and reported when the decompressed file is read.
    with zstd.open(file) as source, plain.open("wb") as target, suppress(EOFError, zstd.ZstdError):
        shutil.copyfileobj(source, target)
    return plain


class _BagFiles:
    """`files` maps each part of a bag to its decompressed copy, or to itself."""

    def __init__(self, files: dict[Path, Path]) -> None:
        self._files = files
        self._truncated: set[Path] = set()
        self.warnings: list[str] = []

    def read_records(self, is_selected: Callable[[Topic], bool]) -> Iterator[Record]:
        for file, plain in self._files.items():
            scan, record_count = BagFileScan(plain, is_selected), 0
            for record in scan:
                record_count += 1
                yield record
            if not scan.is_complete and file not in self._truncated:
                self._truncated.add(file)
                self.warnings.append(
                    f"{file.name} is cut short or damaged: {record_count} messages could be read, "
                    "and the rest are lost."
                )

    def check_metadata(self, metadata: Path) -> None:
        """The files alone are read; metadata.yaml only tells of any that are missing."""
        if not metadata.is_file():
            self.warnings.append(
                "metadata.yaml is missing, so the recording may have lost its end."
            )
            return
        text = metadata.read_text(errors="replace")
        listed = re.findall(r"^\s*- (?!path:)['\"]?(.+\.(?:mcap|db3))", text, re.MULTILINE)
        present = {file.name.removesuffix(".zstd") for file in self._files}
        missing = {Path(name).name for name in listed} - present
        if len(listed) > len(present):
            self.warnings.append(f"Parts of the bag are missing: {', '.join(sorted(missing))}.")


class _EventReader:
    def __init__(
        self,
        bag: _BagFiles,
        inventory: BagInventory,
        topics: dict[str, Topic],
        options: RecordingOptions,
        camera: CameraSettings,
    ) -> None:
        self._bag, self._camera, self._frame_id = bag, camera, options.frame_id
        self._roles = {topic: role for role, topic in topics.items()}
        self._is_rectified = is_rectified_topic(topics["image"].name)
        self._calibration = None
        if camera.calibration:
            path = Path(camera.calibration).expanduser()
            self._calibration = read_calibration(path, self._is_rectified)
        info_topic = topics.get("camera_info")
        self._first_camera_info = inventory.first_messages.get(info_topic) if info_topic else None
        self.has_arrival_times = inventory.has_arrival_times(topics)
        self.notes: list[str] = []
        self._warning_indices: dict[str, int] = {}

    def read_events(self) -> Events:
        adapter = SensorAdapter(self._camera, self._frame_id, self._calibration, self._is_rectified)
        if self._first_camera_info:
            adapter.add_camera_info(self._first_camera_info)
        pending: tuple[Any, int] | None = None
        image_count = image_logged_ns = arrival_ns = 0
        for record in self._bag.read_records(self._roles.__contains__):
            role = self._roles.get(record.topic)
            # Messages with an image's log time apply to it, whichever was written first.
            if pending and (role == "image" or record.logged_ns != image_logged_ns):
                yield from self._convert_image(adapter, image_count - 1, *pending)
                pending = None
            if not role:
                continue
            message = deserialize_record(record)
            if self.has_arrival_times:
                arrival_ns = record.logged_ns
            elif hasattr(message, "header") or role == "image":
                arrival_ns = (message and get_stamp_ns(message)) or arrival_ns
            if role == "image":
                pending, image_logged_ns = (message, arrival_ns), record.logged_ns
                image_count += 1
            elif message and (sample := _convert_message(adapter, role, message, arrival_ns)):
                yield sample
        if pending:
            yield from self._convert_image(adapter, image_count - 1, *pending)

    def _convert_image(
        self, adapter: SensorAdapter, index: int, message: Any, arrival_ns: int
    ) -> Iterator[EncodedFrame]:
        name = f"frame_{index:06}"
        if message is None:
            yield EncodedFrame(name, adapter.clocks.get_time_ns(arrival_ns), _raise_corrupt_image)
        elif frame := adapter.convert_image(message, arrival_ns):
            height_m = adapter.telemetry.get_height_m(frame.stamp_ns)
            yield EncodedFrame(name, frame.stamp_ns, frame.decode, height_m, frame.source_stamp_ns)
        self._collect_messages(adapter)

    def _collect_messages(self, adapter: SensorAdapter) -> None:
        """Keep the latest text of each kind of warning that was ever in force."""
        warnings = self._bag.warnings
        for kind, text in adapter.get_warnings().items():
            index = self._warning_indices.setdefault(kind, len(warnings))
            warnings[index : index + 1] = [text]
        if adapter.extrinsics_source == "TF":
            append_once(self.notes, "The camera's extrinsics come from the bag's TF.")


def _convert_message(
    adapter: SensorAdapter, role: str, message: Any, arrival_ns: int
) -> SensorSample | None:
    if role == "imu":
        return adapter.convert_imu(message, arrival_ns)
    if role == "odometry":
        return adapter.convert_odometry(message, arrival_ns)
    if role == "gps":
        return adapter.convert_gps(message, arrival_ns)
    if role == "height":
        adapter.add_height(message, arrival_ns)
    elif role == "camera_info":
        adapter.add_camera_info(message)
    else:
        adapter.add_transforms(message, arrival_ns, is_static=role == "tf_static")
    return None


def _raise_corrupt_image() -> Frame:
    raise FrameError("The image's message is damaged. Copy the bag again.")
