"""The data index: a tree whose leaves give the place and first key of every data block."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hudi_flight_engine.format.hfile.blocks import (
    INNER_INDEX,
    LEAF_INDEX,
    ROOT_INDEX,
    decode_block,
)
from hudi_flight_engine.format.hfile.trailer import Trailer
from hudi_flight_engine.format.hfile.wire import Cursor, MalformedError, hadoop_int
from hudi_flight_engine.format.log_blocks import Sliceable

_MAX_LEVELS = 16
_PLACE = struct.Struct(">QI")
_SHORT_HEAD = struct.Struct(">QIB")
_LONGEST_NUMBER = 8


class IndexEntry(NamedTuple):
    offset: int
    size: int
    first_key: bytes
    """In its stored form. HBase may shorten it to any key after the previous block's last."""


def encode_root(entries: Iterable[IndexEntry]) -> bytes:
    return b"".join(
        _PLACE.pack(offset, size) + hadoop_int(len(key)) + key for offset, size, key in entries
    )


def data_blocks(data: Sliceable, trailer: Trailer) -> list[IndexEntry]:
    """Every data block of a file, in key order."""
    if trailer.index_levels > _MAX_LEVELS:
        raise MalformedError(f"its index claims {trailer.index_levels} levels")
    root = decode_block(data, trailer.root_index_offset, ROOT_INDEX, gzip=trailer.gzip)
    entries = _in_file_order(_root_entries(root.payload, trailer.root_entries))
    for levels_below in reversed(range(trailer.index_levels - 1)):
        magic = INNER_INDEX if levels_below else LEAF_INDEX
        payloads = (payload_of(data, entry, magic, trailer) for entry in entries)
        entries = _in_file_order(child for payload in payloads for child in _children(payload))
    return entries


def payload_of(data: Sliceable, entry: IndexEntry, magic: bytes, trailer: Trailer) -> bytes:
    block = decode_block(data, entry.offset, magic, gzip=trailer.gzip)
    if block.end != entry.offset + entry.size:
        raise MalformedError(f"the index and the block at offset {entry.offset} differ in size")
    return block.payload


def _root_entries(payload: bytes, count: int) -> Iterator[IndexEntry]:
    """A large file has thousands, so a length of one byte is read without a `Cursor`."""
    end, head_size = 0, _SHORT_HEAD.size
    for _ in range(count):
        start = end + head_size
        if start > len(payload):
            raise MalformedError("its index is cut short")
        offset, size, length = _SHORT_HEAD.unpack_from(payload, end)
        if length >= 0x80:
            number = payload[start - 1 : start + _LONGEST_NUMBER]
            cursor = Cursor(number)
            length = cursor.hadoop_int()
            start += len(number) - cursor.remaining - 1
        end = start + length
        if end > len(payload):
            raise MalformedError("a length runs past the end of its block")
        yield IndexEntry(offset, size, payload[start:end])


def _children(payload: bytes) -> Iterator[IndexEntry]:
    """Below the root, a table of where each entry starts stands in for key lengths."""
    cursor = Cursor(payload)
    starts = Cursor(cursor.take(4 * (cursor.unsigned(4) + 1)))
    start = starts.unsigned(4)
    while starts.remaining:
        end = starts.unsigned(4)
        offset, size = _PLACE.unpack(cursor.take(_PLACE.size))
        yield IndexEntry(offset, size, cursor.take(end - start - _PLACE.size))
        start = end


def _in_file_order(entries: Iterable[IndexEntry]) -> list[IndexEntry]:
    """Blocks that never overlap bound the work that an index can ask for by the file's size."""
    checked = []
    end = 0
    for entry in entries:
        if entry.offset < end or not entry.size:
            raise MalformedError("the index names blocks that overlap")
        end = entry.offset + entry.size
        checked.append(entry)
    return checked
