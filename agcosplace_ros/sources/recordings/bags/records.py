"""The messages of one bag file, in the order written, up to the point where it is truncated.

rosbags needs a file's index, which is missing after a power loss, and sorts by time, which would
interleave the loops of a looped recording. So the containers are read sequentially here.
"""

import bz2
import io
import sqlite3
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import lz4.frame
from mcap import records as mcap_records
from mcap.exceptions import McapError
from mcap.stream_reader import StreamReader
from rosbags.rosbag1 import ReaderError
from rosbags.rosbag1.reader import Header, RecordType

from agcosplace_ros.sources.recordings.bags.sqlite_salvage import salvage_rows

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_CHUNK_BYTES = 1 << 30
"""Bounds the memory that a corrupt chunk can take. Recorders write chunks of about 1 MB."""
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_MCAP_MAGIC, _ROS1_MAGIC = b"\x89MCAP0\r\n", b"#ROSBAG V2.0\n"
_ZERO_FILLED_MCAP_PREFIX = bytes(9)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "lz4": lz4.frame.LZ4FrameDecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_PARSE_ERRORS = (
    *(EOFError, KeyError, ValueError, struct.error),
    *(McapError, ReaderError, sqlite3.Error),
)


class Topic(NamedTuple):
    name: str
    type: str
    """In ROS 2 notation: sensor_msgs/msg/Image."""
    encoding: str
    """The serialization format. Only cdr and ros1 can be decoded."""


class Record(NamedTuple):
    topic: Topic
    logged_ns: int
    data: bytes
    """Empty unless the topic is selected."""


def decompress_data(data: bytes, compression: str) -> bytes:
    """Decompress `data`, which may be truncated. Raises `ValueError` if it is corrupt."""
    if compression in ("", "none"):
        return data
    try:
        return bytes(_DECOMPRESSORS[compression]().decompress(data, MAX_CHUNK_BYTES))
    except (KeyError, OSError, RuntimeError, zstd.ZstdError) as error:
        raise ValueError(f"not {compression} data") from error


class _BoundedStream:
    """Raises `EOFError` past the end, so a corrupt length never allocates more than the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.remaining_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)

    def _consume_bytes(self, size: int) -> int:
        if not 0 <= size <= self.remaining_bytes:
            raise EOFError
        self.remaining_bytes -= size
        return size

    def read(self, size: int) -> bytes:
        return self._file.read(self._consume_bytes(size))

    def skip_bytes(self, size: int) -> bytes:
        self._file.seek(self._consume_bytes(size), io.SEEK_CUR)
        return b""

    def unpack_fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(struct.calcsize(layout)))


class _McapStream(_BoundedStream):
    """Allows short reads, so that `StreamReader` also yields a truncated last chunk."""

    is_truncated = False

    def read(self, size: int) -> bytes:
        self.is_truncated |= size > self.remaining_bytes
        data = super().read(min(size, self.remaining_bytes))
        if data == _ZERO_FILLED_MCAP_PREFIX:
            raise EOFError  # The file system allocated this space, but it was never written.
        # On an empty read `StreamReader` would raise before it yields the chunk.
        return data or b"\0"


class BagFileScan:
    """One pass over a file. Afterwards, `is_complete` says whether all of it could be read."""

    def __init__(self, path: Path, is_selected: Callable[[Topic], bool]) -> None:
        self.path = path
        self.is_complete = True
        self._is_selected = is_selected
        self._topics: dict[int, Topic] = {}
        self._schema_names: dict[int, str] = {}
        self._has_footer = False

    def __iter__(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            magic = file.read(16)
            if magic.startswith(_MCAP_MAGIC):
                yield from self._stop_at_error(self._read_mcap(_McapStream(file)))
            elif magic.startswith(_ROS1_MAGIC):
                stream = _BoundedStream(file)
                stream.skip_bytes(len(_ROS1_MAGIC))
                yield from self._stop_at_error(self._read_ros1(stream))
            elif magic.startswith(b"SQLite format 3"):
                yield from self._stop_at_error(self._read_sqlite(_BoundedStream(file)))
        self.is_complete &= self._has_footer

    def _stop_at_error(self, records: Iterator[Record]) -> Iterator[Record]:
        """Also wraps each chunk, so that a corrupt chunk loses only its own messages."""
        try:
            yield from records
        except _PARSE_ERRORS:
            self.is_complete = False

    def _read_mcap(self, stream: Any, in_chunk: bool = False) -> Iterator[Record]:
        for record in StreamReader(stream, skip_magic=in_chunk, emit_chunks=True).records:
            if isinstance(record, mcap_records.Message) and not stream.is_truncated:
                topic = self._topics[record.channel_id]
                yield Record(
                    topic, record.log_time, record.data if self._is_selected(topic) else b""
                )
            elif isinstance(record, mcap_records.Chunk) and not in_chunk:
                yield from self._stop_at_error(self._read_mcap_chunk(record))
            elif isinstance(record, mcap_records.Schema):
                self._schema_names[record.id] = record.name
            elif isinstance(record, mcap_records.Channel):
                message_type = self._schema_names.get(record.schema_id, "")
                topic = _make_topic(record.topic, message_type, record.message_encoding)
                self._topics[record.id] = topic
            elif isinstance(record, mcap_records.Footer):
                self._has_footer = True
                return
            if in_chunk and not stream.remaining_bytes and not stream.is_truncated:
                return

    def _read_mcap_chunk(self, chunk: mcap_records.Chunk) -> Iterator[Record]:
        if data := decompress_data(chunk.data, chunk.compression):
            yield from self._read_mcap(_McapStream(io.BytesIO(data)), in_chunk=True)

    def _read_ros1(self, stream: Any, in_chunk: bool = False) -> Iterator[Record]:
        while stream.remaining_bytes:
            header = Header.read(stream)
            record_type = header.get_uint8("op")
            if record_type == RecordType.CONNECTION:
                message_type = Header.read(stream).get_string("type")
                topic = _make_topic(header.get_string("topic"), message_type, "ros1")
                self._topics[header.get_uint32("conn")] = topic
                continue
            (size,) = stream.unpack_fields("<I")
            if record_type == RecordType.MSGDATA:
                topic = self._topics[header.get_uint32("conn")]
                read = stream.read if self._is_selected(topic) else stream.skip_bytes
                yield Record(topic, header.get_time("time"), read(size))
            elif record_type == RecordType.CHUNK and not in_chunk:
                # The records of an uncompressed chunk are read by this same loop.
                if (compression := header.get_string("compression")) != "none":
                    # `size` stays zero until the recorder ends the chunk.
                    data = stream.read(min(size or stream.remaining_bytes, stream.remaining_bytes))
                    yield from self._stop_at_error(self._read_ros1_chunk(data, compression))
            else:
                self._has_footer |= record_type == RecordType.CHUNK_INFO
                stream.skip_bytes(size)

    def _read_ros1_chunk(self, data: bytes, compression: str) -> Iterator[Record]:
        stream = _BoundedStream(io.BytesIO(decompress_data(data, compression)))
        yield from self._read_ros1(stream, in_chunk=True)

    def _read_sqlite(self, stream: _BoundedStream) -> Iterator[Record]:
        file_bytes = stream.remaining_bytes
        page_bytes, page_count = stream.unpack_fields(">16xH10xI")
        page_bytes = 65536 if page_bytes == 1 else page_bytes
        self._has_footer = file_bytes >= page_bytes * page_count
        # An immutable database needs no write permission, but its write-ahead log is ignored.
        mode = "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
        uri = f"{self.path.absolute().as_uri()}?{mode}"
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
            # Without this, SQLite refuses a file that is shorter than its header says.
            database.execute("PRAGMA writable_schema = ON")
            rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
            self._topics = {key: _make_topic(*map(str, rest)) for key, *rest in rows}
            keys = [key for key, topic in self._topics.items() if self._is_selected(topic)]
            query = (
                "SELECT id, topic_id, CAST(timestamp AS INTEGER), CASE WHEN topic_id IN "
                f"({','.join('?' * len(keys))}) THEN CAST(data AS BLOB) END "
                "FROM messages ORDER BY id"
            )
            last_id = 0
            try:
                for row_id, key, logged_ns, data in database.execute(query, keys):
                    last_id = row_id
                    yield Record(self._topics[key], logged_ns or 0, data or b"")
            except sqlite3.DatabaseError:
                self.is_complete = False
                for _, key, logged_ns, data in salvage_rows(self.path, page_bytes, last_id, keys):
                    yield Record(self._topics[key], logged_ns, data)


def _make_topic(name: str, message_type: str, encoding: str) -> Topic:
    parts = message_type.split("/")
    return Topic(name, "/msg/".join(parts) if len(parts) == 2 else message_type, encoding)
