"""Applies the changes of one key in order."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import (
    IS_DELETED,
    Array,
    Indices,
    Mask,
    child_arrays,
    child_types,
    column_at,
    dictionary_encode,
    nulls,
    to_mask,
    top_level_columns,
)
from hudi_flight_tools.ingest.decoding.changes import Changes, common_type, widened
from hudi_flight_tools.ingest.decoding.messages import TargetLayout

# TODO fold into a docstring (ingest.sequencing):
# Makes the messages of one key apply in their order.
#
# In one upsert the later row wins, unless the table has ordering columns. A delete has no values for
# those, and must apply all the same; and so must the row that follows it.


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


def returns(changes: Changes, layout: TargetLayout) -> list[int]:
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


def with_winning_deletes(changes: Changes, layout: TargetLayout) -> Changes:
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


Stored = Callable[[pa.Table, TargetLayout, list[str]], Iterable[pa.Table]]
"""Reads these columns of at least the rows that have these keys."""


def fill_unchanged(
    changes: Changes, layout: TargetLayout, stored: Stored
) -> tuple[Changes, dict[int, str]]:
    """The rows, and by message, the reason against those that could not be completed."""
    if not changes.unchanged and not any(mask.any() for mask in changes.unsent.values()):
        return changes, {}
    owners = _owners(changes)
    wanted = _left_out(changes, owners, layout)
    if not wanted:
        return changes, {}
    keys = pa.table({name: changes.columns[name] for name in top_level_columns(*layout.key)})
    previous = _previous_rows(key_numbers(keys, layout.key))[owners]
    sources = {name: _sources(previous, mask) for name, mask in wanted.items()}
    firsts = {name: mask & (previous < 0) for name, mask in wanted.items()}
    asked = [name for name in wanted if name in layout.schema.names and firsts[name].any()]
    lacking = np.any([firsts[name] for name in asked], axis=0)
    old = _look_up(keys.take(owners), lacking, layout, asked, stored) if asked else None

    columns = dict(changes.columns)
    reasons: dict[int, str] = {}
    for name, source in sources.items():
        is_lost = wanted[name] & (firsts[name] | changes.is_delete)[source]
        if old and name in asked:
            values, old_rows = old
            columns[name] = _concatenated(columns[name], values[name].combine_chunks())
            is_stored = firsts[name][source] & (old_rows[source] >= 0)
            source = np.where(is_stored, len(changes) + old_rows[source], source)
            is_lost &= ~is_stored
        found: Array = pa.array(source, mask=is_lost)
        columns[name] = columns[name].take(found)
        is_lost &= changes.unchanged.get(name, np.False_)
        reason = (
            f'it leaves the column "{name}" unchanged, but the table has no value for its key; '
            "with REPLICA IDENTITY FULL, the source sends whole rows"
        )
        reasons |= dict.fromkeys(changes.places[is_lost].tolist(), reason)
    return replace(changes, columns=columns, unchanged={}, unsent={}), reasons


def _owners(changes: Changes) -> Indices:
    """For each row, the one that has the key that it had before: mostly itself.

    An update of the primary key comes as a delete and an insert with one place in the log.
    """
    rows = np.arange(len(changes))
    if changes.lsns is None:
        return rows
    deletes = latest_earlier(changes.lsns, changes.is_delete)
    return np.where((changes.lsns >= 0) & (deletes >= 0), deletes, rows)


def _left_out(changes: Changes, owners: Indices, layout: TargetLayout) -> dict[str, Mask]:
    """By column, the rows to fill. A plain insert has no earlier value to keep."""
    is_update = np.ones(len(changes), bool)
    if changes.lsns is not None:
        is_update = (changes.lsns < 0) | (owners != np.arange(len(changes)))
    masks = dict(changes.unchanged)
    for name, mask in changes.unsent.items():
        if _may_be_unsent(name, changes.columns[name].type, layout):
            masks[name] = masks.get(name, np.False_) | (mask & is_update)
    return {name: mask for name, mask in masks.items() if mask.any()}


def _previous_rows(numbers: Indices) -> Indices:
    """For each row, the last one before it with the same number, or -1."""
    order = np.argsort(numbers, kind="stable")
    previous = np.full(len(numbers), -1)
    previous[order[1:]] = np.where(numbers[order[1:]] == numbers[order[:-1]], order[:-1], -1)
    return previous


def _sources(previous: Indices, is_left_out: Mask) -> Indices:
    """For each row, the last one up to itself that has a value, or else the first of its key."""
    sources = np.where(is_left_out & (previous >= 0), previous, np.arange(len(previous)))
    while not np.array_equal(further := sources[sources], sources):
        sources = further
    return sources


def _may_be_unsent(name: str, kind: pa.DataType, layout: TargetLayout) -> bool:
    """With no schema, the type of a new column is only known once its messages are joined."""
    return pa.types.is_nested(kind) or kind == pa.binary() or name in layout.partition_by


def _look_up(
    keys: pa.Table, lacking: np.ndarray, layout: TargetLayout, columns: list[str], stored: Stored
) -> tuple[pa.Table, Indices]:
    """Some stored rows, and for each of `keys`, which of them it is, or -1."""
    names = list(dict.fromkeys([*keys.column_names, *columns]))
    old = pa.concat_tables(stored(keys.filter(pa.array(lacking)), layout, names))
    both = {
        name: _concatenated(old[name].combine_chunks(), keys[name].combine_chunks())
        for name in keys.column_names
    }
    is_old = np.arange(len(old) + len(keys)) < len(old)
    return old, latest_earlier(key_numbers(pa.table(both), layout.key), is_old)[len(old) :]


def _concatenated(first: Array, second: Array) -> Array:
    kind = common_type(first.type, second.type)
    return pa.concat_arrays([widened(first, kind), widened(second, kind)])
