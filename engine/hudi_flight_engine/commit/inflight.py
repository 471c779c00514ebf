"""One instant, from requested to completed or gone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from hudi_flight_engine.commit.conflicts import (
    ReadWriteSet,
    RetryableConflictError,
    check_conflicts,
)
from hudi_flight_engine.commit.context import (
    TableContext,
    new_instant_time,
    time_metadata,
    timeline_clock,
)
from hudi_flight_engine.commit.index_update import IndexUpdate
from hudi_flight_engine.commit.metadata_maintenance import (
    drop_unmaintained_indexes,
    ensure_metadata_table,
    maintain_metadata,
)
from hudi_flight_engine.commit.rollback import (
    HEARTBEAT_SECONDS,
    heartbeat_path,
    marked_files,
    marker_path,
    own_write_path,
)
from hudi_flight_engine.errors import HudiError, StorageError
from hudi_flight_engine.format.file_names import MARKER_FOLDER, BaseName, LogName
from hudi_flight_engine.metadata.indexes import METADATA_ENABLED, MaintainedIndexes
from hudi_flight_engine.runtime.counters import CHANGED_ROWS, COMMITS
from hudi_flight_engine.runtime.scheduler import log_failures, run_periodically
from hudi_flight_engine.runtime.threads import concurrent_pair
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, encode_commit
from hudi_flight_engine.timeline.history import (
    note_first_sequence,
    sequence_metadata,
    would_be_hidden,
)
from hudi_flight_engine.timeline.instants import (
    COMPACTION,
    Instant,
    InstantState,
    completed_instant,
    delete_pending_instant,
    write_instant,
)
from hudi_flight_engine.timeline.snapshot import Snapshot, save_schema_history
from hudi_flight_engine.timeline.state import TableState


class OutcomeUnknownError(StorageError):
    """A commit may have been decided. Whatever it needs must be left in place."""

    def __init__(self, cause: BaseException) -> None:
        # Only our own messages are known to be safe to pass on.
        reason = cause if isinstance(cause, HudiError) else f"{type(cause).__name__} in a commit"
        advice = "the write may yet take effect, so repeat it with the same request_id"
        super().__init__(f"{reason}; {advice}")
        self.__cause__ = cause


class InflightCommit:
    """Made by `transaction`, which undoes it unless `commit` succeeds."""

    def __init__(
        self,
        context: TableContext,
        state: TableState,
        instant: Instant,
        read_write_set: ReadWriteSet,
    ) -> None:
        self.time = instant.requested
        self.indexes: IndexUpdate | None = None
        """To be told of every row and key that is written, if the table has any."""
        self.token = "0-0-0"
        """Part of the names of its base files."""
        if read_write_set.is_compaction:  # which several servers may attempt at once
            self.token = f"0-0-{int(context.runtime.new_uuid()[:7], 16)}"
        self._context = context
        self._storage = context.storage
        self._state = state
        self._instant = instant
        self._footprint = read_write_set
        self._written: list[str] = []
        self._markers: list[str] = []
        self._signs_of_life = [heartbeat_path(self.time)]
        if not state.config.is_adopted:
            self._signs_of_life.insert(0, own_write_path(self.time))
        self._may_be_decided = False
        self._is_committed = False

    def begin(self, request: bytes | None) -> None:
        """Under the lock. None is for an instant that has been requested before."""
        self.beat()
        if request is not None:
            _request(self._context, self._state, self._instant, request)
        with suppress(FileExistsError):
            write_instant(
                self._storage, self._state.config, self._instant.in_state(InstantState.INFLIGHT)
            )

    def beat(self) -> None:
        for path in self._signs_of_life:
            self._storage.touch(path)

    def open_indexes(self, indexes: MaintainedIndexes, schema: TableSchema) -> None:
        context, state = self._context, self._state
        if indexes.names and (view := context.metadata.open_stored(state.config)):
            is_outdated = self._footprint.is_compaction and schema != Snapshot(state).schema
            self.indexes = IndexUpdate(
                context, state, indexes, view, schema, self.time, is_outdated=is_outdated
            )

    @contextmanager
    def output(self, partition: str, name: BaseName | LogName | str) -> Iterator[pa.NativeFile]:
        """A new data file. Several threads may call this at once."""
        marker = marker_path(self.time, partition, name, self._state.config.version)
        self._markers.append(marker)
        self._storage.touch(marker)
        path = join_path(partition, str(name))
        self._written.append(path)
        with self._storage.output(path) as file:
            yield file

    def commit(
        self,
        commit: CommitMetadata,
        schema: TableSchema,
        *,
        check: Callable[[], None] = lambda: None,
        superseded: tuple[str, ...] = (),
    ) -> Instant:
        """`check` runs under the lock. `superseded` are the files of other attempts."""
        context, schema = self._context, schema.stamped(self.time)
        extra = {**commit.extra, **schema.commit_metadata()}
        if self.indexes:
            self.indexes.encode(commit)
            if self.indexes.has_looked_up:
                self._footprint = replace(self._footprint, partitions=None)
        with context.lock.held(), context.lock.checking_lease_on_damage():
            now = context.current()
            check_conflicts(self._state, now, self._footprint)
            if now.timeline.pending.get(self.time) != self._instant.in_state(InstantState.INFLIGHT):
                raise RetryableConflictError("another writer finished or rolled back this work")
            check()
            if self.indexes:
                self.indexes.check(now, commit)
            # Alone among commits, a compaction may follow a change of schema that it has not seen.
            history = (Snapshot(now).schema if commit.is_service else schema).history_json
            completion = completed_instant(
                self._instant, new_instant_time(context, now), now.config
            )
            extra |= time_metadata(context, now, completion.effective)
            if self._footprint.sequences and would_be_hidden(now.history, completion):
                raise RetryableConflictError("a commit that began later has completed first")
            sequences = {**now.sequences, **self._footprint.sequences}
            commit = replace(commit, extra=extra | sequence_metadata(sequences))
            self._decide(now, completion, commit, history, superseded)
            self._is_committed = True
            with log_failures("following up a commit"):
                _count(commit)
                now = context.loader.after_commit(completion, commit)
                context.watcher.wake()
                maintain_metadata(context, now)
        return completion

    def close(self) -> None:
        context, storage = self._context, self._storage
        context.abandoned.add(self.time)
        if self._may_be_decided and not self._is_committed:
            return
        with log_failures(f"tidying up after {self.time}"):
            if not self._is_committed:
                storage.delete(self._written)
                context.loader.forget_failed(self.time)
                if self._footprint.is_compaction:
                    return  # its plan stays, since writers have begun to rely on it
                delete_pending_instant(storage, self._state.config, self._instant)
            storage.delete([*self._markers, *self._signs_of_life])
            # The markers of another attempt at a compaction are all that leads to its files.
            if storage.is_local and not marked_files(storage, self.time):
                storage.delete_folder(join_path(MARKER_FOLDER, self.time))
            context.abandoned.discard(self.time)

    def _decide(
        self,
        now: TableState,
        completion: Instant,
        commit: CommitMetadata,
        schema_history: str | None,
        superseded: tuple[str, ...],
    ) -> None:
        context, config = self._context, now.config
        try:
            with context.buffering() as buffer:
                buffer.delete(superseded)
                if schema_history:  # first, as it warns readers that the statistics may change
                    save_schema_history(buffer, completion, schema_history)
                files, clock = _files(commit), timeline_clock(context, now)
                indexed = None
                if self.indexes:
                    indexed = partial(self.indexes.publish, buffer, now, commit, completion)
                context.metadata.record(config, now.timeline, self.time, files, {}, clock, indexed)
                if self._footprint.sequences and not now.sequences:
                    note_first_sequence(buffer)
                write_instant(buffer, config, completion, encode_commit(commit, config.version))
                self._may_be_decided = True
                if intent := context.log_intent(now):
                    context.lock.apply(intent)
        except Exception:
            if not self._may_be_decided:
                raise
            if not self._was_carried_out(commit):
                self._take_back()
                raise

    def _take_back(self) -> None:
        """A void decision may have been begun. What it told the metadata table must not count.

        If this fails, the instant stays pending, and its rollback does the same.
        """
        with log_failures(f"tidying up after {self.time}"):
            state = self._context.current()
            if not state.history.find_commit(self.time):
                with self._context.buffering():
                    self._context.metadata.undo(state.config, self.time)
                    self._context.commit_buffered(state)
            self._may_be_decided = False

    def _was_carried_out(self, commit: CommitMetadata) -> bool:
        try:
            self._context.lock.regain()
            history = self._context.current().history
            done = history.find_commit(self.time)
            # Another attempt at the same compaction has the same time, but other files.
            return done is not None and _files(history.commit(done)) == _files(commit)
        except Exception as error:
            raise OutcomeUnknownError(error) from error


@contextmanager
def begin_commit(
    context: TableContext,
    planned: TableState,
    work: str | Instant,
    read_write_set: ReadWriteSet,
    schema: TableSchema,
    request: bytes = b"",
) -> Iterator[InflightCommit]:
    """`work` is the action of a new instant, or a pending service. Its files have the `schema`."""
    with ExitStack() as running:
        with context.lock.held(verify_on_exit=True), context.lock.checking_lease_on_damage():
            state = context.current()
            check_conflicts(planned, state, read_write_set)
            if isinstance(work, str):
                instant = Instant(new_instant_time(context, state), work, InstantState.REQUESTED)
            elif work.requested in state.timeline.pending:
                instant = work
            else:
                raise RetryableConflictError("another writer finished this work")
            with context.buffering():
                new_schema = schema if read_write_set.changes_schema else None
                state, indexes = drop_unmaintained_indexes(context, state, new_schema)
                if state.config.flag(METADATA_ENABLED):
                    state = ensure_metadata_table(context, state)
                context.commit_buffered(state, reserve=instant.requested)
            opened = InflightCommit(context, state, instant, read_write_set)
            running.callback(opened.close)
            context.abandoned.discard(opened.time)
            begin = partial(opened.begin, request if isinstance(work, str) else None)
            concurrent_pair(context.storage, begin, partial(opened.open_indexes, indexes, schema))
        running.enter_context(run_periodically(HEARTBEAT_SECONDS, opened.beat, "a heartbeat"))
        yield opened


def _request(context: TableContext, state: TableState, instant: Instant, content: bytes) -> None:
    if instant.action == COMPACTION:  # other writers act on a plan, so it must not come late
        with context.buffering() as buffer:
            write_instant(buffer, state.config, instant, content)
            context.commit_buffered(state)
    else:
        with suppress(FileExistsError):  # the time is ours, so the request was sent twice
            write_instant(context.storage, state.config, instant, content)


def _count(commit: CommitMetadata) -> None:
    COMMITS.add("service" if commit.is_service else "write")
    for change, rows in zip(("insert", "update", "delete"), commit.counts, strict=True):
        CHANGED_ROWS.add(change, rows)


def _files(commit: CommitMetadata) -> dict[str, dict[str, int]]:
    files: dict[str, dict[str, int]] = {}
    for stat in commit.stats:
        sizes = files.setdefault(stat.partition, {})
        sizes[stat.name] = stat.size
        sizes |= {path.rpartition("/")[2]: size for path, size in stat.change_logs.items()}
    return files
