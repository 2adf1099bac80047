"""The mapping between the pixels of a raster and WGS 84."""

from dataclasses import dataclass

import numpy as np
from rasterio import Affine

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import UTM_LATITUDES_DEG, Array, Zone
from agcosplace_ros.sources.crs import (
    get_horizontal_unit_m,
    make_transformer,
    parse_crs,
    transform_from_lonlat,
    transform_to_lonlat,
)

UTM_EASTINGS_M = (-500_000, 1_500_000)
"""National grids extend a zone past its borders, but never as far as a swapped northing."""
MIN_PROJECTED_PIXEL = 1e-3
"""Degrees labelled as metres give a pixel far smaller than this."""
MIN_QUADRATIC_TIE_POINTS = 9
"""Three more than the six coefficients, so that a wrong point still leaves a residual."""


@dataclass(frozen=True)
class _Polynomial:
    """A mapping between (N, 2) points, of order 1 or 2."""

    origin: Array
    scale: float
    order: int
    coefficients: Array

    @classmethod
    def fit(cls, sources: Array, targets: Array, order: int) -> "_Polynomial | None":
        """Return the least-squares fit, or None if the points do not determine it."""
        origin, scale = sources.mean(axis=0), float(np.ptp(sources, axis=0).max())
        if not (scale > 0 and np.isfinite(sources).all() and np.isfinite(targets).all()):
            return None
        terms = _compute_terms((sources - origin) / scale, order)
        coefficients, _, rank, _ = np.linalg.lstsq(terms, targets, rcond=1e-6)
        return cls(origin, scale, order, coefficients) if rank == terms.shape[1] else None

    def __call__(self, points: Array) -> Array:
        with np.errstate(invalid="ignore"):
            terms = _compute_terms((points - self.origin) / self.scale, self.order)
            return terms @ self.coefficients


def _compute_terms(points: Array, order: int) -> Array:
    x, y = points.T
    return np.column_stack([np.ones(len(x)), x, y, *([x * x, x * y, y * y] if order > 1 else [])])


@dataclass(frozen=True)
class Georeference:
    """Pixel (0, 0) is the outer corner of the first pixel. Points are (N, 2)."""

    crs: str
    is_geographic: bool
    crs_from_pixels: _Polynomial
    pixels_from_crs: _Polynomial
    residual_px: float
    """The largest error of the fit at a tie point."""

    @classmethod
    def from_transform(cls, crs: str, transform: Affine) -> "Georeference":
        pixels = np.array([[0.0, 0], [1000, 0], [0, 1000]])
        matrix = np.reshape(transform, (3, 3))
        if fitted := cls._fit(crs, pixels, pixels @ matrix[:2, :2].T + matrix[:2, 2], 1):
            return fitted
        raise InputError("its transform is degenerate. Georeference it again.")

    @classmethod
    def from_tie_points(cls, crs: str, pixels: Array, points: Array) -> "Georeference":
        """Fit an affine or quadratic mapping, in `crs` or in UTM, whichever fits best."""
        frames = [(crs, points)]
        lonlat = transform_to_lonlat(crs, points)
        if np.isfinite(lonlat).all():
            utm = f"EPSG:{Zone.from_latlon(lonlat[0, 1], lonlat[0, 0]).epsg}"
            frames.append((utm, transform_from_lonlat(utm, lonlat)))
        best = None
        for order in (1, 2) if len(points) >= MIN_QUADRATIC_TIE_POINTS else (1,):
            for frame, targets in frames:
                fitted = cls._fit(frame, pixels, targets, order)
                if fitted and (not best or fitted.residual_px < best.residual_px - 0.5):
                    best = fitted
        if not best:
            raise InputError("its tie points are collinear or fewer than three. Add more of them.")
        return best

    @classmethod
    def _fit(cls, crs: str, pixels: Array, points: Array, order: int) -> "Georeference | None":
        forward = _Polynomial.fit(pixels, points, order)
        inverse = _Polynomial.fit(points, pixels, order)
        if not (forward and inverse):
            return None
        make_transformer(crs)  # Raises for a CRS that cannot be transformed.
        residual_px = float(np.linalg.norm(inverse(points) - pixels, axis=1).max())
        return cls(crs, parse_crs(crs).is_geographic, forward, inverse, residual_px)

    def to_lonlat(self, pixels: Array) -> Array:
        return transform_to_lonlat(self.crs, self.crs_from_pixels(pixels))

    def to_pixels(self, lonlat: Array, near_pixel: Array) -> Array:
        """`near_pixel` selects the multiple of 360 degrees: a file's longitudes may pass 180."""
        points = transform_from_lonlat(self.crs, lonlat)
        if self.is_geographic:
            middle = self.crs_from_pixels(near_pixel[None])[0, 0]
            points[:, 0] = middle + (points[:, 0] - middle + 180) % 360 - 180
        return self.pixels_from_crs(points)

    def check_pixels(self, pixels: Array) -> None:
        """Raise `InputError` unless `pixels` are possible positions within UTM's latitudes."""
        crs, points = parse_crs(self.crs), self.crs_from_pixels(pixels)
        lonlat = self.to_lonlat(pixels)
        south, north = UTM_LATITUDES_DEG
        is_valid = bool(
            ((south <= lonlat[:, 1]) & (lonlat[:, 1] <= north) & (abs(lonlat[:, 0]) <= 360)).all()
        )
        if is_valid and (unit_m := get_horizontal_unit_m(crs)):
            round_trip = self.crs_from_pixels(self.to_pixels(lonlat, pixels[0]))
            step = np.linalg.norm(self.crs_from_pixels(pixels[:1] + 1) - points[0])
            is_valid = np.allclose(round_trip, points, atol=1) and step > MIN_PROJECTED_PIXEL
            if crs.utm_zone:
                is_valid &= UTM_EASTINGS_M[0] < points[0, 0] * unit_m < UTM_EASTINGS_M[1]
        if not is_valid:
            raise InputError(
                f"coordinates near ({points[0, 0]:.0f}, {points[0, 1]:.0f}) are impossible in its "
                f"CRS ({crs.name[:40]}) or outside UTM's latitudes. Assign the right CRS."
            )
