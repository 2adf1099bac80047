"""One hypothesis: a filter, and the evidence for it.

Evidence is in nats against "the aircraft is over ground that the map does not hold".
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.navigate.filter.state import FilterState

VIEW_EVIDENCE = 4.0
"""The most that one view can give, however well it matches. Assumed: one view in fifty could have
a look-alike outside the map."""
MIN_FIX_LOG_ODDS = 1.0
"""A track of one view keeps its fix through two or three missed views."""
CONFIRMED_LOG_ODDS = math.log(1000)
MAX_LOG_ODDS = 18.0
"""A confirmed track starts here. It outweighs a look-alike of three footprints, and yields to a
longer one, or sooner if its own ground fails to match."""
DECISIVE_LOG_RATIO = math.log(100)
"""Assumed. A rival nearer than this is covered by the covariance."""
VAGUE_SIGMA_M = 30.0
"""A gate this wide no longer tells a track's own match from a look-alike."""
MIN_NEW_FOOTPRINTS = 0.25
"""A view nearer than this to an earlier one adds no evidence, so that a hover adds up to none."""
REMEMBERED_VIEW_COUNT = 30
"""At least seven footprints of path."""


@dataclass(frozen=True)
class MapOffset:
    """The map's horizontal offset, as an initial position revealed it at one location."""

    offset_m: Array = field(default_factory=lambda: np.zeros(2))
    explained_fraction: float = 0.0
    """Of the offset's variance."""
    location_m: Array = field(default_factory=lambda: np.zeros(2))


@dataclass(frozen=True)
class MapUncertainty:
    sigma_m: float
    altitude_sigma_m: float
    heading_sigma_deg: float = 0.0
    submap_id: int | None = None


@dataclass(frozen=True)
class Hypothesis:
    identity: object
    """Compared with `is`. A new one means that the position may have stepped."""
    state: FilterState
    matched_state: FilterState
    """As it was at the last match."""
    map_uncertainty: MapUncertainty
    log_odds: float
    is_supported: bool
    """By a match that a search of the whole map accepted, by a long sequence, or by the user."""
    is_confirmed: bool = False
    is_from_initial_position: bool = False
    alias_sigma_m: float = 0.0
    """How far off it may be by having chosen among repeats; infinite if it began among them."""
    match_count: int = 0
    view_count: float = 0.0
    view_centres_m: tuple[Array, ...] = ()
    """Of the recent views that were counted, for or against."""
    map_offset: MapOffset = field(default_factory=MapOffset)
    miss_count: int = 0
    """Consecutive searches that did not find it."""

    @property
    def is_vague(self) -> bool:
        return self.state.position_sigma_m > VAGUE_SIGMA_M

    @property
    def is_established(self) -> bool:
        """Whether the evidence for it is enough for a fix, rivals aside."""
        is_unique = math.isfinite(self.alias_sigma_m)
        return self.is_supported and is_unique and self.log_odds >= MIN_FIX_LOG_ODDS

    def count_view(self, centre_m: Array, footprint_m: float) -> tuple["Hypothesis", float]:
        """Return this with the view remembered, and the fraction of the view that is new."""
        distances_m = [math.dist(centre_m[:2], other_m[:2]) for other_m in self.view_centres_m]
        new_fraction = min(min(distances_m, default=math.inf) / footprint_m, 1)
        if new_fraction < MIN_NEW_FOOTPRINTS:
            return self, 0.0
        centres_m = (*self.view_centres_m, centre_m)[-REMEMBERED_VIEW_COUNT:]
        return replace(self, view_centres_m=centres_m), new_fraction


def list_rivals(hypotheses: tuple[Hypothesis, ...]) -> list[Hypothesis]:
    """Return those that the first of `hypotheses`, the track, has not decisively beaten."""
    floor = hypotheses[0].log_odds - DECISIVE_LOG_RATIO
    return [other for other in hypotheses[1:] if other.is_supported and other.log_odds > floor]
