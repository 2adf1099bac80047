"""The pose solver and the single-frame priors, on correspondences of known geometry."""

from dataclasses import replace

import numpy as np
import pytest
from ground_support import LENS

from agcosplace_ros.core import geo
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame
from agcosplace_ros.localize import pose_solver
from agcosplace_ros.localize.candidates import MapError, PoseCandidate
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.localize.single_frame import apply_pose_priors

SIGMA = 1 / LENS.fx_px
KNOWN_LENS = pose_solver.PosePriors(LENS)
FRAME = Frame(np.zeros((0, 0, 3), np.uint8))


def generate_view(rng, count=60, relief_m=0.0, half_width=0.6, noise=SIGMA, pitch_deg=-90):
    """A random UTM pose and its correspondences, projected without the solver."""
    attitude = geo.make_enu_from_body(
        *rng.uniform((0, -20, -20), (360, 20, 20))
    ) @ geo.make_body_from_camera(0, pitch_deg)
    position_m = np.array([700_000, 5_200_000, 500 + rng.uniform(50, 150)])
    rays = rng.uniform(-half_width, half_width, (count, 2))
    directions = np.column_stack([rays, np.ones(count)]) @ attitude.T
    drops_m = 500 + rng.uniform(0, relief_m, count) - position_m[2]
    points_m = position_m + directions * (drops_m / directions[:, 2])[:, None]
    correspondences = pose_solver.Correspondences(
        rays + rng.normal(0, noise, rays.shape), points_m, np.full(count, SIGMA)
    )
    return Pose(attitude, position_m), correspondences


def solve_pose(correspondences, priors=KNOWN_LENS):
    pose = pose_solver.estimate_pose_ransac(correspondences)
    solution = pose and pose_solver.refine_pose(pose, correspondences, priors)
    return solution and PoseCandidate.from_solution(
        solution, correspondences, priors, MapError(0, 0), solution.inlier_count, 10
    )


def compute_nees(estimate, covariance, truth, axes=np.s_[3:5]):
    """The normalized estimation error squared, of the horizontal position by default."""
    error = estimate.compute_error_to(truth)[axes]
    return error @ np.linalg.solve(covariance[axes, axes], error)


def add_slope(correspondences, slope):
    """Tilt the map's altitudes away from the truth, by -`slope`."""
    points_m = correspondences.points_m
    points_m[:, 2] -= (points_m[:, :2] - points_m[:, :2].mean(axis=0)) @ slope


@pytest.mark.parametrize("relief_m", [0, 25])
def test_the_pose_is_recovered_among_wrong_matches(relief_m):
    rng = np.random.default_rng(0)
    for _ in range(20):
        truth, correspondences = generate_view(rng, relief_m=relief_m, noise=0)
        correspondences.rays[:24] = rng.uniform(-0.6, 0.6, (24, 2))
        candidate = solve_pose(correspondences)
        assert candidate.position_m == pytest.approx(truth.position_m, abs=0.05)
        assert candidate.R_map_from_camera == pytest.approx(truth.R_map_from_camera, abs=1e-3)
        assert candidate.inlier_rays.tolist() == correspondences.rays[24:].tolist()


def test_the_six_dimensional_covariance_matches_the_scatter():
    """With few enough points to count as independent, the mean is that of chi-squared: 6."""
    rng, errors = np.random.default_rng(1), []
    for _ in range(150):
        truth, correspondences = generate_view(rng, 12)
        rays = correspondences.rays
        rays *= np.exp(rng.normal(0, LENS.focal_sigma))
        readout = rng.normal(0, pose_solver.READOUT_SIGMA_RAD, 3) * rays[:, 1:]
        directions = np.column_stack([rays, np.ones(12)])
        directions += np.cross(readout, directions)
        rays[:] = directions[:, :2] / directions[:, 2:]
        candidate = solve_pose(correspondences)
        covariance = candidate.compute_marginal_covariance(0)
        errors.append(compute_nees(candidate.pose, covariance, truth, np.s_[:]))
    assert 3.5 < np.mean(errors) < 8


@pytest.mark.parametrize("error_source", ["focal length", "slope", "narrow view"])
def test_the_single_frame_covariance_covers_what_was_assumed(error_source):
    rng, errors = np.random.default_rng(2), []
    for _ in range(60):
        half_width = 0.08 if error_source == "narrow view" else 0.6
        truth, correspondences = generate_view(rng, half_width=half_width)
        priors = KNOWN_LENS
        if error_source == "focal length":
            priors = pose_solver.PosePriors(Lens.from_image_size(640, 480))
            correspondences.rays[:] *= np.exp(rng.normal(0, 0.2))
        elif error_source == "slope":
            priors = replace(priors, slope_sigma=0.03)
            add_slope(correspondences, rng.normal(0, 0.03, 2))
        if candidate := solve_pose(correspondences, priors):
            fused = apply_pose_priors(candidate, FRAME)
            errors.append(compute_nees(fused.pose, fused.covariance, truth))
    assert sum(error < 2.45**2 for error in errors) >= 51


def test_the_jacobians_give_the_pose_for_the_true_focal_length_and_slope():
    rng = np.random.default_rng(7)
    priors = pose_solver.PosePriors(Lens.from_focal_length(640, 480, 460), slope_sigma=0.03)
    for _ in range(10):
        truth, correspondences = generate_view(rng, noise=0)
        log_focal, slope = 0.05, np.array([0.04, -0.03])
        correspondences.rays[:] *= np.exp(log_focal)
        add_slope(correspondences, slope)
        candidate = solve_pose(correspondences, priors)
        correction = candidate.focal_jacobian * (log_focal - candidate.log_focal)
        correction += candidate.slope_jacobian @ (slope - candidate.slope)
        before, after = (
            np.linalg.norm(pose.position_m - truth.position_m)
            for pose in (candidate.pose, candidate.pose.apply_error(correction))
        )
        assert after < 0.2 * before


def test_an_oblique_view_measures_the_focal_length():
    rng = np.random.default_rng(8)
    priors = pose_solver.PosePriors(Lens.from_focal_length(640, 480, 460, 0.1))
    for _ in range(10):
        correspondences = generate_view(rng, half_width=0.35, noise=0, pitch_deg=-50)[1]
        correspondences.rays[:] *= 1.08
        candidate = solve_pose(correspondences, priors)
        assert candidate.log_focal_sigma < 0.09
        assert 0.01 < candidate.log_focal < 0.09


def test_unmapped_roofs_stay_inliers_when_relief_is_allowed_for():
    rng = np.random.default_rng(9)
    for _ in range(10):
        truth, correspondences = generate_view(rng, relief_m=12)
        correspondences.points_m[:, 2] = 506
        start = replace(truth, position_m=truth.position_m + 1)
        flat, tolerant = (
            pose_solver.refine_pose(
                start, correspondences, replace(KNOWN_LENS, relief_sigma_m=m), np.ones(60, bool)
            )
            for m in (0, 4)
        )
        assert tolerant.inlier_count >= 54 > 40 > (flat.inlier_count if flat else 0)


def test_a_mirror_image_is_rejected():
    rng = np.random.default_rng(3)
    for _ in range(30):
        correspondences = generate_view(rng)[1]
        assert solve_pose(replace(correspondences, rays=correspondences.rays * (-1, 1))) is None


def test_degenerate_correspondences_give_no_confident_pose():
    rng = np.random.default_rng(4)
    for _ in range(10):
        truth, correspondences = generate_view(rng)
        assert solve_pose(correspondences[np.arange(5)]) is None
        assert solve_pose(correspondences[np.zeros(30, int)]) is None
        shuffled = solve_pose(replace(correspondences, rays=rng.permutation(correspondences.rays)))
        assert shuffled is None or shuffled.score < 12
        # A straight road: the camera could be anywhere on a circle around it.
        road_m = np.linspace(*correspondences.points_m[:2], 60) + rng.normal(0, 0.02, (60, 3))
        rays = truth.project_points(road_m) + rng.normal(0, SIGMA, (60, 2))
        along = solve_pose(replace(correspondences, rays=rays, points_m=road_m))
        assert along is None or along.sigma_m > 20


def test_attitude_shrinks_the_covariance_where_tilt_and_shift_look_alike():
    rng = np.random.default_rng(5)
    for _ in range(10):
        truth, correspondences = generate_view(rng, half_width=0.08)
        candidate = solve_pose(correspondences)
        frame = replace(FRAME, down_in_camera=-truth.R_map_from_camera[2])
        aided = apply_pose_priors(candidate, frame)
        assert geo.compute_worst_axis_sigma(aided.covariance[3:, 3:]) < 0.9 * candidate.sigma_m
        assert compute_nees(aided.pose, aided.covariance, truth) < 9


def test_attitude_tells_a_hillside_from_a_tilt():
    truth, correspondences = generate_view(np.random.default_rng(10))
    add_slope(correspondences, np.array([0.12, 0]))
    candidate = solve_pose(correspondences, replace(KNOWN_LENS, slope_sigma=0.04))
    aided = apply_pose_priors(candidate, replace(FRAME, down_in_camera=-truth.R_map_from_camera[2]))
    before, after = (
        np.linalg.norm((x - truth.position_m)[:2])
        for x in (candidate.position_m, aided.pose.position_m)
    )
    assert after < 0.5 * before
    assert not aided.note


@pytest.mark.parametrize("prior", ["attitude", "height"])
def test_a_wrong_attitude_or_height_is_ignored_and_reported(prior):
    rng = np.random.default_rng(6)
    for _ in range(10):
        truth, correspondences = generate_view(rng)
        candidate = solve_pose(correspondences)
        tilted = (truth.R_map_from_camera @ geo.make_axis_rotation(0, 20))[2]
        wrong = {"down_in_camera": -tilted} if prior == "attitude" else {"height_m": 600.0}
        fused, alone = (apply_pose_priors(candidate, x) for x in (replace(FRAME, **wrong), FRAME))
        assert fused.pose.position_m == pytest.approx(alone.pose.position_m, abs=0.01)
        assert prior in fused.note
