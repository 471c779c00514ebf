"""Planning the writes that replace whole partitions.

A partition is the rows with the same values in the partition columns. That is usually a folder,
but values can share one: null, the empty string and the name of the default partition always do.
There an overwrite reads the rows, and leaves those with other values alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask, filter_rows, group_positions, top_level_columns
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.index.lookup import KeyLocations
from hudi_flight_engine.keygen import bucket_of_file, constant_partition_values
from hudi_flight_engine.read.file_group_reader import count_live_rows, open_slice
from hudi_flight_engine.read.merger import VersionKind
from hudi_flight_engine.runtime.spill import RowPicker, RowSet
from hudi_flight_engine.runtime.spool import RowData
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.schema.evolution import ReconciledSchema
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.batch import KeyedBatch, refuse_collisions, require_columns
from hudi_flight_engine.write.handles import outdated_by_key
from hudi_flight_engine.write.partitioner import new_rows
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan
from hudi_flight_engine.write.precombine import Operation, plan_in_steps
from hudi_flight_engine.write.target import WriteTarget, reconcile_write_schema
from hudi_flight_engine.write.upsert import whole_rows


@dataclass(frozen=True)
class StaticOverwrite:
    """An overwrite of the partitions that have some values, whether or not it has rows for them."""

    data: RowData
    partition: pa.Table
    """One row, with some or all of the partition columns. The data has the same values."""

    def fit(self, snapshot: Snapshot) -> ReconciledSchema:
        fit = reconcile_write_schema(snapshot, self.data.schema, None, False)
        if self.data.num_rows:
            require_columns(self.data.schema, snapshot.config.partition_by, "partition")
        return fit

    def __call__(self, target: WriteTarget) -> WritePlan:
        values = coerce_rows(self.partition, target.schema, self.partition.column_names)
        scope = _Scope(target, values.column_names)
        is_whole_path = len(scope.columns) == len(target.config.partition_by)
        paths = target.keys.partition_paths(values)[0] if is_whole_path else None
        scope.add(values, paths or target.snapshot.partitions())
        return replace(_plan_overwrite(target, self.data, scope, "INSERT_OVERWRITE"), reads=None)


def plan_overwrite(target: WriteTarget, data: RowData, *, whole_table: bool) -> WritePlan:
    """Of the whole table, or of the partitions that the rows belong to."""
    if whole_table:
        scope = _Scope(target, (), folders=dict.fromkeys(target.snapshot.partitions(), True))
        return replace(_plan_overwrite(target, data, scope, "INSERT_OVERWRITE_TABLE"), reads=None)
    scope = _Scope(target, target.config.partition_by)
    return _plan_overwrite(target, data, scope, "INSERT_OVERWRITE")


@dataclass
class _Scope:
    """The stored rows that an overwrite replaces, by their values in some partition columns."""

    target: WriteTarget
    columns: Sequence[str]
    ids: set[str] = field(default_factory=set)
    folders: dict[str, bool] = field(default_factory=dict)
    """Those that may hold such rows, and whether the path proves that they hold no others."""

    def add(self, rows: pa.Table, paths: Sequence[str]) -> None:
        """The values of these rows, to be looked for under these paths."""
        target = self.target
        self.ids.update(target.keys.partition_ids(rows, self.columns)[0])
        for path in set(paths) - self.folders.keys():
            if not (self.columns and target.snapshot.slices(path)):
                self.folders[path] = True
                continue
            values = constant_partition_values(
                target.config, target.schema.arrow, path, self.columns
            )
            if values is None or self.contains(values).all():
                self.folders[path] = values is not None

    def contains(self, rows: pa.Table) -> Mask:
        ids, codes = self.target.keys.partition_ids(rows, self.columns)
        found: Mask = np.array([id in self.ids for id in ids], np.bool_)[codes]
        return found


def _plan_overwrite(target: WriteTarget, data: RowData, scope: _Scope, operation: str) -> WritePlan:
    keys_move = target.config.global_keys and bool(scope.columns)

    def check(target: WriteTarget, sent: pa.Table) -> KeyedBatch:
        batch = whole_rows(target, sent)
        if sent.num_rows:
            scope.add(batch.rows, batch.paths)
        if not target.config.key:
            return batch
        refuse_collisions(target, batch, with_stored=keys_move)
        return batch.reduced(target)

    def plan_rows(target: WriteTarget, batch: KeyedBatch) -> WritePlan:
        batch = batch.select_if(batch.is_row)
        may_meet = np.array([keys_move or not scope.folders.get(p) for p in batch.paths], np.bool_)
        edits = _removals(target, batch.select_if(may_meet[batch.path_codes]))
        counts = RowCounts(inserts=len(batch.origins))
        return WritePlan("INSERT", edits, counts, new_rows=new_rows(target, batch))

    plan = plan_in_steps(target, Operation(operation, check, plan_rows), data)
    by_key = {edit.group: edit for edit in plan.edits}
    slices = [one for path in sorted(scope.folders) for one in target.snapshot.slices(path)]
    replaced = [one for one in slices if scope.folders[one.partition]]
    mixed = [one for one in slices if not scope.folders[one.partition]]
    edits = [edit for edit in plan.edits if edit.partition not in scope.folders]
    splits = target.map_slices(lambda one: _split(scope, one, by_key.get(one.group)), mixed)
    for one, edit in zip(mixed, splits, strict=True):
        if edit is None:
            replaced.append(one)
            continue
        _check_bucket_is_free(target, plan, one)
        edits += [edit] if len(edit.removals) else []

    deletes = sum(target.map_slices(partial(count_live_rows, target.reader), replaced))
    deletes += sum(len(edit.removals) for edit in edits)
    return replace(
        plan,
        operation=operation,
        edits=edits,
        counts=RowCounts(plan.counts.inserts, 0, deletes),
        replaced=replaced,
        reads=None if keys_move else set(scope.folders),
        by_row=any(edit.outdated for edit in edits),
    )


def _split(scope: _Scope, current: FileSlice, by_key: FileGroupEdit | None) -> FileGroupEdit | None:
    """The rewrite of a file group that keeps some of its rows; None if it keeps none."""
    reader = scope.target.reader
    has_new_key = outdated_by_key(by_key) if by_key else None

    def outdated(rows: pa.Table) -> Mask:
        return scope.contains(rows) | has_new_key(rows) if has_new_key else scope.contains(rows)

    removals, count = RowSet(), 0
    columns = top_level_columns(RECORD_KEY, *reader.ordering, *scope.columns)
    for rows in chain.from_iterable(open_slice(reader, current, columns)):
        gone = filter_rows(rows, outdated(rows))
        removals += RowSet.from_table(
            reader.build_versions(gone, gone[RECORD_KEY], VersionKind.ROW)
        )
        count += rows.num_rows
    if len(removals) == count:
        return None
    return FileGroupEdit(*current.group, current, removals=removals, outdated=outdated)


def _check_bucket_is_free(target: WriteTarget, plan: WritePlan, kept: FileSlice) -> None:
    """An overwrite's rows start new file groups, and a bucket cannot have two."""
    bucket = bucket_of_file(kept.file_id)
    if bucket is not None and (kept.partition, bucket) in plan.new_rows:
        raise UnsupportedError(
            f'an overwrite of only some values that share the bucketed folder "{kept.partition}"; '
            "delete their rows by filter, and then write the new ones"
        )


def _removals(target: WriteTarget, batch: KeyedBatch) -> list[FileGroupEdit]:
    """A new row takes the place of a stored one with its key, though that one's partition stays."""
    if not (target.config.key and len(batch.origins)):
        return []
    standing = KeyLocations(batch.look_up(target), batch.versions)
    live = np.repeat(np.arange(len(standing.slice_numbers)), standing.live_counts)
    pick = RowPicker(standing.found.versions)
    edits = []
    for number, members in group_positions(standing.slice_numbers[live]):
        current = standing.found.slices[number]
        removals = pick(standing.live_versions[live[members]])
        edits.append(FileGroupEdit(*current.group, current, removals=removals))
    return edits
