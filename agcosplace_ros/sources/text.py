"""Size-limited text input and locale-tolerant number parsing."""

import math
import re
import unicodedata
from pathlib import Path

from agcosplace_ros.core.errors import InputError

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")


def check_size(path: Path, max_mb: int) -> None:
    if not path.is_file():
        raise InputError(f"{path}: is not a file. Check the path.")
    if path.stat().st_size > max_mb * 10**6:
        raise InputError(
            f"{path}: is over the limit of {max_mb} MB. Check that it is the right file."
        )


def read_text(path: Path, max_mb: int) -> str:
    check_size(path, max_mb)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text[:100]:
        raise InputError(f"{path}: is not UTF-8 text. Save it again as UTF-8.")
    return text


def parse_number(text: str) -> float | None:
    """Parse a finite number with a decimal point or comma. Return None for any other text."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None
