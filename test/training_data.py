"""Small data sets and weights for the training tests."""

from dataclasses import replace

import cv2
import numpy as np
import torch

from agcosplace_ros.network.catalogue import MODELS
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.network.weights import save_model


def make_sf_xl_name(east_m, north_m, heading_deg="", note=""):
    return f"@{east_m:.2f}@{north_m:.2f}@10@S@@@@@{heading_deg}@@@@@{note}@.jpg"


def write_sf_xl_image(directory, east_m, north_m, pattern_seed, heading_deg="", note=0):
    """Images with equal `pattern_seed` are similar; `note` seeds a small perturbation."""
    blocks = np.random.default_rng(pattern_seed).integers(0, 236, (4, 4, 3))
    blocks += np.random.default_rng([pattern_seed, note]).integers(0, 20, blocks.shape)
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / make_sf_xl_name(550_000 + east_m, 4_180_000 + north_m, heading_deg, note)
    cv2.imwrite(str(path), cv2.resize(blocks.astype(np.uint8), (96, 72)))
    return path


def write_sf_xl(directory):
    """Two groups, of four and three classes with ten images each."""
    for pattern_seed, east_m in enumerate([0, 50, 100, 150, 10, 60, 110]):
        for note in range(10):
            write_sf_xl_image(
                directory / "train" / "37.7@0", east_m + note / 2, 3, pattern_seed, 5, note
            )
    for pattern_seed in range(4):
        write_sf_xl_image(
            directory / "val" / "database", 100 * pattern_seed, 0, pattern_seed, note=20
        )
        write_sf_xl_image(
            directory / "val" / "queries", 100 * pattern_seed, 10, pattern_seed, note=21
        )
    return directory


def write_random_weights(path, name="AGResNet18", image_px=64):
    torch.manual_seed(0)
    model = AGCosPlace(replace(MODELS[name], image_px=image_px))
    # With torch's default, VGG16's activations vanish and every image gets one descriptor.
    for layer in model.backbone:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    save_model(model, path)
    return path
