"""Format 2: a map's blocks, views and descriptors, in one file for each square of ground."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from agcosplace_ros.core.errors import make_damaged_file_error
from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.index import Index, compute_binary_codes
from agcosplace_ros.maps.manifest import MANIFEST_FILE, Manifest, ShardRecord
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.blocks import (
    Block,
    BlockStore,
    compute_block_checksum,
    serialize_block,
)
from agcosplace_ros.maps.views import ViewTable

VIEWS_KEY, DESCRIPTORS = "views", "descriptors"
GROUP_SIZE = 16
"""Descriptors in one block: a search reads 8 kB for each entry of its shortlist, at most."""
CACHED_GROUP_COUNT = 2048
"""16 MB, which holds all the descriptors of a map of 30 square kilometres."""

Cell = tuple[int, int]
"""The east and north index of a shard's square."""


@dataclass(frozen=True)
class ShardLayout:
    """Which shard holds each block. A block belongs to the square that contains its centre."""

    side_m: float
    levels_m: Sequence[float]
    terrain_pixel_m: float | None
    photo_positions_m: Array

    def locate_block(self, key: str) -> Cell:
        kind, *words = key.split("/")
        indices = [int(word) for word in words]
        if len(indices) == 1:
            east_m, north_m = self.photo_positions_m[indices[0], :2].tolist()
        else:
            pixel_m = self.terrain_pixel_m if kind == codecs.TERRAIN else self.levels_m[indices[0]]
            block_m = codecs.BLOCK_PX * (pixel_m or 0)
            east_m, north_m = (indices[-2] + 0.5) * block_m, -(indices[-1] + 0.5) * block_m
        return int(east_m // self.side_m), int(north_m // self.side_m)


@dataclass(frozen=True)
class DescribedViews:
    views: ViewTable
    photo_ids: Array
    """A photo's view in the whole map, which never changes; -1 for a tile."""
    entry_counts: Array
    """The number of descriptors of each view."""
    descriptors: Array
    """In the order of the views."""


def make_shard_name(cell: Cell) -> str:
    return f"shard_{cell[0]}_{cell[1]}.sqlite"


def write_shard(
    directory: Path,
    cell: Cell,
    records: Iterable[tuple[str, bytes]],
    groups: Sequence[DescribedViews],
    descriptor_centre: Array,
) -> ShardRecord:
    """Write serialized blocks and views to a new file."""
    path, digest = directory / make_shard_name(cell), 0
    views_block, descriptor_blocks = _encode_views(groups, descriptor_centre)

    def digest_records() -> Iterator[tuple[str, bytes]]:
        nonlocal digest
        encoded = ((key, serialize_block(block)) for key, block in descriptor_blocks.items())
        for source in records, encoded:
            for key, data in source:
                digest = zlib.crc32(data, digest)
                yield key, data

    with closing(BlockStore(path, writable=True)) as store:
        store.write_bytes(digest_records())
        data = serialize_block(views_block | {"digest": np.array(digest)})
        store.write_bytes([(VIEWS_KEY, data)])
    return ShardRecord(cell, path.stat().st_size, compute_block_checksum(VIEWS_KEY, data))


def _encode_views(
    groups: Sequence[DescribedViews], descriptor_centre: Array
) -> tuple[Block, dict[str, Block]]:
    if not groups:
        return {}, {}
    descriptors = np.vstack([group.descriptors for group in groups]).astype(np.float32)
    scales = np.maximum(np.abs(descriptors).max(axis=1), 1e-9) / 127
    values = np.round(descriptors / scales[:, None]).astype(np.int8)
    views_block: dict[str, Array] = {
        **ViewTable.concatenate([group.views for group in groups]).to_block(),
        "photo_ids": np.concatenate([group.photo_ids for group in groups]).astype(np.int32),
        "entry_counts": np.concatenate([group.entry_counts for group in groups]).astype(np.uint8),
        "codes": compute_binary_codes(descriptors, descriptor_centre),
        "projections": descriptors @ descriptor_centre,
        "scales": scales.astype(np.float32),
    }
    starts = range(0, len(values), GROUP_SIZE)
    return views_block, {
        codecs.make_key(DESCRIPTORS, index): {"values": values[start : start + GROUP_SIZE]}
        for index, start in enumerate(starts)
    }


class ShardedStorage:
    """Views and binary codes are resident; everything else is read when it is needed.

    Every shard stays open, so a map that is replaced on disk goes on working as it was.
    """

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self._stores: dict[Cell, BlockStore] = {}
        self._descriptor_stores: list[BlockStore] = []
        for record in manifest.shards:
            self._stores[record.cell] = _open_shard(directory, manifest, record)
        try:
            self._load_views(np.array(manifest.descriptor_centre, np.float32))
        except (KeyError, ValueError, IndexError) as error:
            raise make_damaged_file_error(directory / MANIFEST_FILE) from error
        self._layout = ShardLayout(
            manifest.shard_side_m,
            manifest.ground_levels_m,
            manifest.terrain_pixel_m,
            self.views.position_m,
        )
        self._get_group = lru_cache(CACHED_GROUP_COUNT)(self._read_group)

    def find_store(self, key: str) -> BlockStore | None:
        try:
            return self._stores.get(self._layout.locate_block(key))
        except IndexError:  # A level that the map does not have.
            return None

    def list_keys(self, cells: Iterable[Cell] | None = None) -> list[str]:
        """Return the keys of the ground's blocks, in `cells` or in the whole map."""
        selected = self._stores.keys() if cells is None else self._stores.keys() & set(cells)
        keys = (key for cell in selected for key in self._stores[cell].list_keys())
        return [key for key in keys if not key.startswith((VIEWS_KEY, DESCRIPTORS))]

    def _read_columns(self) -> Block:
        """Concatenate the shards' view blocks in growing buffers, to hold only one copy."""
        buffers: dict[str, bytearray] = defaultdict(bytearray)
        entry_counts, last_block = [0], {}
        for store in self._stores.values():
            if "codes" in (block := store[VIEWS_KEY]):
                del block["digest"]
                for key, column in block.items():
                    buffers[key] += column.tobytes()
                self._descriptor_stores.append(store)
                entry_counts.append(len(block["codes"]))
                last_block = block
        self._entry_offsets = np.cumsum(entry_counts)
        return {
            key: np.frombuffer(buffers[key], column.dtype).reshape(-1, *column.shape[1:])
            for key, column in last_block.items()
        }

    def _load_views(self, centre: Array) -> None:
        columns = self._read_columns()
        is_tile = columns["photo_ids"] < 0
        tile_ids = np.cumsum(is_tile) - 1 + np.count_nonzero(~is_tile)
        view_ids = np.where(is_tile, tile_ids, columns["photo_ids"]).astype(np.int32)
        if not (np.bincount(view_ids, minlength=len(view_ids)) == 1).all():
            raise ValueError("the photo ids are not consecutive")
        self.views = ViewTable.from_block(columns)
        if (np.diff(view_ids) < 0).any():
            order = np.argsort(view_ids, kind="stable")
            for column in self.views.to_block().values():
                column[:] = column[order]
        self._scales = columns["scales"]
        entry_views = np.repeat(view_ids, columns["entry_counts"])
        self.index = Index(
            entry_views, columns["codes"], columns["projections"], centre, self._read_descriptors
        )

    def _read_descriptors(self, entries: Array) -> Array:
        shards = np.searchsorted(self._entry_offsets, entries, side="right") - 1
        groups, rows = np.divmod(entries - self._entry_offsets[shards], GROUP_SIZE)
        addresses = zip(shards.tolist(), groups.tolist(), rows.tolist(), strict=True)
        values = np.array([self._get_group(shard, group)[row] for shard, group, row in addresses])
        return values * self._scales[entries, None]

    def _read_group(self, shard: int, group: int) -> Array:
        return self._descriptor_stores[shard][codecs.make_key(DESCRIPTORS, group)]["values"]


def _open_shard(directory: Path, manifest: Manifest, record: ShardRecord) -> BlockStore:
    """A truncated shard, or one from another version of the map, is refused at once."""
    store = BlockStore(path := manifest.get_member_path(directory, make_shard_name(record.cell)))
    checksum = compute_block_checksum(VIEWS_KEY, store.read_bytes(VIEWS_KEY) or b"")
    if (path.stat().st_size, checksum) != (record.byte_count, record.views_checksum):
        raise make_damaged_file_error(path)
    return store
