"""Exceptions for invalid input. Any other exception is a bug and keeps its traceback."""

from pathlib import Path

from agcosplace_ros.core.text import escape_control_characters


class InputError(Exception):
    """Bad input. The message is one line that names the file, the cause and the remedy."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class FrameError(InputError):
    """One unusable frame: in flight and in replay it is reported and skipped."""


def make_damaged_file_error(path: Path) -> InputError:
    return InputError(f"{path}: is damaged or missing. Copy the map again, or rebuild it.")
