"""A blurred and recoloured copy of a raster, and its map, kept in a work directory for reuse."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import rasterio
from rasterio.windows import Window

from agcosplace_ros.core.geo import Array
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.sources.rasters.raster import Bounds, Grid, Raster

PIXEL_M = 0.6
STRIP_PX = 512
# Duller, browner and hazier, as another sensor in another season would show the ground.
COLOUR_MIX = np.array([[0.70, 0.28, 0.04, 14], [0.20, 0.62, 0.08, 12], [0.05, 0.20, 0.55, 24]])
GAMMA = 0.85


def build_degraded_map(
    source: Path,
    work_directory: Path,
    bounds_m: Bounds | None = None,
    holes_m: Sequence[Array] = (),
) -> Path:
    """The map of all of `source`, or of `bounds_m` less some polygons, both in its UTM zone."""
    stat = source.stat()
    recipe = source.name, stat.st_size, stat.st_mtime_ns, bounds_m, [h.tolist() for h in holes_m]
    name = f"{source.stem}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    raster_path, map_path = work_directory / f"{name}.tif", work_directory / f"{name}-map"
    if not raster_path.exists():
        work_directory.mkdir(parents=True, exist_ok=True)
        partial = work_directory / f".{name}.tif"
        _write_degraded(Raster(source), partial, bounds_m, holes_m)
        partial.replace(raster_path)
    if not map_path.exists():
        build_map([raster_path], map_path)
    return map_path


def apply_gamma(image: Array, gamma: float) -> Array:
    return cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8))


def _write_degraded(
    raster: Raster, path: Path, bounds_m: Bounds | None, holes_m: Sequence[Array]
) -> None:
    west, south, east, north = bounds_m or raster.get_bounds(raster.zone)
    width, height = round((east - west) / PIXEL_M), round((north - south) / PIXEL_M)
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        width=width,
        height=height,
        count=4,
        dtype="uint8",
        crs=f"EPSG:{raster.zone.epsg}",
        transform=rasterio.Affine(PIXEL_M, 0, west, 0, -PIXEL_M, north),
        tiled=True,
        photometric="RGB",
        alpha="YES",
    ) as file:
        whole = Grid(raster.zone, west, north, PIXEL_M, width, height)
        for top in range(0, height, STRIP_PX):
            rows = min(STRIP_PX, height - top)
            strip = replace(whole, north_m=north - top * PIXEL_M, height_px=rows)
            pixels, valid = raster.read_rgb(strip)
            alpha = valid.astype(np.uint8) * 255
            for hole_m in holes_m:
                outline = (hole_m - (west, strip.north_m)) / (PIXEL_M, -PIXEL_M)
                cv2.fillPoly(alpha, [outline.astype(np.int32)], [0])
            pixels = apply_gamma(cv2.transform(pixels, COLOUR_MIX), GAMMA) * (alpha > 0)[..., None]
            bands = np.dstack([pixels, alpha]).transpose(2, 0, 1)
            file.write(bands, window=Window(0, top, width, rows))
