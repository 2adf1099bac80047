"""The simulated vehicles and their missions."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from pymavlink.dialects.v20 import ardupilotmega as mavlink

from agcosplace_ros.core.geo import apply_offset_m
from sitl.simulator import MissionItem

OVERRIDE_CHANNEL = 6
COMMON_PARAMETERS = {
    "SERIAL1_BAUD": 921,
    "SIM_WIND_SPD": 5,
    "SIM_WIND_DIR": 240,
    "LOG_BACKEND_TYPE": 0,
    "TERRAIN_ENABLE": 0,
    # Nonzero values mark the accelerometers as calibrated.
    **{f"INS_ACC{imu}OFFS_{axis}": 0.001 for imu in ("", 2) for axis in "XYZ"},
    **{f"INS_ACC{imu}SCAL_{axis}": 1.001 for imu in ("", 2) for axis in "XYZ"},
    **{
        f"COMPASS_OFS{compass}_{axis}": offset
        for compass in ("", 2, 3)
        for axis, offset in zip("XYZ", (5, 13, -18), strict=True)
    },
}


@dataclass(frozen=True)
class Vehicle:
    model: str
    auto_mode: int
    height_m: float
    corners_m: tuple[tuple[float, float], ...]
    """East and north of home, flown in a loop."""
    parameters: Mapping[str, float]

    def make_mission(
        self, home: tuple[float, float], leg_count: int, lands: bool
    ) -> list[MissionItem]:
        corners_m = itertools.islice(itertools.cycle(self.corners_m), leg_count)
        waypoint = mavlink.MAV_CMD_NAV_WAYPOINT
        final = mavlink.MAV_CMD_NAV_RETURN_TO_LAUNCH if lands else mavlink.MAV_CMD_NAV_LOITER_UNLIM
        return [
            (waypoint, 0, *home, 0),
            (mavlink.MAV_CMD_NAV_TAKEOFF, 20, *home, self.height_m),
            *((waypoint, 0, *apply_offset_m(home, *m), self.height_m) for m in corners_m),
            (final, 0, 0, 0, 0),
        ]


VEHICLES = {
    "copter": Vehicle(
        "quad",
        mavlink.COPTER_MODE_AUTO,
        60,
        ((110, 0), (110, 110), (0, 110), (0, 0)),
        {"FRAME_CLASS": 1, "FRAME_TYPE": 0, "AUTO_OPTIONS": 3, "WPNAV_SPEED_UP": 400}
        | {"MOT_THST_HOVER": 0.39},
    ),
    "plane": Vehicle(
        "plane",
        mavlink.PLANE_MODE_AUTO,
        70,
        ((-150, 150), (-150, -150), (150, -150), (150, 150)),
        {"ARSPD_USE": 1, "AIRSPEED_CRUISE": 18, "ROLL_LIMIT_DEG": 35, "WP_RADIUS": 50}
        | {"PTCH_LIM_MAX_DEG": 25, "INS_GYR_CAL": 0, "SERVO3_MIN": 1000, "SERVO3_MAX": 2000},
    ),
}
