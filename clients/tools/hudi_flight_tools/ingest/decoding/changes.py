"""The result of decoding a stream's messages: rows to write, keys to delete, and bad messages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import Array, Indices, Mask, child_arrays, child_types, to_mask
from hudi_flight_tools.ingest.decoding.json_types import common_json_type, drop_untyped, widen_json


@dataclass(frozen=True)
class TargetLayout:
    """What decoding needs to know about the target table, which may not exist yet."""

    schema: pa.Schema
    key: tuple[str, ...]
    ordering: tuple[str, ...]
    upserts: bool
    """The rows are upserted, as opposed to appended."""
    partition_by: tuple[str, ...] = ()
    global_keys: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    """By its dotted path, the label of each column that was made for a name like `first name`."""


@dataclass(frozen=True)
class ChangeRows:
    """Decoded messages as columns, with one row for each message. A delete has only its key."""

    columns: Mapping[str, Array]
    positions: Indices
    """The position of each row's message in its batch."""
    is_delete: Mask
    unchanged: Mapping[str, Mask] = field(default_factory=dict)
    """By column, the rows that keep the value that their key had before. There must be one."""
    maybe_unchanged: Mapping[str, Mask] = field(default_factory=dict)
    """By column, the rows that keep that value if there is one, and otherwise have a null."""
    lsns: Indices | None = None
    """Where each insert and delete is in PostgreSQL's log. It is -1 for other rows."""

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def type(self) -> pa.DataType:
        return pa.struct({name: column.type for name, column in self.columns.items()})

    def take(self, rows: Indices) -> ChangeRows:
        if len(rows) == len(self) and (rows[1:] > rows[:-1]).all():
            return self
        return ChangeRows(
            {name: column.take(rows) for name, column in self.columns.items()},
            self.positions[rows],
            self.is_delete[rows],
            {name: mask[rows] for name, mask in self.unchanged.items()},
            {name: mask[rows] for name, mask in self.maybe_unchanged.items()},
            None if self.lsns is None else self.lsns[rows],
        )


@dataclass(frozen=True)
class DecodedMessages:
    """The first `count` messages of a batch. Each has either a row or an error."""

    count: int
    changes: ChangeRows
    errors: dict[int, str]
    """Why each bad message cannot be stored, by its position."""

    @classmethod
    def from_error(cls, error: str) -> DecodedMessages:
        """Describe a single bad message."""
        return cls(1, ChangeRows({}, np.empty(0, np.int64), np.empty(0, bool)), {0: error})

    def reject(self, errors: Mapping[int, str]) -> DecodedMessages:
        """Mark more messages as bad, and drop their rows."""
        rows = np.flatnonzero(~np.isin(self.changes.positions, list(errors)))
        return DecodedMessages(self.count, self.changes.take(rows), self.errors | dict(errors))

    def slice(self, start: int, end: int) -> DecodedMessages:
        """Return the messages from `start` up to `end`, with positions that count from 0 again."""
        first, last = np.searchsorted(self.changes.positions, (start, end))
        changes = self.changes.take(np.arange(first, last))
        changes = replace(changes, positions=changes.positions - start)
        errors = {at - start: error for at, error in self.errors.items() if start <= at < end}
        return DecodedMessages(end - start, changes, errors)


def concat_changes(parts: Sequence[ChangeRows]) -> ChangeRows:
    """Join rows that were decoded apart, in the order of their messages and with common types."""
    if len(parts) == 1:
        return parts[0]
    no_columns: pa.DataType = pa.struct([])
    kind = reduce(common_json_type, (part.type for part in parts), no_columns)
    columns = {
        name: pa.concat_arrays(
            [widen_json(part.columns.get(name, pa.nulls(len(part))), to) for part in parts]
        )
        for name, to in child_types(kind)
    }
    lsns = [np.full(len(part), -1) if part.lsns is None else part.lsns for part in parts]
    joined = ChangeRows(
        columns,
        positions=np.concatenate([np.empty(0, np.int64), *(part.positions for part in parts)]),
        is_delete=np.concatenate([np.empty(0, bool), *(part.is_delete for part in parts)]),
        unchanged=_concat_masks([(part.unchanged, len(part)) for part in parts]),
        maybe_unchanged=_concat_masks([(part.maybe_unchanged, len(part)) for part in parts]),
        lsns=np.concatenate([np.empty(0, np.int64), *lsns]),
    )
    return joined.take(np.argsort(joined.positions, kind="stable"))


def _concat_masks(parts: Sequence[tuple[Mapping[str, Mask], int]]) -> dict[str, Mask]:
    return {
        name: np.concatenate([masks.get(name, np.zeros(count, bool)) for masks, count in parts])
        for name in {name for masks, _ in parts for name in masks}
    }


def find_untyped_messages(changes: ChangeRows) -> dict[int, str]:
    """Return an error, by position, for each message with an `[]` or `{}` of unknown type.

    Such a value could only be stored as a null, which would change it.
    """
    errors: dict[int, str] = {}
    for name, column in changes.columns.items():
        for path, rows in _find_untyped_rows(column, name):
            error = (
                f'the new column "{path}" is empty, so its type is unknown; '
                "add it to the table, or make the table with it"
            )
            errors |= dict.fromkeys(changes.positions[rows].tolist(), error)
    return errors


def _find_untyped_rows(values: Array, path: str) -> Iterator[tuple[str, Indices]]:
    typed = drop_untyped(values.type)
    if typed is None:
        yield path, np.flatnonzero(to_mask(values.is_valid()))
    elif typed == values.type:
        return
    elif isinstance(values, pa.ListArray):
        parents = np.asarray(pc.list_parent_indices(values))
        for inner_path, items in _find_untyped_rows(values.flatten(), path):
            yield inner_path, parents[items]
    else:
        for name, child in child_arrays(values).items():
            yield from _find_untyped_rows(child, f"{path}.{name}")
