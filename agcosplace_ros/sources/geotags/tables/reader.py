"""Tables of geotags: delimited text, OpenDroneMap's geo.txt and senseFly's geoinfo.txt."""

import csv
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.crs import FOOT_M
from agcosplace_ros.sources.errors import prefix_errors
from agcosplace_ros.sources.geotags.tables.layout import find_layout
from agcosplace_ros.sources.geotags.tables.positions import PositionReader
from agcosplace_ros.sources.geotags.tables.rows import TableRows
from agcosplace_ros.sources.photos.exif import make_gimbal_attitude, make_nadir_attitude
from agcosplace_ros.sources.text import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# Assumed limits, far above a real survey, that bound the memory and time of a malformed file.
MAX_MB = 200
MAX_ROWS = 1_000_000
MIN_UNIT_EVIDENCE_M = {"altitude": 110.0, "height": 10.0}
"""The margin by which one unit must fit the photos' tags. Geoid heights reach 110 m."""
FEET_RATIO_TOLERANCE = 0.03
"""Values this near to 3.28 times the photos' tags are assumed not to be a coincidence."""


@dataclass(frozen=True)
class GeotagEntry:
    """The record of one photo in a table or a KML file."""

    names: tuple[str, ...]
    """Candidate file names, in order of priority."""
    geotag: Geotag | None
    error: str = ""
    """The reason if `geotag` is None."""
    warning: str = ""
    """Why a part of `geotag` is missing."""


def read_table(
    path: Path, find_embedded: Callable[[str], Geotag | None] = lambda name: None
) -> list[GeotagEntry]:
    """`find_embedded` returns a photo's own geotag, which resolves an ambiguous axis or unit."""
    text = read_text(path, MAX_MB)
    if text.count("\n") > MAX_ROWS + 1:
        raise InputError(f"{path}: has over {MAX_ROWS:,} rows, which is the limit. Split it.")
    lines = text.split("\n")
    with prefix_errors(path):
        try:
            rows = TableRows(find_layout(lines), lines)
        except csv.Error as error:
            raise InputError(f"is not a table ({error}). Check its quotes.") from error
        tags = {line: find_embedded(rows.get_cell(line, "name")) for line in rows.lines}
        return _parse_entries(rows, {line: tag for line, tag in tags.items() if tag})


def _parse_entries(rows: TableRows, embedded: Mapping[int, Geotag]) -> list[GeotagEntry]:
    reader = PositionReader(rows, embedded)
    positions = reader.read_positions()
    levels_m = {
        role: _read_levels_m(rows, role, reader.horizontal_unit_m, embedded)
        for role in ("altitude", "height")
    }
    altitudes_m, heights_m = (values or {} for values in levels_m.values())
    warning = ""
    if ambiguous := " and ".join(f"{role}s" for role, values in levels_m.items() if values is None):
        warning = (
            f"its {ambiguous} state no unit and could be feet or metres, so they are not "
            "used. Add a line above the header: heights in feet, or heights in metres."
        )
    attitudes = _read_attitudes(rows, "") | _read_attitudes(rows, "gimbal_")
    entries = []
    for line in rows.lines:
        names = (rows.get_cell(line, "name").rstrip("'"),)
        if position := positions.get(line):
            geotag = Geotag(
                *position, altitudes_m.get(line), heights_m.get(line), attitudes.get(line)
            )
            entries.append(GeotagEntry(names, geotag, warning=warning))
        else:
            cells = " and ".join(repr(rows.get_cell(line, role)[:30]) for role in reader.roles)
            entries.append(GeotagEntry(names, None, f"line {line} has {cells} for a position"))
    if not positions:
        example = f": {entries[0].error}" if entries else ""
        raise InputError(f"has no row with a position{example}. Write plain numbers.")
    return entries


def _read_levels_m(
    rows: TableRows, role: str, horizontal_unit_m: float, embedded: Mapping[int, Geotag]
) -> dict[int, float] | None:
    """Return the altitudes or heights by line, in metres, or None if their unit is ambiguous."""
    headings = rows.layout.headings
    if role not in headings:
        return {}
    cells = {line: rows.read_length(line, role) for line in rows.lines}
    values = {line: number for line, (number, _) in cells.items() if number is not None}
    unit_m = headings[role].get_unit_m() or rows.layout.reference.vertical_unit_m
    bare = {line: value for line, value in values.items() if value and not cells[line][1]}
    if bare and not unit_m:
        others_m = [headings[r].get_unit_m() for r in ("altitude", "height") if r in headings]
        others_m += [horizontal_unit_m, *(unit for _, unit in cells.values())]
        foot_m = next((u for u in others_m if u and math.isclose(u, FOOT_M, rel_tol=1e-3)), None)
        tags_m = {
            line: tag.altitude_m if role == "altitude" else tag.height_agl_m
            for line, tag in embedded.items()
        }
        pairs = [(value, tag_m) for line, value in bare.items() if (tag_m := tags_m.get(line))]
        if not (unit_m := _infer_unit_m(pairs, foot_m, MIN_UNIT_EVIDENCE_M[role])):
            return None
    levels_m = {line: value * (cells[line][1] or unit_m or 1) for line, value in values.items()}
    for line in levels_m if role == "altitude" else ():
        if rows.get_cell(line, "altitude_sign").lower().startswith(("1", "below")):
            levels_m[line] = -abs(levels_m[line])
    return levels_m


def _infer_unit_m(
    pairs: list[tuple[float, float]], foot_m: float | None, min_evidence_m: float
) -> float | None:
    """Compare (value, tag in metres) pairs. `foot_m` is set if the table uses feet elsewhere."""
    if not pairs:
        return None if foot_m else 1.0
    metre_error_m, foot_error_m = (
        statistics.median(abs(value * unit_m - tag_m) for value, tag_m in pairs)
        for unit_m in (1, FOOT_M)
    )
    if not foot_m:
        tolerance_m = FEET_RATIO_TOLERANCE * statistics.median(abs(tag_m) for _, tag_m in pairs)
        return None if foot_error_m < tolerance_m else 1.0
    if abs(metre_error_m - foot_error_m) < min_evidence_m:
        return None
    return foot_m if foot_error_m < metre_error_m else 1.0


def _read_attitudes(rows: TableRows, prefix: str) -> dict[int, Array]:
    roles = [prefix + axis for axis in ("yaw", "pitch", "roll")]
    if not {*roles} <= rows.layout.headings.keys():
        return {}
    yaws, pitches, rolls = (_read_angles_deg(rows, role) for role in roles)
    angles = {
        n: (yaws[n], pitches[n], rolls[n]) for n in yaws.keys() & pitches.keys() & rolls.keys()
    }
    angles = {line: values for line, values in angles.items() if any(values)}
    if not angles:
        return {}
    # A survey turns, so yaws that vary but never pass 2 pi are probably radians without a label.
    is_labelled = rows.layout.headings[roles[0]].words or rows.layout.reference.angle_unit
    low, high = min(yaws.values()), max(yaws.values())
    if not is_labelled and max(-low, high) <= math.tau and high - low > 2.5:
        return {}
    # Nadir is -90 for gimbals and 0 in photogrammetry. Values in between are ambiguous.
    median_pitch_deg = statistics.median(pitch for _, pitch, _ in angles.values())
    if not prefix and abs(median_pitch_deg) < 15:
        return {line: make_nadir_attitude(*values) for line, values in angles.items()}
    attitudes = {line: make_gimbal_attitude(*values) for line, values in angles.items()}
    is_gimbal = prefix or median_pitch_deg < -60
    return {line: R for line, R in attitudes.items() if is_gimbal and R is not None}


def _read_angles_deg(rows: TableRows, role: str) -> dict[int, float]:
    units_deg = {"deg": 1.0, "rad": math.degrees(1)}
    default_deg = rows.layout.headings[role].get_unit_deg() or units_deg.get(
        rows.layout.reference.angle_unit, 1
    )
    cells = {line: rows.read_angle(line, role) for line in rows.lines}
    return {
        line: number * units_deg.get(unit, default_deg)
        for line, (number, unit) in cells.items()
        if number is not None
    }
