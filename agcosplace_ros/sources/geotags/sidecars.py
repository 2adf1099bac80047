"""Geotags from the sidecar files of a survey: tables and KML."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import Geotag, Skipped
from agcosplace_ros.sources import kml_documents
from agcosplace_ros.sources.geotags import kml
from agcosplace_ros.sources.geotags.cross_check import (
    MAX_DISAGREEMENT_M,
    OVERRIDE_DIRECTIVE,
    find_conflicts,
)
from agcosplace_ros.sources.geotags.name_matching import NameIndex
from agcosplace_ros.sources.geotags.outliers import check_geotag
from agcosplace_ros.sources.geotags.tables.reader import TABLE_SUFFIXES, GeotagEntry, read_table
from agcosplace_ros.sources.photos.reader import is_photo
from agcosplace_ros.sources.recordings.frame_source import Remark

PEEK_BYTES = 100_000
"""About a thousand rows, searched for photo names to recognise a geotag table."""

_RESULT_HEADINGS = ("image", "status", "sigma_m", "heading_sigma_deg")


@dataclass(frozen=True)
class GeotagCandidate:
    geotag: Geotag
    source: Path
    priority: int
    """The highest priority is selected. Embedded geotags have priority 0."""


@dataclass
class Sidecars:
    """Collects the geotag candidates of each photo. Photo paths are absolute."""

    embedded_geotags: dict[Path, Geotag | None]
    scratch_directory: Path
    candidates: dict[Path, list[GeotagCandidate]] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)
    """For each listed photo without a geotag, the reason."""
    extracted: dict[Path, str] = field(default_factory=dict)
    """Photos extracted from a KMZ, and their display names."""
    skipped: list[Skipped] = field(default_factory=list)
    _conflicts: dict[Path, str] = field(default_factory=dict)
    _indexes: dict[Path, NameIndex] = field(default_factory=dict)

    def add_file(self, path: Path, is_explicit: bool) -> None:
        """Unless `is_explicit`, a table that lists none of the photos is ignored."""
        index = self._get_name_index(path.absolute().parent)
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        start = _read_start(path)
        if is_table and not is_explicit and not _lists_photos(start, index):
            return
        overrides_tags = OVERRIDE_DIRECTIVE.lower() in start.lower()
        if not is_table:
            entries = kml.read_kml(path)
        elif overrides_tags:
            entries = read_table(path)
        else:
            entries = read_table(path, lambda name: self._find_embedded(index.find_files([name])))
        matches = [index.find_files(entry.names) for entry in entries]
        if not is_table:
            self._extract_photos(path, entries, matches)
        if is_explicit and not any(matches):
            example = next((f", such as {e.names[0]!r}" for e in entries if e.names), "")
            raise InputError(
                f"{path}: none of its {len(entries)} entries names one of the photos{example}. "
                "Give the photos' directory too, and name each entry after its photo."
            )
        # A KML discovered beside geotagged photos is derived from their tags, for display.
        priority = (3 if is_table else 2) if is_explicit else (1 if is_table else -1)
        if priority > 0 and not overrides_tags:
            self._cross_check(path, entries, matches)
        self._record_candidates(path, entries, matches, priority)

    def select_geotag(self, file: Path, embedded: Geotag | None, default_error: str) -> Geotag:
        """Return the geotag with the highest priority, or raise `InputError` with the reason."""
        if conflict := self._conflicts.get(file):
            raise InputError(conflict)
        candidates = self.candidates.get(file, [])
        best = max(candidates, key=lambda candidate: candidate.priority, default=None)
        if embedded and (best is None or best.priority < 0):
            return embedded
        if best is None:
            raise InputError(self.errors.get(file, default_error))
        for candidate in candidates:
            distance_m = geo.compute_distance_m(
                _get_latlon(candidate.geotag), _get_latlon(best.geotag)
            )
            if candidate.priority == best.priority and distance_m > MAX_DISAGREEMENT_M:
                sources = " and ".join(sorted({candidate.source.name, best.source.name}))
                raise InputError(f"has two positions {distance_m:.0f} m apart in {sources}")
        if embedded and best.geotag.altitude_m is None:
            return replace(best.geotag, altitude_m=embedded.altitude_m)
        return best.geotag

    def _get_name_index(self, directory: Path) -> NameIndex:
        """Index the photos below the nearest ancestor that has any, since flights reuse names."""
        if directory not in self._indexes:
            files = [file for file in self.embedded_geotags if directory in file.parents]
            is_root = directory == directory.parent
            self._indexes[directory] = (
                NameIndex(files) if files or is_root else self._get_name_index(directory.parent)
            )
        return self._indexes[directory]

    def _extract_photos(
        self, path: Path, entries: Sequence[GeotagEntry], matches: list[list[Path]]
    ) -> None:
        members = {
            Path(name): name for name in kml_documents.list_members(path) if is_photo(Path(name))
        }
        index, targets = NameIndex(members), {}
        for entry, files in zip(entries, matches, strict=True):
            if not files and len(members_found := index.find_files(entry.names)) == 1:
                name = members[members_found[0]]
                if name not in targets:
                    targets[name] = self.scratch_directory / f"unpacked_{len(self.extracted)}"
                    self.extracted[targets[name]] = f"{path.name}/{name}"
                files.append(targets[name])
        if targets:
            kml_documents.extract_members(path, targets)

    def _find_embedded(self, files: Sequence[Path]) -> Geotag | None:
        geotag = self.embedded_geotags.get(files[0]) if len(files) == 1 else None
        return geotag if geotag and not check_geotag(geotag) else None

    def _cross_check(
        self, path: Path, entries: Sequence[GeotagEntry], matches: list[list[Path]]
    ) -> None:
        pairs = {
            files[0]: (entry.geotag, embedded)
            for entry, files in zip(entries, matches, strict=True)
            if entry.geotag
            and not check_geotag(entry.geotag)
            and (embedded := self._find_embedded(files))
        }
        for photo, distance_m in find_conflicts(path, pairs).items():
            self._conflicts[photo] = (
                f"has a position in {path.name} that is {distance_m:,.0f} m from its own GPS tag"
            )

    def _record_candidates(
        self, path: Path, entries: Sequence[GeotagEntry], matches: list[list[Path]], priority: int
    ) -> None:
        if warning := next(filter(None, (entry.warning for entry in entries)), ""):
            self.skipped.append(Remark(path.name, warning))
        unmatched = []
        for entry, files in zip(entries, matches, strict=True):
            # A row at 0, 0 must not replace a photo's valid tag.
            if entry.geotag and check_geotag(entry.geotag) and self._find_embedded(files):
                continue
            if len(files) == 1 and entry.geotag:
                self.candidates.setdefault(files[0], []).append(
                    GeotagCandidate(entry.geotag, path, priority)
                )
            elif files:
                cause = entry.error or f"{files[0].name} could be any of {len(files)} photos"
                self.errors.update(dict.fromkeys(files, f"has no geotag: in {path.name}, {cause}"))
            elif entry.geotag:
                unmatched.append(entry.names[0] if entry.names else "an unnamed one")
        if unmatched and any(matches):
            reason = f"has {len(unmatched)} entries without a photo, such as {unmatched[0]}"
            self.skipped.append(Remark(path.name, reason))


def is_sidecar(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES + kml_documents.KML_SUFFIXES


def _get_latlon(geotag: Geotag) -> tuple[float, float]:
    return geotag.latitude, math.remainder(geotag.longitude, 360)


def _read_start(path: Path) -> str:
    with path.open("rb") as file:
        # Without its zeros UTF-16 is recognised too, and then refused by name, not ignored.
        return file.read(PEEK_BYTES).replace(b"\0", b"").decode(errors="replace")


def _lists_photos(text: str, index: NameIndex) -> bool:
    # Our own results have the same columns as a table of geotags, but hold estimates.
    headings = re.findall(r"\w+", text.partition("\n")[0])
    return not {*_RESULT_HEADINGS} <= {*headings} and index.is_mentioned(text)
