"""The ground surface that rays intersect. Positions are UTM east, north and altitude."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array

WINDOW_STEP_PX = 256
"""Windows grow in steps of one stored block, so that consecutive frames reuse one."""
MAX_WINDOW_PX = 1536
"""Bounds a cached window to 19 MB. Points spread more widely are sampled in groups."""
CACHED_PIXEL_COUNT = 2 * MAX_WINDOW_PX**2
MAX_REMAP_POINTS = 32_000
"""`cv2.remap` takes fewer than 2**15 columns."""
SEARCH_DROPS = (
    np.linspace(0, 1.4, 13),
    *(np.geomspace(1.4 * 1.5**stage, 1.4 * 1.5 ** (stage + 1), 7) for stage in range(8)),
)
"""Where along a ray to look for the ground: its descent over the camera's height above ground.
The search goes outward in stages, so that distant terrain is read only for rays that reach it."""

WindowReader = Callable[[int, int, int, int], Array]
"""(left, top, width, height) to float32 altitudes, NaN where there are none. Rows run south."""


class Terrain:
    """Level ground at one altitude."""

    has_dem = False
    source_pixel_m: float | None = None
    """The native pixel size of the DEM."""

    def __init__(self, altitude_m: float = 0.0) -> None:
        self._altitude_m = altitude_m

    def sample_altitudes_m(self, points_m: Array) -> Array:
        """Return the (N,) ground altitudes at (N, 2) or (N, 3) points; NaN for a NaN point."""
        return np.where(np.isfinite(points_m[:, :2]).all(axis=1), self._altitude_m, np.nan)

    def is_mapped(self, points_m: Array) -> Array:
        """Return whether a DEM covers each point."""
        return np.zeros(len(points_m), bool)

    def intersect_rays(self, origin_m: Array, directions: Array, min_dip_deg: float = 5.0) -> Array:
        """Return the first ground point of each of (N, 3) rays.

        A row is NaN if its ray dips by less than `min_dip_deg`, misses, or starts underground.
        """
        descents = -directions[:, 2]
        min_descents = math.sin(math.radians(min_dip_deg)) * np.linalg.norm(directions, axis=1)
        steps = directions / np.where(descents > min_descents, descents, np.nan)[:, None]
        height_m = float(origin_m[2] - self.sample_altitudes_m(origin_m[None])[0])
        if not height_m > 0:
            return np.full(directions.shape, np.nan)
        return origin_m + steps * self._find_drops_m(origin_m, steps, height_m)[:, None]

    def _find_drops_m(self, origin_m: Array, steps: Array, height_m: float) -> Array:
        """Return each ray's descent to the ground. `steps` are directions with z = -1."""
        return np.full(len(steps), height_m)


@dataclass(frozen=True)
class _Window:
    low_px: Array
    high_px: Array
    altitudes_m: Array
    filled_m: Array


class GridTerrain(Terrain):
    """A north-up DEM, interpolated bilinearly. Pixel (0, 0) has its outer corner at `corner_m`."""

    has_dem = True

    def __init__(
        self,
        read_window: WindowReader,
        pixel_m: float,
        fallback_altitude_m: float,
        source_pixel_m: float,
        corner_m: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        super().__init__(fallback_altitude_m)
        self.source_pixel_m = source_pixel_m
        self._read_window, self._corner_m = read_window, np.array(corner_m)
        self._pixels_per_m = np.array([1, -1]) / pixel_m
        self._windows: tuple[_Window, ...] = ()

    @classmethod
    def from_array(
        cls, altitudes_m: Array, west_m: float, north_m: float, pixel_m: float
    ) -> "GridTerrain":
        def read_window(left: int, top: int, width: int, height: int) -> Array:
            return cv2.warpAffine(
                altitudes_m.astype(np.float32),
                np.array([[1.0, 0, -left], [0, 1, -top]]),
                (width, height),
                flags=cv2.INTER_NEAREST,
                borderValue=(math.nan,),
            )

        return cls(
            read_window, pixel_m, float(np.nanmedian(altitudes_m)), pixel_m, (west_m, north_m)
        )

    def sample_altitudes_m(self, points_m: Array) -> Array:
        return self._sample_points(points_m, fill_holes=True)

    def is_mapped(self, points_m: Array) -> Array:
        return np.isfinite(self._sample_points(points_m, fill_holes=False))

    def _find_drops_m(self, origin_m: Array, steps: Array, height_m: float) -> Array:
        drops_m = np.full(len(steps), np.nan)
        pending = np.flatnonzero(np.isfinite(steps).all(axis=1))
        for ratios in SEARCH_DROPS:
            if not len(pending):
                break
            low_m, high_m = self._bracket_ground(origin_m, steps[pending], height_m * ratios[None])
            # A second, finer search makes the linear interpolation accurate on rough ground.
            trials_m = low_m[:, :1] + (high_m - low_m)[:, :1] * np.linspace(0, 1, 5)
            low_m, high_m = self._bracket_ground(origin_m, steps[pending], trials_m)
            fractions = low_m[:, 1] / (low_m[:, 1] - high_m[:, 1] + 1e-9)
            drops_m[pending] = low_m[:, 0] + fractions * (high_m - low_m)[:, 0]
            pending = pending[np.isnan(drops_m[pending])]
        return drops_m

    def _bracket_ground(self, origin_m: Array, steps: Array, drops_m: Array) -> tuple[Array, Array]:
        """Return (drop, clearance) of the trials before and after each ray's first crossing."""
        drops_m = np.broadcast_to(drops_m, (len(steps), drops_m.shape[1]))
        points_m = np.column_stack(
            [(origin_m[i] + drops_m * steps[:, [i]]).ravel() for i in (0, 1)]
        )
        ground_m = self.sample_altitudes_m(points_m).reshape(drops_m.shape)
        trials = np.dstack([drops_m, origin_m[2] - drops_m - ground_m])
        is_below = trials[:, 1:, 1] <= 1e-3
        rows, first = np.arange(len(steps)), is_below.argmax(axis=1)
        before = trials[rows, first]
        before[~is_below[rows, first]] = np.nan
        return before, trials[rows, first + 1]

    def _sample_points(self, points_m: Array, fill_holes: bool) -> Array:
        x, y = ((points_m[:, i] - self._corner_m[i]) * self._pixels_per_m[i] - 0.5 for i in (0, 1))
        is_valid = np.abs(x) + np.abs(y) < 2**30
        altitudes_m = np.full(len(x), np.nan)
        if is_valid.any():
            altitudes_m[is_valid] = self._sample_pixels(x[is_valid], y[is_valid], fill_holes)
        return altitudes_m

    def _sample_pixels(self, x: Array, y: Array, fill_holes: bool) -> Array:
        low_px, high_px = np.array([x.min(), y.min()]) - 1, np.array([x.max(), y.max()]) + 2
        spans_px = high_px - low_px
        if spans_px.max() > MAX_WINDOW_PX - 2 * WINDOW_STEP_PX or len(x) > MAX_REMAP_POINTS:
            altitudes_m = np.empty(len(x))
            for half in np.array_split(np.argsort((x, y)[spans_px.argmax()]), 2):
                altitudes_m[half] = self._sample_pixels(x[half], y[half], fill_holes)
            return altitudes_m
        window = self._get_window(low_px, high_px)
        return cv2.remap(
            window.filled_m if fill_holes else window.altitudes_m,
            (x - window.low_px[0]).astype(np.float32)[None],
            (y - window.low_px[1]).astype(np.float32)[None],
            cv2.INTER_LINEAR,
        )[0]

    def _get_window(self, low_px: Array, high_px: Array) -> _Window:
        """The cache is an immutable tuple, so that threads need no lock."""
        for window in self._windows:
            if (window.low_px <= low_px).all() and (high_px <= window.high_px).all():
                return window
        low_px = np.floor(low_px / WINDOW_STEP_PX).astype(int) * WINDOW_STEP_PX
        high_px = np.ceil(high_px / WINDOW_STEP_PX).astype(int) * WINDOW_STEP_PX
        altitudes_m = self._read_window(*low_px.tolist(), *(high_px - low_px).tolist())
        filled_m = altitudes_m.copy()
        cv2.patchNaNs(filled_m, self._altitude_m)
        window = _Window(low_px, high_px, altitudes_m, filled_m)
        windows = (window, *self._windows)
        sizes = np.cumsum([cached.filled_m.size for cached in windows])
        self._windows = windows[: np.count_nonzero(sizes <= CACHED_PIXEL_COUNT)]
        return window
