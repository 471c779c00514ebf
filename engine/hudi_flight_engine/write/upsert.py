"""Planning the writes that bring rows or keys."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Mask, top_level_columns
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.index.lookup import KeyLocations, StoredVersions
from hudi_flight_engine.keygen import Buckets
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.read.merger import VersionKind
from hudi_flight_engine.runtime.spool import RowData
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.write.batch import (
    KeyedBatch,
    check_ordering,
    conform_rows,
    parse_keys,
    refuse_collisions,
    require_columns,
    row_kinds,
)
from hudi_flight_engine.write.partial_update import (
    collapse_duplicates,
    fill_from_loser,
    keep_unsent_values,
)
from hudi_flight_engine.write.partitioner import new_rows, place
from hudi_flight_engine.write.plan import WritePlan
from hudi_flight_engine.write.precombine import Operation, plan_in_steps
from hudi_flight_engine.write.target import WriteTarget


def plan_append(target: WriteTarget, data: RowData) -> WritePlan:
    append = Operation("INSERT", batch_to_append, plan_insert, one_per_key=False)
    return plan_in_steps(target, append, data)


def plan_upsert(target: WriteTarget, data: RowData, columns: pa.Schema | None = None) -> WritePlan:
    """Given `columns`, a stored row keeps its values in the others."""
    check = partial(batch_to_upsert, columns=columns)
    plan = partial(plan_upsert_of, columns=columns)
    return plan_in_steps(target, Operation("UPSERT", check, plan), data)


def plan_delete(target: WriteTarget, data: RowData) -> WritePlan:
    plan = partial(plan_merge, operation="DELETE")
    return plan_in_steps(target, Operation("DELETE", batch_to_delete, plan), data)


def plan_upsert_of(target: WriteTarget, batch: KeyedBatch, columns: pa.Schema | None) -> WritePlan:
    found = batch.look_up(target)
    if columns is not None:
        batch = keep_unsent_values(target, batch, KeyLocations(found, batch.versions), columns)
    return plan_merge(target, batch, "UPSERT", found)


def plan_insert(target: WriteTarget, batch: KeyedBatch) -> WritePlan:
    count = len(batch.origins)
    # Two writers must not each start a file group for one bucket, nor bring colliding keys.
    depends = Buckets.for_table(target.config) or batch.ambiguous(target).any()
    return WritePlan(
        "INSERT",
        (),
        RowCounts(inserts=count),
        reads=batch.partitions_read if depends else set(),
        new_rows=new_rows(target, batch),
        effects=np.broadcast_to(np.array([1, 0, 0]), (count, 3)),
    )


def plan_merge(
    target: WriteTarget,
    batch: KeyedBatch,
    operation: str,
    found: StoredVersions | None = None,
    *,
    never_late: Mask | None = None,
) -> WritePlan:
    """For a batch with one row for each key."""
    found = found or batch.look_up(target)
    standing = KeyLocations(found, batch.versions, never_late)
    for amend in (fill_from_loser, collapse_duplicates):
        amended = amend(target, batch, standing)
        if amended is not batch:
            batch, standing = amended, KeyLocations(found, amended.versions, never_late)
    return place(target, batch, standing, operation)


def batch_to_append(target: WriteTarget, sent: pa.Table) -> KeyedBatch:
    batch = whole_rows(target, sent)
    markers = np.flatnonzero(~batch.is_row)
    if len(markers):
        raise InvalidRequestError(f"row {markers[0]} is a delete marker, which needs an upsert")
    refuse_collisions(target, batch)
    return batch


def batch_to_upsert(
    target: WriteTarget, sent: pa.Table, columns: pa.Schema | None = None
) -> KeyedBatch:
    return rows_to_upsert(target, sent, columns).reduced(target)


def rows_to_upsert(target: WriteTarget, sent: pa.Table, columns: pa.Schema | None) -> KeyedBatch:
    """Checked, but not yet reduced."""
    _require_key(target, "an upsert", "append the rows")
    batch = whole_rows(target, sent) if columns is None else _partial_rows(target, sent, columns)
    return _mergeable(target, batch)


def batch_to_delete(target: WriteTarget, sent: pa.Table) -> KeyedBatch:
    _require_key(target, "a delete by rows", "delete by filter")
    config, ordering = target.config, target.reader.ordering
    if not any(name in sent.column_names for name in top_level_columns(*ordering)):
        ordering = ()
    partition_by = () if config.global_keys else config.partition_by
    require_columns(sent.schema, config.key, "key")
    require_columns(sent.schema, ordering, "ordering")

    names = top_level_columns(*config.key, *partition_by, *ordering)
    rows = conform_rows(target, sent, names, stored=names)
    if ordering:
        check_ordering(target, rows)
    kind = VersionKind.DELETE if ordering else VersionKind.UNORDERED_DELETE
    batch = KeyedBatch.of(target, rows, kind, placed=not config.global_keys)
    return _one_per_key(target, batch)


def plan_delete_keys(target: WriteTarget, keys: Sequence[tuple[str, str | None]]) -> WritePlan:
    record_keys, paths, codes = parse_keys(target.config, keys)
    rows = conform_rows(target, pa.table({RECORD_KEY: record_keys}), ())
    batch = KeyedBatch(
        rows.append_column(RECORD_KEY, record_keys),
        target.reader.build_versions(rows, record_keys, VersionKind.UNORDERED_DELETE),
        paths,
        codes,
        np.arange(len(keys)),
        target.config.global_keys,
    )
    return plan_merge(target, _one_per_key(target, batch), "DELETE")


def _one_per_key(target: WriteTarget, batch: KeyedBatch) -> KeyedBatch:
    return _mergeable(target, batch).reduced(target)


def _mergeable(target: WriteTarget, batch: KeyedBatch) -> KeyedBatch:
    check_mergeable(target.reader)
    refuse_collisions(target, batch)
    return batch


def whole_rows(target: WriteTarget, sent: pa.Table) -> KeyedBatch:
    rows = conform_rows(target, sent)
    batch = KeyedBatch.of(target, rows, row_kinds(target, sent, rows))
    check_ordering(target, rows)
    target.check_partitions(batch.paths)  # the commit does too, but planning them all takes long
    return batch


def _partial_rows(target: WriteTarget, sent: pa.Table, columns: pa.Schema) -> KeyedBatch:
    config = target.config
    require_columns(sent.schema, config.key, "key")
    names = [name for name in target.schema.arrow.names if name in columns.names]
    rows = conform_rows(target, sent, names)
    if set(top_level_columns(*target.reader.ordering)) <= set(names):
        check_ordering(target, rows)
    return KeyedBatch.of(target, rows, row_kinds(target, sent, rows), placed=not config.global_keys)


def _require_key(target: WriteTarget, work: str, instead: str) -> None:
    if not target.config.key:
        raise InvalidRequestError(f"{work} needs a table with a key; {instead} instead")
