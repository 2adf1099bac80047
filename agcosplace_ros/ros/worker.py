"""One thread that works on the newest item, so that a fast camera builds no backlog."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class LatestItemWorker(Generic[T]):
    def __init__(self, process_item: Callable[[T], None]) -> None:
        self.dropped_count = 0
        self.has_pending_item = threading.Event()
        """Lets `process_item` stop waiting for something slow once there is newer work."""
        self._process_item = process_item
        self._pending_item: T | None = None
        self._started_s: float | None = None
        self._closing = False
        self._changed = threading.Condition()
        self._pool = ThreadPoolExecutor(1, "frames")
        self._running = self._pool.submit(self._run)

    def put(self, item: T) -> None:
        with self._changed:
            self.dropped_count += self._pending_item is not None
            self._pending_item = item
            self.has_pending_item.set()
            self._changed.notify()

    def get_busy_duration_s(self) -> float:
        """How long the current item has taken. Raises whatever ended the thread."""
        if self._running.done():
            self._running.result()
        started_s = self._started_s
        return 0 if started_s is None else time.monotonic() - started_s

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self.has_pending_item.set()
            self._changed.notify()
        self._pool.shutdown()

    def _run(self) -> None:
        while (item := self._wait_for_item()) is not None:
            self._started_s = time.monotonic()
            self._process_item(item)
            self._started_s = None

    def _wait_for_item(self) -> T | None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending_item is not None or self._closing)
            item, self._pending_item = self._pending_item, None
            self.has_pending_item.clear()
            return None if self._closing else item
