"""GDAL datasets from local files and from URLs. GDAL itself is never given a URL."""

import atexit
import hashlib
import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import rasterio
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.rasters import http

RANGE_BYTES = 128 << 10
"""A few compressed tiles of a COG: fewer requests than one per tile, with little excess."""
MAX_VRT_DEPTH = 8

_GDAL_OPTIONS = {
    # GDAL's default cache is 5% of the machine's memory, which a large raster would fill.
    "GDAL_CACHEMAX": 256 << 20,
    "GTIFF_REPORT_COMPD_CS": True,
}
# These would connect to whichever host a file names.
_NETWORK_DRIVERS = {
    *("WMS", "WMTS", "WCS", "HTTP", "OGCAPI", "NGW", "DAAS", "EEDAI", "PLMOSAIC"),
    *("STACIT", "STACTA", "GTI", "GDALG", "KMLSUPEROVERLAY"),
}
_REMOTE_VRT_SOURCE = re.compile(rb"<Source(?:Filename|Dataset)[^>]*>[^<]*(?:://|/vsi(?!zip))", re.I)


@dataclass(frozen=True)
class LocalFile:
    path: Path
    member: str = ""
    """The name of the image inside the ZIP archive `path`."""

    @property
    def name(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @contextmanager
    def open(self) -> Iterator[Any]:
        with rasterio.Env(**_GDAL_OPTIONS):
            try:
                status = self.path.stat()
                dataset, lock = _open_cached(
                    self.path.absolute(), self.member, status.st_mtime_ns, status.st_size
                )
            except FileNotFoundError as error:
                raise InputError(f"{self.name}: does not exist. Check the path.") from error
            except (OSError, RasterioError, UnicodeError) as error:
                raise InputError(
                    f"{self.name}: is damaged, or is not a raster that GDAL reads. Export it as "
                    "a GeoTIFF."
                ) from error
            with lock, _report_read_errors(self.name):
                yield dataset

    def list_files(self, depth: int = 0) -> list[Path]:
        """Return this file, its sidecars and, for a VRT, those of its members."""
        with self.open() as dataset:
            is_vrt, names = dataset.driver == "VRT", dataset.files[1:]
        files = [self.path, *([] if self.member else map(Path, names))]
        for path in files[1:] if is_vrt else ():
            # GDAL would leave a missing member blank.
            if not path.is_file() or depth > MAX_VRT_DEPTH:
                raise InputError(f"{self.name}: cannot open its member {path}. Rebuild the VRT.")
            if path.suffix.lower() == ".vrt":
                files += LocalFile(path).list_files(depth + 1)
        return files

    def compute_fingerprint(self) -> str:
        statuses = [(path.name, path.stat()) for path in self.list_files() if path.exists()]
        return ascii([self.member, *((n, s.st_size, s.st_mtime_ns) for n, s in statuses)])


@lru_cache(maxsize=16)
def _open_cached(path: Path, member: str, *_version: int) -> tuple[Any, Any]:
    """The cache is bounded, since a directory of tiles can exceed the open-file limit."""
    if path.is_file():
        with path.open("rb") as file:
            if b"<VRTDataset" in (start := file.read(1024)) and _REMOTE_VRT_SOURCE.search(
                start + file.read()
            ):
                raise InputError(f"{path}: has a remote member. Give the URL as a source instead.")
    with rasterio.Env() as environment, warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        drivers = [name for name in environment.drivers() if name not in _NETWORK_DRIVERS]
        location = f"/vsizip/{{{path}}}/{member}" if member else str(path)
        return DatasetReader(location, driver=drivers), threading.RLock()


# GDAL logs when a dataset closes, which fails once the interpreter is shutting down.
atexit.register(_open_cached.cache_clear)


@contextmanager
def _report_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except RasterioError as error:
        raise InputError(f"{name}: is damaged or truncated. Copy it again.") from error


@dataclass(frozen=True)
class RemoteFile:
    """A GeoTIFF or JPEG 2000 file that is read by cached range requests."""

    url: str = field(repr=False)
    size: int
    version: str
    """A digest of the file's identity. It omits the query, since signed URLs change."""

    @classmethod
    def connect(cls, url: str) -> "RemoteFile":
        response = http.fetch_url(url, {"Range": "bytes=0-1023"})
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
        if response.status != 206 or not size.isdecimal():
            raise InputError(
                f"{http.describe_source(url)}: the server does not answer range requests. Download "
                "the file; or, for a service, give a {z}/{x}/{y} template or a WMS or WMTS URL."
            )
        validators = [response.headers.get(name) for name in ("ETag", "Last-Modified")]
        identity = ascii([url.partition("?")[0], size, validators, response.body])
        return cls(url, int(size), hashlib.sha256(identity.encode()).hexdigest())

    @property
    def name(self) -> str:
        return http.describe_source(self.url)

    @contextmanager
    def open(self) -> Iterator[Any]:
        errors: list[Exception] = []

        def open_stream(name: str, mode: str = "rb") -> io.RawIOBase:
            if name != "remote":
                raise FileNotFoundError(name)
            return _RangeStream(self, errors)

        is_jpeg_2000 = self.read_block(0)[:2] not in (b"II", b"MM")
        driver = "JP2OpenJPEG" if is_jpeg_2000 else "GTiff"
        # The opener is only known to this thread, so GDAL must not read from others.
        options = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_NUM_THREADS": 1}
        try:
            with rasterio.Env(**_GDAL_OPTIONS, **options), _report_read_errors(self.name):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", NotGeoreferencedWarning)
                    dataset = rasterio.open("remote", driver=driver, opener=open_stream)
                with dataset:
                    yield dataset
        finally:
            if errors:
                raise errors[0]

    def list_files(self) -> list[Path]:
        return []

    def compute_fingerprint(self) -> str:
        return self.version

    def read_block(self, index: int) -> bytes:
        key, start = f"{self.version}/{index}", index * RANGE_BYTES
        size = min(RANGE_BYTES, self.size - start)
        if (data := http.read_cache(key)) is None:
            response = http.fetch_url(self.url, {"Range": f"bytes={start}-{start + size - 1}"})
            data = response.body
            if len(data) != size or not response.headers.get("Content-Range", "").endswith(
                f"/{self.size}"
            ):
                raise InputError(f"{self.name}: changed on the server. Repeat the command.")
            http.write_cache(key, data)
        return data


class _RangeStream(io.RawIOBase):
    """An exception cannot pass through GDAL, so it is appended to `errors` instead."""

    def __init__(self, file: RemoteFile, errors: list[Any]) -> None:
        self._file, self._errors, self._offset = file, errors, 0

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        start = self._offset
        end = self._file.size if size < 0 else min(start + size, self._file.size)
        if start >= end or self._errors:
            return b""
        indices = range(start // RANGE_BYTES, (end - 1) // RANGE_BYTES + 1)
        try:
            data = b"".join(map(self._file.read_block, indices))
        except (InputError, OSError, KeyboardInterrupt) as error:
            self._errors.append(error)
            return b""
        self._offset = end
        return data[start % RANGE_BYTES :][: end - start]
