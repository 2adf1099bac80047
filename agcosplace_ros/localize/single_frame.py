"""The position of one frame on its own: a pose candidate, with priors on tilt, slope and height.

A hillside seen from above looks like level ground seen at a tilt from elsewhere. Each pairing of a
tilt prior and a slope prior is therefore fused separately and weighted by its evidence. One
pairing gives the pose, and the spread of all about it gives the covariance.
"""

import math
from dataclasses import dataclass

import numpy as np

from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.core.records import Fix, FixKind, Frame
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.localize.candidates import PoseCandidate
from agcosplace_ros.localize.fixes import make_map_fix
from agcosplace_ros.localize.pose import POSITION, ROTATION, Pose

NADIR = np.array([0, 0, 1.0])
TILT_PRIORS_DEG = ((0.4, 4.0), (0.3, 15.0), (0.3, 60.0))
"""Assumed (probability, sigma from nadir): on a gimbal, fixed to a banking aircraft, oblique."""
SLOPE_PRIORS = ((0.74, 0.6), (0.2, 1.6), (0.06, 6.0))
"""Assumed (probability, multiple of `PoseCandidate.slope_sigma`): slopes have heavy tails."""
ATTITUDE_SIGMA_DEG = 2.0
"""Assumed error of an autopilot's tilt plus the camera extrinsics."""
ATTITUDE_ODDS = 20.0
"""Assumed odds that a stated attitude is right."""
HEIGHT_SIGMA_M, HEIGHT_SIGMA_FRACTION = 10.0, 0.15
"""Assumed; wide, because a height may be relative to the take-off point."""
HEIGHT_GATE_SIGMAS = 3.5


@dataclass(frozen=True)
class FusedPose:
    pose: Pose
    covariance: Array
    """6 x 6, without the map's error."""
    note: str = ""


def make_single_frame_fix(
    candidate: PoseCandidate, frame: Frame, zone: Zone, camera: CameraSettings
) -> tuple[Fix, str]:
    """Return the fix, and a note on any input that was ignored."""
    map_sigmas_m = [candidate.map_sigma_m, candidate.map_sigma_m, candidate.map_altitude_sigma_m]
    map_covariance_m2 = np.diag(map_sigmas_m) ** 2
    if candidate.R_map_from_camera is None:
        return make_map_fix(
            FixKind.PLACE, candidate.position_m, map_covariance_m2, zone, camera
        ), ""
    fused = apply_pose_priors(candidate, frame)
    up = fused.pose.R_map_from_camera[2]
    heading_sigma_deg = math.degrees(math.sqrt(up @ fused.covariance[ROTATION, ROTATION] @ up))
    fix = make_map_fix(
        FixKind.POSE,
        fused.pose.position_m,
        fused.covariance[POSITION, POSITION] + map_covariance_m2,
        zone,
        camera,
        fused.pose.R_map_from_camera,
        math.hypot(heading_sigma_deg, candidate.map_heading_sigma_deg),
    )
    return fix, fused.note


def apply_pose_priors(candidate: PoseCandidate, frame: Frame) -> FusedPose:
    """Fuse the priors, and the attitude and height of `frame` unless the image contradicts them."""
    pose, ignored = candidate.pose, []
    tilt_priors = [(NADIR, probability, sigma_deg) for probability, sigma_deg in TILT_PRIORS_DEG]
    if frame.down_in_camera is not None:
        tilt_priors.append((frame.down_in_camera, ATTITUDE_ODDS, ATTITUDE_SIGMA_DEG))
    weights, errors, covariances = _fuse_prior_pairs(candidate, tilt_priors)
    if weights[len(TILT_PRIORS_DEG) :].sum() > 0.5:
        error = errors[-1, weights[-1].argmax()]
    else:
        # The gimbal and steep-slope priors would pull a real bank towards nadir, so they only
        # widen the covariance.
        error = errors[1 + weights[1 : len(TILT_PRIORS_DEG), 0].argmax(), 0]
        ignored += ["attitude"] * (frame.down_in_camera is not None)
    spread = errors - error
    covariance = np.tensordot(weights, covariances + spread[..., None] * spread[..., None, :])
    if frame.height_m is not None:
        residual = frame.height_m - (pose.position_m - candidate.ground_point_m)[2:]
        sigma_m = HEIGHT_SIGMA_M + HEIGHT_SIGMA_FRACTION * frame.height_m
        update = _update_gaussian(error, covariance, np.eye(6)[5:], residual, sigma_m)
        if update[2] < HEIGHT_GATE_SIGMAS**2:
            error, covariance = update[:2]
        else:
            ignored.append("height")
    notes = (f"the given {name} disagrees with the image, and was ignored" for name in ignored)
    return FusedPose(pose.apply_error(error), covariance, "; ".join(notes))


def _fuse_prior_pairs(
    candidate: PoseCandidate, tilt_priors: list[tuple[Array, float, float]]
) -> tuple[Array, Array, Array]:
    """Return the weight, pose error and covariance for each (tilt prior, slope prior)."""
    shape = len(tilt_priors), len(SLOPE_PRIORS)
    log_weights, errors, covariances = (
        np.zeros(shape),
        np.zeros((*shape, 6)),
        np.zeros((*shape, 6, 6)),
    )
    for i, (down, tilt_probability, sigma_deg) in enumerate(tilt_priors):
        residual, rows = candidate.pose.compute_tilt_residual(down)
        for j, (slope_probability, scale) in enumerate(SLOPE_PRIORS):
            errors[i, j], covariances[i, j], _, log_evidence = _update_gaussian(
                -candidate.slope_jacobian @ candidate.slope,
                candidate.compute_marginal_covariance(scale * candidate.slope_sigma),
                rows @ np.eye(6)[ROTATION],
                residual,
                math.radians(sigma_deg),
            )
            log_weights[i, j] = math.log(tilt_probability * slope_probability) + log_evidence
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum(), errors, covariances


def _update_gaussian(
    mean: Array, covariance: Array, rows: Array, measured: Array, sigma: float
) -> tuple[Array, Array, float, float]:
    """A Kalman update. Return the mean, the covariance, the chi-squared and the log evidence."""
    innovation = measured - rows @ mean
    innovation_covariance = rows @ covariance @ rows.T + sigma**2 * np.eye(len(rows))
    information = np.linalg.inv(innovation_covariance)
    gain = covariance @ rows.T @ information
    chi_squared = float(innovation @ information @ innovation)
    log_evidence = (math.log(np.linalg.det(information)) - chi_squared) / 2
    return (
        mean + gain @ innovation,
        covariance - gain @ rows @ covariance,
        chi_squared,
        log_evidence,
    )
