"""Oblique views, relief and perceptual aliasing on an orthophoto."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from ground_support import (
    LENS,
    Scene,
    assert_error_within_bound,
    assert_fix_accurate,
    build_small_map,
    compute_error_m,
    read_pixels,
    write_raster,
)

from agcosplace_ros.core.records import Reason
from agcosplace_ros.localize.candidates import SearchRegion
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.localize.ortho import stages
from agcosplace_ros.localize.ortho.horizon import estimate_down_from_horizon
from agcosplace_ros.localize.ortho.periodicity import find_periods
from agcosplace_ros.maps.terrain import GridTerrain

PERIOD_M = 21
TWINS_M, LATTICE_M = ((-75, 75), (75, -75)), (75, 75)


@pytest.mark.parametrize(
    "extrinsics_deg", [(0, -45, 0), (0, -28, 0), (0, -50, 90), (0, -15, 10)], ids=str
)
def test_any_tilt_gives_a_fix_with_or_without_an_attitude(on_tiles, scene, extrinsics_deg):
    frame, truth = scene.render_frame((-60, -110), 70, 30, extrinsics_deg=extrinsics_deg)
    truth = replace(truth, heading_deg=None)
    assert_fix_accurate(on_tiles.process(frame), truth, tolerance_m=6)
    stated = replace(frame, down_in_camera=truth.down_in_camera)
    assert_fix_accurate(on_tiles.process(stated), truth, tolerance_m=6)


def test_the_horizon_gives_the_tilt_and_a_nadir_frame_has_none(scene):
    frame, truth = scene.render_frame(extrinsics_deg=(0, -15, 12))
    rays = LENS.unproject_pixels(np.indices((640, 480)).T.reshape(-1, 2))
    is_sky = (rays @ truth.down_in_camera[:2] + truth.down_in_camera[2] < 0).reshape(480, 640, 1)
    image = np.where(is_sky, (170, 200, 240), scene.render_frame()[0].image).astype(np.uint8)
    assert estimate_down_from_horizon(image, frame.lens) == pytest.approx(
        truth.down_in_camera, abs=0.03
    )
    assert estimate_down_from_horizon(scene.render_frame()[0].image, LENS) is None


def test_a_dem_removes_the_error_of_a_hillside_and_without_one_the_sigma_covers_it(
    raster_map, landscape, scene
):
    def compute_altitudes_m(east_m, north_m):
        return 16 * np.sin(east_m / 60) + 5 * np.sin(north_m / 40)

    pixels, (west_m, north_m) = read_pixels(landscape, 300)
    x, y = LENS.unproject_pixels(np.indices((640, 480)).T.reshape(-1, 2)).T
    drops_m = 100
    for _ in range(20):
        drops_m = 100 - compute_altitudes_m(x * drops_m, -y * drops_m)
    sources = (np.column_stack([x, y]) * drops_m[:, None] + 150) * pixels.shape[1] / 300 - 0.5
    image = np.ascontiguousarray(pixels[:3].transpose(1, 2, 0))
    image = cv2.remap(image, sources.reshape(480, 640, 2).astype("f4"), None, cv2.INTER_LINEAR)
    frame, truth = scene.render_frame()
    frame, truth = replace(frame, image=image), replace(truth, heading_deg=None)
    localizer = Localizer.open(raster_map)
    flat = localizer.process(frame)
    assert compute_error_m(flat.fix, truth) > 10
    assert_error_within_bound(flat, truth)
    rows_m, columns_m = 2 * np.indices((150, 150)) - 149
    altitudes_m = compute_altitudes_m(columns_m, -rows_m)
    localizer.map.terrain = GridTerrain.from_array(altitudes_m, west_m, north_m, 2)
    result = localizer.process(frame)
    assert_fix_accurate(result, truth, tolerance_m=1.5)
    assert result.fix.altitude_m == pytest.approx(100, abs=2)


def test_a_frame_from_4700_m_is_within_the_default_sigma_limit(landscape, scene, tmp_path):
    pixels, centre = read_pixels(landscape, 250)[0], scene.camera.zone.to_latlon(*scene.centre_m)
    raster = write_raster(tmp_path / "region.tif", pixels, centre, 9000 / pixels.shape[1])
    dem = write_raster(tmp_path / "dem.tif", np.zeros((1, 120, 120), "f4"), centre, 90)
    localizer = build_small_map([raster], tmp_path / "map", heights_m=(4700, 4700), dem=dem)
    frame, truth = Scene(raster).render_frame((200, 100), 4700, 10)
    assert_fix_accurate(localizer.process(frame), truth, tolerance_m=25)


@pytest.fixture(scope="module")
def aliased(landscape, scene, tmp_path_factory):
    """A scene and its localizer, with one quadrant copied to another and a third made periodic."""
    directory, pixels = tmp_path_factory.mktemp("aliased"), read_pixels(landscape, 300)[0]
    half, pixel_m = pixels.shape[1] // 2, 300 / pixels.shape[1]
    pixels[:, half:, half:] = pixels[:, :half, :half]
    period = round(PERIOD_M / pixel_m)
    cell = cv2.resize(np.random.default_rng(0).integers(40, 200, (5, 5, 3), "u1"), (period, period))
    pixels[:3, :half, half:] = np.tile(cell, (20, 20, 1))[:half, :half].transpose(2, 0, 1)
    centre = scene.camera.zone.to_latlon(*scene.centre_m)
    raster = write_raster(directory / "aliased.tif", pixels, centre, pixel_m)
    return Scene(raster), build_small_map([raster], directory / "map")


def test_a_copied_block_is_ambiguous_until_a_region_selects_one(aliased):
    scene, localizer = aliased
    frame = localizer.preprocess(scene.render_frame(TWINS_M[0], 80, 20)[0])
    match = localizer.match_frame(frame)
    assert localizer.make_result(frame, match).reason is Reason.AMBIGUOUS
    candidates = match.pose_candidates[:2]
    offsets_m = sorted((each.position_m[:2] - scene.centre_m).tolist() for each in candidates)
    assert np.array(offsets_m) == pytest.approx(np.array(TWINS_M), abs=4)
    assert all(candidate.is_aliased for candidate in candidates)
    assert localizer.match_frame(frame, [SearchRegion(candidates[0].position_m, 10)]).reason is None


def test_a_copy_is_found_even_if_the_first_tiles_hold_only_one(aliased, monkeypatch):
    scene, localizer = aliased
    monkeypatch.setattr(stages, "FIRST_TILE_COUNT", 1)
    frame, _ = scene.render_frame(TWINS_M[1], 80, 140)
    assert localizer.process(frame).reason is Reason.AMBIGUOUS


def test_periodic_ground_is_ambiguous_unless_the_region_is_within_one_period(aliased):
    scene, localizer = aliased
    centre_m = scene.centre_m + LATTICE_M
    shift_m, _ = find_periods(localizer.map, centre_m, 80)[0]
    assert np.linalg.norm(shift_m) == pytest.approx(PERIOD_M, abs=1)
    assert not find_periods(localizer.map, scene.centre_m - LATTICE_M, 80)
    frame = localizer.preprocess(scene.render_frame(LATTICE_M, 70)[0])
    assert localizer.process(frame).fix is None
    region = SearchRegion(np.append(centre_m + 1, 70), 1, np.diag([1.0, -1, -1]))
    match = localizer.match_frame(frame, [region])
    assert match.reason is None
    assert match.pose_candidates[0].is_aliased
    assert match.pose_candidates[0].position_m[:2] == pytest.approx(centre_m, abs=2)
    assert localizer.match_frame(frame, [replace(region, sigma_m=7)]).reason is Reason.AMBIGUOUS
