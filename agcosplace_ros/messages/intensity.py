"""Conversion of 16-bit images to 8 bits."""

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array

CLIPPED_PERCENT = 0.5
"""At each end, so that dead pixels and a hot chimney do not set the range."""
MIN_FULL_SCALE_FRACTION = 0.25
"""Content that spans less of the 12- or 16-bit scale would keep under 64 grey levels."""
MIN_SPAN_COUNTS = 128
"""Assumed: a narrower range is sensor noise, which must not be stretched into texture."""
ADAPTATION_FRACTION = 0.1
"""Of the way to the new range in each frame, since optical flow assumes constant brightness."""
RESTART_SPAN_FRACTION = 0.5
"""A range that moves by more than this fraction of its span is taken at once."""
SAMPLE_COUNT = 20_000


class IntensityScaler:
    """Scales by the sensor's full range, or by the content where that is narrow, as on a
    radiometric camera. Use one instance for a stream: the range then changes slowly."""

    def __init__(self) -> None:
        self._range: Array | None = None

    def convert_to_8_bits(self, pixels: Array) -> Array:
        pixels = pixels.astype(np.uint16, copy=False)
        target, previous = _measure_range(pixels), self._range
        if previous is not None:
            change = target - previous
            if np.abs(change).max() <= RESTART_SPAN_FRACTION * (previous[1] - previous[0]):
                target = previous + ADAPTATION_FRACTION * change
        self._range = target
        low, high = target.tolist()
        scale = 255 / (high - low)
        return cv2.addWeighted(pixels, scale, pixels, 0, -low * scale, dtype=cv2.CV_8U)


def _measure_range(pixels: Array) -> Array:
    # An odd stride visits every colour of a Bayer mosaic.
    samples = pixels.ravel()[:: pixels.size // SAMPLE_COUNT | 1]
    low, high = np.percentile(samples, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT])
    full_scale = 65535 if high > 4095 else 4095
    if high - low >= MIN_FULL_SCALE_FRACTION * full_scale:
        return np.array([0.0, full_scale])
    half_span = max(high - low, MIN_SPAN_COUNTS) / 2
    return (low + high) / 2 + np.array([-half_span, half_span])
