"""A closed, banked circle, drawn beforehand so that a live run's cores go to the node."""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from tqdm import trange

from agcosplace_ros.core import geo
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.ros.tools.harness import make_message_constructor
from agcosplace_ros.simulate.camera import SimulatedCamera
from agcosplace_ros.simulate.landscape import write_landscape
from agcosplace_ros.simulate.survey import write_survey

PERIOD_S, RADIUS_M, HEIGHT_M, FIELD_OF_VIEW_DEG = 20, 35, 70, 70
ENCODINGS = ("rgb8", "bgr8", "mono8", "bayer_rggb8", "nv12", "jpeg")


def add_site_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--raster", type=Path, help="fly over this GeoTIFF, not a generated one")
    parser.add_argument("--map", type=Path, help="a map of it; by default one is built")
    parser.add_argument(
        "--orthophoto", action="store_true", help="map the raster itself, not a survey of it"
    )


@contextmanager
def open_site(args: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """The raster and its map."""
    with TemporaryDirectory() as directory:
        source = raster = args.raster or write_landscape(Path(directory) / "landscape.tif")
        if not args.map:
            if not args.orthophoto:
                write_survey(raster, source := Path(directory) / "survey")
            with redirect_stdout(sys.stderr):
                build_map([source], Path(directory) / "map")
        yield raster, args.map or Path(directory) / "map"


@dataclass(frozen=True)
class View:
    image: Array
    position: tuple[float, float]


def make_lens(width_px: int, height_px: int) -> Lens:
    focal_px = width_px / 2 / math.tan(math.radians(FIELD_OF_VIEW_DEG / 2))
    return Lens.from_focal_length(width_px, height_px, focal_px)


def render_orbit(raster: Path, lens: Lens, rate_hz: float) -> Iterator[View]:
    """One clockwise lap about the raster's centre."""
    camera = SimulatedCamera(raster, lens)
    centre_m = np.reshape(camera.raster.get_bounds(camera.zone), (2, 2)).mean(axis=0)
    bank_deg = math.degrees(math.atan((2 * math.pi / PERIOD_S) ** 2 * RADIUS_M / 9.81))
    count = round(PERIOD_S * rate_hz)
    for index in trange(count, desc="drawing", disable=None):
        bearing = 2 * math.pi * index / count
        east_m, north_m = centre_m + RADIUS_M * np.array([math.sin(bearing), math.cos(bearing)])
        attitude = geo.make_enu_from_body(math.degrees(bearing) + 90, 0, bank_deg)
        image = camera.render_image(
            east_m, north_m, HEIGHT_M, attitude @ geo.make_body_from_camera()
        )
        yield View(cv2.GaussianBlur(image, (3, 3), 0.8), camera.zone.to_latlon(east_m, north_m))


def make_image_message(rgb: Array, encoding: str) -> Any:
    height, width = rgb.shape[:2]
    if encoding == "jpeg":
        data = cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1]
        return make_message_constructor("sensor_msgs/msg/CompressedImage")(format="jpeg", data=data)
    if encoding == "bayer_rggb8":
        data = rgb[..., 1].copy()
        data[::2, ::2], data[1::2, 1::2] = rgb[::2, ::2, 0], rgb[1::2, 1::2, 2]
    elif encoding == "nv12":
        data = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        data[height:] = data[height:].reshape(2, -1).T.reshape(-1, width)
    else:
        code = {"bgr8": cv2.COLOR_RGB2BGR, "mono8": cv2.COLOR_RGB2GRAY}.get(encoding)
        data = rgb if code is None else cv2.cvtColor(rgb, code)
    return make_message_constructor("sensor_msgs/msg/Image")(
        height=height, width=width, encoding=encoding, step=data[0].nbytes, data=data
    )


def make_info_message(lens: Lens) -> Any:
    return make_message_constructor("sensor_msgs/msg/CameraInfo")(
        width=lens.width_px, height=lens.height_px, k=lens.matrix.ravel()
    )


def set_stamp(msg: Any, stamp_ns: int) -> Any:
    msg.header.stamp.sec, msg.header.stamp.nanosec = divmod(stamp_ns, 10**9)
    return msg


def compute_error_and_sigma_m(fix: Any, position: tuple[float, float]) -> tuple[float, float]:
    """NaN for NO_FIX."""
    if fix.status.status < 0:
        return math.nan, math.nan
    variance = np.linalg.eigvalsh(fix.position_covariance.reshape(3, 3)[:2, :2]).max()
    return geo.compute_distance_m(position, (fix.latitude, fix.longitude)), math.sqrt(variance)


def summarize_memory(samples_mb: list[float]) -> dict[str, float]:
    """Growth is from the second quarter of the run to the last, once caches have filled."""
    _, early, _, late = (float(np.median(part)) for part in np.array_split(samples_mb, 4))
    return {"memory_mb": round(late, 1), "memory_growth_mb": round(late - early, 1)}
