"""From a recording to a calibration: select frames, match them, fit, and judge each value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from agcosplace_ros.core import configuration, geo
from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.files import check_inputs_untouched, check_output_file
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import CALIBRATED_FOCAL_SIGMA, Lens
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import Frame, ImuSample
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference.engines import get_thread_count
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.replay.calibration import solver
from agcosplace_ros.replay.calibration.result import (
    Calibration,
    compute_extrinsic_angles,
    get_lens_path,
)
from agcosplace_ros.replay.calibration.solver import Observation, Solution, Trajectory
from agcosplace_ros.sources.recordings.recording import (
    RecordedFrame,
    Recording,
    RecordingOptions,
    open_recording,
)

MAX_FRAMES = 160
"""Bounds time and memory. More add little, since neighbouring frames share their errors."""
MIN_MATCHES = 2 * solver.JACKKNIFE_BLOCKS
COARSE_FOCAL_SIGMA, FINE_FOCAL_SIGMA = 0.15, 0.03
"""The focal prior of the first pass, on every third frame, and of the second, on all."""
MAX_GPS_DISTANCE_M = 100.0
"""A match further than this from GPS is false by the project's own measure."""
LEVEL_BIAS_DEG = 3.0
"""Assumed mean lean of a multirotor, which a flight with no attitude cannot reveal."""
# A value less certain than these is no better than an integrator's own estimate (assumed).
MAX_FOCAL_SIGMA, MAX_ANGLE_SIGMA_DEG, MAX_TIME_SIGMA_S = 0.04, 4.0, 0.1


@dataclass(frozen=True)
class _Flight:
    frames: list[Frame]
    """Preprocessed, with stamps from the first GPS sample."""
    image_size_px: tuple[int, int]
    trajectory: Trajectory


def calibrate(
    map_path: Path | str,
    recording: Path | str,
    output: Path | str | None = None,
    settings: Settings | None = None,
    recording_options: RecordingOptions | None = None,
    overwrite: bool = False,
) -> Calibration:
    """Return the camera's calibration. With `output`, write it as a parameter file too."""
    settings, recording = settings or Settings(), Path(recording).expanduser()
    output_path = Path(output).expanduser() if output else None
    if output_path:
        outputs = output_path, get_lens_path(output_path)
        inputs = recording, map_path, settings.camera.calibration
        check_inputs_untouched(outputs, [Path(path).expanduser() for path in inputs if path])
        for path in outputs:
            check_output_file(path, overwrite)
    localizer = Localizer.open(map_path, settings)
    with open_recording(recording, recording_options, settings.camera) as source:
        flight = _read_flight(source, localizer, recording)

    lens = flight.frames[0].lens
    assert lens is not None
    coarse_lens = replace(lens, focal_sigma=max(lens.focal_sigma, COARSE_FOCAL_SIGMA))
    step = max(min(3, len(flight.frames) // (3 * MIN_MATCHES)), 1)
    observations = _match_frames(localizer, flight, flight.frames[::step], coarse_lens)
    if len(observations) >= solver.JACKKNIFE_BLOCKS:
        coarse = solver.solve_calibration(observations, flight.trajectory)
        if coarse.sigmas[solver.LOG_FOCAL] < COARSE_FOCAL_SIGMA / 2:
            lens = _scale_lens(lens, coarse.log_focal, FINE_FOCAL_SIGMA)
    observations = _match_frames(localizer, flight, flight.frames, lens)
    if len(observations) < MIN_MATCHES:
        raise InputError(
            f"{recording}: {len(observations)} of {len(flight.frames)} frames matched the map near "
            f"GPS, and {MIN_MATCHES} are needed. Use a longer flight over textured, mapped ground."
        )
    solution = solver.solve_calibration(observations, flight.trajectory)
    calibration = _assess_solution(solution, flight, lens, len(observations), settings)
    if output_path:
        defaults = configuration.flatten_settings(type(settings)())
        given = configuration.flatten_settings(settings).items()
        calibration.write_files(output_path, {k: v for k, v in given if v != defaults[k]})
    return calibration


def _read_flight(recording: Recording, localizer: Localizer, path: Path) -> _Flight:
    samples, zone, camera = (
        dict(recording.gps.samples),
        localizer.map.zone,
        localizer.settings.camera,
    )
    if len(samples) < 2:
        raise InputError(f"{path}: has no GPS. Name its topic with --gps-topic, or its flight log.")
    stamps_ns = sorted(samples)
    tags = [samples[stamp_ns] for stamp_ns in stamps_ns]
    altitudes_m = np.array([tag.altitude_m for tag in tags], float)
    if np.isnan(altitudes_m).any():
        altitudes_m = np.array([tag.height_agl_m for tag in tags], float)
    points_m = [zone.to_utm(tag.latitude, tag.longitude) for tag in tags]

    frames: list[Frame] = []
    attitudes: dict[int, Array] = {}
    size_px, frame_count, step = (0, 0), 0, math.ceil((recording.frame_count or 1) / MAX_FRAMES)
    for event in recording.read_events():
        if isinstance(event, ImuSample) and event.R_enu_from_body is not None:
            attitudes[event.stamp_ns - stamps_ns[0]] = event.R_enu_from_body
        elif isinstance(event, RecordedFrame) and (frame := event.frame):
            frame_count += 1
            if frame_count % step or not recording.gps.interpolate_geotag(frame.stamp_ns):
                continue
            # The stated mounting may be wrong, so the tilt derived from it is dropped.
            bare = Frame(
                frame.image, frame.stamp_ns - stamps_ns[0], frame.lens, None, frame.height_m
            )
            try:
                frames.append(localizer.preprocess(bare))
            except FrameError:
                continue
            shape = frame.image.shape
            size_px = (frame.lens.width_px, frame.lens.height_px) if frame.lens else shape[1::-1]
    if not frames:
        raise InputError(f"{path}: has no readable frame while GPS is valid. Check the recording.")

    attitude = None
    if len(attitudes) > 1 and not camera.gimbal:
        convergence_deg = zone.compute_convergence_deg(tags[0].latitude, tags[0].longitude)
        R_map_from_enu, times_ns = geo.make_axis_rotation(2, convergence_deg), sorted(attitudes)
        rotations = Rotation.from_matrix([R_map_from_enu @ attitudes[t] for t in times_ns])
        attitude = Slerp(np.array(times_ns) / 1e9, rotations)
    trajectory = Trajectory(
        (np.array(stamps_ns) - stamps_ns[0]) / 1e9,
        np.column_stack([points_m, altitudes_m]),
        attitude,
        np.array([camera.x_m, camera.y_m, camera.z_m]),
    )
    # A zoom or a change of resolution is another camera; the commonest is calibrated.
    lenses = [frame.lens for frame in frames]
    lens = max(set(lenses), key=lenses.count)
    return _Flight([frame for frame in frames if frame.lens == lens], size_px, trajectory)


def _match_frames(
    localizer: Localizer, flight: _Flight, frames: Sequence[Frame], lens: Lens
) -> list[Observation]:
    """GPS only discards false matches afterwards; it never guides the search."""
    times_s, positions_m = flight.trajectory.gps_times_s, flight.trajectory.gps_positions_m
    matches = map_in_parallel(
        localizer.match_frame,
        [replace(frame, lens=lens) for frame in frames],
        get_thread_count(localizer.settings),
        "Matching",
    )
    observations = []
    for match in matches:
        if match.reason or (best := match.pose_candidates[0]).R_map_from_camera is None:
            continue
        time_s = match.stamp_ns / 1e9
        gps_m = positions_m[np.abs(times_s - time_s).argmin()]
        if math.dist(gps_m[:2], best.position_m[:2]) < MAX_GPS_DISTANCE_M:
            observations.append(Observation(time_s, best, lens.focal_sigma))
    return observations


def _scale_lens(lens: Lens, log_focal: float, focal_sigma: float) -> Lens:
    scale = math.exp(log_focal)
    return replace(
        lens, fx_px=lens.fx_px * scale, fy_px=lens.fy_px * scale, focal_sigma=focal_sigma
    )


def _assess_solution(
    solution: Solution, flight: _Flight, lens: Lens, match_count: int, settings: Settings
) -> Calibration:
    notes, camera = [], settings.camera
    focal_sigma = max(float(solution.sigmas[solver.LOG_FOCAL]), CALIBRATED_FOCAL_SIGMA)
    time_sigma_s = float(solution.sigmas[solver.TIME_OFFSET])
    roll_sigma_deg, pitch_sigma_deg, yaw_sigma_deg = np.degrees(solution.sigmas[solver.EXTRINSICS])
    tilt_sigma_deg = max(roll_sigma_deg, pitch_sigma_deg)
    R_body_from_camera = solution.R_body_from_camera
    if flight.trajectory.attitude is None:
        yaw_sigma_deg = math.inf
        heading_deg = geo.compute_camera_heading_deg(R_body_from_camera) - 90
        R_body_from_camera = (
            geo.make_axis_rotation(2, heading_deg - camera.yaw_deg) @ R_body_from_camera
        )
        if not camera.gimbal:
            tilt_sigma_deg = math.hypot(tilt_sigma_deg, LEVEL_BIAS_DEG)
            notes.append(
                "With no attitude, yaw is unknown, and pitch and roll take the body as level on "
                "average. Record an Imu with orientation or, for a gimbal, pass --camera-gimbal."
            )
    yaw_deg, pitch_deg, roll_deg = compute_extrinsic_angles(
        R_body_from_camera, tilt_sigma_deg
    ).tolist()
    has_focal, has_time = focal_sigma <= MAX_FOCAL_SIGMA, time_sigma_s <= MAX_TIME_SIGMA_S
    has_tilt = tilt_sigma_deg <= MAX_ANGLE_SIGMA_DEG
    # A nonzero roll near nadir is only meaningful together with its yaw.
    has_yaw = has_tilt and (yaw_sigma_deg <= MAX_ANGLE_SIGMA_DEG or abs(roll_deg) > 10)
    if not has_focal:
        notes.append("The focal length needs a climb of a third of the height, or banked turns.")
    if not has_tilt:
        notes.append("The tilt varied too much to be a mounting. Keep a gimbal at one angle.")
    if not has_time:
        notes.append("The time offset needs turns or changes of speed, and GPS at 5 Hz or more.")
    scaled = _scale_lens(lens, solution.log_focal, focal_sigma).resize_to(*flight.image_size_px)
    return Calibration(
        scaled if has_focal else None,
        yaw_deg if has_yaw else None,
        pitch_deg if has_tilt else None,
        roll_deg if has_tilt else None,
        float(yaw_sigma_deg),
        float(tilt_sigma_deg),
        solution.time_offset_s if has_time else None,
        time_sigma_s,
        (float(solution.map_offset_m[0]), float(solution.map_offset_m[1])),
        match_count,
        tuple(notes),
    )
