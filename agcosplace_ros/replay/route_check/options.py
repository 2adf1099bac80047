"""The options of `map check`, apart so that `--help` imports nothing heavy."""

from dataclasses import dataclass

from agcosplace_ros.core.settings import declare_setting


@dataclass(frozen=True)
class RouteCheckOptions:
    height_m: float = declare_setting(
        0.0, "Height above the ground; 0 takes the plan's.", (0, 9000)
    )
    speed_m_s: float = declare_setting(0.0, "Ground speed; 0 takes the plan's, or 10.", (0, 400))
    field_of_view_deg: float = declare_setting(
        70.0, "Across a 4:3 image, when camera.calibration is not set.", (10, 130)
    )
    step_m: float = declare_setting(0.0, "Between frames; 0 is a third of the height.", (0, 5000))
