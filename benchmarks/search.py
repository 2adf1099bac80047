"""Search in a very large map, beside exact search: python benchmarks/search.py MAP [VIEWS]

MAP is an orthophoto map. Its views are far fewer than a million, so descriptors are drawn to match
them: about each real one, with the spread between neighbouring tiles. A query is a drawn
descriptor moved by that same spread again, as a frame differs from its tile. The descriptors are
in memory here; benchmarks/region.py times a search that reads them from shards.
"""

import json
import sys
import time

import faiss
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.index import Index, compute_binary_codes, estimate_descriptor_centre
from agcosplace_ros.maps.store import Map

BATCH_SIZE = 50_000
QUERY_COUNT = 300


class DescriptorSampler:
    def __init__(self, site: Map) -> None:
        self._real = site.index.read_view_descriptors(site.ortho.view_ids)
        differences = np.diff(self._real, axis=0)
        covariance = np.cov(differences.T) + 1e-9 * np.eye(differences.shape[1])
        self._spread = np.linalg.cholesky(covariance).T.astype(np.float32)
        self._rng = np.random.default_rng(0)

    def perturb_descriptors(self, descriptors: Array) -> Array:
        moved = (
            descriptors + self._rng.standard_normal(descriptors.shape, np.float32) @ self._spread
        )
        return moved / np.linalg.norm(moved, axis=1, keepdims=True)

    def draw_descriptors(self, count: int) -> Array:
        return self.perturb_descriptors(self._rng.choice(self._real, count))


def main() -> None:
    sampler = DescriptorSampler(Map(sys.argv[1]))
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000
    drawn = np.empty((count, sampler.draw_descriptors(1).shape[1]), np.float32)
    batches = np.array_split(drawn, count // BATCH_SIZE + 1)
    for batch in batches:
        batch[:] = sampler.draw_descriptors(len(batch))
    centre = estimate_descriptor_centre(batches)
    codes = np.vstack([compute_binary_codes(batch, centre) for batch in batches])
    index = Index(np.arange(count), codes, drawn @ centre, centre, drawn.__getitem__)
    queries = sampler.perturb_descriptors(drawn[:: count // QUERY_COUNT][:QUERY_COUNT])
    best = faiss.knn(queries, drawn, 1)[1][:, 0]
    exact_ms, ours_ms, hit_count = [], [], 0
    for query_index, query in enumerate(queries):
        if query_index % 20 == 0:
            start_s = time.perf_counter()
            faiss.knn(query[None], drawn, 10)
            exact_ms.append(1000 * (time.perf_counter() - start_s))
        start_s = time.perf_counter()
        found = index.search(query, 10)
        ours_ms.append(1000 * (time.perf_counter() - start_s))
        hit_count += best[query_index] in dict(found)
    figures = {
        "views": count,
        "exact_ms": np.median(exact_ms),
        "ours_ms": np.median(ours_ms),
        "speed_up": np.median(exact_ms) / np.median(ours_ms),
        "best_in_top_10_percent": 100 * hit_count / QUERY_COUNT,
        "codes_mb": codes.nbytes / 1e6,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
