"""The messages in a rosbag2 database that SQLite can no longer reach.

A table is a B-tree whose interior pages can lie after its leaves, so truncation can orphan intact
leaves. SQLite's own recovery needs its shell or the sqlite_dbpage table, and Python's sqlite3
module has neither. The layout follows sqlite.org's file format.
"""

import mmap
import struct
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

_TABLE_LEAF = 13
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, 8: 0, 9: 0}


def salvage_rows(
    path: Path, page_bytes: int, last_id: int, selected_topic_ids: Container[int]
) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield (id, topic id, time, data) after `last_id`. Data is empty for unselected topics."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start in range(page_bytes, len(data) - page_bytes + 1, page_bytes):
            if data[start] != _TABLE_LEAF:
                continue
            page = data[start : start + page_bytes]
            with suppress(IndexError, struct.error):
                (cell_count,) = struct.unpack_from(">H", page, 3)
                for offset in struct.unpack_from(f">{cell_count}H", page, 8):
                    row = _read_message_row(data, page, offset, selected_topic_ids)
                    if row and row[0] > last_id:
                        last_id = row[0]
                        yield row


def _read_varint(page: bytes, offset: int) -> tuple[int, int]:
    """Return the value and the offset after it."""
    value = 0
    for index in range(offset, offset + 8):
        value = value << 7 | page[index] & 0x7F
        if page[index] < 0x80:
            return value, index + 1
    return value << 8 | page[offset + 8], offset + 9


def _read_message_row(
    data: mmap.mmap, page: bytes, offset: int, selected_topic_ids: Container[int]
) -> tuple[int, int, int, bytes] | None:
    """Return None for a row of another table."""
    size, offset = _read_varint(page, offset)
    row_id, start = _read_varint(page, offset)
    header_bytes, offset = _read_varint(page, start)
    serial_types = []
    while offset < start + header_bytes:
        serial_type, offset = _read_varint(page, offset)
        serial_types.append(serial_type)
    is_message = len(serial_types) == 4 and serial_types[3] >= 12 and serial_types[3] % 2 == 0
    if not is_message or not {*serial_types[1:3]} <= _INTEGER_BYTES.keys():
        return None
    integers = []
    for serial_type in serial_types[1:3]:
        end = offset + _INTEGER_BYTES[serial_type]
        # Serial types 8 and 9 are the constants 0 and 1.
        integers.append(
            int.from_bytes(page[offset:end], "big") if end > offset else serial_type - 8
        )
        offset = end
    payload = (
        _read_payload(data, page, start, size)[offset - start :]
        if integers[0] in selected_topic_ids
        else b""
    )
    return row_id, integers[0], integers[1], payload


def _read_payload(data: mmap.mmap, page: bytes, start: int, size: int) -> bytes:
    """Return a cell's payload, following its chain of overflow pages."""
    page_bytes = len(page)
    max_local_bytes, min_local_bytes = page_bytes - 35, (page_bytes - 12) * 32 // 255 - 23
    if size <= max_local_bytes:
        return page[start : start + size]
    local_bytes = min_local_bytes + (size - min_local_bytes) % (page_bytes - 4)
    end = start + (local_bytes if local_bytes <= max_local_bytes else min_local_bytes)
    payload, (page_number,) = bytearray(page[start:end]), struct.unpack_from(">I", page, end)
    while len(payload) < size:
        if size > len(data) or not 0 < page_number * page_bytes <= len(data):
            raise IndexError
        offset = (page_number - 1) * page_bytes
        payload += data[offset + 4 : offset + page_bytes]
        (page_number,) = struct.unpack_from(">I", data, offset)
    return bytes(payload[:size])
