"""The network's local features, and their correlation."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.inference.correlation import (
    find_nearest_features,
    find_nearest_rotated_features,
)
from agcosplace_ros.inference.engines import LocalFeatureExtractor

_NEIGHBOUR_OFFSETS = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])


@dataclass(frozen=True)
class FeatureGrid:
    """An image's local features, row by row."""

    coarse: Array
    fine: Array
    pixels: Array
    valid: Array
    columns: int
    extractor: LocalFeatureExtractor


def extract_features(
    images: Sequence[Array], extractor: LocalFeatureExtractor
) -> list[FeatureGrid]:
    """Run the network on a batch of RGBA `images`. Transparent cells are invalid."""
    outputs = extractor.extract_features([cv2.cvtColor(x, cv2.COLOR_RGBA2RGB) for x in images])
    cell_px = extractor.layout.cell_px
    return [
        FeatureGrid(
            coarse.reshape(-1, coarse.shape[2]),
            fine.reshape(-1, fine.shape[2]),
            np.indices(coarse.shape[1::-1]).T.reshape(-1, 2) * float(cell_px),
            image[::cell_px, ::cell_px, 3].ravel() == 255,
            coarse.shape[1],
            extractor,
        )
        for image, (coarse, fine) in zip(images, outputs, strict=True)
    ]


def match_coarse_features(frame: FeatureGrid, targets: Array) -> tuple[Array, Array, Array]:
    """For each of the (N, C) `targets`, return its best cell of `frame` at any heading, their
    similarity, and the rotation between them as a unit complex number."""
    keys = frame.coarse * frame.valid[:, None]
    return find_nearest_rotated_features(frame.extractor, targets, keys)


def match_fine_features(frame: FeatureGrid, target: FeatureGrid) -> Array:
    """For images at one heading and scale: return each cell's best target pixel."""
    layout, keys = frame.extractor.layout, target.fine * target.valid[:, None]
    best = find_nearest_features(frame.extractor, frame.fine, keys)
    limits = target.columns - 1, len(keys) // target.columns - 1
    cells = np.column_stack([best % target.columns, best // target.columns])
    near = np.clip(cells[:, None] + _NEIGHBOUR_OFFSETS, 0, limits)
    scores = np.einsum("nc,nkc->nk", frame.fine, keys[near[..., 0] + target.columns * near[..., 1]])
    weights = np.exp((scores - scores[:, 4:5]) / layout.temperature)
    weights *= layout.cell_px / weights.sum(axis=1, keepdims=True)
    return (weights[..., None] * near).sum(axis=1)
