"""Upserts, deletes by key, and appends: the writes that are decided by the keys of their rows.

A write is planned in full before any file is written. The key index gives each key's file group
and ordering value, so late rows are dropped at write time and the counts are exact. Reads and
writes pick winners with the same code, so both table types agree, before and after compaction.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.keygen.buckets import Buckets
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.batch import KeyedBatch, TaggedBatch, tag_batch
from hudi_flight_engine.write.committer import (
    begin_write,
    build_commit_metadata,
    is_no_op,
    record_no_op,
    write_file_groups,
)
from hudi_flight_engine.write.group_commit import CommitGroup
from hudi_flight_engine.write.partial_update import merge_stored_values
from hudi_flight_engine.write.partitioner import assign_file_groups, assign_new_rows, group_new_rows
from hudi_flight_engine.write.plan import PlanBuilder, WritePlan
from hudi_flight_engine.write.precombine import (
    batches_in_steps,
    check_rows,
    needs_steps,
    precombine,
)
from hudi_flight_engine.write.request import DeleteByKey, WriteRows, reconcile_schema
from hudi_flight_engine.write.target import WriteTarget


def upsert(
    context: TableContext, snapshot: Snapshot, change: WriteRows | DeleteByKey, group: CommitGroup
) -> list[WriteResult]:
    """Make one attempt at an upsert, from its rows to its commit. Returns each request's result.

    `change` is that of the group's first request. A delete by key is an upsert of delete markers.
    """
    # 1. Reconcile the schema of the rows with the table's.
    target = reconcile_schema(context, snapshot, group.leader)
    partial_columns = change.partial_columns(target) if isinstance(change, WriteRows) else None

    # 2. Precombine. A small write is one batch, and a group's rows were precombined as it formed.
    builder = PlanBuilder("DELETE" if group.only_deletes else "UPSERT", context.runtime)
    for batch in group.batches or precombine(target, change):
        # 3. Tag each row with the location of its key, and compare it with what is stored there.
        tagged = tag_batch(target, batch)
        tagged = merge_stored_values(target, tagged, partial_columns)
        tagged = drop_late_rows(tagged)

        # 4. Assign file groups: first to stored keys, and to new keys once all are known.
        builder.add(assign_file_groups(target, tagged), spill=needs_steps(target, change))
        del batch, tagged  # or two steps of a large write would be in memory at once
    plan = assign_new_rows(target, builder.build())

    info = group.describe_commit(target, plan)
    if is_no_op(target, plan, info):
        record_no_op(target, plan, info)
        return group.results(None)
    with begin_write(target, plan, info) as inflight:
        # 5. Write a base file or a log file for each file group, each through a write handle.
        stats = write_file_groups(target, inflight, plan.edits)

        # 6. Commit. Nothing is visible before this call, and without it the files are removed.
        metadata = build_commit_metadata(target, plan, info, stats)
        instant = inflight.commit(metadata, target.schema, check=group.before_commit)
    return group.results(instant)


def drop_late_rows(tagged: TaggedBatch) -> TaggedBatch:
    """Drop the rows, and the deletes, whose ordering value is lower than their stored row's.

    A dropped row is not written and not counted. `KeyLocations` makes the comparison.
    """
    return replace(tagged, applies=tagged.applies & ~tagged.locations.row_is_late)


def plan_upsert(
    target: WriteTarget, batch: KeyedBatch, partial_columns: pa.Schema | None = None
) -> WritePlan:
    """Take a precombined batch through steps 3 and 4 of `upsert`, as part of another write."""
    tagged = merge_stored_values(target, tag_batch(target, batch), partial_columns)
    return assign_file_groups(target, drop_late_rows(tagged))


def plan_append(target: WriteTarget, change: WriteRows) -> WritePlan:
    """Plan to add rows without looking their keys up."""
    builder, check = PlanBuilder("INSERT", target.runtime), partial(check_rows, target, change)
    for batch in batches_in_steps(target, change.data, check, one_per_key=False):
        builder.add(plan_insert(target, batch), spill=needs_steps(target, change))
        del batch
    return builder.build()


def plan_insert(target: WriteTarget, batch: KeyedBatch) -> WritePlan:
    """Plan to write every row of a checked batch as a new one."""
    # Two writers must not each start a file group for one bucket, nor bring colliding keys.
    may_conflict = Buckets.for_table(target.config) or batch.has_ambiguous_key(target).any()
    return WritePlan(
        "INSERT",
        (),
        RowCounts(inserts=batch.num_rows),
        reads=batch.partitions_read if may_conflict else set(),
        new_rows=group_new_rows(target, batch),
        counts_by_row=np.broadcast_to(np.array([1, 0, 0]), (batch.num_rows, 3)),
    )
