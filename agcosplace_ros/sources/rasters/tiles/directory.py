"""Directories of Web Mercator tiles: z/x/y.png, with rows counted from either pole, or z/y/x."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Skipped
from agcosplace_ros.sources.rasters.tiles.tile_source import (
    PIXEL_TOLERANCE,
    Tile,
    TileMatrix,
    TileSource,
    decode_tile,
    find_seam_direction,
    is_blank_tile,
    sample_evenly,
)
from agcosplace_ros.sources.text import read_text

MAX_ZOOM = 26
SEAM_SAMPLE_COUNT = 16

_TILE_PATH = re.compile(r"(\d{1,2})/(\d{1,8})/(\d{1,8})(?:@2x)?\.(?:png|jpe?g|webp)", re.I)

Pyramid = dict[int, dict[Tile, Path]]
"""For each zoom, the files by their directory number and file number."""


class TileDirectory(TileSource):
    def __init__(self, root: Path, matrix: TileMatrix, files: dict[Tile, Path]) -> None:
        super().__init__(str(root), matrix, files)
        self._files = files
        statuses = [(tile, path.stat()) for tile, path in sorted(files.items())]
        self.fingerprint = ascii([matrix, *((t, s.st_size, s.st_mtime_ns) for t, s in statuses)])

    def load_tile(self, tile: Tile) -> Array | None:
        pixels = decode_tile(self._files[tile].read_bytes())
        return None if pixels is None or is_blank_tile(pixels) else pixels

    def download(self) -> list[Skipped]:
        """Report damaged tiles, and absent ones that others surround."""
        damaged = [path for path in self._files.values() if decode_tile(path.read_bytes()) is None]
        parts = shapely.get_parts(self.compute_outline())
        hole_px = sum(shapely.Polygon(ring).area for part in parts for ring in part.interiors)
        absent_count = round(hole_px / math.prod(self.matrix.size_px))
        reasons = [f"{absent_count} tiles are missing"] if absent_count else []
        reasons += [f"{len(damaged)} tiles are damaged, such as {damaged[0]}"] if damaged else []
        return [Skipped(self.name, f"{reason}; the map has holes there") for reason in reasons]


def find_pyramids(files: Sequence[Path]) -> dict[Path, Pyramid]:
    """Group the files that are named like tiles by the root directory of their pyramid."""
    pyramids: dict[Path, Pyramid] = {}
    for file in files:
        if match := _TILE_PATH.fullmatch("/".join(file.absolute().parts[-3:])):
            zoom, first, second = map(int, match.groups())
            if zoom <= MAX_ZOOM and max(first, second) < 2**zoom:
                root = file.parents[2] if len(file.parents) > 2 else file.absolute().parents[2]
                pyramids.setdefault(root, {}).setdefault(zoom, {})[first, second] = file
    return pyramids


def is_tile_pyramid(pyramid: Pyramid) -> bool:
    """Photos in dated directories can have the same names, but they are not square."""
    files = pyramid[max(pyramid)]
    images = (decode_tile(files[tile].read_bytes()) for tile in sample_evenly(files, 3))
    return any(pixels is not None and pixels.shape[0] == pixels.shape[1] for pixels in images)


def open_tile_directory(
    root: Path, pyramid: Pyramid, area: BaseGeometry | None, pixel_m: float | None
) -> TileDirectory | None:
    """Open the coarsest level that resolves `pixel_m`. Return None if no tile is in `area`."""
    finest = pyramid[max(pyramid)]
    images = {
        tile: pixels
        for first, second in sample_evenly(finest, SEAM_SAMPLE_COUNT)
        for tile in ((first, second), (first, second + 1))
        if tile in finest and (pixels := decode_tile(finest[tile].read_bytes())) is not None
    }
    direction = _find_row_direction(root, images)
    size_px = next(iter(images.values())).shape[1::-1]
    for zoom in sorted(pyramid):
        matrix = replace(TileMatrix.from_zoom(zoom), size_px=size_px)
        files = {_index_tile(key, zoom, direction): path for key, path in pyramid[zoom].items()}
        centre_px = (np.array([next(iter(files))]) + 0.5) * size_px
        latitude = matrix.make_georeference().to_lonlat(centre_px)[0, 1]
        level_pixel_m = matrix.span[0] / size_px[0] * math.cos(math.radians(latitude))
        if level_pixel_m <= PIXEL_TOLERANCE * (pixel_m or 0):
            break
    if area is not None:
        shapely.prepare(region := matrix.project_area(area))
        files = {
            (x, y): path
            for (x, y), path in files.items()
            if region.intersects(shapely.box(x, y, x + 1, y + 1))
        }
    return TileDirectory(root, matrix, files) if files else None


def _index_tile(key: Tile, zoom: int, direction: str) -> Tile:
    if direction == "right":
        return key[1], key[0]
    return (key[0], 2**zoom - 1 - key[1]) if direction == "above" else key


def _find_row_direction(root: Path, images: dict[Tile, Array]) -> str:
    descriptor = root / "tilemapresource.xml"
    if descriptor.is_file() and not re.search(r"3857|900913", read_text(descriptor, 1)):
        raise InputError(f"{root}: its tiles are not in Web Mercator. Give their source raster.")
    pairs = [
        (pixels, images[x, y + 1]) for (x, y), pixels in images.items() if (x, y + 1) in images
    ]
    if direction := find_seam_direction(pairs):
        return direction
    raise InputError(
        f"{root}: no two tiles join clearly, so rows could count from the north (XYZ) or the "
        "south (TMS). Give at least two adjacent rows of imagery, or an MBTiles file."
    )
