"""Actions that change rows."""

from dataclasses import asdict
from typing import Any

from hudi_flight.protocol.requests import Delete, Erase, Operation, Restore, Update, WriteRecords
from hudi_flight_engine.calls.call import RequestOptions
from hudi_flight_engine.calls.fingerprint import fingerprint_of
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.catalog import Catalog
from hudi_flight_server.records import to_table
from hudi_flight_server.routes.writing import commit_options, write_rows


def append(catalog: Catalog, request: WriteRecords) -> dict[str, Any]:
    return _write_records(catalog, "append", request)


def upsert(catalog: Catalog, request: WriteRecords) -> dict[str, Any]:
    if request.partial:
        _check_same_fields(request.records)
    return _write_records(catalog, "upsert", request)


def delete(catalog: Catalog, request: Delete) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        if request.filter is not None:
            return asdict(table.delete_where(request.filter, **commit_options(request)))
        return asdict(table.delete_keys(_keys(request), **commit_options(request)))


def update(catalog: Catalog, request: Update) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        return asdict(table.update(request.set, request.filter, **commit_options(request)))


def restore(catalog: Catalog, request: Restore) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        options = commit_options(request)
        return asdict(table.restore(request.as_of, dry_run=request.dry_run, **options))


def erase(catalog: Catalog, request: Erase) -> dict[str, Any]:
    keys = None if request.keys is None else _keys(request)
    with catalog.changing(request.table) as table:
        options = RequestOptions(message=request.message, request_id=request.request_id)
        return asdict(table.erase(request.filter, keys=keys, dry_run=request.dry_run, **options))


def _keys(request: Delete) -> list[tuple[str, str | None]]:
    return [(key.record_key, key.partition_path) for key in request.keys or ()]


def _write_records(catalog: Catalog, operation: Operation, request: WriteRecords) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        catalog.runtime.limits.check_columns(len(set().union(*request.records)))
        data = to_table(request.records, table.describe().schema)
        # The table's schema gives the records their types, and it may change before a repeat.
        fingerprint = fingerprint_of(request.records) if request.request_id else None
        return asdict(write_rows(table, operation, data, request, fingerprint))


def _check_same_fields(records: list[dict[str, Any]]) -> None:
    """A column is sent or not for a whole write; filling the gaps with nulls would erase data."""
    for row, record in enumerate(records):
        if differing := sorted(record.keys() ^ records[0].keys()):
            raise InvalidRequestError(
                "the records of a partial upsert must all have the same fields, "
                f'but records 0 and {row} differ in "{differing[0]}"'
            )
