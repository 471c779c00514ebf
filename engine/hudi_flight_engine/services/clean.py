"""Cleaning: deleting the files that only expired history needs.

A clean is completed before its files are deleted, so no read can begin on a past that is half
gone. What a crash leaves of them is found again by the next clean, which lists the folders.
"""

from dataclasses import dataclass, replace

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.commit.metadata_maintenance import drop_unmaintained_indexes, record_clean
from hudi_flight_engine.config.table_config import Retention
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.format.file_names import parse_change_log_name, parse_file_name
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.file_system_view import list_folders
from hudi_flight_engine.timeline.instants import (
    CLEAN,
    RESTORE,
    Instant,
    InstantState,
    completed_instant,
    write_instant,
)
from hudi_flight_engine.timeline.plans import CleanPlan
from hudi_flight_engine.timeline.retention import (
    earliest_to_retain,
    obsolete_files,
    savepointed_paths,
    snapshot_paths,
)
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState


@dataclass(frozen=True)
class CleanResult:
    """What a clean deleted, or in a dry run would delete."""

    num_files_deleted: int
    earliest_retained: str | None
    """The earliest time that can still be read; None if no history has expired."""


def clean(
    context: TableContext,
    *,
    retain_commits: int | None = None,
    retain_hours: float | None = None,
    dry_run: bool = False,
    up_to: str = "",
) -> CleanResult:
    """Finish any pending cleans, then delete the files that the retention policy lets go.

    `retain_commits` and `retain_hours`, if either is given, replace the table's policy. History
    from the commit `up_to` on stays, even where they would let it go. May raise
    `RetryableConflictError`.
    """
    state = context.current()
    if retain_commits is None and retain_hours is None:
        retention = Retention.from_config(state.config)
    else:
        retention = Retention(1 if retain_commits is None else retain_commits, retain_hours or 0)
    check_no_restore(state)
    deleted = 0
    if not dry_run and (pending := pending_cleans(state)):
        deleted = sum(_finish_pending(context, instant) for instant in pending)
        state = context.current()

    plan = _plan_clean(context, state, retention, up_to)
    if plan is None:
        return CleanResult(deleted, state.history.earliest_retained or None)
    if not dry_run:
        _execute(context, state, plan)
    return CleanResult(deleted + len(plan.paths), plan.earliest_retained)


def pending_cleans(state: TableState) -> list[Instant]:
    return [one for one in state.timeline.pending.values() if one.action == CLEAN]


def check_no_restore(state: TableState) -> None:
    """Refuse to work on a table that Spark is restoring, or has left half restored."""
    for time, instant in state.timeline.pending.items():
        if instant.action == RESTORE:
            raise ConflictError(f"the restore {time} is pending; finish it in Spark first")


def _plan_clean(
    context: TableContext, state: TableState, retention: Retention, up_to: str
) -> CleanPlan | None:
    """Choose the files to delete; None if there are none."""
    earliest = earliest_to_retain(state, retention, context.runtime.clock())
    if earliest and up_to and earliest.requested > up_to:
        earliest = state.history.find_commit(up_to)
    files = obsolete_files(state, list_folders(context.storage), earliest) if earliest else {}
    if not earliest or not files:
        return None
    # What has expired stays so, even if the policy now asks for more.
    retained = max(earliest.requested, state.history.earliest_retained)
    action = (state.history.find_commit(retained) or earliest).action
    return CleanPlan(files, retention.policy, retained, action, max(state.timeline.commits))


def _execute(context: TableContext, planned: TableState, plan: CleanPlan) -> None:
    with context.lock.held():
        state = context.current()
        _check_plan_holds(planned, state)
        retained = max(plan.earliest_retained, state.history.earliest_retained)
        requested = Instant(new_instant_time(context, state), CLEAN, InstantState.REQUESTED)
        _commit_clean(context, state, requested, replace(plan, earliest_retained=retained))
    context.storage.delete(plan.paths)


def _check_plan_holds(planned: TableState, now: TableState) -> None:
    check_no_restore(now)
    before, after = planned.timeline, now.timeline
    if now.config != planned.config or not after.savepoints <= before.savepoints:
        raise RetryableConflictError("another writer changed the table's properties or savepoints")
    if not all(map(after.is_committed, before.commits)):
        raise RetryableConflictError("another writer rolled a commit back")


def _finish_pending(context: TableContext, instant: Instant) -> int:
    """Complete a clean that another writer began. Returns the number of files deleted.

    Its plan is trusted only as far as it names data files that no snapshot or savepoint needs.
    """
    listed = list_folders(context.storage)
    with context.lock.held():
        state = context.current()
        if instant.requested not in state.timeline.pending:
            return 0
        plan = CleanPlan.from_record(state.history.request(instant))
        needed = savepointed_paths(state, state.files_in(listed))
        needed.update(snapshot_paths(state.files, Snapshot(state)))

        def may_delete(partition: str, name: str) -> bool:
            is_data_file = bool(parse_file_name(name) or parse_change_log_name(name))
            return is_data_file and join_path(partition, name) not in needed

        files = {
            partition: [name for name in names if may_delete(partition, name)]
            for partition, names in plan.files.items()
        }
        plan = replace(plan, files=files)
        _commit_clean(context, state, instant, plan)
    context.storage.delete(plan.paths)
    return len(plan.paths)


def _commit_clean(
    context: TableContext, state: TableState, pending: Instant, plan: CleanPlan
) -> None:
    """Write the clean's instant, and take its files out of the metadata table, in one intent."""
    time, clock = pending.requested, timeline_clock(context, state)
    with context.buffering() as buffer:
        state, indexes = drop_unmaintained_indexes(context, state)
        config = state.config
        for instant in map(pending.in_state, (InstantState.REQUESTED, InstantState.INFLIGHT)):
            if instant.file_name not in state.timeline.names:
                write_instant(buffer, config, instant, plan.encode_request(buffer.uri))
        record_clean(context, state, time, plan.files, indexes, clock)
        completed = completed_instant(pending, new_instant_time(context, state, after=time), config)
        write_instant(buffer, config, completed, plan.encode_result(time))
        context.commit_buffered(state, reserve=time)
