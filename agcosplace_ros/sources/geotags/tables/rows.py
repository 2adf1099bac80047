"""The data rows of a geotag table, and the numbers in their cells."""

import re
from collections.abc import Sequence

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.crs import FOOT_M
from agcosplace_ros.sources.geotags.tables.headings import LENGTH_ROLES, find_length_unit
from agcosplace_ros.sources.geotags.tables.layout import TableLayout, split_lines
from agcosplace_ros.sources.text import parse_number

MAX_ALTITUDE_M = 9000
"""Above the highest terrain: a larger value has a decimal mark, not a thousands separator."""

_SUMMARY_ROWS = ("total", "sum", "mean", "average")
_POSITION_ROLES = ("latitude", "longitude", "east", "north")
_NUMBER_WITH_UNIT = re.compile(r"(.*\d)\s?([^\W\d]\D{0,30}|[°º'])")
_THOUSANDS_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:[,'\s]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[.'\s]\d{3})+(?:,\d*)?"),
}


class TableRows:
    """Rows are addressed by their line number in the file."""

    def __init__(self, layout: TableLayout, lines: Sequence[str]) -> None:
        self.layout = layout
        self._rows: dict[int, list[str]] = {}
        line = layout.first_row + 1
        body = (f"{text}\n" for text in lines[layout.first_row :])
        for row in split_lines(body, layout.separator):
            self._rows[line] = row
            name = self.get_cell(line, "name")
            if "\n" in name:
                raise InputError(f"line {line}: a quote is never closed. Close or remove it.")
            is_comment = not name or row[0].startswith("#") or name.lower() in _SUMMARY_ROWS
            if is_comment or sum(map(bool, row)) < 2:
                del self._rows[line]
            elif layout.column_count and any(row[layout.column_count :]):
                raise InputError(
                    f"line {line}: it has more values than the header has columns. "
                    "Use decimal points, and quote any name that holds the separator."
                )
            line += 1 + sum(cell.count("\n") for cell in row)
        self.lines = list(self._rows)
        cells = [self.get_cell(line, role) for line in self.lines for role in _POSITION_ROLES]
        cells = [cell for cell in cells if cell]
        comma_count = sum(c.count(",") == 1 and c.rfind(",") > c.rfind(".") for c in cells)
        self._decimal_mark = "," if comma_count > len(cells) / 2 else "."

    def get_cell(self, line: int, role: str) -> str:
        row = self._rows[line]
        column = self.layout.columns.get(role, len(row))
        # A spreadsheet marks text with a leading apostrophe.
        return row[column].lstrip("'") if column < len(row) else ""

    def read_length(self, line: int, role: str) -> tuple[float | None, float | None]:
        """Return the number, and the metres per unit if the cell states one."""
        number, suffix = self._split_cell(line, role)
        words = re.findall("[a-z]+", suffix)
        unit_m = FOOT_M if suffix == "'" else find_length_unit(words)
        if number is None or suffix in ("", "msl", "amsl", "agl"):
            return number, None
        if not unit_m:
            raise self._make_unit_error(line, role, "m or ft")
        return -abs(number) if "below" in words else number, unit_m

    def read_angle(self, line: int, role: str) -> tuple[float | None, str]:
        """Return the number, and "deg" or "rad" if the cell states a unit."""
        number, suffix = self._split_cell(line, role)
        unit = "deg" if suffix in ("°", "º") else suffix[:3]
        if number is not None and unit not in ("", "deg", "rad"):
            raise self._make_unit_error(line, role, "deg or rad")
        return number, unit

    def _split_cell(self, line: int, role: str) -> tuple[float | None, str]:
        text, suffix = self.get_cell(line, role)[:100], ""
        if match := _NUMBER_WITH_UNIT.fullmatch(text):
            text, suffix = match[1], match[2].lower()
        if _THOUSANDS_GROUPED[self._decimal_mark].fullmatch(text):
            number = parse_number(re.sub(rf"[^-+\d{self._decimal_mark}]", "", text))
            # A spreadsheet can leave some columns with the other decimal mark.
            if role in _POSITION_ROLES:
                return number, suffix
            heading = self.layout.headings[role]
            unit_m = find_length_unit([suffix, *heading.words]) or 1
            if role in LENGTH_ROLES and abs(number or 0) * unit_m < MAX_ALTITUDE_M:
                return number, suffix
        return parse_number(text), suffix

    def _make_unit_error(self, line: int, role: str, examples: str) -> InputError:
        cell = self.get_cell(line, role)[:40]
        return InputError(f"line {line}: the unit of {cell!r} is unknown. Write {examples}.")
