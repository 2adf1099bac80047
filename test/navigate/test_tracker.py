"""The navigator through `Tracker`, as the node, replay and Python use it."""

import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from flight_support import (
    VELOCITY_M_S,
    assert_all_fixed,
    compute_attitude,
    make_imu_sample,
    make_odometry_sample,
    make_tracker,
    to_stamp_ns,
)

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import make_body_from_camera
from agcosplace_ros.core.records import FixKind, ImuSample, NavigationState, Propagation, Reason
from agcosplace_ros.core.settings import CameraSettings, InitialPositionSettings, TrackingSettings
from agcosplace_ros.integrity.status import GpsFix, GpsTrust
from agcosplace_ros.integrity.tracker import Tracker
from agcosplace_ros.localize.localizer import Localizer

SOURCES = {
    Propagation.IMU: make_imu_sample,
    Propagation.ODOMETRY: make_odometry_sample,
    Propagation.MOTION_MODEL: lambda index: replace(
        make_imu_sample(index), angular_velocity_rad_s=None, specific_force_m_s2=None
    ),
}


class InterceptedLocalizer(Localizer):
    """Calls `intercept` before each match of a frame but the first."""

    def __init__(self, localizer, intercept):
        super().__init__(localizer.map, localizer.settings)
        self._intercept = intercept

    def match_frame(self, frame, *search):
        if frame.stamp_ns > to_stamp_ns(0):
            self._intercept()
        return super().match_frame(frame, *search)


def process_frames(tracker, flight, times_s):
    return [tracker.process(flight.render_frame(round(time_s, 2))) for time_s in times_s]


@pytest.mark.parametrize("source", SOURCES)
def test_every_frame_gets_a_position_and_velocity_from_few_matches(on_tiles, flight, source):
    tracker = make_tracker(on_tiles, match_latency_s=0.2)
    records = flight.run_tracker(tracker, 7, make_sample=SOURCES[source])
    assert_all_fixed(records, tolerance_m=4)
    searched = [record.result for record in records if record.result.match_stamp_ns]
    assert 4 < len(searched) < 12
    assert all(result.agreement > 0.3 and result.match for result in searched)
    first, last = records[0].status.estimate, records[-1].status.estimate
    assert (first.state, first.fix.kind) == (NavigationState.TENTATIVE, FixKind.POSE)
    assert (last.state, last.propagation) == (NavigationState.CONFIRMED, source)
    assert last.warnings == ()
    speeds_m_s = [np.linalg.norm(record.result.fix.velocity_enu_m_s) for record in records[10:]]
    assert np.mean(speeds_m_s) == pytest.approx(np.linalg.norm(VELOCITY_M_S), abs=0.6)


def test_photo_map_is_tracked(on_photos, flight):
    frames = partial(flight.render_frame, offset_m=(60, 40))
    records = flight.run_tracker(make_tracker(on_photos), 3, frames)
    errors_m = [flight.compute_error_m(each.result.fix, each.time_s, (60, 40)) for each in records]
    assert all(error_m < 4 for error_m in errors_m)
    assert records[-1].result.fix.confirmations >= 3


def test_frames_two_seconds_apart_are_linked_by_image_motion(on_tiles, flight):
    records = flight.run_tracker(make_tracker(on_tiles), 8.1, make_sample=None, hz=0.5)
    assert_all_fixed(records, tolerance_m=5)
    assert records[-1].status.estimate.state is NavigationState.CONFIRMED
    assert records[-1].result.fix.confirmations == 5


def test_gimbal_camera_uses_the_imu_for_translation_only(on_tiles, flight):
    def make_frame(time_s):
        if time_s >= 3:
            return flight.make_blank_frame(time_s)
        mounting_deg = (round(8 * time_s, 1), -90, 0)
        frame = flight.render_frame(time_s, mounting_deg=mounting_deg)
        return replace(frame, R_body_from_camera=make_body_from_camera(*mounting_deg))

    records = flight.run_tracker(make_tracker(on_tiles), 6, make_frame)
    assert records[-1].status.estimate.propagation is Propagation.IMU
    assert_all_fixed(records, tolerance_m=8)


def test_fix_is_for_the_body_and_not_the_camera(on_tiles, flight):
    lever_arm_m = np.array([8.0, 3.0, 0.0])

    def make_frame(time_s):
        return flight.render_frame(time_s, tuple((compute_attitude(time_s) @ lever_arm_m)[:2]))

    tracker = make_tracker(on_tiles, camera=CameraSettings(x_m=8, y_m=3))
    assert all(each.error_m < 3 for each in flight.run_tracker(tracker, 1.5, make_frame, None))


def test_hover_confirms_nothing_and_keeps_the_map_sigma(on_tiles, flight):
    with closing(make_tracker(on_tiles)) as tracker:
        for second in range(12):
            image = flight.render_frame(0.1 * (second % 2)).image
            fix = tracker.process(flight.make_frame(second, image)).fix
        estimate = tracker.get_status().estimate
    assert fix.confirmations == 12
    assert (estimate.state, estimate.independent_view_count) == (NavigationState.TENTATIVE, 1)
    assert fix.sigma_m > estimate.map_sigma_m > 0


def test_status_is_propagated_between_frames_and_after_the_last(on_tiles, flight):
    tracker = make_tracker(on_tiles)
    flight.run_tracker(tracker, 3)
    for index in range(300, 700):
        tracker.process_imu(make_imu_sample(index))
        if index % 20 == 0:
            fix = tracker.get_status(to_stamp_ns(index / 100)).estimate.fix
            assert flight.compute_error_m(fix, index / 100) < 5
    assert tracker.get_status(to_stamp_ns(11)).estimate.reason is Reason.CAMERA_SILENT


def test_undecodable_frame_still_gets_a_fix(on_tiles, flight):
    with closing(make_tracker(on_tiles)) as tracker:
        assert tracker.process_bad_frame(to_stamp_ns(-0.1), "cut").reason is Reason.BAD_FRAME
        process_frames(tracker, flight, [0, 0.1, 0.2])
        result = tracker.process_bad_frame(to_stamp_ns(0.3), "cut")
    assert result.note == "cut"
    assert flight.compute_error_m(result.fix, 0.3) < 4


def test_initial_position_holds_on_the_pad_beyond_the_coast_limit(on_tiles, flight):
    stated = InitialPositionSettings(*flight.get_latlon(0), 1.5)
    rng = np.random.default_rng(0)

    def make_sample(index):
        force_m_s2 = rng.normal((0.1, 0, 9.81), 0.1)
        return ImuSample(to_stamp_ns(index / 100), rng.normal(0.003, 0.003, 3), force_m_s2)

    tracker = make_tracker(on_tiles, initial_position=stated)
    last = flight.run_tracker(tracker, 25, flight.make_blank_frame, make_sample, hz=2)[-1]
    assert last.status.estimate.state is NavigationState.CONFIRMED
    assert flight.compute_error_m(last.result.fix, 0) < 0.1
    assert last.result.fix.sigma_m == pytest.approx(1.5)
    assert last.result.fix.velocity_sigma_m_s < 1


def test_initial_position_reveals_the_map_offset(on_tiles, flight):
    stated = InitialPositionSettings(*flight.get_latlon(0), 0.5)
    shifted = partial(flight.render_frame, offset_m=(6, -5))
    records = flight.run_tracker(make_tracker(on_tiles, initial_position=stated), 2, shifted)
    assert records[-1].error_m < 4  # The map alone would put it 7.8 m off.
    assert records[-1].status.estimate.is_from_initial_position


def test_initial_position_outweighs_a_look_alike(on_tiles, flight):
    stated = InitialPositionSettings(*flight.get_latlon(0), 10)
    look_alike = partial(flight.render_frame, offset_m=(0, 170))
    records = flight.run_tracker(
        make_tracker(on_tiles, initial_position=stated), 1.6, look_alike, hz=5
    )
    assert records[0].error_m < 0.1
    assert not any(record.error_m > 60 for record in records)


@pytest.mark.parametrize("position", [(91, 0, 5), (np.nan, 0, 5), (10, 10, 5), (47, 11, 0)])
def test_impossible_initial_position_is_refused(on_tiles, position):
    with closing(make_tracker(on_tiles)) as tracker, pytest.raises(InputError):
        tracker.set_initial_position(*position)


@pytest.mark.parametrize("error_s", [-1.5, 3600])
def test_one_wrong_stamp_costs_that_frame_alone(on_tiles, flight, error_s):
    def make_frame(time_s):
        frame = flight.render_frame(time_s)
        return replace(frame, stamp_ns=to_stamp_ns(time_s + error_s)) if time_s == 2 else frame

    records = flight.run_tracker(make_tracker(on_tiles), 3, make_frame)
    assert_all_fixed(records[:20] + records[21:], tolerance_m=4)
    assert records[21].result.fix.confirmations >= records[19].result.fix.confirmations
    assert records[-1].status.estimate.propagation is Propagation.IMU


def test_looping_recording_starts_afresh_but_gps_distrust_stays_until_reset(on_tiles, flight):
    stated = InitialPositionSettings(*flight.get_latlon(0), 2)
    with closing(make_tracker(on_tiles, initial_position=stated)) as tracker:
        for time_s in np.arange(0, 10, 0.2).round(2):
            latitude, longitude = flight.get_latlon(time_s)
            tracker.process_gps(
                GpsFix(to_stamp_ns(time_s), latitude + 0.001 * (time_s > 4), longitude)
            )
            tracker.process(flight.render_frame(time_s))
        assert tracker.get_status().gps_trust is GpsTrust.DISTRUSTED
        *skipped, restarted = process_frames(tracker, flight, [0, 0.1, 0.2])
        assert [result.reason for result in skipped] == [Reason.BAD_FRAME] * 2
        assert "afresh" in restarted.note
        assert flight.compute_error_m(restarted.fix, 0.2) < 4
        assert tracker.get_status().gps_trust is GpsTrust.DISTRUSTED
        tracker.reset()
        assert tracker.get_status().gps_trust is GpsTrust.WAITING


@pytest.mark.parametrize("is_enabled", [True, False])
def test_unstamped_or_untracked_frames_are_matched_alone(on_tiles, flight, is_enabled):
    frames = [flight.render_frame(time_s) for time_s in (0.0, 2.0, 4.0)]
    frames = [replace(frame, stamp_ns=0) if is_enabled else frame for frame in frames]
    with closing(make_tracker(on_tiles, tracking=TrackingSettings(is_enabled))) as tracker:
        result = [tracker.process(frame) for frame in frames][-1]
        warnings = tracker.get_status().estimate.warnings
    alone = on_tiles.process(frames[-1])
    assert (result.fix.east_m, result.agreement) == (alone.fix.east_m, alone.agreement)
    assert any("stamps do not advance" in warning for warning in warnings) == is_enabled


def test_slow_match_holds_up_no_frame_and_is_fused_at_its_exposure(on_tiles, flight):
    is_released = threading.Event()
    tracker = Tracker(InterceptedLocalizer(on_tiles, lambda: is_released.wait(60)), background=True)
    with closing(tracker):
        try:
            results = process_frames(tracker, flight, np.arange(0, 2.05, 0.1))
        finally:
            is_released.set()
    assert all(result.fix.confirmations == 1 for result in results)
    fix = tracker.get_status(to_stamp_ns(2)).estimate.fix
    assert fix.confirmations == 2
    assert flight.compute_error_m(fix, 2) < 4


def test_failure_of_a_match_is_raised_to_the_caller_and_keeps_the_track(on_tiles, flight):
    def raise_error():
        raise InputError("damaged")

    with closing(Tracker(InterceptedLocalizer(on_tiles, raise_error))) as tracker:
        with pytest.raises(InputError, match="damaged"):
            process_frames(tracker, flight, np.arange(0, 0.45, 0.1))
        assert flight.compute_error_m(process_frames(tracker, flight, [0.5])[0].fix, 0.5) < 4


def test_another_map_continues_a_confirmed_track(on_tiles, flight):
    stated = InitialPositionSettings(*flight.get_latlon(0), 2)
    with closing(make_tracker(on_tiles, initial_position=stated)) as tracker:
        process_frames(tracker, flight, [0, 0.1])
        tracker.replace_localizer(on_tiles)
        assert flight.compute_error_m(process_frames(tracker, flight, [0.2])[0].fix, 0.2) < 5
        assert tracker.get_status().estimate.state is NavigationState.CONFIRMED
