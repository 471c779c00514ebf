"""The Flight SQL half of each Flight method: it decodes protobuf, calls `sql`, and encodes.

The server keeps no state for a client. A prepared statement's handle and a ticket hold all that
they stand for, and what a connection remembers is in the warehouse, so any server can take a call.
"""

import base64
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.connections import ConnectionRequest, no_savepoints_error
from hudi_flight.protocol.ipc import encode_schema
from hudi_flight.protocol.requests import INGEST_ID_HEADER
from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_server.core.actions import run_action
from hudi_flight_server.core.connections import Scope
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.core.warehouse import DEFAULT_SCHEMA
from hudi_flight_server.flight.sql_bindings import RecentBindings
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
from hudi_flight_server.sql.scope import check_catalog, use_schema
from hudi_flight_server.sql.tables import CATALOG, join_table_name
from hudi_flight_server.sql.transactions import (
    begin_connection_transaction,
    end_transaction,
    join_transaction,
)

# Values of Flight's enums
_CANCELLED, _NOT_CANCELLABLE = 1, 3
_SESSION_CLOSED = 1
_COMMIT, _ROLLBACK = 1, 2
_CREATE_IF_MISSING = 1
_IF_EXISTS: dict[int, Literal["append", "replace"]] = {2: "append", 3: "replace"}


class FlightSqlService:
    """Serves the Flight calls that carry Flight SQL messages."""

    def __init__(self, runtime: Runtime) -> None:
        self._sql = SqlRunner(runtime)
        self._bindings = RecentBindings()

    def close(self) -> None:
        self._sql.close()

    def get_flight_info(self, session: Session, raw: bytes) -> tuple[pa.Schema, list[bytes]]:
        """Plan a statement or a metadata command, and return its schema and tickets."""
        name, command = unpack(raw)
        if name in METADATA_COMMANDS:
            return metadata_schema(name, command), [raw]
        statement = _decode_statement(session, name, command, "Query")
        schema, handles = self._sql.plan(session, self._bindings.apply(statement))
        return schema, [pack("TicketStatementQuery", handle=one.encode()) for one in handles]

    def get_schema(self, session: Session, raw: bytes) -> pa.Schema:
        name, command = unpack(raw)
        if name in METADATA_COMMANDS:
            return metadata_schema(name, command)
        return self._sql.result_schema(session, _decode_statement(session, name, command, "Query"))

    def do_get(self, session: Session, raw: bytes) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Return the schema and the rows of a ticket."""
        name, command = unpack(raw)
        if name in METADATA_COMMANDS:
            ticket = StatementHandle(
                rows=metadata_rows(session, self._sql.list_catalog(session), name, command)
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
            join_transaction(session, command.transaction_id)
            request = _decode_ingest(session, command, headers.get(INGEST_ID_HEADER, ()))
            count = run_bulk_ingest(session, request, upload)
            return encode_message("DoPutUpdateResult", record_count=count)
        if name == "CommandStatementQuery":
            return self._plan_with_parameters(
                session, _decode_statement(session, name, command, "Query"), upload
            )
        if name == "CommandPreparedStatementQuery":
            handle = StatementHandle.decode(command.handle)
            bound = replace(handle, rows=receive_parameters(session, upload))
            self._bindings.remember(bound)
            return encode_message("DoPutPreparedStatementResult", handle=bound.encode())
        handle = _decode_statement(session, name, command, "Update")
        bound = replace(handle, rows=receive_parameters(session, upload))
        return encode_message("DoPutUpdateResult", record_count=self._sql.update(session, bound))

    def do_action(self, session: Session, action: str, body: bytes) -> list[bytes]:
        """Run one of `wire.SQL_ACTIONS`, and return its encoded results."""
        match action:
            case "CreatePreparedStatement":
                _, request = unpack(body, "ActionCreatePreparedStatementRequest")
                return [self._prepare(session, _follow_connection(session, _to_handle(request)))]
            case "ClosePreparedStatement":
                return []
            case "BeginTransaction":
                id = _begin_transaction(session)
                return [pack("ActionBeginTransactionResult", transaction_id=id)]
            case "EndTransaction":
                _end_transaction(session, unpack(body, "ActionEndTransactionRequest")[1])
                return []
            case "BeginSavepoint" | "EndSavepoint":
                raise no_savepoints_error()
            case "CancelFlightInfo":
                status = self._cancel(decode_message("CancelFlightInfoRequest", body).info)
                return [encode_message("StatusResult", status=status)]
            case "CancelQuery":
                _, request = unpack(body, "ActionCancelQueryRequest")
                return [pack("ActionCancelQueryResult", result=self._cancel(request.info))]
            case "GetSessionOptions":
                return [_encode_session_options(session)]
            case "SetSessionOptions":
                _set_session_options(session, body)
                return [b""]  # a result with no errors
            case "CloseSession":
                run_action(session, "close_connection", ConnectionRequest())
                return [encode_message("StatusResult", status=_SESSION_CLOSED)]
        raise UnsupportedError(
            f"the Flight SQL action {action} is not supported; use one that ListActions lists"
        )

    def _plan_with_parameters(
        self, session: Session, handle: StatementHandle, upload: Upload
    ) -> bytes:
        """Our addition to Flight SQL: bind and plan in one call, and answer in JSON."""
        schema, handles = self._sql.plan(session, bind_upload(session, handle, upload))
        tickets = [pack("TicketStatementQuery", handle=one.encode()) for one in handles]
        encoded = [base64.b64encode(ticket).decode() for ticket in tickets]
        return encode_result({"schema": encode_schema(schema), "tickets": encoded})

    def _prepare(self, session: Session, statement: StatementHandle) -> bytes:
        result, parameters = self._sql.describe(session, statement)
        handle = replace(statement, scope=session.connection.scope, run=uuid.uuid4().hex)
        return pack(
            "ActionCreatePreparedStatementResult",
            handle=handle.encode(),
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
    session: Session, name: str, command: ProtoMessage, kind: Literal["Query", "Update"]
) -> StatementHandle:
    """Return the statement of a command, which is plain text or a prepared handle."""
    if name == f"CommandStatement{kind}":
        statement = _to_handle(command)
    elif name == f"CommandPreparedStatement{kind}":
        statement = StatementHandle.decode(command.handle)
    else:
        raise InvalidRequestError(f"a {name} does not go with this call")
    return _follow_connection(session, statement)


def _to_handle(command: ProtoMessage) -> StatementHandle:
    return StatementHandle(command.query, transaction_id=command.transaction_id or None)


def _follow_connection(session: Session, statement: StatementHandle) -> StatementHandle:
    """Let a statement from ADBC mean what it would if it were prepared now.

    Its cursors prepare each text unasked, and reuse that for as long as the text is the same, even
    after a commit.
    """
    connection = session.connection
    if connection.client.driver == "adbc" and connection.state.used_at is not None:
        return replace(statement, scope=None, transaction_id=None)
    return statement


def _begin_transaction(session: Session) -> str:
    """ADBC does not name its transaction in a bulk ingest, so that is made the connection's."""
    if session.connection.client.driver == "adbc":
        return begin_connection_transaction(session, autocommit=False)
    return session.begin_transaction()


def _end_transaction(session: Session, request: ProtoMessage) -> None:
    if request.action not in (_COMMIT, _ROLLBACK):
        raise InvalidRequestError("EndTransaction must say whether to commit or to roll back")
    state = session.connection.state
    # A COMMIT in SQL may have put another in the place of the one that ADBC knows.
    own = None if state.autocommit else state.transaction_id
    end_transaction(session, own or request.transaction_id, commit=request.action == _COMMIT)
    if own:  # not after a failure, or the statements that follow would commit by themselves
        session.connection.update(transaction_id=None, autocommit=True)


def _decode_ingest(
    session: Session, command: ProtoMessage, header_ids: Sequence[str]
) -> BulkIngest:
    """Decode a bulk ingest. Its request id may come as an option, or in a header."""
    for option in command.options:
        if option.key != "request_id":
            raise InvalidRequestError(f'unknown ingest option "{option.key}"')
    request_ids = {*header_ids, *(option.value for option in command.options)}
    if len(request_ids) > 1:
        raise InvalidRequestError("the request id is given twice")
    check_catalog(command.catalog)
    options = command.table_definition_options
    return BulkIngest(
        _name_ingested_table(session, command),
        create_if_missing=options.if_not_exist == _CREATE_IF_MISSING,
        if_exists=_IF_EXISTS.get(options.if_exists) or "fail",
        request_id=next(iter(request_ids), None),
    )


def _name_ingested_table(session: Session, command: ProtoMessage) -> str:
    """An ingest says whether its table is temporary, so none shadows another here."""
    connection = session.connection
    connection.allows_temporary_tables = True
    scope = connection.scope if command.schema else Scope(connection.scope.schema)
    parts = [command.schema, command.table] if command.schema else [command.table]
    qualify = connection.name_temporary_table if command.temporary else scope.qualify
    return join_table_name(qualify(parts))


def _encode_session_options(session: Session) -> bytes:
    values = {"catalog": CATALOG, "schema": session.connection.schema}
    options = [{"key": key, "value": {"string_value": value}} for key, value in values.items()]
    return encode_message("SessionOptions", options=options)


def _set_session_options(session: Session, body: bytes) -> None:
    options = decode_message("SessionOptions", body).options
    values = {option.key: option.value.string_value for option in options}
    for key in sorted(values.keys() - {"catalog", "schema"}):
        raise UnsupportedError(f'there is no session option "{key}"; set "catalog" or "schema"')
    check_catalog(values.get("catalog", ""))
    if "schema" in values:
        use_schema(session, values["schema"] or DEFAULT_SCHEMA)
