"""The loss, the grouping and recall against values computed analytically."""

import math
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from training_data import make_sf_xl_name

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.training.evaluation.recall import (
    compute_errors_m,
    compute_recalls,
    find_nearest_images,
)
from agcosplace_ros.training.paper.cosface import CosFace
from agcosplace_ros.training.paper.groups import compute_class_key, compute_group_key, read_groups
from agcosplace_ros.training.settings import PRESETS

PAPER = PRESETS["paper"]


def test_the_paper_preset_is_tables_1_to_3():
    assert asdict(PAPER) == {
        **{"cell_m": 10, "heading_bin_deg": 30, "cell_stride": 5, "heading_stride": 2},
        **{"groups": 1, "min_images_per_class": 10},
        **{"image_px": 512, "batch_size": 32, "epochs": 50, "steps_per_epoch": 10_000},
        **{"learning_rate": 0.00001, "classifier_learning_rate": 0.01, "seed": 0},
        **{"brightness": 0.7, "contrast": 0.7, "hue": 0.5, "saturation": 0.7},
        "random_resized_crop": 0.5,
    }


def test_cosface_subtracts_the_margin_from_the_true_class_alone():
    classifier = CosFace(2, 3)
    classifier.weight.data = torch.tensor([[2.0, 0], [0, 5], [-1, 0]])
    loss = classifier(torch.tensor([[3.0, 4], [7, 0]]), torch.tensor([1, 0]))
    # Cosines are (0.6, 0.8, -0.6) and (1, 0, -1); less 0.4 for the true class, times 30.
    first = -math.log(math.exp(12) / (math.exp(18) + math.exp(12) + math.exp(-18)))
    second = -math.log(math.exp(18) / (math.exp(18) + math.exp(0) + math.exp(-30)))
    assert loss.item() == pytest.approx((first + second) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("position", "key", "group"),
    [
        ((550_123.9, 4_180_079.99, 95), (55_012, 418_007, 3), (2, 2, 1)),
        ((550_130, 4_180_080, 120), (55_013, 418_008, 4), (3, 3, 0)),
        ((550_150, 4_180_000, 360), (55_015, 418_000, 0), (0, 0, 0)),
        ((550_150, 4_180_000, -10), (55_015, 418_000, 11), (0, 0, 1)),
        ((550_150, 4_180_000, ""), (55_015, 418_000, 0), (0, 0, 0)),
    ],
)
def test_classes_and_groups(position, key, group):
    assert compute_class_key(Path("a@b", make_sf_xl_name(*position)), PAPER) == key
    assert compute_group_key(key, PAPER) == group


def touch_images(directory, *cells):
    for east_m, heading_deg, count in cells:
        for note in range(count):
            (directory / make_sf_xl_name(east_m + note / 2, 0, heading_deg, note)).touch()


def test_small_classes_are_dropped_and_neighbours_never_share_a_group(tmp_path):
    touch_images(
        tmp_path, (0, 0, 10), (50, 0, 11), (0, 60, 12), (100, 0, 9), (10, 0, 13), (60, 0, 14)
    )
    groups = read_groups(tmp_path, replace(PAPER, groups=2))
    assert [[len(paths) for paths in group] for group in groups] == [[10, 12, 11], [13, 14]]
    with pytest.raises(InputError, match=r"5 classes make 2 groups .* --groups asks for 3"):
        read_groups(tmp_path, replace(PAPER, groups=3))


def test_data_with_no_classes_says_what_was_found(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        read_groups(tmp_path, PAPER)
    touch_images(tmp_path, (0, 0, 3), (40, 0, 1))
    with pytest.raises(InputError, match=r"4 images fall in 2 cells, the fullest with 3.*aerial"):
        read_groups(tmp_path, PAPER)
    (tmp_path / "DJI_0001.JPG").touch()
    with pytest.raises(InputError, match=r"DJI_0001\.JPG: its name is not"):
        read_groups(tmp_path, PAPER)


def test_recall_counts_any_result_within_25_metres():
    # Descriptor n is the number n, so every query ranks the views in order. They are 100 m apart.
    database = np.arange(30, dtype=np.float32)[:, None]
    database_m = np.column_stack([100.0 * np.arange(30), np.zeros(30)])
    correct_ranks = [1, 1, 2, 5, 6, 10, 20, 21]
    queries_m = [(100 * (rank - 1) + 15, 20) for rank in correct_ranks] + [(0, 25.1), (50, 0)]
    results = find_nearest_images(database, np.full((10, 1), -1, np.float32))
    actual = compute_recalls(compute_errors_m(results, database_m, np.array(queries_m)))
    assert actual == pytest.approx({"R@1": 20, "R@5": 40, "R@10": 60, "R@20": 70})


def test_a_missing_result_is_not_the_last_view():
    errors = compute_errors_m(np.array([[0, -1]]), np.array([[500.0, 0], [0, 0]]), np.zeros((1, 2)))
    assert compute_recalls(errors)["R@20"] == 0
    assert (
        find_nearest_images(np.eye(2, dtype=np.float32), np.eye(2, dtype=np.float32))[:, 2:] == -1
    ).all()
