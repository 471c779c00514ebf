"""The keys that come to and leave file groups, sorted for the record index in bounded memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    group_positions,
    rebatch,
    single_chunk,
    split_by_bytes,
)
from hudi_flight_engine.metadata.index_files import entries_of
from hudi_flight_engine.metadata.keys import group_numbers
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.runtime.sorting import (
    key_column,
    mark_last_of_each_key,
    merge_sorted,
    sort_by_key,
)
from hudi_flight_engine.runtime.spill import RowChunk, RowSet, SpillFile
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import FileSlice

_PLACE_BITS = 28
_PIECES_OF_A_RUN = 16


class Event(IntEnum):
    """Bits, of which the highest says where a key is in the end."""

    LEFT = 1
    STAYED = 2
    CAME = 4


class Settled(NamedTuple):
    """What the events of some keys amount to."""

    entries: pa.Table
    new: Any
    """The keys that came without having left any place, so that the index should lack them."""
    doubled: Any
    """Those that came twice, or to where they stayed."""


class KeyEvents:
    """Several threads may add at once. `share` may be called once they have all finished."""

    def __init__(self, count_groups: Callable[[], int], step_bytes: int) -> None:
        """`count_groups` gives the index's number of file groups, when there is a first key."""
        self.num_groups = 0
        self.nbytes = 0
        self.places: dict[tuple[str, str], int] = {}
        self._count_groups = count_groups
        self._held_bytes, self._run_bytes = step_bytes // 2, max(1, step_bytes // 4)
        self._shares: dict[int, list[RowChunk]] = {}
        self._file: SpillFile | None = None
        self._lock = threading.Lock()

    @property
    def numbers(self) -> list[int]:
        """Those of the index's file groups that have events."""
        return sorted(self._shares)

    def add(self, keys: AnyArray, event: Event, group: tuple[str, str]) -> None:
        if len(keys) == 0:
            return
        with self._lock:
            self.num_groups = self.num_groups or self._count_groups()
            code = event << _PLACE_BITS | self.places.setdefault(group, len(self.places))
        stored: Any = keys.cast(pa.large_binary())
        stored = single_chunk(stored) if isinstance(stored, pa.ChunkedArray) else stored
        for number, members in group_positions(group_numbers(keys, self.num_groups)):
            codes = np.full(len(members), code, np.int32)
            own = stored.take(members)
            (part,) = self.set_aside(pa.table({"key": own, "code": codes})).parts
            with self._lock:
                self._shares.setdefault(number, []).append(part)

    def set_aside(self, rows: pa.Table) -> RowSet:
        """In memory while there is room."""
        held = RowSet.from_table(rows)
        with self._lock:
            self.nbytes += held.nbytes
            if self.nbytes > self._held_bytes:
                self._file = self._file or SpillFile()
        return self._file.spill(held) if self._file else held

    def share(self, number: int) -> Iterator[pa.Table]:
        """Keys and codes, sorted. A piece has all the events of its keys."""
        parts = RowSet(tuple(self._shares.get(number, ())))
        if parts.nbytes <= self._run_bytes:
            return iter([sort_by_key(pa.concat_tables(parts))] if parts.parts else [])
        file, piece_bytes = SpillFile(), self._run_bytes // _PIECES_OF_A_RUN + 1
        runs = map(sort_by_key, rebatch(parts, self._run_bytes))
        spilled = [RowSet(tuple(map(file.put, split_by_bytes(run, piece_bytes)))) for run in runs]
        return _at_least(merge_sorted(spilled), self._run_bytes // 2)


def add_slice_keys(events: KeyEvents, reader: SnapshotReader, one: FileSlice, event: Event) -> None:
    for rows in chain.from_iterable(open_slice(reader, one, [RECORD_KEY])):
        events.add(rows[RECORD_KEY], event, one.group)


def settle(events: pa.Table, locations: Any) -> Settled:
    """`locations` has the index's value for each place."""
    keys, codes, is_last = (
        key_column(events),
        np.asarray(events.column(1)),
        mark_last_of_each_key(events),
    )
    seen = codes >> _PLACE_BITS
    doubled = keys[:0]
    if not is_last.all():
        starts = np.flatnonzero(np.append(True, is_last[:-1]))
        arrivals = np.add.reduceat(seen == Event.CAME, starts, dtype=np.int64)
        keys, codes = keys.filter(is_last), np.maximum.reduceat(codes, starts)
        seen = np.bitwise_or.reduceat(seen, starts)
        doubled = keys.filter(arrivals + ((seen & Event.STAYED) > 0) > 1)

    places: Any = pa.array(places_of(codes), mask=seen == Event.LEFT)
    values = pa.DictionaryArray.from_arrays(places, locations, safe=False)
    is_new = seen == Event.CAME
    if is_new.all():
        return Settled(entries_of(keys, values), keys, doubled)
    entries = entries_of(keys, values).filter(seen != Event.STAYED)
    return Settled(entries, keys.filter(is_new), doubled)


def places_of(codes: Any) -> Indices:
    places: Indices = np.asarray(codes) & (1 << _PLACE_BITS) - 1
    return places


def _at_least(pieces: Iterable[pa.Table], least_bytes: int) -> Iterator[pa.Table]:
    """Pieces are joined, and never cut."""
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        size += piece.nbytes
        if size >= least_bytes:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()
