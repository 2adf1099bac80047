import json
import math
import re
from contextlib import closing

import numpy as np
import pytest

from agcosplace_ros.replay import tracks
from agcosplace_ros.replay.assessment import format_quantity
from agcosplace_ros.replay.report import charts
from agcosplace_ros.replay.score import (
    FrameLog,
    check_limits,
    compute_accuracy,
    is_false_fix,
    score_frame_log,
)

NAN = math.nan


@pytest.mark.parametrize(
    ("error_m", "sigma_m", "false"),
    [(25, 1, False), (26, 1, True), (35, 10, False), (36, 10, True), (101, 40, True)],
)
def test_a_false_fix_is_far_off_and_confident(error_m, sigma_m, false):
    assert is_false_fix(error_m, sigma_m) == false


def test_metrics_match_a_manual_calculation():
    error_m = np.array([1, 3, 5, 30, NAN, NAN])
    sigma_m = np.array([1, 1, 3, 2, NAN, 4])
    metrics = compute_accuracy(error_m, sigma_m, np.array([1, 1, 1, 1, 1, 0], bool))
    expected = {"frames": 6, "fixed": 500 / 6, "within_5m": 40, "within_25m": 60, "median_m": 4}
    expected |= {"p95_m": 30, "false_fixes": 1, "covered": 50, "median_sigma_m": 2}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_without_truth_no_limit_on_error_is_met():
    metrics = compute_accuracy(np.array([NAN]), np.array([2.0]), np.array([False]))
    checks = check_limits(metrics, {"max_false_fixes": 0, "min_fixed": 90, "max_median_m": 5})
    assert [check["met"] for check in checks] == [False, True, False]


def test_one_missing_fix_in_many_is_not_rounded_away():
    sigma_m = np.append(np.ones(99_999), NAN)
    metrics = compute_accuracy(sigma_m, sigma_m, np.ones(100_000, bool))
    assert not check_limits(metrics, {"min_fixed": 100})[0]["met"]
    assert format_quantity(metrics["fixed"], "%") == "99.9%"


@pytest.mark.parametrize(
    ("fixed", "gap_s", "outage_s"),
    [("1111", 5, 0), ("0111", 5, 1), ("1001", 8, 8), ("1100", 7, 7), ("0000", 8, 8)],
)
def test_gaps_count_from_the_start_and_to_the_end(tmp_path, fixed, gap_s, outage_s):
    with closing(FrameLog(tmp_path)) as log:
        for time_s, flag in zip((0, 1, 3, 8), fixed, strict=True):
            log.append({"time_s": time_s, "sigma_m": 1 if flag == "1" else None})
        metrics = score_frame_log(log.read_records())
    assert (metrics["longest_gap_s"], metrics["longest_outage_s"]) == (gap_s, outage_s)


def test_geojson_lines_break_at_gaps_and_keep_every_point(tmp_path, monkeypatch):
    monkeypatch.setattr(tracks, "POINTS_PER_LINE", 2)
    with closing(FrameLog(tmp_path)) as log:
        for index, east in enumerate([1, 2, 3, 4, None, 6]):
            log.append({"time_s": index, "longitude": east, "latitude": east and 50})
        tracks.write_geojson(tmp_path / "track.geojson", log.read_records())
    features = json.loads((tmp_path / "track.geojson").read_text())["features"]
    assert [feature["geometry"] for feature in features] == [
        {"type": "LineString", "coordinates": [[1, 50], [2, 50], [3, 50]]},
        {"type": "LineString", "coordinates": [[3, 50], [4, 50]]},
        {"type": "Point", "coordinates": [6, 50]},
    ]


def test_a_long_chart_is_bounded_and_keeps_a_single_bad_frame():
    values = np.ones(200_000)
    values[123_456] = 80
    times = charts.TimeAxis(np.arange(len(values)) / 30)
    assert len(times.x) <= charts.TIME_BINS + 1
    assert 123_456 in times.find_bin_maxima(values)
    (left,) = re.findall(r"M([\d.]+)", times.make_band_path(values > 1))
    assert float(left) == pytest.approx(617, abs=3)
