import json
import math
import shutil

import cv2
import numpy as np
import pytest
import torch

from agcosplace_ros.cli.main import main
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.inference.metadata import read_model_metadata, read_shipped_thresholds
from agcosplace_ros.network.architecture import FeatureLayout
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.network.weights import load_model
from agcosplace_ros.simulate.landscape import write_landscape
from agcosplace_ros.sources.rasters.raster import Raster
from agcosplace_ros.sources.survey import read_survey
from agcosplace_ros.training.aerial.data import read_aerial_data
from agcosplace_ros.training.aerial.losses import compute_descriptor_loss, compute_local_loss
from agcosplace_ros.training.aerial.recipe import AERIAL_ARCHITECTURE, AerialRecipe
from agcosplace_ros.training.aerial.scenes import (
    read_photo_scene,
    read_raster_scenes,
)
from agcosplace_ros.training.settings import PRESETS

LAYOUT = FeatureLayout()


@pytest.fixture(scope="module")
def small_raster(tmp_path_factory):
    return write_landscape(tmp_path_factory.mktemp("small") / "site.tif", size_m=150)


def sample_pixels(image, points_px):
    points = np.asarray(points_px, np.float32)[None]
    return cv2.remap(image, points[..., 0], points[..., 1], cv2.INTER_LINEAR)[0]


def test_the_descriptor_loss_ignores_views_of_the_same_ground():
    views = torch.tensor([[1.0, 0], [0.96, 0.28]])
    apart, together = torch.eye(2, dtype=torch.bool), torch.ones(2, 2, dtype=torch.bool)
    expected = math.log(1 + 2 * math.exp(-0.04 / 0.06))
    assert compute_descriptor_loss(views, views, apart).item() == pytest.approx(expected, rel=1e-4)
    assert compute_descriptor_loss(views, views, together).item() == 0


def test_local_loss_requires_the_correct_cell_and_angle():
    torch.manual_seed(0)
    tiles = torch.nn.functional.normalize(torch.randn(3, LAYOUT.coarse_width, 8, 8))
    invariant, real, imaginary = tiles.split(
        [LAYOUT.invariant_width, LAYOUT.equivariant_width, LAYOUT.equivariant_width], 1
    )
    frames = torch.cat([invariant, imaginary, -real], 1)
    cells = torch.tensor([[[x, y] for y in range(8) for x in range(8)]] * 3, dtype=torch.float)
    quarter = torch.full((3, 64), math.pi / 2)
    assert compute_local_loss(tiles, frames, cells, quarter, LAYOUT) < 0.01
    assert compute_local_loss(tiles, frames, cells, -quarter, LAYOUT) > 10
    assert compute_local_loss(tiles, frames, cells.roll(1, 1), quarter, LAYOUT) > 10
    assert compute_local_loss(tiles, frames, cells * torch.nan, quarter, LAYOUT) == 0


def test_rasters_of_the_same_ground_are_years_of_one_scene(small_raster, tmp_path):
    later = write_landscape(tmp_path / "later.tif", size_m=150, seed=1)
    (scene,) = read_raster_scenes([Raster(small_raster), Raster(later)])
    assert len(scene.images) == 2
    assert scene.area_m2 == pytest.approx(150**2, rel=0.05)


def test_validation_split_is_disjoint_from_training(small_raster):
    data = read_aerial_data([small_raster], "", 1)
    (whole,) = read_raster_scenes([Raster(small_raster)])
    uses = np.zeros(whole.valid.shape, int)
    for scene in data.training + data.validation:
        offset_px = np.subtract(scene.corner_utm_m, whole.corner_utm_m) / whole.pixel_m
        (left, top), (rows, columns) = np.abs(offset_px).round().astype(int), scene.valid.shape
        window = np.s_[top : top + rows, left : left + columns]
        assert np.array_equal(scene.images[0], whole.images[0][window])
        uses[window] += 1
    assert (uses == 1).all()
    assert 0.1 < sum(scene.area_m2 for scene in data.validation) / whole.area_m2 < 0.3


def test_photo_scene_is_georeferenced(survey, landscape):
    ground = Raster(landscape)
    grid = ground.make_grid(1.0)
    blurred = cv2.blur(ground.read_rgb(grid)[0], (9, 9))
    points_px = np.random.default_rng(0).uniform(20, 360, (300, 2))
    with read_survey([survey]) as survey_data:
        for photo in survey_data.photos[3:7]:
            scene = read_photo_scene(photo, Zone.from_latlon(ground.latitude, ground.longitude))
            points_m = np.array([scene.to_utm_m(point) for point in points_px])
            expected = sample_pixels(blurred, (points_m - (grid.west_m, grid.north_m)) * (1, -1))
            actual = sample_pixels(cv2.blur(scene.images[0], (25, 25)), points_px)
            assert np.corrcoef(actual.mean(axis=1), expected.mean(axis=1))[0, 1] > 0.6


def test_photos_and_rasters_mix_and_a_pattern_holds_files_out(survey, small_raster):
    data = read_aerial_data([survey, small_raster], "SITE.*", 1)
    assert (len(data.training), len(data.validation)) == (20, 1)


@pytest.mark.parametrize(
    ("hold_out", "memory_gb", "message"),
    [("north_*", 1, "matches none"), ("*", 1, "matches all"), ("", 0.001, "--max-memory-gb")],
)
def test_invalid_options_raise_errors(hold_out, memory_gb, message, small_raster):
    with pytest.raises(InputError, match=message):
        read_aerial_data([small_raster], hold_out, memory_gb)


def test_plain_images_are_scenes_with_an_optional_infrared_band(small_raster, tmp_path):
    for name, level in ("a.png", 50), ("a.nir.png", 200), ("b.png", 90):
        cv2.imwrite(str(tmp_path / name), np.full((130, 140, 3), level, np.uint8))
    first, second = read_aerial_data([small_raster], "site.*", 1, [tmp_path]).training
    assert first.images[0][0, 0].tolist() == [50, 50, 50, 200]
    assert second.images[0].shape == (130, 140, 3)
    cv2.imwrite(str(tmp_path / "a.nir.png"), np.zeros((140, 140), np.uint8))
    with pytest.raises(InputError, match=r"a\.nir\.png: differs in size"):
        read_aerial_data([small_raster], "", 1, [tmp_path])


def test_the_stem_is_trained_only_on_request_and_at_a_lower_rate(small_raster):
    data, schedule = read_aerial_data([small_raster], "", 1), PRESETS["aerial"]
    for train_stem, expected_factors in (False, [1, 3]), (True, [1, 3, 0.3]):
        model, device = AGCosPlace(AERIAL_ARCHITECTURE), torch.device("cpu")
        recipe = AerialRecipe(model, data.training, data.validation, schedule, device, train_stem)
        rates = [group["lr"] for group in recipe.make_optimizer().param_groups]
        assert np.divide(rates, schedule.learning_rate) == pytest.approx(expected_factors)
        assert model.backbone[0].weight.requires_grad == train_stem


def test_no_usable_imagery(tmp_path):
    (tmp_path / "a.jpg").write_text("not a photo")
    with pytest.raises(InputError, match=r"no usable imagery .* \(a\.jpg is damaged"):
        read_aerial_data([tmp_path], "", 1)
    with pytest.raises(InputError, match="does not exist"):
        read_aerial_data([tmp_path / "site.tif"], "", 1)


@pytest.mark.parametrize(
    "device",
    [
        ["--cpu"],
        pytest.param(
            [], marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
        ),
    ],
)
def test_fine_tuning_the_shipped_weights_on_a_survey(device, written_survey, tmp_path):
    photos, run = map(str, list(written_survey.truth)[:3]), tmp_path / "run"
    tiny = ["--epochs=1", "--steps-per-epoch=2", "--batch-size=4", "--image-px=64", *device]
    tiny += ["--threshold-frames=0"]
    command = ["train", *photos, "--from", "shipped", "-o", str(run), *tiny]
    assert main(command) == 0
    report = json.loads((run / "history.json").read_text())
    assert report["settings"]["learning_rate"] == 5e-5
    assert list(report["recalls"]) == ["0", "2"] and np.isfinite(report["losses"]).all()
    assert load_model(run / "best.safetensors").architecture.local_features
    thresholds = read_model_metadata(run / "best.safetensors").thresholds
    assert thresholds.compute_score(9.2, 1) > read_shipped_thresholds().compute_score(9.2, 1) + 0.05

    state = torch.load(run / "state.pt", map_location="cpu")
    state["facts"]["data"] = state["facts"]["data"].replace("(digest ", "(digest 0")
    torch.save(state, run / "state.pt")
    assert main(command) == 1
    # Version 0.1.0 stored no such key, and another digest of the same imagery.
    del state["facts"]["train_stem"]
    torch.save(state, run / "state.pt")
    assert main(command) == 0
    shutil.rmtree(run)
