"""The contents of a flight log, in one form for every firmware."""

from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from agcosplace_ros.core.geo import Array, make_body_from_camera
from agcosplace_ros.core.settings import CameraSettings

TABLE_WIDTHS = {"gps": 5, "attitude": 5, "imu": 7, "height": 2, "gimbal": 6, "trigger": 1}
"""Each row starts with its time in seconds. The other columns are:

    gps       latitude, longitude, altitude_m, horizontal sigma_m; NaN where unknown or without fix
    attitude  the quaternion x, y, z, w from forward-right-down body axes to north-east-down
    imu       angular velocity in rad/s and specific force in m/s2, both forward-right-down
    height    metres above the take-off point
    gimbal    as attitude, with x along the optical axis; then 1 if its yaw is from the body's
    trigger   nothing: the camera took a photo
"""
MAX_ATTITUDE_GAP_S = 0.6
"""Spans one lost message of a 4 Hz radio link."""
MAX_POSITION_GAP_S = 2.5
"""Spans one lost sample of a 1 Hz receiver."""
MAX_OUTLYING_TIME_S = 300.0
"""A time this far outside the central 98% is corrupt: 1% of the longest accepted log is 216 s."""

Rows = dict[str, list[tuple[float, ...]]]
_ENU_FROM_NED = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])
_FRD_FROM_FLU = np.diag([1.0, -1, -1])


def make_empty_rows() -> Rows:
    return {name: [] for name in TABLE_WIDTHS}


def convert_euler_angles(roll_rad: float, pitch_rad: float, yaw_rad: float) -> tuple[float, ...]:
    """Return the quaternion x, y, z, w of aviation angles. It is NaN if any angle is."""
    angles_rad = [roll_rad, pitch_rad, yaw_rad]
    if not np.isfinite(angles_rad).all():
        return (np.nan,) * 4
    return tuple(Rotation.from_euler("xyz", angles_rad).as_quat().tolist())


def interpolate_table(table: Array, times_s: Array, max_gap_s: float) -> Array:
    """Return the value columns at `times_s`: NaN outside the table and in longer gaps."""
    if len(table) < 2:
        return np.full((len(times_s), table.shape[1] - 1), np.nan)
    row_times_s = table[:, 0]
    values = np.column_stack(
        [np.interp(times_s, row_times_s, column, np.nan, np.nan) for column in table.T[1:]]
    )
    after = np.clip(np.searchsorted(row_times_s, times_s), 1, len(table) - 1)
    values[row_times_s[after] - row_times_s[after - 1] > max_gap_s] = np.nan
    return values


@dataclass(frozen=True)
class FlightLog:
    """The tables of `TABLE_WIDTHS`, sorted, with time counted from the log's first sample."""

    gps: Array
    attitude: Array
    imu: Array
    height: Array
    gimbal: Array
    trigger: Array
    duration_s: float
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_tables(cls, rows: Rows | dict[str, Array], warnings: list[str]) -> "FlightLog":
        tables = {name: _clean_table(name, np.array(rows[name], float)) for name in TABLE_WIDTHS}
        times_s = np.concatenate([table[:, 0] for table in tables.values()])
        start_s = end_s = 0.0
        if len(times_s):
            low_s, high_s = np.percentile(times_s, [1, 99], method="nearest")
            times_s = times_s[abs(times_s - np.clip(times_s, low_s, high_s)) < MAX_OUTLYING_TIME_S]
            start_s, end_s = times_s.min(), times_s.max()
        for name, table in tables.items():
            tables[name] = table[(table[:, 0] >= start_s) & (table[:, 0] <= end_s)]
            tables[name][:, 0] -= start_s
        return cls(**tables, duration_s=float(end_s - start_s), warnings=warnings)

    def interpolate_body_attitudes(self, times_s: Array) -> Array:
        """Return (N, 3, 3) rotations from the forward-left-up body to ENU; NaN where unknown."""
        return _make_enu_from_flu(interpolate_table(self.attitude, times_s, MAX_ATTITUDE_GAP_S))

    def interpolate_camera_attitudes(self, times_s: Array, camera: CameraSettings) -> Array:
        """Return (N, 3, 3) rotations from the camera to ENU; NaN where unknown.

        A gimbal that the log does not record is taken to stay level and to follow the body's yaw.
        """
        R_enu_from_body = self.interpolate_body_attitudes(times_s)
        yaw_rad = np.arctan2(R_enu_from_body[:, 1, 0], R_enu_from_body[:, 0, 0])
        if len(self.gimbal):
            rows = interpolate_table(self.gimbal, times_s, MAX_ATTITUDE_GAP_S)
            heading_rad = np.where(rows[:, 4] > 0.5, yaw_rad - np.pi / 2, 0)
            # Between a row of each kind, the blended quaternion has no meaning.
            heading_rad[(rows[:, 4] > 0) & (rows[:, 4] < 1)] = np.nan
            R_enu_from_gimbal = _make_yaw_rotations(heading_rad) @ _make_enu_from_flu(rows[:, :4])
            return R_enu_from_gimbal @ make_body_from_camera(0, 0, 0)
        R_enu_from_mount = _make_yaw_rotations(yaw_rad) if camera.gimbal else R_enu_from_body
        return R_enu_from_mount @ make_body_from_camera(
            camera.yaw_deg, camera.pitch_deg, camera.roll_deg
        )

    def interpolate_heights_m(self, times_s: Array) -> Array:
        return interpolate_table(self.height, times_s, MAX_POSITION_GAP_S)[:, 0]


def _clean_table(name: str, table: Array) -> Array:
    """Drop corrupt and repeated rows, sort, and make neighbouring quaternions agree in sign."""
    table = table.reshape(-1, TABLE_WIDTHS[name])
    table = table[np.isfinite(table[:, :1] if name == "gps" else table).all(axis=1)]
    table = table[np.unique(table[:, 0], return_index=True)[1]]
    if name in ("attitude", "gimbal"):
        table = table[np.abs(np.linalg.norm(table[:, 1:5], axis=1) - 1) < 0.05]
        is_flipped = (table[1:, 1:5] * table[:-1, 1:5]).sum(axis=1) < 0
        table[1:, 1:5] *= np.cumprod(np.where(is_flipped, -1, 1))[:, None]
    return table


def _make_enu_from_flu(quaternions: Array) -> Array:
    matrices = np.full((len(quaternions), 3, 3), np.nan)
    if (is_known := np.isfinite(quaternions).all(axis=1)).any():
        matrices[is_known] = Rotation.from_quat(quaternions[is_known]).as_matrix()
    return _ENU_FROM_NED @ matrices @ _FRD_FROM_FLU


def _make_yaw_rotations(yaw_rad: Array) -> Array:
    cos, sin, zero = np.cos(yaw_rad), np.sin(yaw_rad), np.zeros_like(yaw_rad)
    return np.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], 1).reshape(-1, 3, 3)
