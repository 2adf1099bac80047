"""Recent sensor samples in time order, as arrays."""

import numpy as np

from agcosplace_ros.core.geo import Array

MAX_REJECTED_COUNT = 3
"""This many samples in a row behind the newest show that the newest was the wrong one."""


class SampleBuffer:
    """Holds at least the last `capacity` rows. A stamp out of order costs that sample alone."""

    def __init__(self, width: int, capacity: int) -> None:
        self._stamps_ns = np.zeros(2 * capacity, np.int64)
        self._rows = np.zeros((2 * capacity, width))
        self._count = self._rejected_count = 0

    @property
    def stamps_ns(self) -> Array:
        return self._stamps_ns[: self._count]

    @property
    def rows(self) -> Array:
        return self._rows[: self._count]

    def __len__(self) -> int:
        return self._count

    def add_sample(self, stamp_ns: int, row: Array) -> None:
        if self._count and stamp_ns <= self._stamps_ns[self._count - 1]:
            self._rejected_count += 1
            if self._rejected_count < MAX_REJECTED_COUNT:
                return
            self._count = int(self.stamps_ns.searchsorted(stamp_ns))
        if self._count == len(self._rows):
            self._count //= 2
            self._stamps_ns[: self._count] = self._stamps_ns[self._count :]
            self._rows[: self._count] = self._rows[self._count :]
        self._stamps_ns[self._count], self._rows[self._count] = stamp_ns, row
        self._count, self._rejected_count = self._count + 1, 0

    def get_window(self, start_ns: int, end_ns: int) -> tuple[Array, Array]:
        """Return seconds from `start_ns` and rows, with the samples that bracket the interval."""
        first = max(int(self.stamps_ns.searchsorted(start_ns, "right")) - 1, 0)
        last = int(self.stamps_ns.searchsorted(end_ns)) + 1
        return (self.stamps_ns[first:last] - start_ns) / 1e9, self.rows[first:last]

    def get_neighbours(
        self, stamp_ns: int, tolerance_s: float
    ) -> tuple[Array, Array, float] | None:
        """Return the rows around `stamp_ns` and the fraction between; None if none is near."""
        times_s, rows = self.get_window(stamp_ns, stamp_ns)
        if not len(rows) or np.abs(times_s).min() > tolerance_s:
            return None
        span_s = times_s[-1] - times_s[0]
        return rows[0], rows[-1], float(-times_s[0] / span_s) if span_s else 0.0
