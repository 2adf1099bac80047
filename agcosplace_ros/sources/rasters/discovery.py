"""Selection of the imagery among the files, directories and URLs that a user gives."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import Skipped
from agcosplace_ros.sources.errors import describe_cause
from agcosplace_ros.sources.kml_documents import KML_SUFFIXES, iterate_features
from agcosplace_ros.sources.paths import deduplicate_paths, is_bag, is_video, list_files
from agcosplace_ros.sources.photos.reader import read_geotag
from agcosplace_ros.sources.rasters import http
from agcosplace_ros.sources.rasters.datasets import LocalFile, RemoteFile
from agcosplace_ros.sources.rasters.elevation import is_elevation
from agcosplace_ros.sources.rasters.file_sources import (
    ElevationSource,
    ImagerySource,
    MissingGeoreferenceError,
)
from agcosplace_ros.sources.rasters.overlays import read_overlays
from agcosplace_ros.sources.rasters.raster import Raster
from agcosplace_ros.sources.rasters.tiles import directory, protocols
from agcosplace_ros.sources.rasters.tiles.service import open_service

_RASTER_SUFFIXES = (
    *(".tif", ".tiff", ".vrt", ".jp2", ".j2k", ".mbtiles", ".gpkg", ".img", ".ntf", ".ecw"),
    *(".sid", ".pix", ".ers", ".bil", ".bsq", ".bip", ".mrf", ".kap"),
)
"""Opened when found in a directory. A file that is named explicitly may have any suffix."""
_WORLD_AREA = shapely.box(-180, -79, 180, 83)
"""A worldwide DEM is clipped to this, which is just inside UTM's latitudes."""
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp")
_OTHER_SOURCE_SUFFIXES = (".csv", ".tsv", ".txt", ".srt", ".bin", ".tlog", ".ulg", ".xlsx")
_SIDECAR_NAME = re.compile(
    r".*\.(?:(?:tf|jg|pg|bp|gf|j2|wp)w|(?:jpe?g|png|tiff?)w|wld|prj|hdr|ovr|msk|aux|aux\.xml)", re.I
)


@dataclass
class Imagery:
    local_sources: list[Path]
    rasters: list[Raster] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """The local files that are rasters or belong to one, and so are not photos."""

    def download(self) -> list[Skipped]:
        """Fetch the tiles of every service, and report the holes in all tile sets."""
        return [hole for raster in self.rasters for hole in raster.source.download()]


def find_imagery(
    sources: Iterable[str | Path],
    area: BaseGeometry | None = None,
    pixel_m: float | None = None,
    dem: str | Path | None = None,
) -> Imagery:
    """Open all imagery in `sources`, except the file `dem`.

    `area`, in (longitude, latitude), limits what is read. `pixel_m` selects the zoom of tiles.
    """
    sources = list(sources)
    finder = _ImageryFinder([Path(s) for s in sources if not http.is_url(s)], area, pixel_m)
    finder.add_local_files([] if dem is None or http.is_url(dem) else [Path(dem)])
    for url in filter(http.is_url, sources):
        finder.add_url(http.normalize_url(url))
    if not finder.imagery.rasters and finder.outside_names:
        raise InputError(
            f"{finder.outside_names[0]}: lies outside the route or area. Check both positions."
        )
    return finder.imagery


def open_terrain(source: str | Path, area: BaseGeometry | None = None) -> Raster:
    """Open a DEM, limited to `area`. Its unit, scale and offset are applied."""
    is_remote = http.is_url(source)
    file = RemoteFile.connect(http.normalize_url(source)) if is_remote else LocalFile(Path(source))
    elevation = ElevationSource(file)
    if area is None and elevation.georeference.is_geographic:
        corners = np.reshape(elevation.extent, (2, 2))
        south, north = np.sort(elevation.georeference.to_lonlat(corners)[:, 1])
        if -91 < south < _WORLD_AREA.bounds[1] or _WORLD_AREA.bounds[3] < north < 91:
            area = _WORLD_AREA
    if area is not None and not elevation.clip_to_area(area):
        raise InputError(f"{file.name}: has no heights in the area. Give a DEM that covers it.")
    return Raster(elevation)


class _ImageryFinder:
    def __init__(self, paths: list[Path], area: BaseGeometry | None, pixel_m: float | None) -> None:
        self.imagery = Imagery(paths)
        self.outside_names: list[str] = []
        self._area, self._pixel_m = area, pixel_m
        self._explicit_paths = {path.resolve() for path in paths}
        self._claimed: set[Path] = set()

    def add_url(self, url: str) -> None:
        if protocols.is_service(url):
            self.imagery.rasters.append(Raster(open_service(url, self._area, self._pixel_m)))
        else:
            self._add_file(RemoteFile.connect(url), is_explicit=True)

    def add_local_files(self, excluded: list[Path]) -> None:
        paths = self.imagery.local_sources
        files = deduplicate_paths(file for path in paths for file in list_files(path))
        names = {str(file).lower() for file in files}
        for path in excluded:
            self._claim_files(LocalFile(path).list_files())
        for root, pyramid in directory.find_pyramids(files).items():
            if directory.is_tile_pyramid(pyramid):
                self._add_pyramid(root, pyramid, files)
        # A VRT or an overlay claims its images before they are considered by themselves.
        containers = [file for file in files if file.suffix.lower() in (".vrt", *KML_SUFFIXES)]
        for path in containers:
            if path.suffix.lower() == ".vrt":
                self._claim_files(LocalFile(path).list_files()[1:])
        # A shell pattern such as sheets/* names the sidecars too.
        self._claim_files(file for file in files if _SIDECAR_NAME.fullmatch(file.name))
        for path in deduplicate_paths(containers + files):
            if path.resolve() not in self._claimed:
                self._add_path(path, names)

    def _add_path(self, path: Path, listed_names: set[str]) -> None:
        suffix, is_explicit = path.suffix.lower(), path.resolve() in self._explicit_paths
        add_file = partial(self._add_file, LocalFile(path), is_explicit)
        if suffix in KML_SUFFIXES:
            if _has_overlays(path):
                self._add_or_skip(path, partial(self._add_overlays, path))
        elif suffix in _IMAGE_SUFFIXES:
            if _has_georeference_sidecar(path, listed_names, is_explicit):
                self._add_or_skip(path, add_file)
        elif is_explicit and suffix == ".xml" and (url := protocols.read_service_description(path)):
            self._claim_files([path])
            self.add_url(url)
        elif suffix in _RASTER_SUFFIXES or (is_explicit and not _is_other_source(path)):
            self._add_or_skip(path, add_file)

    def _add_or_skip(self, path: Path, add: Callable[[], None]) -> None:
        try:
            add()
        except MissingGeoreferenceError:
            # A TIFF or JPEG without a georeference may be a photo.
            if path.resolve() in self._explicit_paths and not _is_tagged_photo(path):
                raise
        except InputError as error:
            # Other formats in a directory may hold no raster at all, such as a GeoPackage.
            if path.resolve() in self._explicit_paths or path.suffix.lower() in (".tif", ".tiff"):
                raise
            self._claim_files([path])
            self.imagery.skipped.append(Skipped(str(path), describe_cause(error, path)))

    def _add_file(self, file: LocalFile | RemoteFile, is_explicit: bool) -> None:
        with file.open() as dataset:
            if not dataset.count:
                raise InputError(
                    f"{file.name}: holds {len(dataset.subdatasets)} rasters. Extract one with "
                    "gdal_translate."
                )
        source = ImagerySource(file)
        self._claim_files(file.list_files())
        with file.open() as dataset:
            is_terrain = is_elevation(dataset, file.name)
        if not is_terrain:
            self._add_source(source)
            return
        reason = (
            "is elevation, not imagery, judging by its name or values. Give it as --dem; or, if "
            "it is imagery, run gdal_translate -ot Byte -scale and name the result ortho.tif."
        )
        if is_explicit:
            raise InputError(f"{file.name}: {reason}")
        self.imagery.skipped.append(Skipped(file.name, reason))

    def _add_overlays(self, path: Path) -> None:
        sources = read_overlays(path)
        self._claim_files([path, *(file for s in sources for file in s.file.list_files())])
        for source in sources:
            self._add_source(source)

    def _add_source(self, source: ImagerySource) -> None:
        if self._area is None or source.clip_to_area(self._area):
            self.imagery.rasters.append(Raster(source))
        else:
            self.outside_names.append(source.name)

    def _add_pyramid(self, root: Path, pyramid: directory.Pyramid, files: Sequence[Path]) -> None:
        tiles = [path for level in pyramid.values() for path in level.values()]
        # gdal2tiles writes a KML beside each tile, and one at the root.
        stems = {path.with_suffix("") for path in tiles} | {root / "doc"}
        self._claim_files(file for file in files if file.with_suffix("") in stems)
        if source := directory.open_tile_directory(root, pyramid, self._area, self._pixel_m):
            self.imagery.rasters.append(Raster(source))
        else:
            self.outside_names.append(str(root))

    def _claim_files(self, files: Iterable[Path]) -> None:
        for file in files:
            if file.resolve() not in self._claimed:
                self._claimed.add(file.resolve())
                self.imagery.files.append(file)


def _has_overlays(path: Path) -> bool:
    try:
        return any(True for _ in iterate_features(path, ("groundoverlay",)))
    except InputError:
        # The geotag reader reports it.
        return False


def _is_tagged_photo(path: Path) -> bool:
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        return True
    try:
        return read_geotag(path) is not None
    except InputError:
        return False


def _is_other_source(path: Path) -> bool:
    return is_bag(path) or is_video(path) or path.suffix.lower() in _OTHER_SOURCE_SUFFIXES


def _has_georeference_sidecar(path: Path, listed_names: set[str], is_explicit: bool) -> bool:
    """Avoids opening every photo of a survey with GDAL."""
    suffix = path.suffix.lower()
    for ending in f".{suffix[1]}{suffix[-1]}w", f"{suffix}w", ".wld", f"{path.suffix}.aux.xml":
        sidecars = [path.with_name(path.stem + text) for text in (ending, ending.upper())]
        if str(sidecars[0]).lower() in listed_names or (
            is_explicit and any(map(Path.exists, sidecars))
        ):
            return True
    return False
