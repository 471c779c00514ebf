"""Savepoints: snapshots that the cleaner spares, whatever their age."""

from dataclasses import dataclass

from hudi_flight_engine.commit.context import TableContext, new_instant_time
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.services.archive import move_to_archive
from hudi_flight_engine.timeline.instants import (
    SAVEPOINT,
    Instant,
    InstantState,
    completed_instant,
    write_instant,
)
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot, TimeTravel
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import TimeLike, epoch_ms


@dataclass(frozen=True)
class SavepointResult:
    """The savepoint that was made or removed."""

    requested_time: str
    """The time of the commit that is saved; pass it as `as_of`."""
    savepoints: tuple[str, ...]
    """The times of all savepoints that the table has now."""


def savepoint(
    context: TableContext, as_of: TimeLike | None, message: str | None
) -> SavepointResult:
    """Save the snapshot of the commit at `as_of`, or of the latest, unless it is saved already."""
    with context.lock.held():
        state = context.current()
        time = _commit_to_save(context, state, as_of)
        inflight = Instant(time, SAVEPOINT, InstantState.INFLIGHT)
        saved = state.timeline.of_action(SAVEPOINT)
        if not any(one.requested == time and one.state is InstantState.COMPLETED for one in saved):
            content = _encode_savepoint(context, state, time, message)
            completion = completed_instant(inflight, new_instant_time(context, state), state.config)
            with context.buffering() as buffer:
                write_instant(buffer, state.config, inflight)
                write_instant(buffer, state.config, completion, content)
                context.commit_buffered(state)
    return SavepointResult(time, tuple(sorted(state.timeline.savepoints | {time})))


def remove_savepoint(context: TableContext, as_of: TimeLike) -> SavepointResult:
    """Remove the savepoint at `as_of`, so that the cleaner may delete its files."""
    with context.lock.held():
        state = context.current()
        timeline = state.timeline
        time = TimeTravel(state, context.runtime.clock()).requested_time(as_of)
        if time not in timeline.savepoints:
            known = ", ".join(sorted(timeline.savepoints)) or "none"
            raise InvalidRequestError(f"there is no savepoint at {time}; the table has {known}")
        # Left alone, its commit would start the timeline, and later archived ones count as failed.
        last_archived = next(state.history.archived_commits(), None)
        if time in timeline.commits and last_archived and last_archived.requested > time:
            move_to_archive(context, state, [timeline.commits[time]])
            state = context.current()
        own = [one for one in timeline.of_action(SAVEPOINT) if one.requested == time]
        with context.buffering() as buffer:
            buffer.delete(map(timeline.path, [own[0].in_state(InstantState.INFLIGHT), *own]))
            context.commit_buffered(state)
    return SavepointResult(time, tuple(sorted(timeline.savepoints - {time})))


def _commit_to_save(context: TableContext, state: TableState, as_of: TimeLike | None) -> str:
    """Find the last commit that was requested by `as_of`. It must be on the active timeline."""
    commits = state.timeline.commits
    limit = max(commits, default="")
    if as_of is not None:
        limit = TimeTravel(state, context.runtime.clock()).requested_time(as_of)
    time = max((time for time in commits if time <= limit), default="")
    if not time or (limit < state.timeline.start and limit != time):
        raise InvalidRequestError(
            f"only an active commit can be saved; the earliest is {state.timeline.start or 'none'}"
        )
    return time


def _encode_savepoint(
    context: TableContext, state: TableState, time: str, message: str | None
) -> bytes:
    """Encode the savepoint's file, which names every data file of the snapshot."""
    snapshot = Snapshot(state, InstantRange(requested=time))
    slices = snapshot.all_slices()
    snapshot.check_retained(slices)
    names: dict[str, list[str]] = {}
    for one in slices:
        names.setdefault(one.partition, []).extend(str(file.name) for file in one.files)
    record = {
        "savepointedBy": "hudi-flight",
        "savepointedAt": epoch_ms(context.runtime.clock()),
        "comments": message or "",
        "partitionMetadata": {
            partition: {"partitionPath": partition, "savepointDataFile": files}
            for partition, files in names.items()
        },
        "version": 1,
    }
    return timeline_records.encode_avro(timeline_records.SAVEPOINT, record)
