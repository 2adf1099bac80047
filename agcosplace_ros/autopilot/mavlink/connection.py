"""MAVLink messages over a transport: signing, and one vehicle on a UDP port."""

import hashlib
import math
import re
import time
from pathlib import Path
from typing import Any

from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.mavlink.telemetry import (
    HEARTBEAT_TIMEOUT_S,
    Message,
    is_autopilot_heartbeat,
)
from agcosplace_ros.autopilot.mavlink.transport import Address, Transport
from agcosplace_ros.core.errors import InputError

COMPONENT_ID = mavlink.MAV_COMP_ID_VISUAL_INERTIAL_ODOMETRY
SIGNING_EPOCH_UNIX_S = 1_420_070_400
KEY_BYTES = 32
MAX_KEY_FILE_BYTES = 1024


def read_signing_key(file_name: str) -> bytes | None:
    """Read 64 hexadecimal digits, 32 binary bytes, or a passphrase as ground stations take it."""
    if not file_name:
        return None
    path = Path(file_name).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check autopilot.signing_key_file.") from error
    text = data.decode("utf-8-sig", "replace").strip()
    if re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    if text and text.isprintable() and "\ufffd" not in text and len(data) <= MAX_KEY_FILE_BYTES:
        return hashlib.sha256(text.encode()).digest()
    if len(data) == KEY_BYTES:
        return data
    raise InputError(
        f"{path}: not a signing key. Give one line of UTF-8: the passphrase, or 64 hex digits."
    )


class Connection:
    """Any failure is an `OSError`, after which the connection must be opened again."""

    def __init__(self, address: Address, system_id: int, signing_key: bytes | None) -> None:
        self.transport = Transport(address)
        self._system_id, self._signing_key = system_id, signing_key
        self._codec, self._other_codec = self._make_codec(), self._make_codec()
        self._vehicle: Any = None
        self._vehicle_s = self._conflict_s = self._unsigned_s = -math.inf
        self._conflict = ""

    def read_messages(self, timeout_s: float, now_s: float) -> list[Message]:
        """While the vehicle is alive, datagrams from any other address are dropped."""
        data, sender = self.transport.read(timeout_s)
        if not data:
            return []
        is_other = sender != self._vehicle and now_s - self._vehicle_s <= HEARTBEAT_TIMEOUT_S
        codec = self._other_codec if is_other else self._codec
        messages = codec.parse_buffer(data) or []
        if any(m.get_type() == "BAD_DATA" and "signature" in m.reason for m in messages):
            self._unsigned_s = now_s
        if any(
            is_autopilot_heartbeat(m) and m.get_srcSystem() == self._system_id for m in messages
        ):
            if is_other:
                self._conflict_s = now_s
                self._conflict = "{}:{}".format(*sender)
            else:
                self._vehicle, self._vehicle_s = sender, now_s
                self.transport.select_peer(sender)
        return [] if is_other else messages

    def send_messages(self, messages: list[Message]) -> None:
        self.transport.check_output_queue()
        if self._signing_key:
            signing = self._codec.signing
            now_10us = round((time.time() - SIGNING_EPOCH_UNIX_S) * 1e5)
            signing.timestamp = max(signing.timestamp, now_10us)
        for message in messages:
            self._codec.send(message)

    def get_warning(self, now_s: float) -> str:
        if now_s - self._conflict_s <= HEARTBEAT_TIMEOUT_S:
            return (
                f"a second vehicle at {self._conflict} also has system id {self._system_id} and "
                "is ignored; give it another id"
            )
        if now_s - self._unsigned_s <= HEARTBEAT_TIMEOUT_S < now_s - self._vehicle_s:
            return "messages are unsigned or signed with another key; check the signing key"
        return ""

    def close(self) -> None:
        self.transport.close()

    def _make_codec(self) -> mavlink.MAVLink:
        codec = mavlink.MAVLink(self.transport, self._system_id, COMPONENT_ID)
        codec.robust_parsing = True
        codec.signing.secret_key = self._signing_key
        codec.signing.sign_outgoing = self._signing_key is not None
        return codec
