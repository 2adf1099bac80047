"""Similarity alignment of a reconstruction to its geotags and to gravity, with validity checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from agcosplace_ros.core.geo import Array
from agcosplace_ros.mapping.photos.landmarks import PosedPhoto
from agcosplace_ros.mapping.photos.survey_images import SurveyImages

TYPICAL_GEOTAG_SIGMA_M = 3.0
"""Assumed, for a single-frequency receiver with no corrections."""
PRIOR_SAMPLE_COUNT = 2
"""A few photos cannot estimate their own scatter, so the typical value counts as two more."""
SHARED_GPS_ERROR_M = 1.0
"""Assumed bias of all geotags of a survey, which is unobservable from the photos."""
GPS_DRIFT_PHOTO_COUNT = 10
"""A submap this small absorbs most GPS drift, so its residual scatter is used to bound it."""
LEVEL_GROUND_SIGMA_RAD = math.radians(6)
"""Assumed: the mean slope of a site is about 10% or less."""
LOGGED_TILT_SIGMA_RAD = math.radians(3)
"""Assumed error of a logged attitude, including the camera's extrinsics."""
MAX_ATTITUDE_ERROR_DEG = 25
MAX_GROUND_TILT_DEG = 40
"""Assumed. These two reject the mirrored solution of a planar scene, not ordinary error."""
INDEPENDENT_ALTITUDE_COUNT = 4
"""Altitude drifts slowly, so its errors average out far less than their number suggests."""
FITTED_PARAMETER_COUNT = 4
"""Of a planar similarity: rotation, scale and two translations."""
MAX_DRIFT_RATE = 0.2
"""A submap less certain than registration by logged attitude is of no use."""
OUTLIER_SIGMAS, OUTLIER_FLOOR_M = 4.0, 10.0
"""A normal horizontal error exceeds 4 sigmas once in 3,000 photos."""


@dataclass(frozen=True)
class Submap:
    photos: list[PosedPhoto]
    sigmas_m: Array
    """Standard deviation of the map's horizontal error at each photo."""
    drift_rate: float
    altitude_sigma_m: float
    scatter_m: float
    """Standard deviation of the geotag residuals along one horizontal axis."""


class InvalidSubmapError(Exception):
    """The submap fails a validity check, which the message names."""


@dataclass(frozen=True)
class _Similarity:
    rotation: Rotation
    scale: float
    model_origin: Array
    map_origin_m: Array

    def transform_points(self, points: Array) -> Array:
        return self.scale * self.rotation.apply(points - self.model_origin) + self.map_origin_m

    def transform_photo(self, photo: PosedPhoto) -> PosedPhoto:
        pose = replace(
            photo.pose,
            R_map_from_camera=self.rotation.as_matrix() @ photo.pose.R_map_from_camera,
            position_m=self.transform_points(photo.pose.position_m),
        )
        return replace(photo, pose=pose, points_m=self.transform_points(photo.points_m))

    def apply_step(self, step: Array) -> "_Similarity":
        """`step` is a rotation vector, a log scale and a translation in metres."""
        rotation = Rotation.from_rotvec(step[:3]) * self.rotation
        scale = self.scale * math.exp(step[3])
        return _Similarity(rotation, scale, self.model_origin, self.map_origin_m + step[4:])


def georeference_submap(photos: Sequence[PosedPhoto], images: SurveyImages) -> Submap:
    geotags_m = images.positions_m[[photo.image_index for photo in photos]]
    normal, logged_up = _estimate_ground_normal(photos), _estimate_logged_up(photos, images)
    up_priors = [(normal, LEVEL_GROUND_SIGMA_RAD)]
    if logged_up is not None:
        up_priors.append((logged_up, LOGGED_TILT_SIGMA_RAD))
    centres = np.array([photo.pose.position_m for photo in photos])
    # Numerical derivatives need small coordinates.
    origin_m = np.median(geotags_m, axis=0)
    similarity, covariance = _fit_similarity(centres, geotags_m - origin_m, up_priors)
    similarity = replace(similarity, map_origin_m=similarity.map_origin_m + origin_m)
    positions_m = similarity.transform_points(centres)
    inliers, sigmas_m = _estimate_scatter(positions_m - geotags_m)
    aligned = [similarity.transform_photo(photo) for photo in photos]
    drift_rate = math.sqrt(np.diag(covariance)[:4].sum() / 3)
    _check_submap(aligned, images, inliers, similarity.rotation.apply(normal), drift_rate)
    # An outlier has either a wrong geotag or a perceptually aliased pose: drop it.
    kept = [photo for photo, is_inlier in zip(aligned, inliers, strict=True) if is_inlier]
    lever_m2 = ((positions_m - similarity.map_origin_m) ** 2).sum(axis=1)
    fit_m2 = lever_m2 * (covariance[2, 2] + covariance[3, 3]) / 2 + covariance[4, 4]
    local_m2 = _measure_local_residuals_m2(positions_m, geotags_m, inliers)
    unobserved_m = math.hypot(*sigmas_m[1:]) * min(GPS_DRIFT_PHOTO_COUNT / len(kept), 1.5)
    variances_m2 = (np.maximum(sigmas_m[0] ** 2, local_m2) + fit_m2)[inliers]
    variances_m2 += max(SHARED_GPS_ERROR_M, unobserved_m) ** 2
    variances_m2 += np.square([_estimate_focal_error_m(photo) for photo in kept])
    return Submap(kept, np.sqrt(variances_m2), drift_rate, sigmas_m[2], sigmas_m[0])


def _fit_similarity(
    centres: Array, geotags_m: Array, up_priors: Sequence[tuple[Array, float]]
) -> tuple[_Similarity, Array]:
    """Return the transform from `centres` to `geotags_m`, and the covariance of a step from it.

    `up_priors` are directions in the model that point up, each with a sigma; the last is best.
    """
    levelling = Rotation.align_vectors([[0, 0, 1]], [up_priors[-1][0]])[0]
    model_origin = np.median(centres, axis=0)
    levelled = levelling.apply(centres - model_origin)
    yaw_rad, scale, shift_m = _fit_planar_similarity(levelled, geotags_m)
    rotation = Rotation.from_euler("z", yaw_rad) * levelling
    initial = _Similarity(rotation, scale, model_origin, np.append(shift_m, 0))

    def compute_whitened_residuals(step: Array) -> Array:
        similarity = initial.apply_step(step)
        errors = (similarity.transform_points(centres) - geotags_m)[inliers] / sigmas_m
        tilts = [similarity.rotation.apply(up)[:2] / sigma_rad for up, sigma_rad in up_priors]
        return np.concatenate([errors.ravel(), *tilts])

    # The initial tilt is not an error of the altitudes: remove a plane for the first estimate.
    plane = np.column_stack([geotags_m[:, :2], np.ones(len(geotags_m))])
    step, residuals_m = np.zeros(7), initial.transform_points(centres) - geotags_m
    residuals_m[:, 2] -= plane @ np.linalg.lstsq(plane, residuals_m[:, 2], rcond=None)[0]
    for _ in range(4):
        inliers, sigmas_m = _estimate_scatter(residuals_m)
        sigmas_m[:2] *= math.sqrt(_estimate_correlation_length(residuals_m[inliers, :2]))
        sigmas_m[2] *= math.sqrt(max(inliers.sum() / INDEPENDENT_ALTITUDE_COUNT, 1))
        fit = least_squares(
            compute_whitened_residuals, step, loss="huber", f_scale=3, x_scale="jac"
        )
        step = fit.x
        residuals_m = initial.apply_step(step).transform_points(centres) - geotags_m
    return initial.apply_step(step), np.linalg.pinv(fit.jac.T @ fit.jac)


def _measure_local_residuals_m2(positions_m: Array, geotags_m: Array, inliers: Array) -> Array:
    """A deformed reconstruction has locally correlated residuals, which the scatter hides."""
    distances_m = np.linalg.norm(positions_m[:, None] - positions_m, axis=2)
    order = np.argsort(distances_m + np.where(inliers, 0, np.inf), axis=1)
    nearest = order[:, : min(4, inliers.sum())]
    return ((positions_m - geotags_m)[nearest, :2].mean(axis=1) ** 2).sum(axis=1) / 2


def _estimate_focal_error_m(photo: PosedPhoto) -> float:
    """A wrong focal length moves the ground along the line of sight, which matters if oblique."""
    offset_m = np.median(photo.points_m[:, :2], axis=0) - photo.pose.position_m[:2]
    return photo.lens.focal_sigma * float(np.hypot(*offset_m)) / math.sqrt(2)


def _estimate_ground_normal(photos: Sequence[PosedPhoto]) -> Array:
    """Fit a plane to the nearer points only, since distant ones are poorly triangulated."""
    points = np.vstack([photo.points_m for photo in photos])
    to_cameras = np.vstack([photo.pose.position_m - photo.points_m for photo in photos])
    distances = np.linalg.norm(to_cameras, axis=1)
    is_near = distances <= np.percentile(distances, 80)
    normal = np.linalg.eigh(np.cov(points[is_near].T))[1][:, 0]
    return normal * np.sign(np.median(to_cameras @ normal))


def _estimate_logged_up(photos: Sequence[PosedPhoto], images: SurveyImages) -> Array | None:
    ups = [
        photo.pose.R_map_from_camera @ logged[2]
        for photo in photos
        if (logged := images[photo.image_index].R_map_from_camera) is not None
    ]
    if not ups:
        return None
    up = np.median(ups, axis=0)
    return up / np.linalg.norm(up)


def _fit_planar_similarity(centres: Array, geotags_m: Array) -> tuple[float, float, Array]:
    """Return the rotation, scale and translation in the plane, robust to 50% outliers."""
    pairs = [np.ascontiguousarray(points[:, :2]) for points in (centres, geotags_m)]
    similarity = cv2.estimateAffinePartial2D(*pairs, method=cv2.LMEDS)[0]  # type: ignore[call-overload]
    if similarity is None or not np.hypot(*similarity[:, 0]) > 0:
        raise InvalidSubmapError("its geotags do not move")
    cos, sin = similarity[:, 0]
    return math.atan2(sin, cos), math.hypot(sin, cos), similarity[:, 2]


def _estimate_scatter(residuals_m: Array) -> tuple[Array, Array]:
    """Return the inlier mask of the geotags, and their sigma along each axis."""
    radii_m = np.linalg.norm(residuals_m[:, :2], axis=1)
    inliers = radii_m < max(OUTLIER_SIGMAS * np.median(radii_m) / 1.18, OUTLIER_FLOOR_M)
    prior_m2, count = PRIOR_SAMPLE_COUNT * TYPICAL_GEOTAG_SIGMA_M**2, inliers.sum()
    absorbed = FITTED_PARAMETER_COUNT * _estimate_correlation_length(residuals_m[inliers, :2])
    horizontal_m2 = ((radii_m[inliers] ** 2).sum() + prior_m2) / max(
        2 * count - absorbed + PRIOR_SAMPLE_COUNT, 1
    )
    vertical_m2 = ((residuals_m[inliers, 2] ** 2).sum() + prior_m2) / max(
        count - 3 + PRIOR_SAMPLE_COUNT, 1
    )
    return inliers, np.sqrt([horizontal_m2, horizontal_m2, vertical_m2])


def _estimate_correlation_length(residuals_m: Array) -> float:
    """Return the number of consecutive, autocorrelated GPS errors for each independent sample."""
    autocorrelation = (residuals_m[1:] * residuals_m[:-1]).sum() / ((residuals_m**2).sum() + 1e-9)
    return float(
        np.clip((1 + autocorrelation) / (1 - autocorrelation), 1, max(len(residuals_m) / 4, 1))
    )


def _check_submap(
    photos: Sequence[PosedPhoto],
    images: SurveyImages,
    inliers: Array,
    normal: Array,
    drift_rate: float,
) -> None:
    if inliers.sum() < max(3, 0.6 * len(photos)) or not drift_rate < MAX_DRIFT_RATE:
        raise InvalidSubmapError("it disagrees with its geotags")
    if normal[2] < math.cos(math.radians(MAX_GROUND_TILT_DEG)):
        raise InvalidSubmapError("its ground does not face up")
    cosines = [
        logged[2] @ photo.pose.R_map_from_camera[2]
        for photo in photos
        if (logged := images[photo.image_index].R_map_from_camera) is not None
    ]
    if cosines and np.median(cosines) < math.cos(math.radians(MAX_ATTITUDE_ERROR_DEG)):
        raise InvalidSubmapError("it disagrees with the logged attitude")
