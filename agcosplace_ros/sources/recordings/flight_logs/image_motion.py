"""The motion between consecutive frames, as a signal to compare with a flight log."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.sources.recordings.frame_source import EncodedFrame

MIN_INTERVAL_S = 0.24
"""4 Hz resolves an aircraft's roll and yaw, and a radio link logs no faster."""
WORKING_SIDE_PX = 320
KEYPOINT_COUNT = 400
MIN_INLIER_COUNT = 12
"""Assumed to exceed what RANSAC finds by chance among ratio-tested matches."""


class ImageMotion(NamedTuple):
    start_ns: int
    end_ns: int
    shift: complex
    """Where the first image's centre lies in the second: right + j down, in focal lengths."""
    rotation_sine: float
    """Of the angle by which the scene turned clockwise in the image."""


class _Features(NamedTuple):
    stamp_ns: int
    rays: Array
    descriptors: Array | None
    focal_px: float


def measure_image_motion(frames: Iterable[EncodedFrame]) -> Iterator[ImageMotion]:
    detector = cv2.SIFT.create(KEYPOINT_COUNT, contrastThreshold=0.02)
    previous: _Features | None = None
    for encoded in frames:
        if previous and 0 <= encoded.stamp_ns - previous.stamp_ns < MIN_INTERVAL_S * 1e9:
            continue
        try:
            frame = encoded.decode()
        except FrameError:
            continue
        grey = cv2.cvtColor(downscale_image(frame.image, WORKING_SIDE_PX), cv2.COLOR_RGB2GRAY)
        height, width = grey.shape
        lens = (frame.lens or Lens.from_image_size(width, height)).resize_to(width, height)
        keypoints, descriptors = detector.detectAndCompute(grey, None)
        rays = lens.unproject_pixels(np.array([keypoint.pt for keypoint in keypoints]))
        current = _Features(encoded.stamp_ns, rays, descriptors, lens.fx_px)
        if previous and (motion := _estimate_motion(previous, current)):
            yield motion
        previous = current


def _estimate_motion(first: _Features, second: _Features) -> ImageMotion | None:
    if first.descriptors is None or second.descriptors is None or len(second.rays) < 2:
        return None
    neighbours = cv2.BFMatcher().knnMatch(first.descriptors, second.descriptors, k=2)
    matches = [best for best, runner_up in neighbours if best.distance < 0.8 * runner_up.distance]
    if len(matches) < MIN_INLIER_COUNT:
        return None
    similarity, inliers = cv2.estimateAffinePartial2D(
        first.rays[[match.queryIdx for match in matches]],
        second.rays[[match.trainIdx for match in matches]],
        ransacReprojThreshold=3 / second.focal_px,
    )
    if similarity is None or inliers.sum() < MIN_INLIER_COUNT:
        return None
    sine = math.sin(math.atan2(similarity[1, 0], similarity[0, 0]))
    return ImageMotion(first.stamp_ns, second.stamp_ns, complex(*similarity[:, 2]), sine)
