"""Rendering of camera images from a raster on flat ground."""

import math
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from agcosplace_ros.core.geo import EARTH_RADIUS_M, Array, apply_homography, make_axis_rotation
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.sources.rasters.raster import Grid, Raster

TILE_PX = 384
# 85 MB, which holds several 720p views at two levels of detail.
CACHED_TILES = 192
# Each level of detail is this much coarser than the last.
LEVEL_RATIO = math.sqrt(2)
# Ends the subdivision at the horizon, where no block has a single level of detail.
SMALLEST_BLOCK_PX = 8
# Ground further away than this many heights is drawn as haze, which bounds the tiles read.
VISIBLE_HEIGHTS = 15
HAZE_RGB = (196, 208, 220)


class SimulatedCamera:
    """Reads only the tiles in view, at the detail the view needs. Missing ground is black."""

    def __init__(self, raster_path: Path, lens: Lens) -> None:
        self.raster = Raster(raster_path)
        self.zone = self.raster.zone
        self.lens = lens
        self._west_m, _, _, self._north_m = self.raster.get_bounds(self.zone)
        self._pinhole, self._distortion = _make_equivalent_pinhole(lens)
        self._get_tile = lru_cache(CACHED_TILES)(self._read_tile)

    def render_image(
        self, east_m: float, north_m: float, height_agl_m: float, R_enu_from_camera: Array
    ) -> Array:
        """Return RGB from a position in `zone`. The attitude is relative to true north."""
        convergence_deg = self.zone.compute_convergence_deg(*self.zone.to_latlon(east_m, north_m))
        rays = make_axis_rotation(2, convergence_deg) @ R_enu_from_camera
        rays = rays @ np.linalg.inv(self._pinhole.matrix)
        utm_height_m = height_agl_m * compute_utm_scale(east_m)
        # To metres right of and below the raster's corner, as the tiles are laid out.
        right_m, below_m = east_m - self._west_m, self._north_m - north_m
        ground_from_pixel = (
            np.array([[utm_height_m, 0, -right_m], [0, -utm_height_m, -below_m], [0, 0, -1]]) @ rays
        )
        image = np.empty((self._pinhole.height_px, self._pinhole.width_px, 3), np.uint8)
        self._render_block(image, ground_from_pixel, rays)
        if self._distortion is None:
            return image
        return cv2.remap(image, self._distortion, None, cv2.INTER_LINEAR)

    def _render_block(self, block: Array, ground_from_pixel: Array, ray_from_pixel: Array) -> None:
        """Halve the block until one level of detail suits all of it."""
        height, width = block.shape[:2]
        corners: Array = np.array([[0.0, 0], [width, 0], [0, height], [width, height]]) - 0.5
        rays = corners @ ray_from_pixel[:, :2].T + ray_from_pixel[:, 2]
        visible = -rays[:, 2] * VISIBLE_HEIGHTS > np.linalg.norm(rays, axis=1)
        is_smallest = max(height, width) <= SMALLEST_BLOCK_PX
        if visible.all():
            corners_m = apply_homography(ground_from_pixel, corners)
            steps: Array = np.eye(2)[:, None]
            neighbours_m = apply_homography(ground_from_pixel, corners + steps)
            pixel_m = np.linalg.norm(neighbours_m - corners_m, axis=2).max(axis=0)
            pixel_m = np.maximum(pixel_m, self.raster.pixel_m)
            if is_smallest or pixel_m.max() < 1.7 * pixel_m.min():
                self._warp_block(block, ground_from_pixel, corners_m, float(pixel_m.mean()))
                return
        elif is_smallest or (rays[:, 2] > 0).all():
            block[:] = HAZE_RGB
            return
        x, y = (width // 2, 0) if width > height else (0, height // 2)
        shift = np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])
        self._render_block(block[: y or height, : x or width], ground_from_pixel, ray_from_pixel)
        self._render_block(block[y:, x:], ground_from_pixel @ shift, ray_from_pixel @ shift)

    def _warp_block(
        self, block: Array, ground_from_pixel: Array, outline: Array, target_pixel_m: float
    ) -> None:
        level = int(math.log(target_pixel_m / self.raster.pixel_m, LEVEL_RATIO) + 0.25)
        pixel_m = self.raster.pixel_m * LEVEL_RATIO**level
        left, top = np.floor(outline.min(axis=0) / pixel_m).astype(int) - 2
        right, bottom = np.ceil(outline.max(axis=0) / pixel_m).astype(int) + 2
        rows = [
            [
                self._get_tile(level, x, y)[
                    max(top - y, 0) : bottom - y, max(left - x, 0) : right - x
                ]
                for x in range(left - left % TILE_PX, right, TILE_PX)
            ]
            for y in range(top - top % TILE_PX, bottom, TILE_PX)
        ]
        patch = np.vstack([np.hstack(row) for row in rows])
        to_patch = np.array(
            [[1 / pixel_m, 0, -left - 0.5], [0, 1 / pixel_m, -top - 0.5], [0, 0, 1]]
        )
        block[:] = cv2.warpPerspective(
            patch,
            to_patch @ ground_from_pixel,
            (block.shape[1], block.shape[0]),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        )

    def _read_tile(self, level: int, left_px: int, top_px: int) -> Array:
        pixel_m = self.raster.pixel_m * LEVEL_RATIO**level
        west_m, north_m = self._west_m + left_px * pixel_m, self._north_m - top_px * pixel_m
        return self.raster.read_rgb(Grid(self.zone, west_m, north_m, pixel_m, TILE_PX, TILE_PX))[0]


def compute_utm_scale(east_m: float) -> float:
    """Return UTM metres per metre on the ground."""
    return 0.9996 * (1 + ((east_m - 500_000) / EARTH_RADIUS_M) ** 2 / 2)


def _make_equivalent_pinhole(lens: Lens) -> tuple[Lens, Array | None]:
    """Return an undistorted lens with the same field of view, and the remap table from it."""
    if not (lens.fisheye or any(lens.distortion)):
        return lens, None
    pixels = np.mgrid[: lens.height_px, : lens.width_px][::-1].reshape(2, -1).T
    # A pinhole cannot see 90 degrees off its axis, so a fisheye's rim is cut at 72.
    ideal = np.clip(lens.unproject_pixels(pixels), -3, 3) * (lens.fx_px, lens.fy_px)
    cx_px, cy_px = 1 - ideal.min(axis=0)
    ideal += (cx_px, cy_px)
    width_px, height_px = (math.ceil(size) + 2 for size in ideal.max(axis=0))
    pinhole = Lens(width_px, height_px, lens.fx_px, lens.fy_px, cx_px, cy_px)
    return pinhole, ideal.reshape(lens.height_px, lens.width_px, 2).astype(np.float32)
