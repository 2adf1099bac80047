"""The input and output records of a map match. Positions are UTM east, north and altitude."""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, compute_worst_axis_sigma
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Candidate, Match, Reason
from agcosplace_ros.localize.pose import POSITION, Pose
from agcosplace_ros.localize.pose_solver import (
    FOCAL,
    SLOPE,
    Correspondences,
    PosePriors,
    PoseSolution,
    compute_ambiguity_covariance,
)

TRUE_DENSITY_NATS = math.log(0.8 / 0.02)
"""Converts the tail probability of a wrong score to a ratio of densities: true scores spread over
about 0.8, and the wrong tail falls by a factor of e every 0.02."""
ACCEPTANCE_LOG_LIKELIHOOD_RATIO = math.log(10_000) - TRUE_DENSITY_NATS
"""One false acceptance in 10,000 searches of unmapped ground."""
MAX_LOG_LIKELIHOOD_RATIO = 20.0
"""Far beyond what any calibration supports."""
REGION_SIGMAS = 3.5
"""Holds 99.8% of a two-dimensional normal error."""
ORTHOPHOTO_SUBMAP_ID = -1
UNMODELLED_LENS_FRACTION = 0.18
"""Assumed pointing error, in radians for each unit of `Lens.focal_sigma`."""


@dataclass(frozen=True)
class SearchRegion:
    position_m: Array
    """(3,): the predicted camera. Its altitude is ignored without `R_map_from_camera`."""
    sigma_m: float
    """Horizontal, relative to the map."""
    R_map_from_camera: Array | None = None
    """Enables a match at the predicted pose, without retrieval."""

    @property
    def radius_m(self) -> float:
        return REGION_SIGMAS * self.sigma_m

    def contains_position(self, position_m: Array, sigma_m: float) -> bool:
        """Return whether a camera at `position_m`, measured to `sigma_m`, may be in the region."""
        distance_m = math.dist(position_m[:2], self.position_m[:2])
        return distance_m < REGION_SIGMAS * math.hypot(self.sigma_m, sigma_m)


@dataclass(frozen=True)
class MapError:
    """Standard deviations of the map's georeferencing, common to all matches at one location."""

    horizontal_m: float
    altitude_m: float
    heading_deg: float = 0.0
    submap_id: int = ORTHOPHOTO_SUBMAP_ID


@dataclass(frozen=True)
class PoseCandidate:
    """A pose from the image alone. No stated attitude, height or prediction has entered it."""

    position_m: Array
    R_map_from_camera: Array | None
    """None for a `place` candidate, which has only a position."""
    covariance: Array
    """6 x 6, of the error that `Pose.apply_error` takes, given the focal length and the slope.
    It omits the map's error, and is correlated between frames that overlap."""
    map_sigma_m: float
    """The horizontal error of the map and the lens model, which never averages away."""
    map_altitude_sigma_m: float
    ground_point_m: Array
    """The centroid of the inliers."""
    score: float
    """Comparable within one frame: an inlier fraction on an orthophoto, a count on photos."""
    log_likelihood_ratio: float
    """Against the best wrong location of a search of this size, in nats. It cannot account for
    an exact copy of the ground outside the map."""
    submap_id: int = ORTHOPHOTO_SUBMAP_ID
    """Candidates with one id share the map's offset."""
    map_heading_sigma_deg: float = 0.0
    log_focal: float = 0.0
    """The pose holds for exp(`log_focal`) times the frame's focal length."""
    log_focal_sigma: float = 0.0
    focal_jacobian: Array = field(default_factory=lambda: np.zeros(6))
    slope: Array = field(default_factory=lambda: np.zeros(2))
    """The pose holds for this dz/dx and dz/dy beyond the map's terrain, about `ground_point_m`."""
    slope_sigma: float = 0.0
    """The prior for `slope`."""
    slope_jacobian: Array = field(default_factory=lambda: np.zeros((6, 2)))
    is_aliased: bool = False
    """Another location fits nearly as well, or the ground is periodic."""
    inlier_rays: Array = field(default_factory=lambda: np.zeros((0, 2)))
    inlier_points_m: Array = field(default_factory=lambda: np.zeros((0, 3)))
    match: Match | None = None

    @classmethod
    def from_solution(
        cls,
        solution: PoseSolution,
        correspondences: Correspondences,
        priors: PosePriors,
        map_error: MapError,
        score: float,
        log_likelihood_ratio: float,
    ) -> "PoseCandidate":
        pose, inliers = solution.pose, correspondences[solution.inliers]
        covariance, jacobian = solution.condition_covariance()
        log_focal_sigma = math.sqrt(np.linalg.inv(solution.information)[FOCAL, FOCAL])
        # The range is only as well known as the focal length.
        range_m = math.dist(solution.ground_point_m, pose.position_m) * math.exp(log_focal_sigma)
        return cls(
            pose.position_m,
            pose.R_map_from_camera,
            covariance + compute_ambiguity_covariance(solution, correspondences, priors),
            math.hypot(map_error.horizontal_m, _compute_lens_sigma_m(priors.lens, range_m)),
            map_error.altitude_m,
            solution.ground_point_m,
            score,
            min(log_likelihood_ratio, MAX_LOG_LIKELIHOOD_RATIO),
            map_error.submap_id,
            map_error.heading_deg,
            pose.log_focal,
            log_focal_sigma,
            jacobian[:, 0],
            solution.parameters[SLOPE],
            priors.slope_sigma,
            jacobian[:, 1:] * (priors.slope_sigma > 0),
            inlier_rays=inliers.rays,
            inlier_points_m=inliers.points_m,
        )

    @property
    def is_accepted(self) -> bool:
        return self.log_likelihood_ratio >= ACCEPTANCE_LOG_LIKELIHOOD_RATIO

    @property
    def pose(self) -> Pose:
        assert self.R_map_from_camera is not None
        return Pose(self.R_map_from_camera, self.position_m, self.log_focal)

    @property
    def footprint_m(self) -> Array:
        """(K, 2): the convex hull of the inliers on the ground."""
        offsets_m = (self.inlier_points_m - self.ground_point_m)[:, :2].astype(np.float32)
        hull_m = cv2.convexHull(offsets_m).reshape(-1, 2) if len(offsets_m) else np.zeros((1, 2))
        return self.ground_point_m[:2] + hull_m

    @property
    def footprint_side_m(self) -> float:
        hull_m = (self.footprint_m - self.ground_point_m[:2]).astype(np.float32)
        return math.sqrt(cv2.contourArea(hull_m))

    @property
    def sigma_m(self) -> float:
        """Along the worst horizontal axis, with the focal length and slope but without the map."""
        covariance = self.compute_marginal_covariance(self.slope_sigma)
        return compute_worst_axis_sigma(covariance[POSITION, POSITION])

    def compute_marginal_covariance(self, slope_sigma: float) -> Array:
        """Return `covariance` plus the uncertainty of the focal length and the slope."""
        columns = np.column_stack(
            [self.focal_jacobian * self.log_focal_sigma, self.slope_jacobian * slope_sigma]
        )
        return self.covariance + columns @ columns.T


@dataclass(frozen=True)
class MatchResult:
    stamp_ns: int = 0
    pose_candidates: tuple[PoseCandidate, ...] = ()
    """Distinct locations, best first, weak ones too."""
    retrieved: tuple[Candidate, ...] = ()
    reason: Reason | None = None
    """None only if the first candidate is accepted, and no other in the search competes with it."""
    agreement: float = 0.0
    """The best score on an orthophoto, also when it was rejected."""
    searched_view_count: int = 0
    """The size of search that `agreement` was judged for; 1 for a match at a predicted pose."""
    detection_probability: float = 0.0
    """Of an accepted candidate, if the camera is in the first region, or else in the map."""
    stage_ms: dict[str, float] = field(default_factory=dict)
    note: str = ""


def _compute_lens_sigma_m(lens: Lens, range_m: float) -> float:
    """A lens that is not calibrated also has an unknown centre and shape, which the fit omits."""
    return UNMODELLED_LENS_FRACTION * lens.focal_sigma * range_m
