import json
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rosbags.typesys import Stores, get_typestore

from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.messages.images import decode_image
from agcosplace_ros.messages.intensity import IntensityScaler

TYPES = get_typestore(Stores.ROS2_JAZZY).types
BAYER = [f"bayer_{p}{bits}" for p in ("rggb", "bggr", "gbrg", "grbg") for bits in (8, 16)]
PLAIN = [f"{order}{bits}" for order in ("mono", "rgb", "bgr", "rgba", "bgra") for bits in (8, 16)]
YUV = ["yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21", "nv24"]
SYSTEM_PYTHON = "/usr/bin/python3"


def make_test_image(width=64, height=48):
    """Smooth, with each channel unlike the others, so any swap or shear shows."""
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    return np.dstack([220 - 120 * x, 50 + 130 * y, 40 + 90 * x * y]).astype(np.uint8)


def encode_planes(rgb, encoding, big_endian):
    """The rows that a driver would send, worked out without OpenCV."""
    r, g, b = np.moveaxis(rgb.astype(float), 2, 0)
    if encoding in YUV:
        y = 16 + 0.257 * r + 0.504 * g + 0.098 * b
        u = 128 - 0.148 * r - 0.291 * g + 0.439 * b
        v = 128 + 0.439 * r - 0.368 * g - 0.071 * b
        uv = np.dstack([u, v])
        chroma = uv[:, ::2].reshape(y.shape)
        found = {
            "uyvy": [np.dstack([chroma, y])],
            "yuyv": [np.dstack([y, chroma])],
            "nv12": [y, uv[::2, ::2]],
            "nv21": [y, uv[::2, ::2, ::-1]],
            "nv24": [y, uv],
        }[{"yuv422": "uyvy", "yuv422_yuy2": "yuyv"}.get(encoding, encoding)]
        return [plane.round().astype(np.uint8).reshape(len(plane), -1) for plane in found]
    order, channels = encoding.rstrip("168"), {"r": r, "g": g, "b": b, "a": np.full_like(r, 255)}
    if order.startswith("bayer"):
        pixels = np.zeros_like(r)
        for i, name in enumerate(order[-4:]):
            pixels[i // 2 :: 2, i % 2 :: 2] = channels[name][i // 2 :: 2, i % 2 :: 2]
    else:
        pixels = g if order == "mono" else np.dstack([channels[name] for name in order])
    if encoding.endswith("16"):
        pixels = (pixels * 256 + 128).astype(">u2" if big_endian else "<u2").view(np.uint8)
    return [pixels.astype(np.uint8).reshape(len(rgb), -1)]


def make_raw_message(rgb, encoding, padding=0, big_endian=False):
    rows = encode_planes(rgb, encoding, big_endian)
    step = rows[0].shape[1] + padding
    padded = [np.pad(p, ((0, 0), (0, padding * p.shape[1] // rows[0].shape[1]))) for p in rows]
    data = np.concatenate([plane.ravel() for plane in padded])
    return TYPES["sensor_msgs/msg/Image"](None, *rgb.shape[:2], encoding, big_endian, step, data)


def make_compressed_message(pixels, suffix, format):
    data = cv2.imencode(suffix, np.ascontiguousarray(pixels))[1].ravel()
    return TYPES["sensor_msgs/msg/CompressedImage"](None, format, data)


def compute_max_difference(a, b):
    assert a.shape == b.shape
    assert a.dtype == np.uint8
    return np.abs(a.astype(int) - b).max()


@pytest.mark.parametrize("encoding", PLAIN + BAYER + YUV)
def test_every_encoding_gives_the_image(encoding):
    rgb = make_test_image()
    expected = rgb[..., [1, 1, 1]] if encoding.startswith("mono") else rgb
    for padding, big_endian in [(0, False), (7, False), (32, True)]:
        msg = make_raw_message(rgb, encoding, padding, big_endian)
        assert compute_max_difference(decode_image(msg), expected) <= (
            1 if encoding in PLAIN else 6
        )
        assert compute_max_difference(decode_image(msg, 16), cv2.resize(expected, (16, 12))) <= 6


CV_BRIDGE = """
import json, pathlib, sys, cv_bridge, numpy, sensor_msgs.msg
for path in pathlib.Path(sys.argv[1]).glob("*.json"):
    data = path.with_suffix(".bin").read_bytes()
    msg = sensor_msgs.msg.Image(data=data, **json.loads(path.read_text()))
    numpy.save(path.with_suffix(".npy"), cv_bridge.CvBridge().imgmsg_to_cv2(msg, "rgb8"))
"""


def test_agrees_with_cv_bridge(tmp_path):
    probe = [SYSTEM_PYTHON, "-I", "-c", "import cv_bridge, sensor_msgs.msg"]
    if not Path(SYSTEM_PYTHON).exists() or subprocess.run(probe, env={}).returncode:
        pytest.skip("needs Debian's python3-cv-bridge and python3-sensor-msgs")
    rgb = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    encodings = [*PLAIN, *BAYER, "yuv422"]
    for encoding in encodings:
        msg, names = make_raw_message(rgb, encoding), ("height", "width", "encoding", "step")
        fields = {name: getattr(msg, name) for name in names}
        (tmp_path / f"{encoding}.json").write_text(json.dumps(fields))
        msg.data.tofile(tmp_path / f"{encoding}.bin")
    subprocess.run([SYSTEM_PYTHON, "-I", "-c", CV_BRIDGE, tmp_path], env={}, check=True)
    for encoding in encodings:
        expected = np.load(tmp_path / f"{encoding}.npy")
        # cv_bridge 1.16 misreads padded rows from Python, so it is given only plain ones.
        for msg in (
            make_raw_message(rgb, encoding),
            make_raw_message(rgb, encoding, padding=24, big_endian=True),
        ):
            assert compute_max_difference(decode_image(msg), expected) <= 1, encoding


def test_a_12_bit_sensor_is_not_black():
    msg = make_raw_message(make_test_image(), "mono16")
    msg.data = (msg.data.view("<u2") >> 4).view(np.uint8)
    assert compute_max_difference(decode_image(msg)[..., 0], make_test_image()[..., 1]) <= 1


def test_a_radiometric_range_is_stretched_steadily():
    scaler, grey = IntensityScaler(), make_test_image()[..., 1]
    msg, counts = make_raw_message(make_test_image(), "mono16"), grey.astype("<u2") * 2 + 29_000
    msg.data = counts.view(np.uint8).ravel()
    first = decode_image(msg, scaler=scaler)
    assert np.ptp(first) > 250
    assert np.corrcoef(first[..., 0].ravel(), grey.ravel())[0, 1] > 0.999
    counts[:2] = counts.max() + 100  # A warm roof comes into view.
    assert compute_max_difference(decode_image(msg, scaler=scaler)[2:], first[2:]) < 15
    counts[:] = 29_000 + np.random.default_rng(0).integers(0, 4, counts.shape)
    assert np.ptp(decode_image(msg)) < 10


def test_nv12_whose_height_counts_the_chroma_rows():
    msg = make_raw_message(make_test_image(), "nv12")
    msg.height = 72
    assert compute_max_difference(decode_image(msg), make_test_image()) <= 6


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
def test_compressed_colours(suffix):
    rgb = make_test_image()
    for format in (
        "",
        "jpeg",
        "JPG",
        "rgb8; jpeg compressed bgr8",
        "bayer_rggb8; png compressed bgr8",
    ):
        assert (
            compute_max_difference(
                decode_image(make_compressed_message(rgb[..., ::-1], suffix, format)), rgb
            )
            <= 8
        )
    assert (
        compute_max_difference(
            decode_image(make_compressed_message(rgb, suffix, "rgb8; jpeg compressed rgb8")), rgb
        )
        <= 8
    )
    grey = make_compressed_message(rgb[..., 1], suffix, "yuv422_yuy2; jpeg compressed mono8")
    assert compute_max_difference(decode_image(grey), rgb[..., [1, 1, 1]]) <= 8
    assert decode_image(make_compressed_message(rgb, suffix, ""), 16).shape == (12, 16, 3)


def test_compressed_bayer_and_16_bits():
    rgb = make_test_image()
    mosaic = encode_planes(rgb, "bayer_gbrg8", False)[0]
    msg = make_compressed_message(mosaic, ".png", "bayer_gbrg8; png compressed ")
    assert compute_max_difference(decode_image(msg), rgb) <= 6
    msg = make_compressed_message(rgb[..., 0] * np.uint16(257), ".png", "mono16; png compressed ")
    assert compute_max_difference(decode_image(msg), rgb[..., [0, 0, 0]]) == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": np.zeros(0, np.uint8)}, "empty"),
        ({"data": np.zeros(100, np.uint8)}, "truncated"),
        ({"encoding": "32FC1"}, "32FC1"),
        ({"step": 64}, "step"),
        ({"width": 0}, "0 x 48"),
        ({"width": 100_000, "height": 100_000}, "megapixels"),
    ],
)
def test_bad_images_name_the_cause(changes, cause):
    msg = make_raw_message(make_test_image(), "rgb8")
    for name, value in changes.items():
        setattr(msg, name, value)
    with pytest.raises(FrameError, match=cause):
        decode_image(msg)


def test_bad_compressed_images_name_the_cause():
    with pytest.raises(FrameError, match="depth"):
        decode_image(
            make_compressed_message(make_test_image(), ".png", "16UC1; compressedDepth png")
        )
    msg = make_compressed_message(make_test_image(640, 480), ".jpg", "jpeg")
    whole = msg.data
    msg.data = whole[: len(whole) // 2]
    with pytest.raises(FrameError, match="truncated"):
        decode_image(msg)
    size_at = whole.tobytes().index(b"\xff\xc0") + 5
    whole[size_at : size_at + 4] = [0x34, 0, 0x34, 0]
    msg.data = whole
    with pytest.raises(FrameError, match="megapixels"):
        decode_image(msg)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(PLAIN + BAYER + YUV), *[st.integers(0, n) for n in (9, 9, 80, 900, 4)])
def test_any_header_gives_an_image_or_a_frame_error(
    encoding, height, width, step, size, min_side_px
):
    data = np.ones(size, np.uint8)
    msg = TYPES["sensor_msgs/msg/Image"](None, height, width, encoding, 0, step, data)
    try:
        image = decode_image(msg, min_side_px)
    except FrameError as error:
        assert "\n" not in str(error)
    else:
        assert image.shape[2:] == (3,)
