"""Depth for every keypoint of a posed photo."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.mapping.photos.survey_images import SurveyImage
from agcosplace_ros.maps.views import Keypoints, RegistrationMethod

TRIANGULATED_DEPTH_SIGMA = 0.003
"""Relative: half a pixel of disparity, at a 500-pixel focal length and a baseline of a third."""
FLAT_DEPTH_SIGMA = 0.05
"""Relative. Assumed: 5 m of relief under a flight at 100 m."""
MAX_DEPTH_SIGMA = 0.15
"""Relative. Assumed: a less certain point adds nothing to a pose."""
MIN_FLAT_HEIGHT_M = 5.0
"""A lower logged height is within a barometer's drift of zero."""
INTERPOLATION_NEIGHBOUR_COUNT = 4
"""Enough for a median to reject one mistriangulated neighbour."""
MAX_DEPTH_RATIO = 12
"""Over a photo's median depth. Farther points are horizon or sky."""


@dataclass(frozen=True)
class PosedPhoto:
    """A photo with a pose, and the 3D points of some of its keypoints."""

    image_index: int
    pose: Pose
    lens: Lens
    keypoint_indices: Array
    points_m: Array


@dataclass(frozen=True)
class Registration:
    """The georeferenced position of a photo, and its pose if the method gives one."""

    method: RegistrationMethod
    position_m: Array
    pose: Pose | None = None
    lens: Lens | None = None
    ground_altitude_m: float = 0.0


def interpolate_depths(photo: PosedPhoto, keypoints: Keypoints) -> tuple[Array, Array]:
    """Return offsets from the camera and relative depth sigmas, for `Landmarks`.

    Few keypoints are triangulated. On a plane, inverse depth is linear across the image, so the
    rest take a robust plane fit, plus the residuals of their triangulated neighbours.
    """
    pose = photo.pose
    directions = pose.compute_ray_directions(photo.lens.unproject_pixels(keypoints.pixels))
    triangulated = directions[photo.keypoint_indices]
    inverse_depths = 1 / ((photo.points_m - pose.position_m) @ pose.R_map_from_camera[:, 2])
    weights = np.ones(len(inverse_depths))
    for _ in range(4):
        plane = np.linalg.lstsq(
            triangulated * weights[:, None], inverse_depths * weights, rcond=None
        )[0]
        residuals = inverse_depths - triangulated @ plane
        weights = 1 / np.hypot(1, residuals / (2 * np.median(np.abs(residuals)) + 1e-12))
    distances_px, nearest = cKDTree(keypoints.pixels[photo.keypoint_indices]).query(
        keypoints.pixels, INTERPOLATION_NEIGHBOUR_COUNT
    )
    distances = distances_px.mean(axis=1) / np.hypot(*keypoints.size_px)
    local_residuals = np.median(residuals[nearest], axis=1) / (1 + (distances / 0.1) ** 2)
    estimates = directions @ plane + local_residuals
    sigmas = residuals[nearest].std(axis=1) + np.median(inverse_depths) * (0.004 + 0.06 * distances)
    estimates[photo.keypoint_indices] = inverse_depths
    sigmas[photo.keypoint_indices] = TRIANGULATED_DEPTH_SIGMA * inverse_depths
    usable = (estimates > np.median(inverse_depths) / MAX_DEPTH_RATIO) & (
        sigmas < MAX_DEPTH_SIGMA * estimates
    )
    estimates[~usable] = np.nan
    return (directions / estimates[:, None]).astype("f4"), (sigmas / estimates).astype("f4")


def register_on_flat_ground(image: SurveyImage, lens: Lens) -> Registration | None:
    """Register by the logged attitude and height; return None unless both are known."""
    if image.R_map_from_camera is None or (image.height_agl_m or 0) < MIN_FLAT_HEIGHT_M:
        return None
    pose, ground_m = (
        Pose(image.R_map_from_camera, image.position_m),
        image.position_m[2] - image.height_agl_m,
    )
    return Registration(RegistrationMethod.LOGGED_ATTITUDE, image.position_m, pose, lens, ground_m)


def compute_flat_depths(registration: Registration, keypoints: Keypoints) -> tuple[Array, Array]:
    """As `interpolate_depths`, over level ground; all NaN for a photo with no pose."""
    offsets_m = np.full((len(keypoints), 3), np.nan)
    if registration.pose and registration.lens:
        rays = registration.lens.unproject_pixels(keypoints.pixels)
        offsets_m = (
            registration.pose.intersect_level_ground(rays, registration.ground_altitude_m, 20)
            - registration.position_m
        )
    return offsets_m.astype("f4"), np.full(len(keypoints), FLAT_DEPTH_SIGMA, "f4")


def compute_footprint(registration: Registration) -> dict[str, Array]:
    """Return the corners of the image region that shows nearby ground, as image fractions and in
    UTM. The result is empty if there is no such region."""
    if registration.pose and registration.lens:
        size_px = registration.lens.width_px, registration.lens.height_px
        for top in np.arange(0, 0.85, 0.1):
            corners = np.array([[0, top], [1, top], [1, 1], [0, 1]])
            rays = registration.lens.unproject_pixels(corners * size_px)
            corners_m = registration.pose.intersect_level_ground(
                rays, registration.ground_altitude_m, 15
            )[:, :2]
            if np.isfinite(corners_m).all():
                return {"corners": corners, "corners_m": corners_m}
    return {}
