"""The plan of a write: what it will do, file group by file group.

A write is planned in full before any file is written. A plan's rows may be on disk, so that a
write of any size fits in memory.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice

InsertLocation = tuple[str, int | None]
"""A partition, and the bucket in it if the table has buckets."""


@dataclass(frozen=True)
class FileGroupEdit:
    """The rows that a write adds to, replaces in and removes from one file group."""

    partition: str
    file_id: str
    current: FileSlice | None
    """The latest file slice, or None for a new file group."""
    inserts: RowSet = field(default_factory=RowSet)
    """Rows with the table's columns and the record key, as the updates are."""
    updates: RowSet = field(default_factory=RowSet)
    removals: RowSet = field(default_factory=RowSet)
    """The stored versions to delete."""
    rewrite: bool = True
    """Whether it makes a base file rather than a log."""
    outdated: Callable[[pa.Table], Mask] | None = None
    """For a rewrite: a test for the stored rows that go, where keys cannot tell them apart."""
    logs_changes: bool = True
    """False for an erasure, whose change log would hold the rows once more."""

    @property
    def group(self) -> tuple[str, str]:
        return self.partition, self.file_id

    @property
    def may_remove(self) -> bool:
        """Whether a key may leave the file group."""
        return bool(len(self.removals) or self.outdated)

    @property
    def nbytes(self) -> int:
        return self.inserts.nbytes + self.updates.nbytes + self.removals.nbytes

    @property
    def size(self) -> int:
        """About how many bytes it writes."""
        return self.nbytes + (self.current.size if self.current and self.rewrite else 0)

    def __add__(self, other: "FileGroupEdit") -> "FileGroupEdit":
        return replace(
            self,
            inserts=self.inserts + other.inserts,
            updates=self.updates + other.updates,
            removals=self.removals + other.removals,
            rewrite=self.rewrite or other.rewrite,
        )

    def spill(self, file: SpillFile) -> "FileGroupEdit":
        inserts, updates, removals = map(file.spill, (self.inserts, self.updates, self.removals))
        return replace(self, inserts=inserts, updates=updates, removals=removals)


@dataclass(frozen=True)
class WritePlan:
    """All the edits of one write, with what its commit must record and check."""

    operation: str
    """Hudi's name for the operation, such as `UPSERT`."""
    edits: Sequence[FileGroupEdit]
    counts: RowCounts
    replaced: Sequence[FileSlice] | None = None
    """For an overwrite: the file groups that end."""
    reads: Set[str] | None = None
    """The partitions whose rows it depends on, for finding conflicts. None is all."""
    new_rows: Mapping[InsertLocation, RowSet] = field(default_factory=dict)
    """Rows that have no file group yet. They get one when all of them are known."""
    counts_by_row: Indices | None = None
    """For a single batch: the inserts, updates and deletes of each row, in three columns."""
    even_if_empty: bool = False
    """Whether it is committed even with no file to write."""
    by_row: bool = False
    """Whether it may change one row of a duplicated key and leave another alone."""
    num_repeats: int = 0
    """How many rows are not written, because another that was sent has their key and wins."""

    @property
    def nbytes(self) -> int:
        unplaced = sum(rows.nbytes for rows in self.new_rows.values())
        return unplaced + sum(edit.nbytes for edit in self.edits)

    def spill(self, file: SpillFile, runtime: Runtime) -> "WritePlan":
        edits = list(runtime.map(lambda edit: edit.spill(file), self.edits))
        new_rows = zip(self.new_rows, runtime.map(file.spill, self.new_rows.values()), strict=True)
        return replace(self, edits=edits, new_rows=dict(new_rows))


class PlanBuilder:
    """Joins plans for different keys into one, moving their rows to disk if they are many."""

    def __init__(self, operation: str, runtime: Runtime) -> None:
        self._operation = operation
        self._runtime = runtime
        self._edits: dict[tuple[str, str], FileGroupEdit] = {}
        self._new_rows: dict[InsertLocation, RowSet] = {}
        self._counts = RowCounts()
        self._counts_by_row: Indices | None = None
        self._reads: Set[str] | None = frozenset()
        self._num_repeats = 0
        self._nbytes = 0
        self._is_empty = True
        self._file: SpillFile | None = None

    def add(self, plan: WritePlan, *, spill: bool | None = None) -> None:
        """Add a plan. Unless `spill` decides, rows go to disk once they fill a step of memory."""
        self._nbytes += plan.nbytes
        if spill is None:
            spill = self._nbytes > self._runtime.memory.step_bytes
        if spill:
            self._file = self._file or SpillFile()
            plan = plan.spill(self._file, self._runtime)
        for edit in plan.edits:
            known = self._edits.get(edit.group)
            self._edits[edit.group] = known + edit if known else edit
        for location, rows in plan.new_rows.items():
            self._new_rows[location] = self._new_rows.get(location, RowSet()) + rows
        self._counts = RowCounts(*map(sum, zip(self._counts, plan.counts, strict=True)))
        self._counts_by_row = plan.counts_by_row if self._is_empty else None
        self._reads = (
            None if self._reads is None or plan.reads is None else self._reads | plan.reads
        )
        self._num_repeats += plan.num_repeats
        self._is_empty = False

    def build(self) -> WritePlan:
        return WritePlan(
            self._operation,
            list(self._edits.values()),
            self._counts,
            reads=self._reads,
            new_rows=self._new_rows,
            counts_by_row=self._counts_by_row,
            num_repeats=self._num_repeats,
        )


def combine_plans(operation: str, plans: Iterable[WritePlan], runtime: Runtime) -> WritePlan:
    """Join plans for different keys into one. Past a step of memory, their rows go to disk."""
    builder = PlanBuilder(operation, runtime)
    for plan in plans:
        builder.add(plan)
    return builder.build()


def sum_row_counts(counts_by_row: Indices) -> RowCounts:
    return RowCounts(*counts_by_row.sum(0).tolist())


def repeated_key_warnings(num_repeats: int) -> tuple[str, ...]:
    """The warning, if any, for rows that were left out because another row had their key."""
    if not num_repeats:
        return ()
    rows = "1 row repeats" if num_repeats == 1 else f"{num_repeats:,} rows repeat"
    return (f"{rows} the key of another row in the same input; one row is kept for each key",)
