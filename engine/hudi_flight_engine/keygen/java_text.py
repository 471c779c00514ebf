"""Values as Java prints and hashes them.

Hudi builds keys and paths from `toString`, and picks buckets and the metadata table's file groups
by `String.hashCode`. Both are done here for whole columns.
"""

from __future__ import annotations

import math
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.schema.columns import Array, Chunked

Codes: TypeAlias = npt.NDArray[np.int32]
"""For each row, an index into a list of distinct values."""
JavaHashes = npt.NDArray[np.uint32]
_Arrow = TypeVar("_Arrow", Chunked, Array)

_EPOCH = date(1970, 1, 1)
_MILLIS_PER_DAY = 86_400_000
_INVERSE_OF_31 = pow(31, -1, 2**32)
_CACHED_POWERS = 1 << 19


class TimestampStyle(Enum):
    """How timestamps are printed. It depends on the Spark job, and the table does not record it."""

    MICROS = "1704164645123456"
    """An upsert or insert."""
    JDBC = "2024-01-02 03:04:05.123"
    """A bulk insert, or any write with consistent logical timestamps."""
    SQL = "2024-01-02 03:04:05"
    """The partition paths of a table written through SQL."""


def has_stable_text(data_type: pa.DataType) -> bool:
    """Whether every release and operation of Hudi gives this type the same text."""
    checks = (pa.types.is_string, pa.types.is_integer, pa.types.is_boolean, pa.types.is_date32)
    return pa.types.is_decimal(data_type) or any(check(data_type) for check in checks)


def is_printable(data_type: pa.DataType) -> bool:
    """Whether Hudi gives this type a text that we can reproduce."""
    checks = (pa.types.is_timestamp, pa.types.is_floating, pa.types.is_binary)
    return has_stable_text(data_type) or any(check(data_type) for check in checks)


def is_zoned_timestamp(data_type: pa.DataType) -> bool:
    """Whether `TimestampStyle` applies. A timestamp with no zone is always printed as a number."""
    return isinstance(data_type, pa.TimestampType) and data_type.tz is not None


def java_text(
    column: Chunked, name: str, timestamp_style: TimestampStyle = TimestampStyle.MICROS
) -> Chunked:
    """Return the values as Java prints them. Nulls stay null. `name` is for error messages."""
    data_type = column.type
    if pa.types.is_string(data_type):
        return column
    if is_zoned_timestamp(data_type) and timestamp_style is not TimestampStyle.MICROS:
        return _calendar_text(column, name, timestamp_style)
    if pa.types.is_timestamp(data_type):
        return column.cast(pa.int64()).cast(pa.string())
    if pa.types.is_binary(data_type):
        return pa.chunked_array([_hex(chunk) for chunk in column.chunks], pa.string())
    if pa.types.is_floating(data_type):
        values, codes = distinct_values(column)
        texts = [_float_text(value, data_type.bit_width, name) for value in values.to_pylist()]
        return pa.chunked_array([pa.array(texts, pa.string()).take(codes)])
    if pa.types.is_date32(data_type):
        _check_years(column.cast(pa.int32()), 1, first_year=1, name=name)
    return column.cast(pa.string())


def _calendar_text(column: Chunked, name: str, timestamp_style: TimestampStyle) -> Chunked:
    millis: Chunked = pc.divide(column.cast(pa.int64()), pa.scalar(1000))
    # Before the Gregorian reform, java.sql.Timestamp prints Julian dates.
    _check_years(millis, _MILLIS_PER_DAY, first_year=1583, name=name)
    text = millis.cast(pa.timestamp("ms")).cast(pa.string())
    surplus = r"\.\d+$" if timestamp_style is TimestampStyle.SQL else "00?$"
    return pc.replace_substring_regex(text, surplus, "", max_replacements=1)


def _check_years(ticks: Chunked, ticks_per_day: int, first_year: int, name: str) -> None:
    extremes = [pc.min(ticks).as_py(), pc.max(ticks).as_py()]
    first, last = (date(first_year, 1, 1) - _EPOCH).days, (date.max - _EPOCH).days
    if any(tick is not None and not first <= tick // ticks_per_day <= last for tick in extremes):
        raise InvalidRequestError(
            f'the key or partition column "{name}" must lie in the years {first_year} to 9999'
        )


def _hex(values: Array) -> Array:
    data, offsets = raw_bytes(values)
    buffers = [None, pa.py_buffer((offsets * 2).data), pa.py_buffer(data.hex().encode())]
    text = pa.Array.from_buffers(pa.string(), len(values), buffers)
    return replace_where(text, values.is_null(), None)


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


# Hashes


def string_hashes(values: Array) -> JavaHashes:
    """Return Java's `String.hashCode` of each value.

    That is the sum of each UTF-16 unit times 31 to the power of its distance from the end. 31 has
    an inverse modulo 2**32, so one running sum over the whole buffer serves every string: weigh
    unit i by 31**-(i + 1), and scale each string's part of the sum by 31**end.
    """
    units, offsets = _utf16(values)
    weights, scales = _cached_powers() if len(units) < _CACHED_POWERS else _powers(len(units) + 1)
    sums = np.zeros(len(units) + 1, np.uint32)
    np.cumsum(weights[1 : len(units) + 1] * units, dtype=np.uint32, out=sums[1:])
    hashes: JavaHashes = np.diff(sums[offsets]) * scales[offsets[1:]]
    return hashes


@cache
def _cached_powers() -> tuple[JavaHashes, JavaHashes]:
    return _powers(_CACHED_POWERS)


def _powers(count: int) -> tuple[JavaHashes, JavaHashes]:
    """Return the powers of the inverse of 31, and those of 31, from the 0th on."""
    factors = np.full((2, count), [[_INVERSE_OF_31], [31]], np.uint32)
    factors[:, 0] = 1
    inverses, powers = factors.cumprod(axis=1, dtype=np.uint32)
    return inverses, powers


def _utf16(values: Array) -> tuple[npt.NDArray[np.uint8 | np.uint16], Codes]:
    data, offsets = raw_bytes(values)
    raw = np.frombuffer(data, np.uint8)
    if raw.max(initial=0) < 0x80:
        return raw, offsets
    # A character's first byte stands for one unit, or two if it starts a four-byte sequence.
    units_per_byte = ((raw & 0xC0) != 0x80).astype(np.int32) + (raw >= 0xF0)
    unit_offsets = np.concatenate([[0], units_per_byte.cumsum()])[offsets].astype(np.int32)
    return np.frombuffer(str(data, "utf-8").encode("utf-16-le"), "<u2"), unit_offsets


# Helpers for arrays


def distinct_values(column: Chunked) -> tuple[Array, Codes]:
    """Return the distinct values, null included, and each row's index into them."""
    if len(column) == 0:
        return pa.array([], column.type), np.empty(0, np.int32)
    # The chunks of the result share one dictionary.
    chunks: list[Any] = pc.dictionary_encode(column, null_encoding="encode").chunks
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def replace_where(values: _Arrow, mask: Any, replacement: str | None) -> _Arrow:
    """Replace the strings that the mask selects."""
    result: _Arrow = pc.if_else(mask, pa.scalar(replacement, pa.string()), values)
    return result


def raw_bytes(values: Array) -> tuple[memoryview, Codes]:
    """Return the bytes of a string or binary array, and the offsets of its values in them."""
    _, offset_buffer, data = values.buffers()
    if offset_buffer is None or data is None or len(values) == 0:
        return memoryview(b""), np.zeros(len(values) + 1, np.int32)
    offsets = np.frombuffer(memoryview(offset_buffer), np.int32, len(values) + 1, values.offset * 4)
    return memoryview(data)[offsets[0] : offsets[-1]], offsets - offsets[0]
