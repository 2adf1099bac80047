"""Appearance changes between a map and a camera: season, objects, light, sensor and optics.

The probabilities and ranges are assumed, and were checked by looking at rendered views.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from agcosplace_ros.training.aerial.rendering.image_ops import (
    blur_images,
    estimate_vegetation_mask,
    make_constant,
    make_pixel_grid,
    make_rotations,
    mix_channels,
    sample_bernoulli,
    sample_images,
    sample_object_mask,
    sample_per_image,
    sample_smooth_noise,
    sample_uniform,
    standardize_images,
)


def sample_colour_matrices(
    count: int, hue_rad: float, min_saturation: float, max_saturation: float
) -> Tensor:
    basis = functional.normalize(make_constant([[1, -1, 0], [1, 1, -2], [1, 1, 1]]))
    saturation = sample_uniform(min_saturation, max_saturation, count, 1)
    scaling = torch.diag_embed(torch.cat([saturation, saturation, torch.ones(count, 1)], 1))
    return basis.T @ scaling @ make_rotations(2, sample_uniform(-hue_rad, hue_rad, count)) @ basis


def augment_season(images: Tensor, probability: Tensor) -> Tensor:
    """Recolour and retexture regions of similar colour; dry the vegetation; add snow."""
    count, size_px = len(images), images.shape[3]
    smooth, pixels = blur_images(images, 4), torch.arange(size_px)
    denoised = blur_images(images, 2)
    for _ in range(2):
        row, column = torch.randint(size_px, (2, count))
        seed_colour = smooth[torch.arange(count), :, row, column][..., None, None]
        distance = (denoised - seed_colour).square().sum(1, keepdim=True)
        region = torch.exp(-distance / sample_per_image(0.05, 0.2, images).square())
        angle_rad = sample_uniform(0, math.pi, count, 1, 1, 1)
        phase = pixels * angle_rad.cos() + pixels[:, None] * angle_rad.sin()
        furrows = (phase * sample_uniform(0.6, 2.2, count, 1, 1, 1)).sin().to(images.dtype)
        texture = (
            furrows * (sample_per_image(0, 0.05, images) * sample_bernoulli(0.3, images))
            + sample_smooth_noise(images, 48) * sample_per_image(0, 0.04, images)
            + sample_smooth_noise(images, 12) * sample_per_image(0, 0.04, images)
        )
        offset = sample_per_image(-0.2, 0.24, images) + sample_per_image(-0.07, 0.07, images, 4)
        changed = torch.lerp(images, smooth, sample_per_image(0, 1.4, images).clamp(max=1))
        images = torch.lerp(
            images, changed + texture + offset, region * sample_bernoulli(probability, images)
        )
    dry_colour = make_constant([1.15, 1.0, 0.85, 0.9]).to(images.dtype).view(4, 1, 1)
    dry = images[:, 1:2] * (dry_colour * sample_per_image(0.7, 1.5, images))
    images = torch.lerp(
        images, dry, estimate_vegetation_mask(smooth) * sample_bernoulli(0.6 * probability, images)
    )
    grey = images[:, :3].mean(1, keepdim=True)
    roughness = blur_images((grey - blur_images(grey, 4)).abs(), 4)
    snow = torch.sigmoid(200 * (sample_per_image(0.015, 0.04, images) - roughness))
    snow = snow * torch.sigmoid(4 * (standardize_images(grey) + 0.8))
    return torch.lerp(
        images, 0.75 + 0.3 * grey, snow * sample_bernoulli(0.06 * probability, images)
    )


def augment_objects(images: Tensor, strength: Tensor) -> Tensor:
    """Replace patches by another image's, and scatter objects of the size of vehicles."""
    patches = torch.sigmoid(
        12 * (sample_smooth_noise(images, 6) - sample_per_image(0.7, 1.5, images))
    )
    images = torch.lerp(
        images, images.roll(2, 0).flip(2), patches * sample_bernoulli(0.25 * strength, images)
    )
    noise = torch.lerp(
        sample_smooth_noise(images, 56),
        sample_smooth_noise(images, 28),
        sample_bernoulli(0.4, images),
    )
    vehicles = torch.sigmoid(
        14 * (noise + 0.35 * sample_smooth_noise(images, 5) - sample_per_image(1.4, 2.2, images))
    )
    paint = (0.6 + 0.7 * sample_smooth_noise(images, 24)).clamp(0.05, 1)
    return torch.lerp(images, paint, vehicles * sample_bernoulli(0.4 * strength, images))


def augment_shadows(images: Tensor, strength: Tensor) -> Tensor:
    """Cast shadows of objects and clouds, and lighten the shadows that the imagery has."""
    grey = blur_images(images[:, :3].mean(1, keepdim=True), 2)
    in_shadow = torch.sigmoid(-5 * (standardize_images(grey) + sample_per_image(0.7, 1.4, images)))
    lift = (grey.mean(dim=(2, 3), keepdim=True) - grey) * sample_per_image(0.3, 1, images)
    lift = lift * in_shadow * sample_bernoulli(0.25 * strength, images)
    objects = sample_object_mask(images)
    sources_px = make_pixel_grid(images.shape[3]) + sample_uniform(-4.5, 4.5, len(images), 2, 1, 1)
    cast = sample_images(objects, sources_px)
    shadow = (torch.maximum(cast, sample_images(cast, sources_px)) - objects).clamp(min=0)
    shadow = shadow * (
        sample_per_image(0.3, 0.8, images) * sample_bernoulli(0.45 * strength, images)
    )
    cloud = torch.sigmoid(5 * (sample_smooth_noise(images, 5) - 0.4))
    cloud = cloud * (sample_per_image(0.2, 0.55, images) * sample_bernoulli(0.1, images))
    return (images + lift) * ((1 - shadow) * (1 - cloud))


def simulate_infrared(images: Tensor, has_nir: Tensor) -> Tensor:
    """Return (B, 3, H, W): near-infrared, colour-infrared, or a random band in place of thermal."""
    red, green, _, nir = images.split(1, 1)
    vegetation = estimate_vegetation_mask(images)
    shading = (green.clamp(min=0.01) / (blur_images(green, 8).clamp(min=0) + 0.02)).pow(
        sample_per_image(0.3, 1, images)
    )
    foliage = shading * (
        sample_per_image(0.45, 0.8, images) + 0.06 * sample_smooth_noise(images, 10)
    )
    modelled = torch.lerp(red * sample_per_image(0.6, 1, images), foliage, vegetation)
    nir = torch.lerp(nir, modelled, (1 - has_nir) * sample_per_image(0, 2, images).clamp(max=1))
    band = standardize_images(
        mix_channels(torch.randn(len(images), 1, 4) + 0.35, standardize_images(images))
    )
    band = (
        band + sample_per_image(-0.8, 0.8, images) * (band - sample_per_image(-1, 1, images)).abs()
    )
    band = torch.lerp(nir, 0.5 + 0.2 * standardize_images(band), sample_bernoulli(0.2, images))
    return torch.lerp(
        band.expand(-1, 3, -1, -1), torch.cat([nir, red, green], 1), sample_bernoulli(0.15, images)
    )


def augment_exposure(rgb: Tensor, strength: Tensor) -> Tensor:
    """Vary white balance, gamma, contrast, haze, sharpness and noise."""
    colours = torch.lerp(
        torch.eye(3), sample_colour_matrices(len(rgb), 0.45, 0.4, 1.7), strength[:, 0].float()
    )
    colours = torch.lerp(
        colours, torch.full((3, 3), 1 / 3), sample_bernoulli(0.06, rgb)[:, 0].float()
    )
    rgb = mix_channels(colours, rgb) * (1 + strength * sample_per_image(-0.12, 0.12, rgb, 3))
    rgb = rgb.clamp(2e-3, 1).pow((strength * sample_per_image(-0.45, 0.4, rgb)).exp())
    mean = rgb.mean(dim=(1, 2, 3), keepdim=True)
    gain = (sample_per_image(-0.4, 0.25, rgb) + 0.1 * sample_smooth_noise(rgb, 3)).exp()
    rgb = torch.lerp(mean, rgb, (strength * sample_per_image(-0.6, 0.55, rgb)).exp()) * gain
    blur = sample_per_image(-1.6, 1.2, rgb).clamp(max=1) * sample_bernoulli(0.6, rgb)
    rgb = torch.lerp(rgb, blur_images(rgb, 2), blur)
    noise = torch.randn_like(rgb[:, :1]) * (strength * sample_per_image(0, 0.16, rgb).square())
    return (rgb + noise).clamp(0, 1)


def augment_pairs(tiles: Tensor, frames: Tensor, is_same_date: Tensor, has_nir: Tensor) -> Tensor:
    """Turn RGB + NIR `tiles` and `frames` into one RGB batch, tiles first."""
    count = len(tiles)
    is_same_date, has_nir = (
        flag.view(-1, 1, 1, 1).to(tiles.dtype) for flag in (is_same_date, has_nir)
    )
    # Mild pairs are a survey and a flight on one day, where faint texture is all that a field has.
    is_mild = sample_bernoulli(0.2, tiles)
    strength = (1 - 0.75 * is_mild).repeat(2, 1, 1, 1)
    season_probability = ((0.2 + 0.35 * is_same_date) * (1 - is_mild)).repeat(2, 1, 1, 1)
    images = augment_season(torch.cat([tiles, frames]), season_probability)
    tiles, frames = augment_shadows(augment_objects(images, strength), strength).chunk(2)
    is_infrared = sample_bernoulli((0.11 + 0.4 * has_nir) * (1 - is_mild), frames)
    frames = torch.lerp(frames[:, :3], simulate_infrared(frames, has_nir), is_infrared)
    # A camera resolves detail that the map lacks, and a pansharpened map has coarse chroma.
    grey = frames.mean(1, keepdim=True)
    detail = (grey - blur_images(grey, 2)).roll(3, 0).flip(3)
    frames = frames + detail * (sample_per_image(-1, 1, frames).clamp(min=0) * (1 - is_mild))
    tiles = tiles[:, :3]
    chroma = tiles - tiles.mean(1, keepdim=True)
    tiles = tiles + (blur_images(chroma, 4) - chroma) * sample_bernoulli(0.3, tiles)
    # Both views share a false-colour camera, or ground of low contrast.
    false_colours = sample_colour_matrices(count, math.pi, 0.4, 2)
    colours = torch.lerp(torch.eye(3), false_colours, sample_bernoulli(0.2, tiles)[:, 0].float())
    contrast = 1 - sample_per_image(0, 0.7, tiles) * sample_bernoulli(0.1 + 0.4 * is_mild, tiles)
    rgb = mix_channels(colours.repeat(2, 1, 1), torch.cat([tiles, frames]))
    rgb = torch.lerp(rgb.mean(dim=(2, 3), keepdim=True), rgb, contrast.repeat(2, 1, 1, 1))
    return augment_exposure(rgb, strength)


def sample_border_masks(images: Tensor, probability: Tensor) -> Tensor:
    """Return (B, 1, H, W) masks that exclude two half-planes: a map's or rectified view's edge."""
    count, size_px = len(images), images.shape[3]
    normals = functional.normalize(torch.randn(count, 2, 2), dim=2)
    distances = mix_channels(
        normals, (make_pixel_grid(size_px) / size_px - 0.5).expand(count, -1, -1, -1)
    )
    is_inside = (distances < sample_uniform(0.15, 0.55, count, 2, 1, 1)).all(1, keepdim=True)
    return is_inside | (torch.rand(count, 1, 1, 1) >= probability.view(-1, 1, 1, 1))
