"""A flight's height above the ground, and its division into climb, cruise and landing."""

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay.score import Summary, compute_median, drop_nan, score_frame_log

GROUND_SAMPLE_COUNT = 30
"""Fixes under which the ground is looked up. A photo map reads a view's landmarks for each."""
MAX_START_FRACTION = 1 / 3
"""A flight that begins or ends below this fraction of its top height takes off or lands."""
CRUISE_FRACTION = 0.5
"""Cruise is from the first to the last frame at this fraction of the top height. A map matches
down to about half of the height that it was built for."""


AIRBORNE_HEIGHT_M = 10.0
"""Assumed to exceed the drift of a barometer or a GPS altitude while the aircraft waits."""


def compute_heights_m(log: Array, site_map: Map) -> Array:
    """Return each frame's height: the sensor's, else from the GPS altitude, else from its fix."""
    if np.isfinite(log["sensor_height_m"]).mean() > 0.5:
        # A sensor's height is dropped at or below the take-off point, so the ends are extended.
        known = np.flatnonzero(np.isfinite(log["sensor_height_m"]))
        return log["sensor_height_m"][np.clip(np.arange(len(log)), known[0], known[-1])]
    fixed = np.flatnonzero(np.isfinite(log["altitude_m"]))
    sampled = log[fixed[:: len(fixed) // GROUND_SAMPLE_COUNT + 1]]
    points_m = np.column_stack([sampled["east_m"], sampled["north_m"]])
    grounds_m = np.array([_estimate_ground_altitude_m(site_map, point_m) for point_m in points_m])
    # The GPS altitude may have any datum, so the fixes tie it to the ground.
    datum_m = compute_median(
        drop_nan(sampled["true_altitude_m"] - sampled["altitude_m"] + grounds_m)
    )
    if datum_m is not None:
        return log["true_altitude_m"] - datum_m
    ground_m = compute_median(drop_nan(grounds_m))
    return log["altitude_m"] - (np.nan if ground_m is None else ground_m)


def _estimate_ground_altitude_m(site_map: Map, point_m: Array) -> float:
    if site_map.terrain.has_dem or not site_map.photos:
        return float(site_map.terrain.sample_altitudes_m(point_m[None])[0])
    for view in site_map.photos.find_nearest_views(point_m, 1):
        landmarks = site_map.photos.read_features(view)[1]
        if (offset_m := compute_median(drop_nan(landmarks.offsets_m[:, 2]))) is not None:
            return float(landmarks.camera_m[2] + offset_m)
    return np.nan


def score_phases(log: Array, heights_m: Array) -> dict[str, Summary]:
    """Return the metrics of `cruise`, and of `climb` and `landing` if the flight has them."""
    start, end, known_m = 0, len(log), drop_nan(heights_m)
    # The 99th percentile ignores a glitch in the altitude.
    if len(known_m) and (top_m := float(np.percentile(known_m, 99))) > 0:
        is_high = np.flatnonzero(heights_m >= CRUISE_FRACTION * top_m)
        if known_m[0] < MAX_START_FRACTION * top_m:
            start = int(is_high[0])
        if known_m[-1] < MAX_START_FRACTION * top_m:
            end = int(is_high[-1]) + 1
    slices = {"climb": slice(0, start), "cruise": slice(start, end), "landing": slice(end, None)}
    return {
        name: _score_phase(log[frames], heights_m[frames])
        for name, frames in slices.items()
        if len(log[frames])
    }


def _score_phase(log: Array, heights_m: Array) -> Summary:
    fixed_heights_m = drop_nan(heights_m[np.isfinite(log["sigma_m"])])
    metrics = score_frame_log(log)
    del metrics["latency_ms"]
    airborne_count = int(((heights_m > AIRBORNE_HEIGHT_M) & np.isnan(log["sigma_m"])).sum())
    return metrics | {
        "start_s": float(log["time_s"][0]),
        "end_s": float(log["time_s"][-1]),
        "lowest_fix_m": float(fixed_heights_m.min()) if len(fixed_heights_m) else None,
        "airborne_without_fix_s": airborne_count * metrics["frame_interval_s"],
        "autopilot_fixed": 100 * float((log["is_sent"] == 1).mean()),
    }
