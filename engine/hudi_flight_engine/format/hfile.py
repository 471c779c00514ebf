"""Reading and writing HFile, the sorted key-value format of Hudi's metadata table.

Both HBase's files (Hudi 0.x) and those of Hudi's own writer can be read: whole, or only the blocks
that may hold some keys. Both of their readers accept the files written here. `hfile_layout`
describes the parts of a file.

An entry in a data block is called a cell. The cells are found with no Python per cell.
"""

from __future__ import annotations

import io
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.arrow.binary import (
    binary_from_lengths,
    binary_from_ranges,
    join_binary,
    value_offsets,
)
from hudi_flight_engine.errors import CorruptError, UnsupportedError
from hudi_flight_engine.format.hfile_layout import (
    DATA,
    FILE_INFO,
    MAX_PAYLOAD_BYTES,
    META,
    ROOT_INDEX,
    TRAILER_BYTES,
    BlockCursor,
    IndexEntry,
    MalformedError,
    Trailer,
    decode_block,
    decode_info,
    decode_trailer,
    encode_block,
    encode_info,
    encode_root,
    encode_trailer,
    read_data_index,
    read_payload,
)
from hudi_flight_engine.format.log_blocks import Sliceable

_SIZES_BYTES = 8
_KEY_AT = _SIZES_BYTES + 2
_KEY_OVERHEAD = 12
"""A stored key is the key's length, the key, and ten bytes that mean nothing to Hudi."""
_MAX_PRUNING_ROUNDS = 4
_INDEX_ENTRY_BYTES = 320
_ABOVE_TEXT = b"\xff"
"""A byte that sorts after every byte of UTF-8."""

MOVABLE_BLOCKS = "hudi.flight.movable.blocks"
"""In the file info of a file whose data blocks `HFileWriter.copy` can take."""
# Hudi 1.x takes the length of a block's checksums off its payload when it looks a key up.
# Up to this size that is less than the smallest entry, so no key is missed.
_BLOCK_BYTES = 64 << 10
_STEP_ROWS = 1 << 15
_MAX_KEY_BYTES = 0x7FFF
_MAX_VALUE_BYTES = MAX_PAYLOAD_BYTES - 2 * _BLOCK_BYTES
# The rest of an HBase cell's key: no column family, the latest timestamp, and the type Put.
_KEY_TAIL = struct.pack(">BqB", 0, 2**63 - 1, 4)
_CELL_HEAD = np.dtype([("stored_key", ">u4"), ("value", ">u4"), ("key", ">u2")])
_CELL_VERSION = b"\0"
_NO_OFFSET = 2**64 - 1


# Reading


class HFile(NamedTuple):
    """The contents of a whole file."""

    entries: list[tuple[bytes, bytes]]
    """Keys and values, in the file's order."""
    info: dict[str, bytes]


class HFileCells(NamedTuple):
    """Keys and values as large binary arrays, in key order."""

    keys: pa.Array[Any]
    values: pa.Array[Any]

    @property
    def nbytes(self) -> int:
        return self.keys.get_total_buffer_size() + self.values.get_total_buffer_size()


def read_hfile(data: bytes, name: str) -> HFile:
    """Read a whole file into Python objects. This is for files with few entries."""
    index = HFileIndex(data, name)
    keys, values = index.cells(data, range(len(index.blocks)))
    entries: list[Any] = list(zip(keys.to_pylist(), values.to_pylist(), strict=True))
    return HFile(entries, index.info)


class HFileIndex:
    """The index and file info of an HFile, by which its data blocks are chosen and read.

    `name` is for the `CorruptError` that damage raises.
    """

    def __init__(self, data: Sliceable, name: str) -> None:
        self._name = name
        with self._reporting_damage():
            self._trailer = trailer = decode_trailer(data[max(0, len(data) - TRAILER_BYTES) :])
            self.blocks = read_data_index(data, trailer)
            info = decode_block(data, trailer.info_offset, FILE_INFO, gzip=trailer.gzip)
            self.info = decode_info(info.payload)
            # No checksum covers the trailer, and too low a count would hide the last blocks.
            if trailer.entries and not self.blocks:
                raise MalformedError(f"it holds 0 keys but states {trailer.entries}")
            if self.blocks and self.blocks[-1].offset < trailer.last_data_offset:
                raise MalformedError("its index lacks its last block")
        self.num_entries = trailer.entries
        self.nbytes = len(info.payload) + _INDEX_ENTRY_BYTES * len(self.blocks)
        self.first_keys = [_strip_stored_key(block.first_key) for block in self.blocks]

    def blocks_with(self, keys: Iterable[bytes]) -> list[int]:
        """Return the numbers of the blocks that may hold these keys."""
        return sorted(self.keys_by_block(keys))

    def keys_by_block(self, keys: Iterable[bytes]) -> dict[int, list[bytes]]:
        """Group keys by the number of the one block that may hold each."""
        found: dict[int, list[bytes]] = {}
        for key in keys:
            if following := bisect_right(self.first_keys, key):
                found.setdefault(following - 1, []).append(key)
        return found

    def blocks_under(self, prefixes: Iterable[bytes]) -> list[int]:
        """Return the numbers of the blocks that may hold text keys with one of these prefixes."""
        numbers: set[int] = set()
        for prefix in prefixes:
            first = max(0, bisect_right(self.first_keys, prefix) - 1)
            numbers.update(range(first, bisect_left(self.first_keys, prefix + _ABOVE_TEXT)))
        return sorted(numbers)

    def cells(self, data: Sliceable, numbers: Sequence[int]) -> HFileCells:
        """Read the entries of some blocks. `data` need only have the bytes of those blocks."""
        with self._reporting_damage():
            payloads = [read_payload(data, self.blocks[n], DATA, self._trailer) for n in numbers]
            cells = _decode_cells(b"".join(payloads), _CellFormat.from_info(self.info))
            if len(numbers) == len(self.blocks) and len(cells.keys) != self.num_entries:
                raise MalformedError(
                    f"it holds {len(cells.keys)} keys but states {self.num_entries}"
                )
        return cells

    def cells_near(self, data: Sliceable, sought: Mapping[int, Sequence[bytes]]) -> HFileCells:
        """Like `cells`, but skip the blocks whose bytes show that they lack their `sought` keys."""
        with self._reporting_damage():
            payloads = []
            for number, keys in sought.items():
                payload = read_payload(data, self.blocks[number], DATA, self._trailer)
                if any(key in payload for key in keys):
                    payloads.append(payload)
            return _decode_cells(b"".join(payloads), _CellFormat.from_info(self.info))

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except MalformedError as error:
            raise CorruptError(f"{self._name} is not a valid HFile: {error}") from error


def _strip_stored_key(stored_key: bytes) -> bytes:
    return stored_key[2 : 2 + int.from_bytes(stored_key[:2])]


class _CellFormat(NamedTuple):
    """Which optional parts follow the value of each cell."""

    has_tags: bool
    has_versions: bool

    @classmethod
    def from_info(cls, info: Mapping[str, bytes]) -> _CellFormat:
        version = int.from_bytes(info.get("KEY_VALUE_VERSION", b""))
        return cls("hfile.MAX_TAGS_LEN" in info, version == 1)


def _decode_cells(payload: bytes, cell_format: _CellFormat) -> HFileCells:
    """Decode the payload of one data block, or those of several end to end."""
    data = np.frombuffer(payload, np.uint8)
    starts = None if cell_format.has_tags else _find_starts(data, int(cell_format.has_versions))
    if starts is None:
        starts = _walk_starts(payload, cell_format)
    keys_at = starts + _KEY_AT
    values_at = starts + _SIZES_BYTES + _read_numbers(data, starts, 4)
    return HFileCells(
        binary_from_ranges(data, keys_at, keys_at + _read_numbers(data, starts + _SIZES_BYTES, 2)),
        binary_from_ranges(data, values_at, values_at + _read_numbers(data, starts + 4, 4)),
    )


def _find_starts(data: NDArray[np.uint8], trailing: int) -> Indices | None:
    """Find where the cells start without walking them, or return None if that fails.

    A cell states its key's length twice, which shows where cells may start. Those are the right
    places if they form one chain from the first byte to the last.
    """
    if len(data) <= _KEY_AT:
        return None
    starts = np.flatnonzero(data[3 : 3 - _KEY_AT] - data[_KEY_AT - 1 : -1] == _KEY_OVERHEAD)
    key_sizes = _read_numbers(data, starts, 4)
    fits = key_sizes == _read_numbers(data, starts + _SIZES_BYTES, 2) + _KEY_OVERHEAD
    starts = starts[fits]
    ends = starts + _SIZES_BYTES + key_sizes[fits] + _read_numbers(data, starts + 4, 4) + trailing
    for _ in range(_MAX_PRUNING_ROUNDS):
        if np.array_equal(np.append(starts, len(data)), np.append(0, ends)):
            return None if trailing and (data[ends - 1] >= 0x80).any() else starts
        follows = np.isin(starts, np.append(0, ends))
        starts, ends = starts[follows], ends[follows]
    return None


def _walk_starts(payload: bytes, cell_format: _CellFormat) -> Indices:
    """Walk the cells one by one: for forms that Hudi does not write, and to name any damage."""
    cursor = BlockCursor(payload)
    starts = []
    while cursor.remaining:
        starts.append(len(payload) - cursor.remaining)
        key_size, value_size = cursor.unsigned(4), cursor.unsigned(4)
        stored_key = BlockCursor(cursor.take(key_size))
        if stored_key.unsigned(2) > stored_key.remaining:
            raise MalformedError("a key is longer than its place")
        cursor.take(value_size)
        if cell_format.has_tags:
            cursor.take(cursor.unsigned(2))
        if cell_format.has_versions:
            cursor.hadoop_int()
    return np.array(starts, np.int64)


def _read_numbers(data: NDArray[np.uint8], positions: Indices, size: int) -> Indices:
    """Read a big-endian number of this size at each position."""
    count = max(0, len(data) - size + 1)
    at_every_byte: Any = np.ndarray((count,), f">u{size}", data.data, strides=(1,))
    numbers: Indices = at_every_byte[positions].astype(np.int64)
    return numbers


# Writing


class HFileWriter:
    """Writes an HFile with one level of index, from entries in the order of their keys."""

    def __init__(self, sink: IO[bytes]) -> None:
        self.num_entries = 0
        """`add` counts its entries here. The caller adds those of the blocks that it copies."""
        self.size = 0
        self.first_key = self.last_key = b""
        """These come from `add`, so the first and last blocks of a file must not be copied."""
        self._sink = sink
        self._index: list[IndexEntry] = []

    def add(self, keys: pa.Array[Any], values: pa.Array[Any]) -> None:
        """Append entries, as large binary arrays. The values may be dictionary-encoded."""
        for start in range(0, len(keys), _STEP_ROWS):
            step = values.slice(start, _STEP_ROWS).cast(pa.large_binary())
            self._add(keys.slice(start, _STEP_ROWS), step)

    def copy(self, stored_first_key: bytes, block: bytes) -> None:
        """Append a data block as it is, from a file that has `MOVABLE_BLOCKS`."""
        self._index.append(self._write(block, stored_first_key))

    def finish(self, info: Mapping[str, bytes], meta_blocks: Mapping[str, bytes]) -> None:
        """Write the index and the trailer. `info` is added to the format's own file info."""
        meta_index = [
            self._write(encode_block(META, payload), name.encode())
            for name, payload in sorted(meta_blocks.items())
        ]
        root = encode_root(self._index)
        root_block = self._write(encode_block(ROOT_INDEX, root))
        self._write(encode_block(ROOT_INDEX, encode_root(meta_index)))
        all_info = encode_info({**info, **self._own_info()})
        trailer = Trailer(
            info_offset=self._write(encode_block(FILE_INFO, all_info)).offset,
            root_index_offset=root_block.offset,
            index_bytes=len(root),
            total_bytes=len(self._index) * _BLOCK_BYTES,  # only ever reported
            root_entries=len(self._index),
            meta_entries=len(meta_index),
            entries=self.num_entries,
            index_levels=1,
            first_data_offset=0 if self._index else _NO_OFFSET,
            last_data_offset=self._index[-1].offset if self._index else _NO_OFFSET,
        )
        self._write(encode_trailer(trailer))

    def _add(self, keys: Any, values: Any) -> None:
        cells: Any = _encode_cells(keys, values)
        offsets, data = value_offsets(cells), memoryview(cells.buffers()[2])
        # Even blocks, so that rewriting one with an entry more leaves no tiny one behind.
        count = -(-int(offsets[-1]) // _BLOCK_BYTES)
        edges = np.unique(np.searchsorted(offsets, np.arange(count + 1) * offsets[-1] // count))
        for first, end in pairwise(edges.tolist()):
            block = encode_block(DATA, data[offsets[first] : offsets[end]])
            self.copy(_stored_key(keys[first].as_py()), block)
        self.first_key = self.first_key or keys[0].as_py()
        self.last_key = keys[-1].as_py()
        self.num_entries += len(keys)

    def _write(self, data: bytes, key: bytes = b"") -> IndexEntry:
        self._sink.write(data)
        self.size += len(data)
        return IndexEntry(self.size - len(data), len(data), key)

    def _own_info(self) -> dict[str, bytes]:
        info = {
            "KEY_VALUE_VERSION": (1).to_bytes(4),
            "MAX_MEMSTORE_TS_KEY": bytes(8),
            "hfile.AVG_KEY_LEN": bytes(4),
            "hfile.AVG_VALUE_LEN": bytes(4),
            "hfile.CREATE_TIME_TS": bytes(8),
            MOVABLE_BLOCKS: b"true",
        }
        if self._index:
            info["hfile.LASTKEY"] = _stored_key(self.last_key)
        return info


def write_hfile(
    entries: Mapping[bytes, bytes],
    info: Mapping[str, bytes],
    meta_blocks: Mapping[str, bytes] | None = None,
) -> bytes:
    """Encode a whole file from Python objects. This is for files with few entries."""
    keys = sorted(entries)
    values = [entries[key] for key in keys]
    output = io.BytesIO()
    writer = HFileWriter(output)
    writer.add(pa.array(keys, pa.large_binary()), pa.array(values, pa.large_binary()))
    writer.finish(info, meta_blocks or {})
    return output.getvalue()


def _encode_cells(keys: pa.LargeBinaryArray, values: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    key_sizes, value_sizes = np.diff(value_offsets(keys)), np.diff(value_offsets(values))
    if key_sizes.max() > _MAX_KEY_BYTES or value_sizes.max() > _MAX_VALUE_BYTES:
        raise UnsupportedError(
            f"the metadata table cannot hold an entry with a key of {key_sizes.max()} bytes and a "
            f"value of {value_sizes.max()}; use shorter record keys and partition values"
        )
    heads = np.empty(len(keys), _CELL_HEAD)
    heads["stored_key"] = key_sizes + len(_stored_key(b""))
    heads["value"], heads["key"] = value_sizes, key_sizes
    framed = binary_from_lengths(heads.view(np.uint8), np.full(len(keys), _CELL_HEAD.itemsize))
    return join_binary([framed, keys, _KEY_TAIL, values, _CELL_VERSION])


def _stored_key(key: bytes) -> bytes:
    return len(key).to_bytes(2) + key + _KEY_TAIL
