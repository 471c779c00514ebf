"""Planning the writes that replace whole partitions.

A partition is the rows with the same values in the partition columns. That is usually a folder,
but values can share one: null, the empty string and the name of the default partition always do.
There an overwrite reads the rows, and leaves those with other values alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask, filter_rows, group_positions, top_level_columns
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.keygen.buckets import bucket_of_file
from hudi_flight_engine.keygen.partition_paths import constant_partition_values
from hudi_flight_engine.read.file_group_reader import count_live_rows, open_slice
from hudi_flight_engine.read.merger import VersionKind
from hudi_flight_engine.runtime.spill import RowPicker, RowSet
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.write.batch import KeyedBatch, refuse_key_collisions, tag_batch
from hudi_flight_engine.write.handles import match_changed_keys
from hudi_flight_engine.write.partitioner import group_new_rows
from hudi_flight_engine.write.plan import FileGroupEdit, PlanBuilder, WritePlan, WriteTarget
from hudi_flight_engine.write.precombine import (
    batches_in_steps,
    check_whole_rows,
    keep_winners,
    needs_steps,
)
from hudi_flight_engine.write.request import StaticOverwrite, WriteRows


def plan_overwrite(target: WriteTarget, change: WriteRows | StaticOverwrite) -> WritePlan:
    """Plan to replace the whole table, some named partitions, or those that the rows belong to."""
    if isinstance(change, StaticOverwrite):
        values = coerce_rows(change.partition, target.schema, change.partition.column_names)
        scope = _OverwriteScope(target, values.column_names)
        is_whole_path = len(scope.columns) == len(target.config.partition_by)
        paths = target.keys.partition_paths(values)[0] if is_whole_path else None
        scope.add(values, paths or target.snapshot.partitions())
        return replace(_plan_in_scope(scope, change, "INSERT_OVERWRITE"), reads=None)
    if change.operation == "overwrite_table":
        scope = _OverwriteScope(
            target, (), folders=dict.fromkeys(target.snapshot.partitions(), True)
        )
        return replace(_plan_in_scope(scope, change, "INSERT_OVERWRITE_TABLE"), reads=None)
    scope = _OverwriteScope(target, target.config.partition_by)
    return _plan_in_scope(scope, change, "INSERT_OVERWRITE")


@dataclass
class _OverwriteScope:
    """The stored rows that an overwrite replaces, by their values in some partition columns."""

    target: WriteTarget
    columns: Sequence[str]
    ids: set[str] = field(default_factory=set)
    """The values that are replaced, each set of them as one text."""
    folders: dict[str, bool] = field(default_factory=dict)
    """The folders that may hold such rows, and whether the path proves they hold no others."""

    @property
    def moves_keys(self) -> bool:
        """Whether a new row may replace a stored one in a partition that is not overwritten."""
        return self.target.config.global_keys and bool(self.columns)

    def add(self, rows: pa.Table, paths: Sequence[str]) -> None:
        """Add the partition values of these rows, to be looked for under these paths."""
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


def _plan_in_scope(
    scope: _OverwriteScope, change: WriteRows | StaticOverwrite, operation: str
) -> WritePlan:
    target = scope.target
    builder = PlanBuilder(operation, target.runtime)
    for batch in batches_in_steps(target, change.data, partial(_check_and_extend_scope, scope)):
        builder.add(_plan_new_rows(scope, batch), spill=needs_steps(target, change))
        del batch
    plan = builder.build()

    slices = [one for path in sorted(scope.folders) for one in target.snapshot.slices(path)]
    replaced = [one for one in slices if scope.folders[one.partition]]
    mixed = [one for one in slices if not scope.folders[one.partition]]
    edits = [edit for edit in plan.edits if edit.partition not in scope.folders]
    by_key = {edit.group: edit for edit in plan.edits}
    rewrites = target.map_slices(
        lambda one: _plan_partial_replace(scope, one, by_key.get(one.group)), mixed
    )
    for one, edit in zip(mixed, rewrites, strict=True):
        if edit is None:
            replaced.append(one)
            continue
        _check_bucket_is_free(plan, one)
        edits += [edit] if len(edit.removals) else []

    deletes = sum(target.map_slices(partial(_count_replaced_rows, target), replaced))
    deletes += sum(len(edit.removals) for edit in edits)
    return replace(
        plan,
        edits=edits,
        counts=RowCounts(plan.counts.inserts, 0, deletes),
        replaced=replaced,
        reads=None if scope.moves_keys else set(scope.folders),
        by_row=any(edit.outdated for edit in edits),
    )


def _count_replaced_rows(target: WriteTarget, one: FileSlice) -> int:
    """A slice that has lost a file counts as empty, since an overwrite is how to be rid of it."""
    with target.passing_over_lost_files():
        return count_live_rows(target.reader, one)
    return 0


def _check_and_extend_scope(scope: _OverwriteScope, sent: pa.Table) -> KeyedBatch:
    """Check and precombine rows. Even one that loses to another has its partition replaced."""
    target = scope.target
    batch = check_whole_rows(target, sent)
    if sent.num_rows:
        scope.add(batch.rows, batch.paths)
    if not target.config.key:
        return batch
    refuse_key_collisions(target, batch, with_stored=scope.moves_keys)
    return keep_winners(target, batch)


def _plan_new_rows(scope: _OverwriteScope, batch: KeyedBatch) -> WritePlan:
    rows = batch.select_if(batch.is_row)
    keeps_rows = [scope.moves_keys or not scope.folders.get(path) for path in rows.paths]
    may_be_stored = np.array(keeps_rows, np.bool_)[rows.path_codes]
    return WritePlan(
        "INSERT",
        _remove_stored_keys(scope.target, rows.select_if(may_be_stored)),
        RowCounts(inserts=rows.num_rows),
        new_rows=group_new_rows(scope.target, rows),
        num_repeats=batch.num_repeats,
    )


def _remove_stored_keys(target: WriteTarget, batch: KeyedBatch) -> list[FileGroupEdit]:
    """Remove the stored rows that have these keys, although their partitions are not replaced."""
    if not (target.config.key and batch.num_rows):
        return []
    locations = tag_batch(target, batch).locations
    live = np.repeat(np.arange(len(locations.slice_numbers)), locations.live_counts)
    pick = RowPicker(locations.found.versions)
    edits = []
    for number, members in group_positions(locations.slice_numbers[live]):
        current = locations.found.slices[number]
        removals = pick(locations.live_versions[live[members]])
        edits.append(FileGroupEdit(*current.group, current, removals=removals))
    return edits


def _plan_partial_replace(
    scope: _OverwriteScope, current: FileSlice, by_key: FileGroupEdit | None
) -> FileGroupEdit | None:
    """Plan the rewrite of a file group that keeps some of its rows. None if it keeps none."""
    reader = scope.target.reader
    has_new_key = match_changed_keys(by_key) if by_key else None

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


def _check_bucket_is_free(plan: WritePlan, kept: FileSlice) -> None:
    """An overwrite's rows start new file groups, and a bucket cannot have two."""
    bucket = bucket_of_file(kept.file_id)
    if bucket is not None and (kept.partition, bucket) in plan.new_rows:
        raise UnsupportedError(
            "an overwrite cannot replace only some values that share the bucketed folder "
            f'"{kept.partition}"; delete their rows by filter, and then write the new ones'
        )
