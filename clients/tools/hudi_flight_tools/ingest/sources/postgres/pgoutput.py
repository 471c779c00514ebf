"""Decodes the messages of `pgoutput`, version 1, a column at a time.

Each message begins with the replication protocol's header. A row's values follow one another, each
after its length, so one step of numpy finds the next value in all the rows of a table at once.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.spi import Array, Indices, Mask

BEGIN, COMMIT, RELATION, INSERT, UPDATE, DELETE, TRUNCATE, KEEPALIVE = b"BCRIUDTk"

_BODY = 26
"""Where a message's fields begin: after the header of 25 bytes, and its own kind."""
_NEW_ROW = ord("N")
_TEXT, _UNCHANGED = b"tu"


@dataclass(frozen=True)
class Relation:
    """The columns that the rows of a table have, from this message on."""

    oid: int
    names: tuple[str, ...]
    identity: frozenset[str] | None
    """The columns that an update or a delete names its row by. None means all."""


class Tuples(NamedTuple):
    """Rows of one table, as columns of text."""

    values: list[Array]
    unchanged: list[Mask]
    """For each column, where an update left out a large value because that did not change."""
    ends: Indices


class RowChanges(NamedTuple):
    """Inserts, updates and deletes of one table, in order."""

    kinds: Indices
    values: list[Array]
    """The new row, or for a delete what is known of the old one."""
    unchanged: list[Mask]
    has_old: Mask
    """Marks the updates that give their old row: all with `FULL`, or else those of the key."""
    old_values: list[Array]
    """These have a row for each such update."""

    @classmethod
    def empty(cls, num_columns: int) -> RowChanges:
        text: list[Array] = [pa.array([], pa.string())] * num_columns
        mask = np.zeros(0, np.bool_)
        return cls(np.zeros(0, np.int64), text, [mask] * num_columns, mask, text)


class Messages:
    """Consecutive messages of the stream, in one buffer."""

    def __init__(self, messages: Any) -> None:
        """Wrap an array of large binary values, which must not be empty."""
        self.array = messages
        _, offsets, self._buffer = messages.buffers()
        self._starts = np.frombuffer(offsets, np.int64)[messages.offset :][: len(messages)]
        self._data = np.frombuffer(self._buffer, np.uint8)
        first = self._data[self._starts]
        own = self._data.take(self._starts + _BODY - 1, mode="clip")
        self.kinds = np.where(first == KEEPALIVE, first, own)

    def __len__(self) -> int:
        return len(self._starts)

    def find(self, kind: int) -> Indices:
        return np.flatnonzero(self.kinds == kind)

    def position_after(self, index: int) -> int:
        """Return how far the log has been sent, at a commit or a keepalive."""
        field = 1 if self.kinds[index] == KEEPALIVE else _BODY + 9
        return int(self._read(">i8", self._starts[index] + field))

    def commit_positions(self, begins: Indices) -> Indices:
        """Return where the commit records of these transactions begin."""
        return self._read(">i8", self._starts[begins] + _BODY)

    def commit_time(self, index: int) -> float:
        """Return the time of a commit, in seconds since 1970."""
        return int(self._read(">i8", self._starts[index] + _BODY + 17)) / 1e6 + 946_684_800

    def transaction_ids(self, begins: Indices) -> Indices:
        return self._read(">u4", self._starts[begins] + _BODY + 16)

    def table_oids(self, changes: Indices) -> Indices:
        return self._read(">u4", self._starts[changes] + _BODY)

    def read_relation(self, index: int) -> Relation:
        body = self.array[index].as_py()[_BODY:]
        _schema, _name, rest = body[4:].split(b"\0", 2)
        identity, count = struct.unpack_from(">cH", rest)
        names, identifying, at = [], set(), 3
        for _ in range(count):
            end = rest.index(b"\0", at + 1)
            names.append(rest[at + 1 : end].decode())
            if rest[at] & 1:
                identifying.add(names[-1])
            at = end + 9  # past the type and its modifier
        oid = int.from_bytes(body[:4])
        return Relation(oid, tuple(names), None if identity == b"f" else frozenset(identifying))

    def read_truncated(self, index: int) -> set[int]:
        """Return the OIDs of the tables that a truncate empties."""
        return set(np.frombuffer(self.array[index].as_py(), ">u4", offset=_BODY + 5).tolist())

    def read_changes(self, changes: Indices, relation: Relation) -> RowChanges:
        """Decode inserts, updates and deletes that all have the relation's columns."""
        starts, count = self._starts[changes] + _BODY + 4, len(relation.names)
        kinds = self.kinds[changes]
        has_old = (kinds == UPDATE) & (self._data[starts] != _NEW_ROW)
        if not has_old.any():
            new = self._read_tuples(starts, count)
            return RowChanges(
                kinds, new.values, new.unchanged, has_old, [a[:0] for a in new.values]
            )
        old = self._read_tuples(starts[has_old], count)
        starts[has_old] = old.ends
        new = self._read_tuples(starts, count)
        old_rows = pa.array(np.cumsum(has_old) - 1, mask=~has_old)
        for number, name in enumerate(relation.names):
            is_in_old = relation.identity is None or name in relation.identity
            if is_in_old and (fills := new.unchanged[number] & has_old).any():
                earlier = old.values[number].take(old_rows)
                new.values[number] = pc.if_else(pa.array(fills), earlier, new.values[number])
                new.unchanged[number] &= ~fills
        return RowChanges(kinds, new.values, new.unchanged, has_old, old.values)

    def _read_tuples(self, starts: Indices, num_columns: int) -> Tuples:
        at, values, unchanged = starts + 3, [], []  # past the tuple's kind and its count of values
        bounds = np.empty(2 * len(starts), np.int32)  # PostgreSQL sends no message above 1 GB
        evens = np.arange(0, len(bounds), 2)
        all_evens: Any = pa.array(evens)
        lengths = self._view(">i4")
        for _ in range(num_columns):
            kinds = self._data[at]
            is_text = kinds == _TEXT
            if is_text.all():
                begins, chosen = at + 5, all_evens
                at = begins + lengths[at + 1]
            else:
                begins, chosen = at + 1 + 4 * is_text, pa.array(evens, mask=~is_text)
                at = begins + lengths[np.where(is_text, at + 1, 0)] * is_text
            # The values and the gaps between them make one array, of which every other is taken.
            bounds[0::2], bounds[1::2] = begins, at
            buffers = [None, pa.py_buffer(bounds.data), self._buffer]
            spans: Any = pa.Array.from_buffers(pa.string(), len(bounds) - 1, buffers)
            values.append(pc.take(spans, chosen, boundscheck=False))
            unchanged.append(kinds == _UNCHANGED)
        return Tuples(values, unchanged, at)

    def _read(self, kind: str, places: Any) -> Indices:
        numbers: Indices = self._view(kind)[places].astype(np.int64)
        return numbers

    def _view(self, kind: str) -> Any:
        """View the buffer as numbers, one of which begins at every byte."""
        count = len(self._data) - np.dtype(kind).itemsize + 1
        return np.ndarray((count,), kind, self._data, strides=(1,))
