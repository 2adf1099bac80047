"""Random camera geometry for pairs of a map tile and a drone's frame."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from agcosplace_ros.training.aerial.rendering.atlas import ImageAtlas
from agcosplace_ros.training.aerial.rendering.image_ops import (
    make_constant,
    make_rotations,
    sample_uniform,
)

# The distributions are assumed: each is meant to span what the localizer meets in flight.
PAIRS_PER_LOCATION = 2
"""Neighbouring pairs teach the descriptor to separate a location from its surroundings."""
ALIGNED_FRACTION = 3 / 8
"""These pairs share heading, scale and tilt, as images do when their fine features are matched."""
MAX_SIDE_PX = 700
FOCAL_RATIO_RANGE = (0.85, 1.35)
"""Focal length over the view's side: 1 is a 24 mm lens on a 16:9 frame of the same area."""
OBLIQUE_TILT_RANGE_RAD = (0.45, 0.92)
NADIR_TILT_SIGMA_RAD = 0.17
LEVEL_HORIZON_FRACTION = 0.6
"""Of the oblique frames; a gimbal does not roll."""
RECTIFIED_FRACTION = 0.35
"""Of the oblique frames: warped to a nadir view, with the parallax of the tilted camera."""
MAX_LOG_SCALE, MAX_ALIGNED_LOG_SCALE = 0.48, 0.13
MAX_OFFSET_SIDES = 0.22


@dataclass(frozen=True)
class PairGeometry:
    """Scene coordinates are relative to `centre_px`, which keeps float32 inverses accurate."""

    location: Tensor
    centre_px: Tensor
    side_px: Tensor
    scene_from_tile: Tensor
    scene_from_frame: Tensor
    nadir_px: Tensor
    """The point of the scene below the frame's camera."""
    is_oblique: Tensor
    is_rectified: Tensor
    aligned_count: int
    """The aligned pairs come first."""


def sample_geometry(
    atlas: ImageAtlas, count: int, size_px: int, oblique_fraction: float
) -> PairGeometry:
    location, centre_px, side_px = _sample_footprints(atlas, count)
    aligned_count = round(count * ALIGNED_FRACTION)
    is_aligned = torch.arange(count) < aligned_count
    is_oblique = torch.rand(count) < oblique_fraction
    is_rectified = is_oblique & (torch.rand(count) < RECTIFIED_FRACTION)
    camera_tilt_rad = _sample_tilts(is_oblique)
    view_tilt_rad = camera_tilt_rad * ~is_rectified[:, None]
    heading_rad, mirror = sample_uniform(0, math.tau, count), torch.randint(2, (count,)) * 2.0 - 1
    rays = _make_ray_matrices(sample_uniform(*FOCAL_RATIO_RANGE, count), size_px)

    # A first pose candidate is affine, so an aligned tile has only part of the frame's perspective.
    tile_tilt_ratio = is_aligned[:, None] * sample_uniform(0.6, 1.3, count, 1).clamp(max=1)
    tile_pose = _make_similarities(torch.zeros(count, 2), side_px, heading_rad, mirror)
    scene_from_tile, _ = _aim_cameras(tile_pose, view_tilt_rad * tile_tilt_ratio, rays, size_px)

    max_log_scale = torch.where(is_aligned, MAX_ALIGNED_LOG_SCALE, MAX_LOG_SCALE)
    any_heading_rad = sample_uniform(0, math.tau, count)
    frame_pose = _make_similarities(
        side_px[:, None] * sample_uniform(-MAX_OFFSET_SIDES, MAX_OFFSET_SIDES, count, 2),
        side_px * (max_log_scale * sample_uniform(-1, 1, count)).exp(),
        heading_rad + torch.where(is_aligned, 0.07 * torch.randn(count), any_heading_rad),
        mirror,
    )
    frame_tilt_rad = view_tilt_rad + 0.03 * torch.randn(count, 2).clamp(-2, 2)
    return PairGeometry(
        location,
        centre_px,
        side_px,
        scene_from_tile,
        _aim_cameras(frame_pose, frame_tilt_rad, rays, size_px)[0],
        _aim_cameras(frame_pose, camera_tilt_rad, rays, size_px)[1],
        is_oblique,
        is_rectified,
        aligned_count,
    )


def project_points(
    homographies: Tensor, points: Tensor, min_depth: float = 1e-3
) -> tuple[Tensor, Tensor]:
    """Map (B, 2, H, W) `points`. Also return the homogeneous coordinate, at least `min_depth`."""
    columns = homographies[..., None, None].unbind(2)
    mapped = columns[2].addcmul(columns[0], points[:, :1]).addcmul(columns[1], points[:, 1:])
    depth = mapped[:, 2:].clamp(min=min_depth)
    return mapped[:, :2] / depth, depth


def compute_downscale(homographies: Tensor, depth: Tensor) -> Tensor:
    """Return the square root of the Jacobian's determinant: scene pixels per view pixel."""
    first, second, third = homographies.unbind(1)
    determinant = (first * torch.linalg.cross(second, third)).sum(1).abs()
    return determinant.sqrt()[:, None, None] * depth[:, 0] ** -1.5


def _sample_footprints(atlas: ImageAtlas, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each tile's location index, centre and side. Nodata limits the side."""
    location = atlas.sample_locations(-(-count // PAIRS_PER_LOCATION))
    location = location[torch.arange(count) // PAIRS_PER_LOCATION]
    clearance_px, min_side_px = atlas.clearance_px[location], atlas.min_side_px[location]
    max_zoom = ((1.9 * clearance_px).clamp(max=MAX_SIDE_PX) / min_side_px).clamp(min=1.1)
    side_px = min_side_px * max_zoom ** torch.rand(count).pow(0.65)
    jitter_px = torch.minimum(clearance_px - 0.45 * side_px, side_px).clamp(min=12)
    centre_px = atlas.centre_px[location] + sample_uniform(-1, 1, count, 2) * jitter_px[:, None]
    return location, centre_px, side_px


def _sample_tilts(is_oblique: Tensor) -> Tensor:
    """Return (B, 2) rotations about the image's x and y axes."""
    count, limit_rad = len(is_oblique), OBLIQUE_TILT_RANGE_RAD[0]
    nadir_rad = (NADIR_TILT_SIGMA_RAD * torch.randn(count)).clamp(-limit_rad, limit_rad)
    angle_rad = torch.where(is_oblique, sample_uniform(*OBLIQUE_TILT_RANGE_RAD, count), nadir_rad)
    is_level = is_oblique & (torch.rand(count) < LEVEL_HORIZON_FRACTION)
    noise = torch.randn(count, 2)
    axis = torch.where(is_level[:, None], make_constant([1, 0]) + 0.08 * noise, noise)
    return angle_rad[:, None] * functional.normalize(axis)


def _make_ray_matrices(focal_ratio: Tensor, size_px: int) -> Tensor:
    centring = make_constant([[1 / size_px, 0, -0.5], [0, 1 / size_px, -0.5], [0, 0, 1]])
    return _make_scalings(1 / focal_ratio, 1 / focal_ratio) @ centring


def _make_scalings(x_scale: Tensor, y_scale: Tensor) -> Tensor:
    return torch.diag_embed(torch.stack([x_scale, y_scale, torch.ones_like(x_scale)], 1))


def _make_similarities(
    offset_px: Tensor, side_px: Tensor, heading_rad: Tensor, mirror: Tensor
) -> Tensor:
    similarities = make_rotations(2, heading_rad) @ _make_scalings(side_px * mirror, side_px)
    similarities[:, :2, 2] = offset_px
    return similarities


def _aim_cameras(
    similarities: Tensor, tilt_rad: Tensor, rays: Tensor, size_px: int
) -> tuple[Tensor, Tensor]:
    """Return scene-from-view homographies and nadir points.

    The view's centre, heading and scale at the centre are those of `similarities` at any tilt.
    """
    rotation = make_rotations(0, tilt_rad[:, 0]) @ make_rotations(1, tilt_rad[:, 1])
    recentring = torch.eye(3).repeat(len(rotation), 1, 1)
    recentring[:, :2, 2] = -rotation[:, :2, 2] / rotation[:, 2:, 2]
    height_sides = rotation[:, 2, 2] ** 1.5 / (size_px * rays[:, 0, 0])
    scene_from_level = similarities @ _make_scalings(height_sides, height_sides) @ recentring
    return scene_from_level @ rotation @ rays, scene_from_level[:, :2, 2]
