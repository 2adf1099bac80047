"""A map is built next to its destination and moved there atomically. A stopped build resumes."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import replace_atomically
from agcosplace_ros.maps.manifest import MANIFEST_FILE
from agcosplace_ros.maps.storage.format_1 import BLOCKS_FILE, INDEX_FILE, VIEWS_FILE

WORK_FILE = "work.sqlite"
MAP_PATTERNS = (MANIFEST_FILE, "shard_*_*.sqlite", BLOCKS_FILE, INDEX_FILE, VIEWS_FILE)
MODEL_PATTERNS = (
    *("aerial*.onnx", "aerial.safetensors", "aerial-added.safetensors"),
    *("model-*.onnx", "model.safetensors"),
)


class UnusableSourceError(InputError):
    """Repeating the build cannot succeed, so its work is not kept."""


def check_destination(output: Path, overwrite: bool) -> None:
    contents = sorted(output.iterdir()) if output.is_dir() else [output] * output.exists()
    patterns: tuple[str, ...] = MAP_PATTERNS if output.is_dir() else ()
    # Model files with no map file beside them are the user's trained weights.
    if any(path.match(pattern) for path in contents for pattern in patterns):
        patterns += MODEL_PATTERNS
    if foreign := [path for path in contents if not any(map(path.match, patterns))]:
        raise InputError(
            f"{output}: is not just a map (there is {foreign[0].name}), so it will not be "
            "replaced. Move that file, or choose another directory."
        )
    if contents and not overwrite:
        raise InputError(
            f"{output}: a map is already there. Extend it with `agcosplace map add`, replace it "
            "with --overwrite, or choose another -o."
        )


@contextmanager
def stage_map(output: Path, fingerprint: str, overwrite: bool) -> Iterator[Path]:
    """Yield a work directory, whose empty `map` subdirectory replaces `output` on success.

    Its `WORK_FILE` survives a failure, and is resumed by a build with the same `fingerprint`.
    The work of other fingerprints is deleted only by a success, so a mistyped option loses none.
    """
    output = output.resolve()
    staging_directory = output.with_name(f".{output.name}.building")
    staging_directory.mkdir(parents=True, exist_ok=True)
    with (staging_directory / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"{output}: another build is writing it. Wait for that.") from error
        work = staging_directory / fingerprint
        shutil.rmtree(work / "map", ignore_errors=True)
        (work / "map").mkdir(parents=True)
        try:
            yield work
            check_destination(output, overwrite)
        except (InputError, OSError) as error:
            is_resumable = (work / WORK_FILE).exists() and type(error) is not UnusableSourceError
            shutil.rmtree(work / "map" if is_resumable else work)
            if not any(path.is_dir() for path in staging_directory.iterdir()):
                shutil.rmtree(staging_directory)
            raise
        replace_atomically(work / "map", output)
        shutil.rmtree(staging_directory)


def link_or_copy(source: Path, target: Path) -> None:
    """A map's files are never modified, so two versions of it can share them."""
    try:
        target.hardlink_to(source)
    except OSError:  # Memory cards have no hard links.
        shutil.copyfile(source, target)
