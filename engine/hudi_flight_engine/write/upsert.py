"""Upserts, deletes by key, and appends: the writes that are decided by the keys of their rows.

A write is planned in full before any file is written. The key index gives each key's file group
and ordering value, so late rows are dropped at write time and the counts are exact. Reads and
writes pick winners with the same code, so both table types agree, before and after compaction.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Indices, Mask, take, with_columns
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.idempotency import WriteResult
from hudi_flight_engine.index.lookup import KeyLocations, StoredVersions
from hudi_flight_engine.keygen.buckets import Buckets
from hudi_flight_engine.read.merger import (
    KEY,
    KIND,
    PartialUpdateMerger,
    RecordMerger,
    VersionKind,
    find_missing_values,
)
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import COMMIT_TIME, RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.append_spool import AppendSpool
from hudi_flight_engine.write.batch import (
    KeyedBatch,
    TaggedBatch,
    check_ordering,
    read_stored_rows,
    tag_batch,
)
from hudi_flight_engine.write.column_rules import check_not_null
from hudi_flight_engine.write.committer import commit_plan
from hudi_flight_engine.write.group_commit import CommitGroup
from hudi_flight_engine.write.partitioner import assign_file_groups, assign_new_rows, group_new_rows
from hudi_flight_engine.write.plan import PlanBuilder, WritePlan, WriteTarget
from hudi_flight_engine.write.precombine import (
    batches_in_steps,
    check_rows,
    needs_steps,
    precombine,
)
from hudi_flight_engine.write.request import DeleteByKey, WriteRows, reconcile_schema


def upsert(
    context: TableContext, snapshot: Snapshot, change: WriteRows | DeleteByKey, group: CommitGroup
) -> list[WriteResult]:
    """Make one attempt at an upsert, from its rows to its commit. Returns each request's result.

    `change` is that of the group's first request. A delete by key is an upsert of delete markers.
    """
    # 1. Reconcile the schema of the rows with the table's.
    target = reconcile_schema(context, snapshot, group.leader)
    partial_columns = change.partial_columns(target) if isinstance(change, WriteRows) else None

    # The first rows of a table may have been taken through steps 2 and 3 while they arrived.
    if not group.batches and not partial_columns and (prepared := _plan_first_load(target, change)):
        info = group.describe_commit(target, prepared)
        return group.results(commit_plan(target, prepared, info, group.before_commit))

    # 2. Precombine. A small write is one batch, and a group's rows were precombined as it formed.
    builder = PlanBuilder("DELETE" if group.only_deletes else "UPSERT", context.runtime)
    for batch in group.batches or precombine(target, change):
        # 3. Tag each row with the location of its key, and compare it with what is stored there.
        tagged = tag_batch(target, batch)
        tagged = merge_stored_values(target, tagged, partial_columns)
        tagged = drop_late_rows(tagged)

        # 4. Assign file groups: first to stored keys, and to new keys once all are known.
        builder.add(assign_file_groups(target, tagged), spill=needs_steps(target, change))
        del batch, tagged  # or two batches of a large write would be in memory at once
    plan = assign_new_rows(target, builder.build())

    # 5 and 6. Write a base file or a log file for each file group, and commit.
    info = group.describe_commit(target, plan)
    return group.results(commit_plan(target, plan, info, group.before_commit))


def _plan_first_load(target: WriteTarget, change: WriteRows | DeleteByKey) -> WritePlan | None:
    rows = change.data if isinstance(change, WriteRows) and change.operation == "upsert" else None
    return rows.plan_upsert(target) if isinstance(rows, AppendSpool) else None


def drop_late_rows(tagged: TaggedBatch) -> TaggedBatch:
    """Drop the rows, and the deletes, whose ordering value is lower than their stored row's.

    A dropped row is not written and not counted. `KeyLocations`, in `index.lookup`, makes the
    comparison.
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
    if isinstance(change.data, AppendSpool) and (prepared := change.data.plan(target)):
        return prepared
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


# Rows that take values from the stored rows


def merge_stored_values(
    target: WriteTarget, tagged: TaggedBatch, partial_columns: pa.Schema | None
) -> TaggedBatch:
    """Complete the rows that need stored values. In most upserts there are none.

    They arise in a partial upsert, where a stored row keeps its values outside `partial_columns`;
    in a table with a partial update mode; and when a late row's key is stored twice. The values
    are merged now, so that whole rows are written.
    """
    if partial_columns is not None:
        rows = _keep_unsent_values(target, tagged.batch, tagged.locations, partial_columns)
        tagged = _with_rows(target, tagged, rows)
    if target.config.merge_rules.partial_update_mode:
        rows = _fill_from_loser(target, tagged.batch, tagged.locations)
        tagged = _with_rows(target, tagged, rows)

    # An upsert leaves one row for its key even if it is late: the best of the stored duplicates.
    batch, locations = tagged.batch, tagged.locations
    collapses = batch.is_row & locations.row_is_late & (locations.row_live_counts > 1)
    if collapses.any():
        best, owners = _read_current_rows(target, locations.found, collapses)
        tagged = _with_rows(target, tagged, _replace_rows(batch.rows, best, owners))
    return tagged


def _keep_unsent_values(
    target: WriteTarget, batch: KeyedBatch, locations: KeyLocations, sent: pa.Schema
) -> pa.Table:
    """Complete the rows of a partial upsert from the stored ones."""
    is_row = batch.is_row
    current, owners = _read_current_rows(target, locations.found, np.ones_like(is_row))
    stored = _replace_rows(batch.rows, current, owners)
    kept = {}
    for name in target.schema.arrow.names:
        if sent.get_field_index(name) < 0:
            kept[name] = stored[name]
        elif pa.types.is_struct(kind := sent.field(name).type):
            kept[name] = _overlay_struct(batch.rows[name], stored[name], kind)
    rows = with_columns(batch.rows, kept)

    # A new key has nothing to keep, so may still lack what the table requires.
    written = take(rows, np.flatnonzero(is_row))
    check_ordering(target, written, batch.row_numbers[is_row])
    check_not_null(target.schema, rows, is_row, batch.row_numbers)
    coerce_rows(written, target.schema, stored=written.column_names)
    return rows


def _fill_from_loser(target: WriteTarget, batch: KeyedBatch, locations: KeyLocations) -> pa.Table:
    """Fill the gaps of each key's winner from the loser, which may be the new or the stored row.

    A reader would do the same. Doing it now keeps the counts exact and both table types alike.
    """
    stored, owners = _read_current_rows(target, locations.found, batch.is_row)
    count = len(owners)
    rows = pa.concat_tables([stored, take(batch.rows, owners)])
    versions = target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW)
    merger = RecordMerger.from_versions(versions, np.tile(np.arange(count), 2), count)
    missing = find_missing_values(rows, target.config.merge_rules, target.schema)
    merged = PartialUpdateMerger(merger, missing).merge_log_versions()
    # A late row that has nothing to give stays late.
    changes = np.any([source >= count for source in (merged.winners, *merged.sources.values())], 0)
    return _replace_rows(batch.rows, merged[changes].gather(rows), owners[changes])


def _read_current_rows(
    target: WriteTarget, found: StoredVersions, wanted: Mask
) -> tuple[pa.Table, Indices]:
    """Like `read_stored_rows`, in the batch's order, and with only the best of any duplicates."""
    rows, owners = read_stored_rows(target, found, wanted)
    by_age = np.asarray(pc.sort_indices(rows[COMMIT_TIME])).astype(np.int64)
    versions = take(target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW), by_age)
    present, codes = np.unique(owners[by_age], return_inverse=True)
    best = by_age[RecordMerger.from_versions(versions, codes, len(present)).winners]
    return take(rows.select([*target.schema.arrow.names, RECORD_KEY]), best), present


def _replace_rows(rows: pa.Table, others: pa.Table, positions: Indices) -> pa.Table:
    sources = np.arange(rows.num_rows)
    sources[positions] = rows.num_rows + np.arange(len(positions))
    return take(pa.concat_tables([rows, others]), sources)


def _with_rows(target: WriteTarget, tagged: TaggedBatch, rows: pa.Table) -> TaggedBatch:
    """Put in rows with the same keys, whose ordering values and partitions may have changed."""
    batch = tagged.batch
    kinds = np.asarray(batch.versions[KIND])
    versions = target.reader.build_versions(rows, batch.versions[KEY], kinds)
    batch = replace(batch, rows=rows, versions=versions, stored=tagged.locations.found)
    if batch.has_global_keys:
        paths, codes = target.keys.partition_paths(rows)
        batch = replace(batch, paths=paths, path_codes=codes.astype(np.int64))
    return tag_batch(target, batch)


def _overlay_struct(new: Any, old: Any, sent: Any) -> Any:
    """Give a struct the stored values of the fields that were not sent."""
    if isinstance(new, pa.ChunkedArray):
        aligned = pa.table({"new": new, "old": old}).to_batches()
        return pa.chunked_array(
            [_overlay_struct(part["new"], part["old"], sent) for part in aligned], new.type
        )
    children = []
    for field, ours, theirs in zip(new.type, new.flatten(), old.flatten(), strict=True):
        if sent.get_field_index(field.name) < 0:
            children.append(theirs)
        elif pa.types.is_struct(kind := sent.field(field.name).type):
            children.append(_overlay_struct(ours, theirs, kind))
        else:
            children.append(ours)
    return pa.StructArray.from_arrays(children, fields=list(new.type), mask=new.is_null())
