"""Coordinate systems, units and hemispheres that a table states in its title or headings."""

import numpy as np
import pytest
from pyproj import CRS, Transformer
from sample_files import compute_error_m

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import compute_camera_heading_deg
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.geotags.tables.reader import read_table

OHIO, MADRID, TOKYO = (41.0351, -83.3051), (40.4168, -3.7038), (35.736, 139.539)
DULUTH, LONDON, MUNICH = (46.8427, -91.994), (51.5, -0.12), (48.14, 11.58)
FEET_PROJ = (
    "+proj=lcc +lat_1=48.63333333333333 +lat_2=47.03333333333333 +lat_0=46.5 +lon_0=-93.1 "
    "+x_0=800000 +y_0=100000 +ellps=GRS80 +to_meter=0.3048006096012192 +no_defs"
)
ROTATED_PROJ = "+proj=omerc +lat_0=41 +lonc=-83 +alpha=30 +gamma=10 +no_uoff +datum=WGS84"
UTM_WKT = CRS("EPSG:32617").to_wkt("WKT1_GDAL")


@pytest.fixture
def read_first(tmp_path):
    def read_geotag(text, embedded=None):
        (tmp_path / "tags.csv").write_text(text)
        return read_table(tmp_path / "tags.csv", lambda name: embedded)[0].geotag

    return read_geotag


def project_position(position, crs):
    return Transformer.from_crs("EPSG:4326", crs, always_xy=True).transform(*position[::-1])


@pytest.mark.parametrize(
    ("title", "crs", "position"),
    [
        ("ED50 / UTM zone 30N", "EPSG:23030", MADRID),
        ('"Coordinates: UTM 30N, ED-50",,', "EPSG:23030", MADRID),
        ("ED_1950_UTM_Zone_30N", "EPSG:23030", MADRID),
        ("Datum: ED50\nUTM zone 30 north", "EPSG:23030", MADRID),
        ("Tokyo UTM zone 54N", "EPSG:3095", TOKYO),
        ("Tokyo field survey\nUTM zone 54N", "EPSG:32654", TOKYO),
        ("Datum: 12.03.2024\nUTM 32N", "EPSG:32632", MUNICH),
        ("NAD27 UTM17N", "EPSG:26717", OHIO),
        ("OSGB36 / British National Grid", "EPSG:27700", LONDON),
        ("NAD83 / Minnesota North (ftUS)", "EPSG:26849", DULUTH),
        ("WGS 84 / UTM zone 19S", "EPSG:32719", (-53.1, -70.9)),
        ("UTM zone 56S", "EPSG:32756", (-33.9, 151.2)),
        ("ESRI:102722", "ESRI:102722", OHIO),
        (FEET_PROJ, FEET_PROJ, DULUTH),
        (ROTATED_PROJ, ROTATED_PROJ, OHIO),
        (f"# CoordinateSystem: {UTM_WKT}", "EPSG:32617", OHIO),
        ('"' + UTM_WKT.replace('"', '""') + '",,', "EPSG:32617", OHIO),
        (CRS("EPSG:31468").to_wkt(), "EPSG:31468", MUNICH),
    ],
    ids=lambda value: str(value)[:30],
)
def test_title_names_the_crs(read_first, title, crs, position):
    x, y = project_position(position, crs)
    geotag = read_first(f"{title}\n#Label,X/Easting,Y/Northing\na.jpg,{x},{y}")
    assert compute_error_m(geotag, position) < 0.05


@pytest.mark.parametrize(
    "template",
    [
        "ED50\nimage,lat,lon\na.jpg,{y},{x}",
        "EPSG:4230\na.jpg {x} {y}",
        "image,Latitude (ED50),Longitude (ED50)\na.jpg,{y},{x}",
        "image,lat_ed50,lon_ed50\na.jpg,{y},{x}",
        "image,lat,lon,datum\na.jpg,{y},{x},ED50",
        "image,lat,lon,epsg\na.jpg,{y},{x},4230",
        "EPSG:23030\nimage,lat,lon,easting,northing\na.jpg,{y},{x},{east},{north}",
        "ED50\nimage,easting,northing,zone\na.jpg,{east},{north},30T",
        "image,X (EPSG:23030),Y (EPSG:23030)\na.jpg,{east},{north}",
        "EPSG:23030\nimage,easting_km,northing_km\na.jpg,{east_km},{north_km}",
    ],
)
def test_datum_is_applied_wherever_it_is_stated(read_first, template):
    (x, y), (east, north) = (project_position(MADRID, crs) for crs in ("EPSG:4230", "EPSG:23030"))
    values = {"east_km": east / 1000, "north_km": north / 1000}
    geotag = read_first(template.format(x=x, y=y, east=east, north=north, **values))
    assert compute_error_m(geotag, MADRID) < 0.05


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("Latitude (°N),Longitude (°W)", "41.0351,83.3051"),
        ("Lat N,Long W", "41.0351,83.3051"),
        ("lat_north,lon_west", "41.0351,-83.3051"),
        ("Latitude [deg],Longitude [deg E]", "41.0351,-83.3051"),
        ("Latitude (decimal degrees),Longitude (WGS 84)", "41.0351,-83.3051"),
        ("latitude/Y,longitude/X", "41.0351,-83.3051"),
        ("lat,lon", "4102.106N,08318.306W"),
        ("lat,lon", "410206.36N,0831818.36W"),
        ("lat,lon", "N 41 02.106,W 83 18.306"),
        ("lat,N/S,lon,E/W", "4102.106,N,8318.306,W"),
        ("lat (NMEA),lon (NMEA)", "4102.106,-8318.306"),
        ("lat_e7,lon (degE7)", "410351000,-833051000"),
        ("lat (rad),lon (rad)", ",".join(map(str, np.radians(OHIO)))),
    ],
)
def test_notations_of_degrees(read_first, headings, cells):
    assert compute_error_m(read_first(f"image,{headings}\na.jpg,{cells}"), OHIO) < 0.05


@pytest.mark.parametrize(
    ("title", "headings", "cells", "altitude_m", "height_m"),
    [
        ("", "Altitude (ft MSL),Height AGL (ft above takeoff)", "1000,230", 304.8, 70.104),
        ("", "altitude_ft_navd88,Altitude above takeoff (m)", "1000,70", 304.8, 70),
        ("", "Elevation [US survey feet]", '"10,000"', 3048.006, None),
        ("", "alt_mm,relative_alt_cm", "304800,7000", 304.8, 70),
        ("", "Altitude in feet", "1000", 304.8, None),
        ("", "height (m ü. M.)", "304.8", 304.8, None),
        ("", "Height (AGL)", "70", None, 70),
        ("", "altitude,agl", "1000 ft,230'", 304.8, 70.104),
        ("", "GPSAltitude", "12 m Below Sea Level", -12, None),
        ("", "GPSAltitude,GPSAltitudeRef", "12,1", -12, None),
        ("", "elevation_ground,alt_error,height/Z", "250,2,304.8", 304.8, None),
        ("Heights in feet", "altitude,agl", "1000,230", 304.8, 70.104),
        ("Flight altitude 230 ft", "altitude", "304.8", 304.8, None),
        ("EPSG:4269+6360", "altitude", "1000", 304.8006, None),
    ],
)
def test_units_of_altitude_and_height(read_first, title, headings, cells, altitude_m, height_m):
    geotag = read_first(f"{title}\nimage,lat,lon,{headings}\na.jpg,41.0351,-83.3051,{cells}")
    assert (geotag.altitude_m, geotag.height_agl_m) == pytest.approx((altitude_m, height_m))


@pytest.mark.parametrize(
    ("title", "headings", "cells"),
    [
        ("", "yaw (rad),pitch (rad),roll (rad)", "1.5708,0.02,0.01"),
        ("", "yaw_rad,pitch_rad,roll_rad", "1.5708,0.02,0.01"),
        ("Angles in radians", "yaw,pitch,roll", "1.5708,0.02,0.01"),
        ("", "Heading (gon),pitch (°),roll", "100,1,0.5°"),
        ("", "GimbalYaw (cdeg),GimbalPitch (cdeg),GimbalRoll (cdeg)", "9000,-8900,0"),
    ],
)
def test_units_of_angles(read_first, title, headings, cells):
    geotag = read_first(f"{title}\nimage,lat,lon,{headings}\na.jpg,41.5,-83.5,{cells}")
    assert compute_camera_heading_deg(geotag.R_enu_from_camera) == pytest.approx(90, abs=0.1)
    assert geotag.R_enu_from_camera[2, 2] < -0.99


def test_unlabelled_radians_give_no_attitude(read_first):
    rows = "a.jpg,41.5,-83.5,1.57,0.02,0.01\nb.jpg,41.6,-83.5,-1.57,0.02,0.01"
    assert read_first(f"image,lat,lon,yaw,pitch,roll\n{rows}").R_enu_from_camera is None


@pytest.mark.parametrize("is_x_north", [True, False])
def test_embedded_tags_or_the_area_of_use_resolve_the_axis_order(read_first, is_x_north):
    def make_table(position, crs):
        x, y = project_position(position, crs)[:: -1 if is_x_north else 1]
        return f"{crs}\nimage,X,Y\na.jpg,{x},{y}"

    assert compute_error_m(read_first(make_table(TOKYO, "EPSG:6677"), Geotag(*TOKYO)), TOKYO) < 0.05
    assert compute_error_m(read_first(make_table(MUNICH, "EPSG:31468")), MUNICH) < 0.05
    with pytest.raises(InputError, match="X and Y could be in either order"):
        read_first(make_table(TOKYO, "EPSG:6677"))


def test_embedded_altitude_resolves_feet_or_metres(read_first):
    x, y = project_position(DULUTH, "EPSG:26849")
    embedded = Geotag(*DULUTH, 199)
    for z in 656.17, 200:
        altitude_m = read_first(f"EPSG:26849\na.jpg {x} {y} {z}", embedded).altitude_m
        assert altitude_m == pytest.approx(200, abs=0.01)
    assert read_first(f"EPSG:26849\nheights in metres\na.jpg {x} {y} 656").altitude_m == 656


@pytest.mark.parametrize(
    ("text", "embedded"),
    [
        ("EPSG:26849\na.jpg 2901000 455000 656", None),
        ("image,lat,lon,alt,agl (ft)\na.jpg,41.5,-83.5,1000,230", None),
        ("image,lat,lon,alt\na.jpg,46.8427,-91.994,656", Geotag(*DULUTH, 199)),
    ],
)
def test_altitude_of_ambiguous_unit_is_unknown_and_reported(tmp_path, text, embedded):
    (tmp_path / "tags.csv").write_text(text)
    (entry,) = read_table(tmp_path / "tags.csv", lambda name: embedded)
    assert entry.geotag.altitude_m is None and "feet or metres" in entry.warning


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("UTM zone 54S\nimage,easting,northing\na.jpg,500123,4150123", "north or south.*band"),
        ("UTM zone 17\nimage,easting,northing\na.jpg,306000,4545000", "north or south"),
        ("Old Harbour / UTM zone 17N\nimage,x,y\na.jpg,306000,4545000", "Old Harbour.*unknown"),
        ("Datum: Old Harbour\nimage,lat,lon\na.jpg,41.5,-83.5", "Old Harbour.*unknown"),
        ("+proj=utm +zone=30 +ellps=intl\na.jpg 440291 4474254", "no known shift"),
        ("+proj=utm +zone=30 +nadgrids=/a/b.gsb\na.jpg 440291 4474254", "file by path"),
        ('LOCAL_CS["site",UNIT["metre",1]]\nimage,x,y\na.jpg,10.5,20.5', "local grid"),
        ("ED50 / UTM zone 30N\nimage,lat,lon\na.jpg,40.4,-3.7", "that datum or in WGS 84"),
        ("EPSG:25832\nimage,easting,northing\na.jpg,5300000,500000", "swapped"),
        ("EPSG:27700\nimage,easting,northing\na.jpg,306000,4545000", "far outside"),
        ("image,lat,lon,altitude (cubits)\na.jpg,41.5,-83.5,600", "unit of column"),
        ("image,lat,lon,altitude\na.jpg,41.5,-83.5,600 cubits", "line 2: the unit"),
        ("image,lat,lon,yaw (turns),pitch,roll\na.jpg,41.5,-83.5,0.2,1,1", "unit of column"),
        ("image,lat,lon\na.jpg,4102.106,-8318.306", "NMEA"),
    ],
)
def test_ambiguous_reference_error_names_the_cause(read_first, text, cause):
    with pytest.raises(InputError, match=rf"tags\.csv: .*{cause}"):
        read_first(text)
