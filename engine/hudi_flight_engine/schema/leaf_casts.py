"""Casts between types that are not nested.

`cast_leaf` is for values that users send, and fails if one would change. The functions after it
reproduce conversions that Hudi makes in Java, by way of a number's text, when it reads a column
whose type has changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.columns import Array, is_bytes, is_text
from hudi_flight_engine.schema.infinity import cast_times, is_date_or_timestamp

MAX_CHUNK_BYTES = 2**31 - 2
"""What Arrow's 32-bit offsets can address."""
_MAX_DIGITS = 76
"""The precision of Arrow's widest decimal."""
_BLOCK_ROWS = 16_384  # The temporaries of one block stay in the processor's cache.
_NUMBER = r"(?P<sign>-?)(?P<whole>\d+)\.?(?P<fraction>\d*)e?\+?(?P<exponent>-?\d*)"


def is_castable(old: pa.DataType, to: pa.DataType) -> bool:
    """Whether two types hold the same kind of value, such as numbers or text."""
    return any(is_member(old) and is_member(to) for is_member in _FAMILIES)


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


def cast_leaf(values: Array, to: pa.DataType) -> Array:
    """Cast between castable types without changing a value.

    Raises `ArrowInvalid` if a value would change, and `ArrowCapacityError` if there is too much
    text.
    """
    if is_date_or_timestamp(to):
        return cast_times(values, to)
    if values.type == to:
        return values
    if to in (pa.string(), pa.binary()):
        return _with_small_offsets(values, to)
    if _is_number(to):
        return _cast_number(values, to)
    return values.cast(to)


def cast_decimal(values: Array, to: Any) -> Array:
    """Cast decimals to another precision and scale. Raises `ArrowInvalid` if a value would change.

    Arrow's own cast can overflow unnoticed as it adds zeros, so the size is checked first.
    """
    old = values.type
    added = to.scale - old.scale
    if pa.types.is_decimal128(old) and 0 <= added <= min(to.precision, 38) - old.precision:
        return values.cast(to)
    if abs(added) > _MAX_DIGITS:
        raise pa.ArrowInvalid("the scales are too far apart")
    room = min(max(to.precision - added, 1), _MAX_DIGITS)
    fitting = values.cast(pa.decimal256(_MAX_DIGITS, old.scale)).cast(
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
    result = _cast_nearest(values, to)
    if pa.types.is_decimal(old):
        wide = pa.decimal256(_MAX_DIGITS, old.scale)
        is_same = result.cast(pa.string()).cast(wide).equals(values.cast(wide))
    else:
        is_same = _are_same(_cast_nearest(result, old), values)
    if not is_same:
        raise pa.ArrowInvalid("a value would be rounded")
    return result


def _cast_nearest(values: Array, to: pa.DataType) -> Array:
    """Cast to the nearest value. Floats and decimals go through text, so that 0.1 stays 0.1."""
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


# Java's conversions


def text_to_decimal(text: Array, precision: int, scale: int) -> Array:
    """Parse numbers, rounding halves away from zero. Raises `ArrowInvalid` if one does not fit."""
    # Arrow's truncating parse checks no range, so only numbers of a safe size may reach it.
    size = np.abs(text.cast(pa.float64()).fill_null(0).to_numpy())
    longest = _call("binary_length", text).fill_null(0).to_numpy().max(initial=0)
    if not (size <= 10.0 ** (precision - scale)).all() or longest > _MAX_DIGITS:
        raise pa.ArrowInvalid("a value has too many digits")
    is_negligible = _call("and", text.is_valid(), pa.array(size < 10.0 ** -(scale + 1)))
    text = _call("if_else", is_negligible, "0", text)
    truncated = text.cast(pa.decimal256(_MAX_DIGITS, scale + 1), safe=False)
    rounded = _call("round", truncated, options=pc.RoundOptions(scale, "half_towards_infinity"))
    return rounded.cast(pa.decimal128(precision, scale))


def float_to_double(values: Array) -> Array:
    """Widen floats to the doubles that print the same: 1.1 stays 1.1, not 1.100000023841858."""
    floats = (values.fill_null(0) if values.null_count else values).to_numpy()
    data = pa.allocate_buffer(8 * len(floats))
    doubles = np.frombuffer(memoryview(data), np.float64)
    with np.errstate(invalid="ignore"):
        for start in range(0, len(floats), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            _widen_floats(floats[block], doubles[block])
    validity = values.is_valid().buffers()[1] if values.null_count else None
    buffers: list[Any] = [validity, data]
    return pa.Array.from_buffers(pa.float64(), len(values), buffers)


def _widen_floats(floats: npt.NDArray[np.float32], out: npt.NDArray[np.float64]) -> None:
    """Find each float's shortest decimal without printing it.

    On a decimal grid coarser than the floats, at most one point rounds to a given float, and if one
    does it is the shortest. Otherwise the nearest point of the next finer grid is.
    """
    exact = floats.astype(np.float64)
    scale = _COARSE_SCALES[(floats.view(np.uint32) >> 23).astype(np.intp)]
    missed = _round_to_grid(exact, scale, out) != floats
    if not missed.any():
        return
    scale *= missed * np.uint8(9) + np.uint8(1)
    unsolved = np.flatnonzero(_round_to_grid(exact, scale, out) != floats)
    if len(unsolved):
        out[unsolved] = pa.array(floats[unsolved]).cast(pa.string()).cast(pa.float64()).to_numpy()


def _round_to_grid(
    exact: npt.NDArray[np.float64], scale: npt.NDArray[np.float64], out: npt.NDArray[np.float64]
) -> npt.NDArray[np.float32]:
    """Round into `out`, and return the floats that the results stand for."""
    np.multiply(exact, scale, out=out)
    np.rint(out, out=out)
    np.divide(out, scale, out=out)
    return out.astype(np.float32)


def _coarse_scales() -> npt.NDArray[np.float64]:
    """By sign and exponent bits, the largest 10**n whose inverse exceeds the gap between floats.

    NaN where arithmetic on doubles would not be exact.
    """
    scales = np.full(256, np.nan)
    scales[0] = 1.0
    for exponent in range(1, 150):
        digits = len(str(2 ** (150 - exponent))) - 1
        if digits < 12:
            scales[exponent] = 10**digits
    return np.tile(scales, 2)


_COARSE_SCALES = _coarse_scales()


def float_text(values: Array) -> Array:
    """Format floats or doubles as Java does: `100.0`, `1.0E7`, `1.0E-4`, `NaN`, `-Infinity`."""
    shortest = values.cast(pa.string())
    has_point = _call("match_substring", shortest, options=pc.MatchSubstringOptions("."))
    text = _join(shortest, _call("if_else", has_point, "", ".0"))
    size = np.abs(values.fill_null(0).to_numpy())
    is_scientific = np.isfinite(size) & (size != 0) & ((size < 1e-3) | (size >= 1e7))
    if is_scientific.any():
        mask = pa.array(is_scientific)
        text = _call("replace_with_mask", text, mask, _scientific(shortest.filter(mask)))
    if not np.isfinite(size).all():
        for ours, javas in (("nan", "NaN"), ("inf", "Infinity"), ("-inf", "-Infinity")):
            text = _call("if_else", _call("equal", shortest, ours), javas, text)
    return text


def _scientific(shortest: Array) -> Array:
    parts = pc.extract_regex(shortest, pattern=_NUMBER)
    sign, whole, fraction, exponent = parts.flatten()
    padded = _join(whole, fraction)
    digits = _call("ascii_ltrim", padded, options=pc.TrimOptions("0"))
    power = _or_zero(exponent).cast(pa.int32()).to_numpy()
    power = power + _lengths(whole) - 1 - (_lengths(padded) - _lengths(digits))
    digits = _call("ascii_rtrim", digits, options=pc.TrimOptions("0"))
    first = _call("utf8_slice_codeunits", digits, options=pc.SliceOptions(0, 1))
    rest = _call("utf8_slice_codeunits", digits, options=pc.SliceOptions(1, _MAX_DIGITS))
    return _join(sign, first, ".", _or_zero(rest), "E", pa.array(power).cast(pa.string()))


def _or_zero(digits: Array) -> Array:
    return _call("if_else", _call("equal", digits, ""), "0", digits)


def _lengths(text: Array) -> npt.NDArray[np.int32]:
    return _call("binary_length", text).to_numpy()


def _join(*parts: Array | str) -> Array:
    return _call("binary_join_element_wise", *parts, "")


def _call(function: str, *arguments: Array | str, options: Any = None) -> Array:
    result: Array = pc.call_function(function, list(arguments), options)
    return result
