"""The Flight service."""

import json
import ssl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from threading import Event
from typing import Any

import pyarrow as pa
from pyarrow import flight

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.core import actions, read, write
from hudi_flight_server.core.stream import OpenStreams
from hudi_flight_server.core.upload import Messages, Upload
from hudi_flight_server.core.watchdog import Watchdog
from hudi_flight_server.flight import sql_door
from hudi_flight_server.flight.descriptors import read_of_descriptor, read_of_ticket, size_of
from hudi_flight_server.flight.middleware import MIDDLEWARE, Call, Calls, NoHandshake
from hudi_flight_server.flight.sql_door import SqlDoor, is_flight_sql
from hudi_flight_server.flight.status import without_flight_errors
from hudi_flight_server.settings import SettingError, Settings, read_file

Context = flight.ServerCallContext


class FlightService(flight.FlightServerBase):
    """It holds no catalog: a handler reaches tables only through its call's view."""

    def __init__(
        self,
        location: str,
        tls: Mapping[str, Any],
        calls: Calls,
        watchdog: Watchdog,
        sql: SqlDoor,
        streams: OpenStreams,
    ) -> None:
        # Calls may arrive as soon as the base class is made.
        self._calls, self._watchdog, self._sql, self._streams = calls, watchdog, sql, streams
        self.closing = Event()
        super().__init__(location, NoHandshake(), middleware={MIDDLEWARE: calls}, **tls)

    def list_flights(self, context: Context, criteria: Any) -> Iterator[flight.FlightInfo]:
        with self._calls.serving(context, "list_tables") as call:
            if criteria:
                raise UnsupportedError("this server does not support criteria in ListFlights")
            yield from read.list_tables(call.catalog)

    def get_flight_info(
        self, context: Context, descriptor: flight.FlightDescriptor
    ) -> flight.FlightInfo:
        is_sql = is_flight_sql(descriptor.command)
        with self._calls.serving(context, "sql" if is_sql else "plan", size_of(descriptor)) as call:
            if is_sql:
                return self._sql.service.plan(call, descriptor)
            return read.plan(call.catalog, read_of_descriptor(descriptor), descriptor)

    def get_schema(  # type: ignore[override]  # the stubs name the wrong result
        self, context: Context, descriptor: flight.FlightDescriptor
    ) -> flight.SchemaResult:
        kind = "sql" if is_flight_sql(descriptor.command) else "schema"
        with (
            without_flight_errors(),
            self._calls.serving(context, kind, size_of(descriptor)) as call,
        ):
            if kind == "sql":
                return flight.SchemaResult(self._sql.service.schema(call, descriptor))
            request = read_of_descriptor(descriptor)
            return flight.SchemaResult(read.schema_of(call.catalog, request))

    def do_get(self, context: Context, ticket: flight.Ticket) -> flight.FlightDataStream:
        raw = ticket.ticket
        is_sql = is_flight_sql(raw)
        with self._calls.serving(context, "sql" if is_sql else "read", len(raw)) as call:
            if is_sql:
                return self._sql.service.stream(call, raw)
            request = read_of_ticket(raw)
            if request.follow:
                call.kind = "follow"
            return read.stream(call, request, self._watchdog, self.closing.is_set)

    def do_put(
        self,
        context: Context,
        descriptor: flight.FlightDescriptor,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.FlightMetadataWriter,
    ) -> None:
        def reply(result: Mapping[str, Any]) -> None:
            writer.write(pa.py_buffer(_json(result)))

        kind = "sql" if is_flight_sql(descriptor.command) else "write"
        with self._calls.serving(context, kind, size_of(descriptor)) as call:
            catalog, messages = call.catalog, Messages(reader, call)
            if kind == "sql":
                writer.write(pa.py_buffer(self._sql.service.put(call, descriptor, messages)))
                return
            request = write.request_of(descriptor)
            if not isinstance(request, str) and request.stream:
                call.kind = "stream"
                self._streams.serve(call, request, request.stream, messages, reply)
                return
            with closing(Upload(messages, catalog.runtime.memory, self._watchdog)) as upload:
                reply(write.put(catalog, request, upload))

    def do_exchange(
        self,
        context: Context,
        descriptor: flight.FlightDescriptor,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.MetadataRecordBatchWriter,
    ) -> None:
        with self._calls.serving(context, "other"):
            raise UnsupportedError("this server does not support DoExchange; use DoGet or DoPut")

    def list_actions(  # type: ignore[override]  # the stubs name the wrong result
        self, context: Context
    ) -> list[flight.ActionType]:
        with self._calls.serving(context, "list_actions"):
            described = actions.descriptions() | sql_door.ACTIONS
            return [flight.ActionType(*action) for action in described.items()]

    def do_action(self, context: Context, action: flight.Action) -> Iterable[bytes]:
        with self._calls.serving(context, "other", action.body.size) as call:
            name, body = _name_of(action), action.body.to_pybytes()
            if name in sql_door.ACTIONS or is_flight_sql(body):
                call.kind = "sql"
                return self._sql.service.act(call, name, body)
            if actions.is_known(name):
                call.kind = name
            return _bodies(call, actions.results(call.catalog, name, body, self.closing.is_set))


def _bodies(call: Call, results: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    with call.coded_errors():
        yield from map(_json, results)


def _name_of(action: flight.Action) -> str:
    """No action has a long name, and looking for the nearest one takes time by the length."""
    try:
        return action.type[:100]
    except UnicodeDecodeError:
        raise InvalidRequestError("the name of the action is not UTF-8") from None


def _json(reply: Mapping[str, Any]) -> bytes:
    return json.dumps(reply).encode()


def tls_arguments(settings: Settings) -> dict[str, Any]:
    """The files are tried first, since gRPC reports any fault in them as a failure to listen."""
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
