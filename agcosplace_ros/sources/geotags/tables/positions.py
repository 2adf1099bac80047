"""The WGS 84 positions in a geotag table."""

import math
import statistics
from collections.abc import Mapping
from functools import lru_cache

from pyproj import CRS
from pyproj.crs import ProjectedCRS
from pyproj.crs.coordinate_operation import UTMConversion

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import UTM_LATITUDES_DEG, Zone, compute_distance_m
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.crs import (
    WGS84,
    get_horizontal_unit_m,
    is_in_area_of_use,
    parse_crs,
    transform_to_latlon,
)
from agcosplace_ros.sources.errors import prefix_errors
from agcosplace_ros.sources.geotags import coordinates
from agcosplace_ros.sources.geotags.tables.rows import TableRows
from agcosplace_ros.sources.geotags.tables.title import Reference, parse_title

MAX_NEGLIGIBLE_SHIFT_M = 3.0
"""Modern datums, such as NAD83 and ETRS89, are within this distance of WGS 84."""
AREA_MARGIN_DEG = 0.5
MAX_AREA_EXCESS_DEG = 15.0
"""Norway uses UTM zone 33 up to 13 degrees past its border."""

Positions = dict[int, tuple[float, float]]
"""Keyed by line number."""


class PositionReader:
    def __init__(self, rows: TableRows, embedded: Mapping[int, Geotag]) -> None:
        """`embedded` holds the geotags in the photos themselves, by line number."""
        self._rows, self._layout, self._embedded = rows, rows.layout, embedded
        self.roles = "latitude", "longitude"
        self.horizontal_unit_m = 1.0
        """The unit of the eastings, once they have been read."""

    def read_positions(self) -> Positions:
        """Return (latitude, longitude) for each row that has a position."""
        has_degrees = {*self.roles} <= self._layout.columns.keys()
        positions = self._read_geographic() if has_degrees else None
        if positions is None:
            self.roles = "east", "north"
            positions = self._read_projected()
        _check_degrees(positions)
        return positions

    def _read_geographic(self) -> Positions | None:
        """Return None if the datum is ambiguous, and the projected columns are to be used."""
        latitudes, longitudes = map(self._read_degrees, self.roles, ("ns", "ew"))
        groups: dict[str, Positions] = {}
        for line in latitudes.keys() & longitudes.keys():
            definition = self._get_reference(line).crs if latitudes[line] else ""
            groups.setdefault(definition, {})[line] = latitudes[line], longitudes[line]
        positions = groups.pop("", {})
        for definition, listed in groups.items():
            _check_degrees(listed)
            crs = parse_crs(definition)
            points = {line: position[::-1] for line, position in listed.items()}
            shifted = self._transform_points(crs.geodetic_crs or crs, points)
            shift_m = statistics.median(compute_distance_m(listed[n], shifted[n]) for n in listed)
            has_grid = crs.is_projected or self._layout.reference.zone
            if has_grid and shift_m > MAX_NEGLIGIBLE_SHIFT_M:
                if {"east", "north"} <= self._layout.columns.keys():
                    return None
                raise InputError(
                    f"it names {crs.name}, so its degrees could be in that datum or in WGS 84, "
                    f"{shift_m:.0f} m apart. Name a geographic system instead, such as EPSG:4326."
                )
            positions |= listed if has_grid else shifted
        return positions

    def _read_degrees(self, role: str, hemispheres: str) -> dict[int, float]:
        heading = self._layout.headings[role]
        unit_deg = heading.get_unit_deg(self._layout.heading_names_crs) or 1
        values = {}
        for line in self._rows.lines:
            cell = self._rows.get_cell(line, role)
            letter = self._rows.get_cell(line, f"{role}_sign")[:1].lower()
            if (letter or heading.is_nmea) and cell[-1:].isdigit():
                if heading.is_nmea:
                    sign, cell = cell[: cell.startswith("-")], cell.lstrip("-")
                    cell = sign + "0" * (5 - len(cell.replace(",", ".").partition(".")[0])) + cell
                # A compass letter marks ddmm.mmm as NMEA.
                cell += hemispheres[0] if not letter or letter in hemispheres else ""
            with prefix_errors(f"line {line}"):
                degrees = coordinates.parse_degrees(cell, hemispheres)
            if degrees is not None:
                values[line] = (-abs(degrees) if letter == hemispheres[1] else degrees) * unit_deg
        # Where a column counts westwards, minus signs on all of its values are redundant.
        is_positive = any(value > 0 for value in values.values())
        if heading.is_negated and is_positive:
            return {line: -value for line, value in values.items()}
        return values

    def _read_projected(self) -> Positions:
        positions: Positions = {}
        groups: dict[str, Positions] = {}
        has_crs = self._layout.heading_names_crs
        stated_units_m = [
            None
            if (heading := self._layout.headings[role]).words in (("deg",), ("degrees",))
            else heading.get_unit_m(has_crs) or self._layout.reference.horizontal_unit_m
            for role in self.roles
        ]
        for line in self._rows.lines:
            (x, x_unit_m), (y, y_unit_m) = (self._rows.read_length(line, r) for r in self.roles)
            if x is None or y is None:
                continue
            if x == y == 0:
                positions[line] = 0, 0
                continue
            x_unit_m, y_unit_m = x_unit_m or stated_units_m[0], y_unit_m or stated_units_m[1]
            with prefix_errors(f"line {line}"):
                definition = self._find_row_crs(line, y * (y_unit_m or 1))
                crs_unit_m = get_horizontal_unit_m(parse_crs(definition))
            point = _convert_unit(x, x_unit_m, crs_unit_m), _convert_unit(y, y_unit_m, crs_unit_m)
            groups.setdefault(definition, {})[line] = point
            self.horizontal_unit_m = x_unit_m or crs_unit_m or 1
        for definition, points in groups.items():
            positions |= self._select_axis_order(parse_crs(definition), points)
        return positions

    def _get_reference(self, line: int) -> Reference:
        crs, datum = (self._rows.get_cell(line, role) for role in ("crs", "datum"))
        if not (crs or datum):
            return self._layout.reference
        return _parse_row_reference(crs, datum, self._layout.reference)

    def _find_row_crs(self, line: int, north_m: float) -> str:
        reference = self._get_reference(line)
        if reference.crs and not parse_crs(reference.crs).is_geographic:
            return reference.crs
        zone = self._rows.get_cell(line, "zone")
        if zone.isdigit() and (band := self._rows.get_cell(line, "band")):
            is_hemisphere = "hemisphere" in self._layout.headings["band"].text.lower()
            zone += " south" if is_hemisphere and band.upper() == "S" else f" {band}"
        if zone := reference.zone if reference.zone and (not zone or zone.isdigit()) else zone:
            return _make_utm_crs(coordinates.parse_zone(zone, north_m), reference.crs)
        if reference.crs:
            return reference.crs
        east, north = (self._layout.headings[role].text for role in self.roles)
        raise InputError(
            f"columns {east!r} and {north!r} could be in any coordinate system. Name them "
            "longitude and latitude, add a zone column (17N), or put a line such as EPSG:32617 "
            "above the header."
        )

    def _select_axis_order(self, crs: CRS, points: Positions) -> Positions:
        """Transform `points`, exchanging X and Y if the evidence makes X the northing."""
        if crs.is_geographic:
            return self._transform_points(crs, points)
        swapped = {line: point[::-1] for line, point in points.items()}
        first_axis = crs.axis_info[0]
        is_x_north = first_axis.direction in ("north", "south") or first_axis.abbrev == "Y"
        orders = [_transform(crs, points), _transform(crs, swapped)]
        is_inside = [_is_mostly_inside(crs, order, AREA_MARGIN_DEG) for order in orders]
        if is_x_north and self._layout.headings["east"].is_axis_letter:
            if lines := points.keys() & self._embedded.keys():
                tags = {n: (self._embedded[n].latitude, self._embedded[n].longitude) for n in lines}
                return min(orders, key=lambda order: _compute_median_distance_m(tags, order))
            if sum(is_inside) == 1:
                return orders[is_inside.index(True)]
            raise InputError(
                f"in {crs.name} the first axis points north, so X and Y could be in either order. "
                "Name the columns easting and northing."
            )
        line, (x, y) = sorted(points.items(), key=lambda item: item[1])[len(points) // 2]
        with prefix_errors(f"line {line}"):
            if (crs.utm_zone and crs.area_of_use is None) or crs.name.startswith("WGS 84 / UTM"):
                coordinates.check_utm_range(
                    *(v * first_axis.unit_conversion_factor for v in (x, y))
                )
            if is_inside == [False, True]:
                raise InputError(
                    f"easting {x:.0f} and northing {y:.0f} look swapped. Check the columns' order."
                )
        return self._transform_points(crs, points)

    def _transform_points(self, crs: CRS, points: Positions) -> Positions:
        positions = _transform(crs, points)
        if crs.is_geographic:
            _check_degrees({line: point[::-1] for line, point in points.items()})
        if not _is_mostly_inside(crs, positions, MAX_AREA_EXCESS_DEG):
            raise InputError(
                f"its positions are impossible in {crs.name}, or far outside the region of that "
                "system. Check it, the units and the columns' order."
            )
        return positions


@lru_cache(maxsize=256)
def _parse_row_reference(crs: str, datum: str, title: Reference) -> Reference:
    reference = parse_title([f"EPSG:{crs}" if crs.isdigit() else f"CRS {crs}"] if crs else [])
    if datum:
        reference = reference.merge(parse_title([f"Datum {datum}"]))
    return reference.merge(title)


@lru_cache(maxsize=128)
def _make_utm_crs(zone: Zone, datum: str) -> str:
    if not datum or parse_crs(datum).equals(WGS84):
        return f"EPSG:{zone.epsg}"
    conversion = UTMConversion(str(zone.number), "N" if zone.northern else "S")
    geodetic = parse_crs(datum)
    return ProjectedCRS(conversion, f"{geodetic.name} / UTM {zone}", geodetic_crs=geodetic).to_wkt()


def _convert_unit(value: float, unit_m: float | None, crs_unit_m: float | None) -> float:
    # "ft" means the CRS's own foot: the two differ by 2 ppm, which is metres in a state plane.
    if not (unit_m and crs_unit_m) or math.isclose(unit_m, crs_unit_m, rel_tol=1e-4):
        return value
    return value * unit_m / crs_unit_m


def _transform(crs: CRS, points: Positions) -> Positions:
    return dict(zip(points, transform_to_latlon(crs, list(points.values())), strict=True))


def _is_mostly_inside(crs: CRS, positions: Positions, margin_deg: float) -> bool:
    samples = list(positions.values())[:: len(positions) // 100 + 1]
    return sum(is_in_area_of_use(crs, *p, margin_deg) for p in samples) >= len(samples) / 2


def _compute_median_distance_m(tags: Positions, positions: Positions) -> float:
    return statistics.median(
        compute_distance_m(tag, positions[line])
        if math.isfinite(sum(positions[line]))
        else math.inf
        for line, tag in tags.items()
    )


def _check_degrees(positions: Positions) -> None:
    """Reject the table if most positions are invalid. One invalid row only skips its photo."""
    south, north = UTM_LATITUDES_DEG
    nonzero = {line: position for line, position in sorted(positions.items()) if any(position)}
    invalid = [
        n for n, (lat, lon) in nonzero.items() if abs(lon) > 360 or not south <= lat <= north
    ]
    if len(invalid) > len(nonzero) / 2:
        line, (latitude, longitude) = invalid[0], nonzero[invalid[0]]
        if south <= longitude <= north and abs(latitude) <= 180:
            raise InputError(
                f"line {line}: latitude {latitude} and longitude {longitude} look swapped. "
                "Exchange the two columns or their headings."
            )
        raise InputError(
            f"line {line}: {latitude} and {longitude} are not a latitude and a longitude. For UTM, "
            "name the columns easting, northing and zone; for ddmm.mmm, add (NMEA) to the headings."
        )
    if len(nonzero) > 1 and not any(lat % 1 or lon % 1 for lat, lon in nonzero.values()):
        raise InputError(
            "every position is in whole degrees, as if split at a decimal comma. "
            "Use decimal points, or another separator."
        )
