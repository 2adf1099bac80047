"""The interface between the feed and one firmware's way of taking a position."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from agcosplace_ros.autopilot.mavlink.parameters import Requirement
from agcosplace_ros.autopilot.mavlink.telemetry import Message
from agcosplace_ros.autopilot.pilot import Notice, Override
from agcosplace_ros.core.records import Fix
from agcosplace_ros.integrity.status import IntegrityStatus


@dataclass(frozen=True)
class Cycle:
    """The inputs of one cycle of the link."""

    now_s: float
    unix_s: float
    status: IntegrityStatus
    fix: Fix | None
    """The position that may be sent."""
    withholding_reason: str
    """Why `fix` is None."""
    camera_fault: str
    override: Override


@dataclass(frozen=True)
class Output:
    messages: list[Message]
    sending: str
    """For diagnostics: `vision`, `mirrored GPS`, or `no fix:` and the reason."""
    backup_notice: Notice | None
    """The state of vision as a backup."""
    gps_notice: Notice | None
    """A fault of GPS and what is done about it; None while there is none."""
    is_gps_excluded: bool = False


class Firmware(Protocol):
    autopilot_type: ClassVar[int]
    """The `autopilot` field of its heartbeat."""
    stream_rates_hz: ClassVar[Mapping[str, float]]

    def list_requirements(self) -> list[Requirement]:
        """Return the parameters for the reported version; none while the version is unknown."""

    def list_setup_faults(self, now_s: float) -> list[str]:
        """Return the faults other than parameters, each with its remedy."""

    def receive_message(self, message: Message, now_s: float) -> float | None:
        """Update the state. Return the barometric height above take-off, if `message` has it."""

    def is_echo(self, gps: Message) -> bool:
        """Return whether a GPS_RAW_INT holds a position that we sent."""

    def run_cycle(self, cycle: Cycle) -> Output: ...


def encode_position_e7(fix: Fix) -> tuple[int, int]:
    return round(fix.latitude * 1e7), round(fix.longitude * 1e7)


def format_disagreement(status: IntegrityStatus) -> str:
    return "" if status.disagreement_m is None else f" ({status.disagreement_m:.0f} m)"
