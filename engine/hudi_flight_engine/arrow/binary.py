"""Building and taking apart large binary arrays, with no Python per value."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hudi_flight_engine.arrow.arrays import Indices


def join_binary(parts: Sequence[Any]) -> pa.LargeBinaryArray:
    """Concatenate arrays value by value. A part that is plain bytes goes into every value."""
    columns = [
        pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part
        for part in (*parts, b"")
    ]
    return cast(pa.LargeBinaryArray, pc.binary_join_element_wise(*columns))


def concat_values(values: pa.LargeBinaryArray) -> bytes:
    """Return the bytes of all the values, end to end."""
    buffers: Any = values.buffers()
    offsets = value_offsets(values)
    return bytes(buffers[2][offsets[0] : offsets[-1]])


def value_offsets(values: pa.LargeBinaryArray) -> Indices:
    """Return where each value starts in the array's data buffer, and where the last one ends."""
    buffers: Any = values.buffers()
    return np.frombuffer(buffers[1], np.int64, len(values) + 1, 8 * values.offset)


def binary_from_lengths(data: Any, lengths: Any) -> pa.LargeBinaryArray:
    """Cut bytes into values of the given lengths, with no copy."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    buffers: Any = [None, pa.py_buffer(offsets.data), pa.py_buffer(data)]
    return cast(
        pa.LargeBinaryArray, pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)
    )


def binary_from_ranges(data: NDArray[np.uint8], starts: Indices, ends: Indices) -> "pa.Array[Any]":
    """Copy ranges of bytes into an array. They must be in ascending order and not overlap."""
    if len(starts) == 0:
        return pa.array([], pa.large_binary())
    offsets = np.column_stack([starts, ends]).ravel()
    if offsets[0] < 0 or offsets[-1] > len(data) or (np.diff(offsets) < 0).any():
        raise ValueError("a length runs past its place")
    buffers: Any = [None, pa.py_buffer(offsets.data), pa.py_buffer(data.data)]
    with_gaps = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return with_gaps.take(np.arange(0, len(offsets), 2))
