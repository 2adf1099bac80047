"""The thread that keeps a connection to the autopilot open and runs the feed over it."""

import logging
import threading
import time
from collections import deque
from contextlib import closing

from agcosplace_ros.autopilot.feed import CYCLE_PERIOD_S, Feed
from agcosplace_ros.autopilot.host import LinkHost
from agcosplace_ros.autopilot.mavlink.connection import Connection, read_signing_key
from agcosplace_ros.autopilot.mavlink.transport import parse_url
from agcosplace_ros.autopilot.settings import AutopilotSettings

RETRY_INTERVAL_S = 0.5
RECEIVE_TIMEOUT_S = 10.0
"""A pulled cable gives no error, so a connection that is silent for this long is reopened."""
CLOSE_TIMEOUT_S = 3.0
SIMULATED_CLOCK_POLL_S = 0.005
"""Simulated time can run at any speed, so the wait for the next cycle cannot be computed."""
MAX_SIMULATED_STEP_S = 1.0
"""A longer step is the first /clock message or a seek, and must not fire every timeout."""


class AutopilotLink:
    """Raises `InputError` for a bad URL or key. Later failures are retried and reported."""

    def __init__(self, settings: AutopilotSettings, host: LinkHost) -> None:
        self._address = parse_url(settings.url)
        self._signing_key = read_signing_key(settings.signing_key_file)
        self._settings, self._host = settings, host
        self._feed = Feed(settings, host)
        self._initial_positions: deque[tuple[float, float]] = deque(maxlen=1)
        self._simulated_s, self._simulated_ns = 0.0, 0
        self._report_link_state("connecting")
        self._closing, self._closing_reason = threading.Event(), ""
        self._thread = threading.Thread(target=self._run, name="autopilot", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        status = self._status
        has_fault = status["setup"] or status["warning"] or status["gps_disagrees"] == "yes"
        return status["link"] == "connected" and not has_fault

    def get_status(self) -> dict[str, str]:
        return dict(self._status)

    def set_initial_position(self, latitude: float, longitude: float) -> None:
        self._initial_positions.append((latitude, longitude))

    def close(self, reason: str = "node stopped") -> None:
        """Send a last no fix, with `reason` for the pilot."""
        self._closing_reason = reason
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _get_time_s(self) -> float:
        if not self._host.uses_simulated_time:
            return time.monotonic()
        previous_ns, self._simulated_ns = self._simulated_ns, self._host.get_time_ns()
        step_s = (self._simulated_ns - previous_ns) / 1e9
        self._simulated_s += min(max(step_s, 0), MAX_SIMULATED_STEP_S)
        return self._simulated_s

    def _report_link_state(self, link: str) -> None:
        down = {"link": link, "sending": "nothing", "armed": "unknown", "warning": ""}
        self._status = self._feed.get_status(self._get_time_s()) | down

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                connection = Connection(self._address, self._settings.system_id, self._signing_key)
                with closing(connection):
                    self._serve_connection(connection)
            except OSError as error:
                cause = error.strerror or error
                self._report_link_state(f"reconnecting to {self._address.location}: {cause}")
            except Exception as error:
                # The aircraft may be flying on this link, so even a bug is reported and retried.
                logging.getLogger(__name__).exception("The autopilot link failed")
                self._report_link_state(f"failed: {error!r}")
            self._closing.wait(RETRY_INTERVAL_S)

    def _serve_connection(self, connection: Connection) -> None:
        now_s = next_cycle_s = received_s = self._get_time_s()
        while not self._closing.is_set():
            is_simulated = self._host.uses_simulated_time
            timeout_s = SIMULATED_CLOCK_POLL_S if is_simulated else max(next_cycle_s - now_s, 0)
            messages = connection.read_messages(timeout_s, now_s)
            now_s = self._get_time_s()
            for message in messages:
                if self._feed.receive_message(message, now_s):
                    received_s = now_s
            if now_s - received_s > RECEIVE_TIMEOUT_S:
                return
            if now_s >= next_cycle_s - 1e-6:
                self._run_cycle(connection, now_s)
                # After a stall the next cycle is still half a period away, so there is no burst.
                next_cycle_s = max(next_cycle_s + CYCLE_PERIOD_S, now_s + CYCLE_PERIOD_S / 2)
        final_s = max(self._get_time_s(), next_cycle_s - CYCLE_PERIOD_S / 2)
        connection.send_messages(self._feed.make_final_messages(self._closing_reason, final_s))
        connection.transport.drain_output()

    def _run_cycle(self, connection: Connection, now_s: float) -> None:
        if self._initial_positions:
            self._feed.reachability.set_position(*self._initial_positions.pop())
        connection.send_messages(self._feed.run_cycle(now_s, time.time()))
        self._status = self._feed.get_status(now_s) | {"warning": connection.get_warning(now_s)}
