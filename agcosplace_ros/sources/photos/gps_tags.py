"""The position in a photo's EXIF and XMP tags."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL.ExifTags import GPS

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import compute_distance_m

MAX_EXIF_XMP_DISTANCE_M = 100.0
"""Assumed to exceed the correction that post-processing writes to only one of the two."""

# "GpsLongtitude" is DJI's own spelling.
_XMP_LATITUDE = re.compile(r"[\w-]+:(?:gps)?latitude", re.IGNORECASE)
_XMP_LONGITUDE = re.compile(r"[\w-]+:(?:gps)?longt?itude", re.IGNORECASE)
_WGS84_NAME = re.compile(r"(wgs(19)?84.*|unknown|none|)")


@dataclass(frozen=True)
class GpsTags:
    latitude: float
    longitude: float
    altitude_m: float | None
    void_flag: str
    """The tag that marks this position as invalid, if any."""


def parse_rational(value: Any) -> float | None:
    try:
        numerator, _, denominator = (
            value.partition("/") if isinstance(value, str) else (value, "", "")
        )
        number = float(numerator) / float(denominator or 1)
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    return number if math.isfinite(number) else None


def read_gps_tags(gps: Mapping[int, Any], xmp: Mapping[str, str]) -> GpsTags | None:
    """Return None if there is no position. Raises `InputError` if it is ambiguous."""
    from_xmp = _read_xmp_position(xmp)
    try:
        from_exif = _read_exif_position(gps)
    except InputError:
        if not from_xmp:
            raise
        from_exif = None
    if from_exif and from_xmp and any(from_exif):
        if (distance_m := compute_distance_m(from_exif, from_xmp)) > MAX_EXIF_XMP_DISTANCE_M:
            raise InputError(f"has EXIF and XMP positions {distance_m:,.0f} m apart")
    elif from_xmp:
        from_exif = None
    if not (position := from_exif or from_xmp):
        return None
    altitude_m = parse_rational(gps.get(GPS.GPSAltitude))
    # EXIF 3.0 adds the value 3, for "below sea level", to 1.
    if altitude_m and gps.get(GPS.GPSAltitudeRef) in (1, 3, b"\x01", b"\x03"):
        altitude_m = -abs(altitude_m)
    if not altitude_m and (xmp_altitude_m := _read_xmp_altitude_m(xmp)) is not None:
        altitude_m = xmp_altitude_m
    void_flag = "EXIF GPSStatus is V (void)" if gps.get(GPS.GPSStatus) == "V" else ""
    if xmp.get("drone-dji:GpsStatus", "").lower() == "invalid":
        void_flag = "XMP GpsStatus is Invalid"
    return GpsTags(*position, altitude_m, void_flag)


def _read_exif_position(gps: Mapping[int, Any]) -> tuple[float, float] | None:
    latitude, longitude = (
        _sum_sexagesimal(gps.get(tag)) for tag in (GPS.GPSLatitude, GPS.GPSLongitude)
    )
    if latitude is None or longitude is None:
        return None
    latitude = _apply_hemisphere(latitude, gps, GPS.GPSLatitudeRef, "NS")
    longitude = _apply_hemisphere(longitude, gps, GPS.GPSLongitudeRef, "EW")
    datum = _read_text_tag(gps, GPS.GPSMapDatum)
    if _WGS84_NAME.fullmatch(re.sub(r"[^a-z\d]", "", datum.lower())):
        return latitude, longitude
    # Imported here, since the aircraft reads photos without the map-building libraries.
    from agcosplace_ros.sources.crs import shift_to_wgs84

    return shift_to_wgs84(datum, latitude, longitude)


def _sum_sexagesimal(value: Any) -> float | None:
    parts = [parse_rational(part) for part in (value[:3] if isinstance(value, tuple) else [value])]
    if not parts or None in parts:
        return None
    magnitude = sum(abs(part or 0) / 60**index for index, part in enumerate(parts))
    return -magnitude if any((part or 0) < 0 for part in parts) else magnitude


def _apply_hemisphere(degrees: float, gps: Mapping[int, Any], tag: GPS, letters: str) -> float:
    letter = _read_text_tag(gps, tag)[:1].upper()
    if degrees > 0 and letter not in tuple(letters):
        raise InputError(f"has no {tag.name} tag, so its hemisphere is unknown")
    return -abs(degrees) if letter == letters[1] else degrees


def _read_text_tag(gps: Mapping[int, Any], tag: int) -> str:
    value = gps.get(tag, "")
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip("\0 ")


def _read_xmp_position(xmp: Mapping[str, str]) -> tuple[float, float] | None:
    latitude, longitude = (
        next((_parse_xmp_degrees(v) for key, v in xmp.items() if pattern.fullmatch(key)), None)
        for pattern in (_XMP_LATITUDE, _XMP_LONGITUDE)
    )
    return (latitude, longitude) if latitude and longitude else None


def _parse_xmp_degrees(text: str) -> float | None:
    """Parse signed degrees, or the standard form 46,50.566N."""
    letter = text[-1:].upper()
    if letter not in tuple("NSEW"):
        return parse_rational(text)
    degrees = _sum_sexagesimal(tuple(text[:-1].split(",")))
    return -abs(degrees) if degrees and letter in "SW" else degrees


def _read_xmp_altitude_m(xmp: Mapping[str, str]) -> float | None:
    if (altitude_m := parse_rational(xmp.get("exif:GPSAltitude"))) is not None:
        return -altitude_m if xmp.get("exif:GPSAltitudeRef") == "1" else altitude_m
    values = (value for key, value in xmp.items() if key.endswith(":AbsoluteAltitude"))
    return parse_rational(next(values, None))
