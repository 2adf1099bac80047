"""The east-north-up frame of /vpr/odom and /initialpose."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.core.records import Fix
from agcosplace_ros.messages.geometry import UTM_FRAME
from agcosplace_ros.messages.inputs import parse_vector

_UTM_SCALE, _UTM_FALSE_EAST_M = 0.9996, 500_000
MAX_UTM_M = 2e7
"""Twice the distance from the equator to a pole. A projection fails beyond it."""


class LocalFrame:
    """True to scale at its origin, where the y axis is true north."""

    def __init__(self, zone: Zone, origin_utm_m: Sequence[float]) -> None:
        self.zone, self._origin_utm_m = zone, np.array(origin_utm_m, float)
        self.origin = (*zone.to_latlon(*origin_utm_m[:2]), origin_utm_m[2])
        """Latitude, longitude and altitude."""
        self._origin_convergence_deg = zone.compute_convergence_deg(*self.origin[:2])
        off_centre = (origin_utm_m[0] - _UTM_FALSE_EAST_M) / geo.EARTH_RADIUS_M
        self._local_from_utm = geo.make_axis_rotation(2, -self._origin_convergence_deg)
        self._local_from_utm[:2] /= _UTM_SCALE * (1 + off_centre**2 / 2)

    def compute_position_m(self, fix: Fix) -> Array:
        # Not from the fix's own UTM position, whose zone is the old map's during a swap.
        utm_m = np.array([*self.zone.to_utm(fix.latitude, fix.longitude), fix.altitude_m])
        return self._local_from_utm @ (utm_m - self._origin_utm_m)

    def compute_axis_heading_deg(self, fix: Fix) -> float:
        """Return the true heading of the y axis at `fix`."""
        convergence_deg = self.zone.compute_convergence_deg(fix.latitude, fix.longitude)
        return convergence_deg - self._origin_convergence_deg

    def parse_initial_pose(self, msg: Any, frame_id: str) -> tuple[float, float, float]:
        """Return a PoseWithCovarianceStamped's latitude, longitude and sigma in metres.

        `frame_id` is this frame's name. Raises `InputError`.
        """
        stated_frame, position_m = msg.header.frame_id, parse_vector(msg.pose.pose.position)
        if stated_frame.lstrip("/") == frame_id:
            position_m = np.linalg.solve(self._local_from_utm, position_m) + self._origin_utm_m
        elif stated_frame != UTM_FRAME:
            raise InputError(f"Its frame is {stated_frame[:40]!r}. Use {frame_id} or {UTM_FRAME}.")
        variance_m2 = np.asarray(msg.pose.covariance)[[0, 7]]
        if not (np.abs(position_m[:2]).max() < MAX_UTM_M and 0 < variance_m2.min() < math.inf):
            raise InputError("Give a finite position, and positive variances of x and y.")
        sigma_m = geo.compute_worst_axis_sigma(np.reshape(msg.pose.covariance, (6, 6)))
        return *self.zone.to_latlon(*position_m[:2]), sigma_m
