"""Compaction: merging each file slice that has logs into a new base file."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice

from hudi_flight_engine.commit.conflicts import PendingServices
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.config.service_policy import ServicePolicy
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.instants import COMMIT, COMPACTION, DELTA_COMMIT
from hudi_flight_engine.timeline.plans import compaction_operations
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.compactor import (
    CompactionResult,
    _open,
    _result,
    _run,
    _step,
    finish_pending_compactions,
)
from hudi_flight_engine.write.partitioner import SMALL_GROUPS_WITH_LOGS
from hudi_flight_engine.write.target import WriteTarget

Planned = Callable[[CompactionResult], None]
"""Is told of a new plan before the work begins."""


def compact(
    context: TableContext, finished: list[CompactionResult], planned: Planned = lambda _: None
) -> CompactionResult:
    """Finish the compactions that any writer left pending, then compact what remains.

    `finished` collects the work done, over all attempts. Writes go on meanwhile.
    """
    finish_pending_compactions(context, finished)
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
    with context.compaction_mutex, ExitStack() as running:
        with context.lock.held(verify_on_exit=True):  # or a busy writer would always get in first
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
        _result(instant.requested, compaction_operations(state.history.request(instant)))
        for instant in state.timeline.of_action(COMPACTION)
    ]


def _all_with_logs(snapshot: Snapshot) -> list[FileSlice]:
    return [one for one in snapshot.all_slices() if one.logs]


_BYTES_PER_OPEN = 256 << 10
"""Opening a log costs a read about as much as this many of its bytes."""
_TOLERABLE_SHARE = 0.2
"""What merging its logs may add to the cost of reading a base file."""
_MOST_LOGS = 32


def slices_to_compact(snapshot: Snapshot) -> list[FileSlice]:
    return list(_due_slices(snapshot))


def is_compaction_due(snapshot: Snapshot) -> bool:
    return any(_due_slices(snapshot))


def _due_slices(snapshot: Snapshot) -> Iterator[FileSlice]:
    policy = ServicePolicy.of(snapshot.config)
    if not policy.compacts or _delta_commits(snapshot, policy) < policy.delta_commits:
        return
    pending = PendingServices(snapshot.state)
    for partition, groups in sorted(snapshot.state.files.partitions.items()):
        if not any(group.logs for group in groups.values()):
            continue  # far cheaper than working out its slices
        free = [one for one in snapshot.slices(partition) if not pending.claims(one.group)]
        due = [one for one in free if one.logs and (policy.compacts_all or _is_costly(one))]
        yield from _sparing_one(due, free, snapshot.config.small_file_bytes)


def _delta_commits(snapshot: Snapshot, policy: ServicePolicy) -> int:
    """Since the last compaction was planned, counted only as far as it matters."""
    commits = snapshot.state.history.newest_first()
    recent = list(islice(commits, 2 * policy.delta_commits))
    since = max((one.requested for one in recent if one.action == COMMIT), default="")
    return sum(one.action == DELTA_COMMIT and one.effective > since for one in recent)


def _is_costly(one: FileSlice) -> bool:
    cost = sum(log.size + _BYTES_PER_OPEN for log in one.logs)
    tolerable = _TOLERABLE_SHARE * one.base.size if one.base else 0
    return cost >= tolerable or len(one.logs) >= _MOST_LOGS


def _sparing_one(due: list[FileSlice], free: list[FileSlice], limit: int) -> Iterator[FileSlice]:
    """New rows need a small group that is not being compacted, or they start yet another."""
    small = [one for one in free if one.size < limit]
    spared, taken = None, {one.group for one in due}
    if len(small) > SMALL_GROUPS_WITH_LOGS and all(one.group in taken for one in small):
        spared = min(small, key=lambda one: len(one.logs))
    return (one for one in due if one is not spared or len(one.logs) >= _MOST_LOGS)
