import random

import numpy as np
import pytest
from rasterio import warp
from sample_files import compute_error_m, fuzz_reader

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.geotags.tables import reader
from agcosplace_ros.sources.geotags.tables.reader import read_table

A, B = (41.035, -83.305), (41.0355, -83.3125)
CLEAN = "image,latitude,longitude,altitude\na.jpg,41.035,-83.305,1281.5\nb.jpg,41.0355,-83.3125,9\n"


def write_and_read_table(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "géo tags.csv"
    path.write_bytes(text.encode(encoding))
    return read_table(path)


def project_position(position, epsg):
    (x,), (y,) = warp.transform("EPSG:4326", f"EPSG:{epsg}", [position[1]], [position[0]])
    return x, y


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " ", " , ", "   ")),
        CLEAN.replace(",", ";").replace(".", ",").replace(",jpg", ".jpg"),
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n,,,\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=,\nSurvey, north field,,\n\n" + CLEAN + "2 photos\n",
        "#Rev: sensefly/geoinfo/3\n" + CLEAN.replace(",", "\t").replace("\n", "\t\n"),
        CLEAN.replace("image,latitude,longitude,altitude", '"File Name",LAT (°),Lng,"Alt [m]"'),
        CLEAN.replace("image,latitude,longitude,altitude", "#Label,Y/Latitude,X/Longitude,Z"),
        CLEAN.replace("1281.5", '"1,281.5"').replace("-", "\N{MINUS SIGN}"),
        CLEAN.replace("altitude", "alt_ft").replace("1281.5", str(1281.5 / 0.3048)),
        CLEAN.replace("41.035,-83.305", "41°02'06\"N,83 deg 18' 18\" W"),
        "Z,Lon,Lat,Photo\n1281.5,-83.305,41.035,a.jpg\n,-83.3125,41.0355,b.jpg",
        "SourceFile,FileName,GPSLatitude,GPSLongitude,GPSLongitudeRef,GPSAltitude\n"
        "a.jpg,a.jpg,41.035,83.305,West,1281.5 m Above Sea Level\nb.jpg,b.jpg,41.0355,83.3125,W,",
        "EPSG:4326\na.jpg -83.305 41.035 1281.5\nb.jpg\t-83.3125 41.0355\n",
        "WGS84\na.jpg -83.305 41.035 1281.5\nb.jpg -83.3125 41.0355\n",
        "+proj=longlat +datum=WGS84 +no_defs\na.jpg -83.305 41.035 1281.5\nb.jpg -83.3125 41.0355",
    ],
)
def test_table_format_variants_give_equal_geotags(tmp_path, text):
    first, second = write_and_read_table(tmp_path, text)
    assert (first.names, second.names) == (("a.jpg",), ("b.jpg",))
    assert max(compute_error_m(first.geotag, A), compute_error_m(second.geotag, B)) < 0.01
    assert first.geotag.altitude_m == pytest.approx(1281.5)
    assert first.geotag.height_agl_m is None


@pytest.mark.parametrize(
    ("template", "position", "epsg"),
    [
        ("image,easting,northing,zone\na.jpg,{x},{y},17N", A, 32617),
        ("image,northing,easting,zone,band\na.jpg,{y},{x},17,T", A, 32617),
        (
            'image,easting,northing,zone\na.jpg,"{x:,.2f}","{y:,.2f}",56 south',
            (-33.9, 151.2),
            32756,
        ),
        ("image,easting,northing,zone\na.jpg,{x},{y},56H", (-33.9, 151.2), 32756),
        ("image,easting,northing,zone\na.jpg,{x},{y},56S", (-33.9, 151.2), 32756),
        ("image,x,y,epsg\na.jpg,{x},{y},32617", A, 32617),
        ("Coordinates in EPSG:25832\nimage;x;y\na.jpg;{x};{y}", (48.1, 9.5), 25832),
        ("WGS84 UTM 19S\na.jpg {x} {y} 10", (-53.1, -70.9), 32719),
        ("+proj=utm +zone=19 +south +datum=WGS84 +units=m\na.jpg {x} {y}", (-53.1, -70.9), 32719),
    ],
)
def test_projected_coordinates(tmp_path, template, position, epsg):
    x, y = project_position(position, epsg)
    (entry,) = write_and_read_table(tmp_path, template.format(x=x, y=y))
    assert compute_error_m(entry.geotag, position) < 0.02


def test_random_positions_round_trip_in_any_format(tmp_path):
    rng = random.Random(1)
    for _ in range(100):
        position = rng.uniform(-79, 83), rng.uniform(-180, 180)
        separator, mark = rng.choice([(",", "."), (";", ","), ("\t", ","), (" ", "."), (" ", ",")])
        latitude, longitude = (f"{value:.8f}".replace(".", mark) for value in position)
        columns = [("Name", "é.jpg"), ("LAT", latitude), ("long", longitude), ("sats", "12")]
        rng.shuffle(columns)
        (entry,) = write_and_read_table(
            tmp_path, "\n".join(map(separator.join, zip(*columns, strict=True)))
        )
        assert compute_error_m(entry.geotag, position) < 0.01


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,lat,lon\na.jpg,140.98,37.49", "look swapped"),
        ("image,lat,lon\na.jpg,-83.305,41.035", "look swapped"),
        ("image,lat,lon\na.jpg,11.5 E,47.2 N", "look swapped"),
        ("image,easting,northing,zone\na.jpg,4545000,306000,17N", "look swapped"),
        ("image,lat,lon\na.jpg,4545000.5,306000", "easting, northing and zone"),
        ("a.jpg,47.2,11.5,600", "which of 47.2 and 11.5"),
        ("image,x,y\na.jpg,47.2,11.5", "'x' and 'y' could be in any"),
        ("image,easting,northing,zone\na.jpg,306000,4545000,17", "north or south"),
        ("image,easting,northing,zone\na.jpg,306000,3800000,11S", "north or south"),
        ("image,lat,latitude,lon\na.jpg,1.5,2.5,3.5", "'lat' and 'latitude'"),
        ("image,lat,lon\na.jpg,47,25,11,5", "line 2: .*decimal points"),
        ("image,lat,lon,alt,yaw\na.jpg,47,25,11,5\nb.jpg,47,26,11,6", "whole degrees"),
        ('image,lat,lon\na.jpg,1.5,2.5\n"b.jpg,1.5,2.5\nc.jpg,1.5,2.5\n', "line 3: .*quote"),
        ("EPSG:99999\na.jpg 1.5 2.5", "unknown"),
        ("image,latitude,longitude\n", "no row"),
        ("", "no header"),
    ],
)
def test_ambiguous_table_error_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"géo tags.csv: .*{cause}"):
        write_and_read_table(tmp_path, text)


def test_one_column_with_the_other_decimal_mark_and_a_total_row(tmp_path):
    (entry,) = write_and_read_table(
        tmp_path, "image;lat;lon;alt\na.jpg;47,25;11,5;197.695\nTotal;47,25;11,5;9"
    )
    assert entry.geotag.altitude_m == 197.695


def test_row_without_position_skips_only_its_photo(tmp_path):
    entries = write_and_read_table(tmp_path, CLEAN + "\nc.jpg,n/a,n/a,\n")
    assert [bool(entry.geotag) for entry in entries] == [True, True, False]
    assert "line 5" in entries[2].error


@pytest.mark.parametrize(
    ("headings", "pitch", "axis"),
    [
        ("yaw,pitch,roll", 0, [0, 0, -1]),
        ("yaw,pitch,roll", -90, [0, 0, -1]),
        ("yaw,pitch,roll", -30, None),
        ("GimbalYaw,GimbalPitch,GimbalRoll", -30, [np.sqrt(0.75), 0, -0.5]),
    ],
)
def test_attitude_requires_an_unambiguous_convention(tmp_path, headings, pitch, axis):
    (entry,) = write_and_read_table(
        tmp_path, f"image,lat,lon,agl,{headings}\na.jpg,1.5,2.5,80,90,{pitch},0"
    )
    rotation = entry.geotag.R_enu_from_camera
    assert rotation is None if axis is None else np.allclose(rotation[:, 2], axis)
    assert entry.geotag.height_agl_m == 80


def test_limits_and_other_encodings(tmp_path):
    with pytest.raises(InputError, match="1,000,000 rows"):
        write_and_read_table(tmp_path, CLEAN + "a\n" * reader.MAX_ROWS)
    with pytest.raises(InputError, match="as UTF-8"):
        write_and_read_table(tmp_path, CLEAN, "utf-16")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "image;easting;northing;zone;yaw;pitch;roll\na.jpg;306000,5;4545000,5;17N;1;2;3\n",
        "EPSG:25832\na.jpg 500000.5 5300000.5 10 1 2 3\n",
    ],
)
def test_fuzz(tmp_path, text):
    path = tmp_path / "a.csv"
    path.write_text(text)
    fuzz_reader(path, read_table)


def test_a_real_sensefly_table(shared_data):
    entries = read_table(shared_data / "formats/geotags/fukushima2017_06_02namie01_geoinfo.txt")
    assert (len(entries), entries[-1].names) == (280, ("DSC05302.JPG",))
    assert compute_error_m(entries[0].geotag, (37.496524835, 140.98425332)) == 0
