"""Recognition and reading of flight logs. Their libraries are imported only to read one."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.recordings.frame_source import RecordingOptions

if TYPE_CHECKING:
    from agcosplace_ros.sources.recordings.flight_logs.log import FlightLog

MAX_DURATION_S = 6 * 3600
"""Bounds the memory and time of the search for the time offset."""
_DATAFLASH_MAGIC = b"\xa3\x95"
# The three libraries raise these on corrupt files, and have no exception class of their own.
_PARSE_ERRORS = (ValueError, KeyError, IndexError, TypeError, RuntimeError, struct.error)


def is_flight_log(path: Path) -> bool:
    if path.suffix.lower() != ".bin":
        return path.suffix.lower() in (".tlog", ".ulg")
    with path.open("rb") as file:
        return file.read(2) == _DATAFLASH_MAGIC


def select_flight_log(files: Sequence[Path], options: RecordingOptions) -> RecordingOptions:
    """Return `options` with `flight_log` set to the one log in `files`, unless it is stated."""
    if options.flight_log:
        return options
    logs = [file for file in files if is_flight_log(file)]
    if len(logs) > 1:
        raise InputError(
            f"{logs[0].parent}: holds several flight logs: {', '.join(f.name for f in logs[:20])}. "
            "Choose one with --flight-log, or give --flight-log none."
        )
    return replace(options, flight_log=str(logs[0])) if logs else options


def read_flight_log(path: Path, has_gimbal: bool = False) -> "FlightLog":
    from agcosplace_ros.sources.recordings.flight_logs import dataflash, tlog, ulog

    if not path.is_file() or not is_flight_log(path):
        raise InputError(
            f"{path}: is not a flight log. Give an ArduPilot .bin or .tlog, or a PX4 .ulg."
        )
    try:
        if path.suffix.lower() == ".tlog":
            log = tlog.read_telemetry_log(path, has_gimbal)
        elif path.suffix.lower() == ".ulg":
            log = ulog.read_ulog(path)
        else:
            log = dataflash.read_dataflash_log(path)
    except _PARSE_ERRORS as error:
        raise InputError(f"{path}: is a corrupt flight log. Download it again.") from error
    if len(log.attitude) < 2:
        raise InputError(f"{path}: holds no attitude. Give the complete log of the flight.")
    if log.duration_s > MAX_DURATION_S:
        raise InputError(
            f"{path}: spans over {MAX_DURATION_S // 3600} hours, or has corrupt times. "
            "Give the log of one flight."
        )
    return log
