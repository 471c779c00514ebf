"""Flight SQL's metadata commands, which tell a driver the server's tables, features and types.

The protocol fixes the schema of each result, down to which columns may be null.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.session import Session
from hudi_flight_server.flight.sql_info import SQL_INFO_SCHEMA, list_sql_info
from hudi_flight_server.flight.sql_messages import ProtoMessage
from hudi_flight_server.sql.catalog.listing import CatalogEntry, CatalogListing
from hudi_flight_server.sql.catalog.types import (
    TYPE_INFO_SCHEMA,
    describe_column,
    list_type_info,
    required_field,
)
from hudi_flight_server.sql.tables import CATALOG

_Row = tuple[object, ...]


def metadata_schema(name: str, command: ProtoMessage) -> pa.Schema:
    """Return the schema of the result of one of the `METADATA_COMMANDS`."""
    if name == "CommandGetTables" and command.include_schema:
        return _TABLES_WITH_SCHEMAS
    return _SCHEMAS_BY_COMMAND[name]


def metadata_rows(
    session: Session, listing: CatalogListing, name: str, command: ProtoMessage
) -> pa.Table:
    """Return the result of one of the `METADATA_COMMANDS`, with only what the user may read."""
    rows: Iterable[_Row]
    match name:
        case "CommandGetSqlInfo":
            return list_sql_info(session, command.info)
        case "CommandGetXdbcTypeInfo":
            return list_type_info(command.data_type if command.HasField("data_type") else None)
        case "CommandGetCatalogs":
            rows = [(CATALOG,)]
        case "CommandGetTableTypes":
            rows = [(type,) for type in _TABLE_TYPE_NAMES]
        case "CommandGetDbSchemas":
            rows = _list_schemas(listing, command)
        case "CommandGetTables":
            rows = _list_tables(listing, command)
        case "CommandGetPrimaryKeys":
            rows = _list_primary_keys(listing, command)
        case _:  # Hudi has no foreign keys
            rows = []
    schema = metadata_schema(name, command)
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


# Catalogs, schemas, tables and keys

_TABLE_TYPE_NAMES = ("LOCAL TEMPORARY", "TABLE", "VIEW")
_TEXT_TYPE = pa.string()
_CATALOGS = pa.schema([required_field("catalog_name", _TEXT_TYPE)])
_TABLE_TYPES = pa.schema([required_field("table_type", _TEXT_TYPE)])
_SCHEMAS = pa.schema(
    [pa.field("catalog_name", _TEXT_TYPE), required_field("db_schema_name", _TEXT_TYPE)]
)


def _table_fields(prefix: str = "") -> list["pa.Field[Any]"]:
    return [
        pa.field(f"{prefix}catalog_name", _TEXT_TYPE),
        pa.field(f"{prefix}db_schema_name", _TEXT_TYPE),
        required_field(f"{prefix}table_name", _TEXT_TYPE),
    ]


_TABLES = pa.schema([*_table_fields(), *_TABLE_TYPES])
_TABLES_WITH_SCHEMAS = _TABLES.append(required_field("table_schema", pa.binary()))
_PRIMARY_KEYS = pa.schema(
    [
        *_table_fields(),
        required_field("column_name", _TEXT_TYPE),
        pa.field("key_name", _TEXT_TYPE),
        required_field("key_sequence", pa.int32()),
    ]
)
_FOREIGN_KEYS = pa.schema(
    [
        *_table_fields("pk_"),
        required_field("pk_column_name", _TEXT_TYPE),
        *_table_fields("fk_"),
        required_field("fk_column_name", _TEXT_TYPE),
        required_field("key_sequence", pa.int32()),
        pa.field("fk_key_name", _TEXT_TYPE),
        pa.field("pk_key_name", _TEXT_TYPE),
        required_field("update_rule", pa.uint8()),
        required_field("delete_rule", pa.uint8()),
    ]
)


def _list_schemas(listing: CatalogListing, command: ProtoMessage) -> Iterator[_Row]:
    names = listing.schemas() if _is_our_catalog(command) else []
    for name in sorted(_match_pattern(names, command, "db_schema_filter_pattern")):
        yield CATALOG, name


def _list_tables(listing: CatalogListing, command: ProtoMessage) -> Iterator[_Row]:
    entries = listing.entries() if _is_our_catalog(command) else []
    schemas = _match_pattern([one.schema for one in entries], command, "db_schema_filter_pattern")
    tables = _match_pattern([one.table for one in entries], command, "table_name_filter_pattern")
    types = command.table_types or _TABLE_TYPE_NAMES
    for entry in entries:
        type = entry.type
        if entry.schema in schemas and entry.table in tables and type in types:
            columns = [_encode_columns(listing, entry)] if command.include_schema else []
            yield CATALOG, entry.schema, entry.table, type, *columns


def _encode_columns(listing: CatalogListing, entry: CatalogEntry) -> bytes:
    fields = [describe_column(entry, column) for column in listing.describe(entry).columns]
    return pa.schema(fields).serialize().to_pybytes()


def _list_primary_keys(listing: CatalogListing, command: ProtoMessage) -> Iterator[_Row]:
    """List a table's key. With no schema given, JDBC means the tables of that name in all."""
    is_ours = _is_our_catalog(command)
    for entry in listing.find_tables(command.db_schema or None, command.table) if is_ours else []:
        for position, column in enumerate(listing.describe(entry).primary_key, 1):
            yield CATALOG, entry.schema, entry.table, column, entry.key_name, position


def _is_our_catalog(command: ProtoMessage) -> bool:
    return command.catalog in ("", CATALOG)


def _match_pattern(names: Sequence[str], command: ProtoMessage, field: str) -> set[str]:
    """Return the names that match the LIKE pattern in a field of the command, if it has one."""
    if not command.HasField(field):
        return set(names)
    try:
        matches = pc.match_like(pa.array(names, _TEXT_TYPE), getattr(command, field))
    except pa.ArrowInvalid:
        raise InvalidRequestError(f"the {field} is too complex") from None
    return {name for name, is_match in zip(names, matches.to_pylist(), strict=True) if is_match}


# The commands

_SCHEMAS_BY_COMMAND = {
    "CommandGetCatalogs": _CATALOGS,
    "CommandGetTableTypes": _TABLE_TYPES,
    "CommandGetDbSchemas": _SCHEMAS,
    "CommandGetTables": _TABLES,
    "CommandGetPrimaryKeys": _PRIMARY_KEYS,
    "CommandGetImportedKeys": _FOREIGN_KEYS,
    "CommandGetExportedKeys": _FOREIGN_KEYS,
    "CommandGetCrossReference": _FOREIGN_KEYS,
    "CommandGetSqlInfo": SQL_INFO_SCHEMA,
    "CommandGetXdbcTypeInfo": TYPE_INFO_SCHEMA,
}
METADATA_COMMANDS = frozenset(_SCHEMAS_BY_COMMAND)
