"""A calibration, as text and as the node's parameter file."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from agcosplace_ros.core import geo
from agcosplace_ros.core.configuration import NODE_NAME
from agcosplace_ros.core.files import write_atomically
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens

FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
NADIR_CONE_DEG = 10.0
"""Within this angle of nadir, yaw and roll are nearly the same rotation."""


@dataclass(frozen=True)
class Calibration:
    """A value that the flight could not determine is None, and `notes` says why."""

    lens: Lens | None
    """Its `focal_sigma` is the relative uncertainty of the focal length."""
    yaw_deg: float | None
    pitch_deg: float | None
    roll_deg: float | None
    yaw_sigma_deg: float
    tilt_sigma_deg: float
    time_offset_s: float | None
    """Add it to a frame's stamp to get the time of the IMU or, without one, of GPS."""
    time_offset_sigma_s: float
    map_offset_m: tuple[float, float]
    """East and north, from GPS to the map."""
    matched_frame_count: int
    notes: tuple[str, ...]

    def format_summary(self) -> str:
        focal = tilt = yaw = offset = "not determined"
        if lens := self.lens:
            equivalent_mm = FULL_FRAME_DIAGONAL_MM / math.hypot(lens.width_px, lens.height_px)
            focal = (
                f"{lens.fx_px:.1f} px at {lens.width_px} x {lens.height_px} "
                f"({equivalent_mm * lens.fx_px:.1f} mm equivalent) +- {lens.focal_sigma:.1%}"
            )
        if self.pitch_deg is not None:
            tilt = f"{self.pitch_deg:.2f}, {self.roll_deg:.2f} +- {self.tilt_sigma_deg:.2f} degrees"
        if self.yaw_deg is not None:
            yaw = f"{self.yaw_deg:.2f} +- {self.yaw_sigma_deg:.2f} degrees"
        if self.time_offset_s is not None:
            offset = f"{1000 * self.time_offset_s:.0f} +- {1000 * self.time_offset_sigma_s:.0f} ms"
        rows = {
            "Focal length": focal,
            "Pitch, roll": tilt,
            "Yaw": yaw,
            "Time offset": offset,
            "Map offset": "{:.1f} m east, {:.1f} m north of GPS".format(*self.map_offset_m),
            "Frames": f"{self.matched_frame_count} matched; uncertainties are one sigma",
        }
        return "\n".join([*(f"{key + ':':14}{text}" for key, text in rows.items()), *self.notes])

    def write_files(self, path: Path, settings: dict[str, object]) -> None:
        """Write `settings` with the determined values to `path`, and the lens beside it."""
        values = dict(settings)
        for name in "yaw_deg", "pitch_deg", "roll_deg", "time_offset_s":
            if (value := getattr(self, name)) is not None:
                values[f"camera.{name}"] = round(value, 4)
        if self.lens:
            lens_path = get_lens_path(path).resolve()
            write_atomically(lens_path, _format_lens(self.lens).encode())
            values["camera.calibration"] = str(lens_path)
        comment = "".join(f"# {line}\n" for line in self.format_summary().splitlines())
        document = yaml.safe_dump({NODE_NAME: {"ros__parameters": values}}, allow_unicode=True)
        write_atomically(path, (comment + document).encode())


def get_lens_path(parameter_path: Path) -> Path:
    return parameter_path.with_name(f"{parameter_path.stem}-camera.yaml")


def compute_extrinsic_angles(R_body_from_camera: Array, tilt_sigma_deg: float) -> Array:
    """Return yaw, pitch and roll in degrees: the inverse of `geo.make_body_from_camera`.

    Near nadir the exact angles of a slight sideways tilt are a large yaw and the opposite roll.
    A sideways tilt within two `tilt_sigma_deg` is therefore dropped.
    """
    right, down, axis = R_body_from_camera.T
    is_nadir = -axis[2] > math.cos(math.radians(NADIR_CONE_DEG))
    if is_nadir and abs(right[2]) < math.sin(math.radians(2 * tilt_sigma_deg)):
        angles_rad = math.atan2(-right[0], -right[1]), math.atan2(axis[2], -down[2]), 0.0
    else:
        yaw_rad, pitch_rad = math.atan2(-axis[1], axis[0]), math.asin(np.clip(axis[2], -1, 1))
        unrolled = geo.make_body_from_camera(math.degrees(yaw_rad), math.degrees(pitch_rad), 0)
        angles_rad = yaw_rad, pitch_rad, math.atan2(right @ unrolled[:, 1], right @ unrolled[:, 0])
    return np.degrees(angles_rad)


def _format_lens(lens: Lens) -> str:
    """The layout of ROS's camera_calibration, with the uncertainty as an extra key."""
    model = "rational_polynomial" if len(lens.distortion) > 5 else "plumb_bob"
    distortion = [float(value) for value in lens.distortion] or [0.0] * 5
    fields = {
        "image_width": lens.width_px,
        "image_height": lens.height_px,
        "camera_matrix": {"rows": 3, "cols": 3, "data": lens.matrix.ravel().round(3).tolist()},
        "distortion_model": "equidistant" if lens.fisheye else model,
        "distortion_coefficients": {"rows": 1, "cols": len(distortion), "data": distortion},
        "focal_length_sigma": round(lens.focal_sigma, 4),
    }
    return yaml.safe_dump(fields, default_flow_style=None, sort_keys=False)
