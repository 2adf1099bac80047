"""Imagery and elevation in any file that GDAL opens."""

import math
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import shapely
from rasterio import Affine, features
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.windows import Window
from shapely.geometry import shape as make_geometry
from shapely.geometry.base import BaseGeometry

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.sources.crs import parse_crs
from agcosplace_ros.sources.errors import prefix_errors
from agcosplace_ros.sources.rasters.datasets import LocalFile, RemoteFile
from agcosplace_ros.sources.rasters.elevation import ALTITUDE_RANGE_M, read_altitude_scale
from agcosplace_ros.sources.rasters.georeference import Georeference
from agcosplace_ros.sources.rasters.pixel_source import Patch, PixelBox, PixelSource
from agcosplace_ros.sources.rasters.radiometry import Radiometry, find_fill_pixels
from agcosplace_ros.sources.text import read_text

MAX_NATIVE_DOWNSCALE = 2
"""Up to this factor no overview applies, and OpenCV averages faster than GDAL."""
OVERVIEW_SIDE_PX = 1024
"""Resolves a 400 m strip in a 50 km raster."""
MIN_OUTLINE_SIDE_PX = 4096
"""A smaller raster is read in a few windows, so its mask is not traced."""
AREA_MARGIN_PX = 4
"""Keeps interpolation valid at the edge of an area."""
PROBE_SIDE_PX = 4


class MissingGeoreferenceError(InputError):
    """The file has no georeference of any kind, so it may be a photo."""


def read_georeference(file: LocalFile | RemoteFile) -> Georeference:
    with file.open() as dataset:
        crs, transform, has_rpcs = dataset.crs, dataset.transform, bool(dataset.tags(ns="RPC"))
        tie_points, tie_point_crs = dataset.gcps
    with prefix_errors(file.name):
        if transform.is_identity and not tie_points:
            if has_rpcs:
                raise InputError("is not orthorectified. Run gdalwarp -rpc on it, with a DEM.")
            raise MissingGeoreferenceError(
                "has no georeference. Export it as a GeoTIFF with a CRS and a transform."
            )
        crs = (tie_point_crs or crs) if transform.is_identity else crs
        definition = crs.to_wkt(version="WKT2_2019") if crs else _read_projection_file(file)
        if not transform.is_identity:
            return Georeference.from_transform(definition, transform)
        table = np.array([(point.col, point.row, point.x, point.y) for point in tie_points], float)
        return Georeference.from_tie_points(definition, table[:, :2], table[:, 2:])


def _read_projection_file(file: LocalFile | RemoteFile) -> str:
    """GDAL reads the world file beside an image, but not the .prj file."""
    for suffix in (".prj", ".PRJ") if isinstance(file, LocalFile) else ():
        assert isinstance(file, LocalFile)
        if (path := file.path.with_suffix(suffix)).is_file():
            return parse_crs(read_text(path, 1).strip()).to_wkt()
    raise InputError(
        "has coordinates but no CRS. Put a .prj file of the same name beside it, holding WKT or "
        "a code such as EPSG:25832."
    )


class FileSource(PixelSource):
    def __init__(
        self, file: LocalFile | RemoteFile, georeference: Georeference | None = None
    ) -> None:
        self.file, self.name = file, file.name
        self.georeference = georeference or read_georeference(file)
        with file.open() as dataset:
            self.extent = PixelBox(0, 0, dataset.width, dataset.height)
        self.fingerprint = file.compute_fingerprint()

    def clip_to_area(self, area: BaseGeometry) -> bool:
        """Limit the extent to the bounds of `area`. Return False if nothing is left."""
        lonlat = shapely.get_coordinates(shapely.segmentize(area, 0.01))
        points = self.georeference.to_pixels(lonlat, self.extent.centre)
        if extent := self.extent.clip_to_points(points, AREA_MARGIN_PX):
            self.extent = extent
            self.fingerprint += ascii(extent)
        return extent is not None

    def _read_bands(
        self, bands: list[int], box: PixelBox, downscale: float, resampling: Resampling
    ) -> tuple[Array, Array]:
        """Return (height, width, bands) values and their validity."""
        height, width = (max(round(side / downscale), 1) for side in box.shape)
        window = Window(box.left, box.top, *box.shape[::-1])
        with self.file.open() as dataset:
            values = np.empty((height, width, len(bands)), dataset.dtypes[bands[0] - 1])
            dataset.read(bands, out=values.transpose(2, 0, 1), window=window, resampling=resampling)
            valid = np.ones((height, width), bool)
            if MaskFlags.all_valid not in (flags := dataset.mask_flag_enums[bands[0] - 1]):
                masked = bands[:1] if MaskFlags.per_dataset in flags else bands
                shape = len(masked), height, width
                # Any value but zero counts, since infrared is often mislabelled as alpha.
                valid = dataset.read_masks(masked, window=window, out_shape=shape).any(axis=0)
        if values.dtype.kind == "f":
            valid &= np.isfinite(values).all(axis=2)
        return values, valid


class ElevationSource(FileSource):
    """The first band, in metres."""

    def __init__(self, file: LocalFile | RemoteFile) -> None:
        super().__init__(file)
        with file.open() as dataset, prefix_errors(file.name):
            self._scale_m, self._offset_m = read_altitude_scale(dataset, self.georeference.crs)

    def read_patch(self, box: PixelBox, downscale: float) -> Patch:
        # GDAL's averaging would blend undeclared voids into their neighbours.
        step = max(downscale / MAX_NATIVE_DOWNSCALE, 1)
        values, valid = self._read_bands([1], box, step, Resampling.nearest)
        altitudes_m = values.astype(np.float64) * self._scale_m + self._offset_m
        valid &= ((ALTITUDE_RANGE_M[0] < altitudes_m) & (altitudes_m < ALTITUDE_RANGE_M[1]))[..., 0]
        valid &= ~np.isin(values[..., 0], (-32768, -32767, -9999, 32767, 65535))
        altitudes_m = np.where(valid[..., None], altitudes_m, 0).astype(np.float32)
        return _downscale_patch(altitudes_m, valid, box, downscale)


class ImagerySource(FileSource):
    """8-bit RGB or grey, with undeclared fill masked."""

    def read_patch(self, box: PixelBox, downscale: float) -> Patch:
        step = downscale if downscale > MAX_NATIVE_DOWNSCALE else 1
        values, valid = self._read_colours(box, step, Resampling.average)
        valid &= ~self._find_fill(values, box)
        return _downscale_patch(self._radiometry.convert_to_8_bits(values), valid, box, downscale)

    def compute_outline(self) -> BaseGeometry:
        if max(self.extent.shape) < MIN_OUTLINE_SIDE_PX or not self._has_border_gaps:
            return super().compute_outline()
        values, valid = self._read_overview()
        valid &= ~self._find_fill(values, self.extent)
        mask = cv2.dilate(valid.astype(np.uint8), np.ones((3, 3), np.uint8), iterations=3)
        scale_y, scale_x = np.divide(self.extent.shape, mask.shape)
        transform = Affine(scale_x, 0, self.extent.left, 0, scale_y, self.extent.top)
        parts = [make_geometry(p) for p, _ in features.shapes(mask, mask > 0, transform=transform)]
        return shapely.union_all(parts).simplify(scale_x).buffer(scale_x, join_style="mitre")

    @cached_property
    def _radiometry(self) -> Radiometry:
        # An overview can cost a pass over the whole file, which most 8-bit files do not need.
        corner = PixelBox(*self.extent[:2], self.extent.left + 1, self.extent.top + 1)
        is_8_bit = self._read_colours(corner, 1, Resampling.nearest)[0].dtype == np.uint8
        if is_8_bit and not self._has_border_gaps:
            return Radiometry()
        return Radiometry.from_overview(*self._read_overview())

    @cached_property
    def _has_border_gaps(self) -> bool:
        """Whether a corner or the middle of an edge is masked, or could be fill."""
        left, top, right, bottom = self.extent
        for x, y in np.ndindex(3, 3):
            point = np.array([[left + x * (right - left) / 2, top + y * (bottom - top) / 2]])
            if (x, y) != (1, 1) and (box := self.extent.clip_to_points(point, PROBE_SIDE_PX)):
                values, valid = self._read_colours(box, 1, Resampling.nearest)
                if (find_fill_pixels(values, (0,)) | ~valid).mean() >= 0.25:
                    return True
        return False

    def _read_overview(self) -> tuple[Array, Array]:
        step = math.ceil(max(self.extent.shape) / OVERVIEW_SIDE_PX)
        return self._read_colours(self.extent, step, Resampling.nearest)

    def _find_fill(self, values: Array, box: PixelBox) -> Array:
        if (region := self._radiometry.fill_region) is None:
            return np.zeros(values.shape[:2], bool)
        indices = []
        for axis, start in enumerate((box.top - self.extent.top, box.left - self.extent.left)):
            count = values.shape[axis]
            centres = start + (np.arange(count) + 0.5) * box.shape[axis] / count
            indices.append((centres * region.shape[axis] / self.extent.shape[axis]).astype(int))
        is_fill = region[indices[0]][:, indices[1]]
        if is_fill.any():
            is_fill &= find_fill_pixels(values, self._radiometry.fill_values)
        # The pixels beside fill are blended with it by compression and resampling.
        return cv2.dilate(is_fill.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0

    def _read_colours(
        self, box: PixelBox, downscale: float, resampling: Resampling
    ) -> tuple[Array, Array]:
        with self.file.open() as dataset:
            bands = _find_colour_bands(dataset)
            palette = dataset.colormap(1) if ColorInterp.palette in dataset.colorinterp else None
        if not palette:
            return self._read_bands(bands, box, downscale, resampling)
        indices, valid = self._read_bands([1], box, downscale, Resampling.nearest)
        table = np.array([palette[index] for index in range(len(palette))], np.uint8)
        colours = table.take(indices[..., 0], axis=0, mode="clip")
        return np.ascontiguousarray(colours[..., :3]), valid & (colours[..., 3] > 0)


def _find_colour_bands(dataset: Any) -> list[int]:
    """Bands are identified by their colour interpretation, else by their descriptions."""
    colours = ("red", "green", "blue")
    for labels in ([kind.name for kind in dataset.colorinterp], dataset.descriptions):
        names = [str(label).strip().lower() for label in labels]
        if all(colour in names for colour in colours):
            return [names.index(colour) + 1 for colour in colours]
    return [1, 2, 3] if dataset.count >= 3 else [1]


def _downscale_patch(values: Array, valid: Array, box: PixelBox, downscale: float) -> Patch:
    height, width = (max(round(side / downscale), 1) for side in box.shape)
    mask: Array = valid.astype(np.uint8) * 255
    if (height, width) != valid.shape:
        values, mask = (
            cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
            for image in (values, mask)
        )
    return Patch(values, mask, box)
