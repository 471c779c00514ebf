"""Key and partition columns by name, where a dot reaches into a struct."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Column: TypeAlias = "pa.ChunkedArray[Any]"
Values: TypeAlias = "pa.Array[Any]"
Codes: TypeAlias = npt.NDArray[np.int32]
_Arrow = TypeVar("_Arrow", Column, Values)


def distinct(column: Column) -> tuple[Values, Codes]:
    """The distinct values, null included, and each row's index into them."""
    if len(column) == 0:
        return pa.array([], column.type), np.empty(0, np.int32)
    # The chunks of the result share one dictionary.
    chunks: list[Any] = pc.dictionary_encode(column, null_encoding="encode").chunks
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


def replaced(values: _Arrow, mask: Any, replacement: str | None) -> _Arrow:
    """Strings, with another in place of those under the mask."""
    result: _Arrow = pc.if_else(mask, pa.scalar(replacement, pa.string()), values)
    return result


def bytes_of(values: Values) -> tuple[memoryview, Codes]:
    """The bytes of a string or binary array, and where in them each value starts and ends."""
    _, offset_buffer, data = values.buffers()
    if offset_buffer is None or data is None or len(values) == 0:
        return memoryview(b""), np.zeros(len(values) + 1, np.int32)
    offsets = np.frombuffer(memoryview(offset_buffer), np.int32, len(values) + 1, values.offset * 4)
    return memoryview(data)[offsets[0] : offsets[-1]], offsets - offsets[0]
