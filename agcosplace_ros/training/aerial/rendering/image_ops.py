"""Random fields and filters for (B, C, H, W) image batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def make_constant(values: Sequence[Any]) -> Tensor:
    """Return `values` as float32 on the default device, without synchronizing a CUDA stream."""
    constant = torch.tensor(values, dtype=torch.float32, device="cpu")
    return constant.to(torch.empty(0).device, non_blocking=True)


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def sample_per_image(low: float, high: float, images: Tensor, channel_count: int = 1) -> Tensor:
    return sample_uniform(low, high, len(images), channel_count, 1, 1).to(images.dtype)


def sample_bernoulli(probability: float | Tensor, images: Tensor) -> Tensor:
    return (sample_per_image(0, 1, images) < probability).to(images.dtype)


def sample_smooth_noise(images: Tensor, cell_count: int) -> Tensor:
    """Return (B, 1, H, W) Gaussian noise, interpolated from `cell_count` values along each axis."""
    noise = torch.randn(len(images), 1, cell_count, cell_count, dtype=images.dtype)
    return resize_images(noise, images.shape[2:])


def make_interpolation_matrix(input_px: int, output_px: int, dtype: torch.dtype) -> Tensor:
    position = ((torch.arange(output_px) + 0.5) * (input_px / output_px) - 0.5).clamp(
        0, input_px - 1
    )
    return (1 - (position[:, None] - torch.arange(input_px)).abs()).clamp(min=0).to(dtype)


def resize_images(images: Tensor, size_px: Sequence[int]) -> Tensor:
    """Upsample bilinearly. Matrix products use a GPU fully for a large batch of small images."""
    rows = make_interpolation_matrix(images.shape[2], size_px[0], images.dtype)
    columns = make_interpolation_matrix(images.shape[3], size_px[1], images.dtype)
    return rows @ (images @ columns.T)


def blur_images(images: Tensor, factor: int) -> Tensor:
    return resize_images(functional.avg_pool2d(images, factor), images.shape[2:])


def standardize_images(images: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(images, dim=(1, 2, 3), keepdim=True)
    return (images - mean) / (deviation + 1e-3)


def mix_channels(matrices: Tensor, images: Tensor) -> Tensor:
    return (matrices.to(images.dtype) @ images.flatten(2)).unflatten(2, images.shape[2:])


def make_rotations(axis: int, angles_rad: Tensor) -> Tensor:
    i, j = (axis + 1) % 3, (axis + 2) % 3
    matrices = torch.eye(3).repeat(len(angles_rad), 1, 1)
    matrices[:, i, i] = matrices[:, j, j] = angles_rad.cos()
    matrices[:, j, i], matrices[:, i, j] = angles_rad.sin(), -angles_rad.sin()
    return matrices


def make_pixel_grid(size_px: int) -> Tensor:
    """Return the (1, 2, H, W) x and y coordinates of a square image."""
    steps = torch.arange(size_px, dtype=torch.float32)
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"))[None]


def sample_images(images: Tensor, coordinates_px: Tensor) -> Tensor:
    """Sample square `images` bilinearly at (B, 2, H, W) `coordinates_px`, clamped to the border."""
    grid = (coordinates_px * (2 / (images.shape[3] - 1)) - 1).permute(0, 2, 3, 1)
    sampled = functional.grid_sample(
        images.float(), grid, padding_mode="border", align_corners=True
    )
    return sampled.to(images.dtype)


def sample_object_mask(images: Tensor) -> Tensor:
    """Threshold a random colour projection, so that parallax and shadows follow real edges."""
    weights = torch.randn(len(images), 1, images.shape[1]) + sample_uniform(
        -0.5, 1.5, len(images), 1, 1
    )
    projection = standardize_images(blur_images(mix_channels(weights, images), 2))
    return torch.sigmoid(6 * (projection - sample_per_image(0.3, 1.3, images)))


def estimate_vegetation_mask(images: Tensor) -> Tensor:
    """Threshold the normalized excess-green index at a random level."""
    red, green, blue = blur_images(images[:, :3], 2).split(1, 1)
    excess_green = (2 * green - red - blue) / (red + green + blue + 0.1)
    level = 0.5 * excess_green.mean(dim=(2, 3), keepdim=True) + sample_per_image(0.01, 0.06, images)
    return torch.sigmoid(50 * (excess_green - level))
