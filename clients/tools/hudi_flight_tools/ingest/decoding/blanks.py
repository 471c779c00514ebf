"""Columns and fields that have shown only `null`, `[]` or `{}`, and so have no type yet."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import Indices, to_mask
from hudi_flight_engine.schema.nested import Array, child_arrays, child_types
from hudi_flight_tools.ingest.decoding.changes import Changes


def without_blanks(kind: pa.DataType) -> pa.DataType | None:
    if isinstance(kind, pa.StructType):
        fields = {name: without_blanks(child) for name, child in child_types(kind)}
        known = {name: child for name, child in fields.items() if child is not None}
        return pa.struct(known.items()) if known else None
    if isinstance(kind, pa.ListType):
        item = without_blanks(kind.value_type)
        return None if item is None else pa.list_(item)
    return None if pa.types.is_null(kind) else kind


def untyped(changes: Changes) -> dict[int, str]:
    """By message, the reason against those whose `[]` or `{}` could only be stored as null."""
    reasons: dict[int, str] = {}
    for name, column in changes.columns.items():
        for path, rows in _blank_rows(column, name):
            reason = (
                f'the new column "{path}" is empty, so its type is unknown; '
                "add it to the table, or make the table with it"
            )
            reasons |= dict.fromkeys(changes.places[rows].tolist(), reason)
    return reasons


def _blank_rows(values: Array, path: str) -> Iterator[tuple[str, Indices]]:
    known = without_blanks(values.type)
    if known is None:
        yield path, np.flatnonzero(to_mask(values.is_valid()))
    elif known == values.type:
        return
    elif isinstance(values, pa.ListArray):
        owners = np.asarray(pc.list_parent_indices(values))
        for inner, items in _blank_rows(values.flatten(), path):
            yield inner, owners[items]
    else:
        for name, field in child_arrays(values).items():
            yield from _blank_rows(field, f"{path}.{name}")
