"""Format 1: one file of blocks, one of views, and a faiss index."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import safetensors.numpy

from agcosplace_ros.core.errors import make_damaged_file_error
from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.index import Index, compute_binary_codes, estimate_descriptor_centre
from agcosplace_ros.maps.manifest import Manifest
from agcosplace_ros.maps.storage.blocks import BlockStore
from agcosplace_ros.maps.storage.shards import Cell
from agcosplace_ros.maps.views import ViewTable

BLOCKS_FILE, INDEX_FILE, VIEWS_FILE = "blocks.sqlite", "index.faiss", "views.safetensors"
BATCH_SIZE = 8192
"""Descriptors decoded at once: 16 MB."""


class Format1Storage:
    """The interface of `ShardedStorage`, over a map that is one shard."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        try:
            path = manifest.get_verified_path(directory, VIEWS_FILE)
            self.views = ViewTable.from_block(safetensors.numpy.load_file(path))
            path = manifest.get_verified_path(directory, INDEX_FILE)
            self.index = self._load_index(path)
        except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise make_damaged_file_error(path) from error
        self._store = BlockStore(manifest.get_member_path(directory, BLOCKS_FILE))

    def find_store(self, key: str) -> BlockStore | None:
        return self._store

    def list_keys(self, cells: Iterable[Cell] | None = None) -> list[str]:
        return [key for key in self._store.list_keys() if not key.startswith("stored/")]

    def _load_index(self, path: Path) -> Index:
        with path.open("rb") as file:
            reader = faiss.PyCallbackIOReader(file.read)  # type: ignore[attr-defined]
            # With this flag, and no path to resolve, an index that names another file is refused.
            self._faiss_index: Any = faiss.read_index(reader, faiss.IO_FLAG_ONDISK_SAME_DIR)
        self._vectors, self._projection = self._faiss_index, None
        if isinstance(self._faiss_index, faiss.IndexPreTransform):
            pca: Any = faiss.downcast_VectorTransform(self._faiss_index.chain.at(0))
            axes = faiss.vector_to_array(pca.A).reshape(pca.d_out, pca.d_in)
            self._vectors = self._faiss_index.index
            self._projection = axes, faiss.vector_to_array(pca.mean)
        if lists := faiss.try_extract_index_ivf(self._vectors):
            lists.make_direct_map()
        # The file has one entry for each view, then a second for the first views, the photos.
        entry_views = np.arange(self._vectors.ntotal) % len(self.views)
        self._ids = np.argsort(entry_views, kind="stable")
        batches = np.array_split(np.arange(len(entry_views)), len(entry_views) // BATCH_SIZE + 1)
        sample = self._read_descriptors(np.arange(0, len(entry_views), len(batches)))
        centre = estimate_descriptor_centre([sample])
        codes, projections = [], []
        for descriptors in map(self._read_descriptors, batches):
            codes.append(compute_binary_codes(descriptors, centre))
            projections.append(descriptors @ centre)
        sketches = np.vstack(codes), np.concatenate(projections)
        return Index(entry_views[self._ids], *sketches, centre, self._read_descriptors)

    def _read_descriptors(self, entries: Array) -> Array:
        vectors = self._vectors.reconstruct_batch(self._ids[entries])
        return vectors @ self._projection[0] + self._projection[1] if self._projection else vectors
