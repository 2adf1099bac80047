"""Named groups of arrays in one SQLite file, read on demand and verified by a checksum."""

import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from agcosplace_ros.core.errors import InputError, make_damaged_file_error
from agcosplace_ros.core.geo import Array

PAGE_BYTES = 1024
"""Blocks are 8 to 20 kB, so larger pages would waste a tenth of the file."""
PAGE_CACHE_KB = 128
"""Decoded blocks are cached by their readers, and a region keeps many files open."""

Block = dict[str, Array]
BlockReader = Callable[[str], Block | None]


def serialize_block(arrays: Mapping[str, Any]) -> bytes:
    # Safetensors copies an array's buffer and ignores its strides.
    return safetensors.numpy.save({name: np.array(a, order="C") for name, a in arrays.items()})


def compute_block_checksum(key: str, data: bytes) -> int:
    """The checksum covers `key`, so that one block is never read in place of another."""
    return zlib.crc32(data, zlib.crc32(key.encode()))


class BlockStore:
    """Thread-safe. Each write is one transaction, so a kill or a full disk never leaves half."""

    def __init__(self, path: Path, writable: bool = False) -> None:
        self.path, self._writable = path, writable
        self._lock = threading.Lock()
        uri = path.resolve().as_uri() + ("" if writable else "?mode=ro&immutable=1")
        with self._lock_database():
            self._database = sqlite3.connect(uri, uri=True, check_same_thread=False)
            self._database.execute("PRAGMA trusted_schema = OFF")
            self._database.execute(f"PRAGMA cache_size = -{PAGE_CACHE_KB}")
            if writable:
                self._database.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                self._database.execute(
                    "CREATE TABLE IF NOT EXISTS blocks (key TEXT PRIMARY KEY, crc, data)"
                )

    def __del__(self) -> None:
        if hasattr(self, "_database"):
            self.close()

    def close(self) -> None:
        self._database.close()

    def read_bytes(self, key: str) -> bytes | None:
        """Return the verified, serialized block."""
        # A B-tree search misled by a corrupt key ends next to it: verify both neighbours.
        for condition in ">= ? ORDER BY key", "< ? ORDER BY key DESC":
            query = f"SELECT key, crc, data FROM blocks WHERE key {condition} LIMIT 1"
            for row_key, checksum, data in self._fetch_rows(query, key):
                is_well_typed = (type(row_key), type(data)) == (str, bytes)
                if not is_well_typed or checksum != compute_block_checksum(row_key, data):
                    raise make_damaged_file_error(self.path)
                if row_key == key:
                    return data
        return None

    def get(self, key: str) -> Block | None:
        data = self.read_bytes(key)
        try:
            return None if data is None else safetensors.numpy.load(data)
        except safetensors.SafetensorError as error:
            raise make_damaged_file_error(self.path) from error

    def __getitem__(self, key: str) -> Block:
        block = self.get(key)
        if block is None:
            raise make_damaged_file_error(self.path)
        return block

    def __contains__(self, key: str) -> bool:
        return bool(self._fetch_rows("SELECT 1 FROM blocks WHERE key = ?", key))

    def list_keys(self) -> list[str]:
        return [key for (key,) in self._fetch_rows("SELECT key FROM blocks ORDER BY key")]

    def write_bytes(self, records: Iterable[tuple[str, bytes]]) -> None:
        """Store (key, serialized block) pairs. `records` must not read this store."""
        rows = ((key, compute_block_checksum(key, data), data) for key, data in records)
        with self._lock_database(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?)", rows)

    def write_blocks(self, blocks: Mapping[str, Mapping[str, Any]]) -> None:
        self.write_bytes([(key, serialize_block(block)) for key, block in blocks.items()])

    def get_or_compute(self, key: str, compute: Callable[[], Mapping[str, Any]]) -> Block:
        """Call `compute` only if an earlier, interrupted run has not stored `key`."""
        if key not in self:
            self.write_blocks({key: compute()})
        return self[key]

    def _fetch_rows(self, statement: str, *values: Any) -> list[Any]:
        with self._lock_database():
            return self._database.execute(statement, values).fetchall()

    @contextmanager
    def _lock_database(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, UnicodeDecodeError) as error:
            # A write past a quota or a file size limit is an I/O error to SQLite.
            if self._writable and isinstance(error, sqlite3.OperationalError):
                raise InputError(
                    f"{self.path}: cannot be written; the disk is probably full ({error}). Free "
                    "some space and repeat the command, which resumes."
                ) from error
            raise make_damaged_file_error(self.path) from error
