"""Undeclared fill, such as the collar of a map sheet, and the contrast stretch to 8 bits."""

from dataclasses import dataclass

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array

FILL_TOLERANCE = 6
"""Assumed JPEG noise in a black or white collar, in 8-bit levels."""
MIN_FILL_SPAN = 0.25
"""A collar spans at least this fraction of a side; a saturated roof or a shadow does not."""
MIN_FILL_VALUE_FRACTION = 0.05
"""A 16-bit or float value that repeats on this fraction of the border is fill. Assumed."""
STRETCH_PERCENTILES = (0.2, 99.8)
"""Clips glints and dead pixels."""


@dataclass(frozen=True)
class Radiometry:
    """One for a whole file, so that windows join without seams."""

    fill_values: tuple[float, ...] = ()
    fill_region: Array | None = None
    """A coarse mask over the raster's extent. Only there does a fill colour mean missing data."""
    value_range: tuple[float, float] | None = None

    @classmethod
    def from_overview(cls, values: Array, valid: Array) -> "Radiometry":
        fill_values = () if values.dtype == np.uint8 else _find_fill_values(values)
        is_fill = find_fill_pixels(values, fill_values) & valid
        value_range = None
        if values.dtype != np.uint8:
            samples = values[valid & ~is_fill]
            low, high = np.percentile(samples, STRETCH_PERCENTILES) if samples.size else (0, 1)
            value_range = float(low), max(float(high), float(low) + 1e-6)
        return cls(fill_values, _find_fill_region(is_fill, valid), value_range)

    def convert_to_8_bits(self, values: Array) -> Array:
        if self.value_range is None:
            return values
        low, high = self.value_range
        clipped = np.clip(np.nan_to_num(values.astype(np.float32)), low, high)
        return ((clipped - low) * (255 / (high - low))).astype(np.uint8)


def find_fill_pixels(values: Array, fill_values: tuple[float, ...] = ()) -> Array:
    """Return where every band of (height, width, bands) `values` could be fill."""
    if values.dtype == np.uint8:
        # The addition wraps around, which joins the two ends of the range.
        return (values + np.uint8(FILL_TOLERANCE + 1) <= 2 * FILL_TOLERANCE + 1).all(axis=2)
    return np.isin(values, fill_values).all(axis=2)


def _find_fill_values(values: Array) -> tuple[float, ...]:
    limits = np.iinfo(values.dtype) if values.dtype.kind in "iu" else np.finfo(values.dtype)
    border = np.concatenate([values[[0, -1]].ravel(), values[:, [0, -1]].ravel()])
    unique, counts = np.unique(border, return_counts=True)
    repeated = unique[counts > MIN_FILL_VALUE_FRACTION * len(border)]
    return (0, -9999, float(limits.min), float(limits.max), *repeated.tolist())


def _find_fill_region(is_fill: Array, valid: Array) -> Array | None:
    _, components, statistics, _ = cv2.connectedComponentsWithStats(is_fill.astype(np.uint8))
    labels = np.asarray(components, np.int32)
    kernel = np.ones((3, 3), np.uint8)
    outside = np.pad(~valid, 1, constant_values=True).astype(np.uint8)
    touches_border = np.zeros(len(statistics), bool)
    touches_border[labels[cv2.dilate(outside, kernel)[1:-1, 1:-1] > 0]] = True
    spans = (statistics[:, 2:4] / is_fill.shape[::-1]).max(axis=1)
    is_selected = touches_border & (spans >= MIN_FILL_SPAN)
    is_selected[0] = False
    if not is_selected.any():
        return None
    return cv2.dilate(is_selected[labels].astype(np.uint8), kernel, iterations=2) > 0
