"""Orthophotos: overlapping square views of an image pyramid, and their local features."""

import math
from functools import cached_property, lru_cache, partial
from itertools import product

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, apply_homography
from agcosplace_ros.maps.layer import Layer
from agcosplace_ros.maps.manifest import Manifest
from agcosplace_ros.maps.pyramid import ImagePyramid, assemble_window, make_utm_from_pixels
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.blocks import BlockReader
from agcosplace_ros.maps.storage.codecs import BLOCK_PX, NODATA_GREY
from agcosplace_ros.maps.views import RegistrationMethod, ViewTable

TILE_PX = 176
"""The side of an orthophoto view, in pixels of its level. Fixed by the map format."""
STRIDE_PX = 128
"""Between views. Half of it costs four times as much, for up to 3 points of recall at 20."""
FEATURE_STEP_PX = 16
"""Coarse features are stored for every second cell, which quarters the cost of a proposal."""
CACHED_FEATURE_BLOCK_COUNT = 256
"""25 MB: the proposals of one global search."""
MAX_WINDOW_PX = 1536
"""Bounds the cost of rendering through a homography that reaches the horizon."""
TYPICAL_SIDE_M = 100.0
"""The footprint of a typical frame, taken from 90 m."""
TEXTURE_CELL_PX = 16
BARE_CONTRAST, TEXTURED_CONTRAST = 1.0, 4.0
"""Mean absolute high-pass grey level. Assumed: water is below the first, and a town above both."""


class OrthoLayer(ImagePyramid, Layer):
    def __init__(self, views: ViewTable, read_block: BlockReader, manifest: Manifest) -> None:
        ImagePyramid.__init__(self, read_block, manifest.ground_levels_m)
        Layer.__init__(self, views, views.registration == RegistrationMethod.ORTHOPHOTO)
        self._max_sigma_m = manifest.ground_sigma_m
        self._first_view_level = manifest.first_view_level
        self._get_features = lru_cache(CACHED_FEATURE_BLOCK_COUNT)(self._read_features)
        self._get_texture = lru_cache(CACHED_FEATURE_BLOCK_COUNT)(self._measure_texture)

    def get_level(self, view: int) -> int:
        return int(self._views.level[view])

    def get_sigma_m(self, point_m: Array) -> float:
        """Return the standard deviation of the imagery's georeferencing error at `point_m`."""
        address = self.find_covering_block(point_m)
        block = self._read_block(codecs.make_key(codecs.IMAGERY, *address)) if address else None
        return float((block or {}).get("sigma_m", self._max_sigma_m))

    def get_texture(self, point_m: Array) -> float:
        """Return 0 for unmapped or featureless ground around `point_m`, up to 1 for a town."""
        if not (address := self.find_covering_block(point_m)):
            return 0.0
        level, side = max(address[0], self._select_typical_level()), TILE_PX // TEXTURE_CELL_PX
        centre = point_m[:2] * (1, -1) // (self.levels_m[level] * TEXTURE_CELL_PX)
        left, top = (centre.astype(int) - side // 2).tolist()
        window, read_block = np.zeros((side, side)), partial(self._get_texture, level)
        return float(
            assemble_window(window, left, top, BLOCK_PX // TEXTURE_CELL_PX, read_block).mean()
        )

    def read_features_around(self, level: int, centre_m: Array, side: int) -> tuple[Array, Array]:
        """Return (side, side, C) coarse features, zero where there is no imagery, and the matrix
        from the pixels of their window to UTM."""
        pixel_m, block_side = self.levels_m[level], BLOCK_PX // FEATURE_STEP_PX
        centre = centre_m[:2] * (1, -1) / (pixel_m * FEATURE_STEP_PX)
        left, top = np.round(centre - (side - 1) / 2).astype(int).tolist()
        window = np.zeros((side, side, self._feature_width), np.float32)
        assemble_window(window, left, top, block_side, partial(self._get_features, level))
        return window, make_utm_from_pixels(pixel_m, left * FEATURE_STEP_PX, top * FEATURE_STEP_PX)

    @cached_property
    def _feature_width(self) -> int:
        """The width is the model's. Any view has features in a block under one of its corners."""
        view = int(self.view_ids[0])
        level = self.get_level(view)
        corners = self.read_outline_m(view) * (1, -1) // (BLOCK_PX * self.levels_m[level])
        blocks = (self._get_features(level, *corner) for corner in corners.astype(int).tolist())
        return next((block.shape[2] for block in blocks if block is not None), 0)

    def render_image(self, utm_from_image: Array, width: int, height: int) -> Array:
        """Render RGBA pixels through a homography, from the available level nearest in scale."""
        steps = np.array([[0, 0], [1, 0], [0, 1]]) + (width / 2, height / 2)
        centre_m, right_m, below_m = apply_homography(utm_from_image, steps)
        pixel_m = math.sqrt(abs(np.linalg.det([right_m - centre_m, below_m - centre_m]))) + 1e-9
        level = self._select_level(pixel_m)
        corners = np.array([[0, 0], [width, 0], [0, height], [width, height]])
        radius_m = np.abs(apply_homography(utm_from_image, corners) - centre_m).max()
        level = max(level, (self.find_covering_block(centre_m) or [0])[0])
        side_px = int(min(2 * radius_m / self.levels_m[level] + 4, MAX_WINDOW_PX))
        window, utm_from_window = self.read_window_around(level, centre_m, side_px)
        return cv2.warpPerspective(
            window,
            np.linalg.inv(utm_from_window) @ utm_from_image,
            (width, height),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=(NODATA_GREY, NODATA_GREY, NODATA_GREY, 0),
        )

    def contains_point(self, point_m: Array) -> bool:
        return self.find_covering_block(point_m) is not None

    def get_view_name(self, view: int) -> str:
        east_m, north_m = self._views.footprint_centre_m[view]
        side_m = self._views.footprint_side_m[view]
        return f"{side_m:.0f} m tile at {east_m:.0f} E {north_m:.0f} N"

    def read_view_image(self, view: int) -> Array:
        centre_m = self._views.footprint_centre_m[view]
        return self.read_window_around(self.get_level(view), centre_m, TILE_PX)[0][..., :3].copy()

    def select_covering_views(self) -> Array:
        """Return one tile for each `STRIDE_PX` square of the level nearest to `TYPICAL_SIDE_M`."""
        levels = np.unique(self._views.level[self.view_ids])
        level = levels[np.abs(levels - self._select_typical_level()).argmin()]
        tiles = np.flatnonzero(self._views.level == level)
        cells = self._views.footprint_centre_m[tiles] // (STRIDE_PX * self.levels_m[level])
        return tiles[np.unique(cells, axis=0, return_index=True)[1]]

    def draw_imagery(self, canvas: Array, utm_from_canvas: Array) -> None:
        """Coarser levels fill in where the imagery is too coarse for the nearest."""
        pixel_m = utm_from_canvas[0, 0]
        for level in range(self._select_level(pixel_m), len(self.levels_m)):
            step_px = int(np.clip(MAX_WINDOW_PX * self.levels_m[level] / pixel_m, 1, MAX_WINDOW_PX))
            for top, left in product(*(range(0, size, step_px) for size in canvas.shape[:2])):
                patch = canvas[top : top + step_px, left : left + step_px]
                if not patch[..., 3].all():
                    utm_from_patch = utm_from_canvas @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
                    pixels = self.resample_level(level, utm_from_patch, *patch.shape[1::-1])
                    np.copyto(patch, pixels, where=patch[..., 3:] == 0)

    def clear_cache(self) -> None:
        for cache in self.get_imagery, self._get_features, self._get_texture:
            cache.cache_clear()

    def _select_level(self, pixel_m: float) -> int:
        """A finer level is preferred by 10%, since resampling blurs."""
        return int(np.abs(np.log(np.array(self.levels_m) / pixel_m) + 0.1).argmin())

    def _select_typical_level(self) -> int:
        return max(self._select_level(TYPICAL_SIDE_M / TILE_PX), self._first_view_level)

    def _read_features(self, level: int, column: int, row: int) -> Array | None:
        block = self._read_block(codecs.make_key(codecs.FEATURES, level, column, row))
        return codecs.decode_features(block) if block else None

    def _measure_texture(self, level: int, column: int, row: int) -> Array | None:
        if (pixels := self.get_imagery(level, column, row)) is None:
            return None
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGBA2GRAY).astype(np.float32)
        # The edge of the imagery is not texture.
        is_interior = cv2.erode(pixels[..., 3], np.ones((9, 9), np.uint8)) > 0
        detail = np.abs(grey - cv2.blur(grey, (9, 9))) * is_interior
        size = (BLOCK_PX // TEXTURE_CELL_PX,) * 2
        contrast = cv2.resize(detail, size, interpolation=cv2.INTER_AREA)
        return np.clip((contrast - BARE_CONTRAST) / (TEXTURED_CONTRAST - BARE_CONTRAST), 0, 1)
