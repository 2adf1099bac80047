import json
import shutil

import cv2
import numpy as np
import pytest
from ground_support import crop_raster
from training_data import write_sf_xl_image

from agcosplace_ros.cli.main import main
from agcosplace_ros.core.images import rotate_image


@pytest.fixture
def dataset(tmp_path):
    """Queries that are copies of a view: two correctly positioned, one misplaced, one far away."""
    for pattern_seed in range(4):
        write_sf_xl_image(tmp_path / "a@b" / "Database", 100 * pattern_seed, 0, pattern_seed)
    for pattern_seed, east_m in enumerate([20, 100, 0, 340]):
        write_sf_xl_image(tmp_path / "a@b" / "queries_v1", east_m, 0, pattern_seed)
    return tmp_path / "a@b"


def run_eval(data, tmp_path, *extra_arguments):
    path = tmp_path / "recall.json"
    assert main(["eval", str(data), "--json", str(path), *map(str, extra_arguments)]) == 0
    return json.loads(path.read_text())


@pytest.mark.parametrize("engine", ["onnx", "torchscript"])
def test_recall_as_a_table_and_as_json(engine, dataset, tmp_path, capsys):
    summary = run_eval(dataset, tmp_path, "--engine", engine)
    assert summary["recall"] == {"R@1": 50, "R@5": 75, "R@10": 75, "R@20": 75}
    assert summary["reachable"] == 75 and summary["engine"].startswith(engine)
    assert capsys.readouterr().out.split()[-4:] == ["50.0", "75.0", "75.0", "75.0"]


def test_the_threshold_and_rotations(dataset, tmp_path):
    summary = run_eval(dataset, tmp_path, "--threshold-m", 50, "--rotations", 8)
    by_angle = summary["recall_by_rotation_deg"]
    assert list(by_angle) == [str(45 * step) for step in range(8)]
    assert by_angle["0"] == summary["recall"] and summary["recall"]["R@1"] == 75
    mean = np.mean([recall["R@1"] for recall in by_angle.values()])
    assert summary["recall_over_rotations"]["R@1"] == pytest.approx(mean)


def test_result_strips_are_colour_coded_and_need_overwrite(dataset, tmp_path, capsys):
    directory = tmp_path / "pictures"
    run_eval(dataset, tmp_path, "--pictures", directory)
    colours = []
    for path in sorted(directory.iterdir()):
        cells = np.hsplit(cv2.imread(str(path)), 5)
        _, green, red = cells[1][len(cells[1]) // 2, 8]
        colours.append("green" if green > red else "red")
    assert colours == ["red", "green", "green", "red"]
    assert main(["eval", str(dataset), "--pictures", str(directory)]) == 1
    assert "--overwrite" in capsys.readouterr().err
    next(dataset.glob("queries_v1/*")).unlink()
    run_eval(dataset, tmp_path, "--pictures", directory, "--overwrite")
    assert len(list(directory.iterdir())) == 3


def test_a_photo_survey_and_its_flight(survey, tmp_path):
    shutil.copytree(survey, tmp_path / "survey")
    (tmp_path / "flight").mkdir()
    for path in sorted(survey.iterdir())[::7]:
        shutil.copy(path, tmp_path / "flight")
    summary = run_eval(tmp_path, tmp_path)
    assert (summary["database"], summary["queries"], summary["recall"]["R@1"]) == (20, 3, 100)


def test_an_orthophoto_as_the_survey(landscape, survey, tmp_path):
    for name in "survey", "flight":
        (tmp_path / name).mkdir()
    crop_raster(landscape, tmp_path / "survey" / "site.tif", 200)
    for path in sorted(survey.iterdir())[6:14:2]:
        shutil.copy(path, tmp_path / "flight")
    summary = run_eval(tmp_path, tmp_path, "--threshold-m", 50, "--pictures", tmp_path / "out")
    assert summary["database"] > 20 and summary["recall"]["R@5"] >= 80
    assert cv2.imread(str(next(tmp_path.glob("out/query-0001-*")))).shape[1] == 7 * 242


def test_bad_input(dataset, tmp_path, capsys):
    assert main(["eval", str(tmp_path)]) == 1
    assert "holds a@b/. It needs database/ with queries/" in capsys.readouterr().err
    damaged = next(dataset.glob("Database/*"))
    damaged.write_text("")
    assert main(["eval", str(dataset)]) == 1
    assert f"{damaged}: is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("angle_deg", [0, 20, 45, 90, 135, 200, 315])
@pytest.mark.parametrize("mirror", [False, True])
def test_rotated_query_has_no_black_corners(angle_deg, mirror):
    image = np.full((121, 161, 3), 100, np.uint8)
    cv2.circle(image, (110, 60), 3, (255, 255, 255), -1)
    rotated = rotate_image(image, angle_deg, mirror)[..., 0]
    assert rotated.min() == 100
    down, right = np.argwhere(rotated > 200).mean(axis=0) - (np.array(rotated.shape) - 1) / 2
    assert complex(right, -down) == pytest.approx(30 * np.exp(1j * np.radians(angle_deg)), abs=0.5)
