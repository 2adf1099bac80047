"""Identification of model archives from their member names, without loading them."""

import zipfile
from pathlib import Path

ARCHITECTURE_KEY = "architecture"
"""The name of the architecture in a safetensors header and among an archive's extra files."""


def is_torchscript(path: Path) -> bool:
    return _has_member(path, ("/constants.pkl",))


def is_exported_program(path: Path) -> bool:
    """Return whether `path` is from `torch.export.save`, in its current or its older format."""
    return _has_member(path, ("/archive_format", "serialized_exported_program.json"))


def is_executable_model(path: Path) -> bool:
    """Return whether loading `path` would run code. Such a file is never copied into a map."""
    return is_torchscript(path) or is_exported_program(path)


def _has_member(path: Path, suffixes: tuple[str, ...]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(suffixes) for name in archive.namelist())
    except zipfile.BadZipFile:
        return False
