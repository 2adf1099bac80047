"""RootSIFT keypoints, and tentative matches between two images."""

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.maps.views import Keypoints

LOWE_RATIO = 0.85
"""Looser than the usual 0.8, since the rotation filter and RANSAC follow."""
ROTATION_TOLERANCE_DEG = 30
"""Assumed spread of keypoint rotations under perspective."""


def detect_keypoints(grey: Array, side_px: int, count: int) -> Keypoints:
    """Detects at `side_px`, and reports in the pixels of `grey`."""
    # Contrast equalization spreads keypoints over bare fields and dark photos too.
    small = cv2.createCLAHE(4.0, (4, 4)).apply(downscale_image(grey, side_px))
    sift = cv2.SIFT.create(count, contrastThreshold=0.02)
    found, raw = sift.detectAndCompute(small, None)
    size_px = np.array(grey.shape[::-1])
    if not found:
        return Keypoints(
            np.zeros((0, 2), "f4"), np.zeros(0, "f4"), np.zeros((0, 128), "u1"), size_px
        )
    sizes, angles_deg = np.array([(point.size, point.angle) for point in found], np.float32).T
    order = np.argsort(-sizes, kind="stable")
    # OpenCV's doubling of the first octave shifts keypoints by a quarter of a pixel.
    pixels = (np.array(cv2.KeyPoint.convert(found)) + 0.25) * (size_px / small.shape[::-1]) - 0.5
    roots = np.sqrt(raw / np.maximum(raw.sum(axis=1, keepdims=True), 1))
    descriptors = np.minimum(512 * roots, 255).astype(np.uint8)
    return Keypoints(pixels[order].astype("f4"), angles_deg[order], descriptors[order], size_px)


def match_keypoints(a: Keypoints, b: Keypoints, limit: int | None = None) -> Array:
    """(N, 2) indices into `a` and the `limit` largest of `b`: unique, and equally rotated."""
    return find_nearest_keypoints(a, b, limit)[0]


def find_nearest_keypoints(a: Keypoints, b: Keypoints, limit: int | None) -> tuple[Array, Array]:
    """Return the pairs of `match_keypoints`, and every other keypoint of `a` with its nearest
    neighbour. Few of the latter are correct, but a known pose can pick those out."""
    if len(a) < 2 or len(b) < 2:
        return np.zeros((0, 2), int), np.zeros((0, 2), int)
    scores = _normalize_descriptors(a.descriptors[:limit]) @ (
        _normalize_descriptors(b.descriptors[:limit]).T
    )
    rows = np.arange(len(scores))
    nearest = scores.argmax(axis=1)
    best = scores[rows, nearest]
    scores[rows, nearest] = -1
    distinct = np.flatnonzero(1 - best < LOWE_RATIO**2 * (1 - scores.max(axis=1)))
    distinct = distinct[np.argsort(-best[distinct], kind="stable")]
    all_pairs = np.column_stack([rows, nearest])
    pairs = _filter_pairs(a, b, all_pairs[distinct])
    return pairs, np.delete(all_pairs, pairs[:, 0], axis=0)


def _filter_pairs(a: Keypoints, b: Keypoints, pairs: Array) -> Array:
    # SIFT repeats a position for each dominant orientation; count it once.
    for side, keypoints in enumerate((a, b)):
        positions = np.round(keypoints.pixels[pairs[:, side]]) @ (1, 1e5)
        pairs = pairs[np.sort(np.unique(positions, return_index=True)[1])]
    rotations_deg = a.angles_deg[pairs[:, 0]] - b.angles_deg[pairs[:, 1]]
    deviations_deg = (rotations_deg - np.arange(0, 360, 10)[:, None] + 180) % 360 - 180
    consistent = np.abs(deviations_deg) < ROTATION_TOLERANCE_DEG
    return pairs[consistent[consistent.sum(axis=1).argmax()]]


def _normalize_descriptors(descriptors: Array) -> Array:
    floats = descriptors.astype(np.float32)
    return floats / (np.sqrt(np.einsum("ij,ij->i", floats, floats))[:, None] + 1e-6)
