"""Conversion of a map-frame position to a `Fix`: latitude, true north and body heading."""

import math

from agcosplace_ros.core import geo
from agcosplace_ros.core.records import Fix, FixKind
from agcosplace_ros.core.settings import CameraSettings

EXTRINSICS_SIGMA_DEG = 1.0
"""Assumed error of a stated `camera.yaw_deg`."""


def make_map_fix(
    kind: FixKind,
    position_m: geo.Array,
    covariance_m2: geo.Array,
    zone: geo.Zone,
    camera: CameraSettings,
    R_map_from_camera: geo.Array | None = None,
    heading_sigma_deg: float | None = None,
    velocity_m_s: geo.Array | None = None,
    velocity_sigma_m_s: float | None = None,
    confirmations: int = 1,
) -> Fix:
    """Vectors are in map axes, and the 3 x 3 `covariance_m2` includes the map's error."""
    east_m, north_m, altitude_m = position_m.tolist()
    latitude, longitude = zone.to_latlon(east_m, north_m)
    R_enu_from_map = geo.make_axis_rotation(2, -zone.compute_convergence_deg(latitude, longitude))
    heading_deg = total_heading_sigma_deg = None
    if R_map_from_camera is not None:
        heading_deg = _compute_heading_deg(R_enu_from_map @ R_map_from_camera, camera)
        total_heading_sigma_deg = math.hypot(heading_sigma_deg or 0, EXTRINSICS_SIGMA_DEG)
    return Fix(
        kind,
        latitude,
        longitude,
        altitude_m,
        east_m,
        north_m,
        R_enu_from_map @ covariance_m2 @ R_enu_from_map.T,
        heading_deg,
        total_heading_sigma_deg,
        None if velocity_m_s is None else R_enu_from_map @ velocity_m_s,
        velocity_sigma_m_s,
        confirmations,
    )


def _compute_heading_deg(R_enu_from_camera: geo.Array, camera: CameraSettings) -> float:
    if camera.gimbal:
        return geo.compute_camera_heading_deg(R_enu_from_camera)
    R_body_from_camera = geo.make_body_from_camera(
        camera.yaw_deg, camera.pitch_deg, camera.roll_deg
    )
    return geo.compute_heading_deg(R_enu_from_camera @ R_body_from_camera[0])
