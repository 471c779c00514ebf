"""Makes the messages of one key apply in their order.

In one upsert the later row wins, unless the table has ordering columns. A delete has no values for
those, and must apply all the same; and so must the row that follows it.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    column_at,
    dictionary_encode,
    to_mask,
    top_level_columns,
)
from hudi_flight_engine.schema.meta import IS_DELETED
from hudi_flight_engine.schema.nested import Array, child_arrays, child_types, nulls
from hudi_flight_tools.ingest.decoding.changes import Changes
from hudi_flight_tools.ingest.decoding.formats import Layout

_GREATEST: dict[pa.DataType, object] = {
    pa.bool_(): True,
    pa.int32(): 2**31 - 1,
    pa.int64(): 2**63 - 1,
    pa.float32(): float("inf"),
    pa.float64(): float("inf"),
    pa.string(): "\U0010ffff",
    pa.date32(): date.max,
    pa.timestamp("us"): datetime.max,
    pa.timestamp("us", "UTC"): datetime.max.replace(tzinfo=UTC),
}


def key_numbers(rows: pa.Table, key: tuple[str, ...]) -> Indices:
    """A number for each row, shared by those with the same key."""
    numbers, _ = dictionary_encode(column_at(rows, key[0]))
    for name in key[1:]:
        codes, distinct = dictionary_encode(column_at(rows, name))
        _, numbers = np.unique(numbers * len(distinct) + codes, return_inverse=True)
    return numbers


def latest_earlier(numbers: Indices, counts: Mask) -> Indices:
    """For each row, the last one of its number up to itself that `counts`, or -1."""
    order = np.argsort(numbers, kind="stable")
    latest = np.maximum.accumulate(np.where(counts[order], np.arange(len(order)), -1))
    is_same = (latest >= 0) & (numbers[order[latest]] == numbers[order])
    found = np.empty_like(order)
    found[order] = np.where(is_same, order[latest], -1)
    return found


def returns(changes: Changes, layout: Layout) -> list[int]:
    """The messages that must start a commit, since they bring back a key that it would delete."""
    is_delete = changes.is_delete | _is_marked(changes)
    if not (layout.upserts and layout.ordering and is_delete.any()):
        return []
    keys = pa.table({name: changes.columns[name] for name in top_level_columns(*layout.key)})
    deletes = latest_earlier(key_numbers(keys, layout.key), is_delete)
    rows = np.flatnonzero((deletes >= 0) & ~is_delete)
    # For each row, the first later one that undoes a delete from there on.
    first_undo = np.full(len(changes) + 1, len(changes))
    np.minimum.at(first_undo, deletes[rows], rows)
    first_undo = np.minimum.accumulate(first_undo[::-1])[::-1]
    cuts, row = [], 0
    while (row := int(first_undo[row])) < len(changes):
        cuts.append(int(changes.places[row]))
    return cuts


def with_winning_deletes(changes: Changes, layout: Layout) -> Changes:
    if not changes.is_delete.any():
        return changes
    columns, stored = changes.columns, pa.struct(list(layout.schema))
    for path in layout.ordering if layout.schema else ():
        columns = _with_greatest(columns, stored, path, changes.is_delete)
    return replace(changes, columns=columns)


def _is_marked(changes: Changes) -> Mask:
    """Rows that delete their key if their own ordering value wins."""
    marks = changes.columns.get(IS_DELETED)
    if marks is None or marks.type != pa.bool_():
        return np.zeros(len(changes), bool)
    return to_mask(marks)


def _with_greatest(
    fields: Mapping[str, Array], stored: pa.DataType, path: str, rows: Mask
) -> Mapping[str, Array]:
    name, _, rest = path.partition(".")
    kind = dict(child_types(stored))[name]
    values = fields.get(name, nulls(len(rows), kind))
    if not rest:
        return {**fields, name: pc.if_else(pa.array(rows), _greatest(kind), values)}
    inner = _with_greatest(child_arrays(values), kind, rest, rows)
    is_null = pa.array(to_mask(values.is_null()) & ~rows)
    struct = pa.StructArray.from_arrays(list(inner.values()), list(inner), mask=is_null)
    return {**fields, name: struct}


def _greatest(kind: Any) -> "pa.Scalar[Any]":
    value = _GREATEST.get(kind)
    if pa.types.is_decimal(kind):
        value = Decimal(f"{'9' * kind.precision}E-{kind.scale}")
    scalar: pa.Scalar[Any] = pa.scalar(value, kind)
    return scalar
