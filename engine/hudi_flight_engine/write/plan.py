"""The plan of a write: the table that it is made for, and what it will do to each file group.

A write is planned in full before any file is written. A plan's rows may be on disk, so that a
write of any size fits in memory.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask, take, top_level_columns
from hudi_flight_engine.commit.conflicts import PendingServices
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.keygen.buckets import bucket_of_file
from hudi_flight_engine.keygen.generator import KeyGenerator
from hudi_flight_engine.read.decoder import MissingFileError
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.read.written_keys import WrittenKeys
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.schema.columns import FILE_NAME, PARTITION_PATH, RECORD_KEY
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.column_rules import Defaults, evaluate_defaults

_SAMPLE_ROWS = 100
Result = TypeVar("Result")

_ON_READ_WARNING = (
    "this table's schema has changed in a way that needs column ids: "
    "Spark must read and write it with hoodie.schema.on.read.enable=true"
)

InsertLocation = tuple[str, int | None]
"""A partition, and the bucket in it if the table has buckets."""


class WriteTarget:
    """The table as one attempt at a write sees it. Every step of the write is given one.

    `schema` is the one that the write will commit, by default the snapshot's. `dropped_columns` are
    those that it was sent and leaves out.
    """

    def __init__(
        self,
        context: TableContext,
        snapshot: Snapshot,
        schema: TableSchema | None = None,
        dropped_columns: tuple[str, ...] = (),
    ) -> None:
        schema = snapshot.schema if schema is None else schema
        self.context = context
        self.runtime = context.runtime
        self.snapshot = snapshot
        self.config = snapshot.config
        self.schema = schema
        self.dropped_columns = dropped_columns
        self.changes_schema = schema != snapshot.schema
        if self.changes_schema:
            self.runtime.limits.check_schema(schema.arrow)
        self.warnings = (_ON_READ_WARNING,) if self.changes_schema and schema.on_read else ()
        self.reader = SnapshotReader(snapshot, context.runtime.memory, schema)
        self.written_keys = WrittenKeys(self.reader)

    @cached_property
    def pending(self) -> PendingServices:
        """The compactions and clusterings that are planned and not finished."""
        return PendingServices(self.snapshot.state)

    @cached_property
    def defaults(self) -> Defaults:
        """The values for columns that are left out. The clock is read once for all the rows."""
        return evaluate_defaults(self.schema, self.runtime.clock()) if self.schema.defaults else {}

    @cached_property
    def keys(self) -> KeyGenerator:
        """The key generator. It is cached once the table has stored rows to infer it from."""

        def infer() -> CachedValue[KeyGenerator]:
            return CachedValue(KeyGenerator.for_table(self.config, self.schema.arrow, self.sample))

        if not self.config.has_meta_fields or self.sample() is None:
            return infer().value
        settings = tuple(self.config.properties.items())
        return self.reader.cache.get(("key generator", self.schema, settings), infer).value

    def check_partitions(self, written: Collection[str]) -> None:
        """Raise if writing to these partitions would pass a limit on their number."""
        self.runtime.limits.check_partitions(written, self.snapshot.state.files.partitions)

    def new_file_id(self) -> str:
        while True:
            file_id = f"{self.runtime.new_uuid()}-0"
            if bucket_of_file(file_id) is None:  # or the table could pass for a bucketed one
                return file_id

    def sample(self) -> pa.Table | None:
        """A few stored rows of one file group, to learn how keys and paths are spelled."""
        with suppress(_NoRowsError):
            return self.reader.cache.get(("sample", self.schema), self._read_sample)
        return None

    def map_slices(
        self, work: Callable[[FileSlice], Result], slices: Iterable[FileSlice]
    ) -> Iterator[Result]:
        """Run `work` on each file slice in parallel, and yield the results in order."""
        return self.runtime.map(work, slices, self.context.storage, lambda one: one.size)

    @contextmanager
    def passing_over_lost_files(self) -> Iterator[None]:
        """End a block quietly at a lost file, for reading that a write can do without.

        A file that a later commit has let the cleaner take is a conflict, and is still raised.
        """
        try:
            yield
        except MissingFileError as missing:
            slices = Snapshot(self.context.current()).slices(missing.path.rpartition("/")[0])
            if not any(file.path == missing.path for one in slices for file in one.files):
                raise

    def _read_sample(self) -> pa.Table:
        named = top_level_columns(*self.config.key, *self.config.partition_by)
        columns = [RECORD_KEY, PARTITION_PATH, FILE_NAME]
        columns += [name for name in named if name in self.schema.arrow.names]
        for partition in self.snapshot.partitions():
            for one in self.snapshot.slices(partition):
                unmerged = replace(one, logs=()) if one.base else one
                with self.passing_over_lost_files():
                    pieces = open_slice(self.reader, unmerged, columns)
                    for rows in (rows for piece in pieces for rows in piece):
                        return take(rows, np.arange(min(rows.num_rows, _SAMPLE_ROWS)))
        raise _NoRowsError


class _NoRowsError(Exception):
    """The table has no row to sample. It is raised, so that the cache does not remember it."""


@dataclass(frozen=True)
class FileGroupEdit:
    """The rows that a write adds to, replaces in and removes from one file group.

    Where the planner has found their keys in the base file, they come `with_positions`. An edit
    that makes a log must hold only rows and deletes that win against all earlier versions.
    """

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
        """Add a plan. Unless `spill` decides, rows past `MemoryBudget.step_bytes` go to disk."""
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
    """Join plans for different keys into one, with a `PlanBuilder`."""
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
