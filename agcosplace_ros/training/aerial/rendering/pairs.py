"""Pairs of views of one location: a map tile, and a drone's frame from another date."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agcosplace_ros.training.aerial.rendering.appearance import augment_pairs, sample_border_masks
from agcosplace_ros.training.aerial.rendering.atlas import ImageAtlas
from agcosplace_ros.training.aerial.rendering.cameras import (
    PairGeometry,
    compute_downscale,
    project_points,
    sample_geometry,
)
from agcosplace_ros.training.aerial.rendering.image_ops import (
    make_constant,
    make_pixel_grid,
    sample_images,
    sample_smooth_noise,
    sample_uniform,
)
from agcosplace_ros.training.aerial.rendering.parallax import (
    MIN_WALL_PX,
    paint_walls,
    trace_height_field,
)

# The distributions are assumed: each is meant to span what the localizer meets in flight.
OBLIQUE_FRACTION = 0.45
MIN_RAY_DESCENT = 0.12
"""Pixels whose rays descend less, about 6 degrees below the horizon, are black."""
COARSE_MAP_FRACTION, MAX_MAP_COARSENESS = 0.5, 4.5
MAX_OBJECT_HEIGHT_RATIO = 0.33
"""Of the camera's height."""
MAX_PARALLAX_PX = 36
"""3 px for each step of the ray marching."""
SAME_GROUND_DISTANCE_SIDES = 0.45
"""Views whose centres are closer than this many view sides overlap too much to be negatives."""


@dataclass(frozen=True)
class PairBatch:
    images: Tensor
    """(2 B, 3, H, W) RGB in [0, 1]: the tiles, then the frames."""
    cells_in_tile: Tensor
    """(B, cells, 2): the position in the tile of each cell of the frame, in cells; NaN if none."""
    rotations_rad: Tensor
    """(B, cells): the local rotation from the frame to the tile."""
    footprints: Tensor
    """(B, 5) rows for `find_same_ground`: scene, easting, northing, side and uncertainty."""
    aligned_count: int


@dataclass(frozen=True)
class _Views:
    images: Tensor
    """(B, 4, H, W) RGB + NIR."""
    source_px: Tensor
    """(B, 2, H, W), relative to `PairGeometry.centre_px`."""
    is_valid: Tensor
    is_matchable: Tensor
    """False on walls, which a map does not show, and beyond the scene."""


@torch.no_grad()
def render_pairs(
    atlas: ImageAtlas,
    count: int,
    size_px: int,
    cell_px: int,
    augment: bool = True,
    oblique_fraction: float = OBLIQUE_FRACTION,
) -> PairBatch:
    """Random numbers come from torch's generator. Without `augment`, only the geometry varies."""
    geometry = sample_geometry(atlas, count, size_px, oblique_fraction)
    date_count = atlas.date_count[geometry.location]
    tile_date = (sample_uniform(0, 0.999, count) * date_count).long()
    date_step = 1 + (sample_uniform(0, 0.999, count) * (date_count - 1)).long()
    tile_image, frame_image = (
        atlas.first_image[geometry.location] + date
        for date in (tile_date, (tile_date + date_step) % date_count)
    )
    tiles = _render_tiles(atlas, geometry, tile_image, size_px, augment)
    frames = _render_frames(atlas, geometry, frame_image, size_px, augment)
    is_valid = torch.cat([tiles.is_valid, frames.is_valid])
    if augment:
        has_nir = atlas.has_nir[geometry.location]
        images = augment_pairs(tiles.images, frames.images, date_count == 1, has_nir)
        probability = torch.cat([torch.full((count,), 0.08), 0.04 + 0.5 * geometry.is_rectified])
        is_valid &= sample_border_masks(images, probability)
    else:
        images = torch.cat([tiles.images, frames.images])[:, :3]
    return PairBatch(
        images * is_valid,
        *_compute_correspondences(geometry, frames, is_valid, cell_px),
        _compute_footprints(atlas, geometry),
        geometry.aligned_count,
    )


def find_same_ground(footprints: Tensor) -> Tensor:
    """Return (B, B): whether two pairs overlap."""
    scene, east_m, north_m, sides_m, uncertainty_m = footprints.T
    distances_m = torch.hypot(east_m[:, None] - east_m, north_m[:, None] - north_m)
    # Two photos may overlap by more than their geotags show.
    distances_m -= (uncertainty_m[:, None] + uncertainty_m) * (scene[:, None] != scene)
    return distances_m < SAME_GROUND_DISTANCE_SIDES * torch.maximum(sides_m[:, None], sides_m)


def _render_tiles(
    atlas: ImageAtlas, geometry: PairGeometry, image_index: Tensor, size_px: int, augment: bool
) -> _Views:
    count, homographies = len(image_index), geometry.scene_from_tile
    source_px, depth = project_points(homographies, make_pixel_grid(size_px), MIN_RAY_DESCENT)
    is_coarse = torch.rand(count, 1, 1) < COARSE_MAP_FRACTION * augment
    coarseness = torch.where(is_coarse, sample_uniform(1, MAX_MAP_COARSENESS, count, 1, 1), 1.0)
    downscale = compute_downscale(homographies, depth) * coarseness
    origin_px = geometry.centre_px[..., None, None]
    images = atlas.render_views(image_index, source_px + origin_px, downscale)
    is_valid = _find_valid_pixels(images, depth)
    return _Views(images, source_px, is_valid, is_valid)


def _render_frames(
    atlas: ImageAtlas, geometry: PairGeometry, image_index: Tensor, size_px: int, augment: bool
) -> _Views:
    """With `augment`, the flat view is rendered first, to derive a height field from it."""
    count, homographies = len(image_index), geometry.scene_from_frame
    grid, origin_px = make_pixel_grid(size_px), geometry.centre_px[..., None, None]
    source_px, depth = project_points(homographies, grid, MIN_RAY_DESCENT)
    downscale = compute_downscale(homographies, depth)
    images = atlas.render_views(image_index, source_px + origin_px, downscale)
    is_wall = torch.zeros_like(depth, dtype=torch.bool)
    if augment:
        # A ray meets the height h, in camera heights, a fraction h of the way to the nadir point.
        to_nadir_px = geometry.nadir_px[..., None, None] - source_px
        ratio = sample_uniform(-0.2, 1, count).clamp(min=0) ** 1.3
        ratio = ratio * MAX_OBJECT_HEIGHT_RATIO * torch.where(geometry.is_oblique, 1.0, 0.7)
        top_px = source_px + ratio.view(-1, 1, 1, 1) * to_nadir_px
        parallax_px = grid - project_points(torch.linalg.inv_ex(homographies).inverse, top_px)[0]
        length_px = parallax_px.square().sum(1, keepdim=True).sqrt()
        parallax_px = parallax_px * (MAX_PARALLAX_PX / length_px.clamp(min=MAX_PARALLAX_PX))
        height, wall_depth_px, is_tree = trace_height_field(images, parallax_px)
        hit_px = grid - parallax_px * height
        relief = sample_uniform(-0.03, 0.05, count, 1, 1, 1).clamp(min=0)
        limit_px = geometry.side_px.view(-1, 1, 1, 1)
        hills_px = relief * sample_smooth_noise(height, 4) * to_nadir_px.clamp(-limit_px, limit_px)
        source_px = project_points(homographies, hit_px, MIN_RAY_DESCENT)[0] + hills_px
        images = atlas.render_views(image_index, source_px + origin_px, downscale)
        images = paint_walls(images, hit_px, wall_depth_px, is_tree)
        is_wall = (wall_depth_px >= MIN_WALL_PX) & (is_tree <= 0.5)
    is_inside = atlas.contains_points(image_index, source_px + origin_px)[:, None]
    return _Views(images, source_px, _find_valid_pixels(images, depth), is_inside & ~is_wall)


def _find_valid_pixels(images: Tensor, depth: Tensor) -> Tensor:
    return (depth > MIN_RAY_DESCENT) & (images[:, :3].amax(1, keepdim=True) > 0)


def _compute_correspondences(
    geometry: PairGeometry, frames: _Views, is_valid: Tensor, cell_px: int
) -> tuple[Tensor, Tensor]:
    size_px, at_cells = (
        is_valid.shape[3],
        (..., slice(None, None, cell_px), slice(None, None, cell_px)),
    )
    is_tile_valid, is_frame_valid = is_valid.chunk(2)
    tile_from_scene = torch.linalg.inv_ex(geometry.scene_from_tile).inverse
    in_tile_px = project_points(tile_from_scene, frames.source_px[at_cells])[0]
    is_visible = (frames.is_matchable & is_frame_valid)[at_cells]
    is_visible = is_visible & (sample_images(is_tile_valid.float(), in_tile_px) > 0.5)
    is_visible &= ((in_tile_px >= 0) & (in_tile_px <= size_px - cell_px)).all(1, keepdim=True)
    cells_in_tile = torch.where(is_visible, in_tile_px / cell_px, torch.nan)

    tile_from_frame = tile_from_scene @ geometry.scene_from_frame
    origin, x_end, y_end = (
        project_points(
            tile_from_frame, make_pixel_grid(size_px)[at_cells] + make_constant(step).view(2, 1, 1)
        )[0]
        for step in ([0, 0], [1, 0], [0, 1])
    )
    # The rotation of the similarity nearest to the Jacobian.
    x_axis, y_axis = x_end - origin, y_end - origin
    rotations_rad = torch.atan2(x_axis[:, 1] - y_axis[:, 0], x_axis[:, 0] + y_axis[:, 1])
    return cells_in_tile.flatten(2).transpose(1, 2), rotations_rad.flatten(1)


def _compute_footprints(atlas: ImageAtlas, geometry: PairGeometry) -> Tensor:
    location = geometry.location
    affine = atlas.utm_from_scene[location]
    centres_m = (affine[..., :2] * geometry.centre_px[:, None]).sum(2) + affine[..., 2]
    sides_m = geometry.side_px * affine[..., 0].norm(dim=1)
    columns = atlas.first_image[location], centres_m, sides_m, atlas.uncertainty_m[location]
    return torch.column_stack(columns)
