"""Decoded rows, and joining those that were decoded apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask
from hudi_flight_engine.schema.nested import Array, child_arrays, child_types, nulls, reassemble
from hudi_flight_tools.ingest.errors import BadMessageError

_WIDENING: tuple[pa.DataType, ...] = (pa.int32(), pa.int64(), pa.float64())


@dataclass(frozen=True)
class Changes:
    """One row for each message. That of a delete has only its key."""

    columns: Mapping[str, Array]
    places: Indices
    """Of each row's message."""
    is_delete: Mask
    unchanged: Mapping[str, Mask] = field(default_factory=dict)
    """By column, the rows that keep the value that their key had before."""
    unsent: Mapping[str, Mask] = field(default_factory=dict)
    """By column, the rows that keep that value if there is one, and else have a null."""
    lsns: Indices | None = None
    """Where in PostgreSQL's log each insert and delete is. It is -1 for other rows."""

    def __len__(self) -> int:
        return len(self.places)

    @property
    def type(self) -> pa.DataType:
        return pa.struct({name: column.type for name, column in self.columns.items()})

    def take(self, rows: Indices) -> "Changes":
        if len(rows) == len(self) and (rows[1:] > rows[:-1]).all():
            return self
        return Changes(
            {name: column.take(rows) for name, column in self.columns.items()},
            self.places[rows],
            self.is_delete[rows],
            {name: mask[rows] for name, mask in self.unchanged.items()},
            {name: mask[rows] for name, mask in self.unsent.items()},
            None if self.lsns is None else self.lsns[rows],
        )


def joined(parts: Sequence[Changes]) -> Changes:
    """In the order of their messages."""
    if len(parts) == 1:
        return parts[0]
    nothing: pa.DataType = pa.struct([])
    kind = reduce(common_type, (part.type for part in parts), nothing)
    columns = {
        name: pa.concat_arrays(
            [widened(part.columns.get(name, pa.nulls(len(part))), to) for part in parts]
        )
        for name, to in child_types(kind)
    }
    unchanged = _joined_masks([(part.unchanged, len(part)) for part in parts])
    unsent = _joined_masks([(part.unsent, len(part)) for part in parts])
    places = np.concatenate([np.empty(0, np.int64), *(part.places for part in parts)])
    is_delete = np.concatenate([np.empty(0, bool), *(part.is_delete for part in parts)])
    each = [np.full(len(part), -1) if part.lsns is None else part.lsns for part in parts]
    lsns = np.concatenate([np.empty(0, np.int64), *each])
    order = np.argsort(places, kind="stable")
    return Changes(columns, places, is_delete, unchanged, unsent, lsns).take(order)


def _joined_masks(parts: Sequence[tuple[Mapping[str, Mask], int]]) -> dict[str, Mask]:
    return {
        name: np.concatenate([masks.get(name, np.zeros(count, bool)) for masks, count in parts])
        for name in {name for masks, _ in parts for name in masks}
    }


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        fields = dict(child_types(one))
        for name, kind in child_types(other):
            fields[name] = common_type(fields.get(name, kind), kind)
        return pa.struct(fields.items())
    if isinstance(one, pa.ListType) and isinstance(other, pa.ListType):
        return pa.list_(common_type(one.value_type, other.value_type))
    if one in _WIDENING and other in _WIDENING:
        return max(one, other, key=_WIDENING.index)
    raise BadMessageError(f"a column is both {one} and {other}")


def widened(values: Array, to: pa.DataType) -> Array:
    """To a type from `common_type`, or from `without_blanks`."""
    if values.type == to:
        return values
    if values.null_count == len(values):
        return nulls(len(values), to)
    if isinstance(to, pa.StructType | pa.ListType):
        parts, absent = child_arrays(values), pa.nulls(len(values))
        children = [widened(parts.get(name, absent), kind) for name, kind in child_types(to)]
        return reassemble(values, children, to)
    try:
        return values.cast(to)
    except pa.ArrowInvalid as error:
        raise BadMessageError(f"a column has both fractions and large integers: {error}") from None
