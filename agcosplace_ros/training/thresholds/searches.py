"""Searches for frames that are not in the map. Worker processes import this, so it has no torch."""

from functools import cache
from pathlib import Path

import numpy as np

from agcosplace_ros.core.geo import Array, make_enu_from_camera
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.localize.candidates import SearchRegion
from agcosplace_ros.localize.localizer import Localizer

FOCAL_RATIO = 1.1
"""The middle of the rendered range, as a multiple of the frame's side."""
REGION_SIGMA_M = 25.0
"""A track that has gone some seconds without a match."""
PREDICTED_SIGMA_M = 1.0


def run_wrong_searches(map_path: Path, image: Array, seed: int) -> list[tuple[float, int]]:
    """Return the best score and the view count of a predicted, a regional and a global search."""
    localizer, rng = _open_localizer(map_path), np.random.default_rng(seed)
    lens = Lens.from_focal_length(image.shape[1], image.shape[0], FOCAL_RATIO * image.shape[1])
    frame = localizer.preprocess(Frame(image, lens=lens))
    views, view = localizer.map.views, rng.integers(len(localizer.map))
    position_m = np.append(
        views.footprint_centre_m[view], FOCAL_RATIO * views.footprint_side_m[view]
    )
    nadir = make_enu_from_camera(rng.uniform(0, 360), -90, 0)
    searches: tuple[list[SearchRegion], ...] = (
        [SearchRegion(position_m, PREDICTED_SIGMA_M, nadir)],
        [SearchRegion(position_m, REGION_SIGMA_M)],
        [],
    )
    results = [localizer.match_frame(frame, regions) for regions in searches]
    return [(result.agreement, result.searched_view_count) for result in results]


@cache
def _open_localizer(map_path: Path) -> Localizer:
    """Int8 is the engine of most aircraft, and each worker has one core."""
    return Localizer.open(map_path, Settings(engine="onnx", threads=1))
