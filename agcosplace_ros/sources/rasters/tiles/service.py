"""Imagery from a tile service: choice of the zoom level, download and holes."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, compute_distance_m
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import Skipped
from agcosplace_ros.sources.rasters import http
from agcosplace_ros.sources.rasters.tiles.protocols import Endpoint, connect_endpoint
from agcosplace_ros.sources.rasters.tiles.tile_source import (
    PIXEL_TOLERANCE,
    Tile,
    TileMatrix,
    TileSource,
    decode_tile,
    find_seam_direction,
    is_blank_tile,
    sample_evenly,
)

DEFAULT_PIXEL_M = 0.3
"""The resolution of the best satellite imagery."""
MAX_TILE_COUNT = 250_000
"""About 1,500 km2 at 0.3 m. A larger request is assumed to be a mistake in the area."""
CONNECTION_COUNT = 4
"""Fewer than the six that a web browser opens to one host."""
PROBE_COUNT = 5
PROBED_LEVEL_COUNT = 5
"""Coarser levels than these have over 16 times the requested pixel, and are of no use."""
MIN_PLACEHOLDER_COUNT = 3
"""Real imagery never repeats byte for byte. A "no data" notice does, and would cause aliasing."""


class TileService(TileSource):
    def __init__(
        self, endpoint: Endpoint, matrix: TileMatrix, tiles: Sequence[Tile], known_tile: Tile
    ) -> None:
        """`known_tile` is one that the server has."""
        super().__init__(endpoint.name, matrix, tiles)
        self._endpoint, self._known_tile = endpoint, known_tile
        known_data = _fetch_tile(endpoint, matrix, known_tile) or b""
        self.fingerprint = ascii([matrix, sorted(tiles), hashlib.sha256(known_data).hexdigest()])

    def load_tile(self, tile: Tile) -> Array | None:
        data = self._fetch_or_skip(tile)
        return decode_tile(data) if data else None

    def download(self) -> list[Skipped]:
        def compute_digest(tile: Tile) -> bytes | None:
            data = self._fetch_or_skip(tile)
            return hashlib.sha256(data).digest() if data else None

        http.prune_cache()
        tiles = sorted(self.tiles)
        digests = list(map_in_parallel(compute_digest, tiles, CONNECTION_COUNT, "tiles"))
        counts = Counter(digests)
        holes = [
            tile
            for tile, digest in zip(tiles, digests, strict=True)
            if digest is None or counts[digest] >= MIN_PLACEHOLDER_COUNT
        ]
        if not holes:
            return []
        self.tiles -= set(holes)
        self.fingerprint += ascii(holes)
        centre_px = (np.array(holes[:1]) + 0.5) * self.matrix.size_px
        longitude, latitude = self.georeference.to_lonlat(centre_px)[0]
        reason = (
            f"{len(holes)} of {len(tiles)} tiles are missing, blank or placeholders, the first at "
            f"{latitude:.5f}, {longitude:.5f}; the map has holes there"
        )
        return [Skipped(self.name, reason)]

    def _fetch_or_skip(self, tile: Tile) -> bytes | None:
        try:
            return _fetch_tile(self._endpoint, self.matrix, tile)
        except http.FetchError as error:
            if error.status == 429:
                raise
            # The tile is a hole only if the service still works. Otherwise this raises.
            _download_tile(self._endpoint, self.matrix, self._known_tile)
            return None


def open_service(url: str, area: BaseGeometry | None, pixel_m: float | None) -> TileService:
    """Open the level nearest `pixel_m` that has the most imagery in `area`."""
    name = http.describe_source(url)
    if area is None:
        raise InputError(f"{name}: a service has no bounds. Add --route or --area.")
    endpoint = connect_endpoint(url)
    best: tuple[float, TileMatrix, list[Tile], dict[Tile, Array]] | None = None
    errors: list[http.FetchError] = []
    for matrix in _select_levels(endpoint.matrices, area, pixel_m or DEFAULT_PIXEL_M):
        tiles = _list_tiles(name, matrix, area)
        probes = sample_evenly(tiles, PROBE_COUNT)
        images = _probe_tiles(endpoint, matrix, probes, errors)
        fraction = len(images) / max(len(probes), 1)
        if images and (best is None or fraction > best[0] + 0.25):
            best = fraction, matrix, tiles, images
        if best and best[0] >= 0.75:
            break
    if best is None:
        if errors:
            raise errors[0]
        raise InputError(
            f"{name}: has no imagery in the area. Check the URL, its layer, and whether it counts "
            "rows from the south, which is written {-y}."
        )
    _, matrix, tiles, images = best
    _check_row_order(endpoint, matrix, images)
    known_tile, pixels = next(iter(images.items()))
    return TileService(endpoint, replace(matrix, size_px=pixels.shape[1::-1]), tiles, known_tile)


def _select_levels(
    matrices: Sequence[TileMatrix], area: BaseGeometry, pixel_m: float
) -> list[TileMatrix]:
    """Return the coarsest level that resolves `pixel_m`, then the next coarser ones."""

    def measure_pixel_m(matrix: TileMatrix) -> float:
        georeference = matrix.make_georeference()
        pixel = georeference.to_pixels(shapely.get_coordinates(area.centroid), np.zeros(2))
        return compute_distance_m(*georeference.to_lonlat(pixel + [[0, 0], [0, 1]])[:, ::-1])

    ordered = sorted(matrices, key=lambda matrix: matrix.span[1] / matrix.size_px[1])
    fine_count = sum(measure_pixel_m(matrix) <= PIXEL_TOLERANCE * pixel_m for matrix in ordered)
    return ordered[max(fine_count - 1, 0) :][:PROBED_LEVEL_COUNT]


def _list_tiles(name: str, matrix: TileMatrix, area: BaseGeometry) -> list[Tile]:
    region = matrix.project_area(area)
    if not region.area + region.length / 2 <= MAX_TILE_COUNT:
        raise InputError(
            f"{name}: the area needs over {MAX_TILE_COUNT:,} tiles, which is the limit. Reduce "
            "it, or raise the lower of --heights."
        )
    region = region.buffer(0)
    left, top, right, bottom = region.bounds
    tiles: set[Tile] = set()
    for row in range(math.floor(top), math.ceil(bottom)):
        for part in shapely.get_parts(region & shapely.box(left, row, right, row + 1)):
            if part.area:
                columns = range(math.floor(part.bounds[0]), math.ceil(part.bounds[2]))
                tiles.update((column, row) for column in columns)
    return sorted(tiles)


def _probe_tiles(
    endpoint: Endpoint, matrix: TileMatrix, probes: Sequence[Tile], errors: list[http.FetchError]
) -> dict[Tile, Array]:
    """Return the images of those `probes` that exist and are not placeholders."""
    responses = {}
    for tile in probes:
        try:
            responses[tile] = _fetch_tile(endpoint, matrix, tile)
        except http.FetchError as error:
            # Servers answer a level or tile that they lack with almost any status.
            if error.status in (0, 401, 429, 502, 503, 504):
                raise
            errors.append(error)
    counts = Counter(responses.values())
    images = {
        tile: decode_tile(data) for tile, data in responses.items() if data and counts[data] == 1
    }
    return {tile: pixels for tile, pixels in images.items() if pixels is not None}


def _check_row_order(endpoint: Endpoint, matrix: TileMatrix, images: dict[Tile, Array]) -> None:
    """A worldwide service answers a template with the wrong row order too."""
    below = _probe_tiles(endpoint, matrix, [(x, y + 1) for x, y in images], [])
    pairs = [(images[x, y - 1], pixels) for (x, y), pixels in below.items()]
    if (direction := find_seam_direction(pairs)) in ("above", "right"):
        remedy = "Exchange {y} and {-y}" if direction == "above" else "Exchange {x} and {y}"
        raise InputError(
            f"{endpoint.name}: its tiles do not join in the order that the URL gives, so they show "
            f"another part of the world. {remedy} in the URL."
        )


def _fetch_tile(endpoint: Endpoint, matrix: TileMatrix, tile: Tile) -> bytes | None:
    key = endpoint.make_url(matrix, tile)
    if (data := http.read_cache(key)) is None and (data := _download_tile(endpoint, matrix, tile)):
        http.write_cache(key, data)
    return data


def _download_tile(endpoint: Endpoint, matrix: TileMatrix, tile: Tile) -> bytes | None:
    """Return an encoded image, or None if the server has none. Raises `FetchError`."""
    try:
        response = http.fetch_url(endpoint.make_url(matrix, tile))
    except http.FetchError as error:
        if error.status in (404, 410):
            return None
        raise
    if not response.body:
        return None
    if (pixels := decode_tile(response.body)) is None:
        raise http.FetchError(
            f"{endpoint.name}: answered with {response.headers.get_content_type()[:40]} that is "
            "not a valid image. Check the URL's layer, CRS and key.",
            response.status,
        )
    return None if is_blank_tile(pixels) else response.body
