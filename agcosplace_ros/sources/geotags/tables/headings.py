"""The role, unit and hemisphere that a column heading states."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.crs import parse_length_unit

LENGTH_ROLES = ("east", "north", "altitude", "height")
ANGLE_ROLES = ("yaw", "pitch", "roll", "gimbal_yaw", "gimbal_pitch", "gimbal_roll")

# Matched against the heading in lower case, without brackets, spaces or punctuation. Within one
# role an earlier pattern has priority.
_ROLE_PATTERNS = {
    "name": (
        r"sourcefile|(?:image|img|photo|file)?path",
        r"(?:image|img|photo|picture)?file(?:name)?",
        r"(?:image|img|photo|picture)(?:name)?",
        r"name|label|camera(?:label|name)?|(?:image|img|photo)id",
    ),
    "latitude_sign": (r"(?:gps)?lat(?:itude)?(?:ref|dir|direction|hemisphere)|ns",),
    "longitude_sign": (r"(?:gps)?(?:longitude|long|lon)(?:ref|dir|direction|hemisphere)|ew",),
    "altitude_sign": (r"(?:gps)?alt(?:itude)?ref",),
    "latitude": (r"(?:gps|[xy]|camera)?lat(?:itude)?[xy]?",),
    "longitude": (r"(?:gps|[xy]|camera)?(?:longitude|long|lon|lng)[xy]?",),
    "zone": (r"(?:utm)?zone(?:number)?",),
    "band": (r"(?:utm)?(?:zone)?(?:letter|band)|hemisphere",),
    "crs": (r"epsg(?:code)?|crs|srs|coordinatesystem",),
    "datum": (r"(?:gps)?(?:map)?datum",),
    "east": (r"(?:utm|[xy])?east(?:ing)?[xy]?|utm[ex]", r"(?:geo)?[xe]"),
    "north": (r"(?:utm|[xy])?north(?:ing)?[xy]?|utm[ny]", r"(?:geo)?[yn]"),
    "height": (r"agl|aboveground|rel(?:ative)?(?:altitude|alt|height)",),
    # A bare "height" is often above the ellipsoid, so it is never taken as above the ground.
    "altitude": (
        r"(?:gps|z|abs|absolute)?alt(?:itude)?z?",
        r"a?msl",
        r"z?(?:elevation|elev|ele|(?:ellipsoid(?:al)?|ortho(?:metric)?)?height)z?|(?:geo)?z",
    ),
    "gimbal_yaw": (r"gimbal(?:yaw|heading)",),
    "gimbal_pitch": (r"gimbalpitch",),
    "gimbal_roll": (r"gimbalroll",),
    "yaw": (r"yaw", r"heading"),
    "pitch": (r"pitch",),
    "roll": (r"roll",),
}
_ABOVE_SEA = r"a?msl|asl|sea|hae|ellipsoid(?:al)?|geoid|orthometric|abs(?:olute)?|[a-z]{2,5}\d{2,4}"
_ABOVE_GROUND = r"agl|ato|take(?:off)?|home|launch|rel(?:ative)?"
_QUALIFIER = (
    rf"{_ABOVE_GROUND}|{_ABOVE_SEA}|above|ground|off|level|mean|gps|gnss|rtk|ppk|baro(?:metric)?|"
    r"decimal|signed|true|from|clockwise|wgs|point|in|to|\d+"
)
_DEGREES_PER_UNIT = {
    r"(?:deg)?e7": 1e-7,
    r"cdeg|centidegrees?": 0.01,
    r"mrad": math.degrees(1e-3),
    r"radians?|rad": math.degrees(1),
    r"gons?|gradians?": 0.9,
    r"degrees?|deg|dec|dms|ddm|dd+": 1.0,
}
_HEMISPHERES = {"latitude": "north|south|n|s", "longitude": "east|west|e|w"}
_LENGTH_UNIT = (
    r"(?:us)?(?:survey)?(?:feet|foot|ft)(?:us)?|(?:kilo|centi|milli)?met(?:er|re)s?|[cdkm]?m|yd"
)


@dataclass(frozen=True)
class Heading:
    text: str
    role: str
    rank: int
    """Among the headings for one role, the lowest is selected."""
    words: tuple[str, ...]
    """What follows the name of the role, such as a unit or a datum."""

    @property
    def is_axis_letter(self) -> bool:
        """Whether this is a bare X or Y, whose direction depends on the CRS."""
        return self.rank == 1 and bool(re.match(r"\W*(?:geo\W?)?[xy]", self.text, re.IGNORECASE))

    @property
    def is_nmea(self) -> bool:
        return any(word in ("nmea", "ddmm", "dddmm") for word in self.words)

    @property
    def is_negated(self) -> bool:
        """Whether the values count southwards or westwards."""
        letters = {w[0] for w in self.words if re.fullmatch(_HEMISPHERES[self.role], w)}
        return letters in ({"s"}, {"w"})

    def get_unit_m(self, has_crs: bool = False) -> float | None:
        """Return the stated length unit, if any. `has_crs` permits other words, which name it."""
        words = [word for word in self.words if not re.fullmatch(_QUALIFIER, word)]
        unit_m = find_length_unit(words)
        if words and not (unit_m or has_crs):
            raise self._make_unit_error("m or ft")
        return unit_m

    def get_unit_deg(self, has_crs: bool = False) -> float | None:
        for pattern, unit_deg in _DEGREES_PER_UNIT.items():
            if any(re.fullmatch(pattern, word) for word in self.words):
                return unit_deg
        known = f"{_QUALIFIER}|{_HEMISPHERES.get(self.role, 'north')}"
        if not (has_crs or self.is_nmea or all(re.fullmatch(known, w) for w in self.words)):
            raise self._make_unit_error("deg or rad")
        return None

    def _make_unit_error(self, examples: str) -> InputError:
        return InputError(f"the unit of column {self.text[:60]!r} is unknown. Write {examples}.")


def find_length_unit(words: Sequence[str]) -> float | None:
    if {"us", "survey"} & {*words} and {"ft", "feet", "foot"} & {*words}:
        return parse_length_unit("US survey foot")
    return next(filter(None, map(parse_length_unit, words)), None)


def parse_heading(text: str) -> Heading | None:
    """Return None for a column that is not used."""
    lowered = text.lower().replace("°", " deg ").replace("º", " deg ")
    brackets = r"[(\[](.{0,60}?)[)\]]+"
    notes = re.findall(r"[a-z]+\d*|\d+", " ".join(re.findall(brackets, lowered)))
    key = re.sub(r"[^a-z0-9]", "", re.sub(brackets, "", lowered))[:60]
    if key in ("x", "y") and (axes := [w for w in notes if re.fullmatch("(east|north)(ing)?", w)]):
        key, notes = axes[0], [word for word in notes if word not in axes]
    for role, patterns in _ROLE_PATTERNS.items():
        for rank, pattern in enumerate(patterns):
            match = re.fullmatch(pattern, key) or re.match(pattern, key)
            if match and (suffix := _split_suffix(role, key[match.end() :])) is not None:
                return _classify_level(Heading(text, role, rank, (*suffix, *notes)))
    return None


def _split_suffix(role: str, suffix: str) -> list[str] | None:
    """Split the rest of a heading into known words. None means that it is another quantity."""
    if not suffix:
        return []
    if role in LENGTH_ROLES:
        units = _LENGTH_UNIT
    elif role in (*_HEMISPHERES, *ANGLE_ROLES):
        units = "|".join([*_DEGREES_PER_UNIT, "nmea", _HEMISPHERES.get(role, "north")])
    else:
        return None
    # "altitude2" and "x0" are other columns, so a number by itself is not a word here.
    qualifier = _QUALIFIER.removesuffix(r"|\d+")
    return _split_words(suffix, re.compile(f"{units}|{qualifier}")) or (
        [suffix] if role in LENGTH_ROLES and len(suffix) > 3 and parse_length_unit(suffix) else None
    )


def _split_words(text: str, word: re.Pattern[str]) -> list[str] | None:
    """Return the split of `text` into the fewest words, or None if there is none."""
    splits: dict[int, list[str]] = {0: []}
    for end in range(1, len(text) + 1):
        # "ftnavd88" must not pass as one datum name, which would hide its unit.
        options = [
            [*words, text[start:end]]
            for start, words in splits.items()
            if word.fullmatch(text, start, end) and not re.match(r"ft\w{3}\w*\d", text[start:end])
        ]
        if options:
            splits[end] = min(options, key=len)
    return splits.get(len(text))


def _classify_level(heading: Heading) -> Heading | None:
    """Distinguish an altitude from a height above the ground, and from the ground's altitude."""
    words = heading.words
    if heading.role != "altitude" or any(re.fullmatch(_ABOVE_SEA, word) for word in words):
        return None if heading.role == "altitude" and "ground" in words else heading
    if {"above", "ground"} <= {*words} or any(re.fullmatch(_ABOVE_GROUND, w) for w in words):
        return Heading(heading.text, "height", heading.rank, words)
    return None if "ground" in words else heading
