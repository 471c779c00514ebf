"""The file slices of two snapshots, side by side."""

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
from hudi_flight_engine.read.reader import SnapshotReader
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
from hudi_flight_engine.timeline.file_system_view import FileSlice

FileGroupId = tuple[str, str]
"""A partition path and a file id."""


@dataclass(frozen=True)
class SnapshotSlices:
    reader: SnapshotReader
    slices: dict[FileGroupId, FileSlice]

    @classmethod
    def from_slices(cls, reader: SnapshotReader, slices: Iterable[FileSlice]) -> "SnapshotSlices":
        return cls(reader, {one.group: one for one in slices})

    def select(self, groups: Iterable[FileGroupId]) -> list[FileSlice]:
        return [self.slices[group] for group in groups if group in self.slices]


def has_changed(then: SnapshotSlices, now: SnapshotSlices, group: FileGroupId) -> bool:
    old, new = then.slices.get(group), now.slices.get(group)
    if not (old and new and [one.path for one in old.files] == [one.path for one in new.files]):
        return True
    # On HDFS, a log grows under the same name.
    return len(then.reader.log_blocks(old)) != len(now.reader.log_blocks(new))


def group_by_key_scope(
    config: TableConfig, groups: Iterable[FileGroupId]
) -> dict[str, list[FileGroupId]]:
    """Sets of file groups, within each of which equal keys mean the same row."""
    scopes = defaultdict(list)
    for group in groups:
        scopes["" if config.global_keys else group[0]].append(group)
    return scopes


IDENTITY = pa.schema({RECORD_KEY: pa.string(), SEQUENCE_NUMBER: pa.string()})

ROW_BYTES = 128
"""About what comparing one row takes."""

_FEW = 8
"""Setting rows aside pays while they are at most one in so many."""
_GROWTH = 3
"""Comparing rows takes this many times their size."""


class RowMatcher:
    """Of rows from both snapshots, among them all the rows of their keys."""

    def __init__(self, rows: pa.Table, is_past: Mask, versions: "pa.ChunkedArray[Any]") -> None:
        """Rows with equal `versions` are the same row. A null equals nothing."""
        self._keys, _ = dictionary_encode(rows[RECORD_KEY])
        codes, _ = dictionary_encode(versions)
        is_on_both_sides = _count(codes, is_past) == _count(codes, ~is_past)
        self.differs: Mask = ~(to_mask(versions.is_valid()) & is_on_both_sides[codes])

    def count_per_key(self, among: Mask) -> Indices:
        """How many of the chosen rows each key has."""
        return _count(self._keys, among)

    def per_row(self, among: Mask) -> Indices:
        """For each row, how many of the chosen rows have its key."""
        return self.count_per_key(among)[self._keys]


def worth_matching(rows: pa.Table, is_past: Mask) -> Mask:
    """A rewrite keeps the order of the rows that it leaves alone, so most need no hashing.

    The keys of the newest rows are set aside. If the rest are equal in order, they are left out.
    """
    numbers, keys = rows[SEQUENCE_NUMBER], rows[RECORD_KEY]
    everything = np.ones(len(rows), np.bool_)
    if numbers.null_count or not is_past.any():
        return everything
    is_new = pc.greater(numbers, pc.max(numbers.filter(pa.array(is_past))))
    if _FEW * np.count_nonzero(to_mask(is_new)) > len(rows):
        return everything
    aside = to_mask(pc.is_in(keys, value_set=keys.filter(is_new)))
    identities = rows.select(IDENTITY.names)
    past, present = (filter_rows(identities, side & ~aside) for side in (is_past, ~is_past))
    return aside if past.equals(present) else everything


def index_identities(rows: pa.Table) -> KeyRun:
    """For finding rows by their identities."""
    parts: Any = rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " "
    return KeyRun.from_keys(pc.binary_join_element_wise(*parts, null_handling="replace"))


def join_identities(rows: pa.Table) -> "pa.ChunkedArray[Any]":
    """Each identity as one string. Null with no sequence number, since then nothing is known."""
    parts: Any = rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " "
    joined: pa.ChunkedArray[Any] = pc.binary_join_element_wise(*parts)
    return joined


def partition_by_key(
    tables: Iterable[pa.Table], total_bytes: Callable[[], int], step: int
) -> Iterator[pa.Table]:
    """Each share has all the rows of its keys. Several go by way of the disk."""
    rest = rebatch(tables, max(1, step // _GROWTH))
    first = list(islice(rest, 2))
    if len(first) < 2:
        return map(consolidate, first)
    shuffle = Shuffle(total_bytes(), step)
    for rows in chain(first, rest):
        shuffle.add(rows, rows[RECORD_KEY])
    return iter(shuffle)


def _count(codes: Indices, among: Mask) -> Indices:
    return np.bincount(codes[among], minlength=len(codes))


_BYTES = pa.large_binary()


def serialize_rows(rows: pa.Table) -> "pa.ChunkedArray[Any]":
    return pa.chunked_array([_joined(batch.columns) for batch in rows.to_batches()], _BYTES)


def _joined(columns: Any) -> Any:
    parts: Any = [*map(_delimited, columns), pa.scalar(b"", _BYTES)]
    return pc.binary_join_element_wise(*parts)


def _delimited(values: Any) -> Any:
    """Each value after its length, so that no two run into each other. A null has no length."""
    content = _content(decoded(values))
    length = pc.binary_length(content).cast(pa.string()).cast(_BYTES)
    parts: Any = length, content, pa.scalar(b":", _BYTES)
    absent: Any = pa.scalar(b"-", _BYTES)
    return pc.if_else(values.is_valid(), pc.binary_join_element_wise(*parts), absent)


def _content(values: Any) -> Any:
    kind = node_kind(values.type)
    if kind is NodeKind.LEAF:
        if pa.types.is_timestamp(values.type):
            values = values.cast(pa.int64())
        return (values if is_bytes(values.type) else values.cast(pa.large_string())).cast(_BYTES)
    items = _joined(child_arrays(values).values())
    if kind is NodeKind.STRUCT:
        return items
    lengths = np.diff(values.offsets.to_numpy()) * np.asarray(values.is_valid())
    offsets: Any = pa.array(np.r_[0, np.cumsum(lengths)])
    lists: Any = pa.LargeListArray.from_arrays(offsets, items)
    nothing: Any = pa.scalar(b"", _BYTES)
    return pc.binary_join(lists, nothing)
