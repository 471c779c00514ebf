"""Arrow values and types as nodes of a syntax tree."""

from functools import lru_cache
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.schema.nested import decoded_type, is_bytes, is_text

ASSIGNED_TO = "assigned to"
"""Marks a CAST that the server wrote for a column, with that column's name. It must be exact."""
PARAMETER_COLUMN = "hudi#$"
"""How the columns of many rows of parameters begin."""

_TYPE_NAMES: dict[pa.DataType, str] = {
    pa.bool_(): "BOOLEAN",
    pa.int8(): "TINYINT",
    pa.int16(): "SMALLINT",
    pa.int32(): "INT",
    pa.int64(): "BIGINT",
    pa.uint8(): "UTINYINT",
    pa.uint16(): "USMALLINT",
    pa.uint32(): "UINTEGER",
    pa.uint64(): "UBIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.date32(): "DATE",
    pa.date64(): "DATE",
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def literal(value: "pa.Scalar[Any]") -> exp.Expr:
    """Text stays without a type, so that it is read as whatever stands beside it."""
    if isinstance(value, pa.DictionaryScalar):
        return literal(value.value) if value.is_valid else exp.null()
    if is_text(value.type):
        return _text(value.as_py()) if value.is_valid else exp.null()
    if value.type == pa.null():
        return exp.null()
    to = sql_type(value.type)
    return exp.Cast(this=_untyped(value) if value.is_valid else exp.null(), to=to)


def sql_type(type: pa.DataType) -> exp.DataType:
    type = decoded_type(type)
    if isinstance(type, pa.MapType):
        return _nested("MAP", [sql_type(type.key_type), sql_type(type.item_type)])
    if isinstance(type, _LISTS):
        return _nested("ARRAY", [sql_type(type.value_type)])
    if isinstance(type, pa.StructType):
        fields = [exp.ColumnDef(this=quoted(one.name), kind=sql_type(one.type)) for one in type]
        return _nested("STRUCT", fields)
    return _parsed_type(_leaf_name(type)).copy()


def quoted(name: str) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=True)


@lru_cache(maxsize=256)
def _parsed_type(name: str) -> exp.DataType:
    """Each cell of VALUES needs one, and to copy is far quicker than to parse."""
    return exp.DataType.build(name, dialect="duckdb")


def _leaf_name(type: pa.DataType) -> str:
    if is_text(type) or type == pa.null():
        return "VARCHAR"
    if is_bytes(type):
        return "BLOB"
    if pa.types.is_decimal(type):
        return f"DECIMAL({type.precision}, {type.scale})"
    if pa.types.is_time(type):
        return "TIME"
    if pa.types.is_timestamp(type):
        return "TIMESTAMPTZ" if type.tz else "TIMESTAMP"
    if pa.types.is_duration(type):
        return "INTERVAL"
    if type not in _TYPE_NAMES:
        raise UnsupportedError(f"SQL parameters of type {type}")
    return _TYPE_NAMES[type]


def _nested(kind: str, children: list[Any]) -> exp.DataType:
    return exp.DataType(this=exp.DType[kind], expressions=children, nested=True)


def _untyped(value: Any) -> exp.Expr:
    type = value.type
    if isinstance(type, pa.MapType):
        return _call("map_from_entries", exp.Array(expressions=list(map(literal, value.values))))
    if isinstance(type, _LISTS):
        return exp.Array(expressions=list(map(literal, value.values)))
    if isinstance(type, pa.StructType):
        fields = [exp.PropertyEQ(this=quoted(k), expression=literal(v)) for k, v in value.items()]
        return exp.Struct(expressions=fields)
    if is_bytes(type):
        return _call("unhex", _text(value.as_py().hex()))
    if pa.types.is_duration(type):
        return _text(f"{value.cast(pa.duration('us')).value} microseconds")
    if pa.types.is_decimal(type):
        return _text(format(value.as_py(), "f"))
    return _text(value.cast(pa.string()).as_py())


def _text(text: str) -> exp.Expr:
    """SQL text has no way to spell a zero character."""
    if "\0" in text:
        return _call("decode", _call("unhex", exp.Literal.string(text.encode().hex())))
    return exp.Literal.string(text)


def _call(name: str, argument: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=[argument])
