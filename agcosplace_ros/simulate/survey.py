"""A simulated mapping flight: JPEGs tagged the way a DJI drone tags them."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from agcosplace_ros.core.geo import make_enu_from_camera
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.simulate.camera import SimulatedCamera
from agcosplace_ros.sources.rasters.raster import Bounds

# A 24 mm equivalent lens on a one-inch sensor, and assumed survey overlaps.
FOCAL_MM, FOCAL_35MM, SENSOR_WIDTH_MM = 8.8, 24, 12.69
SIDE_OVERLAP, FORWARD_OVERLAP = 0.6, 0.65
FIRST_PHOTO_TIME = datetime(2025, 6, 8, 10)
XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description rdf:about="" xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/"'
    ' drone-dji:AbsoluteAltitude="{height_m:+.2f}" drone-dji:RelativeAltitude="{height_m:+.2f}"'
    ' drone-dji:GimbalYawDegree="{0:+.2f}" drone-dji:GimbalPitchDegree="{1:+.2f}"'
    ' drone-dji:GimbalRollDegree="{2:+.2f}"/></rdf:RDF></x:xmpmeta>'
)


@dataclass(frozen=True)
class WrittenSurvey:
    truth: dict[Path, Geotag]
    """The true pose of each photo, in the order flown."""
    lens: Lens
    bounds_m: Bounds
    """The ground that the photos cover, in the raster's UTM zone."""


def write_survey(
    raster_path: Path,
    output_directory: Path,
    line_count: int = 4,
    photos_per_line: int = 5,
    height_m: float = 120,
    width_px: int = 800,
    gps_noise_m: float = 0.3,
    seed: int = 0,
) -> WrittenSurvey:
    """Fly north and south over the middle of the raster, whose ground is at altitude zero."""
    rng = np.random.default_rng(seed)
    lens = Lens.from_focal_length(
        width_px, width_px * 3 // 4, width_px * FOCAL_MM / SENSOR_WIDTH_MM
    )
    camera = SimulatedCamera(raster_path, lens)
    centre_m = np.reshape(camera.raster.get_bounds(camera.zone), (2, 2)).mean(axis=0)
    footprint_m = np.array([lens.width_px, lens.height_px]) * height_m / lens.fx_px
    spacing_m = footprint_m * (1 - SIDE_OVERLAP, 1 - FORWARD_OVERLAP)
    half_span_m = spacing_m * (line_count - 1, photos_per_line - 1) / 2
    output_directory.mkdir(parents=True, exist_ok=True)
    truth = {}
    for index in range(line_count * photos_per_line):
        line, step = divmod(index, photos_per_line)
        cell = line, (photos_per_line - 1 - step if line % 2 else step)
        position_m = centre_m - half_span_m + spacing_m * cell + rng.normal(0, 1.5, 2)
        height = height_m + rng.normal(0, 1)
        heading = math.remainder(180 * line + rng.normal(0, 3), 360)
        angles = heading, -90 + abs(rng.normal(0, 2)), 0.0
        attitude = make_enu_from_camera(*angles)
        path = output_directory / f"DJI_{index + 1:04}.JPG"
        truth[path] = Geotag(*camera.zone.to_latlon(*position_m), height, height, attitude)
        tagged = camera.zone.to_latlon(*(position_m + rng.normal(0, gps_noise_m, 2)))
        Image.fromarray(camera.render_image(position_m[0], position_m[1], height, attitude)).save(
            path,
            quality=90,
            exif=_make_exif(lens, *tagged, height, FIRST_PHOTO_TIME + timedelta(seconds=4 * index)),
            xmp=XMP.format(*angles, height_m=height).encode(),
        )
    half_extent_m = half_span_m + footprint_m / 2
    west, south, east, north = np.concatenate(
        [centre_m - half_extent_m, centre_m + half_extent_m]
    ).tolist()
    return WrittenSurvey(truth, lens, (west, south, east, north))


def _make_exif(
    lens: Lens, latitude: float, longitude: float, altitude_m: float, time: datetime
) -> Image.Exif:
    tag, gps = ExifTags.Base, ExifTags.GPS
    exif = Image.Exif()
    exif.update({tag.Make: "DJI", tag.Model: "Simulated", tag.Orientation: 1})
    exif[ExifTags.IFD.Exif] = {
        tag.DateTimeOriginal: time.strftime("%Y:%m:%d %H:%M:%S"),
        tag.FocalLength: FOCAL_MM,
        tag.FocalLengthIn35mmFilm: FOCAL_35MM,
        tag.FocalPlaneXResolution: 10 * lens.width_px / SENSOR_WIDTH_MM,
        tag.FocalPlaneYResolution: 10 * lens.width_px / SENSOR_WIDTH_MM,
        tag.FocalPlaneResolutionUnit: 3,
        tag.ExifImageWidth: lens.width_px,
        tag.ExifImageHeight: lens.height_px,
    }
    exif[ExifTags.IFD.GPSInfo] = {
        gps.GPSLatitudeRef: "N" if latitude >= 0 else "S",
        gps.GPSLatitude: _convert_to_sexagesimal(latitude),
        gps.GPSLongitudeRef: "E" if longitude >= 0 else "W",
        gps.GPSLongitude: _convert_to_sexagesimal(longitude),
        gps.GPSAltitudeRef: b"\0",
        gps.GPSAltitude: round(altitude_m, 2),
    }
    return exif


def _convert_to_sexagesimal(angle_deg: float) -> tuple[float, float, float]:
    minutes, seconds = divmod(round(abs(angle_deg) * 3600, 5), 60)
    return *divmod(minutes, 60), round(seconds, 5)
