"""The types of values in expressions: which of them mix, and how decimals are calculated.

Decimal results have the precision and scale that Spark gives them. Halves round away from zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import reduce
from typing import Any, Final, Protocol, TypeAlias, cast

import pyarrow as pa
import pyarrow.compute

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.schema.column_types import MAX_PRECISION, type_name
from hudi_flight_engine.schema.leaf_casts import cast_decimal

Values: TypeAlias = "pa.Array[Any]"

TIMESTAMP = pa.timestamp("us", tz="UTC")
LOCAL_TIMESTAMP = pa.timestamp("us")
MICROS_PER_DAY = 86_400_000_000
HALF_UP: Final = "half_towards_infinity"  # Arrow's name for rounding halves away from zero

_WIDE_PRECISION = 76
_MIN_KEPT_SCALE = 6
_MAX_FLOAT_DIGITS = 17
_MAX_PLAIN_SCALE = 6


class _ArrayKernels(Protocol):
    def __getattr__(self, name: str) -> Callable[..., Values]: ...


pc = cast(_ArrayKernels, pyarrow.compute)
"""`pyarrow.compute`, typed as this package uses it: whatever goes in, an array comes out.

The published stubs reject Python scalars as arguments, and take an array of unknown type for a
scalar.
"""


def steps_since_epoch(time: pa.Scalar[Any]) -> int:
    """Return a date in days, or a timestamp in microseconds. Python's dates end in 9999."""
    return int(time.value)  # type: ignore[attr-defined]


# Kinds of type, and how they mix


def is_exact_type(type: pa.DataType) -> bool:
    """Whether the type is an integer or a decimal."""
    return type in (pa.int32(), pa.int64()) or pa.types.is_decimal(type)


def is_number_type(type: pa.DataType) -> bool:
    return is_exact_type(type) or type in (pa.float32(), pa.float64())


def is_time_type(type: pa.DataType) -> bool:
    return type in (pa.date32(), TIMESTAMP, LOCAL_TIMESTAMP)


def is_binary_type(type: pa.DataType) -> bool:
    return type == pa.binary() or pa.types.is_fixed_size_binary(type)


def is_ordered_type(type: pa.DataType) -> bool:
    """Whether values of the type can be compared."""
    return (
        is_number_type(type)
        or is_time_type(type)
        or is_binary_type(type)
        or type in (pa.bool_(), pa.string())
    )


def count_digits(type: pa.DataType) -> tuple[int, int]:
    """Return how many digits an integer or decimal type has before and after the point."""
    if isinstance(type, pa.Decimal128Type | pa.Decimal256Type):
        return type.precision - type.scale, type.scale
    return (10 if type == pa.int32() else 19), 0


def describe_type(type: pa.DataType) -> str:
    """Return the type's SQL name, for an error message."""
    if pa.types.is_decimal256(type):
        return "decimal"
    return "null" if pa.types.is_null(type) else type_name(type)


def promote_types(types: Iterable[pa.DataType]) -> pa.DataType:
    """Return the narrowest type that holds all of these, or a double if any is a float."""
    return reduce(_promote_pair, types)


def _promote_pair(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if left == right or pa.types.is_null(right):
        return left
    if pa.types.is_null(left):
        return right
    if pa.types.is_integer(left) and pa.types.is_integer(right):
        return pa.int64()
    if is_exact_type(left) and is_exact_type(right):
        whole, scale = map(max, count_digits(left), count_digits(right))
        if whole + scale > MAX_PRECISION:
            return pa.decimal256(whole + scale, scale)
        return pa.decimal128(whole + scale, scale)
    if is_number_type(left) and is_number_type(right):
        return pa.float64()
    if is_time_type(left) and is_time_type(right):
        return TIMESTAMP if TIMESTAMP in (left, right) else LOCAL_TIMESTAMP
    if is_binary_type(left) and is_binary_type(right):
        return pa.binary()
    raise InvalidRequestError(
        f"cannot mix {describe_type(left)} and {describe_type(right)}; use CAST"
    )


# Decimals


def widen_decimals(values: Values) -> Values:
    """Cast integers or decimals to a type with room for the carry that rounding can cause."""
    return values.cast(pa.decimal256(_WIDE_PRECISION, count_digits(values.type)[1]))


def rescale_decimals(values: Values, to: pa.DataType) -> Values:
    """Round integers or decimals to the scale of a type, and refuse those too large for it."""
    scale = count_digits(to)[1]
    if pa.types.is_integer(values.type):
        values = widen_decimals(values)
    elif count_digits(values.type)[1] > scale:
        values = pc.round(widen_decimals(values), scale, round_mode=HALF_UP)
    return cast_decimal(values, to)


def floats_to_decimals(values: Values, scale: int) -> Values:
    """Convert floats to decimals that have enough digits to be rounded to `scale`.

    They come from the shortest text of each float, as in Spark, so 1.005 rounds to 1.01.
    """
    negligible = pc.less(pc.abs(values), 10.0 ** -(scale + 1))
    text = pc.if_else(negligible, "0", values.cast(pa.string()))
    return text_to_decimals(text, scale + _MAX_FLOAT_DIGITS + 2)


def text_to_decimals(text: Values, scale: int = MAX_PRECISION) -> Values:
    """Parse text as wide decimals, and refuse numbers that are out of range."""
    # Arrow's parser can wrap around silently on very large or very long numbers.
    magnitude = pc.abs(text.cast(pa.float64()))
    fits = pc.and_(
        pc.less(magnitude, 10.0 ** (_WIDE_PRECISION - scale)),
        pc.less_equal(pc.binary_length(text), _WIDE_PRECISION),
    )
    if len(unfit := text.filter(pc.invert(fits))):
        raise pa.ArrowInvalid(f"{unfit[0]} is out of range")
    return text.cast(pa.decimal256(_WIDE_PRECISION, scale))


def decimals_to_text(values: Values) -> Values:
    """Print decimals as plain digits. Arrow would give small values an exponent."""
    scale = count_digits(values.type)[1]
    text = values.cast(pa.string())
    if scale <= _MAX_PLAIN_SCALE:
        return text
    small = pc.if_else(pc.match_substring(text, "E"), values, None)
    shifted = pc.add(pc.abs(small).cast(pa.decimal256(scale + 1, scale)), Decimal(1))
    fraction = pc.utf8_slice_codeunits(shifted.cast(pa.string()), 1)
    whole = pc.if_else(pc.starts_with(text, "-"), "-0", "0")
    return pc.coalesce(pc.binary_join_element_wise(whole, fraction, ""), text)


def calculate_decimals(operator: str, left: Values, right: Values) -> Values:
    """Apply one of `+ - * / %` to decimals."""
    to = _decimal_result_type(operator, left.type, right.type)
    right = _narrow_decimals(right)
    if operator != "/":
        kernel = {"+": "add", "-": "subtract", "*": "multiply", "%": "remainder_checked"}[operator]
        return rescale_decimals(pc.call_function(kernel, [_narrow_decimals(left), right]), to)
    # Arrow truncates a quotient, at a scale that grows with the dividend's. Rounding needs one
    # digit more than is kept.
    dividend = _narrow_decimals(left, min_scale=count_digits(to)[1] - count_digits(right.type)[0])
    return rescale_decimals(pc.divide_checked(dividend, right), to)


def _narrow_decimals(values: Values, min_scale: int = 0) -> Values:
    """Declare only the digits in use, since Arrow judges overflow by types and not by values."""
    largest = pyarrow.compute.max(pc.abs(values)).as_py()
    whole = max(largest.adjusted() + 1, 1) if largest else 1
    scale = max(count_digits(values.type)[1], min_scale)
    return values.cast(pa.decimal256(whole + scale, scale))


def _decimal_result_type(operator: str, left: pa.DataType, right: pa.DataType) -> pa.DataType:
    (left_whole, left_scale), (right_whole, right_scale) = count_digits(left), count_digits(right)
    if operator == "*":
        whole, scale = left_whole + right_whole + 1, left_scale + right_scale
    elif operator == "/":
        whole = left_whole + right_scale
        scale = max(_MIN_KEPT_SCALE, left_scale + right_whole + right_scale + 1)
    elif operator == "%":
        whole, scale = min(left_whole, right_whole), max(left_scale, right_scale)
    else:
        whole, scale = max(left_whole, right_whole) + 1, max(left_scale, right_scale)
    if whole + scale > MAX_PRECISION:
        scale = max(MAX_PRECISION - whole, min(scale, _MIN_KEPT_SCALE))
    return pa.decimal128(min(whole + scale, MAX_PRECISION), scale)
