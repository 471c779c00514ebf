"""Values as Java prints them, which is how they appear in keys and paths."""

import math
from datetime import date
from decimal import Decimal
from enum import Enum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import column_at
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.keygen.columns import Column, Values, bytes_of, distinct, replaced

_EPOCH = date(1970, 1, 1)
_MILLIS_PER_DAY = 86_400_000


class Moments(Enum):
    """How timestamps are printed. It depends on the Spark job, and the table does not say."""

    MICROS = "1704164645123456"
    """An upsert or insert."""
    JDBC = "2024-01-02 03:04:05.123"
    """A bulk insert, or any write with consistent logical timestamps."""
    SQL = "2024-01-02 03:04:05"
    """The partition paths of a table written through SQL."""


def prints_one_way(kind: pa.DataType) -> bool:
    """Whether every release and operation of Hudi gives this type the same text."""
    types = pa.types
    checks = (types.is_string, types.is_integer, types.is_boolean, types.is_date32)
    return types.is_decimal(kind) or any(check(kind) for check in checks)


def is_printable(kind: pa.DataType) -> bool:
    checks = (pa.types.is_timestamp, pa.types.is_floating, pa.types.is_binary)
    return prints_one_way(kind) or any(check(kind) for check in checks)


def is_instant(kind: pa.DataType) -> bool:
    """Only these follow `Moments`; a timestamp with no zone is always a number."""
    return isinstance(kind, pa.TimestampType) and kind.tz is not None


def field_text(rows: pa.Table, name: str, moments: Moments) -> Column:
    return text_of(column_at(rows, name), name, moments)


def text_of(column: Column, name: str, moments: Moments = Moments.MICROS) -> Column:
    """Nulls stay null. `name` is for errors."""
    kind = column.type
    if pa.types.is_string(kind):
        return column
    if is_instant(kind) and moments is not Moments.MICROS:
        return _calendar_text(column, name, moments)
    if pa.types.is_timestamp(kind):
        return column.cast(pa.int64()).cast(pa.string())
    if pa.types.is_binary(kind):
        return pa.chunked_array([_hex(chunk) for chunk in column.chunks], pa.string())
    if pa.types.is_floating(kind):
        values, codes = distinct(column)
        texts = [_float_text(value, kind.bit_width, name) for value in values.to_pylist()]
        return pa.chunked_array([pa.array(texts, pa.string()).take(codes)])
    if pa.types.is_date32(kind):
        _check_years(column.cast(pa.int32()), 1, first_year=1, name=name)
    return column.cast(pa.string())


def _calendar_text(column: Column, name: str, moments: Moments) -> Column:
    millis: Column = pc.divide(column.cast(pa.int64()), pa.scalar(1000))
    # Before the Gregorian reform, java.sql.Timestamp prints Julian dates.
    _check_years(millis, _MILLIS_PER_DAY, first_year=1583, name=name)
    text = millis.cast(pa.timestamp("ms")).cast(pa.string())
    surplus = r"\.\d+$" if moments is Moments.SQL else "00?$"
    return pc.replace_substring_regex(text, surplus, "", max_replacements=1)


def _check_years(ticks: Column, ticks_per_day: int, first_year: int, name: str) -> None:
    extremes = [pc.min(ticks).as_py(), pc.max(ticks).as_py()]
    first, last = (date(first_year, 1, 1) - _EPOCH).days, (date.max - _EPOCH).days
    if any(tick is not None and not first <= tick // ticks_per_day <= last for tick in extremes):
        raise InvalidRequestError(
            f'the key or partition column "{name}" must lie in the years {first_year} to 9999'
        )


def _hex(values: Values) -> Values:
    data, offsets = bytes_of(values)
    buffers = [None, pa.py_buffer((offsets * 2).data), pa.py_buffer(data.hex().encode())]
    text = pa.Array.from_buffers(pa.string(), len(values), buffers)
    return replaced(text, values.is_null(), None)


def _float_text(value: float | None, bits: int, name: str) -> str | None:
    if value is None:
        return None
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    number = np.float32(value) if bits == 32 else np.float64(value)
    shortest = Decimal(np.format_float_scientific(number, trim="-"))
    # Outside these bounds Java before 19 may print more digits than later ones do.
    digits, limit = (6, 2**24) if bits == 32 else (15, 2**53)
    if len(shortest.as_tuple().digits) > digits or (value and not 1e-7 <= abs(value) < limit):
        raise InvalidRequestError(
            f'the key or partition column "{name}" holds {number}, '
            "which Java releases print in different ways"
        )
    if value == 0 or Decimal("0.001") <= abs(shortest) < 10**7:
        return np.format_float_positional(number, trim="0")
    mantissa, exponent = np.format_float_scientific(number, trim="0").split("e")
    return f"{mantissa}E{int(exponent)}"
