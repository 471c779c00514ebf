"""The range of a column's values, and how its bounds are stored."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, min_max

# TODO fold into a docstring (metadata.statistics.ranges):
# The range of a column's values, and how far to widen it so that Spark never finds it too narrow.
#
# Bounds are plain values: times are numbers, and decimals are unscaled.


_LONGEST_TEXT = 64
_FIRST_SURROGATE = "\ud800"
_LAST_CHARACTER = "\U0010ffff"
_HUGE = 2.0**127
"""Short of infinity, even as a float, so that the range is not a single value."""
_YEAR_1900_DAYS = -25567
_CALENDAR_DOUBT_DAYS = 31


class ValueRange(NamedTuple):
    """NaN is above every number, as it is to Spark. With no value but null, there are no bounds."""

    low: Any = None
    high: Any = None
    rows: int = 0
    """Nulls included."""
    nulls: int = 0

    def join(self, other: "ValueRange") -> "ValueRange":
        known = [one for one in (self, other) if one.low is not None]
        return ValueRange(
            min((one.low for one in known), key=_rank, default=None),
            max((one.high for one in known), key=_rank, default=None),
            self.rows + other.rows,
            self.nulls + other.nulls,
        )

    def covers(self, truth: "ValueRange") -> bool:
        """Whether no filter that matches one of those values could rule this range out."""
        if truth.nulls and not self.nulls:
            return False
        if truth.low is None:
            return True
        if self.low is None or self.nulls >= self.rows:
            return False
        reaches = self.high == math.inf or _rank(truth.high) <= _rank(self.high)
        return reaches and _rank(self.low) <= _rank(truth.low)


ValueRanges = Mapping[str, ValueRange]
"""By column."""


def merge_ranges(several: Iterable[ValueRanges]) -> dict[str, ValueRange]:
    total: dict[str, ValueRange] = {}
    for ranges in several:
        total |= {name: one.join(total.get(name, ValueRange())) for name, one in ranges.items()}
    return total


def measure_range(values: AnyArray) -> ValueRange:
    count, nulls, kind = len(values), values.null_count, values.type
    if count == nulls:
        return ValueRange(None, None, count, nulls)
    if pa.types.is_temporal(kind):
        values = values.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
    low, high = min_max(values)
    if pa.types.is_floating(kind) and pc.any(pc.is_nan(values)).as_py():
        high = math.nan
    elif pa.types.is_decimal(kind):
        low, high = _unscaled(low), _unscaled(high)
    return ValueRange(low, high, count, nulls)


def widen_range(exact: ValueRange, ticks_per_day: int = 0) -> ValueRange:
    """Spark filters in one order, but Hudi merges bounds in Java's, and converts old times.

    `ticks_per_day` is for dates and times.
    """
    low, high = exact.low, exact.high
    if isinstance(low, str):
        low, high = _plain_start(low), _text_above(high)
    elif isinstance(low, bytes):  # to Java bytes have signs, so only these bounds suit both
        low, high = b"", b"\xff" * (len(high) - len(high.lstrip(b"\xff")) + 1)
    elif isinstance(low, float):
        # Spark caches bounds in batches that it prunes as if NaN were not there.
        if math.isnan(high):
            low, high = min(low, _HUGE, key=_rank), math.inf
        low, high = low or -0.0, high or 0.0  # to Java the two zeros differ
    elif ticks_per_day and low is not None:
        modern, doubt = _YEAR_1900_DAYS * ticks_per_day, _CALENDAR_DOUBT_DAYS * ticks_per_day
        least = -(2**31) if ticks_per_day == 1 else -(2**63)
        low, high = max(least, low - doubt * (low < modern)), high + doubt * (high < modern)
    return exact._replace(low=low, high=high)


def is_hard_for_hudi(exact: ValueRange) -> bool:
    """Whether Hudi's own statistics are known to go wrong on such values."""
    if isinstance(exact.high, str):
        return any(max(text, default="") >= _FIRST_SURROGATE for text in (exact.low, exact.high))
    return isinstance(exact.high, bytes) or _rank(exact.high)[0]


def _plain_start(text: str) -> str:
    """UTF-8 and UTF-16 agree on where such a string lies among all others."""
    start = text[:_LONGEST_TEXT]
    return start if start.isascii() else "".join(takewhile(_FIRST_SURROGATE.__gt__, start))


def _text_above(text: str) -> str:
    start = _plain_start(text)
    if start == text:
        return text
    if start := start.rstrip(chr(ord(_FIRST_SURROGATE) - 1)):
        return start[:-1] + chr(ord(start[-1]) + 1)
    return _LAST_CHARACTER * (len(text) - len(text.lstrip(_LAST_CHARACTER)) + 1)


def _unscaled(value: Decimal) -> int:
    sign, digits, _ = value.as_tuple()
    return int(Decimal((sign, digits, 0)))


def _rank(value: Any) -> tuple[bool, Any]:
    is_nan = isinstance(value, float) and math.isnan(value)
    return is_nan, 0 if is_nan else value


_MICROS_PER_DAY = 86_400_000_000
_V1_DIGITS = 15
"""On each side of the point."""
_PLAIN: dict[pa.DataType, tuple[str, int]] = {
    pa.bool_(): ("Boolean", 2),
    pa.int32(): ("Int", 3),
    pa.int64(): ("Long", 4),
    pa.float32(): ("Float", 5),
    pa.float64(): ("Double", 6),
    pa.string(): ("String", 7),
    pa.binary(): ("Bytes", 8),
}
_FIXED, _DECIMAL, _DATE = 9, 10, 12
_TIMESTAMPS = {("ms", True): 15, ("us", True): 16, ("ms", False): 18, ("us", False): 19}


@dataclass(frozen=True)
class BoundEncoding:
    wrapper: str
    """The branch of the union that holds a bound."""
    ordinal: int | None = None
    """From version 2 on, Hudi's number for the type."""
    detail: str | None = None
    is_decimal: bool = False
    multiplier: int = 1
    divisor: int = 1
    ticks_per_day: int = 0

    def safe(self, exact: ValueRange) -> ValueRange:
        return widen_range(exact, self.ticks_per_day)

    def stored(self, bound: Any) -> Any:
        if not self.is_decimal:
            return bound // self.divisor if self.divisor > 1 else bound
        number: int = bound * self.multiplier
        return number.to_bytes(number.bit_length() // 8 + 1, signed=True)

    def loaded(self, stored: Any) -> Any:
        if self.is_decimal:
            return int.from_bytes(stored, signed=True) // self.multiplier
        return stored * self.divisor if self.divisor > 1 else stored


def bound_encoding(stored_type: pa.DataType, version: str) -> BoundEncoding | None:
    """None for a type that has no statistics, or none that all of Hudi's releases agree on."""
    return {"V1": _in_version_1, "V2": _in_version_2}.get(version, lambda _: None)(stored_type)


def _in_version_1(kind: Any) -> BoundEncoding | None:
    if kind in _PLAIN:
        return BoundEncoding(_PLAIN[kind][0])
    if pa.types.is_fixed_size_binary(kind):
        return BoundEncoding("Bytes")
    if pa.types.is_decimal(kind) and max(kind.scale, kind.precision - kind.scale) <= _V1_DIGITS:
        return BoundEncoding("Decimal", is_decimal=True, multiplier=10 ** (_V1_DIGITS - kind.scale))
    if kind == pa.date32():
        return BoundEncoding("Date", ticks_per_day=1)
    if pa.types.is_timestamp(kind) and kind.unit == "us":
        # Not "TimestampMicros", which Spark's writer fails to merge with its own.
        return BoundEncoding("Long", ticks_per_day=_MICROS_PER_DAY)
    return None


def _in_version_2(kind: Any) -> BoundEncoding | None:
    if kind in _PLAIN:
        return BoundEncoding(*_PLAIN[kind])
    if pa.types.is_fixed_size_binary(kind):
        return BoundEncoding("Bytes", _FIXED)
    if pa.types.is_decimal(kind):
        return BoundEncoding("Bytes", _DECIMAL, f"{kind.precision},{kind.scale}", is_decimal=True)
    if kind == pa.date32():
        return BoundEncoding("Int", _DATE, ticks_per_day=1)
    if pa.types.is_timestamp(kind):
        ordinal, divisor = _TIMESTAMPS[kind.unit, bool(kind.tz)], 1000 if kind.unit == "ms" else 1
        return BoundEncoding("Long", ordinal, divisor=divisor, ticks_per_day=_MICROS_PER_DAY)
    return None
