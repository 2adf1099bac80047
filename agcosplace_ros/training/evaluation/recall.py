"""Recall@N (equations 12 to 17 of the paper)."""

import faiss
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.index import compute_view_ranks

# The ranks and the distance threshold of the paper's evaluation.
RANKS = (1, 5, 10, 20)
THRESHOLD_M = 25.0


def find_nearest_images(database: Array, queries: Array) -> Array:
    """Return (queries, 20) image indices by exact L2 distance; -1 where the database has fewer.

    `database` is (images, width), or (augmentations, images, width) to rank by the nearest one.
    """
    images, width = database.shape[-2:]
    entries = database.reshape(-1, width)
    results = np.full((len(queries), max(RANKS)), -1)
    neighbours = faiss.knn(queries, entries, max(RANKS) * len(entries) // images)[1]
    for result, row in zip(results, neighbours, strict=True):
        distinct = list(compute_view_ranks(row, images))[: max(RANKS)]
        result[: len(distinct)] = distinct
    return results


def compute_errors_m(results: Array, database_m: Array, queries_m: Array) -> Array:
    """Return the distance of each result from its query; infinite for a missing result."""
    distances_m = np.linalg.norm(database_m[results] - queries_m[:, None], axis=2)
    return np.where(results >= 0, distances_m, np.inf)


def compute_recalls(result_errors_m: Array, threshold_m: float = THRESHOLD_M) -> dict[str, float]:
    """Return recalls in percent. A query with no image within `threshold_m` counts as a miss."""
    correct = result_errors_m <= threshold_m
    return {f"R@{rank}": 100 * float(correct[:, :rank].any(axis=1).mean()) for rank in RANKS}
