"""One zoom level of a tile pyramid, as a source of pixels."""

import io
import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
import shapely
from PIL import Image
from rasterio import Affine
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.geo import Array
from agcosplace_ros.messages.images import PILLOW_ERRORS
from agcosplace_ros.sources.crs import WGS84_SEMI_MAJOR_M, transform_from_lonlat
from agcosplace_ros.sources.rasters.georeference import Georeference
from agcosplace_ros.sources.rasters.pixel_source import Patch, PixelBox, PixelSource

WEB_MERCATOR = "EPSG:3857"
MAX_TILE_SIDE_PX = 4096
PIXEL_TOLERANCE = 1.25
"""A level this much coarser than requested is used, since the next has four times the tiles."""
MAX_SEAM_RATIO = 0.7
"""The true seam must differ less than this fraction of any other pairing of edges. Assumed."""

Tile = tuple[int, int]
"""Column, and row counted from the north."""


@dataclass(frozen=True)
class TileMatrix:
    identifier: str
    crs: str
    origin: tuple[float, float]
    """The outer corner of tile (0, 0), in the CRS."""
    span: tuple[float, float]
    """The width and height of a tile, in the CRS."""
    size_px: tuple[int, int] = (256, 256)

    @classmethod
    def from_zoom(cls, zoom: int) -> "TileMatrix":
        half_m = math.pi * WGS84_SEMI_MAJOR_M
        return cls(str(zoom), WEB_MERCATOR, (-half_m, half_m), (2 * half_m / 2**zoom,) * 2)

    def make_georeference(self) -> Georeference:
        x_step, y_step = np.divide(self.span, self.size_px)
        transform = Affine(x_step, 0, self.origin[0], 0, -y_step, self.origin[1])
        return Georeference.from_transform(self.crs, transform)

    def project_area(self, area: BaseGeometry) -> BaseGeometry:
        """Convert a region in (longitude, latitude) to units of tiles."""

        def project(lonlat: Array) -> Array:
            return (transform_from_lonlat(self.crs, lonlat) - self.origin) / self.span * (1, -1)

        return shapely.transform(area.segmentize(0.01), project)


class TileSource(PixelSource):
    def __init__(self, name: str, matrix: TileMatrix, tiles: Iterable[Tile]) -> None:
        self.name, self.matrix, self.tiles = name, matrix, set(tiles)
        self.georeference = matrix.make_georeference()
        indices = np.array(list(self.tiles))
        self.extent = self._make_box(indices.min(axis=0), indices.max(axis=0) + 1)

    @abstractmethod
    def load_tile(self, tile: Tile) -> Array | None:
        """Return RGBA pixels, or None for a hole."""

    def read_patch(self, box: PixelBox, downscale: float) -> Patch:
        first = np.array(box[:2]) // self.matrix.size_px
        end = -(-np.array(box[2:]) // self.matrix.size_px)
        width, height = (max(round(side / downscale), 1) for side in self.matrix.size_px)
        columns, rows = end - first
        canvas = np.zeros((rows * height, columns * width, 4), np.uint8)
        for column, row in product(range(columns), range(rows)):
            tile = int(first[0] + column), int(first[1] + row)
            if tile in self.tiles and (pixels := self.load_tile(tile)) is not None:
                top, left = row * height, column * width
                canvas[top : top + height, left : left + width] = cv2.resize(
                    pixels, (width, height), interpolation=cv2.INTER_AREA
                )
        colours = cv2.cvtColor(canvas, cv2.COLOR_RGBA2RGB)
        return Patch(colours, np.ascontiguousarray(canvas[..., 3]), self._make_box(first, end))

    def compute_outline(self) -> BaseGeometry:
        corners = np.array(list(self.tiles)).reshape(-1, 2) * self.matrix.size_px
        boxes = shapely.box(*corners.T, *(corners + self.matrix.size_px).T)
        return shapely.union_all(boxes).simplify(0)

    def _make_box(self, first: Array, end: Array) -> PixelBox:
        return PixelBox(*(np.array([first, end]) * self.matrix.size_px).ravel().tolist())


def decode_tile(data: bytes) -> Array | None:
    """Return RGBA pixels, or None if `data` is not a complete 8-bit image."""
    try:
        with Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "TIFF")) as image:
            if max(image.size) > MAX_TILE_SIDE_PX or image.mode.startswith(("I", "F")):
                return None
            return np.asarray(image.convert("RGBA"))
    except (*PILLOW_ERRORS, Image.DecompressionBombError):
        return None


def is_blank_tile(pixels: Array) -> bool:
    """Servers fill tiles outside their coverage with black, white or transparency."""
    return not pixels[..., 3].any() or pixels[..., :3].max() == 0 or pixels[..., :3].min() == 255


def find_seam_direction(pairs: Iterable[tuple[Array, Array]]) -> str | None:
    """Return where the second tile of each pair joins the first: below, above or right.

    A wrong row order would place imagery in the other hemisphere, so it is measured.
    """
    differences: dict[str, list[Array]] = {"below": [], "above": [], "right": []}
    for first, second in pairs:
        if first.shape == second.shape:
            edges = (first[-1], second[0]), (first[0], second[-1]), (first[:, -1], second[:, 0])
            for direction, (a, b) in zip(differences, edges, strict=True):
                is_opaque = (a[:, 3] == 255) & (b[:, 3] == 255)
                is_varied = np.ptp(a[:, :3], axis=0).any() or np.ptp(b[:, :3], axis=0).any()
                if is_opaque.any() and is_varied:
                    differences[direction].append(np.abs(a[is_opaque].astype(int) - b[is_opaque]))
    errors = sorted(
        (float(np.vstack(values).mean()), direction)
        for direction, values in differences.items()
        if values
    )
    is_clear = len(errors) > 1 and errors[0][0] < MAX_SEAM_RATIO * errors[1][0]
    return errors[0][1] if is_clear else None


def sample_evenly(tiles: Iterable[Tile], count: int) -> list[Tile]:
    ordered = sorted(tiles)
    count = min(count, len(ordered))
    return [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]
