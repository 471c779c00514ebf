"""Flight SQL."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.ipc import split_batch
from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import InvalidRequestError, TooLargeError, UnsupportedError
from hudi_flight_engine.runtime.spool import read_whole
from hudi_flight_server.core.upload import Messages, Upload
from hudi_flight_server.core.watchdog import Watchdog
from hudi_flight_server.flight.middleware import Call
from hudi_flight_server.flight.sql_door import is_flight_sql
from hudi_flight_server.flight.sql_messages import ProtoMessage, decode, encode, pack, unpack
from hudi_flight_server.flight.sql_metadata import LISTINGS
from hudi_flight_server.sql import service
from hudi_flight_server.sql.bulk_ingest import ingest
from hudi_flight_server.sql.cancellation import CancellationToken
from hudi_flight_server.sql.execution import Execution
from hudi_flight_server.sql.parameters import normalize_parameters
from hudi_flight_server.sql.sandbox import SandboxPool
from hudi_flight_server.sql.service import StatementHandle
from hudi_flight_server.sql.tables import CATALOG, DEFAULT_SCHEMA, StatementTables

_MOST_CANCELLED = 1024
_DONE = 1
"""The first value of the statuses of cancelling and of closing a session."""
_NOT_CANCELLABLE = 3


class FlightSqlService:
    def __init__(self, runtime: Runtime, watchdog: Watchdog) -> None:
        self._memory = runtime.memory
        self._watchdog = watchdog
        self._sandboxes = SandboxPool(runtime.workers)
        self._cancelled: deque[str] = deque(maxlen=_MOST_CANCELLED)

    def close(self) -> None:
        self._sandboxes.close()

    def plan(self, call: Call, descriptor: flight.FlightDescriptor) -> flight.FlightInfo:
        name, command = unpack(descriptor.command or b"")
        if name in LISTINGS:
            schema, tickets = LISTINGS[name].schema(command), [descriptor.command or b""]
        else:
            schema, handles = service.plan(self._execution(call), _handle(name, command, "Query"))
            tickets = [pack("TicketStatementQuery", handle=one.encode()) for one in handles]
        endpoints = [flight.FlightEndpoint(ticket, []) for ticket in tickets]
        return flight.FlightInfo(schema, descriptor, endpoints, -1, -1)

    def schema(self, call: Call, descriptor: flight.FlightDescriptor) -> pa.Schema:
        name, command = unpack(descriptor.command or b"")
        if name in LISTINGS:
            return LISTINGS[name].schema(command)
        return service.result_schema(self._execution(call), _handle(name, command, "Query").sql)

    def stream(self, call: Call, raw: bytes) -> flight.FlightDataStream:
        name, command = unpack(raw)
        if name in LISTINGS:
            ticket = StatementHandle(
                rows=LISTINGS[name].rows(StatementTables(call.catalog), command)
            )
        elif name == "TicketStatementQuery":
            ticket = StatementHandle.decode(command.handle)
        else:
            raise InvalidRequestError(f"a {name} is not a ticket")
        execution = self._execution(call, ticket)
        batches = service.fetch(execution, ticket)
        first = next(batches)
        messages = self._messages(call, first, batches, execution.cancellation)
        return flight.GeneratorStream(first.schema, messages)

    def put(self, call: Call, descriptor: flight.FlightDescriptor, messages: Messages) -> bytes:
        with closing(Upload(messages, self._memory, self._watchdog)) as upload:
            return self._put(call, *unpack(descriptor.command or b""), upload)

    def _put(self, call: Call, name: str, command: ProtoMessage, upload: Upload) -> bytes:
        if name == "CommandStatementIngest":
            count = ingest(StatementTables(call.catalog), command, upload, call.ingest_ids)
            return encode("DoPutUpdateResult", record_count=count)
        if name == "CommandPreparedStatementQuery":
            bound = replace(StatementHandle.decode(command.handle), rows=self._parameters(upload))
            return encode("DoPutPreparedStatementResult", handle=bound.encode())
        handle = replace(_handle(name, command, "Update"), rows=self._parameters(upload))
        count = service.update(self._execution(call), handle)
        return encode("DoPutUpdateResult", record_count=count)

    def act(self, call: Call, action: str, body: bytes) -> list[bytes]:
        match action:
            case "CreatePreparedStatement":
                _, request = unpack(body, "ActionCreatePreparedStatementRequest")
                return [self._prepare(call, request.query)]
            case "ClosePreparedStatement":
                return []
            case "CancelFlightInfo":
                status = self._cancel(decode("CancelFlightInfoRequest", body).info)
                return [encode("StatusResult", status=status)]
            case "CancelQuery":
                status = self._cancel(unpack(body, "ActionCancelQueryRequest")[1].info)
                return [pack("ActionCancelQueryResult", result=status)]
            case "GetSessionOptions":
                return [get_options()]
            case "SetSessionOptions":
                return [set_options(body)]
            case "CloseSession":
                return [encode("StatusResult", status=_DONE)]
        raise UnsupportedError(f"this server does not support the Flight SQL action {action}")

    def _execution(self, call: Call, ticket: StatementHandle | None = None) -> Execution:
        run, parts = (ticket.run, ticket.parts) if ticket else ("", None)
        seconds, has_left = call.catalog.settings.sql_timeout, call.context.is_cancelled
        control = CancellationToken(seconds, lambda: run in self._cancelled or has_left())
        return Execution(StatementTables(call.catalog, parts), control, self._sandboxes)

    def _prepare(self, call: Call, sql: str) -> bytes:
        result, parameters = service.describe(self._execution(call), sql)
        return pack(
            "ActionCreatePreparedStatementResult",
            handle=StatementHandle(sql).encode(),
            # JDBC takes a statement with no schema for an update.
            dataset_schema=None if result is None else result.serialize().to_pybytes(),
            parameter_schema=parameters.serialize().to_pybytes(),
            is_update=result is None,
        )

    def _parameters(self, upload: Upload) -> pa.Table:
        rows = upload.until_close()
        if rows.nbytes > self._memory.step_bytes:
            raise TooLargeError("the parameters are too large; send fewer rows, or use bulk ingest")
        return normalize_parameters(read_whole(rows))

    def _cancel(self, raw_info: bytes) -> int:
        try:
            endpoints = flight.FlightInfo.deserialize(raw_info).endpoints
        except pa.ArrowException:
            raise InvalidRequestError("the FlightInfo to cancel is malformed") from None
        if not endpoints or not is_flight_sql(raw := endpoints[0].ticket.ticket):
            return _NOT_CANCELLABLE
        name, ticket = unpack(raw)
        if name != "TicketStatementQuery" or not (run := StatementHandle.decode(ticket.handle).run):
            return _NOT_CANCELLABLE
        self._cancelled.append(run)
        return _DONE

    def _messages(
        self,
        call: Call,
        first: pa.RecordBatch,
        rest: Generator[pa.RecordBatch, None, None],
        control: CancellationToken,
    ) -> Iterator[pa.RecordBatch]:
        with call.coded_errors(), closing(rest):
            for message in chain.from_iterable(map(split_batch, chain([first], rest))):
                control.check()
                call.count("sent", message)
                with control.paused(), self._watchdog.waiting_for_client(rest.close):
                    yield message


def _handle(name: str, command: ProtoMessage, purpose: str) -> StatementHandle:
    if name == f"CommandStatement{purpose}":
        return StatementHandle(command.query)
    if name == f"CommandPreparedStatement{purpose}":
        return StatementHandle.decode(command.handle)
    raise InvalidRequestError(f"a {name} does not go with this call")


_OPTIONS = {"catalog": CATALOG, "schema": DEFAULT_SCHEMA}


def get_options() -> bytes:
    options = [{"key": key, "value": {"string_value": text}} for key, text in _OPTIONS.items()]
    return encode("SessionOptions", options=options)


def set_options(body: bytes) -> bytes:
    for option in decode("SessionOptions", body).options:
        if _OPTIONS.get(option.key) != option.value.string_value:
            raise UnsupportedError(
                f'cannot set "{option.key}": there are no sessions, so the catalog is always '
                f'"{CATALOG}" and the schema "{DEFAULT_SCHEMA}"; write schema.table for others'
            )
    return b""  # a result with no errors
