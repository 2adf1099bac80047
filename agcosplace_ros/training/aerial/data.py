"""GeoTIFFs, survey photos and plain images as scenes, split into training and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.core.records import Skipped, SurveyPhoto
from agcosplace_ros.sources.paths import list_files
from agcosplace_ros.sources.rasters.discovery import find_imagery
from agcosplace_ros.sources.rasters.raster import Raster
from agcosplace_ros.sources.survey import read_survey
from agcosplace_ros.training.aerial.plain_images import (
    count_pixels,
    find_plain_images,
    read_plain_scene,
)
from agcosplace_ros.training.aerial.scenes import (
    MIN_SCENE_PX,
    Scene,
    estimate_memory_bytes,
    read_photo_scene,
    read_raster_scenes,
    split_scene,
)
from agcosplace_ros.training.prefetch import prefetch_items

VALIDATION_DIVISOR = 5
"""The conventional 80/20 split."""


@dataclass(frozen=True)
class AerialData:
    training: list[Scene]
    validation: list[Scene]
    skipped: list[Skipped]


def read_aerial_data(
    paths: Sequence[Path],
    hold_out: str,
    max_memory_gb: float,
    image_directories: Sequence[Path] = (),
) -> AerialData:
    """`hold_out` is a pattern of file names; without one, a fifth of the ground is held out."""
    path_list = ", ".join(map(str, paths))
    for path in paths:
        list_files(path)
    imagery = find_imagery(paths)
    rasters = imagery.rasters
    image_paths = find_plain_images(image_directories)
    with read_survey(paths, exclude=[*imagery.files, *image_paths]) as survey:
        image_pixels = sum(map(count_pixels, image_paths))
        required_gb = estimate_memory_bytes(rasters, len(survey.photos), image_pixels) / 1e9
        if required_gb > max_memory_gb:
            raise InputError(
                f"{path_list}: the imagery needs {required_gb:.3g} GB of memory, over the limit of "
                f"{max_memory_gb:g}. Give less of it, or raise --max-memory-gb."
            )
        training, validation = (
            _read_scenes(
                [x for x in rasters if _matches_pattern(x.name, hold_out) == is_held_out],
                [x for x in survey.photos if _matches_pattern(x.name, hold_out) == is_held_out],
            )
            for is_held_out in (False, True)
        )
    for index, path in enumerate(image_paths):
        subset = validation if _matches_pattern(path, hold_out) else training
        subset.append(read_plain_scene(path, index))
    if len(scenes := training + validation) == 0:
        example = "".join(f" ({skip.name} {skip.reason})" for skip in survey.skipped[:1])
        raise InputError(
            f"{path_list}: no usable imagery in {len(rasters)} GeoTIFFs, {len(survey.photos)} "
            f"geotagged photos and {len(survey.skipped)} skipped files{example}. Give GeoTIFFs "
            f"or geotagged photos of at least {MIN_SCENE_PX} pixels a side."
        )
    if not hold_out:
        training, validation = split_by_position(scenes)
        if not training:
            raise InputError(f"{path_list}: too little imagery to hold any out. Give more of it.")
    elif not (training and validation):
        raise InputError(
            f"{path_list}: --hold-out {hold_out!r} matches {'all' if validation else 'none'} of "
            "the usable files. Change the pattern, or leave it out."
        )
    return AerialData(training, validation, imagery.skipped + survey.skipped)


def split_by_position(scenes: Sequence[Scene]) -> tuple[list[Scene], list[Scene]]:
    """Hold out one end of the site, since a random subset would overlap the rest."""
    pieces = list(scenes)
    while len(pieces) < VALIDATION_DIVISOR:
        largest = int(np.argmax([piece.area_m2 for piece in pieces]))
        if not (parts := split_scene(pieces[largest])):
            break
        pieces[largest : largest + 1] = parts
    centres_m = np.array([piece.centre_utm_m for piece in pieces])
    along_m = centres_m[:, np.argmax(np.ptp(centres_m, axis=0))]
    ordered = [pieces[index] for index in np.argsort(along_m, kind="stable")]
    held_out = max(len(pieces) // VALIDATION_DIVISOR, 1)
    return ordered[:-held_out], ordered[-held_out:]


def _matches_pattern(path: PurePath | str, pattern: str) -> bool:
    return bool(pattern) and PurePath(str(path).lower()).match(pattern.lower())


def _read_scenes(rasters: Sequence[Raster], photos: Sequence[SurveyPhoto]) -> list[Scene]:
    scenes = read_raster_scenes(rasters)
    if photos:
        zone = Zone.from_latlon(photos[0].geotag.latitude, photos[0].geotag.longitude)
        scenes += filter(None, prefetch_items(partial(read_photo_scene, zone=zone), photos))
    return scenes
