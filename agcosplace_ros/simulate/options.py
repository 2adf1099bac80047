"""The options of `simulate`, in their own module so that `--help` imports nothing heavy."""

from dataclasses import dataclass

from agcosplace_ros.core.settings import declare_setting

SIMULATED_NAMESPACE = "/sim/"
"""A recording with topics here is reported as simulated."""
SIMULATED_GPS_TOPIC = f"{SIMULATED_NAMESPACE}gps"


@dataclass(frozen=True)
class FlightOptions:
    duration_s: float = declare_setting(60.0, "How long to fly.", (0.1, 36_000))
    rate_hz: float = declare_setting(30.0, "Frames each second.", (0.1, 240))
    width_px: int = declare_setting(1280, "The image's width.", (64, 8192))
    height_px: int = declare_setting(720, "The image's height.", (64, 8192))
    field_of_view_deg: float = declare_setting(70.0, "Across the image's width.", (10, 130))
    height_m: float = declare_setting(80.0, "The mean height above the ground.", (5, 3000))
    height_change: float = declare_setting(
        0.15, "The most it climbs or sinks, as a fraction.", (0, 0.8)
    )
    speed_m_s: float = declare_setting(12.0, "Speed over the ground.", (1, 100))
    max_bank_deg: float = declare_setting(20.0, "The largest bank angle.", (5, 45))
    blur_px: float = declare_setting(0.8, "The mean blur; it varies by half of this.", (0, 10))
    noise: float = declare_setting(3.0, "Sensor noise, in grey levels of 255.", (0, 30))
    exposure_change: float = declare_setting(
        0.25, "The most brightness varies, as a fraction.", (0, 0.9)
    )
    attitude_noise_deg: float = declare_setting(
        0.0, "Error in the reported roll and pitch.", (0, 20)
    )
    height_noise_m: float = declare_setting(0.0, "Error in the reported height.", (0, 50))
    seed: int = declare_setting(0, "The same seed gives the same flight.", (0, 2**32))
    imu_rate_hz: float = declare_setting(
        200.0, "IMU samples each second; 0 gives only an orientation with each frame.", (0, 2000)
    )
    imu_noise: float = declare_setting(
        1.0, "The IMU's bias and noise, in multiples of a consumer MEMS unit's.", (0, 100)
    )
    camera_pitch_deg: float = declare_setting(
        -90.0, "The camera's extrinsic pitch: -90 is straight down, -45 is forward.", (-90, -30)
    )
