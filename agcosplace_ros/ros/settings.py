"""The node's settings: the localizer's, and those that only make sense in flight. No rclpy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core import configuration
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import Settings, declare_setting
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.maps.location import get_default_map_path

MAP_PARAMETER = "map"
"""The only setting that can change while the node runs."""
_BUILTIN_PARAMETER_PREFIXES = ("use_sim_time", "start_type_description_service", "qos_overrides.")


@dataclass(frozen=True)
class NodeSettings(Settings):
    map: str = declare_setting(
        "", "The map directory; empty is where `map build` writes by default."
    )
    image_topic: str = declare_setting("/camera/image_raw", "The camera: Image or CompressedImage.")
    camera_info_topic: str = declare_setting(
        "", "The lens; empty is camera_info beside the image topic."
    )
    imu_topic: str = declare_setting(
        "", "Optional: an Imu with the body's rates and accelerations, its orientation, or both."
    )
    odometry_topic: str = declare_setting(
        "", "Optional: an Odometry, as from VIO, used when there is no full IMU."
    )
    height_topic: str = declare_setting(
        "", "Optional: height above ground, as Float64, Float32, Range or PointStamped."
    )
    gps_topic: str = declare_setting(
        "", "Optional: the real receiver's NavSatFix, for the failover only."
    )
    frame_id: str = declare_setting(
        "base_link", "The frame on the vehicle that fixes are given for."
    )
    odom_frame_id: str = declare_setting("map", "The name of the local frame of /vpr/odom.")
    publish_tf: bool = declare_setting(
        False, "Publish odom_frame_id to odom on /tf, or to frame_id if that has no parent."
    )
    camera_timeout_s: float = declare_setting(
        1.0, "With no frame for this long, the camera is reported as silent.", (0.1, 600)
    )
    failover: FailoverSettings = field(default_factory=FailoverSettings)
    autopilot: AutopilotSettings = field(default_factory=AutopilotSettings)

    @property
    def map_path(self) -> Path:
        return Path(self.map).expanduser() if self.map else get_default_map_path()


def remove_builtin_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the parameters that every ROS node has."""
    return {
        name: value
        for name, value in values.items()
        if not name.startswith(_BUILTIN_PARAMETER_PREFIXES)
    }


def read_params_file(path: Path, node_name: str = configuration.NODE_NAME) -> dict[str, Any]:
    """The file's values, all checked, so that a misspelt key stops every command alike."""
    values = configuration.read_settings_file(path, node_name)
    try:
        configuration.build_settings(NodeSettings, remove_builtin_parameters(values))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return values
