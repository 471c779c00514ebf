"""The range of a column's values, and how far to widen it so that Spark never finds it too narrow.

Bounds are plain values: times are numbers, and decimals are unscaled.
"""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, min_max

_LONGEST_TEXT = 64
_FIRST_SURROGATE = "\ud800"
_LAST_CHARACTER = "\U0010ffff"
_HUGE = 2.0**127
"""Short of infinity, even as a float, so that the range is not a single value."""
_YEAR_1900_DAYS = -25567
_CALENDAR_DOUBT_DAYS = 31


class Range(NamedTuple):
    """NaN is above every number, as it is to Spark. With no value but null, there are no bounds."""

    low: Any = None
    high: Any = None
    rows: int = 0
    """Nulls included."""
    nulls: int = 0

    def join(self, other: "Range") -> "Range":
        known = [one for one in (self, other) if one.low is not None]
        return Range(
            min((one.low for one in known), key=_rank, default=None),
            max((one.high for one in known), key=_rank, default=None),
            self.rows + other.rows,
            self.nulls + other.nulls,
        )

    def covers(self, truth: "Range") -> bool:
        """Whether no filter that matches one of those values could rule this range out."""
        if truth.nulls and not self.nulls:
            return False
        if truth.low is None:
            return True
        if self.low is None or self.nulls >= self.rows:
            return False
        reaches = self.high == math.inf or _rank(truth.high) <= _rank(self.high)
        return reaches and _rank(self.low) <= _rank(truth.low)


Ranges = Mapping[str, Range]
"""By column."""


def joined(several: Iterable[Ranges]) -> dict[str, Range]:
    total: dict[str, Range] = {}
    for ranges in several:
        total |= {name: one.join(total.get(name, Range())) for name, one in ranges.items()}
    return total


def measure(values: AnyArray) -> Range:
    count, nulls, kind = len(values), values.null_count, values.type
    if count == nulls:
        return Range(None, None, count, nulls)
    if pa.types.is_temporal(kind):
        values = values.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
    low, high = min_max(values)
    if pa.types.is_floating(kind) and pc.any(pc.is_nan(values)).as_py():
        high = math.nan
    elif pa.types.is_decimal(kind):
        low, high = _unscaled(low), _unscaled(high)
    return Range(low, high, count, nulls)


def widened(exact: Range, ticks_per_day: int = 0) -> Range:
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


def is_hard_for_hudi(exact: Range) -> bool:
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
