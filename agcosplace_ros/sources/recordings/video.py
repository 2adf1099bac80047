"""A video, with the telemetry in its .SRT file or its subtitle track, as a frame source."""

import bisect
import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame
from agcosplace_ros.messages.images import MIN_SIDE_PX, decode_image
from agcosplace_ros.sources.photos.exif import FULL_FRAME_DIAGONAL_MM
from agcosplace_ros.sources.photos.reader import make_frame
from agcosplace_ros.sources.recordings.frame_source import EncodedFrame, FrameSource, append_once
from agcosplace_ros.sources.recordings.gps_track import GpsSample, GpsTrack
from agcosplace_ros.sources.recordings.srt import Cue, CueText, Subtitles, parse_subtitles, read_srt

VIDEO_FOCAL_SIGMA = 0.12
"""Video modes crop the sensor by amounts that the subtitles do not state."""
COARSE_STEP_DEG = 1e-4
"""Older DJI firmware writes four decimals."""


def find_subtitle_file(video: Path) -> Path | None:
    name = f"{video.stem}.srt".lower()
    return next((f for f in sorted(video.parent.iterdir()) if f.name.lower() == name), None)


def open_video(path: Path, has_flight_log: bool = False) -> FrameSource:
    capture = _open_capture(path)
    frame_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    capture.release()
    srt = find_subtitle_file(path)
    subtitles = read_srt(srt) if srt else parse_subtitles(path, _read_subtitle_track(path))
    gps = GpsTrack(_list_gps_samples(subtitles))
    warnings = [] if has_flight_log else _check_gps_track(gps, path, srt)
    read_frames = partial(_read_frames, path, subtitles, frame_count, warnings)
    return FrameSource(read_frames, frame_count if frame_count > 0 else None, gps, warnings)


def _read_subtitle_track(path: Path) -> Iterator[CueText]:
    """Yield the cues of the video's first text track, up to any corruption."""
    import av

    with suppress(av.FFmpegError), av.open(str(path.absolute())) as video:
        if not video.streams.subtitles:
            return
        track = video.streams.subtitles[0]
        for stream in video.streams:
            if stream.index != track.index:
                stream.discard = av.stream.Discard.all
        for packet in video.demux(track):
            if packet.pts is None or not packet.size:
                continue
            start_ns = round(packet.pts * packet.time_base * 10**9)
            end_ns = start_ns + round((packet.duration or 0) * packet.time_base * 10**9)
            texts = [getattr(subtitle, "dialogue", b"") for subtitle in track.decode(packet)]
            if body := b" ".join(texts).decode(errors="replace"):
                yield CueText(start_ns, end_ns, body, f"{start_ns / 1e9:.1f} s")


def _check_gps_track(gps: GpsTrack, video: Path, srt: Path | None) -> list[str]:
    if not gps.samples and srt:
        return [f"{srt.name} holds no position, so the video has no GPS."]
    if not gps.samples:
        return [
            f"The video has no GPS: no {video.stem}.SRT beside it, no position in a subtitle "
            "track, and no --flight-log."
        ]
    if all(_is_coarse(tag.latitude) and _is_coarse(tag.longitude) for _, tag in gps.samples):
        step_m = math.radians(COARSE_STEP_DEG) * geo.EARTH_RADIUS_M
        return [f"The subtitles round each position to about {step_m:.0f} m."]
    return []


def _open_capture(path: Path) -> cv2.VideoCapture:
    # An absolute path cannot be taken for an address or a pipeline.
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    if not capture.isOpened():
        raise InputError(f"{path}: is not a readable video. Copy it again, or convert it to MP4.")
    return capture


def _is_coarse(degrees: float) -> bool:
    return abs(math.remainder(degrees, COARSE_STEP_DEG)) < 1e-9


def _list_gps_samples(subtitles: Subtitles) -> list[GpsSample]:
    return [(subtitles.start_ns + c.start_ns, c.geotag) for c in subtitles.cues if c.geotag]


def _read_frames(
    path: Path, subtitles: Subtitles, frame_count: int, warnings: list[str]
) -> Generator[EncodedFrame, None, None]:
    capture, index, video_time_ns = _open_capture(path), 0, -1
    period_ns = round(1e9 / (capture.get(cv2.CAP_PROP_FPS) or 30))
    try:
        while capture.grab():
            # Some OpenCV builds give the last few frames no time.
            stated_ns = round(capture.get(cv2.CAP_PROP_POS_MSEC) * 1e6)
            video_time_ns = stated_ns if stated_ns > video_time_ns else video_time_ns + period_ns
            stamp_ns = subtitles.start_ns + video_time_ns
            decode = partial(
                _decode_frame, capture, stamp_ns, _find_cue(subtitles.cues, video_time_ns)
            )
            yield EncodedFrame(f"frame_{index:06}", stamp_ns, decode)
            index += 1
    finally:
        capture.release()
    # A container's count can be an estimate.
    if index < 0.98 * frame_count - 1:
        append_once(
            warnings,
            f"{path.name} is cut short or damaged: {index} of {frame_count} frames were read.",
        )


def _find_cue(cues: list[Cue], video_time_ns: int) -> Cue | None:
    index = bisect.bisect_right(cues, video_time_ns, key=lambda cue: cue.start_ns)
    return cues[index - 1] if index and video_time_ns <= cues[index - 1].end_ns + 10**6 else None


def _decode_frame(capture: cv2.VideoCapture, stamp_ns: int, cue: Cue | None) -> Frame:
    found, bgr = capture.retrieve()
    if not found:
        raise FrameError("The video's frame is damaged. Copy the video again.")
    height, width = bgr.shape[:2]
    message = SimpleNamespace(data=bgr, encoding="bgr8", width=width, height=height, step=3 * width)
    image = decode_image(message, MIN_SIDE_PX)
    if cue is None:
        return Frame(image, stamp_ns)
    lens = None
    if cue.focal_35mm and cue.focal_35mm > 0:
        # A video is a band across a 4:3 sensor, whose diagonal is 5/4 of its width.
        focal_px = cue.focal_35mm / FULL_FRAME_DIAGONAL_MM * max(width, height) * 5 / 4
        lens = Lens.from_focal_length(width, height, focal_px, VIDEO_FOCAL_SIGMA)
    return make_frame(image, stamp_ns, lens, cue.R_enu_from_camera, cue.height_m)
