"""Image motion from a keyframe: sparse optical flow, started by descriptors across a long gap."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, apply_homography
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.navigate.steps import ImageMotion

SIDE_PX, WINDOW_PX = 320, 15
BORDER_PX = 14
"""Nearer the edge, windows take in padding, which does not move and would bias the tilt."""
CORNER_COUNT, REFILL_CORNER_COUNT, MIN_CORNER_COUNT = 100, 65, 16
"""The cost of tracking is in proportion, and more add little: their errors are shared."""
MAX_PHOTOMETRIC_ERROR = 0.8
"""Relative to the window's contrast. Unrelated windows give about 1.2."""
TOLERANCES_PX, PARALLAX_FRACTION = (0.5, 1.5, 3.0), 0.04
"""The tightest that fits is used: it separates water from its bank, the loosest admits a shaken
rolling shutter. Roofs and trees stand off the plane in proportion to the flow."""
MIN_INLIER_FRACTION = 0.45
"""Just under half, so that one of two surfaces always fits."""
MIN_SIGMA_PX = 0.1
"""Assumed: the interpolation bias of optical flow."""
MAX_DIRECT_GAP_S = 0.65
"""Across a longer gap the view may have turned too far for optical flow alone."""
DESCRIPTOR_COUNT = 600
MAX_STATIC_FLOW_PX, STATIC_FLOW_FRACTION = 0.8, 0.2
"""A window on burnt-in text also holds some ground, which drags it a little."""
MOVING_FLOW_PX, MIN_MOVING_COUNT = 1.0, 6
MAX_NOISE_LEVEL, MAX_NOISE_CORRELATION = 3.0, 0.33
"""In grey levels; and the fraction that a 5 x 5 blur leaves, which is 0.2 for white noise."""
STATIC_MEMORY_S = 5.0
"""How long a part of the image that stood still while the rest moved is left out: text, a skid."""


@dataclass(frozen=True)
class Keyframe:
    stamp_ns: int
    grey: Array
    lens: Lens
    corners_px: Array
    """Those that were tracked into it; refilled when it is adopted."""
    flow_px_s: Array
    """The median image velocity on arriving here, which predicts the next."""


class OpticalFlow:
    """`measure_motion` leaves the keyframe alone, so that the caller can pass over a bad frame."""

    def __init__(self) -> None:
        self.keyframe: Keyframe | None = None
        self._static_until_s = np.zeros((0, 0))
        self._detector = cv2.ORB.create(DESCRIPTOR_COUNT, 1.25, 4, 16, fastThreshold=12)

    def measure_motion(
        self, image: Array, lens: Lens, stamp_ns: int, is_moving: bool
    ) -> tuple[ImageMotion | None, Keyframe]:
        """Return the motion since the keyframe, and this frame as a possible next keyframe.

        `is_moving` says that the ground should flow, so that points at rest are not on it.
        """
        grey, key = _normalize_contrast(image), self.keyframe
        no_corners, no_flow = np.zeros((0, 2), np.float32), np.zeros(2, np.float32)
        frame = Keyframe(stamp_ns, grey, lens.resize_to(*grey.shape[::-1]), no_corners, no_flow)
        if key is None or key.lens != frame.lens or len(key.corners_px) < MIN_CORNER_COUNT:
            return None, frame
        duration_s, linked = (stamp_ns - key.stamp_ns) / 1e9, None
        if duration_s <= MAX_DIRECT_GAP_S:
            guess_px = key.corners_px + key.flow_px_s * np.float32(duration_s)
            tracks = _track_corners(key.grey, grey, key.corners_px, guess_px)
            linked = self._fit_motion(key, frame, *tracks, is_moving)
        if linked is None and (homography := self._match_descriptors(key, frame)) is not None:
            linked = self._fit_motion(key, frame, *_track_warped(key, grey, homography), is_moving)
        return linked or (None, frame)

    def adopt_keyframe(self, frame: Keyframe) -> None:
        corners_px, size_px = frame.corners_px, np.array(frame.grey.shape[::-1])
        # Corners drift off one side; once they bunch, tilt and travel can no longer be told apart.
        if len(corners_px) < REFILL_CORNER_COUNT or (np.ptp(corners_px, 0) < 0.65 * size_px).any():
            inner = np.s_[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX]
            mask = self._get_moving_mask(frame)[inner]
            found = cv2.goodFeaturesToTrack(frame.grey[inner], CORNER_COUNT, 0.005, 16, mask=mask)
            corners_px = corners_px[:0] if found is None else found.reshape(-1, 2) + BORDER_PX
        self.keyframe = replace(frame, corners_px=corners_px)

    def _get_moving_mask(self, frame: Keyframe) -> Array:
        if self._static_until_s.shape != frame.grey.shape:
            self._static_until_s = np.full(frame.grey.shape, -np.inf)
        return (self._static_until_s < frame.stamp_ns / 1e9).view(np.uint8)

    def _fit_motion(
        self, key: Keyframe, frame: Keyframe, key_px: Array, moved_px: Array, is_moving: bool
    ) -> tuple[ImageMotion, Keyframe] | None:
        flows_px = np.linalg.norm(moved_px - key_px, axis=1)
        is_static = _find_static_points(flows_px, is_moving)
        for x, y in key_px[is_static].astype(int).tolist():
            around = np.s_[y - BORDER_PX : y + BORDER_PX, x - BORDER_PX : x + BORDER_PX]
            self._static_until_s[around] = frame.stamp_ns / 1e9 + STATIC_MEMORY_S
        key_px, moved_px = key_px[~is_static], moved_px[~is_static]
        if len(key_px) < MIN_CORNER_COUNT:
            return None
        key_rays, rays = key.lens.unproject_pixels(key_px), key.lens.unproject_pixels(moved_px)
        focal_px, flow_px = key.lens.fx_px, _compute_median(flows_px[~is_static])
        for tolerance_px in TOLERANCES_PX:
            tolerance = (tolerance_px + PARALLAX_FRACTION * min(flow_px, 50)) / focal_px
            homography, _ = cv2.findHomography(key_rays, rays, cv2.RANSAC, tolerance, maxIters=80)
            if homography is None:
                continue
            errors = np.linalg.norm(apply_homography(homography, key_rays) - rays, axis=1)
            is_inlier = errors < tolerance
            if is_inlier.sum() >= max(MIN_CORNER_COUNT, MIN_INLIER_FRACTION * len(rays)):
                break
        else:
            return None
        sigma = max(_compute_median(np.minimum(errors, 2 * tolerance)), MIN_SIGMA_PX / focal_px)
        motion = ImageMotion(key_rays[is_inlier], rays[is_inlier], sigma, flow_px / focal_px)
        duration_s = (frame.stamp_ns - key.stamp_ns) / 1e9
        flow_px_s = ((moved_px - key_px)[is_inlier].mean(axis=0) / duration_s).astype(np.float32)
        return motion, replace(frame, corners_px=moved_px[is_inlier], flow_px_s=flow_px_s)

    def _match_descriptors(self, key: Keyframe, frame: Keyframe) -> Array | None:
        """Return a rough homography from the keyframe's pixels to the frame's."""
        mask = self._get_moving_mask(frame)
        key_points, key_descriptors = self._detector.detectAndCompute(key.grey, mask)
        points, descriptors = self._detector.detectAndCompute(frame.grey, mask)
        if min(len(key_points), len(points)) < MIN_CORNER_COUNT:
            return None
        neighbours = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(key_descriptors, descriptors, 2)
        pairs_px = np.array(
            [
                (key_points[best.queryIdx].pt, points[best.trainIdx].pt)
                for best, second in neighbours
                if best.distance < 0.85 * second.distance
            ]
        )
        if len(pairs_px) < MIN_CORNER_COUNT:
            return None
        homography, mask = cv2.findHomography(
            pairs_px[:, 0], pairs_px[:, 1], cv2.RANSAC, 4.0, maxIters=400
        )
        return homography if homography is not None and mask.sum() >= MIN_CORNER_COUNT else None


def is_sensor_noise(image: Array) -> bool:
    """Return whether the only detail is faint and white: a pattern that would link falsely."""
    grey = cv2.cvtColor(downscale_image(image, SIDE_PX), cv2.COLOR_RGB2GRAY).astype(np.float32)
    detail = grey - cv2.blur(grey, (WINDOW_PX, WINDOW_PX))
    energy = cv2.norm(detail)
    if energy > MAX_NOISE_LEVEL * grey.size**0.5:
        return False
    return cv2.norm(cv2.blur(detail, (5, 5))) < MAX_NOISE_CORRELATION * energy


def _find_static_points(flows_px: Array, is_moving: bool) -> Array:
    moving_px = flows_px[flows_px > MOVING_FLOW_PX]
    if len(moving_px) < max(MIN_MOVING_COUNT, 0 if is_moving else len(flows_px) / 2):
        return np.zeros(len(flows_px), bool)
    return flows_px < min(STATIC_FLOW_FRACTION * _compute_median(moving_px), MAX_STATIC_FLOW_PX)


def _compute_median(values: Array) -> float:
    return float(np.sort(values)[len(values) // 2])


def _normalize_contrast(image: Array) -> Array:
    """Flow assumes constant brightness, and exposure changes: only local contrast is kept."""
    grey = cv2.cvtColor(downscale_image(image, SIDE_PX), cv2.COLOR_RGB2GRAY)
    surround = cv2.blur(grey, (WINDOW_PX, WINDOW_PX))
    gain = 40 / max(cv2.norm(grey, surround) / grey.size**0.5, 4)
    return cv2.addWeighted(grey, gain, surround, -gain, 128)


def _is_inside(points_px: Array, grey: Array) -> Array:
    limits_px = np.array(grey.shape[::-1]) - BORDER_PX
    return ((points_px >= BORDER_PX) & (points_px < limits_px)).all(axis=1)


def _track_corners(
    key_grey: Array, grey: Array, corners_px: Array, guess_px: Array, level_count: int = 3
) -> tuple[Array, Array]:
    """Return the corners that were found again, and where."""
    moved_px, is_found, errors = cv2.calcOpticalFlowPyrLK(
        key_grey,
        grey,
        corners_px,
        guess_px,
        winSize=(WINDOW_PX, WINDOW_PX),
        maxLevel=level_count,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.02),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    contrast = cv2.blur(cv2.absdiff(key_grey, np.full_like(key_grey, 128)), (WINDOW_PX, WINDOW_PX))
    columns, rows = corners_px.astype(int).T
    errors = np.where(is_found, errors, np.inf).ravel()
    is_kept = (errors < MAX_PHOTOMETRIC_ERROR * contrast[rows, columns]) & _is_inside(
        moved_px, grey
    )
    return corners_px[is_kept], moved_px[is_kept]


def _track_warped(key: Keyframe, grey: Array, homography: Array) -> tuple[Array, Array]:
    """Track into `grey` after undoing `homography`, which leaves only parallax."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(
        grey, homography, grey.shape[::-1], flags=flags, borderValue=(128,)
    )
    corners_px = key.corners_px[_is_inside(apply_homography(homography, key.corners_px), grey)]
    if not len(corners_px):
        return corners_px, corners_px
    key_px, moved_px = _track_corners(key.grey, warped, corners_px, corners_px.copy(), 1)
    moved_px = apply_homography(homography, moved_px).astype(np.float32)
    is_kept = _is_inside(moved_px, grey)
    return key_px[is_kept], moved_px[is_kept]
