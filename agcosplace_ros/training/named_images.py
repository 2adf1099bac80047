"""Directories of images with SF-XL file names."""

import os
from collections.abc import Iterator
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.geotags.cosplace_names import CosPlaceName, parse_cosplace_name
from agcosplace_ros.sources.photos.reader import is_photo


def iterate_image_paths(directory: Path) -> Iterator[Path]:
    """Yield paths lazily, in sorted order and without `stat`: SF-XL has 41 million images."""
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(is_photo, paths)


def require_cosplace_name(path: Path) -> CosPlaceName:
    if name := parse_cosplace_name(path):
        return name
    raise InputError(
        f"{path}: its name is not @east@north@zone@letter@lat@lon@panorama@tile@heading@...@. "
        "Rename or remove it. To train on survey photos, use the aerial preset."
    )
