"""Storing the image pyramid. Each raster is read once; coarser levels are derived."""

from functools import partial
from itertools import groupby

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.mapping.ortho.plan import Chunk, OrthoPlan, compute_window_px, group_into_chunks
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.pyramid import ImagePyramid, make_empty_window, make_utm_from_pixels
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.blocks import Block
from agcosplace_ros.maps.storage.codecs import BLOCK_PX
from agcosplace_ros.sources.rasters.raster import Grid, read_mosaic

GAP_KERNEL = np.ones((3, 3), np.uint8)


def store_imagery(plan: OrthoPlan, workspace: Workspace) -> None:
    """Priority: the finer level, then the rasters that start at this one, then the base map."""
    tree = shapely.STRtree([source.footprint_m for source in plan.sources])
    for level in range(len(plan.levels_m)):
        # A new pyramid for each level, since it caches the absence of a block.
        pyramid = ImagePyramid(workspace.read_block, plan.levels_m)
        store_chunk = partial(_store_chunk, plan, tree, pyramid, workspace, level)
        label = f"imagery, level {level + 1} of {len(plan.levels_m)}"
        chunks = group_into_chunks(plan.list_blocks(level))
        list(map_in_parallel(store_chunk, chunks, workspace.thread_count, label))


def _store_chunk(
    plan: OrthoPlan,
    tree: shapely.STRtree,
    pyramid: ImagePyramid,
    workspace: Workspace,
    level: int,
    chunk: Chunk,
) -> None:
    if (marker := codecs.make_key("done/imagery", level, *chunk[0])) in workspace.store:
        return
    pixel_m, (left, top, width, height) = plan.levels_m[level], compute_window_px(chunk[1])
    rgba, sigmas_m = make_empty_window(width, height), np.zeros((height, width), np.float32)
    if level:
        utm_from_window = make_utm_from_pixels(pixel_m, left, top)
        rgba = pyramid.resample_level(level - 1, utm_from_window, width, height)
    grid = Grid(plan.zone, left * pixel_m, -top * pixel_m, pixel_m, width, height)
    touching = (plan.sources[index] for index in sorted(tree.query(shapely.box(*grid.bounds))))
    starting = (source for source in touching if source.level == level)
    for sigma_m, sources in groupby(starting, key=lambda source: source.sigma_m):
        pixels, valid = read_mosaic([source.raster for source in sources], grid)
        if plan.area_m is not None:
            valid &= _rasterize_area(plan.area_m, grid)
        sigmas_m[_fill_nodata(rgba, _close_gaps(pixels, valid))] = sigma_m
    blocks: dict[str, Block] = {marker: {}}
    for column, row in chunk[1].tolist():
        x, y = column * BLOCK_PX - left, row * BLOCK_PX - top
        box = np.s_[y : y + BLOCK_PX, x : x + BLOCK_PX]
        if rgba[box][..., 3].any():
            key = codecs.make_key(codecs.IMAGERY, level, column, row)
            blocks[key] = _merge_with_base(workspace, key, rgba[box].copy(), sigmas_m[box].max())
    workspace.store.write_blocks(blocks)


def _rasterize_area(area_m: BaseGeometry, grid: Grid) -> Array:
    mask = np.zeros((grid.height_px, grid.width_px), np.uint8)
    polygons = shapely.get_parts(shapely.clip_by_rect(area_m, *grid.bounds))
    rings_px = (
        (shapely.get_coordinates(ring) - (grid.west_m, grid.north_m)) * (1, -1) / grid.pixel_m
        for ring in shapely.get_rings(polygons)
    )
    cv2.fillPoly(mask, [ring.round().astype(np.int32) for ring in rings_px], (1,))
    return mask > 0


def _close_gaps(pixels: Array, valid: Array) -> Array:
    """Return RGBA without the one-pixel gaps that rounding leaves between adjacent rasters."""
    rgba = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)
    if not valid.all():
        closed = cv2.morphologyEx(valid.view(np.uint8), cv2.MORPH_CLOSE, GAP_KERNEL)
        cv2.copyTo(cv2.dilate(rgba, GAP_KERNEL), closed & ~valid, rgba)
        rgba[..., 3] = 255 * closed
    return rgba


def _fill_nodata(rgba: Array, other_rgba: Array) -> Array:
    """Copy `other_rgba` into the transparent pixels of `rgba`, and return their mask."""
    mask = other_rgba[..., 3] > rgba[..., 3]
    cv2.copyTo(other_rgba, mask.view(np.uint8), rgba)
    return mask


def _merge_with_base(workspace: Workspace, key: str, rgba: Array, sigma_m: float) -> Block:
    """A block of derived pixels alone has no sigma: that is looked up at the finer level."""
    base = workspace.base
    old = base.read_block(key) if base else None
    if base and old and _fill_nodata(rgba, codecs.decode_imagery(old)).any():
        sigma_m = max(sigma_m, float(old.get("sigma_m", base.manifest.ground_sigma_m)))
    return codecs.encode_imagery(rgba, float(sigma_m) or None)
