"""Bulk ingest: the rows of an upload as one commit, to a table that may be created for them.

This is what `adbc_ingest`, pandas' `to_sql` and Polars' `write_database` use.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import pyarrow as pa

from hudi_flight.protocol.requests import (
    INGEST_ID_HEADER,
    PutRequest,
    RowUploadRequest,
    TableSettings,
)
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    NotFoundError,
    SchemaMismatchError,
)
from hudi_flight_engine.spi import Spool, name_columns, type_name
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.replace import replace_table
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.core.write import (
    create_with_first_rows,
    open_append_spool,
    receive_for_table,
    upsert_or_append,
    was_created_by,
    write_rows,
)
from hudi_flight_server.sql.execution import explain_unknown_outcome
from hudi_flight_server.sql.tables import StatementTables


@dataclass(frozen=True)
class BulkIngest:
    """Which table an ingest writes to, and what it does if that is missing or is there."""

    table: str
    create_if_missing: bool
    if_exists: Literal["fail", "append", "replace"]
    request_id: str | None = None


def run_bulk_ingest(session: Session, request: BulkIngest, upload: Upload) -> int:
    """Receive the upload and write it. Return the number of its rows."""
    with explain_unknown_outcome(request.request_id, f"has the header {INGEST_ID_HEADER}"):
        name, rows = _receive_rows(session, request, upload)
        if request.if_exists == "replace":
            _replace_rows(session, name, rows, request.request_id)
        else:
            upsert_or_append(session, name, rows, request.request_id)
        return rows.num_rows


def _receive_rows(session: Session, request: BulkIngest, upload: Upload) -> tuple[str, Spool]:
    """Return the table's own name and the rows, and create the table if it is missing.

    Whatever is sure to be refused is refused before the client sends its rows.
    """
    may_exist = request.if_exists != "fail"
    try:
        name = StatementTables(session).find(request.table)
    except NotFoundError:
        if not request.create_if_missing:
            raise
        session.require(Role.ADMIN, request.table, " to create it")
        put = PutRequest(table=request.table, operation="append", request_id=request.request_id)
        settings = TableSettings(if_not_exists=may_exist)
        upload.if_large(partial(open_append_spool, session, put, settings))
        rows = upload.receive_until_close()
        create_with_first_rows(session, put, rows, settings)
        return request.table, rows
    session.require(Role.WRITE, name)
    if not (may_exist or was_created_by(session, name, request.request_id)):
        raise AlreadyExistsError(f'there is a table "{name}" already')
    if request.if_exists == "replace":
        return name, upload.receive_until_close()
    return name, receive_for_table(session, name, upload)


def _replace_rows(session: Session, name: str, rows: Spool, request_id: str | None) -> None:
    """Overwrite the table, which keeps its key and history. With other columns, replace it."""
    with session.writing(name) as table:
        old = table.describe()
        if _has_same_columns(old.schema, rows.schema) or session.is_mounted(name):
            options = RowUploadRequest(table=name, request_id=request_id)
            write_rows(table, "overwrite_table", rows, options)
            return
    if old.key or old.partition_by:
        raise SchemaMismatchError(
            f'the rows have other columns or types than "{name}", and a new table would lose its '
            "key and partitions; use INSERT OVERWRITE, or CREATE OR REPLACE TABLE first"
        )
    replace_table(session, name, rows, TableSettings(), request_id=request_id)


def _has_same_columns(table: pa.Schema, rows: pa.Schema) -> bool:
    """Whether the names and the types match, in any order. A column of only nulls fits any type."""
    sent = name_columns(rows)
    return sorted(sent.names) == sorted(table.names) and all(
        one.type == pa.null() or type_name(one.type) == type_name(table.field(one.name).type)
        for one in sent
    )
