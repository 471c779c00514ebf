"""The rows of a file group on one side of a comparison: listed first, and fetched if they changed.

In general that is a `WholeSlice`. A group that only gained a few log blocks has a shortcut, since
only the keys in those blocks can have changed. The key index says where each of them lived, so an
`AppendedSlice` reads nothing but the new blocks for an update. It opens older files only for the
values of deleted rows, and for a filter.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    dictionary_encode,
    positions_in,
    take,
    to_mask,
)
from hudi_flight_engine.cdc.matching import IDENTITY, SnapshotSlices, index_identities
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.index.lookup import KeySearch, StoredVersions, find_versions
from hudi_flight_engine.read.column_cache import read_block_positions
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.file_group_reader import count_live_rows, merges_by_column, open_slice
from hudi_flight_engine.read.key_index import KeyRun, count_versions, get_block_versions
from hudi_flight_engine.read.merger import KEY, KIND, RecordMerger, VersionKind
from hudi_flight_engine.read.scan import SlicePiece
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spill import RowSet
from hudi_flight_engine.schema.columns import RECORD_KEY, SEQUENCE_NUMBER
from hudi_flight_engine.storage.base import ReadableStorage
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice

Argument = TypeVar("Argument")

FetchedRows = Iterator[tuple[pa.Table, Indices]]
"""Tables of rows, each with its rows' positions among the identities that were asked for."""

COMPARISON_EXPANSION = 8
"""Decoding and comparing rows takes at most about this many times their stored size."""

# In an appended slice, a row's location is one of these, or its position in the new blocks.
_IN_BASE, _IN_OLD_LOGS = -2, -1


class ComparedSlice(Protocol):
    """The rows of one file group that take part in a comparison, on one side of it."""

    @property
    def file_slice(self) -> FileSlice: ...

    def count_rows(self) -> int:
        """Count the rows before the filter."""

    def open_pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        """Return the rows that match the filter, in pieces that can be read in parallel."""

    def fetch(self, identities: pa.Table, columns: Sequence[str]) -> list[FetchedRows]:
        """Return those of the rows that have these identities, likewise in pieces."""


def read_in_parallel(
    runtime: Runtime,
    storage: ReadableStorage,
    open_pieces: Callable[[ComparedSlice, Argument], list[Iterator[pa.Table]]],
    tasks: Iterable[tuple[ComparedSlice, Argument]],
) -> Generator[pa.Table, None, None]:
    """Open each task's pieces and read them, on the shared threads and in any order."""

    def open_task(task: tuple[ComparedSlice, Argument]) -> list[SlicePiece]:
        pieces = open_pieces(*task)
        return [SlicePiece(piece, task[0].file_slice.size // len(pieces)) for piece in pieces]

    opened = runtime.map(open_task, tasks, storage, lambda task: task[0].file_slice.size)
    tables = runtime.interleave(chain.from_iterable(opened), storage, attrgetter("size"))
    with closing(opened), closing(tables):
        yield from tables


@dataclass(frozen=True)
class WholeSlice:
    """All the live rows of a slice."""

    reader: SnapshotReader
    file_slice: FileSlice
    predicate: Predicate | None

    def count_rows(self) -> int:
        return count_live_rows(self.reader, self.file_slice)

    def open_pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        predicate = self.predicate

        def apply_filter(rows: pa.Table) -> pa.Table:
            return rows.filter(predicate.evaluate(rows)).select(columns) if predicate else rows

        needed = _distinct(*columns, *sorted(predicate.columns if predicate else ()))
        pieces = open_slice(self.reader, self.file_slice, needed, predicate)
        return [map(apply_filter, piece) for piece in pieces]

    def fetch(self, identities: pa.Table, columns: Sequence[str]) -> list[FetchedRows]:
        wanted = index_identities(identities)

        def pick(rows: pa.Table) -> tuple[pa.Table, Indices]:
            in_rows, in_wanted = index_identities(rows).matches(wanted)
            in_rows, firsts = np.unique(in_rows, return_index=True)  # rows may share an identity
            return take(rows.select(columns), in_rows), in_wanted[firsts]

        pieces = self.open_pieces(_distinct(*columns, *IDENTITY.names))
        return [map(pick, filter(len, piece)) for piece in pieces]


@dataclass(frozen=True)
class AppendedSlice:
    """The live rows that have the keys of some appended log blocks, before or after the append."""

    append: LogAppend
    identities: RowSet
    predicate: Predicate | None

    @property
    def file_slice(self) -> FileSlice:
        return self.append.file_slice

    def count_rows(self) -> int:
        return len(self.identities)

    def open_pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        """Only the columns of the identity can be asked for."""
        return [(self._apply_filter(rows).select(columns) for rows in self.identities)]

    def fetch(self, identities: pa.Table, columns: Sequence[str]) -> list[FetchedRows]:
        return [self.append.fetch(identities, columns)]

    def _apply_filter(self, identities: pa.Table) -> pa.Table:
        if (predicate := self.predicate) is None:
            return identities
        matches = np.zeros(len(identities), np.bool_)
        columns = _distinct(RECORD_KEY, *sorted(predicate.columns))
        for rows, positions in self.append.fetch(identities, columns):
            matches[positions] = to_mask(predicate.evaluate(rows))
        return identities.filter(pa.array(matches))


@dataclass(frozen=True)
class LogAppend:
    """The log blocks that a window added to a slice, when nothing else happened to it."""

    reader: SnapshotReader
    file_slice: FileSlice
    """The slice as it was before."""
    old_blocks: list[LogFileBlock]
    new_blocks: list[LogFileBlock]

    @classmethod
    def find(
        cls, then: SnapshotSlices, now: SnapshotSlices, group: FileGroupId
    ) -> LogAppend | None:
        """Find the blocks that a file group gained.

        Returns None if more happened, the blocks are large, or rows merge column by column.
        """
        before, after = then.slices.get(group), now.slices.get(group)
        if not (before and after) or _base_path(before) != _base_path(after):
            return None
        old, blocks = then.reader.log_blocks(before), now.reader.log_blocks(after)
        common, new = blocks[: len(old)], blocks[len(old) :]
        if not new or [one.identity for one in common] != [one.identity for one in old]:
            return None
        if merges_by_column(now.reader, blocks):
            return None
        fits = COMPARISON_EXPANSION * sum(one.size for one in new) <= now.reader.memory.step_bytes
        return cls(then.reader, before, old, new) if fits else None

    def read_new_versions(self) -> pa.Table:
        return pa.concat_tables(map(self.reader.read_block_versions, self.new_blocks))

    def list_live_rows(self, runtime: Runtime) -> tuple[pa.Table, pa.Table] | None:
        """List the identities of the live rows with the new blocks' keys, before and after.

        Returns None if the base file has one of those keys twice.
        """
        new = self.read_new_versions()
        new_codes, keys = dictionary_encode(new[KEY])
        old = find_key_versions(self.reader, runtime, keys, [self.file_slice])
        in_base = np.asarray(old.versions[KIND]) == VersionKind.BASE
        before = RecordMerger.from_versions(old.versions, old.rows, len(keys))
        if np.any(before.count(in_base) > 1):
            return None
        codes = np.concatenate([old.rows, new_codes])
        after = RecordMerger.from_versions(pa.concat_tables([old.versions, new]), codes, len(keys))
        locations = np.concatenate([np.where(in_base, _IN_BASE, _IN_OLD_LOGS), np.arange(len(new))])

        def list_identities(merger: RecordMerger) -> pa.Table:
            # The location stands in for the sequence number, which would have to be read.
            live = np.flatnonzero(merger.live)
            parts: Any = pa.array(locations[live]).cast(pa.string()), self.file_slice.file_id, " "
            numbers = pc.binary_join_element_wise(*parts)
            return pa.table([keys.take(codes[live]), numbers], schema=IDENTITY)

        return list_identities(before), list_identities(after)

    def fetch(self, identities: pa.Table, columns: Sequence[str]) -> FetchedRows:
        """Read the rows with some of the identities that `list_live_rows` gave."""
        locations = _parse_locations(identities)
        for location, read in ((_IN_BASE, self._fetch_base), (_IN_OLD_LOGS, self._fetch_old_logs)):
            if len(wanted := np.flatnonzero(locations == location)):
                for rows, positions in read(take(identities, wanted)[RECORD_KEY], columns):
                    yield rows, wanted[positions]
        first = 0
        for block in self.new_blocks if np.any(locations >= 0) else ():
            count = count_versions(self.reader, block)
            if len(wanted := np.flatnonzero((locations >= first) & (locations < first + count))):
                rows = self.reader.read_block_rows(block, columns)
                yield take(rows, locations[wanted] - first), wanted
            first += count

    def _fetch_base(self, keys: AnyArray, columns: Sequence[str]) -> FetchedRows:
        base_only, needed = replace(self.file_slice, logs=()), _distinct(RECORD_KEY, *columns)
        pieces = open_slice(self.reader, base_only, needed, keys=KeyRun.from_keys(keys))
        for rows in chain.from_iterable(pieces):
            yield rows.select(list(columns)), positions_in(rows[RECORD_KEY], keys)

    def _fetch_old_logs(self, keys: AnyArray, columns: Sequence[str]) -> FetchedRows:
        blocks = self.old_blocks
        versions, codes, positions = [], [], []
        for block in blocks:
            stored = get_block_versions(self.reader, block)
            found = positions_in(stored[KEY], keys)
            positions.append(np.flatnonzero(found >= 0))
            versions.append(take(stored, positions[-1]))
            codes.append(found[positions[-1]])
        all_versions, all_codes = pa.concat_tables(versions), np.concatenate(codes)
        live = RecordMerger.from_versions(all_versions, all_codes, len(keys)).live
        per_block = np.split(live, np.cumsum(list(map(len, positions)))[:-1])
        for block, in_block, in_keys, wins in zip(blocks, positions, codes, per_block, strict=True):
            if wins.any():
                tables = read_block_positions(self.reader, block, in_block[wins], columns)
                yield pa.concat_tables(tables), in_keys[wins]


def find_key_versions(
    reader: SnapshotReader, runtime: Runtime, keys: AnyArray, slices: Sequence[FileSlice]
) -> StoredVersions:
    """Look up bare, distinct keys in the key index, as a write looks up those of its rows."""
    schema = reader.build_base_versions(pa.Table.from_batches([], reader.full_schema)).schema
    blanks = (pa.nulls(len(keys), field.type) for field in list(schema)[1:])
    batch = pa.table([keys, *blanks], schema=schema)
    searches = [KeySearch(np.arange(len(keys)), slices)] if len(keys) else []
    return find_versions(reader, runtime, batch, searches)


def _parse_locations(identities: pa.Table) -> Indices:
    numbers: Any = identities[SEQUENCE_NUMBER]
    parts: Any = pc.split_pattern(numbers, " ", max_splits=1)
    return np.asarray(pc.list_element(parts, 0).cast(pa.int64()))


def _base_path(file_slice: FileSlice) -> str | None:
    return file_slice.base.path if file_slice.base else None


def _distinct(*names: str) -> list[str]:
    return list(dict.fromkeys(names))
