"""EXIF and XMP metadata of a photo: size, lens, time, position and attitude."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.photos.gps_tags import parse_rational, read_gps_tags

FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
SENSOR_WIDTHS_MM = (3.0, 60.0)
"""From a phone sensor to medium format. A width outside this range comes from a stale tag."""
FACTORY_FOCAL_SIGMA = 0.01
"""Assumed relative error of DJI's factory calibration."""

# Makers write XMP that is not always well-formed, as attributes or as elements.
_XMP_VALUE = re.compile(r"""[<\s]([\w-]{1,40}:\w{1,60})(?:\s?=\s?["']|>)([^"'<]*)""")
_GIMBAL_TAGS = ("drone-dji:Gimbal{}Degree", "drone-parrot:Camera{}Degree")
_HEIGHT_TAGS = ("drone-dji:RelativeAltitude", "sensefly:Height", "Camera:AboveGroundAltitude")


@dataclass(frozen=True)
class PhotoMetadata:
    """All fields describe the upright image at full resolution."""

    width_px: int
    height_px: int
    orientation: int
    lens: Lens | None
    stamp_ns: int
    """0 when unknown. Cameras keep local time, which is read as UTC."""
    height_agl_m: float | None
    R_enu_from_camera: Array | None
    geotag: Geotag | None
    void_geotag: Geotag | None
    """A position that the camera flags as invalid."""
    geotag_error: str
    """The reason if the tags hold a position but `geotag` is None."""


def parse_metadata(image: Image.Image) -> PhotoMetadata:
    # PngImageFile.getexif decodes the pixels to look for tags behind them.
    exif = Image.Image.getexif(image)
    tags = {**exif, **exif.get_ifd(IFD.Exif)}
    packet = image.info.get("xmp") or b""
    xmp = dict(_XMP_VALUE.findall(packet.decode(errors="replace")))
    # TIFF decoders apply the orientation themselves.
    orientation = tags.get(Base.Orientation, 1) if image.format != "TIFF" else 1
    orientation = int(orientation) if orientation in range(1, 9) else 1
    width_px, height_px = image.size[::-1] if orientation > 4 else image.size
    height_agl_m = _find_first_number(xmp, *_HEIGHT_TAGS)
    attitude = _read_gimbal_attitude(xmp)
    if attitude is None:
        # A nadir camera reports an arbitrary orientation, although it is fixed to the airframe.
        rotation_deg = {6: -90, 8: 90}.get(orientation, 0) if height_px > width_px else 0
        attitude = _read_fixed_camera_attitude(xmp, rotation_deg)
    return PhotoMetadata(
        width_px,
        height_px,
        orientation,
        _read_lens(tags, xmp, width_px, height_px),
        _read_stamp_ns(tags),
        height_agl_m,
        attitude,
        *_read_geotags(exif.get_ifd(IFD.GPSInfo), xmp, height_agl_m, attitude),
    )


def make_gimbal_attitude(yaw_deg: float, pitch_deg: float, roll_deg: float) -> Array | None:
    """Return R_enu_from_camera, or None for all zeros, which DJI Minis log at any attitude."""
    angles = yaw_deg, pitch_deg, roll_deg
    return geo.make_enu_from_camera(*angles) if any(angles) else None


def make_nadir_attitude(yaw_deg: float, pitch_deg: float, roll_deg: float) -> Array:
    """Return R_enu_from_camera for photogrammetric angles: zero is nadir, top edge north."""
    return geo.make_enu_from_body(yaw_deg, pitch_deg, roll_deg) @ geo.make_body_from_camera()


def _find_first_number(tags: Mapping[Any, Any], *keys: Any) -> float | None:
    numbers = (parse_rational(tags.get(key)) for key in keys)
    return next((number for number in numbers if number is not None), None)


def _read_angles(xmp: Mapping[str, str], *keys: str) -> list[float]:
    """Return the values of all `keys`, or an empty list if any is missing."""
    angles = [angle for key in keys if (angle := parse_rational(xmp.get(key))) is not None]
    return angles if len(angles) == len(keys) else []


def _read_gimbal_attitude(xmp: Mapping[str, str]) -> Array | None:
    for pattern in _GIMBAL_TAGS:
        if angles := _read_angles(
            xmp, *(pattern.format(axis) for axis in ("Yaw", "Pitch", "Roll"))
        ):
            return make_gimbal_attitude(*angles)
    return None


def _read_fixed_camera_attitude(xmp: Mapping[str, str], rotation_deg: float) -> Array | None:
    angles = _read_angles(xmp, "Camera:Yaw", "Camera:Pitch", "Camera:Roll") or _read_angles(
        xmp, "sensefly:Heading", "sensefly:PitchAngle", "sensefly:RollAngle"
    )
    return (
        make_nadir_attitude(*angles) @ geo.make_axis_rotation(2, rotation_deg)
        if any(angles)
        else None
    )


def _read_geotags(
    gps: Mapping[int, Any],
    xmp: Mapping[str, str],
    height_agl_m: float | None,
    attitude: Array | None,
) -> tuple[Geotag | None, Geotag | None, str]:
    """Return the `geotag`, `void_geotag` and `geotag_error` of `PhotoMetadata`."""
    try:
        tags = read_gps_tags(gps, xmp)
    except InputError as error:
        return None, None, str(error)
    if tags is None:
        return None, None, ""
    geotag = Geotag(tags.latitude, tags.longitude, tags.altitude_m, height_agl_m, attitude)
    if tags.void_flag:
        return None, geotag, f"has a position, but its {tags.void_flag}, as without a GPS fix"
    return geotag, None, ""


def _read_stamp_ns(tags: Mapping[int, Any]) -> int:
    text = str(tags.get(Base.DateTimeOriginal) or tags.get(Base.DateTime))
    try:
        year, month, day, hour, minute, second = map(int, re.findall(r"\d+", text)[:6])
        capture_time = datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc)
    except (ValueError, OverflowError):
        return 0
    fraction = re.sub(r"[^0-9]", "", str(tags.get(Base.SubsecTimeOriginal, "")))
    return max(int(capture_time.timestamp()), 0) * 10**9 + int(fraction.ljust(9, "0")[:9])


def _read_lens(
    tags: Mapping[int, Any], xmp: Mapping[str, str], width_px: int, height_px: int
) -> Lens | None:
    # Makers differ on whether the focal length includes a digital zoom.
    if (parse_rational(tags.get(Base.DigitalZoomRatio)) or 1) > 1.05:
        return None
    if factory := _read_factory_lens(xmp, width_px, height_px):
        return factory
    long_px, short_px = max(width_px, height_px), min(width_px, height_px)
    by_sensor, by_equivalent = (
        _compute_focal_from_sensor(tags),
        _compute_focal_from_equivalent(tags, short_px / long_px),
    )
    # The sensor-based value is more precise, but editors that resize a photo can leave it stale.
    if by_sensor and by_equivalent and not 0.85 < by_sensor / by_equivalent < 1.15:
        by_sensor = None
    focal = by_sensor or by_equivalent
    return (
        Lens.from_focal_length(width_px, height_px, focal * long_px)
        if focal and focal > 0.2
        else None
    )


def _compute_focal_from_sensor(tags: Mapping[int, Any]) -> float | None:
    """Return the focal length divided by the longer image side, which resizing preserves."""
    focal_mm = parse_rational(tags.get(Base.FocalLength))
    resolution = parse_rational(tags.get(Base.FocalPlaneXResolution))
    unit_mm = MM_PER_RESOLUTION_UNIT.get(tags.get(Base.FocalPlaneResolutionUnit, 2))
    sides_px = (
        parse_rational(tags.get(tag)) or 0 for tag in (Base.ExifImageWidth, Base.ExifImageHeight)
    )
    if not (focal_mm and resolution and unit_mm):
        return None
    sensor_mm = max(sides_px) / resolution * unit_mm
    return focal_mm / sensor_mm if SENSOR_WIDTHS_MM[0] < sensor_mm < SENSOR_WIDTHS_MM[1] else None


def _compute_focal_from_equivalent(tags: Mapping[int, Any], aspect: float) -> float | None:
    equivalent_mm = parse_rational(tags.get(Base.FocalLengthIn35mmFilm))
    # A 16:9 DJI photo is a crop of the sensor, and its tag refers to the full diagonal.
    if aspect < 0.6 and str(tags.get(Base.Make)).startswith("DJI"):
        aspect = 3 / 4
    return equivalent_mm / FULL_FRAME_DIAGONAL_MM * math.hypot(1, aspect) if equivalent_mm else None


def _read_factory_lens(xmp: Mapping[str, str], width_px: int, height_px: int) -> Lens | None:
    """Read DJI's factory calibration, which applies only to photos that are not dewarped."""
    text = xmp.get("drone-dji:DewarpData", "").rpartition(";")[2]
    values = [value for part in text.split(",") if (value := parse_rational(part)) is not None]
    x_px, y_px = (
        parse_rational(xmp.get(f"drone-dji:CalibratedOpticalCenter{axis}")) for axis in "XY"
    )
    if (
        len(values) != 9
        or parse_rational(xmp.get("drone-dji:DewarpFlag")) != 0
        or not (x_px and y_px)
    ):
        return None
    fx_px, fy_px, right_px, down_px, *distortion = values
    if min(fx_px, fy_px, x_px, y_px) < 1 or abs(x_px / y_px - width_px / height_px) > 0.01:
        return None
    centre = x_px + right_px - 0.5, y_px + down_px - 0.5
    size = round(2 * x_px), round(2 * y_px)
    lens = Lens(*size, fx_px, fy_px, *centre, tuple(distortion), focal_sigma=FACTORY_FOCAL_SIGMA)
    return lens.resize_to(width_px, height_px)
