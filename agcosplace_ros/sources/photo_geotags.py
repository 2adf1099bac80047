"""The geotag of each photo, from its own tags, its name, tables and KML files."""

import math
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.records import Geotag, Skipped
from agcosplace_ros.sources.errors import describe_cause
from agcosplace_ros.sources.geotags.cosplace_names import parse_cosplace_name
from agcosplace_ros.sources.geotags.cross_check import ConflictError
from agcosplace_ros.sources.geotags.outliers import check_geotag
from agcosplace_ros.sources.geotags.sidecars import Sidecars, is_sidecar
from agcosplace_ros.sources.paths import make_relative_names
from agcosplace_ros.sources.photos.exif import PhotoMetadata
from agcosplace_ros.sources.photos.reader import is_photo, read_metadata

MIN_VOID_PHOTO_COUNT = 3
"""Fewer photos cannot show that positions which are flagged void follow the flight."""


class PhotoGeotags:
    """All paths are absolute. Photos from a KMZ are extracted to `scratch_directory`."""

    def __init__(
        self, files: Sequence[Path], explicit_paths: Collection[Path], scratch_directory: Path
    ) -> None:
        photos = [file.absolute() for file in files if is_photo(file)]
        self.names = dict(zip(photos, make_relative_names(photos), strict=True))
        self.metadata: dict[Path, PhotoMetadata] = {}
        self.geotags: dict[Path, Geotag] = {}
        self.errors: dict[Path, str] = {}
        """For each readable photo without a valid geotag, the reason."""
        self.skipped: list[Skipped] = []
        """Unreadable photos and sidecar files."""
        self.failures: list[InputError] = []
        """The errors of sidecar files that were discovered, and not named explicitly."""
        self._read_metadata(photos)
        embedded = _select_embedded_geotags(self.metadata)
        sidecars = Sidecars({photo: embedded.get(photo) for photo in photos}, scratch_directory)
        for file in filter(is_sidecar, files):
            self._add_sidecar(sidecars, file, file.resolve() in explicit_paths)
        self.names |= sidecars.extracted
        self._read_metadata(list(sidecars.extracted))
        embedded = _select_embedded_geotags(self.metadata)
        self.skipped += sidecars.skipped
        for photo, metadata in self.metadata.items():
            try:
                self.set_geotag(
                    photo, _select_geotag(photo, metadata, embedded.get(photo), sidecars)
                )
            except InputError as error:
                self.errors[photo] = str(error)

    def set_geotag(self, photo: Path, geotag: Geotag) -> None:
        """Record `geotag`, completed by the height and attitude in the photo's own tags."""
        metadata = self.metadata[photo]
        if error := check_geotag(geotag):
            self.errors[photo] = error
            return
        if geotag.height_agl_m is None:
            geotag = replace(geotag, height_agl_m=metadata.height_agl_m)
        if metadata.R_enu_from_camera is not None:
            geotag = replace(geotag, R_enu_from_camera=metadata.R_enu_from_camera)
        self.geotags[photo] = replace(geotag, longitude=math.remainder(geotag.longitude, 360))
        self.errors.pop(photo, None)

    def list_skipped(self) -> list[Skipped]:
        return self.skipped + [Skipped(self.names[p], error) for p, error in self.errors.items()]

    def _read_metadata(self, photos: Sequence[Path]) -> None:
        for photo in photos:
            try:
                self.metadata[photo] = read_metadata(photo)
            except FrameError as error:
                self.skipped.append(Skipped(self.names[photo], describe_cause(error, photo)))

    def _add_sidecar(self, sidecars: Sidecars, file: Path, is_explicit: bool) -> None:
        try:
            sidecars.add_file(file, is_explicit)
        except InputError as error:
            if is_explicit or isinstance(error, ConflictError):
                raise
            self.failures.append(error)
            self.skipped.append(Skipped(file.name, describe_cause(error, file)))


def read_photo_geotags(files: Sequence[Path]) -> tuple[dict[Path, Geotag], list[Skipped]]:
    """Return the geotags of the photos in `files`, and the reasons for those without one."""
    with tempfile.TemporaryDirectory(prefix="agcosplace-") as scratch_directory:
        photos = PhotoGeotags(files, (), Path(scratch_directory))
    geotags = {f: photos.geotags[f.absolute()] for f in files if f.absolute() in photos.geotags}
    return geotags, photos.list_skipped()


def _select_embedded_geotags(metadata: dict[Path, PhotoMetadata]) -> dict[Path, Geotag]:
    """Some cameras flag every position void. Theirs count if they keep changing."""
    geotags = {photo: tags.geotag for photo, tags in metadata.items() if tags.geotag}
    void = {photo: tags.void_geotag for photo, tags in metadata.items() if tags.void_geotag}
    repeats = Counter((tag.latitude, tag.longitude) for tag in (geotags | void).values())
    changing = {p: tag for p, tag in void.items() if repeats[tag.latitude, tag.longitude] == 1}
    photo_counts, changing_counts = (
        Counter(p.parent for p in g) for g in (geotags | void, changing)
    )
    for photo, geotag in changing.items():
        if changing_counts[photo.parent] >= max(
            photo_counts[photo.parent] / 2, MIN_VOID_PHOTO_COUNT
        ):
            geotags[photo] = geotag
    return geotags


def _select_geotag(
    photo: Path, metadata: PhotoMetadata, embedded: Geotag | None, sidecars: Sidecars
) -> Geotag:
    if embedded and check_geotag(embedded) and photo in sidecars.candidates:
        embedded = None
    if name := parse_cosplace_name(photo):
        try:
            embedded = name.to_geotag()
        except InputError:
            if not embedded and photo not in sidecars.candidates:
                raise
    return sidecars.select_geotag(photo, embedded, metadata.geotag_error or "has no geotag")
