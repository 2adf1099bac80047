"""Storing the DEM under and around the imagery."""

from dataclasses import replace
from functools import partial

import numpy as np

from agcosplace_ros.core.geo import Zone
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.mapping.ortho.plan import OrthoPlan, list_touched_blocks
from agcosplace_ros.mapping.staging import UnusableSourceError
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.manifest import Manifest
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.codecs import BLOCK_PX
from agcosplace_ros.sources.rasters.raster import Grid, Raster

MIN_PIXEL_M, MAX_PIXEL_M = 2.0, 8.0
"""The first is about one feature cell. The second keeps a later, finer DEM useful."""
MARGIN_M = 500.0
"""An oblique camera can be this far from the imagery that it sees."""


def select_terrain_grid(manifest: Manifest, plan: OrthoPlan, dem: Raster) -> Manifest:
    """Return `manifest` with its terrain pixel sizes. A map that has terrain keeps its grid."""
    if manifest.terrain_pixel_m:
        source_pixel_m = max(manifest.terrain_source_pixel_m, dem.pixel_m)
        return replace(manifest, terrain_source_pixel_m=source_pixel_m)
    pixel_m = float(np.clip(round(dem.pixel_m / 2), MIN_PIXEL_M, MAX_PIXEL_M))
    pixel_m = max(pixel_m, 2 * plan.levels_m[plan.first_view_level])
    return replace(manifest, terrain_pixel_m=pixel_m, terrain_source_pixel_m=dem.pixel_m)


def store_terrain(plan: OrthoPlan, dem: Raster, pixel_m: float, workspace: Workspace) -> float:
    """Return the median altitude, which is the fallback where the DEM has holes."""
    ground_m = plan.footprints_m[-1]
    blocks = list_touched_blocks(ground_m.buffer(MARGIN_M, 2), pixel_m).tolist()
    store_block = partial(_store_block, plan.zone, pixel_m, dem, workspace)
    medians_m = np.array(
        list(map_in_parallel(store_block, blocks, workspace.thread_count, "terrain"))
    )
    if np.isnan(medians_m).all() or not dem.compute_footprint(plan.zone).intersects(ground_m):
        raise UnusableSourceError(
            f"{dem.name}: has no heights under the imagery. Give a DEM of that area."
        )
    return float(np.nanmedian(medians_m))


def _store_block(
    zone: Zone, pixel_m: float, dem: Raster, workspace: Workspace, index: list[int]
) -> float:
    """Return the block's median altitude; NaN if it has none."""
    if (marker := codecs.make_key("done/terrain", *index)) not in workspace.store:
        block_m, key = BLOCK_PX * pixel_m, codecs.make_key(codecs.TERRAIN, *index)
        west_m, north_m = index[0] * block_m, -index[1] * block_m
        altitudes_m = dem.read_heights_m(Grid(zone, west_m, north_m, pixel_m, BLOCK_PX, BLOCK_PX))
        blocks = {marker: {"median_m": np.array(np.nan)}}
        if np.isfinite(altitudes_m).any():
            blocks[marker] = {"median_m": np.array(np.nanmedian(altitudes_m))}
            if old := workspace.read_block(key):
                np.copyto(altitudes_m, codecs.decode_terrain(old), where=np.isnan(altitudes_m))
            blocks[key] = codecs.encode_terrain(altitudes_m)
        workspace.store.write_blocks(blocks)
    return float(workspace.store[marker]["median_m"])
