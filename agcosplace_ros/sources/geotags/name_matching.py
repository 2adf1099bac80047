"""Resolution of the names in a table or a KML file to photo files."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from agcosplace_ros.sources.photos.reader import is_photo


def _split_path(name: str) -> list[str]:
    return re.split(r"[/\\]+", unicodedata.normalize("NFC", name).casefold())


def _strip_extension(name: str) -> str:
    return name.rpartition(".")[0] if is_photo(Path(name)) or name.endswith(".dng") else name


class NameIndex:
    """Lookup that ignores letter case, path separator, extension and moved parent directories."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_stem: dict[str, list[Path]] = {}
        for file in files:
            self._by_stem.setdefault(_strip_extension(_split_path(file.name)[-1]), []).append(file)

    def find_files(self, names: Sequence[str]) -> list[Path]:
        """Return the best matches of the first name that has any. More than one is ambiguous."""
        for name in names:
            parts = _split_path(name)
            if files := self._by_stem.get(_strip_extension(parts[-1])):
                scores = [_score_path_match(parts, _split_path(str(file))) for file in files]
                best = max(scores)
                return [file for file, score in zip(files, scores, strict=True) if score == best]
        return []

    def is_mentioned(self, text: str) -> bool:
        cells = re.split(r"[,;|\t\r\n\"]", text)
        return any(self.find_files([cell.strip(" '"), *cell.split()]) for cell in cells if cell)


def _score_path_match(parts: list[str], other: list[str]) -> tuple[int, bool]:
    """Return the count of equal trailing directories, and whether the file names are equal."""
    directory_matches = [a == b for a, b in zip(parts[-2::-1], other[-2::-1], strict=False)]
    return [*directory_matches, False].index(False), parts[-1] == other[-1]
