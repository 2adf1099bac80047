"""Frame validation, downscaling to the working size, and lens selection."""

import math
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.core.lens import Lens, LensSource
from agcosplace_ros.core.records import Frame

WORKING_SIDE_PX = 640
"""The largest size that any later stage reads."""
MIN_SIDE_PX = 64
"""Eight feature cells; assumed to be the least that can constrain a pose."""
MAX_ASPECT = 4
"""The network input is clamped to this aspect ratio."""
CROPPED_ASPECT = 1.6
"""Sensors are 4:3 or 3:2, so a wider image is a crop."""
CROPPED_FOCAL_RATIO, CROPPED_FOCAL_SIGMA = 1.05, 0.07
"""The tag of a crop is right, or is the whole sensor's: 9% short at 16:9, or more if stabilized."""
MIN_LOCAL_CONTRAST = 0.4
"""In grey levels; just above the 0.29 of 8-bit quantization noise."""


def preprocess_frame(frame: Frame, survey_lenses: list[dict[str, Any]]) -> Frame:
    """Raises `FrameError`. The frame that it returns always has a lens."""
    image = frame.image
    if not (image.ndim == 3 and image.shape[2] == 3 and image.dtype == np.uint8):
        raise FrameError(f"the image is {image.dtype} {image.shape}; give 8-bit RGB")
    height, width = image.shape[:2]
    if min(width, height) < max(MIN_SIDE_PX, max(width, height) / MAX_ASPECT):
        raise FrameError(
            f"the image is {width} x {height}; give at least {MIN_SIDE_PX} pixels a side, "
            f"and no narrower than {MAX_ASPECT} to 1"
        )
    image = downscale_image(image, WORKING_SIDE_PX)
    down = frame.down_in_camera
    is_direction = down is not None and 0 < down @ down < math.inf
    lens = _select_lens(frame.lens, width, height, survey_lenses)
    return replace(
        frame,
        image=image,
        lens=lens.resize_to(*image.shape[1::-1]),
        down_in_camera=down / np.linalg.norm(down) if down is not None and is_direction else None,
        height_m=frame.height_m if frame.height_m and 0 < frame.height_m < math.inf else None,
    )


def is_blank(image: Array) -> bool:
    grey = cv2.cvtColor(downscale_image(image, 160), cv2.COLOR_RGB2GRAY).astype(np.float32)
    return float(np.std(grey - cv2.blur(grey, (9, 9)))) < MIN_LOCAL_CONTRAST


def is_monochrome(image: Array) -> bool:
    """Return whether the channels are equal, but for the rounding of a codec."""
    return bool(np.ptp(image[::16, ::16], axis=2).mean() < 2)


def compute_lens_signature(lens: Lens) -> list[float]:
    """Return the aspect ratio and relative focal length, which identify a camera at any size."""
    return [round(lens.width_px / lens.height_px, 2), round(lens.fx_px / lens.width_px, 3)]


def _select_lens(
    lens: Lens | None, width: int, height: int, survey_lenses: list[dict[str, Any]]
) -> Lens:
    if lens is None:
        return Lens.from_image_size(width, height)
    scales = lens.width_px, lens.height_px, lens.fx_px, lens.fy_px
    if min(scales) <= 0 or not math.isfinite(
        sum((*scales, lens.cx_px, lens.cy_px, *lens.distortion))
    ):
        raise FrameError(
            f"invalid calibration {lens}: width_px, height_px, fx_px and fy_px must be positive, "
            "and all intrinsics finite"
        )
    if not lens.fits_aspect_ratio(width, height):
        raise FrameError(
            f"the calibration is for {lens.width_px} x {lens.height_px} but the image is "
            f"{width} x {height}; calibrate the camera in this mode"
        )
    if lens.source is not LensSource.NOMINAL:
        return lens
    # Prefer the reconstructed lens of a survey camera with the same tags.
    for known in survey_lenses:
        if known["signature"] == compute_lens_signature(lens):
            return replace(Lens.from_json(known["lens"]), source=LensSource.ESTIMATE)
    if max(width, height) > CROPPED_ASPECT * min(width, height):
        return replace(
            lens,
            fx_px=CROPPED_FOCAL_RATIO * lens.fx_px,
            fy_px=CROPPED_FOCAL_RATIO * lens.fy_px,
            focal_sigma=CROPPED_FOCAL_SIGMA,
            source=LensSource.ESTIMATE,
        )
    return lens
