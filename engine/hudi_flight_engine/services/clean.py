"""Cleaning: taking out of the table's partitions the files that only old history needs.

1. The retention policy gives the earliest commit whose files stay in place.
2. The files that this commit has superseded join the extended history, which then gives up what is
   too old or does not fit (`thinning`). A table with no extended history deletes them all.
3. One commit completes Hudi's clean instant, and records the extended history.
4. The files are deleted or moved.

So no read can begin on a past that is half gone. What a crash leaves is found again by the next
clean, which lists the folders.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from hudi_flight_engine.commit.conflicts import RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time, timeline_clock
from hudi_flight_engine.commit.metadata_maintenance import drop_unmaintained_indexes, record_clean
from hudi_flight_engine.config.table_config import MIB, Retention
from hudi_flight_engine.errors import ConflictError, StorageError, is_disk_full
from hudi_flight_engine.format.file_names import parse_change_log_name, parse_file_name
from hudi_flight_engine.services.thinning import HistoryIndex
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.extended_history import (
    MOVED_FOLDER,
    ExtendedHistory,
    Span,
    list_records,
    moved_path,
    write_index,
)
from hudi_flight_engine.timeline.file_system_view import FileListing, list_folders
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
    find_superseding_commits,
    history_horizon,
    obsolete_files,
    savepointed_paths,
    snapshot_paths,
    span_of_last_hours,
)
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING

_ROOM_BYTES = 4 * MIB
"""How much a clean deletes at a time on a full disk, to have room for its own commit."""


@dataclass(frozen=True)
class CleanResult:
    """What a clean did, or in a dry run would do."""

    num_files_deleted: int
    earliest_retained: str | None
    """The earliest time that can still be read; None if no history has expired."""
    num_files_moved: int = 0
    """How many files went from the table's partitions to the extended history."""


def clean(
    context: TableContext,
    *,
    retain_commits: int | None = None,
    retain_hours: float | None = None,
    dry_run: bool = False,
    up_to: str = "",
) -> CleanResult:
    """Finish any pending cleans, then move or delete the files that the retention policy lets go.

    `retain_commits` and `retain_hours`, if either is given, replace the table's policy, and leave
    no older history. History from the commit `up_to` on stays, even where they would let it go. May
    raise `RetryableConflictError`.
    """
    state, now = context.current(), context.runtime.clock()
    is_by_policy = retain_commits is None and retain_hours is None
    if is_by_policy:
        retention = Retention.from_config(state.config)
    else:
        retention = Retention(1 if retain_commits is None else retain_commits, retain_hours or 0)
    check_no_restore(state)
    deleted = 0
    if not dry_run and (pending := pending_cleans(state)):
        deleted = sum(_finish_pending(context, instant) for instant in pending)
        state = context.current()

    earliest = earliest_to_retain(state, retention, now)
    if earliest and up_to and earliest.requested > up_to:
        earliest = state.history.find_commit(up_to)
    horizon = history_horizon(state, retention, earliest, now)
    work = _plan_clean(state, retention, earliest, horizon, now)
    if not dry_run:
        _execute(context, state, work, always_sweep=not is_by_policy)
    return CleanResult(deleted + len(work.to_delete), work.earliest_usable, len(work.to_move))


def finish_cleans(context: TableContext) -> None:
    """Move and delete what cleans that were cut short have left. No more history expires."""
    state = context.current()
    if earliest := state.history.find_commit(state.history.earliest_retained):
        work = _plan_clean(state, Retention(1, 0), earliest, Span(), context.runtime.clock())
        _execute(context, state, work, always_sweep=True)


def pending_cleans(state: TableState) -> list[Instant]:
    return [one for one in state.timeline.pending.values() if one.action == CLEAN]


def check_no_restore(state: TableState) -> None:
    """Refuse to work on a table that Spark is restoring, or has left half restored."""
    for time, instant in state.timeline.pending.items():
        if instant.action == RESTORE:
            raise ConflictError(f"the restore {time} is pending; finish it in Spark first")


# Planning


@dataclass(frozen=True)
class _CleanWork:
    """All that one clean changes."""

    before: ExtendedHistory
    """The extended history that it was planned on."""
    earliest_usable: str | None
    plan: CleanPlan | None = None
    """Hudi's part, if any files leave the partitions."""
    index: HistoryIndex | None = None
    """The new extended history, if the table has one."""
    to_delete: Mapping[str, int] = field(default_factory=dict)
    """The size of each file by its path in the table. Moved files come first."""
    were_moved: frozenset[str] = frozenset()
    """Those of `to_delete` that an earlier clean put in the extended history."""
    to_move: Sequence[str] = ()
    never_arrived: frozenset[str] = frozenset()
    """Those of `were_moved` that are still in place, since that clean has stalled or died."""


def _plan_clean(
    state: TableState, retention: Retention, earliest: Instant | None, horizon: Span, now: datetime
) -> _CleanWork:
    """Plan to keep in place the history from `earliest` on, and at all that from `horizon` on."""
    before = state.extended_history()
    if earliest is None:
        return _CleanWork(before, before.earliest)
    listed = list_folders(state.storage)
    files = obsolete_files(state, listed, earliest)
    plan = _plan_instant(state, retention, earliest, files) if files else None
    leaving = {
        join_path(partition, name): listed[partition][name]
        for partition, names in files.items()
        for name in names
    }
    if not before.time and not (plan and retention.extended_days):
        usable = plan.earliest_retained if plan else before.earliest
        return _CleanWork(before, usable, plan, to_delete=leaving)

    old = HistoryIndex.decode(before.read_index(state.storage), before.spans)
    new = old.with_files(find_superseding_commits(state, listed, files, earliest))
    if retention.extended_days:
        new = new.with_restore_points(state.history, earliest, since=horizon.completed)
        live_bytes = sum(one.size for one in Snapshot(state).all_slices())
        recent = span_of_last_hours(state, retention.hours, now)
        new = new.expire(horizon).thin(retention, live_bytes, recent)
    else:
        new = new.restrict([horizon])

    expired, to_move = old.sizes_not_in(new), new.select(leaving)
    if not plan and not expired:
        return _CleanWork(before, before.earliest)
    to_delete = expired | {path: size for path, size in leaving.items() if path not in to_move}
    usable = replace(before, spans=new.spans).earliest
    were_moved = frozenset(expired)
    never_arrived = were_moved & _list_paths(listed)
    return _CleanWork(
        before, usable, plan, new, to_delete, were_moved, sorted(to_move), never_arrived
    )


def _plan_instant(
    state: TableState, retention: Retention, earliest: Instant, files: Mapping[str, Sequence[str]]
) -> CleanPlan:
    # What has left its place stays away, even if the policy now asks for more.
    retained = max(earliest.requested, state.history.earliest_retained)
    action = (state.history.find_commit(retained) or earliest).action
    return CleanPlan(files, retention.policy, retained, action, max(state.timeline.commits))


# Carrying a plan out


def _execute(
    context: TableContext, planned: TableState, work: _CleanWork, *, always_sweep: bool
) -> None:
    """Commit the work, change the files, and sweep up if an earlier clean may have left any."""
    storage = context.storage
    was_cut_short = bool(work.before.time) and len(list_records(storage)) > 1
    record = work.before
    if work.plan or work.index:
        record = _commit_making_room(context, planned, work)
        _delete_files(storage, work, list(work.to_delete))
        storage.move({path: moved_path(path) for path in work.to_move})
    if was_cut_short or always_sweep:
        _sweep_moved_files(context)
    if work.index or was_cut_short:
        record.delete_older(storage)  # last, since an old record marks a clean as unfinished


def _commit_making_room(
    context: TableContext, planned: TableState, work: _CleanWork
) -> ExtendedHistory:
    """Commit the work, and return the record of the extended history that holds from then on.

    On a full disk not even the lock can be written. Then some of the files go before the commit,
    for as long as the plan holds. A read that needs one of them is refused.
    """
    # The index may be too large for a commit intent. It is named after the record that it follows.
    index_name = f"{work.before.time or BEGINNING}-{context.runtime.new_uuid()}.parquet"
    batches = _split_by_size(work.to_delete, _ROOM_BYTES)
    while True:
        try:
            if work.index:
                write_index(context.storage, index_name, work.index.encode())
            return _commit_work(context, planned, work, index_name)
        except StorageError as error:
            if not is_disk_full(error):
                raise
            if (batch := next(batches, None)) is None:
                raise StorageError(
                    f"{error}; the retention lets too little go to make room, so clean with a "
                    "smaller retain_hours, or free some space"
                ) from error
        _check_plan_holds(planned, context.current(), work)
        _delete_files(context.storage, work, batch)


def _commit_work(
    context: TableContext, planned: TableState, work: _CleanWork, index_name: str
) -> ExtendedHistory:
    # If the lease is lost, another record may have taken the place of ours.
    with context.lock.held(verify_on_exit=work.index is not None):
        state = context.current()
        _check_plan_holds(planned, state, work)
        time = new_instant_time(context, state, after=work.before.time)
        record = work.before
        with context.buffering() as buffer:
            if index := work.index:  # first, so that the past is readable throughout
                sizes = index.files.num_rows, index.stored_bytes, index.first_superseded
                record = ExtendedHistory(index.spans, time, index_name, *sizes)
                record.store(buffer)
            if plan := work.plan:
                retained = max(plan.earliest_retained, state.history.earliest_retained)
                plan = replace(plan, earliest_retained=retained)
                requested = Instant(time, CLEAN, InstantState.REQUESTED)
                state = _buffer_clean(context, buffer, state, requested, plan)
            context.commit_buffered(state, reserve=time)
    return record


def _check_plan_holds(planned: TableState, now: TableState, work: _CleanWork) -> None:
    check_no_restore(now)
    before, after = planned.timeline, now.timeline
    if now.config != planned.config or not after.savepoints <= before.savepoints:
        raise RetryableConflictError("another writer changed the table's properties or savepoints")
    if not all(map(after.is_committed, before.commits)):
        raise RetryableConflictError("another writer rolled a commit back")
    extended = now.extended_history()
    if (work.index or extended.time) and extended != work.before:
        raise RetryableConflictError("another writer cleaned the table")


def _buffer_clean(
    context: TableContext, buffer: Storage, state: TableState, pending: Instant, plan: CleanPlan
) -> TableState:
    """Write the clean's instant, and take its files out of the metadata table.

    Returns the state afterwards.
    """
    time, clock = pending.requested, timeline_clock(context, state)
    state, indexes = drop_unmaintained_indexes(context, state)
    config = state.config
    for instant in map(pending.in_state, (InstantState.REQUESTED, InstantState.INFLIGHT)):
        if instant.file_name not in state.timeline.names:
            write_instant(buffer, config, instant, plan.encode_request(buffer.uri))
    record_clean(context, state, time, plan.files, indexes, clock)
    completed = completed_instant(pending, new_instant_time(context, state, after=time), config)
    write_instant(buffer, config, completed, plan.encode_result(time))
    return state


def _delete_files(storage: Storage, work: _CleanWork, paths: Sequence[str]) -> None:
    """Delete files in place first, so that a late move by an earlier clean cannot save one."""
    in_place = work.never_arrived.union(work.plan.paths if work.plan else ())
    storage.delete(path for path in paths if path in in_place)
    storage.delete(moved_path(path) for path in paths if path in work.were_moved)


def _sweep_moved_files(context: TableContext) -> None:
    """Delete the moved files that the index no longer has.

    A file is in the index before it is moved. So one that a later index lacks has been given up.
    """
    storage = context.storage
    if listed := _list_paths(list_folders(storage, MOVED_FOLDER)):
        extended = context.current().extended_history()
        index = HistoryIndex.decode(extended.read_index(storage), extended.spans)
        storage.delete(map(moved_path, sorted(listed - index.select(listed))))


def _split_by_size(sizes: Mapping[str, int], batch_bytes: int) -> Iterator[list[str]]:
    batch, filled = [], 0
    for path, size in sizes.items():
        batch.append(path)
        if (filled := filled + size) >= batch_bytes:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def _list_paths(listed: FileListing) -> set[str]:
    return {join_path(partition, name) for partition, names in listed.items() for name in names}


# Cleans that another writer began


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
        with context.buffering() as buffer:
            state = _buffer_clean(context, buffer, state, instant, plan)
            context.commit_buffered(state, reserve=instant.requested)
    context.storage.delete(plan.paths)
    return len(plan.paths)
