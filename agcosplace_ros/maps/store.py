"""A map directory, opened for reading."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from agcosplace_ros.core.errors import make_damaged_file_error
from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.maps.layer import Layer
from agcosplace_ros.maps.manifest import MANIFEST_FILE, Manifest
from agcosplace_ros.maps.ortho_layer import OrthoLayer
from agcosplace_ros.maps.photo_layer import PhotoLayer
from agcosplace_ros.maps.pyramid import assemble_window
from agcosplace_ros.maps.storage import codecs
from agcosplace_ros.maps.storage.blocks import Block, BlockReader
from agcosplace_ros.maps.storage.format_1 import Format1Storage
from agcosplace_ros.maps.storage.shards import ShardedStorage
from agcosplace_ros.maps.terrain import GridTerrain, Terrain

CACHED_TERRAIN_BLOCK_COUNT = 36
"""One largest window of `GridTerrain`."""


class Map:
    """Imagery and features load on demand. Damaged data raises `InputError` when it is read."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.manifest = manifest = Manifest.read(self.path)
        self.zone = Zone(manifest.zone_number, manifest.zone_northern)
        west, south, east, north = manifest.bounds_m
        self.bounds_m = west, south, east, north
        self.origin_utm_m = tuple(manifest.origin_utm_m)
        storage_class = Format1Storage if manifest.format_version == 1 else ShardedStorage
        self.storage: Format1Storage | ShardedStorage = storage_class(self.path, manifest)
        self.views, self.index = self.storage.views, self.storage.index
        self.photos = PhotoLayer(self.views, self._read_required_block)
        self.ortho = OrthoLayer(self.views, self.read_block, manifest)
        level_count = len(manifest.ground_levels_m)
        if self.ortho and not (manifest.matcher_file and self.views.level.max() < level_count):
            raise make_damaged_file_error(self.path / MANIFEST_FILE)
        self.layers: list[Layer] = [layer for layer in (self.ortho, self.photos) if layer]
        self.terrain = open_terrain_blocks(manifest, self.read_block)

    def __len__(self) -> int:
        return len(self.views)

    def get_verified_path(self, name: str) -> Path:
        """Return the path of the map's file `name`, after verifying its checksum."""
        return self.manifest.get_verified_path(self.path, name)

    def verify_checksums(self) -> None:
        """Read every file in full, and raise `InputError` for the first damaged one."""
        for name in self.manifest.checksums:
            self.get_verified_path(name)

    def contains(self, latitude: float, longitude: float) -> bool:
        """Return whether any layer covers this position."""
        try:
            point_m = np.array(self.zone.to_utm(latitude, longitude))
        except ValueError:
            return False
        return any(layer.contains_point(point_m) for layer in self.layers)

    def get_layer(self, view: int) -> Layer:
        return next(layer for layer in self.layers if view in layer)

    def get_view_name(self, view: int) -> str:
        return self.get_layer(view).get_view_name(view)

    def read_view_image(self, view: int) -> Array:
        return self.get_layer(view).read_view_image(view)

    def clear_cache(self) -> None:
        for layer in self.layers:
            layer.clear_cache()

    def read_block(self, key: str) -> Block | None:
        store = self.storage.find_store(key)
        return store.get(key) if store else None

    def _read_required_block(self, key: str) -> Block:
        if (block := self.read_block(key)) is None:
            raise make_damaged_file_error(self.path)
        return block


def open_terrain_blocks(manifest: Manifest, read_block: BlockReader) -> Terrain:
    @lru_cache(CACHED_TERRAIN_BLOCK_COUNT)
    def read_altitudes(column: int, row: int) -> Array | None:
        block = read_block(codecs.make_key(codecs.TERRAIN, column, row))
        return codecs.decode_terrain(block) if block else None

    def read_window(left: int, top: int, width: int, height: int) -> Array:
        window = np.full((height, width), np.nan, np.float32)
        return assemble_window(window, left, top, codecs.BLOCK_PX, read_altitudes)

    if not (pixel_m := manifest.terrain_pixel_m):
        return Terrain()
    return GridTerrain(
        read_window, pixel_m, manifest.terrain_median_m, manifest.terrain_source_pixel_m
    )
