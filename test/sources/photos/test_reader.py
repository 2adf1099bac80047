import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.ExifTags import GPS, Base
from sample_files import (
    HOME,
    compute_error_m,
    fuzz_reader,
    make_image,
    make_time_tags,
    make_xmp_packet,
    write_photo,
)

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.sources.photos.reader import find_photos, read_frame, read_geotag, read_image

# A 5 mm lens on a sensor 6.25 mm wide.
SENSOR = {
    Base.FocalLength: 5.0,
    Base.FocalPlaneXResolution: 6400.0,
    Base.FocalPlaneResolutionUnit: 3,
    Base.ExifImageWidth: 4000,
    Base.ExifImageHeight: 3000,
}


def make_gimbal_xmp(yaw, pitch, roll, prefix="drone-dji:Gimbal"):
    angles = {"Yaw": yaw, "Pitch": pitch, "Roll": roll}
    values = {f"{prefix}{axis}Degree": f"{angle:+.2f}" for axis, angle in angles.items()}
    return make_xmp_packet({**values, "drone-dji:RelativeAltitude": "+40.00"})


def write_and_read_attitude(tmp_path, **options):
    return read_geotag(write_photo(tmp_path / "a.jpg", HOME, **options)).R_enu_from_camera


@pytest.mark.parametrize("position", [HOME, (-33.9, 151.2), (-0.5, -78.4), (41.0, -83.3)])
@pytest.mark.parametrize("suffix", [".JPG", ".png", ".tif"])
def test_position_in_every_hemisphere(tmp_path, position, suffix):
    geotag = read_geotag(write_photo(tmp_path / f"a{suffix}", position))
    assert compute_error_m(geotag, position) < 0.01
    assert geotag.altitude_m == 600


def test_below_sea_level_and_a_receiver_without_a_fix(tmp_path):
    below = write_photo(tmp_path / "a.jpg", HOME, gps={GPS.GPSAltitudeRef: b"\x01"})
    assert read_geotag(below).altitude_m == -600
    assert read_geotag(write_photo(tmp_path / "b.jpg", HOME, gps={GPS.GPSStatus: "V"})) is None


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_every_orientation_is_decoded_upright(tmp_path, orientation, suffix):
    path = write_photo(tmp_path / f"a{suffix}", main={Base.Orientation: orientation}, tags=SENSOR)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    frame = read_frame(path)
    assert np.array_equal(frame.image, expected)
    assert (frame.lens.height_px, frame.lens.width_px) == expected.shape[:2]
    assert frame.lens.fx_px == pytest.approx(0.8 * 96)


def test_orientation_6_gives_the_same_as_a_plain_photo(tmp_path):
    common = {"tags": SENSOR, "xmp": make_gimbal_xmp(30, -70, 0)}
    plain = read_frame(write_photo(tmp_path / "a.jpg", **common))
    rotated = write_photo(
        tmp_path / "b.JPG", image=np.rot90(make_image()), main={Base.Orientation: 6}, **common
    )
    frame = read_frame(rotated)
    assert np.abs(frame.image.astype(int) - plain.image).mean() < 6
    assert frame.lens == plain.lens
    assert np.allclose(frame.down_in_camera, plain.down_in_camera)


@pytest.mark.parametrize(
    ("tags", "focal_px"),
    [
        (SENSOR, 76.8),  # Resized, with the old width left in its EXIF.
        ({Base.FocalLengthIn35mmFilm: 26}, 26 / 43.267 * 120),
        ({**SENSOR, Base.ExifImageWidth: 96, Base.ExifImageHeight: 72}, None),
        ({**SENSOR, Base.ExifImageWidth: 2000, Base.FocalLengthIn35mmFilm: 28}, 28 / 43.267 * 120),
        ({**SENSOR, Base.DigitalZoomRatio: 2.0}, None),
        ({Base.FocalLength: 5.0, Base.FocalLengthIn35mmFilm: 0}, None),
    ],
)
def test_focal_length(tmp_path, tags, focal_px):
    lens = read_frame(write_photo(tmp_path / "a.jpg", tags=tags)).lens
    assert (lens.fx_px if lens else 0) == pytest.approx(focal_px or 0, rel=1e-3)


@pytest.mark.parametrize(("flag", "distorted"), [(0, True), (1, False)])
def test_dji_factory_calibration_holds_until_the_photo_is_dewarped(tmp_path, flag, distorted):
    values = {
        "drone-dji:DewarpFlag": flag,
        "drone-dji:DewarpData": "2022-06-08;3700,3700,20,-10,-0.11,0.01,0,0,-0.02",
        "drone-dji:CalibratedOpticalCenterX": 2640,
        "drone-dji:CalibratedOpticalCenterY": 1980,
    }
    lens = read_frame(
        write_photo(tmp_path / "a.jpg", tags=SENSOR, xmp=make_xmp_packet(values))
    ).lens
    assert bool(lens.distortion) == distorted
    assert lens.fx_px == pytest.approx(3700 / 55 if distorted else 76.8)
    assert lens.cx_px == pytest.approx(47.5 + distorted * 20 / 55)


@pytest.mark.parametrize("prefix", ["drone-dji:Gimbal", "drone-parrot:Camera"])
def test_gimbal_angles(tmp_path, prefix):
    axis = write_and_read_attitude(tmp_path, xmp=make_gimbal_xmp(90, -30, 0, prefix))[:, 2]
    assert np.allclose(axis, [np.sqrt(0.75), 0, -0.5])


def test_dji_nadir_with_roll_180_keeps_its_heading(tmp_path):
    """(-150, -90, 180) and (30, -90, 0) are the same rotation."""
    rotation = write_and_read_attitude(tmp_path, xmp=make_gimbal_xmp(-150, -90, 180))
    assert np.allclose(rotation[:, 2], [0, 0, -1])
    assert geo.compute_heading_deg(-rotation[:, 1]) == pytest.approx(30)


def test_all_zero_gimbal_angles_and_a_gps_direction_are_no_attitude(tmp_path):
    assert (
        write_and_read_attitude(
            tmp_path, xmp=make_gimbal_xmp(0, 0, 0), gps={GPS.GPSImgDirection: 90.0}
        )
        is None
    )
    frame = read_frame(tmp_path / "a.jpg")
    assert (frame.down_in_camera, frame.height_m) == (None, 40)


@pytest.mark.parametrize(("orientation", "top_deg"), [(1, 90), (6, 0), (8, 180)])
def test_sensefly_camera_is_fixed_looking_down(tmp_path, orientation, top_deg):
    values = {"Heading": 90, "PitchAngle": 0, "RollAngle": 10}
    xmp = "".join(f"<sensefly:{k}>{v}</sensefly:{k}>" for k, v in values.items()).encode()
    rotation = write_and_read_attitude(tmp_path, xmp=xmp, main={Base.Orientation: orientation})
    # Flying east with the right wing down, the belly faces north.
    assert np.allclose(rotation[:, 2], [0, np.sin(np.radians(10)), -np.cos(np.radians(10))])
    top = geo.compute_heading_deg(-rotation[:, 1])
    assert np.cos(np.radians(top - top_deg)) == pytest.approx(1)


def test_capture_time(tmp_path):
    path = write_photo(tmp_path / "a.jpg", tags=make_time_tags("2001:09:09 01:46:40", "25"))
    assert read_frame(str(path)).stamp_ns == 10**18 + 250_000_000
    assert read_frame(write_photo(path, tags=make_time_tags("0000:00:00 00:00:00"))).stamp_ns == 0


def test_large_photo_and_lens_are_downscaled_on_any_thread(tmp_path):
    path = write_photo(tmp_path / "a.jpg", image=make_image(0, 2000, 1500), tags=SENSOR)
    assert read_frame(path).lens.fx_px == pytest.approx(800)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(read_image, [path] * 8, [640] * 8))
    assert all(np.array_equal(image, images[0]) for image in images)
    assert images[0].shape == (480, 640, 3)


def test_invalid_photo_error_names_the_cause(tmp_path):
    path = write_photo(tmp_path / "a.jpg", image=make_image(0, 400, 300))
    original = path.read_bytes()
    size_offset = original.index(b"\xff\xc0") + 5
    huge = original[:size_offset] + struct.pack(">HH", 60_000, 60_000) + original[size_offset + 4 :]
    for data, cause in [
        (b"", "damaged"),
        (original[:-3000], "truncated"),
        (huge, "175 megapixels"),
    ]:
        path.write_bytes(data)
        with pytest.raises(FrameError, match=f"a.jpg: .*{cause}"):
            read_frame(path)


def test_finding_photos(tmp_path):
    for name in ("b/10.JPG", "b/9.jpeg", "a é.png", "._a.jpg", ".trash/c.jpg"):
        write_photo(tmp_path / name)
    (tmp_path / "notes.txt").write_text("")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    found = find_photos([tmp_path, tmp_path / "b" / "9.jpeg"])
    assert [file.name for file in found] == ["a é.png", "9.jpeg", "10.JPG"]
    with pytest.raises(InputError, match="does not exist"):
        find_photos([tmp_path / "missing"])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_fuzz(tmp_path):
    tags = SENSOR | make_time_tags("2024:01:01 00:00:00", "5")
    path = write_photo(
        tmp_path / "a.jpg", HOME, make_image(0, 8, 8), tags=tags, xmp=make_gimbal_xmp(1, 2, 3)
    )
    fuzz_reader(path, read_frame, 400)


def test_real_photos(shared_data):
    dji = shared_data / "formats/photo/DJI_0025.JPG"
    frame, geotag = read_frame(dji), read_geotag(dji)
    # 3.61 mm over pixels of 1.56 micrometres, although the photo is a 16:9 band.
    assert frame.lens.fx_px * 4000 / frame.lens.width_px == pytest.approx(2314, rel=0.01)
    assert geo.compute_camera_heading_deg(geotag.R_enu_from_camera) == pytest.approx(228)
    assert compute_error_m(geotag, (46.842774, -91.993826)) < 0.1
    sensefly = read_geotag(shared_data / "sites/seneca/flight/IMG_0525.jpg")
    assert geo.compute_camera_heading_deg(sensefly.R_enu_from_camera) == pytest.approx(
        29.5, abs=0.5
    )
    assert sensefly.height_agl_m == pytest.approx(73.58, abs=0.01)


def test_large_png_gives_no_pillow_warning(tmp_path, recwarn):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "a.png")
    assert read_geotag(tmp_path / "a.png") is None
    assert not recwarn.list
