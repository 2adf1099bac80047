"""The records of the integrity stage: a GPS message in, and the status that every output reads."""

import math
from dataclasses import dataclass
from enum import Enum

from agcosplace_ros.core.records import Estimate, Fix, NavigationState

PROTECTION_LEVEL_SIGMAS = math.sqrt(-2 * math.log(1e-3))
"""A two-dimensional normal error exceeds this many worst-axis sigmas with probability <= 1e-3."""


@dataclass(frozen=True)
class GpsFix:
    """One message of a receiver, not yet validated."""

    stamp_ns: int
    latitude: float
    longitude: float
    altitude_m: float | None = None
    sigma_m: float | None = None
    """Horizontal; None if the receiver states none."""
    has_fix: bool = True


class Source(str, Enum):
    GPS = "gps"
    VISION = "vision"
    NONE = "none"

    def __str__(self) -> str:
        return self.value


class GpsTrust(str, Enum):
    WAITING = "waiting"
    TRUSTED = "trusted"
    SILENT = "silent"
    NO_FIX = "no_fix"
    UNCERTAIN = "uncertain"
    """It reports a large sigma, and vision is better."""
    UNPROVEN = "unproven"
    """It has returned or jumped, and vision is checking it."""
    DISTRUSTED = "distrusted"
    """It disagreed with vision, and has not agreed for `recover_s` since."""


@dataclass(frozen=True)
class IntegrityStatus:
    estimate: Estimate
    """The navigator's estimate, which is independent of GPS."""
    state: NavigationState
    """`estimate.state`, or CONFIRMED for a tentative track that healthy GPS has agreed with."""
    reason: str
    vision_fix: Fix | None
    """The position that may replace GPS: confirmed, and corrected by the learnt offset."""
    gps_trust: GpsTrust
    gps_fix: GpsFix | None
    """The receiver's newest valid fix."""
    source: Source
    source_reason: str
    disagreement_m: float | None = None
    """From corrected vision to GPS, if they were compared recently."""
    map_offset_m: tuple[float, float] | None = None
    """The learnt (east, north) correction that `vision_fix` includes."""

    @property
    def stamp_ns(self) -> int:
        return self.estimate.stamp_ns

    @property
    def protection_level_m(self) -> float | None:
        """The horizontal error of `vision_fix` exceeds this with a probability of at most 1e-3."""
        return PROTECTION_LEVEL_SIGMAS * self.vision_fix.sigma_m if self.vision_fix else None

    @property
    def failover_fix(self) -> GpsFix | Fix | None:
        return {Source.GPS: self.gps_fix, Source.VISION: self.vision_fix}.get(self.source)

    @property
    def failover_stamp_ns(self) -> int:
        """The time at which `failover_fix` holds. Publish each stamp once."""
        is_gps = self.source is Source.GPS
        return self.gps_fix.stamp_ns if is_gps and self.gps_fix else self.stamp_ns
