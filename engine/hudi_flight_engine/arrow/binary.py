"""Large binary arrays."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import Indices


def join_binary(parts: Sequence[Any]) -> pa.LargeBinaryArray:
    """Value by value; plain bytes go into every value."""
    columns = [
        pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part
        for part in (*parts, b"")
    ]
    return cast(pa.LargeBinaryArray, pc.binary_join_element_wise(*columns))


def concat_values(values: pa.LargeBinaryArray) -> bytes:
    buffers: Any = values.buffers()
    offsets = value_offsets(values)
    return bytes(buffers[2][offsets[0] : offsets[-1]])


def value_offsets(values: pa.LargeBinaryArray) -> Indices:
    buffers: Any = values.buffers()
    return np.frombuffer(buffers[1], np.int64, len(values) + 1, 8 * values.offset)


def binary_from_lengths(data: Any, lengths: Any) -> pa.LargeBinaryArray:
    """Bytes cut into values of the given lengths."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    buffers: Any = [None, pa.py_buffer(offsets.data), pa.py_buffer(data)]
    return cast(
        pa.LargeBinaryArray, pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)
    )


def binary_from_ranges(data: NDArray[np.uint8], starts: Indices, ends: Indices) -> "pa.Array[Any]":
    """Stretches of bytes, in ascending order and apart, as a large binary array."""
    if len(starts) == 0:
        return pa.array([], pa.large_binary())
    offsets = np.column_stack([starts, ends]).ravel()
    if offsets[0] < 0 or offsets[-1] > len(data) or (np.diff(offsets) < 0).any():
        raise ValueError("a length runs past its place")
    buffers: Any = [None, pa.py_buffer(offsets.data), pa.py_buffer(data.data)]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return with_gaps.take(np.arange(0, len(offsets), 2))
