"""A transaction's private workspace in one table: its snapshot, and its writes on top of that.

A write is planned and encoded as any other is. But its files go to a staging folder, and its commit
only to the transaction's log. Those commits and the snapshot's make a `TableState` of their own, so
the engine reads and plans on a workspace just as it does on a table.

Private commits are dated after the year 9000, at random. So they follow all others, and no two
files that the caches may hold have the same name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import pyarrow as pa

from hudi_flight_engine.cdc.changes import CHANGE_COLUMN
from hudi_flight_engine.commit.idempotency import EarlierRequest, WriteResult, build_write_result
from hudi_flight_engine.commit.index_update import IndexUpdate
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import HistoryExpiredError, UnsupportedError
from hudi_flight_engine.format.file_names import BaseName, LogName
from hudi_flight_engine.format.log_blocks import LogBlock
from hudi_flight_engine.read.decoder import READABLE_BLOCKS
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.read.plan import ScanSplit
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.storage.base import TableStorage
from hudi_flight_engine.table import TableWriters
from hudi_flight_engine.timeline.commit_metadata import (
    CommitMetadata,
    RowCounts,
    build_extra_metadata,
)
from hudi_flight_engine.timeline.file_system_view import FileSlice, FileSystemView
from hudi_flight_engine.timeline.history import SequenceFinder, TableHistory, sequence_metadata
from hudi_flight_engine.timeline.instants import (
    DELTA_COMMIT,
    ActiveTimeline,
    Instant,
    InstantState,
    completed_instant,
)
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import format_time, wall_time
from hudi_flight_engine.transactions.log import MAX_DURATION, TableRecord, TransactionAbortedError
from hudi_flight_engine.write.committer import build_commit_metadata, is_no_op, run_write_handles
from hudi_flight_engine.write.coordinator import plan_change
from hudi_flight_engine.write.group_commit import CommitGroup
from hudi_flight_engine.write.partitioner import assign_new_rows, check_not_non_blocking
from hudi_flight_engine.write.plan import WriteTarget
from hudi_flight_engine.write.request import WriteRequest, compute_fingerprint, reconcile_schema
from hudi_flight_engine.write.staged_files import StagedFiles, workspace_file_path, workspace_name

FIRST_TIME = "90000101000000000"
"""The time of a workspace's first commit, which has no files and stands for its snapshot."""
_FIRST_STEP = timedelta(days=900 * 365)
_LATER_STEP = timedelta(days=1)

_PRIVATE_PROPERTIES = {
    "hoodie.table.metadata.partitions": "",
    "hoodie.table.cdc.enabled": "false",
    # Each insert into a small file writes all of it again, and nothing is cleaned.
    "hoodie.parquet.small.file.limit": str(256 << 10),
}
_SET_BY_SERVICES = ("hoodie.table.metadata.", "hoodie.table.index.", "hoodie.schema.on.read.")


def is_private(split: ScanSplit) -> bool:
    """Whether a split is of a workspace, and not of the table itself."""
    return split.last_commit >= FIRST_TIME


def fingerprint_settings(config: TableConfig) -> str:
    """Hash the properties by which a write is planned."""
    names = (name for name in config.properties if not name.startswith(_SET_BY_SERVICES))
    return compute_fingerprint({name: config.properties[name] for name in names})


class Workspace:
    """One table as a transaction has left it so far."""

    def __init__(
        self, name: str, writers: TableWriters, nonce: str, record: TableRecord, now: TableState
    ) -> None:
        """`now` is the table's latest state."""
        self.name = name
        self.writers = writers
        self.context = writers.context
        self.record = record
        self._now = now
        self._nonce = nonce
        self._folder = workspace_name(nonce)
        self._files = StagedFiles(now.storage)

    @cached_property
    def base(self) -> Snapshot:
        """The snapshot of the table that the transaction began with."""
        try:
            snapshot = self.record.snapshot.split.open_snapshot(self._now)
            snapshot.check_retained(())
        except HistoryExpiredError:
            raise TransactionAbortedError(
                f'the table "{self.name}" was replaced, or its history has expired, since the '
                "transaction first read it"
            ) from None
        return snapshot

    @cached_property
    def state(self) -> TableState:
        """The private state, which has the snapshot's commits and the workspace's."""
        partitions, now, commits = self.base.partitions(), self._now, self.record.commits
        if commits:
            self.check_open()
        config = TableConfig({**now.config.properties, **_PRIVATE_PROPERTIES})
        stats = (stat for commit in commits.values() for stat in commit.stats)
        files = FileSystemView.from_slices(partitions, self.base_slices(partitions))
        return replace(
            now,
            config=config,
            history=self._build_history(config),
            files=files.with_commits(commits.items()),
            is_from_commits=True,
            sequence_finder=SequenceFinder(now.storage),
            staged_paths={
                one.path: workspace_file_path(self._folder, one.partition, one.name)
                for one in stats
            },
        )

    @cached_property
    def snapshot(self) -> Snapshot:
        """What the transaction reads. Until it writes, that has the table's indexes."""
        return Snapshot(self.state) if self.record.commits else self.base

    @property
    def last_time(self) -> str:
        return next(reversed(list(self.record.commits)), FIRST_TIME)

    @cached_property
    def base_sequences(self) -> Mapping[str, int]:
        """Each writer's sequence in the snapshot."""
        if self.base.is_latest:
            return self._now.sequences
        includes = self.base.instant_range.includes
        return SequenceFinder(self._now.storage).find(self._now.history, includes)

    def base_slices(self, partitions: Iterable[str]) -> list[FileSlice]:
        """List the snapshot's file slices in some partitions."""
        slices = (one for partition in partitions for one in self.base.slices(partition))
        return list(filter(None, map(self._without_later_logs, slices)))

    def until(self, time: str) -> Workspace:
        """Return the workspace as it was after the commit of this time."""
        commits = {one: commit for one, commit in self.record.commits.items() if one <= time}
        record = replace(self.record, commits=commits)
        return Workspace(self.name, self.writers, self._nonce, record, self._now)

    def find_earlier_result(self, request: WriteRequest) -> WriteResult | None:
        """Return the result for a request that repeats one of the transaction or of the table."""
        if id := request.request_id:
            for commit in self.record.commits.values():
                if id in commit.requests:
                    result = replace(build_write_result(None, commit.requests[id]), duplicate=True)
                    earlier = EarlierRequest(id, commit.fingerprint(id), result)
                    return earlier.repeated_by(request.fingerprint)
            if committed := self.writers.coordinator.requests.find(id, self._now):
                return committed.repeated_by(request.fingerprint)
        if request.sequence_update.writer_id and request.sequence_update.is_repeat(
            self.state.sequences
        ):
            return WriteResult(duplicate=True)
        return None

    def write(
        self, request: WriteRequest, began: datetime
    ) -> tuple[WriteResult, tuple[str, CommitMetadata] | None]:
        """Write the files of a request, in a transaction that `began` then.

        Returns its result and, unless it changes nothing, the time and content of its commit.
        """
        memory = self.context.runtime.memory
        self.check_writable(self._now)
        with memory.reserve_once(memory.working_bytes + request.planning_bytes(memory.step_bytes)):
            request.sequence_update.check(self.state.sequences)
            target = self._choose_target(request)
            plan = assign_new_rows(target, plan_change(target, request.change))
            group = CommitGroup(self.context, request)
            info = group.describe_commit(target, plan)
            (result,) = group.results(None)
            if is_no_op(target, plan, info):
                return result, None
            target.check_partitions({edit.partition for edit in plan.edits})
            request.author.check_cancelled()

            if not self.record.commits:
                self._files.open(self._folder, began + MAX_DURATION)
            sink = _WorkspaceSink(self.context.storage, self._folder, self._choose_time())
            try:
                stats = run_write_handles(target, sink, plan.edits)
            finally:
                target.written_keys.close()
        commit = build_commit_metadata(target, plan, info, stats)
        extra = {**commit.extra, **target.schema.commit_metadata()}
        if info.sequences:
            extra |= sequence_metadata({**self.state.sequences, **info.sequences})
        return result, (sink.time, replace(commit, extra=extra))

    def check_writable(self, now: TableState) -> None:
        """Raise unless the table, in this state, is still defined as it was in the snapshot."""
        now.config.check_writable()
        check_not_non_blocking(now)
        has_same_settings = fingerprint_settings(now.config) == self.record.settings
        if not has_same_settings or Snapshot(now).schema != self.base.schema:
            raise TransactionAbortedError(
                f'the columns or properties of "{self.name}" have changed since the transaction '
                "first read it"
            )

    def check_open(self) -> None:
        """Raise if the workspace's files have been deleted."""
        if not self._files.is_open(self._folder, self.context.runtime.clock()):
            raise TransactionAbortedError(
                f'the changes to "{self.name}" were thrown away, as by an erasure or a rollback'
            )

    def _build_history(self, config: TableConfig) -> TableHistory:
        """Build a history with the private commits in place of those that the snapshot lacks."""
        real, timeline = self._now.history, self._now.timeline
        contents, hidden = {}, []
        for time, instant in timeline.commits.items():
            if self.base.sees(time):
                contents[instant] = real.commit(instant)
            else:
                hidden += [instant, *timeline.pending_states(time)]

        extra = build_extra_metadata(RowCounts(), None, {}, is_first=False)
        extra |= self.base.schema.commit_metadata() | sequence_metadata(self.base_sequences)
        private = {FIRST_TIME: CommitMetadata("INSERT", extra=extra), **self.record.commits}
        for time, commit in private.items():
            pending = Instant(time, DELTA_COMMIT, InstantState.INFLIGHT)
            contents[completed_instant(pending, time, config)] = commit

        names = timeline.names - {one.file_name for one in hidden}
        names |= {one.file_name for one in contents}
        history = TableHistory(
            self._now.storage, config, ActiveTimeline(timeline.folder, names, timeline), None
        )
        history.archive = real.archive
        history.remember(contents)
        return history

    def _without_later_logs(self, one: FileSlice) -> FileSlice | None:
        """In version 6, a slice of the past may list the logs of later commits. Leave those out."""
        base = self.base
        if base.is_latest or all(log.writers and base.sees(log.writers[-1]) for log in one.logs):
            return one
        reader = SnapshotReader(base, self.context.runtime.memory)
        later = {
            log.file.path
            for log in reader.decoder.fetch_contents(one.logs)
            if log.blocks and all(_is_later(block.frame, base) for block in log.blocks)
        }
        logs = tuple(log for log in one.logs if log.path not in later)
        return replace(one, logs=logs) if one.base or logs else None

    def _choose_target(self, request: WriteRequest) -> WriteTarget:
        """Reconcile the request's columns, and refuse now what the commit could not carry over."""
        snapshot = Snapshot(self.state)
        reconciled = reconcile_schema(self.context, snapshot, request)
        target = _PrivateTarget(
            self.context, snapshot, reconciled.schema, reconciled.dropped_columns
        )
        target.committed = WriteTarget(self.context, Snapshot(self._now))
        check_mergeable(target.reader)
        if target.changes_schema and target.schema.on_read:
            raise UnsupportedError(
                "a write in a transaction cannot make a change of columns that needs column ids; "
                "alter the table first, or write outside a transaction"
            )
        if CHANGE_COLUMN in target.schema.arrow.names:
            raise UnsupportedError(
                f'a transaction cannot write to a table with a column "{CHANGE_COLUMN}"; '
                "write outside a transaction"
            )
        return target

    def _choose_time(self) -> str:
        longest = _LATER_STEP if self.record.commits else _FIRST_STEP
        random = int(self.context.runtime.new_uuid().replace("-", ""), 16)
        step = timedelta(milliseconds=1 + random % (longest // timedelta(milliseconds=1)))
        return format_time(wall_time(self.last_time) + step)


def _is_later(block: LogBlock, snapshot: Snapshot) -> bool:
    return block.type in READABLE_BLOCKS and not snapshot.sees(block.instant)


class _PrivateTarget(WriteTarget):
    """A workspace as a write sees it."""

    committed: WriteTarget

    def sample(self) -> pa.Table | None:
        """Only committed rows may show how keys are spelled, since the sample is cached."""
        return self.committed.sample()


@dataclass
class _WorkspaceSink:
    """The `FileSink` of one private commit."""

    storage: TableStorage
    folder: str
    time: str
    token: str = "0-0-0"
    indexes: IndexUpdate | None = None

    def output(
        self, partition: str, name: BaseName | LogName | str
    ) -> AbstractContextManager[pa.NativeFile]:
        return self.storage.output(workspace_file_path(self.folder, partition, str(name)))
