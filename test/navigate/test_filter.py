"""Seeded properties of the filter's models, on exact geometry without images."""

import math
from dataclasses import replace

import numpy as np
import pytest
from flight_support import (
    IMU_HZ,
    MOUNTING,
    compute_attitude,
    compute_position_m,
    make_imu_sample,
    to_stamp_ns,
)

from agcosplace_ros.core import geo
from agcosplace_ros.core.records import ImuSample, OdometrySample
from agcosplace_ros.localize.candidates import PoseCandidate
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter import state as layout
from agcosplace_ros.navigate.filter.estimator import advance_state
from agcosplace_ros.navigate.filter.match_update import (
    MatchMeasurement,
    fuse_match,
    initialize_from_match,
)
from agcosplace_ros.navigate.filter.motion_update import measure_motion
from agcosplace_ros.navigate.rotations import make_rotation
from agcosplace_ros.navigate.sensors.extrinsics_check import format_mounting
from agcosplace_ros.navigate.sensors.imu import ImuBuffer
from agcosplace_ros.navigate.sensors.odometry import OdometryBuffer
from agcosplace_ros.navigate.sensors.sample_buffer import SampleBuffer
from agcosplace_ros.navigate.steps import CameraGeometry, ImageMotion, Step

FLAT, CAMERA = Terrain(), CameraGeometry(MOUNTING, np.zeros(3), False, 1.2, 0.005)
POSE_SIGMAS = np.repeat([0.004, 0.4], 3)


def get_camera_pose(time_s, mounting=MOUNTING):
    return compute_attitude(time_s) @ mounting, compute_position_m(time_s)


def make_motion(rng, key_pose, pose, sigma):
    key_rays = rng.uniform(-0.4, 0.4, (40, 2))
    directions = np.column_stack([key_rays, np.ones(40)]) @ key_pose[0].T
    in_camera_m = (FLAT.intersect_rays(key_pose[1], directions) - pose[1]) @ pose[0]
    rays = in_camera_m[:, :2] / in_camera_m[:, 2:] + rng.normal(0, sigma, (40, 2))
    return ImageMotion(key_rays, rays, max(sigma, 1e-4), float(np.abs(rays - key_rays).mean()))


def make_match(step, pose, error=(0,) * 6):
    rotation, position_m = pose[0] @ make_rotation(error[:3]), pose[1] + error[3:]
    point_m = FLAT.intersect_rays(position_m, rotation[:, 2][None])[0]
    candidate = PoseCandidate(
        position_m, rotation, np.diag(POSE_SIGMAS**2), 5, 1500, point_m, 1, 20
    )
    return MatchMeasurement(candidate, step, 0.0)


@pytest.mark.parametrize("pitch_deg", [-90, -45])
def test_motion_jacobian_predicts_the_residual_of_a_perturbed_state(pitch_deg):
    rng, mounting = np.random.default_rng(0), geo.make_body_from_camera(pitch_deg=pitch_deg)
    key_pose, pose = get_camera_pose(0, mounting), get_camera_pose(0.5, mounting)
    step = Step(to_stamp_ns(0), 0, CAMERA, is_keyframe=True)
    truth = initialize_from_match(make_match(step, key_pose), FLAT)
    truth.stamp_ns, truth.R_map_from_camera = to_stamp_ns(0.5), pose[0]
    truth.mean[layout.CAMERA_POSITION] = pose[1]
    motion = make_motion(rng, key_pose, pose, 0)
    for index in range(layout.VISUAL_SIZE):
        state, error = truth.copy(), np.eye(layout.SIZE)[index] * 1e-4
        state.mean += error
        state.R_map_from_camera = make_rotation(error[layout.CAMERA_ATTITUDE]) @ pose[0]
        state.R_map_from_key = make_rotation(error[layout.KEY_ATTITUDE]) @ key_pose[0]
        measurement = measure_motion(state, FLAT, motion)
        expected = -measurement.jacobian @ error[: layout.VISUAL_SIZE]
        assert np.linalg.norm(measurement.residual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("step_s", [0.1, 1.0])
@pytest.mark.parametrize("has_imu", [True, False])
def test_errors_stay_within_the_covariance_through_a_gap_in_matches(seed, step_s, has_imu):
    rng, imu = np.random.default_rng(seed), ImuBuffer()
    for index in range(9 * IMU_HZ * has_imu):
        imu.add_sample(make_imu_sample(index))
    step = Step(to_stamp_ns(0), 0, CAMERA, is_keyframe=True, has_imu=has_imu)
    state = initialize_from_match(make_match(step, get_camera_pose(0)), FLAT)
    for time_s in np.arange(step_s, 8, step_s).round(1):
        pose, stamp_ns = get_camera_pose(time_s), to_stamp_ns(time_s)
        motion = make_motion(rng, get_camera_pose(time_s - step_s), pose, 5e-4)
        increments = imu.integrate_samples(step.stamp_ns, stamp_ns)
        step = replace(step, stamp_ns=stamp_ns, motion=motion, imu=increments)
        state = advance_state(state, step, FLAT)
        assert not state.has_rejected_motion
        if time_s in (1, 2, 3, 4):
            state = fuse_match(state, make_match(step, pose, rng.normal(0, POSE_SIGMAS)), FLAT)
        error_m = math.dist(state.mean[layout.POSITION][:2], pose[1][:2])
        assert error_m < min(3.5 * state.position_sigma_m, 4)
    assert np.linalg.eigvalsh(state.covariance).min() > -1e-6


def test_match_that_the_aircraft_could_not_have_reached_fails_the_gate():
    step = Step(to_stamp_ns(0), 0, CAMERA)
    state = initialize_from_match(make_match(step, get_camera_pose(0)), FLAT)
    assert fuse_match(state, make_match(step, get_camera_pose(0), (0, 0, 0, 0.5, 0, 0)), FLAT)
    assert not fuse_match(state, make_match(step, get_camera_pose(0), (0, 0, 0, 8, 0, 0)), FLAT)


def test_imu_increments_match_a_coordinated_turn():
    imu, rate_rad_s = ImuBuffer(), 0.5
    for index in range(300):
        imu.add_sample(ImuSample(index * 5_000_000, np.array([0, 0, rate_rad_s]), (0, 6.0, 9.81)))
    (increment,) = imu.integrate_samples(501_000_000, 601_000_000)
    angle_rad = 0.1 * rate_rad_s
    expected_m_s = 12 * (math.cos(angle_rad) - 1), 12 * math.sin(angle_rad), 0.981
    assert increment.rotation_rad == pytest.approx((0, 0, angle_rad))
    assert increment.velocity_m_s == pytest.approx(expected_m_s, abs=5e-4)
    assert imu.integrate_samples(1_400_000_000, 1_900_000_000) == ()


def test_odometry_that_jumps_gives_no_increment():
    odometry = OdometryBuffer()
    for index in range(40):
        position_m = np.array([index + 50.0 * (index >= 25), 0, 0])
        odometry.add_sample(OdometrySample(index * 100_000_000, position_m, np.eye(3)))
    assert odometry.compute_increment(10**9, 2 * 10**9).position_m == pytest.approx((10, 0, 0))
    assert odometry.compute_increment(2_400_000_000, 2_500_000_000) is None


@pytest.mark.parametrize("wrong_ns", [-500, 10**9])
def test_sample_with_a_wrong_stamp_does_not_block_later_ones(wrong_ns):
    buffer = SampleBuffer(1, 8)
    for stamp_ns in [*range(20), wrong_ns, *range(20, 26)]:
        buffer.add_sample(stamp_ns, np.array([stamp_ns]))
    assert buffer.stamps_ns[-1] == 25
    assert 19 in buffer.stamps_ns
    assert (np.diff(buffer.stamps_ns) > 0).all()
    assert (buffer.rows[:, 0] == buffer.stamps_ns).all()


@pytest.mark.parametrize("angles", [(0, -90, 0), (90, -90, 0), (-30, -45, 0), (10, -20, 90)])
def test_suggested_mounting_is_the_inverse_of_the_settings(angles):
    expected = "camera.yaw_deg {}, camera.pitch_deg {} and camera.roll_deg {}".format(*angles)
    assert format_mounting(geo.make_body_from_camera(*angles)) == expected
