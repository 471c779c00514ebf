"""Dealing rows to any number of partitions, with bounded memory and few open files.

Rows gather in a buffer. When it is full, partitions that have a large share of it go straight to
their files. The rest is sorted by partition and spilled as a run, and the runs are merged at the
end. So a small partition gets one file, and the rows of each keep their order.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrays import Indices, cut, group_by, regroup, take
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.memory.rowset import Part, RowSet
from hudi_flight_engine.memory.scratch import ScratchFile
from hudi_flight_server.export.files import MOST_OPEN, Files
from hudi_flight_server.export.hive import folders_of, less_partitions

_MOST_RUNS = 128
_MOST_BATCHES = 1024
_MOST_PARTITIONS = 100_000


class _Run:
    """Rows in the order of their partitions' numbers. It is read once, a block at a time."""

    def __init__(self, blocks: Iterable[Part], numbers: Indices) -> None:
        self._blocks = deque(blocks)
        self._counts = np.bincount(numbers).astype(np.int32)
        self._block = pa.table({})

    def rows_of(self, number: int) -> Iterator[pa.Table]:
        count = int(self._counts[number]) if number < len(self._counts) else 0
        while count:
            if not self._block.num_rows:
                self._block = self._blocks.popleft().load()
            rows = self._block.slice(0, count)
            self._block = self._block.slice(rows.num_rows)
            count -= rows.num_rows
            yield rows


class Dealer:
    def __init__(self, files: Files, partition_by: Sequence[str], buffer_bytes: int) -> None:
        self._files, self._partition_by, self._buffer_bytes = files, partition_by, buffer_bytes
        self._buffer: list[pa.RecordBatch] = []
        self.buffered_bytes = 0
        self._spilled: dict[str, int] = {}
        """The number of each folder that has rows in a run."""
        self._runs: list[_Run] = []
        self._scratch: ScratchFile | None = None

    def add(self, batch: pa.RecordBatch) -> None:
        self._buffer.append(batch)
        self.buffered_bytes += batch.nbytes
        if self.buffered_bytes >= self._buffer_bytes:
            self.deal()
        elif len(self._buffer) > _MOST_BATCHES:  # each costs far more than a few rows do
            self._buffer = pa.Table.from_batches(self._buffer).combine_chunks().to_batches()

    def deal(self, *, is_last: bool = False) -> None:
        """Empties the buffer. The last time, every file is finished."""
        if self._buffer:
            self._deal_buffer(is_last)
        if is_last or len(self._runs) >= _MOST_RUNS:
            self._merge_runs()
        if is_last:
            self._files.finish_all()

    def _deal_buffer(self, is_last: bool) -> None:
        rows = pa.Table.from_batches(self._buffer).combine_chunks()
        self._buffer, self.buffered_bytes = [], 0
        folders, places = folders_of(rows, self._partition_by)
        if len(self._spilled.keys() | folders) > _MOST_PARTITIONS:
            raise InvalidRequestError(
                f"there are more than {_MOST_PARTITIONS:,} partitions; use fewer distinct values"
            )
        rows = less_partitions(rows, self._partition_by)
        # Values that are spelled alike, as NaNs are, share a folder.
        unique = {folder: place for place, folder in enumerate(folders)}
        places = np.array([unique[folder] for folder in folders])[places]
        numbers = np.full(len(folders), -1)
        for place, members in group_by(places):
            folder = folders[place]
            is_large = len(members) * MOST_OPEN >= rows.num_rows and folder not in self._spilled
            if is_large or self._files.is_open(folder):
                self._files.write(folder, rows if len(unique) == 1 else take(rows, members))
            else:
                numbers[place] = self._spilled.setdefault(folder, len(self._spilled))
        if numbers.max() >= 0:
            self._add_run(rows, numbers[places], in_memory=is_last)

    def _add_run(self, rows: pa.Table, numbers: Indices, *, in_memory: bool) -> None:
        order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
        rows = take(rows, order)
        blocks: Iterable[Part] = RowSet.of(rows).parts
        if not in_memory:
            self._scratch = self._scratch or ScratchFile()
            blocks = map(self._scratch.put, cut(rows, self._buffer_bytes // _MOST_RUNS))
        self._runs.append(_Run(blocks, numbers[order]))

    def _merge_runs(self) -> None:
        runs, spilled = self._runs, self._spilled
        self._runs, self._spilled, self._scratch = [], {}, None
        for folder, number in spilled.items():
            pieces = chain.from_iterable(run.rows_of(number) for run in runs)
            for rows in regroup(pieces, self._buffer_bytes // 2):
                self._files.write(folder, rows)
            self._files.finish(folder)
