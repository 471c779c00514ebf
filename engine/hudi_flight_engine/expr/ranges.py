"""Column ranges and the order of values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from hudi_flight_engine.expr.types import Values, is_time, pc, steps_since_epoch
from hudi_flight_engine.schema.infinity import infinity_codes, tick_range

#: A top-level column, then the struct fields below it.
ColumnPath: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class ColumnRange:
    """Inclusive bounds in the column's type, where None is unknown.

    `has_null` and `has_value` mean "may have". Parquet statistics leave NaN out, so a range of
    floats may always hold NaN too.
    """

    low: pa.Scalar[Any] | None
    high: pa.Scalar[Any] | None
    has_null: bool
    has_value: bool


Ranges: TypeAlias = Mapping[ColumnPath, ColumnRange]


#: A rank, then a value. The rank places the unbounded ends and NaN.
SortKey: TypeAlias = tuple[int, Any]

_BELOW_ALL: SortKey = (-1, 0)
_NAN: SortKey = (1, 0)
_ABOVE_ALL: SortKey = (2, 0)

_KERNELS = {"=": "equal", "<": "less", ">": "greater"}


def compare_values(operator: str, left: Values, right: Values | pa.Scalar[Any]) -> Values:
    """One of `=`, `<` and `>`. The other comparisons are their negations."""
    result = pc.call_function(_KERNELS[operator], [left, right])
    if not pa.types.is_floating(left.type):
        return result
    left_nan, right_nan = pc.is_nan(left), pc.is_nan(right)
    if operator == "=":
        return pc.or_(result, pc.and_(left_nan, right_nan))
    if operator == ">":
        return pc.or_(result, pc.and_not(left_nan, right_nan))
    return pc.or_(result, pc.and_not(right_nan, left_nan))


def canonicalize(values: Values) -> Values:
    """Values that are equal only if their bits are, for look-up by hash."""
    if not pa.types.is_floating(values.type):
        return values
    return pc.if_else(pc.is_nan(values), math.nan, pc.add(values.cast(pa.float64()), 0.0))


def sort_key(scalar: pa.Scalar[Any]) -> SortKey:
    """A Python value that sorts as the scalar does among others of its type."""
    if isinstance(scalar, pa.BinaryScalar):
        # Statistics may cut a string in the middle of a character.
        return 0, scalar.as_buffer().to_pybytes()
    if is_time(scalar.type):
        return 0, steps_since_epoch(scalar)
    value = scalar.as_py()
    return _NAN if isinstance(value, float) and math.isnan(value) else (0, value)


def list_intervals(known: ColumnRange, type: pa.DataType) -> list[tuple[SortKey, SortKey]]:
    """Closed intervals that hold every value, other than null, of a column."""
    if not known.has_value:
        return []
    bounded = _bound(known.low, _BELOW_ALL), _bound(known.high, _ABOVE_ALL)
    if is_time(type):
        return [bounded, *_coded_infinities(*bounded, type)]
    return [bounded, (_NAN, _NAN)] if pa.types.is_floating(type) else [bounded]


def _coded_infinities(
    low: SortKey, high: SortKey, type: pa.DataType
) -> list[tuple[SortKey, SortKey]]:
    """A file may hold a code for an infinity, which is read as a value outside its bounds."""
    return [
        ((0, end), (0, end))
        for end, codes in zip(tick_range(type), infinity_codes(type), strict=True)
        if any(low <= (0, code) <= high for code in codes)
    ]


def _bound(scalar: pa.Scalar[Any] | None, unknown: SortKey) -> SortKey:
    if scalar is None or not scalar.is_valid:
        return unknown
    bound = sort_key(scalar)
    return unknown if bound == _NAN else bound
