"""Compaction: merging each file slice that has logs into a new base file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace

from hudi_flight_engine.commit.conflicts import Footprint
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.recovery import has_live_heartbeat
from hudi_flight_engine.commit.transaction import Transaction, transaction
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.format.file_names import BaseName, parse_file_name
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.commits import Commit
from hudi_flight_engine.timeline.instants import COMPACTION, Instant
from hudi_flight_engine.timeline.plans import (
    CompactionStep,
    compaction_steps,
    encode_compaction_plan,
    is_ours,
)
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.timeline.snapshot import Horizon, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.committer import write_file_groups
from hudi_flight_engine.write.plan import FileGroupEdit
from hudi_flight_engine.write.target import WriteTarget


@dataclass(frozen=True)
class CompactionResult:
    requested_time: str | None = None
    """None if there was nothing to do."""
    num_file_groups: int = 0
    num_log_files: int = 0


Planned = Callable[[CompactionResult], None]
"""Is told of a new plan before the work begins."""


def compact(
    context: TableContext, finished: list[CompactionResult], planned: Planned = lambda _: None
) -> CompactionResult:
    """Finish the compactions that any writer left pending, then compact what remains.

    `finished` collects the work done, over all attempts. Writes go on meanwhile.
    """
    finish_pending(context, finished)
    if result := compact_chosen(context, _all_with_logs, planned):
        finished.append(result)
    return CompactionResult(
        finished[-1].requested_time if finished else None,
        sum(result.num_file_groups for result in finished),
        sum(result.num_log_files for result in finished),
    )


def compact_chosen(
    context: TableContext,
    choose: Callable[[Snapshot], list[FileSlice]],
    planned: Planned = lambda _: None,
    *,
    background: bool = False,
) -> CompactionResult | None:
    with context.compacting, ExitStack() as running:
        with context.lock.held(throughout=True):  # or a busy writer would always get in first
            snapshot = Snapshot(context.current())
            target = WriteTarget(context, snapshot, snapshot.schema)
            slices = [one for one in choose(snapshot) if not target.pending.claims(one.group)]
            if not slices:
                return None
            opened = running.enter_context(_open(target, slices, COMPACTION))
        planned(_result(opened.time, map(_step, slices)))
        return _run(target, slices, opened, background=background)


def pending_compactions(state: TableState) -> list[CompactionResult]:
    return [
        _result(instant.requested, compaction_steps(state.history.request(instant)))
        for instant in state.timeline.of_action(COMPACTION)
    ]


def finish_pending(
    context: TableContext,
    finished: list[CompactionResult] | None = None,
    among: Sequence[Instant] | None = None,
) -> None:
    with context.compacting:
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
    if not is_ours(plan) and has_live_heartbeat(context, time):
        raise ConflictError(f"another writer is running the compaction {time}; try again later")
    groups = {(step.partition, step.file_id) for step in compaction_steps(plan)}

    def as_planned(one: FileSlice) -> FileSlice:
        """Readers will apply the logs that came after the plan to the new base file."""
        logs = tuple(log for log in one.logs if history.completion(log.name.instant) < time)
        return replace(one, logs=logs)

    slices = [as_planned(one) for one in snapshot.all_slices() if one.group in groups]
    slices = [one for one in slices if one.files]
    # Readers also take a file to have the schema of its instant.
    target = WriteTarget(context, snapshot, Snapshot(state, Horizon(completed=time)).schema)
    with _open(target, slices, instant) as opened:
        return _run(target, slices, opened)


def _open(
    target: WriteTarget, slices: list[FileSlice], work: str | Instant
) -> AbstractContextManager[Transaction]:
    check_mergeable(target.reader)
    footprint = Footprint({one.group for one in slices}, is_compaction=True)
    plan = encode_compaction_plan(map(_step, slices))
    state = target.snapshot.state
    return transaction(target.context, state, work, footprint, target.schema, plan)


def _run(
    target: WriteTarget, slices: list[FileSlice], opened: Transaction, *, background: bool = False
) -> CompactionResult:
    stats = write_file_groups(
        target, opened, [FileGroupEdit(*one.group, one) for one in slices], background=background
    )
    superseded = tuple(_files_of_other_attempts(target.context, slices, opened))
    opened.commit(Commit("COMPACT", stats), target.schema, superseded=superseded)
    return _result(opened.time, map(_step, slices))


def _all_with_logs(snapshot: Snapshot) -> list[FileSlice]:
    return [one for one in snapshot.all_slices() if one.logs]


def _result(time: str, steps: Iterable[CompactionStep]) -> CompactionResult:
    logs = [len(step.log_files) for step in steps]
    return CompactionResult(time, len(logs), sum(logs))


def _step(one: FileSlice) -> CompactionStep:
    return CompactionStep(
        *one.group,
        one.base_instant,
        str(one.base.name) if one.base else None,
        tuple(str(log.name) for log in one.logs),
        sum(log.size for log in one.logs),
    )


def _files_of_other_attempts(
    context: TableContext, slices: list[FileSlice], opened: Transaction
) -> Iterator[str]:
    for partition in sorted({one.partition for one in slices}):
        for name in map(parse_file_name, context.storage.names(partition)):
            if (
                isinstance(name, BaseName)
                and name.instant == opened.time
                and name.token != opened.token
            ):
                yield join_path(partition, str(name))
