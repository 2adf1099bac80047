"""Estimates and GPS messages at given offsets from one origin."""

import numpy as np

from agcosplace_ros.core.geo import apply_offset_m, compute_offset_m
from agcosplace_ros.core.records import Estimate, Fix, FixKind, NavigationState, Reason
from agcosplace_ros.integrity.status import GpsFix

HOME = (47.2, 11.6)
MAP_ALTITUDE_M, GPS_ALTITUDE_M = 270.0, 600.0
MAP_SIGMA_M = 5.0


def make_estimate(
    time_s,
    position_m=(0, 0),
    velocity_m_s=(0, 0, 0),
    sigma_m=0.7,
    origin=HOME,
    fix_changes=None,
    **changes,
):
    """A confirmed track. `sigma_m` is relative to the map."""
    latitude, longitude = apply_offset_m(origin, *position_m)
    fix_fields = {
        "kind": FixKind.TRACKED,
        "latitude": latitude,
        "longitude": longitude,
        "altitude_m": MAP_ALTITUDE_M,
        "east_m": position_m[0],
        "north_m": position_m[1],
        "covariance_enu_m2": np.diag([MAP_SIGMA_M**2] * 2 + [1500.0**2]) + sigma_m**2 * np.eye(3),
        "heading_deg": 90.0,
        "heading_sigma_deg": 1.0,
        "velocity_enu_m_s": np.array(velocity_m_s, float),
        "velocity_sigma_m_s": 0.4,
    }
    fields = {
        "state": NavigationState.CONFIRMED,
        "fix": Fix(**fix_fields | (fix_changes or {})),
        "reason": None,
        "map_sigma_m": MAP_SIGMA_M,
        "altitude_datum_sigma_m": 1500.0,
        "match_age_s": 0.5,
        "independent_view_count": 2.0,
    }
    return Estimate(round(time_s * 1e9), **fields | changes)


def make_lost_estimate(time_s, reason=Reason.NO_MATCH):
    return Estimate(round(time_s * 1e9), NavigationState.LOST, None, reason)


def make_gps_fix(time_s, position_m=(0, 0), origin=HOME, **changes):
    latitude, longitude = apply_offset_m(origin, *position_m)
    fields = {"latitude": latitude, "longitude": longitude, "altitude_m": GPS_ALTITUDE_M}
    return GpsFix(round(time_s * 1e9), **fields | {"sigma_m": 1.5} | changes)


def get_position_m(fix):
    return np.array(compute_offset_m(HOME, (fix.latitude, fix.longitude)))
