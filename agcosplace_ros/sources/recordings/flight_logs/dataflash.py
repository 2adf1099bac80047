"""ArduPilot's onboard log (.bin)."""

import io
import math
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from pymavlink.DFReader import DFFormat, DFReader_binary

from agcosplace_ros.sources.recordings.flight_logs.log import (
    FlightLog,
    Rows,
    convert_euler_angles,
    make_empty_rows,
)

MESSAGE_TYPES = {"GPS", "GPA", "ATT", "IMU", "POS", "MNT", "CAM"}
GPS_3D_FIX = 3


class _CheckedFormats(dict[int, DFFormat]):
    """pymavlink's indexer never advances past a record whose format states a length of zero."""

    def __setitem__(self, key: int, record_format: DFFormat) -> None:
        if not record_format.len:
            raise ValueError(f"the format {record_format.name} has no length")
        super().__setitem__(key, record_format)


class _Reader(DFReader_binary):
    formats: dict[int, DFFormat]

    def init_arrays_fast(self, progress_callback: None = None) -> None:
        """Index in Python: the C indexer's messages about corrupt bytes cannot be captured."""
        self.formats = _CheckedFormats(self.formats)
        try:
            self.init_arrays()
        except Exception as error:  # pymavlink raises the base class for a corrupt format.
            self.close()
            raise ValueError(error) from error

    def init_clock(self) -> None:
        """Skip the search for UTC, which reads all of a log that has no GPS."""


def read_dataflash_log(path: Path) -> FlightLog:
    rows, printed = make_empty_rows(), io.StringIO()
    # pymavlink prints a line for each corrupt byte.
    with (
        redirect_stderr(printed),
        redirect_stdout(printed),
        closing(_Reader(str(path))) as reader,
    ):
        while (message := reader.recv_match(type=MESSAGE_TYPES)) is not None:
            fields = message.to_dict()
            # The second GPS may be this package's own output.
            if "TimeUS" in fields and fields.get("I", 0) == 0:
                _add_message(rows, message.get_type(), fields["TimeUS"] / 1e6, fields)
    warnings = [f"{path.name} has corrupt records, which are skipped."] * bool(printed.tell())
    return FlightLog.from_tables(rows, warnings)


def _add_message(rows: Rows, message_type: str, time_s: float, fields: dict[str, Any]) -> None:
    if message_type == "GPS":
        has_fix = fields["Status"] >= GPS_3D_FIX
        position = (fields[key] if has_fix else math.nan for key in ("Lat", "Lng", "Alt"))
        rows["gps"].append((time_s, *position, math.nan))
    elif message_type == "GPA" and rows["gps"] and fields.get("HAcc"):
        rows["gps"][-1] = (*rows["gps"][-1][:4], fields["HAcc"])
    elif message_type == "ATT":
        rows["attitude"].append((time_s, *_read_quaternion(fields, "Yaw")))
    elif message_type == "IMU":
        keys = "GyrX", "GyrY", "GyrZ", "AccX", "AccY", "AccZ"
        rows["imu"].append((time_s, *(fields[key] for key in keys)))
    elif message_type == "POS":
        rows["height"].append((time_s, fields.get("RelHomeAlt", fields.get("RelAlt", math.nan))))
    elif message_type == "MNT":
        rows["gimbal"].append((time_s, *_read_quaternion(fields, "YawE"), 0))
    elif message_type == "CAM":
        rows["trigger"].append((time_s,))


def _read_quaternion(fields: dict[str, Any], yaw_key: str) -> tuple[float, ...]:
    return convert_euler_angles(*(math.radians(fields[key]) for key in ("Roll", "Pitch", yaw_key)))
