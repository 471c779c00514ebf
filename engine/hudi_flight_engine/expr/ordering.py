"""The order of values, for arrays and for bounds: NaN is largest, and -0.0 equals 0.0."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import pyarrow as pa

from hudi_flight_engine.expr import compute as pc
from hudi_flight_engine.expr.kinds import Values, is_time, steps_since_epoch
from hudi_flight_engine.expr.ranges import ColumnRange
from hudi_flight_engine.schema.infinity import infinity_codes, tick_range

#: A rank, then a value. The rank places the unbounded ends and NaN.
Key: TypeAlias = tuple[int, Any]

_BELOW_ALL: Key = (-1, 0)
_NAN: Key = (1, 0)
_ABOVE_ALL: Key = (2, 0)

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


def canonical(values: Values) -> Values:
    """Values that are equal only if their bits are, for look-up by hash."""
    if not pa.types.is_floating(values.type):
        return values
    return pc.if_else(pc.is_nan(values), math.nan, pc.add(values.cast(pa.float64()), 0.0))


def key(scalar: pa.Scalar[Any]) -> Key:
    """A Python value that sorts as the scalar does among others of its type."""
    if isinstance(scalar, pa.BinaryScalar):
        # Statistics may cut a string in the middle of a character.
        return 0, scalar.as_buffer().to_pybytes()
    if is_time(scalar.type):
        return 0, steps_since_epoch(scalar)
    value = scalar.as_py()
    return _NAN if isinstance(value, float) and math.isnan(value) else (0, value)


def intervals(known: ColumnRange, type: pa.DataType) -> list[tuple[Key, Key]]:
    """Closed intervals that hold every value, other than null, of a column."""
    if not known.has_value:
        return []
    bounded = _bound(known.low, _BELOW_ALL), _bound(known.high, _ABOVE_ALL)
    if is_time(type):
        return [bounded, *_coded_infinities(*bounded, type)]
    return [bounded, (_NAN, _NAN)] if pa.types.is_floating(type) else [bounded]


def _coded_infinities(low: Key, high: Key, type: pa.DataType) -> list[tuple[Key, Key]]:
    """A file may hold a code for an infinity, which is read as a value outside its bounds."""
    return [
        ((0, end), (0, end))
        for end, codes in zip(tick_range(type), infinity_codes(type), strict=True)
        if any(low <= (0, code) <= high for code in codes)
    ]


def _bound(scalar: pa.Scalar[Any] | None, unknown: Key) -> Key:
    if scalar is None or not scalar.is_valid:
        return unknown
    bound = key(scalar)
    return unknown if bound == _NAN else bound
