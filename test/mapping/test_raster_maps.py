"""Maps of small generated rasters, at coordinate discontinuities and with difficult ground."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from ground_support import (
    HEIGHT_M,
    LENS,
    Scene,
    Truth,
    assert_error_within_bound,
    assert_fix_accurate,
    build_small_map,
    crop_raster,
    read_pixels,
    write_raster,
)

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.core.records import Frame, Reason
from agcosplace_ros.mapping.coverage import Outcome, probe_view, write_coverage
from agcosplace_ros.simulate.landscape import DEFAULT_CENTRE


@pytest.mark.parametrize(
    "centre",
    [(60.0, 12.0), (0.0, 36.9), (-33.4, -71.9), (-16.8, 179.99999)],
    ids=["zone border", "equator", "south and west", "date line"],
)
def test_positions_are_continuous_across_coordinate_boundaries(centre, landscape, tmp_path):
    raster = crop_raster(landscape, tmp_path / "moved.tif", 170, centre=centre)
    localizer, scene = build_small_map([raster], tmp_path / "map"), Scene(raster)
    for offset_m in (-15, -15), (15, 15):
        frame, truth = scene.render_frame(offset_m, heading_deg=10)
        assert_fix_accurate(result := localizer.process(frame), truth)
        assert abs(result.fix.longitude) <= 180
        assert localizer.map.contains(result.fix.latitude, result.fix.longitude)


def test_two_rasters_in_neighbouring_zones_make_one_map(landscape, tmp_path):
    rasters = [
        crop_raster(
            landscape, tmp_path / f"{side}.tif", 150, (100 * side, 0), (60, 12 + side / 500)
        )
        for side in (-1, 1)
    ]
    localizer = build_small_map(rasters, tmp_path / "map")
    for raster in rasters:
        frame, truth = Scene(raster).render_frame(heading_deg=200)
        assert_fix_accurate(localizer.process(frame), truth)


@pytest.mark.parametrize(("options", "sigma_m"), [({}, 5), ({"raster_sigma_m": 23}, 23)], ids=str)
def test_a_rasters_error_is_in_every_fix_and_in_the_coverage(options, sigma_m, hill, tmp_path):
    localizer = build_small_map([hill], tmp_path / "map", **options)
    assert sigma_m < localizer.process(Scene(hill).render_frame()[0]).fix.sigma_m < sigma_m + 3
    view = localizer.map.ortho.find_views_within(localizer.map.origin_utm_m, 100)[0]
    assert probe_view(localizer, view) is (Outcome.UNCERTAIN if options else Outcome.GOOD)


def test_a_map_serves_heights_above_those_it_was_built_for(on_tiles, scene):
    frame, truth = scene.render_frame(height_m=330, heading_deg=40)
    assert_fix_accurate(on_tiles.process(frame), truth, tolerance_m=10)


@pytest.fixture(scope="module", params=[50, 150], ids="repeats every {} m".format)
def periodic_site(request, landscape, tmp_path_factory):
    """Ground that repeats eastward, so that no frame can say which copy it shows."""
    directory, period_m = tmp_path_factory.mktemp("aliased"), request.param
    strip = read_pixels(landscape, 150)[0][..., : 4 * period_m]
    raster = write_raster(
        directory / "aliased.tif", np.tile(strip, 300 // period_m), DEFAULT_CENTRE
    )
    return build_small_map([raster], directory / "map"), Scene(raster)


def test_duplicated_ground_gives_no_false_fix(periodic_site):
    (localizer, scene), rng = periodic_site, np.random.default_rng(0)
    reasons = set()
    for east_m in range(-90, 90, 36):
        frame, truth = scene.render_frame((east_m, rng.uniform(-10, 10)), 80, rng.uniform(0, 360))
        assert_error_within_bound(result := localizer.process(frame), truth)
        reasons.add(result.reason)
    assert Reason.AMBIGUOUS in reasons


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_only_ground_with_a_rotated_copy_is_ambiguous(quarter_turns, landscape, tmp_path):
    pixels = read_pixels(landscape, 500)[0][:, 600:1400]
    pixels[:, 100:700, 1300:1900] = np.rot90(pixels[:, 100:700, 100:700], quarter_turns, (1, 2))
    raster = write_raster(tmp_path / "aliased.tif", pixels, DEFAULT_CENTRE)
    localizer, scene = build_small_map([raster], tmp_path / "map"), Scene(raster)
    rng = np.random.default_rng(1)
    for east_m in [-150, 150] * 2:
        offset_m = rng.uniform(-12, 12, 2) + (east_m, 0)
        frame, _ = scene.render_frame(offset_m, 80, rng.uniform(0, 360))
        assert localizer.process(frame).reason is Reason.AMBIGUOUS
    frame, truth = scene.render_frame((0, 0), 80)
    assert_fix_accurate(localizer.process(frame), truth)


def test_coverage_calls_duplicated_ground_repetitive(periodic_site):
    localizer, scene = periodic_site
    views = localizer.map.ortho.select_covering_views()
    offsets_m = localizer.map.views.footprint_centre_m[views] - scene.centre_m
    view = int(views[np.linalg.norm(offsets_m - (75, 0), axis=1).argmin()])
    assert probe_view(localizer, view) is Outcome.REPETITIVE


def test_the_coverage_image_marks_water_where_it_is(landscape, tmp_path):
    pixels = read_pixels(landscape, 160)[0]
    water = np.broadcast_to(np.uint8(90), pixels.shape)
    raster = write_raster(tmp_path / "shore.tif", np.dstack([pixels, water]), DEFAULT_CENTRE)
    summary = write_coverage(build_small_map([raster], tmp_path / "map"), tmp_path / "coverage.png")
    assert "gives a fix" in summary
    image = cv2.imread(str(tmp_path / "coverage.png")).astype(int)
    row, width = len(image) // 2, image.shape[1]
    redness = np.median((image[..., 2] - image[..., 1])[row - 80 : row + 80], axis=0)
    assert redness[width // 5 : width // 3].mean() < 40 < redness[3 * width // 4]


def test_masked_ground_gives_no_fix(landscape, tmp_path):
    pixels = read_pixels(landscape, 300)[0]
    alpha = np.full((1, 1200, 1200), 255, np.uint8)
    alpha[..., 600:] = 0
    raster = write_raster(tmp_path / "half.tif", np.vstack([pixels, alpha]), DEFAULT_CENTRE)
    localizer = build_small_map([raster], tmp_path / "map")
    scene = Scene(write_raster(tmp_path / "whole.tif", pixels, DEFAULT_CENTRE))
    for east_m in -80, -20:
        frame, truth = scene.render_frame((east_m, 0))
        assert_fix_accurate(localizer.process(frame), truth, tolerance_m=5)
    frame, truth = scene.render_frame((25, 0))
    assert_error_within_bound(localizer.process(frame), truth)
    assert localizer.process(scene.render_frame((80, 0))[0]).fix is None


@pytest.fixture(scope="module")
def hill(landscape, tmp_path_factory):
    return crop_raster(
        landscape, tmp_path_factory.mktemp("hill") / "hill.tif", 200, centre=DEFAULT_CENTRE
    )


def render_slope(hill, slope_deg):
    """Render a nadir frame, with grid north up, of ground that rises to the east."""
    rays = LENS.unproject_pixels(np.mgrid[:480, :640][::-1].reshape(2, -1).T).reshape(480, 640, 2)
    ground_m = rays * HEIGHT_M / (1 + math.tan(math.radians(slope_deg)) * rays[..., :1])
    pixels = np.dstack(read_pixels(hill, 200)[0])
    image = cv2.remap(pixels, (ground_m / 0.25 + 399.5).astype("f4"), None, cv2.INTER_LINEAR)
    heading_deg = Zone.from_latlon(*DEFAULT_CENTRE).compute_convergence_deg(*DEFAULT_CENTRE)
    return Frame(image, lens=LENS), Truth(*DEFAULT_CENTRE, heading_deg=heading_deg)


def test_terrain_gives_position_and_altitude_over_a_slope(hill, tmp_path):
    rise_m = math.tan(math.radians(12)) * (np.arange(60, dtype="f4") - 29.5) * 4
    dem = write_raster(tmp_path / "dem.tif", np.tile(700 + rise_m, (1, 60, 1)), DEFAULT_CENTRE, 4)
    frame, truth = render_slope(hill, 12)
    result = build_small_map([hill], tmp_path / "map", dem=dem).process(frame)
    assert_fix_accurate(result, truth)
    assert result.fix.altitude_m == pytest.approx(700 + HEIGHT_M, abs=3)


def test_with_no_terrain_the_covariance_covers_a_slope_and_any_altitude(hill, tmp_path):
    localizer = build_small_map([hill], tmp_path / "map")
    for slope_deg, down in (6, None), (12, None), (20, np.array([0, 0, 1.0])):
        frame, truth = render_slope(hill, slope_deg)
        result = localizer.process(replace(frame, down_in_camera=down))
        assert_error_within_bound(result, truth)
        assert result.fix.covariance_enu_m2[2, 2] > 1000**2


def test_unusable_rasters_and_options_are_named(landscape, tmp_path):
    pixels = read_pixels(landscape, 140)[0]
    good = write_raster(tmp_path / "good.tif", pixels, DEFAULT_CENTRE)
    far = write_raster(tmp_path / "far.tif", pixels, (40, 20))
    far_dem = write_raster(tmp_path / "dem.tif", np.ones((1, 50, 50), "f4"), (47.3, 11.6), 4)
    for name, image, pixel_m, cause in (
        ("coarse.tif", pixels, 10, r"coarse\.tif.*too coarse.*--heights"),
        ("blank.tif", np.full_like(pixels, 90), 0.25, r"blank\.tif.*blank"),
        ("scrap.tif", pixels[:, :80, :80], 0.25, r"scrap\.tif.*smaller"),
    ):
        raster = write_raster(tmp_path / name, image, DEFAULT_CENTRE, pixel_m)
        with pytest.raises(InputError, match=cause):
            build_small_map([raster], tmp_path / "map")
    for sources, options, cause in (
        ([good, far], {}, "each region"),
        ([good], {"dem": far_dem}, "no heights"),
        ([good], {"heights_m": (100, 50)}, "LOW HIGH"),
        ([good], {"raster_sigma_m": 35}, r"sigma is 35 m.*--max-sigma-m"),
        ([good], {"raster_sigma_m": math.nan}, "raster-sigma-m"),
        ([good], {"heights_m": (math.nan, 50)}, "LOW HIGH"),
        ([good], {"model": tmp_path / "absent.safetensors"}, "no such model"),
    ):
        with pytest.raises(InputError, match=cause):
            build_small_map(sources, tmp_path / "map", **options)
    assert {path.suffix for path in tmp_path.iterdir()} == {".tif"}
