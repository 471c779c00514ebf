"""Grouping and sorting more rows than memory holds.

- `Shuffle` brings the rows of each key together, in no particular order.
- `external_sort` sorts rows by any columns, for clustering. The sort columns stay in memory.
- `external_sort_by_key` sorts entries, for the HFiles of the metadata table. An entry is a row
  whose first column is its key, as large binary. There may be too many keys to hold, so this one
  merges sorted runs. Its steps, `sort_by_key` and `merge_sorted`, also serve on their own.

All three keep their rows on disk through `spill`.
"""

from __future__ import annotations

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
    split_by_bytes,
    take,
    type_at,
)
from hudi_flight_engine.arrow.binary import hash_strings, value_offsets
from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.runtime.spill import RowSet, SpilledPartitions, SpillFile

_CHUNKS_PER_RUN = 16
_WORD_BYTES = 8
_LEADING_BYTES = np.array([2**64 - 2 ** (64 - 8 * n) for n in range(_WORD_BYTES + 1)], np.uint64)
"""Masks that keep the first 0 to 8 bytes of a big-endian word."""


class Shuffle:
    """Partitions rows on disk by the hash of their keys.

    Iterating over it yields tables of about `partition_bytes`. Each has all the rows of its keys,
    in the order in which they were added.
    """

    def __init__(self, total_bytes: int, partition_bytes: int) -> None:
        self._num_partitions = total_bytes // partition_bytes + 1
        self._partitions = SpilledPartitions()

    def add(self, rows: pa.Table, keys: AnyArray) -> None:
        numbers = (hash_strings(keys) >> np.uint64(32)) % np.uint64(self._num_partitions)
        self._partitions.add(rows.combine_chunks(), numbers)

    def __iter__(self) -> Iterator[pa.Table]:
        return (consolidate(pa.concat_tables(tables)) for _, tables in self._partitions)


def check_sortable(schema: pa.Schema, columns: Sequence[str]) -> None:
    """Refuse columns that `external_sort` cannot sort by."""
    for name in columns:
        kind = type_at(schema, name)
        if kind is None:
            advice = did_you_mean(name, schema.names)
            raise InvalidRequestError(f'no column "{name}" to sort by{advice}')
        if pa.types.is_nested(kind) or pa.types.is_null(kind):
            raise InvalidRequestError(f'cannot sort by "{name}", whose values have no order')


def external_sort(
    tables: Iterable[pa.Table], columns: Sequence[str], partition_bytes: int
) -> Iterator[pa.Table]:
    """Sort rows in ascending order, with NaN and then null last. Rows that tie keep their order.

    The sort columns alone give each row its rank. The rows are then partitioned on disk by ranges
    of rank, and put in order one partition at a time.
    """
    rows, ranks = _spill_and_rank(rebatch(tables, partition_bytes), columns)
    numbers = ranks * (rows.nbytes // partition_bytes + 1) // max(1, len(ranks))
    partitions, start = SpilledPartitions(), 0
    for piece in rows:
        partitions.add(piece, numbers[start : start + piece.num_rows])
        start += piece.num_rows
    del rows  # which frees its file
    for (_, pieces), (_, positions) in zip(partitions, group_positions(numbers), strict=True):
        yield take(pa.concat_tables(pieces), np.argsort(ranks[positions]))


def _spill_and_rank(tables: Iterable[pa.Table], columns: Sequence[str]) -> tuple[RowSet, Indices]:
    """Move the rows to disk, and find the position of each in the sorted order."""
    file, names = SpillFile(), [str(n) for n in range(len(columns))]
    chunks, values = [], []
    for rows in tables:
        chunks.append(file.put(rows))
        values.append(pa.table([column_at(rows, name) for name in columns], names=names))
    if not chunks:
        return RowSet(), np.empty(0, np.int64)
    order = pc.sort_indices(pa.concat_tables(values), [(name, "ascending") for name in names])
    return RowSet(tuple(chunks)), np.argsort(np.asarray(order))


def external_sort_by_key(entries: RowSet, run_bytes: int) -> Iterator[pa.Table]:
    """Sort entries by key, `run_bytes` at a time. Each table has all the entries of its keys."""
    if entries.nbytes <= run_bytes:
        return iter([sort_by_key(pa.concat_tables(entries))] if entries else [])
    file, chunk_bytes = SpillFile(), run_bytes // _CHUNKS_PER_RUN + 1
    runs = map(sort_by_key, rebatch(entries, run_bytes))
    spilled = [file.spill(split_by_bytes(run, chunk_bytes)) for run in runs]
    return _join_small_tables(merge_sorted(spilled), run_bytes // 2)


def sort_by_key(entries: pa.Table) -> pa.Table:
    """Sort entries in memory, into one chunk. Entries with the same key keep their order."""
    entries = entries.combine_chunks()
    return entries.take(_argsort_keys(key_column(entries))) if entries.num_rows > 1 else entries


def merge_sorted(runs: Iterable[Iterable[pa.Table]]) -> Iterator[pa.Table]:
    """Merge runs of sorted entries into one.

    Each table of the result has all the entries of its keys, in the order of the runs.
    """
    cursors = [_MergeCursor(iter(run)) for run in runs]
    while cursors := [cursor for cursor in cursors if cursor.loaded]:
        # All the entries below this key have been loaded from every run.
        limit = min((one.last_key for one in cursors if one.following is not None), default=None)
        taken = [piece for one in cursors for piece in one.take_before(limit) if piece.num_rows]
        if taken:
            yield taken[0] if len(taken) == 1 else sort_by_key(pa.concat_tables(taken))


def key_column(entries: pa.Table) -> Any:
    """Return the keys of some entries as one array."""
    return single_chunk(entries.column(0))


def mark_last_of_each_key(entries: pa.Table) -> Mask:
    """Return which of the sorted entries are the last with their key."""
    keys = key_column(entries)
    return np.append(np.asarray(pc.not_equal(keys[:-1], keys[1:])), True)


def count_keys_before(entries: pa.Table, key: bytes) -> int:
    """Return how many of the sorted entries have a key below this one."""
    keys = entries.column(0)
    return bisect_left(range(len(keys)), key, key=lambda n: keys[n].as_py())


class _MergeCursor:
    """A merge's position in one sorted run."""

    def __init__(self, run: Iterator[pa.Table]) -> None:
        self._run = (piece for piece in run if piece.num_rows)
        self.loaded: list[pa.Table] = []
        self.following = next(self._run, None)
        self._advance()

    @property
    def last_key(self) -> bytes:
        key: bytes = self.loaded[-1].column(0)[-1].as_py()
        return key

    def take_before(self, limit: bytes | None) -> list[pa.Table]:
        """Remove and return the loaded entries below `limit`, or with None, all of them.

        Those of the limit itself wait, since the following table may have more of them.
        """
        cuts = [len(one) if limit is None else count_keys_before(one, limit) for one in self.loaded]
        pairs = list(zip(self.loaded, cuts, strict=True))
        needs_more = self.last_key == limit
        self.loaded = [one.slice(cut) for one, cut in pairs if cut < len(one)]
        if needs_more:
            self._advance()
        return [one.slice(0, cut) for one, cut in pairs]

    def _advance(self) -> None:
        if self.following is not None:
            self.loaded.append(self.following)
            self.following = next(self._run, None)


def _argsort_keys(keys: Any) -> Indices:
    """Sort by the eight bytes that follow the prefix which all keys share, taken as a number.

    That is many times quicker than comparing strings, which only the ties then need.
    """
    low, high = min_max(keys)
    prefix_length = next((n for n, byte in enumerate(low) if byte != high[n]), len(low))
    words = _read_words(keys, prefix_length)
    order = np.argsort(words)
    (ties,) = (np.diff(words[order]) == 0).nonzero()
    if len(ties):
        is_tied = np.zeros(len(keys), np.bool_)
        is_tied[ties] = is_tied[ties + 1] = True
        tied = np.sort(order[is_tied])
        order[is_tied] = tied[np.asarray(pc.sort_indices(keys.take(tied)))]
    return order


def _read_words(keys: Any, start: int) -> NDArray[np.uint64]:
    """Return the eight bytes from `start` of each key, padded with zeros."""
    offsets = value_offsets(keys)
    text = np.zeros(offsets[-1] - offsets[0] + _WORD_BYTES, np.uint8)
    data = np.frombuffer(keys.buffers()[2] or b"", np.uint8)
    text[:-_WORD_BYTES] = data[offsets[0] : offsets[-1]]
    word_at: Any = np.ndarray((len(text) - _WORD_BYTES + 1,), ">u8", text.data, strides=(1,))
    words: NDArray[np.uint64] = word_at[offsets[:-1] - (offsets[0] - start)].astype(np.uint64)
    words &= _LEADING_BYTES[np.minimum(np.diff(offsets) - start, _WORD_BYTES)]
    return words


def _join_small_tables(tables: Iterable[pa.Table], min_bytes: int) -> Iterator[pa.Table]:
    """Join small tables. Unlike `rebatch` it cuts none, so the entries of a key stay together."""
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        size += table.nbytes
        if size >= min_bytes:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()
