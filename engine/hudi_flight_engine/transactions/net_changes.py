"""A workspace's net changes, as a plan for the table as it is at the commit.

The workspace's own files cannot be committed. Other writers and services have gone on meanwhile,
and each row must carry the time of its commit. So the rows that differ from the snapshot are
written again, by their keys. The first committer wins: if another has changed a row with one of
those keys since the snapshot, the transaction is aborted.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Mask,
    filter_rows,
    group_positions,
    rebatch,
    to_mask,
    with_column,
)
from hudi_flight_engine.cdc.changes import CHANGE_COLUMN, open_changes
from hudi_flight_engine.cdc.matching import (
    IDENTITY,
    RowMatcher,
    SnapshotSlices,
    group_by_key_scope,
    serialize_rows,
)
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.read.file_group_reader import count_live_rows, open_slice
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.merger import VersionKind
from hudi_flight_engine.read.plan import ScanRequest
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spool import Spool, read_in_steps
from hudi_flight_engine.schema.columns import PARTITION_PATH, RECORD_KEY
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileGroupId
from hudi_flight_engine.transactions.log import TransactionAbortedError
from hudi_flight_engine.transactions.workspace import FIRST_TIME, Workspace
from hudi_flight_engine.write.batch import KeyedBatch, tag_batch
from hudi_flight_engine.write.plan import PlanBuilder, WritePlan, WriteTarget, combine_plans
from hudi_flight_engine.write.row_level import plan_exact_rows
from hudi_flight_engine.write.upsert import plan_insert

_VERSION = "version"
_KEYS_AND_VERSIONS = pa.schema([IDENTITY.field(RECORD_KEY), pa.field(_VERSION, pa.large_binary())])


class NetChanges:
    """What a workspace has changed. Each attempt at the commit asks it for a plan."""

    def __init__(self, workspace: Workspace, cleanup: ExitStack) -> None:
        self.workspace = workspace
        self.snapshot = workspace.snapshot
        self._cleanup = cleanup
        self._runtime = workspace.context.runtime
        commits = workspace.record.commits.values()
        self._partitions = sorted({path for commit in commits for path, _ in commit.groups})

    def plan(self, target: WriteTarget) -> WritePlan:
        """Plan the changes on the table's latest snapshot, or raise `TransactionAbortedError`."""
        scope = None if target.config.global_keys else self._partitions
        others = _OtherWrites(self.workspace, target, scope)
        if not others.groups and self._has_only_new_file_groups():
            plan = self._plan_whole_partitions(target)
            return replace(plan, reads=None if scope is None else set(scope))

        builder, has_duplicates = PlanBuilder("UPSERT", self._runtime), False
        for rows in self._group_by_key():
            batch, replaces = _to_batch(target, rows)
            if rows[RECORD_KEY].null_count:
                if replaces.any():
                    raise UnsupportedError(
                        f"a transaction cannot change a stored row whose {RECORD_KEY} is null; "
                        "roll it back, and make that change outside a transaction"
                    )
                builder.add(plan_insert(target, batch))
                continue
            others.check_keys(batch)
            by_key, duplicates = _plan_keys(target, batch, replaces)
            builder.add(by_key)
            if duplicates.num_rows:
                builder.add(plan_insert(target, duplicates))
                has_duplicates = True
        # An insert puts no new row in a log, where it would replace a duplicate.
        return replace(builder.build(), operation="INSERT" if has_duplicates else "UPSERT")

    def _has_only_new_file_groups(self) -> bool:
        """Whether each partition that it changed was empty or overwritten, as in a load."""
        old = {one.group for one in self.workspace.base_slices(self._partitions)}
        return old.isdisjoint(
            one.group for partition in self._partitions for one in self.snapshot.slices(partition)
        )

    def _plan_whole_partitions(self, target: WriteTarget) -> WritePlan:
        """Plan to replace the changed partitions, which needs no rows compared or looked up."""
        reader = SnapshotReader(self.snapshot, self._runtime.memory)
        columns = [*target.schema.arrow.names, RECORD_KEY, PARTITION_PATH]
        slices = [one for path in self._partitions for one in self.snapshot.slices(path)]
        pieces = chain.from_iterable(open_slice(reader, one, columns) for one in slices)

        def plan_rows(rows: pa.Table) -> WritePlan:
            if not target.config.key:
                rows = _without_keys(rows)
            return plan_insert(target, _to_keyed_batch(target, rows, VersionKind.ROW))

        with closing(self._runtime.interleave(pieces)) as tables:
            steps = rebatch(tables, self._runtime.memory.step_bytes)
            plan = combine_plans("INSERT", map(plan_rows, steps), self._runtime)
        replaced = [one for path in self._partitions for one in target.snapshot.slices(path)]
        if not replaced:
            return plan
        deletes = sum(target.map_slices(lambda one: count_live_rows(target.reader, one), replaced))
        counts = RowCounts(plan.counts.inserts, 0, deletes)
        return replace(plan, operation="INSERT_OVERWRITE", counts=counts, replaced=replaced)

    def _group_by_key(self) -> Iterator[pa.Table]:
        """Yield the changed rows in tables that fit in memory, with all those of a key together.

        New rows of a table with no key come in separate tables, without their private record keys.
        """
        changes, step = self._changes, self._runtime.memory.step_bytes
        shuffle = Shuffle(changes.nbytes, step * 3 // 4) if changes.nbytes > step else None

        def split() -> Iterator[pa.Table]:
            for rows in read_in_steps(changes, step):
                if not self.snapshot.config.key:
                    is_new = _is_change(rows, "insert")
                    yield _without_keys(filter_rows(rows, is_new))
                    rows = filter_rows(rows, ~is_new)
                if shuffle:
                    shuffle.add(rows, rows[RECORD_KEY])
                else:
                    yield rows
            yield from shuffle or ()

        return filter(len, split())

    @cached_property
    def _changes(self) -> Spool:
        """The rows that differ between the snapshot and the workspace, as `changes` gives them."""
        state = self.snapshot.state
        columns = [*self.snapshot.schema.arrow.names, RECORD_KEY, PARTITION_PATH]
        request = ScanRequest("changes", None, FIRST_TIME, self.workspace.last_time, columns)
        scan = open_changes(state, request, self._runtime, self.workspace.context.current)
        rows = self._cleanup.enter_context(
            Spool(scan.schema.remove_metadata(), self._runtime.memory)
        )
        with closing(scan.batches()) as batches:
            for batch in batches:
                rows.add(pa.Table.from_batches([batch]))
        return rows


def _plan_keys(
    target: WriteTarget, batch: KeyedBatch, replaces: Mask
) -> tuple[WritePlan, KeyedBatch]:
    """Plan one outcome for each key, as an upsert that is never late. Also return the other rows.

    Those are what an append has made duplicates: of each other, or of a stored row that stays.
    """
    codes, count = batch.number_keys()
    outcomes = batch.choose_outcomes(codes, count)
    tagged = tag_batch(target, batch.select(outcomes))

    ends_stored_rows = np.bincount(codes[replaces], minlength=count) > 0
    applies = ends_stored_rows | (tagged.locations.row_live_counts == 0)
    plan = plan_exact_rows(target, replace(tagged, applies=applies))

    is_left = batch.is_row
    is_left[outcomes[applies]] = False
    return plan, batch.select_if(is_left)


def _to_batch(target: WriteTarget, rows: pa.Table) -> tuple[KeyedBatch, Mask]:
    """Wrap changed rows, and mark those that take the place of the stored rows of their keys."""
    kinds = np.where(_is_change(rows, "delete"), VersionKind.UNORDERED_DELETE, VersionKind.ROW)
    return _to_keyed_batch(target, rows, kinds), ~_is_change(rows, "insert")


def _to_keyed_batch(target: WriteTarget, rows: pa.Table, kinds: object) -> KeyedBatch:
    own = rows.select([*target.schema.arrow.names, RECORD_KEY])
    return KeyedBatch.from_keyed_rows(
        target, own, kinds, rows[PARTITION_PATH], np.arange(len(rows))
    )


def _is_change(rows: pa.Table, change: str) -> Mask:
    return to_mask(pc.equal(rows[CHANGE_COLUMN], pa.scalar(change)))


def _without_keys(rows: pa.Table) -> pa.Table:
    """Take away the record keys that a workspace has generated, so that the commit gives others."""
    return with_column(rows, RECORD_KEY, pa.nulls(len(rows), pa.string()))


class _OtherWrites:
    """The file groups that others have changed since a workspace's snapshot."""

    def __init__(
        self, workspace: Workspace, target: WriteTarget, partitions: Iterable[str] | None
    ) -> None:
        """Only these partitions matter. None means all."""
        base, latest = workspace.base, target.snapshot
        paths = {*base.partitions(), *latest.partitions()} if partitions is None else partitions
        self._name = workspace.name
        self._then = then = SnapshotSlices.from_slices(
            SnapshotReader(base, target.runtime.memory, target.schema),
            workspace.base_slices(paths),
        )
        self._now = now = SnapshotSlices.from_slices(
            target.reader, (one for path in paths for one in latest.slices(path))
        )
        groups = sorted(then.slices | now.slices)
        changed = (one for one in groups if then.slices.get(one) != now.slices.get(one))
        self.groups = group_by_key_scope(target.config, changed)

    def check_keys(self, batch: KeyedBatch) -> None:
        """Raise unless the stored rows that have the batch's keys are still the snapshot's."""
        keys = batch.rows[RECORD_KEY]
        if batch.has_global_keys:
            self._check_scope(self.groups.get("", []), keys)
            return
        for code, members in group_positions(batch.path_codes):
            self._check_scope(self.groups.get(batch.paths[code], []), keys.take(members))

    def _check_scope(
        self, groups: list[FileGroupId], keys: pa.ChunkedArray[pa.StringScalar]
    ) -> None:
        if not groups:
            return
        past, present = (_read_versions(side, groups, keys) for side in (self._then, self._now))
        rows = pa.concat_tables([past, present])
        differs = RowMatcher(rows, np.arange(len(rows)) < len(past), rows[_VERSION]).differs
        if differs.any():
            key = rows[RECORD_KEY][int(np.argmax(differs))]
            raise TransactionAbortedError(
                f'another writer has changed the row of "{self._name}" with the record key '
                f'"{key}" since the transaction first read the table'
            )


def _read_versions(
    side: SnapshotSlices, groups: list[FileGroupId], keys: pa.ChunkedArray[pa.StringScalar]
) -> pa.Table:
    """Read the live rows that have these keys: the key of each, and what identifies its version."""
    # With a partial update mode, a late row changes values and keeps the sequence number.
    by_value = side.reader.config.merge_rules.partial_update_mode
    columns = [*IDENTITY.names, *(side.reader.schema.arrow.names if by_value else ())]
    distinct = keys.unique()
    run, found = KeyRun.from_keys(distinct), [_KEYS_AND_VERSIONS.empty_table()]
    for one in side.select(groups):
        for stored in chain.from_iterable(open_slice(side.reader, one, columns, keys=run)):
            rows = stored.filter(pc.is_in(stored[RECORD_KEY], value_set=distinct)).select(columns)
            found.append(
                pa.table([rows[RECORD_KEY], serialize_rows(rows)], _KEYS_AND_VERSIONS.names)
            )
    return pa.concat_tables(found)
