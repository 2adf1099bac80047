"""CosPlace's file names, `@east@north@zone@letter@lat@lon@panorama@tile@heading@...@.jpg`."""

from dataclasses import dataclass
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.geotags.coordinates import BANDS, check_utm_range
from agcosplace_ros.sources.text import parse_number


@dataclass(frozen=True)
class CosPlaceName:
    east_m: float
    north_m: float
    zone: Zone | None = None
    latitude: float | None = None
    longitude: float | None = None
    heading_deg: float | None = None
    altitude_m: float | None = None

    def to_geotag(self) -> Geotag:
        """Raise `InputError` if the name has neither a UTM zone nor a latitude and longitude."""
        if self.zone:
            check_utm_range(self.east_m, self.north_m)
            return Geotag(*self.zone.to_latlon(self.east_m, self.north_m), self.altitude_m)
        if self.latitude is None or self.longitude is None:
            raise InputError("its name has neither a UTM zone and letter nor a latitude. Add them.")
        return Geotag(self.latitude, self.longitude, self.altitude_m)


def parse_cosplace_name(path: Path) -> CosPlaceName | None:
    """Return None for any other format. Directory names, which may contain `@`, are ignored."""
    fields = [*path.stem.split("@")[1:], *[""] * 12]
    east_m, north_m, number, _, latitude, longitude, _, _, heading_deg, _, _, height_m = map(
        parse_number, fields[:12]
    )
    if not path.name.startswith("@") or east_m is None or north_m is None:
        return None
    band, zone = fields[3].strip().upper(), None
    if number is not None and number in range(1, 61) and band in tuple(BANDS):
        zone = Zone(int(number), band >= "N")
    return CosPlaceName(east_m, north_m, zone, latitude, longitude, heading_deg, height_m)
