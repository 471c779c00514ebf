"""Infinite dates and timestamps, which Hudi, Spark and Python all lack.

A table holds the years 1 to 9999, as Python does. `infinity` is the last value of that range and
`-infinity` the first, so they sort last and first, and every reader can show them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.schema.columns import Array, Chunked

_FIRST_DAY, _DAY_AFTER_LAST = -719_162, 2_932_897
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}

_DAY_CODES = (-(2**31), 1 - 2**31, -2_147_472_691), (2**31 - 1, -2_147_472_692)
"""The dates that other systems store for `-infinity`, and those for `infinity`. DuckDB and
PostgreSQL use the extremes of an int. Debezium's codes overflow, since it counts them from 1970.
"""
_JDBC_CODES = {
    "us": ((-9_223_372_036_832_400_000,), (9_223_372_036_825_200_000,)),
    "ms": (
        (-9_223_372_036_832_400_000, -9_223_372_036_832_400),
        (9_223_372_036_825_200_000, 9_223_372_036_825_200),
    ),
}
"""The timestamps that PostgreSQL's JDBC driver, and so Debezium, stores for them, by unit."""


class OutOfYearsError(pa.ArrowInvalid):
    """A finite date or timestamp lies outside the years 1 to 9999."""


def is_date_or_timestamp(data_type: pa.DataType) -> bool:
    """Whether a type is a date or a timestamp."""
    return pa.types.is_date(data_type) or pa.types.is_timestamp(data_type)


def tick_range(data_type: pa.DataType) -> tuple[int, int]:
    """Return what `-infinity` and `infinity` are in a type, in its units since 1970."""
    per_day = _ticks_per_day(data_type)
    last_step = per_day if pa.types.is_date(data_type) else 1
    return _FIRST_DAY * per_day, _DAY_AFTER_LAST * per_day - last_step


def parse_infinities(text: Array, to: pa.DataType) -> Array:
    """Parse the words `infinity` and `-infinity` as dates or timestamps. Other text gives null."""
    first, last = tick_range(to)
    words = pc.index_in(pc.ascii_lower(text), pa.array(["-infinity", "infinity", "+infinity"]))
    extremes: Array = pa.array([first, last, last], to)
    return extremes.take(words)


def replace_infinities(values: Array) -> Array:
    """Replace other systems' codes for the infinities with ours, at any depth of an array.

    Nanoseconds cannot reach the years 1 and 9999, so they are left to `cast_times`.
    """
    if is_date_or_timestamp(values.type):
        is_plain = _lies_within(values, *tick_range(values.type))
        return values if is_plain else _replace_codes(values, values.type)
    if isinstance(values, pa.StructArray):
        children = [values.field(index) for index in range(values.type.num_fields)]
    elif values.type.num_fields == 1 and hasattr(values, "values"):  # any list, or a map
        children = [values.values]
    else:
        return values
    replaced = [replace_infinities(child) for child in children]
    if all(new is old for new, old in zip(replaced, children, strict=True)):
        return values
    if isinstance(values, pa.StructArray):
        return pa.StructArray.from_arrays(replaced, fields=list(values.type), mask=values.is_null())
    buffers: list[Any] = values.buffers()[: values.type.num_buffers]
    return pa.Array.from_buffers(values.type, len(values), buffers, -1, values.offset, replaced)


def cast_times(values: Array, to: pa.DataType, *, any_year: bool = False) -> Array:
    """Cast dates to dates, or timestamps to timestamps no finer than microseconds.

    Raises `OutOfYearsError` unless `any_year`, and `ArrowInvalid` if a value would be truncated.
    """
    first, last = tick_range(values.type)
    # The last value is infinity too, and has digits that a coarser unit lacks.
    is_coarser = _ticks_per_day(to) < _ticks_per_day(values.type)
    if _lies_within(values, first, last) and not is_coarser:
        return values if values.type == to else values.cast(to)
    result = _replace_codes(values, to, last_is_infinite=is_coarser)
    if not (any_year or _lies_within(result.drop_null(), *tick_range(to))):
        raise OutOfYearsError("a value lies outside the years 1 to 9999")
    return result


def infinity_codes(data_type: pa.DataType) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the values that other systems store for `-infinity`, and those for `infinity`."""
    if pa.types.is_date32(data_type):
        return _DAY_CODES
    jdbc = _JDBC_CODES.get(getattr(data_type, "unit", ""), ((), ()))
    return (-(2**63), 1 - 2**63, *jdbc[0]), (2**63 - 1, *jdbc[1])


def keys_with_infinity_codes(keys: Chunked) -> Iterator[Chunked]:
    """Yield the record keys as each other system would write them for infinite timestamps."""
    kind = pa.timestamp("us")
    (least, duckdb_least, jdbc_least), (most, jdbc_most) = infinity_codes(kind)
    for codes in ((duckdb_least, most), (least, most), (jdbc_least, jdbc_most)):
        coded = keys
        for end, code in zip(tick_range(kind), codes, strict=True):
            coded = pc.replace_substring_regex(coded, rf"(^|:){end}(,|$)", rf"\1{code}\2")
        yield coded


def _replace_codes(values: Array, to: pa.DataType, *, last_is_infinite: bool = False) -> Array:
    negative, positive = infinity_codes(values.type)
    if last_is_infinite and not _is_nanoseconds(values.type):
        positive += (tick_range(values.type)[1],)
    ticks, is_valid = _ticks(values), np.asarray(values.is_valid())
    masks = [np.isin(ticks, codes) & is_valid for codes in (negative, positive)]
    result: Array = pc.if_else(pa.array(masks[0] | masks[1]), None, values).cast(to)
    for is_end, end in zip(masks, tick_range(to), strict=True):
        result = pc.if_else(pa.array(is_end), pa.scalar(end, to), result)
    return result


def _lies_within(values: Array, first: int, last: int) -> bool:
    """Whether all values are in a range. Every read asks, so for speed null slots count too."""
    ticks = _ticks(values)
    return not len(ticks) or bool(first <= ticks.min() and ticks.max() <= last)


def _ticks(values: Array) -> NDArray[np.signedinteger[Any]]:
    data = memoryview(values.buffers()[1] or b"")
    width = values.type.byte_width
    return np.frombuffer(data, f"<i{width}", len(values), values.offset * width if data else 0)


def _ticks_per_day(data_type: pa.DataType) -> int:
    if isinstance(data_type, pa.TimestampType):
        return _TICKS_PER_DAY[data_type.unit]
    return 1 if pa.types.is_date32(data_type) else _TICKS_PER_DAY["ms"]


def _is_nanoseconds(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.TimestampType) and data_type.unit == "ns"
