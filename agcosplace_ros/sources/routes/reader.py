"""A route or an area from any supported file."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import shapely

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import UTM_LATITUDES_DEG, compute_distance_m
from agcosplace_ros.sources.kml_documents import KML_SUFFIXES
from agcosplace_ros.sources.routes import geometries, ground_stations
from agcosplace_ros.sources.routes.geometries import Geometries
from agcosplace_ros.sources.routes.route import MAX_FILE_MB, MAX_WAYPOINTS, Plan, Route, Waypoint
from agcosplace_ros.sources.text import parse_number, read_text

MAX_EXTENT_M = 500_000
"""From home. A map has one UTM zone, whose scale error passes 0.5% at about this distance."""
MAX_LENGTH_M = 5_000_000
"""An assumed limit, which bounds the number of samples."""
_FORMATS = ".plan, .waypoints, KML, KMZ, GPX or GeoJSON"


def read_route(path: Path | str) -> Route:
    """Return the planned route, with the legs from and to home added."""
    path = Path(path).expanduser()
    with _name_file_in_errors(path):
        content = _read_content(path)
        plan = content if isinstance(content, Plan) else content.to_plan()
        if not plan.waypoints:
            raise InputError("holds no waypoints or lines. For a polygon, use --area.")
        first, last = plan.waypoints[0], plan.waypoints[-1]
        home = plan.home or first
        outbound, inbound = (
            replace(end, latitude=home.latitude, longitude=home.longitude) for end in (first, last)
        )
        waypoints = tuple(key for key, _ in groupby([outbound, *plan.waypoints, inbound]))
        _check_limits(waypoints)
    return Route(path.name, waypoints, plan.home.altitude_m if plan.home else None, plan.speed_m_s)


def read_area(area: Path | str) -> shapely.Geometry:
    """Return polygons in (longitude, latitude) from a file, WKT, or WEST,SOUTH,EAST,NORTH."""
    text = str(area).strip()
    numbers = [parse_number(part) for part in re.split(r"[\s;]+|,\s+", text)]
    if len(numbers) != 4 or None in numbers:
        numbers = [parse_number(part) for part in text.split(",")]
    is_wkt = re.match(r"(multi)?polygon\b.*\(", text, re.IGNORECASE)
    source = "--area" if is_wkt or None not in numbers else Path(text).expanduser()
    with _name_file_in_errors(source):
        if isinstance(source, Path):
            content = _read_content(source)
            if isinstance(content, Plan) or not content.polygons:
                raise InputError("holds no polygon. For waypoints or a line, use --route.")
            rings = [[(p.longitude, p.latitude) for p in ring] for ring in content.polygons]
            polygons = [shapely.Polygon(ring) for ring in rings]
        else:
            polygons = [shapely.from_wkt(text) if is_wkt else _make_box(numbers)]
        union = shapely.union_all(shapely.make_valid(polygons))
        if not union.area > 0:
            raise InputError("encloses no ground. Give at least three distinct corners.")
        west, south, east, north = union.bounds
        _check_limits((Waypoint(south, west), Waypoint(north, east)))
    return union


def _make_box(numbers: list[float | None]) -> shapely.Polygon:
    edges = [number for number in numbers if number is not None]
    if len(edges) != 4 or edges[0] >= edges[2] or edges[1] >= edges[3]:
        raise InputError("is not a box. Give WEST,SOUTH,EAST,NORTH in degrees, in that order.")
    return shapely.box(*edges)


def _read_content(path: Path) -> Plan | Geometries:
    if not path.is_file():
        raise InputError(f"no such file. Give a {_FORMATS} file.")
    if path.suffix.lower() in (*KML_SUFFIXES, ".wpml"):
        return geometries.read_kml_geometries(path)
    if path.suffix.lower() == ".gpx":
        return geometries.read_gpx_geometries(path)
    text = read_text(path, MAX_FILE_MB)
    if text.lstrip().startswith("{"):
        document = json.loads(text)
        if "mission" in document:
            return ground_stations.parse_qgc_plan(document)
        return geometries.parse_geojson_geometries(document)
    if ground_stations.is_waypoints_text(text):
        return ground_stations.parse_waypoints(text)
    raise InputError(f"is not a {_FORMATS} file. Export it as one.")


def _check_limits(waypoints: tuple[Waypoint, ...]) -> None:
    if len(waypoints) > MAX_WAYPOINTS:
        raise InputError(f"has over the limit of {MAX_WAYPOINTS:,} waypoints. Simplify it.")
    positions = [(waypoint.latitude, waypoint.longitude) for waypoint in waypoints]
    for waypoint, position in zip(waypoints, positions, strict=True):
        if not UTM_LATITUDES_DEG[0] <= waypoint.latitude <= UTM_LATITUDES_DEG[1]:
            raise InputError(f"latitude {waypoint.latitude} is outside UTM. Check the axis order.")
        if not math.isfinite(waypoint.altitude_m or 0):
            raise InputError(f"the altitude at {position} is {waypoint.altitude_m}. Correct it.")
        if compute_distance_m(positions[0], position) > MAX_EXTENT_M:
            raise InputError(
                f"{position} is over the limit of {MAX_EXTENT_M // 1000} km from {positions[0]}. "
                "Correct the home position or that point, or split the file."
            )
    if sum(compute_distance_m(*leg) for leg in pairwise(positions)) > MAX_LENGTH_M:
        raise InputError(f"is over the limit of {MAX_LENGTH_M // 1000:,} km long. Split it.")


@contextmanager
def _name_file_in_errors(source: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {str(error).removeprefix(f'{source}: ')}") from error
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
        shapely.errors.ShapelyError,
    ) as error:
        # JSON of the wrong structure fails wherever a value is first used.
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:120]
        raise InputError(f"{source}: is malformed ({cause}). Export it again.") from error
