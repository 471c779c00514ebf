"""Casts between leaf types that leave every value as it is."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from hudi_flight_engine.schema.infinity import cast_times, is_time
from hudi_flight_engine.schema.java_numbers import text_to_decimal
from hudi_flight_engine.schema.nested import Array, is_bytes, is_text

MAX_CHUNK_BYTES = 2**31 - 2
"""What Arrow's 32-bit offsets can address."""
_WIDE_DIGITS = 76


def _is_number(data_type: pa.DataType) -> bool:
    types = pa.types
    return (
        types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type)
    )


_FAMILIES: tuple[Callable[[pa.DataType], bool], ...] = (
    _is_number,
    is_text,
    is_bytes,
    pa.types.is_boolean,
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_timestamp,
)


def is_castable(old: pa.DataType, to: pa.DataType) -> bool:
    """Whether the two types hold the same kind of thing."""
    return any(is_member(old) and is_member(to) for is_member in _FAMILIES)


def cast_leaf(values: Array, to: pa.DataType) -> Array:
    """Casts between castable types.

    Raises ArrowInvalid if a value would change, and ArrowCapacityError if there is too much text.
    """
    if is_time(to):
        return cast_times(values, to)
    if values.type == to:
        return values
    if to in (pa.string(), pa.binary()):
        return _with_small_offsets(values, to)
    if _is_number(to):
        return _cast_number(values, to)
    return values.cast(to)


def cast_decimal(values: Array, to: Any) -> Array:
    """Decimals in another precision and scale. Raises ArrowInvalid if a value would change.

    Arrow's own cast can overflow unnoticed as it adds zeros, so the size is checked first.
    """
    old = values.type
    added = to.scale - old.scale
    if pa.types.is_decimal128(old) and 0 <= added <= min(to.precision, 38) - old.precision:
        return values.cast(to)
    if abs(added) > _WIDE_DIGITS:
        raise pa.ArrowInvalid("the scales are too far apart")
    room = min(max(to.precision - added, 1), _WIDE_DIGITS)
    fitting = values.cast(pa.decimal256(_WIDE_DIGITS, old.scale)).cast(
        pa.decimal256(room, old.scale)
    )
    return fitting.cast(to)


def _with_small_offsets(values: Array, to: pa.DataType) -> Array:
    large = values.cast(pa.large_string() if to == pa.string() else pa.large_binary())
    offsets = np.frombuffer(memoryview(large.buffers()[1] or b""), np.int64)
    start, end = offsets[large.offset], offsets[large.offset + len(large)]
    if end - start > MAX_CHUNK_BYTES:
        raise pa.ArrowCapacityError
    # A slice keeps its parent's offsets, and only a copy starts again from zero.
    return (pa.concat_arrays([large]) if end > MAX_CHUNK_BYTES else large).cast(to)


def _cast_number(values: Array, to: pa.DataType) -> Array:
    if values.type == pa.float16():
        values = values.cast(pa.float32())
    old = values.type
    if pa.types.is_integer(old) and pa.types.is_decimal(to):
        # Arrow would refuse by type, unless the decimal has room for every integer.
        return cast_decimal(values.cast(pa.decimal128(20, 0)), to)
    if pa.types.is_decimal(old) and pa.types.is_decimal(to):
        return cast_decimal(values, to)
    if pa.types.is_decimal(old) and pa.types.is_integer(to):
        return cast_decimal(values, pa.decimal128(20, 0)).cast(to)
    if pa.types.is_integer(to) or (old, to) == (pa.float32(), pa.float64()):
        return values.cast(to)
    result = _nearest(values, to)
    if pa.types.is_decimal(old):
        wide = pa.decimal256(_WIDE_DIGITS, old.scale)
        is_same = result.cast(pa.string()).cast(wide).equals(values.cast(wide))
    else:
        is_same = _are_same(_nearest(result, old), values)
    if not is_same:
        raise pa.ArrowInvalid("a value would be rounded")
    return result


def _nearest(values: Array, to: pa.DataType) -> Array:
    """Floats and decimals meet as text, so that the double 0.1 is the decimal 0.1."""
    if pa.types.is_decimal(to):
        return text_to_decimal(values.cast(pa.string()), to.precision, to.scale).cast(to)
    if pa.types.is_decimal(values.type):
        return values.cast(pa.string()).cast(to)
    return values.cast(to, safe=pa.types.is_integer(to))


def _are_same(left: Array, right: Array) -> bool:
    if not pa.types.is_floating(left.type):
        return left.equals(right)
    return np.array_equal(
        left.to_numpy(zero_copy_only=False), right.to_numpy(zero_copy_only=False), equal_nan=True
    )
