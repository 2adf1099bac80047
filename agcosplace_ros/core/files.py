"""Staged, atomic writes: an interruption or a full disk leaves the earlier output whole."""

import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agcosplace_ros.core.errors import InputError

AT_FDCWD, RENAME_EXCHANGE = -100, 2


def check_output_file(path: Path, overwrite: bool) -> None:
    """Raise `InputError` unless `path` can be written. Call it before any long computation."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path}: not a file in an existing directory. Choose another path.")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise InputError(f"{path}: already exists. Add --overwrite, or choose another name.")


def check_inputs_untouched(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise `InputError` if replacing one of `outputs` would delete one of `inputs`."""
    resolved_outputs = {output.resolve(): output for output in outputs}
    for path in inputs:
        resolved = path.resolve()
        for ancestor in resolved, *resolved.parents:
            if ancestor in resolved_outputs:
                raise InputError(
                    f"{resolved_outputs[ancestor]}: writing it would overwrite the input {path}. "
                    "Choose another output path."
                )


def write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():
        # A pipe or a device, such as /dev/stdout, must be written to and not replaced.
        path.write_bytes(data)
        return
    with stage_output(path) as staged:
        staged.write_bytes(data)


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file or directory created there replaces `path` on success."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
        staged = Path(directory, path.name)
        yield staged
        replace_atomically(staged, path)


def replace_atomically(staged: Path, path: Path) -> None:
    """Flush the file or directory `staged` to disk and move it to `path`, on one file system."""
    for member in [*staged.rglob("*"), staged]:
        _flush_to_disk(member)
    if not path.is_dir():
        staged.replace(path)
    elif _exchange_paths(staged, path):
        shutil.rmtree(staged)
    else:
        # Memory cards and network drives cannot exchange two directories in one step.
        previous = path.rename(path.with_name(f"{path.name}.previous-{os.getpid()}"))
        staged.rename(path)
        shutil.rmtree(previous)
    _flush_to_disk(path.parent)


def _exchange_paths(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
