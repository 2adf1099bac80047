"""Alignment of stamps in TAI, GPS time or time since boot, by their arrival times."""

import threading
from collections import Counter
from dataclasses import dataclass

SECOND_NS = 10**9
MAX_LEAD_NS = SECOND_NS // 2
"""Assumed bound on the skew of synchronized computers, and on the period of a simulated clock."""
MAX_LATENCY_NS = 10 * SECOND_NS
"""An older stamp is on another clock. GPS time and TAI differ from UTC by 18 s and 37 s."""
MAX_BACKLOG_NS = 60 * SECOND_NS
"""A delay that grows by less is a stall or a backlog: its messages are stale, not re-aligned."""
SAME_CLOCK_NS = SECOND_NS
"""Assumed bound on the difference in latency of two sources that share a clock."""
STEP_CONFIRMATION_NS = SECOND_NS // 2
"""A clock has stepped once its delay has had the new value for this long."""
STEP_JITTER_NS = SECOND_NS // 4
"""Assumed bound on the jitter of a live stream. A backlog that drains exceeds it."""
MAX_DRIFT = 2e-4
"""Twice the 100 ppm tolerance of a cheap crystal."""


@dataclass
class _SourceClock:
    min_delay_ns: int
    """The lower envelope of arrival less stamp: the clock's offset plus the least latency."""
    latest_stamp_ns: int
    arrival_ns: int
    is_foreign: bool
    delay_ns: int
    repeat_count: int = 0
    was_ahead: bool = False
    """The next stamp may lead too. Also set while a foreign offset rests on one message."""
    step: tuple[int, int] | None = None
    """The first arrival and the delay of a run of stamps that suggests a step."""

    @classmethod
    def from_message(cls, stamp_ns: int, arrival_ns: int) -> "_SourceClock":
        delay_ns = arrival_ns - stamp_ns
        is_foreign = not -MAX_LEAD_NS <= delay_ns <= MAX_LATENCY_NS
        return cls(delay_ns, stamp_ns, arrival_ns, is_foreign, delay_ns, was_ahead=is_foreign)

    def confirms_step_back(self, stamp_ns: int, arrival_ns: int) -> bool:
        """Return whether the delay has settled at a value that no backlog explains."""
        delay_ns = arrival_ns - stamp_ns
        went_back = stamp_ns < self.latest_stamp_ns
        if not went_back and delay_ns - self.min_delay_ns <= MAX_BACKLOG_NS:
            self.step = None
        elif self.step is None or not (went_back or abs(delay_ns - self.step[1]) <= STEP_JITTER_NS):
            self.step = arrival_ns, delay_ns
        return self.step is not None and arrival_ns - self.step[0] >= STEP_CONFIRMATION_NS


class ClockAligner:
    """Brings the stamps of several sources to one timeline. Thread-safe.

    A stamp that is plausible on the arrival clock is kept. Any other source gets an offset that
    persists, so that a message which is delayed later on is still seen to be old.
    """

    def __init__(self) -> None:
        self.is_arrival_clock_used = False
        """Set it if some sensor is stamped by `get_time_ns`, which then must never jump."""
        self._sources: dict[str, _SourceClock] = {}
        self._unset_counts: Counter[str] = Counter()
        self._timeline_lead_ns = 0
        """How far the timeline is ahead of the arrival clock, after fast playback."""
        self._lock = threading.Lock()

    def reset(self) -> None:
        """Learn every offset again, as is needed after a step of the arrival clock."""
        with self._lock:
            self._sources.clear()

    def get_time_ns(self, arrival_ns: int) -> int:
        return arrival_ns + self._timeline_lead_ns

    def align_stamp(self, source: str, stamp_ns: int, arrival_ns: int) -> int:
        """Return `stamp_ns` on the timeline. Zero means unset. One outlier changes no offset."""
        with self._lock:
            is_unset = stamp_ns == 0 and arrival_ns > MAX_LEAD_NS
            self._unset_counts[source] = self._unset_counts[source] + 1 if is_unset else 0
            if is_unset:
                return self.get_time_ns(arrival_ns)
            clock = self._sources.get(source)
            if clock is None or arrival_ns < clock.arrival_ns - SAME_CLOCK_NS:
                clock = self._sources[source] = _SourceClock.from_message(stamp_ns, arrival_ns)
            elif stamp_ns == clock.latest_stamp_ns:
                clock.repeat_count, clock.arrival_ns = clock.repeat_count + 1, arrival_ns
            elif clock.confirms_step_back(stamp_ns, arrival_ns):
                clock = self._sources[source] = _SourceClock.from_message(stamp_ns, arrival_ns)
            elif not self._update_clock(clock, stamp_ns, arrival_ns):
                stamp_ns = arrival_ns - clock.min_delay_ns
            return stamp_ns + self._get_offset_ns(clock) + self._timeline_lead_ns

    def convert_stamp(self, stamp_ns: int, arrival_ns: int) -> int:
        """Like `align_stamp`, for a topic with many publishers, such as /tf. It learns nothing.

        The stamp is read on whichever known clock makes it plausible, or else the arrival is used.
        """
        with self._lock:
            for offset_ns in (0, *map(self._get_offset_ns, self._sources.values())):
                if -MAX_LEAD_NS <= arrival_ns - stamp_ns - offset_ns <= MAX_LATENCY_NS:
                    return self.get_time_ns(stamp_ns + offset_ns)
        return self.get_time_ns(arrival_ns)

    def has_constant_stamp(self, source: str) -> bool:
        """A single repeat may be a duplicate message."""
        clock = self._sources.get(source)
        return max(clock.repeat_count if clock else 0, self._unset_counts[source]) > 1

    def get_latency_s(self, source: str) -> float:
        """Return the age on arrival of the source's last message."""
        with self._lock:
            clock = self._sources.get(source)
            if clock is None or clock.repeat_count:
                return 0.0
            return (clock.delay_ns - self._get_offset_ns(clock)) / SECOND_NS

    def describe_offsets(self) -> str:
        with self._lock:
            offsets_s = {
                source: self._get_offset_ns(clock) / SECOND_NS
                for source, clock in self._sources.items()
                if clock.is_foreign and not clock.repeat_count
            }
        return ", ".join(
            f"{source} stamps are {abs(offset_s):.1f} s {'behind' if offset_s > 0 else 'ahead'}"
            for source, offset_s in offsets_s.items()
        )

    def _update_clock(self, clock: _SourceClock, stamp_ns: int, arrival_ns: int) -> bool:
        """Return False for a stamp in the future that no second message has confirmed."""
        delay_ns, offset_ns = arrival_ns - stamp_ns, self._get_offset_ns(clock)
        lead_ns = offset_ns - delay_ns
        was_ahead, clock.was_ahead = clock.was_ahead, lead_ns > MAX_LEAD_NS
        if clock.was_ahead and not was_ahead:
            return False
        drift_ns = round(MAX_DRIFT * max(arrival_ns - clock.arrival_ns, 0))
        clock.min_delay_ns = min(delay_ns, clock.min_delay_ns + drift_ns)
        is_prompt = 0 <= clock.min_delay_ns <= MAX_LEAD_NS
        clock.is_foreign = (clock.is_foreign or clock.was_ahead) and not is_prompt
        clock.latest_stamp_ns = max(stamp_ns, clock.latest_stamp_ns)
        clock.arrival_ns, clock.delay_ns, clock.repeat_count = arrival_ns, delay_ns, 0
        is_only_clock = len(self._list_peers(clock)) == len(self._sources)
        if clock.is_foreign and is_only_clock and not self.is_arrival_clock_used:
            # Every source is on this clock, so keep its intervals and let the timeline run ahead.
            self._timeline_lead_ns += max(offset_ns - self._get_offset_ns(clock), 0)
        return True

    def _list_peers(self, clock: _SourceClock) -> list[_SourceClock]:
        """Return the foreign sources that share `clock`, itself included."""
        return [
            other
            for other in self._sources.values()
            if other.is_foreign and abs(other.min_delay_ns - clock.min_delay_ns) <= SAME_CLOCK_NS
        ]

    def _get_offset_ns(self, clock: _SourceClock) -> int:
        # One offset for all peers preserves their relative timing, such as the camera's latency.
        return min(peer.min_delay_ns for peer in self._list_peers(clock)) if clock.is_foreign else 0
