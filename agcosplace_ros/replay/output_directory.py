"""The files of a replay's output directory, and their safe replacement."""

import re
from collections.abc import Iterable
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import check_inputs_untouched, replace_atomically
from agcosplace_ros.messages.outputs import DIAGNOSTICS_TOPIC
from agcosplace_ros.simulate.bag_writer import holds_only_bag_files

BAG_NAME = "outputs"
FILE_NAMES = (
    "truth.tum",
    "estimate.tum",
    "track.geojson",
    "fixes.csv",
    "summary.json",
    "report.html",
)
"""In the order of publication: the report is last."""


def list_earlier_outputs(directory: Path) -> list[Path]:
    """Return what an earlier replay wrote. A recording that is named `BAG_NAME` is not that."""
    paths = [directory / name for name in reversed(FILE_NAMES) if (directory / name).exists()]
    return paths + [directory / BAG_NAME] * _is_output_bag(directory / BAG_NAME)


def check_output_directory(
    directory: Path, overwrite: bool, inputs: Iterable[Path] = (), write_bag: bool = False
) -> None:
    """Raise `InputError` if results in `directory` would replace anything that they must not."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: is a file. Give a directory for the results.")
    bag, earlier = directory / BAG_NAME, list_earlier_outputs(directory)
    resolved_inputs = [path.resolve() for path in inputs]
    if any(map(directory.resolve().is_relative_to, resolved_inputs)) and earlier:
        # With no summary beside them, these are an input's own files, such as its geotag table.
        resolved_inputs += earlier * (directory / "summary.json" not in earlier)
    check_inputs_untouched(earlier + [bag] * write_bag, resolved_inputs)
    if write_bag and bag.exists() and bag not in earlier:
        raise InputError(
            f"{bag}: was not written by a replay, so it is not replaced. Choose another directory."
        )
    if earlier and not overwrite:
        raise InputError(
            f"{directory}: already holds {earlier[0].name}. "
            "Choose another directory, or pass --overwrite."
        )


def publish_outputs(staging_directory: Path, directory: Path) -> None:
    """Move the staged outputs to `directory`, and remove the earlier ones that are left over."""
    earlier = list_earlier_outputs(directory)
    for name in (BAG_NAME, *FILE_NAMES):
        staged, target = staging_directory / name, directory / name
        if staged.exists():
            replace_atomically(staged, target)
        elif target in earlier:
            target.rename(staged)


def _is_output_bag(path: Path) -> bool:
    metadata = path / "metadata.yaml"
    if path.is_symlink() or not metadata.is_file() or not holds_only_bag_files(path):
        return False
    topics = re.findall(r"\bname: *['\"]?([\w/]+)", metadata.read_text(errors="replace"))
    return bool(topics) and all(t == DIAGNOSTICS_TOPIC or t.startswith("/vpr/") for t in topics)
