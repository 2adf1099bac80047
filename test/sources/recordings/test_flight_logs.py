"""Videos and photos with an autopilot's log."""

import re
import shutil
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import cv2
import flight_log_files as logs
import pytest
from sample_files import compute_error_m, fuzz_reader, make_time_tags, write_photo

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.sources.recordings.flight_logs.reader import read_flight_log
from agcosplace_ros.sources.recordings.photo_sequence import geotag_photos_from_log
from agcosplace_ros.sources.recordings.recording import (
    RecordedFrame,
    RecordingOptions,
    open_recording,
)

OPTIONS = FlightOptions(duration_s=30, width_px=240, height_px=180)
VIDEO_START_S, VIDEO_RATE_HZ, FRAME_COUNT = 7.3, 4, 48
WRITERS = {
    "flight.bin": logs.write_dataflash_log,
    "flight.tlog": logs.write_telemetry_log,
    "flight.ulg": logs.write_ulog,
    "old.ULG": partial(logs.write_ulog, has_integer_gps=True),
}
each_format = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture(scope="module")
def flight(landscape):
    return Flight(landscape, OPTIONS)


@pytest.fixture(scope="module")
def poses(flight):
    return logs.sample_poses(flight)


@pytest.fixture(scope="module")
def video(flight, tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "flight.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), VIDEO_RATE_HZ, (240, 180))
    for index in range(FRAME_COUNT):
        pose = flight.compute_pose(VIDEO_START_S + index / VIDEO_RATE_HZ)
        position_m = pose.east_m, pose.north_m, pose.height_agl_m
        writer.write(
            flight.camera.render_image(*position_m, pose.R_enu_from_camera)[..., ::-1].copy()
        )
    writer.release()
    return path


def read_events(path, log="", camera=None, **options):
    with open_recording(
        path, RecordingOptions(flight_log=str(log), **options), camera
    ) as recording:
        events = list(recording.read_events())
    by_type = {
        kind: [event for event in events if isinstance(event, kind)]
        for kind in (RecordedFrame, ImuSample, GpsFix)
    }
    return by_type, recording


@each_format
def test_a_log_gives_each_frame_its_position_tilt_and_height(flight, poses, video, tmp_path, name):
    events, recording = read_events(
        video, WRITERS[name](tmp_path / name, poses), log_offset_s="7,3"
    )
    assert (len(events[RecordedFrame]), recording.warnings) == (FRAME_COUNT, [])
    for recorded in events[RecordedFrame]:
        pose = flight.compute_pose(VIDEO_START_S + recorded.time_s)
        truth = recording.gps.interpolate_geotag(recorded.stamp_ns)
        assert compute_error_m(truth, (pose.latitude, pose.longitude)) < 0.15
        assert truth.altitude_m == pytest.approx(logs.GROUND_MSL_M + pose.height_agl_m, abs=0.05)
        assert recorded.frame.down_in_camera == pytest.approx(-pose.R_enu_from_camera[2], abs=0.01)
        assert recorded.frame.height_m == pytest.approx(pose.height_agl_m, abs=0.05)
    assert {fix.sigma_m for fix in events[GpsFix]} == {1.5}
    sample = events[ImuSample][10]
    pose = flight.compute_pose(VIDEO_START_S + sample.stamp_ns / 1e9)
    assert sample.R_enu_from_body == pytest.approx(pose.R_enu_from_body, abs=0.01)
    if name.endswith("tlog"):
        assert sample.angular_velocity_rad_s is None
    else:
        assert sample.angular_velocity_rad_s == pytest.approx([0.01, -0.02, -0.03])
        assert sample.specific_force_m_s2 == pytest.approx([0.1, -0.2, 9.8])


@each_format
def test_gimbal_angles_become_the_extrinsics(flight, poses, video, tmp_path, name):
    log = WRITERS[name](tmp_path / name, poses, has_gimbal=True)
    frame = read_events(video, log, log_offset_s="7.2", to_s=0.1)[0][RecordedFrame][0].frame
    pose = flight.compute_pose(7.2)
    heading_deg = pose.heading_deg + logs.GIMBAL_YAW_DEG
    expected = geo.make_enu_from_camera(heading_deg, logs.GIMBAL_PITCH_DEG, 0)
    assert pose.R_enu_from_body @ frame.R_body_from_camera == pytest.approx(expected, abs=0.01)
    assert frame.down_in_camera == pytest.approx(-expected[2], abs=0.01)


def test_the_offset_is_found_from_motion_with_a_log_beside_the_video(poses, video, tmp_path):
    logs.write_telemetry_log(tmp_path / "FLIGHT.tlog", poses, reboot_at_s=4)
    # The camera's rotation about its axis is stated wrongly, and need not be known.
    _, recording = read_events(
        shutil.copy(video, tmp_path / "flight.avi"), camera=CameraSettings(yaw_deg=90)
    )
    (note,) = recording.notes
    assert "motion" in note
    assert float(re.search(r"([\d.]+) s into", note)[1]) == pytest.approx(VIDEO_START_S, abs=0.06)


def test_the_log_of_another_flight_is_refused(landscape, video, tmp_path):
    other = logs.sample_poses(Flight(landscape, replace(OPTIONS, seed=1)))
    with pytest.raises(InputError, match=r"other\.bin: .*--log-offset-s"):
        read_events(video, logs.write_dataflash_log(tmp_path / "other.bin", other))


def test_frames_outside_the_log_get_no_position(poses, video, tmp_path):
    log = logs.write_dataflash_log(tmp_path / "a.bin", poses)
    events, recording = read_events(video, log, log_offset_s="25")
    last = events[RecordedFrame][-1]
    assert recording.gps.interpolate_geotag(last.stamp_ns) is None
    assert (last.frame.down_in_camera, last.frame.height_m) == (None, None)
    assert recording.warnings == ["The flight log does not cover every frame."]


def test_photos_take_the_exact_times_of_the_camera_triggers(flight, poses, tmp_path):
    times_s, photos = [3.9, 6.2, 8.7, 11.1, 17.5, 19.9], []
    for index, time_s in enumerate(times_s):
        time = datetime(2024, 5, 1) + timedelta(seconds=time_s)
        tags = make_time_tags(time.strftime("%Y:%m:%d %H:%M:%S"))
        photos.append(write_photo(tmp_path / f"{index}.jpg", tags=tags))
    log = logs.write_dataflash_log(tmp_path / "a.bin", poses, trigger_times_s=times_s)
    options = RecordingOptions(flight_log=str(log))
    geotags, (note,) = geotag_photos_from_log(photos, options, CameraSettings())
    assert "triggers" in note
    events, recording = read_events(tmp_path)
    for photo, recorded, time_s in zip(photos, events[RecordedFrame], times_s, strict=True):
        pose = flight.compute_pose(time_s)
        for geotag in geotags[photo], recording.gps.interpolate_geotag(recorded.stamp_ns):
            assert compute_error_m(geotag, (pose.latitude, pose.longitude)) < 0.1


def test_ambiguous_or_wrong_logs_are_named(poses, video, tmp_path):
    (tmp_path / "firmware.bin").write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match=r"firmware\.bin: is not a flight log"):
        read_events(video, tmp_path / "firmware.bin")
    with pytest.raises(InputError, match="needs a flight log"):
        read_events(video, log_offset_s="3")
    first, second = (
        logs.write_telemetry_log(tmp_path / f"{number}.tlog", poses[:99], system_id=number)
        for number in (1, 2)
    )
    shutil.copy(video, tmp_path)
    with pytest.raises(InputError, match=r"several flight logs: 1\.tlog, 2\.tlog"):
        read_events(tmp_path)
    first.write_bytes(first.read_bytes() + second.read_bytes())
    with pytest.raises(InputError, match=r"system ids \[1, 2\]"):
        read_flight_log(first)


@pytest.mark.parametrize("name", list(WRITERS)[:3])
def test_corrupt_logs_are_read_or_refused_silently(poses, tmp_path, name, capfd):
    fuzz_reader(WRITERS[name](tmp_path / name, poses[:26], True), read_flight_log, 60)
    assert capfd.readouterr() == ("", "")
