"""The pilot's interface: status texts out, and the override switch in."""

import math
from dataclasses import dataclass
from enum import Enum

from pymavlink.dialects.v20 import common as mavlink

from agcosplace_ros.autopilot.mavlink.telemetry import Message

INFO, NOTICE = mavlink.MAV_SEVERITY_INFO, mavlink.MAV_SEVERITY_NOTICE
WARNING, CRITICAL = mavlink.MAV_SEVERITY_WARNING, mavlink.MAV_SEVERITY_CRITICAL
TEXT_LENGTH = 50
MIN_INTERVAL_S = 2.0
"""Between two texts on one subject, unless the second is more severe: time to read the first."""
REPEAT_INTERVAL_S = 10.0
"""A ground station that connects late, or loses a packet, must still show a standing fault."""
VALID_PWM_US = (900, 2100)
SWITCH_PWM_US = (1200, 1800)
"""ArduPilot's own thresholds for a three-position switch."""


class Override(str, Enum):
    AUTOMATIC = "automatic"
    GPS = "gps"
    VISION = "vision"


def parse_override(channels: Message | None, channel: int) -> Override:
    """Low is automatic, middle GPS and high vision. No signal is automatic."""
    if channels is None or not 0 < channel <= channels.chancount:
        return Override.AUTOMATIC
    pwm_us = getattr(channels, f"chan{channel}_raw")
    if not VALID_PWM_US[0] <= pwm_us <= VALID_PWM_US[1] or pwm_us < SWITCH_PWM_US[0]:
        return Override.AUTOMATIC
    return Override.VISION if pwm_us > SWITCH_PWM_US[1] else Override.GPS


@dataclass(frozen=True)
class Notice:
    severity: int
    text: str
    detail: str = ""
    """Appended to `text`. A change of this alone is not announced."""
    repeats: bool = False

    def make_message(self) -> Message:
        text = f"VPR: {self.text}{self.detail}".encode("ascii", "replace")[:TEXT_LENGTH]
        return mavlink.MAVLink_statustext_message(self.severity, text)


class Announcer:
    """Sends each change of one subject's notice."""

    def __init__(self) -> None:
        self.announced: Notice | None = None
        self._announced_s = -math.inf

    def announce_notice(self, notice: Notice | None, now_s: float) -> list[Message]:
        if notice is None:
            return []
        previous, elapsed_s = self.announced, now_s - self._announced_s
        if previous and notice.text == previous.text:
            is_due = notice.repeats and elapsed_s >= REPEAT_INTERVAL_S
        else:
            # A lower number is more severe.
            is_due = (
                not previous or elapsed_s >= MIN_INTERVAL_S or notice.severity < previous.severity
            )
        if not is_due:
            return []
        self.announced, self._announced_s = notice, now_s
        return [notice.make_message()]
