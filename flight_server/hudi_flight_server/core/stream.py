"""Write streams: uploads that stay open, and make many commits.

The request's own thread receives batches into a `BatchBuffer`. A second thread takes them out
whenever a commit is due, commits them, and acknowledges them to the client.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

from hudi_flight.protocol.requests import PutMetadata, PutRequest, StreamSettings
from hudi_flight_engine.errors import BusyError, InvalidRequestError
from hudi_flight_engine.spi import Spool, check_sequence, check_stream
from hudi_flight_server.core.auth import AccessError, Role
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import UploadMessage, UploadReader, UploadSource
from hudi_flight_server.core.write import (
    check_destination,
    check_write_options,
    create_with_first_rows,
    schema_options,
    with_default_schema,
)

SendReply = Callable[[Mapping[str, Any]], None]
"""How a transport sends a stream's acknowledgement, or its error, to the client."""

_IDLE_AT_SHUTDOWN_SECONDS = 0.5
"""A stream that has sent nothing for this long is taken to have nothing more on the way."""
_ERROR_REPLY_DELAY_SECONDS = 0.5
"""The time that a failed request gets to end, before its client is taken to await a reply."""
_MAX_BATCHES_PER_COMMIT = 10_000
"""Even a batch with no rows takes memory."""


class OpenStreams:
    """Runs a server's write streams, and can stop them at shutdown or when a token is revoked."""

    def __init__(self) -> None:
        self._streams: set[_WriteStream] = set()
        self._is_stopped = False
        self._lock = threading.Lock()

    def serve(
        self, session: Session, request: PutRequest, source: UploadSource, send_reply: SendReply
    ) -> None:
        """Receive and commit a stream's batches, until the client closes it or it fails."""
        stream = _WriteStream(session, request, source, send_reply)
        with self._lock:
            self._streams.add(stream)
            if self._is_stopped:
                stream.stop()
        try:
            stream.run()
        finally:
            with self._lock:
                self._streams.remove(stream)

    @property
    def num_finished(self) -> int:
        """The streams that will commit no more, and only wait for their clients to leave."""
        with self._lock:
            return sum(stream.is_finished for stream in self._streams)

    def check_access(self) -> None:
        """End the streams whose users may no longer write, even if they are idle."""
        with self._lock:
            for stream in self._streams:
                stream.check_access()

    def stop_idle(self, since: float) -> None:
        """Stop the streams that have had nothing to send for a while, counting from `since`."""
        with self._lock:
            for stream in self._streams:
                if stream.idle_seconds(since) > _IDLE_AT_SHUTDOWN_SECONDS:
                    stream.stop()

    def stop_all(self) -> None:
        """Make each stream commit what it has received and end with `busy`. Does not wait."""
        with self._lock:
            self._is_stopped = True
            for stream in self._streams:
                stream.stop()


class _WriteStream:
    """One stream, with its receiving loop and its committing thread."""

    def __init__(
        self, session: Session, request: PutRequest, source: UploadSource, send_reply: SendReply
    ) -> None:
        check_write_options(request.operation, request)
        check_stream(request.operation, request.writer_id)
        session.require(Role.WRITE, request.table)
        self._new_table_settings = check_destination(session, request)
        """Set for as long as the table has yet to be created."""
        self.is_finished = False
        """Whether it will commit no more, and its client has been told everything."""
        self._session = session
        self._request = request
        self._reader = UploadReader(session, source)
        self._send_reply = send_reply
        self._buffer = BatchBuffer(
            request.stream or StreamSettings(),
            max_bytes=session.runtime.memory.step_bytes,
            idle_timeout=session.settings.idle_timeout,
        )
        self._schema = pa.schema([])
        self._waiting_since: float | None = None
        self._receiver_ended = threading.Event()
        self._committer = threading.Thread(target=self._commit_when_due, name="hudi-stream")

    def run(self) -> None:
        self._committer.start()
        try:
            while self._receive_batch():
                pass
            self._buffer.flush()
        except Exception:
            self._end()
            if earlier_failure := self._buffer.failure:
                raise earlier_failure from None
            raise
        finally:
            self._end()
        if self._new_table_settings:  # no batch came, but the client did ask for a table
            self._create_table_if_missing(self._reader.schema().empty_table())

    def stop(self) -> None:
        """Commit what has come, and then send the client away. Any thread may call this."""
        if not self._buffer.failure:
            self._buffer.fail(BusyError("the server is shutting down; connect again"))

    def check_access(self) -> None:
        try:
            self._session.require(Role.WRITE, self._request.table)
        except AccessError as error:
            self._buffer.fail(error)

    def idle_seconds(self, since: float) -> float:
        """How long the stream has been waiting for its client, counting from `since` at most."""
        waiting_since = self._waiting_since
        return 0 if waiting_since is None else time.monotonic() - max(since, waiting_since)

    def _end(self) -> None:
        self._receiver_ended.set()
        if not self._buffer.failure:  # a stream that was stopped still commits what it has
            self._buffer.close()
        self._committer.join()
        self._buffer.close()

    def _receive_batch(self) -> bool:
        """Receive one batch, which may span messages. Return False if the client closed instead."""
        batch, is_continued = Spool(self._schema, self._session.runtime.memory), False
        watchdog = self._session.watchdog
        try:
            while True:
                # Between batches a client may be idle for ever, since nothing is held for it.
                with watchdog.waiting_for_client(batch.close) if is_continued else nullcontext():
                    self._waiting_since = time.monotonic()
                    message = self._reader.next_message()
                    self._waiting_since = None
                if message is None:
                    if is_continued:
                        raise InvalidRequestError('the stream closed after {"more": true}')
                    return False
                metadata = _decode_metadata(message)
                if message.rows is not None:
                    batch.schema = self._schema = self._schema or self._reader.schema()
                    batch.add(pa.Table.from_batches([message.rows]))
                if not metadata.more:
                    break
                is_continued = True
            if is_continued or message.rows is not None or metadata.sequence is not None:
                self._check_sequence(metadata.sequence)
                self._buffer.add(batch, metadata.sequence)
        except BaseException:
            batch.close()
            raise
        if metadata.commit:
            self._buffer.flush()
        return True

    def _check_sequence(self, sequence: int | None) -> None:
        if sequence is not None:
            check_sequence(sequence)
        elif self._request.writer_id is not None:
            raise InvalidRequestError(
                'with "writer_id", each batch needs app metadata such as {"sequence": 17}'
            )

    def _commit_when_due(self) -> None:
        """The loop of the committing thread."""
        try:
            while pending := self._buffer.take():
                with closing(pending.rows):
                    self._commit(pending)
        except Exception as error:
            self._buffer.fail(error)
            self._buffer.close()
        # Only the request's own thread can end it with the error, but that thread may be waiting
        # for a client that is itself waiting for a reply. So the error is sent as a reply too.
        failure = self._buffer.failure
        if failure and not self._receiver_ended.wait(_ERROR_REPLY_DELAY_SECONDS):
            _, message = self._session.context.explain(failure)
            self._reply({"error": message})
            self.is_finished = True

    def _commit(self, pending: _PendingBatches) -> None:
        request = self._request
        self._create_table_if_missing(pending.rows)
        # The table is held for one commit only, so that an open stream does not block a drop.
        with self._session.writing(request.table) as table:
            for result in table.write_batches(
                request.operation,
                with_default_schema(pending.rows, table),
                pending.batches,
                writer_id=request.writer_id,
                message=request.message,
                partial=request.partial,
                **schema_options(request),
            ):
                self._reply(asdict(result))

    def _create_table_if_missing(self, first_rows: pa.Table | Spool) -> None:
        if settings := self._new_table_settings:
            create_with_first_rows(self._session, self._request, first_rows, settings)
            self._new_table_settings = None

    def _reply(self, reply: Mapping[str, Any]) -> None:
        with suppress(pa.ArrowException, OSError):  # the receiving thread finds the client gone
            self._send_reply(reply)


def _decode_metadata(message: UploadMessage) -> PutMetadata:
    metadata = PutMetadata.decode(message.metadata) if message.metadata else PutMetadata()
    if metadata.more and (metadata.commit or metadata.sequence is not None):
        raise InvalidRequestError('"sequence" and "commit" go on the last message of a batch')
    return metadata


@dataclass
class _PendingBatches:
    """The batches that wait for the next commit, in the order sent."""

    rows: Spool
    first_added: float
    batches: list[tuple[int, int | None]] = field(default_factory=list)
    """The number of rows and the sequence of each batch."""
    is_sealed: bool = False
    """Whether they take no more batches, and are due at once."""


class BatchBuffer:
    """Holds a stream's batches between its two threads, and decides when a commit is due.

    The next commit's batches gather while the one before is being written. Once they are as many
    as a commit takes, `add` blocks, which slows the client down. They stay under `max_bytes`,
    unless a single batch is larger.
    """

    def __init__(self, settings: StreamSettings, *, max_bytes: int, idle_timeout: float) -> None:
        self.failure: Exception | None = None
        """Why the buffer takes no more batches."""
        self._settings = settings
        self._max_bytes = max_bytes
        self._idle_timeout = min(idle_timeout, threading.TIMEOUT_MAX / 2)
        self._changed = threading.Condition()
        self._pending: _PendingBatches | None = None
        self._last_added = 0.0
        self._is_committing = False
        self._is_closed = False

    def add(self, batch: Spool, sequence: int | None) -> None:
        """Add a batch, waiting while the buffer is full. Once this returns, the buffer owns it."""
        with self._changed:
            if self._pending and self._pending.rows.nbytes + batch.nbytes > self._max_bytes:
                self._seal()
            self._changed.wait_for(
                lambda: self.failure or not (self._pending and self._pending.is_sealed)
            )
            if self.failure:
                raise self.failure
            self._last_added = time.monotonic()
            if pending := self._pending:
                pending.rows.schema = batch.schema  # an empty batch may have come before a schema
                for rows in batch.tables():
                    pending.rows.add(rows)
                batch.close()
            else:
                pending = self._pending = _PendingBatches(batch, self._last_added)
                self._changed.notify_all()
            pending.batches.append((batch.num_rows, sequence))
            if (
                pending.rows.num_rows >= self._settings.commit_rows
                or len(pending.batches) >= _MAX_BATCHES_PER_COMMIT
            ):
                self._seal()

    def flush(self) -> None:
        """Wait until every batch that was added is committed and acknowledged."""
        with self._changed:
            self._seal()
            self._changed.wait_for(
                lambda: self.failure or not (self._pending or self._is_committing)
            )
            if self.failure:
                raise self.failure

    def take(self) -> _PendingBatches | None:
        """Wait until a commit is due and return its batches, or None if there will be no more.

        Calling this also says that the batches which it returned last time are committed.
        """
        with self._changed:
            self._is_committing = False
            self._changed.notify_all()
            while not (self._is_closed or (self.failure and not self._pending)):
                seconds = self._seconds_until_due()
                if seconds is not None and seconds <= 0:
                    due, self._pending, self._is_committing = self._pending, None, True
                    self._changed.notify_all()
                    return due
                self._changed.wait(seconds)
        return None

    def fail(self, failure: Exception) -> None:
        """Refuse further batches with this error. Those that are here become due at once."""
        with self._changed:
            self.failure = failure
            self._seal()

    def close(self) -> None:
        """Throw away the batches that were not taken."""
        with self._changed:
            if self._pending:
                self._pending.rows.close()
            self._pending, self._is_closed = None, True
            self._changed.notify_all()

    def _seal(self) -> None:
        if self._pending:
            self._pending.is_sealed = True
        self._changed.notify_all()

    def _seconds_until_due(self) -> float | None:
        if self._pending is None:
            return None
        if self._pending.is_sealed:
            return 0
        interval_end = self._pending.first_added + self._settings.commit_interval_ms / 1000
        return min(interval_end, self._last_added + self._idle_timeout) - time.monotonic()
