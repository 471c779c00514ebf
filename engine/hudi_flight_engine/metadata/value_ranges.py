"""The range of a column's values: how it is measured, widened and stored in the statistics.

Spark skips a file whose stored range rules a filter out, so a range must never be too narrow,
either in the order in which Spark compares values or in Java's, in which Hudi merges bounds.

Bounds are plain Python values: times are numbers, and decimals are unscaled integers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, min_max

PLAIN_WRAPPERS: dict[pa.DataType, tuple[str, int]] = {
    pa.bool_(): ("Boolean", 2),
    pa.int32(): ("Int", 3),
    pa.int64(): ("Long", 4),
    pa.float32(): ("Float", 5),
    pa.float64(): ("Double", 6),
    pa.string(): ("String", 7),
    pa.binary(): ("Bytes", 8),
}
"""For the types whose bounds are stored unchanged: Hudi's wrapper and its ordinal for the type."""
TIMESTAMP_ORDINALS = {("ms", True): 15, ("us", True): 16, ("ms", False): 18, ("us", False): 19}
"""By unit, and whether the type has a zone."""
_FIXED_ORDINAL = 9
DECIMAL_ORDINAL = 10
DATE_ORDINAL = 12

_V1_DIGITS = 15
"""Version 1 stores a decimal with this many digits on each side of the point."""
_MICROS_PER_DAY = 86_400_000_000
_MAX_TEXT_BOUND = 64
_FIRST_SURROGATE = "\ud800"
_LAST_CHARACTER = "\U0010ffff"
_HUGE = 2.0**127
"""Short of infinity, even as a float, so that the range is not a single value."""
_YEAR_1900_DAYS = -25567
_CALENDAR_SHIFT_DAYS = 31
"""The most that Spark moves a time before 1900 when it converts between calendars."""


class ValueRange(NamedTuple):
    """The minimum, the maximum and the counts of a column's values.

    NaN is above every number, as it is to Spark. If every value is null, there are no bounds.
    """

    low: Any = None
    high: Any = None
    rows: int = 0
    """The number of values, nulls included."""
    nulls: int = 0

    def merge(self, other: ValueRange) -> ValueRange:
        known = [one for one in (self, other) if one.low is not None]
        return ValueRange(
            min((one.low for one in known), key=_sort_key, default=None),
            max((one.high for one in known), key=_sort_key, default=None),
            self.rows + other.rows,
            self.nulls + other.nulls,
        )

    def covers(self, actual: ValueRange) -> bool:
        """Whether no filter that matches a value in the `actual` range could rule this one out."""
        if actual.nulls and not self.nulls:
            return False
        if actual.low is None:
            return True
        if self.low is None or self.nulls >= self.rows:
            return False
        reaches = self.high == math.inf or _sort_key(actual.high) <= _sort_key(self.high)
        return reaches and _sort_key(self.low) <= _sort_key(actual.low)


ValueRanges = Mapping[str, ValueRange]
"""The range of each column, by name."""


def merge_ranges(all_ranges: Iterable[ValueRanges]) -> dict[str, ValueRange]:
    """Return the ranges of several sets of rows taken together."""
    total: dict[str, ValueRange] = {}
    for ranges in all_ranges:
        total |= {name: one.merge(total.get(name, ValueRange())) for name, one in ranges.items()}
    return total


def measure_range(values: AnyArray) -> ValueRange:
    """Return the exact range of an array."""
    count, nulls, data_type = len(values), values.null_count, values.type
    if count == nulls:
        return ValueRange(None, None, count, nulls)
    if pa.types.is_temporal(data_type):
        values = values.cast(pa.int32() if data_type.bit_width == 32 else pa.int64())
    low, high = min_max(values)
    if pa.types.is_floating(data_type) and pc.any(pc.is_nan(values)).as_py():
        high = math.nan
    elif pa.types.is_decimal(data_type):
        low, high = _unscaled(low), _unscaled(high)
    return ValueRange(low, high, count, nulls)


def _unscaled(value: Decimal) -> int:
    sign, digits, _ = value.as_tuple()
    return int(Decimal((sign, digits, 0)))


def _sort_key(value: Any) -> tuple[bool, Any]:
    is_nan = isinstance(value, float) and math.isnan(value)
    return is_nan, 0 if is_nan else value


def widen_range(exact: ValueRange, ticks_per_day: int = 0) -> ValueRange:
    """Widen an exact range until it is safe to store. `ticks_per_day` is for dates and times.

    Spark filters in one order, but Hudi merges bounds in Java's, and converts times before 1900 to
    another calendar.
    """
    low, high = exact.low, exact.high
    if isinstance(low, str):
        low, high = _safe_prefix(low), _text_above(high)
    elif isinstance(low, bytes):  # to Java bytes have signs, so only these bounds suit both
        low, high = b"", b"\xff" * (len(high) - len(high.lstrip(b"\xff")) + 1)
    elif isinstance(low, float):
        # Spark overlooks a bound that is NaN, so infinity stands in. With data skipping, Spark's
        # `x > 5` and `isnan(x)` then find NaN, though its `x = 'NaN'` does not.
        if math.isnan(high):
            low, high = min(low, _HUGE, key=_sort_key), math.inf
        low, high = low or -0.0, high or 0.0  # to Java the two zeros differ
    elif ticks_per_day and low is not None:
        modern, shift = _YEAR_1900_DAYS * ticks_per_day, _CALENDAR_SHIFT_DAYS * ticks_per_day
        least = -(2**31) if ticks_per_day == 1 else -(2**63)
        low, high = max(least, low - shift * (low < modern)), high + shift * (high < modern)
    return exact._replace(low=low, high=high)


def _safe_prefix(text: str) -> str:
    """Return a prefix of the text that UTF-8 and UTF-16 sort alike against all other strings."""
    start = text[:_MAX_TEXT_BOUND]
    return start if start.isascii() else "".join(takewhile(_FIRST_SURROGATE.__gt__, start))


def _text_above(text: str) -> str:
    """Return a string that is not below the text in either UTF-8 or UTF-16."""
    start = _safe_prefix(text)
    if start == text:
        return text
    if start := start.rstrip(chr(ord(_FIRST_SURROGATE) - 1)):
        return start[:-1] + chr(ord(start[-1]) + 1)
    return _LAST_CHARACTER * (len(text) - len(text.lstrip(_LAST_CHARACTER)) + 1)


def is_hard_for_hudi(exact: ValueRange) -> bool:
    """Whether Hudi's own statistics are known to go wrong on such values."""
    if isinstance(exact.high, str):
        return any(max(text, default="") >= _FIRST_SURROGATE for text in (exact.low, exact.high))
    return isinstance(exact.high, bytes) or _sort_key(exact.high)[0]


@dataclass(frozen=True)
class BoundEncoding:
    """How the bounds of one type of column are stored in one version of the statistics."""

    wrapper: str
    """The branch of the union that holds a bound."""
    ordinal: int | None = None
    """From version 2 on, Hudi's number for the type."""
    type_info: str | None = None
    """From version 2 on, a decimal's precision and scale."""
    is_decimal: bool = False
    multiplier: int = 1
    """Rescales a decimal to the fixed scale of version 1."""
    divisor: int = 1
    """Turns our microseconds into the milliseconds that the column stores."""
    ticks_per_day: int = 0

    def widen(self, exact: ValueRange) -> ValueRange:
        return widen_range(exact, self.ticks_per_day)

    def encode_bound(self, bound: Any) -> Any:
        if not self.is_decimal:
            return bound // self.divisor if self.divisor > 1 else bound
        number: int = bound * self.multiplier
        return number.to_bytes(number.bit_length() // 8 + 1, signed=True)

    def decode_bound(self, stored: Any) -> Any:
        if self.is_decimal:
            return int.from_bytes(stored, signed=True) // self.multiplier
        return stored * self.divisor if self.divisor > 1 else stored


def bound_encoding(stored_type: pa.DataType, version: str) -> BoundEncoding | None:
    """Return the encoding for a type in version "V1" or "V2" of the statistics.

    Returns None for a type that has no statistics, or none that all of Hudi's releases agree on.
    """
    return {"V1": _v1_encoding, "V2": _v2_encoding}.get(version, lambda _: None)(stored_type)


def _v1_encoding(data_type: Any) -> BoundEncoding | None:
    if data_type in PLAIN_WRAPPERS:
        return BoundEncoding(PLAIN_WRAPPERS[data_type][0])
    if pa.types.is_fixed_size_binary(data_type):
        return BoundEncoding("Bytes")
    if pa.types.is_decimal(data_type):
        if max(data_type.scale, data_type.precision - data_type.scale) > _V1_DIGITS:
            return None
        multiplier = 10 ** (_V1_DIGITS - data_type.scale)
        return BoundEncoding("Decimal", is_decimal=True, multiplier=multiplier)
    if data_type == pa.date32():
        return BoundEncoding("Date", ticks_per_day=1)
    if pa.types.is_timestamp(data_type) and data_type.unit == "us":
        # Not "TimestampMicros", which Spark's writer fails to merge with its own.
        return BoundEncoding("Long", ticks_per_day=_MICROS_PER_DAY)
    return None


def _v2_encoding(data_type: Any) -> BoundEncoding | None:
    if data_type in PLAIN_WRAPPERS:
        return BoundEncoding(*PLAIN_WRAPPERS[data_type])
    if pa.types.is_fixed_size_binary(data_type):
        return BoundEncoding("Bytes", _FIXED_ORDINAL)
    if pa.types.is_decimal(data_type):
        return BoundEncoding(
            "Bytes", DECIMAL_ORDINAL, f"{data_type.precision},{data_type.scale}", is_decimal=True
        )
    if data_type == pa.date32():
        return BoundEncoding("Int", DATE_ORDINAL, ticks_per_day=1)
    if pa.types.is_timestamp(data_type):
        ordinal = TIMESTAMP_ORDINALS[data_type.unit, bool(data_type.tz)]
        divisor = 1000 if data_type.unit == "ms" else 1
        return BoundEncoding("Long", ordinal, divisor=divisor, ticks_per_day=_MICROS_PER_DAY)
    return None
