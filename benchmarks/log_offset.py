"""How well the offset between a video and a flight log is found from their motion. Simulated.

Each video is 40 s of a 4-minute flight. Its log has a radio link's 4 Hz, attitude errors, and GPS
that wanders and lags by 0.15 s. Each video is also tried against every other flight's log, where
any answer is wrong.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.records import Frame
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.landscape import write_landscape
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.sources.recordings.flight_logs.image_motion import measure_image_motion
from agcosplace_ros.sources.recordings.flight_logs.log import (
    FlightLog,
    convert_euler_angles,
    make_empty_rows,
)
from agcosplace_ros.sources.recordings.flight_logs.time_offset import estimate_time_offset_s
from agcosplace_ros.sources.recordings.frame_source import EncodedFrame

FLIGHT_S, GPS_LAG_S, LOG_PERIOD_S = 240, 0.15, 0.25
CASES = {
    "video, fixed camera": (CameraSettings(), 0.25, 40),
    "video, level gimbal": (CameraSettings(gimbal=True), 0.25, 40),
    "photos 2 s apart, timed to 1 s": (CameraSettings(), 2.13, 100),
}
"""The camera, the interval between frames, and the duration."""


def make_log(flight: Flight, rng: np.random.Generator) -> FlightLog:
    rows, gps_error_deg = make_empty_rows(), np.zeros(2)
    for time_s in np.arange(0, FLIGHT_S, LOG_PERIOD_S).tolist():
        pose, lagged = flight.compute_pose(time_s), flight.compute_pose(max(time_s - GPS_LAG_S, 0))
        gps_error_deg = 0.99 * gps_error_deg + rng.normal(0, 1e-6, 2)
        position = gps_error_deg + (lagged.latitude, lagged.longitude)
        angles_deg = rng.normal((pose.roll_deg, pose.pitch_deg, pose.heading_deg), 0.1) + (1, -1, 4)
        rows["gps"].append((time_s, *position, pose.height_agl_m, np.nan))
        rows["attitude"].append((time_s, *convert_euler_angles(*np.radians(angles_deg))))
        rows["height"].append((time_s, pose.height_agl_m - 15))
    return FlightLog.from_tables(rows, [])


def render_frame(flight: Flight, camera: CameraSettings, time_s: float) -> Frame:
    """The frame has no lens, as that of a plain video."""
    pose = flight.compute_pose(time_s)
    level = geo.make_enu_from_camera(pose.heading_deg, -90, 0)
    attitude = level if camera.gimbal else pose.R_enu_from_camera
    return Frame(flight.camera.render_image(pose.east_m, pose.north_m, pose.height_agl_m, attitude))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flights", type=int, default=6)
    seeds, rng = range(parser.parse_args().flights), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        landscape = write_landscape(Path(directory, "landscape.tif"), size_m=600, pixel_m=0.5)
        options = partial(FlightOptions, FLIGHT_S, width_px=320, height_px=240)
        flights = [Flight(landscape, options(seed=seed)) for seed in seeds]
        logs = [make_log(flight, rng) for flight in flights]
        for name, (camera, interval_s, duration_s) in CASES.items():
            errors_s, wrong_count = [], 0
            for flight, own_log in zip(flights, logs, strict=True):
                start_s = rng.uniform(0, FLIGHT_S - duration_s - 1)
                times_s = np.arange(0, duration_s, interval_s)
                stamps_s = np.round(times_s) if interval_s > 1 else times_s
                frames = [
                    EncodedFrame("", round(stamp_s * 1e9), partial(render_frame, flight, camera, t))
                    for stamp_s, t in zip(stamps_s, start_s + times_s, strict=True)
                ]
                motions = list(measure_image_motion(frames))
                for log in logs:
                    offset_s = estimate_time_offset_s(motions, 0, log, camera)
                    if offset_s is not None and log is own_log:
                        errors_s.append(abs(offset_s - start_s))
                    wrong_count += offset_s is not None and log is not own_log
            print(
                f"{name}: {len(errors_s)} of {len(flights)} found, at most "
                f"{max(errors_s, default=np.nan):.2f} s off; {wrong_count} of "
                f"{len(flights) * (len(flights) - 1)} other logs accepted",
                flush=True,
            )


if __name__ == "__main__":
    main()
