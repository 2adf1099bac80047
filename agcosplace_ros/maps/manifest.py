"""map.json: a map's metadata, and a checksum of every other file."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from agcosplace_ros.core.errors import InputError, make_damaged_file_error
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens

FORMAT_VERSION = 2
MANIFEST_FILE = "map.json"
FORMAT_1_DEM_PIXEL_M = 30.0
"""Format 1 did not store it. Assumed to be SRTM's, the coarsest in common use."""

Validator = Callable[[Any], bool]


def _accept_range(low: float, high: float, kinds: tuple[type, ...] = (int, float)) -> Validator:
    return lambda value: type(value) in kinds and low <= value <= high


def _accept_list(is_valid: Validator, length: int | None = None) -> Validator:
    return lambda value: (
        type(value) is list and length in (None, len(value)) and all(map(is_valid, value))
    )


def _accept_none_or(is_valid: Validator) -> Validator:
    return lambda value: value is None or is_valid(value)


def _is_text(value: Any) -> bool:
    return type(value) is str


def _is_lens_record(record: Any) -> bool:
    lens = Lens.from_json(record["lens"])
    scales = [lens.width_px, lens.height_px, lens.fx_px, lens.fy_px, lens.focal_sigma]
    return (
        _accept_list(_is_number, 2)(record["signature"])
        and all(map(_is_positive, scales))
        and all(map(_is_number, (lens.cx_px, lens.cy_px, *lens.distortion)))
        and len(lens.distortion) in ((4,) if lens.fisheye else (0, 4, 5, 8))
    )


_is_number, _is_positive = _accept_range(-1e8, 1e8), _accept_range(1e-4, 1e8)
_is_integer = _accept_range(-(2**62), 2**62, (int,))
FORMAT_1_KEYS: dict[str, Validator] = {
    "zone_number": _accept_range(1, 60, (int,)),
    "zone_northern": lambda value: type(value) is bool,
    "bounds_m": _accept_list(_is_number, 4),
    "origin_utm_m": _accept_list(_is_number, 3),
    "model_name": _is_text,
    "descriptor_file": _accept_none_or(_is_text),
    "descriptor_sha256": _accept_none_or(_is_text),
    "matcher_file": _accept_none_or(_is_text),
    "ground_levels_m": _accept_list(_is_positive),
    "ground_sigma_m": _accept_range(0, 1e8),
    "terrain_pixel_m": _accept_none_or(_is_positive),
    "terrain_median_m": _is_number,
    "overlap_reach_m": _accept_range(0, 1e8),
    "lenses": _accept_list(_is_lens_record),
    "checksums": lambda value: type(value) is dict and all(map(_is_integer, value.values())),
    "format_version": _accept_range(1, FORMAT_VERSION, (int,)),
}
FORMAT_2_KEYS = FORMAT_1_KEYS | {
    "first_view_level": _accept_range(0, 100, (int,)),
    "terrain_source_pixel_m": _is_positive,
    "descriptor_centre": _accept_list(_is_number),
    "shard_side_m": _is_positive,
    "shards": _accept_list(_accept_list(_is_integer, 4)),
}
"""Each stored key, and the test of its value. `Manifest` has an attribute of the same name."""


class ShardRecord(NamedTuple):
    cell: tuple[int, int]
    byte_count: int
    views_checksum: int


def compute_file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


@dataclass(frozen=True)
class Manifest:
    zone_number: int
    zone_northern: bool
    bounds_m: list[float]
    origin_utm_m: list[float]
    model_name: str
    descriptor_file: str | None
    """The weights file of the descriptor; None for a user's own executable model."""
    descriptor_sha256: str | None
    """The hash of a user's own executable model, which is never stored in a map."""
    matcher_file: str | None
    ground_levels_m: list[float] = field(default_factory=list)
    """The pixel size of each level of orthophoto imagery, finest first."""
    first_view_level: int = 0
    """Finer levels have imagery alone."""
    ground_sigma_m: float = 0.0
    """The largest standard deviation of any orthophoto's horizontal georeferencing error."""
    terrain_pixel_m: float | None = None
    terrain_source_pixel_m: float = FORMAT_1_DEM_PIXEL_M
    terrain_median_m: float = 0.0
    overlap_reach_m: float = 0.0
    """Camera displacement for each unit of scene shift; see `localize.photos.place_recognition`."""
    lenses: list[dict[str, Any]] = field(default_factory=list)
    """For each survey camera, the signature of its nominal lens and its reconstructed lens."""
    descriptor_centre: list[float] = field(default_factory=list)
    shard_side_m: float = 0.0
    shards: list[ShardRecord] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    def extend_bounds(self, points_m: Array) -> "Manifest":
        points_m = np.vstack([np.reshape(self.bounds_m, (-1, 2)), points_m])
        return replace(self, bounds_m=[*points_m.min(0).tolist(), *points_m.max(0).tolist()])

    def get_member_path(self, directory: Path, name: str) -> Path:
        if name not in self.checksums:
            raise make_damaged_file_error(directory / name)
        return _resolve_inside(directory, name)

    def get_verified_path(self, directory: Path, name: str) -> Path:
        path = self.get_member_path(directory, name)
        if compute_file_checksum(path) != self.checksums[name]:
            raise make_damaged_file_error(path)
        return path

    def write(self, directory: Path) -> None:
        content = {key: getattr(self, key) for key in _get_stored_keys(self.format_version)}
        if "shards" in content:
            content["shards"] = [[*cell, *values] for cell, *values in self.shards]
        write_manifest_content(directory, content)

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise InputError(
                f"{directory}: no map here. Build one with `agcosplace map build PHOTOS`, "
                "or name the directory that contains map.json."
            )
        try:
            content = json.loads(_resolve_inside(directory, MANIFEST_FILE).read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{directory}: is a format {content['format_version']} map, and this release "
                    f"reads up to {FORMAT_VERSION}. Upgrade agcosplace_ros."
                )
            if content.pop("checksum") != _compute_checksum(content):
                raise make_damaged_file_error(path)
            values = {}
            for key, is_valid in _get_stored_keys(content["format_version"]).items():
                values[key] = content[key]
                if not is_valid(values[key]):
                    raise InputError(f"{path}: has an invalid {key}. Build the map again.")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise make_damaged_file_error(path) from error
        shards = [ShardRecord((x, y), *rest) for x, y, *rest in values.pop("shards", [])]
        return cls(**values, shards=shards)


def write_manifest_content(directory: Path, content: dict[str, Any]) -> None:
    content = content | {"checksum": _compute_checksum(content)}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    (directory / MANIFEST_FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _get_stored_keys(format_version: int) -> dict[str, Validator]:
    return FORMAT_1_KEYS if format_version == 1 else FORMAT_2_KEYS


def _resolve_inside(directory: Path, name: str) -> Path:
    """A map is untrusted: it may not name or link to a file outside its directory."""
    path = directory / name
    if not (path.is_file() and path.resolve().parent == directory.resolve()):
        raise make_damaged_file_error(path)
    return path


def _compute_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
