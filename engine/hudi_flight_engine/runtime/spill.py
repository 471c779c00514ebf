"""Moving rows to the temporary directory when they do not fit in memory.

A `SpillFile` stores tables, and hands back a `RowChunk` for each. A `RowSet` is a sequence of
chunks, whether they are on disk or in memory. `SpilledPartitions` groups rows on disk by a
number, which is how the engine shuffles and sorts, and how an export gathers its partitions.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Numbers,
    count_bytes,
    group_positions,
    split_by_bytes,
    take,
)
from hudi_flight_engine.errors import using_temporary_directory

CHUNK_BYTES = 16 << 20
"""The usual limit on the size of one chunk."""
PICKED_CHUNK_BYTES = 8 << 20
"""So few rows stay in the processor's cache while they are encoded."""
_SMALL_TABLE_BYTES = 256 << 10


@dataclass(frozen=True)
class RowChunk:
    """Rows whose number and size are known, and which are read or copied only by `load`."""

    num_rows: int
    nbytes: int
    load: Callable[[], pa.Table]


@dataclass(frozen=True)
class RowSet:
    """A sequence of chunks. Iterating over it loads one at a time."""

    parts: tuple[RowChunk, ...] = ()

    @classmethod
    def from_table(cls, rows: pa.Table) -> RowSet:
        return cls((RowChunk(rows.num_rows, rows.nbytes, lambda: rows),) if rows.num_rows else ())

    @classmethod
    def concat(cls, sets: Iterable[RowSet]) -> RowSet:
        return cls(tuple(part for one in sets for part in one.parts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __len__(self) -> int:
        return sum(part.num_rows for part in self.parts)

    def __iter__(self) -> Iterator[pa.Table]:
        return (part.load() for part in self.parts)

    def __add__(self, other: RowSet) -> RowSet:
        return RowSet(self.parts + other.parts)

    def to_table(self, schema: pa.Schema) -> pa.Table:
        """Load all the rows. `schema` is for the result if there are none."""
        return pa.concat_tables(self) if self.parts else schema.empty_table()

    def map(self, convert: Callable[[pa.Table], pa.Table]) -> RowSet:
        """Have each chunk converted when it is loaded. It must keep its number of rows."""

        def load(part: RowChunk) -> pa.Table:
            return convert(part.load())

        return RowSet(tuple(replace(part, load=partial(load, part)) for part in self.parts))

    def join_chunks(self, max_bytes: int) -> RowSet:
        """Join neighbouring chunks, as far as they stay within this size."""
        groups: list[list[RowChunk]] = []
        size = max_bytes
        for part in self.parts:
            if not groups or size + part.nbytes > max_bytes:
                groups.append([])
                size = 0
            groups[-1].append(part)
            size += part.nbytes
        sets = (RowSet(tuple(group)) for group in groups)
        return RowSet(
            tuple(RowChunk(len(one), one.nbytes, partial(pa.concat_tables, one)) for one in sets)
        )

    def split(self, max_bytes: int) -> list[RowSet]:
        """Split into few sets of about equal size. Only a single chunk may exceed `max_bytes`."""
        largest = max((part.nbytes for part in self.parts), default=0)
        even = max(1, max_bytes - largest)  # a set may take a whole chunk beyond its share
        total = max(1, self.nbytes)
        count = 1 if self.nbytes <= max_bytes else -(-total // even)
        sets: dict[int, list[RowChunk]] = {}
        before = 0
        for part in self.parts:
            sets.setdefault(before * count // total, []).append(part)
            before += part.nbytes
        return [RowSet(tuple(parts)) for parts in sets.values()]


class RowPicker:
    """Selects rows of one table by position, as a `RowSet` that copies them only when loaded.

    For a few rows, a copy costs by the column and not by the row. So all the selections from a
    small table are copied together, and each is a slice of the result.
    """

    def __init__(self, rows: pa.Table, chunk_bytes: int = PICKED_CHUNK_BYTES) -> None:
        self._rows = rows
        self._chunk_bytes = chunk_bytes
        self._row_bytes = 0.0
        self._picked: list[Indices] = []
        self._num_picked = 0
        self._copied: pa.Table | None = None

    def __call__(self, indices: Indices) -> RowSet:
        if len(indices) == 0:
            return RowSet()
        self._row_bytes = self._row_bytes or max(1.0, count_bytes(self._rows) / len(self._rows))
        count = -(-len(indices) // max(1, int(self._chunk_bytes / self._row_bytes)))
        parts = np.array_split(indices, count) if count > 1 else [indices]
        return RowSet(tuple(map(self._pick_chunk, parts)))

    def _pick_chunk(self, indices: Indices) -> RowChunk:
        count, load = len(indices), partial(take, self._rows, indices)
        if self._row_bytes * self._rows.num_rows <= _SMALL_TABLE_BYTES:
            load = partial(self._slice_picked, self._num_picked, count)
            self._picked.append(indices)
            self._num_picked += count
        return RowChunk(count, int(count * self._row_bytes), load)

    def _slice_picked(self, start: int, count: int) -> pa.Table:
        copied = self._copied
        if copied is None or copied.num_rows < start + count:
            copied = self._copied = take(self._rows, np.concatenate(self._picked))
        return copied.slice(start, count)


class SpillFile:
    """A temporary file of tables, which lasts as long as it or any of its chunks is referred to.

    It has no name, so not even a crash leaves it behind. Several threads may use it at once.
    """

    def __init__(self) -> None:
        with using_temporary_directory(), tempfile.TemporaryFile(prefix="hudi-flight-") as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.nbytes = 0
        self._lock = threading.Lock()

    def put(self, rows: pa.Table) -> RowChunk:
        """Append a table, and return the chunk that reads it back."""
        data = memoryview(serialize_table(rows))
        with self._lock:
            start = self.nbytes
            self.nbytes += len(data)
        written = 0
        with using_temporary_directory():
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], start + written)
        return RowChunk(rows.num_rows, count_bytes(rows), partial(self._read, start, len(data)))

    def spill(self, tables: Iterable[pa.Table]) -> RowSet:
        """Append each table as a chunk."""
        return RowSet(tuple(map(self.put, tables)))

    def memory_map(self) -> pa.Table:
        """Map the first table. Only the pages in use take memory, and only while it is held."""
        with using_temporary_directory():
            mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(mapping)).read_all()

    def _read(self, start: int, size: int) -> pa.Table:
        data = pa.allocate_buffer(size)
        done = 0
        with using_temporary_directory():
            while done < size:
                done += os.preadv(self._descriptor, [memoryview(data)[done:]], start + done)
        return pa.ipc.open_stream(data).read_all()


class SpilledPartitions:
    """Rows on disk, each in a numbered partition, to be read back one partition at a time.

    Each `add` writes a run: its rows in the order of their partitions. Reading goes through all
    the runs side by side. The rows of a partition keep the order in which they were added.

    By default, each partition of a run is a chunk of its own. For thousands of small partitions,
    give `chunk_bytes`: neighbours then share chunks of that size, and reading holds one chunk of
    each run in memory.
    """

    def __init__(self, chunk_bytes: int | None = None) -> None:
        self._chunk_bytes = chunk_bytes
        self._file: SpillFile | None = None
        self._runs: list[_Run] = []

    @property
    def num_runs(self) -> int:
        return len(self._runs)

    def add(self, rows: pa.Table, numbers: Numbers, *, in_memory: bool = False) -> None:
        """Put each row in the partition that `numbers` gives. A negative one leaves it out.

        `in_memory` spares the disk, for the last rows before reading starts.
        """
        pieces = self._order_by_partition(rows, numbers)
        if in_memory:
            chunks = RowSet.concat(map(RowSet.from_table, pieces))
        else:
            self._file = self._file or SpillFile()
            chunks = self._file.spill(pieces)
        counts = np.bincount(numbers[numbers >= 0].astype(np.int64, copy=False))
        self._runs.append(_Run(chunks, counts.astype(np.int32)))

    def __iter__(self) -> Iterator[tuple[int, Iterator[pa.Table]]]:
        """Yield each partition that has rows, in ascending order: its number, and its rows.

        As with `itertools.groupby`, read all of one before asking for the next.
        """
        readers = [_RunReader(run) for run in self._runs]
        has_rows = np.zeros(max((len(run.counts) for run in self._runs), default=0), np.bool_)
        for run in self._runs:
            has_rows[: len(run.counts)] |= run.counts > 0
        for number in np.flatnonzero(has_rows).tolist():
            yield number, chain.from_iterable([reader.read(number) for reader in readers])

    def _order_by_partition(self, rows: pa.Table, numbers: Numbers) -> Iterator[pa.Table]:
        if self._chunk_bytes is None:
            return (take(rows, own) for number, own in group_positions(numbers) if number >= 0)
        order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
        return split_by_bytes(take(rows, order), self._chunk_bytes)


@dataclass(frozen=True)
class _Run:
    """The rows of one `SpilledPartitions.add`, in the order of their partitions."""

    chunks: RowSet
    counts: Numbers
    """How many of the rows each partition has."""


class _RunReader:
    """Reads the partitions of a run in ascending order, loading each chunk once."""

    def __init__(self, run: _Run) -> None:
        self._chunks = iter(run.chunks)
        self._counts = run.counts
        self._unread: pa.Table | None = None

    def read(self, number: int) -> Iterator[pa.Table]:
        count = int(self._counts[number]) if number < len(self._counts) else 0
        while count:
            rows = self._unread or next(self._chunks)
            # Not an empty slice, which would keep the whole chunk in memory.
            self._unread = rows.slice(count) if count < rows.num_rows else None
            rows = rows.slice(0, count)
            count -= rows.num_rows
            yield rows


def serialize_table(rows: pa.Table) -> pa.Buffer:
    """Return the table as an Arrow IPC stream."""

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        return sink.tell()

    # It is measured first, since a buffer that grows is copied again and again.
    data = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(data))
    return data
