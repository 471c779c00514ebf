"""The records of `column_stats` and `partition_stats`, as far as they can be believed.

Hudi copies most of them from Parquet footers, and does not notice where a footer has none: it
then takes the bounds for zero or leaves them out, and the values for nulls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Mask, to_mask
from hudi_flight_engine.arrow.binary import value_offsets
from hudi_flight_engine.format.avro_fields import Fields, get_field
from hudi_flight_engine.schema.nested import nulls as all_null

LOW, HIGH, HAS_NULL, HAS_VALUE = "low", "high", "has_null", "has_value"
COUNT, IS_TIGHT = "count", "is_tight"

_Field = Callable[[str, pa.DataType], Any]

_RECORD = "ColumnStatsMetadata"
_UNTYPED, _DECIMAL, _DATE = 0, 10, 12
_TIMESTAMPS = {("ms", True): 15, ("us", True): 16, ("ms", False): 18, ("us", False): 19}
_PLAIN: dict[pa.DataType, list[tuple[int, str]]] = {
    pa.bool_(): [(2, "Boolean")],
    pa.int32(): [(3, "Int")],
    pa.int64(): [(3, "Int"), (4, "Long")],
    pa.float32(): [(5, "Float")],
    pa.float64(): [(6, "Double")],
    pa.string(): [(7, "String")],
}
"""By the column's type: Hudi's numbers for the types that can stand for it, and their wrappers."""
_ZERO = pa.scalar(0)
_FIRST_GREGORIAN_DAY = pa.scalar(-141_427)
_ORDERED_OTHERWISE = r"[\x{E000}-\x{10FFFF}]"
"""Java and Arrow agree on how any string compares with one that has none of these."""
_ARROW_WRITTEN = "_0-0-0_"


def file_bounds(kind: pa.DataType, fields: Fields, count: int) -> pa.Table:
    """A range for each record, in which a null bound is unknown, and how many values it covers."""
    field = partial(_field, fields, count)
    is_tight = to_mask(field("isTightBound", pa.bool_()))
    is_from_values = is_tight | to_mask(pc.equal(field("totalSize", pa.int64()), _ZERO))
    return _bounds(kind, field, is_from_values).append_column(IS_TIGHT, pa.array(is_tight))


def partition_bounds(kind: pa.DataType, fields: Fields, count: int) -> pa.Table:
    """As `file_bounds`. A sum of ranges does not show whether one of them was doubtful."""
    bounds = _bounds(kind, partial(_field, fields, count), np.zeros(count, np.bool_))
    if pa.types.is_floating(kind) or kind == pa.string():
        return unknown_bounds(kind, count).append_column(COUNT, bounds[COUNT])
    return bounds


def unknown_bounds(kind: pa.DataType, count: int) -> pa.Table:
    nothing, maybe = all_null(count, kind), np.ones(count, np.bool_)
    return pa.table({LOW: nothing, HIGH: nothing, HAS_NULL: maybe, HAS_VALUE: maybe})


def _field(fields: Fields, count: int, name: str, kind: pa.DataType) -> Any:
    return get_field(fields, f"{_RECORD}.{name}", kind, count)


def _bounds(kind: pa.DataType, field: _Field, is_from_values: Mask) -> pa.Table:
    values = np.asarray(field("valueCount", pa.int64()).fill_null(0))
    nulls = np.asarray(field("nullCount", pa.int64()).fill_null(-1))
    values = np.where(to_mask(field("isDeleted", pa.bool_())), 0, values)
    low, high = _bound(kind, field, "minValue"), _bound(kind, field, "maxValue")

    is_sound = (nulls >= 0) & (nulls < values)
    is_bounded = is_sound & to_mask(pc.less_equal(low, high))  # which NaN is not
    is_bounded &= is_from_values | ~_may_lack_rows(field, low, high, nulls)
    is_all_null = is_from_values & (values > 0) & (nulls == values)
    return pa.table(
        {
            LOW: pc.if_else(is_bounded, low, None),
            HIGH: pc.if_else(is_bounded, high, None),
            HAS_NULL: ~is_sound | (nulls > 0),
            HAS_VALUE: ~is_all_null,
            COUNT: values,
        }
    )


def _may_lack_rows(field: _Field, low: Any, high: Any, nulls: Any) -> Mask:
    """Whether a row group may have had no bounds, for a NaN or a very long string."""
    if pa.types.is_floating(low.type):
        return to_mask(pc.less_equal(low, _ZERO)) & to_mask(pc.greater_equal(high, _ZERO))
    if low.type == pa.string():
        # Arrow still counts the nulls of such a group, so that nothing gives it away.
        by_arrow: Any = pc.match_substring(field("fileName", pa.string()), _ARROW_WRITTEN)
        lacking: Mask = (nulls > 0) | to_mask(by_arrow)
        return lacking
    return np.zeros(len(low), np.bool_)


def _bound(kind: pa.DataType, field: _Field, end: str) -> Any:
    """Null where the record is of another type, as after a column's type has changed."""
    types = np.asarray(field("valueType.typeOrdinal", pa.int64()).fill_null(_UNTYPED))

    def wrapped(wrapper: str, stored: pa.DataType, *typed_as: int) -> Any:
        values = field(f"{end}.{wrapper}Wrapper.value", stored)
        return pc.if_else(np.isin(types, typed_as), values, None)

    if kind == pa.string():
        return _text(wrapped("String", pa.large_binary(), _UNTYPED, _PLAIN[kind][0][0]))
    if kind in _PLAIN:
        return pc.coalesce(*(wrapped(name, kind, _UNTYPED, code) for code, name in _PLAIN[kind]))
    if kind == pa.date32():
        old = pc.coalesce(*(wrapped(name, pa.int32(), _UNTYPED) for name in ("Date", "LocalDate")))
        old = pc.if_else(pc.greater(old, _FIRST_GREGORIAN_DAY), old, None)
        return pc.coalesce(wrapped("Int", pa.int32(), _DATE), old).cast(kind)
    # Before table version 9, records do not say their unit or scale, and Hudi has mixed them up.
    if isinstance(kind, pa.TimestampType) and (code := _TIMESTAMPS.get((kind.unit, bool(kind.tz)))):
        return wrapped("Long", pa.int64(), code).cast(kind)
    if isinstance(kind, pa.Decimal128Type):
        precision_and_scale = field("valueType.additionalInfo", pa.string())
        same_scale: Any = pc.ends_with(precision_and_scale, f",{kind.scale}")
        stored = pc.if_else(same_scale, wrapped("Bytes", pa.large_binary(), _DECIMAL), None)
        return _decimals(stored, kind)
    return all_null(len(types), kind)


def _text(stored: Any) -> Any:
    text = stored.cast(pa.string())
    return pc.if_else(pc.match_substring_regex(text, _ORDERED_OTHERWISE), None, text)


def _decimals(stored: Any, kind: pa.DataType) -> Any:
    """From big-endian bytes of any length."""
    offsets = value_offsets(stored)
    lengths = np.diff(offsets)
    is_valid = to_mask(stored.is_valid()) & (lengths > 0) & (lengths <= kind.byte_width)
    data = np.append(np.frombuffer(stored.buffers()[2] or b"", np.uint8), np.uint8(0))
    back = np.arange(kind.byte_width)
    signs = np.where(data[offsets[:-1]] > 0x7F, 0xFF, 0).astype(np.uint8)
    digits = data.take(offsets[1:, None] - 1 - back, mode="clip")
    digits = np.where(back < lengths[:, None], digits, signs[:, None])
    buffers: Any = [None, pa.py_buffer(digits.tobytes())]
    return pc.if_else(is_valid, pa.Array.from_buffers(kind, len(stored), buffers), None)
