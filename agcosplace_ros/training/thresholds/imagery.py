"""A split of imagery into a map and frames that look like it, but show other ground."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
import rasterio
import torch

from agcosplace_ros.core.geo import Array
from agcosplace_ros.training.aerial.rendering.atlas import ImageAtlas
from agcosplace_ros.training.aerial.rendering.pairs import render_pairs
from agcosplace_ros.training.aerial.scenes import Scene, split_scene

MAP_PIXEL_M = 0.5
"""Every scene is written at this nominal resolution, since matching does not depend on scale."""
MAX_MAP_PIXELS = 4_000_000
"""1 km² at `MAP_PIXEL_M`, which bounds the time of the build."""
MAX_PIECE_PX = 640
"""Larger scenes are split, so that the map samples every region."""
MAP_FRACTION = 0.4
"""Of each region, at one end. The rest leaves room for a gap between overlapping photos."""
MAP_ORIGIN_M, MAP_CRS = (500_000, 5_000_000), "EPSG:32631"
"""Arbitrary."""
FRAME_PX = 272
"""The localizer's zoomed check uses a frame at 1.5 times the network's input side."""
RENDER_BATCH_SIZE = 32


def split_scenes(scenes: Sequence[Scene]) -> tuple[list[Scene], list[Scene]]:
    """Return scenes for the map, and scenes for frames that overlap none of them."""
    by_region: dict[str, list[Scene]] = defaultdict(list)
    for scene in scenes:
        by_region[scene.region] += _split_into_pieces(scene)
    ends = []
    for pieces in filter(None, by_region.values()):
        pieces = pieces if len(pieces) > 1 else split_scene(pieces[0]) or pieces
        centres_m = np.array([piece.centre_utm_m for piece in pieces])
        order = np.argsort(centres_m[:, np.argmax(np.ptp(centres_m, axis=0))], kind="stable")
        by_region[pieces[0].region] = pieces
        ends.append([pieces[index] for index in order[: math.ceil(MAP_FRACTION * len(pieces))]])
    interleaved = [piece for row in zip_longest(*ends) for piece in row if piece]
    totals = np.cumsum([piece.valid.size for piece in interleaved])
    mapped = interleaved[: np.searchsorted(totals, MAX_MAP_PIXELS, side="right")]
    bounds_m = np.array([_compute_bounds_m(piece) for piece in mapped]).reshape(-1, 2, 2)
    others = [piece for pieces in by_region.values() for piece in pieces]
    return mapped, [piece for piece in others if not _overlaps_any(piece, bounds_m)]


def write_map_rasters(scenes: Sequence[Scene], directory: Path) -> None:
    """Write the first date of each scene as a GeoTIFF, side by side and apart."""
    column_count = math.ceil(math.sqrt(len(scenes)))
    spacing_m = 2 * MAX_PIECE_PX * MAP_PIXEL_M
    for index, scene in enumerate(scenes):
        west_m, north_m = np.add(MAP_ORIGIN_M, spacing_m * np.array(divmod(index, column_count)))
        transform = rasterio.Affine(MAP_PIXEL_M, 0, west_m, 0, -MAP_PIXEL_M, north_m)
        size, path = scene.valid.shape[::-1], directory / f"{index}.tif"
        with rasterio.open(path, "w", "GTiff", *size, 3, MAP_CRS, transform, "uint8") as file:
            file.write(scene.images[0][..., :3].transpose(2, 0, 1))
            file.write_mask(scene.valid)


def render_frames(scenes: Sequence[Scene], count: int, seed: int) -> Iterator[Array]:
    """Yield nadir and oblique RGB frames. Augmenting them would only lower their wrong scores."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with device:
        atlas = ImageAtlas(scenes)
    torch.manual_seed(seed)
    for start in range(0, count, RENDER_BATCH_SIZE):
        size = min(RENDER_BATCH_SIZE, count - start)
        with device:
            frames = render_pairs(atlas, size, FRAME_PX, FRAME_PX // 2, augment=False).images[size:]
        yield from (255 * frames).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _split_into_pieces(scene: Scene) -> list[Scene]:
    if max(scene.valid.shape) <= MAX_PIECE_PX:
        return [scene]
    return [piece for half in split_scene(scene) for piece in _split_into_pieces(half)]


def _compute_bounds_m(scene: Scene) -> Array:
    """Return the south-west and north-east corners. Adjacent scenes do not overlap."""
    corners_px = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * scene.valid.shape[::-1]
    corners_m = np.array([scene.to_utm_m(corner) for corner in corners_px])
    margin_m = scene.uncertainty_m - scene.pixel_m
    return np.array([corners_m.min(axis=0) - margin_m, corners_m.max(axis=0) + margin_m])


def _overlaps_any(scene: Scene, bounds_m: Array) -> bool:
    low_m, high_m = _compute_bounds_m(scene)
    return bool(((low_m < bounds_m[:, 1]) & (high_m > bounds_m[:, 0])).all(axis=1).any())
