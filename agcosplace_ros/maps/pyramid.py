"""Orthophoto imagery at several scales, stored in square blocks and read by window.

Each level is one grid over the whole zone: pixel (0, 0) has its corner at UTM (0, 0), and rows
run south.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.blocks import BlockReader

CACHED_IMAGERY_BLOCK_COUNT = 128
"""32 MB: the surroundings of a track, at several levels."""


def make_utm_from_pixels(pixel_m: float, left_px: float = 0, top_px: float = 0) -> Array:
    """Return the matrix from the pixels of a window at (`left_px`, `top_px`) to east and north."""
    east_m, north_m = (left_px + 0.5) * pixel_m, -(top_px + 0.5) * pixel_m
    return np.array([[pixel_m, 0, east_m], [0, -pixel_m, north_m], [0, 0, 1]])


def assemble_window(
    window: Array, left: int, top: int, side: int, read_block: Callable[[int, int], Array | None]
) -> Array:
    """Copy the blocks, each `side` square, that intersect `window` into it."""
    height, width = window.shape[:2]
    for row in range(top // side, (top + height - 1) // side + 1):
        for column in range(left // side, (left + width - 1) // side + 1):
            if (block := read_block(column, row)) is not None:
                x, y = column * side - left, row * side - top
                patch = block[max(-y, 0) : height - y, max(-x, 0) : width - x]
                window[max(y, 0) : y + side, max(x, 0) : x + side] = patch
    return window


def make_empty_window(width: int, height: int) -> Array:
    nodata = np.array([*[codecs.NODATA_GREY] * 3, 0], np.uint8).view(np.uint32)
    return np.full((height, width, 1), nodata[0]).view(np.uint8)


class ImagePyramid:
    def __init__(self, read_block: BlockReader, levels_m: Sequence[float]) -> None:
        self.levels_m, self._read_block = levels_m, read_block
        self.get_imagery = lru_cache(CACHED_IMAGERY_BLOCK_COUNT)(self._read_imagery)

    def read_window(self, level: int, left: int, top: int, width: int, height: int) -> Array:
        """Return RGBA pixels of one level; alpha is zero where there is no imagery."""
        window = make_empty_window(width, height)
        return assemble_window(window, left, top, codecs.BLOCK_PX, partial(self.get_imagery, level))

    def read_window_around(self, level: int, centre_m: Array, side_px: int) -> tuple[Array, Array]:
        """Return a square RGBA window, and the matrix from its pixels to UTM."""
        pixel_m = self.levels_m[level]
        left, top = np.round(centre_m * (1, -1) / pixel_m - side_px / 2).astype(int).tolist()
        window = self.read_window(level, left, top, side_px, side_px)
        return window, make_utm_from_pixels(pixel_m, left, top)

    def resample_level(self, level: int, utm_from_image: Array, width: int, height: int) -> Array:
        """Return RGBA pixels of a north-up grid. A pixel is valid only if all its sources are."""
        level_from_utm = np.linalg.inv(make_utm_from_pixels(self.levels_m[level]))
        matrix = (level_from_utm @ utm_from_image)[:2]
        low_px = np.floor(matrix[:, 2]).astype(int)
        size_px = np.ceil(matrix @ (width, height, 1)).astype(int) - low_px + 2
        window = self.read_window(level, *low_px.tolist(), *size_px.tolist())
        matrix[:, 2] -= low_px
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        image = cv2.warpAffine(window, matrix, (width, height), flags=flags)
        image[..., 3] *= image[..., 3] == 255
        return image

    def find_covering_block(self, point_m: Array) -> tuple[int, int, int] | None:
        """Return the level, column and row of the finest block with imagery at `point_m`."""
        if np.isfinite(point_m[:2]).all():
            for level, pixel_m in enumerate(self.levels_m):
                column, x = divmod(int(point_m[0] // pixel_m), codecs.BLOCK_PX)
                row, y = divmod(int(-point_m[1] // pixel_m), codecs.BLOCK_PX)
                if (pixels := self.get_imagery(level, column, row)) is not None and pixels[y, x, 3]:
                    return level, column, row
        return None

    def _read_imagery(self, level: int, column: int, row: int) -> Array | None:
        block = self._read_block(codecs.make_key(codecs.IMAGERY, level, column, row))
        return codecs.decode_imagery(block) if block else None
