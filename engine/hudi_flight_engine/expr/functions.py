"""The operators and functions on numbers, strings and dates, which behave as in Spark SQL.

Each one here checks the types of its operands, and returns a node of the tree. `_FUNCTIONS`, at the
end, lists those that can be called by name.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hudi_flight_engine.errors import InvalidRequestError, did_you_mean
from hudi_flight_engine.expr.casts import (
    cast,
    require_constant_integer,
    require_constant_text,
    require_integer,
    require_number,
    require_text,
    require_time,
    unify_types,
)
from hudi_flight_engine.expr.conditions import And, Case, compare, first_non_null
from hudi_flight_engine.expr.tree import (
    NULL,
    Constant,
    Expression,
    call_kernel,
    compare_values,
    literal,
)
from hudi_flight_engine.expr.types import (
    HALF_UP,
    LOCAL_TIMESTAMP,
    MICROS_PER_DAY,
    TIMESTAMP,
    Values,
    calculate_decimals,
    count_digits,
    describe_type,
    floats_to_decimals,
    is_binary_type,
    is_ordered_type,
    pc,
    promote_types,
    widen_decimals,
)
from hudi_flight_engine.schema.column_types import MAX_PRECISION

_OPERATOR_KERNELS = {
    "+": "add_checked",
    "-": "subtract_checked",
    "*": "multiply_checked",
    "/": "divide_checked",
    "%": "remainder_checked",
}

# Floats from here on have no fraction left to round.
_WHOLE_FLOATS = 2.0**53

_MAX_PAD_WIDTH = 65_536
_ZERO = literal(0)
_EMPTY = literal("")
_SPACE = literal(" ")
_TO_THE_END = literal(2**31 - 1)
_WILDCARDS = {"%": ".*", "_": "."}
_SURROGATES = range(0xD800, 0xE000)

_DATE_FIELDS: dict[str, Callable[[Values], Values]] = {
    "year": pc.year,
    "quarter": pc.quarter,
    "month": pc.month,
    "week": pc.iso_week,
    "day": pc.day,
    "dayofweek": partial(pc.day_of_week, count_from_zero=False, week_start=7),
    "dayofyear": pc.day_of_year,
    "hour": pc.hour,
    "minute": pc.minute,
    "second": pc.second,
}
_MONTHS_PER_UNIT = {"year": 12, "quarter": 3, "month": 1}
_DAYS_PER_UNIT = {"week": 7, "day": 1}
_MICROS_PER_UNIT = {
    "hour": 3_600_000_000,
    "minute": 60_000_000,
    "second": 1_000_000,
    "millisecond": 1_000,
    "microsecond": 1,
}
_UNITS = [*_MONTHS_PER_UNIT, *_DAYS_PER_UNIT, *_MICROS_PER_UNIT]


def apply_function(name: str, operands: Sequence[Expression]) -> Expression:
    """Build a call of the function of this name."""
    function = _FUNCTIONS.get(_ALIASES.get(name, name))
    if function is None:
        raise InvalidRequestError(f'no function "{name}"{did_you_mean(name, _FUNCTIONS)}')
    try:
        inspect.signature(function).bind(*operands)
    except TypeError:
        raise InvalidRequestError(f"{name} cannot take {len(operands)} argument(s)") from None
    try:
        return function(*operands)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"in {name}: {error}") from error


def _greatest_or_least(
    operator: str, first: Expression, second: Expression, *rest: Expression
) -> Expression:
    """Build `greatest` (for `>`) or `least` (for `<`), which skip nulls."""

    def better(best: Values, other: Values) -> Values:
        wins = pc.fill_null(compare_values(operator, other, best), best.is_null())
        return pc.if_else(wins, other, best)

    operands = unify_types([first, second, *rest])
    if not is_ordered_type(operands[0].type):
        raise InvalidRequestError(f"cannot order {describe_type(operands[0].type)} values")
    return call_kernel("the comparison", lambda *values: reduce(better, values), *operands)


# Numbers. Overflow and division by zero are errors.


def apply_operator(operator: str, left: Expression, right: Expression) -> Expression:
    """Build one of `+ - * / %`. Dividing integers gives a double."""
    operands = [require_number(left), require_number(right)]
    type = promote_types(operand.type for operand in operands)
    name = f'"{operator}"'
    if pa.types.is_decimal(type):
        return call_kernel(name, partial(calculate_decimals, operator), *map(_as_decimal, operands))
    operands = [cast(operand, pa.float64() if operator == "/" else type) for operand in operands]
    return call_kernel(
        name, lambda *values: pc.call_function(_OPERATOR_KERNELS[operator], values), *operands
    )


def _as_decimal(operand: Expression) -> Expression:
    whole, scale = count_digits(operand.type)
    if isinstance(operand, Constant) and pa.types.is_integer(operand.type):
        # Unused digits would cost the result some of its scale.
        whole = len(str(abs(operand.value.as_py() or 0)))
    return cast(operand, pa.decimal128(min(whole + scale, MAX_PRECISION), scale))


def divide_integers(left: Expression, right: Expression) -> Expression:
    """Build DIV, which drops the remainder."""
    operands = unify_types([require_number(left), require_number(right)])
    if not pa.types.is_integer(operands[0].type):
        raise InvalidRequestError(f"DIV takes integers, not {describe_type(operands[0].type)}")
    return call_kernel(
        "DIV", pc.divide_checked, *(cast(operand, pa.int64()) for operand in operands)
    )


def negate(operand: Expression) -> Expression:
    return call_kernel('"-"', pc.negate_checked, require_number(operand))


def _abs(operand: Expression) -> Expression:
    return call_kernel("abs", pc.abs_checked, require_number(operand))


def _floor_or_ceil(kernel: str, operand: Expression) -> Expression:
    operand = require_number(operand)
    if pa.types.is_integer(operand.type):
        return cast(operand, pa.int64())
    to: pa.DataType = pa.int64()
    if pa.types.is_decimal(operand.type):
        to = pa.decimal128(min(count_digits(operand.type)[0] + 1, MAX_PRECISION), 0)
        operand = call_kernel(kernel, widen_decimals, operand)
    return cast(call_kernel(kernel, lambda values: pc.call_function(kernel, [values]), operand), to)


def _round(operand: Expression, places: Expression = _ZERO) -> Expression:
    operand = require_number(operand)
    num_places = require_constant_integer(places, "the number of places", limit=MAX_PRECISION)
    if pa.types.is_floating(operand.type):
        return call_kernel("round", partial(_round_floats, places=num_places), operand)
    to = operand.type
    if pa.types.is_decimal(to):
        whole, scale = count_digits(to)
        scale = max(min(scale, num_places), 0)
        to = pa.decimal128(min(whole + 1 + scale, MAX_PRECISION), scale)
    return call_kernel("round", lambda values: _round_exact(values, num_places).cast(to), operand)


def _round_exact(values: Values, places: int) -> Values:
    return pc.round(widen_decimals(values), places, round_mode=HALF_UP)


def _round_floats(values: Values, places: int) -> Values:
    """Round floats by their shortest text, as Spark does, so that 1.005 rounds to 1.01."""
    small = pc.less(pc.abs(values), _WHOLE_FLOATS)
    as_written = floats_to_decimals(pc.if_else(small, values, None), max(places, 0))
    rounded = _round_exact(as_written, places).cast(pa.string()).cast(values.type)
    large = pc.round(values, min(places, 0), round_mode=HALF_UP)
    return pc.if_else(small, rounded, large)


def _apply_to_doubles(kernel: str, operand: Expression) -> Expression:
    """Build a call of an Arrow function from double to double."""
    return call_kernel(
        kernel, lambda values: pc.call_function(kernel, [values]), _as_double(operand)
    )


def _logarithm(kernel: str, operand: Expression) -> Expression:
    """Build a logarithm, which is null unless the operand is positive, as in Spark."""

    def log_of_positive(values: Values) -> Values:
        positive = pc.if_else(pc.less_equal(values, 0.0), None, values)
        return pc.call_function(kernel, [positive])

    return call_kernel(kernel, log_of_positive, _as_double(operand))


def _power(base: Expression, exponent: Expression) -> Expression:
    return call_kernel("power", pc.power, _as_double(base), _as_double(exponent))


def _is_nan(operand: Expression) -> Expression:
    return call_kernel(
        "isnan", lambda values: pc.fill_null(pc.is_nan(values), False), _as_double(operand)
    )


def _as_double(operand: Expression) -> Expression:
    return cast(require_number(operand), pa.float64())


# Strings. Positions count characters, from 1.


def _transform_text(kernel: Callable[[Values], Values], operand: Expression) -> Expression:
    return call_kernel(kernel.__name__, kernel, require_text(operand))


def _length(operand: Expression) -> Expression:
    if is_binary_type(operand.type):
        return call_kernel("length", pc.binary_length, operand)
    return call_kernel("length", pc.utf8_length, require_text(operand))


def _concat(first: Expression, *rest: Expression) -> Expression:
    parts = map(require_text, (first, *rest))
    return call_kernel("concat", pc.binary_join_element_wise, *parts, _EMPTY)


def _concat_ws(separator: Expression, first: Expression, *rest: Expression) -> Expression:
    return call_kernel("concat_ws", _join_non_null, *map(require_text, (separator, first, *rest)))


def _join_non_null(separator: Values, joined: Values, *parts: Values) -> Values:
    # Arrow's own way to skip nulls loses the rows in which all parts are null.
    for part in parts:
        joined = pc.coalesce(pc.binary_join_element_wise(joined, part, separator), joined, part)
    return pc.if_else(separator.is_valid(), pc.fill_null(joined, ""), None)


def trim(
    kernel: Callable[..., Values], operand: Expression, *, of: Expression = _SPACE
) -> Expression:
    characters = require_constant_text(of, "the characters to trim")
    return call_kernel("trim", partial(kernel, characters=characters), require_text(operand))


def _replace(operand: Expression, old: Expression, new: Expression = _EMPTY) -> Expression:
    pattern = require_constant_text(old, "the text to replace")
    replacement = require_constant_text(new, "a replacement")
    if not pattern:
        return require_text(operand)
    kernel = partial(pc.replace_substring, pattern=pattern, replacement=replacement)
    return call_kernel("replace", kernel, require_text(operand))


def _search_text(
    kernel: Callable[..., Values], operand: Expression, part: Expression
) -> Expression:
    pattern = require_constant_text(part, "the text to find")
    return call_kernel(kernel.__name__, partial(kernel, pattern=pattern), require_text(operand))


def _find_position(values: Values, pattern: str) -> Values:
    """Return where the pattern first occurs, or 0. Arrow's own search counts bytes."""
    found = pc.match_substring(values, pattern)
    if not pattern:
        return found.cast(pa.int32())
    before = pc.list_element(pc.split_pattern(values, pattern, max_splits=1), 0)
    return pc.if_else(found, pc.add(pc.utf8_length(before), 1), 0).cast(pa.int32())


def _pad(
    kernel: Callable[..., Values], operand: Expression, width: Expression, fill: Expression = _SPACE
) -> Expression:
    size = max(require_constant_integer(width, "the width", limit=_MAX_PAD_WIDTH), 0)
    padding = require_constant_text(fill, "the padding")
    if len(padding) != 1:
        raise InvalidRequestError("the padding must be one character")
    return call_kernel("pad", partial(kernel, width=size, padding=padding), _left(operand, width))


def _left(operand: Expression, count: Expression) -> Expression:
    return _substring(operand, literal(1), count)


def _right(operand: Expression, count: Expression) -> Expression:
    return _substring(operand, negate(count), count)


def _substring(
    operand: Expression, start: Expression, count: Expression = _TO_THE_END
) -> Expression:
    """Build `substring`. A negative start counts from the end."""
    integers = map(require_integer, (start, count))
    return call_kernel("substring", _substring_kernel, require_text(operand), *integers)


def _substring_kernel(values: Values, start: Values, count: Values) -> Values:
    sizes, starts, counts = (
        pc.fill_null(integers, 0).to_numpy().astype(np.int64)
        for integers in (pc.utf8_length(values), start, count)
    )
    first = np.where(starts < 0, sizes + starts, np.maximum(starts - 1, 0))
    begin = np.clip(first, 0, sizes)
    end = np.clip(first + counts, begin, sizes)
    result = _slice_each(pc.fill_null(values, ""), begin, end)
    valid = pc.and_(values.is_valid(), pc.and_(start.is_valid(), count.is_valid()))
    return pc.if_else(valid, result, None)


def _slice_each(values: Values, begin: NDArray[np.int64], end: NDArray[np.int64]) -> Values:
    """Slice each string at its own character offsets. Arrow's kernel takes one slice for all."""
    if not len(values):
        return values
    buffers: list[Any] = values.buffers()
    _, offset_buffer, data = buffers
    offsets = np.frombuffer(offset_buffer, np.int32)[values.offset :][: len(values) + 1]
    utf8 = np.frombuffer(data, np.uint8)[: offsets[-1]]
    characters = np.append(np.flatnonzero(utf8 & 0xC0 != 0x80), len(utf8))
    first = np.searchsorted(characters, offsets[:-1])
    # Read the same bytes as strings that alternate between a slice and the gap after it.
    cuts = characters[np.column_stack([first + begin, first + end]).ravel()].astype(np.int32)
    buffers = [None, pa.py_buffer(cuts.data), data]
    pieces = pa.Array.from_buffers(pa.string(), len(cuts) - 1, buffers)
    return pieces.take(np.arange(0, len(cuts), 2))


# LIKE and regular expressions


def like(
    operand: Expression, pattern: Expression, escape: str = "\\", *, ignore_case: bool = False
) -> Expression:
    """Build LIKE or ILIKE. A fixed prefix also becomes a range, so that it can prune."""
    operand = require_text(operand)
    if pattern.type == pa.null():
        return compare("=", operand, pattern)
    parts = _split_like_pattern(require_constant_text(pattern, "a LIKE pattern"), escape)
    regex = "".join(_WILDCARDS[part] if wild else re.escape(part) for part, wild in parts)
    kernel = partial(pc.match_substring_regex, pattern=f"(?s)^{regex}$", ignore_case=ignore_case)
    matches = call_kernel("LIKE", kernel, operand)
    prefix = "".join(part for part, _ in takewhile(lambda pair: not pair[1], parts))
    if ignore_case or not prefix:
        return matches
    # A prefix is a range of strings, which statistics can rule out.
    rest = parts[len(prefix) :]
    if not rest:
        return compare("=", operand, literal(prefix))
    bounds = _prefix_bounds(operand, prefix)
    return And(bounds if rest == [("%", True)] else [*bounds, matches])


def _split_like_pattern(pattern: str, escape: str) -> list[tuple[str, bool]]:
    """Return each character of a pattern, and whether it is a wildcard."""
    if len(escape) != 1:
        raise InvalidRequestError("ESCAPE takes one character")
    parts = []
    characters = iter(pattern)
    for character in characters:
        if character != escape:
            parts.append((character, character in _WILDCARDS))
        elif (escaped := next(characters, None)) in (*_WILDCARDS, escape):
            parts.append((str(escaped), False))
        else:
            raise InvalidRequestError(f"in LIKE, {escape} must come before %, _ or {escape}")
    return parts


def _prefix_bounds(operand: Expression, prefix: str) -> list[Expression]:
    """Return the comparisons that hold for exactly the strings with this prefix."""
    bounds = [compare(">=", operand, literal(prefix))]
    if stem := prefix.rstrip(chr(sys.maxunicode)):
        following = ord(stem[-1]) + 1
        last = chr(_SURROGATES.stop if following in _SURROGATES else following)
        bounds.append(compare("<", operand, literal(stem[:-1] + last)))
    return bounds


def _regexp_like(operand: Expression, pattern: Expression) -> Expression:
    kernel = partial(pc.match_substring_regex, pattern=require_constant_text(pattern, "a regex"))
    return call_kernel("RLIKE", kernel, require_text(operand))


def _regexp_replace(
    operand: Expression, pattern: Expression, replacement: Expression
) -> Expression:
    java_style = require_constant_text(replacement, "a replacement")
    kernel = partial(
        pc.replace_substring_regex,
        pattern=require_constant_text(pattern, "a regex"),
        replacement=re.sub(r"\$(\d)|\\(.)", _to_re2_reference, java_style),
    )
    return call_kernel("regexp_replace", kernel, require_text(operand))


def _to_re2_reference(match: re.Match[str]) -> str:
    """Convert a reference in a replacement from Spark's syntax, such as `$1`, to RE2's."""
    group, escaped = match.groups()
    return f"\\{group}" if group else escaped.replace("\\", "\\\\")


# Dates and timestamps, all in UTC


def extract_date_field(name: str, operand: Expression) -> Expression:
    if name not in _DATE_FIELDS:
        raise InvalidRequestError(f'no date field "{name}"{did_you_mean(name, _DATE_FIELDS)}')
    return cast(call_kernel(name, _DATE_FIELDS[name], _as_local_timestamp(operand)), pa.int32())


def to_date(operand: Expression) -> Expression:
    return cast(require_time(operand), pa.date32())


def _to_timestamp(operand: Expression) -> Expression:
    return cast(require_time(operand), TIMESTAMP)


def add_days(operand: Expression, days: Expression) -> Expression:
    def kernel(dates: Values, count: Values) -> Values:
        return pc.add_checked(dates.cast(pa.int32()), count).cast(pa.date32())

    return call_kernel("date_add", kernel, to_date(operand), require_integer(days))


def _days_between(end: Expression, start: Expression) -> Expression:
    return cast(call_kernel("datediff", pc.days_between, to_date(start), to_date(end)), pa.int32())


def _add_months(operand: Expression, months: Expression) -> Expression:
    return call_kernel("add_months", _add_months_kernel, to_date(operand), require_integer(months))


def _add_months_kernel(dates: Values, months: Values) -> Values:
    """Keep the day of the month, or take the last day of a month that is too short for it."""
    days = pc.fill_null(dates.cast(pa.int32()), 0).to_numpy().astype("datetime64[D]")
    month = days.astype("datetime64[M]")
    target = month + pc.fill_null(months, 0).to_numpy().astype("timedelta64[M]")
    last_day = target + np.timedelta64(1, "M") - np.timedelta64(1, "D")
    moved = np.minimum(target + (days - month), last_day).astype(np.int64)
    valid = pc.and_(dates.is_valid(), months.is_valid())
    return pc.if_else(valid, pa.array(moved), None).cast(pa.int32()).cast(pa.date32())


def add_interval(operand: Expression, count: int, unit: str) -> Expression:
    """Build `operand + INTERVAL count unit`. A unit under a day turns a date into a timestamp."""
    operand, unit = require_time(operand), _parse_unit(unit)
    if unit in _MICROS_PER_UNIT:
        if operand.type == pa.date32():
            operand = _to_timestamp(operand)
        return _shift_timestamp(operand, literal(count), _MICROS_PER_UNIT[unit])
    if unit in _MONTHS_PER_UNIT:
        moved = _add_months(operand, literal(count * _MONTHS_PER_UNIT[unit]))
    else:
        moved = add_days(operand, literal(count * _DAYS_PER_UNIT[unit]))
    if operand.type == pa.date32():
        return moved
    return _shift_timestamp(operand, _days_between(moved, operand), MICROS_PER_DAY)


def _shift_timestamp(timestamp: Expression, steps: Expression, micros_per_step: int) -> Expression:
    def kernel(times: Values, count: Values) -> Values:
        micros = pc.multiply_checked(count, micros_per_step)
        return pc.add_checked(times.cast(pa.int64()), micros).cast(times.type)

    return call_kernel("INTERVAL", kernel, timestamp, cast(steps, pa.int64()))


def _date_trunc(unit: Expression, operand: Expression) -> Expression:
    """Build `date_trunc`: the start of the year, month and so on. Weeks start on Monday."""
    kernel = partial(pc.floor_temporal, unit=_parse_unit(require_constant_text(unit, "the unit")))
    return _to_timestamp(call_kernel("date_trunc", kernel, _as_local_timestamp(operand)))


def _as_local_timestamp(operand: Expression) -> Expression:
    return cast(require_time(operand), LOCAL_TIMESTAMP)


def _parse_unit(text: str) -> str:
    unit = text.lower().removesuffix("s")
    if unit not in _UNITS:
        raise InvalidRequestError(f'no unit of time "{text}"{did_you_mean(text, _UNITS)}')
    return unit


# Every function, by its name in Spark SQL


_FUNCTIONS: dict[str, Callable[..., Expression]] = {
    "coalesce": lambda first, *rest: first_non_null(first, *rest),
    "nvl": lambda value, default: first_non_null(value, default),
    "nullif": lambda value, other: Case([compare("=", value, other)], [NULL, value]),
    "if": lambda when, then, otherwise: Case([when], [then, otherwise]),
    "greatest": partial(_greatest_or_least, ">"),
    "least": partial(_greatest_or_least, "<"),
    # Numbers
    "abs": _abs,
    "round": _round,
    "floor": partial(_floor_or_ceil, "floor"),
    "ceil": partial(_floor_or_ceil, "ceil"),
    "mod": partial(apply_operator, "%"),
    "power": _power,
    "isnan": _is_nan,
    **{name: partial(_apply_to_doubles, name) for name in ("sign", "sqrt", "exp")},
    **{name: partial(_logarithm, name) for name in ("ln", "log10", "log2")},
    # Strings
    "upper": partial(_transform_text, pc.utf8_upper),
    "lower": partial(_transform_text, pc.utf8_lower),
    "reverse": partial(_transform_text, pc.utf8_reverse),
    "length": _length,
    "concat": _concat,
    "concat_ws": _concat_ws,
    "substring": _substring,
    "left": _left,
    "right": _right,
    "replace": _replace,
    "trim": partial(trim, pc.utf8_trim),
    "ltrim": partial(trim, pc.utf8_ltrim),
    "rtrim": partial(trim, pc.utf8_rtrim),
    "lpad": partial(_pad, pc.utf8_lpad),
    "rpad": partial(_pad, pc.utf8_rpad),
    "instr": partial(_search_text, _find_position),
    "contains": partial(_search_text, pc.match_substring),
    "startswith": partial(_search_text, pc.starts_with),
    "endswith": partial(_search_text, pc.ends_with),
    "regexp_like": _regexp_like,
    "regexp_replace": _regexp_replace,
    # Dates
    **{name: partial(extract_date_field, name) for name in _DATE_FIELDS},
    "to_date": to_date,
    "to_timestamp": _to_timestamp,
    "date_add": add_days,
    "date_sub": lambda date, days: add_days(date, negate(days)),
    "datediff": _days_between,
    "add_months": _add_months,
    "date_trunc": _date_trunc,
}

_ALIASES = {
    "ceiling": "ceil",
    "char_length": "length",
    "date": "to_date",
    "dayofmonth": "day",
    "ifnull": "nvl",
    "pow": "power",
    "substr": "substring",
    "weekofyear": "week",
}
