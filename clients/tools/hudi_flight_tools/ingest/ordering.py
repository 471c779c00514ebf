"""Makes a batch of changes have the same effect as applying them one by one, in order.

In one upsert the later row of a key wins, which mostly suffices. Two things need more work:

- An update may leave columns unchanged, which then need the values of the key's previous row.
- If the table has ordering columns, the larger value wins instead. A delete has no such values but
  must apply all the same, and so must the row that follows it.
"""

from collections.abc import Mapping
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
from hudi_flight_tools.ingest.decoding.changes import ChangeRows, TargetLayout
from hudi_flight_tools.ingest.decoding.json_types import common_json_type, widen_json
from hudi_flight_tools.ingest.sink_table import SinkTable

_MAX_VALUES: dict[pa.DataType, object] = {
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


# Columns that an update left unchanged


def fill_unchanged(
    changes: ChangeRows, layout: TargetLayout, table: SinkTable
) -> tuple[ChangeRows, dict[int, str]]:
    """Give unchanged columns their earlier values, from this batch or else from the table.

    Returns the rows, and an error, by position, for each message whose earlier value is unknown.
    """
    if not changes.unchanged and not any(mask.any() for mask in changes.maybe_unchanged.values()):
        return changes, {}
    old_key_rows = _find_old_key_rows(changes)
    to_fill = _find_rows_to_fill(changes, old_key_rows, layout)
    if not to_fill:
        return changes, {}
    keys = _select_keys(changes, layout)
    previous = _find_previous_rows(_number_keys(keys, layout.key))[old_key_rows]

    # The first row of a key in this batch can only get its value from the table.
    needs_table = {name: mask & (previous < 0) for name, mask in to_fill.items()}
    to_read = [name for name in to_fill if name in layout.schema.names and needs_table[name].any()]
    if to_read:
        is_needed = np.any([needs_table[name] for name in to_read], axis=0)
        stored, stored_rows = _read_stored(
            keys.take(old_key_rows), is_needed, layout, to_read, table
        )

    columns = dict(changes.columns)
    errors: dict[int, str] = {}
    for name, mask in to_fill.items():
        source = _find_value_sources(previous, mask)
        is_unknown = mask & (needs_table[name] | changes.is_delete)[source]
        if name in to_read:
            columns[name] = _concat_widened(columns[name], stored[name].combine_chunks())
            is_stored = needs_table[name][source] & (stored_rows[source] >= 0)
            source = np.where(is_stored, len(changes) + stored_rows[source], source)
            is_unknown &= ~is_stored
        source_or_null: Array = pa.array(source, mask=is_unknown)
        columns[name] = columns[name].take(source_or_null)
        is_bad = is_unknown & changes.unchanged.get(name, np.False_)
        error = (
            f'it leaves the column "{name}" unchanged, but the table has no value for its key; '
            "with REPLICA IDENTITY FULL, the source sends whole rows"
        )
        errors |= dict.fromkeys(changes.positions[is_bad].tolist(), error)
    return replace(changes, columns=columns, unchanged={}, maybe_unchanged={}), errors


def _find_old_key_rows(changes: ChangeRows) -> Indices:
    """For each row, find the row that holds the key that it had before, which is mostly itself.

    An update of the primary key comes as a delete and an insert with one position in the log.
    """
    rows = np.arange(len(changes))
    if changes.lsns is None:
        return rows
    deletes = _find_last_marked(changes.lsns, changes.is_delete)
    return np.where((changes.lsns >= 0) & (deletes >= 0), deletes, rows)


def _find_rows_to_fill(
    changes: ChangeRows, old_key_rows: Indices, layout: TargetLayout
) -> dict[str, Mask]:
    """By column, find the rows that need an earlier value. A plain insert has none to keep."""
    is_update = np.ones(len(changes), bool)
    if changes.lsns is not None:
        is_update = (changes.lsns < 0) | (old_key_rows != np.arange(len(changes)))
    masks = dict(changes.unchanged)
    for name, mask in changes.maybe_unchanged.items():
        # With no schema, the type of a new column is only known now that its messages are joined.
        kind = changes.columns[name].type
        if pa.types.is_nested(kind) or kind == pa.binary() or name in layout.partition_by:
            masks[name] = masks.get(name, np.False_) | (mask & is_update)
    return {name: mask for name, mask in masks.items() if mask.any()}


def _find_value_sources(previous: Indices, is_left_out: Mask) -> Indices:
    """For each row, find the last row up to it that has a value, or else the first of its key."""
    sources = np.where(is_left_out & (previous >= 0), previous, np.arange(len(previous)))
    while not np.array_equal(further := sources[sources], sources):
        sources = further
    return sources


def _read_stored(
    keys: pa.Table, is_needed: Mask, layout: TargetLayout, columns: list[str], table: SinkTable
) -> tuple[pa.Table, Indices]:
    """Return the stored rows of the needed keys, and for each of `keys`, its row there or -1."""
    names = list(dict.fromkeys([*keys.column_names, *columns]))
    stored = table.read_keys(keys.filter(pa.array(is_needed)), layout, names)
    all_keys = {
        name: _concat_widened(stored[name].combine_chunks(), keys[name].combine_chunks())
        for name in keys.column_names
    }
    is_stored = np.arange(len(stored) + len(keys)) < len(stored)
    matches = _find_last_marked(_number_keys(pa.table(all_keys), layout.key), is_stored)
    return stored, matches[len(stored) :]


def _concat_widened(first: Array, second: Array) -> Array:
    kind = common_json_type(first.type, second.type)
    return pa.concat_arrays([widen_json(first, kind), widen_json(second, kind)])


# Deletes in a table with ordering columns


def find_commit_boundaries(changes: ChangeRows, layout: TargetLayout) -> list[int]:
    """Return the positions of the messages that must start a new commit.

    Those bring back a key that an earlier message deleted. In one commit, the delete would win.
    """
    is_delete = changes.is_delete | _is_marked_deleted(changes)
    if not (layout.upserts and layout.ordering and is_delete.any()):
        return []
    deletes = _find_last_marked(_number_keys(_select_keys(changes, layout), layout.key), is_delete)
    reinserts = np.flatnonzero((deletes >= 0) & ~is_delete)
    # For each row, the first later row that undoes a delete from there on.
    next_reinsert = np.full(len(changes) + 1, len(changes))
    np.minimum.at(next_reinsert, deletes[reinserts], reinserts)
    next_reinsert = np.minimum.accumulate(next_reinsert[::-1])[::-1]
    boundaries, row = [], 0
    while (row := int(next_reinsert[row])) < len(changes):
        boundaries.append(int(changes.positions[row]))
    return boundaries


def make_deletes_win(changes: ChangeRows, layout: TargetLayout) -> ChangeRows:
    """Give each delete the greatest possible ordering values."""
    if not changes.is_delete.any():
        return changes
    columns, stored = changes.columns, pa.struct(list(layout.schema))
    for path in layout.ordering if layout.schema else ():
        columns = _set_to_max(columns, stored, path, changes.is_delete)
    return replace(changes, columns=columns)


def _is_marked_deleted(changes: ChangeRows) -> Mask:
    """Find the rows with a true `_hoodie_is_deleted`, which compete by their own ordering value."""
    marks = changes.columns.get(IS_DELETED)
    if marks is None or marks.type != pa.bool_():
        return np.zeros(len(changes), bool)
    return to_mask(marks)


def _set_to_max(
    fields: Mapping[str, Array], stored: pa.DataType, path: str, rows: Mask
) -> Mapping[str, Array]:
    name, _, rest = path.partition(".")
    kind = dict(child_types(stored))[name]
    values = fields.get(name, nulls(len(rows), kind))
    if not rest:
        return {**fields, name: pc.if_else(pa.array(rows), _max_value(kind), values)}
    inner = _set_to_max(child_arrays(values), kind, rest, rows)
    is_null = pa.array(to_mask(values.is_null()) & ~rows)
    struct = pa.StructArray.from_arrays(list(inner.values()), list(inner), mask=is_null)
    return {**fields, name: struct}


def _max_value(kind: Any) -> "pa.Scalar[Any]":
    value = _MAX_VALUES.get(kind)
    if pa.types.is_decimal(kind):
        value = Decimal(f"{'9' * kind.precision}E-{kind.scale}")
    scalar: pa.Scalar[Any] = pa.scalar(value, kind)
    return scalar


# Rows with the same key


def _select_keys(changes: ChangeRows, layout: TargetLayout) -> pa.Table:
    return pa.table({name: changes.columns[name] for name in top_level_columns(*layout.key)})


def _number_keys(rows: pa.Table, key: tuple[str, ...]) -> Indices:
    """Give each row a number, which rows with the same key share."""
    numbers, _ = dictionary_encode(column_at(rows, key[0]))
    for name in key[1:]:
        codes, distinct = dictionary_encode(column_at(rows, name))
        _, numbers = np.unique(numbers * len(distinct) + codes, return_inverse=True)
    return numbers


def _find_previous_rows(numbers: Indices) -> Indices:
    """For each row, find the last row before it with the same number, or -1."""
    order = np.argsort(numbers, kind="stable")
    previous = np.full(len(numbers), -1)
    previous[order[1:]] = np.where(numbers[order[1:]] == numbers[order[:-1]], order[:-1], -1)
    return previous


def _find_last_marked(numbers: Indices, is_marked: Mask) -> Indices:
    """For each row, find the last marked row with the same number, up to itself, or -1."""
    order = np.argsort(numbers, kind="stable")
    last = np.maximum.accumulate(np.where(is_marked[order], np.arange(len(order)), -1))
    is_same = (last >= 0) & (numbers[order[last]] == numbers[order])
    found = np.empty_like(order)
    found[order] = np.where(is_same, order[last], -1)
    return found
