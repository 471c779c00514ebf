"""The Flight service, which has a handler for each of Flight's methods.

A handler opens its call's session, decodes the request, runs an operation of `core`, and encodes
the result. Flight SQL shares these methods, and its messages go on to `sql_service`.
"""

from __future__ import annotations

import os
import ssl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import chain, islice
from tempfile import TemporaryDirectory
from threading import Lock
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.requests import PutRequest
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.core import actions, read, write
from hudi_flight_server.core.follow import Follower
from hudi_flight_server.core.manager import SessionManager
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.flight import wire
from hudi_flight_server.flight.keepalive import KeepalivePort
from hudi_flight_server.flight.middleware import (
    MIDDLEWARE_KEY,
    EmptyHandshake,
    FlightCallFactory,
    current_call,
    hiding_flight_tracebacks,
)
from hudi_flight_server.settings import SettingError, Settings, read_file

if TYPE_CHECKING:
    from hudi_flight_server.flight.sql_service import FlightSqlService


class FlightService(flight.FlightServerBase):
    """Listens for Flight calls from when it is made until `close`."""

    def __init__(self, manager: SessionManager) -> None:
        # Calls may arrive as soon as the base class is made, so these come first.
        self._manager = manager
        self._sql_service: FlightSqlService | None = None
        self._sql_lock = Lock()

        settings = manager.settings
        tls = _load_tls_options(settings)
        # With the plain scheme, Arrow would ignore the certificates.
        address = f"{'grpc+tls' if tls else 'grpc'}://{settings.url_host}"
        with ExitStack() as parts:
            if settings.keepalive is None:
                failure = (
                    f"cannot listen on {settings.url_host}:{settings.port}; "
                    "is the port in use, or the host not this machine?"
                )
                self._listen(f"{address}:{settings.port}", tls, failure)
                parts.callback(self.shutdown)
                port = self.port
            else:
                port = self._listen_behind_keepalive_port(parts, settings.keepalive)
            self._parts = parts.pop_all()
        self.url = f"{address}:{port}"

    def close(self) -> None:
        """Stop listening, and wait for the calls in flight."""
        self._parts.close()
        if self._sql_service:
            self._sql_service.close()

    def do_get(
        self, context: flight.ServerCallContext, ticket: flight.Ticket
    ) -> flight.FlightDataStream:
        """Send the rows of a read."""
        call, raw = current_call(context), ticket.ticket
        is_sql = wire.is_flight_sql(raw)
        with call.serving(context, "sql" if is_sql else "read", len(raw)) as session:
            if is_sql:
                schema, batches = self._sql().do_get(session, raw)
                return flight.GeneratorStream(schema, call.stream(session, batches))
            request = wire.decode_ticket(raw)
            options = pa.ipc.IpcWriteOptions(compression=request.compression)
            if request.follow:
                call.kind = "follow"
                follower = Follower(session, request)
                messages = wire.encode_checkpoints(follower.schema, follower.send_batches())
                return flight.GeneratorStream(
                    follower.schema, call.stream(session, messages), options
                )
            schema, batches = read.open_read(session, request)
            # Most look-ups fit in one message, which Arrow can send with no more calls to Python.
            first = list(islice(batches, 2)) if request.keys or request.plan else None
            if first is not None and len(first) < 2:
                return flight.RecordBatchStream(pa.Table.from_batches(first, schema), options)
            rest = chain(first, batches) if first else batches
            messages = wire.encode_batches(schema, rest, options)
            return flight.GeneratorStream(schema, call.stream(session, messages), options)

    def do_put(
        self,
        context: flight.ServerCallContext,
        descriptor: flight.FlightDescriptor,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.FlightMetadataWriter,
    ) -> None:
        """Write uploaded rows as one commit, or as many if the request is a stream."""

        def reply(result: Mapping[str, Any]) -> None:
            writer.write(pa.py_buffer(wire.encode_result(result)))

        call, command = current_call(context), descriptor.command or b""
        is_sql, size = wire.is_flight_sql(command), wire.descriptor_size(descriptor)
        source = wire.DoPutSource(reader)
        with (
            call.serving(context, "sql" if is_sql else "write", size) as session,
            closing(Upload(session, source)) as upload,
        ):
            if is_sql:
                result = self._sql().do_put(session, command, upload, call.headers)
                writer.write(pa.py_buffer(result))
            elif (name := wire.decode_path(descriptor)) is not None:
                reply(write.put_by_name(session, name, upload))
            elif (request := PutRequest.decode(command)).stream:
                call.kind = "stream"
                self._manager.streams.serve(session, request, source, reply)
            else:
                reply(write.put(session, request, upload))

    def do_action(
        self, context: flight.ServerCallContext, action: flight.Action
    ) -> Iterable[bytes]:
        """Run one of the actions in `core.actions`, or one of Flight SQL's."""
        call = current_call(context)
        with call.serving(context, "other", action.body.size) as session:
            name, body = wire.decode_action_name(action), action.body.to_pybytes()
            if name in wire.SQL_ACTIONS or wire.is_flight_sql(body):
                call.kind = "sql"
                return self._sql().do_action(session, name, body)
            if actions.is_action(name):
                call.kind = name
            request = actions.find_request_type(name).decode(body)
            results = actions.stream_action(session, name, request)
            return call.stream(session, map(wire.encode_result, results))

    def get_flight_info(
        self, context: flight.ServerCallContext, descriptor: flight.FlightDescriptor
    ) -> flight.FlightInfo:
        """Plan a read, and return its schema and a ticket for each of its parts."""
        call, command = current_call(context), descriptor.command or b""
        is_sql, size = wire.is_flight_sql(command), wire.descriptor_size(descriptor)
        with call.serving(context, "sql" if is_sql else "plan", size) as session:
            if is_sql:
                schema, tickets = self._sql().get_flight_info(session, command)
            else:
                schema, parts = read.split_read(session, wire.decode_read_descriptor(descriptor))
                tickets = [part.encode() for part in parts]
            return wire.encode_flight_info(schema, descriptor, tickets)

    def get_schema(  # type: ignore[override]  # the stubs name the wrong result
        self, context: flight.ServerCallContext, descriptor: flight.FlightDescriptor
    ) -> flight.SchemaResult:
        call, command = current_call(context), descriptor.command or b""
        is_sql, size = wire.is_flight_sql(command), wire.descriptor_size(descriptor)
        with (
            hiding_flight_tracebacks(),
            call.serving(context, "sql" if is_sql else "schema", size) as session,
        ):
            if is_sql:
                return flight.SchemaResult(self._sql().get_schema(session, command))
            request = wire.decode_read_descriptor(descriptor)
            return flight.SchemaResult(read.read_result_schema(session, request))

    def list_flights(
        self, context: flight.ServerCallContext, criteria: Any
    ) -> Iterator[flight.FlightInfo]:
        """List the tables that the user may read."""
        with current_call(context).serving(context, "list_tables") as session:
            if criteria:
                raise UnsupportedError(
                    "this server does not support criteria in ListFlights; leave them out, and "
                    "filter the list"
                )
            for name, schema in read.list_tables(session):
                descriptor = flight.FlightDescriptor.for_path(name)
                yield wire.encode_flight_info(schema, descriptor, [name.encode()])

    def list_actions(  # type: ignore[override]  # the stubs name the wrong result
        self, context: flight.ServerCallContext
    ) -> list[flight.ActionType]:
        if context.get_middleware(MIDDLEWARE_KEY) is None:  # a client's keepalive
            return []
        with current_call(context).serving(context, "list_actions"):
            descriptions = actions.describe_actions() | wire.SQL_ACTIONS
            return [flight.ActionType(name, text) for name, text in descriptions.items()]

    def do_exchange(
        self,
        context: flight.ServerCallContext,
        descriptor: flight.FlightDescriptor,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.MetadataRecordBatchWriter,
    ) -> None:
        with current_call(context).serving(context, "other"):
            raise UnsupportedError("this server does not support DoExchange; use DoGet or DoPut")

    def _listen(self, location: str, tls: Mapping[str, Any], failure: str) -> None:
        middleware: Any = {MIDDLEWARE_KEY: FlightCallFactory(self._manager)}
        try:
            super().__init__(location, EmptyHandshake(), middleware=middleware, **tls)
        except pa.ArrowException as error:
            raise InvalidRequestError(failure) from error

    def _listen_behind_keepalive_port(self, parts: ExitStack, interval_seconds: float) -> int:
        """Listen on a socket that only this user can reach, and return the port in front of it."""
        folder = parts.enter_context(TemporaryDirectory(prefix="hudi-socket-"))
        path = os.path.join(folder, "flight")
        front = KeepalivePort(self._manager.settings, path, interval_seconds)
        parts.callback(front.close)
        failure = f"--keepalive cannot make a socket at {path}; set TMPDIR to a shorter path"
        self._listen(f"grpc+unix://{quote(path)}", {}, failure)
        parts.callback(self.shutdown)
        parts.callback(front.stop_listening)
        return front.port

    def _sql(self) -> FlightSqlService:
        """Load Flight SQL on first use, since DuckDB, sqlglot and protobuf are slow to import."""
        with self._sql_lock:
            if self._sql_service is None:
                from hudi_flight_server.flight.sql_service import FlightSqlService

                self._sql_service = FlightSqlService(self._manager.runtime)
            return self._sql_service


def _load_tls_options(settings: Settings) -> dict[str, Any]:
    """Read the TLS files into the arguments that Arrow's server takes.

    They are tried out first, since gRPC reports any fault in them as a failure to listen.
    """
    if not (settings.tls_cert and settings.tls_key):
        return {}
    pair = read_file(settings.tls_cert, "--tls-cert"), read_file(settings.tls_key, "--tls-key")
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        trial.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError:
        raise SettingError(
            "--tls-cert and --tls-key: expected a PEM certificate and its own, unencrypted key"
        ) from None
    if not settings.tls_client_ca:
        return {"tls_certificates": [pair]}
    authority = read_file(settings.tls_client_ca, "--tls-client-ca")
    try:
        trial.load_verify_locations(settings.tls_client_ca)
    except ssl.SSLError:
        raise SettingError("--tls-client-ca: expected PEM certificates") from None
    return {"tls_certificates": [pair], "verify_client": True, "root_certificates": authority}
