"""The telemetry that DJI and Autel drones write as a video's subtitles."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.photos.exif import make_gimbal_attitude
from agcosplace_ros.sources.text import parse_number, read_text

FOOT_M = 0.3048
MAX_MB = 200  # About three hours of per-frame cues at 60 Hz.
MAX_CUE_CHARACTERS = 2000  # Bounds the regular expressions' time; real cues are under 1,000.

_CLOCK = r"(\d{1,3}):(\d\d?):(\d\d?)(?:[,.](\d{1,3}))?"
_TIMING = re.compile(rf"^[ \t]*{_CLOCK}[ \t]*-+>[ \t]*{_CLOCK}", re.MULTILINE)
_DATE = re.compile(r"(\d{4})[-./](\d\d?)[-./](\d\d?)[ t](\d\d?):(\d\d):(\d\d)(?:[,.](\d{3}))?")
_NUMBER = r"([-+]?\d+(?:[.,]\d+)?)"
_SUFFIX = r"(?:°? ?(ft|[nsew])(?![\w./:=]| ?[:=]| [-+\d]))?"
_LABELLED = re.compile(rf"\b([a-z_]+)(?: ?[:=] ?| ){_NUMBER}{_SUFFIX}")
_COMPASS_LETTER = re.compile(r"(?<![a-z/])[nsew](?![a-z/])")
_LETTERED_NUMBER = re.compile(rf"(?:([nsew]) ?:? ?)?{_NUMBER}[°\ufffd]? ?(ft|[nsewm])?")
_TUPLE = re.compile(r"\b(gps|rtk|g\.pry) ?\(([^()]*)\)")


class CueText(NamedTuple):
    start_ns: int
    end_ns: int
    body: str
    location: str
    """Where it is in its file, for error messages."""


@dataclass(frozen=True)
class Cue:
    start_ns: int
    end_ns: int
    """From the start of the video."""
    geotag: Geotag | None
    height_m: float | None
    R_enu_from_camera: Array | None
    focal_35mm: float | None


@dataclass(frozen=True)
class Subtitles:
    cues: list[Cue]
    start_ns: int
    """When the video began, by the drone's clock read as UTC; 0 if it does not say."""


def read_srt(path: Path) -> Subtitles:
    text = read_text(path, MAX_MB).lower()
    timings = list(_TIMING.finditer(text))
    if not timings:
        raise InputError(f"{path}: has no subtitles. Give the .SRT file that the drone wrote.")
    ends = [timing.start() for timing in timings[1:]] + [len(text)]

    def generate_texts() -> Iterator[CueText]:
        line, previous_start = 1, 0
        for timing, end in zip(timings, ends, strict=True):
            line += text.count("\n", previous_start, timing.start())
            previous_start, clocks = timing.start(), timing.groups()
            times_ns = _parse_clock_ns(*clocks[:4]), _parse_clock_ns(*clocks[4:])
            yield CueText(*times_ns, text[timing.end() : end], f"line {line}")

    return parse_subtitles(path, generate_texts())


def parse_subtitles(path: Path, texts: Iterable[CueText]) -> Subtitles:
    """`path` is the file that `texts` come from, for error messages."""
    cues, start_ns = [], 0
    for text in texts:
        body = " ".join(text.body[:MAX_CUE_CHARACTERS].lower().split())
        try:
            cues.append(_parse_cue(text.start_ns, text.end_ns, body))
        except InputError as error:
            raise InputError(f"{path}: in the subtitle at {text.location}, {error}") from error
        if not start_ns and (date_ns := _parse_date_ns(body)):
            start_ns = max(date_ns - text.start_ns, 0)
    return Subtitles(sorted(cues, key=lambda cue: cue.start_ns), start_ns)


def _parse_clock_ns(hours: str, minutes: str, seconds: str, fraction: str | None) -> int:
    whole_s = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    return whole_s * 10**9 + int((fraction or "").ljust(9, "0"))


def _parse_date_ns(body: str) -> int:
    if not (date := _DATE.search(body)):
        return 0
    year, month, day, hour, minute, second, millisecond = map(int, date.groups("0"))
    try:
        date_time = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
    except ValueError:
        return 0
    return int(date_time.timestamp()) * 10**9 + millisecond * 10**6


def _parse_cue(start_ns: int, end_ns: int, body: str) -> Cue:
    fields = {label: (number, unit) for label, number, unit in _LABELLED.findall(body)}
    tuples = dict(_TUPLE.findall(body))

    def get_value(*labels: str) -> float | None:
        return next((_apply_suffix(*fields[label]) for label in labels if label in fields), None)

    # Some firmware spells it "longtitude".
    latitude, longitude = get_value("latitude"), get_value("longitude", "longtitude")
    altitude_m = get_value("abs_alt", "altitude")
    position = tuples.get("rtk", tuples.get("gps", ""))
    if _COMPASS_LETTER.search(position):
        latitude, longitude, altitude_m = _parse_lettered_position(position)
    elif position:
        latitude, longitude = _parse_position(position)
    height_m = get_value("rel_alt", "barometer", "h")
    pitch, roll, yaw = get_value("gb_pitch"), get_value("gb_roll"), get_value("gb_yaw")
    if len(angles := _parse_numbers(tuples.get("g.pry", ""))) == 3:
        pitch, roll, yaw = angles
    attitude = None
    if yaw is not None and pitch is not None and roll is not None:
        attitude = make_gimbal_attitude(yaw, pitch, roll)
    geotag = None
    if latitude is not None and longitude is not None:
        geotag = Geotag(latitude, longitude, altitude_m, height_m, attitude)
    focal_35mm = get_value("focal_len") if get_value("dzoom_ratio") in (None, 1, 10000) else None
    if focal_35mm and focal_35mm >= 100 and fields["focal_len"][0].isdigit():
        focal_35mm /= 10  # Older firmware writes tenths of a millimetre.
    return Cue(start_ns, end_ns, geotag, height_m, attitude, focal_35mm)


def _apply_suffix(number: str, suffix: str) -> float | None:
    """Return metres for a length in feet, and a negative angle for south or west."""
    if (value := parse_number(number)) is None:
        return None
    return -abs(value) if suffix in ("s", "w") else value * FOOT_M if suffix == "ft" else value


def _split_tuple(text: str) -> list[str]:
    return re.split(r";|, " if ";" in text or ", " in text else ",", text)


def _parse_numbers(text: str) -> list[float | None]:
    parts = (part.removesuffix("ft").strip(" m°\ufffd") for part in _split_tuple(text))
    return [parse_number(part) for part in parts]


def _parse_lettered_position(text: str) -> tuple[float | None, float | None, float | None]:
    """Parse Autel's `w: 122.1, n: 47.6, 48.1m`. A letter may also follow its number."""
    values: dict[str, float | None] = {}
    for part in _split_tuple(text):
        if not (match := _LETTERED_NUMBER.fullmatch(part.strip())):
            return None, None, None
        suffix = match[1] or match[3] or ""
        axis = {"n": "latitude", "s": "latitude", "e": "longitude", "w": "longitude"}.get(suffix)
        if (axis or "altitude") in values:
            raise _make_position_error(text)
        values[axis or "altitude"] = _apply_suffix(match[2], suffix)
    return values.get("latitude"), values.get("longitude"), values.get("altitude")


def _make_position_error(text: str) -> InputError:
    return InputError(
        f"GPS({text[:60]}) is not two or three numbers. Write them with decimal points."
    )


def _parse_position(text: str) -> tuple[float | None, float | None]:
    parts = _parse_numbers(text)
    if len(parts) not in (2, 3):
        raise _make_position_error(text)
    # A Matrice ends on an altitude in metres and puts latitude first. The others end on a count
    # of satellites and put longitude first.
    first, second = parts[:2]
    latitude, longitude = (
        (first, second) if text.rstrip().endswith(("m", "ft")) else (second, first)
    )
    if latitude is not None and longitude is not None and abs(latitude) > 90 >= abs(longitude):
        return longitude, latitude
    return latitude, longitude
