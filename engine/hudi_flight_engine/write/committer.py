"""Carrying out the plan of a write: its instant, its data files, and its commit.

Every write ends in `commit_plan`, which does all of that. `commit_plans` does it for several tables
at once. The protocol that makes a commit atomic is in the `commit` package.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from hudi_flight_engine.commit.conflicts import ReadWriteSet, RetryableConflictError
from hudi_flight_engine.commit.context import TableContext, new_instant_time
from hudi_flight_engine.commit.decision import Decision
from hudi_flight_engine.commit.idempotency import record_no_op_requests
from hudi_flight_engine.commit.inflight import InflightCommit, OutcomeUnknownError, begin_commit
from hudi_flight_engine.commit.lock import LeaseLostError
from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.errors import InvalidRequestError, StorageError
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.file_names import PARTITION_MARKER
from hudi_flight_engine.runtime.threads import concurrent_map, concurrent_pair, log_failures
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import (
    BY_ROW,
    USER,
    CommitMetadata,
    RequestRecord,
    WriteStat,
    build_extra_metadata,
)
from hudi_flight_engine.timeline.history import Sequences
from hudi_flight_engine.timeline.instants import COMMIT, DELTA_COMMIT, REPLACE_COMMIT, Instant
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import MAX_CLOCK_SKEW, wall_time
from hudi_flight_engine.write.handles import FileSink, WriteHandle, name_data_files
from hudi_flight_engine.write.partitioner import assign_new_rows
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, WriteTarget

_SMALL_WRITE_BYTES = 16 * MIB
"""A write this small keeps the lock from start to end, which costs less than taking it twice."""
_INLINE_BYTES = MIB
"""Less than this is encoded on the caller's thread. Workers would only take turns at the GIL."""
_MAX_PREPARED_FILES = 32
"""Up to this many such files are all encoded in memory before the first is written."""
_RECENT = timedelta(seconds=0.5)
_PARTITIONS_PER_LOCK = 256


@dataclass(frozen=True)
class CommitInfo:
    """What a commit records about the requests that it serves."""

    message: str | None = None
    requests: Mapping[str, RequestRecord] = field(default_factory=dict)
    sequences: Sequences = field(default_factory=dict)
    users: Sequence[str | None] = ()
    has_read_table: bool = False
    """Whether the rows were worked out from the table, so that any other write is a conflict."""


@dataclass(frozen=True)
class TablePlan:
    """One table's part in a commit over several. Its plan has been through `assign_new_rows`."""

    name: str
    target: WriteTarget
    plan: WritePlan
    info: CommitInfo
    check: Callable[[], None]


class CompactionPendingError(RetryableConflictError):
    """A file group must be rewritten, which has to wait for its planned compaction."""


def commit_plan(
    target: WriteTarget, plan: WritePlan, info: CommitInfo, check: Callable[[], None] = lambda: None
) -> Instant | None:
    """Write the files of a plan and commit them. Returns None if there was nothing to commit.

    `check` runs under the table's lock, just before the commit.
    """
    plan = assign_new_rows(target, plan)
    if is_no_op(target, plan, info):
        _record_no_op(target, plan, info)
        return None
    plan = _without_needless_replace(target, plan)
    with _begin_write(target, plan, info, keeps_lock=_is_small(plan)) as inflight:
        stats, now = _write_and_reload(target, inflight, plan)
        metadata = build_commit_metadata(target, plan, info, stats)
        # Nothing is visible before this call, and without it the files are removed.
        completed = inflight.commit(metadata, target.schema, check=check, now=now)
        target.written_keys.add_to_index()
        return completed


def commit_plans(parts: Sequence[TablePlan], decision: Decision) -> None:
    """Write the files of plans for several tables of a warehouse, and commit all of them or none.

    They must come sorted by name. Everyone takes the locks in that order, so none can deadlock.
    """
    plans = [_without_needless_replace(part.target, part.plan) for part in parts]
    with ExitStack() as cleanup:
        # 1. Begin an instant in each table.
        with ExitStack() as beginning:
            keeps_locks = _is_small(*plans)
            for part in parts:
                holding = part.target.context.lock.held(verify_on_exit=not keeps_locks)
                (cleanup if keeps_locks else beginning).enter_context(holding)
            time = _choose_shared_time([part.target.context for part in parts])
            inflights = [
                cleanup.enter_context(_begin_write(part.target, plan, part.info, time=time))
                for part, plan in zip(parts, plans, strict=True)
            ]

        # 2. Write the files. Each commit names the others, so that a query can see all or none.
        times = {part.name: one.time for part, one in zip(parts, inflights, strict=True)}
        written = []
        for part, plan, inflight in zip(parts, plans, inflights, strict=True):
            stats = write_file_groups(part.target, inflight, plan.edits)
            metadata = build_commit_metadata(part.target, plan, part.info, stats)
            written.append((part, inflight, metadata.with_linked_commits(times)))
            inflight.finish_files(metadata)

        # 3. Prepare each commit under its table's lock, and decide. Leaving the block applies them.
        with ExitStack() as prepared:
            for part, inflight, metadata in written:
                committing = inflight.committing(metadata, part.target.schema, part.check)
                intent, _ = prepared.enter_context(committing)
                context = part.target.context
                context.lock.log_prepared(intent, decision.reference_from(context.storage))
            if not decision.commit(list(times)):  # the point of no return
                raise LeaseLostError
        if not all(inflight.is_committed for inflight in inflights):
            raise OutcomeUnknownError(StorageError("a table has yet to apply its commit"))
        for part in parts:
            part.target.written_keys.add_to_index()
    with log_failures("deleting the decision of a commit"):
        decision.delete()


def _choose_shared_time(contexts: Sequence[TableContext]) -> str:
    """Choose one instant time for all tables, so that no time travel sees a part of the commit.

    There is none if their timelines are in different zones, as those of other engines may be.
    """
    times = [new_instant_time(context, context.current()) for context in contexts]
    return max(times) if wall_time(max(times)) - wall_time(min(times)) < MAX_CLOCK_SKEW else ""


def is_no_op(target: WriteTarget, plan: WritePlan, info: CommitInfo) -> bool:
    """Whether a write changes no row, column or writer sequence, and so makes no commit."""
    if _changes_table(target, plan):
        return False
    state = target.snapshot.state
    return all(state.sequences.get(writer) == new for writer, new in info.sequences.items())


def _record_no_op(target: WriteTarget, plan: WritePlan, info: CommitInfo) -> None:
    """Remember the request ids of a write that made no commit, so that a repeat makes none."""
    if info.requests:
        read_write_set = _build_read_write_set(target, plan, info)
        record_no_op_requests(target.context, target.snapshot.state, read_write_set, info.requests)


def _without_needless_replace(target: WriteTarget, plan: WritePlan) -> WritePlan:
    """A write that only moves a sequence needs no replace commit."""
    if _changes_table(target, plan):
        return plan
    operation = plan.operation if plan.replaced is None else "INSERT"
    return WritePlan(operation, (), plan.counts, reads=plan.reads)


@contextmanager
def _begin_write(
    target: WriteTarget,
    plan: WritePlan,
    info: CommitInfo,
    *,
    keeps_lock: bool = False,
    time: str = "",
) -> Iterator[InflightCommit]:
    """Put an inflight instant on the timeline. It is undone unless the block commits it."""
    _check_no_pending_service(target, plan)
    target.check_partitions({edit.partition for edit in plan.edits})
    action, request = DELTA_COMMIT if target.config.merge_on_read else COMMIT, b""
    if plan.replaced is not None:
        action, fields = REPLACE_COMMIT, {"operationType": plan.operation, "version": 1}
        request = timeline_records.encode_avro(timeline_records.REPLACE_REQUEST, fields)

    context, state = target.context, target.snapshot.state
    read_write_set = _build_read_write_set(target, plan, info)
    beginning = begin_commit(
        context,
        state,
        action,
        read_write_set,
        target.schema,
        request,
        name_files=partial(name_data_files, target, plan.edits),
        keeps_lock=keeps_lock,
        time=time,
    )
    with beginning as inflight, closing(target.written_keys):
        if inflight.indexes:
            removes_keys = bool(plan.replaced) or any(edit.may_remove for edit in plan.edits)
            inflight.indexes.removes_keys = removes_keys
            inflight.indexes.track_replaced_slices(plan.replaced or ())
        _restore_lost_markers(context, plan, inflight.time)
        yield inflight


def _is_small(*plans: WritePlan) -> bool:
    return sum(edit.size for plan in plans for edit in plan.edits) < _SMALL_WRITE_BYTES


def _write_and_reload(
    target: WriteTarget, inflight: InflightCommit, plan: WritePlan
) -> tuple[list[WriteStat], TableState | None]:
    """Write the plan's files. On an object store, a small write reads the timeline meanwhile.

    It has kept the lock, so the commit looks at the timeline only for writers that take none. That
    state is returned if it is still recent enough for that.
    """
    context, write = target.context, partial(write_file_groups, target, inflight, plan.edits)
    if context.storage.is_local or not _is_small(plan):
        return write(), None
    began = context.runtime.clock()
    stats, now = concurrent_pair(context.storage, write, context.current)
    return stats, now if context.runtime.clock() - began < _RECENT else None


def write_file_groups(
    target: WriteTarget,
    inflight: InflightCommit,
    edits: Sequence[FileGroupEdit],
    *,
    background: bool = False,
) -> list[WriteStat]:
    """Write the files of a commit's edits, in any new partitions, and return what was written."""
    new = {edit.partition for edit in edits} - target.snapshot.state.files.partitions.keys()
    _add_partitions(target.context, new, inflight.time)
    inflight.mark(name_data_files(target, edits, inflight))
    return run_write_handles(target, inflight, edits, background=background)


def run_write_handles(
    target: WriteTarget, sink: FileSink, edits: Sequence[FileGroupEdit], *, background: bool = False
) -> list[WriteStat]:
    """Run a write handle for each edit, in parallel, and return what each one wrote."""
    memory, storage = target.runtime.memory, target.context.storage
    handles: Iterable[WriteHandle]
    handles = (WriteHandle(target, sink, edit, number) for number, edit in enumerate(edits))
    inline = storage.is_local and sum(edit.size for edit in edits) < _INLINE_BYTES
    with memory.reserve_once(memory.working_bytes if edits else 0):
        if inline and len(edits) <= _MAX_PREPARED_FILES:
            WriteHandle.prepare_together(handles := list(handles))
        written = target.runtime.map(
            WriteHandle.write,
            handles,
            storage,
            lambda handle: handle.edit.size,
            inline=inline,
            background=background,
            has_small_results=True,
        )
        return list(written)


def build_commit_metadata(
    target: WriteTarget, plan: WritePlan, info: CommitInfo, stats: list[WriteStat]
) -> CommitMetadata:
    """Build the content of the completed instant."""
    is_first = not target.snapshot.state.timeline.commits
    extra = build_extra_metadata(plan.counts, info.message, info.requests, is_first=is_first)
    if names := set(filter(None, info.users)):
        extra[USER] = ",".join(sorted(names))
    if plan.by_row:
        extra[BY_ROW] = "true"
    replaced: dict[str, list[str]] = {}
    for one in plan.replaced or ():
        replaced.setdefault(one.partition, []).append(one.file_id)
    return CommitMetadata(plan.operation, stats, extra, None if plan.replaced is None else replaced)


def _changes_table(target: WriteTarget, plan: WritePlan) -> bool:
    is_first = not target.snapshot.state.timeline.commits
    return bool(
        plan.edits or plan.replaced or plan.even_if_empty or target.changes_schema or is_first
    )


def _build_read_write_set(target: WriteTarget, plan: WritePlan, info: CommitInfo) -> ReadWriteSet:
    groups = {one.group for one in plan.replaced or ()} | {edit.group for edit in plan.edits}
    partitions = None if info.has_read_table else plan.reads
    requests = info.requests.keys()
    return ReadWriteSet(
        groups, partitions, requests, target.changes_schema, sequences=info.sequences
    )


def _check_no_pending_service(target: WriteTarget, plan: WritePlan) -> None:
    """Raise if a planned clustering or compaction has claimed a file group that the plan needs."""
    replaced = [one.group for one in plan.replaced or ()]
    for group in (*replaced, *(edit.group for edit in plan.edits)):
        target.pending.check_not_clustering(group)
    for group in (*replaced, *(edit.group for edit in plan.edits if edit.rewrite)):
        if time := target.pending.compactions.get(group):
            raise CompactionPendingError(f"the compaction {time} is pending")


def _restore_lost_markers(context: TableContext, plan: WritePlan, time: str) -> None:
    """An overwrite may be replacing a folder that was lost, which Spark would go on ignoring."""
    replaced = {one.partition for one in plan.replaced or ()}
    folders = sorted(replaced.intersection(edit.partition for edit in plan.edits))
    listings = concurrent_map(context.storage, context.storage.names, folders)
    unmarked = {
        folder
        for folder, names in zip(folders, listings, strict=True)
        if not any(name.startswith(PARTITION_MARKER) for name in names)
    }
    _add_partitions(context, unmarked, time)


def _add_partitions(context: TableContext, partitions: set[str], time: str) -> None:
    """Mark folders as partitions. The data file that each gets will make its marker durable.

    That takes the lock, since a marker outlasts a failed write, and must not outlast its table.
    """
    storage = context.storage
    for depth in sorted({partition.count("/") for partition in partitions}):  # parents first
        level = sorted(partition for partition in partitions if partition.count("/") == depth)
        for start in range(0, len(level), _PARTITIONS_PER_LOCK):
            with context.lock.held():
                if time not in context.current().timeline.pending:
                    raise RetryableConflictError("another writer finished or rolled back this work")
                some = level[start : start + _PARTITIONS_PER_LOCK]
                _check_not_inside_partition(storage, some)
                markers = [join_path(partition, PARTITION_MARKER) for partition in some]
                storage.create_copies(markers, partition_marker(some[0], time))


def _check_not_inside_partition(storage: Storage, partitions: list[str]) -> None:
    """Spark reads only the folders that have a marker file, and none below them."""
    inside: dict[str, str] = {}
    for partition in partitions:
        parent = partition
        while parent := parent.rpartition("/")[0]:
            inside.setdefault(parent, partition)
    markers = [join_path(parent, PARTITION_MARKER) for parent in inside]
    found = concurrent_map(storage, storage.modified, markers)
    for (parent, partition), has_marker in zip(inside.items(), found, strict=True):
        if has_marker:
            raise InvalidRequestError(f'the partition "{partition}" would lie inside "{parent}"')


def partition_marker(partition: str, time: str) -> bytes:
    """Return the content of the marker file of a partition that the instant at `time` adds."""
    depth = len(partition.split("/")) if partition else 0
    return f"commitTime={time}\npartitionDepth={depth}\n".encode()
