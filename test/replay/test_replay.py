"""`agcosplace replay`, through real bags, a real map and the real localizer."""

import csv
import json
import shutil
import signal
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from rasterio import warp
from rosbags.highlevel import AnyReader

from agcosplace_ros.cli.main import main
from agcosplace_ros.core.tables import RESULT_COLUMNS
from agcosplace_ros.replay.options import GpsFault
from agcosplace_ros.replay.results import ReplayResults
from agcosplace_ros.replay.run import ReplayOptions, replay_recording
from agcosplace_ros.simulate.bag_writer import create_bag
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.options import SIMULATED_GPS_TOPIC, FlightOptions
from agcosplace_ros.simulate.sensor_messages import SensorMessages
from agcosplace_ros.simulate.survey import write_survey
from agcosplace_ros.sources.recordings.recording import RecordingOptions, open_recording

OPTIONS = FlightOptions(duration_s=3, rate_hz=10, width_px=480, height_px=270)
SHIPPED_PARAMS_FILE = Path(__file__).parents[2] / "config" / "localize.yaml"


@pytest.fixture(scope="module")
def flight_frames(landscape):
    return list(Flight(landscape, OPTIONS))


def write_bag(
    path, flight_frames, storage="mcap", encoding="jpeg", edit=lambda index, messages: None
):
    with create_bag(path, storage) as bag:
        sensors = SensorMessages(bag.get_message_class, encoding)
        for index, (frame, pose) in enumerate(flight_frames):
            messages = sensors.make_frame_messages(frame, pose)
            edit(index, messages)
            for topic, message in messages.items():
                bag.write(topic, frame.stamp_ns, message)
    return path


def run_replay(map_path, recording, output_directory, *flags, status=0):
    assert (
        main(["replay", str(map_path), str(recording), "-o", str(output_directory), *flags])
        == status
    )
    return read_results(output_directory)


def read_results(output_directory):
    with (output_directory / "fixes.csv").open(newline="") as file:
        return list(csv.DictReader(file)), json.loads(
            (output_directory / "summary.json").read_text()
        )


def get_fix_columns(rows):
    return [[row[column] for column in (*RESULT_COLUMNS[1:], "stamp_s")] for row in rows]


@pytest.fixture(scope="module")
def bag(flight_frames, tmp_path_factory):
    return write_bag(tmp_path_factory.mktemp("bag") / "flight", flight_frames)


@pytest.fixture(scope="module")
def first_run(raster_map, bag, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("results")
    run_replay(
        raster_map, bag, output_directory, "--bag", "--max-false-fixes", "0", "--min-fixed", "90%"
    )
    return output_directory


def test_errors_agree_with_an_independent_calculation(first_run, flight_frames):
    rows, summary = read_results(first_run)
    errors_m = []
    for row, (_, pose) in zip(rows, flight_frames, strict=True):
        assert row["stamp_s"].replace(".", "") == str(pose.stamp_ns)
        if row["latitude"]:
            position = [float(row["longitude"])], [float(row["latitude"])]
            (east_m,), (north_m,) = warp.transform("EPSG:4326", "EPSG:32632", *position)
            errors_m.append(np.hypot(east_m - pose.east_m, north_m - pose.north_m))
            assert float(row["error_m"]) == pytest.approx(errors_m[-1], rel=0.005, abs=0.01)
    assert summary["median_m"] == pytest.approx(statistics.median(errors_m), abs=0.02)
    assert summary["median_m"] < 3
    assert summary["simulated"]
    assert 0 < summary["time_s"]["localizer"] < summary["time_s"]["total"]


def test_the_output_bag_holds_the_nodes_topics(first_run):
    rows, summary = read_results(first_run)
    with AnyReader([first_run / "outputs"]) as reader:
        messages = [(c.topic, reader.deserialize(d, c.msgtype)) for c, _, d in reader.messages()]
    counts = Counter(topic for topic, _ in messages)
    assert counts["/vpr/fix"] == counts["/diagnostics"] == counts["/vpr/failover_fix"] == len(rows)
    assert counts["/vpr/candidate_poses"] >= counts["/vpr/candidates"] > 0
    assert counts["/vpr/pose"] == counts["/vpr/odom"] == summary["fixes"]
    statuses = next(message.status for topic, message in messages if topic == "/diagnostics")
    assert [status.name.split()[-1] for status in statuses] == [
        "localizer",
        "integrity",
        "failover",
    ]
    published = [m for topic, m in messages if topic == "/vpr/fix" and m.status.status == 0]
    assert [f"{m.latitude:.8f}" for m in published] == [
        r["latitude"] for r in rows if r["latitude"]
    ]


def test_shifting_the_gps_changes_no_fix(raster_map, flight_frames, first_run, tmp_path):
    shifted = [
        (f, replace(p, latitude=p.latitude + 0.001, height_agl_m=500)) for f, p in flight_frames
    ]
    bag = write_bag(tmp_path / "bag", shifted)
    rows, summary = run_replay(raster_map, bag, tmp_path / "out", status=3)
    assert get_fix_columns(rows) == get_fix_columns(read_results(first_run)[0])
    assert summary["false_fixes"] == summary["fixes"] > 0
    # A limit that is given and met decides the exit status, whatever the verdict.
    run_replay(raster_map, bag, tmp_path / "limited", "--to-s", "0.1", "--min-fixed", "50")


def test_without_gps_the_fixes_are_the_same_and_unchecked(raster_map, bag, first_run, tmp_path):
    rows, summary = run_replay(raster_map, bag, tmp_path, "--gps-topic", "none")
    assert get_fix_columns(rows) == get_fix_columns(read_results(first_run)[0])
    assert (summary["verdict"]["level"], summary["false_fixes"]) == ("unchecked", None)


def test_cutting_the_gps_fails_over_and_changes_no_fix(raster_map, bag, first_run, tmp_path):
    rows, summary = run_replay(raster_map, bag, tmp_path, "--gps-cut-at-s", "0,5")
    assert get_fix_columns(rows) == get_fix_columns(read_results(first_run)[0])
    assert (rows[0]["failover_source"], rows[-1]["failover_source"]) == ("gps", "vision")
    assert summary["frames_with_truth"] == len(rows)
    first, last = rows[0], rows[-1]
    assert first["failover_latitude"] == first["true_latitude"]
    assert float(last["failover_latitude"]) == pytest.approx(float(last["true_latitude"]), abs=3e-5)
    assert float(last["protection_level_m"]) > 3 * float(last["failover_sigma_m"]) > 0
    assert (last["integrity_state"], last["autopilot"]) == ("confirmed", "sent")


def test_a_photo_directory_and_the_three_kinds_of_bag_agree(
    landscape, raster_map, flight_frames, tmp_path
):
    write_survey(landscape, tmp_path / "photos", 1, 3, height_m=90, width_px=640)
    with open_recording(tmp_path / "photos") as recording:
        photos = [(recorded.frame, flight_frames[0][1]) for recorded in recording]
    lens = photos[0][0].lens
    (tmp_path / "camera.yaml").write_text(
        f"image_width: 640\nimage_height: 480\n"
        f"camera_matrix: {{rows: 3, cols: 3, data: {lens.matrix.ravel().tolist()}}}\n"
        "distortion_model: plumb_bob\ndistortion_coefficients: {data: [0, 0, 0, 0, 0]}\n"
    )
    flags = "--gps-topic", "none", "--camera-calibration", str(tmp_path / "camera.yaml")
    expected, summary = run_replay(raster_map, tmp_path / "photos", tmp_path / "out", *flags)
    assert summary["fixes"] == 3
    for name, storage in (("mcap", "mcap"), ("sqlite", "sqlite3"), ("ros1.bag", "")):
        bag = write_bag(tmp_path / name, photos, storage, "rgb8")
        rows, _ = run_replay(raster_map, bag, tmp_path / "out", "--overwrite", *flags)
        assert get_fix_columns(rows) == get_fix_columns(expected)


def test_a_video_is_scored_against_its_subtitles(raster_map, flight_frames, tmp_path):
    video = cv2.VideoWriter(
        str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (480, 270)
    )
    cues = []
    for index, (frame, pose) in enumerate(flight_frames[:9]):
        video.write(cv2.cvtColor(frame.image, cv2.COLOR_RGB2BGR))
        cues.append(
            f"{index + 1}\n00:00:00,{index}00 --> 00:00:00,{index + 1}00\n"
            f"[latitude: {pose.latitude:.6f}] [longitude: {pose.longitude:.6f}]\n"
        )
    video.release()
    (tmp_path / "a.SRT").write_text("\n".join(cues))
    _, summary = run_replay(raster_map, tmp_path / "a.avi", tmp_path / "out")
    assert (summary["frames"], summary["within_25m"], summary["simulated"]) == (9, 100, False)


def test_bad_frames_and_gps_samples_are_skipped(raster_map, flight_frames, tmp_path):
    def corrupt_messages(index, messages):
        if index == 2:
            messages["/camera/image_raw/compressed"].data = np.zeros(9, np.uint8)
        if index == 4:
            messages[SIMULATED_GPS_TOPIC].status.status = -1
            messages[SIMULATED_GPS_TOPIC].latitude = 10.0

    bag = write_bag(tmp_path / "bag", flight_frames[:6], edit=corrupt_messages)
    rows, summary = run_replay(raster_map, bag, tmp_path / "out")
    assert rows[2]["status"] in ("bad_frame", "tracked") and rows[2]["note"]
    assert float(rows[4]["true_latitude"]) == pytest.approx(flight_frames[4][1].latitude, abs=1e-6)
    assert summary["fixes"] >= 5


def test_a_truncated_bag_is_replayed_and_the_loss_reported(raster_map, bag, tmp_path):
    copy = shutil.copytree(bag, tmp_path / "bag")
    (copy / "metadata.yaml").unlink()
    data = (copy / "flight.mcap").read_bytes()
    (copy / "flight.mcap").write_bytes(data[: len(data) // 4])
    rows, summary = run_replay(raster_map, copy, tmp_path / "out")
    assert 0 < len(rows) < 30
    assert summary["warnings"] and summary["verdict"]["level"] != "good"


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--image-topic", "none"], "/camera/image_raw/compressed"),
        (["--min-fixed", "120"], "--min-fixed"),
        (["--from-s", "2", "--to-s", "1"], "--to-s"),
        (["--flight-log", "missing.tlog"], "missing.tlog"),
        (["--gps-topic", "none", "--gps-cut-at-s", "1"], "no GPS"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(
    raster_map, bag, tmp_path, capsys, flags, expected_text
):
    assert main(["replay", str(raster_map), str(bag), "-o", str(tmp_path / "out"), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_text in line
    assert not (tmp_path / "out").exists()


def test_results_are_not_overwritten_without_the_flag(raster_map, bag, first_run, capsys):
    before = read_results(first_run)
    assert run_replay(raster_map, bag, first_run, status=1) == before
    assert "--overwrite" in capsys.readouterr().err


@pytest.fixture
def interrupt_at_third_frame(monkeypatch):
    add_frame = ReplayResults.add_frame

    def add_frame_and_interrupt(results, *arguments):
        add_frame(results, *arguments)
        if results.frame_count == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ReplayResults, "add_frame", add_frame_and_interrupt)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_ctrl_c_keeps_the_results_so_far(raster_map, bag, tmp_path, interrupt_at_third_frame):
    rows, summary = run_replay(raster_map, bag, tmp_path, "--bag", status=130)
    assert len(rows) == summary["frames"] == 3
    assert "interrupted" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "outputs" / "metadata.yaml").exists()
    assert not any(tmp_path.glob(".*"))


def test_ctrl_c_leaves_earlier_results_intact(
    raster_map, bag, first_run, tmp_path, interrupt_at_third_frame, capsys
):
    directory = shutil.copytree(first_run, tmp_path / "out")
    before = read_files(directory)
    run_replay(raster_map, bag, directory, "--overwrite", status=130)
    assert read_files(directory) == before
    assert "unchanged" in capsys.readouterr().err


def test_a_recording_named_outputs_is_never_replaced(raster_map, bag, first_run, tmp_path, capsys):
    recording = shutil.copytree(bag, tmp_path / "outputs")
    before, flags = read_files(recording), ["--overwrite", "--to-s", "0.1"]
    for source in recording, bag:
        command = ["replay", str(raster_map), str(source), "-o", str(tmp_path), *flags]
        assert [main(command), main([*command, "--bag"])] == [0, 1]
        assert read_files(recording) == before
    assert capsys.readouterr().err.count("outputs") >= 2
    earlier = shutil.copytree(first_run, tmp_path / "earlier")
    run_replay(raster_map, bag, earlier, *flags)
    assert not (earlier / "outputs").exists()


def test_a_geotag_table_named_like_an_output_is_never_replaced(raster_map, tmp_path, capsys):
    (tmp_path / "fixes.csv").write_text("image,latitude,longitude\n")
    assert main(["replay", str(raster_map), str(tmp_path), "-o", str(tmp_path), "--overwrite"]) == 1
    assert "would overwrite the input" in capsys.readouterr().err


def test_a_params_file_selects_exactly_the_nodes_inputs(raster_map, bag, tmp_path):
    flags = "--to-s", "0.1", "--overwrite", "--params-file"
    rows, summary = run_replay(raster_map, bag, tmp_path, *flags, str(SHIPPED_PARAMS_FILE))
    assert set(summary["topics"]) == {"image", "camera_info", "gps"}
    assert (summary["frames_with_truth"], summary["failover"]) == (len(rows), None)
    (tmp_path / "node.yaml").write_text("imu_topic: /sim/imu\ngps_topic: /sim/gps\n")
    rows, summary = run_replay(raster_map, bag, tmp_path, *flags, str(tmp_path / "node.yaml"))
    assert set(summary["topics"]) == {"image", "camera_info", "gps", "imu"}
    assert rows[0]["failover_source"] == "gps"


def test_an_interval_keeps_the_recordings_times(raster_map, bag, first_run, tmp_path):
    options = ReplayOptions(recording=RecordingOptions(from_s=2, to_s=2.5), fault=GpsFault(2.3))
    # Strings for paths, and a thread that cannot install signal handlers.
    with ThreadPoolExecutor(1) as thread:
        summary = thread.submit(
            replay_recording, str(raster_map), str(bag), str(tmp_path), options
        ).result()
    rows, expected = read_results(tmp_path)[0], read_results(first_run)[0][20:26]
    assert [(r["image"], r["stamp_s"]) for r in rows] == [
        (r["image"], r["stamp_s"]) for r in expected
    ]
    assert (summary["duration_s"], summary["longest_gap_s"]) == pytest.approx((0.5, 0.1))
    assert rows[-1]["failover_latitude"] == rows[2]["true_latitude"]


def test_the_flight_that_built_the_map_is_recognised(landscape, survey, survey_map, tmp_path):
    (tmp_path / "same").mkdir()
    for index, photo in enumerate(sorted(survey.iterdir())[:3]):
        with Image.open(photo) as image:
            smaller = image.resize((640, 480))
            smaller.save(tmp_path / "same" / f"{index}.jpg", exif=image.getexif(), quality=70)
    _, summary = run_replay(survey_map, tmp_path / "same", tmp_path / "a")
    assert (summary["frames_in_map"], summary["verdict"]["level"]) == (3, "caution")
    assert "built the map" in summary["verdict"]["headline"]
    # The same mission, flown again.
    write_survey(landscape, tmp_path / "again", width_px=480, seed=1)
    _, summary = run_replay(survey_map, tmp_path / "again", tmp_path / "b", "--to-s", "9")
    assert (summary["fixes"], summary["frames_in_map"]) == (3, 0)
