"""The camera's pose from rays to known ground points, with its covariance."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens, LensSource
from agcosplace_ros.localize.pose import POSITION, ROTATION, Pose, convert_opencv_pose

INDEPENDENT_POINTS = 12.0
"""Assumed; the coverage that it gives on real sites is in docs/results.md."""
INLIER_SIGMAS = 3.5
"""Keeps 99.8% of two-dimensional normal errors."""
MIN_POINTS = 6
MAX_FITTED_POINTS = 160
"""More would cost time and add nothing, given `INDEPENDENT_POINTS`."""
MAX_FOCAL_RATIO = 2.5
"""3.7 sigma of the prior for an unknown lens."""
READOUT_SIGMA_RAD = 0.004
"""Rolling shutter, per unit of ray y: an assumed 0.15 rad/s during a readout of 30 ms."""
CONVERGED_CHI_SQUARED = 0.3
"""After a step of about half a sigma, the remaining error is a small fraction of that."""
WIDE_SPREAD = 0.3
"""With a larger RMS spread of rays, perspective excludes the second solution of planar PnP."""

FOCAL, DISTORTION, SLOPE, READOUT = 6, 7, np.s_[8:10], np.s_[10:13]
PARAMETER_COUNT = 13
_CONDITIONED = [6, 8, 9]
_MARGINALIZED = [0, 1, 2, 3, 4, 5, 7, 10, 11, 12]


@dataclass(frozen=True)
class Correspondences:
    rays: Array
    points_m: Array
    sigmas: Array
    """Standard deviation of each ray, in normalized image coordinates."""

    def __len__(self) -> int:
        return len(self.rays)

    def __getitem__(self, selection: Array | slice) -> "Correspondences":
        return Correspondences(
            self.rays[selection], self.points_m[selection], self.sigmas[selection]
        )

    def compute_errors(self, pose: Pose) -> Array:
        return np.linalg.norm(pose.project_points(self.points_m) - self.rays, axis=1)

    def find_inliers(self, pose: Pose, threshold_sigmas: float = INLIER_SIGMAS) -> Array:
        return self.compute_errors(pose) < threshold_sigmas * self.sigmas


@dataclass(frozen=True)
class PosePriors:
    lens: Lens
    slope_sigma: float = 0.0
    """Standard deviation of the ground slope that the map omits."""
    relief_sigma_m: float = 0.0
    """Standard deviation of each point's altitude: trees and buildings that the map omits."""
    independent_points: float = INDEPENDENT_POINTS
    """Upper bound on the effective sample size, since neighbouring errors are correlated."""
    tilt_sigma_rad: float = math.inf
    """Keeps the tilt near that of the initial pose while few points are matched."""


@dataclass(frozen=True)
class PoseSolution:
    pose: Pose
    inliers: Array
    ground_point_m: Array
    """The centroid of the fitted points, about which the slope acts."""
    parameters: Array
    """Fitted values of the parameters from `FOCAL` on; the first six are zero."""
    information: Array
    chi_squared: float

    @property
    def inlier_count(self) -> int:
        return int(self.inliers.sum())

    def condition_covariance(self) -> tuple[Array, Array]:
        """Return the 6 x 6 covariance of the pose given the focal length and the slope, and the
        (6, 3) derivative of the pose by those."""
        rows = self.information[_MARGINALIZED]
        covariance = np.linalg.inv(rows[:, _MARGINALIZED])
        return covariance[:6, :6], -(covariance @ rows[:, _CONDITIONED])[:6]


def estimate_pose_ransac(correspondences: Correspondences, iterations: int = 300) -> Pose | None:
    """Run PnP RANSAC, with a doubled threshold because the lens may be inaccurate."""
    if len(correspondences) < MIN_POINTS:
        return None
    centre_m = np.median(correspondences.points_m, axis=0)
    options = cv2.UsacParams()
    options.threshold = 1000 * 2 * INLIER_SIGMAS * float(correspondences.sigmas.min())
    options.maxIterations, options.confidence = iterations, 0.999
    options.loMethod = cv2.LOCAL_OPTIM_NULL
    found, _, rotation_vector, translation, _ = cv2.solvePnPRansac(
        correspondences.points_m - centre_m,
        1000 * correspondences.rays,
        np.diag([1000.0, 1000, 1]),
        None,
        params=options,
    )
    return convert_opencv_pose(rotation_vector, translation, centre_m) if found else None


def refine_pose(
    pose: Pose, correspondences: Correspondences, priors: PosePriors, inliers: Array | None = None
) -> PoseSolution | None:
    """Alternate between fitting the inliers and selecting them, starting from `inliers`."""
    if inliers is None:
        inliers = correspondences.find_inliers(pose, 2 * INLIER_SIGMAS)
    for _ in range(3):
        solution = fit_pose(pose, correspondences, priors, inliers)
        if solution is None:
            return None
        pose, previous, inliers = solution.pose, inliers, solution.inliers
        if (previous != inliers).sum() <= 0.05 * inliers.sum():
            break
    return solution


def fit_pose(
    pose: Pose, correspondences: Correspondences, priors: PosePriors, selection: Array
) -> PoseSolution | None:
    """Robust Gauss-Newton on the `selection` mask, over the pose, lens, slope and rolling shutter.

    Return None for too few inliers, a singular fit, or a camera below the ground.
    """
    fitted = correspondences[selection]
    if len(fitted) < MIN_POINTS:
        return None
    fitted = fitted[:: len(fitted) // MAX_FITTED_POINTS + 1]
    centre_m, initial_down = fitted.points_m.mean(axis=0), -pose.R_map_from_camera[2]
    parameters, prior_information = np.zeros(PARAMETER_COUNT), _compute_prior_information(priors)
    parameters[[FOCAL, DISTORTION]] = pose.log_focal, pose.distortion
    weight = min(priors.independent_points / len(fitted), 1)
    for _ in range(8):
        errors, rows = _linearize(pose, parameters, centre_m, fitted, priors.relief_sigma_m)
        if not np.isfinite(errors).all():
            return None
        squared_errors = (errors**2).sum(axis=1)
        robust = np.sqrt(weight / (1 + squared_errors / 8))[:, None]
        rows = (rows * robust[..., None]).reshape(-1, PARAMETER_COUNT)
        residuals = (errors * robust).ravel()
        information = rows.T @ rows + np.diag(prior_information)
        gradient = rows.T @ residuals - prior_information * parameters
        tilt, tilt_rows = pose.compute_tilt_residual(initial_down)
        information[ROTATION, ROTATION] += tilt_rows.T @ tilt_rows / priors.tilt_sigma_rad**2
        gradient[ROTATION] += tilt_rows.T @ tilt / priors.tilt_sigma_rad**2
        try:
            np.linalg.cholesky(information)
            step = np.linalg.solve(information, gradient)
        except np.linalg.LinAlgError:
            return None
        parameters[FOCAL:] += step[FOCAL:]
        if not abs(parameters[FOCAL]) < math.log(MAX_FOCAL_RATIO):
            return None
        pose = replace(
            pose.apply_error(step), log_focal=parameters[FOCAL], distortion=parameters[DISTORTION]
        )
        if step @ gradient < CONVERGED_CHI_SQUARED:
            break
    errors = _linearize(pose, parameters, centre_m, correspondences, priors.relief_sigma_m)[0]
    inliers = (errors**2).sum(axis=1) < INLIER_SIGMAS**2
    # A mirror image fits flat ground perfectly, as seen from below.
    if inliers.sum() < MIN_POINTS or pose.position_m[2] <= np.median(fitted.points_m[:, 2]):
        return None
    # Scale the covariance by the reduced chi-squared if the residuals exceed their sigmas.
    information /= max(float(np.minimum(squared_errors, INLIER_SIGMAS**2).mean()) / 2, 1)
    chi_squared = float(residuals @ residuals + prior_information @ parameters**2)
    return PoseSolution(pose, inliers, centre_m, parameters, information, chi_squared)


def compute_ambiguity_covariance(
    solution: PoseSolution, correspondences: Correspondences, priors: PosePriors
) -> Array:
    """Return a 6 x 6 covariance that spans the second solution of planar PnP, if that fits too."""
    inliers, pose = correspondences[solution.inliers], solution.pose
    if inliers.rays.var(axis=0).sum() > WIDE_SPREAD**2:
        return np.zeros((6, 6))
    normal = np.linalg.eigh(np.cov(inliers.points_m.T))[1][:, 0]
    line_of_sight = pose.position_m - solution.ground_point_m
    unit = line_of_sight / np.linalg.norm(line_of_sight)
    rotation = (np.eye(3) - 2 * np.outer(normal, normal)) @ (np.eye(3) - 2 * np.outer(unit, unit))
    flipped = replace(
        pose,
        R_map_from_camera=rotation @ pose.R_map_from_camera,
        position_m=solution.ground_point_m + rotation @ line_of_sight,
    )
    alternative = fit_pose(flipped, correspondences, priors, solution.inliers)
    if alternative is None or alternative.chi_squared > solution.chi_squared + INLIER_SIGMAS**2:
        return np.zeros((6, 6))
    difference = pose.compute_error_to(alternative.pose)
    return np.outer(difference, difference) / 4


def _linearize(
    pose: Pose,
    parameters: Array,
    centre_m: Array,
    correspondences: Correspondences,
    relief_sigma_m: float,
) -> tuple[Array, Array]:
    """Return whitened (N, 2) errors and their (N, 2, `PARAMETER_COUNT`) Jacobian."""
    offsets_m = correspondences.points_m[:, :2] - centre_m[:2]
    points_m = correspondences.points_m.copy()
    points_m[:, 2] += offsets_m @ parameters[SLOPE]
    rows = np.empty((len(points_m), 2, PARAMETER_COUNT + 1))
    rows[..., : DISTORTION + 1] = pose.compute_jacobian(points_m)
    by_altitude = -rows[..., POSITION.stop - 1]
    rows[..., SLOPE] = by_altitude[..., None] * offsets_m[:, None]
    rows[..., READOUT] = rows[..., ROTATION] * correspondences.rays[:, 1, None, None]
    predicted = pose.project_points(points_m) + rows[..., READOUT] @ parameters[READOUT]
    rows[..., -1] = correspondences.rays - predicted
    rows /= correspondences.sigmas[:, None, None]
    if relief_sigma_m:
        # An altitude error moves a point along one image direction, so only that is discounted.
        parallax = by_altitude * (relief_sigma_m / correspondences.sigmas)[:, None]
        ratio = np.sqrt(1 + (parallax**2).sum(axis=1))
        shrink = parallax / (ratio * (ratio + 1))[:, None]
        rows -= shrink[..., None] * (parallax[:, None] @ rows)
    return rows[..., -1], rows[..., :-1]


def _compute_prior_information(priors: PosePriors) -> Array:
    lens = priors.lens
    sigmas = np.full(PARAMETER_COUNT, np.inf)
    # A lens with no stated focal length may be anything, a fisheye included.
    sigmas[FOCAL], sigmas[DISTORTION] = lens.focal_sigma, 0.8 * lens.focal_sigma
    if lens.source is LensSource.ESTIMATE and lens.distortion:
        # A survey's estimate may have absorbed its rolling shutter, or be another camera's.
        sigmas[DISTORTION] += 0.5 * abs(lens.distortion[0])
    sigmas[SLOPE], sigmas[READOUT] = priors.slope_sigma, READOUT_SIGMA_RAD
    return np.maximum(sigmas, 1e-6) ** -2
