"""Resampled copies of a frame for the network: as taken, zoomed, or rectified to nadir."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, apply_homography, make_axis_rotation
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.inference.engines import LocalFeatureExtractor
from agcosplace_ros.localize.ortho.dense import FeatureGrid, extract_features
from agcosplace_ros.maps.ortho_layer import NODATA_GREY, TILE_PX

TRANSPARENT = (NODATA_GREY, NODATA_GREY, NODATA_GREY, 0)
DETAIL_ZOOM = 1.5
"""Part of the score's definition: the thresholds of every model are calibrated with it."""
RECTIFIED_DIP_RATIO = 0.42
"""A rectified view ends at this fraction of the frame's steepest dip, where its resolution has
fallen to about a quarter."""
MIN_RECTIFIED_DIP_RAD = math.radians(10)
SOURCE_ZOOM = 2
"""Rectification magnifies the far ground, so it reads a larger copy of the frame."""


@dataclass(frozen=True)
class FrameView:
    image: Array
    """RGBA, without lens distortion."""
    rays_from_pixels: Array
    """The homography from the pixels of `image` to x / z and y / z of the real camera."""
    extractor: LocalFeatureExtractor

    @property
    def size_px(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[0]

    @cached_property
    def ray_step(self) -> float:
        """The size of the central pixel in ray units: the reciprocal of the focal length."""
        depth = self.rays_from_pixels[2] @ (self.size_px[0] / 2, self.size_px[1] / 2, 1)
        return math.sqrt(abs(np.linalg.det(self.rays_from_pixels) / depth**3))

    @cached_property
    def features(self) -> FeatureGrid:
        return extract_features([self.image], self.extractor)[0]

    @cached_property
    def cell_rays(self) -> Array:
        return apply_homography(self.rays_from_pixels, self.features.pixels)


class FrameViews:
    """The views of one frame, each computed on first use."""

    def __init__(self, image: Array, lens: Lens, extractor: LocalFeatureExtractor) -> None:
        self.image, self.lens, self._extractor = image, lens, extractor
        # A frame has the area of a tile, whatever size the descriptor takes.
        self._shape = replace(extractor.architecture, image_px=TILE_PX, keep_aspect=True)
        self._size_px = self._shape.compute_input_size(image.shape[1], image.shape[0])

    @cached_property
    def original(self) -> FrameView:
        return self._resample(1)

    @cached_property
    def zoomed(self) -> FrameView:
        """Also rotated by 180 degrees, so that its errors are independent of the original's."""
        view = self._resample(DETAIL_ZOOM)
        width, height = view.size_px
        rotation = np.array([[-1, 0, width - 1], [0, -1, height - 1], [0, 0, 1.0]])
        return FrameView(
            cv2.flip(view.image, -1), view.rays_from_pixels @ rotation, self._extractor
        )

    @cached_property
    def magnified(self) -> FrameView:
        """At about the working size of a frame; too large for the network."""
        return self._resample(3)

    @cached_property
    def mirrored(self) -> "FrameViews":
        lens = replace(self.lens, cx_px=self.lens.width_px - 1 - self.lens.cx_px)
        return FrameViews(cv2.flip(self.image, 1), lens, self._extractor)

    def rectify(self, R_camera_from_nadir: Array) -> FrameView | None:
        """Return the near ground as a nadir camera would see it; None if no ground is in view."""
        source = self._rectification_source
        samples = np.indices((24, 24)).reshape(2, -1).T / 23 * source.size_px
        rays = apply_homography(source.rays_from_pixels, samples)
        directions = np.column_stack([rays, np.ones(len(rays))]) @ R_camera_from_nadir
        dips_rad = np.arcsin(directions[:, 2] / np.linalg.norm(directions, axis=1))
        near = dips_rad > max(RECTIFIED_DIP_RATIO * dips_rad.max(), MIN_RECTIFIED_DIP_RAD)
        if near.mean() < 0.1:
            return None
        ground = directions[near, :2] / directions[near, 2:]
        # The footprint is a trapezium: crop its corners, or much of the view would be empty.
        left, right = np.percentile(ground[:, 0], (6, 94))
        top, bottom = ground[:, 1].min(), ground[:, 1].max()
        size_px = self._shape.compute_input_size(right - left, bottom - top)
        scale = math.sqrt((right - left) * (bottom - top) / math.prod(size_px))
        nadir_from_pixels = np.array(
            [
                [scale, 0, (left + right - scale * size_px[0]) / 2],
                [0, scale, bottom - scale * size_px[1]],
                [0, 0, 1],
            ]
        )
        rays_from_pixels = R_camera_from_nadir @ nadir_from_pixels
        image = cv2.warpPerspective(
            source.image,
            np.linalg.inv(source.rays_from_pixels) @ rays_from_pixels,
            size_px,
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderValue=TRANSPARENT,
        )
        return FrameView(image, rays_from_pixels, self._extractor)

    @cached_property
    def _rectification_source(self) -> FrameView:
        return self._resample(SOURCE_ZOOM)

    def _resample(self, zoom: float) -> FrameView:
        lens = self.lens.resize_to(*(16 * round(zoom * side / 16) for side in self._size_px))
        image = resize_image(self.image, lens.width_px, lens.height_px)
        image = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
        if lens.fisheye or any(lens.distortion):
            maps = _compute_undistortion_maps(lens)
            image = cv2.remap(image, maps, None, cv2.INTER_LINEAR, borderValue=TRANSPARENT)
        return FrameView(image, np.linalg.inv(lens.matrix), self._extractor)


def make_camera_from_nadir(down_in_camera: Array, upright: bool = False) -> Array:
    """Return the rotation from a nadir camera at the same position to the real one.

    It is the smallest such rotation; with `upright`, the one with the horizon at the top.
    """
    x, y, z = down_in_camera.tolist()
    azimuth = make_axis_rotation(2, math.degrees(math.atan2(-x, y)))
    rotation = azimuth @ make_axis_rotation(0, -math.degrees(math.atan2(math.hypot(x, y), z)))
    return rotation if upright else rotation @ azimuth.T


@lru_cache(maxsize=6)
def _compute_undistortion_maps(lens: Lens) -> Array:
    pixels = np.indices((lens.width_px, lens.height_px)).T
    rays = apply_homography(np.linalg.inv(lens.matrix), pixels.reshape(-1, 2))
    return lens.project_rays(rays).astype(np.float32).reshape(pixels.shape)
