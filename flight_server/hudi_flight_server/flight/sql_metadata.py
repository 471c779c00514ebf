"""Flight SQL's metadata commands, which tell a driver the server's tables, features and types.

The protocol fixes the schema of each result, down to which columns may be null.
"""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import HudiError, InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import MAX_PRECISION, type_name
from hudi_flight_server.core.auth import DeniedError
from hudi_flight_server.core.session import Session
from hudi_flight_server.flight.sql_messages import ProtoMessage
from hudi_flight_server.sql.tables import (
    CATALOG,
    DEFAULT_SCHEMA,
    StatementTables,
    join_table_name,
    split_table_name,
)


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
            return _list_sql_info(command.info)
        case "CommandGetXdbcTypeInfo":
            return _list_type_info(command.data_type if command.HasField("data_type") else None)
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


def _required_field(name: str, type: pa.DataType) -> "pa.Field[Any]":
    return pa.field(name, type, nullable=False)


# Catalogs, schemas, tables and keys

_TABLE_TYPE = "TABLE"
_TEXT_TYPE = pa.string()
_CATALOGS = pa.schema([_required_field("catalog_name", _TEXT_TYPE)])
_TABLE_TYPES = pa.schema([_required_field("table_type", _TEXT_TYPE)])
_SCHEMAS = pa.schema(
    [pa.field("catalog_name", _TEXT_TYPE), _required_field("db_schema_name", _TEXT_TYPE)]
)


def _table_fields(prefix: str = "") -> list["pa.Field[Any]"]:
    return [
        pa.field(f"{prefix}catalog_name", _TEXT_TYPE),
        pa.field(f"{prefix}db_schema_name", _TEXT_TYPE),
        _required_field(f"{prefix}table_name", _TEXT_TYPE),
    ]


_TABLES = pa.schema([*_table_fields(), *_TABLE_TYPES])
_TABLES_WITH_SCHEMAS = _TABLES.append(_required_field("table_schema", pa.binary()))
_PRIMARY_KEYS = pa.schema(
    [
        *_table_fields(),
        _required_field("column_name", _TEXT_TYPE),
        pa.field("key_name", _TEXT_TYPE),
        _required_field("key_sequence", pa.int32()),
    ]
)
_FOREIGN_KEYS = pa.schema(
    [
        *_table_fields("pk_"),
        _required_field("pk_column_name", _TEXT_TYPE),
        *_table_fields("fk_"),
        _required_field("fk_column_name", _TEXT_TYPE),
        _required_field("key_sequence", pa.int32()),
        pa.field("fk_key_name", _TEXT_TYPE),
        pa.field("pk_key_name", _TEXT_TYPE),
        _required_field("update_rule", pa.uint8()),
        _required_field("delete_rule", pa.uint8()),
    ]
)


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
    return pa.schema(map(_with_column_metadata, fields)).serialize().to_pybytes()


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
        matches = pc.match_like(pa.array(names, _TEXT_TYPE), getattr(command, field))
    except pa.ArrowInvalid:
        raise InvalidRequestError(f"the {field} is too complex") from None
    return {name for name, is_match in zip(names, matches.to_pylist(), strict=True) if is_match}


# SQL info: the features of the server, by the ids of the protocol

_TEXT, _FLAG, _LONG, _INT, _WORDS, _MAP = range(6)
"""The kinds of value, as positions in the union below."""
_UNION_MEMBERS: list["pa.Field[Any]"] = [
    pa.field("string_value", pa.string()),
    pa.field("bool_value", pa.bool_()),
    pa.field("bigint_value", pa.int64()),
    pa.field("int32_bitmask", pa.int32()),
    pa.field("string_list", pa.list_(pa.string())),
    pa.field("int32_to_int32_list_map", pa.map_(pa.int32(), pa.list_(pa.int32()))),
]
_SQL_INFO_SCHEMA = pa.schema(
    [_required_field("info_name", pa.uint32()), pa.field("value", pa.dense_union(_UNION_MEMBERS))]
)

# Flight SQL's codes of types, for the table of casts
_BIGINT, _BIT, _DATE, _DECIMAL, _FLOAT, _INTEGER, _REAL = 0, 2, 4, 5, 6, 7, 13
_TIME, _TIMESTAMP, _VARBINARY, _VARCHAR = 15, 16, 18, 19
_NUMBERS = [_BIGINT, _BIT, _DECIMAL, _FLOAT, _INTEGER, _REAL]
_CASTS = {
    **{number: [*_NUMBERS, _VARCHAR] for number in _NUMBERS},
    _DATE: [_DATE, _TIMESTAMP, _VARCHAR],
    _TIME: [_TIME, _VARCHAR],
    _TIMESTAMP: [_DATE, _TIME, _TIMESTAMP, _VARCHAR],
    _VARBINARY: [_VARBINARY, _VARCHAR],
    _VARCHAR: [*_NUMBERS, _DATE, _TIME, _TIMESTAMP, _VARBINARY, _VARCHAR],
}
_KEYWORDS = "ANTI ASOF EXCLUDE ILIKE LIMIT OFFSET PIVOT POSITIONAL QUALIFY SEMI SHOW UNPIVOT"
_NUMERIC_FUNCTIONS = (
    "ABS ACOS ASIN ATAN ATAN2 CEILING COS COT DEGREES EXP FLOOR LOG10 MOD PI POWER RADIANS "
    "ROUND SIGN SIN SQRT TAN"
)
_STRING_FUNCTIONS = (
    "ASCII CONCAT LCASE LEFT LENGTH LTRIM REPEAT REPLACE RIGHT RTRIM SUBSTRING UCASE"
)
_DATETIME_FUNCTIONS = (
    "DAYNAME DAYOFMONTH DAYOFYEAR HOUR MINUTE MONTH MONTHNAME NOW QUARTER SECOND WEEK YEAR"
)

# JDBC fails on any id that is missing.
_INFO: dict[int, tuple[int, object]] = {
    0: (_TEXT, "hudi-flight"),
    1: (_TEXT, version("hudi-flight")),
    2: (_TEXT, pa.__version__),
    3: (_FLAG, False),  # read only
    4: (_FLAG, True),  # SQL
    5: (_FLAG, False),  # Substrait
    6: (_TEXT, None),  # its lowest version
    7: (_TEXT, None),  # its highest version
    8: (_INT, 0),  # transactions: none
    9: (_FLAG, True),  # cancelling
    10: (_FLAG, True),  # bulk ingest
    11: (_FLAG, False),  # bulk ingest in transactions
    100: (_INT, 0),  # handles never expire
    101: (_INT, 0),  # nor would transactions
    500: (_FLAG, False),  # CREATE CATALOG
    501: (_FLAG, False),  # CREATE SCHEMA
    502: (_FLAG, True),  # CREATE TABLE
    503: (_INT, 1),  # names ignore case
    504: (_TEXT, '"'),
    505: (_INT, 1),  # quoted names too
    506: (_FLAG, True),  # all tables can be read
    507: (_INT, 3),  # nulls sort last
    508: (_WORDS, _KEYWORDS.split()),
    509: (_WORDS, _NUMERIC_FUNCTIONS.split()),
    510: (_WORDS, _STRING_FUNCTIONS.split()),
    511: (_WORDS, ["IFNULL"]),  # system functions
    512: (_WORDS, _DATETIME_FUNCTIONS.split()),
    513: (_TEXT, "\\"),  # the escape in name patterns
    514: (_TEXT, ""),  # other characters of names
    515: (_FLAG, True),  # column aliases
    516: (_FLAG, True),  # null plus anything is null
    517: (_MAP, list(_CASTS.items())),
    518: (_FLAG, True),  # table aliases
    519: (_FLAG, False),  # which must differ from the table's name
    520: (_FLAG, True),  # expressions in ORDER BY
    521: (_FLAG, True),  # ORDER BY of what is not selected
    522: (_INT, 0b11),  # GROUP BY of what is not selected
    523: (_FLAG, True),  # LIKE with ESCAPE
    524: (_FLAG, True),  # NOT NULL columns
    525: (_INT, 0b1),  # ODBC's minimum grammar
    526: (_INT, 0b1),  # SQL-92, entry level
    527: (_FLAG, False),  # integrity constraints
    528: (_INT, 0b110),  # full and limited outer joins; JDBC reads it as a bit mask
    529: (_TEXT, "schema"),
    530: (_TEXT, "procedure"),
    531: (_TEXT, "catalog"),
    532: (_FLAG, True),  # the catalog comes first in a name
    533: (_INT, 0),  # schemas in procedure calls, indexes and privileges
    534: (_INT, 0),  # catalogs in those
    535: (_INT, 0),  # positioned updates
    536: (_FLAG, False),  # SELECT FOR UPDATE
    537: (_FLAG, False),  # stored procedures
    538: (_INT, 0b1111),  # subqueries of every kind
    539: (_FLAG, True),  # correlated ones
    540: (_INT, 0b11),  # UNION and UNION ALL
    **dict.fromkeys(range(541, 562), (_LONG, 0)),  # no stated limit on any length or count
    556: (_FLAG, True),  # a row's size includes its blobs
    562: (_LONG, 0),  # default isolation: none; JDBC takes only 64 bits
    563: (_FLAG, False),  # transactions
    564: (_INT, 0b1),  # isolation levels: none
    565: (_FLAG, False),  # DDL commits a transaction
    566: (_FLAG, False),  # DDL is ignored in a transaction
    567: (_INT, 0b10),  # result sets go forward only
    568: (_INT, 0),  # concurrency of result sets of no stated type
    569: (_INT, 0b10),  # forward-only ones are read-only
    570: (_INT, 0),  # there are no scrolling ones, sensitive
    571: (_INT, 0),  # or not
    572: (_FLAG, True),  # batches of updates
    573: (_FLAG, False),  # savepoints in transactions
    574: (_FLAG, False),  # named parameters
    575: (_FLAG, False),  # locators update a copy
    576: (_FLAG, False),  # functions through the call escape
}


def _list_sql_info(ids: Sequence[int]) -> pa.Table:
    """Return the SQL info with these ids, or all of it for none. Unknown ids are skipped."""
    known = [id for id in dict.fromkeys(ids or _INFO) if id in _INFO]
    values: list[list[Any]] = [[] for _ in _UNION_MEMBERS]
    kinds, offsets = [], []
    for kind, value in (_INFO[id] for id in known):
        kinds.append(kind)
        offsets.append(len(values[kind]))
        values[kind].append(value)
    union = pa.UnionArray.from_dense(
        pa.array(kinds, pa.int8()),
        pa.array(offsets, pa.int32()),
        [
            pa.array(member_values, member.type)
            for member_values, member in zip(values, _UNION_MEMBERS, strict=True)
        ],
        [member.name for member in _UNION_MEMBERS],
    )
    return pa.table([pa.array(known, pa.uint32()), union], schema=_SQL_INFO_SCHEMA)


# Type info: the column types, as JDBC and ODBC describe them

_INT32, _STRING, _BOOL = pa.int32(), pa.string(), pa.bool_()
_TYPE_INFO_SCHEMA = pa.schema(
    [
        _required_field("type_name", _STRING),
        _required_field("data_type", _INT32),
        pa.field("column_size", _INT32),
        pa.field("literal_prefix", _STRING),
        pa.field("literal_suffix", _STRING),
        pa.field("create_params", pa.list_(_required_field("item", _STRING))),
        _required_field("nullable", _INT32),
        _required_field("case_sensitive", _BOOL),
        _required_field("searchable", _INT32),
        pa.field("unsigned_attribute", _BOOL),
        _required_field("fixed_prec_scale", _BOOL),
        pa.field("auto_increment", _BOOL),
        pa.field("local_type_name", _STRING),
        pa.field("minimum_scale", _INT32),
        pa.field("maximum_scale", _INT32),
        _required_field("sql_data_type", _INT32),
        pa.field("datetime_subcode", _INT32),
        pa.field("num_prec_radix", _INT32),
        pa.field("interval_precision", _INT32),
    ]
)

_NULLABLE = 1
_SEARCHABLE_WITHOUT_LIKE, _SEARCHABLE = 2, 3
_SQL_DATETIME = 9
_MAX_LENGTH = 2**31 - 1
_COLUMN_METADATA_PREFIX = "ARROW:FLIGHT:SQL:"


def _type_info(name: str, code: int, size: int, **others: object) -> dict[str, Any]:
    return {
        "type_name": name,
        "data_type": code,
        "column_size": size,
        "nullable": _NULLABLE,
        "case_sensitive": False,
        "searchable": _SEARCHABLE_WITHOUT_LIKE,
        "fixed_prec_scale": False,
        "sql_data_type": code,
        **others,
    }


def _numeric_type_info(name: str, code: int, digits: int, **others: object) -> dict[str, Any]:
    fixed = {"unsigned_attribute": False, "auto_increment": False, "num_prec_radix": 10}
    return _type_info(name, code, digits, **fixed, **others)


def _datetime_type_info(name: str, code: int, size: int, keyword: str) -> dict[str, Any]:
    quotes = {"literal_prefix": f"{keyword} '", "literal_suffix": "'"}
    return _type_info(
        name, code, size, sql_data_type=_SQL_DATETIME, datetime_subcode=code % 10, **quotes
    )


_TYPES = [
    _type_info("BOOLEAN", -7, 1),
    _numeric_type_info("BIGINT", -5, 19),
    _type_info("BINARY", -3, _MAX_LENGTH),
    _numeric_type_info(
        "DECIMAL",
        3,
        MAX_PRECISION,
        create_params=["precision", "scale"],
        minimum_scale=0,
        maximum_scale=MAX_PRECISION,
    ),
    _numeric_type_info("INT", 4, 10),
    _numeric_type_info("FLOAT", 7, 7),
    _numeric_type_info("DOUBLE", 8, 15),
    _type_info(
        "STRING",
        12,
        _MAX_LENGTH,
        literal_prefix="'",
        literal_suffix="'",
        case_sensitive=True,
        searchable=_SEARCHABLE,
    ),
    _datetime_type_info("DATE", 91, 10, "DATE"),
    _datetime_type_info("TIMESTAMP", 93, 26, "TIMESTAMPTZ"),
    _datetime_type_info("TIMESTAMP_NTZ", 93, 26, "TIMESTAMP"),
]


def _list_type_info(data_type: int | None) -> pa.Table:
    """Describe the column types: all of them, or those with this JDBC type code."""
    return pa.Table.from_pylist(
        [t for t in _TYPES if data_type in (None, t["data_type"])], _TYPE_INFO_SCHEMA
    )


def _with_column_metadata(field: "pa.Field[Any]") -> "pa.Field[Any]":
    """Add the metadata from which drivers learn a column's SQL type."""
    metadata = {"TYPE_NAME": type_name(field.type).upper(), "IS_AUTO_INCREMENT": "0"}
    if pa.types.is_decimal(field.type):
        metadata |= {"PRECISION": str(field.type.precision), "SCALE": str(field.type.scale)}
    return field.with_metadata(
        {_COLUMN_METADATA_PREFIX + key: value for key, value in metadata.items()}
    )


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
    "CommandGetSqlInfo": _SQL_INFO_SCHEMA,
    "CommandGetXdbcTypeInfo": _TYPE_INFO_SCHEMA,
}
METADATA_COMMANDS = frozenset(_SCHEMAS_BY_COMMAND)
