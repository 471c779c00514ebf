"""Holding the incoming rows of a write, however many there are."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Self

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import count_bytes, rebatch
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.spill import CHUNK_BYTES, RowChunk, RowSet, SpillFile


class Spool:
    """A buffer of rows, in memory while the budget allows and on disk after that.

    Close it to give its memory back. Any thread may do so.
    """

    def __init__(self, schema: pa.Schema, memory: MemoryBudget) -> None:
        self.schema = schema
        self.num_rows = 0
        self.nbytes = 0
        self.summary: object = None
        """What stands for the rows in a fingerprint, if that was worked out as they came."""
        self._memory = memory
        self._chunks: list[RowChunk] | None = []
        self._held_bytes = 0
        self._max_held_bytes = memory.step_bytes
        self._file: SpillFile | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, rows: pa.Table) -> None:
        size, count = count_bytes(rows), rows.num_rows
        step = max(1, count * min(CHUNK_BYTES, self._memory.step_bytes) // max(1, size))
        chunks = self._store(rows, size, [min(step, count - n) for n in range(0, count, step)])
        with self._lock:
            self._require_chunks().extend(chunks)
            self.num_rows += count
            self.nbytes += size

    def finish(self) -> None:
        """Complete the work that a subclass does on added rows. Reading them needs that."""

    def close(self) -> None:
        with self._lock:
            self._memory.release(self._held_bytes)
            self._chunks, self._held_bytes, self._file = None, 0, None

    def tables(self) -> Iterator[pa.Table]:
        return iter(RowSet(tuple(self._require_chunks())))

    def _store(self, rows: pa.Table, size: int, lengths: Sequence[int]) -> list[RowChunk]:
        """Keep a table of `size` bytes in memory or on disk, as chunks of so many rows each."""
        slices = zip(accumulate(lengths, initial=0), lengths, strict=False)
        with self._lock:
            self._require_chunks()
            if self._held_bytes + size <= self._max_held_bytes and self._memory.try_hold(size):
                self._held_bytes += size
                if len(lengths) == 1:
                    return [RowChunk(len(rows), size, lambda: rows)]
                return [
                    RowChunk(count, size * count // len(rows), partial(rows.slice, start, count))
                    for start, count in slices
                ]
            file = self._file = self._file or SpillFile()
        return [file.put(rows.slice(start, count)) for start, count in slices]

    def _require_chunks(self) -> list[RowChunk]:
        if self._chunks is None:
            raise ValueError("the spool is closed")
        return self._chunks


RowData = pa.Table | Spool
"""Rows that can be read more than once."""
RowSource = RowData | pa.RecordBatchReader
"""The rows that a write accepts."""


@contextmanager
def spool_stream(source: RowSource, memory: MemoryBudget) -> Iterator[RowData]:
    """Make the rows readable more than once, since a write may have to go over them again.

    A stream is read to its end into a spool, which lasts until the block ends.
    """
    if not isinstance(source, pa.RecordBatchReader):
        if isinstance(source, Spool):
            source.finish()
        yield source
        return
    with Spool(source.schema, memory) as spool:
        for batch in source:
            spool.add(pa.Table.from_batches([batch]))
        yield spool


def read_whole(data: RowData) -> pa.Table:
    """Load all the rows as one table."""
    if isinstance(data, pa.Table):
        return data
    return pa.concat_tables(list(data.tables()) or [data.schema.empty_table()])


def read_in_steps(data: RowData, step: int) -> Iterator[pa.Table]:
    """Load the rows in tables of about `step` bytes.

    There is always at least one table, so that even no rows show their columns.
    """
    if data.nbytes <= step:
        return iter([read_whole(data)])
    return rebatch([data] if isinstance(data, pa.Table) else data.tables(), step)
