"""Surveys that are sparse, badly geotagged or mixed with rasters."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from ground_support import (
    Scene,
    Truth,
    assert_error_within_bound,
    assert_fix_accurate,
    build_small_map,
    compute_error_m,
    crop_raster,
    read_pixels,
    write_raster,
)
from PIL import Image
from sample_files import offset_position, write_photo

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import FixKind, Reason
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.maps.store import Map
from agcosplace_ros.maps.views import RegistrationMethod
from agcosplace_ros.simulate.landscape import DEFAULT_CENTRE
from agcosplace_ros.simulate.survey import write_survey
from agcosplace_ros.sources.photos.reader import read_frame

LINE_EAST_M = -35
"""The survey's second line."""


@pytest.fixture
def line(written_survey):
    return dict(list(written_survey.truth.items())[5:10])


def write_retagged_photos(photos, directory, offsets_m=None):
    """Write copies whose only tag is a position, moved by `offsets_m[index]` (east, north)."""
    for index, (path, tag) in enumerate(photos.items()):
        position = offset_position(
            *(offsets_m or {}).get(index, ()), origin=(tag.latitude, tag.longitude)
        )
        write_photo(directory / path.name, position, read_frame(path).image)
    return directory


def test_reconstruction_puts_each_photo_where_it_was_taken(survey_map, written_survey):
    site = Map(survey_map)
    truths = {path.name: tag for path, tag in written_survey.truth.items()}
    assert len(site) == len(truths)
    assert (site.views.registration == RegistrationMethod.RECONSTRUCTED).mean() > 0.8
    for view, position_m in enumerate(site.views.position_m):
        tag = truths[site.get_view_name(view)]
        true_m = *site.zone.to_utm(tag.latitude, tag.longitude), tag.altitude_m
        assert position_m == pytest.approx(true_m, abs=2)


def test_geotags_only_projects_photos_by_their_attitude(line, scene, tmp_path):
    localizer = build_small_map(list(line), tmp_path / "map", geotags_only=True)
    assert set(localizer.map.views.registration) == {RegistrationMethod.LOGGED_ATTITUDE}
    frame, truth = scene.render_frame((LINE_EAST_M + 15, 20), heading_deg=77)
    assert_fix_accurate(result := localizer.process(frame), truth, tolerance_m=5)
    assert result.fix.kind is FixKind.POSE


def build_map_with_wrong_headings(paths, quarter_turns, directory):
    """Rotate the pixels and keep the tags, so that the logged heading is wrong."""
    for path in paths:
        with Image.open(path) as photo:
            rotated = photo.rotate(90 * quarter_turns, expand=True)
            rotated.save(directory / path.name, exif=photo.getexif(), xmp=photo.info["xmp"])
    return build_small_map([directory], directory / "map", geotags_only=True)


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_a_logged_heading_that_overlaps_refute_is_ignored(quarter_turns, line, tmp_path):
    site = build_map_with_wrong_headings(list(line)[:3], quarter_turns, tmp_path).map
    assert list(site.views.registration) == [RegistrationMethod.GEOTAG_ONLY] * 3
    assert site.photos.read_features(0)[1].sigma_m < 10


def test_photos_too_uncertain_for_any_fix_are_refused(line, quick_options, tmp_path):
    options = replace(quick_options, geotags_only=True, settings=Settings("onnx", max_sigma_m=2))
    with pytest.raises(InputError, match=r"all photos.*above the 2 m.*--max-sigma-m"):
        build_map(next(iter(line)), tmp_path / "map", options)


def test_the_covariance_covers_a_wrong_heading_that_nothing_can_check(line, scene, tmp_path):
    localizer = build_map_with_wrong_headings(list(line)[2:3], 2, tmp_path)
    frame, truth = scene.render_frame((LINE_EAST_M + 25, 0), 100)
    fix = localizer.process(frame).fix
    assert 25 < compute_error_m(fix, truth) < 3.5 * fix.sigma_m


def test_photos_with_a_position_alone_give_place_fixes(line, scene, tmp_path):
    directory = write_retagged_photos(line, tmp_path / "photos")
    build_map([directory], tmp_path / "map", BuildOptions(geotags_only=True))
    localizer = Localizer.open(tmp_path / "map")
    limits = replace(localizer.settings, max_sigma_m=200)
    for offset_m in (LINE_EAST_M, 0), (LINE_EAST_M + 12, 20), (LINE_EAST_M - 20, -50):
        frame, truth = scene.render_frame(offset_m, 120, heading_deg=100)
        assert_error_within_bound(localizer.process(frame), truth)
        fix = Localizer(localizer.map, limits).process(frame).fix
        assert (fix.kind, fix.heading_deg) == (FixKind.PLACE, None)
        assert compute_error_m(fix, truth) < min(2.45 * fix.sigma_m, 40)


@pytest.mark.parametrize("attitude", [True, False])
def test_a_single_flight_line_gives_a_usable_map(attitude, line, scene, tmp_path):
    sources = list(line) if attitude else [write_retagged_photos(line, tmp_path / "photos")]
    localizer = build_small_map(sources, tmp_path / "map")
    for offset_m in (LINE_EAST_M, 10), (LINE_EAST_M + 40, -30):
        frame, truth = scene.render_frame(offset_m, heading_deg=290)
        assert_fix_accurate(
            localizer.process(frame), replace(truth, heading_deg=None), tolerance_m=10
        )


@pytest.mark.parametrize("geotags_only", [False, True])
def test_a_mis_tagged_photo_is_corrected_or_left_out(geotags_only, written_survey, tmp_path):
    photos = dict(list(written_survey.truth.items())[6:14])
    directory = write_retagged_photos(photos, tmp_path / "photos", {1: (400, 150)})
    skipped = build_map([directory], tmp_path / "map", BuildOptions(geotags_only=geotags_only))
    path, tag = list(photos.items())[1]
    assert {photo.name for photo in skipped} <= {path.name}
    localizer = Localizer.open(tmp_path / "map", Settings(max_sigma_m=200))
    result = localizer.process(read_frame(path))
    assert_fix_accurate(result, Truth(tag.latitude, tag.longitude), 60 if geotags_only else 5)


def test_a_survey_of_duplicated_ground_is_ambiguous(landscape, tmp_path):
    pixels = np.tile(read_pixels(landscape, 500)[0][:, 600:1400, 600:1200], 2)
    raster = write_raster(tmp_path / "aliased.tif", pixels, DEFAULT_CENTRE)
    write_survey(raster, tmp_path / "photos", 5, 2, height_m=80, width_px=640)
    localizer, scene = build_small_map([tmp_path / "photos"], tmp_path / "map"), Scene(raster)
    for east_m in -85, -50, 75:
        frame, _ = scene.render_frame((east_m, 0), 70, heading_deg=east_m)
        assert localizer.process(frame).reason is Reason.AMBIGUOUS


def test_poor_geotags_widen_the_covariance(landscape, survey_map, scene, tmp_path):
    write_survey(landscape, tmp_path / "photos", 2, 4, width_px=640, gps_noise_m=10)
    frame, truth = scene.render_frame((10, 10))
    result = build_small_map([tmp_path / "photos"], tmp_path / "map").process(frame)
    assert_fix_accurate(result, replace(truth, heading_deg=None), tolerance_m=25)
    assert result.fix.sigma_m > 2 * Localizer.open(survey_map).process(frame).fix.sigma_m


def test_photos_and_a_raster_share_a_map(line, landscape, scene, tmp_path):
    directory = tmp_path / "site"
    directory.mkdir()
    crop_raster(landscape, directory / "corner.tif", 150, (160, 160))
    for path in line:
        shutil.copy(path, directory)
    localizer = build_small_map([directory], tmp_path / "map", geotags_only=True)
    for offset_m, kind in ((LINE_EAST_M, 0), "DJI"), ((160, 160), "tile"):
        frame, truth = scene.render_frame(offset_m, heading_deg=135)
        assert_fix_accurate(result := localizer.process(frame), truth, tolerance_m=5)
        assert kind in localizer.map.get_view_name(result.match.view)


def test_each_unusable_photo_is_listed_and_one_good_one_makes_a_map(line, scene, tmp_path):
    (good, tag), directory = list(line.items())[2], tmp_path / "photos"
    write_photo(
        directory / "blank.jpg", (tag.latitude, tag.longitude), np.zeros((480, 640, 3), "u1")
    )
    (directory / "cut.jpg").write_bytes(good.read_bytes()[:5000])
    Image.fromarray(read_frame(good).image).save(directory / "untagged.jpg")
    with pytest.raises(InputError, match="no usable photo"):
        build_map([directory], tmp_path / "map")
    shutil.copy(good, directory)
    skipped = build_map([directory], tmp_path / "map")
    assert sorted(photo.name for photo in skipped) == ["blank.jpg", "cut.jpg", "untagged.jpg"]
    frame, truth = scene.render_frame((LINE_EAST_M, 0))
    assert_fix_accurate(Localizer.open(tmp_path / "map").process(frame), truth, tolerance_m=5)
