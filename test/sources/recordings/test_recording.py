import shutil
import sqlite3
import threading
import tracemalloc
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL.ExifTags import Base
from sample_files import (
    BAG_KINDS,
    START_NS,
    BagBuilder,
    compute_error_m,
    find_bag_file,
    fuzz_reader,
    make_flight_bag,
    make_image,
    make_time_tags,
    offset_position,
    write_photo,
    write_video,
)

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.sources.photos.reader import read_frame
from agcosplace_ros.sources.recordings.recording import RecordingOptions, open_recording

LENS = Lens(96, 72, 80.0, 81.0, 47.0, 35.0)
each_kind = pytest.mark.parametrize("kind", BAG_KINDS)


def read_recording(path, camera=None, **options):
    with open_recording(path, RecordingOptions(**options), camera) as recording:
        return list(recording), recording


@each_kind
@pytest.mark.parametrize("size", [(960, 720), (2000, 1500)])
def test_a_bag_gives_the_same_frames_as_its_photos(tmp_path, kind, size):
    bag = BagBuilder(kind)
    for index in range(2):
        tags = make_time_tags(f"2023:11:14 22:13:2{index}") | {
            Base.FocalLengthIn35mmFilm: 24 + index
        }
        photo = tmp_path / "photos" / f"{index}.jpg"
        write_photo(photo, offset_position(index), make_image(index, *size), tags=tags)
        bag.add_jpeg(START_NS + index * 10**9, photo.read_bytes())
        bag.add_camera_info(START_NS + index * 10**9, read_frame(photo).lens)
    photos, _ = read_recording(tmp_path / "photos")
    frames, recording = read_recording(bag.write(tmp_path))
    assert (recording.frame_count, recording.warnings) == (2, [])
    for photo, recorded in zip(photos, frames, strict=True):
        assert np.array_equal(photo.frame.image, recorded.frame.image)
        assert photo.frame.stamp_ns == recorded.frame.stamp_ns
        assert np.allclose(photo.frame.lens.matrix, recorded.frame.lens.matrix)


@pytest.mark.parametrize(
    ("kind", "compression"),
    [
        *[(kind, None) for kind in BAG_KINDS],
        ("mcap", "STORAGE"),
        ("mcap", "FILE"),
        ("sqlite3", "FILE"),
        ("sqlite3", "MESSAGE"),
        ("ros1", "BZ2"),
        ("ros1", "LZ4"),
    ],
)
def test_every_container_as_a_directory_and_as_a_bare_file(tmp_path, kind, compression):
    path = make_flight_bag(kind).write(tmp_path / "plain", compression)
    path = (tmp_path / "plain").rename(tmp_path / "vol #1 d'été?") / path.name
    for input_path in (path, find_bag_file(path)):
        frames, recording = read_recording(input_path)
        assert all(np.array_equal(f.frame.image, make_image(i)) for i, f in enumerate(frames))
        assert (len(frames), recording.warnings) == (10, [])
        assert recording.topics == {"image": "/camera/image_raw", "gps": "/gps/fix"}
        assert (
            compute_error_m(
                recording.gps.interpolate_geotag(START_NS + 150_000_000), offset_position(3)
            )
            < 0.001
        )


@pytest.mark.parametrize(
    ("kind", "compression"),
    [*[(kind, None) for kind in BAG_KINDS], ("mcap", "STORAGE"), ("mcap", "FILE"), ("ros1", "LZ4")],
)
@pytest.mark.parametrize("zero_filled", [False, True])
def test_a_truncated_bag_gives_its_intact_messages_and_a_warning(
    tmp_path, kind, compression, zero_filled
):
    path = make_flight_bag(kind, 150).write(tmp_path, compression)
    data = find_bag_file(path).read_bytes()
    kept = data[: len(data) * 6 // 10]
    find_bag_file(path).write_bytes(kept.ljust(len(data), b"\0") if zero_filled else kept)
    frames, recording = read_recording(path)
    assert 50 <= len(frames) <= 95
    assert all(np.array_equal(f.frame.image, make_image(i)) for i, f in enumerate(frames[:-1]))
    assert len(recording.warnings) == 1
    assert "cut short" in recording.warnings[0]


@pytest.mark.parametrize("side", [32, 64])
def test_a_long_sqlite_bag_truncated_before_its_index_pages(tmp_path, side):
    path = make_flight_bag("sqlite3", 900, width=side, height=side).write(tmp_path)
    data = find_bag_file(path).read_bytes()
    find_bag_file(path).write_bytes(data[: len(data) // 5])
    frames, recording = read_recording(path)
    assert 160 < len(frames) <= 185
    assert all(
        np.array_equal(f.frame.image, make_image(i, side, side)) for i, f in enumerate(frames)
    )
    assert "cut short" in recording.warnings[0]


def test_a_bag_without_metadata_or_type_definitions(tmp_path):
    path = make_flight_bag("sqlite3").write(tmp_path)
    (path / "metadata.yaml").unlink()
    with closing(sqlite3.connect(find_bag_file(path))) as database:
        database.executescript("DROP TABLE message_definitions; DROP TABLE schema;")
    frames, recording = read_recording(path)
    assert len([recorded for recorded in frames if recorded.frame]) == 10
    assert "metadata.yaml is missing" in recording.warnings[0]


def test_a_split_bag_is_read_in_order_and_a_missing_part_is_named(tmp_path):
    directory = tmp_path / "split"
    directory.mkdir()
    for part in (2, 10):
        bag = BagBuilder("mcap")
        bag.add_image(START_NS + part, make_image())
        shutil.move(
            find_bag_file(bag.write(tmp_path / str(part))), directory / f"split_{part}.mcap"
        )
    listed = "".join(f"  - split_{part}.mcap\n" for part in (2, 3, 10))
    (directory / "metadata.yaml").write_text(f"relative_file_paths:\n{listed}")
    frames, recording = read_recording(directory)
    assert [recorded.stamp_ns - START_NS for recorded in frames] == [2, 10]
    assert recording.warnings == ["Parts of the bag are missing: split_3.mcap."]


@each_kind
def test_looping_stamps_stay_in_the_order_recorded(tmp_path, kind):
    bag = make_flight_bag(kind, 20)
    bag.messages *= 2
    frames, recording = read_recording(bag.write(tmp_path))
    assert [f.stamp_ns for f in frames] == [START_NS + i * 10**8 for i in range(20)] * 2
    assert (
        compute_error_m(recording.gps.interpolate_geotag(frames[25].stamp_ns), offset_position(10))
        < 0.001
    )


def test_no_fix_samples_unstamped_images_and_bad_frames(tmp_path):
    bag = make_flight_bag("mcap", 2)
    bag.add_gps(START_NS + 5 * 10**7, offset_position(900), status=-1)
    bag.add_image(0, make_image(), logged_ns=START_NS + 7)
    bag.add_image(START_NS + 8, make_image(), encoding="32FC1")
    frames, recording = read_recording(bag.write(tmp_path))
    assert (
        compute_error_m(recording.gps.interpolate_geotag(START_NS + 5 * 10**7), offset_position(1))
        < 0.001
    )
    assert frames[2].frame.stamp_ns == START_NS + 7
    assert frames[3].frame is None
    assert "32FC1" in frames[3].error


def test_choices_are_listed_and_each_camera_gets_its_own_lens(tmp_path):
    bag = BagBuilder("mcap")
    for side in ("down", "front", "rear"):
        bag.add_image(START_NS, make_image(), f"/{side}/image_raw")
    bag.add_camera_info(START_NS, replace(LENS, fx_px=50.0), "/front/camera_info")
    bag.add_camera_info(START_NS + 10**9, LENS, "/down/camera_info")
    bag.add_gps(START_NS, offset_position(), "/raw/fix")
    bag.add_gps(START_NS, offset_position(), "/global")
    path = bag.write(tmp_path)
    with pytest.raises(InputError, match=r"/down/image_raw, /front/image_raw.*--image-topic"):
        read_recording(path)
    with pytest.raises(InputError, match=r"no topic /up.*/down/image_raw"):
        read_recording(path, image_topic="/up")
    with pytest.raises(InputError, match=r"/global, /raw/fix.*--gps-topic"):
        read_recording(path, image_topic="/down/image_raw")
    frames, recording = read_recording(path, image_topic="down/image_raw", gps_topic="none")
    assert (frames[0].frame.lens, recording.gps.samples) == (LENS, [])
    frames, recording = read_recording(path, image_topic="/rear/image_raw", gps_topic="/global")
    assert frames[0].frame.lens is None
    assert "No CameraInfo" in recording.warnings[0]


def test_the_nodes_own_output_is_neither_camera_nor_truth(tmp_path):
    bag = BagBuilder("mcap")
    bag.add_image(START_NS, make_image())
    bag.add_image(START_NS, make_image(), "/vpr/debug_image")
    bag.add_gps(START_NS, offset_position(), "/vpr/fix")
    assert read_recording(bag.write(tmp_path))[1].topics == {"image": "/camera/image_raw"}


@each_kind
def test_attitude_and_height_come_from_the_obvious_topics(tmp_path, kind):
    bag = make_flight_bag(kind, 1)
    bag.add_imu(START_NS, 30)
    bag.add_imu(START_NS, 0, "/imu/data_raw", variance=-1)
    bag.add_imu(START_NS, 70, "/d435/imu", frame_id="imu_optical_frame")
    bag.add_float(START_NS, 80.0)
    bag.add_float(START_NS, 271.0, "/compass_hdg")
    path = bag.write(tmp_path)
    frame = read_recording(path)[0][0].frame
    assert np.allclose(frame.down_in_camera, [0.5, 0, np.sqrt(0.75)])
    assert frame.height_m == 80
    frame = read_recording(path, CameraSettings(gimbal=True), height_topic="none")[0][0].frame
    assert (frame.down_in_camera, frame.height_m) == (None, None)


def test_of_two_attitudes_neither_is_guessed(tmp_path):
    bag = make_flight_bag("mcap", 1)
    bag.add_imu(START_NS, 30, "/a/imu")
    bag.add_imu(START_NS, 10, "/b/imu")
    frames, recording = read_recording(bag.write(tmp_path))
    assert frames[0].frame.down_in_camera is None
    assert "--imu-topic" in recording.warnings[0]


def test_a_calibration_file_overrides_camera_info(tmp_path):
    bag = make_flight_bag("mcap", 1)
    bag.add_camera_info(START_NS, LENS)
    file = tmp_path / "camera.yaml"
    file.write_text("width: 96\nheight: 72\nk: [60, 0, 47, 0, 60, 35, 0, 0, 1]")
    frames, _ = read_recording(bag.write(tmp_path), CameraSettings(calibration=str(file)))
    assert frames[0].frame.lens.fx_px == 60


@each_kind
def test_memory_stays_flat_and_stopping_early_leaves_no_thread(tmp_path, kind):
    path = make_flight_bag(kind, 100, width=320, height=240).write(tmp_path)
    threads = set(threading.enumerate())
    with open_recording(path) as recording:
        frames = iter(recording)
        next(frames)
    assert set(threading.enumerate()) <= threads
    tracemalloc.start()
    with open_recording(path) as recording:
        assert sum(1 for _ in recording) == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < find_bag_file(path).stat().st_size / 5


@each_kind
def test_fuzz(tmp_path, kind):
    bag = make_flight_bag(kind, 3, width=4, height=4)
    bag.add_camera_info(START_NS, LENS)
    bag.add_imu(START_NS, 5)
    fuzz_reader(find_bag_file(bag.write(tmp_path)), read_recording, 100)


def test_what_is_not_one_recording_is_named(tmp_path):
    with pytest.raises(InputError, match="not a recording"):
        read_recording(tmp_path)
    for name, cause in [("a.mcap", "no readable message"), ("b.mp4", "not a readable video")]:
        (tmp_path / name).write_bytes(b"nothing of the kind")
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_recording(tmp_path / name)
    with pytest.raises(InputError, match=r"several recordings.*a\.mcap.*b\.mp4"):
        read_recording(tmp_path)


@pytest.mark.parametrize("name", ["mcap", "sqlite3", "mcap/talker.mcap", "sqlite3/talker.db3"])
def test_a_real_bag_without_images_lists_its_topics(shared_data, name):
    with pytest.raises(InputError, match=r"no camera images.*/rosout.*/topic \(std_msgs"):
        read_recording(shared_data / "formats/bags" / name)


def test_photos_come_in_time_order_each_with_its_own_truth(tmp_path):
    times = {"c": "10:00:00", "a": "10:00:01", "b": "10:00:01", "d": "10:00:02"}
    for index, (name, time) in enumerate(times.items()):
        position = None if name == "b" else offset_position(10 * index)
        write_photo(tmp_path / f"{name}.jpg", position, tags=make_time_tags(f"2024:05:01 {time}"))
    (tmp_path / "0.jpg").write_bytes(b"")
    frames, recording = read_recording(tmp_path)
    assert [recorded.name for recorded in frames] == ["c.jpg", "a.jpg", "b.jpg", "d.jpg", "0.jpg"]
    assert len({recorded.stamp_ns for recorded in frames}) == 5
    truths = [recording.gps.interpolate_geotag(recorded.stamp_ns) for recorded in frames]
    assert truths[2] is None
    assert all(
        compute_error_m(truths[index], offset_position(10 * index)) < 0.01 for index in (0, 1, 3)
    )
    assert "damaged" in frames[4].error


def test_a_video_with_its_subtitles(tmp_path):
    video = write_video(tmp_path / "DJI 0001.avi")
    for input_path in (video, video.with_suffix(".SRT"), tmp_path):
        frames, recording = read_recording(input_path)
        assert (len(frames), recording.frame_count, recording.warnings) == (30, 30, [])
    for index, recorded in enumerate(frames):
        assert np.abs(recorded.frame.image.astype(int) - make_image(index, 128, 72)).mean() < 10
        assert (
            compute_error_m(
                recording.gps.interpolate_geotag(recorded.stamp_ns), offset_position(index)
            )
            < 0.02
        )
    assert np.allclose(frames[5].frame.down_in_camera, [0, 0, 1])
    assert frames[5].frame.height_m == 50
    assert frames[5].frame.lens.fx_px == pytest.approx(128 * 24 / 34.6, rel=0.01)


def test_a_truncated_video_without_subtitles(tmp_path):
    video = write_video(tmp_path / "a.avi")
    video.with_suffix(".SRT").unlink()
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    frames, recording = read_recording(video)
    assert 5 < len(frames) < 20
    assert "no GPS" in recording.warnings[0]
    assert "cut short" in recording.warnings[1]
