"""Dates and timestamps as people write them, by way of ISO 8601."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.infinity import cast_times, parse_infinities
from hudi_flight_engine.schema.nested import Array, child_arrays
from hudi_flight_tools.load.errors import located, refuse, refuse_lost
from hudi_flight_tools.load.values.forks import Context

_LOCAL, _INSTANT = pa.timestamp("us"), pa.timestamp("us", "UTC")
_NOTHING = pa.scalar(None, pa.string())
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {"sept": "09"} | {
    spelling: f"{number:02}"
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3])
}
_PART = r"\d{1,4}|[a-z]{3,9}"
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>{_PART})(?:st|nd|rd|th)?[-/. ] ?(?P<b>{_PART})(?:st|nd|rd|th)?[-/., ] ?"
    r"(?P<c>\d{1,4})(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})(?P<beyond>\d*))?)?[ \x{202f}]?"
    r"(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?$"
)
_COMPACT = r"^((?:19|20)\d\d)(\d\d)(\d\d)$"
_NOT_A_DATE = "is not a date like 2026-03-15 or a time like 2026-03-15 14:25:30"

_Parts = dict[str, Any]


def plain_times(text: Array, to: pa.DataType, context: Context) -> "Array | None":
    """ISO 8601, with an offset just where the type has one."""
    try:
        return cast_times(text.cast(to), to)
    except pa.ArrowInvalid:
        return None


def times(text: Array, to: pa.DataType, context: Context) -> Array:
    ends = parse_infinities(text, to)
    finite = _finite(pc.if_else(ends.is_valid(), _NOTHING, text), to, context)
    finite = located(lambda some: cast_times(some, to), finite, "lies outside the years 1 to 9999")
    result: Array = pc.coalesce(ends, finite)
    return result


def _finite(text: Array, to: pa.DataType, context: Context) -> Array:
    lower = pc.ascii_lower(text)
    if context.is_stated:
        lower = pc.replace_substring_regex(lower, _COMPACT, r"\1-\2-\3")
    found = pc.extract_regex(lower, _PATTERN)
    refuse_lost(text, found, _NOT_A_DATE)
    parts: _Parts = child_arrays(found)
    refuse(_has(parts["beyond"], "[1-9]"), "is finer than the microseconds that a table holds")
    clock = _clock(parts)
    days = _days(text, parts, context)
    if to == pa.date32():
        is_timed = _has(clock, "[1-9]") if context.is_stated else _has(parts["hour"], ".")
        refuse(pc.or_(is_timed, _has(parts["zone"], ".")), "has a time of day, which a date lacks")
        values = _cast(days, to)
    elif to == _LOCAL:
        refuse(_has(parts["zone"], "."), "has an offset, which a timestamp_ntz lacks")
        values = _cast(_join(days, " ", clock), to)
    else:
        values = _instants(_join(days, " ", clock), parts["zone"], context)
    return values


def _days(text: Array, parts: _Parts, context: Context) -> Array:
    a, b, c = parts["a"], parts["b"], parts["c"]
    year_first = _has(a, r"^\d{4}$" if context.reading.date_order != "ymd" else r"^\d")
    a_is_month, b_is_month = _has(a, "[a-z]"), _has(b, "[a-z]")
    years = _years(pc.if_else(year_first, a, c), context)
    a, b = _month_numbers(a), _month_numbers(b)

    def in_order(order: str) -> Any:
        month_first = pc.and_not(
            pc.or_(a_is_month, pa.scalar(order == "mdy")), pc.or_(year_first, b_is_month)
        )
        month, day = pc.if_else(month_first, a, b), pc.if_else(month_first, b, a)
        day = pc.if_else(year_first, c, day)
        days = _join(years, "-", _two_digits(month), "-", _two_digits(day))
        return pc.if_else(_has(days, r"^\d{4}-(0[1-9]|1[0-2])-[0-3]\d$"), days, _NOTHING)

    days = context.forks.date_order.read(text, in_order, context.place, "is not a date")
    if not context.is_stated:
        is_far = pc.and_not(_has(years, "^(0[1-9]|1[0-5]|2[2-9]|[3-8]|9[0-8])"), year_first)
        refuse(is_far, "has an unlikely year")
    return days


def _years(years: Array, context: Context) -> Array:
    is_short, first = _has(years, r"^\d\d$"), context.reading.first_year
    if first is None:
        reason = "has a year of two digits; pass --first-year with the earliest year it may mean"
        refuse(is_short, reason)
        return years
    spelled = pa.array([str(first + (number - first) % 100) for number in range(100)])
    full = spelled.take(pc.if_else(is_short, years, _NOTHING).cast(pa.int8()))
    result: Array = pc.coalesce(full, years)
    return result


def _month_numbers(part: Array) -> Array:
    names, numbers = pa.array(list(_MONTH_NUMBERS)), pa.array(list(_MONTH_NUMBERS.values()))
    result: Array = pc.coalesce(numbers.take(pc.index_in(part, names)), part)
    return result


def _clock(parts: _Parts) -> Any:
    hours = _two_digits(parts["hour"])
    has_half = _has(parts["half"], ".")
    if has_half.true_count:
        refuse(pc.and_not(has_half, _has(hours, "0[1-9]|1[0-2]")), "is not a time of day")
        of_half = pc.replace_substring(hours, "12", "00").cast(pa.int64())
        shift = pc.multiply(_has(parts["half"], "p").cast(pa.int64()), pa.scalar(12))
        hours = pc.if_else(has_half, _two_digits(pc.add(of_half, shift).cast(pa.string())), hours)
    minutes, seconds = _two_digits(parts["minute"]), _two_digits(parts["second"])
    return _join(hours, ":", minutes, ":", seconds, ".", pc.ascii_rpad(parts["fraction"], 6, "0"))


def _instants(local: Array, zones: Array, context: Context) -> Array:
    is_zoned = _has(zones, ".")
    offsets = pc.replace_substring_regex(zones, "^[a-z]+", "Z")
    zoned = _cast(pc.if_else(is_zoned, _join(local, offsets), _NOTHING), _INSTANT)
    unzoned = _cast(pc.if_else(is_zoned, _NOTHING, local), _LOCAL)
    zone = context.reading.timezone
    if zone is None and not context.is_stated:
        refuse(unzoned.is_valid(), "has no offset, unlike others; pass --timezone for it")
    if zone is None:
        context.note("zone", unzoned.is_valid(), "is taken to be in UTC; --timezone names another")

    def placed(values: Any) -> Any:
        return pc.assume_timezone(values, zone or "UTC").cast(_INSTANT)

    reason = f"is skipped or repeated when the clocks change in {zone}; give it an offset"
    result: Array = pc.coalesce(zoned, located(placed, unzoned, reason))
    return result


def _cast(text: Array, to: pa.DataType) -> Array:
    values: Array = located(lambda some: some.cast(to), text, "is not a day or time that exists")
    return values


def _has(text: Array, pattern: str) -> Any:
    return pc.match_substring_regex(text, pattern)


def _two_digits(text: Any) -> Any:
    return pc.ascii_lpad(text, 2, "0")


def _join(*parts: Any) -> Any:
    return pc.call_function("binary_join_element_wise", [*parts, ""])
