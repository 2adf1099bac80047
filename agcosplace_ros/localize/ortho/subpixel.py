"""Photometric refinement of feature matches.

The network locates a cell to about 0.7 px, with a bias towards the rendered pose. Where the frame
and the map look alike, Lucas-Kanade reaches 0.15 px, and the tilt improves in proportion.
"""

from dataclasses import replace

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, apply_homography
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.localize.ortho.frame_views import FrameView
from agcosplace_ros.localize.ortho.rendering import MARGIN_PX, Rendering
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.localize.pose_solver import Correspondences, PosePriors, fit_pose

WINDOW_PX = 13
"""Assumed: larger than a cell, and smaller than a roof."""
MAX_CORRECTION_PX = 3.0
"""Under the inlier threshold; a patch that moves farther has lost its feature."""
RESIDUAL_RATIO = 0.8
"""Assumed: a smaller reduction of the median residual may be chance."""
SIGMA_PER_RESIDUAL = 1.8
"""The same margin that the unrefined matches have."""
MIN_SIGMA_PX = 0.4
"""Assumed, for the distortion within a map."""


def refine_correspondences(
    view: FrameView, rendering: Rendering, pose: Pose, inliers: Correspondences, lens: Lens
) -> tuple[Pose, Correspondences]:
    """Return the refined `inliers` with their pose if they fit it better, else the arguments."""
    pixels_from_rays = np.linalg.inv(view.rays_from_pixels)
    pixels = apply_homography(pixels_from_rays, inliers.rays)
    rendered_px = apply_homography(
        pixels_from_rays, rendering.pose.project_points(inliers.points_m)
    )
    matched_px = _track_patches(view.image, rendering.image, pixels, rendered_px + MARGIN_PX)
    refined = replace(inliers, points_m=rendering.sample_points_m(matched_px))
    refined = refined[np.isfinite(refined.points_m[:, 0])]
    solution = fit_pose(pose, refined, PosePriors(lens), np.ones(len(refined), bool))
    if solution is None:
        return pose, inliers
    residual = float(np.median(refined.compute_errors(solution.pose)))
    if not residual < RESIDUAL_RATIO * np.median(inliers.compute_errors(pose)):
        return pose, inliers
    sigma = max(SIGMA_PER_RESIDUAL * residual, MIN_SIGMA_PX * view.ray_step)
    refined = replace(refined, sigmas=np.minimum(refined.sigmas, sigma))
    # Patches that diverged still have their coarse match.
    return solution.pose, refined[refined.find_inliers(solution.pose)]


def _track_patches(frame: Array, rendering: Array, pixels: Array, matched_px: Array) -> Array:
    """Return the positions in `rendering` of `pixels` of `frame`; `matched_px` on divergence."""
    refined_px, converged, _ = cv2.calcOpticalFlowPyrLK(
        np.pad(_normalize_detail(frame), MARGIN_PX, constant_values=128),
        _normalize_detail(rendering),
        (pixels + MARGIN_PX).astype(np.float32),
        matched_px.astype(np.float32),
        winSize=(WINDOW_PX, WINDOW_PX),
        maxLevel=0,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.02),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_near = np.abs(refined_px - matched_px).max(axis=1, keepdims=True) < MAX_CORRECTION_PX
    return np.where((converged > 0) & is_near, refined_px, matched_px)


def _normalize_detail(image: Array) -> Array:
    """Remove brightness and contrast, which differ between the sensors."""
    grey: Array = cv2.cvtColor(image, cv2.COLOR_RGBA2GRAY).astype(np.float32)
    detail: Array = (grey - cv2.blur(grey, (9, 9))) * (image[..., 3] == 255)
    contrast: Array = cv2.blur(np.abs(detail), (25, 25)) + 1
    return np.clip(128 + 28 * detail / contrast, 0, 255).astype(np.uint8)
