"""What a commit does to the metadata table, in the order in which it does it.

1. As it begins: `drop_unmaintained_indexes`, and `ensure_metadata_table` if the table asks for one.
2. As it commits: `record_commit`, or `record_clean`.
3. Afterwards: `maintain_metadata`, which compacts the metadata table when that is due.

The first two need the table's lock, and write to the buffer of `TableContext.buffering`. For a
table with no metadata table, each returns at once.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.commit.index_update import IndexUpdate, write_column_stats
from hudi_flight_engine.config.table_config import MIB, TableConfig
from hudi_flight_engine.metadata.column_stats import column_stats_deletes
from hudi_flight_engine.metadata.compaction import (
    CompactedGroup,
    IndexCompaction,
    commit_metadata_compaction,
    compaction_time_in_version_6,
    delete_old_slices,
    deltas_since_compaction,
    last_compaction,
    plan_index_compactions,
)
from hudi_flight_engine.metadata.files_partition import FileSizes, listing_changes
from hudi_flight_engine.metadata.indexes import MaintainedIndexes
from hudi_flight_engine.metadata.metadata_table import COMPACT_AFTER, compaction_interval
from hudi_flight_engine.metadata.partitions import (
    COLUMN_STATS,
    PARTITION_STATS,
    declared_indexes,
    supported_indexes,
)
from hudi_flight_engine.metadata.record_index import record_index_completeness
from hudi_flight_engine.metadata.view import (
    METADATA_FOLDER,
    MetadataFolder,
    MetadataView,
    list_file_groups,
    open_view,
)
from hudi_flight_engine.metadata.writer import next_completion_time
from hudi_flight_engine.runtime.threads import concurrent_pair
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import list_folders, list_without_orphans
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.retention import obsolete_files
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import Clock

_INLINE_BYTES = 2 * MIB
"""A larger compaction is left to background maintenance, so that no write waits for it."""
_BYTES_PER_INTERVAL = 8 * MIB
_MAX_INTERVALS = 10
"""A compaction waits one more interval for each `_BYTES_PER_INTERVAL` it rewrites, up to this."""

_log = logging.getLogger(__name__)


def drop_unmaintained_indexes(
    context: TableContext, state: TableState, schema: TableSchema | None = None
) -> tuple[TableState, MaintainedIndexes]:
    """Drop the indexes that a write cannot maintain, or refuse the write.

    Returns the state after that, and the indexes that are left. `schema` is the new schema, if the
    write changes the table's.
    """
    if not state.config.metadata_partitions:
        return state, MaintainedIndexes()
    indexes, folders = _find_maintained_indexes(state, schema)
    config = context.metadata.prepare(state.config, state.timeline, indexes.names, folders)
    if reason := indexes.unsupported_reason:
        _log.warning("dropping the statistics of %s: %s", config.name, reason)
    if not supported_indexes(config):
        indexes = MaintainedIndexes()
    return _with_config(state, config), indexes


def _find_maintained_indexes(
    state: TableState, new_schema: TableSchema | None
) -> tuple[MaintainedIndexes, list[str]]:
    """Return the indexes that a write can maintain, and the metadata table's folders if listed."""
    if not supported_indexes(state.config):
        return MaintainedIndexes(), []
    storage, schema = state.storage, Snapshot(state).schema
    indexes, folders = concurrent_pair(
        storage,
        partial(MaintainedIndexes.load, storage, state.config, schema, new_schema),
        partial(storage.names, METADATA_FOLDER),
    )
    # An index whose folder has been deleted is dropped too.
    names = [name for name in indexes.names if name in folders]
    if indexes.columns and COLUMN_STATS not in names:
        indexes = replace(indexes, columns={})
        names = [name for name in names if name != PARTITION_STATS]
    return replace(indexes, names=names), folders


def ensure_metadata_table(context: TableContext, state: TableState) -> TableState:
    """Create a metadata table that lists the table's files, unless there is one."""
    if state.config.metadata_partitions:
        return state
    listed = list_without_orphans(
        context.storage, state.history, partial(list_folders, context.storage)
    )
    table_files = state.files_in(listed)  # with those that only time travel needs
    known = {
        file.path for name in table_files.partitions for file in table_files.in_partition(name)
    }
    # A clean is completed before it deletes, and would not tell the new table.
    retained = state.history.earliest_retained
    if retained and (earliest := state.history.find_commit(retained)):
        for partition, names in obsolete_files(state, listed, earliest).items():
            known.difference_update(join_path(partition, name) for name in names)
    files = {
        partition: {name: size for name, size in own.items() if join_path(partition, name) in known}
        for partition, own in listed.items()
        if partition in table_files.partitions
    }
    clock = timeline_clock(context, state)
    return _with_config(
        state, context.metadata.initialize(state.config, state.timeline, files, clock)
    )


def _with_config(state: TableState, config: TableConfig) -> TableState:
    return state if config == state.config else replace(state, config=config)


def record_commit(
    context: TableContext,
    buffer: Storage,
    state: TableState,
    commit: CommitMetadata,
    completion: Instant,
    index_update: IndexUpdate | None,
) -> None:
    """Mirror a commit in the metadata table: its files, and what it changes in the indexes."""
    metadata, time = context.metadata, completion.requested
    view = metadata.begin_instant(
        state.config, state.timeline, time, with_indexes=index_update is not None
    )
    if view is None:
        return
    changes = listing_changes(written_files(commit), {})
    stats = index_update.write(buffer, state, commit, completion, view) if index_update else []
    metadata.record_instant(view, time, changes, timeline_clock(context, state), stats)


def written_files(commit: CommitMetadata) -> FileSizes:
    """Return the size of each file that a commit wrote, its change logs included."""
    files: FileSizes = {}
    for stat in commit.stats:
        sizes = files.setdefault(stat.partition, {})
        sizes[stat.name] = stat.size
        sizes |= {path.rpartition("/")[2]: size for path, size in stat.change_logs.items()}
    return files


def record_clean(
    context: TableContext,
    state: TableState,
    time: str,
    deleted: Mapping[str, Collection[str]],
    indexes: MaintainedIndexes,
    clock: Clock,
) -> None:
    """Mirror a clean: remove the `deleted` files, given by partition, and their statistics."""
    view = context.metadata.begin_instant(state.config, state.timeline, time, with_indexes=True)
    if view is None:
        return
    changes = listing_changes({}, deleted)
    files = [(partition, name) for partition, names in deleted.items() for name in names]
    deletes = column_stats_deletes(files, indexes.columns)
    stats = write_column_stats(context, view, time, deletes, view.schema)
    context.metadata.record_instant(view, time, changes, clock, stats)


def maintain_metadata(context: TableContext, state: TableState) -> None:
    """Compact the metadata table if that is due. Call it after a commit, under its lock."""
    metadata = context.metadata
    if not state.config.metadata_partitions:
        return
    if not supported_indexes(state.config):
        with context.buffering():
            metadata.maintain(state.config, state.timeline, timeline_clock(context, state))
            context.commit_buffered(state)
        return
    has_background = context.runtime.maintenance and state.config.is_adopted
    postponed_until = 0 if state.config.text(COMPACT_AFTER) else metadata.postponed_until
    due_after = max(compaction_interval(state.config), postponed_until)
    is_due = (metadata.deltas_since_compaction or 0) >= due_after
    if is_due and not (has_background and metadata.awaits_compaction):
        compact_metadata(context, only_if_small=has_background)


def compact_metadata(context: TableContext, *, only_if_small: bool = False) -> None:
    """Compact a metadata table that has indexes, if that is due.

    Indexes may be far too large for a commit intent. So it reserves a time under the lock, writes
    base files without it, and takes it again to commit. Version 6 holds the lock throughout, since
    its logs are named after their base file.
    """
    lock = context.lock
    try:
        with lock.held() if context.current().config.version == 6 else nullcontext():
            with lock.held(verify_on_exit=True):
                plan = _plan_compaction(context, context.current(), only_if_small)
            if plan:
                _run_compaction(context, plan)
    finally:
        context.metadata.awaits_compaction &= only_if_small


@dataclass(frozen=True)
class _CompactionPlan:
    """A compaction of the metadata table that has its time, and has written nothing yet."""

    config: TableConfig
    view: MetadataView
    time: str
    groups: Sequence[IndexCompaction]
    extra: Mapping[str, str]
    """The extra metadata for its commit."""


def _plan_compaction(
    context: TableContext, state: TableState, only_if_small: bool
) -> _CompactionPlan | None:
    """Plan a compaction and reserve its time, or return None if none should run now."""
    config, data_timeline, metadata = state.config, state.timeline, context.metadata
    view, indexes = open_view(MetadataFolder(context.storage), None), supported_indexes(config)
    if view is None or declared_indexes(config, indexes):
        return None
    # What may yet be rolled back must stay out of base files. In version 6 nothing may be pending,
    # since Hudi 0.15 assumes that a compaction covers every instant before it.
    if any(config.version == 6 or time in view.timeline.commits for time in data_timeline.pending):
        return None
    if config.version == 6:
        time, reserved = compaction_time_in_version_6(view, data_timeline), ""
    else:
        time = reserved = new_instant_time(context, state, after=view.timeline.greatest_time)
    if time is None:
        return None
    groups = plan_index_compactions(view, data_timeline, indexes, time)
    size = sum(group.size for group in groups)
    intervals = (
        1 if config.text(COMPACT_AFTER) else min(_MAX_INTERVALS, 1 + size // _BYTES_PER_INTERVAL)
    )
    metadata.postponed_until = intervals * compaction_interval(config)
    if len(deltas_since_compaction(view)) < metadata.postponed_until:
        return None
    if only_if_small and size > _INLINE_BYTES:
        metadata.awaits_compaction = True
        return None
    with context.buffering():
        plan = _CompactionPlan(
            config, view, time, groups, record_index_completeness(view, config, state.history)
        )
        context.commit_buffered(state, reserve=reserved)
    return plan


def _run_compaction(context: TableContext, plan: _CompactionPlan) -> None:
    """Write the base files, and commit them if the plan still holds."""
    runtime, folder = context.runtime, plan.view.folder
    compacted: list[CompactedGroup] = list(
        runtime.map(IndexCompaction.run, plan.groups, folder, lambda group: group.size)
    )
    with context.lock.held():
        state = context.current()
        with context.buffering():
            view = context.metadata.open(state.config)
            if view is None or state.config != plan.config or not _is_plan_current(plan, view):
                # In version 6, another server's attempt has the same time and the same files.
                if not (view and view.timeline.is_committed(plan.time)):
                    folder.delete(one.stat.path for one in compacted)
                raise RetryableConflictError("another writer changed the metadata table")
            completion = next_completion_time(plan.time, view, timeline_clock(context, state))
            commit_metadata_compaction(
                view, state.timeline, plan.time, completion, compacted, plan.extra
            )
            context.commit_buffered(state)
        context.metadata.postponed_until = 0
    if plan.config.is_adopted:
        delete_old_slices(plan.view.reload(), supported_indexes(plan.config))


def _is_plan_current(plan: _CompactionPlan, view: MetadataView) -> bool:
    """Whether no other writer has changed what the plan read, or what it must cover."""
    before, now = plan.view.timeline, view.timeline
    covered = {time for time in now.commits if view.slice_time(time) < plan.time}
    if not covered <= before.commits.keys() or not all(map(now.is_committed, before.commits)):
        return False
    if last_compaction(view) != last_compaction(plan.view):
        return False
    if now.pending.keys() - before.pending.keys():
        return False
    names = {group.index.name for group in plan.groups}
    bases = {
        (name, group.file_id, group.base)
        for name in names
        for group in list_file_groups(view, name)
    }
    return all((one.index.name, one.group.file_id, one.group.base) in bases for one in plan.groups)
