import math
from dataclasses import replace

import numpy as np
import pytest
from ground_support import FORMAT_1
from safetensors.numpy import save_file

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference.engines import open_feature_extractor
from agcosplace_ros.inference.metadata import (
    THRESHOLDS_KEY,
    MatchThresholds,
    ScoreTail,
    read_model_metadata,
)
from agcosplace_ros.network.architecture import Architecture, FeatureLayout
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.network.weights import load_model, save_model

ARCHITECTURE = Architecture(attention=False, local_features=True, image_px=32)
TAILS = ScoreTail(1, 0.1, 0.02), ScoreTail(100, 0.2, 0.04)


def test_weights_without_layout_or_thresholds_get_those_of_version_0_1_0():
    metadata = read_model_metadata(FORMAT_1 / "map" / "aerial.safetensors")
    assert metadata.architecture.feature_layout == FeatureLayout(8, 32, 32, 64, 0.06)
    assert metadata.thresholds == MatchThresholds(0.12, 0.42, 0.75)


def test_layout_and_thresholds_survive_saving_and_reach_the_extractor(tmp_path):
    path, thresholds = tmp_path / "model.safetensors", MatchThresholds(wrong_score_tails=TAILS)
    model = AGCosPlace(replace(ARCHITECTURE, feature_layout=FeatureLayout(8, 4, 6, 10, 0.1)))
    model.extra_metadata[THRESHOLDS_KEY] = thresholds.to_json()
    save_model(model, path)
    save_model(load_model(path), path)
    extractor = open_feature_extractor(path.with_name, path.name, Settings(engine="torchscript"))
    assert (extractor.architecture, extractor.thresholds) == (model.architecture, thresholds)
    coarse, fine = extractor.engine(np.zeros((1, 32, 48, 3), np.uint8))
    assert (coarse.shape, fine.shape) == ((1, 4, 6, 16), (1, 4, 6, 10))


@pytest.mark.parametrize(
    ("view_count", "expected_nats"), [(0, 5), (1, 5), (10, 2.5), (100, 0), (1000, -math.log(10))]
)
def test_log_odds_fall_with_the_size_of_the_search(view_count, expected_nats):
    log_odds = MatchThresholds(wrong_score_tails=TAILS).compute_log_odds(0.2, view_count)
    assert log_odds == pytest.approx(math.log(100) + expected_nats)


@pytest.mark.parametrize(
    "text",
    [
        '{"confident_score": NaN}',
        '{"retry_score": 0}',
        "[]",
        "{",
        '{"wrong_score_tails": []}',
        MatchThresholds(wrong_score_tails=TAILS[::-1]).to_json(),
    ],
)
def test_invalid_thresholds_are_rejected(text, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({}, path, {"architecture": ARCHITECTURE.to_json(), THRESHOLDS_KEY: text})
    with pytest.raises(InputError, match="is damaged"):
        read_model_metadata(path)
