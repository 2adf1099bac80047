"""Network outputs over the pyramid: local features of each block, and descriptors of views."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.inference.augmentation import describe_grid
from agcosplace_ros.inference.engines import Descriptor, LocalFeatureExtractor
from agcosplace_ros.mapping.models import MapModel
from agcosplace_ros.mapping.ortho.plan import (
    MIN_VALID_FRACTION,
    Chunk,
    OrthoPlan,
    compute_window_px,
    group_into_chunks,
)
from agcosplace_ros.mapping.workers import Workers
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.ortho_layer import FEATURE_STEP_PX, STRIDE_PX, TILE_PX
from agcosplace_ros.maps.pyramid import ImagePyramid
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.blocks import Block
from agcosplace_ros.maps.storage.codecs import BLOCK_PX

CONTEXT_PX = 48
"""A margin that keeps the network's zero padding away from the stored features."""
SHIFTS_PX = sorted(
    ((x, y) for x in range(-48, 49, 8) for y in range(-48, 49, 8)), key=lambda s: np.hypot(*s)
)
"""A view at the edge of the imagery moves inward by one of these, within its own grid cell."""
MARGIN_PX = 80
"""Covers `CONTEXT_PX`, and the overhang of a shifted view."""
MIN_CELL_FRACTION = 0.15
"""A cell with less imagery than this is covered by the views of its neighbours."""
MIN_GREY_DEVIATION = 1.0
"""A more uniform tile is blank."""
TILES = "tiles"


@dataclass(frozen=True)
class TileTask:
    level: int
    levels_m: list[float]
    blocks: Array
    imagery: dict[str, Block]
    """The encoded imagery of `blocks` and their neighbours."""


def describe_tiles(plan: OrthoPlan, workspace: Workspace, workers: Workers) -> list[str]:
    """Store features and views. Return the keys of the blocks that hold the views, in order."""
    chunks = {
        codecs.make_key(TILES, level, *chunk[0]): (level, chunk)
        for level in range(plan.first_view_level, len(plan.levels_m))
        for chunk in group_into_chunks(_list_changed_blocks(plan, workspace, level))
    }
    pending = [key for key in chunks if key not in workspace.store]
    make_task = partial(_make_task, plan, workspace)
    results = workers.run_tasks(compute_tiles, make_task, [chunks[key] for key in pending], "views")
    for key, (views, features) in zip(pending, results, strict=True):
        workspace.store.write_blocks(features | {key: views})
    return list(chunks)


def compute_tiles(model: MapModel, task: TileTask) -> tuple[Block, dict[str, Block]]:
    """Return the views of `task.blocks` with their descriptors, and the feature blocks."""
    left, top, width, height = compute_window_px(task.blocks)
    origin_px, size_px = (
        np.array([left, top]) - MARGIN_PX,
        np.array([width, height]) + 2 * MARGIN_PX,
    )
    pyramid = ImagePyramid(task.imagery.get, task.levels_m)
    window = pyramid.read_window(task.level, *origin_px.tolist(), *size_px.tolist())
    corners_px = task.blocks * BLOCK_PX - origin_px
    features = _extract_block_features(model.extractor, window, corners_px)
    centres_px, descriptors = _describe_views(model.descriptor, window, corners_px)
    views = {
        "level": np.array(task.level),
        "centres_m": (centres_px + origin_px) * (1, -1) * task.levels_m[task.level],
        "descriptors": descriptors.astype(np.float16),
    }
    keys = (codecs.make_key(codecs.FEATURES, task.level, *block) for block in task.blocks.tolist())
    return views, dict(zip(keys, map(codecs.encode_features, features), strict=True))


def _list_changed_blocks(plan: OrthoPlan, workspace: Workspace, level: int) -> Array:
    """New imagery also changes the features and views of the base map's adjacent blocks."""
    blocks = plan.list_blocks(level)
    make_key = partial(codecs.make_key, codecs.IMAGERY, level)
    blocks = blocks[[make_key(*block) in workspace.store for block in blocks.tolist()]]
    if workspace.base is None:
        return blocks
    around = _dilate_blocks(blocks)
    return around[[bool(workspace.read_block(make_key(*block))) for block in around.tolist()]]


def _dilate_blocks(blocks: Array) -> Array:
    offsets = np.array(list(np.ndindex(3, 3))) - 1
    return np.unique((blocks[:, None] + offsets).reshape(-1, 2), axis=0)


def _make_task(plan: OrthoPlan, workspace: Workspace, item: tuple[int, Chunk]) -> TileTask:
    level, (_, blocks) = item
    keys = (codecs.make_key(codecs.IMAGERY, level, *b) for b in _dilate_blocks(blocks).tolist())
    imagery = {key: block for key in keys if (block := workspace.read_block(key))}
    return TileTask(level, plan.levels_m, blocks, imagery)


def _extract_block_features(
    extractor: LocalFeatureExtractor, window: Array, corners_px: Array
) -> list[Array]:
    step, height, width = FEATURE_STEP_PX, *window.shape[:2]
    cell_step, context = step // extractor.layout.cell_px, CONTEXT_PX // step
    features = np.zeros((height // step, width // step, extractor.layout.coarse_width), np.float32)
    for left, top, right, bottom in _select_crops(window[..., 3]):
        crop = window[
            top * step - CONTEXT_PX : bottom * step + CONTEXT_PX,
            left * step - CONTEXT_PX : right * step + CONTEXT_PX,
        ]
        coarse = extractor.extract_features([crop[..., :3]])[0][0][::cell_step, ::cell_step]
        features[top:bottom, left:right] = coarse[context:-context, context:-context]
    features *= window[::step, ::step, 3:] > 0
    side = BLOCK_PX // step
    return [features[y : y + side, x : x + side] for x, y in (corners_px // step).tolist()]


def _select_crops(alpha: Array) -> list[tuple[int, int, int, int]]:
    """Return boxes of feature cells that cover the imagery inside the margin.

    They are one box, or one for each row of blocks if that is cheaper, as along a diagonal.
    """
    margin, context = MARGIN_PX // FEATURE_STEP_PX, 2 * CONTEXT_PX // FEATURE_STEP_PX
    cells = alpha[::FEATURE_STEP_PX, ::FEATURE_STEP_PX][margin:-margin, margin:-margin].copy()

    def list_boxes(row_count: int) -> list[tuple[int, int, int, int]]:
        boxes = []
        for start in range(0, len(cells), row_count):
            x, y, width, height = cv2.boundingRect(cells[start : start + row_count])
            left, top = x + margin, y + start + margin
            boxes += [(left, top, left + width, top + height)] if width else []
        return boxes

    def count_cells(boxes: list[tuple[int, int, int, int]]) -> int:
        return sum((x1 - x0 + context) * (y1 - y0 + context) for x0, y0, x1, y1 in boxes)

    return min(list_boxes(len(cells)), list_boxes(BLOCK_PX // FEATURE_STEP_PX), key=count_cells)


def _describe_views(
    descriptor: Descriptor, window: Array, corners_px: Array
) -> tuple[Array, Array]:
    """Return the centres, in pixels of `window`, and the descriptors of the usable views."""
    cells_per_side = BLOCK_PX // STRIDE_PX
    offsets_px = STRIDE_PX * np.array(list(np.ndindex(cells_per_side, cells_per_side)))
    cells_px = (corners_px[:, None] + offsets_px).reshape(-1, 2)
    integral = cv2.integral((window[..., 3] > 0).view(np.uint8))
    cells_px = cells_px[_measure_valid_fractions(integral, cells_px, STRIDE_PX) > MIN_CELL_FRACTION]
    trials_px = cells_px[:, None] + (STRIDE_PX - TILE_PX) // 2 + np.array(SHIFTS_PX)
    fractions = _measure_valid_fractions(integral, trials_px, TILE_PX)
    # The smallest shift that is nearly as good as the best.
    shifts = (fractions >= fractions.max(axis=1, keepdims=True) - 0.05).argmax(axis=1)
    tiles, centres_px, grid_indices = [], [], []
    for cell, shift in enumerate(shifts):
        x, y = trials_px[cell, shift]
        tile = window[y : y + TILE_PX, x : x + TILE_PX]
        greys = tile[::4, ::4, 1][tile[::4, ::4, 3] > 0]
        if fractions[cell, shift] > MIN_VALID_FRACTION and greys.std() > MIN_GREY_DEVIATION:
            tiles.append(tile[..., :3])
            centres_px.append((x + TILE_PX / 2, y + TILE_PX / 2))
            grid_indices.append(cells_px[cell] // STRIDE_PX)
    if not tiles:
        return np.zeros((0, 2)), np.zeros((0, 0))
    return np.array(centres_px), describe_grid(descriptor, tiles, np.array(grid_indices))


def _measure_valid_fractions(integral: Array, corners_px: Array, side_px: int) -> Array:
    x, y = corners_px[..., 0], corners_px[..., 1]
    right, bottom = x + side_px, y + side_px
    counts = integral[bottom, right] - integral[bottom, x] - integral[y, right] + integral[y, x]
    return counts / side_px**2
