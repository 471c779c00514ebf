"""Actions on a table as a whole."""

from typing import Any

import pyarrow as pa

from hudi_flight.protocol.requests import (
    Adopt,
    AlterTable,
    Column,
    CreateTable,
    DropTable,
    TableRequest,
)
from hudi_flight.protocol.schemas import decode_schema, encode_schema
from hudi_flight_engine import Table
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.schema.sql_types import parse_type, type_name
from hudi_flight_server.catalog import Catalog
from hudi_flight_server.routes.creation import create_table


def create(catalog: Catalog, request: CreateTable) -> dict[str, Any]:
    if isinstance(request.schema, list):
        catalog.runtime.limits.check_columns(len(request.schema))
    is_repeat = create_table(catalog, request, _schema(request.schema), request)
    return describe(catalog, request) | ({"duplicate": True} if is_repeat else {})


def describe(catalog: Catalog, request: TableRequest) -> dict[str, Any]:
    return _description(request.table, catalog.table(request.table))


def alter(catalog: Catalog, request: AlterTable) -> dict[str, Any]:
    catalog.runtime.limits.check_columns(len(request.add))
    added = _added_types(request.add)
    retyped = {name: parse_type(text) for name, text in request.retype.items()}
    with catalog.changing(request.table) as table:
        warnings = table.alter(
            add=added,
            drop=request.drop,
            rename=request.rename,
            retype=retyped,
            move=request.move,
            properties=request.properties,
        )
        return _description(request.table, table, warnings)


def adopt(catalog: Catalog, request: Adopt) -> dict[str, Any]:
    with catalog.changing(request.table) as table:
        table.adopt(undo=request.undo)
        return _description(request.table, table)


def drop(catalog: Catalog, request: DropTable) -> dict[str, Any]:
    catalog.drop(request.table, purge=request.purge)
    return {"table": request.table}


def _schema(given: list[Column] | str) -> pa.Schema:
    if isinstance(given, str):
        return decode_schema(given)
    return pa.schema(pa.field(column.name, parse_type(column.type)) for column in given)


def _added_types(columns: list[Column]) -> dict[str, pa.DataType]:
    types = {}
    for column in columns:
        if column.name in types:
            raise InvalidRequestError(f'the column "{column.name}" is added twice')
        types[column.name] = parse_type(column.type)
    return types


def _description(name: str, table: Table, warnings: tuple[str, ...] = ()) -> dict[str, Any]:
    found = table.describe()
    return {
        "table": name,
        "type": found.type,
        "table_version": found.table_version,
        "key": found.key,
        "partition_by": found.partition_by,
        "ordering": found.ordering,
        "global_keys": found.global_keys,
        "key_scope": found.key_scope,
        "schema": [{"name": field.name, "type": type_name(field.type)} for field in found.schema],
        "arrow_schema": encode_schema(found.schema),
        "properties": dict(found.properties),
        "checkpoint": found.checkpoint,
        "earliest_retained": found.earliest_retained,
        "savepoints": found.savepoints,
        "backlog": dict(found.backlog),
        "last_error": found.last_error,
        "writers": found.writers,
        "adopted": found.adopted,
        "warnings": (*warnings, *found.warnings),
    }
