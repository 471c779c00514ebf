"""Base64 text to bytes, and Java's big integers to decimals."""

import binascii
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Indices, group_positions, to_mask
from hudi_flight_engine.expr import decimals
from hudi_flight_engine.schema.lossless import cast_leaf
from hudi_flight_engine.schema.nested import Array, nulls
from hudi_flight_engine.schema.sql_types import type_name

BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"

_DECIMAL_BYTES = 32
_MOST_DIGITS = 76


def from_base64(text: Array) -> Array:
    if pc.match_substring_regex(text, BASE64).false_count:
        raise ValueError("it is not base64")
    offsets, characters = _parts(text.fill_null(""))
    # With zeros for the padding, all values decode as one. A pad then stands for a spare byte.
    is_pad = characters == ord("=")
    decoded = binascii.a2b_base64(np.where(is_pad, np.uint8(ord("A")), characters).tobytes())
    data = np.frombuffer(decoded, np.uint8)[~is_pad.reshape(-1, 4)[:, 1:].ravel()]
    ends = offsets // 4 * 3 - np.searchsorted(np.flatnonzero(is_pad), offsets)
    buffers = [_validity(text), pa.py_buffer(ends.astype(np.int32).data), pa.py_buffer(data.data)]
    return pa.Array.from_buffers(pa.binary(), len(text), buffers)


def to_decimal(unscaled: Array, scale: int, to: pa.DataType) -> Array:
    """From big-endian two's complement bytes, to numbers or their text. Never rounds."""
    offsets, data = _parts(unscaled)
    lengths = np.diff(offsets)
    if lengths.max(initial=0) > _DECIMAL_BYTES or abs(scale) > _MOST_DIGITS:
        raise ValueError(f"a decimal has at most {_MOST_DIGITS} digits")
    if (to_mask(unscaled.is_valid()) & (lengths == 0)).any():
        raise ValueError("a decimal cannot be empty")
    words = np.zeros((len(unscaled), _DECIMAL_BYTES), np.uint8)
    present = np.flatnonzero(lengths)
    words[present[data[offsets[present]] >= 0x80]] = 0xFF
    for place in range(lengths.max(initial=0)):
        rows = np.flatnonzero(lengths > place)
        words[rows, place] = data[offsets[rows + 1] - 1 - place]
    buffers = [_validity(unscaled), pa.py_buffer(words.data)]
    numbers = pa.Array.from_buffers(pa.decimal256(_MOST_DIGITS, scale), len(unscaled), buffers)
    numbers.validate(full=True)
    try:
        return decimals.to_text(numbers) if to == pa.string() else cast_leaf(numbers, to)
    except pa.ArrowInvalid:
        raise ValueError(f"{type_name(to)} cannot hold it exactly") from None


def to_decimal_by_row(unscaled: Array, scales: Array, to: pa.DataType) -> Array:
    """As `to_decimal`, with a scale for each value."""
    if not unscaled.is_valid().equals(scales.is_valid()):
        raise ValueError("a decimal needs both a scale and a value")
    groups = list(group_positions(np.asarray(pc.fill_null(scales, pa.scalar(0)))))
    parts = [to_decimal(unscaled.take(rows), scale, to) for scale, rows in groups]
    order = np.argsort(np.concatenate([np.empty(0, np.int64), *(rows for _, rows in groups)]))
    return pa.concat_arrays([nulls(0, to), *parts]).take(order)


def _parts(values: Array) -> tuple[Indices, Any]:
    """The offsets of strings or bytes, from 0, and what they point into."""
    buffers: list[Any] = values.buffers()
    offsets = np.frombuffer(buffers[1], np.int32)[values.offset :][: len(values) + 1]
    data = np.frombuffer(buffers[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets.astype(np.int64) - offsets[0], data


def _validity(values: Array) -> Any:
    return values.is_valid().buffers()[1] if values.null_count else None
