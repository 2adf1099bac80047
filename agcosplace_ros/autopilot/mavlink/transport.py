"""Bytes to and from the autopilot: serial, UDP or TCP, and nothing else.

pymavlink's own `mavlink_connection` is not used: given a file's name it opens a log or runs a
program, and its connections block and print when the other end goes away.
"""

import contextlib
import fcntl
import os
import re
import select
import socket
import struct
import termios
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import serial

from agcosplace_ros.core.errors import InputError

DEFAULT_BAUD = 115_200
CONNECT_TIMEOUT_S = 1.0
READ_BYTES = 65_535
MAX_QUEUED_BYTES = 768
"""Most of a second of output. A burst of requests at 57,600 baud leaves less after one cycle."""
DRAIN_TIMEOUT_S = 0.3
"""Long enough to send `MAX_QUEUED_BYTES` at 57,600 baud."""

_NETWORK = re.compile(r"(udpin|udpout|udp|tcp):(?://)?([\w.-]+):(\d{1,5})", re.IGNORECASE)
_SERIAL = re.compile(r"(?:serial:(?://)?(?=/)|(?=/dev/))(.+?)(?:[:,] ?(\d{3,7}))?", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    scheme: str
    location: str
    """A host or a device."""
    number: int
    """A port or a baud rate."""


def parse_url(url: str) -> Address:
    if (found := _NETWORK.fullmatch(url.strip())) and 0 < int(found[3]) < 65_536:
        scheme = found[1].lower()
        # A bare `udp:` listens, as it does in pymavlink and MAVProxy.
        return Address("udpin" if scheme == "udp" else scheme, found[2], int(found[3]))
    if found := _SERIAL.fullmatch(url.strip()):
        device = Path(found[1])
        if device.is_char_device() or not device.exists():
            return Address("serial", found[1], int(found[2] or DEFAULT_BAUD))
    raise InputError(
        f"autopilot.url: {url!r} is not a serial port, UDP or TCP address. Write "
        "serial:/dev/ttyTHS1:921600, udpin:HOST:PORT, udpout:HOST:PORT or tcp:HOST:PORT."
    )


class Transport:
    """An open connection. Any failure is an `OSError`, after which it must be opened again."""

    def __init__(self, address: Address) -> None:
        self._scheme, self._is_udp = address.scheme, address.scheme.startswith("udp")
        self._peer: Any = None
        self._port: Any
        if address.scheme == "serial":
            self._port = serial.Serial(address.location, address.number, exclusive=True)
        elif address.scheme == "tcp":
            self._port = socket.create_connection(
                (address.location, address.number), CONNECT_TIMEOUT_S
            )
            self._port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            self._open_udp((socket.gethostbyname(address.location), address.number))
        os.set_blocking(self._port.fileno(), False)

    def read(self, timeout_s: float) -> tuple[bytes, Any]:
        """Return the bytes, and their sender's address on UDP."""
        if select.select([self._port], [], [], timeout_s)[0]:
            with contextlib.suppress(BlockingIOError):
                if self._is_udp:
                    return self._port.recvfrom(READ_BYTES)
                if not (data := os.read(self._port.fileno(), READ_BYTES)):
                    raise ConnectionError("closed by the other end")
                return data, None
        return b"", None

    def select_peer(self, sender: Any) -> None:
        """A listening port may hear ground stations too; only the autopilot gets our messages."""
        if self._scheme == "udpin":
            self._peer = sender

    def write(self, data: bytes) -> None:
        if not self._is_udp:
            os.write(self._port.fileno(), data)
        elif self._peer:
            self._port.sendto(data, self._peer)

    def check_output_queue(self) -> None:
        """A backlog is an error: queued positions would arrive late and be taken as current."""
        if self._count_queued_bytes() > MAX_QUEUED_BYTES:
            raise TimeoutError("the other end has stopped reading")

    def drain_output(self) -> None:
        deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while self._count_queued_bytes() and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def close(self) -> None:
        """Discard whatever is still queued."""
        # An unplugged serial port raises termios.error here.
        with contextlib.suppress(OSError, termios.error):
            if self._scheme == "serial":
                self._port.reset_output_buffer()
            elif self._count_queued_bytes():
                self._port.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._port.close()

    def _count_queued_bytes(self) -> int:
        if self._is_udp:
            return 0
        reply = fcntl.ioctl(self._port.fileno(), termios.TIOCOUTQ, bytes(4))
        return struct.unpack("i", reply)[0]

    def _open_udp(self, address: tuple[str, int]) -> None:
        self._port = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        if self._scheme == "udpout":
            self._peer = address
            return
        try:
            self._port.bind(address)
        except OSError:
            self._port.close()
            raise
