"""Rows of any types as bytes that are equal exactly when the rows are."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.schema.columns import Kind
from hudi_flight_engine.schema.nested import child_arrays, decoded, is_bytes, kind_of

_BYTES = pa.large_binary()


def spelled(rows: pa.Table) -> "pa.ChunkedArray[Any]":
    return pa.chunked_array([_joined(batch.columns) for batch in rows.to_batches()], _BYTES)


def _joined(columns: Any) -> Any:
    parts: Any = [*map(_delimited, columns), pa.scalar(b"", _BYTES)]
    return pc.binary_join_element_wise(*parts)


def _delimited(values: Any) -> Any:
    """Each value after its length, so that no two run into each other. A null has no length."""
    content = _content(decoded(values))
    length = pc.binary_length(content).cast(pa.string()).cast(_BYTES)
    parts: Any = length, content, pa.scalar(b":", _BYTES)
    absent: Any = pa.scalar(b"-", _BYTES)
    return pc.if_else(values.is_valid(), pc.binary_join_element_wise(*parts), absent)


def _content(values: Any) -> Any:
    kind = kind_of(values.type)
    if kind is Kind.LEAF:
        if pa.types.is_timestamp(values.type):
            values = values.cast(pa.int64())
        return (values if is_bytes(values.type) else values.cast(pa.large_string())).cast(_BYTES)
    items = _joined(child_arrays(values).values())
    if kind is Kind.STRUCT:
        return items
    lengths = np.diff(values.offsets.to_numpy()) * np.asarray(values.is_valid())
    offsets: Any = pa.array(np.r_[0, np.cumsum(lengths)])
    lists: Any = pa.LargeListArray.from_arrays(offsets, items)
    nothing: Any = pa.scalar(b"", _BYTES)
    return pc.binary_join(lists, nothing)
