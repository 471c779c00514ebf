"""Matching the file groups and the rows of two snapshots. Change queries and `restore` use it.

A row's *identity* is its record key and its `_hoodie_commit_seqno`. Every write of a row gives it a
new sequence number, and compaction and clustering keep it. So a row with the same identity in both
snapshots is unchanged, wherever it has moved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    consolidate,
    dictionary_encode,
    filter_rows,
    rebatch,
    to_mask,
)
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.schema.columns import (
    RECORD_KEY,
    SEQUENCE_NUMBER,
    NodeKind,
    child_arrays,
    decoded,
    is_bytes,
    node_kind,
)
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice

IDENTITY = pa.schema({RECORD_KEY: pa.string(), SEQUENCE_NUMBER: pa.string()})
ROW_BYTES = 128
"""About how much memory it takes to compare one row."""

_MATCHING_OVERHEAD = 3
"""Comparing rows takes this many times their size."""
_ROWS_PER_NEW_ROW = 8
"""Setting the new rows aside pays while they are at most one in this many."""
_BYTES = pa.large_binary()


# File groups


@dataclass(frozen=True)
class SnapshotSlices:
    """One side of a comparison: a snapshot's reader, and its slices by file group."""

    reader: SnapshotReader
    slices: dict[FileGroupId, FileSlice]

    @classmethod
    def from_slices(cls, reader: SnapshotReader, slices: Iterable[FileSlice]) -> SnapshotSlices:
        return cls(reader, {one.group: one for one in slices})

    def select(self, groups: Iterable[FileGroupId]) -> list[FileSlice]:
        """Return the slices of those groups that exist on this side."""
        return [self.slices[group] for group in groups if group in self.slices]


def has_changed(then: SnapshotSlices, now: SnapshotSlices, group: FileGroupId) -> bool:
    """Whether a file group has other files or log blocks than it had."""
    old, new = then.slices.get(group), now.slices.get(group)
    if not (old and new and [one.path for one in old.files] == [one.path for one in new.files]):
        return True
    # On HDFS, a log grows under the same name.
    return len(then.reader.log_blocks(old)) != len(now.reader.log_blocks(new))


def group_by_key_scope(
    config: TableConfig, groups: Iterable[FileGroupId]
) -> dict[str, list[FileGroupId]]:
    """Group file groups by where a key is unique: in its partition, or in the whole table."""
    scopes = defaultdict(list)
    for group in groups:
        scopes["" if config.global_keys else group[0]].append(group)
    return scopes


# Rows


class RowMatcher:
    """Finds the rows that only one of two snapshots has.

    `rows` come from both, as `is_past` tells, and must include all the rows of their keys. Rows
    with equal `identities` are the same row, and a null equals nothing.
    """

    def __init__(self, rows: pa.Table, is_past: Mask, identities: pa.ChunkedArray[Any]) -> None:
        self._keys, _ = dictionary_encode(rows[RECORD_KEY])
        codes, _ = dictionary_encode(identities)
        is_on_both_sides = _count_codes(codes, is_past) == _count_codes(codes, ~is_past)
        self.differs: Mask = ~(to_mask(identities.is_valid()) & is_on_both_sides[codes])

    def count_per_key(self, among: Mask) -> Indices:
        """For each key, count how many of the chosen rows have it."""
        return _count_codes(self._keys, among)

    def count_per_row(self, among: Mask) -> Indices:
        """For each row, count how many of the chosen rows have its key."""
        return self.count_per_key(among)[self._keys]


def join_identities(rows: pa.Table) -> pa.ChunkedArray[Any]:
    """Give each identity as one string. With no sequence number nothing is known, so it is null."""
    parts: Any = rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " "
    joined: pa.ChunkedArray[Any] = pc.binary_join_element_wise(*parts)
    return joined


def index_identities(rows: pa.Table) -> KeyRun:
    """Build a run in which rows can be found by their identities."""
    parts: Any = rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " "
    return KeyRun.from_keys(pc.binary_join_element_wise(*parts, null_handling="replace"))


def find_rows_to_match(rows: pa.Table, is_past: Mask) -> Mask:
    """Narrow down the rows that may differ, without hashing them all.

    A rewrite keeps the order of the rows that it leaves alone. So the keys of the newest rows are
    set aside, and if the rest are equal in order, only those keys need matching.
    """
    numbers, keys = rows[SEQUENCE_NUMBER], rows[RECORD_KEY]
    everything = np.ones(len(rows), np.bool_)
    if numbers.null_count or not is_past.any():
        return everything
    is_new = pc.greater(numbers, pc.max(numbers.filter(pa.array(is_past))))
    if _ROWS_PER_NEW_ROW * np.count_nonzero(to_mask(is_new)) > len(rows):
        return everything
    aside = to_mask(pc.is_in(keys, value_set=keys.filter(is_new)))
    identities = rows.select(IDENTITY.names)
    past, present = (filter_rows(identities, side & ~aside) for side in (is_past, ~is_past))
    return aside if past.equals(present) else everything


def partition_by_key(
    tables: Iterable[pa.Table], total_bytes: Callable[[], int], step: int
) -> Iterator[pa.Table]:
    """Divide rows into buckets that fit in `step` bytes, each with all the rows of its keys.

    If they need more than one, they go by way of the disk. Only then is `total_bytes` called.
    """
    rest = rebatch(tables, max(1, step // _MATCHING_OVERHEAD))
    first = list(islice(rest, 2))
    if len(first) < 2:
        return map(consolidate, first)
    shuffle = Shuffle(total_bytes(), step)
    for rows in chain(first, rest):
        shuffle.add(rows, rows[RECORD_KEY])
    return iter(shuffle)


def _count_codes(codes: Indices, among: Mask) -> Indices:
    return np.bincount(codes[among], minlength=len(codes))


# Values


def serialize_rows(rows: pa.Table) -> pa.ChunkedArray[Any]:
    """Turn each row, of any types, into bytes that are equal exactly when the rows are.

    It is for tables that merge column by column, where values can change under the same identity.
    """
    return pa.chunked_array([_join_columns(batch.columns) for batch in rows.to_batches()], _BYTES)


def _join_columns(columns: Any) -> Any:
    parts: Any = [*map(_serialize_with_length, columns), pa.scalar(b"", _BYTES)]
    return pc.binary_join_element_wise(*parts)


def _serialize_with_length(values: Any) -> Any:
    """Put each value after its length, so that no two run into each other. A null is a dash."""
    content = _serialize_values(decoded(values))
    length = pc.binary_length(content).cast(pa.string()).cast(_BYTES)
    parts: Any = length, content, pa.scalar(b":", _BYTES)
    null: Any = pa.scalar(b"-", _BYTES)
    return pc.if_else(values.is_valid(), pc.binary_join_element_wise(*parts), null)


def _serialize_values(values: Any) -> Any:
    kind = node_kind(values.type)
    if kind is NodeKind.LEAF:
        if pa.types.is_timestamp(values.type):
            values = values.cast(pa.int64())
        return (values if is_bytes(values.type) else values.cast(pa.large_string())).cast(_BYTES)
    items = _join_columns(child_arrays(values).values())
    if kind is NodeKind.STRUCT:
        return items
    lengths = np.diff(values.offsets.to_numpy()) * np.asarray(values.is_valid())
    offsets: Any = pa.array(np.r_[0, np.cumsum(lengths)])
    lists: Any = pa.LargeListArray.from_arrays(offsets, items)
    no_separator: Any = pa.scalar(b"", _BYTES)
    return pc.binary_join(lists, no_separator)
