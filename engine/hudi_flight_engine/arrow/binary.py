"""Building, taking apart and hashing large arrays of bytes or text, with no Python per value.

The hashes are never stored and only narrow a search, so the function may change.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, dictionary_encode

Hashes = NDArray[np.uint64]
_WORD_BYTES = 8
_STEP_ROWS = 1 << 15
_FEW_VALUES = 32
"""For so few, a call of Arrow's costs more than a loop does."""
_FORMATTED_NUMBERS = 10**4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(_WORD_BYTES + 1)], np.uint64)


# Building and taking apart


def join_binary(parts: Sequence[Any]) -> pa.LargeBinaryArray:
    """Concatenate arrays value by value. A part that is plain bytes goes into every value."""
    columns = [
        pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part
        for part in (*parts, b"")
    ]
    return cast(pa.LargeBinaryArray, pc.binary_join_element_wise(*columns))


def concat_values(values: pa.LargeBinaryArray) -> bytes:
    """Return the bytes of all the values, end to end."""
    buffers: Any = values.buffers()
    offsets = value_offsets(values)
    return bytes(buffers[2][offsets[0] : offsets[-1]])


def value_offsets(values: pa.LargeBinaryArray) -> Indices:
    """Return where each value starts in the array's data buffer, and where the last one ends."""
    buffers: Any = values.buffers()
    return np.frombuffer(buffers[1], np.int64, len(values) + 1, 8 * values.offset)


def binary_from_lengths(data: Any, lengths: Any) -> pa.LargeBinaryArray:
    """Cut bytes into values of the given lengths, with no copy."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    buffers: Any = [None, pa.py_buffer(offsets.data), pa.py_buffer(data)]
    return cast(
        pa.LargeBinaryArray, pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)
    )


def binary_from_ranges(data: NDArray[np.uint8], starts: Indices, ends: Indices) -> "pa.Array[Any]":
    """Copy ranges of bytes into an array. They must be in ascending order and not overlap."""
    if len(starts) == 0:
        return pa.array([], pa.large_binary())
    offsets = np.column_stack([starts, ends]).ravel()
    if offsets[0] < 0 or offsets[-1] > len(data) or (np.diff(offsets) < 0).any():
        raise ValueError("a length runs past its place")
    buffers: Any = [None, pa.py_buffer(offsets.data), pa.py_buffer(data.data)]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return with_gaps.take(np.arange(0, len(offsets), 2))


def numbered_strings(prefix: str, first: int, count: int) -> AnyArray:
    """Return the prefix followed by each of `count` numbers, counting from `first`.

    Formatting numbers is slow, so their last digits are formatted only once.
    """
    chunks, end = [], first + count
    if count <= _FEW_VALUES:
        return pa.array([f"{prefix}{number}" for number in range(first, end)], pa.string())
    for start in range(first - first % _FORMATTED_NUMBERS, end, _FORMATTED_NUMBERS):
        endings = _last_digits(padded=start > 0)[max(0, first - start) : end - start]
        beginning = f"{prefix}{start // _FORMATTED_NUMBERS or ''}"
        chunks.append(pc.binary_replace_slice(endings, 0, 0, beginning))
    return pa.chunked_array(chunks, pa.string())


@cache
def _last_digits(*, padded: bool) -> "pa.Array[Any]":
    digits = pa.array(np.arange(_FORMATTED_NUMBERS)).cast(pa.string())
    return pc.ascii_lpad(digits, len(str(_FORMATTED_NUMBERS - 1)), "0") if padded else digits


# Hashing


def hash_strings(values: AnyArray) -> Hashes:
    """Return a hash for each string."""
    if len(values) <= _FEW_VALUES and not values.null_count:
        texts: Any = values.to_pylist()
        return np.array([_hash_one(text) for text in texts], np.uint64)
    chunks: Any = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    hashes = [
        _hash(chunk.slice(start, _STEP_ROWS))  # small steps stay in the processor's cache
        for chunk in chunks
        for start in range(0, len(chunk), _STEP_ROWS)
    ]
    return np.concatenate([np.empty(0, np.uint64), *hashes])


def factorize_strings(values: "pa.ChunkedArray[Any]") -> tuple[Indices, int]:
    """Return a code for each value, which equal values share, and the number of distinct values.

    Codes count from 0. Sorting hashes is much quicker than building a hash table of strings, which
    only the few values with equal hashes then need.
    """
    hashes = hash_strings(values)
    order = np.argsort(hashes)
    (repeats,) = (np.diff(hashes[order]) == 0).nonzero()
    if len(repeats) == 0:
        return np.arange(len(values)), len(values)
    is_colliding = np.zeros(len(values), np.bool_)
    is_colliding[order[repeats]] = is_colliding[order[repeats + 1]] = True
    shared, distinct = dictionary_encode(values.filter(pa.array(is_colliding)))
    codes = np.cumsum(~is_colliding) + (len(distinct) - 1)
    codes[is_colliding] = shared
    return codes, len(distinct) + len(values) - len(shared)


def _hash(values: Any) -> Hashes:
    """Mix in the first word of every string, then the second of those that have one, and so on."""
    _, offset_buffer, data = values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(values) + 1, 4 * values.offset)
    text = np.zeros(offsets[-1] - offsets[0] + _WORD_BYTES, np.uint8)
    text[:-_WORD_BYTES] = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    lengths = np.diff(offsets)
    if (lengths == lengths[0]).all():
        return _hash_equal_lengths(text, len(values), int(lengths[0]))
    word_at: Hashes = np.ndarray((len(text) - _WORD_BYTES + 1,), "<u8", text.data, strides=(1,))

    positions = (offsets[:-1] - offsets[0]).astype(np.int64)
    left = lengths.astype(np.int64)
    hashes: Hashes = left.astype(np.uint64) * _MULTIPLIER
    unfinished: Any = slice(None)
    while len(left):
        word = word_at[positions] & _FIRST_BYTES[np.minimum(left, _WORD_BYTES)]
        hashes[unfinished] = _mix(hashes[unfinished], word)
        positions, left = positions + _WORD_BYTES, left - _WORD_BYTES
        if not (more := left > 0).all():
            unfinished = np.arange(len(values))[unfinished][more]
            positions, left = positions[more], left[more]
    return hashes


def _hash_equal_lengths(text: NDArray[np.uint8], count: int, length: int) -> Hashes:
    """Compute the same hashes faster, since the words lie at even distances."""
    hashes: Hashes = np.full(count, length, np.uint64) * _MULTIPLIER
    for start in range(0, length, _WORD_BYTES):
        word: Hashes = np.ndarray((count,), "<u8", text.data, start, (length,))
        left = length - start
        hashes = _mix(hashes, word if left >= _WORD_BYTES else word & _FIRST_BYTES[left])
    return hashes


def _hash_one(text: str | bytes) -> int:
    """Compute the same hash in plain Python, which is ten times as fast for a single key."""
    raw = text.encode() if isinstance(text, str) else text
    multiplier, modulus = int(_MULTIPLIER), 1 << 64
    value = len(raw) * multiplier % modulus
    for start in range(0, len(raw), _WORD_BYTES):
        word = int.from_bytes(raw[start : start + _WORD_BYTES], "little")
        value = (value ^ word) * multiplier % modulus
        value ^= value >> 32
    return value


def _mix(hashes: Hashes, word: Hashes) -> Hashes:
    mixed: Hashes = hashes ^ word
    mixed *= _MULTIPLIER
    mixed ^= mixed >> np.uint64(32)
    return mixed
