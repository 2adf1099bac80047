"""A recorded GPS track, looked up by time."""

import math
from collections.abc import Iterable
from dataclasses import replace

from agcosplace_ros.core import geo
from agcosplace_ros.core.records import Geotag
from agcosplace_ros.core.time_series import interpolate_samples

MAX_GAP_S = 2.5
"""Spans one lost sample of a 1 Hz receiver. Over longer gaps a line does not follow the flight."""
MAX_EXTRAPOLATION_S = 0.1
"""One period of a 10 Hz receiver, which is about a metre of flight."""
LOOP_STEP_BACK_S = 1.0
"""A larger backward step of the stamps starts a new loop; assumed to exceed any reordering."""
MAX_LOOP_DISTANCE_M = 5.0
"""Loops that differ by more at one stamp are different flights; assumed to exceed GPS noise."""

GpsSample = tuple[int, Geotag]


def is_valid_position(latitude: float, longitude: float) -> bool:
    """Receivers and cameras without a fix write zeros."""
    in_range = abs(latitude) <= 90 and abs(longitude) <= 180
    return in_range and max(abs(latitude), abs(longitude)) > 1e-4


class GpsTrack:
    def __init__(self, samples: Iterable[GpsSample] = (), max_gap_s: float = MAX_GAP_S) -> None:
        self.samples = [
            sample
            for sample in samples
            if is_valid_position(sample[1].latitude, sample[1].longitude)
        ]
        """(stamp_ns, geotag) as recorded, excluding those without a fix."""
        self._max_gap_ns = max_gap_s * 1e9
        self._loops: list[list[GpsSample]] = []
        for sample in self.samples:
            if not self._loops or sample[0] < self._loops[-1][-1][0] - LOOP_STEP_BACK_S * 1e9:
                self._loops.append([])
            self._loops[-1].append(sample)
        for loop in self._loops:
            loop.sort(key=lambda sample: sample[0])

    def interpolate_geotag(self, stamp_ns: int) -> Geotag | None:
        """Return None in a long gap, and where a clock reset gives two positions for one stamp."""
        limits_ns = self._max_gap_ns, min(MAX_EXTRAPOLATION_S * 1e9, self._max_gap_ns)
        geotags = [
            tag
            for loop in self._loops
            if (tag := interpolate_samples(loop, stamp_ns, *limits_ns, _blend_geotags))
        ]
        positions = [(tag.latitude, tag.longitude) for tag in geotags]
        if any(
            geo.compute_distance_m(positions[0], position) > MAX_LOOP_DISTANCE_M
            for position in positions[1:]
        ):
            return None
        return geotags[0] if geotags else None


def _blend_geotags(first: Geotag, second: Geotag, fraction: float) -> Geotag:
    def blend_optional(a: float | None, b: float | None) -> float | None:
        return None if a is None or b is None else a + (b - a) * fraction

    east_deg = math.remainder(second.longitude - first.longitude, 360)
    return replace(
        first if fraction < 0.5 else second,
        latitude=first.latitude + (second.latitude - first.latitude) * fraction,
        longitude=math.remainder(first.longitude + east_deg * fraction, 360),
        altitude_m=blend_optional(first.altitude_m, second.altitude_m),
        height_agl_m=blend_optional(first.height_agl_m, second.height_agl_m),
    )
