"""The client's `Channel` to a server in its own process, with a method for each kind of call.

A method decodes its request and runs an operation of `core` or `sql` in a session, as a handler of
the Flight service does. So both have the same checks, limits and errors. The client can be
installed without the server, so it loads this module by name.
"""

from __future__ import annotations

import atexit
import copy
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import pyarrow as pa

from hudi_flight.errors import BusyError
from hudi_flight.protocol.channel import ReadEndpoints, check_stream_reply, create_error
from hudi_flight.protocol.ipc import copy_batch, refusing_invalid_rows, split_batch
from hudi_flight.protocol.requests import PutMetadata, PutRequest, ReadRequest
from hudi_flight_engine.errors import HudiError
from hudi_flight_engine.spi import BoundedExecutor, never_free
from hudi_flight_server.core import actions, read, write
from hudi_flight_server.core.connections import Client
from hudi_flight_server.core.follow import Follower
from hudi_flight_server.core.manager import SessionManager
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload, UploadMessage
from hudi_flight_server.embedded.batches import share_batch, trim_buffers
from hudi_flight_server.embedded.call import EmbeddedCall
from hudi_flight_server.settings import SettingError, Settings

if TYPE_CHECKING:
    from hudi_flight_server.sql.runner import SqlRunner

_Result = TypeVar("_Result")
_ReadItems = Generator[pa.RecordBatch | str, None, None]
"""The batches of a read and, if it follows a table, its checkpoints."""

_SQL_TICKET_PREFIX = b"sql:"


class EmbeddedChannel:
    """Serves a warehouse to its own process, from when it is made until it is closed."""

    def __init__(self, name: str, warehouse: str, options: Mapping[str, Any]) -> None:
        """`options` are other fields of `Settings`."""
        self.name = name
        try:
            settings = Settings(
                warehouse=warehouse,
                sql_timeout=math.inf,  # there are no other users to protect
                **options,
            )
            self._manager = SessionManager(settings)
        except SettingError as error:
            raise create_error("invalid_request", str(error)) from None
        except HudiError as error:
            raise create_error(error.code, str(error)) from None
        self._threads = BoundedExecutor(sys.maxsize, "call")  # the manager limits the calls
        self._open_calls: dict[EmbeddedCall, bool] = {}
        """Whether each call only reads, so that `close` may cancel it."""
        self._is_closed = False
        self._sql_runner: SqlRunner | None = None
        self._sql_lock = threading.Lock()
        self._headers: dict[str, list[str]] = {}
        self._owner = self
        """For a view from `with_headers`, the channel that has the server."""
        _open_channels.add(self)

    def close(self) -> None:
        """Cancel the reads, wait for the other calls, and stop the server."""
        self._is_closed = True
        _open_channels.discard(self)
        for call, is_read in self._open_calls.copy().items():
            # A signal handler may close amid its own thread's upload, which would never end.
            if is_read or call.calling_thread == threading.get_ident():
                call.cancel()
        self._manager.stop_endless_requests()
        self._threads.shutdown()
        if self._sql_runner:
            self._sql_runner.close()
        self._manager.close()

    def with_headers(self, headers: Mapping[str, str]) -> EmbeddedChannel:
        view = copy.copy(self)
        view._headers = self._headers | {name: [value] for name, value in headers.items()}
        return view

    def list_tables(self, timeout: float | None) -> list[str]:
        def list_names(session: Session) -> list[str]:
            return [name for name, _ in read.list_tables(session)]

        return self._run("list_tables", b"", timeout, list_names)

    def run_action(self, action: str, request: bytes, timeout: float | None) -> dict[str, Any]:
        def run(session: Session) -> dict[str, Any]:
            decoded = actions.find_request_type(action).decode(request)
            return _as_json(actions.run_action(session, action, decoded))

        return self._run(action, request, timeout, run)

    def stream_action(self, action: str, request: bytes) -> Iterator[dict[str, Any]]:
        def run(session: Session) -> None:
            decoded = actions.find_request_type(action).decode(request)
            call.reply_all(map(_as_json, actions.stream_action(session, action, decoded)))

        call = EmbeddedCall(self.name, action)
        with self._running(call, request, run, is_read=True):
            yield from iter(call.receive, None)

    def plan_read(self, request: bytes, timeout: float | None) -> ReadEndpoints:
        def plan(session: Session) -> ReadEndpoints:
            schema, parts = read.split_read(session, ReadRequest.decode(request))
            return ReadEndpoints(schema, [part.encode() for part in parts])

        return self._run("plan", request, timeout, plan)

    def run_sql(
        self, text: str, parameters: pa.Table | None, timeout: float | None
    ) -> ReadEndpoints:
        def plan(session: Session, upload: Upload | None = None) -> ReadEndpoints:
            from hudi_flight_server.sql.runner import StatementHandle, bind_upload

            handle = StatementHandle(text)
            schema, handles = self._sql().plan(
                session, bind_upload(session, handle, upload) if upload else handle
            )
            return ReadEndpoints(schema, [_SQL_TICKET_PREFIX + one.encode() for one in handles])

        if parameters is None:
            return self._run("sql", text.encode(), timeout, plan)
        return self._upload("sql", text.encode(), parameters.to_reader(), timeout, plan)

    def read(self, ticket: bytes, timeout: float | None) -> pa.Table:
        def collect(session: Session) -> pa.Table:
            schema, items = self._open_ticket(session, ticket)
            with closing(items):
                return pa.Table.from_batches([_to_reply(one, schema)[0] for one in items], schema)

        return self._run("read", ticket, timeout, collect)

    def open_read(self, ticket: bytes) -> _EmbeddedRead:
        def send(session: Session) -> None:
            schema, items = self._open_ticket(session, ticket)
            with closing(items):
                call.reply_all(_to_reply(item, schema) for item in items)

        call = EmbeddedCall(self.name, "read")
        self._start(call, ticket, send, is_read=True)
        return _EmbeddedRead(call)

    def write(
        self,
        request: bytes,
        rows: pa.RecordBatchReader,
        timeout: float | None,
        on_sent: Callable[[pa.RecordBatch], None],
    ) -> dict[str, Any]:
        def put(session: Session, upload: Upload) -> dict[str, Any]:
            return _as_json(write.put(session, PutRequest.decode(request), upload))

        return self._upload("write", request, rows, timeout, put, on_sent)

    def open_stream(self, request: bytes, schema: pa.Schema) -> _EmbeddedUpload:
        def serve(session: Session) -> None:
            def reply(result: Mapping[str, Any]) -> None:
                call.reply(_as_json(result))

            self._manager.streams.serve(session, PutRequest.decode(request), upload, reply)

        call = EmbeddedCall(self.name, "stream")
        upload = _EmbeddedUpload(call, schema)
        self._start(call, request, serve)
        return upload

    def _open_ticket(self, session: Session, ticket: bytes) -> tuple[pa.Schema, _ReadItems]:
        if ticket.startswith(_SQL_TICKET_PREFIX):
            from hudi_flight_server.sql.runner import StatementHandle

            handle = StatementHandle.decode(ticket.removeprefix(_SQL_TICKET_PREFIX))
            return self._sql().fetch(session, handle)
        request = ReadRequest.decode(ticket)
        if request.follow:
            follower = Follower(session, request)
            return follower.schema, follower.send_batches()
        return read.open_read(session, request)

    def _sql(self) -> SqlRunner:
        """Load SQL on first use, since DuckDB and sqlglot are slow to import."""
        owner = self._owner
        with self._sql_lock:
            if owner._sql_runner is None:
                from hudi_flight_server.sql.runner import SqlRunner

                owner._sql_runner = SqlRunner(self._manager.runtime)
            return owner._sql_runner

    # Running an operation on a thread of the server

    def _run(
        self,
        kind: str,
        request: bytes,
        timeout: float | None,
        operation: Callable[[Session], _Result],
    ) -> _Result:
        call = EmbeddedCall(self.name, kind, timeout)
        with self._running(call, request, operation):
            result: _Result = call.wait_for_result()
            return result

    def _upload(
        self,
        kind: str,
        request: bytes,
        rows: pa.RecordBatchReader,
        timeout: float | None,
        operation: Callable[[Session, Upload], _Result],
        on_sent: Callable[[pa.RecordBatch], None] = lambda sent: None,
    ) -> _Result:
        """Run an operation that receives rows. It gets copies, as the caller may refill its arrays.

        They can outlive the call: in a cache, or in a write that goes on after a timeout.
        """

        def receive(session: Session) -> _Result:
            with closing(Upload(session, upload)) as received:
                return operation(session, received)

        call = EmbeddedCall(self.name, kind, timeout)
        upload = _EmbeddedUpload(call, rows.schema)
        with self._running(call, request, receive):
            for batch in rows:
                with refusing_invalid_rows():
                    for piece in split_batch(batch):
                        call.send(UploadMessage(copy_batch(piece)))
                        on_sent(piece)
            upload.send(None, PutMetadata(commit=True))
            upload.done_writing()
            result: _Result = call.wait_for_result()
            return result

    @contextmanager
    def _running(
        self,
        call: EmbeddedCall,
        request: bytes,
        operation: Callable[[Session], object],
        *,
        is_read: bool = False,
    ) -> Iterator[None]:
        """Start a call, and cancel it if it is still running when the block ends."""
        try:
            self._start(call, request, operation, is_read=is_read)
            yield
        finally:
            call.cancel()

    def _start(
        self,
        call: EmbeddedCall,
        request: bytes,
        operation: Callable[[Session], object],
        *,
        is_read: bool = False,
    ) -> None:
        def serve() -> None:
            call.serve(self._manager, len(request), operation)
            del self._open_calls[call]

        call.client = Client.from_headers(self._headers)
        self._open_calls[call] = is_read  # first, so that `close` either finds it or is seen here
        try:
            if not self._owner._is_closed:
                self._threads.submit(serve)
                return
        except RuntimeError:
            pass  # it was closed just now, or the system has no thread left
        del self._open_calls[call]
        if self._owner._is_closed:
            raise call.create_transport_error("the connection is closed")
        raise BusyError("no thread can be started for the call; try again")


@dataclass(frozen=True)
class _EmbeddedRead:
    """The client's `ReadCall`."""

    call: EmbeddedCall

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[pa.RecordBatch, bytes]:
        reply: tuple[pa.RecordBatch, bytes] | None = self.call.receive()
        if reply is None:
            raise StopIteration
        return reply

    def cancel(self) -> None:
        self.call.cancel()


@dataclass(frozen=True)
class _EmbeddedUpload:
    """Both ends of an upload: the client's `StreamCall`, and the server's `UploadSource`."""

    call: EmbeddedCall
    schema: pa.Schema

    def send(self, batch: pa.RecordBatch | None, metadata: PutMetadata) -> None:
        rows = None if batch is None else trim_buffers(batch)
        self.call.send(UploadMessage(rows, metadata.encode()))

    def read_reply(self) -> dict[str, Any] | None:
        reply = self.call.receive()
        return None if reply is None else check_stream_reply(reply)

    def done_writing(self) -> None:
        self.call.done_sending()

    def close(self) -> None:
        self.call.wait_for_result()

    def read_message(self) -> UploadMessage | None:
        return self.call.read_message()

    def read_schema(self) -> pa.Schema:
        return self.schema


def _to_reply(item: pa.RecordBatch | str, schema: pa.Schema) -> tuple[pa.RecordBatch, bytes]:
    """Return a batch for the client, with its metadata. A checkpoint comes with no rows."""
    if isinstance(item, str):
        return pa.RecordBatch.from_pylist([], schema), json.dumps({"checkpoint": item}).encode()
    return share_batch(item, schema), b""


def _as_json(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return a result as a client would parse it, so that it shares no object with the server."""
    parsed: dict[str, Any] = json.loads(json.dumps(result))
    return parsed


# The end of the program, and forks

_open_channels: set[EmbeddedChannel] = set()


def _close_open_channels() -> None:
    for channel in _open_channels.copy():
        channel.close()


def _abandon_open_channels() -> None:
    """Leave the parent's servers alone in a forked child, which has none of their threads."""
    never_free(_open_channels.copy())
    _open_channels.clear()


# `atexit` is too late: the thread pools that the stores' libraries use stop before it runs, which
# would fail whatever a server is doing. Their hooks run in reverse order, so this one runs first.
getattr(threading, "_register_atexit", atexit.register)(_close_open_channels)
os.register_at_fork(after_in_child=_abandon_open_channels)
