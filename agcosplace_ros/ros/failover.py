"""/vpr/failover_fix: the receiver's message or the corrected vision fix, as integrity decides."""

import threading
from collections import deque
from typing import Any

from agcosplace_ros.integrity.status import GpsFix, IntegrityStatus, Source
from agcosplace_ros.messages.outputs import FAILOVER_TOPIC
from agcosplace_ros.ros.publishers import OutputPublishers

VISION_PERIOD_NS = 90_000_000
"""About 10 Hz, like a GPS receiver."""
NO_FIX_PERIOD_S = 0.5
MAX_PENDING_MESSAGES = 16


class FailoverRelay:
    """Forwards each of the receiver's messages at most once. Thread-safe."""

    def __init__(self, publishers: OutputPublishers) -> None:
        self._publishers = publishers
        self._pending: deque[tuple[GpsFix, Any]] = deque(maxlen=MAX_PENDING_MESSAGES)
        self._forwarded: deque[GpsFix] = deque(maxlen=MAX_PENDING_MESSAGES)
        self._vision_ns, self._no_fix_s = 0, 0.0
        self._lock = threading.Lock()

    def add_gps_message(self, fix: GpsFix, msg: Any) -> None:
        with self._lock:
            self._pending.append((fix, msg))

    def publish_status(self, status: IntegrityStatus, stamp_ns: int, steady_s: float) -> None:
        """`stamp_ns` is the time of `status` on the node's clock."""
        factory, msg = self._publishers.factory, None
        with self._lock:
            if status.source is Source.NONE:
                if steady_s - self._no_fix_s >= NO_FIX_PERIOD_S:
                    self._no_fix_s, msg = steady_s, factory.make_nav_sat_fix(stamp_ns, None)
            elif status.source is Source.VISION:
                if abs(stamp_ns - self._vision_ns) >= VISION_PERIOD_NS:
                    self._vision_ns, self._no_fix_s = stamp_ns, 0
                    msg = factory.make_nav_sat_fix(stamp_ns, status.vision_fix)
            elif (fix := status.gps_fix) and not any(fix is entry for entry in self._forwarded):
                self._forwarded.append(fix)
                self._no_fix_s = 0
                msg = self._find_message(fix, stamp_ns + fix.stamp_ns - status.stamp_ns)
            if msg:
                self._publishers.publish(FAILOVER_TOPIC, msg)

    def _find_message(self, fix: GpsFix, stamp_ns: int) -> Any:
        """Return the receiver's message, or a new one for a fix that came by MAVLink."""
        msg = next((msg for entry, msg in self._pending if entry is fix), None)
        if msg is None:
            return self._publishers.factory.make_gps_fix(stamp_ns, fix)
        msg.status.status = max(msg.status.status, 0)  # Some consumers drop "unknown".
        return msg
