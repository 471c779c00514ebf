"""SQLAlchemy's types here: their names in SQL, and how their values are sent and read."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
from sqlalchemy import Column, Dialect, cast, exc, types
from sqlalchemy.sql.compiler import GenericTypeCompiler

_Processor = Callable[[Any], Any]

_DEFAULT_DECIMAL = "DECIMAL(38, 10)"
"""For a `Numeric` with no precision. The server's own default would hold no fraction."""
_DAYS_IN_A_MONTH = 30  # as DuckDB compares intervals


class Nested(types.UserDefinedType[Any]):
    """A map or a struct, by its SQL name, such as `map<string,int>`. Its values are dicts."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def get_col_spec(self, **kw: Any) -> str:
        return self.name


class HudiTypeCompiler(GenericTypeCompiler):
    """Writes the name of a type, for a column or a CAST."""

    def visit_FLOAT(self, type_: Any, **kw: Any) -> str:
        return "DOUBLE"  # the server's FLOAT has 32 bits, and Python's has 64

    def visit_NUMERIC(self, type_: Any, **kw: Any) -> str:
        if type_.precision is None:
            return _DEFAULT_DECIMAL if type_.scale is None else f"DECIMAL(38, {type_.scale:d})"
        return f"DECIMAL({type_.precision:d}, {type_.scale or 0:d})"

    visit_DECIMAL = visit_NUMERIC

    def visit_DATETIME(self, type_: Any, **kw: Any) -> str:
        return "TIMESTAMPTZ" if type_.timezone else "TIMESTAMP_NTZ"

    visit_TIMESTAMP = visit_DATETIME

    def visit_TIME(self, type_: Any, **kw: Any) -> str:
        if type_.timezone:
            raise exc.CompileError("a time of day cannot have a zone; use DateTime(timezone=True)")
        return "VARCHAR" if isinstance(kw.get("type_expression"), Column) else "TIME"

    def visit_ARRAY(self, type_: Any, **kw: Any) -> str:
        return self.process(type_.item_type, **kw) + "[]" * (type_.dimensions or 1)

    def visit_type_decorator(self, type_: Any, **kw: Any) -> str:
        if not isinstance(type_, types.Interval):
            return super().visit_type_decorator(type_, **kw)
        if isinstance(kw.get("type_expression"), Column):
            raise exc.CompileError("Hudi stores no interval; store a number of seconds")
        return "INTERVAL"


def reflect_type(name: str) -> types.TypeEngine[Any]:
    """Return the type for a `data_type` of `information_schema`."""
    if decimal := re.fullmatch(r"decimal\((\d+),(\d+)\)", name):
        return types.DECIMAL(int(decimal[1]), int(decimal[2]))
    if array := re.fullmatch(r"((?:array<)+)(.*)", name, re.DOTALL):
        dimensions = array[1].count("<")
        return types.ARRAY(reflect_type(array[2][:-dimensions]), dimensions=dimensions)
    if name.startswith(("map<", "struct<")):
        return Nested(name)
    return _REFLECTED.get(name, types.NullType)()


_REFLECTED: dict[str, Callable[[], types.TypeEngine[Any]]] = {
    "boolean": types.BOOLEAN,
    "tinyint": types.SMALLINT,
    "smallint": types.SMALLINT,
    "int": types.INTEGER,
    "bigint": types.BIGINT,
    "float": types.REAL,
    "double": types.DOUBLE,
    "string": types.VARCHAR,
    "binary": types.BLOB,
    "date": types.DATE,
    "time": types.TIME,
    "timestamp": lambda: types.TIMESTAMP(timezone=True),
    "timestamp_ntz": types.TIMESTAMP,
}


# Values. SQLAlchemy swaps each of these classes in for the one that `COLSPECS` lists it under.


def _unless_null(convert: _Processor) -> _Processor:
    return lambda value: None if value is None else convert(value)


def _to_decimal(value: Any) -> Decimal:
    return value if isinstance(value, Decimal) else Decimal(str(value))


class _Integer(types.Integer):
    """A sum of integers arrives as a decimal."""

    def result_processor(self, dialect: Dialect, coltype: Any) -> _Processor | None:
        is_whole_decimal = isinstance(coltype, pa.Decimal128Type) and coltype.scale == 0
        return _unless_null(int) if is_whole_decimal else None


class _BigInteger(_Integer, types.BigInteger):
    __visit_name__ = "big_integer"


class _Numeric(types.Numeric[Any]):
    """A column of parameters needs one type, and a quotient arrives as a double."""

    def bind_processor(self, dialect: Dialect) -> _Processor:
        return _unless_null(_to_decimal)

    def result_processor(self, dialect: Dialect, coltype: Any) -> _Processor:
        return _unless_null(_to_decimal if self.asdecimal else float)


class _Float(types.Float[Any]):
    def bind_processor(self, dialect: Dialect) -> _Processor:
        return lambda value: float(value) if isinstance(value, Decimal) else value


class _Real(_Float, types.REAL[Any]):
    """The server rounds a double to 32 bits only if it is told to."""

    __visit_name__ = "REAL"

    def bind_expression(self, bindvalue: Any) -> Any:
        return cast(bindvalue, self)


class _Time(types.Time):
    """Hudi has no time of day, so it is stored as text of one width, which sorts as times do."""

    def bind_processor(self, dialect: Dialect) -> _Processor:
        return _unless_null(_format_time)

    def literal_processor(self, dialect: Dialect) -> _Processor:
        return lambda value: f"'{_format_time(value)}'"

    def result_processor(self, dialect: Dialect, coltype: Any) -> _Processor:
        return lambda value: time.fromisoformat(value) if isinstance(value, str) else value


def _format_time(value: time | str) -> str:
    value = time.fromisoformat(value) if isinstance(value, str) else value
    if value.tzinfo is not None:
        raise ValueError("a time of day cannot have a zone")
    return value.isoformat("microseconds")


class _Interval(types.Interval):
    """SQLAlchemy would send a `timedelta` as a time after 1970, with which arithmetic is wrong."""

    cache_ok = True

    def bind_processor(self, dialect: Dialect) -> Any:
        return None

    def literal_processor(self, dialect: Dialect) -> Any:
        return lambda value: f"to_microseconds({value // timedelta(microseconds=1)})"

    def result_processor(self, dialect: Dialect, coltype: Any) -> Any:
        return _unless_null(_to_timedelta)


def _to_timedelta(value: Any) -> timedelta:
    days = value.months * _DAYS_IN_A_MONTH + value.days
    return timedelta(days, microseconds=value.nanoseconds // 1000)


class _Binary(types.LargeBinary):
    def literal_processor(self, dialect: Dialect) -> _Processor:
        return lambda value: f"unhex('{value.hex()}')"


COLSPECS: dict[Any, Any] = {
    types.Integer: _Integer,
    types.BigInteger: _BigInteger,
    types.Numeric: _Numeric,
    types.Float: _Float,
    types.REAL: _Real,
    types.Time: _Time,
    types.Interval: _Interval,
    **dict.fromkeys((types.LargeBinary, types.BINARY, types.VARBINARY), _Binary),
}
