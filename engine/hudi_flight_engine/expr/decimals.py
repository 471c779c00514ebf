"""Decimal kernels with Spark's result types. Halves round away from zero."""

from __future__ import annotations

from decimal import Decimal
from typing import Final

import pyarrow as pa
import pyarrow.compute

from hudi_flight_engine.expr import compute as pc
from hudi_flight_engine.expr.kinds import MAX_PRECISION, Values, digits
from hudi_flight_engine.schema.lossless import cast_decimal

HALF_UP: Final = "half_towards_infinity"

_WIDE_PRECISION = 76
_MIN_KEPT_SCALE = 6
_MAX_FLOAT_DIGITS = 17
_MAX_PLAIN_SCALE = 6


def widen(values: Values) -> Values:
    """Integers or decimals with room for the carry that rounding can cause."""
    return values.cast(pa.decimal256(_WIDE_PRECISION, digits(values.type)[1]))


def rescale(values: Values, to: pa.DataType) -> Values:
    """Round integers or decimals to the scale of a type, and refuse those too large for it."""
    scale = digits(to)[1]
    if pa.types.is_integer(values.type):
        values = widen(values)
    elif digits(values.type)[1] > scale:
        values = pc.round(widen(values), scale, round_mode=HALF_UP)
    return cast_decimal(values, to)


def from_floats(values: Values, scale: int) -> Values:
    """Decimals that can be rounded to a scale.

    They come from the shortest text of each float, as in Spark, so 1.005 rounds to 1.01.
    """
    negligible = pc.less(pc.abs(values), 10.0 ** -(scale + 1))
    text = pc.if_else(negligible, "0", values.cast(pa.string()))
    return from_text(text, scale + _MAX_FLOAT_DIGITS + 2)


def from_text(text: Values, scale: int = MAX_PRECISION) -> Values:
    # Arrow's parser can wrap around silently on very large or very long numbers.
    magnitude = pc.abs(text.cast(pa.float64()))
    fits = pc.and_(
        pc.less(magnitude, 10.0 ** (_WIDE_PRECISION - scale)),
        pc.less_equal(pc.binary_length(text), _WIDE_PRECISION),
    )
    if len(unfit := text.filter(pc.invert(fits))):
        raise pa.ArrowInvalid(f"{unfit[0]} is out of range")
    return text.cast(pa.decimal256(_WIDE_PRECISION, scale))


def to_text(values: Values) -> Values:
    """Plain digits, where Arrow would write small values with an exponent."""
    scale = digits(values.type)[1]
    text = values.cast(pa.string())
    if scale <= _MAX_PLAIN_SCALE:
        return text
    small = pc.if_else(pc.match_substring(text, "E"), values, None)
    shifted = pc.add(pc.abs(small).cast(pa.decimal256(scale + 1, scale)), Decimal(1))
    fraction = pc.utf8_slice_codeunits(shifted.cast(pa.string()), 1)
    whole = pc.if_else(pc.starts_with(text, "-"), "-0", "0")
    return pc.coalesce(pc.binary_join_element_wise(whole, fraction, ""), text)


def calculate(operator: str, left: Values, right: Values) -> Values:
    """One of `+ - * / %` on decimals."""
    to = _result_type(operator, left.type, right.type)
    right = _narrow(right)
    if operator != "/":
        kernel = {"+": "add", "-": "subtract", "*": "multiply", "%": "remainder_checked"}[operator]
        return rescale(pc.call_function(kernel, [_narrow(left), right]), to)
    # Arrow truncates a quotient, at a scale that grows with the dividend's. Rounding needs one
    # digit more than is kept.
    dividend = _narrow(left, min_scale=digits(to)[1] - digits(right.type)[0])
    return rescale(pc.divide_checked(dividend, right), to)


def _narrow(values: Values, min_scale: int = 0) -> Values:
    """Declare only the digits in use: Arrow refuses by the types' precision, not the values'."""
    largest = pyarrow.compute.max(pc.abs(values)).as_py()
    whole = max(largest.adjusted() + 1, 1) if largest else 1
    scale = max(digits(values.type)[1], min_scale)
    return values.cast(pa.decimal256(whole + scale, scale))


def _result_type(operator: str, left: pa.DataType, right: pa.DataType) -> pa.DataType:
    (left_whole, left_scale), (right_whole, right_scale) = digits(left), digits(right)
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
