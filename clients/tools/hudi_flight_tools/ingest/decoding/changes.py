"""Decoded rows, and joining those that were decoded apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    Array,
    Indices,
    Mask,
    child_arrays,
    child_types,
    nulls,
    reassemble,
    to_mask,
)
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
