"""Classification of the sources into photos and rasters, and selection of the map's UTM zone."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.geo import Array, Zone, compute_distance_m
from agcosplace_ros.core.records import Skipped, SurveyPhoto
from agcosplace_ros.mapping.corridor import project_to_utm, read_region
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.mapping.ortho.plan import OrthoPlan, compute_finest_pixel_m, plan_pyramid
from agcosplace_ros.maps.manifest import MANIFEST_FILE
from agcosplace_ros.maps.store import Map
from agcosplace_ros.sources.paths import list_files
from agcosplace_ros.sources.rasters.discovery import find_imagery, open_terrain
from agcosplace_ros.sources.rasters.http import describe_source, is_url
from agcosplace_ros.sources.rasters.raster import Grid, Raster, read_mosaic
from agcosplace_ros.sources.survey import Survey, read_survey

MAX_RADIUS_M = 300_000
"""One UTM zone, extended this far past its border, has a scale error of about 0.3%."""
SAMPLE_COUNT = 16
SAMPLE_PX = 256
"""Calibration only measures activation ranges, for which a few small images are enough."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    name: str
    files: list[Path]
    photos: list[SurveyPhoto]
    plan: OrthoPlan | None
    dem: Raster | None
    skipped: list[Skipped]
    zone: Zone

    def read_calibration_images(self) -> list[Array]:
        """Return images sampled across all inputs, for int8 calibration."""
        images = []
        for photo in self.photos[:: len(self.photos) // SAMPLE_COUNT + 1]:
            with suppress(FrameError):
                images.append(photo.load(2 * SAMPLE_PX))
        if plan := self.plan:
            level = max(plan.first_view_level, *(source.level for source in plan.sources))
            blocks, pixel_m = plan.list_blocks(level), plan.levels_m[level]
            for block in blocks[:: len(blocks) // SAMPLE_COUNT + 1]:
                west_m, north_m = block * (1, -1) * SAMPLE_PX * pixel_m
                grid = Grid(self.zone, west_m, north_m, pixel_m, SAMPLE_PX, SAMPLE_PX)
                images.append(read_mosaic([source.raster for source in plan.sources], grid)[0])
        if not images:
            raise InputError(f"{self.name}: no photo can be read. Copy them again.")
        return images


@contextmanager
def read_inputs(
    sources: Sequence[Path | str], options: BuildOptions, base: Map | None
) -> Iterator[Inputs]:
    """`base` is the map that the sources are added to."""
    name = ", ".join(map(describe_source, sources))
    _refuse_maps(sources)
    region = read_region(options)
    pixel_m = base.ortho.levels_m[0] if base and base.ortho else None
    imagery = find_imagery(
        sources, region.area, pixel_m or compute_finest_pixel_m(region.heights_m), options.dem
    )
    dem = open_terrain(options.dem) if options.dem else None
    if dem and not imagery.rasters:
        raise InputError(f"{dem.name}: terrain is for maps of rasters only. Leave --dem out.")
    with ExitStack() as stack:
        survey = Survey()
        if imagery.local_sources:
            camera = options.settings.camera
            reading = read_survey(imagery.local_sources, imagery.files, options.topics, camera)
            survey = stack.enter_context(reading)
        skipped = imagery.skipped + survey.skipped
        photos = _select_photos(survey.photos, region.area)
        _check_usable(name, photos, imagery.rasters, skipped, options)
        zone = _select_zone(name, _list_positions(photos, imagery.rasters, region.area), base)
        plan = None
        if imagery.rasters:
            area_m = project_to_utm(region.area, zone) if region.area else None
            arguments = imagery.rasters, zone, area_m, region.heights_m, options, base
            # The first plan refuses an oversized build before any tile is fetched.
            plan = plan_pyramid(*arguments)
            if holes := imagery.download():
                plan, skipped = plan_pyramid(*arguments), skipped + holes
        files = [file for source in imagery.local_sources for file in list_files(source)]
        yield Inputs(name, files, photos, plan, dem, skipped, zone)


def _refuse_maps(sources: Sequence[Path | str]) -> None:
    for path in (Path(source) for source in sources if not is_url(source)):
        if path.name == MANIFEST_FILE or (path / MANIFEST_FILE).is_file():
            raise InputError(
                f"{path}: is a map, which cannot be a source. To put new photos or rasters into "
                "it, run `agcosplace map add MAP SOURCE`."
            )


def _select_photos(photos: list[SurveyPhoto], area: BaseGeometry | None) -> list[SurveyPhoto]:
    if area is None or not photos:
        return photos
    longitudes, latitudes = np.array([(p.geotag.longitude, p.geotag.latitude) for p in photos]).T
    longitudes = area.bounds[0] + (longitudes - area.bounds[0]) % 360
    is_inside = shapely.contains_xy(area, longitudes, latitudes)
    log.info(f"{is_inside.sum()} of {len(photos)} photos are within the route or area.")
    return [photos[index] for index in np.flatnonzero(is_inside)]


def _check_usable(
    name: str,
    photos: list[SurveyPhoto],
    rasters: list[Raster],
    skipped: list[Skipped],
    options: BuildOptions,
) -> None:
    if not (photos or rasters):
        example = next((f" ({entry.name} {entry.reason})" for entry in skipped), "")
        where = " within the route or area" if options.route or options.area else ""
        raise InputError(
            f"{name}: no geotagged photo or georeferenced raster{where}{example}. Give photos "
            "with GPS tags or a table of them, or a GeoTIFF."
        )
    if photos and not options.geotags_only and not find_spec("pycolmap"):
        raise InputError(
            f"{name}: reconstruction needs pycolmap, which has no Arm wheel. Build the map on "
            "an x86-64 computer and copy it here, or add --geotags-only."
        )


def _list_positions(
    photos: list[SurveyPhoto], rasters: list[Raster], area: BaseGeometry | None
) -> list[tuple[float, float]]:
    """Return (latitude, longitude) pairs that span the map."""
    if area is not None:
        west, south, east, north = area.bounds
        corners = (south, west), ((south + north) / 2, (west + east) / 2), (north, east)
        return [(latitude, math.remainder(longitude, 360)) for latitude, longitude in corners]
    positions = [(photo.geotag.latitude, photo.geotag.longitude) for photo in photos]
    return positions + [(raster.latitude, raster.longitude) for raster in rasters]


def _select_zone(name: str, positions: list[tuple[float, float]], base: Map | None) -> Zone:
    centre = sorted(positions, key=lambda position: position[1])[len(positions) // 2]
    if base:
        centre = base.zone.to_latlon(*base.origin_utm_m[:2])
    farthest_m = max(compute_distance_m(centre, position) for position in positions)
    if farthest_m > MAX_RADIUS_M:
        raise InputError(
            f"{name}: reaches {farthest_m / 1000:,.0f} km from the map's centre; the limit is "
            f"{MAX_RADIUS_M // 1000} km. Build a map for each region."
        )
    return base.zone if base else Zone.from_latlon(*centre)
