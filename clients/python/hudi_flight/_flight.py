"""The channel to a server over Arrow Flight. No other module of the client touches gRPC.

It is imported only to connect to a URL. Flight's own objects and errors never leave this module.
"""

from __future__ import annotations

import base64
import copy
import ctypes
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, Self, cast
from weakref import WeakSet, ref

import pyarrow as pa
from pyarrow import flight

from hudi_flight._keepalive import Keepalive, grpc_keepalive_options
from hudi_flight._transport import Pem, ServerAddress
from hudi_flight.errors import InvalidRequestError, TransportError
from hudi_flight.protocol.channel import (
    ReadEndpoints,
    check_stream_reply,
    forked_error,
    parse_coded_error,
)
from hudi_flight.protocol.connections import KEEPALIVE_HEADER
from hudi_flight.protocol.ipc import decode_schema, split_batch
from hudi_flight.protocol.requests import PutMetadata, encode_statement

_FLIGHT_FAILURES = (pa.ArrowException, flight.FlightError, OSError)
_BROKEN_CONNECTION = (
    flight.FlightUnavailableError,
    flight.FlightCancelledError,
    flight.FlightInternalError,
)
_LIBRARY_PREFIX = re.compile(r"\AFlight [\w ]+, with message: ")
_LIBRARY_SUFFIX = re.compile(r"\. (?:Detail|gRPC client debug context|Client context): ")


class FlightChannel:
    """A `Channel` that is one gRPC connection, which gRPC replaces when it breaks or freezes."""

    def __init__(self, address: ServerAddress) -> None:
        self.name = address.url
        self._client = _open_client(address)
        self._headers = {"authorization": f"Bearer {address.token}"} if address.token else {}
        self._keepalive = Keepalive(partial(_call_for_keepalive, ref(self._client), self._headers))
        self._typed_errors = _TypedErrors(address.url, self._keepalive)
        self._untimed_options = self._create_options(None)
        self._open_reads: set[_DoGet] = set()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self._keepalive.stop()
        for call in self._open_reads.copy():  # a closing server would wait for them
            call.cancel()
        self._client.close()

    def with_headers(self, headers: Mapping[str, str]) -> FlightChannel:
        view = copy.copy(self)
        view._headers = {**self._headers, **headers}
        view._untimed_options = view._create_options(None)
        return view

    def list_tables(self, timeout: float | None) -> list[str]:
        with self._typed_errors, self._keepalive.during_call():
            flights = list(self._client.list_flights(options=self._options(timeout)))
        return [b".".join(info.descriptor.path or ()).decode() for info in flights]

    def run_action(self, action: str, request: bytes, timeout: float | None) -> dict[str, Any]:
        call = flight.Action(action, request)
        with self._typed_errors, self._keepalive.during_call():
            (result,) = self._client.do_action(call, self._options(timeout))
        return _decode_reply(result.body)

    def stream_action(self, action: str, request: bytes) -> Iterator[dict[str, Any]]:
        with self._typed_errors, self._keepalive.during_call():
            for result in self._client.do_action(flight.Action(action, request), self._options()):
                yield _decode_reply(result.body)

    def plan_read(self, request: bytes, timeout: float | None) -> ReadEndpoints:
        descriptor = flight.FlightDescriptor.for_command(request)
        with self._typed_errors, self._keepalive.during_call():
            info = self._client.get_flight_info(descriptor, self._options(timeout))
        return ReadEndpoints(info.schema, [endpoint.ticket.ticket for endpoint in info.endpoints])

    def run_sql(
        self, text: str, parameters: pa.Table | None, timeout: float | None
    ) -> ReadEndpoints:
        command = encode_statement(text)
        if parameters is None:
            return self.plan_read(command, timeout)
        reply = self.write(command, parameters.to_reader(), timeout, lambda sent: None)
        tickets = [base64.b64decode(ticket) for ticket in reply["tickets"]]
        return ReadEndpoints(decode_schema(reply["schema"]), tickets)

    def read(self, ticket: bytes, timeout: float | None) -> pa.Table:
        call = self.open_read(ticket, timeout)
        try:
            return call.read_all()
        finally:
            call.cancel()

    def open_read(self, ticket: bytes, timeout: float | None = None) -> _DoGet:
        with self._typed_errors, self._keepalive.during_call():
            reader = self._client.do_get(flight.Ticket(ticket), self._options(timeout))
        call = _DoGet(reader, self._typed_errors, self._forget_read)
        self._open_reads.add(call)
        self._keepalive.open_calls.add(call)
        if self._is_closed:  # by another thread, just now
            call.cancel()
        return call

    def write(
        self,
        request: bytes,
        rows: pa.RecordBatchReader,
        timeout: float | None,
        on_sent: Callable[[pa.RecordBatch], None],
    ) -> dict[str, Any]:
        """Send the rows, and then the message without which the server commits nothing."""
        with self._keepalive.during_call():
            writer, replies = self._start_put(request, rows.schema, timeout)
            try:
                for batch in rows:
                    with self._typed_errors:
                        for piece in split_batch(batch):
                            writer.write_batch(piece)
                            on_sent(piece)
            except BaseException:
                with suppress(*_FLIGHT_FAILURES):  # the server objects that the end never came
                    writer.close()
                raise
            with self._typed_errors, writer:
                writer.write_metadata(pa.py_buffer(PutMetadata(commit=True).encode()))
                writer.done_writing()
                reply = replies.read()
        if reply is None:
            raise TransportError(f"{self.name} ended the write with no result")
        return _decode_reply(reply)

    def open_stream(self, request: bytes, schema: pa.Schema) -> _DoPut:
        return _DoPut(*self._start_put(request, schema, None), self._typed_errors, self._keepalive)

    def _start_put(
        self, request: bytes, schema: pa.Schema, timeout: float | None
    ) -> tuple[flight.FlightStreamWriter, flight.FlightMetadataReader]:
        descriptor = flight.FlightDescriptor.for_command(request)
        with self._typed_errors, self._keepalive.during_call():
            writer, replies = self._client.do_put(descriptor, schema, self._options(timeout))
        return writer, cast(flight.FlightMetadataReader, replies)

    def _forget_read(self, call: _DoGet) -> None:
        self._open_reads.discard(call)
        self._keepalive.open_calls.discard(call)

    def _options(self, timeout: float | None = None) -> flight.FlightCallOptions:
        return self._untimed_options if timeout is None else self._create_options(timeout)

    def _create_options(self, timeout: float | None) -> flight.FlightCallOptions:
        headers: Any = [(name.encode(), value.encode()) for name, value in self._headers.items()]
        # Small messages can land at odd addresses, which Arrow's joins and filters warn about.
        ipc: Any = pa.ipc  # the stubs lack this option
        aligned = ipc.IpcReadOptions(ensure_alignment=ipc.Alignment.DataTypeSpecific)
        return flight.FlightCallOptions(timeout=timeout, headers=headers, read_options=aligned)


class _DoGet:
    """A `ReadCall` over Flight.

    Nothing else holds Arrow's reader, so that `cancel` can free it. A reader that is cancelled but
    not freed keeps its connection open, and a closing server can wait for that for ever.
    """

    def __init__(
        self,
        reader: flight.FlightStreamReader,
        typed_errors: _TypedErrors,
        on_cancel: Callable[[_DoGet], None],
    ) -> None:
        self._reader: flight.FlightStreamReader | None = reader
        self._typed_errors = typed_errors
        self._on_cancel = on_cancel
        self._read_lock = RLock()
        _grpc_objects.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[pa.RecordBatch, bytes]:
        while True:
            with self._typed_errors, self._read_lock:
                chunk = self._require_reader().read_chunk()
            if chunk.data is not None:
                return chunk.data, bytes(chunk.app_metadata or b"")

    def read_all(self) -> pa.Table:
        # Arrow's own `read_all` sets up a signal handler, which is slow for a small read.
        with self._typed_errors, self._read_lock:
            batches = [chunk.data for chunk in self._require_reader() if chunk.data is not None]
            return pa.Table.from_batches(batches, self._require_reader().schema)

    def cancel(self) -> None:
        if _is_forked:
            return
        if reader := self._reader:
            reader.cancel()
        with self._read_lock:
            self._reader = None
        self._on_cancel(self)

    def _require_reader(self) -> flight.FlightStreamReader:
        if self._reader is None:
            raise flight.FlightCancelledError("the read was cancelled")
        return self._reader


class _DoPut:
    """A `StreamCall` over Flight."""

    def __init__(
        self,
        writer: flight.FlightStreamWriter,
        replies: flight.FlightMetadataReader,
        typed_errors: _TypedErrors,
        keepalive: Keepalive,
    ) -> None:
        self._keepalive = keepalive
        self._writer = writer
        self._replies = replies
        self._typed_errors = typed_errors

    def send(self, batch: pa.RecordBatch | None, metadata: PutMetadata) -> None:
        with self._typed_errors:
            if batch is None:
                self._writer.write_metadata(pa.py_buffer(metadata.encode()))
            else:
                self._writer.write_with_metadata(batch, pa.py_buffer(metadata.encode()))

    def read_reply(self) -> dict[str, Any] | None:
        with self._typed_errors, self._keepalive.during_call():  # a stream always waits here
            body = self._replies.read()
        return None if body is None else check_stream_reply(_decode_reply(body))

    def done_writing(self) -> None:
        with self._typed_errors:
            self._writer.done_writing()

    def close(self) -> None:
        with self._typed_errors:
            self._writer.close()


class _TypedErrors:
    """A block that turns Flight's failures into the server's coded error, or a `TransportError`."""

    def __init__(self, url: str, keepalive: Keepalive) -> None:
        self._url = url
        self._keepalive = keepalive

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, _FLIGHT_FAILURES):
            return
        text = _LIBRARY_SUFFIX.split(str(error.args[0] if error.args else error))[0]
        if coded := parse_coded_error(_LIBRARY_PREFIX.sub("", text)):
            raise coded from None
        self._keepalive.is_in_doubt = True
        failure = TransportError(f"the call to {self._url} failed: {text}")
        failure._is_transient = isinstance(error, _BROKEN_CONNECTION)
        raise failure from error


def _open_client(address: ServerAddress) -> flight.FlightClient:
    if _is_forked:
        raise forked_error()
    options: dict[str, Any] = {
        "tls_root_certs": _read_pem("tls_ca", address.tls_ca),
        "cert_chain": _read_pem("tls_cert", address.tls_cert),
        "private_key": _read_pem("tls_key", address.tls_key),
        "generic_options": grpc_keepalive_options(),
    }
    try:
        client = flight.connect(address.url, **options)
    except pa.ArrowException:
        raise InvalidRequestError(f"{address.url!r} is not a URL like grpc://HOST:PORT") from None
    _grpc_objects.add(client)
    return client


def _call_for_keepalive(
    find_client: ref[flight.FlightClient], headers: Mapping[str, str], timeout: float
) -> bool:
    """Make a call that does nothing, and return False if it times out. A refusal is an answer.

    The client is held weakly, so that gRPC stops as soon as a closed channel is dropped.
    """
    pairs = {**headers, KEEPALIVE_HEADER: "true"}.items()
    encoded: Any = [(name.encode(), value.encode()) for name, value in pairs]
    try:
        if client := find_client():
            client.list_actions(flight.FlightCallOptions(timeout=timeout, headers=encoded))
    except _FLIGHT_FAILURES as error:
        return not isinstance(error, flight.FlightTimedOutError)
    return True


def _read_pem(name: str, pem: Pem | None) -> bytes | None:
    """Return the contents of a PEM argument. Errors do not echo it: it may be a private key."""
    if pem is None:
        return None
    if isinstance(pem, str) and "-----BEGIN" in pem:
        pem = pem.encode()
    try:
        contents = pem if isinstance(pem, bytes) else Path(pem).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read the file of `{name}`: {error.strerror}") from None
    if b"-----BEGIN" not in contents:
        raise InvalidRequestError(f"`{name}` is not in PEM format")
    return contents


def _decode_reply(body: pa.Buffer) -> dict[str, Any]:
    reply: dict[str, Any] = json.loads(body.to_pybytes())
    return reply


# Forks
#
# gRPC's threads are lost in a `fork`. A call in the child would hang, and so would the parent's
# next call. So the child of a process in which gRPC was running refuses to use it.

_grpc_objects: WeakSet[object] = WeakSet()
"""Flight's clients and readers. gRPC runs until the last of them is freed."""
_is_forked = False


def _after_fork() -> None:
    global _is_forked
    for user in _grpc_objects:
        _is_forked = True
        # Freeing it, even as the child exits, would shut the parent's sockets down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(user))


if hasattr(os, "register_at_fork"):  # Windows has no `fork`
    os.register_at_fork(after_in_child=_after_fork)
