"""Compacting a metadata table that has indexes, which may be far too large for a decision."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.config.table import MIB, TableConfig
from hudi_flight_engine.metadata import archival
from hudi_flight_engine.metadata.compaction import (
    commit_compaction,
    deltas_since_compaction,
    time_in_version_6,
)
from hudi_flight_engine.metadata.folder import MetadataFolder
from hudi_flight_engine.metadata.instants import completion_after
from hudi_flight_engine.metadata.lookup.groups import file_groups
from hudi_flight_engine.metadata.lookup.proof import compaction_extra
from hudi_flight_engine.metadata.merging import Compacted, Merge, plan_merges
from hudi_flight_engine.metadata.partitions import listed_indexes, other_partitions
from hudi_flight_engine.metadata.table import COMPACT_AFTER, due_after
from hudi_flight_engine.metadata.view import View, open_view
from hudi_flight_engine.timeline.state import TableState

_BRIEF_BYTES = 2 * MIB
_BYTES_PER_ROUND = 8 * MIB
_MOST_ROUNDS = 10
"""A compaction that rewrites much waits for up to this many times the usual number of commits."""


@dataclass(frozen=True)
class _Plan:
    config: TableConfig
    view: View
    time: str
    merges: Sequence[Merge]
    extra: Mapping[str, str]


def maintain_metadata(context: TableContext, state: TableState) -> None:
    """After a commit, under its lock. A long compaction is left to background maintenance."""
    metadata = context.metadata
    if not listed_indexes(state.config):
        with context.deciding(state):
            metadata.maintain(state.config, state.timeline, timeline_clock(context, state))
        return
    has_background = context.runtime.maintenance and state.config.is_adopted
    put_off_until = 0 if state.config.text(COMPACT_AFTER) else metadata.put_off_until
    is_due = (metadata.known_deltas or 0) >= max(due_after(state.config), put_off_until)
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


def _plan(context: TableContext, state: TableState, only_if_brief: bool) -> _Plan | None:
    config, data, metadata = state.config, state.timeline, context.metadata
    view, indexes = open_view(MetadataFolder(context.storage), None), listed_indexes(config)
    if view is None or other_partitions(config, indexes):
        return None
    # What may yet be rolled back must stay out of base files. To Hudi 0.15, they cover all before.
    if any(config.version == 6 or time in view.timeline.commits for time in data.pending):
        return None
    if config.version == 6:
        time, reserved = time_in_version_6(view, data), ""
    else:
        time = reserved = new_instant_time(context, state, after=view.timeline.greatest_time)
    if time is None:
        return None
    merges = plan_merges(view, data, indexes, time)
    size = sum(merge.size for merge in merges)
    rounds = 1 if config.text(COMPACT_AFTER) else min(_MOST_ROUNDS, 1 + size // _BYTES_PER_ROUND)
    metadata.put_off_until = rounds * due_after(config)
    if len(deltas_since_compaction(view)) < metadata.put_off_until:
        return None
    if only_if_brief and size > _BRIEF_BYTES:
        metadata.awaits_compaction = True
        return None
    with context.deciding(state, reserve=reserved):
        return _Plan(config, view, time, merges, compaction_extra(view, config, state.history))


def _carry_out(context: TableContext, plan: _Plan) -> None:
    runtime, folder = context.runtime, plan.view.folder
    merged: list[Compacted] = list(
        runtime.map(Merge.run, plan.merges, folder, lambda merge: merge.size)
    )
    with context.lock.held():
        state = context.current()
        with context.deciding(state):
            view = context.metadata.open(state.config)
            if view is None or state.config != plan.config or not _still_holds(plan, view):
                # In version 6, another server's attempt has the same time and the same files.
                if not (view and view.timeline.is_committed(plan.time)):
                    folder.delete(one.stat.path for one in merged)
                raise RetryableConflictError("another writer changed the metadata table")
            completion = completion_after(plan.time, view, timeline_clock(context, state))
            commit_compaction(view, state.timeline, plan.time, completion, merged, plan.extra)
        context.metadata.put_off_until = 0
    if plan.config.is_adopted:
        archival.delete_old_slices(plan.view.relisted(), listed_indexes(plan.config))


def _still_holds(plan: _Plan, view: View) -> bool:
    before, now = plan.view.timeline, view.timeline
    covered = {time for time in now.commits if view.joins_at(time) < plan.time}
    if not covered <= before.commits.keys() or not all(map(now.is_committed, before.commits)):
        return False
    if archival.last_compaction(view) != archival.last_compaction(plan.view):
        return False
    if now.pending.keys() - before.pending.keys():
        return False
    names = {merge.index.name for merge in plan.merges}
    bases = {(name, g.file_id, g.base) for name in names for g in file_groups(view, name)}
    return all((one.index.name, one.group.file_id, one.group.base) in bases for one in plan.merges)
