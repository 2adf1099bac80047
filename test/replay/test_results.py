"""The output directory and the report, from results whose errors are known."""

import csv
import json
import os
import re
import shutil
import subprocess
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest

from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core.records import (
    Estimate,
    Fix,
    FixKind,
    Geotag,
    NavigationState,
    Reason,
    Result,
)
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.integrity.monitor import IntegrityMonitor
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay.integrity_log import IntegrityOptions
from agcosplace_ros.replay.options import GpsFault
from agcosplace_ros.replay.results import FrameDetails, ReplayResults

IMAGE = np.full((48, 64, 3), 120, np.uint8)


@pytest.fixture(scope="module")
def site_map(raster_map):
    return Map(raster_map)


def add_flight(results, site_map, errors_m, with_truth=True, name="frame", **flight):
    """Ten frames a second around the map's centre. An error of None is a frame with no fix.

    `flight` may hold `heights_m`, the GPS's `datum_m`, a GPS `fault`, and the fixes' `sigma_m`
    and its part `map_sigma_m`.
    """
    centre_m = np.reshape(site_map.bounds_m, (2, 2)).mean(axis=0)
    heights_m, sigma_m = flight.get("heights_m", [80] * len(errors_m)), flight.get("sigma_m", 2)
    monitor, fault = IntegrityMonitor(FailoverSettings()), flight.get("fault")
    map_sigma_m = flight.get("map_sigma_m", 0)
    for index, (error_m, height_m) in enumerate(zip(errors_m, heights_m, strict=True)):
        stamp_ns, time_s, angle = index * 10**8, index / 10, index / 100
        east_m, north_m = centre_m + 100 * np.array([np.cos(angle), np.sin(angle)])
        truth = Geotag(
            *site_map.zone.to_latlon(east_m, north_m), height_m + flight.get("datum_m", 0)
        )
        result, state = Result(stamp_ns, reason=Reason.NO_MATCH, note=name), NavigationState.LOST
        if error_m is not None:
            utm_m = east_m, north_m + error_m
            position = *site_map.zone.to_latlon(*utm_m), height_m, *utm_m
            velocity = 10 * np.array([-np.sin(angle), np.cos(angle), 0])
            fix = Fix(FixKind.POSE, *position, sigma_m**2 * np.eye(3), 90, 1, velocity, 0.3)
            result, state = (
                Result(stamp_ns, fix, stage_ms={"describe": 5}),
                NavigationState.CONFIRMED,
            )
        truth, details = truth if with_truth else None, None
        if fault:
            gps_fix = truth and GpsFix(stamp_ns, truth.latitude, truth.longitude, sigma_m=1.5)
            if gps_fix and (gps_fix := fault.apply_to(gps_fix, time_s)):
                monitor.process_gps(gps_fix)
            estimate = Estimate(
                stamp_ns,
                state,
                result.fix,
                result.reason,
                map_sigma_m,
                0,
                match_age_s=0,
                independent_view_count=5,
            )
            details = FrameDetails(
                time_s, stamp_ns, None, monitor.evaluate_integrity(estimate), truth
            )
        results.add_frame(name, result, truth, IMAGE, 10, details)


def write_results(directory, site_map, errors_m, name="frame", metadata=(), url="", **flight):
    integrity = None
    if fault := flight.get("fault"):
        integrity = IntegrityOptions(FailoverSettings(), AutopilotSettings(url), fault, True)
    with ReplayResults(directory, site_map, Settings(), name, True, integrity) as results:
        add_flight(results, site_map, errors_m, name=name, **flight)
        return results.write_outputs(**dict(metadata))


def read_header_text(directory):
    html = (directory / "report.html").read_text()
    return ParsedPage(html[html.index("<body>") : html.index("</header>")]).text


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("errors_m", "with_truth", "level", "expected_text"),
    [
        ([1] * 30, True, "good", "30 of 30 frames got a fix"),
        ([1] * 29 + [60], True, "bad", "1 fix was confidently wrong"),
        ([1] * 20 + [None] * 10, True, "caution", "33.3% of frames got no fix"),
        ([9, -9] * 15, True, "caution", "overconfident"),
        ([9] * 30, True, "caution", "--raster-sigma-m"),
        ([1], True, "caution", "only 1 frame"),
        ([1] * 30, False, "unchecked", "no GPS"),
        ([None] * 30, True, "bad", "no frame got a fix"),
        ([None], False, "bad", "no frame got a fix"),
    ],
)
def test_the_verdict_comes_first(tmp_path, site_map, errors_m, with_truth, level, expected_text):
    summary = write_results(tmp_path, site_map, errors_m, with_truth=with_truth)
    assert summary["verdict"]["level"] == level
    assert (
        json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail) == summary
    )
    html = (tmp_path / "report.html").read_text()
    assert expected_text in read_header_text(tmp_path)
    assert all(link.startswith("data:") for link in ParsedPage(html).links)
    assert (tmp_path / "truth.tum").exists() == with_truth


def test_names_stay_text(tmp_path, site_map):
    name = '=1+1"><script>é{{ 7 * 7 }}</script>'
    write_results(
        tmp_path,
        site_map,
        [1, None],
        name=name,
        metadata={"topics": {"image": name}, "warnings": [name], "remarks": [name]},
    )
    page = ParsedPage((tmp_path / "report.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert name in page.text
    with (tmp_path / "fixes.csv").open(encoding="utf-8", newline="") as file:
        assert [row["image"] for row in csv.DictReader(file)] == [f"'{name}"] * 2


def test_a_file_name_that_is_not_utf8_is_written(tmp_path, site_map):
    write_results(tmp_path, site_map, [1, None], name=os.fsdecode(b"caf\xe9.jpg"))
    assert "caf\\udce9.jpg" in (tmp_path / "report.html").read_text("utf-8")


def test_tum_files_hold_the_error_and_the_heading(tmp_path, site_map):
    write_results(tmp_path, site_map, [3, None, 4])
    estimate, truth = (np.loadtxt(tmp_path / f"{name}.tum") for name in ("estimate", "truth"))
    expected = np.array([[0, 0, 3, 0], [0, 0, 4, 0]])
    assert estimate[:, :4] - truth[[0, 2], :4] == pytest.approx(expected, abs=0.01)
    # Due east is 1.9 degrees left of grid east here.
    assert np.degrees(2 * np.arctan2(*estimate[0, 6:])) == pytest.approx(1.9, abs=0.05)


def test_a_failed_run_leaves_the_earlier_results_intact(tmp_path, site_map):
    write_results(tmp_path, site_map, [1] * 3)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with (
        pytest.raises(OSError),
        ReplayResults(tmp_path, site_map, Settings(), "x", True) as results,
    ):
        add_flight(results, site_map, [2] * 5)
        raise OSError("disk full")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    write_results(tmp_path, site_map, [1] * 3, with_truth=False)
    assert not (tmp_path / "truth.tum").exists()


def test_a_long_flight_takes_no_more_memory_and_gives_a_small_page(tmp_path, site_map):
    with ReplayResults(tmp_path, site_map, Settings(), "long") as results:
        add_flight(results, site_map, [1, 2, None] * 700)
        tracemalloc.start()
        add_flight(results, site_map, [1, 2, None] * 500)
        kept_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        summary = results.write_outputs()
    assert kept_bytes < 50_000
    assert summary["frames"] == 3600
    assert (tmp_path / "report.html").stat().st_size < 1_000_000


@pytest.mark.parametrize(
    ("fault", "earliest_s", "latest_s"),
    [(GpsFault(cut_at_s=5), 5, 7), (GpsFault(drift_at_s=5), 8, 20)],
)
def test_vision_replaces_faulty_gps(tmp_path, site_map, fault, earliest_s, latest_s):
    summary = write_results(tmp_path, site_map, [1] * 300, fault=fault)
    assert earliest_s < summary["failover"]["handover"]["time_s"] < latest_s
    assert summary["failover"]["max_error_m"] < 30
    assert summary["median_m"] == pytest.approx(1, abs=0.01)
    assert "changed to vision at" in (tmp_path / "report.html").read_text()


def test_healthy_gps_is_kept_and_a_fault_that_never_came_is_reported(tmp_path, site_map):
    assert (
        write_results(tmp_path, site_map, [1] * 200, fault=GpsFault())["failover"]["changes"] == 0
    )
    summary = write_results(tmp_path, site_map, [1] * 30, fault=GpsFault(cut_at_s=60))
    assert summary["verdict"]["level"] == "caution"
    assert "ended before the GPS fault" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("url", "level"), [("", "caution"), ("udpin:127.0.0.1:14550", "bad")])
def test_fixes_that_the_autopilot_would_not_get_are_not_good(tmp_path, site_map, url, level):
    summary = write_results(tmp_path, site_map, [1] * 40, url=url, fault=GpsFault())
    assert (summary["verdict"]["level"], summary["autopilot_fixed"]) == ("good", 100)
    summary = write_results(tmp_path, site_map, [1] * 40, url=url, fault=GpsFault(), sigma_m=16)
    assert (summary["verdict"]["level"], summary["fixed"], summary["autopilot_fixed"]) == (
        level,
        100,
        0,
    )
    assert "too uncertain" in read_header_text(tmp_path)


def test_fixes_that_need_the_offset_learnt_from_gps_are_not_good(tmp_path, site_map):
    flight = {"fault": GpsFault(), "sigma_m": 16, "map_sigma_m": 15.9}
    summary = write_results(tmp_path, site_map, [1] * 150, **flight)
    assert summary["autopilot"]["fixes_needing_gps"] == summary["autopilot"]["fixes"] > 0
    assert summary["verdict"]["level"] == "caution"
    assert "starts without GPS" in read_header_text(tmp_path)


def test_the_climb_and_landing_are_judged_apart(tmp_path, site_map):
    heights_m = np.concatenate([np.linspace(0, 80, 41), np.full(40, 80), np.linspace(80, 0, 41)])
    errors_m = [1 if height_m >= 30 else None for height_m in heights_m]
    summary = write_results(tmp_path, site_map, errors_m, heights_m=heights_m, datum_m=600)
    assert (summary["verdict"]["level"], summary["phases"]["cruise"]["fixed"]) == ("good", 100)
    assert summary["fixed"] < 80
    assert "In the climb, 25.0% of frames got a fix, from 30 m" in read_header_text(tmp_path)
    errors_m[17] = 90
    summary = write_results(tmp_path, site_map, errors_m, heights_m=heights_m, datum_m=600)
    assert summary["verdict"]["level"] == "bad"


def test_a_late_first_fix_in_level_flight_is_not_excused_as_a_climb(tmp_path, site_map):
    summary = write_results(
        tmp_path, site_map, [None] * 20 + [1] * 40, heights_m=np.linspace(60, 100, 60)
    )
    assert (summary["verdict"]["level"], list(summary["phases"])) == ("caution", ["cruise"])


def test_a_long_low_flight_without_fixes_is_not_excused_as_a_climb(tmp_path, site_map):
    errors_m, heights_m = [None] * 650 + [1] * 30, [25] * 650 + [90] * 30
    summary = write_results(tmp_path, site_map, errors_m, heights_m=heights_m)
    assert summary["verdict"]["level"] == "caution"
    assert "flew low for 65.0 s" in read_header_text(tmp_path)


def test_a_constant_offset_is_told_from_scatter(tmp_path, site_map):
    scatter_m = np.random.default_rng(0).normal(0, 1, 40)
    summary = write_results(tmp_path, site_map, scatter_m - 8, sigma_m=5)
    assert summary["offset"]["north_m"] == pytest.approx(-8, abs=0.3)
    assert re.search(r"constant offset of the map, 8\.\d m .* m south", read_header_text(tmp_path))
    assert not write_results(tmp_path, site_map, 8 * scatter_m, sigma_m=9)["offset"]["is_constant"]


def test_a_browser_shows_the_page_at_phone_width(tmp_path, site_map):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    write_results(
        tmp_path, site_map, [1, 60, None] * 10, name="n" * 200, fault=GpsFault(cut_at_s=1)
    )
    (tmp_path / "phone.html").write_text(
        '<iframe src="report.html" width="360" onload="const page = this.contentDocument;'
        "document.title = [page.documentElement.scrollWidth <= 360, page.images.length > 0,"
        '[...page.images].every(image => image.naturalWidth > 0)]"></iframe>'
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --allow-file-access-from-files" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    completed = subprocess.run(
        [*command, (tmp_path / "phone.html").as_uri()], capture_output=True, text=True, timeout=180
    )
    assert "<title>true,true,true</title>" in completed.stdout
