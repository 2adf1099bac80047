"""The aircraft's messages to records. The node and replay both use this, so they see the same."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame, ImuSample, OdometrySample
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.messages.camera_info import check_aspect_ratio, parse_camera_info
from agcosplace_ros.messages.camera_selection import CameraSelector
from agcosplace_ros.messages.clocks import ClockAligner
from agcosplace_ros.messages.images import MIN_SIDE_PX, decode_image, halve_to_min_side
from agcosplace_ros.messages.inputs import (
    TelemetryBuffer,
    get_frame_id,
    get_stamp_ns,
    parse_quaternion,
    parse_vector,
)
from agcosplace_ros.messages.intensity import IntensityScaler
from agcosplace_ros.messages.transforms import TransformTree
from agcosplace_ros.messages.video import VideoDecoder, find_video_codec

MAX_CAMERA_LATENCY_S = 2.0
"""The time to alert. Older frames are named in the warnings."""
NAV_SAT_STATUS_UNKNOWN = -2
"""The default since Jazzy, which drivers written for Humble leave in a valid fix."""


@dataclass(frozen=True)
class PendingFrame:
    """A frame that is not yet decoded, so that skipping it costs nothing."""

    stamp_ns: int
    """Aligned with the other sensors."""
    source_stamp_ns: int
    """The camera's own, for outputs. The arrival time if the camera's stamps are constant."""
    decode: Callable[[], Frame]
    """Raises `FrameError`. Telemetry and TF are looked up at this call."""


class SensorAdapter:
    """Takes messages in order of arrival. `arrival_ns` is the node's clock or a bag's log time."""

    def __init__(
        self,
        camera: CameraSettings,
        frame_id: str = "base_link",
        calibration: Lens | None = None,
        rectified: bool = False,
    ) -> None:
        self.telemetry, self.clocks = TelemetryBuffer(camera), ClockAligner()
        self.transforms, self.cameras = TransformTree(), CameraSelector()
        self.lens = calibration
        self.lens_source = "calibration file" if calibration else "unknown"
        self.extrinsics_source = "settings"
        self.min_side_px: int | None = MIN_SIDE_PX
        """None decodes images at their full size."""
        self._body_frame, self._rectified = frame_id, rectified
        self._has_calibration_file = calibration is not None
        self._ignored_frame_id: str | None = None
        self._camera_frame_id, self._has_frames = "", False
        self._scaler = IntensityScaler()
        self._video: VideoDecoder | None = None
        self._camera_info_error = self._aspect_error = ""

    def convert_image(
        self, msg: Any, arrival_ns: int, publisher_id: int = 0
    ) -> PendingFrame | None:
        """Return None for a second camera's frame, and for a video packet that gives no image."""
        frame_id, stamp_ns = get_frame_id(msg), get_stamp_ns(msg)
        name = f"{frame_id} (publisher {publisher_id + 1})" if publisher_id else frame_id
        if not self.cameras.accepts_frame(name, arrival_ns):
            self._ignored_frame_id = frame_id
            return None
        self._camera_frame_id = frame_id
        read_image: Callable[[], Array] = partial(decode_image, msg, self.min_side_px, self._scaler)
        if codec := find_video_codec(msg):
            try:
                if self._video is None or self._video.codec != codec:
                    self._video = VideoDecoder(codec)
                video_frame = self._video.decode_packet(msg.data, stamp_ns)
            except FrameError as error:
                read_image = partial(_raise_error, error)
            else:
                if video_frame is None:
                    return None
                stamp_ns = stamp_ns if video_frame.pts is None else video_frame.pts
                read_image = partial(_convert_video_frame, video_frame, self.min_side_px)
        aligned_ns = self.clocks.align_stamp("camera", stamp_ns, arrival_ns)
        # Only in the first frame can zero be a real stamp, at the start of a simulation.
        is_unset, self._has_frames = self._has_frames and stamp_ns == 0, True
        if is_unset or self.clocks.has_constant_stamp("camera"):
            stamp_ns, aligned_ns = arrival_ns, self.clocks.get_time_ns(arrival_ns)
        decode = partial(self._make_frame, read_image, aligned_ns, frame_id)
        return PendingFrame(aligned_ns, stamp_ns, decode)

    def convert_imu(self, msg: Any, arrival_ns: int) -> ImuSample:
        """A part whose covariance starts with -1 is absent, as the message's definition says."""
        stamp_ns = self.clocks.align_stamp("imu", get_stamp_ns(msg), arrival_ns)
        rate = force = orientation = None
        if msg.angular_velocity_covariance[0] >= 0:
            rate = parse_vector(msg.angular_velocity)
        if msg.linear_acceleration_covariance[0] >= 0:
            force = parse_vector(msg.linear_acceleration)
        quaternion, variance = msg.orientation, msg.orientation_covariance[0]
        # Some drivers with no orientation leave the message's defaults instead.
        if variance > 0 or (variance == 0 and (quaternion.x or quaternion.y or quaternion.z)):
            orientation = parse_quaternion(quaternion)
        body_from_imu = self._lookup_sensor(get_frame_id(msg), stamp_ns)
        if body_from_imu is not None:
            rotation = body_from_imu[:3, :3]
            rate, force = (None if part is None else rotation @ part for part in (rate, force))
            orientation = None if orientation is None else orientation @ rotation.T
        if orientation is not None:
            self.telemetry.add_attitude(stamp_ns, -orientation[2])
        return ImuSample(stamp_ns, rate, force, orientation)

    def convert_odometry(self, msg: Any, arrival_ns: int) -> OdometrySample | None:
        stamp_ns = self.clocks.align_stamp("odometry", get_stamp_ns(msg), arrival_ns)
        pose = msg.pose.pose
        rotation, position_m = parse_quaternion(pose.orientation), parse_vector(pose.position)
        if rotation is None or not math.isfinite(position_m.sum()):
            return None
        body_from_child = self._lookup_sensor(msg.child_frame_id, stamp_ns)
        if body_from_child is not None:
            rotation = rotation @ body_from_child[:3, :3].T
            position_m = position_m - rotation @ body_from_child[:3, 3]
        return OdometrySample(stamp_ns, position_m, rotation)

    def convert_gps(self, msg: Any, arrival_ns: int) -> GpsFix:
        return parse_nav_sat_fix(msg, self.clocks.align_stamp("gps", get_stamp_ns(msg), arrival_ns))

    def add_height(self, msg: Any, arrival_ns: int) -> None:
        stamp_ns = self.clocks.get_time_ns(arrival_ns)
        if hasattr(msg, "header"):
            stamp_ns = self.clocks.align_stamp("height", get_stamp_ns(msg), arrival_ns)
        self.telemetry.add_height_message(msg, stamp_ns)

    def add_camera_info(self, msg: Any) -> None:
        is_other_camera = get_frame_id(msg) == self._ignored_frame_id != self._camera_frame_id
        if self._has_calibration_file or is_other_camera:
            return
        try:
            self.lens, self._camera_info_error = parse_camera_info(msg, self._rectified), ""
        except InputError as error:
            self.lens, self._camera_info_error = None, f"The CameraInfo is not used. {error}"
        self.lens_source = "CameraInfo" if self.lens else "unknown"

    def add_transforms(self, msg: Any, arrival_ns: int, is_static: bool) -> None:
        for transform in msg.transforms:
            stamp_ns = None
            if not is_static:
                stamp_ns = self.clocks.convert_stamp(get_stamp_ns(transform), arrival_ns)
            self.transforms.add_transform(transform, stamp_ns)

    def get_warnings(self) -> dict[str, str]:
        """Return the faults in force, by kind."""
        offsets, latency_s = self.clocks.describe_offsets(), self.clocks.get_latency_s("camera")
        warnings = {
            "cameras": self.cameras.describe_conflict(),
            "calibration": self._camera_info_error or self._aspect_error,
        }
        if offsets:
            warnings["clocks"] = (
                f"The clocks differ: {offsets}. They are aligned by arrival time, which hides "
                "the sensor's own latency. Stamp every sensor with the computer's clock."
            )
        if latency_s > MAX_CAMERA_LATENCY_S:
            warnings["latency"] = (
                "Images arrive over 2 s after their stamps. Check the camera's clock and the load."
            )
        for source in ("camera", "imu", "odometry", "gps"):
            if self.clocks.has_constant_stamp(source):
                warnings[f"{source}_stamp"] = (
                    f"Every {source} message has the same stamp. Make its driver set header.stamp."
                )
        return {kind: text for kind, text in warnings.items() if text}

    def _lookup_sensor(self, frame_id: str, stamp_ns: int) -> Array | None:
        if frame_id == self._body_frame:
            return None
        return self.transforms.lookup_transform(self._body_frame, frame_id, stamp_ns)

    def _make_frame(self, read_image: Callable[[], Array], stamp_ns: int, frame_id: str) -> Frame:
        image = read_image()
        # DDS may deliver a CameraInfo just after its image.
        lens, self._aspect_error = self.lens, ""
        try:
            check_aspect_ratio(lens, image)
        except InputError as error:
            lens, self._aspect_error = None, f"The {self.lens_source} is not used. {error}"
        extrinsics = self.transforms.lookup_camera(self._body_frame, frame_id, stamp_ns)
        frame = self.telemetry.make_frame(image, stamp_ns, lens, extrinsics)
        other_source = "settings" if frame.R_body_from_camera is None else "gimbal"
        self.extrinsics_source = other_source if extrinsics is None else "TF"
        return frame


def parse_nav_sat_fix(msg: Any, stamp_ns: int) -> GpsFix:
    """Invalid values are passed on, for the integrity monitor to reject."""
    covariance, sigma_m = np.asarray(msg.position_covariance), None
    if not np.isfinite(covariance).all() or covariance[[0, 4]].min() < 0:
        sigma_m = math.nan
    elif msg.position_covariance_type and covariance[[0, 4]].any():
        sigma_m = math.sqrt(covariance[[0, 4]].max())
    altitude_m = None if math.isnan(msg.altitude) else msg.altitude
    has_fix = msg.status.status >= 0 or msg.status.status == NAV_SAT_STATUS_UNKNOWN
    return GpsFix(stamp_ns, msg.latitude, msg.longitude, altitude_m, sigma_m, has_fix)


def _convert_video_frame(video_frame: Any, min_side_px: int | None) -> Array:
    return halve_to_min_side(video_frame.to_ndarray(format="rgb24"), min_side_px)


def _raise_error(error: FrameError) -> Array:
    raise error
