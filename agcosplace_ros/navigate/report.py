"""From the track's filter to a fix, with every error that the filter itself leaves out."""

import math

import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.geo import Array, Zone
from agcosplace_ros.core.records import Estimate, Fix, FixKind, NavigationState, Reason
from agcosplace_ros.core.settings import CameraSettings, Settings
from agcosplace_ros.localize.fixes import make_map_fix
from agcosplace_ros.navigate.filter.ground import compute_view_centre_m
from agcosplace_ros.navigate.filter.state import (
    CAMERA_ATTITUDE,
    CAMERA_POSITION,
    GROUND_SLOPE,
    LOG_FOCAL,
    POSITION,
    VELOCITY,
    FilterState,
)
from agcosplace_ros.navigate.hypotheses.hypothesis import Hypothesis, list_rivals
from agcosplace_ros.navigate.steps import CameraGeometry

MAX_UNAIDED_S = 2.6
"""How long the motion model alone may carry a fix: one frame interval at 0.5 Hz, and its match."""
MAX_SPEED_SIGMA_M_S, MAX_HEADING_SIGMA_DEG = 10.0, 45.0
"""Beyond these, the velocity or the heading is left out of the fix."""
SLOPE_DOUBT_FRACTION = 0.32
"""With no terrain model, a hillside and a wrong attitude look alike. Assumed: one time in ten the
reading that the filter did not choose is the true one."""
MAX_SLOPE = 0.5
"""27 degrees. Assumed: a larger lean is the camera's."""
RELIEF_ERROR_FRACTION = 0.025
"""Of the horizontal distance to the view. Roofs and trees displace an oblique match in a way that
persists: on real flights at 45 degrees from 120 m, the error wandered by 3 m about its mean."""
MAP_OFFSET_LENGTH_M = 3000.0
"""Assumed: the distance over which a map's offset changes."""
DEAD_RECKONING_AFTER_S = 3.0
"""Three of the usual intervals between matches."""
MIN_REPORTED_FOCAL_ERROR, MAX_REPORTED_FOCAL_SIGMA = 0.07, 0.02
"""A simulated shaken rolling shutter alone gave 6%."""


class EstimateReporter:
    """Applies the limits of the `tracking` settings, and counts the changes of track."""

    def __init__(self, zone: Zone, settings: Settings, reset_count: int) -> None:
        self._zone, self._settings = zone, settings
        self.reset_count = reset_count
        self._identity: object | None = None

    def make_estimate(
        self,
        stamp_ns: int,
        hypotheses: tuple[Hypothesis, ...],
        state: FilterState | None,
        camera: CameraGeometry,
        search_reason: Reason,
    ) -> Estimate:
        """`state` is the track's at `stamp_ns` or after; None if there is no established track."""
        reason: Reason | None = search_reason
        if state and state.is_continuous:
            fix, map_sigma_m = _make_track_fix(
                stamp_ns, hypotheses, state, camera, self._zone, self._settings.camera
            )
            reason = self._find_withholding_reason(hypotheses, state, fix, search_reason)
        if reason or state is None:
            has_had_fix = self._identity is not None
            phase = NavigationState.LOST if has_had_fix else NavigationState.INITIALIZING
            return Estimate(stamp_ns, phase, reason=reason, reset_count=self.reset_count)
        track, match_age_s = hypotheses[0], max(stamp_ns - state.matched_ns, 0) / 1e9
        self.reset_count += self._identity is not None and self._identity is not track.identity
        self._identity, phase = track.identity, NavigationState.TENTATIVE
        if track.is_confirmed and not list_rivals(hypotheses):
            is_fresh = match_age_s < DEAD_RECKONING_AFTER_S
            phase = NavigationState.CONFIRMED if is_fresh else NavigationState.DEAD_RECKONING
        convergence_deg = self._zone.compute_convergence_deg(fix.latitude, fix.longitude)
        R_enu_from_body = geo.make_axis_rotation(2, -convergence_deg) @ state.R_map_from_body
        return Estimate(
            stamp_ns,
            phase,
            fix,
            map_sigma_m=map_sigma_m,
            altitude_datum_sigma_m=track.map_uncertainty.altitude_sigma_m,
            match_age_s=match_age_s,
            independent_view_count=track.view_count,
            is_from_initial_position=track.is_from_initial_position,
            reset_count=self.reset_count,
            propagation=hypotheses[0].state.propagation,
            focal_scale=math.exp(state.mean[LOG_FOCAL]),
            R_enu_from_body=None if fix.heading_deg is None else R_enu_from_body,
            warnings=_list_lens_warnings(state, camera),
        )

    def _find_withholding_reason(
        self,
        hypotheses: tuple[Hypothesis, ...],
        state: FilterState,
        fix: Fix,
        search_reason: Reason,
    ) -> Reason | None:
        limits = self._settings.tracking
        if state.stamp_ns - state.aided_ns > MAX_UNAIDED_S * 1e9:
            is_silent = state.stamp_ns - hypotheses[0].state.stamp_ns > MAX_UNAIDED_S * 1e9
            return Reason.CAMERA_SILENT if is_silent else search_reason
        if not fix.sigma_m <= limits.max_sigma_m:
            return Reason.CONTRADICTS_TRACK if list_rivals(hypotheses) else Reason.TOO_UNCERTAIN
        return Reason.TOO_UNCERTAIN if state.coast_s > limits.max_coast_s else None


def _list_lens_warnings(state: FilterState, camera: CameraGeometry) -> tuple[str, ...]:
    log_focal = float(state.mean[LOG_FOCAL])
    is_settled = state.variances[LOG_FOCAL] < MAX_REPORTED_FOCAL_SIGMA**2
    if not is_settled or abs(log_focal) < max(MIN_REPORTED_FOCAL_ERROR, 3 * camera.focal_sigma):
        return ()
    # Rounded coarsely, so that the text stays the same while the estimate settles.
    scale = round(math.exp(log_focal) * 50) / 50
    return (
        f"The flight contradicts the lens: its focal length seems to be {scale:.2f} times the "
        "stated one. Calibrate the camera in this mode, or run `agcosplace calibrate`.",
    )


def _make_track_fix(
    stamp_ns: int,
    hypotheses: tuple[Hypothesis, ...],
    state: FilterState,
    camera: CameraGeometry,
    zone: Zone,
    settings: CameraSettings,
) -> tuple[Fix, float]:
    """Return the fix of the first hypothesis at `state`, and the map's share of its sigma."""
    track = hypotheses[0]
    position_m, uncertainty = state.mean[POSITION].copy(), track.map_uncertainty
    position_m -= state.mean[VELOCITY] * max(state.stamp_ns - stamp_ns, 0) / 1e9
    offset = track.map_offset
    correlation = math.exp(-math.dist(position_m[:2], offset.location_m) / MAP_OFFSET_LENGTH_M)
    position_m[:2] += correlation * offset.offset_m
    map_sigma_m = uncertainty.sigma_m * math.sqrt(1 - offset.explained_fraction * correlation**2)
    sigma_m = math.hypot(map_sigma_m, track.alias_sigma_m, _compute_relief_sigma_m(state))
    errors_m = np.array([_compute_slope_doubt_m(state, camera), *_list_rival_errors_m(hypotheses)])
    covariance_m2 = state.covariance[POSITION, POSITION] + errors_m.T @ errors_m
    covariance_m2 += np.diag([sigma_m, sigma_m, uncertainty.altitude_sigma_m]) ** 2

    heading_sigma_deg = math.degrees(math.sqrt(state.variances[CAMERA_ATTITUDE][2]))
    R_map_from_camera = state.R_map_from_camera
    if not settings.gimbal:
        # The fix derives the body's heading by the settings, which TF may have overridden.
        stated = geo.make_body_from_camera(settings.yaw_deg, settings.pitch_deg, settings.roll_deg)
        R_map_from_camera = R_map_from_camera @ camera.R_body_from_camera.T @ stated
    has_heading = heading_sigma_deg < MAX_HEADING_SIGMA_DEG
    speed_sigma_m_s = geo.compute_worst_axis_sigma(state.covariance[VELOCITY, VELOCITY])
    has_velocity = speed_sigma_m_s < MAX_SPEED_SIGMA_M_S
    kind = FixKind.TRACKED
    if track.match_count and stamp_ns == state.matched_ns:
        kind = FixKind.POSE if state.has_map_pose else FixKind.PLACE
    fix = make_map_fix(
        kind,
        position_m,
        covariance_m2,
        zone,
        settings,
        R_map_from_camera if has_heading else None,
        math.hypot(heading_sigma_deg, uncertainty.heading_sigma_deg) if has_heading else None,
        state.mean[VELOCITY] if has_velocity else None,
        speed_sigma_m_s if has_velocity else None,
        track.match_count,
    )
    return fix, map_sigma_m


def _list_rival_errors_m(hypotheses: tuple[Hypothesis, ...]) -> list[Array]:
    """Scale each rival's offset by its probability, but keep it within three sigmas."""
    track, errors_m = hypotheses[0], []
    for rival in list_rivals(hypotheses):
        probability = 1 / (1 + math.exp(track.log_odds - rival.log_odds))
        offset_m = rival.state.mean[POSITION] - track.state.mean[POSITION]
        errors_m.append(offset_m * max(math.sqrt(probability), 1 / 3))
    return errors_m


def _compute_relief_sigma_m(state: FilterState) -> float:
    if not state.has_map_pose:
        return 0.0
    reach_m = math.dist(compute_view_centre_m(state)[:2], state.mean[CAMERA_POSITION][:2])
    return RELIEF_ERROR_FRACTION * reach_m


def _compute_slope_doubt_m(state: FilterState, camera: CameraGeometry) -> Array:
    if state.is_terrain_known or not state.has_map_pose:
        return np.zeros(3)
    lean = state.mean[GROUND_SLOPE]
    if not state.has_gravity_reference:
        lean = (state.R_map_from_camera @ camera.R_body_from_camera[2])[:2]
    lean = lean * min(1, MAX_SLOPE / (math.hypot(*lean) + 1e-9))
    return np.append(SLOPE_DOUBT_FRACTION * state.height_m * lean, 0)
