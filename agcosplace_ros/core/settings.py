"""Every setting, declared once. ROS parameters, flags, the YAML file and the docs follow."""

from dataclasses import dataclass, field
from typing import Any


def declare_setting(
    default: Any,
    help: str,
    bounds: tuple[float, float] | None = None,
    choices: tuple[str, ...] | None = None,
) -> Any:
    """Return a dataclass field with help text and limits. Its name must end in its unit."""
    return field(default=default, metadata={"help": help, "bounds": bounds, "choices": choices})


@dataclass(frozen=True)
class CameraSettings:
    calibration: str = declare_setting(
        "", "A ROS calibration file; it overrides CameraInfo and EXIF."
    )
    yaw_deg: float = declare_setting(0.0, "Mounting: turn to the right of the nose.", (-360, 360))
    pitch_deg: float = declare_setting(
        -90.0, "Mounting: 0 looks ahead, -90 straight down.", (-180, 180)
    )
    roll_deg: float = declare_setting(
        0.0, "Mounting: clockwise about the lens's axis.", (-360, 360)
    )
    x_m: float = declare_setting(0.0, "Lever arm: forward of the body's origin.", (-20, 20))
    y_m: float = declare_setting(0.0, "Lever arm: left of the body's origin.", (-20, 20))
    z_m: float = declare_setting(0.0, "Lever arm: above the body's origin.", (-20, 20))
    time_offset_s: float = declare_setting(
        0.0, "Added to an image's stamp, it gives the exposure on the IMU's clock.", (-2, 2)
    )
    gimbal: bool = declare_setting(
        False, "The camera turns on the body: heading is the camera's, body attitude is unused."
    )


@dataclass(frozen=True)
class TrackingSettings:
    enabled: bool = declare_setting(
        True, "Fuse image motion and map matches; off, each frame is alone."
    )
    max_sigma_m: float = declare_setting(
        28.0, "Past this uncertainty a track gives no fix.", (1, 1000)
    )
    max_coast_s: float = declare_setting(20.0, "With no map match for this long, no fix.", (0, 600))
    max_speed_m_s: float = declare_setting(
        60.0, "A match that needs more speed is held back.", (1, 400)
    )


@dataclass(frozen=True)
class InitialPositionSettings:
    latitude: float = declare_setting(0.0, "Where the first frame is taken.", (-90, 90))
    longitude: float = declare_setting(
        0.0, "With latitude; both 0 states no position.", (-180, 180)
    )
    sigma_m: float = declare_setting(
        10.0, "The standard deviation of that position's error.", (0.1, 10000)
    )

    @property
    def is_stated(self) -> bool:
        return (self.latitude, self.longitude) != (0, 0)


@dataclass(frozen=True)
class Settings:
    engine: str = declare_setting(
        "auto",
        "auto takes TorchScript where there is a CUDA GPU, and ONNX Runtime int8 elsewhere.",
        choices=("auto", "onnx", "torchscript"),
    )
    threads: int = declare_setting(
        0, "The most threads that any library may use; 0 is all.", (0, 256)
    )
    model: str = declare_setting(
        "", "The TorchScript descriptor, for a map that was built with one."
    )
    top_k: int = declare_setting(20, "How many views to retrieve for each frame.", (1, 200))
    max_sigma_m: float = declare_setting(
        28.0, "A match less certain than this gives no fix.", (1, 1000)
    )
    camera: CameraSettings = field(default_factory=CameraSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    initial_position: InitialPositionSettings = field(default_factory=InitialPositionSettings)
