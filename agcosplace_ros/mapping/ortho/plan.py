"""Which pyramid levels to build from the rasters, and which blocks of each."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.maps.ortho_layer import STRIDE_PX, TILE_PX
from agcosplace_ros.maps.storage.codecs import BLOCK_PX
from agcosplace_ros.maps.store import Map
from agcosplace_ros.sources.rasters.raster import Raster

SIDE_PER_HEIGHT = 1.1
"""A typical drone camera sees a square of ground about this many times its height."""
LEVEL_RATIO = 1.6
"""A frame is within 26% in scale of a level, and all coarser levels add 64% to the finest."""
MIN_SOURCE_PX = 72
"""A view made of fewer pixels of the raster holds too little to recognise."""
MIN_VALID_FRACTION = 0.55
"""Assumed: the descriptor of a tile that is mostly nodata describes only its mask."""
DETAIL_PIXEL_M, MAX_DETAIL_LEVELS = 4.0, 3
"""A map for great heights keeps finer imagery, up to the 640 pixels that a frame is read at."""
RASTER_SIGMA_PIXELS = 2.0
"""Even the best orthophotos are georeferenced to no better than a few pixels."""
SIGMA_PER_HEIGHT = 0.01
"""Of one match with no DEM: 40 to 53 m from 4,700 m, over generated ground."""
MAX_VIEW_COUNT = 5_000_000
"""An open map takes about 150 bytes of memory for each view."""
MAX_SPAN_M = 600_000
CHUNK_BLOCKS = 4
"""The side of one unit of work, which bounds memory."""

Chunk = tuple[tuple[int, int], Array]
"""The (column, row) of a chunk, and those of its (N, 2) selected blocks."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RasterSource:
    raster: Raster
    footprint_m: BaseGeometry
    sigma_m: float
    level: int
    """The finest level that the raster can serve. Coarser levels are derived from that one."""


@dataclass(frozen=True)
class OrthoPlan:
    zone: Zone
    sources: Sequence[RasterSource]
    """Finest first, which is their priority."""
    levels_m: list[float]
    first_view_level: int
    area_m: BaseGeometry | None
    """Imagery outside it is left out."""

    @cached_property
    def footprints_m(self) -> list[BaseGeometry]:
        """The ground that each level covers."""
        footprints_m = [shapely.Polygon()]
        for level in range(len(self.levels_m)):
            added_m = [source.footprint_m for source in self.sources if source.level == level]
            footprints_m.append(shapely.union_all([footprints_m[-1], *added_m]))
        return footprints_m[1:]

    @cached_property
    def view_count(self) -> int:
        """An estimate from the area."""
        pairs = list(zip(self.footprints_m, self.levels_m, strict=True))[self.first_view_level :]
        return round(sum(shape.area / (STRIDE_PX * pixel_m) ** 2 for shape, pixel_m in pairs))

    @property
    def lowest_height_m(self) -> float:
        level = max(self.first_view_level, self.sources[0].level)
        return self.levels_m[level] * TILE_PX / SIDE_PER_HEIGHT / math.sqrt(LEVEL_RATIO)

    def list_blocks(self, level: int) -> Array:
        return list_touched_blocks(self.footprints_m[level], self.levels_m[level])


def compute_finest_pixel_m(heights_m: tuple[float, float]) -> float:
    return _list_finest_levels_m(heights_m, 0)[0]


def plan_pyramid(
    rasters: Sequence[Raster],
    zone: Zone,
    area_m: BaseGeometry | None,
    heights_m: tuple[float, float],
    options: BuildOptions,
    base: Map | None,
) -> OrthoPlan:
    """A `base` that has orthophotos keeps its levels, and may gain coarser ones."""
    rasters = sorted(rasters, key=lambda raster: round(raster.pixel_m, 3))
    if base and base.ortho:
        levels_m, first_view_level = list(base.ortho.levels_m), base.manifest.first_view_level
    else:
        _check_resolution(rasters[-1], heights_m[1])
        levels_m = _list_finest_levels_m(heights_m, rasters[0].pixel_m)
        first_view_level = len(levels_m) - 1
    sources = []
    for raster in rasters:
        while not _can_serve(raster, levels_m[-1]):
            levels_m.append(round(LEVEL_RATIO * levels_m[-1], 4))
        level = [_can_serve(raster, pixel_m) for pixel_m in levels_m].index(True)
        footprint_m = raster.compute_footprint(zone)
        footprint_m = footprint_m if area_m is None else footprint_m & area_m
        if footprint_m.area:
            sources.append(RasterSource(raster, footprint_m, _get_sigma_m(raster, options), level))
    if not sources:
        raise InputError(
            f"{rasters[0].name}: is blank, or has no imagery in the route or area. Check both."
        )
    # The buffer closes the rounding gaps between adjacent rasters.
    ground_m = shapely.union_all([source.footprint_m for source in sources]).buffer(levels_m[0], 1)
    while not ground_m.buffer(
        -MIN_VALID_FRACTION * TILE_PX * LEVEL_RATIO * levels_m[-1] / 2
    ).is_empty:
        levels_m.append(round(LEVEL_RATIO * levels_m[-1], 4))
    plan = OrthoPlan(zone, sources, levels_m, first_view_level, area_m)
    _check_size(plan, len(base) if base else 0)
    sigma_m = SIGMA_PER_HEIGHT * plan.lowest_height_m
    if sigma_m > options.settings.max_sigma_m and not options.dem:
        log.warning(
            f"From {plan.lowest_height_m:.0f} m up, unknown terrain gives a match a sigma of over "
            f"{sigma_m:.0f} m. Give --dem, or fly with max_sigma_m well above that."
        )
    if area_m is not None and (missing_m2 := (area_m - ground_m).area) > 0.01 * area_m.area:
        log.warning(
            f"The imagery leaves out {missing_m2 / area_m.area:.0%} of the corridor or area."
        )
    return plan


def list_touched_blocks(footprint_m: BaseGeometry, pixel_m: float) -> Array:
    """Return the (N, 2) columns and rows of the blocks that intersect `footprint_m`.

    A quadtree descent, so that the cost follows the footprint and not its bounding box.
    """
    if footprint_m.is_empty:
        return np.zeros((0, 2), int)
    shapely.prepare(footprint_m)
    west, south, east, north = footprint_m.bounds
    block_m, quadrants = BLOCK_PX * pixel_m, np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    depth = max(math.ceil(math.log2(max(east - west, north - south) / block_m)), 0)
    cells = (np.array([west, -north]) // (block_m * 2**depth)).astype(int) + quadrants
    while True:
        left_m, top_m = cells.T * [[1], [-1]] * (side_m := block_m * 2**depth)
        boxes = shapely.box(left_m, top_m - side_m, left_m + side_m, top_m)
        cells = cells[shapely.intersects(footprint_m, boxes)]
        if not depth:
            return cells
        cells, depth = (2 * cells[:, None] + quadrants).reshape(-1, 2), depth - 1


def group_into_chunks(blocks: Array) -> list[Chunk]:
    """Chunks come in the order of their first blocks, so a quadtree's order is kept."""
    groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for column, row in blocks.tolist():
        groups.setdefault((column // CHUNK_BLOCKS, row // CHUNK_BLOCKS), []).append((column, row))
    return [(chunk, np.array(members)) for chunk, members in groups.items()]


def compute_window_px(blocks: Array) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the bounding box of `blocks`."""
    left, top = (BLOCK_PX * blocks.min(axis=0)).tolist()
    width, height = (BLOCK_PX * (np.ptp(blocks, axis=0) + 1)).tolist()
    return left, top, width, height


def _list_finest_levels_m(heights_m: tuple[float, float], source_pixel_m: float) -> list[float]:
    """Return any levels of detail, and then the finest level with views."""
    smallest_m = max(SIDE_PER_HEIGHT * heights_m[0], MIN_SOURCE_PX * source_pixel_m)
    span = min(max(SIDE_PER_HEIGHT * heights_m[1] / smallest_m, 1), LEVEL_RATIO)
    levels_m = [smallest_m * math.sqrt(span) / TILE_PX]
    while len(levels_m) <= MAX_DETAIL_LEVELS and levels_m[0] > max(DETAIL_PIXEL_M, source_pixel_m):
        levels_m.insert(0, levels_m[0] / LEVEL_RATIO)
    return [round(pixel_m, 4) for pixel_m in levels_m]


def _can_serve(raster: Raster, pixel_m: float) -> bool:
    """The 2% tolerance covers rounding, and the scale difference between tiles of one mosaic."""
    return TILE_PX * pixel_m >= 0.98 * MIN_SOURCE_PX * raster.pixel_m


def _get_sigma_m(raster: Raster, options: BuildOptions) -> float:
    sigma_m = max(options.raster_sigma_m, RASTER_SIGMA_PIXELS * raster.pixel_m)
    if sigma_m >= options.settings.max_sigma_m:
        raise InputError(
            f"{raster.name}: its position sigma is {sigma_m:.0f} m (--raster-sigma-m, or two "
            f"pixels), and a fix needs less than {options.settings.max_sigma_m:g} m. Use better "
            "imagery, or raise --max-sigma-m, both here and in flight."
        )
    return sigma_m


def _check_resolution(raster: Raster, height_m: float) -> None:
    if MIN_SOURCE_PX * raster.pixel_m > SIDE_PER_HEIGHT * height_m:
        raise InputError(
            f"{raster.name}: its {raster.pixel_m:.2g} m pixels are too coarse for flying at "
            f"{height_m:.0f} m. Use finer imagery, or fly above "
            f"{MIN_SOURCE_PX * raster.pixel_m / SIDE_PER_HEIGHT:.0f} m and say so with --heights."
        )


def _check_size(plan: OrthoPlan, base_view_count: int) -> None:
    name, (west, south, east, north) = plan.sources[0].raster.name, plan.footprints_m[-1].bounds
    if not (span_m := max(east - west, north - south)) <= MAX_SPAN_M:
        raise InputError(
            f"{name}: spans {span_m / 1000:,.0f} km; the limit is {MAX_SPAN_M // 1000} km. Select "
            "a part with --route or --area."
        )
    if (view_count := plan.view_count + base_view_count) > MAX_VIEW_COUNT:
        raise InputError(
            f"{name}: would make a map of {view_count:,} views; the limit is {MAX_VIEW_COUNT:,}. "
            "Select a part with --route or --area, or raise the lower of --heights."
        )
