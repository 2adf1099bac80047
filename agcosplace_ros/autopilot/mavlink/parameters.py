"""Reading the autopilot's parameters and comparing them with requirements. None is ever set."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.mavlink.telemetry import Message, Telemetry

RETRY_PERIOD_S = 1.0
ATTEMPT_COUNT = 4
"""An autopilot does not answer for a parameter that it lacks, and a radio link loses packets."""
REFRESH_PERIOD_S = 10.0
"""While disarmed, so that a correction from the ground station is noticed."""


@dataclass(frozen=True)
class Requirement:
    name: str
    value: float
    """The value to set."""
    purpose: str
    accepts: Callable[[float], bool] | None = None
    """Whether another value is correct too."""
    cleared_bits: int = 0
    """For a bit mask of which only these bits matter, and must be zero."""

    def get_correction(self, value: float | None) -> float:
        """Return the value to set in place of `value`, keeping the other bits of a mask."""
        return int(value) & ~self.cleared_bits if self.cleared_bits and value else self.value

    def is_met(self, value: float) -> bool:
        return value == self.get_correction(value) or bool(self.accepts and self.accepts(value))


class ParameterReader:
    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self.values: dict[str, float] = {}
        self._attempts: Counter[str] = Counter()
        self._requested_s = self._refreshed_s = -math.inf
        self._session = telemetry.session

    def receive_message(self, message: Message, is_bytewise: bool) -> None:
        """PX4 (`is_bytewise`) copies an integer's bytes into the float field; ArduPilot casts."""
        if message.get_type() == "PARAM_VALUE" and message.param_id in self._attempts:
            value = message.param_value
            if is_bytewise and message.param_type == mavlink.MAV_PARAM_TYPE_INT32:
                (value,) = struct.unpack("<i", struct.pack("<f", value))
            if math.isfinite(value):
                self.values[message.param_id] = value

    def make_requests(self, requirements: Sequence[Requirement], now_s: float) -> list[Message]:
        telemetry = self._telemetry
        if self._session != telemetry.session:
            self.values, self._attempts, self._session = {}, Counter(), telemetry.session
        if now_s - self._requested_s < RETRY_PERIOD_S or not requirements:
            return []
        self._requested_s = now_s
        names = [each.name for each in requirements if self._is_pending(each.name)]
        if names:
            self._refreshed_s = now_s
        elif telemetry.is_disarmed(now_s) and now_s - self._refreshed_s >= REFRESH_PERIOD_S:
            names, self._refreshed_s = [each.name for each in requirements], now_s
        self._attempts.update(names)
        return [
            mavlink.MAVLink_param_request_read_message(
                telemetry.system_id, telemetry.component_id, name.encode(), -1
            )
            for name in names
        ]

    def is_complete(self, requirements: Sequence[Requirement]) -> bool:
        return bool(requirements) and not any(self._is_pending(each.name) for each in requirements)

    def list_unmet(self, requirements: Sequence[Requirement]) -> list[Requirement]:
        """Return the requirements whose parameter is wrong, or absent from the firmware."""
        return [
            each
            for each in requirements
            if not self._is_pending(each.name)
            and (each.name not in self.values or not each.is_met(self.values[each.name]))
        ]

    def _is_pending(self, name: str) -> bool:
        return name not in self.values and self._attempts[name] < ATTEMPT_COUNT
