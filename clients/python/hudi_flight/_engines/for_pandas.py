"""Rows as a pandas frame in which no integer is rounded."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_LARGEST_EXACT_FLOAT = 2**53


def to_frame(rows: pa.Table, options: dict[str, Any]) -> Any:
    if any(map(_rounds_as_floats, rows.columns)):
        options = {"integer_object_nulls": True, **options}
    return rows.to_pandas(**options)


def _rounds_as_floats(values: pa.ChunkedArray[Any]) -> bool:
    """Whether, at any depth, nulls stand among integers that are too large for a float."""
    kind = values.type
    if pa.types.is_map(kind):
        kind = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        values = values.cast(kind)
    if pa.types.is_list(kind):
        return _rounds_as_floats(pc.call_function("list_flatten", [values]))
    if pa.types.is_struct(kind):
        return any(map(_rounds_as_floats, values.flatten()))
    if kind != pa.int64() or not values.null_count:
        return False
    ends = pc.min(values).as_py(), pc.max(values).as_py()
    return any(abs(end or 0) > _LARGEST_EXACT_FLOAT for end in ends)
