import csv
import shutil
import statistics
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from ground_support import FORMAT_1
from PIL import Image
from PIL.ExifTags import IFD
from sample_files import write_photo

from agcosplace_ros.cli.main import COMMANDS, main
from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.sources.photos.reader import find_photos, read_frame, read_geotag


def run_command(*arguments):
    return main(list(map(str, arguments)))


def locate_to_rows(site, images, table, *flags):
    assert run_command("locate", site, images, "--csv", table, *flags) == 0
    with table.open(newline="", encoding="utf-8") as file:
        return {row["image"]: row for row in csv.DictReader(file)}


def compute_row_error_m(row, tag):
    position = float(row["latitude"]), float(row["longitude"])
    return compute_distance_m((tag.latitude, tag.longitude), position)


def test_build_and_info_share_the_default_path(written_survey, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROS_HOME", str(tmp_path))
    untagged = write_photo(tmp_path / "holiday.jpg")
    assert (
        run_command("map", "build", *list(written_survey.truth)[:2], untagged, "--geotags-only")
        == 0
    )
    assert "holiday.jpg" in capsys.readouterr().out
    assert (tmp_path / "agcosplace/map/map.json").is_file()
    assert run_command("map", "info", "--picture", tmp_path / "coverage.png") == 0
    text = capsys.readouterr().out
    for words in "2 photos", "32N", "intact", "gives a fix: 2":
        assert words in text
    assert cv2.imread(str(tmp_path / "coverage.png")).std() > 10


def test_the_table_has_a_row_for_each_image_and_ignores_its_geotag(
    survey_map, written_survey, tmp_path, capsys
):
    photo, truth = list(written_survey.truth.items())[7]
    directory = tmp_path / "vol d'été"
    write_photo(directory / "=mis-tagged, é.jpg", (10, 10), read_frame(photo).image)
    write_photo(directory / "blank.jpg", (47.2, 11.6), np.zeros((480, 640, 3), np.uint8))
    (directory / "cut.JPG").write_bytes(photo.read_bytes()[:3000])
    rows = locate_to_rows(survey_map, directory, tmp_path / "fixes.csv")
    statuses = {name: row["status"] for name, row in rows.items()}
    assert statuses == {
        "'=mis-tagged, é.jpg": "pose",
        "blank.jpg": "no_texture",
        "cut.JPG": "bad_frame",
    }
    assert compute_row_error_m(rows["'=mis-tagged, é.jpg"], truth) < 5
    for column in "latitude", "longitude", "altitude_m", "heading_deg", "sigma_m":
        assert rows["blank.jpg"][column] == rows["cut.JPG"][column] == ""
    assert "1 of 3" in capsys.readouterr().out
    rows = locate_to_rows(
        survey_map, photo, tmp_path / "fixes.csv", "--overwrite", "--retrieval-only"
    )
    assert rows[photo.name]["status"] == "unverified"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("map build empty -o new", "no geotagged photo"),
        ("map build absent -o new", "absent"),
        ("map build mine.jpg -o mine.csv --overwrite", "not just a map"),
        ("map build mine.jpg -o new --dem absent.tif", "absent.tif"),
        ("map info absent", "map build"),
        ("map info map --picture mine.jpg", "--overwrite"),
        ("locate empty frame.jpg", "map build"),
        ("locate map empty", "no JPEG"),
        ("locate map absent.jpg", "absent.jpg"),
        ("locate map mine.jpg", "mine.jpg"),
        ("locate map mine.jpg --csv mine.csv --overwrite", "mine.jpg"),
        ("locate map frame.jpg --csv mine.csv", "--overwrite"),
        ("locate map frame.jpg --csv absent/fixes.csv", "existing directory"),
        ("locate map frame.jpg --top-k 0", "top"),
        ("locate map frame.jpg --model mine.csv", "own model"),
        ("locate map frame.jpg --camera-calibration mine.csv", "mine.csv"),
        ("bench map", "directory of photos"),
        ("bench --frames 1", "at least 3"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(command, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMAT_1 / "map", "map")
    shutil.copy(FORMAT_1 / "over_tiles.jpg", "frame.jpg")
    (tmp_path / "empty").mkdir()
    for name in "mine.jpg", "mine.csv":
        (tmp_path / name).write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    engine = ["--engine", "onnx"] * command.startswith("locate")
    assert run_command(*command.split(), *engine) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_run_that_fails_midway_keeps_the_earlier_table(tmp_path, capsys):
    directory = shutil.copytree(FORMAT_1 / "map", tmp_path / "map")
    blocks = directory / "blocks.sqlite"
    blocks.write_bytes(blocks.read_bytes().replace(b'"dtype"', b'"dtypo"'))
    blank = write_photo(tmp_path / "blank.jpg", image=np.zeros((480, 640, 3), np.uint8))
    images = blank, shutil.copy(FORMAT_1 / "over_tiles.jpg", tmp_path)
    (table := tmp_path / "fixes.csv").write_text("earlier")
    assert (
        run_command("locate", directory, *images, "--csv", table, "--overwrite", "--engine", "onnx")
        == 1
    )
    assert "damaged" in capsys.readouterr().err
    assert table.read_text() == "earlier"


@pytest.mark.parametrize("command", [*COMMANDS, "map build", "map info"])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(*command.split(), "--help")
    assert f"agcosplace {command}" in capsys.readouterr().out


def test_bench_times_a_map_of_your_own(survey_map, written_survey, capsys, monkeypatch, request):
    for name in "ROUND_COUNT", "REFERENCE_RUN_COUNT":
        monkeypatch.setattr(f"agcosplace_ros.replay.benchmark.{name}", 1)
    # One thread is far quicker on a busy machine, but torch's count is the whole process's.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    photo = next(iter(written_survey.truth))
    assert run_command("bench", survey_map, photo, "--frames", 3, "--threads", 1) == 0
    assert "1 of 1 fixed" in capsys.readouterr().out


@pytest.fixture(scope="module")
def brighton_map(shared_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("brighton") / "map"
    assert run_command("map", "build", shared_data / "sites/brighton/survey", "-o", path) == 0
    return path


def test_a_real_flight_is_located_from_its_pixels_and_lens(shared_data, brighton_map, tmp_path):
    flight = find_photos([shared_data / "sites/brighton/flight"])
    for path in flight:
        with Image.open(path) as photo:
            exif = photo.getexif()
            del exif[IFD.GPSInfo]
            photo.save(tmp_path / path.name, quality="keep", exif=exif, xmp=b"")
    rows = locate_to_rows(brighton_map, tmp_path, tmp_path / "fixes.csv")
    errors_m = [compute_row_error_m(rows[path.name], read_geotag(path)) for path in flight]
    assert round(statistics.median(errors_m), 1) <= 1.6
    assert max(errors_m) <= 2.5
    assert statistics.median(float(row["sigma_m"]) for row in rows.values()) <= 3


def test_another_real_site_gets_no_fix(shared_data, brighton_map, tmp_path):
    rows = locate_to_rows(brighton_map, shared_data / "sites/lewis/flight", tmp_path / "fixes.csv")
    assert len(rows) > 20
    assert not [name for name, row in rows.items() if row["latitude"]]
