"""Image motion as a measurement of the camera's pose relative to the keyframe's."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Propagation
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.ground import intersect_ground
from agcosplace_ros.navigate.filter.state import (
    CAMERA_ATTITUDE,
    CAMERA_POSE,
    CAMERA_POSITION,
    DEPTH_SCALE,
    GROUND_HEIGHT,
    GROUND_SLOPE,
    KEY_ATTITUDE,
    KEY_POSITION,
    LOG_FOCAL,
    SURFACE_VELOCITY,
    VISUAL_SIZE,
    FilterState,
)
from agcosplace_ros.navigate.rotations import (
    compute_rotation_vector,
    make_cross_matrix,
    make_rotation,
)
from agcosplace_ros.navigate.steps import ImageMotion

MIN_POINT_COUNT = 12
"""Their 24 coordinates just exceed the states that they depend on."""
INDEPENDENT_POINT_COUNT = 12.0
"""Assumed: neighbouring points share their relief, so all of them count as this many."""
MAX_CHI_SQUARED = 34.0
"""The 1e-4 tail for the nine or so degrees of freedom that planar motion has."""
MAX_DRIFT_CHI_SQUARED = 11.0
"""The 4e-3 tail for two degrees of freedom. A false alarm costs one step of image motion."""
MOTION_ERROR_FRACTION = 0.02
"""Assumed: lens, relief and linearization errors, as a fraction of the measured motion."""
CURVATURE_ERROR, MIN_ROUGHNESS = 1.5, 0.03
"""The false rotation for each radian of flow and unit of slope; level ground still has roofs and
trees. Without it, simulated hills of 27 degrees drew the position 13 m off, and with it 2.4 m."""
GYRO_FOCAL_ERROR, IMAGE_FOCAL_ERROR = 0.02, 0.3
"""Of the focal length that one step implies. Without a gyro it rests on second-order terms, which
distortion mimics: real turns implied a lens 6% shorter than the map and GPS agreed on."""
MAX_LINEAR_STEP_RAD = 0.003
"""A prediction whose image error is larger is not a good enough linearization point."""
LARGE_FLOW_RAD = 0.15
"""Beyond this, iterating from zero motion may not converge."""


@dataclass(frozen=True)
class MotionMeasurement:
    residual: Array
    jacobian: Array
    noise: Array
    rotation_rad: Array
    """From the keyframe to the frame by the image alone, in the camera's axes."""

    def fuse_into(self, state: FilterState) -> bool:
        if state.propagation is not Propagation.MOTION_MODEL and self._shows_moving_surface(state):
            return False
        return state.fuse_measurement(self.residual, self.jacobian, self.noise, MAX_CHI_SQUARED)

    def _shows_moving_surface(self, state: FilterState) -> bool:
        """Test that one alternative, which is more sensitive than a gate on the whole residual."""
        prior = self.jacobian @ state.covariance[:VISUAL_SIZE, :VISUAL_SIZE] @ self.jacobian.T
        by_velocity = self.jacobian[:, SURFACE_VELOCITY]
        weights = np.linalg.solve(prior + self.noise, by_velocity)
        score = self.residual @ weights
        return bool(score @ np.linalg.solve(by_velocity.T @ weights, score) > MAX_DRIFT_CHI_SQUARED)


@dataclass(frozen=True)
class _Points:
    """The tracked points, with rays corrected for the estimated focal length."""

    key_rays: Array
    rays: Array
    vectors_m: Array
    """From the keyframe's camera to the ground."""
    positions_m: Array
    """Where the points are now, relative to the keyframe's camera."""
    duration_s: float
    ray_sigma: float


def measure_motion(
    state: FilterState, terrain: Terrain, motion: ImageMotion, has_gyro: bool = False
) -> MotionMeasurement | None:
    """Linearize `motion` about `state`. None if too few of its points lie on the ground."""
    points = _lift_points(state, terrain, motion)
    if points is None:
        return None
    predicted = state.R_map_from_camera, state.mean[CAMERA_POSITION] - state.mean[KEY_POSITION]
    pose = predicted
    triangle = _linearize(state, points, *pose)
    range_m = math.sqrt(np.square(points.vectors_m).sum() / len(points.rays))
    # Linearizing at the prediction where possible keeps this frame's noise out of the Jacobian,
    # where it would inflate the height during a hover.
    if triangle is None or not _is_small(_solve_pose_step(triangle), range_m):
        pose = _solve_pose(state, points, motion.median_flow_rad)
        triangle = _linearize(state, points, *pose)
    if triangle is None:
        return None
    jacobian, pose_jacobian = triangle[:, :VISUAL_SIZE], triangle[:, CAMERA_POSE]
    offset = np.append(compute_rotation_vector(pose[0] @ predicted[0].T), pose[1] - predicted[1])
    R_map_from_camera = make_rotation(_solve_pose_step(triangle)[:3]) @ pose[0]
    rotation_rad = compute_rotation_vector(state.R_map_from_key.T @ R_map_from_camera)
    systematic = pose_jacobian @ _list_model_errors(state, points, rotation_rad, pose[1])
    by_focal = jacobian[:, LOG_FOCAL] * (GYRO_FOCAL_ERROR if has_gyro else IMAGE_FOCAL_ERROR)
    noise = np.eye(VISUAL_SIZE) + systematic @ systematic.T + np.outer(by_focal, by_focal)
    residual = triangle[:, VISUAL_SIZE] + pose_jacobian @ offset
    return MotionMeasurement(residual, jacobian, noise, rotation_rad)


def _list_model_errors(
    state: FilterState, points: _Points, rotation_rad: Array, displacement_m: Array
) -> Array:
    """Return the errors of pose that no residual reveals, one sigma in each column."""
    distance_m, sight_m = math.hypot(*displacement_m), points.vectors_m.mean(axis=0)
    sizes = np.repeat([math.hypot(*rotation_rad) / 2, distance_m], 3)
    # Curved ground mimics an orbit about the centre of the view, and slopes imply curvature.
    orbit = np.vstack([np.eye(3), make_cross_matrix(sight_m)])
    orbit *= (
        CURVATURE_ERROR
        * math.hypot(state.slope_sigma, MIN_ROUGHNESS)
        * distance_m
        / math.hypot(*sight_m)
    )
    return np.hstack([np.diag(MOTION_ERROR_FRACTION * sizes), orbit])


def _lift_points(state: FilterState, terrain: Terrain, motion: ImageMotion) -> _Points | None:
    assert state.key_stamp_ns is not None
    scale = math.exp(-state.mean[LOG_FOCAL])
    key_rays, rotation = motion.key_rays * scale, state.R_map_from_key
    vectors_m = intersect_ground(state, terrain, key_rays @ rotation.T[:2] + rotation[:, 2])
    is_on_ground = np.isfinite(vectors_m[:, 0])
    count = int(is_on_ground.sum())
    if count < MIN_POINT_COUNT:
        return None
    vectors_m = vectors_m[is_on_ground]
    duration_s = (state.stamp_ns - state.key_stamp_ns) / 1e9
    positions_m = vectors_m * math.exp(state.mean[DEPTH_SCALE])
    positions_m[:, :2] += state.mean[SURFACE_VELOCITY] * duration_s
    sigma = motion.ray_sigma * scale * math.sqrt(count / INDEPENDENT_POINT_COUNT)
    rays = motion.rays[is_on_ground] * scale
    return _Points(key_rays[is_on_ground], rays, vectors_m, positions_m, duration_s, sigma)


def _solve_pose(state: FilterState, points: _Points, flow_rad: float) -> tuple[Array, Array]:
    """Return the camera's rotation and displacement by the image alone."""
    problem = points.positions_m @ state.R_map_from_key, points.rays, np.eye(3), None
    turn: Array = np.zeros((3, 1))
    shift: Array = np.zeros((3, 1))
    if flow_rad > LARGE_FLOW_RAD:
        is_solved, *solution = cv2.solvePnP(*problem, flags=cv2.SOLVEPNP_SQPNP)
        turn, shift = solution if is_solved else (turn, shift)
    _, turn, shift = cv2.solvePnP(*problem, turn, shift, True)
    rotation = state.R_map_from_key @ make_rotation(turn).T
    return rotation, -rotation @ shift.ravel()


def _solve_pose_step(triangle: Array) -> Array:
    return np.linalg.solve(triangle[CAMERA_POSE, CAMERA_POSE], triangle[CAMERA_POSE, VISUAL_SIZE])


def _is_small(pose_step: Array, range_m: float) -> bool:
    angles_rad = math.hypot(*pose_step[:3]), math.hypot(*pose_step[3:]) / range_m
    return max(angles_rad) < MAX_LINEAR_STEP_RAD


def _linearize(
    state: FilterState, points: _Points, rotation: Array, displacement_m: Array
) -> Array | None:
    """Return the whitened [Jacobian | residual], compressed to a triangle by QR."""
    sight_m = points.positions_m - displacement_m
    in_camera_m = sight_m @ rotation
    if not in_camera_m[:, 2].min() > 0:
        return None
    rays = in_camera_m[:, :2] / in_camera_m[:, 2:]
    by_point = (rotation.T[:2] - rays[..., None] * rotation[:, 2]) / in_camera_m[:, 2, None, None]
    # A point stays on the ground, so whatever moves its ray also slides it along that ray.
    depth_scale = math.exp(state.mean[DEPTH_SCALE])
    normal = np.append(-state.mean[GROUND_SLOPE], 1)
    by_depth = (by_point @ points.vectors_m[..., None])[..., 0] * depth_scale
    by_height = by_depth / (points.vectors_m @ normal)[:, None]
    by_ray = by_point * depth_scale - by_height[..., None] * normal
    pivot_m = state.ground_pivot_m[:2] - state.mean[KEY_POSITION][:2]
    key_depths_m = points.vectors_m @ state.R_map_from_key[:, 2:]
    off_axis_m = (points.key_rays * key_depths_m) @ state.R_map_from_key.T[:2]

    rows = np.empty((len(rays), 2, VISUAL_SIZE + 1))
    rows[..., CAMERA_ATTITUDE] = _multiply_by_cross_matrix(by_point, sight_m)
    rows[..., CAMERA_POSITION] = -by_point
    rows[..., KEY_ATTITUDE] = -_multiply_by_cross_matrix(by_ray, points.vectors_m)
    rows[..., KEY_POSITION] = by_point - by_height[..., None] * normal
    rows[..., LOG_FOCAL] = rays - (by_ray @ off_axis_m[..., None])[..., 0]
    rows[..., GROUND_HEIGHT] = by_height
    rows[..., GROUND_SLOPE] = by_height[..., None] * (points.vectors_m[:, None, :2] - pivot_m)
    rows[..., DEPTH_SCALE] = by_depth
    rows[..., SURFACE_VELOCITY] = by_point[..., :2] * points.duration_s
    rows[..., VISUAL_SIZE] = points.rays - rays
    triangle = np.linalg.qr(rows.reshape(-1, VISUAL_SIZE + 1), mode="r")
    return triangle[:VISUAL_SIZE] / points.ray_sigma


def _multiply_by_cross_matrix(rows: Array, vectors: Array) -> Array:
    """Return `rows[i] @ [vectors[i]]x` for (N, 2, 3) and (N, 3); `np.cross` is slower."""
    following, preceding = [1, 2, 0], [2, 0, 1]
    vectors = vectors[:, None]
    return rows[..., following] * vectors[..., preceding] - (
        rows[..., preceding] * vectors[..., following]
    )
