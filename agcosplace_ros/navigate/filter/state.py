"""The filter's state, and the linear algebra that every model applies to it.

Vectors are in the map's axes. An attitude error is a rotation vector in those axes,
`R_true = Exp(error) @ R`; it is folded into its matrix at once, so its entry in `mean` is zero.
"""

import copy
import math
from dataclasses import dataclass, field

import numpy as np

from agcosplace_ros.core.geo import Array, compute_worst_axis_sigma
from agcosplace_ros.core.records import Propagation
from agcosplace_ros.navigate.rotations import make_rotation

Index = int | slice

# Image motion depends on the first VISUAL_SIZE entries alone.
CAMERA_ATTITUDE, CAMERA_POSITION, CAMERA_POSE = slice(0, 3), slice(3, 6), slice(0, 6)
KEY_ATTITUDE, KEY_POSITION, KEY_POSE = slice(6, 9), slice(9, 12), slice(6, 12)
LOG_FOCAL = 12
GROUND_HEIGHT, GROUND_SLOPE = 13, slice(14, 16)
"""The plane by which the real ground differs from the map's terrain, about `ground_pivot_m`."""
DEPTH_SCALE = 16
"""The relative depth error of the tracked points: treetops, roofs or a layer of fog."""
SURFACE_VELOCITY = slice(17, 19)
"""Of what the camera tracks. It is known to be zero only while the map matches."""
VISUAL_SIZE = 19
POSITION, VELOCITY, BODY_ATTITUDE = slice(19, 22), slice(22, 25), slice(25, 28)
GYRO_BIAS, ACCELEROMETER_BIAS, ODOMETRY_BIAS = slice(28, 31), slice(31, 34), slice(34, 37)
CAMERA_RATE, TILT_BIAS, TIME_OFFSET = slice(37, 40), slice(40, 43), 43
MATCH_ERROR = slice(44, 50)
"""The part of a map match's error that overlapping frames share, in units of its sigma."""
SIZE = 50

MAX_LINEAR_TILT_RAD = 0.25
"""With a larger sigma of tilt, the estimate is no point to linearize a measurement about."""
MAX_HEIGHT_UNCERTAINTY = 0.5
"""Relative sigma of the height beyond which image motion has no usable scale."""
LOW_HEIGHT_M, LOW_SPEED_M_S = 30.0, 3.0
"""Assumed: an aircraft this low and slow is taking off or landing."""

IDENTITY = np.eye(SIZE)
IDENTITY.flags.writeable = False


@dataclass
class FilterState:
    stamp_ns: int
    R_map_from_camera: Array
    R_map_from_key: Array
    R_map_from_body: Array
    matched_ns: int
    """When the position was last tied to the map, by a match or by the user."""
    aided_ns: int
    """When anything but the motion model last constrained the position."""
    mean: Array = field(default_factory=lambda: np.zeros(SIZE))
    covariance: Array = field(default_factory=lambda: np.zeros((SIZE, SIZE)))
    coast_s: float = 0.0
    """The time since `matched_ns`, but for take-off and landing, where no map can match."""
    key_stamp_ns: int | None = None
    propagation: Propagation = Propagation.MOTION_MODEL
    has_map_pose: bool = False
    """False while it rests on an initial position or a `place` match, with no measured pose."""
    is_before_take_off: bool = False
    is_continuous: bool = True
    """False once neither image motion nor an inertial source links it to its last match."""
    has_gravity_reference: bool = False
    inertial_agreement_count: int = 0
    """Steps in which image motion has agreed with the IMU or the odometry."""
    has_inertial_conflict: bool = False
    """Whether this step overruled the IMU or the odometry."""
    rejected_motion_count: int = 0
    """Consecutive steps whose image motion failed the gate."""
    has_rejected_motion: bool = False
    """Since the last match."""
    surface_change_count: int = 0
    """How often since the last match the surface's velocity had to be freed."""
    image_rotation_rad: Array | None = None
    """From the keyframe to this frame by the image alone, in the camera's axes."""
    surface_noise_m2_s3: float = 0.0
    ground_pivot_m: Array = field(default_factory=lambda: np.zeros(3))
    """The centre of the view on the map's terrain, raised by `terrain_offset_m`."""
    matched_point_m: Array = field(default_factory=lambda: np.zeros(3))
    terrain_offset_m: float = 0.0
    """Of a photo map's landmarks above the map's terrain."""
    is_terrain_known: bool = False
    slope_sigma: float = 0.0
    min_slope_sigma: float = 0.0

    def copy(self) -> "FilterState":
        """Only `mean` and `covariance` are ever changed in place."""
        duplicate = copy.copy(self)
        duplicate.mean, duplicate.covariance = self.mean.copy(), self.covariance.copy()
        return duplicate

    @property
    def variances(self) -> Array:
        """A writable view of the covariance's diagonal."""
        return np.einsum("ii->i", self.covariance)

    @property
    def position_sigma_m(self) -> float:
        return compute_worst_axis_sigma(self.covariance[POSITION, POSITION])

    @property
    def height_m(self) -> float:
        """Of the camera above the ground at the centre of its view."""
        ground_m = self.ground_pivot_m[2] + self.mean[GROUND_HEIGHT]
        return float(self.mean[CAMERA_POSITION][2] - ground_m)

    @property
    def height_sigma_m(self) -> float:
        up, ground, covariance = CAMERA_POSITION.stop - 1, GROUND_HEIGHT, self.covariance
        variance = covariance[up, up] + covariance[ground, ground] - 2 * covariance[up, ground]
        return math.sqrt(max(variance, 0))

    @property
    def tilt_sigma_rad(self) -> float:
        return compute_worst_axis_sigma(self.covariance[CAMERA_ATTITUDE, CAMERA_ATTITUDE])

    @property
    def is_near_ground(self) -> bool:
        speed_m_s = math.hypot(*self.mean[VELOCITY][:2])
        return self.height_m + 2 * self.height_sigma_m < LOW_HEIGHT_M and speed_m_s < LOW_SPEED_M_S

    def reset_entries(self, index: Index, value: Array | float, sigma: Array | float) -> None:
        self.covariance[index, :] = self.covariance[:, index] = 0
        self.mean[index], self.variances[index] = value, np.square(sigma)

    def decay_entries(self, index: Index, correlation: float, sigma: float) -> None:
        """Advance a Gauss-Markov process whose stationary standard deviation is `sigma`."""
        self.mean[index] *= correlation
        self.covariance[index, :] *= correlation
        self.covariance[:, index] *= correlation
        self.variances[index] += (1 - correlation**2) * sigma**2

    def clone_entries(self, source: slice, target: slice) -> None:
        self.mean[target] = self.mean[source]
        self.covariance[target, :] = self.covariance[source, :]
        self.covariance[:, target] = self.covariance[:, source]

    def set_keyframe(self) -> None:
        """Clone the camera's pose, unless its tilt or height is too uncertain to lift rays."""
        is_usable = self.tilt_sigma_rad < MAX_LINEAR_TILT_RAD
        is_usable &= self.height_sigma_m < MAX_HEIGHT_UNCERTAINTY * self.height_m
        self.key_stamp_ns = self.stamp_ns if is_usable else None
        self.R_map_from_key = self.R_map_from_camera
        self.clone_entries(CAMERA_POSE, KEY_POSE)

    def shift_stamps(self, shift_ns: int) -> None:
        self.stamp_ns += shift_ns
        self.matched_ns += shift_ns
        self.aided_ns += shift_ns
        if self.key_stamp_ns is not None:
            self.key_stamp_ns += shift_ns

    def transform_covariance(self, transition: Array) -> None:
        self.covariance = transition @ self.covariance @ transition.T

    def add_position_noise(self, sigmas_m: Array) -> None:
        """Admit one unknown shift of the aircraft, its camera and its keyframe together."""
        shift = np.zeros((SIZE, 3))
        shift[POSITION] = shift[CAMERA_POSITION] = shift[KEY_POSITION] = np.diag(sigmas_m)
        self.covariance += shift @ shift.T

    def fuse_measurement(
        self, residual: Array, jacobian: Array, noise: Array, max_chi_squared: float = math.inf
    ) -> bool:
        """Apply a Kalman update unless it fails the gate. `jacobian` may omit trailing zeros."""
        width = jacobian.shape[1]
        cross = jacobian @ self.covariance[:width]
        information = np.linalg.inv(cross[:, :width] @ jacobian.T + noise)
        weighted = information @ residual
        if not residual @ weighted <= max_chi_squared:
            return False
        self.mean += weighted @ cross
        covariance = self.covariance - cross.T @ information @ cross
        self.covariance = (covariance + covariance.T) / 2
        self.R_map_from_camera = self._fold_error(CAMERA_ATTITUDE, self.R_map_from_camera)
        self.R_map_from_key = self._fold_error(KEY_ATTITUDE, self.R_map_from_key)
        self.R_map_from_body = self._fold_error(BODY_ATTITUDE, self.R_map_from_body)
        return True

    def _fold_error(self, index: slice, rotation: Array) -> Array:
        corrected = make_rotation(self.mean[index]) @ rotation
        self.mean[index] = 0
        return corrected
