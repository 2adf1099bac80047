"""Buildings and trees for flat imagery: a random height field that follows its edges.

The ranges of the random values are assumed, and were checked by looking at rendered views.
"""

import torch
from torch import Tensor

from agcosplace_ros.training.aerial.rendering.image_ops import (
    blur_images,
    estimate_vegetation_mask,
    make_pixel_grid,
    sample_bernoulli,
    sample_images,
    sample_object_mask,
    sample_per_image,
    sample_smooth_noise,
    sample_uniform,
    standardize_images,
)

HEIGHT_STEP_COUNT = 12
"""Each step is one pass over the batch, so the count bounds the rendering time."""
MIN_WALL_PX = 2.5
"""A hit this far below the top of an object is on its wall."""


def trace_height_field(images: Tensor, parallax_px: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ray-march a height field in [0, 1]; height 1 displaces a pixel by `parallax_px`.

    Returns the height that each ray hits, the hit's distance below the top in pixels, and whether
    it is vegetation. All are (B, 1, H, W).
    """
    vegetation = estimate_vegetation_mask(images)
    is_dark = torch.sigmoid(-4 * standardize_images(images[:, 1:2]))
    crowns = blur_images(vegetation * is_dark, 4) * (0.8 + 0.25 * sample_smooth_noise(images, 20))
    objects = sample_object_mask(images) * (1 - vegetation)
    large_objects = torch.lerp(
        blur_images(objects, 8), blur_images(objects, 16), sample_bernoulli(0.45, images)
    )
    objects = torch.lerp(blur_images(objects, 4), large_objects, sample_bernoulli(0.8, images))
    roofs = torch.sigmoid(40 * (objects - sample_per_image(0.3, 0.5, images))) * (
        0.7 + 0.3 * sample_smooth_noise(images, 5)
    ).clamp(0.2, 1)
    trees = crowns.clamp(0, 1) * sample_per_image(0.2, 0.9, images)
    field = torch.maximum(roofs, trees).float()
    grid = make_pixel_grid(images.shape[3])
    hit_height = top_height = field.clamp(max=1 / HEIGHT_STEP_COUNT)
    for step in range(1, HEIGHT_STEP_COUNT):
        level = step / HEIGHT_STEP_COUNT
        height = sample_images(field, torch.add(grid, parallax_px, alpha=-level))
        is_hit = height >= level
        hit_height = torch.where(
            is_hit, height.clamp(max=level + 1 / HEIGHT_STEP_COUNT), hit_height
        )
        top_height = torch.where(is_hit, torch.maximum(height, top_height), top_height)
    # The top of a wall is read 2 px behind the hit, where the height field's edge has ended.
    length_px = parallax_px.square().sum(1, keepdim=True).sqrt()
    behind_px = grid - parallax_px * (hit_height - 2 / (length_px + 1))
    top_height, is_tree = sample_images(
        torch.cat([field, (trees > roofs).float()], 1), behind_px
    ).split(1, 1)
    depth_px = (top_height - hit_height).clamp(min=0) * length_px
    return hit_height, depth_px, is_tree.to(images.dtype)


def paint_walls(images: Tensor, source_px: Tensor, depth_px: Tensor, is_tree: Tensor) -> Tensor:
    """Draw facades with windows on buildings, and shaded foliage on the sides of trees."""
    storeys = (depth_px * sample_uniform(0.5, 1.5, len(images), 1, 1, 1)).sin().to(images.dtype)
    bays = (source_px * sample_uniform(-1.3, 1.3, len(images), 2, 1, 1)).sum(1, keepdim=True).sin()
    windows = torch.sigmoid(6 * storeys) * torch.sigmoid(
        6 * (bays.to(images.dtype) + sample_per_image(0, 1.5, images))
    )
    shade = (sample_per_image(0.2, 0.9, images) + 0.18 * sample_smooth_noise(images, 10)).clamp(
        0.05, 1
    )
    facade = (
        shade
        * (1 - windows * sample_per_image(-0.4, 0.8, images).clamp(min=0))
        * sample_per_image(0.88, 1.12, images, 4)
    )
    wall = (depth_px / MIN_WALL_PX - 0.5).clamp(0, 1).to(images.dtype)
    foliage = (0.85 + 0.3 * sample_smooth_noise(images, 64)).clamp(min=0.2)
    images = images * (1 + (foliage - 1) * wall * is_tree)
    return torch.lerp(
        images, facade, wall * (1 - is_tree) * sample_per_image(0.5, 1.5, images).clamp(max=1)
    )
