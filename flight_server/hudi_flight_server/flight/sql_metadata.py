"""Flight SQL's metadata commands, which list catalogs, schemas, tables and keys.

The protocol fixes the schema of each result, down to which columns may be null.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import HudiError, InvalidRequestError, NotFoundError
from hudi_flight_server.core.auth import DeniedError
from hudi_flight_server.core.session import Session
from hudi_flight_server.flight.sql_info import (
    SQL_INFO_SCHEMA,
    TYPE_INFO_SCHEMA,
    list_sql_info,
    list_type_info,
    required_field,
    with_column_metadata,
)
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
_CATALOGS = pa.schema([required_field("catalog_name", _TEXT)])
_TABLE_TYPES = pa.schema([required_field("table_type", _TEXT)])
_SCHEMAS = pa.schema([pa.field("catalog_name", _TEXT), required_field("db_schema_name", _TEXT)])


def _table_fields(prefix: str = "") -> list["pa.Field[Any]"]:
    return [
        pa.field(f"{prefix}catalog_name", _TEXT),
        pa.field(f"{prefix}db_schema_name", _TEXT),
        required_field(f"{prefix}table_name", _TEXT),
    ]


_TABLES = pa.schema([*_table_fields(), *_TABLE_TYPES])
_TABLES_WITH_SCHEMAS = _TABLES.append(required_field("table_schema", pa.binary()))
_PRIMARY_KEYS = pa.schema(
    [
        *_table_fields(),
        required_field("column_name", _TEXT),
        pa.field("key_name", _TEXT),
        required_field("key_sequence", pa.int32()),
    ]
)
_FOREIGN_KEYS = pa.schema(
    [
        *_table_fields("pk_"),
        required_field("pk_column_name", _TEXT),
        *_table_fields("fk_"),
        required_field("fk_column_name", _TEXT),
        required_field("key_sequence", pa.int32()),
        pa.field("fk_key_name", _TEXT),
        pa.field("pk_key_name", _TEXT),
        required_field("update_rule", pa.uint8()),
        required_field("delete_rule", pa.uint8()),
    ]
)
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


def metadata_schema(name: str, command: ProtoMessage) -> pa.Schema:
    """Return the schema of the result of one of the `METADATA_COMMANDS`."""
    if name == "CommandGetTables" and command.include_schema:
        return _TABLES_WITH_SCHEMAS
    return _SCHEMAS_BY_COMMAND[name]


def metadata_rows(session: Session, name: str, command: ProtoMessage) -> pa.Table:
    """Return the result of one of the `METADATA_COMMANDS`, with only what the user may read."""
    rows: Sequence[Sequence[object]]
    match name:
        case "CommandGetSqlInfo":
            return list_sql_info(command.info)
        case "CommandGetXdbcTypeInfo":
            return list_type_info(command.data_type if command.HasField("data_type") else None)
        case "CommandGetCatalogs":
            rows = [(CATALOG,)]
        case "CommandGetTableTypes":
            rows = [(_TABLE_TYPE,)]
        case "CommandGetDbSchemas":
            rows = _list_schemas(session, command)
        case "CommandGetTables":
            rows = _list_tables(session, command)
        case "CommandGetPrimaryKeys":
            rows = _list_primary_key(session, command)
        case _:  # Hudi has no foreign keys
            rows = []
    schema = metadata_schema(name, command)
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


def _list_schemas(session: Session, command: ProtoMessage) -> list[tuple[str, str]]:
    if not _is_our_catalog(command):
        return []
    names = {DEFAULT_SCHEMA, *(split_table_name(name)[0] for name in session.table_names())}
    matching = _match_pattern(list(names), command, "db_schema_filter_pattern")
    return [(CATALOG, name) for name in sorted(matching)]


def _list_tables(session: Session, command: ProtoMessage) -> list[tuple[object, ...]]:
    is_wanted = _is_our_catalog(command) and _TABLE_TYPE in (command.table_types or [_TABLE_TYPE])
    names = session.table_names() if is_wanted else []
    entries = sorted((*split_table_name(name), name) for name in names)
    schemas = _match_pattern([entry[0] for entry in entries], command, "db_schema_filter_pattern")
    tables = _match_pattern([entry[1] for entry in entries], command, "table_name_filter_pattern")
    rows: list[tuple[object, ...]] = []
    for schema, table, name in entries:
        if schema in schemas and table in tables:
            columns = [_encode_columns(session, name)] if command.include_schema else []
            rows.append((CATALOG, schema, table, _TABLE_TYPE, *columns))
    return rows


def _encode_columns(session: Session, name: str) -> bytes:
    try:
        fields = list(session.table(name).describe().schema)
    except HudiError:  # a damaged table must not hide the others; reading it says what is wrong
        fields = []
    return pa.schema(map(with_column_metadata, fields)).serialize().to_pybytes()


def _list_primary_key(session: Session, command: ProtoMessage) -> list[tuple[object, ...]]:
    try:
        asked = join_table_name([command.db_schema or DEFAULT_SCHEMA, command.table])
        name = StatementTables(session).find(asked)
    except (NotFoundError, DeniedError, InvalidRequestError):
        return []
    description = session.table(name).describe()
    if not (description.key and _is_our_catalog(command)):
        return []
    # A key is unique only within its partition, unless keys are global.
    scope = () if description.global_keys else description.partition_by
    columns = dict.fromkeys([*description.key, *scope])
    return [
        (CATALOG, *split_table_name(name), column, None, position)
        for position, column in enumerate(columns, 1)
    ]


def _is_our_catalog(command: ProtoMessage) -> bool:
    return command.catalog in ("", CATALOG)


def _match_pattern(names: Sequence[str], command: ProtoMessage, field: str) -> set[str]:
    """Return the names that match the LIKE pattern in a field of the command, if it has one."""
    if not command.HasField(field):
        return set(names)
    try:
        matches = pc.match_like(pa.array(names, _TEXT), getattr(command, field))
    except pa.ArrowInvalid:
        raise InvalidRequestError(f"the {field} is too complex") from None
    return {name for name, is_match in zip(names, matches.to_pylist(), strict=True) if is_match}
