"""The `paper` preset: a CosFace classifier for each group of CosPlace classes."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torchvision import transforms

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.network.backbones import BACKBONES
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.sources.photos.reader import read_image
from agcosplace_ros.training.evaluation.photo_sets import (
    READ_SIDE_PX,
    PhotoSet,
    find_subdirectory,
    open_test_sets,
)
from agcosplace_ros.training.evaluation.recall import (
    compute_errors_m,
    compute_recalls,
    find_nearest_images,
)
from agcosplace_ros.training.paper.cosface import CosFace
from agcosplace_ros.training.paper.groups import Group, read_groups
from agcosplace_ros.training.prefetch import prefetch_items
from agcosplace_ros.training.recipe import Recipe
from agcosplace_ros.training.settings import PaperSettings

VALIDATION_BATCH_SIZE = 16
"""Half the training batch, so validation always fits in memory."""


@dataclass(frozen=True)
class PaperData:
    groups: list[Group]
    database: PhotoSet
    queries: PhotoSet


@dataclass(frozen=True)
class Batch:
    group: int
    pixels: Array
    labels: Array


@contextmanager
def open_paper_data(
    directory: Path, validation: Path | None, settings: PaperSettings
) -> Iterator[PaperData]:
    """`directory` contains train/ and val/, or the training images themselves."""
    groups = read_groups(find_subdirectory(directory, "train") or directory, settings)
    validation = validation or find_subdirectory(directory, "val")
    if validation is None:
        raise InputError(f"{directory}: has no val/ directory. Name one with --validation.")
    with open_test_sets(validation) as (database, queries):
        yield PaperData(groups, database, queries)


def build_augmentation(settings: PaperSettings) -> transforms.Compose:
    """Return the transform for one (3, H, W) image with values from 0 to 1."""
    jitter = settings.brightness, settings.contrast, settings.saturation, settings.hue
    areas = 1 - settings.random_resized_crop, 1
    return transforms.Compose(
        [
            transforms.ColorJitter(*jitter),
            transforms.RandomResizedCrop(settings.image_px, areas, antialias=True),
        ]
    )


class PaperRecipe(Recipe):
    def __init__(self, model: AGCosPlace, data: PaperData, settings: PaperSettings) -> None:
        super().__init__(model, BACKBONES[model.architecture.backbone].frozen_layers)
        self._data, self._settings = data, settings
        self._augment = build_augmentation(settings)
        width = model.architecture.descriptor_width
        self.classifiers = nn.ModuleList(CosFace(width, len(group)) for group in data.groups)
        self.has_unused_parameters = len(data.groups) > 1
        classes = [paths for group in data.groups for paths in group]
        self.summary = (
            f"{sum(map(len, classes))} images in {len(classes)} classes and {len(data.groups)} "
            f"groups, with {len(data.queries)} queries against {len(data.database)} to validate"
        )
        # Names only, so that a run can resume once a damaged image has been replaced.
        digest = hashlib.sha256()
        for paths in classes:
            digest.update(ascii([path.name for path in paths]).encode())
        digest.update(ascii([data.database.names, data.queries.names]).encode())
        self.data_digest = digest.hexdigest()

    def make_optimizer(self) -> torch.optim.Optimizer:
        network = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": network},
            {
                "params": self.classifiers.parameters(),
                "lr": self._settings.classifier_learning_rate,
            },
        ]
        return torch.optim.Adam(groups, self._settings.learning_rate)

    def load_batch(self, step: int, size: int, rng: Generator) -> Batch:
        """Classes are sampled uniformly, regardless of their image count."""
        group = step // self._settings.steps_per_epoch % len(self._data.groups)
        classes = self._data.groups[group]
        labels = rng.choice(len(classes), size, replace=size > len(classes))
        paths = [classes[label][rng.integers(len(classes[label]))] for label in labels]
        try:
            pixels = self._resize_and_stack([read_image(path, READ_SIDE_PX) for path in paths])
        except FrameError as error:
            raise InputError(f"{error} Then repeat this command to resume.") from error
        return Batch(group, pixels, labels)

    def forward(self, batch: Batch) -> Tensor:
        # On the device, where it costs little, and an image at a time, so that each differs.
        images = torch.from_numpy(batch.pixels).to(self.device).permute(0, 3, 1, 2) / 255
        augmented = torch.stack([self._augment(image) for image in images])
        descriptors = self._compute_descriptors(255 * augmented.permute(0, 2, 3, 1))
        labels = torch.from_numpy(batch.labels).to(self.device)
        return self.classifiers[batch.group](descriptors, labels)

    def validate(self) -> dict[str, float]:
        database, queries = self._data.database, self._data.queries
        results = find_nearest_images(
            self._describe_photo_set(database), self._describe_photo_set(queries)
        )
        return compute_recalls(compute_errors_m(results, database.positions_m, queries.positions_m))

    def _resize_and_stack(self, images: list[Array]) -> Array:
        side_px = self._settings.image_px
        return np.stack([resize_image(image, side_px, side_px) for image in images])

    def _compute_descriptors(self, pixels: Tensor) -> Tensor:
        with self.make_autocast_context():
            return self.model(self.normalize(pixels))

    def _describe_photo_set(self, photos: PhotoSet) -> Array:
        def load_pixels(start: int) -> Tensor:
            indices = range(len(photos))[start : start + VALIDATION_BATCH_SIZE]
            return torch.from_numpy(
                self._resize_and_stack([photos.load_image(index) for index in indices])
            )

        batches = prefetch_items(load_pixels, range(0, len(photos), VALIDATION_BATCH_SIZE))
        return np.vstack(
            [self._compute_descriptors(pixels.to(self.device)).cpu() for pixels in batches]
        )
