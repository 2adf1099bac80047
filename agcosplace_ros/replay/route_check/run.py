"""Rendering and locating frames along a planned route."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import check_inputs_untouched, check_output_file, write_atomically
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import CALIBRATED_FOCAL_SIGMA, Lens
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import Frame, Reason
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference.engines import get_thread_count
from agcosplace_ros.localize.candidates import SearchRegion
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.replay.route_check.assessment import Prediction, Quality, assess_route
from agcosplace_ros.replay.route_check.options import RouteCheckOptions
from agcosplace_ros.replay.route_check.page import render_page
from agcosplace_ros.replay.route_check.rendering import render_view
from agcosplace_ros.sources.photos.calibration import read_calibration
from agcosplace_ros.sources.routes.reader import read_route
from agcosplace_ros.sources.routes.route import Route, RouteSamples, sample_route

PAGE_FILE, SUMMARY_FILE = "check.html", "check.json"
FRAME_WIDTH_PX = 480
STEP_HEIGHTS, MIN_STEP_M = 0.35, 10.0
"""About a third of a typical frame's footprint."""
MAX_SAMPLES = 20_000
"""About an hour of matching on two cores."""
DEFAULT_SPEED_M_S = 10.0
MIN_HEIGHT_M = 2.0
MIN_MAPPED_FRACTION = 0.3
TRACK_SIGMA_M = 5.0
"""Assumed uncertainty of a track, for the search that follows a failed global one."""
MAX_ERROR_M, MAX_ERROR_SIGMAS = 10.0, 3.0
"""A match beyond both is at another location."""


def check_route(
    map_path: Path | str | None,
    route: Path | str,
    output_directory: Path | str | None = None,
    settings: Settings | None = None,
    options: RouteCheckOptions | None = None,
    autopilot: AutopilotSettings | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Return what check.json holds. With `output_directory`, write it and check.html there."""
    settings, options = settings or Settings(), options or RouteCheckOptions()
    planned, localizer = read_route(route), Localizer.open(map_path, settings)
    site, directory = localizer.map, Path(output_directory or "").expanduser()
    if output_directory:
        outputs = directory / PAGE_FILE, directory / SUMMARY_FILE
        check_inputs_untouched(outputs, [Path(route).expanduser()])
        if directory.resolve().is_relative_to(site.path.resolve()):
            raise InputError(f"{directory}: is inside the map. Choose another directory with -o.")
        directory.mkdir(parents=True, exist_ok=True)
        for path in outputs:
            check_output_file(path, overwrite)

    samples = _sample_flight(planned, localizer, options)
    predictor = _Predictor(
        localizer, _make_lens(settings, options), (autopilot or AutopilotSettings()).max_sigma_m
    )
    poses = np.column_stack([samples.points_m, samples.heights_agl_m, samples.grid_headings_deg])
    # Laps of a loop repeat their poses exactly.
    distinct, inverse = np.unique(poses.round(1), axis=0, return_inverse=True)
    if len(distinct) > MAX_SAMPLES:
        raise InputError(
            f"{route}: needs {len(distinct):,} frames, over the limit of {MAX_SAMPLES:,}. "
            "Raise --step-m, or split the route."
        )
    distinct_predictions = list(
        map_in_parallel(
            predictor.predict_fix, distinct.tolist(), get_thread_count(settings), "Checking"
        )
    )
    predictions = [distinct_predictions[index] for index in inverse.ravel()]

    speed_m_s = options.speed_m_s or planned.speed_m_s or DEFAULT_SPEED_M_S
    summary = {"route": planned.name, "map": site.path.resolve().name} | assess_route(
        predictions,
        samples.points_m,
        samples.distances_m,
        site.zone,
        speed_m_s,
        settings.tracking.max_coast_s,
    )
    sigmas_m = [each.sigma_m for each in predictions if each.sigma_m is not None]
    summary["median_sigma_m"] = round(float(np.median(sigmas_m)), 1) if sigmas_m else None
    summary["heights_agl_m"] = np.percentile(samples.heights_agl_m, [0, 100]).round(1).tolist()
    summary["frames"] = len(distinct)
    if output_directory:
        page = render_page(summary, samples.points_m, predictions, site)
        write_atomically(directory / PAGE_FILE, page.encode(errors="backslashreplace"))
        write_atomically(directory / SUMMARY_FILE, json.dumps(summary, indent=2).encode())
    return summary


def _sample_flight(route: Route, localizer: Localizer, options: RouteCheckOptions) -> RouteSamples:
    site = localizer.map

    def sample_terrain(points_m: Array) -> Array:
        altitudes_m = site.terrain.sample_altitudes_m(points_m)
        return np.where(site.terrain.is_mapped(points_m), altitudes_m, np.nan)

    def sample_at(step_m: float) -> RouteSamples:
        samples = sample_route(route, site.zone, step_m, sample_terrain)
        if options.height_m:
            return replace(samples, heights_agl_m=np.full(len(samples.points_m), options.height_m))
        return samples

    first = route.waypoints[0]
    map_centre = site.zone.to_latlon(*site.origin_utm_m[:2])
    distance_m = geo.compute_distance_m(map_centre, (first.latitude, first.longitude))
    if distance_m > 1e6:
        raise InputError(
            f"{route.name}: starts {distance_m / 1000:,.0f} km from the map {site.path}. "
            "Check that they belong together."
        )
    heights_m = sample_at(100.0).heights_agl_m
    if np.isnan(heights_m).any() or np.median(heights_m) < MIN_HEIGHT_M:
        raise InputError(
            f"{route.name}: states no height above the ground that can be used. Give --height-m "
            "or, for altitudes above sea level, build the map with --dem."
        )
    return sample_at(options.step_m or max(STEP_HEIGHTS * float(np.median(heights_m)), MIN_STEP_M))


def _make_lens(settings: Settings, options: RouteCheckOptions) -> Lens:
    if settings.camera.calibration:
        lens = read_calibration(Path(settings.camera.calibration).expanduser())
        return lens.resize_to(
            FRAME_WIDTH_PX, round(FRAME_WIDTH_PX * lens.height_px / lens.width_px)
        )
    focal_px = FRAME_WIDTH_PX / 2 / math.tan(math.radians(options.field_of_view_deg / 2))
    return Lens.from_focal_length(
        FRAME_WIDTH_PX, FRAME_WIDTH_PX * 3 // 4, focal_px, CALIBRATED_FOCAL_SIGMA
    )


@dataclass(frozen=True)
class _Predictor:
    localizer: Localizer
    lens: Lens
    autopilot_max_sigma_m: float

    def predict_fix(self, pose: list[float]) -> Prediction:
        east_m, north_m, height_agl_m, grid_heading_deg = pose
        if height_agl_m < MIN_HEIGHT_M:
            return Prediction(Quality.ABSENT, "the route is in the terrain")
        localizer, camera = self.localizer, self.localizer.settings.camera
        ground_m = localizer.map.terrain.sample_altitudes_m(np.array([[east_m, north_m]]))[0]
        position_m = np.array([east_m, north_m, ground_m + height_agl_m])
        rotation = geo.make_enu_from_body(grid_heading_deg, 0, 0) @ geo.make_body_from_camera(
            camera.yaw_deg, camera.pitch_deg, camera.roll_deg
        )
        image, mapped_fraction = render_view(
            localizer.map, self.lens, position_m, rotation, height_agl_m
        )
        if mapped_fraction < MIN_MAPPED_FRACTION:
            return Prediction(Quality.ABSENT, "the map has no imagery")
        frame = localizer.preprocess(Frame(image, 0, self.lens, -rotation[2], height_agl_m))
        result = localizer.make_result(frame, match := localizer.match_frame(frame))
        if fix := result.fix:
            error_m = math.dist((fix.east_m, fix.north_m), (east_m, north_m))
            if error_m > max(MAX_ERROR_M, MAX_ERROR_SIGMAS * fix.sigma_m):
                return Prediction(Quality.AMBIGUOUS, "it matches other ground")
            if fix.sigma_m > self.autopilot_max_sigma_m:
                return Prediction(
                    Quality.ABSENT, "sigma is over autopilot.max_sigma_m", fix.sigma_m
                )
            return Prediction(Quality.GOOD, "", fix.sigma_m)
        if result.reason is Reason.TOO_UNCERTAIN:
            return Prediction(Quality.ABSENT, "sigma is over max_sigma_m")
        if result.reason is not Reason.AMBIGUOUS:
            # A photo map has no terrain, so the altitude that a full pose needs is unknown.
            region = SearchRegion(
                position_m, TRACK_SIGMA_M, rotation if localizer.map.ortho else None
            )
            match = localizer.match_frame(frame, [region])
        if match.reason is Reason.AMBIGUOUS or any(c.is_aliased for c in match.pose_candidates):
            return Prediction(Quality.AMBIGUOUS, "the ground repeats")
        if match.reason is None:
            return Prediction(Quality.WEAK, "it matches only near a known track")
        return Prediction(Quality.ABSENT, "too little texture at this height")
