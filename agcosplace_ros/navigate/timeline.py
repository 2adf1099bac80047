"""Classifies each frame's stamp, so that one out of order costs that frame alone."""

from enum import Enum, auto

RESTART_FRAME_COUNT, RESTART_STEP_S = 3, 1.0
"""This many frames in a row, more than this far back, are a new recording."""
OUTLIER_INTERVALS, OUTLIER_MARGIN_S = 3.0, 0.2
"""A stamp further ahead than this many frame intervals, plus the margin, may prove wrong."""


class StampOrder(Enum):
    NEXT = auto()
    LATE = auto()
    CONSTANT = auto()
    """The stamps do not advance, so they say nothing of motion."""
    AFTER_OUTLIER = auto()
    """The previous frame's stamp was too far ahead, and this one continues from before it."""
    RESTARTED = auto()


class Timeline:
    def __init__(self) -> None:
        self.interval_s: float | None = None
        """Between the last two frames that were in order."""
        self._last_ns: int | None = None
        self._before_jump_ns: int | None = None
        self._late_count = self._repeat_count = 0
        self._received_ns: int | None = None

    def classify_stamp(self, stamp_ns: int) -> StampOrder:
        last_ns, before_jump_ns = self._last_ns, self._before_jump_ns
        self._repeat_count = self._repeat_count + 1 if stamp_ns == self._received_ns else 0
        self._received_ns = stamp_ns
        if last_ns is None or stamp_ns > last_ns:
            self._accept_stamp(stamp_ns, last_ns)
            return StampOrder.NEXT
        if self._repeat_count:
            is_constant = self.interval_s is None or self._repeat_count >= RESTART_FRAME_COUNT
            return StampOrder.CONSTANT if is_constant else StampOrder.LATE
        if before_jump_ns is not None and 0 < stamp_ns - before_jump_ns < last_ns - stamp_ns:
            self._accept_stamp(stamp_ns, before_jump_ns)
            return StampOrder.AFTER_OUTLIER
        self._late_count = self._late_count + 1 if last_ns - stamp_ns > RESTART_STEP_S * 1e9 else 0
        if self._late_count < RESTART_FRAME_COUNT:
            return StampOrder.LATE
        self._accept_stamp(stamp_ns, None)
        return StampOrder.RESTARTED

    def _accept_stamp(self, stamp_ns: int, last_ns: int | None) -> None:
        interval_s = None if last_ns is None else (stamp_ns - last_ns) / 1e9
        limit_s = OUTLIER_INTERVALS * (self.interval_s or 0) + OUTLIER_MARGIN_S
        self._before_jump_ns = last_ns if interval_s and interval_s > limit_s else None
        self._last_ns, self.interval_s, self._late_count = stamp_ns, interval_s, 0
