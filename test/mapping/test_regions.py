"""Which ground a build maps, and at which scales."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import shapely
from ground_support import read_pixels, write_raster

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.core.settings import CameraSettings, Settings
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.mapping.corridor import project_to_utm, read_region
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.mapping.ortho import plan
from agcosplace_ros.maps.store import Map
from agcosplace_ros.simulate.landscape import DEFAULT_CENTRE

ZONE = Zone.from_latlon(*DEFAULT_CENTRE)
CENTRE_M = np.array(ZONE.to_utm(*DEFAULT_CENTRE))


def to_latlon(east_m, north_m):
    return ZONE.to_latlon(*(CENTRE_M + (east_m, north_m)))


def write_mission(path, offsets_m, height_m):
    """A Mission Planner file whose home is the first position."""
    lines = ["QGC WPL 110"]
    for index, offset_m in enumerate([offsets_m[0], *offsets_m]):
        frame, altitude_m = (3, height_m) if index else (0, 700)
        values = index, 0, frame, 16, 0, 0, 0, 0, *to_latlon(*offset_m), altitude_m, 1
        lines.append("\t".join(map(str, values)))
    path.write_text("\n".join(lines))
    return path


def measure_half_width_m(options):
    """Of a corridor that runs east through the centre."""
    return project_to_utm(read_region(options).area, ZONE).bounds[3] - CENTRE_M[1]


def test_a_diagonal_corridor_costs_its_own_area(tmp_path):
    route = write_mission(tmp_path / "a.waypoints", [(0, 0), (35_000, 35_000)], 100)
    corridor_m = project_to_utm(read_region(BuildOptions(route=route)).area, ZONE)
    assert corridor_m.area / 1e6 == pytest.approx(19, abs=1)
    blocks = plan.list_touched_blocks(corridor_m, 0.5)
    assert 1 < len(blocks) * 128**2 / corridor_m.area < 2
    boxes = shapely.box(
        *(128 * np.column_stack([blocks * (1, -1) - (0, 1), blocks * (1, -1) + (1, 0)])).T
    )
    assert shapely.union_all(boxes).contains(corridor_m)


def test_the_corridor_follows_the_height_the_camera_and_the_margin(tmp_path):
    options = BuildOptions(route=write_mission(tmp_path / "a.waypoints", [(0, 0), (900, 0)], 100))
    assert read_region(options).heights_m == pytest.approx((80, 100))
    tilted = Settings(camera=CameraSettings(pitch_deg=-45))
    for changes, radius_m in (
        ({}, 86 + 100),
        ({"margin_m": 0}, 86),
        ({"heights_m": (50, 200)}, 172 + 100),
        ({"settings": tilted}, 100 * math.tan(math.radians(72)) + 100),
    ):
        assert 0.99 < measure_half_width_m(replace(options, **changes)) / radius_m < 1.06


def test_heights_over_a_valley_come_from_the_dem(tmp_path):
    altitudes_m = np.tile(np.where(np.arange(100) < 60, 700, 550).astype("f4"), (1, 100, 1))
    dem = write_raster(tmp_path / "dem.tif", altitudes_m, DEFAULT_CENTRE, 30)
    route = write_mission(tmp_path / "a.waypoints", [(0, 0), (900, 0)], 100)
    options = BuildOptions(route=route, dem=dem)
    assert read_region(options).heights_m == pytest.approx((80, 250), abs=1)
    assert measure_half_width_m(options) > 0.86 * 250 + 100


def test_a_route_without_heights_takes_the_default_and_says_so(tmp_path, caplog):
    line = {"type": "LineString", "coordinates": [to_latlon(x, 0)[::-1] for x in (0, 500)]}
    (tmp_path / "a.geojson").write_text(json.dumps(line))
    assert read_region(BuildOptions(route=tmp_path / "a.geojson")).heights_m == (40, 250)
    assert "--heights" in caplog.text


def test_only_the_corridor_is_built_with_the_way_home(landscape, quick_options, tmp_path):
    pixels = np.tile(read_pixels(landscape, 500)[0][:, ::2, ::2], (1, 3, 3))
    raster = write_raster(tmp_path / "large.tif", pixels, DEFAULT_CENTRE, 0.5)
    route = write_mission(tmp_path / "a.waypoints", [(-600, -600), (600, -600), (600, 600)], 60)
    options = replace(quick_options, heights_m=None, route=route, margin_m=10)
    build_map(raster, tmp_path / "map", options)
    site = Map(tmp_path / "map")
    for offset_m in (0, -655), (655, 0), (0, 0), (-40, 40):
        assert site.contains(*to_latlon(*offset_m))
        assert len(site.ortho.find_views_within(CENTRE_M + offset_m, 60))
    assert not any(
        site.contains(*to_latlon(*offset_m)) for offset_m in ((-400, 400), (250, -250), (0, -675))
    )


def test_an_area_selects_imagery_and_photos(landscape, written_survey, quick_options, tmp_path):
    (south, west), (north, east) = to_latlon(-200, -200), to_latlon(-70, 200)
    options = replace(quick_options, area=f"{west},{south},{east},{north}", geotags_only=True)
    build_map([landscape, *written_survey.truth], tmp_path / "map", options)
    site = Map(tmp_path / "map")
    inside = [path.name for path, tag in written_survey.truth.items() if tag.longitude < east]
    assert 0 < len(inside) < 20
    assert [site.get_view_name(view) for view in site.photos.view_ids] == inside
    assert [site.ortho.contains_point(CENTRE_M + (x, 0)) for x in (-130, 150)] == [True, False]
    with pytest.raises(InputError, match="outside the route or area"):
        build_map(landscape, tmp_path / "other", replace(options, area="1,1,1.01,1.01"))


def test_coarse_imagery_around_fine_imagery_has_only_its_own_levels(
    small_raster, landscape, quick_options, tmp_path
):
    coarse = write_raster(tmp_path / "a.tif", read_pixels(landscape, 100)[0], DEFAULT_CENTRE, 3)
    build_map([coarse, small_raster], tmp_path / "map", replace(quick_options, heights_m=(60, 300)))
    site = Map(tmp_path / "map")
    outside = site.ortho.find_views_within(CENTRE_M + 400, 250)
    assert site.views.footprint_side_m[outside].min() > 70 * 3
    assert site.views.footprint_side_m.min() < 100
    assert [site.ortho.get_sigma_m(CENTRE_M + x) for x in (0, 400)] == pytest.approx([5, 6], 0.01)


def test_a_map_for_great_heights_keeps_finer_imagery(landscape, quick_options, tmp_path, caplog):
    raster = write_raster(tmp_path / "a.tif", read_pixels(landscape, 300)[0], DEFAULT_CENTRE, 6)
    build_map(raster, tmp_path / "map", replace(quick_options, heights_m=(4700, 4700)))
    site = Map(tmp_path / "map")
    assert site.views.footprint_side_m.min() == pytest.approx(1.1 * 4700, 0.01)
    assert site.ortho.levels_m[0] < 7.5
    assert "max_sigma_m" in caplog.text
    assert site.ortho.read_window_around(0, CENTRE_M, 64)[0][..., 3].all()


def test_too_many_views_are_refused_before_any_work(landscape, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "MAX_VIEW_COUNT", 100)
    with pytest.raises(InputError, match=r"the limit is 100.*--route"):
        build_map(landscape, tmp_path / "map")
    assert not list(tmp_path.iterdir())
