"""A planned route, and its positions and heights above the ground at regular intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, Zone

MAX_FILE_MB = 20
MAX_WAYPOINTS = 100_000
"""With `MAX_FILE_MB`, an assumed limit: a MAVLink mission holds at most 65,535 items."""


class AltitudeReference(Enum):
    HOME = "home"
    TERRAIN = "terrain"
    SEA_LEVEL = "sea_level"


@dataclass(frozen=True)
class Waypoint:
    latitude: float
    longitude: float
    altitude_m: float | None = None
    """None if the file states none in a known datum."""
    reference: AltitudeReference = AltitudeReference.HOME

    def __post_init__(self) -> None:
        if not (abs(self.latitude) <= 90 and abs(self.longitude) <= 180):
            cause = "look swapped" if abs(self.longitude) <= 90 else "are not degrees"
            raise InputError(
                f"latitude {self.latitude} and longitude {self.longitude} {cause}. Correct them."
            )


@dataclass(frozen=True)
class Route:
    name: str
    waypoints: tuple[Waypoint, ...]
    """In flight order, starting and ending above home. Vertical climbs and landings are omitted."""
    home_altitude_m: float | None = None
    """Above sea level."""
    speed_m_s: float | None = None

    @property
    def zone(self) -> Zone:
        return Zone.from_latlon(self.waypoints[0].latitude, self.waypoints[0].longitude)


@dataclass(frozen=True)
class RouteSamples:
    points_m: Array
    """(N, 2) UTM east and north. Every waypoint is a sample."""
    distances_m: Array
    """Along the route."""
    heights_agl_m: Array
    """NaN where the route's altitude cannot be related to the ground."""
    grid_headings_deg: Array


def sample_route(
    route: Route,
    zone: Zone,
    step_m: float,
    sample_terrain: Callable[[Array], Array] | None = None,
) -> RouteSamples:
    """Return samples at most `step_m` apart.

    `sample_terrain` maps (N, 2) UTM points to altitudes above sea level, NaN where unknown.
    Without it, the ground is level with home.
    """
    corners_m = np.array([zone.to_utm(w.latitude, w.longitude) for w in route.waypoints])
    legs_m = np.diff(corners_m, axis=0, append=corners_m[-1:])
    lengths_m = np.linalg.norm(legs_m, axis=1)
    counts = np.ceil(lengths_m / step_m).astype(int)
    counts[-1] = 1
    starts = np.repeat(np.arange(len(counts)), counts)
    ends = np.minimum(starts + 1, len(counts) - 1)
    fractions = np.concatenate([np.arange(count) / max(count, 1) for count in counts])
    points_m = corners_m[starts] + fractions[:, None] * legs_m[starts]

    # Elevations are relative to home, so that a constant error of the DEM cancels.
    elevations_m, home_m = np.zeros(len(points_m)), route.home_altitude_m
    if sample_terrain:
        terrain_m = sample_terrain(np.vstack([corners_m[:1], points_m]))
        if np.isfinite(terrain_m[0]):
            home_m = float(terrain_m[0])
        if home_m is not None:
            elevations_m = np.nan_to_num(terrain_m[1:] - home_m)
    altitudes_m = np.array([waypoint.altitude_m for waypoint in route.waypoints], float)
    references = np.array([waypoint.reference.value for waypoint in route.waypoints])
    altitudes_m[references == AltitudeReference.SEA_LEVEL.value] -= (
        np.nan if home_m is None else home_m
    )
    follows_terrain = references == AltitudeReference.TERRAIN.value
    start_m, end_m = (altitudes_m[i] - elevations_m * ~follows_terrain[i] for i in (starts, ends))

    headings_deg = np.degrees(np.arctan2(*legs_m[starts].T)) % 360
    headings_deg[-1] = headings_deg[max(len(starts) - 2, 0)]
    return RouteSamples(
        points_m,
        (np.cumsum(lengths_m) - lengths_m)[starts] + fractions * lengths_m[starts],
        start_m + fractions * (end_m - start_m),
        headings_deg,
    )


@dataclass
class Plan:
    """What a route file states, before the legs from and to home are added."""

    waypoints: list[Waypoint]
    home: Waypoint | None = None
    speed_m_s: float | None = None
