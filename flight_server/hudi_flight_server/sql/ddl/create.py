"""CREATE TABLE, with a list of columns or with a query."""

from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.requests import (
    CreateTableRequest,
    Operation,
    PutRequest,
)
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    InvalidRequestError,
    NotFoundError,
    UnsupportedError,
)
from hudi_flight_server.core.actions import run_action
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.write import create_with_first_rows, was_created_by, write_rows
from hudi_flight_server.sql.catalog.statements import check_no_view
from hudi_flight_server.sql.ddl.settings import parse_settings
from hudi_flight_server.sql.execution import Execution, RowsChanged
from hudi_flight_server.sql.grammar import Create, CreateClauses
from hudi_flight_server.sql.parameters import bind_parameters
from hudi_flight_server.sql.tables import to_table_name


def run_create_table(execution: Execution, tree: Create, parameters: pa.Table) -> RowsChanged:
    """Run CREATE TABLE, with a list of columns or with AS and a query."""
    definition: CreateClauses = tree.meta["definition"]
    name = to_table_name(tree.this)
    execution.tables.session.require(Role.ADMIN, name, " to create it")
    check_no_view(execution, name)
    try:
        existing, request_id = find_existing(execution, name), execution.request.id
        if existing and not was_created_by(execution.tables.session, existing, request_id):
            raise AlreadyExistsError(f'there is a table "{existing}" already')
        if tree.expression:
            query = bind_parameters(tree.expression, parameters)
            return _create_from_query(execution, name, definition, query)
        request = replace(_build_create_request(name, definition), request_id=request_id)
        result = run_action(execution.tables.session, "create_table", request)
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


def _create_from_query(
    execution: Execution, name: str, definition: CreateClauses, query: exp.Expr
) -> RowsChanged:
    """Run CREATE TABLE AS. The query's rows are checked before there is a table."""
    if definition.columns:
        raise UnsupportedError("column definitions with AS; name and cast columns in the query")
    settings = parse_settings(definition, execution.result_schema(query).names)
    session, request = execution.tables.session, execution.request
    operation: Operation = "upsert" if settings.key else "append"
    put = PutRequest(table=name, operation=operation, request_id=request.id)
    with execution.spool(query) as rows:
        execution.cancellation.check()
        create_with_first_rows(session, put, rows, settings)
        with session.writing(name) as table:
            result = write_rows(table, operation, rows, put, request.fingerprint)
    return RowsChanged.from_result(result)


def _build_create_request(name: str, definition: CreateClauses) -> CreateTableRequest:
    if not definition.columns:
        raise InvalidRequestError("CREATE TABLE needs columns, or AS and a query")
    settings = parse_settings(definition, [column.name for column in definition.columns])
    for column in sorted(definition.required - {*settings.key, *settings.ordering}):
        raise UnsupportedError(
            f'NOT NULL on the column "{column}"; only key and ordering columns refuse nulls'
        )
    return CreateTableRequest(table=name, schema=definition.columns, **vars(settings))
