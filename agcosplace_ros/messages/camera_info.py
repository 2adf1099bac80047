"""CameraInfo messages to lenses."""

import math
from dataclasses import replace
from typing import Any

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens

_COEFFICIENT_COUNTS = {
    "": 5,
    "plumb_bob": 5,
    "rational_polynomial": 8,
    "equidistant": 4,
    "fisheye": 4,
}
MAX_CENTRE_ERROR = 0.15
"""Of the image's side. Assumed: a real principal point is within about 5% of the centre."""
MAX_COMMON_CENTRE_ERROR = 0.07
"""The same for an error that both axes share, which is what resizing the image leaves."""


def is_rectified_topic(image_topic: str) -> bool:
    """By ROS convention, such topics are named image_rect or image_rect_color."""
    return "image_rect" in image_topic


def parse_camera_info(msg: Any, rectified: bool = False) -> Lens | None:
    """Return the lens after cropping and binning, or None if the camera is uncalibrated.

    Raises `InputError` for an invalid calibration.
    """
    # ROS 1 spells these fields in capitals.
    k, d, p = ([float(x) for x in getattr(msg, n if hasattr(msg, n) else n.upper())] for n in "kdp")
    if k[0] == 0:
        return None
    if rectified and p[0]:
        (fx, fy, cx, cy), d = (p[0], p[5], p[2], p[6]), []
    else:
        fx, fy, cx, cy = k[0], k[4], k[2], k[5]
    roi, binning = msg.roi, (max(int(msg.binning_x), 1), max(int(msg.binning_y), 1))
    width, height = int(roi.width or msg.width), int(roi.height or msg.height)
    binned = width // binning[0], height // binning[1]
    if not all(map(math.isfinite, (fx, fy, cx, cy, *d))) or min(fx, fy, *binned) <= 0:
        raise InputError(
            f"Invalid CameraInfo ({width} x {height}, fx {fx:g}, fy {fy:g}): the size and focal "
            "length must be positive, and all intrinsics finite. Calibrate the camera again."
        )
    model = msg.distortion_model.strip().lower()
    fisheye = bool(d) and model in ("equidistant", "fisheye")
    distortion = _parse_distortion(model, d) if fisheye or any(d) else ()
    lens = Lens(width, height, fx, fy, cx - int(roi.x_offset), cy - int(roi.y_offset))
    lens = replace(lens, distortion=distortion, fisheye=fisheye)
    # Some drivers state the size after cropping, which leaves the sensor's own size unknown.
    is_crop = roi.width and (roi.x_offset or roi.y_offset or roi.width != msg.width)
    if is_crop or _is_centred(k, width, height):
        return lens.resize_to(*binned)
    if _is_centred(k, *binned):
        return replace(lens, width_px=binned[0], height_px=binned[1])  # K is already binned.
    unbinned = width * binning[0], height * binning[1]
    if _is_centred(k, *unbinned):  # The size is already binned.
        return replace(lens, width_px=unbinned[0], height_px=unbinned[1]).resize_to(width, height)
    raise InputError(
        f"The calibration's principal point ({k[2]:.0f}, {k[5]:.0f}) is far from the centre of "
        f"its {width} x {height} image, so the image was probably resized or cropped since. "
        "Calibrate in this mode, or state the calibrated size, with any binning and roi."
    )


def check_aspect_ratio(lens: Lens | None, image: Array) -> None:
    """Raise `InputError` unless `image` can be a resized copy of what `lens` describes."""
    height, width = image.shape[:2]
    if lens and not lens.fits_aspect_ratio(width, height):
        raise InputError(
            f"The calibration is for {lens.width_px} x {lens.height_px}, but the image's aspect "
            f"ratio is {width / height:.2f}. Calibrate the camera in this mode."
        )


def _is_centred(k: list[float], width: int, height: int) -> bool:
    errors = (k[2] + 0.5) / width - 0.5, (k[5] + 0.5) / height - 0.5
    is_common = errors[0] * errors[1] > 0 and min(map(abs, errors)) > MAX_COMMON_CENTRE_ERROR
    return not is_common and max(map(abs, errors)) <= MAX_CENTRE_ERROR


def _parse_distortion(model: str, coefficients: list[float]) -> tuple[float, ...]:
    count = _COEFFICIENT_COUNTS.get(model)
    if count == 5 and any(coefficients[5:]):
        count = 8
    if count is None or any(coefficients[count:]):
        raise InputError(
            f"The CameraInfo's distortion model {model[:40]!r} with {len(coefficients)} "
            "coefficients is unknown. Calibrate as plumb_bob, rational_polynomial or equidistant."
        )
    return tuple((coefficients + [0.0] * count)[:count])
