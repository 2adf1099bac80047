"""Detection of ground that repeats within one frame: solar farms, orchards, rows of houses."""

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.store import Map

SIDE_PX = 128
"""Resolves periods down to 3% of the footprint, about the inlier threshold of an alignment."""
MAX_SHIFT_PX = 60
MIN_CORRELATION = 0.35
"""Assumed: the fraction of the detail that must repeat for a shifted match to compete."""
MIN_PROMINENCE = 0.25
"""Over the correlation at half the shift, which excludes ridges along a road."""


def find_periods(site: Map, centre_m: Array, side_m: float) -> list[tuple[Array, float]]:
    """Return the shortest (east, north) shifts under which the map around `centre_m` resembles
    itself, each with its correlation, strongest first. Opposite shifts are listed once."""
    pixel_m = side_m / SIDE_PX
    west_m, north_m = centre_m[0] - side_m / 2, centre_m[1] + side_m / 2
    utm_from_image = np.array([[pixel_m, 0, west_m], [0, -pixel_m, north_m], [0, 0, 1]])
    image = site.ortho.render_image(utm_from_image, SIDE_PX, SIDE_PX)
    grey = cv2.cvtColor(image, cv2.COLOR_RGBA2GRAY).astype(np.float32)
    is_valid = cv2.erode(image[..., 3], np.ones((9, 9), np.uint8)) == 255
    detail = (cv2.blur(grey, (2, 2)) - cv2.blur(grey, (10, 10))) * is_valid
    spectrum = cv2.dft(np.pad(detail, (0, SIDE_PX // 2)))
    power = cv2.mulSpectrums(spectrum, spectrum, 0, conjB=True)
    products = cv2.idft(power, flags=cv2.DFT_REAL_OUTPUT)
    shifts = np.arange(-MAX_SHIFT_PX, MAX_SHIFT_PX + 1)
    overlap = (1 - np.abs(shifts) / SIDE_PX).astype(np.float32)
    correlation: Array = products[np.ix_(shifts, shifts)] / np.outer(overlap, overlap)
    correlation /= products[0, 0] + 1e-6
    is_peak = (correlation == cv2.dilate(correlation, np.ones((5, 5)))) & (
        correlation > MIN_CORRELATION
    )
    peaks = [
        (x, y, float(correlation[MAX_SHIFT_PX + y, MAX_SHIFT_PX + x]))
        for y, x in (np.argwhere(is_peak) - MAX_SHIFT_PX).tolist()
        if (y, x) > (0, 0)
    ]
    periods = [
        (np.array([x, -y]) * pixel_m, value)
        for x, y, value in peaks
        if value - correlation[MAX_SHIFT_PX + y // 2, MAX_SHIFT_PX + x // 2] > MIN_PROMINENCE
    ]
    # Odd multiples of a period correlate about as well as it does, so length breaks near ties.
    return sorted(periods, key=lambda period: np.linalg.norm(period[0]) / side_m - period[1])
