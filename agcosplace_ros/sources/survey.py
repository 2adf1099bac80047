"""Geotagged photos for a map, from any mix of directories, photos, tables, KML, bags and videos."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import Skipped, SurveyPhoto
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.sources.errors import describe_cause
from agcosplace_ros.sources.geotags.cross_check import MAX_OUTLIER_FRACTION
from agcosplace_ros.sources.geotags.outliers import (
    check_geotag,
    find_altitude_outliers,
    find_outliers,
)
from agcosplace_ros.sources.geotags.sidecars import is_sidecar
from agcosplace_ros.sources.paths import (
    deduplicate_paths,
    group_recordings,
    is_bag,
    is_video,
    list_files,
    make_relative_names,
)
from agcosplace_ros.sources.photo_geotags import PhotoGeotags
from agcosplace_ros.sources.photos.reader import is_photo, read_image
from agcosplace_ros.sources.recordings.flight_logs.reader import is_flight_log, select_flight_log
from agcosplace_ros.sources.recordings.frame_source import RecordingOptions, Remark, is_disabled
from agcosplace_ros.sources.recordings.keyframes import read_keyframes
from agcosplace_ros.sources.recordings.photo_sequence import geotag_photos_from_log
from agcosplace_ros.sources.recordings.recording import open_frame_source


@dataclass
class Survey:
    photos: list[SurveyPhoto] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@contextmanager
def read_survey(
    paths: Sequence[Path],
    exclude: Iterable[Path] = (),
    options: RecordingOptions | None = None,
    camera: CameraSettings | None = None,
) -> Iterator[Survey]:
    """Read only the metadata of photo files. `SurveyPhoto.load` is valid inside the context.

    `camera` gives the extrinsics with which a flight log is matched to a video or photos.
    """
    excluded = {path.resolve() for path in exclude}
    found = deduplicate_paths(file for path in paths for file in list_files(path))
    files = [file for file in found if file.resolve() not in excluded]
    with tempfile.TemporaryDirectory(prefix="agcosplace-") as scratch_directory:
        reader = _SurveyReader(
            paths,
            files,
            options or RecordingOptions(),
            camera or CameraSettings(),
            Path(scratch_directory),
        )
        reader.check_file_types()
        reader.add_photos()
        reader.add_recordings()
        yield reader.build_survey(has_rasters=len(files) < len(found))


class _SurveyReader:
    def __init__(
        self,
        paths: Sequence[Path],
        files: Sequence[Path],
        options: RecordingOptions,
        camera: CameraSettings,
        scratch_directory: Path,
    ) -> None:
        self._explicit_paths = {path.resolve() for path in paths}
        self._files, self._scratch_directory = files, scratch_directory
        explicit_files = [file for file in files if file.resolve() in self._explicit_paths]
        self._options = select_flight_log(explicit_files, options)
        self._camera, self._survey = camera, Survey()
        self._failures: list[InputError] = []
        self._untagged_count = 0

    def check_file_types(self) -> None:
        for file in self._files:
            if file.resolve() in self._explicit_paths and file.suffix.lower() != ".srt":
                tests = is_photo, is_sidecar, is_bag, is_video, is_flight_log
                if not any(test(file) for test in tests):
                    raise InputError(
                        f"{file}: is not a supported file type for a map. Give photos (JPEG, PNG, "
                        "TIFF), a table (CSV, TXT), KML, KMZ, a bag, a video or a raster."
                    )

    def add_photos(self) -> None:
        photos = PhotoGeotags(self._files, self._explicit_paths, self._scratch_directory)
        self._failures += photos.failures
        if photos.errors:
            with self._skip_on_error(
                next(iter(photos.errors)).parent, bool(self._options.flight_log)
            ):
                self._geotag_from_log(photos)
        self._untagged_count = len(photos.errors)
        by_directory: dict[Path, list[SurveyPhoto]] = {}
        for file, metadata in photos.metadata.items():
            if geotag := photos.geotags.get(file):
                photo = SurveyPhoto(
                    photos.names[file], geotag, metadata.lens, partial(read_image, file)
                )
                by_directory.setdefault(file.parent, []).append(photo)
        self._survey.skipped += photos.list_skipped()
        for flight in by_directory.values():
            self._add_flight(flight)

    def add_recordings(self) -> None:
        recordings = group_recordings(self._files)
        names = make_relative_names(list(recordings))
        for name, (path, parts) in zip(names, recordings.items(), strict=True):
            path = parts[0] if parts[0].resolve() in self._explicit_paths else path
            is_explicit = path.resolve() in self._explicit_paths
            with self._skip_on_error(path, is_explicit), ExitStack() as cleanup:
                options = self._select_options(parts[0])
                source = open_frame_source(path, parts, options, self._camera, cleanup)
                directory = Path(tempfile.mkdtemp(dir=self._scratch_directory))
                photos, skipped = read_keyframes(path, name, source, directory)
                self._survey.skipped += skipped
                self._add_flight(photos)

    def build_survey(self, has_rasters: bool) -> Survey:
        photos, skipped = self._survey.photos, self._survey.skipped
        # An invalid file discovered in a directory is fatal only if the survey depends on it.
        is_required = len(photos) <= self._untagged_count and (
            self._untagged_count or not has_rasters
        )
        if self._failures and is_required:
            raise self._failures[0]
        outliers = find_outliers([photo.geotag for photo in photos])
        for index, distance_m in outliers.items():
            reason = f"is tagged {distance_m / 1000:,.1f} km from the other photos"
            skipped.append(Skipped(photos[index].name, reason))
        return Survey(
            [photo for index, photo in enumerate(photos) if index not in outliers], skipped
        )

    def _add_flight(self, photos: list[SurveyPhoto]) -> None:
        """Add consecutive photos, except those whose position or altitude is invalid."""
        errors = {
            i: error for i, photo in enumerate(photos) if (error := check_geotag(photo.geotag))
        }
        glitches = find_altitude_outliers([photo.geotag for photo in photos])
        if len(glitches) > MAX_OUTLIER_FRACTION * len(photos):
            reason = (
                f"{len(glitches)} of the {len(photos)} photos of this flight have a missing or "
                "wrong altitude, so its altitude is unknown"
            )
            self._survey.skipped.append(Remark(photos[0].name, reason))
            photos = [replace(p, geotag=replace(p.geotag, altitude_m=None)) for p in photos]
            glitches = {}
        for index, expected_m in glitches.items():
            altitude_m = photos[index].geotag.altitude_m
            tag = "no altitude" if altitude_m is None else f"an altitude of {altitude_m:.0f} m"
            errors.setdefault(index, f"has {tag}, while its neighbours are at {expected_m:.0f} m")
        self._survey.photos += [photo for index, photo in enumerate(photos) if index not in errors]
        self._survey.skipped += [
            Skipped(photos[index].name, error) for index, error in errors.items()
        ]

    def _geotag_from_log(self, photos: PhotoGeotags) -> None:
        options = select_flight_log(self._files, self._options)
        if not options.flight_log or is_disabled(options.flight_log):
            return
        geotags, notes = geotag_photos_from_log(list(photos.errors), options, self._camera)
        for photo, geotag in geotags.items():
            photos.set_geotag(photo, geotag)
        self._survey.skipped += [Remark(Path(options.flight_log).name, note) for note in notes]

    def _select_options(self, recording: Path) -> RecordingOptions:
        """A video takes the flight log of the same name, or else the only one beside it."""
        siblings = [f for f in self._files if f.parent == recording.parent and is_video(recording)]
        namesakes = [f for f in siblings if f.stem.lower() == recording.stem.lower()]
        has_subtitles = any(file.suffix.lower() == ".srt" for file in namesakes)
        options = select_flight_log(namesakes, self._options)
        return options if has_subtitles else select_flight_log(siblings, options)

    @contextmanager
    def _skip_on_error(self, path: Path, is_explicit: bool) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if is_explicit:
                raise
            self._failures.append(error)
            self._survey.skipped.append(Skipped(path.name, describe_cause(error, path)))
