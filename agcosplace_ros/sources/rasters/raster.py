"""Georeferenced imagery and terrain in any CRS, read one UTM window at a time."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, Zone, compute_distance_m
from agcosplace_ros.sources.crs import transform_from_lonlat, transform_to_lonlat
from agcosplace_ros.sources.errors import prefix_errors
from agcosplace_ros.sources.rasters.datasets import LocalFile
from agcosplace_ros.sources.rasters.file_sources import ElevationSource, ImagerySource
from agcosplace_ros.sources.rasters.pixel_source import PixelSource

MESH_STEP_PX = 64
"""Reprojection is smooth, so it is exact on a mesh of this step and interpolated between."""
MAX_TIE_POINT_RESIDUAL_M = 5.0
"""The georeferencing error that a map assumes of a raster by default."""
MAX_PROJECTED_SIDE_M = 5_000_000
"""The outline of a larger raster, such as a worldwide DEM, cannot be projected into one zone."""

_WHOLE_ZONE_M = (-500_000, -10_000_000, 1_500_000, 20_000_000)

Bounds = tuple[float, float, float, float]
"""West, south, east and north, in metres."""


@dataclass(frozen=True)
class Grid:
    """A north-up pixel grid in UTM; `west_m` and `north_m` are its outer corner."""

    zone: Zone
    west_m: float
    north_m: float
    pixel_m: float
    width_px: int
    height_px: int

    @property
    def bounds(self) -> Bounds:
        return (
            self.west_m,
            self.north_m - self.height_px * self.pixel_m,
            self.west_m + self.width_px * self.pixel_m,
            self.north_m,
        )


def bounds_overlap(a: Bounds, b: Bounds) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


class Raster:
    """Picklable and thread-safe. `pixel_m` is in true metres, whatever the units of the CRS."""

    def __init__(self, source: Path | PixelSource) -> None:
        """A path is opened as imagery."""
        if not isinstance(source, PixelSource):
            source = ImagerySource(LocalFile(Path(source)))
        self.source, self.name, self.path = source, source.name, Path(source.name)
        self.fingerprint = hashlib.sha256(source.fingerprint.encode()).hexdigest()
        left, top, right, bottom = source.extent
        pixels = source.extent.centre + np.array([[0, 0], [1, 0], [0, 1]])
        corners = [(left, top), (right, top), (left, bottom), (right, bottom)]
        with prefix_errors(self.name):
            source.georeference.check_pixels(np.vstack([pixels, corners]))
        centre, *neighbours = source.georeference.to_lonlat(pixels)[:, ::-1].tolist()
        self.latitude, self.longitude = centre[0], math.remainder(centre[1], 360)
        self.pixel_m = max(compute_distance_m(centre, neighbour) for neighbour in neighbours)
        self._bounds: dict[Zone, Bounds] = {}
        residual_m = source.georeference.residual_px * self.pixel_m
        if residual_m > max(MAX_TIE_POINT_RESIDUAL_M, self.pixel_m):
            raise InputError(
                f"{self.name}: its tie points disagree by {residual_m:.0f} m. Correct them, or "
                "rectify the image with gdalwarp -tps."
            )

    @property
    def zone(self) -> Zone:
        return Zone.from_latlon(self.latitude, self.longitude)

    def get_bounds(self, zone: Zone) -> Bounds:
        if zone not in self._bounds:
            self._bounds[zone] = self._project_outline(
                shapely.box(*self.source.extent), zone
            ).bounds
        return self._bounds[zone]

    def compute_footprint(self, zone: Zone) -> BaseGeometry:
        """Return a region in UTM that contains all valid pixels and follows them coarsely."""
        return self._project_outline(self.source.compute_outline(), zone).buffer(0)

    def make_grid(self, pixel_m: float) -> Grid:
        """Return a grid that covers the raster, in the raster's own UTM zone."""
        west, south, east, north = self.get_bounds(self.zone)
        size = round((east - west) / pixel_m), round((north - south) / pixel_m)
        return Grid(self.zone, west, north, pixel_m, max(size[0], 1), max(size[1], 1))

    def read_rgb(self, grid: Grid) -> tuple[Array, Array]:
        """Return (height, width, 3) uint8 pixels, black where the (height, width) mask is False."""
        pixels, valid = self._resample_to_grid(grid)
        if pixels.ndim == 2:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        return cv2.bitwise_and(pixels, pixels, mask=valid.view(np.uint8)), valid

    def read_heights_m(self, grid: Grid) -> Array:
        """Return the heights of a raster from `open_terrain`, with NaN for missing data."""
        assert isinstance(self.source, ElevationSource)
        heights_m, valid = self._resample_to_grid(grid)
        return np.where(valid, heights_m, np.nan).astype(np.float32)

    def _project_outline(self, outline: BaseGeometry, zone: Zone) -> BaseGeometry:
        if max(self.source.extent.shape) * self.pixel_m > MAX_PROJECTED_SIDE_M:
            return shapely.box(*_WHOLE_ZONE_M)

        def project(pixels: Array) -> Array:
            lonlat = self.source.georeference.to_lonlat(pixels)
            return transform_from_lonlat(f"EPSG:{zone.epsg}", lonlat)

        return shapely.transform(outline.segmentize(max(self.source.extent.shape) / 8), project)

    def _compute_mesh(self, grid: Grid) -> Array:
        """Return (rows, columns, 2) source pixels at even steps from edge to edge of `grid`."""
        west, south, east, north = grid.bounds
        east_m, north_m = np.meshgrid(
            np.linspace(west, east, math.ceil(grid.width_px / MESH_STEP_PX) + 1),
            np.linspace(north, south, math.ceil(grid.height_px / MESH_STEP_PX) + 1),
        )
        nodes_m = np.column_stack([east_m.ravel(), north_m.ravel()])
        lonlat = transform_to_lonlat(f"EPSG:{grid.zone.epsg}", nodes_m)
        pixels = self.source.georeference.to_pixels(lonlat, self.source.extent.centre)
        return pixels.reshape(*east_m.shape, 2)

    def _resample_to_grid(self, grid: Grid) -> tuple[Array, Array]:
        mesh, extent = self._compute_mesh(grid), self.source.extent
        downscale = max(grid.pixel_m / self.pixel_m, 1)
        # `pixel_m` is measured on a sphere, so equal resolutions differ by up to 0.5%.
        downscale = 1 if downscale < 1.01 else downscale
        shape = grid.height_px, grid.width_px
        if not (box := extent.clip_to_points(mesh.reshape(-1, 2), 2 * math.ceil(downscale))):
            return np.zeros(shape, np.uint8), np.zeros(shape, bool)
        patch = self.source.read_patch(box, downscale)
        height, width = patch.mask.shape
        scale = width / patch.box.shape[1], height / patch.box.shape[0]
        mesh = ((mesh - patch.box[:2]) * scale - 0.5).astype(np.float32)
        row_weights, column_weights = map(_make_interpolation_matrix, shape, mesh.shape)
        x, y = (row_weights @ mesh[..., axis] @ column_weights.T for axis in (0, 1))
        valid = (x >= -0.5) & (x < width - 0.5) & (y >= -0.5) & (y < height - 0.5)
        border = cv2.BORDER_REPLICATE
        if patch.mask.min() < 255:
            valid &= cv2.remap(patch.mask, x, y, cv2.INTER_LINEAR, borderMode=border) == 255
        return cv2.remap(patch.values, x, y, cv2.INTER_LINEAR, borderMode=border), valid


def _make_interpolation_matrix(pixel_count: int, node_count: int) -> Array:
    """Return the (pixel_count, node_count) weights of linear interpolation at pixel centres."""
    positions = (np.arange(pixel_count) + 0.5) * (node_count - 1) / pixel_count
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(node_count)), 0).astype(np.float32)


def read_mosaic(rasters: Sequence[Raster], grid: Grid) -> tuple[Array, Array]:
    """Like `Raster.read_rgb`, over many rasters. Where they overlap, the first has priority."""
    pixels = np.zeros((grid.height_px, grid.width_px, 3), np.uint8)
    valid = np.zeros(pixels.shape[:2], bool)
    for raster in rasters:
        if bounds_overlap(raster.get_bounds(grid.zone), grid.bounds):
            raster_pixels, raster_valid = raster.read_rgb(grid)
            cv2.copyTo(raster_pixels, (raster_valid & ~valid).view(np.uint8), pixels)
            valid |= raster_valid
            if valid.all():
                break
    return pixels, valid
