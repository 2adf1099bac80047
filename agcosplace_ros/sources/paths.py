"""Expansion of input paths to lists of files."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.text import escape_control_characters

BAG_SUFFIXES = (".mcap", ".db3", ".bag", ".mcap.zstd", ".db3.zstd", ".bag.active")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".avi", ".m4v")


def is_bag(path: Path) -> bool:
    return path.name.lower().endswith(BAG_SUFFIXES)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def make_natural_sort_key(path: Path) -> list[str]:
    """Return a sort key that puts 9.jpg before 10.jpg."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def list_files(path: Path) -> list[Path]:
    """Return the file `path`, or the files below that directory, excluding hidden entries."""
    if not path.exists():
        raise InputError(f"{path}: does not exist. Check the path.")
    if not path.is_dir():
        return [path]
    files, visited = [], set()
    for directory, subdirectories, names in os.walk(path, followlinks=True):
        visited.add(os.path.realpath(directory))
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not name.startswith(".") and os.path.realpath(Path(directory, name)) not in visited
        ]
        files += [Path(directory, name) for name in names if not name.startswith(".")]
    return sorted((file for file in files if file.is_file()), key=make_natural_sort_key)


def deduplicate_paths(files: Iterable[Path]) -> list[Path]:
    by_real_path: dict[Path, Path] = {}
    for file in files:
        by_real_path.setdefault(file.resolve(), file)
    return list(by_real_path.values())


def make_relative_names(files: Sequence[Path]) -> list[str]:
    """Return the printable path of each file relative to their common parent directory."""
    paths = [Path(os.path.normpath(file.absolute())) for file in files]
    root = os.path.commonpath({path.parent for path in paths}) if paths else ""
    return [escape_control_characters(path.relative_to(root).as_posix()) for path in paths]


def group_recordings(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Map each bag or video in `files` to its split files, which are numbered _0, _1, ..."""
    groups: dict[Path, list[Path]] = {}
    for file in files:
        if is_bag(file) or is_video(file):
            stem = re.sub(r"_\d{1,4}(?=\.(mcap|db3|bag))|\.active$", "", file.name)
            groups.setdefault(file.with_name(stem), []).append(file)
    count_by_directory = Counter(key.parent for key in groups)

    def get_recording_path(parts: list[Path]) -> Path:
        directory = parts[0].parent
        has_own_directory = is_bag(parts[0]) and count_by_directory[directory] == 1
        is_split = len(parts) > 1 or parts[0].name.startswith(f"{directory.resolve().name}_")
        has_metadata = (directory / "metadata.yaml").exists()
        return directory if has_own_directory and (is_split or has_metadata) else parts[0]

    return {get_recording_path(parts): parts for parts in groups.values()}
