"""A simulated flight as the ROS messages that its aircraft would publish."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from agcosplace_ros.core.geo import Array, make_enu_from_body
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame, ImuSample
from agcosplace_ros.simulate.flight import TruePose
from agcosplace_ros.simulate.options import SIMULATED_GPS_TOPIC, SIMULATED_NAMESPACE

IMAGE_TOPIC = "/camera/image_raw"
CAMERA_INFO_TOPIC = "/camera/camera_info"
IMU_TOPIC = f"{SIMULATED_NAMESPACE}imu"
HEIGHT_TOPIC = f"{SIMULATED_NAMESPACE}height_agl"
JPEG_QUALITY = 90


class SensorMessages:
    """`get_message_class` returns the class for a name like 'std_msgs/msg/Header'."""

    def __init__(self, get_message_class: Callable[[str], Any], encoding: str = "jpeg") -> None:
        self._get_message_class, self._encoding = get_message_class, encoding

    def make_flight_messages(
        self, events: Iterable[ImuSample | tuple[Frame, TruePose]]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the stamp and the messages by topic for each of `Flight.generate_events`."""
        has_full_imu = False
        for event in events:
            if isinstance(event, ImuSample):
                has_full_imu = True
                yield event.stamp_ns, {IMU_TOPIC: self._make_imu(event)}
                continue
            messages = self.make_frame_messages(*event)
            if has_full_imu:
                del messages[IMU_TOPIC]
            yield event[0].stamp_ns, messages

    def make_frame_messages(self, frame: Frame, pose: TruePose) -> dict[str, Any]:
        """Return messages by topic. The image is last, so that its telemetry arrives first."""
        assert frame.lens
        body, camera = (self._make_header(frame.stamp_ns, name) for name in ("base_link", "camera"))
        image_topic = IMAGE_TOPIC if self._encoding == "rgb8" else f"{IMAGE_TOPIC}/compressed"
        return {
            SIMULATED_GPS_TOPIC: self._make_gps(
                body, pose.latitude, pose.longitude, pose.height_agl_m
            ),
            IMU_TOPIC: self._make_imu(_make_orientation_sample(frame, pose)),
            HEIGHT_TOPIC: self._get_message_class("std_msgs/msg/Float64")(data=frame.height_m),
            CAMERA_INFO_TOPIC: self._make_camera_info(camera, frame.lens),
            image_topic: self._make_image(camera, frame.image),
        }

    def _make_gps(self, header: Any, latitude: float, longitude: float, altitude_m: float) -> Any:
        return self._make_sensor_message(
            "NavSatFix",
            header=header,
            status=self._make_sensor_message("NavSatStatus", status=0, service=1),
            latitude=latitude,
            longitude=longitude,
            altitude=altitude_m,
            position_covariance=np.zeros(9),
            position_covariance_type=0,
        )

    def _make_image(self, header: Any, image: Array) -> Any:
        if self._encoding == "rgb8":
            height, width = image.shape[:2]
            layout = {"height": height, "width": width, "is_bigendian": 0, "step": 3 * width}
            return self._make_sensor_message(
                "Image", header=header, encoding="rgb8", data=image.ravel(), **layout
            )
        bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        quality = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY] if self._encoding == "jpeg" else []
        data = cv2.imencode(f".{self._encoding}", bgr, quality)[1].ravel()
        label = f"rgb8; {self._encoding} compressed bgr8"
        return self._make_sensor_message("CompressedImage", header=header, format=label, data=data)

    def _make_camera_info(self, header: Any, lens: Lens) -> Any:
        full_image = {"x_offset": 0, "y_offset": 0, "height": 0, "width": 0, "do_rectify": False}
        return self._make_sensor_message(
            "CameraInfo",
            header=header,
            height=lens.height_px,
            width=lens.width_px,
            distortion_model="plumb_bob",
            d=np.zeros(5),
            k=lens.matrix.ravel(),
            r=np.eye(3).ravel(),
            p=(lens.matrix @ np.eye(3, 4)).ravel(),
            binning_x=0,
            binning_y=0,
            roi=self._make_sensor_message("RegionOfInterest", **full_image),
        )

    def _make_imu(self, sample: ImuSample) -> Any:
        x, y, z, w = Rotation.from_matrix(sample.R_enu_from_body).as_quat().tolist()
        fields = {
            "header": self._make_header(sample.stamp_ns, "base_link"),
            "orientation": self._get_message_class("geometry_msgs/msg/Quaternion")(
                x=x, y=y, z=z, w=w
            ),
            "orientation_covariance": np.zeros(9),
        }
        for name, vector in (
            ("angular_velocity", sample.angular_velocity_rad_s),
            ("linear_acceleration", sample.specific_force_m_s2),
        ):
            x, y, z = (0.0, 0.0, 0.0) if vector is None else vector.tolist()
            fields[name] = self._get_message_class("geometry_msgs/msg/Vector3")(x=x, y=y, z=z)
            # A first element of -1 means that the sensor does not measure this.
            fields[f"{name}_covariance"] = np.array([-1.0 if vector is None else 0.0] + [0.0] * 8)
        return self._make_sensor_message("Imu", **fields)

    def _make_header(self, stamp_ns: int, frame_id: str) -> Any:
        sec, nanosec = divmod(stamp_ns, 10**9)
        stamp = self._get_message_class("builtin_interfaces/msg/Time")(sec=sec, nanosec=nanosec)
        return self._get_message_class("std_msgs/msg/Header")(stamp=stamp, frame_id=frame_id)

    def _make_sensor_message(self, name: str, **fields: Any) -> Any:
        return self._get_message_class(f"sensor_msgs/msg/{name}")(**fields)


def _make_orientation_sample(frame: Frame, pose: TruePose) -> ImuSample:
    """Return the roll and pitch that `frame` reports, noise included, with the true heading."""
    assert frame.down_in_camera is not None
    forward, left, up = -pose.R_body_from_camera @ frame.down_in_camera
    pitch_deg, roll_deg = math.degrees(math.asin(forward)), math.degrees(math.atan2(left, up))
    attitude = make_enu_from_body(pose.heading_deg, pitch_deg, roll_deg)
    return ImuSample(frame.stamp_ns, R_enu_from_body=attitude)
