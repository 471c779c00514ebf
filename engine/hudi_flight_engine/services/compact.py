"""Compaction: choosing the file slices whose logs to merge into new base files.

Writes go on meanwhile, since the lock is held only to plan and to commit. `write.compactor`
executes the plans.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, nullcontext
from itertools import accumulate, islice

from hudi_flight_engine.commit.conflicts import PendingServices
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.config.table_config import ServicePolicy
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.timeline.instants import COMMIT, COMPACTION, DELTA_COMMIT
from hudi_flight_engine.timeline.plans import compaction_operations
from hudi_flight_engine.timeline.snapshot import Snapshot, describe_lost_file
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.write.compactor import (
    CompactionResult,
    begin_compaction,
    execute_compaction,
    finish_pending_compactions,
    summarize_compaction,
    summarize_slices,
)
from hudi_flight_engine.write.coordinator import WriteQueue
from hudi_flight_engine.write.partitioner import SMALL_GROUPS_WITH_LOGS
from hudi_flight_engine.write.plan import WriteTarget

PlanListener = Callable[[CompactionResult], None]
"""A function that is told of a new plan before the work begins."""

_BYTES_PER_OPEN = 256 << 10
"""For a scan, opening a log costs about as much as reading this many bytes of it."""
_TOLERABLE_SHARE = 0.2
"""What merging its logs may add to the cost of reading a base file."""
_MAX_LOGS = 32


def compact(
    context: TableContext,
    finished: list[CompactionResult],
    on_planned: PlanListener = lambda _: None,
) -> CompactionResult:
    """Finish the compactions that any writer left pending, then merge all remaining logs.

    `finished` collects the work that is done, over all attempts, and the result adds that up.
    """
    finish_pending_compactions(context, finished)
    if result := _plan_and_execute(context, _all_slices_with_logs, on_planned):
        finished.append(result)
    return CompactionResult(
        finished[-1].requested_time if finished else None,
        sum(result.num_file_groups for result in finished),
        sum(result.num_log_files for result in finished),
    )


def compact_due_slices(context: TableContext) -> None:
    """Compact the slices that the table's policy calls for, all in one commit."""
    _plan_and_execute(context, _due_slices)


class CompactionBacklog:
    """The slices that were found due, and that background compaction has yet to reach.

    It goes through them in steps. One plan for a large table would hold up the other services,
    and keep writers from adding rows to the small file groups, for as long as it ran.
    """

    def __init__(self) -> None:
        self._waiting: list[str] = []
        """The path of each slice's first file, which changes if anyone rewrites the slice."""

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take_step(self, snapshot: Snapshot, max_bytes: float) -> set[str]:
        """Remove the next slices, up to this size, but at least one.

        Slices that have become due join the end first, those whose logs cost the most ahead. They
        cannot be left for later, since nothing is due after a step until more commits have come.
        """
        due = sorted(_due_slices(snapshot), key=_cost_of_logs, reverse=True)
        slices = due or _select_slices(snapshot, set(self._waiting))
        sizes = {one.files[0].path: one.size for one in slices}
        paths = [path for path in dict.fromkeys([*self._waiting, *sizes]) if path in sizes]
        count = max(1, sum(total <= max_bytes for total in accumulate(sizes[one] for one in paths)))
        self._waiting = paths[count:]
        return set(paths[:count])


def compact_step(context: TableContext, step: Set[str], queue: WriteQueue) -> None:
    """Compact a step of the `CompactionBacklog`, in the background of the writes in `queue`."""
    _plan_and_execute(context, lambda snapshot: _select_slices(snapshot, step), queue=queue)


def is_compaction_due(snapshot: Snapshot) -> bool:
    """Whether the table's policy calls for compacting any file slice."""
    return any(_due_slices(snapshot))


def pending_compactions(state: TableState) -> list[CompactionResult]:
    """Summarize the plans of the compactions that have not completed."""
    return [
        summarize_compaction(
            instant.requested, compaction_operations(state.history.request(instant))
        )
        for instant in state.timeline.of_action(COMPACTION)
    ]


def _plan_and_execute(
    context: TableContext,
    choose: Callable[[Snapshot], Iterable[FileSlice]],
    on_planned: PlanListener = lambda _: None,
    *,
    queue: WriteQueue | None = None,
) -> CompactionResult | None:
    """Compact the chosen slices. Those that have lost a file are left out, and then reported.

    A plan that could never be carried out would stay pending, and stop cleaning and archival.
    Given the write `queue`, it is planned between two writes, and carried out in the background.
    """
    result = None
    with context.compaction_mutex, ExitStack() as stack:
        lost = _find_lost_files(context, list(choose(Snapshot(context.current()))))
        with (
            queue.between_writes() if queue else nullcontext(),
            context.lock.held(verify_on_exit=True),  # or a busy writer would always get in first
        ):
            snapshot = Snapshot(context.current())
            target = WriteTarget(context, snapshot)
            chosen = [one for one in choose(snapshot) if not target.pending.claims(one.group)]
            damaged = {one.group: f.path for one in chosen for f in one.files if f.path in lost}
            if slices := [one for one in chosen if one.group not in damaged]:
                inflight = stack.enter_context(begin_compaction(target, slices, COMPACTION))
        if slices:
            on_planned(summarize_slices(inflight.time, slices))
            result = execute_compaction(target, slices, inflight, background=queue is not None)
    if damaged:
        raise CorruptError(describe_lost_file(min(damaged.values())))
    return result


def _find_lost_files(context: TableContext, slices: list[FileSlice]) -> set[str]:
    storage, partitions = context.storage, sorted({one.partition for one in slices})
    listings = zip(partitions, concurrent_map(storage, storage.names, partitions), strict=True)
    present = {join_path(partition, name) for partition, names in listings for name in names}
    return {file.path for one in slices for file in one.files} - present


def _all_slices_with_logs(snapshot: Snapshot) -> list[FileSlice]:
    return [one for one in snapshot.all_slices() if one.logs]


def _due_slices(snapshot: Snapshot) -> Iterator[FileSlice]:
    """Yield the slices that the table's policy wants compacted, and that no service has claimed."""
    policy = ServicePolicy.from_config(snapshot.config)
    if policy.compacts and _count_delta_commits(snapshot, policy) >= policy.delta_commits:
        yield from _slices_worth_compacting(snapshot)


def _select_slices(snapshot: Snapshot, paths: Set[str]) -> list[FileSlice]:
    """Return the slices that begin with these files, if they are still worth compacting."""
    worthwhile = _slices_worth_compacting(snapshot) if paths else ()
    return [one for one in worthwhile if one.files[0].path in paths]


def _slices_worth_compacting(snapshot: Snapshot) -> Iterator[FileSlice]:
    policy = ServicePolicy.from_config(snapshot.config)
    if not policy.compacts:
        return
    pending = PendingServices(snapshot.state)
    for partition, groups in sorted(snapshot.state.files.partitions.items()):
        if not any(group.logs for group in groups.values()):
            continue  # far cheaper than working out its slices
        unclaimed = [one for one in snapshot.slices(partition) if not pending.claims(one.group)]
        due = [one for one in unclaimed if one.logs and (policy.compacts_all or _is_costly(one))]
        yield from _spare_one_small_group(due, unclaimed, snapshot.config.small_file_bytes)


def _count_delta_commits(snapshot: Snapshot, policy: ServicePolicy) -> int:
    """Count the delta commits since the last compaction was planned, as far as it matters."""
    commits = snapshot.state.history.newest_first()
    recent = list(islice(commits, 2 * policy.delta_commits))
    since = max((one.requested for one in recent if one.action == COMMIT), default="")
    return sum(one.action == DELTA_COMMIT and one.effective > since for one in recent)


def _is_costly(one: FileSlice) -> bool:
    """Whether a slice's logs slow reads down enough to be worth merging."""
    tolerable = _TOLERABLE_SHARE * one.base.size if one.base else 0
    return _cost_of_logs(one) >= tolerable or len(one.logs) >= _MAX_LOGS


def _cost_of_logs(one: FileSlice) -> int:
    return sum(log.size + _BYTES_PER_OPEN for log in one.logs)


def _spare_one_small_group(
    due: list[FileSlice], unclaimed: list[FileSlice], limit: int
) -> Iterator[FileSlice]:
    """Yield the due slices. If they include all of a partition's many small groups, skip one.

    New rows need a small group that is not being compacted, or they start yet another.
    """
    small = [one for one in unclaimed if one.size < limit]
    spared, due_groups = None, {one.group for one in due}
    if len(small) > SMALL_GROUPS_WITH_LOGS and all(one.group in due_groups for one in small):
        spared = min(small, key=lambda one: len(one.logs))
    return (one for one in due if one is not spared or len(one.logs) >= _MAX_LOGS)
