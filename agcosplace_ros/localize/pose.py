"""A camera pose in the map frame, and the derivatives of its projection."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array

ROTATION, POSITION = np.s_[0:3], np.s_[3:6]
"""A pose error is a rotation vector in camera axes, then a translation in map axes."""


@dataclass(frozen=True)
class Pose:
    R_map_from_camera: Array
    position_m: Array
    log_focal: float = 0.0
    """With `distortion`, a correction to the lens that the rays were made with."""
    distortion: float = 0.0

    def project_points(self, points_m: Array) -> Array:
        """Return (N, 2) rays to `points_m`; NaN for points behind the camera."""
        in_camera = (points_m - self.position_m) @ self.R_map_from_camera
        ideal = in_camera[:, :2] / np.where(in_camera[:, 2:] > 0, in_camera[:, 2:], np.nan)
        return ideal * self._compute_lens_gain(ideal)

    def undistort_rays(self, rays: Array) -> Array:
        """Remove the `log_focal` and `distortion` correction from `rays`."""
        ideal = rays
        for _ in range(3):
            ideal = rays / self._compute_lens_gain(ideal)
        return ideal

    def compute_ray_directions(self, rays: Array) -> Array:
        """Return map-frame directions, scaled to unit depth along the optical axis."""
        return (
            np.column_stack([self.undistort_rays(rays), np.ones(len(rays))])
            @ self.R_map_from_camera.T
        )

    def intersect_level_ground(
        self, rays: Array, altitude_m: float, min_dip_deg: float = 10
    ) -> Array:
        """Return intersections with the plane z = `altitude_m`; NaN below `min_dip_deg`."""
        directions = self.compute_ray_directions(rays)
        dips = -directions[:, 2] / np.linalg.norm(directions, axis=1)
        drops = np.where(dips > math.sin(math.radians(min_dip_deg)), -directions[:, 2], np.nan)
        return self.position_m + directions * ((self.position_m[2] - altitude_m) / drops)[:, None]

    def apply_error(self, error: Array) -> "Pose":
        """Return the pose moved by the (6,) `error`."""
        rotation = self.R_map_from_camera @ cv2.Rodrigues(error[ROTATION])[0]
        return replace(
            self, R_map_from_camera=rotation, position_m=self.position_m + error[POSITION]
        )

    def compute_error_to(self, other: "Pose") -> Array:
        """The inverse of `apply_error`."""
        rotation = cv2.Rodrigues(self.R_map_from_camera.T @ other.R_map_from_camera)[0]
        return np.concatenate([rotation.ravel(), other.position_m - self.position_m])

    def compute_jacobian(self, points_m: Array) -> Array:
        """Return (N, 2, 8) derivatives of the rays by the pose error, `log_focal` and `distortion`.

        The effect of `distortion` on the other columns is small, and omitted.
        """
        x, y, z = ((points_m - self.position_m) @ self.R_map_from_camera).T
        x, y = x / z, y / z
        rows = np.empty((len(x), 2, 8))
        rows[:, 0, 0], rows[:, 0, 1], rows[:, 0, 2] = x * y, -1 - x * x, y
        rows[:, 1, 0], rows[:, 1, 1], rows[:, 1, 2] = 1 + y * y, -x * y, -x
        rows[:, 0, 6], rows[:, 1, 6] = x, y
        axes = self.R_map_from_camera.T
        rows[..., POSITION] = (rows[..., 6:7] * axes[2] - axes[:2]) / z[:, None, None]
        rows[..., 7] = rows[..., 6] * (x * x + y * y)[:, None]
        return rows * math.exp(self.log_focal)

    def compute_tilt_residual(self, down_in_camera: Array) -> tuple[Array, Array]:
        """Return the (2,) tilt from this pose to `down_in_camera` in radians, about map east and
        north, and its (2, 3) derivative by the rotation error."""
        down = self.R_map_from_camera @ down_in_camera
        horizontal = math.hypot(down[0], down[1])
        angle_rad = math.atan2(horizontal, -down[2])
        residual = np.array([-down[1], down[0]]) * (angle_rad / max(horizontal, 1e-12))
        return residual, self.R_map_from_camera[:2]

    def _compute_lens_gain(self, ideal: Array) -> Array:
        radii2 = np.minimum((ideal**2).sum(axis=1, keepdims=True), 2)
        return math.exp(self.log_focal) * (1 + self.distortion * radii2)


def convert_opencv_pose(rotation_vector: Array, translation: Array, centre_m: Array) -> Pose:
    rotation = cv2.Rodrigues(np.asarray(rotation_vector, float))[0].T
    return Pose(rotation, centre_m - rotation @ translation.ravel())
