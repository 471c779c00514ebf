"""The operations that write rows as one commit, and that create a table for its first rows.

`put` is the main path. Writes reach the engine side by side, with no queue here, so that it can
put several of them into one commit.

A table is never removed because its first write failed: by then another server may have written
to it, and the write itself may yet take effect. The rows are checked beforehand instead.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from hudi_flight.protocol.ipc import decode_schema
from hudi_flight.protocol.requests import (
    ColumnSpec,
    CreateTableRequest,
    IdempotentRequest,
    Operation,
    PutRequest,
    RowChangeRequest,
    RowUploadRequest,
    TableSettings,
)
from hudi_flight_engine import ColumnAttributes, Runtime, Table, WriteResult
from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, StorageError
from hudi_flight_engine.spi import (
    Author,
    CommitOptions,
    RowData,
    SchemaOptions,
    SequenceUpdate,
    Spool,
    WriteOptions,
    WriteRows,
    compute_fingerprint,
    dry_run_write,
    name_columns,
    parse_type,
    with_names,
)
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.catalog import create_table_at
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload

# The table properties by which a repeated request knows that it created the table itself.
_CREATING_REQUEST = "hoodie.flight.creating.request"
_CREATING_FINGERPRINT = "hoodie.flight.creating.fingerprint"


def put(session: Session, request: PutRequest, upload: Upload) -> dict[str, Any]:
    """Receive an upload and commit it, or stage it if the request names a transaction."""
    # Whatever is sure to be refused is refused before the client sends its rows.
    session.require(Role.WRITE, request.table)
    check_write_options(request.operation, request)
    progress = SequenceUpdate(request.writer_id, request.sequence, sequence_moves(request))
    new_table_settings = check_destination(session, request)
    if new_table_settings:
        progress.check({})  # a new table has no writer sequences to move from

    may_prepare = request.operation in ("append", "upsert") and not request.partial
    if may_prepare and request.transaction is None:
        upload.if_large(partial(open_append_spool, session, request, new_table_settings))
    rows = upload.receive_until_end(request.rows)
    if new_table_settings:
        create_with_first_rows(session, request, rows, new_table_settings)
    with session.writing(request.table) as table:
        if request.transaction is None:
            result = write_rows(table, request.operation, rows, request)
            renames = describe_renames(rows.schema) if new_table_settings else ()
            return asdict(replace(result, warnings=(*result.warnings, *renames)))
        part = table.stage(
            request.transaction,
            request.operation,
            with_default_schema(rows, table),
            partial=request.partial,
            **schema_options(request),
        )
        return {"part": part}


def put_by_name(session: Session, name: str, upload: Upload) -> dict[str, Any]:
    """Receive and commit the upload of a generic tool, which can give only the table's name."""
    session.require(Role.WRITE, name)
    session.table(name)  # a wrong name fails before the upload, not after it
    return asdict(upsert_or_append(session, name, receive_for_table(session, name, upload)))


def receive_for_table(session: Session, name: str, upload: Upload) -> Spool:
    """Receive the upload of a generic tool, for `upsert_or_append`."""

    def open_spool(schema: pa.Schema) -> Spool:
        table = session.table(name)
        return table.upsert_spool(schema) if table.describe().key else table.append_spool(schema)

    upload.if_large(open_spool)
    return upload.receive_until_close()


def open_append_spool(
    session: Session, request: PutRequest, new_table: TableSettings | None, schema: pa.Schema
) -> Spool:
    """Return a spool that prepares a large append or upsert. The table may be yet to create."""
    open_spool = Table.upsert_spool if request.operation == "upsert" else Table.append_spool
    if new_table is None:
        return open_spool(session.table(request.table), schema, **schema_options(request))
    with _scratch_folder() as folder:
        table = create_table_at(folder, schema, new_table, session.runtime, Author())
        return open_spool(table, schema, **schema_options(request))


def upsert_or_append(
    session: Session, name: str, rows: RowData, request_id: str | None = None
) -> WriteResult:
    """Upsert the rows if the table has a key, and append them otherwise."""
    with session.writing(name) as table:
        operation: Operation = "upsert" if table.describe().key else "append"
        return write_rows(
            table, operation, rows, RowUploadRequest(table=name, request_id=request_id)
        )


def write_rows(
    table: Table,
    operation: Operation,
    rows: RowData,
    request: RowUploadRequest,
    fingerprint: str | None = None,
) -> WriteResult:
    """Commit rows with the options of a request, to a table from `Session.writing`.

    A `fingerprint` stands for the rows when a repeat of the request is compared with it.
    """
    check_write_options(operation, request)
    rows = with_default_schema(rows, table)
    if operation == "delete":
        return table.delete(rows, **commit_options(request))
    options: WriteOptions = {
        **commit_options(request),
        **schema_options(request),
        "fingerprint": fingerprint,
    }
    match operation:
        case "upsert":
            return table.upsert(rows, partial=request.partial, **options)
        case "append":
            return table.append(rows, **options)
        case "overwrite":
            return table.overwrite(rows, **options)
        case "overwrite_table":
            return table.overwrite_table(rows, **options)


def check_write_options(operation: Operation, request: RowUploadRequest) -> None:
    """Refuse options that mean nothing for the operation."""
    if request.partial and operation != "upsert":
        raise InvalidRequestError(f'"partial" is for upsert, not for {operation}')
    if operation == "delete" and (request.schema_strategy or request.drop_unknown_columns):
        raise InvalidRequestError(
            '"schema_strategy" and "drop_unknown_columns" are not for delete, which stores no rows'
        )


def with_default_schema(rows: RowData, table: Table) -> RowData:
    """Give the table's columns to an upload that has neither rows nor columns."""
    return rows if rows.schema or rows.num_rows else table.describe().schema.empty_table()


def commit_options(request: RowChangeRequest) -> CommitOptions:
    """Return a request's message, id and sequences, as the engine's writes take them."""
    return {
        "message": request.message,
        "request_id": request.request_id,
        "writer_id": request.writer_id,
        "sequence": request.sequence,
        "advance": sequence_moves(request),
    }


def schema_options(request: RowUploadRequest) -> SchemaOptions:
    """Return what a request wants done with unknown columns, as the engine's writes take it."""
    return {
        "schema_strategy": request.schema_strategy,
        "drop_unknown_columns": request.drop_unknown_columns,
    }


def sequence_moves(request: RowChangeRequest) -> dict[str, tuple[int | None, int]]:
    """Return the old and the new sequence of each writer that the request advances."""
    return {writer: (move.from_, move.to) for writer, move in (request.advance or {}).items()}


# Creating tables


def requested_schema(request: CreateTableRequest, runtime: Runtime) -> pa.Schema:
    """Return the schema that a request asks for, with its attributes in the metadata."""
    if isinstance(request.schema, str):
        return with_comment(decode_schema(request.schema), request.comment)
    runtime.limits.check_columns(len(request.schema))
    columns = [
        pa.field(one.name, parse_type(one.type), metadata=_attributes(one).to_metadata())
        for one in request.schema
    ]
    return with_comment(pa.schema(columns), request.comment)


def with_comment(schema: pa.Schema, comment: str | None) -> pa.Schema:
    """Return the schema for a new table that has this comment."""
    return schema.with_metadata(ColumnAttributes(comment).to_metadata()) if comment else schema


def _attributes(column: ColumnSpec) -> ColumnAttributes:
    return ColumnAttributes(column.comment, column.not_null, column.default)


def check_destination(session: Session, request: PutRequest) -> TableSettings | None:
    """Check that an upload's table exists or may be created. If it must be, return its settings."""
    if request.create and _must_create(session, request, request.create):
        return request.create
    session.table(request.table)
    return None


def create_with_first_rows(
    session: Session, request: PutRequest, first_rows: RowData, settings: TableSettings
) -> None:
    """Create an empty table with the rows' schema, unless writing them to it would fail."""
    check_first_rows(request, first_rows, settings, session.runtime)
    create_table_once(session, request, first_rows.schema, settings)


def describe_renames(schema: pa.Schema) -> tuple[str, ...]:
    """Return the warning, if any, that a new table has other names for some of these columns."""
    pairs = zip(schema.names, name_columns(schema).names, strict=True)
    renames = [f'"{label}" is named {name}' for label, name in pairs if label != name]
    return (f"Hudi does not allow every name, so {', '.join(renames)}",) if renames else ()


def check_first_rows(
    request: PutRequest, rows: RowData, settings: TableSettings, runtime: Runtime
) -> None:
    """Raise what writing the rows to a new table would, by a dry run in a scratch folder."""
    write = WriteRows(
        request.operation,
        with_names(rows, name_columns(rows.schema)),
        request.partial,
        request.schema_strategy,
        request.drop_unknown_columns,
    )
    with _scratch_folder() as folder:
        create_table_at(folder, rows.schema, settings, runtime, Author())
        dry_run_write(folder, write, runtime)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a place for a table that lasts only as long as the block."""
    try:
        scratch = TemporaryDirectory(prefix="hudi-flight-")
    except OSError as error:
        raise StorageError("cannot make a folder in the server's temporary directory") from error
    with scratch:
        yield Path(scratch.name, "table")


def create_table_once(
    session: Session, request: IdempotentRequest, schema: pa.Schema, settings: TableSettings
) -> bool:
    """Create a table in a way that is safe to repeat. Return whether this was such a repeat."""
    properties = dict(settings.properties)
    if request.request_id:
        properties[_CREATING_REQUEST] = _hash_request_id(request.request_id)
        properties[_CREATING_FINGERPRINT] = _fingerprint_creation(request, settings)
    try:
        session.create_table(request.table, schema, replace(settings, properties=properties))
        return False
    except AlreadyExistsError:
        if _must_create(session, request, settings):
            raise  # there is no such table, so something else is in the way
        return _is_repeated_creation(session, request, settings)


def was_created_by(session: Session, name: str, request_id: str | None) -> bool:
    """Whether a request with this id created the table."""
    if request_id is None:
        return False
    properties = session.table(name).describe().properties
    return properties.get(_CREATING_REQUEST) == _hash_request_id(request_id)


def _must_create(session: Session, request: IdempotentRequest, settings: TableSettings) -> bool:
    """Whether the table is missing. Raises if the user may not create it, or it must not exist."""
    if not session.table_exists(request.table):
        session.require(Role.ADMIN, request.table, " to create it")
        return True
    if settings.if_not_exists or _is_repeated_creation(session, request, settings):
        return False
    raise AlreadyExistsError(f'there is a table "{request.table}" already')


def _is_repeated_creation(
    session: Session, request: IdempotentRequest, settings: TableSettings
) -> bool:
    """Whether this very request created the table. Raises if another one with its id did."""
    if not was_created_by(session, request.table, request.request_id):
        return False
    stored = session.table(request.table).describe().properties.get(_CREATING_FINGERPRINT)
    if stored not in (None, _fingerprint_creation(request, settings)):
        raise InvalidRequestError(
            f'a different request with the same request id made the table "{request.table}", '
            "with other columns or settings; nothing was changed now"
        )
    return True


def _fingerprint_creation(request: IdempotentRequest, settings: TableSettings) -> str:
    """Hash what a creation asks for. Tables store the result, so its input must never change."""
    values = {field.name: getattr(settings, field.name) for field in fields(TableSettings)}
    del values["if_not_exists"]
    # A first write's columns are left out, since that write compares its own rows.
    schema = request.schema if isinstance(request, CreateTableRequest) else None
    if isinstance(schema, list):
        # Comments are left out, and the rest counts only where it is given.
        columns = [
            (one.name, one.type, *filter(None, [one.not_null, one.default])) for one in schema
        ]
        return compute_fingerprint(values, columns)
    return compute_fingerprint(values, schema)


def _hash_request_id(request_id: str) -> str:
    return hashlib.sha256(request_id.encode()).hexdigest()[:32]
