"""Deferred handling of Ctrl-C and SIGTERM, so that no file ends in a partial record."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED_STATUS = 130


@contextmanager
def handle_shutdown_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event; a second ends the program as usual."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        # Python delivers signals to the main thread only.
        yield stop
        return
    previous_handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)
    }

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        stop.set()
        restore_handlers()

    for number in previous_handlers:
        signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        restore_handlers()
