"""Seeded routes of straight legs and coordinated turns that stay over a raster's imagery."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.sources.rasters.raster import Bounds, Raster

GRAVITY_M_S2 = 9.81
STEP_S = 0.02  # At the default speed and bank, a chord deviates from its arc by 0.2 mm.
ROLL_IN_S = 1.5  # Assumed time to change the bank angle.
EAST, NORTH, GRID_HEADING, BANK = range(4)
"""The columns of a route, which has one row for each step. Angles are in radians."""


class ClearanceMap:
    """The distance from each point of a raster to missing imagery or the edge of `bounds_m`."""

    def __init__(self, raster: Raster, bounds_m: Bounds | None = None) -> None:
        self.path = raster.path
        west, south, east, north = raster.get_bounds(raster.zone)
        self._grid = raster.make_grid(max(east - west, north - south) / 400)
        valid = np.pad(raster.read_rgb(self._grid)[1], 1)
        rows, columns = np.indices(valid.shape) - 0.5
        east_m, north_m = west + columns * self._grid.pixel_m, north - rows * self._grid.pixel_m
        if bounds_m:
            valid &= (bounds_m[0] < east_m) & (east_m < bounds_m[2])
            valid &= (bounds_m[1] < north_m) & (north_m < bounds_m[3])
        distance_px = cv2.distanceTransform(valid.astype(np.uint8), cv2.DIST_L2, 5)
        self._clearance_m = (distance_px - 1) * self._grid.pixel_m
        self._points_m = np.stack([east_m, north_m], axis=-1)

    def get_clearance_m(self, points_m: Array) -> Array:
        cells = (points_m - (self._grid.west_m, self._grid.north_m)) * (1, -1) / self._grid.pixel_m
        last = np.array(self._clearance_m.shape[::-1]) - 1
        columns, rows = np.clip(cells + 1, 0, last).astype(int).T
        return self._clearance_m[rows, columns]

    def list_clear_points(self, clearance_m: float) -> Array:
        return self._points_m[self._clearance_m >= clearance_m]


@dataclass(frozen=True)
class RouteGenerator:
    """Accepts a leg only if a full circle fits after it, so that a next leg always exists."""

    clearance_map: ClearanceMap
    speed_m_s: float
    max_bank_rad: float
    max_height_m: float
    view_radius_m: float
    """The ground distance from the image's centre to its corner, at `max_height_m`."""
    look_ahead_m: float
    """The ground distance from below the aircraft to the image's centre, in level flight."""
    rng: np.random.Generator

    def generate_route(self, duration_s: float, far_from_m: Array | None = None) -> Array:
        start, circle_bank = self._choose_start(far_from_m)
        legs, flown_s = [start[None]], 0.0
        while flown_s < duration_s + STEP_S:
            leg, circle_bank = self._choose_next_leg(legs[-1][-1], circle_bank)
            legs.append(leg)
            flown_s += len(leg) * STEP_S
        return np.vstack(legs)

    def _choose_start(self, far_from_m: Array | None) -> tuple[Array, float]:
        points_m = self.rng.permutation(self.clearance_map.list_clear_points(self.view_radius_m))[
            :400
        ]
        if far_from_m is not None:
            points_m = points_m[np.argsort(-np.linalg.norm(points_m - far_from_m, axis=1))]
        for point_m in points_m:
            state = np.array([*point_m, self.rng.uniform(0, 2 * math.pi), 0])
            if circle_bank := self._find_circle_bank(state):
                return state, circle_bank
        turn_radius_m = self.speed_m_s**2 / (GRAVITY_M_S2 * math.tan(self.max_bank_rad))
        required_width_m = 2 * (
            turn_radius_m + self.view_radius_m + self.max_height_m * math.tan(self.max_bank_rad)
        )
        required_width_m += self.look_ahead_m
        raise InputError(
            f"{self.clearance_map.path}: has no room for this flight, which needs unbroken imagery "
            f"over {required_width_m:.0f} m across. Fly lower or slower, or use a larger raster."
        )

    def _choose_next_leg(self, state: Array, circle_bank: float) -> tuple[Array, float]:
        for _ in range(12):
            turning = self.rng.random() < (0.25 if state[BANK] else 0.7)
            bank = self.rng.choice([-1, 1]) * self.rng.uniform(0.4, 1) * self.max_bank_rad
            leg = self._integrate_leg(state, bank if turning else 0, self.rng.uniform(2, 8))
            if self._is_clear(leg) and (next_circle_bank := self._find_circle_bank(leg[-1])):
                return leg, next_circle_bank
        return self._integrate_leg(state, circle_bank, ROLL_IN_S), circle_bank

    def _find_circle_bank(self, state: Array) -> float:
        """Return the bank angle of a circle that fits from `state`, or zero."""
        circle_s = 2 * math.pi * self.speed_m_s / (GRAVITY_M_S2 * math.tan(self.max_bank_rad))
        for bank in self.rng.permutation([-1, 1]) * self.max_bank_rad:
            if self._is_clear(self._integrate_leg(state, bank, ROLL_IN_S + circle_s)):
                return float(bank)
        return 0

    def _integrate_leg(self, state: Array, bank: float, duration_s: float) -> Array:
        times_s: Array = np.arange(1, round(duration_s / STEP_S) + 1) * STEP_S
        remaining_roll_fraction = (1 + np.cos(np.minimum(times_s / ROLL_IN_S, 1) * math.pi)) / 2
        banks: Array = bank + (state[BANK] - bank) * remaining_roll_fraction
        turns = GRAVITY_M_S2 * np.tan(banks) / self.speed_m_s * STEP_S
        headings: Array = state[GRID_HEADING] + np.cumsum(turns)
        courses = headings - turns / 2
        steps_m: Array = (
            np.column_stack([np.sin(courses), np.cos(courses)]) * self.speed_m_s * STEP_S
        )
        return np.column_stack([state[:2] + np.cumsum(steps_m, axis=0), headings, banks])

    def _is_clear(self, leg: Array) -> bool:
        """A banked camera looks to the outside of the turn."""
        headings, banks = leg[:, GRID_HEADING], leg[:, BANK]
        left: Array = np.column_stack([-np.cos(headings), np.sin(headings)])
        ahead_m: Array = np.column_stack([np.sin(headings), np.cos(headings)]) * self.look_ahead_m
        view_centres_m: Array = (
            leg[:, :2] + ahead_m + left * (self.max_height_m * np.tan(banks))[:, None]
        )
        clearance_m = self.clearance_map.get_clearance_m(np.vstack([leg[:, :2], view_centres_m]))
        return bool(clearance_m.min() >= self.view_radius_m)
