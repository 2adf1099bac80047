"""A directory of photos as a frame source, in time order."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.sources.paths import make_relative_names
from agcosplace_ros.sources.photos.reader import read_frame, read_metadata
from agcosplace_ros.sources.recordings.frame_source import (
    EncodedFrame,
    FrameSource,
    RecordingOptions,
)
from agcosplace_ros.sources.recordings.gps_track import GpsTrack

UNTIMED_PHOTO_STEP_NS = 60 * 10**9
"""Photos without a time are set this far apart, so that no speed is inferred between them."""


def open_photos(
    photos: Sequence[Path], geotags: Mapping[Path, Geotag], needs_times: bool = False
) -> FrameSource:
    """With `needs_times`, as for a flight log, a photo that has no time is left out."""
    times_ns: dict[Path, int] = {}
    for photo in photos:
        with suppress(FrameError):
            times_ns[photo] = read_metadata(photo).stamp_ns
    names = dict(zip(photos, make_relative_names(photos), strict=True))
    if needs_times:
        if not any(times_ns.values()):
            raise InputError(
                f"{photos[0].parent}: the photos have no EXIF time to look up in the flight log. "
                "Give the camera's original files."
            )
        photos = [photo for photo in photos if times_ns.get(photo)]
    stamps_ns = _assign_stamps(photos, times_ns)
    frames = [
        EncodedFrame(names[photo], stamp_ns, partial(read_frame, photo))
        for photo, stamp_ns in stamps_ns.items()
    ]
    # A photo's truth is its own geotag, never interpolated from its neighbours.
    samples = [(stamps_ns[photo], geotags[photo]) for photo in stamps_ns if photo in geotags]
    warnings = []
    if untimed_count := sum(not time_ns for time_ns in times_ns.values()):
        treatment = "are left out" if needs_times else "come last, by name, a minute apart"
        warnings.append(f"{untimed_count} of the photos have no time. They {treatment}.")
    gps = GpsTrack(samples, max_gap_s=0)
    return FrameSource(lambda: (frame for frame in frames), len(frames), gps, warnings)


def geotag_photos_from_log(
    photos: Sequence[Path], options: RecordingOptions, camera: CameraSettings
) -> tuple[dict[Path, Geotag], list[str]]:
    """Return the geotags that `options.flight_log` gives `photos`, and messages for the user."""
    from agcosplace_ros.sources.recordings.flight_logs.synchronize import attach_flight_log

    source = attach_flight_log(open_photos(photos, {}, needs_times=True), options, camera)
    paths = dict(zip(make_relative_names(photos), photos, strict=True))
    geotags = {
        paths[encoded.name]: geotag
        for encoded in source.read_frames()
        if (geotag := source.gps.interpolate_geotag(encoded.stamp_ns))
    }
    return geotags, source.notes + source.warnings


def _assign_stamps(photos: Sequence[Path], times_ns: Mapping[Path, int]) -> dict[Path, int]:
    """Return unique stamps in time order. Photos that share a whole second are spread over it."""
    by_time: dict[int, list[Path]] = {}
    for photo in photos:
        by_time.setdefault(times_ns.get(photo, 0), []).append(photo)
    untimed, times = by_time.pop(0, []), sorted(by_time)
    stamps_ns = {}
    for time_ns, next_ns in zip(times, [*times[1:], None], strict=False):
        interval_ns = min(next_ns - time_ns, 10**9) if next_ns else 10**9
        for index, photo in enumerate(by_time[time_ns]):
            stamps_ns[photo] = time_ns + index * interval_ns // len(by_time[time_ns])
    last_ns = max(stamps_ns.values(), default=0)
    for number, photo in enumerate(untimed, 1):
        stamps_ns[photo] = last_ns + number * UNTIMED_PHOTO_STEP_NS
    return stamps_ns
