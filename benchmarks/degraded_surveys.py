"""Degrade a real survey in several ways; accuracy may fall, but the covariance must stay true.

python benchmarks/degraded_surveys.py SITE [CASE...]      (SITE holds survey/ and flight/)
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from sites import read_flight, score_flight

from agcosplace_ros.core import geo
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.sources.photos.reader import find_photos, read_geotag

Tags = geo.Array
"""Latitude, longitude and altitude of each survey photo; NaN leaves the photo out."""

DEGREES_PER_M = 1 / 111_000


def keep_tags(tags: Tags, selection: geo.Array) -> Tags:
    return np.where(selection[:, None], tags, np.nan)


def swap_tags(tags: Tags, rng: np.random.Generator) -> Tags:
    selection = rng.choice(len(tags), len(tags) // 6, replace=False)
    tags[selection] = tags[np.roll(selection, 1)]
    return tags


CASES: dict[str, Callable[[Tags, np.random.Generator], Tags]] = {
    "every third photo": lambda tags, _: keep_tags(tags, np.arange(len(tags)) % 3 == 0),
    "one line": lambda tags, _: keep_tags(
        tags, np.abs(np.arange(len(tags)) - 0.22 * len(tags)) < 4
    ),
    "8 m of noise": lambda tags, rng: (
        tags + rng.normal(0, 8, tags.shape) * (DEGREES_PER_M, 1.3 * DEGREES_PER_M, 1)
    ),
    "a sixth mis-tagged": swap_tags,
    "all shuffled": lambda tags, rng: rng.permutation(tags),
    "distorted": lambda tags, _: tags,
    "geotags only": lambda tags, _: tags,
}


def distort_image(image: Image.Image) -> Image.Image:
    """Barrel distortion, and the shear of a rolling shutter."""
    pixels = np.array(image)
    height, width = pixels.shape[:2]
    y, x = (np.indices((height, width), np.float32) - [[[height / 2]], [[width / 2]]]) / width
    gain = 0.94 * (1 + 0.25 * (x * x + y * y))
    across, down = (x * gain + 0.02 * y) * width + width / 2, y * gain * width + height / 2
    return Image.fromarray(cv2.remap(pixels, across.astype("f4"), down.astype("f4"), 1))


def write_survey(photos: list[Path], tags: Tags, distorted: bool, directory: Path) -> None:
    directory.mkdir()
    for photo, (latitude, longitude, altitude_m) in zip(photos, tags, strict=True):
        if np.isnan(latitude):
            continue
        with Image.open(photo) as image:
            exif = image.getexif()
            gps = exif.get_ifd(0x8825)
            gps.update({2: (abs(latitude), 0, 0), 4: (abs(longitude), 0, 0), 6: altitude_m})
            pixels = distort_image(image) if distorted else image
            pixels.save(directory / photo.name, quality=95, exif=exif, xmp=image.info.get("xmp"))


def main() -> None:
    site = Path(sys.argv[1])
    survey, flight = find_photos([site / "survey"]), read_flight(site / "flight")
    tags = np.array([(t.latitude, t.longitude, t.altitude_m) for t in map(read_geotag, survey)])
    for case in sys.argv[2:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            directory, path = Path(scratch, "survey"), Path(scratch, "map")
            degraded = CASES[case](tags.copy(), np.random.default_rng(0))
            write_survey(survey, degraded, case == "distorted", directory)
            build_map([directory], path, BuildOptions(geotags_only=case == "geotags only"))
            print(case, json.dumps(score_flight(Localizer.open(path), flight)), flush=True)


if __name__ == "__main__":
    main()
