"""Writes."""

import hashlib
from dataclasses import asdict, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
from pyarrow import flight

from hudi_flight.protocol.requests import (
    CreateTableRequest,
    IdempotentRequest,
    Operation,
    PutRequest,
    RowChangeRequest,
    RowUploadRequest,
    TableSettings,
)
from hudi_flight_engine import Runtime, Table, WriteResult
from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, StorageError
from hudi_flight_engine.runtime.spool import RowData
from hudi_flight_engine.write.coordinator import dry_run_write
from hudi_flight_engine.write.fingerprint import compute_fingerprint
from hudi_flight_engine.write.request import (
    Advance,
    CommitOptions,
    SchemaOptions,
    SequenceUpdate,
    WriteOptions,
)
from hudi_flight_engine.write.request import WriteRows as Rows
from hudi_flight_server.core.auth import Role
from hudi_flight_server.core.catalog import new_table
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.flight.descriptors import table_of_path

# TODO fold into a docstring (routes.writing):
# DoPut, and the step that it shares with the actions that bring rows.
#
# Writes reach the engine side by side, so that it can put several into one commit.


def request_of(descriptor: flight.FlightDescriptor) -> PutRequest | str:
    """For a path, the name of its table."""
    if (name := table_of_path(descriptor)) is not None:
        return name
    return PutRequest.decode(descriptor.command or b"")


def put(catalog: Session, request: PutRequest | str, upload: Upload) -> dict[str, Any]:
    if isinstance(request, str):
        return asdict(_put_path(catalog, request, upload))
    data = _receive(catalog, request, upload)
    with catalog.changing(request.table) as table:
        if request.transaction is None:
            return asdict(write_rows(table, request.operation, data, request))
        return {"part": _stage(table, request.transaction, data, request)}


def write_rows(
    table: Table,
    operation: Operation,
    data: RowData,
    request: RowUploadRequest,
    fingerprint: str | None = None,
) -> WriteResult:
    check_options(operation, request)
    data = with_columns(data, table)
    if operation == "delete":
        return table.delete(data, **commit_options(request))
    options: WriteOptions = {
        **commit_options(request),
        **schema_options(request),
        "fingerprint": fingerprint,
    }
    if operation == "upsert":
        return table.upsert(data, partial=request.partial, **options)
    write = {
        "append": table.append,
        "overwrite": table.overwrite,
        "overwrite_table": table.overwrite_table,
    }[operation]
    return write(data, **options)


def commit_options(request: RowChangeRequest) -> CommitOptions:
    return {
        "message": request.message,
        "request_id": request.request_id,
        "writer_id": request.writer_id,
        "sequence": request.sequence,
        "advance": advance_of(request),
    }


def advance_of(request: RowChangeRequest) -> Advance:
    return {writer: (move.from_, move.to) for writer, move in (request.advance or {}).items()}


def _put_path(catalog: Session, name: str, upload: Upload) -> WriteResult:
    catalog.require(Role.WRITE, name)
    catalog.table(name)  # a wrong name fails before the upload, not after it
    data = upload.until_close()
    with catalog.changing(name) as table:
        operation: Operation = "upsert" if table.describe().key else "append"
        return write_rows(table, operation, data, RowUploadRequest(table=name))


def _receive(catalog: Session, request: PutRequest, upload: Upload) -> RowData:
    """The rows, once their table is there. A sure refusal comes before they are sent."""
    catalog.require(Role.WRITE, request.table)
    check_options(request.operation, request)
    progress = SequenceUpdate(request.writer_id, request.sequence, advance_of(request))
    if request.create is None or not is_missing(catalog, request, request.create):
        catalog.table(request.table)
        return upload.until_end(request.rows)
    progress.check({})
    data = upload.until_end(request.rows)
    create_with_first_rows(catalog, request, data, request.create)
    return data


def create_with_first_rows(
    catalog: Session, request: PutRequest, first_rows: RowData, settings: TableSettings
) -> None:
    check_first_rows(request, first_rows, settings, catalog.runtime)
    create_table(catalog, request, first_rows.schema, settings)


def _stage(table: Table, transaction: str, data: RowData, request: PutRequest) -> str:
    data, options = with_columns(data, table), schema_options(request)
    return table.stage(transaction, request.operation, data, partial=request.partial, **options)


def with_columns(data: RowData, table: Table) -> RowData:
    """An empty list of rows has no columns to get wrong."""
    return table.describe().schema.empty_table() if not (data.schema or data.num_rows) else data


def schema_options(request: RowUploadRequest) -> SchemaOptions:
    return {
        "schema_strategy": request.schema_strategy,
        "drop_unknown_columns": request.drop_unknown_columns,
    }


def check_options(operation: Operation, request: RowUploadRequest) -> None:
    if request.partial and operation != "upsert":
        raise InvalidRequestError(f'"partial" is for upsert, not for {operation}')
    if operation == "delete" and (request.schema_strategy or request.drop_unknown_columns):
        raise InvalidRequestError(
            '"schema_strategy" and "drop_unknown_columns" are not for delete, which stores no rows'
        )


# TODO fold into a docstring (routes.creation):
# Creating a table, on its own or for a first write.
#
# A table is never removed because its first write failed: by then another server may have written
# to it, and the write itself may yet take effect. Its rows are checked beforehand instead.


_CREATING_REQUEST = "hoodie.flight.creating.request"
_CREATING_FINGERPRINT = "hoodie.flight.creating.fingerprint"
"""By these properties a request that comes again knows the table for its own."""


def is_missing(catalog: Session, request: IdempotentRequest, settings: TableSettings) -> bool:
    """Refuses a table that is there, if it must not be; and a user who may not make it."""
    if not catalog.exists(request.table):
        catalog.require(Role.ADMIN, request.table, " to create it")
        return True
    if settings.if_not_exists or _was_made_by(catalog, request, settings):
        return False
    raise AlreadyExistsError(f'there is a table "{request.table}" already')


def create_table(
    catalog: Session, request: IdempotentRequest, schema: pa.Schema, settings: TableSettings
) -> bool:
    """Returns whether this same request had made the table before."""
    properties = dict(settings.properties)
    if request.request_id:
        properties[_CREATING_REQUEST] = _digest(request.request_id)
        properties[_CREATING_FINGERPRINT] = _fingerprint(request, settings)
    try:
        catalog.create(request.table, schema, replace(settings, properties=properties))
        return False
    except AlreadyExistsError:
        if is_missing(catalog, request, settings):
            raise  # something else is in the way
        return _was_made_by(catalog, request, settings)


def was_created_by(catalog: Session, name: str, request_id: str | None) -> bool:
    """Whether a request with this id made the table."""
    if request_id is None:
        return False
    return catalog.table(name).describe().properties.get(_CREATING_REQUEST) == _digest(request_id)


def check_first_rows(
    request: PutRequest, data: RowData, settings: TableSettings, runtime: Runtime
) -> None:
    """Plans the write on an empty table with the same settings, in a scratch folder."""
    rows = Rows(
        request.operation,
        data,
        request.partial,
        request.schema_strategy,
        request.drop_unknown_columns,
    )
    with _scratch_folder() as scratch:
        folder = Path(scratch, "table")
        new_table(folder, data.schema, settings, runtime)
        dry_run_write(folder, rows, runtime)


def _scratch_folder() -> TemporaryDirectory[str]:
    try:
        return TemporaryDirectory(prefix="hudi-flight-")
    except OSError as error:
        raise StorageError("cannot make a folder in the server's temporary directory") from error


def _was_made_by(catalog: Session, request: IdempotentRequest, settings: TableSettings) -> bool:
    if not was_created_by(catalog, request.table, request.request_id):
        return False
    properties = catalog.table(request.table).describe().properties
    if properties.get(_CREATING_FINGERPRINT) not in (None, _fingerprint(request, settings)):
        raise InvalidRequestError(
            f'a different request with the same request id made the table "{request.table}", '
            "with other columns or settings; nothing was changed now"
        )
    return True


def _fingerprint(request: IdempotentRequest, settings: TableSettings) -> str:
    """A first write's columns are left out, since that write compares its own rows."""
    asked = {one.name: getattr(settings, one.name) for one in fields(TableSettings)}
    del asked["if_not_exists"]
    return compute_fingerprint(
        asked, request.schema if isinstance(request, CreateTableRequest) else None
    )


def _digest(request_id: str) -> str:
    return hashlib.sha256(request_id.encode()).hexdigest()[:32]
