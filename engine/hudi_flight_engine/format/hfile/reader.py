"""The keys and values in data blocks, found with no Python per entry."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import Indices
from hudi_flight_engine.arrow.binary import binary_from_ranges
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.hfile.layout import (
    DATA,
    FILE_INFO,
    TRAILER_BYTES,
    Cursor,
    MalformedError,
    data_blocks,
    decode_block,
    decode_info,
    decode_trailer,
    payload_of,
)
from hudi_flight_engine.format.log_blocks import Sliceable

_SIZES_BYTES = 8
_KEY_AT = _SIZES_BYTES + 2
_KEY_OVERHEAD = 12
"""A stored key is the key's length, the key, and ten bytes that mean nothing to Hudi."""
_WEEDING_ROUNDS = 4


class HFileCells(NamedTuple):
    """Large binary arrays, in key order."""

    keys: "pa.Array[Any]"
    values: "pa.Array[Any]"

    @property
    def nbytes(self) -> int:
        return self.keys.get_total_buffer_size() + self.values.get_total_buffer_size()


class CellForm(NamedTuple):
    has_tags: bool
    has_versions: bool

    @classmethod
    def of(cls, info: Mapping[str, bytes]) -> "CellForm":
        version = int.from_bytes(info.get("KEY_VALUE_VERSION", b""))
        return cls("hfile.MAX_TAGS_LEN" in info, version == 1)


def decode_cells(payload: bytes, form: CellForm) -> HFileCells:
    """`payload` is that of one block, or of several end to end."""
    data = np.frombuffer(payload, np.uint8)
    starts = None if form.has_tags else _recognised_starts(data, int(form.has_versions))
    if starts is None:
        starts = _walked_starts(payload, form)
    keys_at = starts + _KEY_AT
    values_at = starts + _SIZES_BYTES + _numbers(data, starts, 4)
    return HFileCells(
        binary_from_ranges(data, keys_at, keys_at + _numbers(data, starts + _SIZES_BYTES, 2)),
        binary_from_ranges(data, values_at, values_at + _numbers(data, starts + 4, 4)),
    )


def _recognised_starts(data: NDArray[np.uint8], trailing: int) -> Indices | None:
    """A cell states its key's length twice, which shows where cells may start.

    They are the right places if they form one chain from the first byte to the last.
    """
    if len(data) <= _KEY_AT:
        return None
    starts = np.flatnonzero(data[3 : 3 - _KEY_AT] - data[_KEY_AT - 1 : -1] == _KEY_OVERHEAD)
    key_sizes = _numbers(data, starts, 4)
    fits = key_sizes == _numbers(data, starts + _SIZES_BYTES, 2) + _KEY_OVERHEAD
    starts = starts[fits]
    ends = starts + _SIZES_BYTES + key_sizes[fits] + _numbers(data, starts + 4, 4) + trailing
    for _ in range(_WEEDING_ROUNDS):
        if np.array_equal(np.append(starts, len(data)), np.append(0, ends)):
            return None if trailing and (data[ends - 1] >= 0x80).any() else starts
        follows = np.isin(starts, np.append(0, ends))
        starts, ends = starts[follows], ends[follows]
    return None


def _walked_starts(payload: bytes, form: CellForm) -> Indices:
    """For cells that Hudi does not write, and to say what is wrong with damaged ones."""
    cursor = Cursor(payload)
    starts = []
    while cursor.remaining:
        starts.append(len(payload) - cursor.remaining)
        key_size, value_size = cursor.unsigned(4), cursor.unsigned(4)
        stored_key = Cursor(cursor.take(key_size))
        if stored_key.unsigned(2) > stored_key.remaining:
            raise MalformedError("a key is longer than its place")
        cursor.take(value_size)
        if form.has_tags:
            cursor.take(cursor.unsigned(2))
        if form.has_versions:
            cursor.hadoop_int()
    return np.array(starts, np.int64)


def _numbers(data: NDArray[np.uint8], places: Indices, size: int) -> Indices:
    count = max(0, len(data) - size + 1)
    at_every_byte: Any = np.ndarray((count,), f">u{size}", data.data, strides=(1,))
    numbers: Indices = at_every_byte[places].astype(np.int64)
    return numbers


_INDEX_ENTRY_BYTES = 320
_ABOVE_TEXT = b"\xff"


class HFile(NamedTuple):
    entries: list[tuple[bytes, bytes]]
    """Keys and values, in the file's order."""
    info: dict[str, bytes]


class HFileIndex:
    """What the end of a file says of it. `name` is for the `CorruptError` that damage raises."""

    def __init__(self, data: Sliceable, name: str) -> None:
        self._name = name
        with self._reporting():
            self._trailer = trailer = decode_trailer(data[max(0, len(data) - TRAILER_BYTES) :])
            self.blocks = data_blocks(data, trailer)
            info = decode_block(data, trailer.info_offset, FILE_INFO, gzip=trailer.gzip)
            self.info = decode_info(info.payload)
            # No checksum covers the trailer, and too low a count would hide the last blocks.
            if trailer.entries and not self.blocks:
                raise MalformedError(f"it holds 0 keys but states {trailer.entries}")
            if self.blocks and self.blocks[-1].offset < trailer.last_data_offset:
                raise MalformedError("its index lacks its last block")
        self.num_entries = trailer.entries
        self.nbytes = len(info.payload) + _INDEX_ENTRY_BYTES * len(self.blocks)
        self.first_keys = [_bare(block.first_key) for block in self.blocks]

    def blocks_with(self, keys: Iterable[bytes]) -> list[int]:
        """The numbers of the blocks that may hold these keys."""
        return sorted(self.keys_by_block(keys))

    def keys_by_block(self, keys: Iterable[bytes]) -> dict[int, list[bytes]]:
        """Each key under the one block that may hold it."""
        found: dict[int, list[bytes]] = {}
        for key in keys:
            if following := bisect_right(self.first_keys, key):
                found.setdefault(following - 1, []).append(key)
        return found

    def blocks_under(self, prefixes: Iterable[bytes]) -> list[int]:
        """Likewise for all text keys that begin with one of these."""
        numbers: set[int] = set()
        for prefix in prefixes:
            first = max(0, bisect_right(self.first_keys, prefix) - 1)
            numbers.update(range(first, bisect_left(self.first_keys, prefix + _ABOVE_TEXT)))
        return sorted(numbers)

    def cells(self, data: Sliceable, numbers: Sequence[int]) -> HFileCells:
        """The entries of some blocks. `data` need only have their bytes."""
        with self._reporting():
            payloads = [payload_of(data, self.blocks[n], DATA, self._trailer) for n in numbers]
            cells = decode_cells(b"".join(payloads), CellForm.of(self.info))
            if len(numbers) == len(self.blocks) and len(cells.keys) != self.num_entries:
                raise MalformedError(
                    f"it holds {len(cells.keys)} keys but states {self.num_entries}"
                )
        return cells

    def cells_near(self, data: Sliceable, sought: Mapping[int, Sequence[bytes]]) -> HFileCells:
        """Likewise, less the blocks whose bytes show that they lack all of their `sought` keys."""
        with self._reporting():
            payloads = []
            for number, keys in sought.items():
                payload = payload_of(data, self.blocks[number], DATA, self._trailer)
                if any(key in payload for key in keys):
                    payloads.append(payload)
            return decode_cells(b"".join(payloads), CellForm.of(self.info))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except MalformedError as error:
            raise CorruptError(f"{self._name} is not a valid HFile: {error}") from error


def read_hfile(data: bytes, name: str) -> HFile:
    """For files with few entries."""
    index = HFileIndex(data, name)
    keys, values = index.cells(data, range(len(index.blocks)))
    entries: list[Any] = list(zip(keys.to_pylist(), values.to_pylist(), strict=True))
    return HFile(entries, index.info)


def _bare(stored_key: bytes) -> bytes:
    return stored_key[2 : 2 + int.from_bytes(stored_key[:2])]
