"""The steps that build the orthophoto layer."""

from dataclasses import replace

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.mapping.assembly import ViewSource
from agcosplace_ros.mapping.ortho.elevation import select_terrain_grid, store_terrain
from agcosplace_ros.mapping.ortho.imagery import store_imagery
from agcosplace_ros.mapping.ortho.plan import OrthoPlan
from agcosplace_ros.mapping.ortho.tiles import describe_tiles
from agcosplace_ros.mapping.staging import UnusableSourceError
from agcosplace_ros.mapping.workers import Workers
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.manifest import Manifest
from agcosplace_ros.maps.ortho_layer import TILE_PX
from agcosplace_ros.maps.storage.blocks import BlockStore
from agcosplace_ros.maps.store import open_terrain_blocks
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.maps.views import RegistrationMethod, ViewTable
from agcosplace_ros.sources.rasters.raster import Raster


def build_ortho_layer(
    plan: OrthoPlan, dem: Raster | None, manifest: Manifest, workspace: Workspace, workers: Workers
) -> tuple[Manifest, list[ViewSource]]:
    """Store terrain, imagery and features. Return the updated manifest and the new views."""
    manifest = replace(
        manifest.extend_bounds(np.reshape(plan.footprints_m[-1].bounds, (2, 2))),
        ground_levels_m=plan.levels_m,
        first_view_level=plan.first_view_level,
        ground_sigma_m=max(manifest.ground_sigma_m, *(source.sigma_m for source in plan.sources)),
    )
    if dem:
        had_terrain, manifest = manifest.terrain_pixel_m, select_terrain_grid(manifest, plan, dem)
        assert manifest.terrain_pixel_m
        median_m = store_terrain(plan, dem, manifest.terrain_pixel_m, workspace)
        manifest = manifest if had_terrain else replace(manifest, terrain_median_m=median_m)
    store_imagery(plan, workspace)
    keys = describe_tiles(plan, workspace, workers)
    terrain = open_terrain_blocks(manifest, workspace.read_block)
    sources = (_make_view_source(workspace.store, key, plan, terrain) for key in keys)
    if not (usable := [source for source in sources if len(source.views)]):
        raise UnusableSourceError(
            f"{plan.sources[0].raster.name}: is masked, blank or smaller than one "
            f"{plan.levels_m[plan.first_view_level] * TILE_PX:.0f} m view. Use imagery of a "
            "larger area."
        )
    return manifest, usable


def _make_view_source(store: BlockStore, key: str, plan: OrthoPlan, terrain: Terrain) -> ViewSource:
    def read_descriptors(rows: Array) -> tuple[Array, Array]:
        return np.ones(len(rows), int), store[key]["descriptors"][rows]

    block = store[key]
    centres_m, level, count = block["centres_m"], int(block["level"]), len(block["centres_m"])
    views = ViewTable(
        position_m=np.column_stack([centres_m, terrain.sample_altitudes_m(centres_m)]),
        grid_heading_deg=np.zeros(count, np.float32),
        footprint_centre_m=centres_m,
        footprint_side_m=np.full(count, plan.levels_m[level] * TILE_PX, np.float32),
        registration=np.full(count, RegistrationMethod.ORTHOPHOTO, np.int8),
        level=np.full(count, level, np.int8),
    )
    return ViewSource(views, np.full(count, -1), read_descriptors)
