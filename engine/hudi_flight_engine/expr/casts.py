"""CAST, the conversions that happen without it, and the checks on the types of arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import repeat_value
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.tree import (
    Constant,
    Expression,
    KernelCall,
    NumberLiteral,
    call_kernel,
    fold_constant,
    is_number_text,
)
from hudi_flight_engine.expr.types import (
    LOCAL_TIMESTAMP,
    TIMESTAMP,
    Values,
    count_digits,
    decimals_to_text,
    describe_type,
    floats_to_decimals,
    is_binary_type,
    is_number_type,
    is_ordered_type,
    is_time_type,
    pc,
    promote_types,
    rescale_decimals,
    text_to_decimals,
    widen_decimals,
)
from hudi_flight_engine.schema.columns import nulls
from hudi_flight_engine.schema.infinity import parse_infinities
from hudi_flight_engine.schema.leaf_casts import cast_leaf

_HAS_OFFSET = r"[ T].*[Z+-]"
_FLOAT_TEXT_FIXES = {r"^(-?\d+)$": r"\1.0", "^-?nan$": "NaN", "inf$": "Infinity"}


def cast(operand: Expression, to: pa.DataType) -> Expression:
    """Build Spark's ANSI cast: fractions are cut or rounded; overflow or bad text is an error."""
    if operand.type == to:
        return operand
    kernel = _choose_kernel(operand.type, to)
    if kernel is None:
        raise InvalidRequestError(
            f"cannot cast {describe_type(operand.type)} to {describe_type(to)}"
        )
    name = f"the cast to {describe_type(to)}"
    if is_text_literal(operand):
        return fold_constant(KernelCall(name, partial(kernel, to=to), [operand]))
    return call_kernel(name, partial(kernel, to=to), operand)


def cast_implicitly(operand: Expression, to: pa.DataType) -> Expression:
    """Build a cast that the user did not write. It refuses to round, or to drop a time of day."""
    if is_text_literal(operand) and fold_constant(operand).value.is_valid:
        written = fold_constant(operand).value.as_py().strip()
        if is_number_type(to) and is_number_text(written):
            operand = NumberLiteral(written)
        elif to == pa.date32():
            operand = cast(operand, choose_time_type(operand, to))
    if isinstance(operand, NumberLiteral) and is_number_type(to):
        return _cast_number_literal(operand, to)
    both_numbers = is_number_type(operand.type) and is_number_type(to)
    if operand.type != to and (both_numbers or (is_time_type(operand.type) and to == pa.date32())):
        return call_kernel(
            f"the cast to {describe_type(to)}", partial(_cast_losslessly, to=to), operand
        )
    return cast(operand, to)


def unify_types(operands: Sequence[Expression]) -> list[Expression]:
    """Give the operands one type. A string literal takes the type of a date or binary beside it."""
    to = find_common_type(operands)
    return [cast_implicitly(operand, to) for operand in operands]


def find_common_type(operands: Sequence[Expression]) -> pa.DataType:
    """Return the operands' common type, ignoring string literals beside a time or binary."""
    typed = [operand.type for operand in operands if not is_text_literal(operand)]
    if not any(is_time_type(type) or is_binary_type(type) for type in typed):
        typed = [operand.type for operand in operands]
    return promote_types(typed)


def is_text_literal(expression: Expression) -> bool:
    return isinstance(expression, Constant) and expression.type == pa.string()


def choose_time_type(text: Expression, beside: pa.DataType) -> pa.DataType:
    """Return the type in which to parse text that is compared with a time, so none is lost."""
    word = pc.utf8_trim_whitespace(repeat_value(fold_constant(text).value, 1))
    return TIMESTAMP if parse_infinities(word, beside).null_count else beside


# The arguments of functions and operators


def require_text(argument: Expression) -> Expression:
    """Convert an argument to a string. As in Spark, numbers, dates and booleans are accepted."""
    if is_binary_type(argument.type):
        raise _wrong_type("a string", argument)
    return cast(argument, pa.string())


def require_number(argument: Expression) -> Expression:
    if argument.type == pa.null():
        return cast(argument, pa.int32())
    if not is_number_type(argument.type):
        raise _wrong_type("a number", argument)
    return argument


def require_integer(argument: Expression) -> Expression:
    if argument.type not in (pa.int32(), pa.int64(), pa.null()):
        raise _wrong_type("an integer", argument)
    return cast(argument, pa.int32())


def require_time(argument: Expression) -> Expression:
    """Require a date or a timestamp. Text is parsed as a timestamp."""
    if argument.type in (pa.string(), pa.null()):
        return cast(argument, TIMESTAMP)
    if not is_time_type(argument.type):
        raise _wrong_type("a date or a timestamp", argument)
    return argument


def require_constant_text(argument: Expression, role: str) -> str:
    """Return the value of a string literal. `role` names the argument in the error."""
    if not (
        isinstance(argument, Constant) and is_text_literal(argument) and argument.value.is_valid
    ):
        raise InvalidRequestError(f"{role} must be a constant string")
    return str(argument.value.as_py())


def require_constant_integer(argument: Expression, role: str, limit: int) -> int:
    value = argument.value.as_py() if isinstance(argument, Constant) else None
    if type(value) is not int or abs(value) > limit:
        raise InvalidRequestError(f"{role} must be a constant integer of at most {limit}")
    return value


def _wrong_type(wanted: str, argument: Expression) -> InvalidRequestError:
    return InvalidRequestError(f"expected {wanted}, not {describe_type(argument.type)}")


# Casts that must not change a value


def _cast_number_literal(number: NumberLiteral, to: pa.DataType) -> Expression:
    """Convert a number by its digits as written, which may be more than its own type holds."""
    if pa.types.is_floating(to):
        if number.matches_float(to):
            return Constant(pa.scalar(number.nearest_float(to), to))
    elif (steps := number.exact * 10 ** (scale := count_digits(to)[1])).denominator == 1:
        with suppress(pa.ArrowInvalid, OverflowError):
            value = Decimal(f"{steps}e-{scale}") if pa.types.is_decimal(to) else int(steps)
            return Constant(pa.scalar(value, to))
    raise _does_not_fit(number.text[:80], to)


def _cast_losslessly(values: Values, to: pa.DataType) -> Values:
    """Cast values, or name the first one that would change, which is found by bisection."""
    with suppress(pa.ArrowInvalid):
        return _to_whole_days(values) if to == pa.date32() else cast_leaf(values, to)
    if len(values) == 1:
        raise _does_not_fit(_to_text(values, pa.string())[0].as_py(), to)
    half = len(values) // 2
    return pa.concat_arrays(
        [_cast_losslessly(values[:half], to), _cast_losslessly(values[half:], to)]
    )


def _to_whole_days(times: Values) -> Values:
    days = times.cast(LOCAL_TIMESTAMP).cast(pa.date32())
    if not days.cast(LOCAL_TIMESTAMP).equals(times.cast(LOCAL_TIMESTAMP)):
        raise pa.ArrowInvalid("a value has a time of day")
    return days


def _does_not_fit(value: str, to: pa.DataType) -> InvalidRequestError:
    advice = "round or CAST" if pa.types.is_decimal(to) else "CAST"
    return InvalidRequestError(f"{value} does not fit {describe_type(to)}; use {advice}")


# The kernels of CAST


def _choose_kernel(source: pa.DataType, to: pa.DataType) -> Callable[..., Values] | None:
    """Return the function that casts between two types, or None if there is no such cast."""
    if pa.types.is_null(source):
        return lambda values, to: nulls(len(values), to)
    if not (is_ordered_type(source) and is_ordered_type(to)):
        return None
    if to == pa.string():
        return _to_text
    if source == pa.string():
        return _from_text
    if is_number_type(source) and is_number_type(to):
        return _cast_numbers
    if is_time_type(source) and is_time_type(to):
        # With no zone, Arrow needs no time zone database.
        return lambda values, to: values.cast(LOCAL_TIMESTAMP).cast(to)
    if is_binary_type(source) and is_binary_type(to):
        return lambda values, to: values.cast(to)
    if source == pa.bool_() and is_number_type(to):
        return lambda values, to: _cast_numbers(values.cast(pa.int32()), to)
    if is_number_type(source) and to == pa.bool_():
        return lambda values, to: pc.not_equal(values.cast(pa.float64(), safe=False), 0.0)
    return None


def _cast_numbers(values: Values, to: pa.DataType) -> Values:
    if pa.types.is_floating(to):
        return _to_float(values, to)
    if pa.types.is_decimal(to):
        if pa.types.is_floating(values.type):
            values = floats_to_decimals(values, count_digits(to)[1])
        return rescale_decimals(values, to)
    if pa.types.is_decimal(values.type):
        return pc.trunc(widen_decimals(values)).cast(to)
    if pa.types.is_floating(values.type):
        # By way of a decimal, because Arrow lets 2^63 through as the largest integer.
        return pc.trunc(values.cast(pa.float64())).cast(pa.decimal128(38, 0)).cast(to)
    return values.cast(to)


def _to_float(values: Values, to: pa.DataType) -> Values:
    if pa.types.is_decimal(values.type):
        # Arrow's direct cast can miss the nearest float: 0.3 becomes 0.30000000000000004.
        return values.cast(pa.string()).cast(to)
    result = values.cast(to, safe=False)
    overflowed = values.filter(pc.and_(pc.is_inf(result), pc.is_finite(values)))
    if len(overflowed):
        raise pa.ArrowInvalid(f"{overflowed[0]} is out of range")
    return result


def _from_text(text: Values, to: pa.DataType) -> Values:
    if is_binary_type(to):
        return text.cast(to)
    text = pc.utf8_trim_whitespace(text)
    if is_time_type(to):
        return _parse_times(text, to)
    if pa.types.is_decimal(to):
        return rescale_decimals(text_to_decimals(text), to)
    if pa.types.is_integer(to):
        return pc.replace_substring_regex(text, r"^\+(\d)", r"\1").cast(to)
    return text.cast(to)


def _parse_times(text: Values, to: pa.DataType) -> Values:
    infinities = parse_infinities(text, to)
    text = pc.if_else(infinities.is_null(), text, None)
    # Arrow parses text with an offset or text without, but not both in one call.
    has_offset = pc.match_substring_regex(text, _HAS_OFFSET)
    zoned = pc.if_else(has_offset, text, None).cast(TIMESTAMP)
    local = pc.if_else(has_offset, None, text).cast(LOCAL_TIMESTAMP)
    finite = pc.coalesce(zoned.cast(LOCAL_TIMESTAMP), local).cast(to)
    return pc.coalesce(infinities, finite)


def _to_text(values: Values, to: pa.DataType) -> Values:
    if pa.types.is_decimal(values.type):
        return decimals_to_text(values)
    if pa.types.is_timestamp(values.type):
        return pc.replace_substring_regex(values.cast(LOCAL_TIMESTAMP).cast(to), r"\.?0{1,6}$", "")
    text: Values = values.cast(to)
    if pa.types.is_floating(values.type):
        for pattern, replacement in _FLOAT_TEXT_FIXES.items():
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text
