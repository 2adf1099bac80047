"""What the sensors measured between two frames. No step depends on a hypothesis."""

from dataclasses import dataclass

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Propagation

STILL_FLOW_RAD = 4e-4
"""0.1 px at the flow's working size: twice the flow between two noisy copies of one image."""


@dataclass(frozen=True)
class ImageMotion:
    """The same points as (N, 2) rays of the stated lens, in the keyframe and in this frame."""

    key_rays: Array
    rays: Array
    ray_sigma: float
    median_flow_rad: float

    @property
    def is_still(self) -> bool:
        return self.median_flow_rad < STILL_FLOW_RAD


@dataclass(frozen=True)
class ImuIncrement:
    """Integrals of the raw samples, in the body's axes at the start of the interval."""

    duration_s: float
    rotation_rad: Array
    velocity_m_s: Array
    position_m: Array
    gyro_noise_rad2_s: float
    accelerometer_noise_m2_s3: float


@dataclass(frozen=True)
class OdometryIncrement:
    """In the body's axes at the start of the interval."""

    rotation_rad: Array
    position_m: Array


@dataclass(frozen=True)
class BodyAttitude:
    """A loose prior. `R_enu_from_body` has an arbitrary heading unless `has_heading`."""

    R_enu_from_body: Array
    tilt_sigma_rad: float
    has_heading: bool


@dataclass(frozen=True)
class CameraGeometry:
    R_body_from_camera: Array
    camera_in_body_m: Array
    is_gimbal: bool
    footprint_per_range: float = 1.0
    """The side of a square with the image's area, over the focal length."""
    focal_sigma: float = 0.0


@dataclass(frozen=True)
class Step:
    stamp_ns: int
    """On the IMU's clock: the frame's stamp plus `time_offset_s`."""
    time_offset_s: float
    camera: CameraGeometry
    imu: tuple[ImuIncrement, ...] = ()
    odometry: OdometryIncrement | None = None
    attitude: BodyAttitude | None = None
    down_in_camera: Array | None = None
    height_m: float | None = None
    motion: ImageMotion | None = None
    is_keyframe: bool = False
    """Later image motion is measured from this frame."""
    is_at_rest: bool = False
    has_imu: bool = False
    """Whether a gyro is delivering samples, which is known before the first increment."""

    @property
    def propagation(self) -> Propagation:
        if self.imu:
            return Propagation.IMU
        return Propagation.ODOMETRY if self.odometry else Propagation.MOTION_MODEL
