"""Committing the batches of a stream, and skipping those that its writer has committed before.

Batches apply in order, and share one commit where they can. A commit is made between them where a
batch takes values from the row that an earlier one left:

- In a table with a partial update mode, or a partial stream that sends a struct, a new commit
  begins at a batch that repeats a key of the current commit.
- In any other partial stream, it begins at a batch that repeats a key which is also deleted.
"""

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
from hudi_flight_engine.write.coordinator import WriteCoordinator
from hudi_flight_engine.write.precombine import (
    DependentBatchesError,
    find_row_number,
    shift_row_number,
)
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
    """The result of one commit of a stream. It is a duplicate if all its batches were skipped.

    The counts are the net change: a stored key that is deleted and written again is one update.
    """

    sequence: int | None = None
    """The sequence of the last batch that it covers."""
    num_skipped: int = 0
    """How many of its batches had been committed before."""


class _BatchRange(NamedTuple):
    """Where one batch lies among the collected rows, and the sequence that it was sent with."""

    start: int
    num_rows: int
    sequence: int | None


@dataclass(frozen=True)
class StreamWrite:
    """The batches that a stream has collected, as one set of rows, on their way to commits."""

    context: TableContext
    coordinator: WriteCoordinator
    rows: WriteRows
    writer_id: str | None
    message: str | None
    author: Author

    def run(self, sizes: Sequence[tuple[int, int | None]]) -> Iterator[StreamResult]:
        """Commit the batches, each given as its number of rows and its sequence, lazily."""
        check_stream(self.rows.operation, self.writer_id)
        starts = [0, *accumulate(count for count, _ in sizes)]
        if starts != sorted(starts) or starts[-1] != self.rows.data.num_rows:
            raise InvalidRequestError("the sizes of the batches do not add up to the rows")
        for _, sequence in sizes:
            if self.writer_id is not None or sequence is not None:
                check_sequence(sequence)
        batches = [_BatchRange(start, *size) for start, size in zip(starts, sizes, strict=False)]
        return self._commit(batches) if batches else iter(())

    def _commit(self, batches: list[_BatchRange]) -> Iterator[StreamResult]:
        """Try all the batches as one commit, and split them if some depend on others."""
        while True:
            stored, new = self._find_uncommitted(batches)
            try:
                result = self._write(new, stored) if new else WriteResult(duplicate=True)
            except SequenceMovedError:
                continue  # another connection of this writer was quicker
            except DependentBatchesError as error:
                edges = [0, *(batches.index(new[start]) for start in error.starts), len(batches)]
                break
            numbered = [one.sequence for one in new or batches if one.sequence is not None]
            last = (numbered[-1] if new else max(numbered)) if numbered else None
            skipped = len(batches) - len(new)
            yield StreamResult(**asdict(result), sequence=last, num_skipped=skipped)
            return
        for start, end in pairwise(edges):
            yield from self._commit(batches[start:end])

    def _find_uncommitted(self, batches: list[_BatchRange]) -> tuple[int | None, list[_BatchRange]]:
        """Return the writer's stored sequence, and the batches that go beyond it."""
        if self.writer_id is None:
            return None, batches
        stored = self.context.current().sequences.get(self.writer_id)
        last, new = -1 if stored is None else stored, []
        for batch in batches:
            if batch.sequence is not None and batch.sequence > last:
                new.append(batch)
                last = batch.sequence
        return stored, new

    def _write(self, batches: list[_BatchRange], stored: int | None) -> WriteResult:
        rows = replace(self.rows, data=self._select_rows(batches))
        if rows.operation == "upsert" and len(batches) > 1:  # only upserts depend on order
            rows = replace(rows, batch_sizes=tuple(batch.num_rows for batch in batches))
        update, last = SequenceUpdate(), batches[-1].sequence
        if self.writer_id is not None and last is not None:
            update = SequenceUpdate(advance={self.writer_id: (stored, last)})
        request = WriteRequest(rows, self.message, sequence_update=update, author=self.author)
        try:
            return self.coordinator.write(request)
        except (InvalidRequestError, SchemaMismatchError) as error:
            raise type(error)(_name_batch(str(error), batches)) from error

    def _select_rows(self, batches: list[_BatchRange]) -> RowData:
        if sum(batch.num_rows for batch in batches) == self.rows.data.num_rows:
            return self.rows.data
        rows = consolidate(read_whole(self.rows.data))
        return pa.concat_tables(rows.slice(batch.start, batch.num_rows) for batch in batches)


def check_stream(operation: str, writer_id: str | None) -> None:
    """Raise unless a stream can have this operation and writer id."""
    if operation not in _OPERATIONS:
        raise InvalidRequestError(f"a stream can {', '.join(_OPERATIONS)}, but not {operation}")
    if writer_id is not None:
        check_writer_id(writer_id)


def _name_batch(message: str, batches: list[_BatchRange]) -> str:
    """Make an error message name the batch at fault, and count rows from its start."""
    row, first = find_row_number(message), 0
    for number, batch in enumerate(batches, 1):
        if row is not None and row < first + batch.num_rows:
            message = shift_row_number(message, -first)
            if batch.sequence is None:
                return f"in batch {number} since the last commit: {message}"
            return f"in the batch with sequence {batch.sequence}: {message}"
        first += batch.num_rows
    return message
