"""The interface between a raster and the file or service that holds its pixels."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Skipped
from agcosplace_ros.sources.rasters.georeference import Georeference


class PixelBox(NamedTuple):
    """Columns `left` to `right` and rows `top` to `bottom`, excluding the ends."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def centre(self) -> Array:
        return np.array([self.left + self.right, self.top + self.bottom]) / 2

    def clip_to_points(self, points: Array, margin_px: int) -> "PixelBox | None":
        """Return the part within `margin_px` of the bounds of (N, 2) `points`, if there is any."""
        if not np.isfinite(points).all():
            return None
        low = np.maximum(np.floor(points.min(axis=0)) - margin_px, self[:2])
        high = np.minimum(np.ceil(points.max(axis=0)) + margin_px, self[2:])
        return PixelBox(*map(int, (*low, *high))) if (low < high).all() else None


class Patch(NamedTuple):
    values: Array
    """(height, width, bands), at any resolution."""
    mask: Array
    """(height, width) uint8: 255 where `values` is valid."""
    box: PixelBox
    """The source pixels that `values` spans."""


class PixelSource(ABC):
    """Implementations are picklable and thread-safe."""

    name: str
    """Safe to print and store: it holds no key."""
    fingerprint: str
    """Changes with the content, and holds no key."""
    georeference: Georeference
    extent: PixelBox

    @abstractmethod
    def read_patch(self, box: PixelBox, downscale: float) -> Patch:
        """Read at least `box`, with about `downscale` source pixels to one output pixel."""

    def compute_outline(self) -> BaseGeometry:
        """Return a region, in pixels, that contains all valid pixels."""
        return shapely.box(*self.extent)

    def download(self) -> list[Skipped]:
        """Fill the cache of a remote source, and report what is missing from it."""
        return []
