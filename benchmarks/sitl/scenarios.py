"""The faults that are flown, and their goals. Times are seconds since the end of the climb."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from agcosplace_ros.core.geo import EARTH_RADIUS_M
from sitl.companion import View

FAULT_S = 12
LOSS_PERIOD_S, LOSS_COUNT = 10, 16
"""Each loss lasts 3 s, which leaves GPS time to be checked and used again."""
Parameters = dict[str, float]


@dataclass(frozen=True)
class Scenario:
    get_parameters: Callable[[float], Parameters] = lambda _: {}
    """The simulator's fault parameters at a time."""
    get_view: Callable[[float], View] = lambda _: View.GROUND
    get_switch_pwm_us: Callable[[float], int] = lambda _: 1000
    leg_count: int = 4
    kill_node_s: float = math.inf
    starts_without_gps: bool = False
    max_error_m: float = 5
    """Of the autopilot's estimate, throughout."""
    max_final_error_m: float = 5
    max_step_m: float = math.inf
    max_landing_error_m: float | None = None
    """If set, the mission ends with a return and a landing."""
    may_exclude_gps: bool = True
    expects_failsafe: bool = False


def make_glitch(north_m: float) -> Parameters:
    return {"SIM_GPS_GLITCH_X": math.degrees(north_m / EARTH_RADIUS_M)}


def lose_gps(time_s: float) -> Parameters:
    return {"SIM_GPS_DISABLE": time_s >= FAULT_S}


def lose_gps_repeatedly(time_s: float) -> Parameters:
    loss_index, phase_s = divmod(time_s - FAULT_S, LOSS_PERIOD_S)
    return {"SIM_GPS_DISABLE": 0 <= loss_index < LOSS_COUNT and phase_s < 3}


def return_gps_wrong(time_s: float) -> Parameters:
    return {"SIM_GPS_DISABLE": 0 <= time_s - FAULT_S < 8} | make_glitch(
        100 * (time_s > FAULT_S + 4)
    )


def spoof_gps(time_s: float) -> Parameters:
    return make_glitch(max(time_s - FAULT_S, 0))


def make_view_schedule(view: View, start_s: float, duration_s: float) -> Callable[[float], View]:
    return lambda time_s: view if 0 <= time_s - start_s < duration_s else View.GROUND


UNCHANGED = {"max_error_m": 1.5, "may_exclude_gps": False}
SCENARIOS = {
    "lost": Scenario(lose_gps),
    "unplugged": Scenario(lambda time_s: {"SIM_GPS_BYTELOSS": 100 * (time_s >= FAULT_S)}),
    "jammed": Scenario(lambda time_s: {"SIM_GPS_JAM": time_s >= FAULT_S}),
    "back_wrong": Scenario(return_gps_wrong),
    "16_losses": Scenario(lose_gps_repeatedly, leg_count=14, max_step_m=2),
    "spoofed": Scenario(spoof_gps, max_error_m=15),
    "blind": Scenario(
        lose_gps, make_view_schedule(View.BLIND, FAULT_S + 8, 10), max_error_m=math.inf
    ),
    "landing": Scenario(lose_gps, leg_count=2, max_landing_error_m=3),
    "no_gps": Scenario(
        leg_count=2, starts_without_gps=True, max_error_m=math.inf, max_landing_error_m=3
    ),
    "fog": Scenario(get_view=make_view_schedule(View.FOG, FAULT_S, 20), **UNCHANGED),
    "look_alike": Scenario(get_view=make_view_schedule(View.LOOK_ALIKE, FAULT_S, 12), **UNCHANGED),
    "killed": Scenario(kill_node_s=FAULT_S, leg_count=2, **UNCHANGED),
    # The pilot selects vision and the node dies: the autopilot must return to GPS by itself.
    "killed_on_vision": Scenario(
        get_switch_pwm_us=lambda time_s: 2000 if time_s >= FAULT_S else 1000,
        kill_node_s=FAULT_S + 8,
        max_final_error_m=1.5,
    ),
    # With no vision left, the EKF failsafe is right, and following the spoofer is not.
    "spoofed_blind": Scenario(
        lambda time_s: make_glitch(200 * (time_s >= FAULT_S)),
        make_view_schedule(View.BLIND, FAULT_S + 6, math.inf),
        max_error_m=100,
        max_final_error_m=100,
        expects_failsafe=True,
    ),
}
