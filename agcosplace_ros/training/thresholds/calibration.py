"""Measurement of a model's thresholds, which are then stored in its weights file."""

import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference.engines import get_thread_count
from agcosplace_ros.inference.metadata import (
    MatchThresholds,
    read_model_metadata,
    read_shipped_thresholds,
)
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.training.aerial.scenes import Scene
from agcosplace_ros.training.thresholds import imagery, tails
from agcosplace_ros.training.thresholds.searches import run_wrong_searches

MIN_REGION_COUNT, MIN_FRAME_COUNT = 4, 2000
"""A smaller sample lacks the look-alikes of other ground, so it may only raise the shipped model's
thresholds (assumed)."""


class TooLittleImageryError(InputError):
    pass


@dataclass(frozen=True)
class Calibration:
    thresholds: MatchThresholds
    scores: Array
    """(frames, searches): the best wrong scores."""
    view_counts: list[int]
    """The median of each kind of search."""
    has_floor: bool
    """Whether the shipped model's thresholds were the lower limit."""


def calibrate_thresholds(
    weights_path: Path, scenes: Sequence[Scene], frame_count: int, seed: int = 0
) -> Calibration:
    """Search a map of part of `scenes` for `frame_count` frames of the rest."""
    mapped, unmapped = imagery.split_scenes(scenes)
    if not (mapped and unmapped):
        raise TooLittleImageryError(
            f"{weights_path}: the imagery has no two parts that are apart, to calibrate thresholds "
            "on. Run `agcosplace thresholds` with imagery of more ground."
        )
    with tempfile.TemporaryDirectory() as directory:
        rasters, map_path = Path(directory, "rasters"), Path(directory, "map")
        rasters.mkdir()
        imagery.write_map_rasters(mapped, rasters)
        build_map([rasters], map_path, BuildOptions(model=weights_path))
        frames = list(imagery.render_frames(unmapped, frame_count, seed))
        scores, counts = np.moveaxis(_search_frames(map_path, frames), 2, 0)
    # The first search is at a predicted pose, whatever the localizer tried after it.
    view_counts = [1, *np.median(counts[:, 1:], axis=0).clip(2).astype(int).tolist()]
    fitted = tails.enforce_monotonicity(list(map(tails.fit_score_tail, scores.T, view_counts)))
    region_count = len({scene.region for scene in mapped})
    if has_floor := region_count < MIN_REGION_COUNT or frame_count < MIN_FRAME_COUNT:
        fitted = tails.raise_to_floor(fitted, read_shipped_thresholds())
    thresholds = replace(read_model_metadata(weights_path).thresholds, wrong_score_tails=fitted)
    return Calibration(thresholds, scores, view_counts, has_floor)


def _search_frames(map_path: Path, frames: Sequence[Array]) -> Array:
    worker_count = min(get_thread_count(Settings()), len(frames))
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        results = map_in_parallel(
            lambda index: pool.submit(run_wrong_searches, map_path, frames[index], index).result(),
            range(len(frames)),
            worker_count,
            "Searching wrong locations",
        )
        return np.array(list(results))
