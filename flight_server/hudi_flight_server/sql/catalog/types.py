"""Column types as JDBC and ODBC describe them: the list of types, and the metadata of a column."""

from typing import Any

import pyarrow as pa

from hudi_flight_engine.spi import MAX_PRECISION, type_name
from hudi_flight_server.sql.catalog.listing import CatalogEntry, Column
from hudi_flight_server.sql.tables import CATALOG


def required_field(name: str, type: pa.DataType) -> "pa.Field[Any]":
    return pa.field(name, type, nullable=False)


_INT32, _STRING, _BOOL = pa.int32(), pa.string(), pa.bool_()
TYPE_INFO_SCHEMA = pa.schema(
    [
        required_field("type_name", _STRING),
        required_field("data_type", _INT32),
        pa.field("column_size", _INT32),
        pa.field("literal_prefix", _STRING),
        pa.field("literal_suffix", _STRING),
        pa.field("create_params", pa.list_(required_field("item", _STRING))),
        required_field("nullable", _INT32),
        required_field("case_sensitive", _BOOL),
        required_field("searchable", _INT32),
        pa.field("unsigned_attribute", _BOOL),
        required_field("fixed_prec_scale", _BOOL),
        pa.field("auto_increment", _BOOL),
        pa.field("local_type_name", _STRING),
        pa.field("minimum_scale", _INT32),
        pa.field("maximum_scale", _INT32),
        required_field("sql_data_type", _INT32),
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


def list_type_info(data_type: int | None) -> pa.Table:
    """Describe the column types: all of them, or those with this JDBC type code."""
    return pa.Table.from_pylist(
        [t for t in _TYPES if data_type in (None, t["data_type"])], TYPE_INFO_SCHEMA
    )


def describe_column(entry: CatalogEntry, column: Column) -> "pa.Field[Any]":
    """Return a column as a field, with the metadata from which drivers learn all else about it."""
    attributes, name = column.attributes, type_name(column.type)
    # The names in a struct keep their case, and a decimal's digits are given apart.
    name = name if pa.types.is_nested(column.type) else name.partition("(")[0].upper()
    info = next((one for one in _TYPES if one["type_name"] == name), {})
    metadata = {
        "CATALOG_NAME": CATALOG,
        "SCHEMA_NAME": entry.schema,
        "TABLE_NAME": entry.table,
        "TYPE_NAME": name,
        "PRECISION": column.precision or info.get("column_size"),
        "SCALE": column.scale,
        "IS_AUTO_INCREMENT": 0,
        "IS_CASE_SENSITIVE": int(info.get("case_sensitive", False)),
        "IS_READ_ONLY": int(entry.view is not None),
        "IS_SEARCHABLE": 1,
        "REMARKS": attributes.comment,
    }
    texts: dict[bytes | str, bytes | str] = {
        _COLUMN_METADATA_PREFIX + key: str(value)
        for key, value in metadata.items()
        if value is not None
    }
    return pa.field(column.name, column.type, not attributes.not_null).with_metadata(texts)
