"""What a write has decided to do, file group by file group."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.runtime.spill import RowSet, SpillFile
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice

Place = tuple[str, int | None]
"""A partition, and the bucket in it if the table has buckets."""


@dataclass(frozen=True)
class FileGroupEdit:
    partition: str
    file_id: str
    current: FileSlice | None
    """None for a new file group."""
    inserts: RowSet = field(default_factory=RowSet)
    """The table's columns and the record key, as are the updates."""
    updates: RowSet = field(default_factory=RowSet)
    removals: RowSet = field(default_factory=RowSet)
    """The stored versions to delete."""
    rewrite: bool = True
    """Whether it makes a base file rather than a log."""
    outdated: Callable[[pa.Table], Mask] | None = None
    """For a rewrite: the stored rows that go, where keys could not tell them apart."""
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

    def spilled(self, file: SpillFile) -> "FileGroupEdit":
        inserts, updates, removals = map(file.spill, (self.inserts, self.updates, self.removals))
        return replace(self, inserts=inserts, updates=updates, removals=removals)


@dataclass(frozen=True)
class WritePlan:
    operation: str
    """Hudi's name for it."""
    edits: Sequence[FileGroupEdit]
    counts: RowCounts
    replaced: Sequence[FileSlice] | None = None
    """For an overwrite: the file groups that end."""
    reads: Set[str] | None = None
    """The partitions on whose rows it rests. None is all."""
    new_rows: Mapping[Place, RowSet] = field(default_factory=dict)
    """Those that have no file group yet. They get one when all of them are known."""
    effects: Indices | None = None
    """For a batch: the inserts, updates and deletes that each row makes, in three columns."""
    even_if_empty: bool = False
    """Whether it is committed even with no file to write."""
    by_row: bool = False
    """Whether it may change one row of a duplicated key and leave another alone."""
    num_repeats: int = 0
    """The rows that are not written, because another that was sent has their key and wins."""

    @property
    def nbytes(self) -> int:
        unplaced = sum(rows.nbytes for rows in self.new_rows.values())
        return unplaced + sum(edit.nbytes for edit in self.edits)

    def spilled(self, file: SpillFile, runtime: Runtime) -> "WritePlan":
        edits = list(runtime.map(lambda edit: edit.spilled(file), self.edits))
        new_rows = zip(self.new_rows, runtime.map(file.spill, self.new_rows.values()), strict=True)
        return replace(self, edits=edits, new_rows=dict(new_rows))

    def counts_of(self, start: int, end: int) -> RowCounts:
        """Those of some rows of the batch."""
        if self.effects is None:
            return self.counts
        return counts_of(self.effects[start:end])


def repeated_key_warnings(num_repeats: int) -> tuple[str, ...]:
    if not num_repeats:
        return ()
    rows = "1 row repeats" if num_repeats == 1 else f"{num_repeats:,} rows repeat"
    return (f"{rows} the key of another row in the same input; one row is kept for each key",)


def counts_of(effects: Indices) -> RowCounts:
    return RowCounts(*effects.sum(0).tolist())


def combine_plans(
    operation: str, plans: Iterable[WritePlan], runtime: Runtime, *, all_to_disk: bool = False
) -> WritePlan:
    """Plans for different keys as one. Past a step's worth, their rows go to disk."""
    edits: dict[tuple[str, str], FileGroupEdit] = {}
    new_rows: dict[Place, RowSet] = {}
    counts, size, repeats = RowCounts(), 0, 0
    reads: Set[str] | None = frozenset()
    file: SpillFile | None = None
    for plan in plans:
        size += plan.nbytes
        repeats += plan.num_repeats
        if all_to_disk or size > runtime.memory.step_bytes:
            file = file or SpillFile()
            plan = plan.spilled(file, runtime)
        for edit in plan.edits:
            edits[edit.group] = edits[edit.group] + edit if edit.group in edits else edit
        for place, rows in plan.new_rows.items():
            new_rows[place] = new_rows.get(place, RowSet()) + rows
        counts = RowCounts(*map(sum, zip(counts, plan.counts, strict=True)))
        reads = None if reads is None or plan.reads is None else reads | plan.reads
    all_edits = list(edits.values())
    return WritePlan(operation, all_edits, counts, None, reads, new_rows, num_repeats=repeats)
