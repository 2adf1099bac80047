import json

import numpy as np
import pytest
from ground_support import read_pixels, write_raster

from agcosplace_ros import BuildOptions, InputError, RouteCheckOptions, build_map, check_route
from agcosplace_ros.cli.main import main
from agcosplace_ros.core.geo import Zone, apply_offset_m
from agcosplace_ros.replay.route_check.assessment import Prediction, Quality, assess_route

CENTRE = 47.2, 9.0
LAKE_M = 0, 200


def write_route(path, start_east_m, end_east_m):
    rows = ["QGC WPL 110"]
    for index, east_m in enumerate((start_east_m, start_east_m, end_east_m)):
        latitude, longitude = apply_offset_m(CENTRE, east_m, 0)
        rows.append(f"{index} 0 3 16 0 0 0 0 {latitude} {longitude} 60 1")
    path.write_text("\n".join(rows))
    return path


@pytest.fixture(scope="module")
def lake_map(landscape, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lake")
    pixels = read_pixels(landscape, 400)[0][:, 600:1000].copy()
    pixels[:, :, 800 + 4 * LAKE_M[0] :] = np.array([52, 78, 92])[:, None, None]
    raster = write_raster(directory / "lake.tif", pixels, CENTRE)
    build_map([raster], directory / "map", BuildOptions(heights_m=(60, 60)))
    return directory / "map"


def test_the_command_points_at_the_lake(lake_map, tmp_path):
    route = write_route(tmp_path / "<b>lake.waypoints", -120, 180)
    arguments = ["map", "check", lake_map, "--route", route, "-o", tmp_path, "--step-m", 30]
    assert main(list(map(str, arguments))) == 3
    summary = json.loads((tmp_path / "check.json").read_text())
    gap = summary["longest_gap"]
    assert (gap["from_m"], gap["to_m"]) == pytest.approx((140, 460), abs=35)
    assert summary["stretches"][0]["quality"] == summary["stretches"][-1]["quality"] == "good"
    page = (tmp_path / "check.html").read_text()
    assert "Do not rely on vision" in page
    assert "<b>lake" not in page
    assert main(list(map(str, arguments))) == 1


def test_a_route_over_mapped_land_is_good(lake_map, tmp_path):
    route = write_route(tmp_path / "land.waypoints", -140, -60)
    summary = check_route(str(lake_map), str(route), options=RouteCheckOptions(step_m=40))
    assert (summary["verdict"], summary["longest_gap"]) == ("good", None)
    assert summary["heights_agl_m"] == [60, 60]


def test_a_route_with_no_height_asks_for_one(lake_map, tmp_path):
    line = {"type": "LineString", "coordinates": [[9.0, 47.2], [9.001, 47.2]]}
    (tmp_path / "a.geojson").write_text(json.dumps(line))
    with pytest.raises(InputError, match="--height-m"):
        check_route(lake_map, tmp_path / "a.geojson")


@pytest.mark.parametrize(
    ("qualities", "verdict", "gap_m"),
    [
        ("ggggwggggg", "good", None),
        ("gwwwwggggg", "caution", None),
        ("ggxxgggxgg", "caution", 100),
        ("ggxxaaxggg", "bad", 250),
        ("wwwwwwwwww", "bad", None),
    ],
)
def test_the_verdict_follows_the_longest_gap(qualities, verdict, gap_m):
    codes = dict(zip("gwax", Quality, strict=True))
    distances_m = 50.0 * np.arange(10)
    points_m = np.column_stack([500_000 + distances_m, np.full(10, 5e6)])
    predictions = [Prediction(codes[code]) for code in qualities]
    summary = assess_route(predictions, points_m, distances_m, Zone(32, True), 10, 20)
    assert summary["verdict"] == verdict
    assert (summary["longest_gap"] or {}).get("length_m") == gap_m
