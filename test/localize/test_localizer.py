"""Single frames of generated ground, against a map of photos and a map of tiles."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
from ground_support import (
    LENS,
    Scene,
    add_noise,
    assert_error_within_bound,
    assert_fix_accurate,
    compute_error_m,
)

from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import FixKind, Frame, Reason
from agcosplace_ros.core.settings import CameraSettings, Settings
from agcosplace_ros.inference import engines
from agcosplace_ros.localize.drawing import draw_match
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.simulate.landscape import write_landscape

SURVEY_HEIGHT_M = 120


@pytest.mark.parametrize("heading_deg", [0, 45, 90, 180, 301])
def test_any_heading_gives_the_position_and_true_north(localizer, scene, heading_deg):
    frame, truth = scene.render_frame((23, -17), heading_deg=heading_deg)
    result = localizer.process(frame)
    assert_fix_accurate(result, truth)
    assert result.fix.kind is FixKind.POSE
    assert result.fix.altitude_m == pytest.approx(truth.height_m, abs=6)
    assert result.fix.sigma_m < 8


@pytest.mark.parametrize("height_m", [SURVEY_HEIGHT_M / 2, SURVEY_HEIGHT_M * 2])
def test_half_and_twice_the_surveys_height(localizer, scene, height_m):
    frame, truth = scene.render_frame((-12, 20), height_m, heading_deg=70)
    assert_fix_accurate(localizer.process(frame), truth, tolerance_m=0.04 * height_m)


@pytest.mark.parametrize("roll_deg", [-15, 15])
def test_a_bank_gives_the_aircrafts_position_not_the_images_centre(localizer, scene, roll_deg):
    frame, truth = scene.render_frame((5, 10), heading_deg=200, roll_deg=roll_deg)
    assert_fix_accurate(localizer.process(frame), truth, tolerance_m=4)


@pytest.mark.parametrize("extrinsics_deg", [(90, -90, 0), (0, -90, 180), (-40, -70, 0)])
def test_heading_is_the_bodys_for_any_extrinsics(on_photos, scene, extrinsics_deg):
    frame, truth = scene.render_frame((0, -20), heading_deg=20, extrinsics_deg=extrinsics_deg)
    settings = Settings(camera=CameraSettings("", *extrinsics_deg))
    assert_fix_accurate(Localizer(on_photos.map, settings).process(frame), truth)


def test_on_a_gimbal_heading_is_the_cameras(on_photos, scene):
    frame, truth = scene.render_frame(heading_deg=20, extrinsics_deg=(60, -75, 0))
    settings = Settings(camera=CameraSettings(yaw_deg=-90, gimbal=True))
    assert_fix_accurate(
        Localizer(on_photos.map, settings).process(frame), replace(truth, heading_deg=80)
    )


@pytest.mark.parametrize("focal_px", [340, 680])
def test_no_lens_still_gives_a_fix_with_a_larger_sigma(localizer, landscape, focal_px):
    lens = replace(LENS, fx_px=focal_px, fy_px=focal_px)
    frame, truth = Scene(landscape, lens).render_frame((23, -17), heading_deg=130, roll_deg=10)
    known, unknown = localizer.process(frame), localizer.process(replace(frame, lens=None))
    assert_fix_accurate(unknown, replace(truth, heading_deg=None), tolerance_m=20)
    assert unknown.fix.sigma_m > known.fix.sigma_m


@pytest.mark.parametrize(
    "lens",
    [
        Lens(640, 480, 470, 475, 335, 228, (-0.22, 0.06, 0.002, -0.001, 0)),
        Lens(640, 480, 400, 400, 320, 240, (-0.03, 0.01, 0, 0), fisheye=True),
    ],
    ids=["barrel", "fisheye"],
)
def test_a_distorted_lens(localizer, landscape, lens):
    frame, truth = Scene(landscape, lens).render_frame((23, -17), heading_deg=250, roll_deg=8)
    assert_fix_accurate(localizer.process(frame), truth)
    assert_error_within_bound(localizer.process(replace(frame, lens=None)), truth)


def test_a_wide_frame_allows_for_the_focal_length_of_the_whole_sensor(on_tiles, landscape):
    lens = Lens.from_focal_length(640, 360, 460)
    frame, truth = Scene(landscape, lens).render_frame((0, -90), extrinsics_deg=(0, -45))
    result = on_tiles.process(replace(frame, lens=Lens.from_focal_length(640, 360, 460 / 1.089)))
    assert_fix_accurate(result, replace(truth, heading_deg=None), tolerance_m=4)


@pytest.mark.parametrize("is_negative", [False, True])
def test_a_monochrome_frame_of_either_polarity_matches_an_orthophoto(on_tiles, scene, is_negative):
    frame, truth = scene.render_frame((23, -17), heading_deg=40)
    grey = frame.image[..., [1, 1, 1]]
    result = on_tiles.process(replace(frame, image=255 - grey if is_negative else grey))
    assert_fix_accurate(result, truth, tolerance_m=4)


def test_a_binned_frame_uses_the_full_size_calibration(localizer, scene):
    frame, truth = scene.render_frame((23, -17), roll_deg=10)
    assert_fix_accurate(localizer.process(replace(frame, lens=LENS.resize_to(1920, 1440))), truth)


def test_attitude_helps_and_a_wrong_one_is_ignored(localizer, scene):
    frame, truth = scene.render_frame((23, -17), roll_deg=15)
    alone = localizer.process(frame)
    aided = localizer.process(replace(frame, down_in_camera=truth.down_in_camera, height_m=90))
    assert_fix_accurate(aided, truth, tolerance_m=4)
    assert aided.fix.sigma_m < 1.01 * alone.fix.sigma_m
    with_wrong_attitude = localizer.process(
        replace(frame, down_in_camera=truth.down_in_camera * (-1, -1, 1))
    )
    assert_fix_accurate(with_wrong_attitude, truth, tolerance_m=4)
    assert "attitude" in with_wrong_attitude.note


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, -5.0, 4000.0])
def test_an_invalid_attitude_or_height_costs_no_fix(localizer, scene, value):
    frame, truth = scene.render_frame((23, -17))
    frame = replace(frame, down_in_camera=np.full(3, value), height_m=value)
    assert_fix_accurate(localizer.process(frame), truth)


def test_blank_noise_and_sky_give_no_fix(localizer):
    rng, shape = np.random.default_rng(0), (480, 640, 3)
    for grey in 0, 128, 255:
        assert localizer.process(Frame(np.full(shape, grey, np.uint8))).reason is Reason.NO_TEXTURE
    clouds = sum(
        cv2.resize(rng.random((n, n)), (640, 480), interpolation=cv2.INTER_CUBIC) * 2.2 / n
        for n in (4, 8, 16, 32)
    ).clip(0, 1)[..., None]
    sky = (clouds * 250 + (1 - clouds) * (70, 130, 220)).astype(np.uint8)
    for image in rng.integers(256, size=shape, dtype=np.uint8), add_noise(sky):
        result = localizer.process(Frame(image))
        assert result.fix is None
        assert result.reason.explanation


def test_a_mirrored_frame_gives_no_fix(localizer, scene):
    for offset_m, heading_deg in ((0, 0), 0), ((60, 50), 35), ((-70, -30), 110), ((-40, 70), 260):
        frame, _ = scene.render_frame(offset_m, heading_deg=heading_deg)
        result = localizer.process(replace(frame, image=frame.image[:, ::-1]))
        assert result.fix is None
        assert (result.reason is Reason.AMBIGUOUS) == ("flipped" in result.note)


@pytest.fixture(scope="module")
def unmapped_scene(tmp_path_factory):
    return Scene(write_landscape(tmp_path_factory.mktemp("other") / "other.tif", 300, seed=7))


def test_another_landscape_gives_no_fix(localizer, unmapped_scene):
    rng = np.random.default_rng(0)
    for _ in range(4):
        frame, _ = unmapped_scene.render_frame(
            rng.uniform(-70, 70, 2), *rng.uniform((45, 0), (95, 360))
        )
        assert localizer.process(frame).fix is None


def test_a_weak_but_true_match_passes_verification_at_a_higher_zoom(on_tiles, scene, monkeypatch):
    site, (frame, truth) = on_tiles.map, scene.render_frame((23, -17), heading_deg=70)
    extractor = engines.open_feature_extractor(
        site.get_verified_path, site.manifest.matcher_file, Settings()
    )
    extractor = replace(extractor, thresholds=replace(extractor.thresholds, confident_score=1.01))
    monkeypatch.setattr(engines, "open_feature_extractor", lambda *_: extractor)
    result = Localizer(site, Settings()).process(frame)
    assert_fix_accurate(result, truth)
    assert result.agreement != on_tiles.process(frame).agreement


def test_random_poses_are_fixed_within_their_stated_error(localizer, scene):
    rng, ratios = np.random.default_rng(1), []
    for _ in range(16):
        pose = rng.uniform(-90, 90, 2), *rng.uniform((60, 0, -20), (150, 360, 20))
        frame, truth = scene.render_frame(*pose)
        assert_error_within_bound(result := localizer.process(frame), truth)
        if result.fix:
            ratios.append(compute_error_m(result.fix, truth) / result.fix.sigma_m)
    assert sum(ratio < 2.45 for ratio in ratios) >= 14


@pytest.mark.parametrize(
    ("shape", "kind", "cause"),
    [
        ((0, 0, 3), np.uint8, "0 x 0"),
        ((8, 8, 3), np.uint8, "8 x 8"),
        ((480, 640), np.uint8, "RGB"),
        ((480, 640, 3), np.float32, "8-bit"),
        ((360, 640, 3), np.uint8, "calibration"),
    ],
)
def test_an_unusable_frame_is_named_and_raises_nothing(on_photos, shape, kind, cause):
    result = on_photos.process(Frame(np.ones(shape, kind), 5, LENS))
    assert (result.reason, result.stamp_ns) == (Reason.BAD_FRAME, 5)
    assert cause in result.note


@pytest.mark.parametrize("focal_px", [0.0, math.nan, -460.0])
def test_an_invalid_lens_is_a_bad_frame(localizer, scene, focal_px):
    frame = replace(scene.render_frame()[0], lens=Lens.from_focal_length(640, 480, focal_px))
    assert localizer.process(frame).reason is Reason.BAD_FRAME


def test_retrieval_ranks_a_view_of_the_same_ground_first_or_second(localizer, scene):
    views, ranks = localizer.map.views, []
    for offset_m in (-80, -70), (75, -60), (-70, 80), (85, 75):
        frame, _ = scene.render_frame(offset_m, SURVEY_HEIGHT_M)
        candidates = localizer.process(frame, retrieval_only=True).candidates
        distances_m = np.linalg.norm(views.footprint_centre_m - scene.centre_m - offset_m, axis=1)
        is_near = distances_m < np.percentile(distances_m, 20)
        ranks.append([is_near[candidate.view] for candidate in candidates].index(True))
    assert sum(ranks) <= 1


def test_k_larger_than_the_map_gives_each_view_once(on_photos, scene):
    frame, truth = scene.render_frame()
    result = Localizer(on_photos.map, Settings(top_k=200)).process(frame)
    assert sorted(c.view for c in result.candidates) == list(range(len(on_photos.map)))
    similarities = [c.similarity for c in result.candidates]
    assert similarities == sorted(similarities, reverse=True)
    assert_fix_accurate(result, truth)


def test_no_frame_affects_another(localizer, scene):
    frame, _ = scene.render_frame((23, -17))
    first = localizer.process(frame).fix
    localizer.process(scene.render_frame((-60, 60), heading_deg=99)[0])
    localizer.clear_cache()
    again = localizer.process(frame).fix
    assert (again.east_m, again.north_m) == (first.east_m, first.north_m)


def test_threads_that_share_a_localizer_get_the_same_results(localizer, scene):
    frames = [scene.render_frame((15 * index, 0), heading_deg=70 * index)[0] for index in range(3)]
    parallel = [result.fix.east_m for result in map_in_parallel(localizer.process, frames, 3)]
    assert parallel == [localizer.process(frame).fix.east_m for frame in frames]


def test_a_fix_past_the_limit_is_withheld(on_tiles, scene):
    result = Localizer(on_tiles.map, Settings(max_sigma_m=1)).process(scene.render_frame()[0])
    assert (result.fix, result.reason) == (None, Reason.TOO_UNCERTAIN)


def test_retrieval_alone_is_unverified_with_a_large_sigma(localizer, scene):
    result = localizer.process(scene.render_frame()[0], retrieval_only=True)
    assert result.fix.kind is FixKind.UNVERIFIED
    assert result.fix.east_m == result.candidates[0].east_m
    assert result.fix.sigma_m > 100


def test_a_match_is_drawn_between_the_same_ground(localizer, scene):
    frame, _ = scene.render_frame((23, -17), heading_deg=45)
    result = localizer.process(frame)

    def sample_grey(image, fractions):
        x, y = (fractions * image.shape[1::-1]).astype(int).T
        return cv2.blur(image, (image.shape[1] // 50,) * 2)[y, x, 0]

    frame_grey = sample_grey(frame.image, result.match.in_frame)
    view_grey = sample_grey(localizer.map.read_view_image(result.match.view), result.match.in_view)
    assert np.corrcoef(frame_grey, view_grey)[0, 1] > 0.7
    blank = np.zeros_like(frame.image)
    alone = draw_match(blank, localizer.process(Frame(blank)), localizer.map)
    assert draw_match(frame.image, result, localizer.map).shape[1] > 1.5 * alone.shape[1]
