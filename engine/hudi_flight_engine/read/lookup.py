"""The look-up, which reads the rows of given keys: snapshot, keys, locate, take.

It serves `Table.get`, and any snapshot read whose filter names keys. In a slice that has a
`SliceIndex`, it goes straight to the rows. The other slices are pruned as for a scan, and then
searched (see `key_search`).
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import consolidate, count_bytes, take
from hudi_flight_engine.arrow.binary import Hashes, hash_strings
from hudi_flight_engine.errors import TooLargeError
from hudi_flight_engine.expr.clauses import Predicate
from hudi_flight_engine.read.column_cache import is_cached, open_base_rows, read_block_positions
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.file_group_reader import merges_by_column, open_slice
from hudi_flight_engine.read.key_filter import KeyFilter
from hudi_flight_engine.read.key_index import is_cheap_look_up
from hudi_flight_engine.read.key_list import KeyList
from hudi_flight_engine.read.key_search import search_slice
from hudi_flight_engine.read.plan import LatestReader, ScanPlan, ScanRequest, bind_request
from hudi_flight_engine.read.pruning import prune_partitions, prune_slices
from hudi_flight_engine.read.scan import Scan, scan_plan
from hudi_flight_engine.read.slice_index import (
    SliceIndex,
    expand_ranges,
    find_index,
    is_index_due,
    update_index,
)
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.schema.columns import nulls
from hudi_flight_engine.timeline.file_system_view import FileGroupId, FileSlice
from hudi_flight_engine.timeline.state import TableState

Tables = Generator[pa.Table, None, None]
Piece = Iterator[pa.Table]
_SliceWithIndex = tuple[FileSlice, SliceIndex | None]

_JOINED_BYTES = 1 << 20
_PIECE_BYTES = 4 << 20
"""About how much is fetched to decode a chunk. It limits how many are fetched at once."""
_KEYS_PER_STEP = 10_000
_GETS_PER_BUDGET = 4
"""A step of a `get` holds all its rows, which may take this share of the memory budget."""


def open_read(
    state: TableState,
    request: ScanRequest,
    runtime: Runtime,
    refresh: Callable[[], TableState],
    latest: LatestReader | None = None,
) -> Scan:
    """Plan a read: a look-up if it names keys, and else as `open_scan` does."""
    # 1. Snapshot.
    plan = bind_request(state, request, runtime, latest)

    # 2. Keys: those of a `get`, or the only ones that the filter allows.
    if request.keys is None and not (request.query == "snapshot" and plan.key_filter):
        return scan_plan(plan, runtime, refresh)
    partitions = prune_partitions(plan.reader, plan.predicate, plan.list_partitions())
    slices = plan.list_slices(partitions)

    # 3 to 5. Locate, take and check the rows, when they are asked for: `Lookup._read_tables`.
    return Lookup(replace(plan, slices=slices), plan.key_filter, runtime, refresh)


class Lookup(Scan):
    """The rows of some keys. Those of a `get` come in the order of its keys."""

    is_look_up = True

    def __init__(
        self,
        plan: ScanPlan,
        keys: KeyFilter | None,
        runtime: Runtime,
        refresh: Callable[[], TableState],
    ) -> None:
        """A `get` has no `keys` if the table stores no record keys. It then scans every slice."""
        super().__init__(plan, runtime, refresh)
        self._keys = keys

    def split(self) -> list[str]:
        return [str(self.plan.whole_split())]

    def _read_tables(self) -> Tables:
        # 5. Check the rows that were found: by the filter, or against the keys of a `get`.
        plan, listed = self.plan, self.plan.predicate
        if not isinstance(listed, KeyList):
            with closing(self._find_rows(plan, self._keys)) as found:
                # A broken read of a part resumes only if the same batches come again. So its
                # batches are not joined: that goes by sizes in memory, which depend on the cache.
                for rows in found if plan.request.split else _join_small(found, _JOINED_BYTES):
                    yield _keep_matches(rows, listed).select(plan.columns)
        elif listed.count <= _KEYS_PER_STEP:
            yield from self._get_rows(plan, self._keys, listed)
        else:
            for start in range(0, listed.count, _KEYS_PER_STEP):
                some = listed.slice(start, _KEYS_PER_STEP)
                step = replace(plan, predicate=some)
                yield from self._get_rows(step, step.key_filter, some)

    def _get_rows(self, plan: ScanPlan, keys: KeyFilter | None, listed: KeyList) -> Tables:
        """Yield one step of a `get`. If it outgrows a batch, reserve memory and start over."""
        memory = self._runtime.memory
        rows = self._put_in_order(self._find_rows(plan, keys), listed, plan.reader.batch_bytes)
        if rows is not None:
            yield rows
            return
        room = memory.limit // _GETS_PER_BUDGET
        with memory.reserve(room + self._needed_bytes), memory.under_reservation():
            rows = self._put_in_order(self._find_rows(plan, keys), listed, room)
        if rows is None:
            raise TooLargeError(
                "the rows of these keys are too large to put in order within the memory limit; "
                "ask for fewer keys or columns, or scan with a filter"
            )
        with memory.reserve(count_bytes(rows)):  # a slow consumer holds no more than its rows
            yield rows

    def _find_rows(self, plan: ScanPlan, keys: KeyFilter | None) -> Tables:
        """Yield the live rows that have the keys, and perhaps a few others.

        They come slice by slice, in batches that do not depend on what is cached.
        """
        runtime, reader = self._runtime, plan.reader
        if keys is None:
            scan = Scan(replace(plan, columns=plan.columns_to_read), runtime, self._refresh)
            yield from scan._read_tables()
            return

        # 3. Locate the keys in each slice.
        indexes = self._find_indexes(plan, keys)
        open_pieces = partial(_open_pieces, plan, keys, _hash_keys(keys))
        if unindexed := [one for one, index in indexes if index is None]:
            inline = is_cheap_look_up(reader, len(keys.record_keys), unindexed)
            opened = runtime.map(open_pieces, indexes, reader.storage, _size_to_open, inline=inline)
            with runtime.memory.reserve(self._needed_bytes), closing(opened):
                yield from self._take_rows(chain.from_iterable(opened))
            return
        pieces = [piece for one in indexes for piece in open_pieces(one)]

        # 4. Take the rows. Only decoding them needs the threads, and memory.
        if all(map(is_cached, pieces)):
            yield from chain.from_iterable(pieces)
        else:
            with runtime.memory.reserve(self._needed_bytes):
                yield from self._take_rows(pieces)

    def _take_rows(self, pieces: Iterable[Piece]) -> Tables:
        """Yield the rows of the pieces in their order, while the threads decode the next ones."""
        reader = self.plan.reader
        start = partial(_read_ahead, max_bytes=reader.batch_bytes // 2)
        started = self._runtime.map(
            start, pieces, reader.storage, lambda _: _PIECE_BYTES, is_quick=is_cached
        )
        with closing(started):
            yield from chain.from_iterable(started)

    def _find_indexes(self, plan: ScanPlan, keys: KeyFilter) -> list[_SliceWithIndex]:
        """Return the slices that may hold a key, each with its index if it has or is due one."""
        reader = plan.reader
        found = [(one, find_index(reader, one, keys)) for one in plan.slices]
        if not (unindexed := [one for one, index in found if index is None]):
            return found
        unindexed = prune_slices(reader, keys.predicate, unindexed)
        new: dict[FileGroupId, SliceIndex | None] = dict.fromkeys(one.group for one in unindexed)
        if due := [one for one in unindexed if is_index_due(reader, one, keys)]:
            update = partial(update_index, reader, keys=keys)
            size = attrgetter("size")
            updated = self._runtime.map(update, due, reader.storage, size, inline=len(due) == 1)
            with self._runtime.memory.reserve(self._needed_bytes), closing(updated):
                new.update(zip((one.group for one in due), updated, strict=True))
        return [(one, index or new[one.group]) for one, index in found if index or one.group in new]

    def _put_in_order(self, found: Tables, keys: KeyList, room: int) -> pa.Table | None:
        """Match the rows that a `get` found with its keys, and give them in their order.

        Returns None if they take more bytes than `room`.
        """
        plan, tables, size = self.plan, [], 0
        with closing(found):
            for rows in _join_small(found, plan.reader.batch_bytes):
                tables.append(_keep_matches(rows, keys.rest))
                if (size := size + _measure(tables[-1])) > room:
                    return None
        if len(tables) == 1 and keys.is_one_key_of(tables[0]):
            return tables[0].select(plan.columns)

        schema = pa.schema(map(plan.reader.full_schema.field, plan.columns_to_read))
        rows = pa.concat_tables(tables) if tables else pa.Table.from_batches([], schema)
        by_key, starts, counts = keys.join(rows)
        if plan.request.keep_missing and not counts.all():
            by_key, starts = np.append(by_key, len(rows)), np.where(counts, starts, len(rows))
            counts = np.maximum(counts, 1)
            no_row = pa.table([nulls(1, field.type) for field in schema], schema=schema)
            rows = consolidate(pa.concat_tables([rows, no_row]))
        if size * int(counts.sum()) // max(1, len(rows)) > room:
            return None
        return take(rows, by_key[expand_ranges(starts, counts)]).select(plan.columns)


def _hash_keys(keys: KeyFilter) -> Hashes:
    """Return the distinct hashes of the record keys."""
    hashes = hash_strings(keys.record_keys)
    if len(hashes) > 1:
        hashes.sort()  # `np.unique` is several times slower
        hashes = hashes[np.append(True, hashes[1:] != hashes[:-1])]
    return hashes


def _open_pieces(
    plan: ScanPlan, keys: KeyFilter, hashes: Hashes, target: _SliceWithIndex
) -> list[Piece]:
    """Locate the keys in one slice, and return a lazy piece for each chunk or block with any."""
    (file_slice, index), reader, columns = target, plan.reader, plan.columns_to_read
    if index is None and merges_by_column(reader, reader.log_blocks(file_slice)):
        merged = open_slice(reader, file_slice, columns, plan.predicate)
        return [(_keep_matches(rows, plan.predicate) for rows in piece) for piece in merged]
    pieces = []
    located = index.locate(hashes) if index else search_slice(reader, file_slice, keys)
    for source, positions in located:
        if isinstance(source, LogFileBlock):
            pieces.append(read_block_positions(reader, source, positions, columns))
        else:
            pieces += open_base_rows(reader, source, positions, columns)
    return pieces


def _size_to_open(target: _SliceWithIndex) -> int:
    file_slice, index = target
    return 0 if index else file_slice.size


def _read_ahead(piece: Piece, max_bytes: int) -> Piece:
    """Read a piece now, or if it is large, until this many bytes of it are in memory."""
    tables, size = [], 0
    for rows in piece:
        tables.append(rows)
        if (size := size + rows.get_total_buffer_size()) > max_bytes:
            break
    return chain(tables, piece)


def _keep_matches(rows: pa.Table, predicate: Predicate | None) -> pa.Table:
    if predicate is None:
        return rows
    matches: Any = predicate.evaluate(rows)
    return rows.filter(matches) if any(one.false_count for one in matches.chunks) else rows


def _measure(rows: pa.Table) -> int:
    """Return about how many bytes the rows take."""
    size = rows.get_total_buffer_size()  # quick, but for a slice it counts the whole cache entry
    return size if size <= _JOINED_BYTES else count_bytes(rows)


def _join_small(tables: Iterable[pa.Table], max_bytes: int) -> Iterator[pa.Table]:
    """Join tables into batches of about this size, since each file gives only a few rows."""
    waiting: list[pa.Table] = []
    size = 0
    for rows in filter(len, tables):
        size += (added := rows.get_total_buffer_size())
        if waiting and size > max_bytes:
            yield _join(waiting)
            waiting, size = [], added
        waiting.append(rows)
    if waiting:
        yield _join(waiting)


def _join(tables: list[pa.Table]) -> pa.Table:
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables).combine_chunks()
