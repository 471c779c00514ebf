"""Executing a compaction: merging the file slices of a plan into new base files.

`services.compact` decides what to compact, and when. The execution is here, below the services,
because a writer must finish a pending compaction that is in its way.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace

from hudi_flight_engine.commit.conflicts import ReadWriteSet
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.inflight import InflightCommit, begin_commit
from hudi_flight_engine.commit.rollback import has_live_heartbeat
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.format.file_names import BaseName, parse_file_name
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.instants import COMPACTION, Instant
from hudi_flight_engine.timeline.plans import (
    CompactionOperation,
    compaction_operations,
    encode_compaction_plan,
    is_our_plan,
)
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot
from hudi_flight_engine.write.committer import write_file_groups
from hudi_flight_engine.write.plan import FileGroupEdit, WriteTarget


@dataclass(frozen=True)
class CompactionResult:
    """What a compaction merged."""

    requested_time: str | None = None
    """None if there was nothing to do."""
    num_file_groups: int = 0
    num_log_files: int = 0


def begin_compaction(
    target: WriteTarget, slices: list[FileSlice], work: str | Instant
) -> AbstractContextManager[InflightCommit]:
    """Put a compaction of these slices in flight, as `begin_commit` does.

    `work` is `COMPACTION` to publish a new plan, or the instant of a pending one to take it up.
    """
    check_mergeable(target.reader)
    read_write_set = ReadWriteSet({one.group for one in slices}, is_compaction=True)
    plan = encode_compaction_plan(map(_to_operation, slices))
    state = target.snapshot.state
    return begin_commit(target.context, state, work, read_write_set, target.schema, plan)


def execute_compaction(
    target: WriteTarget,
    slices: list[FileSlice],
    inflight: InflightCommit,
    *,
    background: bool = False,
) -> CompactionResult:
    """Write a new base file for each slice, and commit.

    With `background`, it takes none of the threads of reads and writes.
    """
    edits = [FileGroupEdit(*one.group, one) for one in slices]
    with closing(target.written_keys):
        stats = write_file_groups(target, inflight, edits, background=background)
        superseded = tuple(_list_files_of_other_attempts(target.context, slices, inflight))
        inflight.commit(CommitMetadata("COMPACT", stats), target.schema, superseded=superseded)
        target.written_keys.add_to_index()
    return summarize_slices(inflight.time, slices)


def finish_pending_compactions(
    context: TableContext,
    finished: list[CompactionResult] | None = None,
    among: Sequence[Instant] | None = None,
) -> None:
    """Execute the pending compactions of any engine, or only those `among` these instants.

    Each result is appended to `finished`, so that the caller has it even if a later one fails.
    """
    with context.compaction_mutex:
        for instant in context.current().timeline.of_action(COMPACTION):
            if among is None or instant in among:
                result = _finish_pending(context, instant)
                if finished is not None:
                    finished.append(result)


def summarize_slices(time: str, slices: Iterable[FileSlice]) -> CompactionResult:
    return summarize_compaction(time, map(_to_operation, slices))


def summarize_compaction(time: str, operations: Iterable[CompactionOperation]) -> CompactionResult:
    logs = [len(operation.log_files) for operation in operations]
    return CompactionResult(time, len(logs), sum(logs))


def _finish_pending(context: TableContext, instant: Instant) -> CompactionResult:
    state = context.current()
    snapshot, history, time = Snapshot(state), state.history, instant.requested
    plan = history.request(instant)
    # Our own attempts can safely race. Spark's has a heartbeat if it is set up for several writers.
    if not is_our_plan(plan) and has_live_heartbeat(context, time):
        raise ConflictError(f"another writer is running the compaction {time}; try again later")
    groups = {(operation.partition, operation.file_id) for operation in compaction_operations(plan)}

    def as_planned(one: FileSlice) -> FileSlice:
        """Leave out the logs that came after the plan: readers apply them to the new base file."""
        logs = tuple(log for log in one.logs if history.completion(log.name.instant) < time)
        return replace(one, logs=logs)

    slices = [as_planned(one) for one in snapshot.all_slices() if one.group in groups]
    slices = [one for one in slices if one.files]
    # Readers also take a file to have the schema of its instant.
    target = WriteTarget(context, snapshot, Snapshot(state, InstantRange(completed=time)).schema)
    with begin_compaction(target, slices, instant) as inflight:
        return execute_compaction(target, slices, inflight)


def _to_operation(one: FileSlice) -> CompactionOperation:
    return CompactionOperation(
        *one.group,
        one.base_instant,
        str(one.base.name) if one.base else None,
        tuple(str(log.name) for log in one.logs),
        sum(log.size for log in one.logs),
    )


def _list_files_of_other_attempts(
    context: TableContext, slices: list[FileSlice], inflight: InflightCommit
) -> Iterator[str]:
    """Yield the base files that other attempts at the same compaction have written so far."""
    for partition in sorted({one.partition for one in slices}):
        for name in map(parse_file_name, context.storage.names(partition)):
            if (
                isinstance(name, BaseName)
                and name.instant == inflight.time
                and name.token != inflight.token
            ):
                yield join_path(partition, str(name))
