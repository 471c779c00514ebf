"""Turning a write's plan into files and one commit."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from hudi_flight_engine.commit.conflicts import ReadWriteSet, RetryableConflictError
from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.commit.inflight import InflightCommit, begin_commit
from hudi_flight_engine.config.table_config import MIB
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.format import timeline_records
from hudi_flight_engine.format.file_names import PARTITION_MARKER
from hudi_flight_engine.runtime.threads import concurrent_map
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
from hudi_flight_engine.write.handles import WriteHandle
from hudi_flight_engine.write.partitioner import with_new_rows_placed
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan
from hudi_flight_engine.write.target import WriteTarget

_SMALL_WRITE_BYTES = 16 * MIB
"""A write this small keeps the lock from start to end, which costs less than taking it twice."""
_PARTITIONS_PER_TURN = 256


@dataclass(frozen=True)
class CommitInfo:
    """What a commit records and checks on behalf of the calls that it serves."""

    message: str | None = None
    requests: Mapping[str, RequestRecord] = field(default_factory=dict)
    check: Callable[[], None] = lambda: None
    sequences: Sequences = field(default_factory=dict)
    users: Sequence[str | None] = ()


class CompactionPendingError(RetryableConflictError):
    """A file group must be rewritten, which has to wait for its planned compaction."""


def commit_plan(target: WriteTarget, plan: WritePlan, occasion: CommitInfo) -> Instant | None:
    """None if there is nothing to commit."""
    state, plan = target.snapshot.state, with_new_rows_placed(target, plan)
    is_first = not state.timeline.commits
    if not (plan.edits or plan.replaced or plan.even_if_empty or target.changes_schema or is_first):
        if all(state.sequences.get(writer) == new for writer, new in occasion.sequences.items()):
            return None
        operation = plan.operation if plan.replaced is None else "INSERT"
        plan = WritePlan(operation, (), plan.counts, reads=plan.reads)
    ended = {one.group for one in plan.replaced or ()}
    _check_services(target, plan, ended)
    target.check_partitions({edit.partition for edit in plan.edits})

    action, request = DELTA_COMMIT if target.config.merge_on_read else COMMIT, b""
    replaced: dict[str, list[str]] | None = None
    if plan.replaced is not None:
        action, replaced = REPLACE_COMMIT, {}
        asked = {"operationType": plan.operation, "version": 1}
        request = timeline_records.encode_avro(timeline_records.REPLACE_REQUEST, asked)
        for one in plan.replaced:
            replaced.setdefault(one.partition, []).append(one.file_id)
    extra = build_extra_metadata(
        plan.counts, occasion.message, occasion.requests, is_first=is_first
    )
    if names := set(filter(None, occasion.users)):
        extra[USER] = ",".join(sorted(names))
    if plan.by_row:
        extra[BY_ROW] = "true"
    groups = ended.union(edit.group for edit in plan.edits)
    requests, sequences = occasion.requests.keys(), occasion.sequences
    read_write_set = ReadWriteSet(
        groups, plan.reads, requests, target.changes_schema, sequences=sequences
    )

    with (
        target.context.lock.held() if _is_brief(plan) else nullcontext(),
        begin_commit(
            target.context, state, action, read_write_set, target.schema, request
        ) as opened,
    ):
        if opened.indexes:
            opened.indexes.keys_leave = bool(ended) or any(edit.may_remove for edit in plan.edits)
            opened.indexes.note_ended(plan.replaced or ())
        commit = CommitMetadata(
            plan.operation, write_file_groups(target, opened, plan.edits), extra, replaced
        )
        return opened.commit(commit, target.schema, check=occasion.check)


def write_file_groups(
    target: WriteTarget,
    opened: InflightCommit,
    edits: Sequence[FileGroupEdit],
    *,
    background: bool = False,
) -> list[WriteStat]:
    new = {edit.partition for edit in edits} - target.snapshot.state.files.partitions.keys()
    memory, storage = target.runtime.memory, target.context.storage
    _add_partitions(target.context, new, opened.time)

    def write(number: int) -> WriteStat:
        return WriteHandle(target, opened, edits[number], number).write()

    with memory.reserve_once(memory.working_bytes if edits else 0):
        written = target.runtime.map(
            write, range(len(edits)), storage, lambda n: edits[n].size, background=background
        )
        return list(written)


def _add_partitions(context: TableContext, partitions: set[str], time: str) -> None:
    """Under the lock, since a marker outlasts a failed write, and must not outlast its table."""
    storage = context.storage
    for depth in sorted({partition.count("/") for partition in partitions}):  # parents first
        level = sorted(partition for partition in partitions if partition.count("/") == depth)
        for start in range(0, len(level), _PARTITIONS_PER_TURN):
            with context.lock.held():
                if time not in context.current().timeline.pending:
                    raise RetryableConflictError("another writer finished or rolled back this work")
                turn = level[start : start + _PARTITIONS_PER_TURN]
                concurrent_map(
                    storage, lambda partition: _add_partition(storage, partition, time), turn
                )


def _add_partition(storage: Storage, partition: str, time: str) -> None:
    """Spark reads only the folders that have this file, and none below them."""
    parent = partition.rpartition("/")[0]
    while parent:
        if storage.modified(join_path(parent, PARTITION_MARKER)):
            raise InvalidRequestError(f'the partition "{partition}" would lie inside "{parent}"')
        parent = parent.rpartition("/")[0]
    depth = len(partition.split("/")) if partition else 0
    with suppress(FileExistsError):
        content = f"commitTime={time}\npartitionDepth={depth}\n"
        storage.create(join_path(partition, PARTITION_MARKER), content.encode())


def _is_brief(plan: WritePlan) -> bool:
    return sum(edit.size for edit in plan.edits) < _SMALL_WRITE_BYTES


def _check_services(target: WriteTarget, plan: WritePlan, ended: set[tuple[str, str]]) -> None:
    for group in (*ended, *(edit.group for edit in plan.edits)):
        target.pending.check_not_clustering(group)
    for group in (*ended, *(edit.group for edit in plan.edits if edit.rewrite)):
        if time := target.pending.compactions.get(group):
            raise CompactionPendingError(f"the compaction {time} is pending")
