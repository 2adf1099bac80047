"""The ground to map, from a planned route or an area, and the heights that the route flies."""

import logging
import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.mapping.options import DEFAULT_HEIGHTS_M, HEIGHT_LIMITS_M, BuildOptions
from agcosplace_ros.sources.crs import make_transformer
from agcosplace_ros.sources.photos.calibration import read_calibration
from agcosplace_ros.sources.rasters.discovery import open_terrain
from agcosplace_ros.sources.rasters.raster import Grid, Raster
from agcosplace_ros.sources.routes.reader import read_area, read_route
from agcosplace_ros.sources.routes.route import Route, sample_route

ROUTE_STEP_M = 30.0
"""One pixel of the coarsest common DEM."""
MAX_VIEW_ANGLE_DEG = 72.0
"""From nadir. Assumed: ground more than three heights away is too foreshortened to match."""
RADIUS_RATIO = 1.05
"""Radii are rounded up in these steps, so that a leg is buffered as one line."""
LOW_PERCENTILE, LOW_FACTOR = 5, 0.8
"""The map serves heights a little below nearly all of the route; the rest is climb and descent."""
MIN_ROUTE_HEIGHT_M = 15.0
"""Assumed: lower than this, a frame shows too little ground to be recognised."""
DEM_CELL_M, DEM_PIXEL_M = 2048, 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Region:
    area: BaseGeometry | None
    """In (longitude, latitude). None maps everything in the sources."""
    heights_m: tuple[float, float]


def read_region(options: BuildOptions) -> Region:
    areas = [read_area(options.area)] if options.area else []
    heights_m = options.heights_m or DEFAULT_HEIGHTS_M
    if options.route:
        corridor, heights_m = _make_corridor(read_route(Path(options.route).expanduser()), options)
        areas.append(corridor)
    return Region(shapely.union_all(areas) if areas else None, heights_m)


def project_to_utm(area: BaseGeometry, zone: Zone) -> BaseGeometry:
    transform = partial(make_transformer(f"EPSG:{zone.epsg}").transform, direction="INVERSE")
    # An edge that is straight in degrees is curved in UTM.
    return shapely.transform(area.segmentize(0.01), lambda p: np.column_stack(transform(*p.T)))


def project_to_lonlat(area_m: BaseGeometry, zone: Zone) -> BaseGeometry:
    """Longitudes stay continuous across the antimeridian."""

    def project(points_m: Array) -> Array:
        longitudes, latitudes = make_transformer(f"EPSG:{zone.epsg}").transform(*points_m.T)
        meridian = 6 * zone.number - 183
        return np.column_stack([meridian + (longitudes - meridian + 180) % 360 - 180, latitudes])

    return shapely.transform(area_m.segmentize(1000), project)


def compute_view_radius_ratio(camera: CameraSettings) -> float:
    """Return how far from the nadir point the camera sees, over its height."""
    lens = Lens.from_image_size(4, 3)
    if camera.calibration:
        lens = read_calibration(Path(camera.calibration).expanduser())
    corner_ray = lens.unproject_pixels(np.array([[-0.5, -0.5]]))[0]
    angle_deg = math.degrees(math.atan(np.hypot(*corner_ray))) + abs(camera.pitch_deg + 90)
    return math.tan(math.radians(min(angle_deg, MAX_VIEW_ANGLE_DEG)))


def _make_corridor(route: Route, options: BuildOptions) -> tuple[BaseGeometry, tuple[float, float]]:
    zone = route.zone
    sample_terrain = partial(_sample_dem, open_terrain(options.dem), zone) if options.dem else None
    samples = sample_route(route, zone, ROUTE_STEP_M, sample_terrain)
    is_known = samples.heights_agl_m >= HEIGHT_LIMITS_M[0]
    heights_m = options.heights_m or DEFAULT_HEIGHTS_M
    if is_known.mean() > 0.5 and not options.heights_m:
        planned_m = np.clip(samples.heights_agl_m[is_known], MIN_ROUTE_HEIGHT_M, HEIGHT_LIMITS_M[1])
        low_m = LOW_FACTOR * float(np.percentile(planned_m, LOW_PERCENTILE))
        heights_m = max(low_m, MIN_ROUTE_HEIGHT_M), float(planned_m.max())
    if not is_known.all():
        log.warning(
            f"{route.name}: {100 * (~is_known).mean():.0f}% of it has no usable height above the "
            f"ground, so {heights_m[0]:.0f} to {heights_m[1]:.0f} m is assumed. Set --heights if "
            "that is wrong."
        )
    flown_m = np.where(is_known, samples.heights_agl_m, heights_m[1]).clip(0, HEIGHT_LIMITS_M[1])
    if options.heights_m:
        flown_m = np.maximum(flown_m, options.heights_m[1])
    radii_m = flown_m * compute_view_radius_ratio(options.settings.camera) + options.margin_m
    corridor_m = _buffer_path(samples.points_m, radii_m)
    log.info(
        f"{route.name}: {samples.distances_m[-1] / 1000:.1f} km with the way home, up to "
        f"{flown_m.max():.0f} m above the ground. Its corridor is up to "
        f"{2 * radii_m.max():.0f} m wide, and covers {corridor_m.area / 1e6:.2f} km2."
    )
    return project_to_lonlat(corridor_m, zone), heights_m


def _buffer_path(points_m: Array, radii_m: Array) -> BaseGeometry:
    steps = np.ceil(np.log(radii_m) / math.log(RADIUS_RATIO))
    edges = [0, *(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(steps)]
    padded_m = np.vstack([points_m[:1], points_m, points_m[-1:]])
    return shapely.union_all(
        [
            shapely.LineString(padded_m[start : end + 2])
            .simplify(1)
            .buffer(RADIUS_RATIO ** steps[start])
            for start, end in pairwise(edges)
        ]
    )


def _sample_dem(dem: Raster, zone: Zone, points_m: Array) -> Array:
    """Return the altitude at each point, NaN where the DEM has none."""
    altitudes_m = np.full(len(points_m), np.nan)
    cells, offsets_m = np.divmod(points_m * (1, -1), DEM_CELL_M)
    side_px = DEM_CELL_M // DEM_PIXEL_M
    for column, row in np.unique(cells, axis=0).tolist():
        grid = Grid(zone, column * DEM_CELL_M, -row * DEM_CELL_M, DEM_PIXEL_M, side_px, side_px)
        mask = (cells == (column, row)).all(axis=1)
        x, y = (offsets_m[mask] // DEM_PIXEL_M).astype(int).T
        altitudes_m[mask] = dem.read_heights_m(grid)[y, x]
    return altitudes_m
