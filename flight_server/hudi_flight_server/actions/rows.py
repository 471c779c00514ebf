"""Actions that change rows."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pyarrow as pa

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
        described = table.describe()
        for name in described.partition_by if operation == "upsert" else ():
            _check_all_or_none_have(request.records, name)
        schema = described.schema
        if operation == "upsert" and request.partial:
            schema = pa.schema(_sent_fields(dict(enumerate(request.records)), schema))
        data = to_table(request.records, schema)
        # The table's schema gives the records their types, and it may change before a repeat.
        fingerprint = fingerprint_of(request.records) if request.request_id else None
        return asdict(write_rows(table, operation, data, request, fingerprint))


def _check_all_or_none_have(records: list[dict[str, Any]], partition_column: str) -> None:
    """A gap would be filled with a null, and so name the null partition."""
    parents: list[Any] = records
    for name in partition_column.split("."):
        parents = [one for one in parents if isinstance(one, dict)]
        having = [one[name] for one in parents if name in one]
        # A struct gets all its fields, so the engine could not tell that one was not sent.
        if len(having) < len(parents) and (having or name != partition_column):
            raise InvalidRequestError(
                f'some records lack the partition column "{partition_column}"'
            )
        parents = having


def _sent_fields(objects: Mapping[int, dict[str, Any]], known: Any) -> "list[pa.Field[Any]]":
    """The columns or struct fields that a partial upsert sets. `objects` are by their record.

    Each is sent or not for a whole write; filling the gaps with nulls would erase data.
    """
    first, sent = next(iter(objects.items()), (0, {}))
    for row, other in objects.items():
        if differing := sorted(other.keys() ^ sent.keys()):
            raise InvalidRequestError(
                "the records of a partial upsert must all have the same fields, "
                f'but records {first} and {row} differ in "{differing[0]}"'
            )
    fields = [field for field in known if field.name in sent]
    for place, field in enumerate(fields):
        if pa.types.is_struct(field.type):
            values = {row: one[field.name] for row, one in objects.items()}
            if inner := {row: one for row, one in values.items() if isinstance(one, dict)}:
                fields[place] = field.with_type(pa.struct(_sent_fields(inner, field.type)))
    return fields
