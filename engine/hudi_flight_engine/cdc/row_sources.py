"""One side's rows of a file group: first listed by identity, then fetched if they changed."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol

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
from hudi_flight_engine.cdc.matching import IDENTITY, FileGroupId, SnapshotSlices, index_identities
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.index.lookup import KeySearch, StoredVersions, find_versions
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.file_group_reader import count_live_rows, open_slice
from hudi_flight_engine.read.key_index import KeyRun, block_versions, count_versions
from hudi_flight_engine.read.merger import KEY, KIND, RecordMerger, VersionKind
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.read.scan import Piece
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spill import RowSet
from hudi_flight_engine.schema.columns import RECORD_KEY, SEQUENCE_NUMBER
from hudi_flight_engine.timeline.file_system_view import FileSlice

DECODED_GROWTH = 8
"""Decoding and comparing rows takes at most about this many times their stored size."""

Picked = Iterator[tuple[pa.Table, Indices]]
"""Rows, and for each its position among the identities that were asked for."""


class Source(Protocol):
    @property
    def file_slice(self) -> FileSlice: ...

    def count(self) -> int:
        """The most rows that `pieces` gives."""

    def pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        """The rows that match the filter."""

    def pick(self, identities: pa.Table, columns: Sequence[str]) -> list[Picked]:
        """Some of those rows, in pieces that can be read in parallel."""


Task = tuple[Source, Callable[[], list[Iterator[pa.Table]]]]
"""A source, and what opens some pieces of it."""


@dataclass(frozen=True)
class WholeSlice:
    reader: SnapshotReader
    file_slice: FileSlice
    predicate: Predicate | None

    def count(self) -> int:
        return count_live_rows(self.reader, self.file_slice)

    def pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        predicate = self.predicate

        def matching(rows: pa.Table) -> pa.Table:
            return rows.filter(predicate.evaluate(rows)).select(columns) if predicate else rows

        needed = distinct(*columns, *sorted(predicate.columns if predicate else ()))
        pieces = open_slice(self.reader, self.file_slice, needed, predicate)
        return [map(matching, piece) for piece in pieces]

    def pick(self, identities: pa.Table, columns: Sequence[str]) -> list[Picked]:
        wanted = index_identities(identities)

        def picked(rows: pa.Table) -> tuple[pa.Table, Indices]:
            ours, theirs = index_identities(rows).matches(wanted)
            ours, firsts = np.unique(ours, return_index=True)  # rows may share an identity
            return take(rows.select(columns), ours), theirs[firsts]

        pieces = self.pieces(distinct(*columns, *IDENTITY.names))
        return [map(picked, filter(len, piece)) for piece in pieces]


def read_all(
    runtime: Runtime, reader: SnapshotReader, tasks: Iterable[Task]
) -> Generator[pa.Table, None, None]:
    """The tables of all the pieces, in no set order, read on the shared threads."""

    def opened(task: Task) -> list[Piece]:
        pieces = task[1]()
        return [Piece(piece, task[0].file_slice.size // len(pieces)) for piece in pieces]

    storage = reader.snapshot.state.storage
    pieces = runtime.map(opened, tasks, storage, lambda task: task[0].file_slice.size)
    tables = runtime.interleave(chain.from_iterable(pieces), storage, attrgetter("size"))
    with closing(pieces), closing(tables):
        yield from tables


def distinct(*names: str) -> list[str]:
    return list(dict.fromkeys(names))


# TODO fold into a docstring (cdc.grown):
# A slice that only gained log blocks, of which only the keys in those blocks can have changed.
#
# The key index says where each of them lived, so an update reads nothing but the new blocks. Older
# files are opened for the values of deleted rows, and for a filter.


# A row's place is one of these, or its position among the entries of the new blocks.
_IN_BASE, _IN_OLD_LOGS = -2, -1


@dataclass(frozen=True)
class Growth:
    reader: SnapshotReader
    file_slice: FileSlice
    """As it was."""
    old: list[LogFileBlock]
    new: list[LogFileBlock]

    @classmethod
    def of(cls, then: SnapshotSlices, now: SnapshotSlices, group: FileGroupId) -> "Growth | None":
        """None if more happened to the group, or much, or if its rows merge column by column."""
        before, after = then.slices.get(group), now.slices.get(group)
        if not (before and after) or _base_path(before) != _base_path(after):
            return None
        old, blocks = then.reader.log_blocks(before), now.reader.log_blocks(after)
        kept, new = blocks[: len(old)], blocks[len(old) :]
        if not new or [one.identity for one in kept] != [one.identity for one in old]:
            return None
        if now.reader.config.merging.fill or any(one.is_partial for one in blocks):
            return None
        fits = DECODED_GROWTH * sum(one.size for one in new) <= now.reader.memory.step_bytes
        return cls(then.reader, before, old, new) if fits else None

    def new_versions(self) -> pa.Table:
        return pa.concat_tables(map(self.reader.block_versions, self.new))

    def live_rows(self, runtime: Runtime) -> tuple[pa.Table, pa.Table] | None:
        """The identities of the new blocks' keys, before and after. None if one is doubled."""
        new = self.new_versions()
        new_codes, keys = dictionary_encode(new[KEY])
        found = look_up(self.reader, runtime, keys, self.file_slice)
        in_base = np.asarray(found.versions[KIND]) == VersionKind.BASE
        before = RecordMerger.from_versions(found.versions, found.rows, len(keys))
        if np.any(before.count(in_base) > 1):
            return None
        codes = np.concatenate([found.rows, new_codes])
        after = RecordMerger.from_versions(
            pa.concat_tables([found.versions, new]), codes, len(keys)
        )
        places = np.concatenate([np.where(in_base, _IN_BASE, _IN_OLD_LOGS), np.arange(len(new))])

        def identities(contest: RecordMerger) -> pa.Table:
            # The place stands in for the sequence number, which would have to be read.
            live = np.flatnonzero(contest.live)
            parts: Any = pa.array(places[live]).cast(pa.string()), self.file_slice.file_id, " "
            numbers = pc.binary_join_element_wise(*parts)
            return pa.table([keys.take(codes[live]), numbers], schema=IDENTITY)

        return identities(before), identities(after)

    def rows_at(self, identities: pa.Table, columns: Sequence[str]) -> Picked:
        places = _places(identities)
        for place, read in ((_IN_BASE, self._from_base), (_IN_OLD_LOGS, self._from_old_logs)):
            if len(members := np.flatnonzero(places == place)):
                for rows, positions in read(take(identities, members)[RECORD_KEY], columns):
                    yield rows, members[positions]
        first = 0
        for block in self.new if np.any(places >= 0) else ():
            count = count_versions(self.reader, block)
            if len(members := np.flatnonzero((places >= first) & (places < first + count))):
                yield (
                    take(self.reader.read_block_rows(block, columns), places[members] - first),
                    members,
                )
            first += count

    def _from_base(self, keys: AnyArray, columns: Sequence[str]) -> Picked:
        unmerged, needed = replace(self.file_slice, logs=()), distinct(RECORD_KEY, *columns)
        pieces = open_slice(self.reader, unmerged, needed, keys=KeyRun.from_keys(keys))
        for rows in chain.from_iterable(pieces):
            yield rows.select(list(columns)), positions_in(rows[RECORD_KEY], keys)

    def _from_old_logs(self, keys: AnyArray, columns: Sequence[str]) -> Picked:
        versions, codes, hits = [], [], []
        for block in self.old:
            stored = block_versions(self.reader, block)
            found = positions_in(stored[KEY], keys)
            hits.append(np.flatnonzero(found >= 0))
            versions.append(take(stored, hits[-1]))
            codes.append(found[hits[-1]])
        live = RecordMerger.from_versions(
            pa.concat_tables(versions), np.concatenate(codes), len(keys)
        ).live
        per_block = np.split(live, np.cumsum(list(map(len, hits)))[:-1])
        for block, own_hits, own_codes, wins in zip(self.old, hits, codes, per_block, strict=True):
            if wins.any():
                yield (
                    take(self.reader.read_block_rows(block, columns), own_hits[wins]),
                    own_codes[wins],
                )


@dataclass(frozen=True)
class GrownSlice:
    """The rows, before or after a growth, that have the keys of its new blocks."""

    growth: Growth
    identities: RowSet
    predicate: Predicate | None

    @property
    def file_slice(self) -> FileSlice:
        return self.growth.file_slice

    def count(self) -> int:
        return len(self.identities)

    def pieces(self, columns: Sequence[str]) -> list[Iterator[pa.Table]]:
        """Only identities can be asked for."""
        return [(self._matching(rows).select(columns) for rows in self.identities)]

    def pick(self, identities: pa.Table, columns: Sequence[str]) -> list[Picked]:
        return [self.growth.rows_at(identities, columns)]

    def _matching(self, identities: pa.Table) -> pa.Table:
        if (predicate := self.predicate) is None:
            return identities
        matches = np.zeros(len(identities), np.bool_)
        columns = distinct(RECORD_KEY, *sorted(predicate.columns))
        for rows, positions in self.growth.rows_at(identities, columns):
            matches[positions] = to_mask(predicate.evaluate(rows))
        return identities.filter(pa.array(matches))


def look_up(
    reader: SnapshotReader, runtime: Runtime, keys: AnyArray, *slices: FileSlice
) -> StoredVersions:
    """Every stored version of some distinct keys."""
    no_rows = reader.versions_of_base(reader.full_schema.empty_table())
    blanks = (pa.nulls(len(keys), field.type) for field in list(no_rows.schema)[1:])
    batch = pa.table([keys, *blanks], schema=no_rows.schema)
    everything: Indices = np.arange(len(keys))
    return find_versions(
        reader, runtime, batch, [KeySearch(batch, everything, slices)] if len(keys) else []
    )


def _places(identities: pa.Table) -> Indices:
    numbers: Any = identities[SEQUENCE_NUMBER]
    parts: Any = pc.split_pattern(numbers, " ", max_splits=1)
    return np.asarray(pc.list_element(parts, 0).cast(pa.int64()))


def _base_path(file_slice: FileSlice) -> str | None:
    return file_slice.base.path if file_slice.base else None
