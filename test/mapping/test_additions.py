"""`map add`, and the shards that make it cheap."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from ground_support import (
    FORMAT_1,
    Scene,
    assert_fix_accurate,
    build_small_map,
    crop_raster,
    read_directory_contents,
    read_pixels,
    write_raster,
)

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping import assembly, build
from agcosplace_ros.mapping.build import add_to_map, build_map
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.maps.store import Map
from agcosplace_ros.simulate.landscape import DEFAULT_CENTRE


@pytest.fixture
def add_options(quick_options):
    return replace(quick_options, heights_m=None, geotags_only=True)


def move_north(distance_km):
    return DEFAULT_CENTRE[0] + distance_km / 111, DEFAULT_CENTRE[1]


def list_view_positions(site):
    return sorted(map(tuple, np.column_stack([site.views.level, site.views.position_m]).tolist()))


def test_photos_and_rasters_added_in_turn_all_give_fixes(
    written_survey, landscape, scene, tmp_path
):
    photos, options = list(written_survey.truth), BuildOptions(geotags_only=True)
    path = build_small_map(photos[7:8], tmp_path / "map", geotags_only=True).map.path
    far = crop_raster(landscape, tmp_path / "far.tif", 150, (160, 160), move_north(20))
    add_to_map(path, far, replace(options, heights_m=(90, 90)))
    skipped = add_to_map(str(path), [photos[7], photos[17]], options)
    assert [(entry.name, entry.reason) for entry in skipped] == [
        (photos[7].name, "is already in the map")
    ]
    localizer = Localizer.open(path)
    assert [localizer.map.get_view_name(view) for view in (0, 1)] == [
        photos[i].name for i in (7, 17)
    ]
    assert len({localizer.map.photos.read_features(view)[1].submap_id for view in (0, 1)}) == 2
    offsets_m = localizer.map.views.position_m[:2, :2] - scene.centre_m
    for frame, truth in Scene(far).render_frame(), *map(scene.render_frame, offsets_m):
        assert_fix_accurate(localizer.process(frame), replace(truth, heading_deg=None), 6)


def test_an_adjacent_raster_gives_the_map_of_both(landscape, quick_options, add_options, tmp_path):
    rasters = [crop_raster(landscape, tmp_path / f"{x}.tif", 200, (x, 0)) for x in (-100, 100)]
    build_map(rasters, tmp_path / "both", quick_options)
    build_map(rasters[0], tmp_path / "map", quick_options)
    add_to_map(tmp_path / "map", rasters[1], add_options)
    added, expected = Map(tmp_path / "map"), Map(tmp_path / "both")
    assert added.bounds_m == pytest.approx(expected.bounds_m)
    positions = np.array(list_view_positions(added))
    assert positions == pytest.approx(np.array(list_view_positions(expected)), abs=10)
    centre_m = np.array(expected.origin_utm_m[:2])
    windows = [site.ortho.read_window_around(0, centre_m, 300)[0] for site in (added, expected)]
    assert windows[0][..., 3].mean() > 253
    assert np.abs(windows[0].astype(int) - windows[1])[..., :3].mean() < 3


def test_new_imagery_replaces_old_and_brings_its_own_sigma(
    landscape, quick_options, add_options, tmp_path
):
    old = crop_raster(landscape, tmp_path / "old.tif", 480, centre=DEFAULT_CENTRE)
    pixels = read_pixels(landscape, 300)[0] * np.uint8([[[1]], [[0]], [[0]]]) | np.uint8(40)
    new = write_raster(tmp_path / "new.tif", pixels[::-1] | pixels[:1] // 4, DEFAULT_CENTRE)
    build_map(old, tmp_path / "map", replace(quick_options, raster_sigma_m=9))
    before = Map(tmp_path / "map")
    add_to_map(tmp_path / "map", new, replace(add_options, raster_sigma_m=2))
    site, centre_m = Map(tmp_path / "map"), np.array(before.origin_utm_m[:2])
    assert list_view_positions(site) == list_view_positions(before)
    for level in range(len(site.ortho.levels_m)):
        images = [m.ortho.read_window_around(level, centre_m, 32)[0] for m in (before, site)]
        assert np.abs(images[0].astype(int) - images[1]).mean() > 10
    assert [site.ortho.get_sigma_m(centre_m + offset) for offset in (0, 220)] == [2, 9]


def test_an_addition_leaves_other_shards_and_their_views_alone(
    small_raster, landscape, quick_options, add_options, tmp_path
):
    build_map(small_raster, tmp_path / "map", quick_options)
    before = Map(tmp_path / "map")
    inodes = {path: path.stat().st_ino for path in (tmp_path / "map").glob("shard*")}
    far = crop_raster(landscape, tmp_path / "far.tif", 140, (150, 0), move_north(20))
    add_to_map(tmp_path / "map", far, add_options)
    site = Map(tmp_path / "map")
    site.verify_checksums()
    assert inodes and all(path.stat().st_ino == inode for path, inode in inodes.items())
    assert set(list_view_positions(before)) < set(list_view_positions(site))
    assert site.contains(*DEFAULT_CENTRE) and site.contains(*move_north(20))
    assert not site.contains(*move_north(10))


def test_too_many_shards_are_merged(landscape, quick_options, add_options, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "MAX_SHARD_COUNT", 2)
    rasters = [
        crop_raster(landscape, tmp_path / f"{km}.tif", 120, (10 * km, 0), move_north(km))
        for km in (0, 6, 12)
    ]
    build_map(rasters[:2], tmp_path / "map", quick_options)
    before = Map(tmp_path / "map")
    add_to_map(tmp_path / "map", rasters[2], add_options)
    site = Map(tmp_path / "map")
    assert len(site.manifest.shards) <= 2 and site.manifest.shard_side_m > 4096
    assert set(list_view_positions(before)) < set(list_view_positions(site))
    assert all(site.contains(*move_north(km)) for km in (0, 6, 12))


def test_an_addition_that_cannot_be_right_changes_nothing(
    small_raster, landscape, add_options, tmp_path
):
    path = shutil.copytree(FORMAT_1 / "map", tmp_path / "map")
    abroad = crop_raster(landscape, tmp_path / "abroad.tif", 120, centre=move_north(400))
    for source, changes, cause in (
        (abroad, {}, "each region"),
        (small_raster, {"heights_m": (20, 30)}, "--heights"),
        (small_raster, {"model": FORMAT_1 / "map/aerial.safetensors"}, "own model"),
        (FORMAT_1 / "map", {}, "is a map"),
    ):
        with pytest.raises(InputError, match=cause):
            add_to_map(path, source, replace(add_options, **changes))
    assert read_directory_contents(path) == read_directory_contents(FORMAT_1 / "map")


def test_an_addition_made_meanwhile_is_not_lost(small_raster, add_options, tmp_path, monkeypatch):
    path, stage_map = shutil.copytree(FORMAT_1 / "map", tmp_path / "map"), build.stage_map

    def add_then_stage(*arguments):
        monkeypatch.setattr(build, "stage_map", stage_map)
        add_to_map(path, small_raster, add_options)
        return stage_map(*arguments)

    monkeypatch.setattr(build, "stage_map", add_then_stage)
    with pytest.raises(InputError, match="just changed"):
        add_to_map(path, small_raster, add_options)
    assert Map(path).manifest.format_version == 2
