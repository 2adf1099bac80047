"""Resizing, rotating and compressing RGB images."""

import math

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array


def resize_image(image: Array, width_px: int, height_px: int) -> Array:
    """Resize by repeated halving, which avoids aliasing and is faster than `cv2.INTER_AREA`."""
    while image.shape[1] >= 2 * width_px and image.shape[0] >= 2 * height_px:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    if image.shape[:2] == (height_px, width_px):
        return image
    return cv2.resize(image, (width_px, height_px))


def downscale_image(image: Array, side_px: int) -> Array:
    """Return `image` with its longer side at most `side_px`. It is never upscaled."""
    height, width = image.shape[:2]
    scale = min(side_px / max(width, height), 1)
    return resize_image(image, max(round(width * scale), 1), max(round(height * scale), 1))


def rotate_image(image: Array, angle_deg: float, mirror_corners: bool = False) -> Array:
    """Rotate counter-clockwise. Multiples of 90 degrees are lossless.

    Other angles are cropped to the largest square of valid pixels. With `mirror_corners` the size
    is preserved and the corners are filled by reflection.
    """
    quarters = round(angle_deg / 90)
    image, remainder_deg = (
        np.ascontiguousarray(np.rot90(image, quarters)),
        angle_deg - 90 * quarters,
    )
    if remainder_deg == 0:
        return image
    size = np.array(image.shape[1::-1])
    crop_ratio = math.cos(math.radians(remainder_deg)) + abs(math.sin(math.radians(remainder_deg)))
    new_size = size if mirror_corners else np.full(2, max(int(size.min() / crop_ratio), 1))
    matrix = cv2.getRotationMatrix2D(((size - 1) / 2).tolist(), remainder_deg, 1)
    matrix[:, 2] += (new_size - size) / 2
    return cv2.warpAffine(image, matrix, new_size.tolist(), borderMode=cv2.BORDER_REFLECT)


def make_pixel_scaling(from_size: tuple[int, ...], to_size: tuple[int, ...]) -> Array:
    """The 3 x 3 matrix that takes pixels of an image to those of a resized copy."""
    scale_x, scale_y = to_size[0] / from_size[0], to_size[1] / from_size[1]
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def encode_jpeg(image: Array, quality: int = 90) -> Array:
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].ravel()


def decode_jpeg(data: Array) -> Array:
    image = cv2.imdecode(data, cv2.IMREAD_COLOR)
    assert image is not None
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
