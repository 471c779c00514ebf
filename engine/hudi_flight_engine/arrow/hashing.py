"""64-bit hashes of strings. They stay in memory and only narrow a search, so any would do."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import AnyArray, Indices, dictionary_encode

Hashes = NDArray[np.uint64]

_WORD = 8
_STEP_ROWS = 1 << 15
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(_WORD + 1)], np.uint64)


def hash_strings(values: AnyArray) -> Hashes:
    chunks: Any = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    hashes = [
        _hash(chunk.slice(start, _STEP_ROWS))  # small steps stay in the processor's cache
        for chunk in chunks
        for start in range(0, len(chunk), _STEP_ROWS)
    ]
    return np.concatenate([np.empty(0, np.uint64), *hashes])


def factorize_strings(values: "pa.ChunkedArray[Any]") -> tuple[Indices, int]:
    """A number for each value, counting from 0 and shared by equal ones; and how many there are.

    Sorting hashes is much quicker than a table of strings, which only the few that repeat need.
    """
    hashes = hash_strings(values)
    order = np.argsort(hashes)
    (repeats,) = (np.diff(hashes[order]) == 0).nonzero()
    if len(repeats) == 0:
        return np.arange(len(values)), len(values)
    is_doubtful = np.zeros(len(values), np.bool_)
    is_doubtful[order[repeats]] = is_doubtful[order[repeats + 1]] = True
    shared, distinct = dictionary_encode(values.filter(pa.array(is_doubtful)))
    codes = np.cumsum(~is_doubtful) + (len(distinct) - 1)
    codes[is_doubtful] = shared
    return codes, len(distinct) + len(values) - len(shared)


def _hash(values: Any) -> Hashes:
    """Folds in the first word of every string, then the second of those that have one, …"""
    _, offset_buffer, data = values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(values) + 1, 4 * values.offset)
    text = np.zeros(offsets[-1] - offsets[0] + _WORD, np.uint8)
    text[:-_WORD] = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    lengths = np.diff(offsets)
    if (lengths == lengths[0]).all():
        return _hash_of_one_length(text, len(values), int(lengths[0]))
    word_at: Hashes = np.ndarray((len(text) - _WORD + 1,), "<u8", text.data, strides=(1,))

    places = (offsets[:-1] - offsets[0]).astype(np.int64)
    left = lengths.astype(np.int64)
    hashes: Hashes = left.astype(np.uint64) * _MULTIPLIER
    unfinished: Any = slice(None)
    while len(left):
        word = word_at[places] & _FIRST_BYTES[np.minimum(left, _WORD)]
        hashes[unfinished] = _mixed(hashes[unfinished], word)
        places, left = places + _WORD, left - _WORD
        if not (more := left > 0).all():
            unfinished = np.arange(len(values))[unfinished][more]
            places, left = places[more], left[more]
    return hashes


def _hash_of_one_length(text: NDArray[np.uint8], count: int, length: int) -> Hashes:
    """The same hashes, faster, since the words lie at even distances."""
    hashes: Hashes = np.full(count, length, np.uint64) * _MULTIPLIER
    for start in range(0, length, _WORD):
        word: Hashes = np.ndarray((count,), "<u8", text.data, start, (length,))
        left = length - start
        hashes = _mixed(hashes, word if left >= _WORD else word & _FIRST_BYTES[left])
    return hashes


def _mixed(hashes: Hashes, word: Hashes) -> Hashes:
    mixed: Hashes = hashes ^ word
    mixed *= _MULTIPLIER
    mixed ^= mixed >> np.uint64(32)
    return mixed
