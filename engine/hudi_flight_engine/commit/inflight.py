"""One commit from start to end: request its instant, write its files, and complete it.

    with begin_commit(context, state, action, read_write_set, schema) as inflight:
        with inflight.output(partition, name) as file:
            ...
        inflight.commit(metadata, schema)

Only `commit` commits. Leaving the block without it rolls the instant back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import call

import pyarrow as pa

from hudi_flight_engine.commit.conflicts import (
    ReadWriteSet,
    RetryableConflictError,
    check_conflicts,
)
from hudi_flight_engine.commit.context import (
    TableContext,
    new_instant_time,
    true_time_metadata,
)
from hudi_flight_engine.commit.index_update import IndexUpdate
from hudi_flight_engine.commit.intent import CommitIntent
from hudi_flight_engine.commit.markers import (
    HEARTBEAT_SECONDS,
    Markers,
    NewFile,
    heartbeat_files,
    intent_file_path,
    read_markers,
    send_heartbeat,
)
from hudi_flight_engine.commit.metadata_maintenance import (
    drop_unmaintained_indexes,
    ensure_metadata_table,
    maintain_metadata,
    record_commit,
    written_files,
)
from hudi_flight_engine.errors import HudiError, StorageError
from hudi_flight_engine.format.file_names import MARKER_FOLDER, BaseName, LogName
from hudi_flight_engine.metadata.indexes import METADATA_ENABLED, MaintainedIndexes
from hudi_flight_engine.runtime.counters import CHANGED_ROWS, COMMITS
from hudi_flight_engine.runtime.threads import (
    BoundedExecutor,
    concurrent_map,
    concurrent_pair,
    log_failures,
    run_periodically,
    run_soon,
)
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata, encode_commit
from hudi_flight_engine.timeline.history import (
    mark_sequences_in_use,
    sequence_metadata,
    would_hide_sequences,
)
from hudi_flight_engine.timeline.instants import (
    COMPACTION,
    Instant,
    InstantState,
    completed_instant,
    delete_pending_instant,
    instant_path,
    write_instant,
)
from hudi_flight_engine.timeline.snapshot import Snapshot, save_schema_history
from hudi_flight_engine.timeline.state import TableState

_MAX_CONCURRENT_SYNCS = 8
_MAX_EARLY_SYNCS = 64
"""Further files are synced together at the end, which for many small ones takes far less time."""
_FILES_PER_SYNC = 16
_ENDED_BY_OTHERS = "another writer finished or rolled back this work"


class OutcomeUnknownError(StorageError):
    """A commit failed after it may have logged its intent, so its files must be left in place."""

    def __init__(self, cause: BaseException) -> None:
        # Only our own messages are known to be safe to pass on.
        reason = cause if isinstance(cause, HudiError) else f"{type(cause).__name__} in a commit"
        advice = "the write may yet take effect, so repeat it with the same request_id"
        super().__init__(f"{reason}; {advice}")
        self.__cause__ = cause


FileNamer = Callable[["InflightCommit"], Iterable[NewFile]]
"""Names the data files of a commit, once that has its time."""


@contextmanager
def begin_commit(
    context: TableContext,
    planned: TableState,
    work: str | Instant,
    read_write_set: ReadWriteSet,
    schema: TableSchema,
    request: bytes = b"",
    *,
    name_files: FileNamer = lambda _: (),
    keeps_lock: bool = False,
    time: str = "",
) -> Iterator[InflightCommit]:
    """Put an instant in flight, and keep its heartbeat going while the block writes its files.

    `work` is either the action of a new instant, such as "commit", or the instant of a pending
    service to resume. A new instant's requested file gets the contents `request`. The work was
    planned on the state `planned`, and its files will have the `schema`. Those that `name_files`
    gives are marked at once. With `keeps_lock`, the lock is held until the block ends. A caller
    that holds it already may give a `time`, which must be as late as `new_instant_time` gives.

    Raises `RetryableConflictError` if that plan no longer holds.
    """
    lock = context.lock

    def choose_time(reserved: str) -> str:
        check_conflicts(planned, context.current_since_lock(), read_write_set)  # to spare a swap
        return context.choose_commit_time(reserved)

    with ExitStack() as cleanup:
        with ExitStack() as beginning:
            chooser = None if read_write_set.is_compaction else choose_time
            holding = lock.held(verify_on_exit=not keeps_lock, choose_time=chooser)
            (cleanup if keeps_lock else beginning).enter_context(holding)
            beginning.enter_context(lock.checking_lease_on_damage())

            state = context.current_since_lock() if lock.commit_time else context.current()
            check_conflicts(planned, state, read_write_set)
            instant = _choose_instant(context, state, work, time or lock.commit_time)
            with context.buffering():
                new_schema = schema if read_write_set.changes_schema else None
                state, indexes = drop_unmaintained_indexes(context, state, new_schema)
                if state.config.flag(METADATA_ENABLED):
                    state = ensure_metadata_table(context, state)
                is_reserved = instant.requested == lock.commit_time
                context.commit_buffered(state, reserve="" if is_reserved else instant.requested)

            inflight = InflightCommit(context, state, instant, read_write_set)
            cleanup.callback(inflight.close)
            context.abandoned_instants.discard(inflight.time)
            new_request = request if isinstance(work, str) else None
            concurrent_pair(
                context.storage,
                partial(inflight.begin, new_request, name_files(inflight)),
                partial(inflight.open_indexes, indexes, schema),
            )
        heartbeat = run_periodically(HEARTBEAT_SECONDS, inflight.keep_alive, "a heartbeat")
        cleanup.enter_context(heartbeat)
        yield inflight


def _choose_instant(
    context: TableContext, state: TableState, work: str | Instant, time: str
) -> Instant:
    if isinstance(work, str):
        if time <= max(state.timeline.greatest_time, context.last_begun_time):
            time = new_instant_time(context, state)
        context.last_begun_time = time
        return Instant(time, work, InstantState.REQUESTED)
    if work.requested not in state.timeline.pending:
        raise RetryableConflictError("another writer finished this work")
    return work


class InflightCommit:
    """An instant whose data files are being written. `begin_commit` makes it, and closes it."""

    def __init__(
        self,
        context: TableContext,
        state: TableState,
        instant: Instant,
        read_write_set: ReadWriteSet,
    ) -> None:
        self.time = instant.requested
        self.indexes: IndexUpdate | None = None
        """If the table has indexes, this must be told of every row and key that is written."""
        # Several servers may attempt one compaction at once.
        attempt = int(context.runtime.new_uuid()[:7], 16) if read_write_set.is_compaction else 0
        self.token = f"0-0-{attempt}"
        """Hudi's write token, which is part of the names of its base files."""
        self._context = context
        self._storage = context.storage
        self._state = state
        self._instant = instant
        self._read_write_set = read_write_set
        self._data_files: list[str] = []
        self._markers = Markers(self._storage, self.time, state.config.version, attempt)
        self._syncer = BoundedExecutor(_MAX_CONCURRENT_SYNCS, "sync")
        self._syncs: list[Future[None]] = []
        self._unsynced: list[str] = []
        self._may_be_logged = False
        """Whether its intent may be in the lock file, so that any server may still apply it."""
        self.is_committed = False

    def begin(self, request: bytes | None, files: Iterable[NewFile]) -> None:
        """Write the heartbeat, the requested and inflight files, and markers. Needs the lock.

        `request` is None for an instant that was requested before.
        """
        storage, config = self._storage, self._state.config
        states = [InstantState.REQUESTED] * (request == b"") + [InstantState.INFLIGHT]
        empty = [instant_path(config, self._instant.in_state(state)) for state in states]
        markers = self._markers.add(files)
        writes = [partial(self._create_empty, path) for path in empty]
        writes += [partial(self._markers.write, path) for path in markers]
        # Spark rolls back an instant with no heartbeat at once, and we would leave it for hours as
        # Spark's. So the heartbeat comes first, unless the lock file shows this instant to be ours
        # and Spark has never had the lock.
        lock, heartbeat = self._context.lock, partial(send_heartbeat, storage, self.time, config)
        if self.time == lock.commit_time and not (request or lock.has_met_spark):
            writes.append(heartbeat)
        else:
            heartbeat()
        if request:
            self._write_request(request)
        concurrent_map(storage, call, writes)
        self._start_sync([*markers[-1:], *empty])

    def open_indexes(self, indexes: MaintainedIndexes, schema: TableSchema) -> None:
        """Set `self.indexes`, if the metadata table has indexes to keep up to date."""
        context, state = self._context, self._state
        if indexes.names and (view := context.metadata.open_stored(state.config)):
            is_outdated = self._read_write_set.is_compaction and schema != Snapshot(state).schema
            self.indexes = IndexUpdate(
                context, state, indexes, view, schema, self.time, is_outdated=is_outdated
            )

    def keep_alive(self) -> None:
        send_heartbeat(self._storage, self.time, self._state.config)
        self._markers.restore()

    def mark(self, files: Iterable[NewFile]) -> None:
        """Mark data files that are about to be made, unless they are marked already."""
        if markers := self._markers.add(files):
            concurrent_map(self._storage, self._markers.write, markers)
            self._start_sync(markers[-1:])

    @contextmanager
    def output(self, partition: str, name: BaseName | LogName | str) -> Iterator[pa.NativeFile]:
        """Open a new data file, after marking it. Several threads may do so at once."""
        self.mark([(partition, name)])
        path = join_path(partition, str(name))
        self._data_files.append(path)
        with self._storage.output(path, durable=False) as file:
            yield file
        if len(self._syncs) < _MAX_EARLY_SYNCS:
            self._start_sync([path])
        else:
            self._unsynced.append(path)

    def commit(
        self,
        metadata: CommitMetadata,
        schema: TableSchema,
        *,
        check: Callable[[], None] = lambda: None,
        superseded: tuple[str, ...] = (),
        now: TableState | None = None,
    ) -> Instant:
        """Validate the commit and make it visible. Returns the completed instant.

        `check` runs under the lock, and may raise to stop the commit. `superseded` are the files
        of other attempts at the same compaction, which the commit deletes. A caller that has kept
        the lock may give the state that it has just read as `now`.

        Raises `RetryableConflictError` if another writer got in first, and `OutcomeUnknownError`
        if storage failed so that we cannot tell whether the commit will take effect.
        """
        self.finish_files(metadata)
        with self.committing(metadata, schema, check, superseded, now) as (intent, completed):
            self._context.lock.log_commit(intent)  # the point of no return
        return completed

    def finish_files(self, metadata: CommitMetadata) -> None:
        """Do the slow work of a commit, which needs no lock: encode the indexes, and sync."""
        if self.indexes:
            self.indexes.encode(metadata)
            if self.indexes.has_checked_new_keys:
                self._read_write_set = replace(self._read_write_set, partitions=None)
        self._finish_syncs()

    @contextmanager
    def committing(
        self,
        metadata: CommitMetadata,
        schema: TableSchema,
        check: Callable[[], None],
        superseded: tuple[str, ...] = (),
        now: TableState | None = None,
    ) -> Iterator[tuple[CommitIntent, Instant]]:
        """Take the lock, validate the commit, and yield its intent and its completed instant.

        The block logs the intent, which is then applied. An error of the block is dropped if the
        commit has taken effect all the same. `commit` explains the arguments.
        """
        context, schema = self._context, schema.stamped(self.time)
        extra = {**metadata.extra, **schema.commit_metadata()}
        with context.lock.held(), context.lock.checking_lease_on_damage():
            now = now or context.current()
            check_conflicts(self._state, now, self._read_write_set)
            if now.timeline.pending.get(self.time) != self._instant.in_state(InstantState.INFLIGHT):
                raise RetryableConflictError(_ENDED_BY_OTHERS)
            check()
            if self.indexes:
                self.indexes.validate(now, metadata)

            # Alone among commits, a compaction may follow a change of schema that it has not seen.
            schema_history = (Snapshot(now).schema if metadata.is_service else schema).history_json
            completed = completed_instant(self._instant, new_instant_time(context, now), now.config)
            extra |= true_time_metadata(context, now, completed.effective)
            extra |= self._sequence_metadata(now, completed)
            metadata = replace(metadata, extra=extra)

            try:
                with context.buffering() as buffer:
                    buffer.delete(superseded)
                    self._buffer_commit(buffer, now, completed, metadata, schema_history)
                    intent, self._may_be_logged = context.take_intent(now), True
                    yield intent, completed
                    context.lock.apply(intent)  # here the commit becomes visible
            except Exception:
                if not self._recover(metadata):
                    raise
            self.is_committed = True

            with log_failures("following up a commit"):
                _update_counters(metadata)
                now = context.loader.after_commit(completed, metadata)
                context.watcher.wake()
                maintain_metadata(context, now)

    def close(self) -> None:
        """Roll the instant back unless it was committed, and delete its markers and heartbeat.

        If that fails, or the commit may still take effect, a later write sees to it.
        """
        context, storage = self._context, self._storage
        self._syncer.shutdown(cancel_futures=True)
        if self.is_committed:
            run_soon(storage, self._delete_markers, f"tidying up after {self.time}")
            return
        context.abandoned_instants.add(self.time)
        if self._may_be_logged:
            return
        with log_failures(f"tidying up after {self.time}"):
            storage.delete(self._data_files)
            context.loader.forget_failed(self.time)
            if not self._read_write_set.is_compaction:  # whose plan writers have begun to rely on
                delete_pending_instant(storage, self._state.config, self._instant)
                self._delete_markers()

    def _delete_markers(self) -> None:
        storage, abandoned = self._storage, self._context.abandoned_instants
        paths = [*self._markers.paths, *heartbeat_files(self.time, self._state.config)]
        if storage.rewrite_seconds and self.is_committed:
            paths.append(intent_file_path(self.time))
        try:
            storage.delete(paths)
            # The markers of another attempt at a compaction are all that leads to its files.
            is_shared = self._read_write_set.is_compaction
            if storage.is_local and not (is_shared and read_markers(storage, self.time)):
                storage.delete_folder(join_path(MARKER_FOLDER, self.time))
        except BaseException:
            abandoned.add(self.time)
            raise
        abandoned.discard(self.time)

    def _create_empty(self, path: str) -> None:
        with suppress(FileExistsError):  # the time is ours, so the request was sent twice
            self._storage.create(path, b"", durable=False)

    def _start_sync(self, paths: list[str]) -> None:
        """Have a disk make files durable while the next ones are encoded."""
        if self._storage.is_local:
            self._syncs.append(self._syncer.submit(self._storage.sync, paths))

    def _finish_syncs(self) -> None:
        for start in range(0, len(self._unsynced), _FILES_PER_SYNC):
            self._start_sync(self._unsynced[start : start + _FILES_PER_SYNC])
        try:
            for sync in self._syncs:
                sync.result()
        except FileNotFoundError:
            raise RetryableConflictError(_ENDED_BY_OTHERS) from None

    def _write_request(self, content: bytes) -> None:
        context, state, instant = self._context, self._state, self._instant
        if instant.action == COMPACTION:  # other writers act on its plan, so that must be fenced
            with context.buffering() as buffer:
                write_instant(buffer, state.config, instant, content)
                context.commit_buffered(state)
        else:
            with suppress(FileExistsError):
                write_instant(self._storage, state.config, instant, content)

    def _sequence_metadata(self, now: TableState, completed: Instant) -> dict[str, str]:
        """Record the sequences of all writers, with the new values of those that this one moves."""
        moved = self._read_write_set.sequences
        if not ((moved or now.sequences) and would_hide_sequences(now.history, completed)):
            return sequence_metadata({**now.sequences, **moved})
        if moved:
            raise RetryableConflictError("a commit that began later has completed first")
        return {}  # they would be those of a later snapshot, and a clone of this one would get them

    def _buffer_commit(
        self,
        buffer: Storage,
        now: TableState,
        completed: Instant,
        metadata: CommitMetadata,
        schema_history: str | None,
    ) -> None:
        """Buffer the files of the commit. The completed instant, which readers go by, is last."""
        context, config = self._context, now.config
        if schema_history:  # first, as it warns readers that the statistics may change
            save_schema_history(buffer, completed, schema_history)
        record_commit(context, buffer, now, metadata, completed, self.indexes)
        if self._read_write_set.sequences and not now.sequences:
            mark_sequences_in_use(buffer)
        write_instant(buffer, config, completed, encode_commit(metadata, config.version))

    def _recover(self, metadata: CommitMetadata) -> bool:
        """After an error in `commit`, settle its outcome. Returns whether it took effect."""
        if not self._may_be_logged:
            return False
        try:
            self._context.lock.reacquire()  # which applies the intent, if it was logged
            history = self._context.current().history
            done = history.find_commit(self.time)
            # Another attempt at the same compaction has the same time, but other files.
            if done and written_files(history.commit(done)) == written_files(metadata):
                return True
        except Exception as error:
            raise OutcomeUnknownError(error) from error
        self._undo_void_intent()
        return False

    def _undo_void_intent(self) -> None:
        """Take out of the metadata table what an intent that is now void may have put there.

        If this fails, the instant stays pending, and its rollback does the same.
        """
        context = self._context
        with log_failures(f"tidying up after {self.time}"):
            state = context.current()
            if not state.history.find_commit(self.time):
                with context.buffering():
                    context.metadata.roll_back(state.config, self.time)
                    context.commit_buffered(state)
            self._may_be_logged = False


def _update_counters(metadata: CommitMetadata) -> None:
    COMMITS.add("service" if metadata.is_service else "write")
    for change, rows in zip(("insert", "update", "delete"), metadata.counts, strict=True):
        CHANGED_ROWS.add(change, rows)
