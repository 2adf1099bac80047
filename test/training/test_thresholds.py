import math

import numpy as np
import pytest
import torch

from agcosplace_ros.cli.main import main
from agcosplace_ros.inference.metadata import (
    MatchThresholds,
    ScoreTail,
    read_model_metadata,
    read_shipped_thresholds,
)
from agcosplace_ros.inference.shipped import get_shipped_weights_path
from agcosplace_ros.network.weights import load_model
from agcosplace_ros.simulate.landscape import write_landscape
from agcosplace_ros.training.aerial.data import read_aerial_data
from agcosplace_ros.training.thresholds.imagery import split_scenes
from agcosplace_ros.training.thresholds.tails import fit_score_tail, raise_to_floor


@pytest.mark.parametrize("aligned_fraction", [1, 0.3, 0.02])
def test_fitted_tail_bounds_the_true_false_acceptance_rate(aligned_fraction):
    rng, excess_nats = np.random.default_rng(0), []
    true_score = 0.05 + 0.02 * math.log(aligned_fraction / 1e-4)
    for _ in range(100):
        scores = (0.05 + rng.exponential(0.02, 2000)) * (rng.random(2000) < aligned_fraction)
        excess_nats.append(fit_score_tail(scores, 1).compute_log_odds(true_score) + math.log(1e-4))
    assert np.percentile(excess_nats, 85) < 0 < np.median(excess_nats) + 1.5


def test_one_high_score_widens_the_tail():
    scores = np.append(0.05 + np.random.default_rng(0).exponential(0.01, 1999), 0.4)
    assert fit_score_tail(scores, 1).compute_log_odds(0.4) == pytest.approx(math.log(1e4), abs=0.02)


def test_searches_that_never_align_give_a_valid_tail():
    thresholds = MatchThresholds(wrong_score_tails=(fit_score_tail(np.zeros(50), 1),))
    assert MatchThresholds.from_json(thresholds.to_json()) == thresholds


def assert_no_more_permissive(thresholds, floor):
    for view_count in 1, 7, 100, 3000, 10**6:
        assert (
            thresholds.compute_score(9.2, view_count) >= floor.compute_score(9.2, view_count) - 1e-9
        )


def test_floor_holds_for_every_size_of_search():
    measured, floor = (
        MatchThresholds(wrong_score_tails=tails)
        for tails in [
            (ScoreTail(1, 0.2, 0.01), ScoreTail(50, 0.21, 0.01)),
            (ScoreTail(1, 0.1, 0.02), ScoreTail(10_000, 0.3, 0.03)),
        ]
    )
    raised = MatchThresholds(wrong_score_tails=raise_to_floor(measured.wrong_score_tails, floor))
    assert_no_more_permissive(raised, floor)
    assert_no_more_permissive(raised, measured)


def test_frames_never_show_mapped_ground(landscape):
    data = read_aerial_data([landscape], "", 1)
    mapped, unmapped = split_scenes(data.training + data.validation)
    assert mapped and unmapped
    for first in mapped:
        for second in unmapped:
            gap_m = np.abs(first.centre_utm_m - second.centre_utm_m)
            sizes_px = np.add(first.valid.shape, second.valid.shape)[::-1]
            assert (gap_m > first.pixel_m * (sizes_px / 2 - 2)).any()


def test_command_stores_thresholds_and_keeps_the_weights(tmp_path, capsys):
    weights, output = get_shipped_weights_path(), tmp_path / "calibrated.safetensors"
    raster = write_landscape(tmp_path / "site.tif", size_m=120)
    command = ["thresholds", str(weights), str(raster), "--threshold-frames=1", "-o"]
    assert main([*command, str(weights), "--overwrite"]) == 1
    assert main([*command, str(output)]) == 0
    assert "lower limit" in capsys.readouterr().out
    assert_no_more_permissive(read_model_metadata(output).thresholds, read_shipped_thresholds())
    before, after = (load_model(path).state_dict() for path in (weights, output))
    assert all(torch.equal(before[name], after[name]) for name in before)
