"""The Flight SQL half of each Flight method: it decodes protobuf, calls `sql`, and encodes.

The server keeps no state for a client. A prepared statement's handle and a ticket hold all that
they stand for, so any server can take them.
"""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.ipc import encode_schema
from hudi_flight.protocol.requests import INGEST_ID_HEADER
from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import InvalidRequestError, NotFoundError, UnsupportedError
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.flight.sql_messages import (
    ProtoMessage,
    decode_message,
    encode_message,
    pack,
    unpack,
)
from hudi_flight_server.flight.sql_metadata import (
    METADATA_COMMANDS,
    metadata_rows,
    metadata_schema,
)
from hudi_flight_server.flight.wire import encode_result, is_flight_sql
from hudi_flight_server.sql.bulk_ingest import BulkIngest, run_bulk_ingest
from hudi_flight_server.sql.runner import (
    SqlRunner,
    StatementHandle,
    bind_upload,
    receive_parameters,
)
from hudi_flight_server.sql.tables import CATALOG, DEFAULT_SCHEMA, join_table_name

# Values of Flight's enums
_CANCELLED, _NOT_CANCELLABLE = 1, 3
_SESSION_CLOSED = 1
_CREATE_IF_MISSING = 1
_IF_EXISTS: dict[int, Literal["append", "replace"]] = {2: "append", 3: "replace"}

_SESSION_OPTIONS = {"catalog": CATALOG, "schema": DEFAULT_SCHEMA}
"""Nothing outlasts a call, so each option has the only value that it can have."""


class FlightSqlService:
    """Serves the Flight calls that carry Flight SQL messages."""

    def __init__(self, runtime: Runtime) -> None:
        self._sql = SqlRunner(runtime)

    def close(self) -> None:
        self._sql.close()

    def get_flight_info(self, session: Session, raw: bytes) -> tuple[pa.Schema, list[bytes]]:
        """Plan a statement or a metadata command, and return its schema and tickets."""
        name, command = unpack(raw)
        if name in METADATA_COMMANDS:
            return metadata_schema(name, command), [raw]
        schema, handles = self._sql.plan(session, _decode_statement(name, command, "Query"))
        return schema, [pack("TicketStatementQuery", handle=one.encode()) for one in handles]

    def get_schema(self, session: Session, raw: bytes) -> pa.Schema:
        name, command = unpack(raw)
        if name in METADATA_COMMANDS:
            return metadata_schema(name, command)
        return self._sql.result_schema(session, _decode_statement(name, command, "Query").sql)

    def do_get(self, session: Session, raw: bytes) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Return the schema and the rows of a ticket."""
        name, command = unpack(raw)
        if name in METADATA_COMMANDS:
            ticket = StatementHandle(
                rows=metadata_rows(self._sql.list_catalog(session), name, command)
            )
        elif name == "TicketStatementQuery":
            ticket = StatementHandle.decode(command.handle)
        else:
            raise InvalidRequestError(f"a {name} is not a ticket")
        return self._sql.fetch(session, ticket)

    def do_put(
        self, session: Session, raw: bytes, upload: Upload, headers: Mapping[str, Sequence[str]]
    ) -> bytes:
        """Ingest rows, bind a query's parameters, or run an update. Return the encoded reply."""
        name, command = unpack(raw)
        if name == "CommandStatementIngest":
            request = _decode_ingest(command, headers.get(INGEST_ID_HEADER, ()))
            count = run_bulk_ingest(session, request, upload)
            return encode_message("DoPutUpdateResult", record_count=count)
        if name == "CommandStatementQuery":
            return self._plan_with_parameters(
                session, _decode_statement(name, command, "Query"), upload
            )
        if name == "CommandPreparedStatementQuery":
            handle = StatementHandle.decode(command.handle)
            bound = replace(handle, rows=receive_parameters(session, upload))
            return encode_message("DoPutPreparedStatementResult", handle=bound.encode())
        handle = _decode_statement(name, command, "Update")
        bound = replace(handle, rows=receive_parameters(session, upload))
        return encode_message("DoPutUpdateResult", record_count=self._sql.update(session, bound))

    def do_action(self, session: Session, action: str, body: bytes) -> list[bytes]:
        """Run one of `wire.SQL_ACTIONS`, and return its encoded results."""
        match action:
            case "CreatePreparedStatement":
                _, request = unpack(body, "ActionCreatePreparedStatementRequest")
                return [self._prepare(session, request.query)]
            case "ClosePreparedStatement":
                return []
            case "CancelFlightInfo":
                status = self._cancel(decode_message("CancelFlightInfoRequest", body).info)
                return [encode_message("StatusResult", status=status)]
            case "CancelQuery":
                _, request = unpack(body, "ActionCancelQueryRequest")
                return [pack("ActionCancelQueryResult", result=self._cancel(request.info))]
            case "GetSessionOptions":
                return [_encode_session_options()]
            case "SetSessionOptions":
                _check_session_options(body)
                return [b""]  # a result with no errors
            case "CloseSession":
                return [encode_message("StatusResult", status=_SESSION_CLOSED)]
        raise UnsupportedError(f"this server does not support the Flight SQL action {action}")

    def _plan_with_parameters(
        self, session: Session, handle: StatementHandle, upload: Upload
    ) -> bytes:
        """Our addition to Flight SQL: bind and plan in one call, and answer in JSON."""
        schema, handles = self._sql.plan(session, bind_upload(session, handle, upload))
        tickets = [pack("TicketStatementQuery", handle=one.encode()) for one in handles]
        encoded = [base64.b64encode(ticket).decode() for ticket in tickets]
        return encode_result({"schema": encode_schema(schema), "tickets": encoded})

    def _prepare(self, session: Session, sql: str) -> bytes:
        result, parameters = self._sql.describe(session, sql)
        return pack(
            "ActionCreatePreparedStatementResult",
            handle=StatementHandle(sql).encode(),
            # JDBC takes a statement with no schema for an update.
            dataset_schema=None if result is None else result.serialize().to_pybytes(),
            parameter_schema=parameters.serialize().to_pybytes(),
            is_update=result is None,
        )

    def _cancel(self, raw_info: bytes) -> int:
        """Cancel the query of a serialized FlightInfo, and return the status."""
        try:
            endpoints = flight.FlightInfo.deserialize(raw_info).endpoints
        except pa.ArrowException:
            raise InvalidRequestError("the FlightInfo to cancel is malformed") from None
        if not endpoints or not is_flight_sql(raw := endpoints[0].ticket.ticket):
            return _NOT_CANCELLABLE
        name, ticket = unpack(raw)
        if name != "TicketStatementQuery":
            return _NOT_CANCELLABLE
        is_cancelled = self._sql.cancel(StatementHandle.decode(ticket.handle))
        return _CANCELLED if is_cancelled else _NOT_CANCELLABLE


def _decode_statement(
    name: str, command: ProtoMessage, kind: Literal["Query", "Update"]
) -> StatementHandle:
    """Return the statement of a command, which is plain text or a prepared handle."""
    if name == f"CommandStatement{kind}":
        return StatementHandle(command.query)
    if name == f"CommandPreparedStatement{kind}":
        return StatementHandle.decode(command.handle)
    raise InvalidRequestError(f"a {name} does not go with this call")


def _decode_ingest(command: ProtoMessage, header_ids: Sequence[str]) -> BulkIngest:
    """Decode a bulk ingest. Its request id may come as an option, or in a header."""
    for option in command.options:
        if option.key != "request_id":
            raise InvalidRequestError(f'unknown ingest option "{option.key}"')
    request_ids = {*header_ids, *(option.value for option in command.options)}
    if len(request_ids) > 1:
        raise InvalidRequestError("the request id is given twice")
    if command.temporary:
        raise UnsupportedError("this server has no temporary tables")
    if command.catalog not in ("", CATALOG):
        raise NotFoundError(f'no catalog "{command.catalog}"; there is only "{CATALOG}"')
    options = command.table_definition_options
    return BulkIngest(
        join_table_name([command.schema, command.table] if command.schema else [command.table]),
        create_if_missing=options.if_not_exist == _CREATE_IF_MISSING,
        if_exists=_IF_EXISTS.get(options.if_exists) or "fail",
        request_id=next(iter(request_ids), None),
    )


def _encode_session_options() -> bytes:
    options = [
        {"key": key, "value": {"string_value": value}} for key, value in _SESSION_OPTIONS.items()
    ]
    return encode_message("SessionOptions", options=options)


def _check_session_options(body: bytes) -> None:
    for option in decode_message("SessionOptions", body).options:
        if _SESSION_OPTIONS.get(option.key) != option.value.string_value:
            raise UnsupportedError(
                f'cannot set "{option.key}": there are no sessions, so the catalog is always '
                f'"{CATALOG}" and the schema "{DEFAULT_SCHEMA}"; write schema.table for others'
            )
