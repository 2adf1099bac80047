"""Faults that give a confident wrong fix if image motion or a match is believed unchecked."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest
from flight_support import (
    SMALL_LENS,
    assert_all_fixed,
    assert_errors_bounded,
    make_imu_sample,
    make_odometry_sample,
    make_tracker,
)

from agcosplace_ros.core import geo
from agcosplace_ros.core.records import NavigationState, Propagation, Reason
from agcosplace_ros.core.settings import TrackingSettings
from agcosplace_ros.integrity.status import Source

LOOK_ALIKE_M = (-50, 140)


def switch_frames(flight, start_s, end_s, make_frame):
    return lambda time_s: (make_frame if start_s <= time_s < end_s else flight.render_frame)(time_s)


def assert_gps_kept(records):
    assert {record.status.source for record in records} == {Source.GPS}


@pytest.mark.parametrize("make_sample", [make_imu_sample, make_odometry_sample])
def test_drifting_fog_does_not_carry_the_track_away(on_tiles, flight, make_sample):
    frames = switch_frames(flight, 4, 9, partial(flight.render_fog, wind_m_s=(4, -4)))
    records = flight.run_tracker(make_tracker(on_tiles), 9, frames, make_sample)
    assert_all_fixed(records, tolerance_m=8)  # The fog itself has drifted 28 m.
    assert_gps_kept(records)


@pytest.mark.parametrize("make_sample", [make_imu_sample, None])
def test_noisy_frozen_image_is_not_taken_for_a_hover(on_tiles, flight, make_sample):
    still = flight.render_frame(2.0).image
    frames = switch_frames(flight, 2.05, 6, partial(flight.make_frame, image=still))
    records = flight.run_tracker(make_tracker(on_tiles), 7.5, frames, make_sample)
    assert_errors_bounded(records)
    assert records[-1].error_m < 3
    if make_sample:
        assert_all_fixed(records, tolerance_m=6)
    else:
        assert records[59].result.reason is Reason.FROZEN_CAMERA


def test_shifting_sensor_pattern_in_cloud_is_not_image_motion(on_tiles, flight):
    rng = np.random.default_rng(0)
    pattern = np.dstack([rng.normal(200, 6, (280, 360)).astype(np.uint8)] * 3)

    def make_frame(time_s):
        top, left = rng.integers(0, 40, 2)
        return flight.make_frame(time_s, pattern[top : top + 240, left : left + 320])

    records = flight.run_tracker(make_tracker(on_tiles), 8, switch_frames(flight, 4, 8, make_frame))
    assert_all_fixed(records, tolerance_m=6)


def test_look_alike_after_cloud_does_not_move_a_confirmed_track(on_tiles, flight):
    def make_frame(time_s):
        if time_s < 6:
            return flight.render_frame(time_s)
        if time_s < 10:
            return flight.make_blank_frame(time_s)
        return flight.render_frame(time_s, LOOK_ALIKE_M)

    records = flight.run_tracker(make_tracker(on_tiles), 12, make_frame)
    assert records[95].status.state is NavigationState.DEAD_RECKONING
    assert any("held back" in record.result.note for record in records)
    assert_all_fixed(records[:110], tolerance_m=10)
    # Its own ground is mapped and keeps failing to match, so the fix is withheld, but not moved.
    assert records[-1].result.reason is Reason.CONTRADICTS_TRACK
    assert not any(record.error_m > 10 for record in records)
    assert_gps_kept(records)


def test_wrong_track_is_withdrawn_before_it_is_replaced(on_tiles, flight):
    frames = switch_frames(flight, 0, 1.5, partial(flight.render_frame, offset_m=LOOK_ALIKE_M))
    records = flight.run_tracker(make_tracker(on_tiles), 8, frames)
    first_right = next(index for index, record in enumerate(records) if record.error_m < 5)
    assert records[0].error_m > 100
    assert records[first_right - 1].result.reason is Reason.CONTRADICTS_TRACK
    assert "restarted" in records[first_right].result.note
    assert records[-1].status.estimate.reset_count == 1
    assert_all_fixed(records[first_right:], tolerance_m=5)
    assert_gps_kept(records)


def test_jump_without_imu_is_recovered_from_in_two_seconds(on_tiles, flight):
    frames = switch_frames(flight, 6, 99, partial(flight.render_frame, offset_m=LOOK_ALIKE_M))
    records = flight.run_tracker(make_tracker(on_tiles, match_latency_s=0.2), 8, frames, None)
    assert records[59].status.state is NavigationState.CONFIRMED
    for record in records[60:]:
        assert not flight.compute_error_m(record.result.fix, record.time_s, LOOK_ALIKE_M) > 5
    assert records[-1].result.fix


@pytest.mark.parametrize("limits", [{"max_coast_s": 3}, {"max_sigma_m": 7}])
def test_dead_reckoning_widens_until_a_limit_then_recovers(on_tiles, flight, limits):
    tracker = make_tracker(on_tiles, tracking=TrackingSettings(**limits))
    records = flight.run_tracker(tracker, 11, switch_frames(flight, 2, 10, flight.make_blank_frame))
    sigmas_m = [record.result.fix.sigma_m for record in records[25:100] if record.result.fix]
    assert len(sigmas_m) > 10
    assert sigmas_m[-1] > sigmas_m[0]
    assert records[99].status.state is NavigationState.LOST
    assert records[99].result.reason is Reason.TOO_UNCERTAIN
    assert records[-1].error_m < 3
    assert_errors_bounded(records)


def test_text_burnt_into_the_video_is_not_tracked(on_tiles, flight):
    def make_frame(time_s):
        frame = flight.render_frame(time_s)
        image = frame.image.copy()
        for row in 30, 60, 190, 220:
            cv2.putText(image, "ALT 90m SAT 14 BAT 76%", (15, row), 0, 0.7, (255, 255, 255), 2)
        return replace(frame, image=image)

    records = flight.run_tracker(make_tracker(on_tiles), 3, make_frame, None)
    assert_all_fixed(records, tolerance_m=6)


def scale_sample(index, rate=1.0, force=1.0):
    sample = make_imu_sample(index)
    return replace(
        sample,
        angular_velocity_rad_s=sample.angular_velocity_rad_s * rate,
        specific_force_m_s2=sample.specific_force_m_s2 * force,
    )


def clip_sample(index):
    sample = make_imu_sample(index)
    shaken_m_s2 = sample.specific_force_m_s2 + (0, 0, 20 * (-1) ** index)
    return replace(sample, specific_force_m_s2=np.minimum(shaken_m_s2, 19.6))


def bias_sample(index):
    sample = make_imu_sample(index)
    return replace(sample, specific_force_m_s2=sample.specific_force_m_s2 + (index > 200) * 3.0)


IMU_FAULTS = {
    "degrees per second": partial(scale_sample, rate=57.3),
    "Publish m/s^2": partial(scale_sample, force=1 / 9.81),
    "forward-left-up": partial(scale_sample, rate=(1, -1, -1), force=(1, -1, -1)),
    "not finite": partial(scale_sample, rate=np.nan),
    "saturated": clip_sample,
    "silent": lambda index: make_imu_sample(index) if index < 150 else None,
    "one clock": lambda index: replace(make_imu_sample(index), stamp_ns=10**18 + index * 10**7),
}


@pytest.mark.parametrize("cause", IMU_FAULTS)
def test_faulty_imu_is_named_and_left_out(on_tiles, flight, cause):
    records = flight.run_tracker(make_tracker(on_tiles), 4.6, make_sample=IMU_FAULTS[cause], hz=5)
    estimate = records[-1].status.estimate
    assert cause in " ".join(estimate.warnings)
    assert estimate.propagation is Propagation.MOTION_MODEL
    assert_all_fixed(records, tolerance_m=4)


def test_map_match_overrules_an_accelerometer_that_fails_in_flight(on_tiles, flight):
    records = flight.run_tracker(make_tracker(on_tiles), 8, make_sample=bias_sample)
    assert all(record.error_m < 6 for record in records)
    assert records[-1].error_m < 3


@pytest.mark.parametrize("lead_s", [0.9, -1.1])
def test_camera_clock_is_aligned_with_the_gyro(on_tiles, flight, lead_s):
    def make_frame(time_s):
        frame = flight.render_frame(time_s)
        return replace(frame, stamp_ns=frame.stamp_ns + round(lead_s * 1e9))

    records = flight.run_tracker(make_tracker(on_tiles), 7, make_frame)
    estimate = records[-1].status.estimate
    assert estimate.time_offset_s == pytest.approx(-lead_s, abs=0.02)
    assert estimate.propagation is Propagation.IMU
    assert all(record.result.fix for record in records)
    assert_errors_bounded(records)


def test_late_delivery_of_imu_samples_is_not_a_clock_offset(on_tiles, flight):
    records = flight.run_tracker(make_tracker(on_tiles), 6, None, lambda i: make_imu_sample(i - 80))
    assert records[-1].status.estimate.time_offset_s == 0
    assert_all_fixed(records, tolerance_m=4)


def test_wrong_mounting_is_reported_with_the_true_angles(on_tiles, flight):
    frames = partial(flight.render_frame, mounting_deg=(90, -90, 0))
    records = flight.run_tracker(make_tracker(on_tiles), 8, frames)
    warning = next(each for each in records[-1].status.estimate.warnings if "Map matches" in each)
    angles_deg = [int(word.strip(",;")) for word in warning.split() if word.strip(",;-").isdigit()]
    error = geo.make_body_from_camera(*angles_deg).T @ geo.make_body_from_camera(90, -90, 0)
    assert np.abs(error - np.eye(3)).max() < np.radians(3)
    assert_errors_bounded(records)
    assert records[-1].error_m < 4


def test_wrong_focal_length_is_estimated_and_reported(on_tiles, flight):
    lens = replace(SMALL_LENS, fx_px=1.2 * SMALL_LENS.fx_px, fy_px=1.2 * SMALL_LENS.fy_px)
    records = flight.run_tracker(
        make_tracker(on_tiles), 4, lambda time_s: replace(flight.render_frame(time_s), lens=lens)
    )
    estimate = records[-1].status.estimate
    assert estimate.focal_scale == pytest.approx(1 / 1.2, abs=0.02)
    assert "focal length" in " ".join(estimate.warnings)
    assert records[-1].error_m < 2
