"""Tags that are incomplete, flagged or contradicted by another source."""

import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD
from sample_files import (
    HOME,
    compute_error_m,
    make_xmp_packet,
    offset_position,
    write_photo,
)

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.paths import list_files
from agcosplace_ros.sources.photo_geotags import read_photo_geotags
from agcosplace_ros.sources.survey import read_survey

OHIO = (41.0351, -83.3051)
LINE = [offset_position(20 * index) for index in range(8)]


def read_directory(directory):
    geotags, skipped = read_photo_geotags(list_files(directory))
    return {p.stem: tag for p, tag in geotags.items()}, {s.name: s.reason for s in skipped}


def write_line(directory, **options):
    for index, position in enumerate(LINE):
        write_photo(directory / f"{index}.jpg", position, **options)


def write_table(directory, positions, title=""):
    rows = [f"{index}.jpg,{lat},{lon}" for index, (lat, lon) in enumerate(positions)]
    (directory / "ppk.csv").write_text("\n".join([title, "image,lat,lon", *rows]))


def remove_gps_tags(path, *tags):
    with Image.open(path) as image:
        exif = image.getexif()
        for tag in tags:
            del exif.get_ifd(IFD.GPSInfo)[tag]
        image.save(path, exif=exif.tobytes(), xmp=image.info.get("xmp", b""))


@pytest.mark.parametrize(
    "values",
    [
        {"drone-dji:GpsLatitude": "+41.0351", "drone-dji:GpsLongtitude": "-83.3051"},
        {"drone-dji:Latitude": "41.0351", "drone-dji:Longitude": "-83.3051"},
        {"exif:GPSLatitude": "41,2.106N", "exif:GPSLongitude": "83,18,18.36W"},
    ],
)
def test_xmp_position_replaces_missing_zero_or_unsigned_exif(tmp_path, values):
    xmp = make_xmp_packet(values | {"drone-dji:AbsoluteAltitude": "+300.5"})
    write_photo(tmp_path / "absent.jpg", xmp=xmp)
    write_photo(tmp_path / "zero.jpg", (0, 0), xmp=xmp)
    remove_gps_tags(write_photo(tmp_path / "unsigned.jpg", OHIO, xmp=xmp), GPS.GPSLongitudeRef)
    write_photo(tmp_path / "conflict.jpg", (41.0351, 83.3051), xmp=xmp)
    geotags, skipped = read_directory(tmp_path)
    assert len(geotags) == 3 and geotags["absent"].altitude_m == 300.5
    assert all(compute_error_m(geotag, OHIO) < 0.01 for geotag in geotags.values())
    assert "EXIF and XMP positions" in skipped["conflict.jpg"]


@pytest.mark.parametrize("tag", [GPS.GPSLatitudeRef, GPS.GPSLongitudeRef])
def test_missing_hemisphere_is_named_and_a_table_replaces_it(tmp_path, tag):
    remove_gps_tags(write_photo(tmp_path / "0.jpg", OHIO), tag)
    assert read_directory(tmp_path)[1] == {
        "0.jpg": f"has no {tag.name} tag, so its hemisphere is unknown"
    }
    write_table(tmp_path, [OHIO])
    assert compute_error_m(read_directory(tmp_path)[0]["0"], OHIO) == 0


def test_exif_datum_is_applied_or_named(tmp_path):
    for datum in "WGS-84", "TOKYO", "Old Harbour":
        write_photo(tmp_path / f"{datum}.jpg", (35.7, 139.7), gps={GPS.GPSMapDatum: datum})
    geotags, skipped = read_directory(tmp_path)
    assert compute_error_m(geotags["WGS-84"], (35.7, 139.7)) < 0.01
    # In Tokyo, that datum is 11.7 arcseconds south and 11.6 east of WGS 84.
    assert compute_error_m(geotags["TOKYO"], (35.7 + 11.7 / 3600, 139.7 - 11.6 / 3600)) < 10
    assert "GPSMapDatum" in skipped["Old Harbour.jpg"]


def test_void_positions_count_only_if_all_are_void_and_they_change(tmp_path):
    void = {GPS.GPSStatus: "V"}
    write_line(tmp_path / "changing", gps=void)
    assert len(read_directory(tmp_path / "changing")[0]) == len(LINE)
    write_line(tmp_path / "dropout")
    write_photo(tmp_path / "dropout/8.jpg", offset_position(170), gps=void)
    geotags, skipped = read_directory(tmp_path / "dropout")
    assert len(geotags) == len(LINE) and "GPSStatus is V" in skipped["8.jpg"]
    for index in range(4):
        write_photo(tmp_path / f"stale/{index}.jpg", HOME, gps=void)
    assert read_directory(tmp_path / "stale")[0] == {}


@pytest.mark.parametrize(
    "positions",
    [
        [offset_position(0, 40, position) for position in LINE],
        [(latitude, -longitude) for latitude, longitude in LINE],
        LINE[::-1],
    ],
    ids=["datum shift", "other hemisphere", "reversed rows"],
)
def test_table_that_contradicts_the_tags_is_fatal_unless_it_overrides_them(tmp_path, positions):
    write_line(tmp_path)
    write_table(tmp_path, positions)
    with pytest.raises(InputError, match=r"ppk\.csv: its positions are .* own GPS tags"):
        read_directory(tmp_path)
    write_table(tmp_path, positions, "# ignore EXIF")
    assert compute_error_m(read_directory(tmp_path)[0]["0"], positions[0]) == 0


def test_table_corrects_small_errors_and_single_conflicts_are_left_out(tmp_path):
    write_line(tmp_path)
    positions = [offset_position(3, 4, position) for position in LINE]
    positions[2], positions[5] = offset_position(40, 300), (0, 0)
    write_table(tmp_path, positions)
    geotags, skipped = read_directory(tmp_path)
    assert compute_error_m(geotags["0"], positions[0]) == 0
    assert compute_error_m(geotags["5"], LINE[5]) < 0.01
    assert list(skipped) == ["2.jpg"] and "300 m from its own GPS tag" in skipped["2.jpg"]


def survey_altitudes(directory, altitudes_m, heights_m=None):
    for index, altitude_m in enumerate(altitudes_m):
        xmp = make_xmp_packet({"drone-dji:RelativeAltitude": heights_m[index]} if heights_m else {})
        gps = {GPS.GPSAltitude: float(altitude_m or 0)}
        path = write_photo(
            directory / f"{index}.jpg", offset_position(20 * index), gps=gps, xmp=xmp
        )
        if altitude_m is None:
            remove_gps_tags(path, GPS.GPSAltitude)
    with read_survey([directory]) as survey:
        return [photo.geotag.altitude_m for photo in survey.photos], survey.skipped


@pytest.mark.parametrize("glitch_m", [0, None, 120, 4000])
def test_altitude_glitches_are_left_out_and_named(tmp_path, glitch_m):
    kept, skipped = survey_altitudes(tmp_path, [glitch_m, 198, 199, glitch_m, *[198] * 6])
    assert len(kept) == 8 and [skip.name for skip in skipped] == ["0.jpg", "3.jpg"]
    assert "neighbours are at 198 m" in skipped[1].reason


@pytest.mark.parametrize(
    ("altitudes_m", "heights_m"),
    [
        ([150] * 6 + [230] * 4, None),
        ([150] * 8 + [260], [40] * 8 + [150]),
        ([100 + 25 * index for index in range(10)], None),
        ([0, 1, 2, 0, 3, 1], None),
    ],
    ids=["two altitudes", "one overview", "steep slope", "sea level"],
)
def test_real_changes_of_altitude_are_kept(tmp_path, altitudes_m, heights_m):
    assert survey_altitudes(tmp_path, altitudes_m, heights_m) == (altitudes_m, [])


def test_flight_with_many_wrong_altitudes_has_none(tmp_path):
    kept, (skipped,) = survey_altitudes(tmp_path, [198, 0] * 5)
    assert kept == [None] * 10 and "altitude is unknown" in skipped.reason


def test_control_characters_in_names_are_escaped(tmp_path):
    write_photo(tmp_path / "a\x1b[2J.jpg", HOME)
    (tmp_path / "b\n.jpg").write_bytes(b"x")
    with read_survey([tmp_path]) as survey:
        assert survey.photos[0].name == r"a\x1b[2J.jpg" and survey.photos[0].load(32).any()
        assert survey.skipped[0].name == r"b\n.jpg"
        assert survey.skipped[0].reason.startswith("is damaged")
