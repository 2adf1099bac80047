"""Test-time augmentation of descriptors."""

from collections.abc import Sequence

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import rotate_image
from agcosplace_ros.inference.engines import Descriptor

NEIGHBOUR_WEIGHT = 0.5
"""The weight of each adjacent tile relative to the tile itself (assumed)."""


def describe_with_rotations(descriptor: Descriptor, images: Sequence[Array]) -> Array:
    """Average over four 90-degree rotations, to remove residual dependence on heading.

    The paper's models expect upright images, so their inputs are not rotated.
    """
    inputs = [descriptor.resize_input(image) for image in images]
    rotations = range(4 if descriptor.architecture.keep_aspect else 1)
    total = np.sum(
        [descriptor.describe_images([np.rot90(x, k) for x in inputs]) for k in rotations], 0
    )
    return _normalize_rows(total)


def describe_photos(descriptor: Descriptor, images: Sequence[Array]) -> Array:
    """Return (variants, photos, width): each whole photo, then its centre rotated 45 degrees.

    The second variant matches a flight that is lower than the survey or crosses it diagonally.
    """
    variants = [images]
    if descriptor.architecture.keep_aspect:
        variants.append([rotate_image(image, 45) for image in images])
    return np.stack([describe_with_rotations(descriptor, variant) for variant in variants])


def describe_grid(descriptor: Descriptor, tiles: Sequence[Array], grid_indices: Array) -> Array:
    """Describe overlapping `tiles`, whose (column, row) are the rows of `grid_indices`.

    Adjacent tiles get different rotations and are then blended. Recall equals that of describing
    each tile at two headings, in half the time.
    """
    if descriptor.architecture.keep_aspect:
        tiles = [np.rot90(tile, k) for tile, k in zip(tiles, grid_indices @ (1, 2), strict=True)]
    descriptors = descriptor.describe_images(tiles)
    adjacent = np.abs(grid_indices[:, None] - grid_indices).sum(axis=2) == 1
    return _normalize_rows(descriptors + NEIGHBOUR_WEIGHT * (adjacent @ descriptors))


def _normalize_rows(descriptors: Array) -> Array:
    return descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True)
