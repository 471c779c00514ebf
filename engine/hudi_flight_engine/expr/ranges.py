"""What statistics say about a column's values, and the order in which values are compared.

The order is the same for rows and for bounds: NaN is the largest float, and -0.0 equals 0.0.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from hudi_flight_engine.expr.types import Values, is_time_type, pc, steps_since_epoch
from hudi_flight_engine.schema.infinity import infinity_codes, tick_range

#: A top-level column, then the struct fields below it.
ColumnPath: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class ColumnRange:
    """What is known about one column of some rows, without reading them.

    `low` and `high` are inclusive bounds in the column's type, and None if unknown. `has_null` and
    `has_value` mean "may have". Parquet statistics leave NaN out, so a range of floats may always
    hold NaN too.
    """

    low: pa.Scalar[Any] | None
    high: pa.Scalar[Any] | None
    has_null: bool
    has_value: bool


#: What is known about each column of a file, a row group or a partition.
Ranges: TypeAlias = Mapping[ColumnPath, ColumnRange]


#: A rank, then a value. The rank places the unbounded ends and NaN.
SortKey: TypeAlias = tuple[int, Any]

_BELOW_ALL: SortKey = (-1, 0)
_NAN: SortKey = (1, 0)
_ABOVE_ALL: SortKey = (2, 0)

_KERNELS = {"=": "equal", "<": "less", ">": "greater"}


def compare_values(operator: str, left: Values, right: Values | pa.Scalar[Any]) -> Values:
    """Apply one of `=`, `<` and `>`. The other comparisons are their negations."""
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
    """Give all NaNs, and both zeros, the same bits, so that a look-up by hash finds them."""
    if not pa.types.is_floating(values.type):
        return values
    return pc.if_else(pc.is_nan(values), math.nan, pc.add(values.cast(pa.float64()), 0.0))


def sort_key(scalar: pa.Scalar[Any]) -> SortKey:
    """Return a Python value that sorts as the scalar does among others of its type."""
    if isinstance(scalar, pa.BinaryScalar):
        # Statistics may cut a string in the middle of a character.
        return 0, scalar.as_buffer().to_pybytes()
    if is_time_type(scalar.type):
        return 0, steps_since_epoch(scalar)
    value = scalar.as_py()
    return _NAN if isinstance(value, float) and math.isnan(value) else (0, value)


def list_intervals(known: ColumnRange, type: pa.DataType) -> list[tuple[SortKey, SortKey]]:
    """Return closed intervals that together hold every non-null value of a column."""
    if not known.has_value:
        return []
    bounded = _bound_key(known.low, _BELOW_ALL), _bound_key(known.high, _ABOVE_ALL)
    if is_time_type(type):
        return [bounded, *_infinity_intervals(*bounded, type)]
    return [bounded, (_NAN, _NAN)] if pa.types.is_floating(type) else [bounded]


def _infinity_intervals(
    low: SortKey, high: SortKey, type: pa.DataType
) -> list[tuple[SortKey, SortKey]]:
    """Return an interval for each infinity that a column of times may hold.

    A file may store a code for an infinity, which is read as a value outside the file's bounds.
    """
    return [
        ((0, end), (0, end))
        for end, codes in zip(tick_range(type), infinity_codes(type), strict=True)
        if any(low <= (0, code) <= high for code in codes)
    ]


def _bound_key(scalar: pa.Scalar[Any] | None, unknown: SortKey) -> SortKey:
    if scalar is None or not scalar.is_valid:
        return unknown
    bound = sort_key(scalar)
    return unknown if bound == _NAN else bound
