"""What the link needs from the program that runs it. This module needs no pymavlink."""

from collections.abc import Callable
from dataclasses import dataclass

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.integrity.status import GpsFix, IntegrityStatus


@dataclass(frozen=True)
class LinkHost:
    """Every callback runs on the link's thread."""

    settings: Settings
    get_time_ns: Callable[[], int]
    """The present time on the clock of the tracker's IMU and GPS stamps."""
    get_status: Callable[[int], IntegrityStatus]
    get_camera_fault: Callable[[], str]
    """Empty while usable frames arrive; otherwise the cause, in at most 36 characters."""
    contains: Callable[[float, float], bool]
    """Whether a latitude and longitude are inside the map."""
    on_gps: Callable[[GpsFix], None]
    on_imu: Callable[[ImuSample], None]
    on_height: Callable[[int, float], None]
    """Takes a stamp and the barometric height above the take-off point, in metres."""
    on_gimbal: Callable[[int, Array], None]
    """Takes a stamp and `R_body_from_camera`."""
    uses_simulated_time: bool = False
    """If set, the link's cycle and timeouts follow `get_time_ns` instead of the steady clock."""
