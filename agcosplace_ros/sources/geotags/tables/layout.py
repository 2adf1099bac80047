"""Detection of the separator, header and columns of a geotag table."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.geotags.coordinates import parse_degrees
from agcosplace_ros.sources.geotags.tables.headings import Heading, parse_heading
from agcosplace_ros.sources.geotags.tables.title import Reference, parse_title

# Assumed limits that bound the header search in a file that is not a table.
MAX_LINES_ABOVE_HEADER = 50
MAX_LINE_CHARACTERS = 20_000
SEPARATORS = "\t;,| "

_POSITION_ROLES = ("latitude", "longitude", "east", "north")
_OPENDRONEMAP_HEADINGS = ("name", "easting", "northing", "z", "yaw", "pitch", "roll")


@dataclass(frozen=True)
class TableLayout:
    separator: str
    first_row: int
    """The index of the first line below the header."""
    column_count: int | None
    """None for OpenDroneMap's geo.txt, which has a fixed order and no header."""
    columns: dict[str, int]
    headings: dict[str, Heading]
    """Both are keyed by role."""
    reference: Reference
    heading_names_crs: bool = False


def split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.replace("\t", " ").lstrip() for line in lines)
    for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in cells]


def find_layout(lines: Sequence[str]) -> TableLayout:
    first_lines = [line[:MAX_LINE_CHARACTERS] for line in lines[:MAX_LINES_ABOVE_HEADER]]
    for index, line in enumerate(first_lines):
        for separator in SEPARATORS:
            cells = _split_header(line, separator)
            headings = list(map(parse_heading, cells))
            roles = {heading.role for heading in headings if heading}
            if {"name", "latitude", "longitude"} <= roles or {"name", "east", "north"} <= roles:
                columns, selected = _select_columns(headings)
                notes = [
                    " ".join(h.words) for role, h in selected.items() if role in _POSITION_ROLES
                ]
                in_headings = parse_title(notes)
                reference = in_headings.merge(parse_title(first_lines[:index]))
                names_crs = bool(in_headings.crs or in_headings.zone)
                return TableLayout(
                    separator, index + 1, len(cells), columns, selected, reference, names_crs
                )
    return _find_headerless_layout(first_lines)


def _split_header(line: str, separator: str) -> list[str]:
    line = line.lstrip("# ")
    if separator == " ":
        # A unit in brackets stays with its heading.
        line = re.sub(r" ?[(\[][^)\]]{0,60}[)\]]", lambda m: m[0].strip().replace(" ", "_"), line)
    return next(split_lines([line], separator), [])


def _select_columns(
    headings: Sequence[Heading | None],
) -> tuple[dict[str, int], dict[str, Heading]]:
    columns: dict[str, int] = {}
    selected: dict[str, Heading] = {}
    ranked = sorted(((h.rank, column, h) for column, h in enumerate(headings) if h))
    has_degrees = {"latitude", "longitude"} <= {heading.role for _, _, heading in ranked}
    unique_roles = (
        "name",
        *(("latitude", "longitude") if has_degrees else ("east", "north", "zone")),
    )
    for rank, column, heading in ranked:
        first = selected.setdefault(heading.role, heading)
        columns.setdefault(heading.role, column)
        if first is not heading and first.rank == rank and heading.role in unique_roles:
            raise InputError(
                f"columns {first.text!r} and {heading.text!r} could each be the {heading.role}. "
                "Rename or remove one."
            )
    return columns, selected


def _find_headerless_layout(lines: Sequence[str]) -> TableLayout:
    for index, line in enumerate(lines):
        if re.search(r"(?i)\+proj=|\[|\butm\b|\bepsg\b", line):
            continue
        for separator in "\t; ,|":
            cells = next(split_lines([line], separator), [])
            if len(cells) < 3 or not all(map(_is_coordinate, cells[1:3])):
                continue
            reference = parse_title(lines[:index])
            if not (reference.crs or reference.zone):
                raise InputError(
                    f"no header says which of {cells[1]} and {cells[2]} on line {index + 1} is the "
                    "latitude. Put one above, such as: image, latitude, longitude, altitude."
                )
            # In OpenDroneMap's "WGS84 UTM 19S", S is always the hemisphere.
            if reference.crs and reference.zone.upper().endswith("S"):
                reference = replace(reference, zone=f"{reference.zone[:-1]} south")
            columns, headings = _select_columns(list(map(parse_heading, _OPENDRONEMAP_HEADINGS)))
            return TableLayout(separator, index, None, columns, headings, reference)
    raise InputError(
        "has no header that names the image and its position. "
        "Use image, latitude, longitude; or image, easting, northing, zone."
    )


def _is_coordinate(cell: str) -> bool:
    return parse_degrees(re.sub(r"[NSEW]", "", cell), "ns") is not None
