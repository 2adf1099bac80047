"""The `aerial` preset: one descriptor and two local features, from rendered pairs of views."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from agcosplace_ros.network.architecture import Architecture
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.training.aerial.losses import compute_descriptor_loss, compute_local_loss
from agcosplace_ros.training.aerial.rendering.atlas import ImageAtlas
from agcosplace_ros.training.aerial.rendering.pairs import PairBatch, find_same_ground, render_pairs
from agcosplace_ros.training.aerial.scenes import Scene, compute_digest
from agcosplace_ros.training.recipe import Recipe
from agcosplace_ros.training.settings import Schedule

AERIAL_ARCHITECTURE = Architecture(local_features=True, image_px=176, keep_aspect=True)
STEM_LAYER_COUNT = 5
"""Up to layer1: ImageNet's edges and colours, which little data would only overfit."""
STEM_RATE_FACTOR, LOCAL_HEAD_RATE_FACTOR = 0.3, 3.0
"""Multiples of the learning rate. The local head has no ImageNet weights to protect (assumed)."""
WARM_UP_STEPS = 50
"""Protects the pretrained backbone while the new heads are random. The length is assumed."""
VALIDATION_BATCH_PAIRS = 32
MAX_VALIDATION_BATCH_COUNT = 15
"""Bounds the validation time."""
PIXELS_PER_VALIDATION_BATCH = VALIDATION_BATCH_PAIRS * 64 * 64
"""A small site holds few distinct views, and more pairs would only repeat them."""


class AerialRecipe(Recipe):
    saves_half_precision = True
    max_gradient_norm = 5.0

    def __init__(
        self,
        model: AGCosPlace,
        scenes: Sequence[Scene],
        validation_scenes: Sequence[Scene],
        schedule: Schedule,
        device: torch.device,
        train_stem: bool = False,
    ) -> None:
        super().__init__(model, 0 if train_stem else STEM_LAYER_COUNT)
        with device:
            self._atlas, self._validation_atlas = ImageAtlas(scenes), ImageAtlas(validation_scenes)
        pixel_count = sum(scene.valid.size for scene in validation_scenes)
        self._validation_batch_count = int(
            np.clip(pixel_count // PIXELS_PER_VALIDATION_BATCH, 1, MAX_VALIDATION_BATCH_COUNT)
        )
        self._learning_rate = schedule.learning_rate
        self._step_count = schedule.epochs * schedule.steps_per_epoch
        self.summary = (
            f"{_describe_scenes(scenes)}, and {_describe_scenes(validation_scenes)} held out"
        )
        self.data_digest = compute_digest([*scenes, *validation_scenes])

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Stored runs depend on the order of the groups, and have no group for a frozen stem."""
        parameters: dict[float, list[Tensor]] = {1.0: [], LOCAL_HEAD_RATE_FACTOR: []}
        stem = set(self.model.backbone[:STEM_LAYER_COUNT].parameters())
        for name, parameter in self.model.named_parameters():
            factor = LOCAL_HEAD_RATE_FACTOR if name.startswith("local") else 1.0
            if parameter.requires_grad:
                factor = STEM_RATE_FACTOR if parameter in stem else factor
                parameters.setdefault(factor, []).append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": group, "lr": factor * self._learning_rate}
            for factor, group in parameters.items()
        ]
        return torch.optim.AdamW(groups, weight_decay=0.05, fused=True)

    def compute_rate_factor(self, step: int) -> float:
        warm_up = min((step + 1) / WARM_UP_STEPS, 1)
        return warm_up * (1 + math.cos(math.pi * step / self._step_count)) / 2

    def load_batch(self, step: int, size: int, rng: Generator) -> int:
        """Return only `size`: `forward` renders on the device, after the loop has seeded torch."""
        return size

    def forward(self, pair_count: int) -> Tensor:
        batch = self.render_batch(pair_count)
        with self.make_autocast_context():
            outputs = self.model.compute_all_features(self.normalize_images(batch))
        layout, aligned = self.model.architecture.feature_layout, slice(batch.aligned_count)
        descriptors, coarse, fine = (output.chunk(2) for output in outputs)
        targets = batch.cells_in_tile
        return (
            compute_descriptor_loss(
                descriptors[0], descriptors[1], find_same_ground(batch.footprints)
            )
            + compute_local_loss(coarse[0], coarse[1], targets, batch.rotations_rad, layout)
            + compute_local_loss(fine[0][aligned], fine[1][aligned], targets[aligned], None, layout)
        )

    def validate(self) -> dict[str, float]:
        """Every call renders the same pairs, and searches all of their tiles for each frame."""
        torch.manual_seed(0)
        batches = [
            self.render_batch(VALIDATION_BATCH_PAIRS, self._validation_atlas)
            for _ in range(self._validation_batch_count)
        ]
        with self.make_autocast_context():
            parts = [self.model(self.normalize_images(batch)).chunk(2) for batch in batches]
        tiles, frames = (torch.cat(side) for side in zip(*parts, strict=True))
        best = (frames @ tiles.T).argmax(dim=1)
        same_ground = find_same_ground(torch.cat([batch.footprints for batch in batches]))
        return {"R@1": 100 * float(same_ground.gather(1, best[:, None]).float().mean())}

    def render_batch(self, pair_count: int, atlas: ImageAtlas | None = None) -> PairBatch:
        architecture = self.model.architecture
        cell_px = architecture.feature_layout.cell_px
        with self.device:
            return render_pairs(atlas or self._atlas, pair_count, architecture.image_px, cell_px)

    def normalize_images(self, batch: PairBatch) -> Tensor:
        images = self.normalize(255 * batch.images.permute(0, 2, 3, 1))
        return images.contiguous(memory_format=torch.channels_last)


def _describe_scenes(scenes: Sequence[Scene]) -> str:
    return f"{len(scenes)} scenes of {sum(scene.area_m2 for scene in scenes) / 1e6:.2f} km2"
