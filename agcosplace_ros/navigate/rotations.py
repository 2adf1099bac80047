"""Rotation vectors and matrices. OpenCV does the work, since the aircraft has no scipy."""

import math

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array

UP = np.array([0.0, 0.0, 1.0])


def make_rotation(rotation_vector_rad: Array) -> Array:
    return cv2.Rodrigues(np.asarray(rotation_vector_rad, float))[0]


def compute_rotation_vector(rotation: Array) -> Array:
    return cv2.Rodrigues(rotation)[0].ravel()


def make_cross_matrix(vector: Array) -> Array:
    x, y, z = vector.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def compute_aligning_vector(source: Array, target: Array) -> Array:
    """Return the shortest rotation vector that takes direction `source` to `target`."""
    axis = make_cross_matrix(source) @ target
    sine, cosine = math.hypot(*axis), float(source @ target)
    if sine < 1e-9:
        axis, sine = np.linalg.svd(source[None])[2][1] * 1e-9, 1e-9
    return axis * math.atan2(sine, cosine) / sine


def align_heading(rotation: Array, reference: Array) -> Array:
    """Return `rotation` turned about the vertical to lie nearest to `reference`."""
    difference = reference @ rotation.T
    sine, cosine = difference[1, 0] - difference[0, 1], difference[0, 0] + difference[1, 1]
    return make_rotation(UP * math.atan2(sine, cosine)) @ rotation


def blend_rotations(first: Array, second: Array, fraction: float) -> Array:
    return first @ make_rotation(fraction * compute_rotation_vector(first.T @ second))
