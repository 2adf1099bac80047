"""Parsing of degrees in any notation, and of UTM zones."""

import re

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.sources.text import parse_number

BANDS = "CDEFGHJKLMNPQRSTUVWX"
BAND_S_NORTHINGS_M = (3_540_000, 4_435_000)
"""Latitude band S is 32 to 40 degrees north. At these northings, "S" is ambiguous."""

_PART = r"(\d{1,3}(?:[.,]\d+)?)"
_SEXAGESIMAL = re.compile(
    rf"([nsew+-]?) ?{_PART}(?:[ :]{_PART})?(?:[ :]{_PART})? ?([nsew]|north|south|east|west|)"
)
_DEGREE_MARKS = re.compile(r"(?:deg|[°º\ufffd'\"\u2019\u201d\u2032\u2033\s]|(?<=\d)d(?= ?\d))+")
# NMEA's ddmm.mmm and aviation's ddmmss.s, recognised by their length and compass letter.
_PACKED = re.compile(r"(?<![\d.,])(\d{2,3}?)(\d\d)(\d\d)?([.,]\d+)?(?![\d.,])")


def parse_degrees(text: str, hemispheres: str) -> float | None:
    """Parse decimal, sexagesimal or NMEA degrees. `hemispheres` is "ns" or "ew"."""
    if (number := parse_number(text)) is not None:
        return number
    spaced = _DEGREE_MARKS.sub(" ", text.lower().replace("\N{MINUS SIGN}", "-")).strip()
    if re.search("[nsew]", spaced):
        spaced = _PACKED.sub(
            lambda m: " ".join(filter(None, m.groups()[:3])) + (m[4] or ""), spaced, count=1
        )
    if not (match := _SEXAGESIMAL.fullmatch(spaced)):
        return None
    prefix, *parts, suffix = match.groups("0")
    letters = prefix.strip("+-") + suffix[:1]
    if letters and letters not in tuple(hemispheres):
        raise InputError(
            f"{text!r} has the wrong compass letter for its column: "
            "latitude and longitude look swapped. Correct the header."
        )
    degrees, minutes, seconds = (parse_number(part) or 0 for part in parts)
    if max(minutes, seconds) > 60:
        return None
    magnitude = degrees + minutes / 60 + seconds / 3600
    return -magnitude if prefix == "-" or letters == hemispheres[1] else magnitude


def parse_zone(text: str, north_m: float) -> Zone:
    """Parse a zone with its hemisphere or its latitude band: 17N, 17 south, 17T."""
    match = re.fullmatch(r"(\d\d?) ?([C-X]|NORTH|SOUTH)?", " ".join(text.upper().split()))
    if not match or not 1 <= int(match[1]) <= 60 or match[2] in ("I", "O"):
        raise InputError(f"{text[:20]!r} is not a UTM zone. Write it like 17N or 56 south.")
    number, letter = int(match[1]), match[2]
    if not letter or (letter == "S" and BAND_S_NORTHINGS_M[0] < north_m < BAND_S_NORTHINGS_M[1]):
        cause = ": S is also a latitude band in the north" if letter else ""
        raise InputError(
            f"UTM zone {text!r} is ambiguous, and could be north or south of the equator{cause}. "
            f"Write {number} north or {number} south."
        )
    return Zone(number, letter >= "N" and letter not in ("S", "SOUTH"))


def check_utm_range(east_m: float, north_m: float) -> None:
    if not (50_000 < east_m < 950_000 and -500_000 < north_m < 10_500_000):
        cause = "look swapped" if 50_000 < north_m < 950_000 else "are impossible in UTM"
        raise InputError(
            f"easting {east_m:.0f} and northing {north_m:.0f} {cause}. Check the columns' order."
        )
