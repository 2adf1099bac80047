from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from agcosplace_ros.cli.main import main
from agcosplace_ros.core import geo
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.sources.recordings.recording import RecordedFrame, open_recording

EXACT = FlightOptions(12, rate_hz=2, width_px=96, height_px=64, imu_rate_hz=50, imu_noise=0)


def stack_readings(flight):
    samples = flight.generate_imu_samples()
    return np.array([(s.angular_velocity_rad_s, s.specific_force_m_s2) for s in samples])


@pytest.mark.parametrize("seed", range(2))
def test_integrating_an_exact_imu_reproduces_the_flight(landscape, seed):
    flight = Flight(landscape, replace(EXACT, seed=seed))
    readings, period_s = stack_readings(flight), 1 / EXACT.imu_rate_hz
    start, end = flight.compute_pose(period_s / 2), flight.compute_pose(12 - period_s / 2)
    attitude, velocity, position_m = start.R_enu_from_body, start.velocity_enu_m_s, np.zeros(3)
    for rate, force in readings[1:]:
        half_step = Rotation.from_rotvec(rate * period_s / 2).as_matrix()
        acceleration = attitude @ half_step @ force - (0, 0, 9.81)
        position_m += velocity * period_s + acceleration * period_s**2 / 2
        attitude, velocity = attitude @ half_step @ half_step, velocity + acceleration * period_s
    moved_m = geo.compute_offset_m((start.latitude, start.longitude), (end.latitude, end.longitude))
    assert np.abs(readings[:, 0, 2]).max() > 0.05
    assert attitude == pytest.approx(end.R_enu_from_body, abs=1e-3)
    assert position_m == pytest.approx([*moved_m, end.height_agl_m - start.height_agl_m], abs=0.6)


def test_noise_is_added_and_a_jump_is_not_sensed(landscape):
    options = replace(EXACT, duration_s=4)
    exact = stack_readings(Flight(landscape, options, jump_at_s=2))
    assert np.abs(exact[:, 0]).max() < 1
    assert np.linalg.norm(exact[:, 1], axis=1).max() < 12
    noisy = stack_readings(Flight(landscape, replace(options, imu_noise=1), jump_at_s=2))
    assert (noisy - exact).std(axis=0).mean(axis=1) == pytest.approx([0.0014, 0.05], rel=0.15)


def test_a_bag_holds_the_full_imu_of_a_tilted_camera(landscape, tmp_path):
    options = replace(EXACT, duration_s=2, imu_noise=1, camera_pitch_deg=-50)
    flags = "--duration-s 2 --rate-hz 2 --width-px 96 --height-px 64 --imu-rate-hz 50"
    command = ["simulate", str(landscape), "-o", str(tmp_path / "bag"), *flags.split()]
    assert main([*command, "--camera-pitch-deg", "-50"]) == 0
    flight = Flight(landscape, options)
    with open_recording(tmp_path / "bag", camera=CameraSettings(pitch_deg=-50)) as recording:
        events = list(recording.read_events())
    samples = [event for event in events if isinstance(event, ImuSample)]
    readings = [(s.angular_velocity_rad_s, s.specific_force_m_s2) for s in samples]
    assert np.array(readings) == pytest.approx(stack_readings(flight))
    frames = [event.frame for event in events if isinstance(event, RecordedFrame)]
    for frame, (_, pose) in zip(frames, flight, strict=True):
        assert frame.down_in_camera == pytest.approx(-pose.R_enu_from_camera[2])
        assert 30 < np.degrees(np.arccos(frame.down_in_camera[2])) < 55
