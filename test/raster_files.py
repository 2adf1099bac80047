"""A small scene with known coordinates, written in the formats that imagery comes in."""

import io

import cv2
import numpy as np
import rasterio
from PIL import Image
from pyproj import Transformer
from rasterio import Affine

from agcosplace_ros.core.geo import Zone
from agcosplace_ros.sources.rasters.raster import Grid, read_mosaic

ZONE, UTM = Zone(32, True), "EPSG:32632"
WEST_M, NORTH_M, SIDE_PX = 690_000.0, 5_230_000.0, 512
TRANSFORM = Affine(1, 0, WEST_M, 0, -1, NORTH_M)
INNER_GRID = Grid(ZONE, WEST_M + 128, NORTH_M - 128, 1, 256, 256)
SCENE = cv2.resize(
    np.random.default_rng(0).integers(40, 216, (64, 64, 3), np.uint8),
    (SIDE_PX, SIDE_PX),
    interpolation=cv2.INTER_CUBIC,
).clip(20, 235)
WORLD_HALF_M = np.pi * 6_378_137


def transform_points(source_crs, target_crs, xs, ys):
    return Transformer.from_crs(source_crs, target_crs, always_xy=True).transform(xs, ys)


def write_raster(path, pixels=SCENE, transform=TRANSFORM, crs=UTM, attributes=(), **profile):
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    profile |= {"crs": crs, "transform": transform, "dtype": bands.dtype}
    with rasterio.open(path, "w", **shape, **profile) as file:
        for name, value in dict(attributes).items():
            setattr(file, name, value)
        file.write(bands)
    return path


def render_scene(crs, transform, side_px):
    """Return the RGBA image of the scene on a square grid. The scene repeats nowhere."""
    steps = (np.arange(-1, 9) + 0.5) * side_px / 8
    columns, rows = np.meshgrid(steps, steps)
    xs = transform.a * columns + transform.b * rows + transform.c
    ys = transform.d * columns + transform.e * rows + transform.f
    east_m, north_m = transform_points(crs, UTM, xs, ys)
    inner = np.s_[side_px // 8 : -side_px // 8]
    x, y = (
        cv2.resize(mesh.astype(np.float32), None, fx=side_px / 8, fy=side_px / 8)[inner, inner]
        for mesh in (east_m - WEST_M - 0.5, NORTH_M - north_m - 0.5)
    )
    return cv2.remap(cv2.cvtColor(SCENE, cv2.COLOR_RGB2RGBA), x, y, cv2.INTER_LINEAR)


def render_box(crs, left, bottom, right, top, side_px=256):
    transform = Affine((right - left) / side_px, 0, left, 0, (bottom - top) / side_px, top)
    return render_scene(crs, transform, side_px)


def render_tile(zoom, x, y):
    span_m = 2 * WORLD_HALF_M / 2**zoom
    left, top = x * span_m - WORLD_HALF_M, WORLD_HALF_M - y * span_m
    return render_box("EPSG:3857", left, top - span_m, left + span_m, top)


def list_tiles(zoom):
    """Return the XYZ tiles that cover the scene."""
    corners = [WEST_M, WEST_M + SIDE_PX], [NORTH_M, NORTH_M - SIDE_PX]
    points = np.array(transform_points(UTM, "EPSG:3857", *corners)) * [[1], [-1]]
    (x0, x1), (y0, y1) = ((points / WORLD_HALF_M + 1) * 2 ** (zoom - 1)).astype(int).tolist()
    return [(x, y) for x in range(x0, x1 + 1) for y in range(y0, y1 + 1)]


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def assert_shows_scene(rasters, min_valid_fraction=1.0):
    """Assert that the rasters show the middle of the scene, within 0.2 m of its position."""
    pixels, valid = read_mosaic(rasters, INNER_GRID)
    assert valid.mean() >= min_valid_fraction
    expected = SCENE[128:384, 128:384].astype(float)
    differences = (pixels - expected)[valid]
    assert np.abs(differences).mean() < 5
    gradients = np.stack([g[valid].ravel() for g in np.gradient(expected, axis=(0, 1))], axis=1)
    assert np.abs(np.linalg.lstsq(gradients, differences.ravel(), rcond=None)[0]).max() < 0.2
