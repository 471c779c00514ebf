"""Hudi's Bloom filters of record keys, which lie in the footer of a base file."""

from __future__ import annotations

import math
import struct
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, Mask
from hudi_flight_engine.arrow.binary import value_offsets

FILTER_KEY = "org.apache.hudi.bloomfilter"
_TYPE_CODE_KEY = "hoodie_bloom_filter_type_code"
SIMPLE, DYNAMIC = "SIMPLE", "DYNAMIC_V0"

_Hashes = NDArray[np.uint32]

_OLD_FILTER_KEY = "com.uber.hoodie.bloomfilter"
_HEAD = struct.Struct(">iiBi")
"""A version, the number of hashes, their kind, and the number of bits."""
_GROWTH = struct.Struct(">iii")
"""For a dynamic filter: the keys that a row is for, those in the last row, and the rows."""
_VERSION, _MURMUR = -1, 1
_MAX_HASHES = 256
_MULTIPLIER = np.uint32(0x5BD1E995)
_STEP_ROWS = 1 << 14


class BloomFilter:
    """A filter that was read from a file. It has a row of bits, or if dynamic, several."""

    def __init__(self, rows: NDArray[np.uint8], hashes: int, bits: int) -> None:
        self._rows, self._hashes, self._bits = rows, hashes, bits

    @classmethod
    def in_footer(cls, entries: Mapping[bytes, bytes]) -> BloomFilter | None:
        """Parse the filter in a footer's metadata.

        Returns None if there is none that could rule a key out, or if it cannot be understood.
        """
        text = entries.get(FILTER_KEY.encode()) or entries.get(_OLD_FILTER_KEY.encode(), b"")
        try:
            is_dynamic = entries.get(_TYPE_CODE_KEY.encode()) == DYNAMIC.encode()
            return cls._parse(b64decode(text, validate=True), is_dynamic)
        except (ValueError, struct.error):
            return None

    def may_hold(self, keys: KeyHashes) -> Mask:
        """Return, for each key, false if the file certainly lacks it."""
        numbers = keys.bit_numbers(self._hashes, self._bits)
        is_set = self._rows[:, numbers >> 3] >> (numbers & 7).astype(np.uint8) & 1
        return np.asarray(is_set.all(axis=1).any(axis=0))

    @classmethod
    def _parse(cls, data: bytes, is_dynamic: bool) -> BloomFilter | None:
        version, hashes, kind, bits = _HEAD.unpack_from(data)
        if (version, kind) != (_VERSION, _MURMUR) or not 0 < hashes <= _MAX_HASHES or bits <= 0:
            return None
        count = _GROWTH.unpack_from(data, _HEAD.size)[2] if is_dynamic else 1
        stored = np.frombuffer(data, np.uint8)
        rows = stored[_HEAD.size + _GROWTH.size if is_dynamic else 0 :]
        rows = rows.reshape(count, _HEAD.size + -(-bits // 8))
        if (rows[:, : _HEAD.size] != stored[: _HEAD.size]).any():
            return None
        rows = rows[:, _HEAD.size :]
        # A writer that keeps no keys leaves its filter empty.
        return cls(rows, hashes, bits) if rows.any() and rows.min() < 0xFF else None


class BloomBuilder:
    """Builds a filter with the bits that Hudi would set, given the same keys in the same order."""

    def __init__(
        self,
        type_code: str = DYNAMIC,
        entries: int = 60_000,
        error_rate: float = 1e-9,
        max_entries: int = 100_000,
    ) -> None:
        """A dynamic filter adds a row for each `entries` keys, until it has `max_entries`."""
        self._type_code = type_code
        self._entries = entries
        self._bits = math.ceil(entries * (-math.log(error_rate) / (math.log(2) * math.log(2))))
        self._hashes = math.ceil(math.log(2) * self._bits / entries)
        self._max_rows = max(1, -(-max_entries // entries)) if type_code == DYNAMIC else 1
        self._rows = [np.zeros(self._bits, np.bool_)]
        self._count = 0

    def add(self, keys: AnyArray) -> None:
        for start in range(0, len(keys), _STEP_ROWS):
            step = keys.slice(start, _STEP_ROWS)
            numbers = KeyHashes(step).bit_numbers(self._hashes, self._bits)
            rows = self._choose_rows(np.arange(self._count, self._count + len(step)))
            for row in np.unique(rows).tolist():
                if row == len(self._rows):
                    self._rows.append(np.zeros(self._bits, np.bool_))
                self._rows[row][numbers[:, rows == row]] = True
            self._count += len(step)

    def footer(self) -> dict[str, str]:
        """Return the filter as entries for a footer's metadata."""
        head = _HEAD.pack(_VERSION, self._hashes, _MURMUR, self._bits)
        parts = [head + np.packbits(row, bitorder="little").tobytes() for row in self._rows]
        if self._type_code == DYNAMIC:
            in_last_row = self._count - self._entries * (len(parts) - 1)
            parts.insert(0, head + _GROWTH.pack(self._entries, in_last_row, len(parts)))
        return {FILTER_KEY: b64encode(b"".join(parts)).decode(), _TYPE_CODE_KEY: self._type_code}

    def _choose_rows(self, numbers: Indices) -> Indices:
        """Return the row of bits for each of these key numbers.

        Once all rows are full, keys go to each in turn, and the first row starts with two.
        """
        extra = numbers - self._max_rows * self._entries
        in_turn = np.maximum(extra - 1, 0) % self._max_rows
        return np.where(extra < 0, numbers // self._entries, in_turn)


class KeyHashes:
    """The Murmur hashes of some keys, computed once to test any number of filters.

    As in Hudi, each of a key's hashes is the seed of its next.
    """

    def __init__(self, keys: AnyArray) -> None:
        array: Any = keys.combine_chunks() if isinstance(keys, pa.ChunkedArray) else keys
        array = array.cast(pa.large_binary())
        offsets = value_offsets(array)
        data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        data, offsets = np.append(data, np.zeros(4, np.uint8)), offsets - offsets[0]
        lengths = np.diff(offsets)
        # With the longest first, those that have an nth word are always a prefix.
        order = np.argsort(-lengths, kind="stable")
        starts, lengths = offsets[:-1][order], lengths[order]
        self._positions = np.argsort(order)
        self._lengths = lengths.astype(np.uint32)
        self._words = list(_scramble_words(data, starts, lengths))
        self._tails = _tails(data, starts + lengths, lengths % 4)
        self._tail_factors = np.where(lengths % 4 > 0, _MULTIPLIER, np.uint32(1))
        self._known = np.empty((0, len(lengths)), np.uint32)

    def bit_numbers(self, count: int, bits: int) -> _Hashes:
        """Return the bits to set or test, with a row for each hash and a column for each key."""
        known = self._known
        if len(known) < count:
            signed = np.array(list(islice(self._chain(), count))).view(np.int32)
            known = self._known = np.abs(signed).view(np.uint32)[:, self._positions]
        numbers: _Hashes = known[:count] % np.uint32(bits)
        return numbers

    def _chain(self) -> Iterator[_Hashes]:
        hashes = np.zeros(len(self._lengths), np.uint32)
        while True:
            hashes = hashes ^ self._lengths
            for words in self._words:
                hashes[: len(words)] *= _MULTIPLIER
                hashes[: len(words)] ^= words
            hashes ^= self._tails
            hashes *= self._tail_factors
            hashes ^= hashes >> 13
            hashes *= _MULTIPLIER
            hashes ^= hashes >> 15
            yield hashes


def _scramble_words(
    data: NDArray[np.uint8], starts: Indices, lengths: Indices
) -> Iterator[_Hashes]:
    """Yield the first four bytes of all keys, then the next four, each mixed as Murmur does."""
    word_at: _Hashes = np.ndarray((len(data) - 3,), "<u4", data.data, strides=(1,))
    for offset in range(0, int(lengths.max(initial=0)) - 3, 4):
        words = word_at[starts[: np.count_nonzero(lengths >= offset + 4)] + offset] * _MULTIPLIER
        yield (words ^ words >> 24) * _MULTIPLIER


def _tails(data: NDArray[np.uint8], ends: Indices, counts: Indices) -> _Hashes:
    """Return the bytes after each key's last whole word. Hudi takes them backwards, and signed."""
    tails = np.zeros(len(ends), np.int32)
    for back in range(3):
        signed = data.view(np.int8)[ends - 1 - back].astype(np.int32)
        tails ^= np.where(counts > back, signed << 8 * back, 0).astype(np.int32)
    return tails.view(np.uint32)
