"""The coordinate system and units that the lines above a table's header state."""

import csv
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import lru_cache

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.crs import WGS84, get_vertical_unit_m, load_crs_names, parse_crs
from agcosplace_ros.sources.geotags.tables.headings import find_length_unit

MAX_NAME_WORDS = 16
"""Longer than the names in the EPSG registry."""

_WKT = re.compile(
    r"\b(?:PROJC|GEOGC|GEOCC|GEODC|COMPD_C|COMPOUNDC|BOUNDC|LOCAL_C|ENGC)R?S\s?\[.*\]",
    re.IGNORECASE,
)
_PROJ_PARAMETER = re.compile(r"(?<![\w.])(\+\w+)(=[^\s;\"]+)?")
_CODE = re.compile(
    r"(epsg|esri)\W{0,3}(\d{4,6})\b(?: ?\+ ?(?:epsg\W{0,3})?(\d{4,5}))?", re.IGNORECASE
)
_UTM = re.compile(
    r"(?:utm[ _-]?(?:zone)?|zone)[ _:]{0,2}(\d\d?)(?!\d)[ ,(]{0,2}(north|south|[c-x]\b)?",
    re.IGNORECASE,
)
# In German, "Datum" introduces a date.
_LABEL = re.compile(
    r"(?<!vertical )(?<!height )\b(datum(?!\W*(?:\d\d?\b|\d{4}[-/.]))|crs|srs|projection|"
    r"(?:coordinate|reference) ?system)\b",
    re.IGNORECASE,
)
_UNIT_STATEMENT = re.compile(
    r"\b(alt\w*|elev\w*|heights?|vertical|z|units?|coordinates|values)\b([^\d,;]{0,40})",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reference:
    """Each field is empty or None if it is not stated."""

    crs: str = ""
    """A definition that PROJ reads. With `zone`, a geographic CRS gives the datum."""
    zone: str = ""
    horizontal_unit_m: float | None = None
    vertical_unit_m: float | None = None
    angle_unit: str = ""
    unknown_name: str = ""
    """A line that announces a datum or CRS which was not recognised."""

    def merge(self, other: "Reference") -> "Reference":
        """Return this reference, with its unstated fields taken from `other`."""
        return Reference(*(a or b for a, b in zip(astuple(self), astuple(other), strict=True)))


def parse_title(lines: Iterable[str]) -> Reference:
    reference = Reference()
    for line in lines:
        reference = reference.merge(parse_reference(line))
    if reference.unknown_name and not reference.crs:
        raise InputError(
            f"the coordinate system in {reference.unknown_name[:60]!r} is unknown. Give its EPSG "
            "code instead."
        )
    return reference


@lru_cache(maxsize=256)
def parse_reference(text: str) -> Reference:
    if text.startswith('"'):
        text = ",".join(next(csv.reader([text])))
    definition = _find_definition(text)
    if definition and not _CODE.fullmatch(definition):
        return _describe_crs(definition)
    units = _find_units(text)
    if definition:
        return _describe_crs(definition).merge(units)
    label = _LABEL.search(text)
    definition = _find_named_crs(text, is_labelled=bool(label))
    zone = _UTM.search(text) if "utm" in text.lower() else None
    if zone and not (definition and parse_crs(definition).is_projected and "/" in text):
        crs = parse_crs(definition).geodetic_crs if definition else None
        has_datum = re.search(r"datum|/ ?utm", text, re.IGNORECASE)
        return Reference(
            crs.to_wkt() if crs else "",
            f"{zone[1]} {zone[2]}" if len(zone[2] or "") > 1 else zone[1] + (zone[2] or ""),
            unknown_name=text.strip() if has_datum else "",
        ).merge(units)
    if definition:
        return _describe_crs(definition).merge(units)
    is_unknown = label and not re.search(r"geographic|\blat|\butm", text, re.IGNORECASE)
    return Reference(unknown_name=text.strip() if is_unknown else "").merge(units)


def _describe_crs(definition: str) -> Reference:
    crs = parse_crs(definition)
    is_vertical_only = crs.is_vertical and not crs.is_compound
    return Reference("" if is_vertical_only else definition, "", None, get_vertical_unit_m(crs))


def _find_definition(text: str) -> str:
    if match := _WKT.search(text):
        return match[0]
    if "+proj=" in text.lower():
        # PROJ's keys are lower case, except +R; its values are case-sensitive.
        return " ".join(
            (key if key.startswith("+R") else key.lower()) + value.rstrip(",|")
            for key, value in _PROJ_PARAMETER.findall(text)
        )
    if match := _CODE.search(text):
        return f"{match[1].upper()}:{match[2]}" + (f"+{match[3]}" if match[3] else "")
    return ""


def _find_units(text: str) -> Reference:
    horizontal_m = vertical_m = None
    for subject, statement in _UNIT_STATEMENT.findall(text.lower()):
        words = [word for word in re.findall("[a-z]+", statement) if word != "in"]
        if unit_m := find_length_unit(words):
            if subject != "coordinates":
                vertical_m = unit_m
            if subject.startswith(("unit", "coordinates", "values")):
                horizontal_m = unit_m
    angle_unit = "rad" if re.search(r"(?i)\bradians\b", text) else ""
    return Reference("", "", horizontal_m, vertical_m, angle_unit)


def _find_named_crs(text: str, is_labelled: bool) -> str:
    """Return the code of the longest CRS name in `text`."""
    words = re.findall(r"[a-z]+|\d+", text[:300].lower())
    if words in (["wgs", "84"], []):
        return WGS84 if words else ""
    # Esri writes NAD27 as NAD_1927.
    abbreviated = [re.sub(r"^19(?=\d\d$)", "", word) for word in words]
    codes = load_crs_names()
    names = [
        name
        for sequence in (words, abbreviated)
        for start in range(len(words))
        for count in range(1, MAX_NAME_WORDS)
        if (name := "".join(sequence[start : start + count])) in codes
        # Many datums are named after a city, as a survey may be.
        and (is_labelled or not name.isalpha() or (" / " in text and count > 2))
    ]
    if not names and (prefix := re.match(r"\W*([a-z ]+?) ?(?:/ ?)?utm", text, re.IGNORECASE)):
        return codes.get(prefix[1].lower().replace(" ", ""), "")
    return codes[max(names, key=len)] if names else ""
