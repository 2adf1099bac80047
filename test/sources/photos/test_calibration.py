import pytest
from sample_files import fuzz_reader

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.sources.photos.calibration import read_calibration

CLEAN = """image_width: 640
image_height: 480
camera_matrix:
  rows: 3
  cols: 3
  data: [500.5, 0, 320.25, 0, 501.5, 240.75, 0, 0, 1]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.25, 0.125, 1e-05, 0, 0]
projection_matrix:
  rows: 3
  cols: 4
  data: [400, 0, 321, 0, 0, 400, 241, 0, 0, 0, 1, 0]
"""
LENS = Lens(640, 480, 500.5, 501.5, 320.25, 240.75, (-0.25, 0.125, 1e-5, 0, 0))


def write_and_read_calibration(tmp_path, text, **options):
    path = tmp_path / "caméra 1.yaml"
    path.write_bytes(text.encode())
    return read_calibration(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.upper(),
        "Down camera, March\n\n" + CLEAN,
        CLEAN.replace("  ", "\t"),
        "%YAML:1.0\n---\n" + CLEAN.replace("matrix:", "matrix: !!opencv-matrix"),
    ],
)
def test_format_variants_give_equal_lenses(tmp_path, text):
    assert write_and_read_calibration(tmp_path, text) == LENS


def test_rectified_fisheye_and_an_echoed_message_with_binning(tmp_path):
    assert write_and_read_calibration(tmp_path, CLEAN, rectified=True) == Lens(
        640, 480, 400, 400, 321, 241
    )
    assert write_and_read_calibration(tmp_path, CLEAN.replace("plumb_bob", "equidistant")).fisheye
    echo = "height: 480\nwidth: 640\nd: []\nk: [500,0,320,0,500,240,0,0,1]\nbinning_x: 2\n"
    lens = write_and_read_calibration(tmp_path, echo + "binning_y: 2\n---\n")
    assert (lens.width_px, lens.height_px, lens.fx_px) == (320, 240, 250)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace(".", ","), "decimal points"),
        (CLEAN.replace("-0.25, 0.125, 1e-05", "-0,25, 0,125, 0,1"), "8 values, not 5"),
        (CLEAN.replace("500.5", "0"), "zero"),
        (CLEAN.replace("500.5", "-500"), "must be positive"),
        (CLEAN.replace("500.5", ".nan"), "where a number belongs"),
        (CLEAN.replace("320.25, 0, 501.5, 240.75, 0, 0", "0, 0, 501, 0, 320, 240"), "transposed"),
        (CLEAN.replace("plumb_bob", "double_sphere"), "double_sphere"),
        (CLEAN.replace("image_width: 640", ""), "image_width"),
        (CLEAN + "image_width: 1280\n", "twice"),
        (CLEAN.replace("0, 1]", "0, 1"), "line"),
        ("", "not a calibration"),
        ("a: " + "[" * 5000, "not a calibration"),
        ("a: !!python/object/apply:os.getcwd []", "no camera_matrix"),
        ("#" * 1_000_001, "limit"),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_calibration_error_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"caméra 1.yaml: .*{cause}"):
        write_and_read_calibration(tmp_path, text)


def test_fuzz(tmp_path):
    path = tmp_path / "camera.yaml"
    path.write_text(CLEAN)
    fuzz_reader(path, read_calibration)


def test_a_real_file(shared_data):
    lens = read_calibration(shared_data / "formats/camera_info/camera_info.yaml")
    assert (lens.fx_px, lens.cy_px, lens.distortion[0]) == (438.783367, 243.738352, -0.361976)


def test_focal_length_sigma_only_widens_the_default(tmp_path):
    for sigma, expected in (0.015, 0.015), (0, LENS.focal_sigma):
        lens = write_and_read_calibration(tmp_path, f"{CLEAN}focal_length_sigma: {sigma}\n")
        assert lens.focal_sigma == expected
