"""Fly the real node closed-loop with an ArduPilot SITL binary, through GPS and camera faults.

    python benchmarks/autopilot.py PATH/TO/arducopter [SCENARIO...] [--runs 3]

Frames are rendered from the simulator's true pose. The simulator is paused while the node handles
each frame, so the result does not depend on the machine's load. Exits 1 if a goal is missed.
The scenarios use the SIM_GPS_* parameter names of ArduPilot 4.6.
"""

import argparse
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pymavlink.dialects.v20 import ardupilotmega as mavlink
from sitl.companion import Camera, Companion, start_companion
from sitl.scenarios import SCENARIOS, Scenario
from sitl.simulator import SPEEDUP, Simulator, start_simulator
from sitl.vehicles import COMMON_PARAMETERS, OVERRIDE_CHANNEL, VEHICLES, Vehicle

from agcosplace_ros.autopilot.firmware.ardupilot import HOLD_SCRIPT, list_ardupilot_requirements
from agcosplace_ros.core.geo import compute_distance_m, compute_offset_m
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.ros.tools.harness import isolate_dds
from agcosplace_ros.simulate.landscape import DEFAULT_CENTRE as HOME
from agcosplace_ros.simulate.landscape import write_landscape

CONFIG = Path(__file__).resolve().parents[1] / "config"
HOME_ALTITUDE_M = 100.0
LANDSCAPE_SIDE_M = 600
STEP_S = 0.1
BOOT_S, BOOT_SPEEDUP = 35, 10
"""The EKF starts to use GPS about then. The node is not stepped earlier, to save time."""
ARMING_TIMEOUT_S, FLIGHT_TIMEOUT_S = 90, 300


@dataclass
class FlightRecord:
    armed_s: float = math.inf
    is_finished: bool = False
    has_failsafe: bool = False
    has_excluded_gps: bool = False


def fly_mission(
    simulator: Simulator, companion: Companion, camera: Camera, vehicle: Vehicle, scenario: Scenario
) -> FlightRecord:
    lands = scenario.max_landing_error_m is not None
    mission = vehicle.make_mission(HOME, scenario.leg_count, lands)
    simulator.advance_time(STEP_S)
    simulator.set_parameters({"SIM_SPEEDUP": BOOT_SPEEDUP})
    simulator.advance_time(10 if scenario.starts_without_gps else BOOT_S)
    simulator.set_parameters({"SIM_SPEEDUP": SPEEDUP})
    simulator.upload_mission(mission)
    record, cruise_s, commanded_s, to_autopilot = FlightRecord(), math.inf, 0.0, b""
    while not (record.is_finished or record.has_failsafe):
        to_companion = simulator.advance_time(STEP_S, to_autopilot)
        now_s, _, truth = simulator.states[-1]
        if now_s > (
            record.armed_s + FLIGHT_TIMEOUT_S if record.armed_s < math.inf else ARMING_TIMEOUT_S
        ):
            break
        item = simulator.latest["MISSION_CURRENT"].seq
        if simulator.is_armed:
            record.armed_s = min(record.armed_s, now_s)
            cruise_s = min(cruise_s, now_s) if item > 1 else cruise_s
            record.has_failsafe = simulator.latest["HEARTBEAT"].custom_mode != vehicle.auto_mode
            record.is_finished = item == len(mission) - 1 and not lands
        elif record.armed_s < math.inf:
            record.is_finished = True
        elif now_s - commanded_s > 2:
            commanded_s = now_s
            simulator.send_command(mavlink.MAV_CMD_DO_SET_MODE, 1, vehicle.auto_mode)
            if simulator.latest["HEARTBEAT"].custom_mode == vehicle.auto_mode:
                simulator.send_command(mavlink.MAV_CMD_COMPONENT_ARM_DISARM, 1)
        time_s = max(now_s - cruise_s, -1)
        simulator.set_parameters(scenario.get_parameters(time_s))
        simulator.set_rc_channel(OVERRIDE_CHANNEL, scenario.get_switch_pwm_us(time_s))
        if time_s >= scenario.kill_node_s:
            companion.kill_node()
        if vision := simulator.latest.get("GPS2_RAW"):
            record.has_excluded_gps |= vision.fix_type > mavlink.GPS_FIX_TYPE_3D_FIX
        render_frame = partial(camera.render_frame, now_s, truth, scenario.get_view(time_s))
        to_autopilot = companion.run_step(now_s, render_frame, to_companion)
    return record


def score_flight(
    simulator: Simulator, record: FlightRecord, scenario: Scenario
) -> tuple[list[float], list[str]]:
    """Return the largest error, final error, largest step and landing error, and missed goals."""
    if record.armed_s == math.inf:
        return [math.nan] * 4, ["arming"]
    states = [state for state in simulator.states if state[0] >= record.armed_s]
    truths = [(truth.lat_int / 1e7, truth.lon_int / 1e7) for _, _, truth in states]
    estimates = [(estimate.lat / 1e7, estimate.lon / 1e7) for _, estimate, _ in states]
    errors_m = np.array(list(map(compute_offset_m, truths, estimates)))
    distances_m = np.linalg.norm(errors_m, axis=1)
    step_m = np.linalg.norm(np.diff(errors_m, axis=0), axis=1).max()
    landing_limit_m = scenario.max_landing_error_m
    landing_m = math.nan if landing_limit_m is None else compute_distance_m(HOME, truths[-1])
    has_failsafe = record.has_failsafe or any(
        text.startswith(("EKF variance", "EKF Failsafe")) for _, text in simulator.texts
    )
    goals = {
        "mission": record.is_finished or scenario.expects_failsafe,
        "failsafe": scenario.expects_failsafe or not has_failsafe,
        "error": distances_m.max() <= scenario.max_error_m,
        "final error": distances_m[-1] <= scenario.max_final_error_m,
        "step": step_m <= scenario.max_step_m,
        "landing": landing_limit_m is None or landing_m <= landing_limit_m,
        "GPS kept": scenario.may_exclude_gps or not record.has_excluded_gps,
    }
    figures = [distances_m.max(), distances_m[-1], step_m, landing_m]
    return figures, [name for name, is_met in goals.items() if not is_met]


def run_scenario(
    args: argparse.Namespace, scenario: Scenario, seed: int, directory: Path
) -> tuple[list[float], list[str]]:
    vehicle = VEHICLES[args.vehicle]
    requirements = list_ardupilot_requirements((4, 6), scenario.starts_without_gps)
    parameters = {**COMMON_PARAMETERS, **vehicle.parameters}
    parameters |= {requirement.name: requirement.value for requirement in requirements}
    parameters["SIM_GPS_DISABLE"] = int(scenario.starts_without_gps)
    parameters["SIM_WIND_DIR"] += 120 * seed
    parameters |= dict(assignment.split("=") for assignment in args.set)
    settings = {"map": args.site / "map", "autopilot.override_channel": OVERRIDE_CHANNEL}
    if scenario.starts_without_gps:
        values = zip(("latitude", "longitude", "sigma_m"), (*HOME, 1.0), strict=True)
        settings |= {f"initial_position.{name}": value for name, value in values}
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "scripts").mkdir(parents=True)
    shutil.copy(CONFIG / HOLD_SCRIPT, directory / "scripts")
    camera = Camera(args.site / "landscape.tif", HOME_ALTITUDE_M, seed)
    home = (*HOME, HOME_ALTITUDE_M)
    with (
        start_companion(settings) as companion,
        start_simulator(args.sitl, vehicle.model, home, parameters, directory) as simulator,
    ):
        try:
            record = fly_mission(simulator, companion, camera, vehicle, scenario)
        finally:
            lines = (f"{time_s:6.1f} {text}\n" for time_s, text in simulator.texts)
            (directory / "messages.txt").write_text("".join(lines))
            rows = (
                (time_s, estimate.lat, estimate.lon, truth.lat_int, truth.lon_int, truth.alt)
                for time_s, estimate, truth in simulator.states
            )
            header = "time_s,latitude_e7,longitude_e7,true_latitude_e7,true_longitude_e7,altitude_m"
            np.savetxt(directory / "track.csv", list(rows), "%.2f", ",", header=header, comments="")
            (directory / "node.log").write_text(companion.harness.node.log)
    return score_flight(simulator, record, scenario)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("sitl", type=Path, help="an arducopter or arduplane binary built for SITL")
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"default: {' '.join(SCENARIOS)}")
    add("--vehicle", choices=VEHICLES, default="copter")
    add("--runs", type=int, default=3, help="each has another wind direction and image noise")
    add("--first-seed", type=int, default=0)
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="an autopilot parameter")
    add("--site", type=Path, metavar="DIR", help="keeps the generated map, and each flight's logs")
    args = parser.parse_args()
    if not args.sitl.is_file():
        parser.error(f"{args.sitl}: no such file")
    if unknown := set(args.scenarios) - SCENARIOS.keys():
        parser.error(f"unknown scenarios: {' '.join(sorted(unknown))}")
    return args


def main() -> int:
    args, has_missed = parse_arguments(), False
    isolate_dds()
    with tempfile.TemporaryDirectory() as temporary:
        args.site = args.site or Path(temporary)
        if not (args.site / "map").is_dir():
            args.site.mkdir(parents=True, exist_ok=True)
            landscape = write_landscape(args.site / "landscape.tif", LANDSCAPE_SIDE_M)
            build_map([landscape], args.site / "map")
        print("scenario           seed  worst m  final m   step m landed m  missed")
        for name in args.scenarios or SCENARIOS:
            for seed in range(args.first_seed, args.first_seed + args.runs):
                directory = args.site / "flights" / f"{args.vehicle}-{name}-{seed}"
                figures, missed = run_scenario(args, SCENARIOS[name], seed, directory)
                columns = "".join(f"{'':9}" if math.isnan(x) else f"{x:9.1f}" for x in figures)
                print(f"{name:18}{seed:5}{columns}  {', '.join(missed)}", flush=True)
                has_missed |= bool(missed)
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
