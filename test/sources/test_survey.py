import zipfile
from pathlib import Path

import flight_log_files
import numpy as np
import pytest
from sample_files import (
    BAG_KINDS,
    HOME,
    START_NS,
    BagBuilder,
    compute_error_m,
    make_flight_bag,
    make_image,
    make_time_tags,
    make_xmp_packet,
    offset_position,
    write_photo,
    write_video,
)

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.core.tables import RESULT_COLUMNS
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.sources.geotags.cosplace_names import parse_cosplace_name
from agcosplace_ros.sources.survey import read_survey


def read_geotags(*paths, **options):
    """Return the geotags and the skip reasons, both keyed by name."""
    with read_survey(paths, **options) as survey:
        assert all(photo.load(64).shape[1] == 64 for photo in survey.photos[:3])
        assert len({photo.name for photo in survey.photos}) == len(survey.photos)
        geotags = {photo.name: photo.geotag for photo in survey.photos}
        return geotags, {skipped.name: skipped.reason for skipped in survey.skipped}


def write_table(path, rows, header="image,latitude,longitude"):
    path.write_text("\n".join([header, *(f"{name},{a},{b}" for name, (a, b) in rows)]))
    return path


def make_placemarks(rows):
    placemarks = "".join(
        f"<Placemark><name>{name}</name><Point><coordinates>{lon},{lat}</coordinates></Point>"
        "</Placemark>"
        for name, (lat, lon) in rows
    )
    return f"<kml>{placemarks}</kml>"


def test_nested_directories_and_skipped_files(tmp_path):
    write_photo(tmp_path / "day 1/a.JPG", offset_position(0))
    write_photo(tmp_path / "día 2/deep/a.JPG", offset_position(20))
    write_photo(tmp_path / "day 1/bare.png")
    raster = write_photo(tmp_path / "ortho.tif")
    (tmp_path / "broken.jpg").write_bytes(b"x")
    (tmp_path / "notes.txt").write_text("Windy, 12.5 13.5")
    geotags, skipped = read_geotags(tmp_path, tmp_path / "day 1", exclude=[raster])
    assert list(geotags) == ["day 1/a.JPG", "día 2/deep/a.JPG"]
    assert skipped.keys() == {"day 1/bare.png", "broken.jpg"}
    assert skipped["day 1/bare.png"] == "has no geotag"


def test_listing_decodes_no_pixels(tmp_path):
    path = write_photo(tmp_path / "a.jpg", HOME, make_image(0, 400, 300))
    path.write_bytes(path.read_bytes()[:2000])
    with read_survey([tmp_path]) as survey, pytest.raises(InputError, match="truncated"):
        survey.photos[0].load(64)


def test_zero_and_far_photos_are_reported_and_left_out(tmp_path):
    for index in range(12):
        write_photo(tmp_path / f"{index}.jpg", offset_position(25 * index))
    outliers = {
        "zero": (0, 0),
        "pole": (88, 3),
        "far": offset_position(0, 5000),
        "west": (47.25, -11.5),
    }
    outliers |= {f"stale{index}": (40.0, 9.0) for index in range(5)}
    for name, position in outliers.items():
        write_photo(tmp_path / f"{name}.jpg", position)
    geotags, skipped = read_geotags(tmp_path)
    assert len(geotags) == 12
    assert skipped.keys() == {f"{name}.jpg" for name in outliers}
    assert "0, 0" in skipped["zero.jpg"]
    assert "5.0 km" in skipped["far.jpg"]


@pytest.mark.parametrize(
    "positions",
    [
        [offset_position(2000 * i) for i in range(20)],
        [offset_position(20 * i) for i in range(40)]
        + [offset_position(20 * i, 30_000) for i in range(5)],
        [offset_position(20 * i, 20 * i, (-0.001, 179.999)) for i in range(20)],
    ],
    ids=["sparse", "two sites", "equator and date line"],
)
def test_wide_surveys_are_kept(tmp_path, positions):
    for index, position in enumerate(positions):
        write_photo(tmp_path / f"{index}.jpg", position)
    geotags, skipped = read_geotags(tmp_path)
    assert not skipped
    assert all(
        compute_error_m(geotags[f"{i}.jpg"], position) < 0.01
        for i, position in enumerate(positions)
    )


def test_cosplace_names(tmp_path):
    east_m, north_m = Zone(56, False).to_utm(-33.9, 151.2)
    names = [
        f"@{east_m:010.2f}@{north_m:.2f}@56@H@@@pano@@270@@@@@@.jpg",
        "@1@2@@@-33.9@151.2@.jpg",
        "@3@4@.jpg",
    ]
    for name in names:
        write_photo(tmp_path / "@5@6@" / name)
    geotags, skipped = read_geotags(tmp_path)
    assert all(compute_error_m(geotags[name], (-33.9, 151.2)) < 0.02 for name in names[:2])
    assert "zone" in skipped[names[2]]
    assert parse_cosplace_name(Path(names[0])).heading_deg == 270
    assert parse_cosplace_name(Path("@5@6@/me@1@2.jpg")) is None


def test_table_overrides_position_and_preserves_other_tags(tmp_path):
    xmp = make_xmp_packet({"drone-dji:RelativeAltitude": 40})
    for name in ("a.JPG", "b.jpg", "c.jpg"):
        write_photo(tmp_path / "images" / name, HOME, xmp=xmp)
    rows = [(r"D:\old\A.jpg", offset_position(30)), ("b", offset_position(60)), ("gone.jpg", HOME)]
    table = write_table(tmp_path / "ppk.csv", rows)
    for paths in ([tmp_path], [tmp_path / "images", table]):
        geotags, skipped = read_geotags(*paths)
        errors = [
            compute_error_m(tag, offset_position(x))
            for tag, x in zip(geotags.values(), (30, 60, 0), strict=True)
        ]
        assert max(errors) < 0.01
        assert (geotags["a.JPG"].altitude_m, geotags["a.JPG"].height_agl_m) == (600, 40)
        assert "gone.jpg" in skipped["ppk.csv"]


def test_flights_that_reuse_names_keep_their_own_tables(tmp_path):
    for index, flight in enumerate(("one", "two")):
        write_photo(tmp_path / flight / "a.jpg")
        write_table(tmp_path / flight / "tags.csv", [("a.jpg", offset_position(100 * index))])
    geotags, _ = read_geotags(tmp_path)
    assert (
        compute_error_m(geotags["one/a.jpg"], HOME)
        + compute_error_m(geotags["two/a.jpg"], offset_position(100))
        < 0.01
    )
    for table in tmp_path.glob("*/tags.csv"):
        table.unlink()
    write_table(tmp_path / "all.csv", [("a.jpg", HOME), ("two/a.jpg", offset_position(100))])
    geotags, skipped = read_geotags(tmp_path)
    assert list(geotags) == ["two/a.jpg"]
    assert "any of 2 photos" in skipped["one/a.jpg"]


def test_conflicting_rows_skip_the_photo(tmp_path):
    write_photo(tmp_path / "a.jpg")
    write_table(tmp_path / "tags.csv", [("a.jpg", HOME), ("a.jpg", offset_position(300))])
    assert "two positions 300 m apart" in read_geotags(tmp_path)[1]["a.jpg"]


def test_invalid_table_is_fatal_only_if_explicit_or_required(tmp_path):
    photo = write_photo(tmp_path / "a.jpg", HOME)
    table = write_table(tmp_path / "tags.csv", [("a.jpg", HOME[::-1])])
    geotags, skipped = read_geotags(tmp_path)
    assert compute_error_m(geotags["a.jpg"], HOME) < 0.01
    assert "swapped" in skipped["tags.csv"]
    with pytest.raises(InputError, match="swapped"):
        read_geotags(photo, table)
    write_photo(photo)
    write_table(table, [("a.jpg", HOME)], header="")
    with pytest.raises(InputError, match=r"tags\.csv: no header"):
        read_geotags(tmp_path)
    with pytest.raises(InputError, match="photos' directory"):
        read_geotags(write_table(table, [("a.jpg", HOME)]))


def test_gcp_result_and_display_files_are_not_geotag_sources(tmp_path):
    write_photo(tmp_path / "a.jpg", HOME)
    (tmp_path / "gcp_list.txt").write_text("EPSG:4326\n11.6 47.3 500 10 20 a.jpg\n")
    (tmp_path / "fixes.csv").write_text(",".join(RESULT_COLUMNS) + "\na.jpg,pose,47.3,11.6\n")
    (tmp_path / "display.kml").write_text(make_placemarks([("a.jpg", offset_position(50))]))
    assert compute_error_m(read_geotags(tmp_path)[0]["a.jpg"], HOME) < 0.01


def test_kml_beside_screenshots_and_a_kmz_that_holds_them(tmp_path):
    photo = write_photo(tmp_path / "shots" / "View 1.png")
    (tmp_path / "shots" / "views.kml").write_text(make_placemarks([("view 1", HOME)]))
    assert compute_error_m(read_geotags(tmp_path / "shots")[0]["View 1.png"], HOME) == 0
    with zipfile.ZipFile(tmp_path / "views.kmz", "w") as archive:
        archive.writestr("doc.kml", make_placemarks([("x", HOME), (photo, offset_position(9))]))
        archive.writestr("../x.png", photo.read_bytes())
    geotags, skipped = read_geotags(tmp_path / "views.kmz")
    assert list(geotags) == ["views.kmz/../x.png"]
    assert "without a photo" in skipped["views.kmz"]


@pytest.mark.parametrize("kind", BAG_KINDS)
def test_a_bag_keeps_only_frames_that_add_coverage(tmp_path, kind):
    bag = BagBuilder(kind)
    hover, outbound = [0] * 10, list(range(0, 90, 3))
    for index, east_m in enumerate(hover + outbound + outbound[::-1]):
        bag.add_image(START_NS + index * 10**8, make_image(index))
        bag.add_gps(START_NS + index * 10**8, offset_position(east_m))
        bag.add_float(START_NS + index * 10**8, 100.0)
    bag.add_image(START_NS + 10**11, make_image())
    with read_survey([bag.write(tmp_path)]) as survey:
        photo_offsets = zip(survey.photos, range(0, 90, 21), strict=True)
        assert all(
            compute_error_m(photo.geotag, offset_position(east_m)) < 0.01
            for photo, east_m in photo_offsets
        )
        assert np.abs(survey.photos[1].load(96).astype(int) - make_image(17)).mean() < 6
        assert survey.photos[1].geotag.height_agl_m == 100
        assert "1 frames left out" in survey.skipped[0].reason


def test_photos_a_bag_and_a_video_share_a_survey(tmp_path):
    write_photo(tmp_path / "a.jpg", HOME)
    make_flight_bag("mcap", step_m=3).write(tmp_path)
    write_video(tmp_path / "pass.avi", step_m=1.1)
    write_video(tmp_path / "silent.avi", frames=2).with_suffix(".SRT").unlink()
    geotags, skipped = read_geotags(tmp_path)
    frames = [f"flight/frame_{i:06}" for i in (0, 3, 6, 9)]
    assert list(geotags) == ["a.jpg", *frames, *(f"pass.avi/frame_{i:06}" for i in (0, 10, 20))]
    assert np.allclose(geotags["pass.avi/frame_000010"].R_enu_from_camera[:, 2], [0, 0, -1])
    assert "no GPS" in skipped["silent.avi"]
    with pytest.raises(InputError, match=r"silent\.avi: has no GPS"):
        read_geotags(tmp_path / "a.jpg", tmp_path / "silent.avi")


def test_bag_without_images_and_unsupported_file_raise_errors(tmp_path):
    bag = BagBuilder("sqlite3")
    bag.add_gps(START_NS, HOME)
    with pytest.raises(InputError, match=r"no camera images.*/gps/fix"):
        read_geotags(bag.write(tmp_path))
    (tmp_path / "tags.xlsx").write_bytes(b"")
    with pytest.raises(InputError, match=r"tags\.xlsx: .*CSV"):
        read_geotags(tmp_path / "tags.xlsx")


@pytest.mark.parametrize(("site", "count"), [("seneca", 76), ("lewis", 28), ("caliterra", 40)])
def test_real_surveys_lose_no_photo(shared_data, site, count):
    geotags, skipped = read_geotags(shared_data / "sites" / site / "survey")
    assert (len(geotags), skipped) == (count, {})


def test_untagged_photos_take_their_positions_from_a_flight_log(landscape, tmp_path):
    flight, times_s = Flight(landscape, FlightOptions(duration_s=20)), [3, 6, 8, 13, 17]
    for time_s in times_s:
        write_photo(
            tmp_path / f"{time_s}.jpg", tags=make_time_tags(f"2024:05:01 10:00:{time_s:02}")
        )
    poses = flight_log_files.sample_poses(flight)
    flight_log_files.write_dataflash_log(tmp_path / "a.bin", poses, trigger_times_s=times_s)
    geotags, skipped = read_geotags(tmp_path)
    assert list(skipped) == ["a.bin"] and "triggers" in skipped["a.bin"]
    for time_s in times_s:
        pose = flight.compute_pose(time_s)
        assert compute_error_m(geotags[f"{time_s}.jpg"], (pose.latitude, pose.longitude)) < 0.1
