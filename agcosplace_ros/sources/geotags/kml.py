"""Geotags in Google Earth's KML and KMZ. Links are compared with file names, never followed."""

import math
import re
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.geotags.tables.reader import GeotagEntry
from agcosplace_ros.sources.kml_documents import iterate_features
from agcosplace_ros.sources.photos.reader import is_photo
from agcosplace_ros.sources.text import parse_number

_LINK = re.compile(r"""(?:src|href) ?= ?["']([^"'<>]{1,500})""", re.IGNORECASE)


def read_kml(path: Path) -> list[GeotagEntry]:
    """Return one entry per placemark or photo overlay that has a Camera, a LookAt or a Point."""
    entries = []
    for feature in iterate_features(path, ("placemark", "photooverlay")):
        name = feature.findtext("name", "").strip()
        try:
            if entry := _parse_feature(feature, name):
                entries.append(entry)
        except InputError as error:
            raise InputError(f"{path}: placemark {name[:60]!r}: {error}") from error
        feature.clear()
    if len(entries) == 1:
        # A single-entry file also matches the photo with the same file stem.
        return [GeotagEntry((*entries[0].names, path.stem), entries[0].geotag)]
    return entries


def _parse_feature(feature: Element, name: str) -> GeotagEntry | None:
    links = [feature.findtext("icon/href", ""), *_LINK.findall(feature.findtext("description", ""))]
    links = [unquote(link.strip()) for link in links if is_photo(Path(link.strip()))]
    names = tuple(filter(None, (*links, name)))
    camera, look_at = feature.find("camera"), feature.find("lookat")
    points = feature.findall(".//point")
    if camera is not None:
        return GeotagEntry(names, _parse_view(camera, 0))
    # With a linked photo, Point is the camera position and LookAt is only a viewpoint.
    if look_at is not None and not (links and points):
        return GeotagEntry(names, _parse_view(look_at, _read_number(look_at, "range", 0)))
    if len(points) > 1:
        return GeotagEntry(names, None, f"its placemark has {len(points)} points")
    return GeotagEntry(names, _parse_point(points[0])) if points else None


def _read_number(parent: Element, tag: str, default: float | None = None) -> float:
    text = parent.findtext(tag, "").strip()
    number = parse_number(text) if text else default
    if number is None:
        raise InputError(f"its {tag} is {text[:30]!r}, which is not a number. Correct it.")
    return number


def _validate_position(latitude: float, longitude: float) -> tuple[float, float]:
    if abs(latitude) > 90:
        cause = "look swapped" if abs(longitude) <= 90 else "are impossible"
        raise InputError(
            f"latitude {latitude} and longitude {longitude} {cause}. KML puts longitude first."
        )
    return latitude, longitude


def _convert_altitude(
    parent: Element, altitude_m: float, up_m: float
) -> tuple[float | None, float | None]:
    """Return (altitude_m, height_agl_m) of the point `up_m` above `altitude_m`."""
    mode = parent.findtext("altitudemode", "").strip().lower()
    if mode == "absolute":
        return altitude_m + up_m, None
    height_m = up_m + (altitude_m if mode.startswith("relative") else 0)
    return None, height_m if height_m > 0 else None


def _parse_view(view: Element, range_m: float) -> Geotag:
    """Parse a Camera or LookAt. The camera is `range_m` behind the element's position."""
    latitude, longitude = _validate_position(
        _read_number(view, "latitude"), _read_number(view, "longitude")
    )
    heading, tilt, roll = (_read_number(view, tag, 0) for tag in ("heading", "tilt", "roll"))
    # In KML a tilt of zero looks straight down, and a positive roll is to the left.
    attitude = geo.make_enu_from_camera(heading, tilt - 90, -roll)
    east_m, north_m, up_m = (-range_m * attitude[:, 2]).tolist()
    degrees_per_m = math.degrees(1 / geo.EARTH_RADIUS_M)
    return Geotag(
        latitude + north_m * degrees_per_m,
        longitude + east_m * degrees_per_m / math.cos(math.radians(latitude)),
        *_convert_altitude(view, _read_number(view, "altitude", 0), up_m),
        attitude,
    )


def _parse_point(point: Element) -> Geotag:
    text = point.findtext("coordinates", "").strip()
    parts = re.split(r";|,\s" if re.search(r";|,\s.*,\s", text[:200]) else ",", text)
    numbers = [number for part in parts if (number := parse_number(part)) is not None]
    if len(numbers) != len(parts) or len(numbers) not in (2, 3):
        raise InputError(
            f"coordinates {text[:60]!r} are not longitude,latitude,altitude. Use decimal points."
        )
    longitude, latitude, altitude_m = [*numbers, 0][:3]
    position = _validate_position(latitude, longitude)
    # Viewers clamp a point without a mode to the ground, but its writer meant the altitude.
    if altitude_m and point.find("altitudemode") is None:
        return Geotag(*position, altitude_m)
    return Geotag(*position, *_convert_altitude(point, altitude_m, 0))
