"""Simulated flights over a raster, against a map of it blurred to 0.6 m a pixel and recoloured.

cruise   accuracy, velocity and time per frame, with healthy GPS
drift    the error at which the failover drops a GPS that drifts at 2 m/s
hole     the map lacks all the ground that the camera sees for 10 s
blind    3 s in cloud, then 25 s, which outlasts the track
jump     with no IMU, the aircraft is moved to a far part of the map
"""

import argparse
import json
import math
import sys
import time
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from degraded_map import build_degraded_map

from agcosplace_ros.core.geo import Array, compute_distance_m, make_axis_rotation
from agcosplace_ros.core.records import ImuSample, Result
from agcosplace_ros.integrity.status import GpsFix, Source
from agcosplace_ros.integrity.tracker import REPLAY_MATCH_LATENCY_S, Tracker
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.replay.options import GpsFault
from agcosplace_ros.replay.score import compute_accuracy
from agcosplace_ros.simulate.flight import Flight, TruePose
from agcosplace_ros.simulate.options import FlightOptions

SETTLE_S, HOLE_S, HOLE_MAP_MARGIN_M = 10, 10, 250
BLIND_S = ((10, 13), (20, 45))
RECOVERED_WITHIN_M = 5
NO_GPS_FAULT = GpsFault()
Figures = dict[str, Any]


@dataclass(frozen=True)
class FrameRecord:
    pose: TruePose
    result: Result
    source: Source
    duration_ms: float

    @property
    def error_m(self) -> float:
        if not (fix := self.result.fix):
            return math.nan
        return compute_distance_m(
            (self.pose.latitude, self.pose.longitude), (fix.latitude, fix.longitude)
        )


def run_flight(flight: Flight, map_path: Path, fault: GpsFault = NO_GPS_FAULT) -> list[FrameRecord]:
    records = []
    localizer = Localizer.open(map_path)
    with closing(Tracker(localizer, match_latency_s=REPLAY_MATCH_LATENCY_S)) as tracker:
        for event in flight.generate_events():
            if isinstance(event, ImuSample):
                tracker.process_imu(event)
                continue
            frame, pose = event
            truth = GpsFix(pose.stamp_ns, pose.latitude, pose.longitude, pose.height_agl_m)
            if gps := fault.apply_to(truth, pose.time_s):
                tracker.process_gps(gps)
            start_s = time.perf_counter()
            result = tracker.process(frame)
            duration_ms = 1000 * (time.perf_counter() - start_s)
            records.append(FrameRecord(pose, result, tracker.get_status().source, duration_ms))
    return records


def summarize_records(records: list[FrameRecord]) -> Figures:
    fixes = [record.result.fix for record in records]
    sigma_m = np.array([fix.sigma_m if fix else math.nan for fix in fixes])
    error_m = np.array([record.error_m for record in records])
    accuracy = compute_accuracy(error_m, sigma_m, np.ones(len(records), bool))
    squares = [
        np.sum((fix.velocity_enu_m_s - record.pose.velocity_enu_m_s) ** 2)
        for record, fix in zip(records, fixes, strict=True)
        if fix and fix.velocity_enu_m_s is not None
    ]
    return {name: value for name, value in accuracy.items() if "truth" not in name} | {
        "velocity_rms_m_s": math.sqrt(np.mean(squares)) if squares else None,
        "map_matches": sum(record.result.match is not None for record in records),
        "frames_off_gps": sum(record.source is not Source.GPS for record in records),
        "mean_ms": float(np.mean([record.duration_ms for record in records])),
    }


def compute_recovery_s(records: list[FrameRecord], since_s: float) -> float | None:
    """Return the time until a right fix that rests on a new map match."""
    has_matched = False
    for record in (record for record in records if record.pose.time_s >= since_s):
        has_matched |= record.result.match is not None
        if has_matched and record.error_m < RECOVERED_WITHIN_M:
            return record.pose.time_s - since_s
    return None


def compute_footprint_m(flight: Flight, pose: TruePose) -> Array:
    lens, zone = flight.lens, flight.camera.zone
    corners_px = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (lens.width_px, lens.height_px)
    to_grid = make_axis_rotation(2, zone.compute_convergence_deg(pose.latitude, pose.longitude))
    rays = np.column_stack([lens.unproject_pixels(corners_px), np.ones(4)])
    rays = rays @ (to_grid @ pose.R_enu_from_camera).T
    return (pose.east_m, pose.north_m) - rays[:, :2] / rays[:, 2:] * pose.height_agl_m


def measure_cruise(raster: Path, work_directory: Path, options: FlightOptions) -> Figures:
    map_path = build_degraded_map(raster, work_directory)
    return summarize_records(run_flight(Flight(raster, options), map_path))


def measure_drift(raster: Path, work_directory: Path, options: FlightOptions) -> Figures:
    fault = GpsFault(drift_at_s=2 * SETTLE_S)
    flight = Flight(raster, replace(options, duration_s=4 * SETTLE_S))
    records = run_flight(flight, build_degraded_map(raster, work_directory), fault)
    times_s = [record.pose.time_s for record in records if record.source is Source.VISION]
    return {"drift_at_handover_m": fault.compute_drift_m(times_s[0]) if times_s else None}


def measure_hole(raster: Path, work_directory: Path, options: FlightOptions) -> Figures:
    """Its map holds only the ground around this flight, to spare a second long build."""
    start_s = 2 * SETTLE_S
    flight = Flight(raster, replace(options, duration_s=2 * start_s + HOLE_S))
    poses = [flight.compute_pose(at_s) for at_s in np.arange(0, flight.options.duration_s, 0.25)]
    holes_m = [compute_footprint_m(flight, p) for p in poses if 0 <= p.time_s - start_s <= HOLE_S]
    path_m = np.array([(pose.east_m, pose.north_m) for pose in poses])
    west, south = (path_m.min(axis=0) - HOLE_MAP_MARGIN_M).tolist()
    east, north = (path_m.max(axis=0) + HOLE_MAP_MARGIN_M).tolist()
    map_path = build_degraded_map(raster, work_directory, (west, south, east, north), holes_m)
    records = run_flight(flight, map_path)
    over_hole = [record for record in records if 0 <= record.pose.time_s - start_s <= HOLE_S]
    return {
        "whole_flight": summarize_records(records),
        "over_the_hole": summarize_records(over_hole),
    }


def measure_blind(raster: Path, work_directory: Path, options: FlightOptions) -> Figures:
    flight = Flight(raster, replace(options, duration_s=BLIND_S[-1][1] + SETTLE_S), BLIND_S)
    records = run_flight(flight, build_degraded_map(raster, work_directory))
    times_s = {f"after_{end - start}_s": compute_recovery_s(records, end) for start, end in BLIND_S}
    return summarize_records(records) | {"recovery_s": times_s}


def measure_jump(raster: Path, work_directory: Path, options: FlightOptions) -> Figures:
    options = replace(options, duration_s=2 * SETTLE_S, imu_rate_hz=0)
    flight = Flight(raster, options, jump_at_s=SETTLE_S)
    records = run_flight(flight, build_degraded_map(raster, work_directory))
    ends_m = [(p.east_m, p.north_m) for p in map(flight.compute_pose, (SETTLE_S - 1e-3, SETTLE_S))]
    recovery_s = compute_recovery_s(records, SETTLE_S)
    return summarize_records(records) | {"jump_m": math.dist(*ends_m), "recovery_s": recovery_s}


SCENARIOS = {
    "cruise": measure_cruise,
    "drift": measure_drift,
    "hole": measure_hole,
    "blind": measure_blind,
    "jump": measure_jump,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("raster", type=Path)
    add("work_directory", type=Path, help="Degraded rasters and maps are kept here and reused.")
    add("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    add("--duration-s", type=float, default=300, help="Of the cruise. (default: 300)")
    add("--rate-hz", type=float, default=30, help="(default: 30)")
    add("--imu-rate-hz", type=float, default=200, help="0 flies with no IMU. (default: 200)")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    options = FlightOptions(
        args.duration_s,
        args.rate_hz,
        attitude_noise_deg=1,
        height_noise_m=2,
        seed=args.seed,
        imu_rate_hz=args.imu_rate_hz,
    )
    with redirect_stdout(sys.stderr):
        results = {
            name: SCENARIOS[name](args.raster, args.work_directory, options) for name in args.only
        }
    text = json.dumps({"simulated": vars(options)} | results)
    print(json.dumps(json.loads(text, parse_float=lambda x: round(float(x), 3)), indent=2))


if __name__ == "__main__":
    main()
