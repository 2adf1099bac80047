"""A camera's intrinsics. Pixel (0, 0) is the centre of the first pixel, as in OpenCV and ROS."""

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array

CALIBRATED_FOCAL_SIGMA = 0.005
"""Assumed relative error of a checkerboard calibration."""
EXIF_FOCAL_SIGMA = 0.04
"""EXIF rounds the 35 mm equivalent to 1 mm, which is 4% of a 24 mm lens."""
TYPICAL_FOCAL_DIAGONALS = 0.58
"""Focal length over image diagonal for a 25 mm equivalent lens."""


class LensSource(Enum):
    CALIBRATION = "calibration"
    NOMINAL = "nominal"
    """A stated focal length alone, as in EXIF."""
    ESTIMATE = "estimate"
    """From a survey's reconstruction, or a nominal lens adjusted for a crop."""
    DEFAULT = "default"


@dataclass(frozen=True)
class Lens:
    width_px: int
    height_px: int
    fx_px: float
    fy_px: float
    cx_px: float
    cy_px: float
    distortion: tuple[float, ...] = ()
    """OpenCV's coefficients: 4 for a fisheye, otherwise none, 4, 5 or 8."""
    fisheye: bool = False
    focal_sigma: float = CALIBRATED_FOCAL_SIGMA
    """Relative standard deviation of `fx_px` and `fy_px`."""
    source: LensSource = field(default=LensSource.CALIBRATION, compare=False)
    """Not stored by `to_json`."""

    @classmethod
    def from_focal_length(
        cls, width_px: int, height_px: int, focal_px: float, focal_sigma: float | None = None
    ) -> "Lens":
        """Return a centred pinhole lens. Without `focal_sigma`, its focal length is nominal."""
        lens = cls(width_px, height_px, focal_px, focal_px, (width_px - 1) / 2, (height_px - 1) / 2)
        if focal_sigma is None:
            return replace(lens, focal_sigma=EXIF_FOCAL_SIGMA, source=LensSource.NOMINAL)
        return replace(lens, focal_sigma=focal_sigma)

    @classmethod
    def from_image_size(cls, width_px: int, height_px: int) -> "Lens":
        """Return a typical drone lens, whose uncertainty spans 55 to 110 degrees diagonally."""
        focal_px = TYPICAL_FOCAL_DIAGONALS * math.hypot(width_px, height_px)
        lens = cls.from_focal_length(width_px, height_px, focal_px, 0.25)
        return replace(lens, source=LensSource.DEFAULT)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Lens":
        return cls(
            width_px=fields["width_px"],
            height_px=fields["height_px"],
            fx_px=fields["fx_px"],
            fy_px=fields["fy_px"],
            cx_px=fields["cx_px"],
            cy_px=fields["cy_px"],
            distortion=tuple(fields["distortion"]),
            fisheye=fields["fisheye"],
            focal_sigma=fields["focal_sigma"],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Its keys are part of the map format."""
        return {
            "width_px": self.width_px,
            "height_px": self.height_px,
            "fx_px": self.fx_px,
            "fy_px": self.fy_px,
            "cx_px": self.cx_px,
            "cy_px": self.cy_px,
            "distortion": list(self.distortion),
            "fisheye": self.fisheye,
            "focal_sigma": self.focal_sigma,
        }

    @property
    def matrix(self) -> Array:
        return np.array([[self.fx_px, 0, self.cx_px], [0, self.fy_px, self.cy_px], [0, 0, 1.0]])

    def fits_aspect_ratio(self, width_px: int, height_px: int) -> bool:
        """Return whether an image of this size can be a resized copy, to within 2% for rounding."""
        return abs(self.width_px * height_px - self.height_px * width_px) <= (
            0.02 * self.height_px * width_px
        )

    def resize_to(self, width_px: int, height_px: int) -> "Lens":
        scale_x, scale_y = width_px / self.width_px, height_px / self.height_px
        return replace(
            self,
            width_px=width_px,
            height_px=height_px,
            fx_px=self.fx_px * scale_x,
            fy_px=self.fy_px * scale_y,
            cx_px=(self.cx_px + 0.5) * scale_x - 0.5,
            cy_px=(self.cy_px + 0.5) * scale_y - 0.5,
        )

    def unproject_pixels(self, points_px: Array) -> Array:
        """(N, 2) pixels to (N, 2) undistorted x / z and y / z."""
        points = np.asarray(points_px, np.float64).reshape(-1, 1, 2)
        if not len(points) or not (self.fisheye or any(self.distortion)):
            return (points[:, 0] - (self.cx_px, self.cy_px)) / (self.fx_px, self.fy_px)
        distortion = np.array(self.distortion, float)
        if self.fisheye:
            return cv2.fisheye.undistortPoints(points, self.matrix, distortion)[:, 0]
        # The default five iterations leave an action camera's corners pixels off.
        # OpenCV 4 takes more only under another name.
        undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
        criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-4
        return undistort(points, self.matrix, distortion, R=None, P=None, criteria=criteria)[:, 0]

    def project_rays(self, rays: Array) -> Array:
        """The inverse of `unproject_pixels`."""
        if not len(rays) or not (self.fisheye or any(self.distortion)):
            return rays * (self.fx_px, self.fy_px) + (self.cx_px, self.cy_px)
        points = np.column_stack([rays, np.ones(len(rays))])[:, None]
        project = cv2.fisheye.projectPoints if self.fisheye else cv2.projectPoints
        zero = np.zeros(3)
        return project(points, zero, zero, self.matrix, np.array(self.distortion, float))[0][:, 0]
