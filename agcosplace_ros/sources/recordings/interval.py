"""Selection of a part of a recording by the time since its first frame."""

from collections import deque
from contextlib import closing

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.recordings.frame_source import (
    EncodedFrame,
    Events,
    FrameSource,
    SensorSample,
)

MAX_LEADING_SAMPLES = 1000
"""Of the sensor samples just before the first selected frame: 5 s of a 200 Hz IMU."""


class _ElapsedClock:
    """Time since the first stamp. One late stamp adds none; a loop adds its own intervals."""

    def __init__(self) -> None:
        self.time_s = 0.0
        self._elapsed_ns = 0
        self._stamps_ns: tuple[int, int] | None = None
        """The latest stamp that was counted, and the previous stamp."""

    def advance_to(self, stamp_ns: int) -> None:
        counted_ns, previous_ns = self._stamps_ns or (stamp_ns, stamp_ns)
        if previous_ns < stamp_ns < counted_ns:
            counted_ns = previous_ns
        self._elapsed_ns += max(stamp_ns - counted_ns, 0)
        self._stamps_ns, self.time_s = (max(stamp_ns, counted_ns), stamp_ns), self._elapsed_ns / 1e9


def select_interval(source: FrameSource, from_s: float, to_s: float) -> Events:
    """Yield the events from `from_s` to `to_s`, or to the end if it is 0, with `time_s` set."""
    clock = _ElapsedClock()
    samples: deque[SensorSample] = deque(maxlen=MAX_LEADING_SAMPLES)
    has_started = not from_s
    with closing(source.read_events()) as events:
        for event in events:
            if not isinstance(event, EncodedFrame):
                if has_started:
                    yield event
                else:
                    samples.append(event)
                continue
            clock.advance_to(event.stamp_ns)
            if to_s and clock.time_s > to_s:
                return
            if has_started := clock.time_s >= from_s:
                yield from samples
                yield event._replace(time_s=clock.time_s)
            samples.clear()
    if not has_started:
        raise InputError(
            f"--from-s {from_s:g} is after the last frame, at {clock.time_s:.1f} s. "
            "Give an earlier time."
        )
