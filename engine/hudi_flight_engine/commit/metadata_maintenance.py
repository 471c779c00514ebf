"""What a commit does to the metadata table before and after it writes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.config.table_config import MIB, TableConfig
from hudi_flight_engine.metadata import compaction
from hudi_flight_engine.metadata.compaction import (
    CompactedGroup,
    IndexCompaction,
    commit_metadata_compaction,
    compaction_time_in_version_6,
    deltas_since_compaction,
    plan_index_compactions,
)
from hudi_flight_engine.metadata.indexes import MaintainedIndexes
from hudi_flight_engine.metadata.metadata_table import COMPACT_AFTER, compaction_interval
from hudi_flight_engine.metadata.partitions import COLUMN_STATS, declared_indexes, supported_indexes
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
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.file_system_view import list_folders, list_without_orphans
from hudi_flight_engine.timeline.retention import obsolete_files
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState

_log = logging.getLogger(__name__)


def drop_unmaintained_indexes(
    context: TableContext, state: TableState, schema: TableSchema | None = None
) -> tuple[TableState, MaintainedIndexes]:
    """Also gives the indexes that are left. `schema` is for a commit that changes the table's."""
    indexes, storage = MaintainedIndexes(), state.storage
    present: list[str] = []
    if supported_indexes(state.config):
        before = Snapshot(state).schema
        defined = partial(MaintainedIndexes.of, storage, state.config, before, schema or before)
        indexes, present = concurrent_pair(
            storage, defined, partial(storage.names, METADATA_FOLDER)
        )
        names = [name for name in indexes.names if name in present]
        if indexes.columns and COLUMN_STATS not in names:
            indexes = replace(indexes, columns={})
            names = [name for name in names if not name.endswith("_stats")]
        indexes = replace(indexes, names=names)
    config = context.metadata.prepare(state.config, state.timeline, indexes.names, present)
    if indexes.obstacle:
        _log.warning("dropping the statistics of %s, given %s", config.name, indexes.obstacle)
    return _under(state, config), indexes if supported_indexes(config) else MaintainedIndexes()


def ensure_metadata_table(context: TableContext, state: TableState) -> TableState:
    """Makes one if there is none."""
    if state.config.metadata_partitions:
        return state
    listed = list_without_orphans(
        context.storage, state.history, partial(list_folders, context.storage)
    )
    index = state.files_in(listed)  # with those that only time travel needs
    known = {file.path for name in index.partitions for file in index.in_partition(name)}
    # A clean is completed before it deletes, and would not tell the new table.
    retained = state.history.earliest_retained
    if retained and (earliest := state.history.find_commit(retained)):
        for partition, names in obsolete_files(state, listed, earliest).items():
            known.difference_update(join_path(partition, name) for name in names)
    files = {
        partition: {name: size for name, size in own.items() if join_path(partition, name) in known}
        for partition, own in listed.items()
        if partition in index.partitions
    }
    clock = timeline_clock(context, state)
    return _under(state, context.metadata.initialize(state.config, state.timeline, files, clock))


def _under(state: TableState, config: TableConfig) -> TableState:
    return state if config == state.config else replace(state, config=config)


_BRIEF_BYTES = 2 * MIB
_BYTES_PER_ROUND = 8 * MIB
_MOST_ROUNDS = 10
"""A compaction that rewrites much waits for up to this many times the usual number of commits."""


@dataclass(frozen=True)
class _CompactionPlan:
    config: TableConfig
    view: MetadataView
    time: str
    merges: Sequence[IndexCompaction]
    extra: Mapping[str, str]


def maintain_metadata(context: TableContext, state: TableState) -> None:
    """After a commit, under its lock. A long compaction is left to background maintenance."""
    metadata = context.metadata
    if not supported_indexes(state.config):
        with context.buffering():
            metadata.maintain(state.config, state.timeline, timeline_clock(context, state))
            context.commit_buffered(state)
        return
    has_background = context.runtime.maintenance and state.config.is_adopted
    put_off_until = 0 if state.config.text(COMPACT_AFTER) else metadata.put_off_until
    is_due = (metadata.known_deltas or 0) >= max(compaction_interval(state.config), put_off_until)
    if is_due and not (has_background and metadata.awaits_compaction):
        compact_metadata(context, only_if_brief=has_background)


def compact_metadata(context: TableContext, *, only_if_brief: bool = False) -> None:
    """If it is due. Writes go on meanwhile, except in version 6, whose logs name their base."""
    lock = context.lock
    try:
        with lock.held() if context.current().config.version == 6 else nullcontext():
            with lock.held(verify_on_exit=True):
                plan = _plan(context, context.current(), only_if_brief)
            if plan:
                _carry_out(context, plan)
    finally:
        context.metadata.awaits_compaction &= only_if_brief


def _plan(context: TableContext, state: TableState, only_if_brief: bool) -> _CompactionPlan | None:
    config, data, metadata = state.config, state.timeline, context.metadata
    view, indexes = open_view(MetadataFolder(context.storage), None), supported_indexes(config)
    if view is None or declared_indexes(config, indexes):
        return None
    # What may yet be rolled back must stay out of base files. To Hudi 0.15, they cover all before.
    if any(config.version == 6 or time in view.timeline.commits for time in data.pending):
        return None
    if config.version == 6:
        time, reserved = compaction_time_in_version_6(view, data), ""
    else:
        time = reserved = new_instant_time(context, state, after=view.timeline.greatest_time)
    if time is None:
        return None
    merges = plan_index_compactions(view, data, indexes, time)
    size = sum(merge.size for merge in merges)
    rounds = 1 if config.text(COMPACT_AFTER) else min(_MOST_ROUNDS, 1 + size // _BYTES_PER_ROUND)
    metadata.put_off_until = rounds * compaction_interval(config)
    if len(deltas_since_compaction(view)) < metadata.put_off_until:
        return None
    if only_if_brief and size > _BRIEF_BYTES:
        metadata.awaits_compaction = True
        return None
    with context.buffering():
        plan = _CompactionPlan(
            config, view, time, merges, record_index_completeness(view, config, state.history)
        )
        context.commit_buffered(state, reserve=reserved)
    return plan


def _carry_out(context: TableContext, plan: _CompactionPlan) -> None:
    runtime, folder = context.runtime, plan.view.folder
    merged: list[CompactedGroup] = list(
        runtime.map(IndexCompaction.run, plan.merges, folder, lambda merge: merge.size)
    )
    with context.lock.held():
        state = context.current()
        with context.buffering():
            view = context.metadata.open(state.config)
            if view is None or state.config != plan.config or not _still_holds(plan, view):
                # In version 6, another server's attempt has the same time and the same files.
                if not (view and view.timeline.is_committed(plan.time)):
                    folder.delete(one.stat.path for one in merged)
                raise RetryableConflictError("another writer changed the metadata table")
            completion = next_completion_time(plan.time, view, timeline_clock(context, state))
            commit_metadata_compaction(
                view, state.timeline, plan.time, completion, merged, plan.extra
            )
            context.commit_buffered(state)
        context.metadata.put_off_until = 0
    if plan.config.is_adopted:
        compaction.delete_old_slices(plan.view.relisted(), supported_indexes(plan.config))


def _still_holds(plan: _CompactionPlan, view: MetadataView) -> bool:
    before, now = plan.view.timeline, view.timeline
    covered = {time for time in now.commits if view.joins_at(time) < plan.time}
    if not covered <= before.commits.keys() or not all(map(now.is_committed, before.commits)):
        return False
    if compaction.last_compaction(view) != compaction.last_compaction(plan.view):
        return False
    if now.pending.keys() - before.pending.keys():
        return False
    names = {merge.index.name for merge in plan.merges}
    bases = {(name, g.file_id, g.base) for name in names for g in list_file_groups(view, name)}
    return all((one.index.name, one.group.file_id, one.group.base) in bases for one in plan.merges)
