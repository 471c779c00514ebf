"""Bulk ingest: the rows of a DoPut as one commit, in a table that may be made for them."""

from collections.abc import Sequence

import pyarrow as pa

from hudi_flight.protocol.flight_sql import INGEST_ID_HEADER
from hudi_flight.protocol.requests import Operation, PutRequest, RowUploadRequest, TableSettings
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    HudiError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
    StorageError,
    UnsupportedError,
)
from hudi_flight_engine.runtime.spool import Spool
from hudi_flight_engine.schema.column_types import type_name
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.core.write import (
    check_first_rows,
    create_with_first_rows,
    was_created_by,
    write_rows,
)
from hudi_flight_server.flight.sql_messages import ProtoMessage
from hudi_flight_server.sql.request_id import RequestId, explain_unknown_outcome
from hudi_flight_server.sql.tables import CATALOG, StatementTables, join_table_name

_CREATE = 1
_APPEND, _REPLACE = 2, 3
"""The values of `if_not_exist` and `if_exists`. Any other means that the call fails."""


def ingest(
    tables: StatementTables, command: ProtoMessage, upload: Upload, header_ids: Sequence[str]
) -> int:
    """`header_ids` are the values of the header that gives the request id."""
    request_id = _request_id(command, header_ids)
    with explain_unknown_outcome(request_id, f"has the header {INGEST_ID_HEADER}"):
        return _ingest(tables, command, upload, request_id)


def _ingest(
    tables: StatementTables, command: ProtoMessage, upload: Upload, request_id: str | None
) -> int:
    """A sure refusal comes before the rows are sent."""
    name, options = _name(command), command.table_definition_options
    may_exist = options.if_exists in (_APPEND, _REPLACE)
    try:
        name = tables.find(name)
    except NotFoundError:
        if options.if_not_exist != _CREATE:
            raise
        tables.session.require(Role.ADMIN, name, " to create it")
        rows = upload.until_close()
        settings = TableSettings(if_not_exists=may_exist)
        create_with_first_rows(tables.session, _first_write(name, request_id), rows, settings)
    else:
        tables.session.require(Role.WRITE, name)
        if not (may_exist or was_created_by(tables.session, name, request_id)):
            raise AlreadyExistsError(f'there is a table "{name}" already')
        rows = upload.until_close()
    if options.if_exists == _REPLACE:
        _replace(tables, name, rows, request_id)
    else:
        _add(tables, name, rows, request_id)
    return rows.num_rows


def _add(tables: StatementTables, name: str, rows: Spool, request_id: str | None = None) -> None:
    with tables.changing(name) as table:
        operation: Operation = "upsert" if table.describe().key else "append"
        write_rows(table, operation, rows, RowUploadRequest(table=name, request_id=request_id))


def _replace(tables: StatementTables, name: str, rows: Spool, request_id: str | None) -> None:
    """With the same columns, the table keeps its key and its history. Otherwise it is made anew."""
    with tables.changing(name) as table:
        old = table.describe()
        if _columns(old.schema) == _columns(rows.schema) or tables.session.is_mounted(name):
            write_rows(
                table, "overwrite_table", rows, RowUploadRequest(table=name, request_id=request_id)
            )
            return
    if old.key or old.partition_by:
        raise SchemaMismatchError(
            f'the rows have other columns or types than "{name}", and a new table would lose its '
            "key and partitions; use INSERT OVERWRITE, or DROP TABLE first"
        )
    RequestId(request_id).refuse_id("an ingest that replaces a table's columns")
    _make_anew(tables, name, rows)


def _make_anew(tables: StatementTables, name: str, rows: Spool) -> None:
    """No commit can do this, so the rows are checked first and the old table is never purged."""
    catalog = tables.session
    check_first_rows(_first_write(name), rows, TableSettings(), catalog.runtime)
    catalog.drop(name, purge=False)
    try:
        catalog.create(name, rows.schema, TableSettings())
        _add(tables, name, rows)
    except HudiError as error:
        raise StorageError(
            f'cannot make "{name}" anew: {error}; the old table is in the warehouse\'s .trash'
        ) from error


def _columns(schema: pa.Schema) -> dict[str, str]:
    return {field.name: type_name(field.type) for field in schema}


def _first_write(name: str, request_id: str | None = None) -> PutRequest:
    return PutRequest(table=name, operation="append", request_id=request_id)


def _request_id(command: ProtoMessage, header_ids: Sequence[str]) -> str | None:
    for option in command.options:
        if option.key != "request_id":
            raise InvalidRequestError(f'unknown ingest option "{option.key}"')
    ids = {*header_ids, *(option.value for option in command.options)}
    if len(ids) > 1:
        raise InvalidRequestError("the request id is given twice")
    return next(iter(ids), None)


def _name(command: ProtoMessage) -> str:
    if command.temporary:
        raise UnsupportedError("this server has no temporary tables")
    if command.catalog not in ("", CATALOG):
        raise NotFoundError(f'no catalog "{command.catalog}"; there is only "{CATALOG}"')
    return join_table_name([command.schema, command.table] if command.schema else [command.table])
