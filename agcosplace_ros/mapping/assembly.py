"""Writing the shards and the manifest, from a build's new blocks and the map that it extends."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from agcosplace_ros.core.errors import make_damaged_file_error
from agcosplace_ros.core.geo import Array
from agcosplace_ros.mapping.staging import link_or_copy
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.index import estimate_descriptor_centre
from agcosplace_ros.maps.manifest import (
    FORMAT_VERSION,
    Manifest,
    ShardRecord,
    compute_file_checksum,
)
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.shards import (
    Cell,
    DescribedViews,
    ShardLayout,
    make_shard_name,
    write_shard,
)
from agcosplace_ros.maps.store import Map
from agcosplace_ros.maps.views import NO_LEVEL, ViewTable

MIN_SHARD_SIDE_M = 4096.0
"""About 100 MB of the finest common imagery, which bounds what one addition rewrites."""
MAX_SHARD_COUNT = 200
"""An open map keeps each shard open, and a process may usually open 1,024 files."""


@dataclass(frozen=True)
class ViewSource:
    """Views, whose descriptors are read only while a shard that has some of them is written."""

    views: ViewTable
    photo_ids: Array
    read_descriptors: Callable[[Array], tuple[Array, Array]]
    """From rows of `views` to the number of descriptors of each, and those descriptors."""

    def describe_rows(self, rows: Array) -> DescribedViews:
        views = self.views.select_rows(rows)
        return DescribedViews(views, self.photo_ids[rows], *self.read_descriptors(rows))


def write_map(
    directory: Path, manifest: Manifest, workspace: Workspace, sources: Sequence[ViewSource]
) -> None:
    """Shards of the base map that nothing changes are linked, and not written again."""
    base = workspace.base
    new_keys = {key for key in workspace.store.list_keys() if key.split("/")[0] in codecs.KINDS}
    layout = _select_layout(manifest, base, sources, new_keys)
    keys_by_cell, records = _assign_keys(layout, base, new_keys)
    checksums = {}
    for name in (make_shard_name(record.cell) for record in records):
        assert base
        link_or_copy(base.path / name, directory / name)
        checksums[name] = manifest.checksums[name]
    batches = (source.read_descriptors(np.arange(len(source.views)))[1] for source in sources)
    centre = base.index.centre if base else estimate_descriptor_centre(batches)
    new_views = _assign_views(layout, sources)
    old_views = _assign_views(layout, [_make_base_source(base)] if base else [])
    cells = {*keys_by_cell, *new_views, *old_views} - {record.cell for record in records}
    for cell in tqdm(sorted(cells), "shards", leave=False, disable=None):
        kept = [(s, _drop_replaced_views(base, r, new_keys)) for s, r in old_views[cell] if base]
        groups = [
            source.describe_rows(rows) for source, rows in kept + new_views[cell] if len(rows)
        ]
        blocks = _read_records(workspace, sorted(keys_by_cell[cell]))
        records.append(write_shard(directory, cell, blocks, groups, centre))
    for path in directory.iterdir():
        if path.name not in checksums:
            checksums[path.name] = compute_file_checksum(path)
    replace(
        manifest,
        descriptor_centre=[round(value, 5) for value in centre.tolist()],
        shard_side_m=layout.side_m,
        shards=sorted(records),
        checksums=dict(sorted(checksums.items())),
        format_version=FORMAT_VERSION,
    ).write(directory)


def _assign_keys(
    layout: ShardLayout, base: Map | None, new_keys: set[str]
) -> tuple[dict[Cell, set[str]], list[ShardRecord]]:
    """Return the keys of each shard to write, and the base map's shards that stay as they are."""
    keys_by_cell = defaultdict(set)
    for key in new_keys:
        keys_by_cell[layout.locate_block(key)].add(key)
    if base is None:
        return keys_by_cell, []
    is_same_layout = base.manifest.shard_side_m == layout.side_m
    for key in base.storage.list_keys(list(keys_by_cell) if is_same_layout else None):
        keys_by_cell[layout.locate_block(key)].add(key)
    records = base.manifest.shards if is_same_layout else []
    return keys_by_cell, [record for record in records if record.cell not in keys_by_cell]


def _select_layout(
    manifest: Manifest, base: Map | None, sources: Sequence[ViewSource], new_keys: set[str]
) -> ShardLayout:
    """Shards double in size until there are few enough."""
    tables = ([base.views] if base else []) + [source.views for source in sources]
    photos_m = np.vstack([table.position_m[table.level == NO_LEVEL] for table in tables])
    side_m = max(manifest.shard_side_m, MIN_SHARD_SIDE_M)
    layout = ShardLayout(side_m, manifest.ground_levels_m, manifest.terrain_pixel_m, photos_m)
    old_keys = base.storage.list_keys() if base and not base.manifest.shards else []
    cells = {layout.locate_block(key) for keys in (new_keys, old_keys) for key in keys}
    cells |= {record.cell for record in manifest.shards}
    while len(cells) > MAX_SHARD_COUNT:
        layout = replace(layout, side_m=2 * layout.side_m)
        cells = {(east // 2, north // 2) for east, north in cells}
    return layout


def _assign_views(
    layout: ShardLayout, sources: Sequence[ViewSource]
) -> dict[Cell, list[tuple[ViewSource, Array]]]:
    """Return the rows of each source that go to each shard: that of the view's block."""
    assignment = defaultdict(list)
    for source in sources:
        views = source.views
        blocks_m, blocks = _locate_view_blocks(views, layout.levels_m)
        is_photo = views.level[:, None] == NO_LEVEL
        points_m = np.where(is_photo, views.position_m[:, :2], (blocks + 0.5) * blocks_m * (1, -1))
        cells = (points_m // layout.side_m) @ (1, 1j)
        for cell in np.unique(cells):
            assignment[int(cell.real), int(cell.imag)].append(
                (source, np.flatnonzero(cells == cell))
            )
    return assignment


def _locate_view_blocks(views: ViewTable, levels_m: Sequence[float]) -> tuple[Array, Array]:
    """Return the (N, 1) side and the (N, 2) column and row of the block at each tile's centre."""
    blocks_m = codecs.BLOCK_PX * np.array([*levels_m, 1.0])[views.level, None]
    return blocks_m, (views.footprint_centre_m * (1, -1) // blocks_m).astype(int)


def _drop_replaced_views(base: Map, rows: Array, new_keys: set[str]) -> Array:
    """A block with new features has new views too."""
    views = base.views.select_rows(rows)
    blocks = _locate_view_blocks(views, base.ortho.levels_m)[1]
    addresses = np.column_stack([views.level, blocks]).tolist()
    return rows[[codecs.make_key(codecs.FEATURES, *a) not in new_keys for a in addresses]]


def _make_base_source(base: Map) -> ViewSource:
    def read_descriptors(views: Array) -> tuple[Array, Array]:
        return base.index.entry_counts[views], base.index.read_view_descriptors(views)

    photo_ids = np.where(base.views.level == NO_LEVEL, np.arange(len(base)), -1)
    return ViewSource(base.views, photo_ids, read_descriptors)


def _read_records(workspace: Workspace, keys: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    for key in keys:
        store = workspace.store
        if workspace.base and key not in store:
            store = workspace.base.storage.find_store(key) or store
        if (data := store.read_bytes(key)) is None:
            raise make_damaged_file_error(store.path)
        yield key, data
