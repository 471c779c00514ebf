"""Executing a compaction plan."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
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
from hudi_flight_engine.write.plan import FileGroupEdit
from hudi_flight_engine.write.target import WriteTarget


@dataclass(frozen=True)
class CompactionResult:
    requested_time: str | None = None
    """None if there was nothing to do."""
    num_file_groups: int = 0
    num_log_files: int = 0


def finish_pending_compactions(
    context: TableContext,
    finished: list[CompactionResult] | None = None,
    among: Sequence[Instant] | None = None,
) -> None:
    with context.compaction_mutex:
        for instant in context.current().timeline.of_action(COMPACTION):
            if among is None or instant in among:
                result = _finish(context, instant)
                if finished is not None:
                    finished.append(result)


def _finish(context: TableContext, instant: Instant) -> CompactionResult:
    state = context.current()
    snapshot, history, time = Snapshot(state), state.history, instant.requested
    plan = history.request(instant)
    # Our own attempts can safely race. Spark's has a heartbeat if it expects company.
    if not is_our_plan(plan) and has_live_heartbeat(context, time):
        raise ConflictError(f"another writer is running the compaction {time}; try again later")
    groups = {(step.partition, step.file_id) for step in compaction_operations(plan)}

    def as_planned(one: FileSlice) -> FileSlice:
        """Readers will apply the logs that came after the plan to the new base file."""
        logs = tuple(log for log in one.logs if history.completion(log.name.instant) < time)
        return replace(one, logs=logs)

    slices = [as_planned(one) for one in snapshot.all_slices() if one.group in groups]
    slices = [one for one in slices if one.files]
    # Readers also take a file to have the schema of its instant.
    target = WriteTarget(context, snapshot, Snapshot(state, InstantRange(completed=time)).schema)
    with _open(target, slices, instant) as opened:
        return _run(target, slices, opened)


def _open(
    target: WriteTarget, slices: list[FileSlice], work: str | Instant
) -> AbstractContextManager[InflightCommit]:
    check_mergeable(target.reader)
    read_write_set = ReadWriteSet({one.group for one in slices}, is_compaction=True)
    plan = encode_compaction_plan(map(_step, slices))
    state = target.snapshot.state
    return begin_commit(target.context, state, work, read_write_set, target.schema, plan)


def _run(
    target: WriteTarget,
    slices: list[FileSlice],
    opened: InflightCommit,
    *,
    background: bool = False,
) -> CompactionResult:
    stats = write_file_groups(
        target, opened, [FileGroupEdit(*one.group, one) for one in slices], background=background
    )
    superseded = tuple(_files_of_other_attempts(target.context, slices, opened))
    opened.commit(CommitMetadata("COMPACT", stats), target.schema, superseded=superseded)
    return _result(opened.time, map(_step, slices))


def _result(time: str, steps: Iterable[CompactionOperation]) -> CompactionResult:
    logs = [len(step.log_files) for step in steps]
    return CompactionResult(time, len(logs), sum(logs))


def _step(one: FileSlice) -> CompactionOperation:
    return CompactionOperation(
        *one.group,
        one.base_instant,
        str(one.base.name) if one.base else None,
        tuple(str(log.name) for log in one.logs),
        sum(log.size for log in one.logs),
    )


def _files_of_other_attempts(
    context: TableContext, slices: list[FileSlice], opened: InflightCommit
) -> Iterator[str]:
    for partition in sorted({one.partition for one in slices}):
        for name in map(parse_file_name, context.storage.names(partition)):
            if (
                isinstance(name, BaseName)
                and name.instant == opened.time
                and name.token != opened.token
            ):
                yield join_path(partition, str(name))
