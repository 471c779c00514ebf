"""The columns of a seed, which dbt reads with agate, as SQL types and as Arrow arrays."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import agate
import pyarrow as pa

_MAX_DIGITS = 38


def choose_type(column: agate.Column) -> tuple[str, pa.DataType]:
    """Return the type that holds every value of the column, in SQL and in Arrow."""
    values = column.values_without_nulls()
    match column.data_type:
        case agate.Text():
            return "string", pa.string()
        case agate.Boolean():
            return "boolean", pa.bool_()
        case agate.Date():
            return "date", pa.date32()
        case agate.DateTime() if any(value.tzinfo for value in values):
            return "timestamptz", pa.timestamp("us", "UTC")
        case agate.DateTime():
            return "timestamp_ntz", pa.timestamp("us")
    return _choose_number_type([Decimal(value) for value in values])


def _choose_number_type(values: Sequence[Decimal]) -> tuple[str, pa.DataType]:
    finite = [value for value in values if value.is_finite()]
    scale = max([0, *(-int(value.as_tuple().exponent) for value in finite)])
    if scale == 0 and len(finite) == len(values):
        if all(-(2**31) <= value < 2**31 for value in values):
            return "int", pa.int32()
        if all(-(2**63) <= value < 2**63 for value in values):
            return "bigint", pa.int64()
    if all(Decimal(repr(float(value))) == value for value in finite):
        return "double", pa.float64()
    if len(finite) == len(values) and max(map(Decimal.adjusted, values)) < _MAX_DIGITS - scale > 0:
        return f"decimal({_MAX_DIGITS},{scale})", pa.decimal128(_MAX_DIGITS, scale)
    return "string", pa.string()  # no number holds all the digits


def to_arrow(seed: agate.Table) -> pa.Table:
    return pa.table(list(map(_to_array, seed.columns)), names=list(seed.column_names))


def _to_array(column: agate.Column) -> "pa.Array[Any]":
    name, type = choose_type(column)
    convert = {"int": int, "bigint": int, "double": float, "string": str}.get(name)
    values = column.values()
    if convert:
        values = [None if value is None else convert(value) for value in values]
    array: pa.Array[Any] = pa.array(values, type)
    return array
