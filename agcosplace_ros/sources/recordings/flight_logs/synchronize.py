"""A frame source with the GPS, IMU, height and gimbal angles of a flight log."""

import heapq
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from agcosplace_ros.core.configuration import Declaration
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Frame, Geotag, ImuSample
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.sources.recordings.flight_logs.image_motion import measure_image_motion
from agcosplace_ros.sources.recordings.flight_logs.log import FlightLog
from agcosplace_ros.sources.recordings.flight_logs.reader import MAX_DURATION_S, read_flight_log
from agcosplace_ros.sources.recordings.flight_logs.time_offset import estimate_time_offset_s
from agcosplace_ros.sources.recordings.frame_source import (
    EncodedFrame,
    Events,
    FrameSource,
    RecordingOptions,
    append_once,
)
from agcosplace_ros.sources.recordings.gps_track import GpsTrack

MAX_IMU_INTERVAL_S = 0.05
"""Admits the 25 Hz of ArduPilot's default log. A radio link's 4 Hz cannot be integrated."""
MAX_TRIGGER_SPREAD_S = 1.5
"""Photo times minus trigger times vary by EXIF's 1 s resolution and an assumed shutter delay."""
MIN_TRIGGER_COUNT = 5
"""Fewer could agree by chance."""
_FLU_FROM_FRD = np.array([1, -1, -1])


def attach_flight_log(
    source: FrameSource, options: RecordingOptions, camera: CameraSettings
) -> FrameSource:
    """Return `source` with the log's samples in place of its own, on the camera's clock."""
    path = Path(options.flight_log).expanduser()
    log = read_flight_log(path, camera.gimbal)
    with closing(source.read_frames()) as frames:
        if (first := next(frames, None)) is None:
            return source
    trigger_times_s = None if options.log_offset_s else _match_triggers(source, log)
    if options.log_offset_s:
        declared = Declaration("--log-offset-s", 0.0, "", (-MAX_DURATION_S, log.duration_s), None)
        offset_s, method = float(declared.parse(options.log_offset_s)), "as stated"
    elif trigger_times_s is not None:
        offset_s, method = float(trigger_times_s[0]), "by the log's camera triggers"
    else:
        offset_s, method = _find_offset_s(source, first, log, camera, path), "by their motion"
    source.notes.append(f"The first frame is {offset_s:.2f} s into {path.name}, {method}.")
    source.warnings.extend(log.warnings)
    merger = _LogMerger(
        source, log, camera, first.stamp_ns - round(offset_s * 1e9), trigger_times_s
    )
    gps = GpsTrack(merger.generate_geotags())
    if not gps.samples:
        source.warnings.append(f"{path.name} holds no 3D GPS fix.")
    topics = source.topics | {"flight_log": path.name}
    return replace(
        source, read_events=merger.read_events, gps=gps, topics=topics, has_gps_samples=True
    )


def _match_triggers(source: FrameSource, log: FlightLog) -> Array | None:
    """Return the log's time of each frame, if it has one trigger at each frame's time."""
    if not MIN_TRIGGER_COUNT <= len(log.trigger) == source.frame_count:
        return None
    stamps_s = np.array([encoded.stamp_ns for encoded in source.read_frames()]) / 1e9
    times_s = log.trigger[:, 0]
    is_match = len(stamps_s) == len(times_s) and np.ptp(stamps_s - times_s) <= MAX_TRIGGER_SPREAD_S
    return times_s if is_match else None


def _find_offset_s(
    source: FrameSource, first: EncodedFrame, log: FlightLog, camera: CameraSettings, path: Path
) -> float:
    with closing(source.read_frames()) as frames:
        offset_s = estimate_time_offset_s(measure_image_motion(frames), first.stamp_ns, log, camera)
    if offset_s is None:
        raise InputError(
            f"{path}: no single time offset fits the motion in the images: it is another flight, "
            "or has too few turns. Check --camera-gimbal and --camera-pitch-deg, or give the "
            "seconds from the log's start to the first frame as --log-offset-s."
        )
    return offset_s


def _convert_nan(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _select_known(rotation: Array) -> Array | None:
    return rotation if np.isfinite(rotation).all() else None


class _LogMerger:
    """`origin_ns` is the log's start on the camera's clock."""

    def __init__(
        self,
        source: FrameSource,
        log: FlightLog,
        camera: CameraSettings,
        origin_ns: int,
        trigger_times_s: Array | None,
    ) -> None:
        self._source, self._log, self._camera = source, log, camera
        self._origin_ns, self._trigger_times_s = origin_ns, trigger_times_s

    def generate_geotags(self) -> Iterator[tuple[int, Geotag]]:
        """A geotag has an attitude only from a gimbal: a fixed camera's extrinsics are a guess."""
        log, times_s = self._log, self._log.gps[:, 0]
        rotations = log.interpolate_camera_attitudes(times_s, self._camera)
        heights_m = log.interpolate_heights_m(times_s)
        for row, height_m, rotation in zip(log.gps.tolist(), heights_m, rotations, strict=True):
            time_s, latitude, longitude, altitude_m, _ = row
            attitude = _select_known(rotation) if len(log.gimbal) else None
            heights = _convert_nan(altitude_m), _convert_nan(height_m)
            yield self._convert_time(time_s), Geotag(latitude, longitude, *heights, attitude)

    def read_events(self) -> Events:
        streams: list[Iterator[ImuSample | GpsFix]]
        streams = [self._generate_imu_samples(), self._generate_gps_fixes()]
        samples = iter(heapq.merge(*streams, key=lambda sample: sample.stamp_ns))
        sample = next(samples, None)
        with closing(self._source.read_frames()) as frames:
            for index, encoded in enumerate(frames):
                encoded = self._complete_frame(index, encoded)
                while sample and sample.stamp_ns <= encoded.stamp_ns:
                    # The camera's clock may start at zero, and ROS has no negative stamps.
                    if sample.stamp_ns >= 0:
                        yield sample
                    sample = next(samples, None)
                yield encoded

    def _convert_time(self, time_s: float) -> int:
        return self._origin_ns + round(time_s * 1e9)

    def _generate_imu_samples(self) -> Iterator[ImuSample]:
        imu = self._log.imu
        has_rates = len(imu) > 1 and np.median(np.diff(imu[:, 0])) <= MAX_IMU_INTERVAL_S
        table = imu if has_rates else self._log.attitude
        rotations = self._log.interpolate_body_attitudes(table[:, 0])
        for row, rotation in zip(table, rotations, strict=True):
            rate, force = row[1:].reshape(2, 3) * _FLU_FROM_FRD if has_rates else (None, None)
            yield ImuSample(self._convert_time(row[0]), rate, force, _select_known(rotation))

    def _generate_gps_fixes(self) -> Iterator[GpsFix]:
        for time_s, latitude, longitude, altitude_m, sigma_m in self._log.gps.tolist():
            yield GpsFix(
                self._convert_time(time_s),
                latitude,
                longitude,
                _convert_nan(altitude_m),
                _convert_nan(sigma_m),
                has_fix=not math.isnan(latitude),
            )

    def _complete_frame(self, index: int, encoded: EncodedFrame) -> EncodedFrame:
        if self._trigger_times_s is not None:
            encoded = encoded._replace(stamp_ns=self._convert_time(self._trigger_times_s[index]))
        times_s = np.array([encoded.stamp_ns - self._origin_ns]) / 1e9
        if not 0 <= times_s[0] <= self._log.duration_s:
            append_once(self._source.warnings, "The flight log does not cover every frame.")
        height_m = float(self._log.interpolate_heights_m(times_s)[0])
        # Below the take-off point, the height says nothing about the ground.
        encoded = encoded._replace(height_m=height_m if height_m > 0 else encoded.height_m)
        return encoded._replace(decode=partial(self._decode_frame, encoded, times_s))

    def _decode_frame(self, encoded: EncodedFrame, times_s: Array) -> Frame:
        frame, has_gimbal_angles = encoded.decode(), len(self._log.gimbal) > 0
        frame = replace(frame, height_m=encoded.height_m or frame.height_m)
        rotation = _select_known(self._log.interpolate_camera_attitudes(times_s, self._camera)[0])
        # A frame that has its own tilt was taken on a gimbal, which the body's does not describe.
        is_on_gimbal = self._camera.gimbal or frame.down_in_camera is not None
        if rotation is None or (is_on_gimbal and not has_gimbal_angles):
            return frame
        extrinsics = None
        if has_gimbal_angles:
            extrinsics = _select_known(
                self._log.interpolate_body_attitudes(times_s)[0].T @ rotation
            )
        return replace(frame, down_in_camera=-rotation[2], R_body_from_camera=extrinsics)
