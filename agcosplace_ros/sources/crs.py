"""Coordinate reference systems (CRS) and their units, as PROJ defines them."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from pyproj import CRS, Transformer
from pyproj.database import get_units_map, query_crs_info
from pyproj.enums import PJType
from pyproj.exceptions import ProjError

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array

WGS84 = "EPSG:4326"
WGS84_SEMI_MAJOR_M = 6_378_137
FOOT_M = 0.3048

_UNIT_ALIASES = {"feet": "foot", "meter": "metre", "metres": "metre", "meters": "metre"}
_US_FOOT_NAMES = ("ftus", "usft", "usfoot", "footus", "surveyfoot", "sft")


@lru_cache(maxsize=64)
def parse_crs(text: str) -> CRS:
    """Parse an authority code, WKT or a PROJ string."""
    if text.lstrip().startswith("+") and re.search(r"[/\\]", text):
        raise InputError("its PROJ string names a file by path. Use an EPSG code or WKT.")
    try:
        return CRS.from_user_input(text)
    except (ProjError, UnicodeError) as error:
        raise InputError(
            f"its coordinate system {text[:60]!r} is unknown. Use an EPSG code, WKT or a PROJ "
            "string."
        ) from error


@lru_cache(maxsize=32)
def make_transformer(crs_definition: str) -> Transformer:
    """Return the transformation from (east, north) in a CRS to WGS 84 (longitude, latitude)."""
    crs = parse_crs(crs_definition)
    # PROJ's ballpark transformation omits the datum shift, which is hundreds of metres unless
    # the ellipsoid is that of WGS 84.
    is_geocentric = crs.ellipsoid and crs.ellipsoid.semi_major_metre == WGS84_SEMI_MAJOR_M
    try:
        if crs.is_geographic or crs.is_projected:
            return Transformer.from_crs(
                crs.to_2d(), WGS84, always_xy=True, allow_ballpark=bool(is_geocentric)
            )
    except ProjError:
        pass
    raise InputError(
        f"its CRS ({crs.name[:60]}) is a local grid, or has a datum with no known shift to "
        "WGS 84. Use an EPSG code, or add +towgs84."
    )


def transform_to_lonlat(crs_definition: str, points: Array) -> Array:
    """Transform (N, 2) eastings and northings to WGS 84 longitudes and latitudes."""
    return np.column_stack(make_transformer(crs_definition).transform(points[:, 0], points[:, 1]))


def transform_from_lonlat(crs_definition: str, lonlat: Array) -> Array:
    transformer = make_transformer(crs_definition)
    return np.column_stack(transformer.transform(lonlat[:, 0], lonlat[:, 1], direction="INVERSE"))


def transform_to_latlon(
    crs: CRS, points: Sequence[tuple[float, float]]
) -> list[tuple[float, float]]:
    """Transform (east, north) to (latitude, longitude). An impossible point becomes infinite."""
    lonlat = transform_to_lonlat(crs.srs, np.array(points, float))
    return [(latitude, longitude) for longitude, latitude in lonlat.tolist()]


def is_in_area_of_use(crs: CRS, latitude: float, longitude: float, margin_deg: float) -> bool:
    if not (abs(latitude) <= 90 and abs(longitude) <= 360):
        return False
    if (area := crs.area_of_use) is None:
        return True
    width_deg = area.east - area.west + (360 if area.east < area.west else 0)
    return (
        area.south - margin_deg <= latitude <= area.north + margin_deg
        and (longitude - area.west + margin_deg) % 360 <= width_deg + 2 * margin_deg
    )


def get_horizontal_unit_m(crs: CRS) -> float | None:
    """Return the length of one coordinate unit, or None for a geographic CRS."""
    return crs.axis_info[0].unit_conversion_factor if crs.is_projected else None


def get_vertical_unit_m(crs: CRS) -> float | None:
    """Return the upward length of one unit of the vertical axis, or None if there is none."""
    for axis in crs.axis_info:
        if axis.direction in ("up", "down"):
            return axis.unit_conversion_factor * (1 if axis.direction == "up" else -1)
    return None


def parse_length_unit(text: str) -> float | None:
    """Return the metres in a unit such as "cm", "feet" or "US survey foot", or None."""
    name = re.sub(r"[^a-z]", "", text.lower())
    name = re.sub(r"(feet|meters?|metres)", lambda match: _UNIT_ALIASES[match[0]], name)
    units_m = _load_length_units()
    return units_m.get(name) or units_m.get(name.removesuffix("s"))


@cache
def _load_length_units() -> dict[str, float]:
    units_m = {"decimetre": 0.1, "dm": 0.1, "internationalfoot": FOOT_M}
    for unit in get_units_map(auth_name="EPSG", category="linear").values():
        for name in filter(None, (unit.name, unit.proj_short_name)):
            units_m[re.sub(r"[^a-z]", "", name.lower())] = unit.conv_factor
    return units_m | dict.fromkeys(_US_FOOT_NAMES, units_m["ussurveyfoot"])


@cache
def load_crs_names() -> dict[str, str]:
    """Map the name of each EPSG system, in lower case and without punctuation, to its code."""
    types = [PJType.COMPOUND_CRS, PJType.PROJECTED_CRS, PJType.GEOGRAPHIC_2D_CRS]
    return {_normalize_name(crs.name): f"EPSG:{crs.code}" for crs in query_crs_info("EPSG", types)}


def shift_to_wgs84(datum_name: str, latitude: float, longitude: float) -> tuple[float, float]:
    code = load_crs_names().get(_normalize_name(datum_name))
    if not code or not (crs := parse_crs(code)).is_geographic:
        raise InputError(f"has a position in the unknown datum {datum_name[:30]!r} (GPSMapDatum)")
    return transform_to_latlon(crs, [(longitude, latitude)])[0]


def _normalize_name(name: str) -> str:
    return re.sub(r"[^a-z\d]", "", name.lower())
