"""Lines, points and polygons in KML, KMZ (DJI's WPML too), GPX and GeoJSON."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.crs import parse_crs, transform_to_latlon
from agcosplace_ros.sources.kml_documents import iterate_features
from agcosplace_ros.sources.routes.route import AltitudeReference, Plan, Waypoint
from agcosplace_ros.sources.text import parse_number

_KML_REFERENCES = {
    "absolute": AltitudeReference.SEA_LEVEL,
    "relativetoground": AltitudeReference.TERRAIN,
    "relativetoseafloor": AltitudeReference.TERRAIN,
}
_DJI_REFERENCES = {
    "relativetostartpoint": AltitudeReference.HOME,
    "realtimefollowsurface": AltitudeReference.TERRAIN,
    "abovegroundlevel": AltitudeReference.TERRAIN,
    "egm96": AltitudeReference.SEA_LEVEL,
}
_DJI_SETTINGS = (
    *("heightmode", "executeheightmode", "globalheight", "globalshootheight"),
    *("autoflightspeed", "takeoffrefpoint"),
)


@dataclass
class Geometries:
    lines: list[Waypoint] = field(default_factory=list)
    """All lines, joined in file order."""
    points: list[Waypoint] = field(default_factory=list)
    polygons: list[list[Waypoint]] = field(default_factory=list)
    """Outer rings."""
    dji_plan: Plan | None = None

    def to_plan(self) -> Plan:
        """Points beside a line are labels, not waypoints."""
        return self.dji_plan or Plan(self.lines or self.points)


def read_kml_geometries(path: Path) -> Geometries:
    geometries, dji = Geometries(), _DjiMission()
    for element in iterate_features(path, ("placemark", *_DJI_SETTINGS)):
        if element.tag != "placemark":
            dji.settings[element.tag] = (element.text or "").strip().lower()
            continue
        for line in element.iter("linestring"):
            geometries.lines += _parse_kml_geometry(line)
        for track in element.iter("track"):
            geometries.lines += _parse_kml_geometry(track)
        for ring in element.iterfind(".//outerboundaryis/linearring"):
            geometries.polygons.append(_parse_kml_geometry(ring))
        for point in element.iter("point"):
            geometries.points += (waypoints := _parse_kml_geometry(point))
            for waypoint in waypoints:
                dji.add_waypoint(waypoint, element)
    geometries.dji_plan = dji.make_plan()
    return geometries


def _parse_kml_geometry(geometry: Element) -> list[Waypoint]:
    reference = _KML_REFERENCES.get(geometry.findtext("altitudemode", "").strip().lower())
    text = re.sub(r"\s*,\s*", ",", geometry.findtext("coordinates", ""))
    tuples = [entry.strip(",").split(",") for entry in text.split()]
    tuples += [(coordinate.text or "").split() for coordinate in geometry.iter("coord")]
    waypoints = []
    for values in tuples:
        if len(values) not in (2, 3):
            raise InputError(
                f"coordinates {','.join(values)[:60]!r} are not longitude,latitude,altitude. "
                "Use decimal points."
            )
        longitude, latitude, *altitude_m = map(_require_number, values)
        has_altitude = reference and altitude_m
        waypoints.append(
            Waypoint(
                latitude,
                longitude,
                altitude_m[0] if has_altitude else None,
                reference or AltitudeReference.HOME,
            )
        )
    return waypoints


class _DjiMission:
    """waylines.wpml holds what is flown. template.kml holds what was planned, and the geoid."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = defaultdict(str)
        self._flown: list[tuple[Waypoint, str]] = []
        self._planned: list[Waypoint] = []
        self._geoid_height_m: float | None = None

    def add_waypoint(self, point: Waypoint, placemark: Element) -> None:
        flown_m, height_m, ellipsoid_m = (
            parse_number(placemark.findtext(tag, ""))
            for tag in ("executeheight", "height", "ellipsoidheight")
        )
        if flown_m is not None:
            mode = self.settings["executeheightmode"]
            self._flown.append((replace(point, altitude_m=flown_m), mode))
        elif mode := self.settings["heightmode"]:
            if mode == "egm96" and height_m is not None and ellipsoid_m is not None:
                self._geoid_height_m = ellipsoid_m - height_m
            if placemark.findtext("useglobalheight", "").strip() == "1":
                height_m = parse_number(self.settings["globalheight"])
            self._planned.append(self._apply_mode(replace(point, altitude_m=height_m), mode))

    def make_plan(self) -> Plan | None:
        waypoints = [self._apply_mode(*entry) for entry in self._flown] or self._planned
        if not waypoints:
            return None
        take_off = [parse_number(text) for text in self.settings["takeoffrefpoint"].split(",")]
        home = None
        if len(take_off) == 3 and take_off[0] and take_off[1]:
            home = self._convert_to_sea_level(Waypoint(take_off[0], take_off[1], take_off[2]))
        return Plan(waypoints, home, parse_number(self.settings["autoflightspeed"]))

    def _apply_mode(self, waypoint: Waypoint, mode: str) -> Waypoint:
        if mode in _DJI_REFERENCES:
            return replace(waypoint, reference=_DJI_REFERENCES[mode])
        if mode == "wgs84" and self.settings["heightmode"] == "abovegroundlevel":
            planned = self.settings["globalshootheight"] or self.settings["globalheight"]
            return Waypoint(
                waypoint.latitude,
                waypoint.longitude,
                parse_number(planned),
                AltitudeReference.TERRAIN,
            )
        if mode == "wgs84":
            return self._convert_to_sea_level(waypoint)
        return replace(waypoint, altitude_m=None)

    def _convert_to_sea_level(self, waypoint: Waypoint) -> Waypoint:
        """`waypoint.altitude_m` is above the ellipsoid, which is up to 100 m from sea level."""
        if waypoint.altitude_m is None or self._geoid_height_m is None:
            return replace(waypoint, altitude_m=None)
        altitude_m = waypoint.altitude_m - self._geoid_height_m
        return replace(waypoint, altitude_m=altitude_m, reference=AltitudeReference.SEA_LEVEL)


def read_gpx_geometries(path: Path) -> Geometries:
    points: dict[str, list[Waypoint]] = defaultdict(list)
    for element in iterate_features(path, ("rtept", "trkpt", "wpt")):
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        latitude, longitude = (_require_number(attributes.get(key, "")) for key in ("lat", "lon"))
        elevation = element.findtext("ele", "").strip()
        altitude_m = _require_number(elevation) if elevation else None
        points[element.tag].append(
            Waypoint(latitude, longitude, altitude_m, AltitudeReference.SEA_LEVEL)
        )
    return Geometries(points["rtept"] or points["trkpt"], points["wpt"])


def parse_geojson_geometries(document: dict[str, Any]) -> Geometries:
    """A third coordinate is not used: GeoJSON's writers disagree about its datum."""
    crs_name = (document.get("crs") or {}).get("properties", {}).get("name")

    def convert_positions(positions: list[list[float]]) -> list[Waypoint]:
        points = [(float(x), float(y)) for x, y, *_ in positions]
        if crs_name and points:
            return [Waypoint(*each) for each in transform_to_latlon(parse_crs(crs_name), points)]
        return [Waypoint(y, x) for x, y in points]

    geometries = Geometries()
    for kind, coordinates in _iterate_geojson(document):
        if kind == "point":
            geometries.points += convert_positions([coordinates])
        elif kind == "linestring":
            geometries.lines += convert_positions(coordinates)
        elif kind == "polygon":
            geometries.polygons.append(convert_positions(coordinates[0]))
    return geometries


def _iterate_geojson(node: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    kind = node["type"].lower()
    if kind.startswith("multi"):
        yield from ((kind.removeprefix("multi"), part) for part in node["coordinates"])
    elif "coordinates" in node:
        yield kind, node["coordinates"]
    for child in *node.get("features", ()), *node.get("geometries", ()), node.get("geometry"):
        if child:
            yield from _iterate_geojson(child)


def _require_number(text: str) -> float:
    if (number := parse_number(text)) is None:
        raise InputError(f"coordinate {text[:30]!r} is not a number. Correct it.")
    return number
