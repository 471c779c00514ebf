"""DoPut, and the step that it shares with the actions that bring rows.

Writes reach the engine side by side, so that it can put several into one commit.
"""

from dataclasses import asdict
from typing import Any

from pyarrow import flight

from hudi_flight.protocol.requests import Operation, Put, TableSettings, Write, WriteRows
from hudi_flight_engine import Table, WriteResult
from hudi_flight_engine.calls.call import CommitOptions, SchemaOptions, WriteOptions
from hudi_flight_engine.calls.progress import Advance, Progress
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.memory.spool import Data
from hudi_flight_server.access import Role
from hudi_flight_server.catalog import Catalog
from hudi_flight_server.routes.creation import check_first_rows, create_table, is_missing
from hudi_flight_server.routes.descriptors import table_of_path
from hudi_flight_server.uploads.upload import Upload


def request_of(descriptor: flight.FlightDescriptor) -> Put | str:
    """For a path, the name of its table."""
    if (name := table_of_path(descriptor)) is not None:
        return name
    return Put.decode(descriptor.command or b"")


def put(catalog: Catalog, request: Put | str, upload: Upload) -> dict[str, Any]:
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
    data: Data,
    request: WriteRows,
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


def commit_options(request: Write) -> CommitOptions:
    return {
        "message": request.message,
        "request_id": request.request_id,
        "writer_id": request.writer_id,
        "sequence": request.sequence,
        "advance": advance_of(request),
    }


def advance_of(request: Write) -> Advance:
    return {writer: (move.from_, move.to) for writer, move in (request.advance or {}).items()}


def _put_path(catalog: Catalog, name: str, upload: Upload) -> WriteResult:
    catalog.require(Role.WRITE, name)
    catalog.table(name)  # a wrong name fails before the upload, not after it
    data = upload.until_close()
    with catalog.changing(name) as table:
        operation: Operation = "upsert" if table.describe().key else "append"
        return write_rows(table, operation, data, WriteRows(table=name))


def _receive(catalog: Catalog, request: Put, upload: Upload) -> Data:
    """The rows, once their table is there. A sure refusal comes before they are sent."""
    catalog.require(Role.WRITE, request.table)
    check_options(request.operation, request)
    progress = Progress(request.writer_id, request.sequence, advance_of(request))
    if request.create is None or not is_missing(catalog, request, request.create):
        catalog.table(request.table)
        return upload.until_end(request.rows)
    progress.check({})
    data = upload.until_end(request.rows)
    create_for(catalog, request, data, request.create)
    return data


def create_for(catalog: Catalog, request: Put, first_rows: Data, settings: TableSettings) -> None:
    check_first_rows(request, first_rows, settings, catalog.runtime)
    create_table(catalog, request, first_rows.schema, settings)


def _stage(table: Table, transaction: str, data: Data, request: Put) -> str:
    data, options = with_columns(data, table), schema_options(request)
    return table.stage(transaction, request.operation, data, partial=request.partial, **options)


def with_columns(data: Data, table: Table) -> Data:
    """An empty list of rows has no columns to get wrong."""
    return table.describe().schema.empty_table() if not (data.schema or data.num_rows) else data


def schema_options(request: WriteRows) -> SchemaOptions:
    return {
        "schema_strategy": request.schema_strategy,
        "drop_unknown_columns": request.drop_unknown_columns,
    }


def check_options(operation: Operation, request: WriteRows) -> None:
    if request.partial and operation != "upsert":
        raise InvalidRequestError(f'"partial" is for upsert, not for {operation}')
    if operation == "delete" and (request.schema_strategy or request.drop_unknown_columns):
        raise InvalidRequestError(
            '"schema_strategy" and "drop_unknown_columns" are not for delete, which stores no rows'
        )
