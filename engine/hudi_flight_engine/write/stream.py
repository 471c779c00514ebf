"""A run of a stream's batches as one commit, less those that its writer has committed before."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import consolidate
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.runtime.spool import RowData, read_whole
from hudi_flight_engine.write.by_batches import DependentBatchesError
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.precombine import find_row_number, shift_row_number
from hudi_flight_engine.write.request import (
    Author,
    SequenceMovedError,
    SequenceUpdate,
    WriteRequest,
    WriteRows,
    check_sequence,
    check_writer_id,
)

_OPERATIONS = ("append", "upsert", "delete")


@dataclass(frozen=True)
class StreamResult(WriteResult):
    """The counts are those of the commit as a whole. It is a duplicate if all were skipped."""

    sequence: int | None = None
    """The last of the batches that it answers for."""
    num_skipped: int = 0
    """How many of those had been committed before."""


class _Batch(NamedTuple):
    start: int
    num_rows: int
    sequence: int | None


@dataclass(frozen=True)
class BatchWrite:
    context: TableContext
    writer: WriteCoordinator
    rows: WriteRows
    writer_id: str | None
    message: str | None
    author: Author

    def run(self, sizes: Sequence[tuple[int, int | None]]) -> Iterator[StreamResult]:
        """Takes each batch's number of rows and sequence."""
        check_stream(self.rows.operation, self.writer_id)
        starts = [0, *accumulate(count for count, _ in sizes)]
        if starts != sorted(starts) or starts[-1] != self.rows.data.num_rows:
            raise InvalidRequestError("the sizes of the batches do not add up to the rows")
        for _, sequence in sizes:
            if self.writer_id is not None or sequence is not None:
                check_sequence(sequence)
        batches = [_Batch(start, *size) for start, size in zip(starts, sizes, strict=False)]
        return self._commit(batches) if batches else iter(())

    def _commit(self, batches: list[_Batch]) -> Iterator[StreamResult]:
        while True:
            stored, fresh = self._fresh(batches)
            try:
                result = self._write(fresh, stored) if fresh else WriteResult(duplicate=True)
            except SequenceMovedError:
                continue  # another connection of this writer was quicker
            except DependentBatchesError as error:
                edges = [0, *(batches.index(fresh[start]) for start in error.starts), len(batches)]
                break
            numbered = [one.sequence for one in fresh or batches if one.sequence is not None]
            last = (numbered[-1] if fresh else max(numbered)) if numbered else None
            skipped = len(batches) - len(fresh)
            yield StreamResult(**asdict(result), sequence=last, num_skipped=skipped)
            return
        for start, end in pairwise(edges):
            yield from self._commit(batches[start:end])

    def _fresh(self, batches: list[_Batch]) -> tuple[int | None, list[_Batch]]:
        """The writer's stored sequence, and the batches that go beyond it."""
        if self.writer_id is None:
            return None, batches
        stored = self.context.current().sequences.get(self.writer_id)
        last, fresh = -1 if stored is None else stored, []
        for batch in batches:
            if batch.sequence is not None and batch.sequence > last:
                fresh.append(batch)
                last = batch.sequence
        return stored, fresh

    def _write(self, batches: list[_Batch], stored: int | None) -> WriteResult:
        rows = replace(self.rows, data=self._rows_of(batches))
        if rows.operation == "upsert" and len(batches) > 1:  # for the others, order is no matter
            rows = replace(rows, batch_sizes=tuple(batch.num_rows for batch in batches))
        progress, last = SequenceUpdate(), batches[-1].sequence
        if self.writer_id is not None and last is not None:
            progress = SequenceUpdate(advance={self.writer_id: (stored, last)})
        try:
            return self.writer.write(
                WriteRequest(rows, self.message, progress=progress, author=self.author)
            )
        except (InvalidRequestError, SchemaMismatchError) as error:
            raise type(error)(_naming_batch(str(error), batches)) from error

    def _rows_of(self, batches: list[_Batch]) -> RowData:
        if sum(batch.num_rows for batch in batches) == self.rows.data.num_rows:
            return self.rows.data
        rows = consolidate(read_whole(self.rows.data))
        return pa.concat_tables(rows.slice(batch.start, batch.num_rows) for batch in batches)


def check_stream(operation: str, writer_id: str | None) -> None:
    if operation not in _OPERATIONS:
        raise InvalidRequestError(f"a stream can {', '.join(_OPERATIONS)}, but not {operation}")
    if writer_id is not None:
        check_writer_id(writer_id)


def _naming_batch(message: str, batches: list[_Batch]) -> str:
    row, first = find_row_number(message), 0
    for number, batch in enumerate(batches, 1):
        if row is not None and row < first + batch.num_rows:
            if batch.sequence is None:
                return (
                    f"in batch {number} since the last commit: {shift_row_number(message, -first)}"
                )
            return (
                f"in the batch with sequence {batch.sequence}: {shift_row_number(message, -first)}"
            )
        first += batch.num_rows
    return message
