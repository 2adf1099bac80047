"""Bounded reading of KML and KMZ files. No link, entity or other file is ever followed."""

import io
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.text import check_size

KML_SUFFIXES = (".kml", ".kmz")
# Assumed limits, far above a real survey, that bound the memory and time of a malformed file.
MAX_KML_MB = 100
MAX_KMZ_MB = 4000
MAX_KMZ_FILES = 100_000
MAX_DEPTH = 100


def iterate_features(path: Path, tags: Collection[str]) -> Iterator[Element]:
    """Yield the elements named in `tags` from every document of a KML or KMZ file."""
    for _, data in iterate_documents(path):
        yield from iterate_elements(str(path), data, tags)


def iterate_documents(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the member name, which is empty for a KML file, and the XML of each document."""
    if path.suffix.lower() != ".kmz":
        check_size(path, MAX_KML_MB)
        yield "", path.read_bytes()
        return
    names = [name for name in list_members(path) if name.lower().endswith((".kml", ".wpml"))]
    if not names:
        raise InputError(f"{path}: holds no KML. Save it again from Google Earth.")
    with _open_archive(path) as archive:
        if sum(archive.getinfo(name).file_size for name in names) > MAX_KML_MB * 10**6:
            raise InputError(f"{path}: its KML is over the limit of {MAX_KML_MB} MB. Split it.")
        documents = [(name, archive.read(name)) for name in names]
    yield from documents


def iterate_elements(name: str, data: bytes, tags: Collection[str]) -> Iterator[Element]:
    """Yield the elements named in `tags`. All tags become lower case, without a namespace."""
    # XML forbids even a blank line above its declaration. UTF-16 starts with 0xFF or 0xFE.
    start = 0 if data[:1] in b"\xff\xfe" else max(data.find(b"<"), 0)
    depth = 0
    try:
        for event, element in iterparse(io.BytesIO(data[start:]), events=("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_DEPTH:
                raise InputError(f"{name}: is nested over {MAX_DEPTH} deep, the limit. Flatten it.")
            if event == "end":
                element.tag = element.tag.rpartition("}")[2].lower()
                if element.tag in tags:
                    yield element
    except DefusedXmlException as error:
        raise InputError(
            f"{name}: declares XML entities, which are refused. Remove them."
        ) from error
    except (ParseError, LookupError, ValueError) as error:
        raise InputError(f"{name}: is not valid XML ({error}). Save it again.") from error


def list_members(path: Path) -> list[str]:
    """Return the names of the files in a KMZ, excluding hidden ones. A KML file has none."""
    if path.suffix.lower() != ".kmz":
        return []
    with _open_archive(path) as archive:
        return [name for name in archive.namelist() if not Path(name).name.startswith(".")]


def extract_members(path: Path, targets: dict[str, Path]) -> None:
    """Extract each member to its path in `targets`. Member names never determine a path."""
    with _open_archive(path) as archive:
        for name, target in targets.items():
            with archive.open(name) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    check_size(path, MAX_KMZ_MB)
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            size = sum(member.file_size for member in members)
            if len(members) > MAX_KMZ_FILES or size > MAX_KMZ_MB * 10**6:
                raise InputError(
                    f"{path}: unpacks to more than the limit of {MAX_KMZ_MB} MB "
                    f"or {MAX_KMZ_FILES:,} files. Split it."
                )
            if any(member.header_offset < 0 for member in members):
                raise zipfile.BadZipFile
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"{path}: is damaged, locked or not a KMZ. Save it again.") from error
