"""Reconstruction from several seed pairs, until a submap passes validation.

Two views of flat ground have two solutions, and the wrong one grows into a consistent, wrong
model. Which is found depends on the seed pair, so an uncertain submap is retried from others.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.mapping.photos.georeference import (
    InvalidSubmapError,
    Submap,
    georeference_submap,
)
from agcosplace_ros.mapping.photos.reconstruct import (
    MIN_SUBMAP_PHOTOS,
    match_pairs,
    reconstruct_submap,
)
from agcosplace_ros.mapping.photos.survey_images import SurveyImages

MIN_SEED_MATCHES = 50
"""The mapper's `init_min_num_inliers`."""
GOOD_BASELINE_M = 25.0
"""Gives about 14 degrees of parallax from 100 m; a longer baseline only loses matches."""
MAX_SEEDS = 24
MAX_ATTEMPTS = 6
"""These two bound the time spent on a survey that cannot be reconstructed."""
ACCEPTED_SCATTER_M = 3.5
"""Just above `TYPICAL_GEOTAG_SIGMA_M`: a wrong solution does not fit its geotags so well."""
SCATTER_TOLERANCE = 0.1
"""Assumed relative difference within which two reconstructions are the same solution."""

log = logging.getLogger(__name__)


def reconstruct_valid_submaps(images: SurveyImages, members: Sequence[int]) -> Iterator[Submap]:
    """Yield valid submaps that share no photo."""
    pairs = match_pairs(images, members)
    while submap := _reconstruct_best_submap(images, pairs):
        yield submap
        registered = {photo.image_index for photo in submap.photos}
        pairs = {pair: matches for pair, matches in pairs.items() if registered.isdisjoint(pair)}


def _reconstruct_best_submap(
    images: SurveyImages, pairs: dict[tuple[int, int], Array]
) -> Submap | None:
    submaps: list[Submap] = []
    failures: list[str] = []
    for seed in _select_seed_pairs(images, pairs):
        photos = reconstruct_submap(images, pairs, seed)
        if len(photos) < MIN_SUBMAP_PHOTOS:
            continue
        try:
            submap = georeference_submap(photos, images)
        except InvalidSubmapError as error:
            failures.append(f"Discarded a reconstruction of {len(photos)} photos: {error}.")
        else:
            # Poor geotags scatter equally about every true reconstruction.
            repeated = any(
                abs(submap.scatter_m / p.scatter_m - 1) < SCATTER_TOLERANCE for p in submaps
            )
            submaps.append(submap)
            if submap.scatter_m < ACCEPTED_SCATTER_M or repeated:
                break
        if len(submaps) + len(failures) >= MAX_ATTEMPTS:
            break
    if failures and not submaps:
        log.info(failures[0])
    return max(submaps, key=lambda submap: len(submap.photos) / submap.scatter_m, default=None)


def _select_seed_pairs(
    images: SurveyImages, pairs: dict[tuple[int, int], Array]
) -> list[tuple[int, int]]:
    """Return disjoint pairs with many matches and a long baseline, best first."""

    def score_pair(pair: tuple[int, int]) -> float:
        baseline_m = np.linalg.norm(images.positions_m[pair[0]] - images.positions_m[pair[1]])
        return len(pairs[pair]) ** 0.5 * min(float(baseline_m), GOOD_BASELINE_M)

    seeds: list[tuple[int, int]] = []
    for pair in sorted(pairs, key=score_pair, reverse=True):
        if len(pairs[pair]) >= MIN_SEED_MATCHES and not any(set(pair) & set(s) for s in seeds):
            seeds.append(pair)
        if len(seeds) == MAX_SEEDS:
            break
    return seeds
