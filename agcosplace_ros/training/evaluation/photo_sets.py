"""Test directories: `database/` with `queries/`, or `survey/` with `flight/`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.sources.geotags.cosplace_names import parse_cosplace_name
from agcosplace_ros.sources.photos.reader import is_photo, read_image
from agcosplace_ros.sources.survey import read_survey
from agcosplace_ros.training.named_images import iterate_image_paths, require_cosplace_name

READ_SIDE_PX = 1280
"""Large photos are decoded at a reduced scale, which is still finer than any model's input."""
LAYOUTS = (("database", "queries"), ("database", "queries_v1"), ("survey", "flight"))


@dataclass(frozen=True)
class PhotoSet:
    names: list[str]
    loaders: list[Callable[[int], Array]]
    positions_m: Array
    """(N, 2): UTM east and north."""
    zone: Zone | None
    """None when the names alone gave the positions."""

    def __len__(self) -> int:
        return len(self.names)

    def load_image(self, index: int, max_side_px: int = READ_SIDE_PX) -> Array:
        return self.loaders[index](max_side_px)


def find_subdirectory(directory: Path, name: str) -> Path | None:
    """Return the subdirectory `name`, ignoring letter case."""
    subdirectories = sorted(directory.iterdir()) if directory.is_dir() else []
    return next(
        (path for path in subdirectories if path.name.lower() == name and path.is_dir()), None
    )


def find_layout(directory: Path) -> tuple[Path, Path]:
    """Return the database directory and the queries directory."""
    if not directory.is_dir():
        raise InputError(
            f"{directory}: no such directory. Give one with database/ and queries/ in it."
        )
    for names in LAYOUTS:
        database, queries = (find_subdirectory(directory, name) for name in names)
        if database and queries:
            return database, queries
    subdirectories = [f"{path.name}/" for path in sorted(directory.iterdir()) if path.is_dir()]
    found = ", ".join(subdirectories[:6]) or "no subdirectories"
    raise InputError(
        f"{directory}: holds {found}. It needs database/ with queries/, or survey/ with flight/."
    )


@contextmanager
def open_test_sets(directory: Path) -> Iterator[tuple[PhotoSet, PhotoSet]]:
    """Yield the database and the queries, with positions in one UTM zone."""
    directories = find_layout(directory)
    paths = [list(iterate_image_paths(path)) for path in directories]
    if all(files and parse_cosplace_name(files[0]) for files in paths):
        yield _read_named_photos(paths[0]), _read_named_photos(paths[1])
        return
    with ExitStack() as stack:
        database = stack.enter_context(open_geotagged_photos(directories[0], None))
        yield database, stack.enter_context(open_geotagged_photos(directories[1], database.zone))


@contextmanager
def open_geotagged_photos(directory: Path, zone: Zone | None) -> Iterator[PhotoSet]:
    """An unusable photo is an error, since skipping it would silently change the recall."""
    with read_survey([directory]) as survey:
        if unusable := [skip for skip in survey.skipped if is_photo(Path(skip.name))]:
            first, other_count = unusable[0], len(unusable) - 1
            raise InputError(
                f"{directory / first.name}: {first.reason.rstrip('.')}. Repair or remove it"
                + (f", and {other_count} more like it." if other_count else ".")
            )
        if not survey.photos:
            raise InputError(f"{directory}: holds no images. Put geotagged photos in it.")
        positions = [(photo.geotag.latitude, photo.geotag.longitude) for photo in survey.photos]
        zone = zone or Zone.from_latlon(*positions[0])
        yield PhotoSet(
            [photo.name for photo in survey.photos],
            [photo.load for photo in survey.photos],
            np.array([zone.to_utm(*position) for position in positions]),
            zone,
        )


def _read_named_photos(paths: Sequence[Path]) -> PhotoSet:
    return PhotoSet(
        [path.name for path in paths],
        [partial(read_image, path) for path in paths],
        np.array([(image.east_m, image.north_m) for image in map(require_cosplace_name, paths)]),
        None,
    )
