"""Alignment of a frame with the orthophoto, and the pose candidate that follows.

The map is rendered from a pose, and each feature cell of the frame is matched against the whole
rendering. At a wrong location few of those matches are consistent with any one camera.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from agcosplace_ros.core.geo import apply_homography
from agcosplace_ros.core.records import Match
from agcosplace_ros.localize.candidates import MapError, PoseCandidate
from agcosplace_ros.localize.ortho.dense import FeatureGrid, extract_features, match_fine_features
from agcosplace_ros.localize.ortho.frame_views import FrameView, FrameViews
from agcosplace_ros.localize.ortho.rendering import MARGIN_PX, Rendering, render_view
from agcosplace_ros.localize.ortho.subpixel import refine_correspondences
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.localize.pose_solver import (
    INDEPENDENT_POINTS,
    Correspondences,
    PosePriors,
    PoseSolution,
    refine_pose,
)
from agcosplace_ros.maps.store import Map

INLIER_THRESHOLD_PX = 4.0
"""Half a cell."""
CELL_SIGMA_PX = 1.3
"""A third of the inlier threshold."""
MIN_INLIERS = 12
"""Three times the minimal sample of a homography."""
MIN_PLANAR_FRACTION = 0.06
"""Typical of a wrong location, so a pose is not worth fitting."""
RELIEF_FRACTION = 0.04
"""The sigma of unmapped relief that the score tolerates, as a fraction of the camera's height."""
TILT_SIGMA_RAD = 0.3
"""Damps the fit while few cells match. The final fit has no such prior."""
UNKNOWN_SLOPE_SIGMA, SLOPE_RADIUS_M, SLOPE_EXPONENT = 0.036, 30.0, -0.35
"""The mean slope of a footprint falls with its radius. These cover the errors from 50 and from
120 m over one hilly site."""
MIN_RELIEF_SIGMA_M = 0.5
"""Assumed error of the best DEM."""
COARSE_PIXEL_M = 3.0
"""With larger ground pixels a match's own error exceeds the map's, so it is refined once more."""
RELIEF_SLOPE_RATIO = 0.5
"""Assumed: trees and buildings cluster, so they tilt the mean plane as about four points would."""
INDEPENDENT_POINTS_PER_SCORE2 = 20.0
"""A low score indicates parallax and chance inliers. This makes real errors match their sigmas."""
UNKNOWN_TERRAIN_SIGMA_M = 1500.0
"""Without a DEM the ground is at altitude 0; three sigmas cover nearly all inhabited land."""
TERRAIN_DATUM_SIGMA_M = 40.0
"""Covers an unknown vertical datum: the geoid is within 106 m of the ellipsoid."""


@dataclass(frozen=True)
class Alignment:
    solution: PoseSolution
    correspondences: Correspondences
    score: float
    """The mean of two inlier fractions: of a homography, and of a pose that tolerates relief."""
    moved_px: float
    """How far the matches were from their predicted positions, at the 90th percentile."""
    rendering: Rendering

    @property
    def pose(self) -> Pose:
        return self.solution.pose

    @property
    def range_m(self) -> float:
        return math.dist(self.pose.position_m, self.solution.ground_point_m)

    def compute_displacement(self, other: Pose) -> float:
        """Return how far `other` moves the inliers in the image, as a median in ray units."""
        points_m = self.correspondences.points_m[self.solution.inliers][::4]
        offsets = other.project_points(points_m) - self.pose.project_points(points_m)
        return float(np.median(np.nan_to_num(np.linalg.norm(offsets, axis=1), nan=np.inf)))


class OrthoMatcher:
    def __init__(self, site: Map, views: FrameViews) -> None:
        self._map, self._views, self._lens = site, views, views.lens

    def align_view(self, view: FrameView, poses: Sequence[Pose]) -> list[Alignment | None]:
        """Render, match and fit once from each of `poses`, with one batch for the network."""
        renderings = [render_view(self._map, view, pose) for pose in poses]
        images = [rendering.image for rendering in renderings if rendering]
        features = iter(extract_features(images, view.extractor))
        return [
            self._fit_alignment(view, pose, rendering, next(features)) if rendering else None
            for pose, rendering in zip(poses, renderings, strict=True)
        ]

    def make_candidate(
        self, alignment: Alignment, score: float, log_likelihood_ratio: float
    ) -> PoseCandidate | None:
        """Fit again, with the relief and the slope that the residuals suggest."""
        site, pose, view = self._map, alignment.pose, self._views.original
        inliers = alignment.correspondences[alignment.solution.inliers]
        pose, inliers = refine_correspondences(view, alignment.rendering, pose, inliers, self._lens)
        if alignment.range_m * view.ray_step > COARSE_PIXEL_M:
            view = self._views.magnified
            if rendering := render_view(site, view, pose):
                pose, inliers = refine_correspondences(view, rendering, pose, inliers, self._lens)
        has_dem = site.terrain.is_mapped(inliers.points_m).mean() > 0.9
        relief_sigma_m = max(_estimate_relief_sigma_m(pose, inliers), MIN_RELIEF_SIGMA_M)
        radius_m = math.sqrt(inliers.points_m[:, :2].var(axis=0).sum()) + 1e-3
        slope_sigma = UNKNOWN_SLOPE_SIGMA * (radius_m / SLOPE_RADIUS_M) ** SLOPE_EXPONENT
        if has_dem:
            # A DEM as coarse as the footprint is assumed to remove half of the slope.
            slope_sigma *= min((site.terrain.source_pixel_m or 0) / radius_m, 0.5)
        priors = PosePriors(
            self._lens,
            math.hypot(slope_sigma, RELIEF_SLOPE_RATIO * relief_sigma_m / radius_m),
            relief_sigma_m,
            min(INDEPENDENT_POINTS_PER_SCORE2 * alignment.score**2, INDEPENDENT_POINTS),
        )
        solution = refine_pose(pose, inliers, priors, np.ones(len(inliers), bool))
        if solution is None:
            return None
        map_error = MapError(
            site.ortho.get_sigma_m(solution.ground_point_m),
            TERRAIN_DATUM_SIGMA_M if has_dem else UNKNOWN_TERRAIN_SIGMA_M,
        )
        return PoseCandidate.from_solution(
            solution, inliers, priors, map_error, score, log_likelihood_ratio
        )

    def make_match(self, candidate: PoseCandidate, tile: int) -> Match:
        views, lens = self._map.views, self._lens
        in_frame = lens.project_rays(candidate.inlier_rays) / (lens.width_px, lens.height_px)
        offsets_m = candidate.inlier_points_m[:, :2] - views.footprint_centre_m[tile]
        in_view = offsets_m * (1, -1) / views.footprint_side_m[tile] + 0.5
        inside = ((in_view > 0) & (in_view < 1)).all(axis=1)
        return Match(tile, in_frame[inside], in_view[inside])

    def _fit_alignment(
        self, view: FrameView, pose: Pose, rendering: Rendering, rendered: FeatureGrid
    ) -> Alignment | None:
        cells = view.features
        margin = MARGIN_PX // view.extractor.layout.cell_px
        is_mapped = rendered.valid.reshape(-1, rendered.columns)[margin:-margin, margin:-margin]
        is_mapped = cells.valid & is_mapped.ravel()
        matched_px = match_fine_features(cells, rendered)
        points_m = rendering.sample_points_m(matched_px)
        offsets_px = np.abs(matched_px - MARGIN_PX - cells.pixels).max(axis=1)
        near = is_mapped & (offsets_px < 2 * MARGIN_PX) & np.isfinite(points_m[:, 0])
        if near.sum() < MIN_INLIERS:
            return None
        pixels, matched_px = cells.pixels[near], matched_px[near]
        homography, _ = cv2.findHomography(
            pixels, matched_px, cv2.RANSAC, INLIER_THRESHOLD_PX, maxIters=300
        )
        if homography is None:
            return None
        errors_px = np.linalg.norm(apply_homography(homography, pixels) - matched_px, axis=1)
        planar = errors_px < INLIER_THRESHOLD_PX
        if planar.sum() < max(MIN_INLIERS, MIN_PLANAR_FRACTION * is_mapped.sum()):
            return None
        sigmas = np.full(len(pixels), CELL_SIGMA_PX * view.ray_step)
        correspondences = Correspondences(view.cell_rays[near], points_m[near], sigmas)
        height_m = pose.position_m[2] - np.median(points_m[near, 2])
        priors = PosePriors(
            self._lens, relief_sigma_m=RELIEF_FRACTION * height_m, tilt_sigma_rad=TILT_SIGMA_RAD
        )
        solution = refine_pose(pose, correspondences, priors, planar)
        if solution is None:
            return None
        # A homography has two more degrees of freedom than a pose; a true match needs neither.
        inlier_count = ((planar & solution.inliers).sum() + solution.inlier_count) / 2
        # Chance agreement grows with the square root of the overlap, so this keeps it constant.
        score = float(inlier_count / math.sqrt(is_mapped.sum() * len(is_mapped)))
        moved_px = float(np.percentile(offsets_px[near][planar], 90))
        return Alignment(solution, correspondences, score, moved_px, rendering)


def _estimate_relief_sigma_m(pose: Pose, inliers: Correspondences) -> float:
    """Relief is the excess of the residuals along the image's vertical over those across it."""
    errors = (inliers.rays - pose.project_points(inliers.points_m)) @ (1, 1j)
    parallax = pose.compute_jacobian(inliers.points_m)[..., 5] @ (1, 1j)
    excess = np.sum((errors * parallax.conj()) ** 2).real / np.sum(np.abs(parallax) ** 4)
    return math.sqrt(max(excess, 0))
