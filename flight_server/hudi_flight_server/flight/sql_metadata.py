"""The commands that list catalogs, schemas, tables and keys. Flight SQL fixes their schemas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import HudiError, InvalidRequestError, NotFoundError
from hudi_flight_server.core.auth import DeniedError
from hudi_flight_server.flight import sql_info
from hudi_flight_server.flight import sql_info as xdbc_types
from hudi_flight_server.flight.sql_info import required, table_of
from hudi_flight_server.flight.sql_messages import ProtoMessage
from hudi_flight_server.sql.tables import (
    CATALOG,
    DEFAULT_SCHEMA,
    StatementTables,
    join_table_name,
    split_table_name,
)

_TABLE_TYPE = "TABLE"
_TEXT = pa.string()
_CATALOGS = pa.schema([required("catalog_name", _TEXT)])
_TABLE_TYPES = pa.schema([required("table_type", _TEXT)])
_SCHEMAS = pa.schema([pa.field("catalog_name", _TEXT), required("db_schema_name", _TEXT)])


def _table_fields(prefix: str = "") -> list["pa.Field[Any]"]:
    return [
        pa.field(f"{prefix}catalog_name", _TEXT),
        pa.field(f"{prefix}db_schema_name", _TEXT),
        required(f"{prefix}table_name", _TEXT),
    ]


_TABLES = pa.schema([*_table_fields(), *_TABLE_TYPES])
_TABLES_WITH_SCHEMAS = _TABLES.append(required("table_schema", pa.binary()))
_PRIMARY_KEYS = pa.schema(
    [
        *_table_fields(),
        required("column_name", _TEXT),
        pa.field("key_name", _TEXT),
        required("key_sequence", pa.int32()),
    ]
)
_FOREIGN_KEYS = pa.schema(
    [
        *_table_fields("pk_"),
        required("pk_column_name", _TEXT),
        *_table_fields("fk_"),
        required("fk_column_name", _TEXT),
        required("key_sequence", pa.int32()),
        pa.field("fk_key_name", _TEXT),
        pa.field("pk_key_name", _TEXT),
        required("update_rule", pa.uint8()),
        required("delete_rule", pa.uint8()),
    ]
)


def _schemas(tables: StatementTables, command: ProtoMessage) -> pa.Table:
    names = sorted({DEFAULT_SCHEMA, *(split_table_name(name)[0] for name in tables.names())})
    kept = _matching(names, command, "db_schema_filter_pattern") if _is_ours(command) else set()
    return table_of(_SCHEMAS, [(CATALOG, name) for name in names if name in kept])


def _tables(tables: StatementTables, command: ProtoMessage) -> pa.Table:
    is_wanted = _is_ours(command) and _TABLE_TYPE in (command.table_types or [_TABLE_TYPE])
    found = sorted((*split_table_name(name), name) for name in tables.names()) if is_wanted else []
    schemas = _matching([one[0] for one in found], command, "db_schema_filter_pattern")
    names = _matching([one[1] for one in found], command, "table_name_filter_pattern")
    rows = []
    for schema, table, name in found:
        if schema in schemas and table in names:
            columns = [_columns(tables, name)] if command.include_schema else []
            rows.append((CATALOG, schema, table, _TABLE_TYPE, *columns))
    return table_of(_tables_schema(command), rows)


def _tables_schema(command: ProtoMessage) -> pa.Schema:
    return _TABLES_WITH_SCHEMAS if command.include_schema else _TABLES


def _columns(tables: StatementTables, name: str) -> bytes:
    try:
        fields = list(tables.open(name).describe().schema)
    except HudiError:  # it must not hide the others, and reading it says what is wrong
        fields = []
    return pa.schema(map(xdbc_types.with_column_metadata, fields)).serialize().to_pybytes()


def _primary_keys(tables: StatementTables, command: ProtoMessage) -> pa.Table:
    try:
        name = tables.find(join_table_name([command.db_schema or DEFAULT_SCHEMA, command.table]))
    except (NotFoundError, DeniedError, InvalidRequestError):
        return table_of(_PRIMARY_KEYS, [])
    found = tables.open(name).describe()
    # A key is unique only within its partition, unless keys are global.
    scope = () if found.global_keys or not found.key else found.partition_by
    columns = dict.fromkeys([*found.key, *scope]) if _is_ours(command) else {}
    rows = [
        (CATALOG, *split_table_name(name), column, None, n) for n, column in enumerate(columns, 1)
    ]
    return table_of(_PRIMARY_KEYS, rows)


def _is_ours(command: ProtoMessage) -> bool:
    return command.catalog in ("", CATALOG)


def _matching(names: Sequence[str], command: ProtoMessage, field: str) -> set[str]:
    if not command.HasField(field):
        return set(names)
    values = pa.array(names, _TEXT)
    try:
        matches = pc.match_like(values, getattr(command, field))
    except pa.ArrowInvalid:
        raise InvalidRequestError(f"the {field} is too complex") from None
    return {name for name, is_match in zip(names, matches.to_pylist(), strict=True) if is_match}


@dataclass(frozen=True)
class Listing:
    schema: Callable[[ProtoMessage], pa.Schema]
    rows: Callable[[StatementTables, ProtoMessage], pa.Table]


def _fixed(schema: pa.Schema, *rows: tuple[str]) -> Listing:
    return Listing(lambda _: schema, lambda *_: table_of(schema, rows))


LISTINGS = {
    "CommandGetCatalogs": _fixed(_CATALOGS, (CATALOG,)),
    "CommandGetTableTypes": _fixed(_TABLE_TYPES, (_TABLE_TYPE,)),
    "CommandGetDbSchemas": Listing(lambda _: _SCHEMAS, _schemas),
    "CommandGetTables": Listing(_tables_schema, _tables),
    "CommandGetPrimaryKeys": Listing(lambda _: _PRIMARY_KEYS, _primary_keys),
    "CommandGetImportedKeys": _fixed(_FOREIGN_KEYS),
    "CommandGetExportedKeys": _fixed(_FOREIGN_KEYS),
    "CommandGetCrossReference": _fixed(_FOREIGN_KEYS),
    "CommandGetSqlInfo": Listing(
        lambda _: sql_info.SQL_INFO_SCHEMA, lambda _, c: sql_info.list_sql_info(c.info)
    ),
    "CommandGetXdbcTypeInfo": Listing(
        lambda _: xdbc_types.TYPE_INFO_SCHEMA, lambda _, c: xdbc_types.list_type_info(c)
    ),
}
