"""Image and CompressedImage messages to RGB arrays, as cv_bridge would convert them."""

import io
import struct
import warnings
from typing import Any

import cv2
import numpy as np
from PIL import Image

from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.messages.intensity import IntensityScaler
from agcosplace_ros.messages.video import VIDEO_DEFINITIONS

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage", *VIDEO_DEFINITIONS)
MAX_PIXELS = 175_000_000
"""Just under the 179 megapixels at which Pillow refuses a file."""
MIN_SIDE_PX = 640
"""The localizer's working size. The node and replay both use it, so their pixels match."""
PILLOW_ERRORS = (OSError, ValueError, SyntaxError, TypeError, LookupError, struct.error)
"""What Pillow raises for a damaged file or tag."""

# OpenCV names a Bayer pattern from its second row and column.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2RGB,
    "bggr": cv2.COLOR_BayerRG2RGB,
    "gbrg": cv2.COLOR_BayerGR2RGB,
    "grbg": cv2.COLOR_BayerGB2RGB,
}
_PLAIN = {
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
}
_LAYOUTS = _PLAIN | {f"bayer_{pattern}": (1, code) for pattern, code in _BAYER.items()}
_PACKED_YUV = {"uyvy": cv2.COLOR_YUV2RGB_UYVY, "yuyv": cv2.COLOR_YUV2RGB_YUY2}
_PLANAR_YUV = {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}
_ALIASES = {
    "yuv422": "uyvy",
    "yuv422_yuy2": "yuyv",
    "8uc1": "mono8",
    "8uc3": "bgr8",
    "8uc4": "bgra8",
}


def decode_image(
    msg: Any, min_side_px: int | None = None, scaler: IntensityScaler | None = None
) -> Array:
    """(height, width, 3) uint8 RGB, from an rclpy or rosbags message. It may be read-only.

    With `enough_side_px`, the image is halved while its longer side stays at least that long.
    `scaler` keeps the brightness of a 16-bit stream steady.
    """
    scaler = scaler or IntensityScaler()
    data = np.frombuffer(msg.data, np.uint8)
    if not data.size:
        raise FrameError("The image is empty. Check the camera's driver.")
    if hasattr(msg, "format"):
        return _decompress_image(data, msg.format.lower(), min_side_px, scaler)
    if not hasattr(msg, "step"):
        raise FrameError(f"The video codec {msg.encoding[:40]!r} is unknown. Use H.264 or H.265.")
    width, height = int(msg.width), int(msg.height)
    _check_size(width, height)
    encoding = msg.encoding.strip().lower()
    encoding = _ALIASES.get(encoding, encoding)
    if encoding in _PACKED_YUV or encoding in _PLANAR_YUV or encoding == "nv24":
        return halve_to_min_side(
            _convert_yuv_to_rgb(data, encoding, width, height, int(msg.step)), min_side_px
        )
    depth = 2 if encoding.endswith("16") else 1
    layout = encoding.removesuffix("16" if depth == 2 else "8")
    if layout == encoding or layout not in _LAYOUTS:
        raise FrameError(
            f"The image's encoding {msg.encoding[:40]!r} is not a supported camera encoding. "
            "Set the driver to RGB, BGR, mono, Bayer or YUV."
        )
    pixels = _strip_row_padding(data, height, int(msg.step), width * _LAYOUTS[layout][0] * depth)
    if depth == 2:
        pixels = scaler.convert_to_8_bits(
            np.ascontiguousarray(pixels).view(">u2" if msg.is_bigendian else "<u2")
        )
    return _convert_to_rgb(pixels.reshape(height, width, -1), layout, min_side_px)


def _check_size(width: int, height: int) -> None:
    if min(width, height) < 2 or width * height > MAX_PIXELS:
        raise FrameError(
            f"The image claims {width} x {height} pixels; the limits are 2 x 2 and "
            f"{MAX_PIXELS // 10**6} megapixels. Check the camera's resolution."
        )


def _strip_row_padding(data: Array, row_count: int, step: int, row_bytes: int) -> Array:
    """Return a (row_count, row_bytes) view of `data`."""
    if step < row_bytes:
        raise FrameError(
            f"The image's step is {step} bytes, but a row needs {row_bytes}. "
            "Check the driver's encoding and width."
        )
    if data.size < row_count * step:
        raise FrameError(
            f"The image is truncated: {data.size} bytes of {row_count * step}. "
            "Check the driver's encoding and size."
        )
    return data[: row_count * step].reshape(row_count, step)[:, :row_bytes]


def _convert_to_rgb(pixels: Array, layout: str, min_side_px: int | None) -> Array:
    conversion = _LAYOUTS[layout][1]
    if layout not in _PLAIN:
        assert conversion is not None
        return halve_to_min_side(cv2.cvtColor(pixels, conversion), min_side_px)
    pixels = halve_to_min_side(pixels, min_side_px)
    return np.ascontiguousarray(pixels) if conversion is None else cv2.cvtColor(pixels, conversion)


def _convert_yuv_to_rgb(data: Array, encoding: str, width: int, height: int, step: int) -> Array:
    if encoding == "nv24":
        luma = _strip_row_padding(data, height, step, width)
        chroma = _strip_row_padding(data[height * step :], height, 2 * step, 2 * width)
        # OpenCV has no 4:4:4 conversion for video levels; 4:2:2 keeps all the luma.
        packed = np.empty((height, width // 2 * 2, 2), np.uint8)
        packed[..., 0] = luma[:, : width // 2 * 2]
        packed[..., 1] = chroma.reshape(height, width, 2)[:, 1::2].reshape(height, -1)
        return cv2.cvtColor(packed, cv2.COLOR_YUV2RGB_YUY2)
    if encoding in _PLANAR_YUV and height % 3 == 0 and data.size == height * step:
        height = height * 2 // 3  # Some drivers count the chroma rows in the height.
    if width % 2 or (encoding in _PLANAR_YUV and height % 2):
        raise FrameError(f"{encoding} cannot be {width} x {height} pixels. Set an even size.")
    if encoding in _PLANAR_YUV:
        return cv2.cvtColor(
            _strip_row_padding(data, height * 3 // 2, step, width), _PLANAR_YUV[encoding]
        )
    packed = _strip_row_padding(data, height, step, 2 * width).reshape(height, width, 2)
    return cv2.cvtColor(packed, _PACKED_YUV[encoding])


def _compute_reduction_factor(width: int, height: int, min_side_px: int | None) -> int:
    factor = 1
    while min_side_px and max(width, height) >= 2 * factor * min_side_px:
        factor *= 2
    return factor


def halve_to_min_side(pixels: Array, min_side_px: int | None) -> Array:
    # At one half, linear interpolation averages each block, and is OpenCV's quickest resize.
    while (
        _compute_reduction_factor(pixels.shape[1], pixels.shape[0], min_side_px)
        > 1
        < min(pixels.shape[:2])
    ):
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return pixels


def _decompress_image(
    data: Array, format: str, min_side_px: int | None, scaler: IntensityScaler
) -> Array:
    """`format` reads like 'rgb8; jpeg compressed bgr8': the camera's encoding, then the file's."""
    if "compresseddepth" in format:
        raise FrameError("The topic carries depth images. Choose the camera's topic.")
    original, _, stored = format.partition(";")
    stored = stored.partition("compressed")[2].strip() or original.strip()
    layout = stored.removesuffix("8").removesuffix("16")
    # Pillow would warn at half of our own limit.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    try:
        with Image.open(io.BytesIO(data.data), formats=("JPEG", "PNG", "TIFF")) as file:
            _check_size(*file.size)
            grey = file.mode == "L" or file.mode.startswith("I")
            mosaic = grey and layout.startswith("bayer") and layout in _LAYOUTS
            if not mosaic:
                factor = _compute_reduction_factor(*file.size, min_side_px)
                file.draft(None, (max(file.width // factor, 1), max(file.height // factor, 1)))
            pixels = np.asarray(file if grey or file.mode == "RGB" else file.convert("RGB"))
    except (*PILLOW_ERRORS, Image.DecompressionBombError) as error:
        raise FrameError(
            "The compressed image is truncated, damaged, too large, or not JPEG, PNG or TIFF. "
            "Check the camera's driver."
        ) from error
    if pixels.dtype != np.uint8:
        pixels = scaler.convert_to_8_bits(pixels)
    if grey:
        return _convert_to_rgb(pixels, layout if mosaic else "mono", min_side_px)
    # ROS writes files through OpenCV, which takes BGR: given RGB, it stored the colours swapped.
    return _convert_to_rgb(pixels, "bgr" if "compressed rgb" in format else "rgb", min_side_px)
