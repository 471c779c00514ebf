"""How JSON spells a value of each flat type."""

import base64
import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

from hudi_flight.protocol.codec import Number

_BELOW_A_MICROSECOND = re.compile(r"[.,]\d{6}0*[1-9]")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_INFINITIES = {"-infinity": datetime.min, "infinity": datetime.max, "+infinity": datetime.max}


class Spelling(NamedTuple):
    expected: str
    parse: Callable[[Any], object]
    """Raises `TypeError`, `ValueError` or `ArithmeticError` for anything else."""


def spelling_of(target: pa.DataType) -> Spelling:
    if isinstance(target, pa.TimestampType):
        if target.tz:
            return Spelling("an ISO 8601 timestamp, to the microsecond", _instant)
        return Spelling("an ISO 8601 timestamp with no offset, to the microsecond", _local_time)
    for matches, spelling in _SPELLINGS:
        if matches(target):
            return spelling
    return Spelling("a string", lambda value: _only(str, value))


def _only(kind: type, value: Any) -> Any:
    if type(value) is not kind:  # not isinstance, to which a bool is an int
        raise TypeError
    return value


def _number(value: Any) -> int | float:
    """A whole number stays exact, however it is written."""
    if isinstance(value, Number):
        exact = Decimal(value.digits)
        if -(2**63) <= exact < 2**63 and exact == exact.to_integral_value():
            return int(exact)
        if value.is_integer() and exact != int(value):  # only rounding made it whole
            raise ValueError
    return _float(value) if isinstance(value, float) else int(_only(int, value))


def _float(value: Any) -> float:
    if isinstance(value, Number) and (math.isinf(value) or (not value and Decimal(value.digits))):
        raise OverflowError
    if isinstance(value, float) or value in _NON_FINITE:
        return float(value)
    if float(_only(int, value)) != value:
        raise ValueError
    return float(value)


def _decimal(value: Any) -> Decimal:
    digits = value.digits if isinstance(value, Number) else value
    number = Decimal(digits if isinstance(digits, str) else _only(int, digits))
    if not number.is_finite() or abs(number.adjusted()) > 76:
        raise ValueError
    return number


def _binary(value: Any) -> bytes:
    return base64.b64decode(_only(str, value), validate=True)


def _microseconds(value: Any) -> str:
    """Python would drop further digits without a word."""
    if _BELOW_A_MICROSECOND.search(value):
        raise ValueError
    return str(value)


def _infinity(value: Any) -> datetime | None:
    return _INFINITIES.get(_only(str, value).lower())


def _date(value: Any) -> date:
    end = _infinity(value)
    return end.date() if end else date.fromisoformat(value)


def _instant(value: Any) -> datetime:
    parsed = _infinity(value) or datetime.fromisoformat(_microseconds(value))
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def _local_time(value: Any) -> datetime:
    parsed = _infinity(value) or datetime.fromisoformat(_microseconds(value))
    if parsed.tzinfo:
        raise ValueError
    return parsed


def _time_of_day(value: Any) -> time:
    parsed = time.fromisoformat(_microseconds(value))
    if parsed.tzinfo:
        raise ValueError
    return parsed


_SPELLINGS: tuple[tuple[Callable[[pa.DataType], bool], Spelling], ...] = (
    (pa.types.is_boolean, Spelling("true or false", lambda value: _only(bool, value))),
    (pa.types.is_integer, Spelling("a whole number", _number)),
    (pa.types.is_floating, Spelling("a number that a double can hold", _float)),
    (pa.types.is_decimal, Spelling("a decimal number", _decimal)),
    (pa.types.is_date, Spelling("a date like 2026-03-15", _date)),
    (pa.types.is_time, Spelling("a time like 14:25:30", _time_of_day)),
    (pa.types.is_binary, Spelling("base64 text", _binary)),
    (pa.types.is_fixed_size_binary, Spelling("base64 text", _binary)),
)
