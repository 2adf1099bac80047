"""A recorded flight: a stream of frames and sensor samples and, apart from them, its GPS track."""

from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame, ImuSample
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.sources.paths import group_recordings, is_bag, is_video, list_files
from agcosplace_ros.sources.photo_geotags import read_photo_geotags
from agcosplace_ros.sources.photos.calibration import read_calibration
from agcosplace_ros.sources.photos.reader import is_photo
from agcosplace_ros.sources.recordings.bags.reader import open_bag
from agcosplace_ros.sources.recordings.flight_logs.reader import is_flight_log, select_flight_log
from agcosplace_ros.sources.recordings.frame_source import (
    EncodedFrame,
    Events,
    FrameSource,
    RecordingOptions,
    SensorSample,
    is_disabled,
)
from agcosplace_ros.sources.recordings.gps_track import GpsTrack
from agcosplace_ros.sources.recordings.interval import select_interval
from agcosplace_ros.sources.recordings.photo_sequence import open_photos
from agcosplace_ros.sources.recordings.video import find_subtitle_file, open_video

__all__ = ["RecordedFrame", "Recording", "RecordingOptions", "open_frame_source", "open_recording"]

READ_AHEAD_BATCHES = 4
"""Keeps the decoder busy during one slow frame, for a few megabytes."""
MAX_LISTED_REASONS = 3
"""A reason can name a value, and so differ for every photo."""
MAX_BATCH_SAMPLES = 1000
"""Bounds the memory while the camera is silent."""


@dataclass(frozen=True)
class RecordedFrame:
    name: str
    stamp_ns: int
    """On the clock of the sensor samples and the GPS track."""
    frame: Frame | None
    error: str
    """Why there is no frame."""
    source_stamp_ns: int
    """As recorded."""
    time_s: float
    """Since the recording's first frame. It never decreases, though stamps may."""


class Recording:
    """Iterate over it for the frames. `warnings` and `notes` are complete only after that."""

    def __init__(
        self, source: FrameSource, options: RecordingOptions, lens: Lens | None, cleanup: ExitStack
    ) -> None:
        self.frame_count, self.topics = source.frame_count, source.topics
        self.warnings, self.notes = source.warnings, source.notes
        self.gps = GpsTrack() if is_disabled(options.gps_topic) else source.gps
        self._source, self._options, self._lens, self._cleanup = source, options, lens, cleanup

    def __iter__(self) -> Iterator[RecordedFrame]:
        return (event for event in self.read_events() if isinstance(event, RecordedFrame))

    def read_events(self) -> Iterator[RecordedFrame | SensorSample]:
        """Yield frames and sensor samples in the order in which they arrived."""
        return self._cleanup.enter_context(closing(self._read_ahead()))

    def _read_ahead(self) -> Generator[RecordedFrame | SensorSample, None, None]:
        """Decode on another thread, while the caller localizes."""
        with closing(self._source.read_events()) as events, ThreadPoolExecutor(1) as reader:
            read_batch = partial(self._read_batch, events)
            pending = deque(reader.submit(read_batch) for _ in range(READ_AHEAD_BATCHES))
            while batch := pending.popleft().result():
                pending.append(reader.submit(read_batch))
                yield from batch

    def _read_batch(self, events: Events) -> list[RecordedFrame | SensorSample]:
        """Return the events up to and including the next frame."""
        batch: list[RecordedFrame | SensorSample] = []
        for event in events:
            if isinstance(event, EncodedFrame):
                return [*batch, *self._make_gps_fixes(event.stamp_ns), self._decode_frame(event)]
            is_unused = isinstance(event, ImuSample) and is_disabled(self._options.imu_topic)
            if not is_unused and (self.gps.samples or not isinstance(event, GpsFix)):
                batch.append(event)
            if len(batch) == MAX_BATCH_SAMPLES:
                break
        return batch

    def _make_gps_fixes(self, stamp_ns: int) -> list[GpsFix]:
        """Geotags and subtitles stand for a receiver that reported at every frame."""
        if self._source.has_gps_samples or not (geotag := self.gps.interpolate_geotag(stamp_ns)):
            return []
        return [GpsFix(stamp_ns, geotag.latitude, geotag.longitude, geotag.altitude_m)]

    def _decode_frame(self, encoded: EncodedFrame) -> RecordedFrame:
        frame, error = None, ""
        try:
            frame = self._apply_options(replace(encoded.decode(), stamp_ns=encoded.stamp_ns))
        except FrameError as frame_error:
            error = str(frame_error)
        source_stamp_ns = encoded.source_stamp_ns or encoded.stamp_ns
        return RecordedFrame(
            encoded.name, encoded.stamp_ns, frame, error, source_stamp_ns, encoded.time_s
        )

    def _apply_options(self, frame: Frame) -> Frame:
        return replace(
            frame,
            lens=self._lens or frame.lens,
            down_in_camera=None if is_disabled(self._options.imu_topic) else frame.down_in_camera,
            height_m=None if is_disabled(self._options.height_topic) else frame.height_m,
        )


@contextmanager
def open_recording(
    path: Path, options: RecordingOptions | None = None, camera: CameraSettings | None = None
) -> Iterator[Recording]:
    """Open a bag, a video or a directory of photos. Frames get `camera`'s calibration."""
    options, camera = options or RecordingOptions(), camera or CameraSettings()
    files = _list_recording_files(path)
    recordings = group_recordings(files)
    photos = [file for file in files if is_photo(file)]
    parts = next(iter(recordings.values())) if len(recordings) == 1 else None
    with ExitStack() as cleanup:
        if parts and is_bag(parts[0]) and (not photos or path in recordings):
            source = open_frame_source(path, parts, options, camera, cleanup)
            # A bag's reader applies the calibration, because it knows if the images are rectified.
            yield Recording(source, options, None, cleanup)
            return
        if parts and not photos:
            if not find_subtitle_file(parts[0]):
                options = select_flight_log(files, options)
            source = open_frame_source(parts[0], parts, options, camera, cleanup)
        elif photos and not recordings:
            source = _open_photo_directory(files, photos, options, camera)
        else:
            raise _make_not_one_recording_error(path, list(recordings), bool(photos))
        calibration = Path(camera.calibration).expanduser()
        lens = read_calibration(calibration, False) if camera.calibration else None
        yield Recording(source, options, lens, cleanup)


def open_frame_source(
    path: Path,
    parts: Sequence[Path],
    options: RecordingOptions,
    camera: CameraSettings,
    cleanup: ExitStack,
) -> FrameSource:
    """Open the bag or video that the user calls `path`, and whose files are `parts`."""
    if is_bag(parts[0]):
        return _complete_source(open_bag(path, parts, options, camera, cleanup), options, camera)
    return _complete_source(open_video(parts[0], _has_flight_log(options)), options, camera)


def _list_recording_files(path: Path) -> list[Path]:
    """For a video or its subtitles, also return the flight log of the same name."""
    files = list_files(path)
    if path.is_dir() or not (is_video(path) or path.suffix.lower() == ".srt"):
        return files
    siblings = [f for f in sorted(path.parent.iterdir()) if f.stem.lower() == path.stem.lower()]
    if not (videos := files if is_video(path) else list(filter(is_video, siblings))):
        raise InputError(f"{path}: has no video of the same name beside it. Give the video.")
    return videos + [file for file in siblings if file.is_file() and is_flight_log(file)]


def _make_not_one_recording_error(
    path: Path, recordings: Sequence[Path], has_photos: bool
) -> InputError:
    if recordings:
        choices = [str(name) for name in recordings] + ["photos"] * has_photos
        return InputError(
            f"{path}: holds several recordings: {', '.join(choices[:20])}. "
            "Give one bag, one video, or a directory of photos alone."
        )
    return InputError(
        f"{path}: is not a recording. Give a bag (.mcap, .db3, .bag or its directory), a video, "
        "or a directory of photos. A flight log goes with one of them, as --flight-log."
    )


def _open_photo_directory(
    files: Sequence[Path], photos: Sequence[Path], options: RecordingOptions, camera: CameraSettings
) -> FrameSource:
    geotags, skipped = read_photo_geotags(files)
    if not geotags:
        options = select_flight_log(files, options)
    source = open_photos(photos, geotags, needs_times=_has_flight_log(options))
    if not _has_flight_log(options):
        tables = [entry for entry in skipped if not is_photo(Path(entry.name))]
        source.warnings += [f"{entry.name}: {entry.reason}" for entry in tables]
        reasons = Counter(entry.reason for entry in skipped if entry not in tables)
        for reason, count in reasons.most_common(MAX_LISTED_REASONS):
            source.notes.append(f"No truth for {count} of the photos: {reason.rstrip('.')}.")
    return _complete_source(source, options, camera)


def _has_flight_log(options: RecordingOptions) -> bool:
    return bool(options.flight_log) and not is_disabled(options.flight_log)


def _complete_source(
    source: FrameSource, options: RecordingOptions, camera: CameraSettings
) -> FrameSource:
    """Attach the flight log, set each frame's `time_s`, and keep `from_s` to `to_s`."""
    if options.to_s and options.to_s <= options.from_s:
        raise InputError(f"--to-s {options.to_s:g} is not after --from-s {options.from_s:g}.")
    if _has_flight_log(options):
        from agcosplace_ros.sources.recordings.flight_logs.synchronize import attach_flight_log

        source = attach_flight_log(source, options, camera)
    elif options.log_offset_s:
        raise InputError("--log-offset-s needs a flight log. Name one with --flight-log.")
    frame_count = None if options.from_s or options.to_s else source.frame_count
    read_events = partial(select_interval, source, options.from_s, options.to_s)
    return replace(source, read_events=read_events, frame_count=frame_count)
