"""Aerial images with no georeference, as scenes. Each directory is one region."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.sources.photos.reader import find_photos, read_image
from agcosplace_ros.training.aerial.scenes import MIN_SCENE_PX, Scene

NIR_SUFFIX = ".nir"
ASSUMED_PIXEL_M = 0.6
"""Only for the area that is reported: rendering and the overlap test do not depend on scale."""
SCENE_SPACING_M = 100_000.0
"""Separates the scenes, at negative eastings that no georeferenced scene has."""
MAX_NODATA_LEVEL = 6
"""JPEG compression brightens black by a few grey levels."""
MAX_SIDE_PX = 16_384
"""A larger image is downscaled."""


def find_plain_images(directories: Sequence[Path]) -> list[Path]:
    """NAME.nir.jpg is the near-infrared band of NAME.jpg, and is not listed itself."""
    paths = [path for path in find_photos(directories) if not path.stem.endswith(NIR_SUFFIX)]
    if directories and not paths:
        raise InputError(f"{directories[0]}: holds no JPEG, PNG or TIFF image. Check --images.")
    return paths


def count_pixels(path: Path) -> int:
    with Image.open(path) as image:
        return int(image.width * image.height)


def read_plain_scene(path: Path, index: int) -> Scene:
    """`index` must be unique among the plain images of a run."""
    image: Array = read_image(path, MAX_SIDE_PX)
    if min(image.shape[:2]) < MIN_SCENE_PX:
        raise InputError(f"{path}: has a side under {MIN_SCENE_PX} pixels. Remove it.")
    valid = image.max(axis=2) > MAX_NODATA_LEVEL
    if (nir_path := path.with_suffix(NIR_SUFFIX + path.suffix)).exists():
        nir = read_image(nir_path, MAX_SIDE_PX)[..., 0]
        if nir.shape != valid.shape:
            raise InputError(f"{nir_path}: differs in size from {path.name}. Resize or remove it.")
        image = np.dstack([image, nir])
    corner_m = -SCENE_SPACING_M * (index + 1), 0.0
    return Scene(str(path.parent), [image], valid, ASSUMED_PIXEL_M, corner_m)
