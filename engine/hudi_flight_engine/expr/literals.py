"""Literals from SQL text and from Python values."""

from __future__ import annotations

import math
import re
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.kinds import MAX_PRECISION, TIMESTAMP
from hudi_flight_engine.expr.tree import Constant

NULL = Constant(pa.nulls(1)[0])
TRUE = Constant(pa.scalar(True))

# Bounded, because the exact value of 1e999999999 would take minutes to compute.
_NUMBER = re.compile(r"[+-]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][+-]?\d{1,3})?", re.ASCII)


class Number(Constant):
    """A number that keeps its value as written, which its type may only approximate."""

    def __init__(self, text: str) -> None:
        if not is_number_text(text):
            raise InvalidRequestError(f"{text[:50]!r} is not a usable number")
        written = Decimal(text)
        self.text = text
        self.exact = Fraction(written)
        self._last_place = Fraction(10) ** int(written.as_tuple().exponent)
        type = _number_type(text, written)
        if pa.types.is_decimal(type):
            super().__init__(pa.scalar(written, type))
        else:
            super().__init__(pa.scalar(float(text) if type == pa.float64() else int(text), type))

    def nearest_float(self, type: pa.DataType) -> float:
        return float(pa.array([self.text]).cast(type)[0].as_py())

    def spells_float(self, type: pa.DataType) -> bool:
        """Whether the nearest float is printed like this, at its shortest or to as many digits."""
        nearest = self.nearest_float(type)
        if not math.isfinite(nearest):
            return False
        shortest = pa.array([nearest], type).cast(pa.string())[0].as_py()
        error = abs(Fraction(nearest) - self.exact)
        return Fraction(shortest) == self.exact or 2 * error <= self._last_place


def is_number_text(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def _number_type(text: str, written: Decimal) -> pa.DataType:
    """As in Spark: an exponent makes a double, and a point a decimal."""
    scale = len(text.partition(".")[2])
    precision = max(written.adjusted() + 1, 0) + scale
    if "e" in text.lower() or precision > MAX_PRECISION:
        return pa.float64()
    if "." not in text and -(2**63) <= written < 2**63:
        return pa.int32() if -(2**31) <= written < 2**31 else pa.int64()
    return pa.decimal128(max(precision, 1), scale)


def literal(value: object) -> Constant:
    match value:
        case None:
            return NULL
        case bool():
            return Constant(pa.scalar(value, pa.bool_()))
        case bytes():
            return Constant(pa.scalar(value, pa.binary()))
        case str():
            return _text(value)
        case float() | Decimal() if not math.isfinite(value):
            return Constant(pa.scalar(float(value)))
        case int() | float() | Decimal():
            # A float stands for its shortest text, so 19.99 from JSON equals the decimal 19.99.
            return Number(format(Decimal(str(value)), "f"))
        case datetime() if getattr(value, "nanosecond", 0):  # one of pandas
            raise InvalidRequestError(f"{value} has digits below a microsecond")
        case datetime():
            return Constant(pa.scalar(value, TIMESTAMP))
        case date():
            return Constant(pa.scalar(value, pa.date32()))
    raise InvalidRequestError(f"cannot use a {type(value).__name__} as a value")


def _text(value: str) -> Constant:
    try:
        return Constant(pa.scalar(value, pa.string()))
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{value[:50]!a} is not valid Unicode") from error
