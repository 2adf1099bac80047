"""Frames rendered from a known pose, and the checks that a result must pass against it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import rasterio

from agcosplace_ros.core import geo
from agcosplace_ros.core.lens import CALIBRATED_FOCAL_SIGMA, Lens
from agcosplace_ros.core.records import Frame
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.simulate.camera import SimulatedCamera

LENS = Lens.from_focal_length(640, 480, 460, CALIBRATED_FOCAL_SIGMA)
HEIGHT_M = 90.0
FORMAT_1 = Path(__file__).parent / "maps" / "format_1"


@dataclass(frozen=True)
class Truth:
    latitude: float
    longitude: float
    height_m: float | None = None
    heading_deg: float | None = None
    down_in_camera: np.ndarray | None = None


class Scene:
    """Positions are metres east and north of the raster's centre."""

    def __init__(self, raster, lens=LENS):
        self.camera = SimulatedCamera(raster, lens)
        self.centre_m = np.reshape(self.camera.raster.get_bounds(self.camera.zone), (2, 2)).mean(
            axis=0
        )

    def render_frame(
        self,
        offset_m=(0, 0),
        height_m=HEIGHT_M,
        heading_deg=0,
        roll_deg=0,
        extrinsics_deg=(),
        time_s=0,
    ):
        """A frame with its lens but no attitude or height, and the truth."""
        east_m, north_m = self.centre_m + offset_m
        attitude = geo.make_enu_from_body(heading_deg, 0, roll_deg) @ geo.make_body_from_camera(
            *extrinsics_deg
        )
        image = self.camera.render_image(east_m, north_m, height_m, attitude)
        position = self.camera.zone.to_latlon(east_m, north_m)
        frame = Frame(add_noise(image, round(1000 * time_s)), round(time_s * 1e9), self.camera.lens)
        return frame, Truth(*position, height_m, heading_deg, -attitude[2])


def add_noise(image, seed=0):
    noise = np.random.default_rng(seed).integers(-3, 4, image.shape, np.int16)
    return (image + noise).clip(0, 255).astype(np.uint8)


def compute_error_m(fix, truth):
    return geo.compute_distance_m((truth.latitude, truth.longitude), (fix.latitude, fix.longitude))


def assert_error_within_bound(result, truth):
    """Pass if there is no fix, or its error is under 3.5 sigma and 100 m."""
    if result.fix:
        assert (error_m := compute_error_m(result.fix, truth)) < min(
            3.5 * result.fix.sigma_m, 100
        ), f"a {result.status} fix is {error_m:.1f} m off, with sigma {result.fix.sigma_m:.1f} m"


def assert_fix_accurate(result, truth, tolerance_m=3.0):
    assert result.fix, result.status
    assert (error_m := compute_error_m(result.fix, truth)) < tolerance_m, f"{error_m:.1f} m off"
    assert_error_within_bound(result, truth)
    assert math.isfinite(result.fix.altitude_m)
    if truth.heading_deg is not None:
        # Grid north is 1.9 degrees from true north on the generated landscape.
        heading_error_deg = math.remainder(result.fix.heading_deg - truth.heading_deg, 360)
        assert abs(heading_error_deg) < 1.0, f"heading is {heading_error_deg:.1f} degrees off"


def read_pixels(raster, side_m, offset_m=(0, 0)):
    """A square of a raster as (bands, rows, columns), and its north-west corner in UTM."""
    with rasterio.open(raster) as file:
        side_px = round(side_m / file.res[0])
        left = round((file.width - side_px) / 2 + offset_m[0] / file.res[0])
        top = round((file.height - side_px) / 2 - offset_m[1] / file.res[0])
        window = rasterio.windows.Window(left, top, side_px, side_px)
        corner_m = file.xy(top, left, offset="ul")
        return file.read(window=window), corner_m


def write_raster(path, pixels, centre, pixel_m=0.25):
    """(bands, rows, columns) around a (latitude, longitude), in that position's UTM zone."""
    zone, (bands, rows, columns) = geo.Zone.from_latlon(*centre), pixels.shape
    east_m, north_m = zone.to_utm(*centre)
    west_m, top_m = east_m - columns * pixel_m / 2, north_m + rows * pixel_m / 2
    transform = rasterio.Affine(pixel_m, 0, west_m, 0, -pixel_m, top_m)
    with rasterio.open(
        path, "w", "GTiff", columns, rows, bands, f"EPSG:{zone.epsg}", transform, pixels.dtype
    ) as file:
        file.write(pixels)
    return path


def crop_raster(raster, path, side_m, offset_m=(0, 0), centre=None):
    """A square of a raster, left where it is or moved to another `centre`."""
    pixels, (west_m, north_m) = read_pixels(raster, side_m, offset_m)
    if centre is None:
        zone = SimulatedCamera(raster, LENS).zone
        centre = zone.to_latlon(west_m + side_m / 2, north_m - side_m / 2)
    return write_raster(path, pixels, centre, side_m / pixels.shape[1])


def build_small_map(sources, path, **options):
    """A localizer on a new map, with tiles for `HEIGHT_M` alone."""
    build_map(sources, path, replace(BuildOptions(heights_m=(HEIGHT_M, HEIGHT_M)), **options))
    return Localizer.open(path)


def read_directory_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
