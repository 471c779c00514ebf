"""CREATE [OR REPLACE] TABLE, with a list of columns or with a query."""

from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.requests import CreateTableRequest, Operation, PutRequest, TableSettings
from hudi_flight_engine import Scan, WriteResult
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    UnsupportedError,
)
from hudi_flight_engine.spi import RowData, TransactionConflictError, TransactionRetries
from hudi_flight_server.core.actions import run_action
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.replace import replace_table
from hudi_flight_server.core.write import (
    create_with_first_rows,
    requested_schema,
    was_created_by,
    with_comment,
    write_rows,
)
from hudi_flight_server.sql.catalog.statements import check_no_view
from hudi_flight_server.sql.ddl.settings import parse_settings
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.grammar import Create, CreateClauses
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.tables import StatementTables, TableRead, to_table_name


def run_create_table(execution: Execution, tree: Create, parameters: pa.Table) -> RowsChanged:
    """Run CREATE TABLE in any of its forms."""
    definition: CreateClauses = tree.meta["definition"]
    session, name = execution.tables.session, to_table_name(tree.this)
    session.require(Role.ADMIN, name, " to create it")
    check_no_view(execution, name)
    query = tree.expression and bind_parameters(tree.expression, parameters)
    if query and definition.columns:
        raise UnsupportedError(
            "CREATE TABLE takes either column definitions or AS; name and cast the columns in the "
            "query, or create the table and then INSERT"
        )
    existing = find_existing(execution, name)
    if definition.or_replace:
        return _replace(execution, existing or name, definition, query)
    try:
        if existing and not was_created_by(session, existing, execution.request.id):
            raise AlreadyExistsError(f'there is a table "{existing}" already')
        if query:
            return _create_from_query(execution, name, definition, query)
        request = replace(_build_request(name, definition), request_id=execution.request.id)
        result = run_action(session, "create_table", request)
        return RowsChanged(duplicate=result.get("duplicate", False))
    except AlreadyExistsError:
        if not (definition.if_not_exists and find_existing(execution, name)):
            raise
    return RowsChanged()


def find_existing(execution: Execution, name: str) -> str | None:
    """Return a table's own name, if it exists. An exact name finds even a damaged table."""
    if execution.tables.session.table_exists(name):
        return name
    try:
        return execution.tables.find(name)
    except NotFoundError:
        return None


def _build_request(name: str, definition: CreateClauses) -> CreateTableRequest:
    if not definition.columns:
        raise InvalidRequestError("CREATE TABLE needs columns, or AS and a query")
    settings = parse_settings(definition, [column.name for column in definition.columns])
    return CreateTableRequest(
        table=name, schema=definition.columns, comment=definition.comment, **vars(settings)
    )


def _create_from_query(
    execution: Execution, name: str, definition: CreateClauses, query: exp.Expr
) -> RowsChanged:
    """Run CREATE TABLE AS. The query's rows are checked before there is a table."""
    settings = parse_settings(definition, execution.result_schema(query).names)
    session, request = execution.tables.session, execution.request
    operation: Operation = "upsert" if settings.key else "append"
    put = PutRequest(table=name, operation=operation, request_id=request.id)
    with execution.spool(query) as rows:
        execution.cancellation.check()
        rows.schema = with_comment(rows.schema, definition.comment)
        create_with_first_rows(session, put, rows, settings)
        with session.outside_transaction(), session.writing(name) as table:
            result = write_rows(table, operation, rows, put, request.fingerprint)
    return RowsChanged.from_result(result)


def _replace(
    execution: Execution, name: str, definition: CreateClauses, query: exp.Expr | None
) -> RowsChanged:
    """Run CREATE OR REPLACE TABLE. A query that reads the table runs again if that changes."""
    session, retries = execution.tables.session, TransactionRetries()
    if query is None:
        request = _build_request(name, definition)
        no_rows = requested_schema(request, session.runtime).empty_table()
        return _replace_with_rows(execution, name, no_rows, request, None)
    if earlier := _find_earlier_replacement(execution, name):
        return RowsChanged.from_result(earlier, earlier.num_inserts)
    while True:
        attempt = replace(execution, tables=StatementTables(session))
        settings = parse_settings(definition, attempt.result_schema(query).names)
        with attempt.spool(query) as rows:
            rows.schema = with_comment(rows.schema, definition.comment)
            tables = attempt.tables
            read = tables.snapshot(TableRead(name)).scan if tables.has_read(name) else None
            try:
                return _replace_with_rows(attempt, name, rows, settings, read)
            except TransactionConflictError as conflict:
                if session.transaction_id:  # whose snapshot would be the same every time
                    raise ConflictError(
                        f'"{name}" has changed since the transaction first read it; roll the '
                        "transaction back, and run it again"
                    ) from None
                retries.note_conflict(conflict)


def _find_earlier_replacement(execution: Execution, name: str) -> WriteResult | None:
    """Recognize a repeat before its query runs, which may name columns that are gone by now."""
    session, request = execution.tables.session, execution.request
    if not (request.id and request.fingerprint and session.table_exists(name)):
        return None
    return session.table(name).find_earlier_replacement(request.id, request.fingerprint)


def _replace_with_rows(
    execution: Execution, name: str, rows: RowData, settings: TableSettings, read: Scan | None
) -> RowsChanged:
    execution.cancellation.check()
    result = replace_table(
        execution.tables.session,
        name,
        rows,
        settings,
        read=read,
        request_id=execution.request.id,
        fingerprint=execution.request.fingerprint,
        check=execution.cancellation.check,
    )
    return RowsChanged.from_result(result, result.num_inserts)
