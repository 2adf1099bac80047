"""The guard that keeps a recording from flying a real aircraft."""

from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.integrity.status import GpsFix, GpsTrust, IntegrityStatus

MARGIN_M = 50.0
"""Covers the map's offset before it is learnt, and is ArduPilot's own limit between receivers."""


class ReachabilityGuard:
    """A circle around the vehicle's last known position, which grows while it is armed."""

    def __init__(self, max_speed_m_s: float) -> None:
        self._max_speed_m_s = max_speed_m_s
        self._centre: tuple[float, float] | None = None
        self._radius_m = 0.0
        self._is_vision_verified = False
        self._was_armed = False

    def set_position(self, latitude: float, longitude: float) -> None:
        self._centre, self._radius_m = (latitude, longitude), 0.0

    def advance_time(self, step_s: float, is_armed: bool) -> None:
        self._radius_m += is_armed * self._max_speed_m_s * step_s
        if self._was_armed and not is_armed:
            self._is_vision_verified = False
        self._was_armed = is_armed

    def add_gps_fix(self, fix: GpsFix, trust: GpsTrust) -> None:
        """A recording discredits a healthy receiver too, so only verified vision can do that."""
        if trust is GpsTrust.TRUSTED or not self._is_vision_verified:
            self.set_position(fix.latitude, fix.longitude)

    def check_position(self, status: IntegrityStatus) -> str:
        """Return why `status.vision_fix` cannot be this vehicle's, or an empty string."""
        fix = status.vision_fix
        assert fix is not None and status.protection_level_m is not None
        if self._centre is None:
            return "no GPS seen, no initial position"
        distance_m = compute_distance_m(self._centre, (fix.latitude, fix.longitude))
        if distance_m > self._radius_m + MARGIN_M + status.protection_level_m:
            return "vision is far from the vehicle"
        self._is_vision_verified = True
        return ""
