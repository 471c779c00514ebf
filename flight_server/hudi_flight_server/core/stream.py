"""Streams."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

from hudi_flight.protocol.requests import PutMetadata, PutRequest, StreamSettings
from hudi_flight_engine.errors import BusyError, InvalidRequestError
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.runtime.spool import Spool
from hudi_flight_engine.write.request import check_sequence
from hudi_flight_engine.write.stream import check_stream
from hudi_flight_server.core.auth import AccessError, Role
from hudi_flight_server.core.upload import Messages, UploadMessage
from hudi_flight_server.core.watchdog import Watchdog
from hudi_flight_server.core.write import (
    check_options,
    create_with_first_rows,
    is_missing,
    schema_options,
    with_columns,
)
from hudi_flight_server.flight.middleware import Call
from hudi_flight_server.flight.status import explain

_MOST_BATCHES = 10_000
"""In one commit, since even one with no rows takes memory."""


@dataclass
class Run:
    """Batches in the order sent. Unless there is only one, they fit one step of memory."""

    rows: Spool
    began: float
    batches: list[tuple[int, int | None]] = field(default_factory=list)
    """The number of rows and the sequence of each."""
    is_sealed: bool = False


class BatchBuffer:
    """One thread adds batches while another commits the run before them, and no more than that."""

    def __init__(self, settings: StreamSettings, memory: MemoryBudget, idle_seconds: float) -> None:
        self._settings = settings
        self._memory = memory
        self._idle_seconds = min(idle_seconds, threading.TIMEOUT_MAX / 2)
        self._changed = threading.Condition()
        self._run: Run | None = None
        self._last_added = 0.0
        self._is_committing = False
        self._failure: Exception | None = None
        self._is_closed = False

    def add(self, batch: Spool, sequence: int | None) -> None:
        """Waits while the run is full. Once it returns, the spool is no longer the caller's."""
        with self._changed:
            if self._run and self._run.rows.nbytes + batch.nbytes > self._memory.step_bytes:
                self._seal()
            self._changed.wait_for(lambda: self._failure or not (self._run and self._run.is_sealed))
            self._check()
            self._last_added = time.monotonic()
            if run := self._run:
                run.rows.schema = batch.schema  # an empty batch may have come before any schema
                for rows in batch.tables():
                    run.rows.add(rows)
                batch.close()
            else:
                run = self._run = Run(batch, self._last_added)
                self._changed.notify_all()
            run.batches.append((batch.num_rows, sequence))
            if run.rows.num_rows >= self._settings.commit_rows or len(run.batches) >= _MOST_BATCHES:
                self._seal()

    def new_batch(self, schema: pa.Schema) -> Spool:
        return Spool(schema, self._memory)

    def flush(self) -> None:
        """Returns once all that was added is committed and acknowledged."""
        with self._changed:
            self._seal()
            self._changed.wait_for(lambda: self._failure or not (self._run or self._is_committing))
            self._check()

    def take(self) -> Run | None:
        """The last run is done; waits until the next is due. None if there will be no more."""
        with self._changed:
            self._is_committing = False
            self._changed.notify_all()
            while not (self._is_closed or (self._failure and not self._run)):
                seconds = self._seconds_left()
                if seconds is not None and seconds <= 0:
                    run, self._run, self._is_committing = self._run, None, True
                    self._changed.notify_all()
                    return run
                self._changed.wait(seconds)
        return None

    def refuse_more(self, failure: Exception) -> None:
        """What is here can still be taken, at once."""
        with self._changed:
            self._failure = failure
            self._seal()

    def close(self) -> None:
        """Throws away what was not taken."""
        with self._changed:
            if self._run:
                self._run.rows.close()
            self._run, self._is_closed = None, True
            self._changed.notify_all()

    @property
    def failure(self) -> Exception | None:
        return self._failure

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    def _seal(self) -> None:
        if self._run:
            self._run.is_sealed = True
        self._changed.notify_all()

    def _seconds_left(self) -> float | None:
        if self._run is None:
            return None
        if self._run.is_sealed:
            return 0
        due = self._run.began + self._settings.commit_interval_ms / 1000
        return min(due, self._last_added + self._idle_seconds) - time.monotonic()


Reply = Callable[[Mapping[str, Any]], None]

_SECONDS_TO_END = 0.5
"""For the call to end with its error, before the client is taken to be waiting for a reply."""


class WriteStream:
    def __init__(self, call: Call, request: PutRequest, backlog: BatchBuffer, reply: Reply) -> None:
        self._catalog = catalog = call.catalog
        self._call_id = call.id
        catalog.require(Role.WRITE, request.table)
        self._request = request
        self._backlog = backlog
        self._reply = reply
        self._is_missing = bool(request.create and is_missing(catalog, request, request.create))
        if not self._is_missing:
            catalog.table(request.table)  # a wrong name fails before the first batch
        self._schema = pa.schema([])
        self._listening_since: float | None = None
        self.is_settled = False
        """It will commit no more, and its client has been told all."""
        self._has_ended = threading.Event()
        self._committer = threading.Thread(target=self._commit_runs, name="hudi-stream")

    def serve(self, messages: Messages, watchdog: Watchdog) -> None:
        self._committer.start()
        try:
            while self._receive_batch(messages, watchdog):
                pass
            self._backlog.flush()
        except Exception:
            self._end()
            if failure := self._backlog.failure:  # which came first
                raise failure from None
            raise
        finally:
            self._end()
        if self._is_missing and self._request.create:
            rows = messages.schema().empty_table()
            create_with_first_rows(self._catalog, self._request, rows, self._request.create)

    def stop(self) -> None:
        """Commit what has come, and then send the client away. Any thread may call it."""
        if not self._backlog.failure:
            self._backlog.refuse_more(BusyError("the server is shutting down; connect again"))

    def seconds_quiet(self, since: float) -> float:
        listening = self._listening_since
        return 0 if listening is None else time.monotonic() - max(since, listening)

    def check_access(self) -> None:
        try:
            self._catalog.require(Role.WRITE, self._request.table)
        except AccessError as error:
            self._backlog.refuse_more(error)

    def _end(self) -> None:
        self._has_ended.set()
        if not self._backlog.failure:
            self._backlog.close()
        self._committer.join()
        self._backlog.close()

    def _receive_batch(self, messages: Messages, watchdog: Watchdog) -> bool:
        """False if the client has closed its side instead."""
        batch, is_begun = self._backlog.new_batch(self._schema), False
        try:
            while True:
                # Between batches a client may be quiet for ever, since nothing is held for it.
                with watchdog.waiting_for_client(batch.close) if is_begun else nullcontext():
                    self._listening_since = time.monotonic()
                    message = messages.next()
                    self._listening_since = None
                if message is None:
                    if is_begun:
                        raise InvalidRequestError('the stream closed after {"more": true}')
                    return False
                metadata = _metadata_of(message)
                if message.rows is not None:
                    batch.schema = self._schema = self._schema or messages.schema()
                    batch.add(message.rows)
                if not metadata.more:
                    break
                is_begun = True
            if is_begun or message.rows is not None or metadata.sequence is not None:
                self._check_numbered(metadata)
                self._backlog.add(batch, metadata.sequence)
        except BaseException:
            batch.close()
            raise
        if metadata.commit:
            self._backlog.flush()
        return True

    def _check_numbered(self, metadata: PutMetadata) -> None:
        if metadata.sequence is not None:
            check_sequence(metadata.sequence)
        elif self._request.writer_id is not None:
            raise InvalidRequestError(
                'with "writer_id", each batch needs app metadata such as {"sequence": 17}'
            )

    def _commit_runs(self) -> None:
        try:
            while run := self._backlog.take():
                with closing(run.rows):
                    self._commit(run)
        except Exception as error:
            self._backlog.refuse_more(error)
            self._backlog.close()
        # Only the call's own thread can end it, and that may be waiting for the client.
        if (failure := self._backlog.failure) and not self._has_ended.wait(_SECONDS_TO_END):
            self._tell({"error": explain(failure, self._call_id)[1]})
            self.is_settled = True

    def _commit(self, run: Run) -> None:
        request = self._request
        if self._is_missing and request.create:
            create_with_first_rows(self._catalog, request, run.rows, request.create)
            self._is_missing = False
        # Only for one commit, so that an open stream does not keep the table from being dropped.
        with self._catalog.changing(request.table) as table:
            for result in table.write_batches(
                request.operation,
                with_columns(run.rows, table),
                run.batches,
                writer_id=request.writer_id,
                message=request.message,
                partial=request.partial,
                **schema_options(request),
            ):
                self._tell(asdict(result))

    def _tell(self, reply: Mapping[str, Any]) -> None:
        with suppress(pa.ArrowException, OSError):  # the call's thread finds the client gone
            self._reply(reply)


def _metadata_of(message: UploadMessage) -> PutMetadata:
    metadata = PutMetadata.decode(message.metadata) if message.metadata else PutMetadata()
    if metadata.more and (metadata.commit or metadata.sequence is not None):
        raise InvalidRequestError('"sequence" and "commit" go on the last message of a batch')
    return metadata


_QUIET_SECONDS = 0.5


class OpenStreams:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._open: set[WriteStream] = set()
        self._is_stopped = False
        self._lock = threading.Lock()

    def serve(
        self,
        call: Call,
        request: PutRequest,
        settings: StreamSettings,
        messages: Messages,
        reply: Reply,
    ) -> None:
        check_options(request.operation, request)
        check_stream(request.operation, request.writer_id)
        backlog = BatchBuffer(settings, call.catalog.runtime.memory, self._watchdog.seconds)
        stream = WriteStream(call, request, backlog, reply)
        with self._lock:
            self._open.add(stream)
            if self._is_stopped:
                stream.stop()
        try:
            stream.serve(messages, self._watchdog)
        finally:
            with self._lock:
                self._open.remove(stream)

    def check_access(self) -> None:
        """Ends those whose users may no longer write, even if they are idle."""
        with self._lock:
            for stream in self._open:
                stream.check_access()

    @property
    def num_settled(self) -> int:
        with self._lock:
            return sum(stream.is_settled for stream in self._open)

    def stop_quiet(self, since: float) -> None:
        """As `stop`, for those that seem to have nothing more on the way."""
        with self._lock:
            for stream in self._open:
                if stream.seconds_quiet(since) > _QUIET_SECONDS:
                    stream.stop()

    def stop(self) -> None:
        """Each commits what it has received, and ends with `busy`. This does not wait for them."""
        with self._lock:
            self._is_stopped = True
            for stream in self._open:
                stream.stop()
