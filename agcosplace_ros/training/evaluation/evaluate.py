"""Recall of a model on a test directory, using the same inference engine as a map."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import rotate_image
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import Frame
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference.augmentation import describe_photos
from agcosplace_ros.inference.engines import get_thread_count
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping.build import BuildOptions, build_map
from agcosplace_ros.mapping.models import open_descriptor
from agcosplace_ros.network.archives import is_executable_model
from agcosplace_ros.sources.rasters.discovery import find_imagery
from agcosplace_ros.training.evaluation.photo_sets import (
    PhotoSet,
    find_layout,
    open_geotagged_photos,
    open_test_sets,
)
from agcosplace_ros.training.evaluation.recall import (
    RANKS,
    compute_errors_m,
    compute_recalls,
    find_nearest_images,
)

CALIBRATION_IMAGES = 16
"""Images that calibrate int8 quantization. The count is assumed."""
BATCH_SIZE = 8
"""Bounds the memory of decoded photos in the prefetch queue."""
THUMBNAIL_SIDE_PX = 480
"""About twice the side of a cell in the result strip."""


@dataclass(frozen=True)
class Database:
    engine_name: str
    positions_m: Array
    load_image: Callable[[int], Array]
    search: Callable[[Iterable[list[Array]]], Array]
    """Maps batches of queries to (queries, 20) view ids, best first, with -1 for none."""


@dataclass(frozen=True)
class Evaluation:
    database: Database
    queries: PhotoSet
    angles_deg: Sequence[float]
    results: Array
    """(queries, angles, 20)."""
    errors_m: Array
    """The same shape."""

    def summarize(self, threshold_m: float) -> dict[str, Any]:
        nearest_m, _ = KDTree(self.database.positions_m).query(self.queries.positions_m)
        summary = {
            "engine": self.database.engine_name,
            "database": len(self.database.positions_m),
            "queries": len(self.queries),
            "threshold_m": threshold_m,
            "reachable": 100 * float(np.mean(nearest_m <= threshold_m)),
            "recall": compute_recalls(self.errors_m[:, 0], threshold_m),
        }
        if len(self.angles_deg) == 1:
            return summary
        return summary | {
            "recall_over_rotations": compute_recalls(np.concatenate(self.errors_m), threshold_m),
            "recall_by_rotation_deg": {
                f"{angle_deg:g}": compute_recalls(self.errors_m[:, index], threshold_m)
                for index, angle_deg in enumerate(self.angles_deg)
            },
        }


@contextmanager
def evaluate(
    directory: Path,
    model: Path | None,
    settings: Settings,
    rotations: int = 1,
    mirror_corners: bool = False,
) -> Iterator[Evaluation]:
    """The images of the result can be loaded only inside the context."""
    angles_deg = [360 * index / rotations for index in range(rotations)]
    with _open_database_and_queries(directory, model, settings) as (database, queries):

        def load_rotated_images(index: int) -> list[Array]:
            image = queries.load_image(index)
            return [rotate_image(image, angle_deg, mirror_corners) for angle_deg in angles_deg]

        batches = map_in_parallel(
            load_rotated_images, range(len(queries)), get_thread_count(settings), "queries"
        )
        results = database.search(batches)
        errors = compute_errors_m(
            results, database.positions_m, queries.positions_m.repeat(rotations, 0)
        )
        shape = len(queries), rotations, -1
        yield Evaluation(
            database, queries, angles_deg, results.reshape(shape), errors.reshape(shape)
        )


@contextmanager
def _open_database_and_queries(
    directory: Path, model: Path | None, settings: Settings
) -> Iterator[tuple[Database, PhotoSet]]:
    database_directory, queries_directory = find_layout(directory)
    if not find_imagery([database_directory]).rasters:
        with open_test_sets(directory) as (photos, queries):
            yield _build_photo_database(photos, model, settings), queries
        return
    with tempfile.TemporaryDirectory() as scratch_directory:
        localizer = _build_tile_localizer(
            database_directory, Path(scratch_directory, "map"), model, settings
        )
        with open_geotagged_photos(queries_directory, localizer.map.zone) as queries:
            yield _make_tile_database(localizer), queries


def _build_photo_database(photos: PhotoSet, model: Path | None, settings: Settings) -> Database:
    def load_calibration_images() -> list[Array]:
        indices = np.linspace(0, len(photos) - 1, CALIBRATION_IMAGES).astype(int)
        return [photos.load_image(index) for index in np.unique(indices)]

    def load_batch(start: int) -> list[Array]:
        return [
            photos.load_image(index) for index in range(len(photos))[start : start + BATCH_SIZE]
        ]

    descriptor = open_descriptor(model, load_calibration_images, settings)
    starts = range(0, len(photos), BATCH_SIZE)
    batches = map_in_parallel(load_batch, starts, get_thread_count(settings), "database")
    database_descriptors = np.hstack([describe_photos(descriptor, batch) for batch in batches])
    return Database(
        descriptor.engine.name,
        photos.positions_m,
        lambda view: photos.load_image(view, THUMBNAIL_SIDE_PX),
        lambda queries: find_nearest_images(
            database_descriptors, np.vstack([descriptor.describe_images(q) for q in queries])
        ),
    )


def _build_tile_localizer(
    source: Path, path: Path, model: Path | None, settings: Settings
) -> Localizer:
    """Build a map at `path`, since an orthophoto has no views until it is tiled."""
    build_map([source], path, BuildOptions(model=model, geotags_only=True, settings=settings))
    script = str(model) if model and is_executable_model(model) else ""
    return Localizer.open(path, replace(settings, top_k=max(RANKS), model=script))


def _make_tile_database(localizer: Localizer) -> Database:
    def retrieve_views(image: Array) -> list[int]:
        view_ids = [c.view for c in localizer.process(Frame(image), retrieval_only=True).candidates]
        return view_ids + [-1] * (max(RANKS) - len(view_ids))

    return Database(
        localizer.engine_name,
        localizer.map.views.position_m[:, :2],
        localizer.map.read_view_image,
        lambda queries: np.array([retrieve_views(image) for batch in queries for image in batch]),
    )
