"""Gives the columns that an update left out the values that their key had before."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from hudi_flight_engine.arrow.arrays import Indices, Mask, top_level_columns
from hudi_flight_engine.schema.nested import Array
from hudi_flight_tools.ingest.decoding.changes import Changes, common_type, widened
from hudi_flight_tools.ingest.decoding.formats import Layout
from hudi_flight_tools.ingest.sequencing import key_numbers, latest_earlier

Stored = Callable[[pa.Table, Layout, list[str]], Iterable[pa.Table]]
"""Reads these columns of at least the rows that have these keys."""


def fill_unchanged(
    changes: Changes, layout: Layout, stored: Stored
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


def _left_out(changes: Changes, owners: Indices, layout: Layout) -> dict[str, Mask]:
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


def _may_be_unsent(name: str, kind: pa.DataType, layout: Layout) -> bool:
    """With no schema, the type of a new column is only known once its messages are joined."""
    return pa.types.is_nested(kind) or kind == pa.binary() or name in layout.partition_by


def _look_up(
    keys: pa.Table, lacking: np.ndarray, layout: Layout, columns: list[str], stored: Stored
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
