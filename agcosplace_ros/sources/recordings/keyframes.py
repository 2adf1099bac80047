"""The frames of a bag or a video that add coverage, as survey photos."""

import itertools
import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.images import encode_jpeg
from agcosplace_ros.core.records import Geotag, Skipped, SurveyPhoto
from agcosplace_ros.sources.photos.reader import read_image
from agcosplace_ros.sources.recordings.frame_source import FrameSource, Remark

# A fifth of the height leaves neighbours about 80% overlap, which a reconstruction needs.
SPACING_IN_HEIGHTS = 0.2
SPACING_RANGE_M = (3.0, 60.0)  # The spacing at heights of 15 m and 300 m.
UNKNOWN_HEIGHT_SPACING_M = 8.0  # The spacing at 40 m, assumed to be the lowest usual survey.
NEW_DIRECTION_DEG = 25.0  # About a third of a typical field of view.
JPEG_QUALITY = 95  # High, because the frame has usually been compressed once already.


class ViewpointGrid:
    """The viewpoints kept so far, on a grid so that a query reads only adjacent cells."""

    def __init__(self) -> None:
        self._origin: tuple[float, float] | None = None
        self._cells: dict[tuple[int, int], list[tuple[tuple[float, ...], Geotag]]] = {}

    def is_new_viewpoint(self, geotag: Geotag) -> bool:
        spacing_m = UNKNOWN_HEIGHT_SPACING_M
        if geotag.height_agl_m is not None:
            spacing_m = float(
                np.clip(SPACING_IN_HEIGHTS * abs(geotag.height_agl_m), *SPACING_RANGE_M)
            )
        position_m, (column, row) = self._locate_geotag(geotag)
        cells = itertools.product(range(column - 1, column + 2), range(row - 1, row + 2))
        return not any(
            math.dist(position_m, other_position_m) < spacing_m
            and _have_same_direction(geotag, other)
            for cell in cells
            for other_position_m, other in self._cells.get(cell, [])
        )

    def add_viewpoint(self, geotag: Geotag) -> None:
        position_m, cell = self._locate_geotag(geotag)
        self._cells.setdefault(cell, []).append((position_m, geotag))

    def _locate_geotag(self, geotag: Geotag) -> tuple[tuple[float, ...], tuple[int, int]]:
        self._origin = self._origin or (geotag.latitude, geotag.longitude)
        east_m, north_m = geo.compute_offset_m(self._origin, (geotag.latitude, geotag.longitude))
        up_m = geotag.height_agl_m if geotag.altitude_m is None else geotag.altitude_m
        cell = int(east_m // SPACING_RANGE_M[1]), int(north_m // SPACING_RANGE_M[1])
        return (east_m, north_m, up_m or 0), cell


def _have_same_direction(a: Geotag, b: Geotag) -> bool:
    if a.R_enu_from_camera is None or b.R_enu_from_camera is None:
        return True
    cosine = a.R_enu_from_camera[:, 2] @ b.R_enu_from_camera[:, 2]
    return bool(cosine > math.cos(math.radians(NEW_DIRECTION_DEG)))


def read_keyframes(
    path: Path, name: str, source: FrameSource, scratch_directory: Path
) -> tuple[list[SurveyPhoto], list[Skipped]]:
    """Only the frames that are kept are decoded. They are stored in `scratch_directory`."""
    if not source.gps.samples:
        raise InputError(
            f"{path}: has no GPS fix to georeference its frames. "
            "A bag needs a NavSatFix topic, and a video its subtitles or a --flight-log. "
            + " ".join(source.warnings)
        )
    viewpoints = ViewpointGrid()
    photos: list[SurveyPhoto] = []
    skip_counts: Counter[str] = Counter()
    with closing(source.read_frames()) as encoded_frames:
        for encoded in encoded_frames:
            if (geotag := source.gps.interpolate_geotag(encoded.stamp_ns)) is None:
                skip_counts["There is no GPS fix at their time."] += 1
                continue
            geotag = replace(geotag, height_agl_m=geotag.height_agl_m or encoded.height_m)
            if not viewpoints.is_new_viewpoint(geotag):
                continue
            try:
                frame = encoded.decode()
            except FrameError as error:
                skip_counts[str(error)] += 1
                continue
            viewpoints.add_viewpoint(geotag)
            file = scratch_directory / f"{len(photos)}.jpg"
            file.write_bytes(encode_jpeg(frame.image, JPEG_QUALITY).tobytes())
            load = partial(read_image, file)
            photos.append(SurveyPhoto(f"{name}/{encoded.name}", geotag, frame.lens, load))
    reasons = [f"has {count} frames left out. {cause}" for cause, count in skip_counts.items()]
    return photos, [Remark(name, text) for text in source.notes + source.warnings + reasons]
