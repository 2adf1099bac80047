"""Survey photos: their thumbnails, keypoints and landmarks."""

from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, apply_homography
from agcosplace_ros.core.images import decode_jpeg
from agcosplace_ros.maps.layer import Layer
from agcosplace_ros.maps.storage.blocks import Block
from agcosplace_ros.maps.storage.codecs import KEYPOINTS, LANDMARKS, THUMBNAIL, make_key
from agcosplace_ros.maps.views import Keypoints, Landmarks, RegistrationMethod, ViewTable

CACHED_PHOTO_COUNT = 48
"""About 17 MB at 2,400 keypoints a photo: several frames' candidates and their neighbours."""
MAX_DRAWN_PHOTO_COUNT = 400
"""Bounds the time to draw a backdrop; a denser survey is subsampled evenly."""


class PhotoLayer(Layer):
    def __init__(self, views: ViewTable, read_block: Callable[[str], Block]) -> None:
        super().__init__(views, views.registration != RegistrationMethod.ORTHOPHOTO)
        self._read_block = read_block
        self.read_features = lru_cache(CACHED_PHOTO_COUNT)(self._read_features)

    def contains_point(self, point_m: Array) -> bool:
        """A photo counts within one footprint side of its camera, since it may be oblique."""
        distances_m = np.abs(self._views.position_m[self.view_ids, :2] - point_m).max(axis=1)
        return bool((distances_m < self._views.footprint_side_m[self.view_ids]).any())

    def get_view_name(self, view: int) -> str:
        return (
            self._read_block(make_key(THUMBNAIL, view))["name"].tobytes().decode(errors="replace")
        )

    def read_view_image(self, view: int) -> Array:
        return decode_jpeg(self._read_block(make_key(THUMBNAIL, view))["jpeg"])

    def read_outline_m(self, view: int) -> Array:
        return self._read_block(make_key(THUMBNAIL, view)).get(
            "corners_m", super().read_outline_m(view)
        )

    def select_covering_views(self) -> Array:
        return self.view_ids

    def clear_cache(self) -> None:
        self.read_features.cache_clear()

    def find_nearest_views(self, point_m: Array, count: int) -> list[int]:
        """Return up to `count` photos whose footprints are nearest to `point_m`, nearest first."""
        centres_m = self._views.footprint_centre_m[self.view_ids]
        distances_m = np.linalg.norm(centres_m - point_m[:2], axis=1)
        order = np.argsort(distances_m)[:count]
        nearest = self.view_ids[order]
        return nearest[distances_m[order] < self._views.footprint_side_m[nearest]].tolist()

    def draw_imagery(self, canvas: Array, utm_from_canvas: Array) -> None:
        """Each pixel comes from the photo with the nearest camera, which distorts it least."""
        canvas_from_utm, size_px = np.linalg.inv(utm_from_canvas), np.array(canvas.shape[1::-1])
        cameras_px = apply_homography(canvas_from_utm, self._views.position_m[self.view_ids, :2])
        radii_px = 2 * self._views.footprint_side_m[self.view_ids, None] * canvas_from_utm[0, 0]
        is_near = ((cameras_px > -radii_px) & (cameras_px < size_px + radii_px)).all(axis=1)
        selected = np.flatnonzero(is_near)
        best_distances_px = np.where(canvas[..., 3] > 127, np.float32(0), np.float32(np.inf))
        for index in selected[:: len(selected) // MAX_DRAWN_PHOTO_COUNT + 1]:
            if projection := self._project_photo(self.view_ids[index], canvas_from_utm, size_px):
                box, pixels = projection
                rows, columns = np.ogrid[box]
                distances_px = np.hypot(columns - cameras_px[index, 0], rows - cameras_px[index, 1])
                is_better = (pixels[..., 3] == 255) & (distances_px < best_distances_px[box])
                canvas[box][is_better] = pixels[is_better]
                best_distances_px[box][is_better] = distances_px[is_better]

    def _project_photo(
        self, view: int, canvas_from_utm: Array, size_px: Array
    ) -> tuple[tuple[slice, slice], Array] | None:
        """Return the canvas box that the photo's footprint touches, and its RGBA pixels there."""
        block = self._read_block(make_key(THUMBNAIL, view))
        if "corners" not in block:
            return None
        outline_px = apply_homography(canvas_from_utm, block["corners_m"])
        low_px = np.clip(outline_px.min(axis=0), 0, size_px).astype(int)
        high_px = np.clip(outline_px.max(axis=0), 0, size_px).astype(int)
        if (high_px <= low_px).any():
            return None
        image = cv2.cvtColor(decode_jpeg(block["jpeg"]), cv2.COLOR_RGB2RGBA)
        corners_px, outline_px = block["corners"] * image.shape[1::-1], outline_px - low_px
        homography = cv2.getPerspectiveTransform(corners_px.astype("f4"), outline_px.astype("f4"))
        pixels = cv2.warpPerspective(image, homography, tuple((high_px - low_px).tolist()))
        mask = np.zeros(pixels.shape[:2], np.uint8)
        cv2.fillConvexPoly(mask, outline_px.astype(np.int32), (1,))
        pixels[..., 3] *= mask
        return np.s_[low_px[1] : high_px[1], low_px[0] : high_px[0]], pixels

    def _read_features(self, view: int) -> tuple[Keypoints, Landmarks]:
        return (
            Keypoints.from_block(self._read_block(make_key(KEYPOINTS, view))),
            Landmarks.from_block(self._read_block(make_key(LANDMARKS, view))),
        )
