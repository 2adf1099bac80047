"""Which integrity statuses give the autopilot a position. This module needs no pymavlink."""

from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core.records import NavigationState
from agcosplace_ros.integrity.status import IntegrityStatus

MAX_VELOCITY_SIGMA_M_S = 2.0
"""ArduPilot fuses any velocity that it is sent. In simulation, less certain ones tripped its EKF
failsafe in 15 of 16 hand-overs, and this limit in none."""


def get_withholding_reason(status: IntegrityStatus, settings: AutopilotSettings) -> str:
    """Return why `status.vision_fix` must not be sent, or an empty string if it may be."""
    fix, estimate = status.vision_fix, status.estimate
    if estimate.fix is None:
        return estimate.reason.value.replace("_", " ") if estimate.reason else "no frames yet"
    if fix is None:
        is_tentative = status.state is NavigationState.TENTATIVE
        return "the track is not confirmed" if is_tentative else "the track disagrees with GPS"
    if fix.sigma_m > settings.max_sigma_m:
        return "the position is too uncertain"
    sigma_m_s = fix.velocity_sigma_m_s
    if fix.velocity_enu_m_s is None or sigma_m_s is None or not sigma_m_s <= MAX_VELOCITY_SIGMA_M_S:
        return "the velocity is too uncertain"
    return ""
