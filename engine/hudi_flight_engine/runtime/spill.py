"""Rows whose number and size are known, and which are copied or read only when wanted."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, take
from hudi_flight_engine.errors import using_temporary_directory

CHUNK_BYTES = 16 << 20
_PICKED_BYTES = 4 << 20
"""So few stay in the processor's cache while they are encoded."""


@dataclass(frozen=True)
class RowChunk:
    num_rows: int
    nbytes: int
    load: Callable[[], pa.Table]


@dataclass(frozen=True)
class RowSet:
    parts: tuple[RowChunk, ...] = ()

    @classmethod
    def from_table(cls, rows: pa.Table) -> "RowSet":
        return cls((RowChunk(rows.num_rows, rows.nbytes, lambda: rows),) if rows.num_rows else ())

    @classmethod
    def concat(cls, sets: Iterable["RowSet"]) -> "RowSet":
        return cls(tuple(part for one in sets for part in one.parts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __len__(self) -> int:
        return sum(part.num_rows for part in self.parts)

    def __iter__(self) -> Iterator[pa.Table]:
        return (part.load() for part in self.parts)

    def __add__(self, other: "RowSet") -> "RowSet":
        return RowSet(self.parts + other.parts)

    def to_table(self, schema: pa.Schema) -> pa.Table:
        return pa.concat_tables(self) if self.parts else schema.empty_table()

    def split(self, most_bytes: int) -> list["RowSet"]:
        """Few runs of parts, of about equal size. Only a single part may be over the limit."""
        largest = max((part.nbytes for part in self.parts), default=0)
        even = max(1, most_bytes - largest)  # a run may take a whole part beyond its share
        count = 1 if self.nbytes <= most_bytes else -(-self.nbytes // even)
        runs: dict[int, list[RowChunk]] = {}
        before, total = 0, max(1, self.nbytes)
        for part in self.parts:
            runs.setdefault(before * count // total, []).append(part)
            before += part.nbytes
        return [RowSet(tuple(run)) for run in runs.values()]


class RowPicker:
    """Chooses rows of one table without copying them yet."""

    def __init__(self, rows: pa.Table, part_bytes: int = _PICKED_BYTES) -> None:
        self._rows = rows
        self._row_bytes = max(1.0, rows.nbytes / max(1, rows.num_rows))
        self._part_rows = max(1, int(min(part_bytes, _PICKED_BYTES) / self._row_bytes))

    def __call__(self, indices: Indices) -> RowSet:
        count = -(-len(indices) // self._part_rows)
        return RowSet(
            tuple(
                RowChunk(len(own), int(len(own) * self._row_bytes), partial(take, self._rows, own))
                for own in (np.array_split(indices, count) if count else ())
            )
        )


class SpillFile:
    """It lasts as long as any part of it is referred to."""

    def __init__(self) -> None:
        with using_temporary_directory(), tempfile.TemporaryFile(prefix="hudi-flight-") as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.nbytes = 0
        self._lock = threading.Lock()

    def put(self, rows: pa.Table) -> RowChunk:
        data = memoryview(_serialized(rows))
        with self._lock:
            start = self.nbytes
            self.nbytes += len(data)
        written = 0
        with using_temporary_directory():
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], start + written)
        return RowChunk(rows.num_rows, rows.nbytes, partial(self._read, start, len(data)))

    def spill(self, rows: RowSet) -> RowSet:
        return RowSet(tuple(map(self.put, rows)))

    def mapped(self) -> pa.Table:
        """The first part. Only the pages in use take memory, and only while the table is held."""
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


def _serialized(rows: pa.Table) -> pa.Buffer:
    """Measured first, since a buffer that grows is copied again and again."""

    def write(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        return sink.tell()

    data = pa.allocate_buffer(write(pa.MockOutputStream()))
    write(pa.FixedSizeBufferWriter(data))
    return data
