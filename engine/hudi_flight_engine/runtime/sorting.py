"""Sorting."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    Mask,
    column_at,
    consolidate,
    group_positions,
    min_max,
    rebatch,
    single_chunk,
    take,
    type_at,
)
from hudi_flight_engine.arrow.binary import value_offsets
from hudi_flight_engine.arrow.hashing import hash_strings
from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.runtime.spill import RowChunk, RowSet, SpillFile


class Shuffle:
    """Deals rows into shares on disk by the hash of their keys. A share keeps their order."""

    def __init__(self, total_bytes: int, share_bytes: int) -> None:
        self._shares: list[list[RowChunk]] = [[] for _ in range(total_bytes // share_bytes + 1)]
        self._file = SpillFile()

    def add(self, rows: pa.Table, keys: AnyArray) -> None:
        numbers = (hash_strings(keys) >> np.uint64(32)) % np.uint64(len(self._shares))
        rows = rows.combine_chunks()
        for number, members in group_positions(numbers):
            self._shares[number].append(self._file.put(take(rows, members)))

    def __iter__(self) -> Iterator[pa.Table]:
        for parts in filter(None, self._shares):
            yield consolidate(pa.concat_tables(part.load() for part in parts))


def check_sortable(schema: pa.Schema, columns: Sequence[str]) -> None:
    for name in columns:
        kind = type_at(schema, name)
        if kind is None:
            advice = did_you_mean(name, schema.names)
            raise InvalidRequestError(f'no column "{name}" to sort by{advice}')
        if pa.types.is_nested(kind) or pa.types.is_null(kind):
            raise InvalidRequestError(f'cannot sort by "{name}", whose values have no order')


def external_sort(
    tables: Iterable[pa.Table], columns: Sequence[str], share_bytes: int
) -> Iterator[pa.Table]:
    """Ascending, then NaN, then null. Rows that tie keep their order."""
    file = SpillFile()
    rows, ranks = _ranked(rebatch(tables, share_bytes), columns, file)
    shares = ranks * (rows.nbytes // share_bytes + 1) // max(1, len(ranks))

    dealt: dict[int, list[RowChunk]] = {}
    start = 0
    for piece in rows:
        for share, members in group_positions(shares[start : start + piece.num_rows]):
            dealt.setdefault(share, []).append(file.put(take(piece, members)))
        start += piece.num_rows
    for share, members in group_positions(shares):
        unsorted = pa.concat_tables(part.load() for part in dealt[share])
        yield take(unsorted, np.argsort(ranks[members]))


def _ranked(
    tables: Iterable[pa.Table], columns: Sequence[str], file: SpillFile
) -> tuple[RowSet, Indices]:
    """The rows, moved to the file, and the place of each in the order."""
    names = [str(n) for n in range(len(columns))]
    parts, values = [], []
    for rows in tables:
        parts.append(file.put(rows))
        values.append(pa.table([column_at(rows, name) for name in columns], names=names))
    if not parts:
        return RowSet(), np.empty(0, np.int64)
    order = pc.sort_indices(pa.concat_tables(values), [(name, "ascending") for name in names])
    return RowSet(tuple(parts)), np.argsort(np.asarray(order))


# TODO fold into a docstring (metadata.sorting):
# Putting entries in the order of their keys, which an HFile needs, in bounded memory.
#
# Entries are tables whose first column holds the keys, as large binary.


_WORD = 8
_LEADING_BYTES = np.array([2**64 - 2 ** (64 - 8 * n) for n in range(_WORD + 1)], np.uint64)


def sort_by_key(entries: pa.Table) -> pa.Table:
    """In one chunk. Entries with the same key keep their order."""
    entries = entries.combine_chunks()
    return entries.take(_order(key_column(entries))) if entries.num_rows > 1 else entries


def merge_sorted(runs: Iterable[Iterable[pa.Table]]) -> Iterator[pa.Table]:
    """Sorted runs as one. A piece has all the entries of its keys, in the order of the runs."""
    cursors = [_Cursor(iter(run)) for run in runs]
    while cursors := [cursor for cursor in cursors if cursor.pieces]:
        limit = min((one.last_key for one in cursors if one.following is not None), default=None)
        taken = [piece for one in cursors for piece in one.take_before(limit) if piece.num_rows]
        if taken:
            yield taken[0] if len(taken) == 1 else sort_by_key(pa.concat_tables(taken))


def mark_last_of_each_key(entries: pa.Table) -> Mask:
    """Which sorted entries are the last with their key."""
    keys = key_column(entries)
    return np.append(np.asarray(pc.not_equal(keys[:-1], keys[1:])), True)


def count_keys_before(entries: pa.Table, key: bytes) -> int:
    keys = entries.column(0)
    return bisect_left(range(len(keys)), key, key=lambda n: keys[n].as_py())


def key_column(entries: pa.Table) -> Any:
    return single_chunk(entries.column(0))


class _Cursor:
    def __init__(self, run: Iterator[pa.Table]) -> None:
        self._run = (piece for piece in run if piece.num_rows)
        self.pieces: list[pa.Table] = []
        self.following = next(self._run, None)
        self._advance()

    @property
    def last_key(self) -> bytes:
        key: bytes = self.pieces[-1].column(0)[-1].as_py()
        return key

    def take_before(self, limit: bytes | None) -> list[pa.Table]:
        """The limit itself waits, since the next piece may have it too."""
        cuts = [len(one) if limit is None else count_keys_before(one, limit) for one in self.pieces]
        pairs = list(zip(self.pieces, cuts, strict=True))
        is_spent = self.last_key == limit
        self.pieces = [one.slice(cut) for one, cut in pairs if cut < len(one)]
        if is_spent:
            self._advance()
        return [one.slice(0, cut) for one, cut in pairs]

    def _advance(self) -> None:
        if self.following is not None:
            self.pieces.append(self.following)
            self.following = next(self._run, None)


def _order(keys: Any) -> Indices:
    """Sorting numbers is many times quicker than sorting strings, which only ties then need."""
    low, high = min_max(keys)
    shared = next((n for n, byte in enumerate(low) if byte != high[n]), len(low))
    words = _words_at(keys, shared)
    order = np.argsort(words)
    (ties,) = (np.diff(words[order]) == 0).nonzero()
    if len(ties):
        is_tied = np.zeros(len(keys), np.bool_)
        is_tied[ties] = is_tied[ties + 1] = True
        tied = np.sort(order[is_tied])
        order[is_tied] = tied[np.asarray(pc.sort_indices(keys.take(tied)))]
    return order


def _words_at(keys: Any, skipped: int) -> NDArray[np.uint64]:
    offsets = value_offsets(keys)
    text = np.zeros(offsets[-1] - offsets[0] + _WORD, np.uint8)
    text[:-_WORD] = np.frombuffer(keys.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    word_at: Any = np.ndarray((len(text) - _WORD + 1,), ">u8", text.data, strides=(1,))
    words = word_at[offsets[:-1] - (offsets[0] - skipped)].astype(np.uint64)
    kept: NDArray[np.uint64] = words & _LEADING_BYTES[np.minimum(np.diff(offsets) - skipped, _WORD)]
    return kept
