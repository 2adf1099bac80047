"""The interface that bags, videos and photo directories share."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from agcosplace_ros.core.records import Frame, ImuSample, OdometrySample, Skipped
from agcosplace_ros.core.settings import declare_setting
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.sources.recordings.gps_track import GpsTrack

BESIDE_IMAGE_TOPIC = "beside"
"""As `camera_info_topic`: only the one in the image topic's namespace, as in the node."""
_AUTO_DETECT_HELP = "Detected when empty; none disables it."

SensorSample = ImuSample | OdometrySample | GpsFix


@dataclass(frozen=True)
class RecordingOptions:
    image_topic: str = declare_setting("", "A bag's image or video topic, if it has several.")
    camera_info_topic: str = declare_setting("", f"A bag's CameraInfo topic. {_AUTO_DETECT_HELP}")
    gps_topic: str = declare_setting("", f"A bag's NavSatFix topic. {_AUTO_DETECT_HELP}")
    imu_topic: str = declare_setting("", f"A bag's Imu topic, in body axes. {_AUTO_DETECT_HELP}")
    height_topic: str = declare_setting(
        "", f"A bag's topic of height above the ground. {_AUTO_DETECT_HELP}"
    )
    odometry_topic: str = declare_setting(
        "", "A bag's Odometry topic. Never detected: an autopilot's own is derived from GPS."
    )
    frame_id: str = declare_setting("base_link", "The vehicle's frame in a bag's TF.")
    flight_log: str = declare_setting(
        "", f"An ArduPilot .bin or .tlog, or a PX4 .ulg, of the same flight. {_AUTO_DETECT_HELP}"
    )
    log_offset_s: str = declare_setting(
        "", "Seconds from the flight log's start to the first frame. Found from motion when empty."
    )
    from_s: float = declare_setting(0.0, "Start this long after the first frame.", (0, 1e9))
    to_s: float = declare_setting(
        0.0, "Stop this long after the first frame; 0 is the end.", (0, 1e9)
    )


class Remark(Skipped):
    """An entry among a build's skipped inputs about one that is used, in whole or in part."""


def is_disabled(name: str) -> bool:
    """Return whether `name`, the value of a topic or file option, turns that input off."""
    return name.strip().lower() == "none"


class EncodedFrame(NamedTuple):
    """A frame that is not yet decoded."""

    name: str
    stamp_ns: int
    """On the clock of the sensor samples."""
    decode: Callable[[], Frame]
    """Call it before reading the next frame, or not at all. Raises `FrameError`."""
    height_m: float | None = None
    """From a height topic, for deciding whether the frame is worth decoding."""
    source_stamp_ns: int | None = None
    """The stamp as recorded, if `stamp_ns` may differ from it."""
    time_s: float = 0.0
    """Since the recording's first frame. `open_frame_source` sets it."""


Events = Generator[EncodedFrame | SensorSample, None, None]


@dataclass
class FrameSource:
    read_events: Callable[[], Events]
    """Frames and sensor samples, in the order in which they arrived."""
    frame_count: int | None
    gps: GpsTrack
    warnings: list[str]
    """Faults of the recording. Grows while the events are read, as `notes` does."""
    notes: list[str] = field(default_factory=list)
    """Facts that are no fault, such as the offset of a flight log."""
    topics: dict[str, str] = field(default_factory=dict)
    has_gps_samples: bool = False
    """Whether the events hold the receiver's own messages."""

    def read_frames(self) -> Generator[EncodedFrame, None, None]:
        with closing(self.read_events()) as events:
            yield from (event for event in events if isinstance(event, EncodedFrame))


def append_once(messages: list[str], message: str) -> None:
    if message not in messages:
        messages.append(message)
