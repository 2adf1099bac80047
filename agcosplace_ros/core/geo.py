"""Conversions between latitude, longitude and one UTM zone, and rotations between frames.

World frames are east-north-up (ENU), the body is forward-left-up, and the camera is
right-down-forward, as in REP-103.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import utm
from numpy.typing import NDArray

Array = NDArray[Any]

EARTH_RADIUS_M = 6_371_000.0
UTM_LATITUDES_DEG = (-80.0, 84.0)


@dataclass(frozen=True)
class Zone:
    """A UTM zone, extended past its borders and the equator so that coordinates are continuous."""

    number: int
    northern: bool

    @classmethod
    def from_latlon(cls, latitude: float, longitude: float) -> "Zone":
        return cls(int((longitude + 180) % 360 // 6) + 1, bool(latitude >= 0))

    @property
    def epsg(self) -> int:
        return (32600 if self.northern else 32700) + self.number

    def __str__(self) -> str:
        return f"{self.number}{'N' if self.northern else 'S'}"

    def to_utm(self, latitude: float, longitude: float) -> tuple[float, float]:
        east_m, north_m, _, _ = utm.from_latlon(
            latitude,
            math.remainder(longitude, 360),
            force_zone_number=self.number,
            force_northern=self.northern,
        )
        return float(east_m), float(north_m)

    def to_latlon(self, east_m: float, north_m: float) -> tuple[float, float]:
        latitude, longitude = utm.to_latlon(
            east_m, north_m, self.number, northern=self.northern, strict=False
        )
        return float(latitude), float(longitude)

    def compute_convergence_deg(self, latitude: float, longitude: float) -> float:
        """The true compass heading of grid north: true heading = grid heading + this."""
        offset = math.radians(longitude - (6 * self.number - 183))
        return math.degrees(math.atan(math.tan(offset) * math.sin(math.radians(latitude))))


def compute_offset_m(origin: Sequence[float], point: Sequence[float]) -> tuple[float, float]:
    """Metres east and north from one (latitude, longitude) to another nearby, on a sphere."""
    east_deg = math.remainder(point[1] - origin[1], 360) * math.cos(math.radians(origin[0]))
    return (
        math.radians(east_deg) * EARTH_RADIUS_M,
        math.radians(point[0] - origin[0]) * EARTH_RADIUS_M,
    )


def apply_offset_m(origin: Sequence[float], east_m: float, north_m: float) -> tuple[float, float]:
    """The inverse of `compute_offset_m`."""
    east_deg = math.degrees(east_m / EARTH_RADIUS_M) / math.cos(math.radians(origin[0]))
    latitude = origin[0] + math.degrees(north_m / EARTH_RADIUS_M)
    return latitude, math.remainder(origin[1] + east_deg, 360)


def compute_distance_m(a: Sequence[float], b: Sequence[float]) -> float:
    return math.hypot(*compute_offset_m(a, b))


def make_axis_rotation(axis: int, angle_deg: float) -> Array:
    """The right-handed rotation about x (0), y (1) or z (2)."""
    cos, sin = math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))
    i, j = (axis + 1) % 3, (axis + 2) % 3
    rotation = np.eye(3)
    rotation[i, i], rotation[i, j], rotation[j, i], rotation[j, j] = cos, -sin, sin, cos
    return rotation


def make_enu_from_body(heading_deg: float, pitch_deg: float, roll_deg: float) -> Array:
    """Aviation angles: heading clockwise from north, nose up and right wing down positive."""
    return (
        make_axis_rotation(2, 90 - heading_deg)
        @ make_axis_rotation(1, -pitch_deg)
        @ make_axis_rotation(0, roll_deg)
    )


def make_body_from_camera(yaw_deg: float = 0, pitch_deg: float = -90, roll_deg: float = 0) -> Array:
    """Return the extrinsic rotation. Zeros look forward; the default is nadir, top edge forward."""
    forward_looking = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
    return make_enu_from_body(90 + yaw_deg, pitch_deg, roll_deg) @ forward_looking


def make_enu_from_camera(heading_deg: float, pitch_deg: float, roll_deg: float) -> Array:
    """Return the rotation for gimbal angles, in which `pitch_deg` -90 is nadir."""
    return make_enu_from_body(heading_deg, pitch_deg, roll_deg) @ make_body_from_camera(0, 0, 0)


def compute_heading_deg(direction_enu: Array) -> float:
    return math.degrees(math.atan2(direction_enu[0], direction_enu[1])) % 360


def compute_camera_heading_deg(R_enu_from_camera: Array) -> float:
    """Return the heading of the optical axis when level, and of the image's top edge at nadir."""
    return (compute_heading_deg(R_enu_from_camera[:, 0]) - 90) % 360


def compute_worst_axis_sigma(covariance: Array) -> float:
    """Return the standard deviation along the major axis of `covariance[:2, :2]`."""
    (xx, xy), (_, yy) = covariance[:2, :2].tolist()
    return math.sqrt((xx + yy) / 2 + math.hypot((xx - yy) / 2, xy))


def apply_homography(homography: Array, points: Array) -> Array:
    """Map points of shape (..., 2) through a 3 x 3 matrix."""
    mapped = points @ homography[:, :2].T + homography[:, 2]
    return mapped[..., :2] / mapped[..., 2:]
