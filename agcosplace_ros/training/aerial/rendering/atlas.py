"""All imagery as image pyramids in one device buffer, and the locations at which it is sampled."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from agcosplace_ros.core.geo import Array
from agcosplace_ros.training.aerial.scenes import Scene

PYRAMID_LEVEL_COUNT = 5
"""The largest view is downscaled 4 times, and up to 4.5 times more to simulate a coarse map."""
LOCATION_LEVEL = 3
LOCATION_STEP = 4
"""Locations lie on a grid of `LOCATION_STEP` pixels of level `LOCATION_LEVEL`: every 32 px."""
MIN_CLEARANCE_PX = 48
"""A location's distance from nodata. The smallest scene must still have one."""
MIN_TEXTURE = 1.2
"""Mean absolute Laplacian in grey levels. Meant to exclude water, not bare fields (assumed)."""
WEIGHT_PER_DATE, MAX_WEIGHTED_DATE_COUNT = 9.0, 4
"""Real change between dates is scarce, so such locations are sampled more often (assumed)."""
REGION_WEIGHT_EXPONENT = 0.6
"""Below 1, so that a large region does not dominate (assumed)."""
REGIONS_PER_BATCH = 16
NIR_FROM_RGB = np.array([[-0.9, 3.0, -1.1]])
"""For imagery with no near-infrared band: grey is unchanged, and green is brighter."""


class ImageAtlas:
    """The public tensors have one row per location."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self._pack_images([image for scene in scenes for image in scene.images])
        regions = list(dict.fromkeys(scene.region for scene in scenes))
        locations = [_find_locations(scene) for scene in scenes]
        scene_index = torch.tensor(np.repeat(np.arange(len(scenes)), [len(x) for x in locations]))

        def expand_to_locations(values: Sequence[object]) -> Tensor:
            return torch.tensor(np.array(values))[scene_index]

        date_counts = [len(scene.images) for scene in scenes]
        self.date_count = expand_to_locations(date_counts)
        self.first_image = expand_to_locations(np.cumsum([0, *date_counts[:-1]]).tolist())
        self.has_nir = expand_to_locations([scene.images[0].shape[2] == 4 for scene in scenes])
        self.min_side_px = expand_to_locations([scene.min_view_px for scene in scenes]).float()
        self.utm_from_scene = expand_to_locations([scene.utm_from_scene for scene in scenes])
        self.uncertainty_m = expand_to_locations([scene.uncertainty_m for scene in scenes])
        table = torch.tensor(np.vstack(locations), dtype=torch.float32)
        self.centre_px, self.clearance_px = table[:, :2], table[:, 2]

        region = expand_to_locations([regions.index(scene.region) for scene in scenes])
        multi_date_weight = WEIGHT_PER_DATE * self.date_count.clamp(max=MAX_WEIGHTED_DATE_COUNT)
        weights = torch.where(self.date_count > 1, multi_date_weight, 1.0).double()
        weights = weights * (region == torch.arange(len(regions))[:, None])
        self._location_cdf = _compute_cdf(weights)
        self._region_cdf = _compute_cdf(weights.sum(1) ** REGION_WEIGHT_EXPONENT)

    def _pack_images(self, images: Sequence[Array]) -> None:
        """Store each RGB + NIR pixel as one int32, so that a single gather reads it."""
        scales = 2 ** np.arange(PYRAMID_LEVEL_COUNT)[:, None]
        sizes = torch.tensor(np.vstack([-(-np.array(x.shape[1::-1]) // scales) for x in images]))
        self._width, self._height = sizes.T.contiguous()
        self._start = sizes.prod(1).cumsum(0) - sizes.prod(1)
        self._pixels = torch.empty(int(sizes.prod(1).sum()), dtype=torch.int32)
        start = 0
        for level in images:
            if level.shape[2] == 3:
                level = np.dstack([level, cv2.transform(np.ascontiguousarray(level), NIR_FROM_RGB)])
            for _ in range(PYRAMID_LEVEL_COUNT):
                packed = torch.from_numpy(level.reshape(-1).view(np.int32))
                self._pixels[start : start + len(packed)] = packed
                start, level = start + len(packed), cv2.pyrDown(level)

    def sample_locations(self, count: int) -> Tensor:
        """Return location indices. Consecutive ones share a region, so they are hard negatives."""
        strata = torch.randperm(REGIONS_PER_BATCH) + torch.rand(1, dtype=torch.float64)
        regions = torch.searchsorted(self._region_cdf, strata / REGIONS_PER_BATCH)
        shape = REGIONS_PER_BATCH, -(-count // REGIONS_PER_BATCH)
        quantiles = torch.rand(shape, dtype=torch.float64)
        locations = torch.searchsorted(self._location_cdf[regions], quantiles, right=True)
        return locations.flatten()[:count]

    def contains_points(self, image_index: Tensor, coordinates_px: Tensor) -> Tensor:
        return ((coordinates_px >= 0) & (coordinates_px <= self._get_limits(image_index))).all(1)

    def render_views(
        self, image_index: Tensor, coordinates_px: Tensor, downscale: Tensor
    ) -> Tensor:
        """Sample (B, 2, H, W) `coordinates_px`, reflected at the borders: (B, 4, H, W) in [0, 1].

        `downscale`, (B, H, W) source pixels per output pixel, selects the pyramid level.
        """
        dtype = torch.float16 if coordinates_px.is_cuda else torch.float32
        level = (downscale.log2() + 0.3).floor().clamp(0, PYRAMID_LEVEL_COUNT - 1)
        index = PYRAMID_LEVEL_COUNT * image_index[:, None, None] + level.long()
        limits = self._get_limits(image_index)
        reflected = limits - (coordinates_px.remainder(2 * limits) - limits).abs()
        x, y = (reflected * torch.exp2(-level)[:, None]).unbind(1)
        width = self._width[index]
        x, y = torch.minimum(x, width - 1.01), torch.minimum(y, self._height[index] - 1.01)
        offset = self._start[index] + y.long() * width + x.long()
        a, b, c, d = (
            self._pixels[offset + step][..., None].view(torch.uint8).to(dtype)
            for step in (0, 1, width, width + 1)
        )
        x, y = x.frac()[..., None].to(dtype), y.frac()[..., None].to(dtype)
        pixels = torch.lerp(torch.lerp(a, b, x), torch.lerp(c, d, x), y) / 255
        return pixels.permute(0, 3, 1, 2).contiguous()

    def _get_limits(self, image_index: Tensor) -> Tensor:
        index = PYRAMID_LEVEL_COUNT * image_index
        return torch.stack([self._width[index], self._height[index]], 1)[..., None, None] - 1.0


def _compute_cdf(weights: Tensor) -> Tensor:
    totals = weights.cumsum(-1)
    return totals / totals[..., -1:]


def _find_locations(scene: Scene) -> Array:
    """Return rows of x, y and the distance to nodata, in pixels. There is always at least one."""
    scale, green = 2**LOCATION_LEVEL, np.ascontiguousarray(scene.images[0][..., 1])
    for _ in range(LOCATION_LEVEL):
        green = cv2.pyrDown(green)
    valid: Array = scene.valid[::scale, ::scale].astype(np.uint8)
    valid = cv2.morphologyEx(valid, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    clearance_px = scale * cv2.distanceTransform(np.pad(valid, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    texture = cv2.blur(np.abs(cv2.Laplacian(green, cv2.CV_32F)), (13, 13))
    is_on_grid = np.zeros(valid.shape, bool)
    is_on_grid[LOCATION_STEP // 2 :: LOCATION_STEP, LOCATION_STEP // 2 :: LOCATION_STEP] = True
    is_selected = is_on_grid & (clearance_px >= MIN_CLEARANCE_PX) & (texture > MIN_TEXTURE)
    is_selected.flat[clearance_px.argmax()] |= not is_selected.any()
    rows, columns = np.nonzero(is_selected)
    return np.column_stack([columns * scale, rows * scale, clearance_px[rows, columns]])
