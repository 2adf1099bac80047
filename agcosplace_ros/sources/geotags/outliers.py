"""Detection of invalid and isolated geotags."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from agcosplace_ros.core.geo import EARTH_RADIUS_M, UTM_LATITUDES_DEG
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.recordings.gps_track import is_valid_position

MIN_ISOLATION_M = 1000.0
"""Assumed to exceed any gap between neighbouring photos of one drone survey."""
ISOLATION_IN_SPACINGS = 10
"""Raises that limit for a sparse survey, in median neighbour distances. Assumed."""
MAX_OUTLIER_GROUP_SIZE = 4
"""A larger cluster is assumed to be a second site."""
ALTITUDE_WINDOW = 7
"""Its median follows a change of altitude that lasts four photos, and ignores a shorter one."""
MIN_ALTITUDE_COUNT = 5
MIN_ALTITUDE_GLITCH_M = 30.0
"""Assumed to exceed the vertical error of a receiver with a fix."""
GLITCH_DEVIATIONS = 10
"""Raises that limit, in median deviations, where altitudes vary from photo to photo. Assumed."""


def check_geotag(geotag: Geotag) -> str:
    """Return the reason why the position is invalid, or an empty string."""
    position = f"{geotag.latitude:.6g}, {geotag.longitude:.6g}"
    south, north = UTM_LATITUDES_DEG
    if not south <= geotag.latitude <= north or not abs(geotag.longitude) <= 360:
        return f"is tagged at {position}, which is off the Earth or outside UTM's latitudes"
    if not is_valid_position(geotag.latitude, math.remainder(geotag.longitude, 360)):
        return "is tagged at 0, 0, as by a receiver without a fix"
    return ""


def find_outliers(geotags: Sequence[Geotag]) -> dict[int, float]:
    """Map the index of each isolated geotag to its distance from the others, in metres.

    Only the distance to neighbours counts, so a wide, sparse or multi-site survey is kept.
    """
    if len(geotags) < 3:
        return {}
    latitude, longitude = np.radians([(tag.latitude, tag.longitude) for tag in geotags]).T
    directions = np.cos(latitude) * (np.cos(longitude), np.sin(longitude)), np.sin(latitude)
    points_m = np.round(np.vstack(directions).T * EARTH_RADIUS_M)
    # A stale position that the receiver repeats counts once.
    unique_points_m, unique_index = np.unique(points_m, axis=0, return_inverse=True)
    if len(unique_points_m) < 3:
        return {}
    group_size = min(1 + len(unique_points_m) // 10, MAX_OUTLIER_GROUP_SIZE)
    distances_m = KDTree(unique_points_m).query(unique_points_m, [group_size + 1])[0][:, 0]
    limit_m = max(MIN_ISOLATION_M, ISOLATION_IN_SPACINGS * float(np.median(distances_m)))
    return {i: float(d) for i, d in enumerate(distances_m[unique_index.ravel()]) if d > limit_m}


def find_altitude_outliers(geotags: Sequence[Geotag]) -> dict[int, float]:
    """Map the index of each geotag whose altitude is a glitch to that of its neighbours.

    `geotags` are one flight's, in order. A climb is not a glitch: it lasts, or the height follows.
    """
    altitudes_m = np.array([tag.altitude_m or np.nan for tag in geotags], float)
    heights_m = np.array([tag.height_agl_m for tag in geotags], float)
    present = np.flatnonzero(np.isfinite(altitudes_m))
    if not len(present):
        return {}
    # Each photo is compared with the nearest window of photos that have an altitude.
    count = min(ALTITUDE_WINDOW, len(present))
    starts = np.searchsorted(present, np.arange(len(geotags))) - count // 2
    windows = present[np.clip(starts, 0, len(present) - count)[:, None] + np.arange(count)]
    expected_m = np.median(altitudes_m[windows], axis=1)
    # A map places a photo that has no altitude at its height, or at zero.
    is_absent = np.array([tag.altitude_m is None for tag in geotags])
    errors_m = np.nan_to_num(np.where(is_absent, heights_m, altitudes_m)) - expected_m
    climbs_m = np.nan_to_num(heights_m - np.median(heights_m[windows], axis=1))
    limit_m = max(MIN_ALTITUDE_GLITCH_M, GLITCH_DEVIATIONS * np.median(np.abs(errors_m[present])))
    is_outlier = np.minimum(np.abs(errors_m), np.abs(errors_m - climbs_m)) > limit_m
    if count < MIN_ALTITUDE_COUNT:
        is_outlier[present] = False
    return {int(index): float(expected_m[index]) for index in np.flatnonzero(is_outlier)}
