"""Least-squares fit of focal length, extrinsic rotation and time offset to GPS and attitude."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation, Slerp

from agcosplace_ros.core.geo import Array
from agcosplace_ros.localize.candidates import PoseCandidate

# The parameter vector. Those after TIME_OFFSET are nuisance parameters.
LOG_FOCAL, EXTRINSICS, TIME_OFFSET = 0, np.s_[1:4], 4
GPS_DELAY, YAW_BIAS, OBLIQUE_BIAS, MAP_OFFSET = 5, 6, 7, np.s_[8:11]
MAX_TIME_OFFSET_S = 2.0
"""The range of `camera.time_offset_s`."""
PRIOR_SIGMAS = np.array([0.3, 3, 3, 3, MAX_TIME_OFFSET_S, 0.1, math.radians(3), 5, 15, 15, 1e4])
"""Assumed: any lens and mounting, a receiver's latency, a compass, satellite imagery, any datum.
`OBLIQUE_BIAS` is along the optical axis's horizontal part, where walls and trees can shift a
match as a wrong focal length does."""
GPS_SIGMAS_M = (1.0, 1.0, 1.5)
"""Assumed variation of a healthy receiver's error during a flight; its mean is `MAP_OFFSET`."""
ATTITUDE_SIGMAS_RAD = np.radians([0.5, 0.5, 1.0])
"""Assumed variation of an autopilot's attitude error."""
LEVEL_SIGMAS_RAD = np.radians([4.0, 4.0, 1e4])
"""With no attitude, the body is assumed level to this, and its yaw is unknown."""
JACKKNIFE_BLOCKS = 8
"""Errors persist for many frames, so contiguous parts of the flight are left out in turn."""


@dataclass(frozen=True)
class Trajectory:
    """The other sensors, in the map's frame. Times are seconds on their clock, increasing."""

    gps_times_s: Array
    gps_positions_m: Array
    """(N, 3). The altitude is NaN if the recording has none."""
    attitude: Slerp | None
    """R_map_from_body."""
    camera_in_body_m: Array


@dataclass(frozen=True)
class Observation:
    time_s: float
    candidate: PoseCandidate
    prior_focal_sigma: float
    """The prior that `candidate.log_focal` includes."""


@dataclass(frozen=True)
class Solution:
    log_focal: float
    """Relative to the lens that the observations were matched with."""
    R_body_from_camera: Array
    time_offset_s: float
    map_offset_m: Array
    sigmas: Array
    """Of the parameter vector. `EXTRINSICS` are about the body's axes."""


def solve_calibration(observations: Sequence[Observation], trajectory: Trajectory) -> Solution:
    problem = _Problem(observations, trajectory)
    everything = np.ones(len(observations), bool)
    parameters, covariance = problem.fit(problem.initial_parameters, everything)
    blocks = np.arange(len(observations)) * JACKKNIFE_BLOCKS // len(observations)
    partial = [problem.fit(parameters, blocks != block)[0] for block in range(JACKKNIFE_BLOCKS)]
    jackknife_variances = (JACKKNIFE_BLOCKS - 1) * np.var(partial, axis=0)
    return Solution(
        float(parameters[LOG_FOCAL]),
        problem.get_extrinsics(parameters).as_matrix(),
        float(parameters[TIME_OFFSET]),
        parameters[MAP_OFFSET],
        np.sqrt(np.maximum(np.diag(covariance), jackknife_variances)),
    )


class _Problem:
    def __init__(self, observations: Sequence[Observation], trajectory: Trajectory) -> None:
        self._trajectory = trajectory
        candidates = [observation.candidate for observation in observations]
        self._times_s = np.array([observation.time_s for observation in observations])
        self._rotations = Rotation.from_matrix([each.pose.R_map_from_camera for each in candidates])
        self._positions_m = np.array([each.position_m for each in candidates])
        self._log_focals = np.array([each.log_focal for each in candidates])
        self._focal_jacobians = np.array([each.focal_jacobian for each in candidates])
        self._level_corrections = np.array([-c.slope_jacobian @ c.slope for c in candidates])
        self._whitening = np.array([self._compute_whitening(each) for each in candidates])
        # What each image says of the focal length, with the localizer's prior divided out.
        posterior = np.array([each.log_focal_sigma for each in candidates]) ** -2.0
        prior = np.array([each.prior_focal_sigma for each in observations]) ** -2.0
        information = np.maximum(posterior - prior, 0.05 * prior)
        self._focal_weights = np.sqrt(information) * (posterior > 1.05 * prior)
        self._image_log_focals = self._log_focals * posterior / information

        self._initial_extrinsics = (
            self._get_attitudes(0.0, self._rotations).inv() * self._rotations
        ).mean()
        self.initial_parameters = self._search_time_offset()

    def get_extrinsics(self, parameters: Array) -> Rotation:
        return Rotation.from_rotvec(parameters[EXTRINSICS]) * self._initial_extrinsics

    def fit(self, start: Array, selection: Array) -> tuple[Array, Array]:
        """Return the parameters and their covariance, from the observations in `selection`."""

        def compute_selected_residuals(parameters: Array) -> Array:
            residuals = self._compute_residuals(parameters)[selection]
            # Cauchy weights for whole frames, since a wrong match spoils all seven residuals.
            weights = 1 / np.sqrt(1 + np.linalg.norm(residuals, axis=1, keepdims=True) / 6)
            return np.concatenate([(residuals * weights).ravel(), parameters / PRIOR_SIGMAS])

        result = least_squares(compute_selected_residuals, start, x_scale="jac", xtol=1e-6)
        return result.x, np.linalg.inv(result.jac.T @ result.jac)

    def _search_time_offset(self) -> Array:
        """A fit from zero can stop in a local minimum when the attitude oscillates."""
        trials = []
        for offset_s in np.arange(-MAX_TIME_OFFSET_S, MAX_TIME_OFFSET_S + 0.01, 0.1):
            parameters = np.zeros(len(PRIOR_SIGMAS))
            parameters[TIME_OFFSET] = offset_s
            errors_m = self._positions_m - self._get_gps_positions_m(offset_s)
            parameters[MAP_OFFSET] = np.median(np.nan_to_num(errors_m), axis=0)
            cost = np.linalg.norm(self._compute_residuals(parameters), axis=1).sum()
            trials.append((cost + offset_s**2, parameters))
        return min(trials, key=lambda trial: trial[0])[1]

    def _compute_residuals(self, parameters: Array) -> Array:
        """(N, 7), whitened: rotation in the camera's axes, position, and the focal length."""
        focal_errors = parameters[LOG_FOCAL] - self._log_focals
        corrections = self._focal_jacobians * focal_errors[:, None] + self._level_corrections
        rotations = self._rotations * Rotation.from_rotvec(corrections[:, :3])
        attitudes = self._get_attitudes(parameters[TIME_OFFSET], rotations)
        gps_offset_s = parameters[TIME_OFFSET]
        if self._trajectory.attitude is not None:
            attitudes = Rotation.from_rotvec([0, 0, parameters[YAW_BIAS]]) * attitudes
            gps_offset_s += parameters[GPS_DELAY]
        expected_m = self._get_gps_positions_m(gps_offset_s) + parameters[MAP_OFFSET]
        expected_m += attitudes.apply(self._trajectory.camera_in_body_m)
        expected_m += parameters[OBLIQUE_BIAS] * rotations.apply([0, 0, 1]) * (1, 1, 0)
        errors = np.column_stack(
            [
                (rotations.inv() * attitudes * self.get_extrinsics(parameters)).as_rotvec(),
                np.nan_to_num(expected_m - self._positions_m - corrections[:, 3:]),
            ]
        )
        return np.column_stack(
            [
                np.einsum("nij,nj->ni", self._whitening, errors),
                self._focal_weights * (parameters[LOG_FOCAL] - self._image_log_focals),
            ]
        )

    def _get_gps_positions_m(self, offset_s: float) -> Array:
        times_s, positions_m = self._trajectory.gps_times_s, self._trajectory.gps_positions_m
        return np.column_stack(
            [np.interp(self._times_s + offset_s, times_s, axis) for axis in positions_m.T]
        )

    def _get_attitudes(self, offset_s: float, camera_rotations: Rotation) -> Rotation:
        """With no attitude sensor: level, and facing where the camera does."""
        if (attitude := self._trajectory.attitude) is not None:
            return attitude(np.clip(self._times_s + offset_s, *attitude.times[[0, -1]]))
        right = camera_rotations.apply([1, 0, 0])
        yaws_rad = np.arctan2(right[:, 0], -right[:, 1])
        return Rotation.from_rotvec(np.outer(yaws_rad, (0, 0, 1)))

    def _compute_whitening(self, candidate: PoseCandidate) -> Array:
        has_attitude = self._trajectory.attitude is not None
        sigmas_rad = ATTITUDE_SIGMAS_RAD if has_attitude else LEVEL_SIGMAS_RAD
        slope = candidate.slope_jacobian * candidate.slope_sigma
        covariance = candidate.covariance + slope @ slope.T
        rotation = candidate.pose.R_map_from_camera
        covariance[:3, :3] += rotation.T @ np.diag(sigmas_rad**2) @ rotation
        covariance[3:, 3:] += np.diag(np.square(GPS_SIGMAS_M))
        if np.isnan(self._trajectory.gps_positions_m[:, 2]).any():
            covariance[5, 5] += PRIOR_SIGMAS[-1] ** 2
        return np.linalg.inv(np.linalg.cholesky(covariance))
