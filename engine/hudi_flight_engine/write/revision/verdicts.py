"""The rows of a revision: what is to be done, to which stored row, and with which values."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrays import Indices, Mask, encode, repeated, take
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.read.merger import VersionKind
from hudi_flight_engine.schema.meta import PARTITION_PATH, RECORD_KEY, SEQUENCE_NUMBER
from hudi_flight_engine.write.batch import Batch, check_ordering, conform_rows, row_kinds
from hudi_flight_engine.write.target import Target

ACTION = "the action"
"""No column of a table can have a space in its name."""
IDENTITY = (RECORD_KEY, PARTITION_PATH, SEQUENCE_NUMBER)
"""Tells a stored row from all others, even from one with the same key. Null for an insert."""


class Action(IntEnum):
    KEEP = 0
    """Changes nothing, but claims the row: no other verdict may name it."""
    DELETE = 1
    UPDATE = 2
    """Applies whatever its ordering value. The key and partition columns must be as they were."""
    MOVE = 3
    """An update of key or partition columns. The new key must be free."""
    INSERT = 4
    """As an upsert, or an append if the table has no key."""


class NamedTwiceError(InvalidRequestError):
    def __init__(self, record_key: str) -> None:
        super().__init__(f'the row with the record key "{record_key}" is named twice')
        self.record_key = record_key


@dataclass(frozen=True)
class Verdicts:
    """Those from `spelled_out`, so a move is its arrival alone."""

    batch: Batch
    actions: Indices
    seqnos: "pa.ChunkedArray[pa.StringScalar]"

    @classmethod
    def of(cls, target: Target, spelled: pa.Table) -> "Verdicts":
        rows = spelled.select([*target.schema.arrow.names, RECORD_KEY])
        actions = np.asarray(spelled[ACTION]).astype(np.int64)
        kinds = np.where(actions >= Action.UPDATE, VersionKind.ROW, VersionKind.UNORDERED_DELETE)
        codes, paths = encode(spelled[PARTITION_PATH])
        batch = Batch(
            rows,
            target.reader.versions(rows, rows[RECORD_KEY], kinds),
            [str(path) for path in paths.to_pylist()],
            codes,
            np.arange(len(actions)),
            target.config.global_keys,
        )
        return cls(batch, actions, spelled[SEQUENCE_NUMBER])

    def select_if(self, wanted: Mask) -> "Verdicts":
        seqnos = self.seqnos.filter(pa.array(wanted))
        return Verdicts(self.batch.select_if(wanted), self.actions[wanted], seqnos)

    def key_at(self, mask: Mask) -> str:
        """Of the first such row."""
        return str(self.batch.rows[RECORD_KEY][int(np.argmax(mask))])


def row_names(rows: pa.Table) -> "pa.ChunkedArray[pa.StringScalar]":
    """A text for each stored row, from its key and its sequence number."""
    join: Any = pc.binary_join_element_wise
    names: pa.ChunkedArray[pa.StringScalar] = join(
        rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " ", null_handling="replace"
    )
    return names


def spelled_out(target: Target, sent: pa.Table) -> pa.Table:
    """Checked, with the key and path that each row is to have. A move also becomes a delete."""
    actions = np.asarray(sent[ACTION])

    def those(*wanted: Action) -> pa.Table:
        return take(sent, np.flatnonzero(np.isin(actions, wanted)))

    def without_values(rows: pa.Table, action: Action) -> pa.Table:
        return _labelled(conform_rows(target, rows, ()), rows.select(IDENTITY), action)

    updates = those(Action.UPDATE)
    return pa.concat_tables(
        [
            without_values(those(Action.KEEP), Action.KEEP),
            without_values(those(Action.DELETE, Action.MOVE), Action.DELETE),
            _labelled(_checked(target, updates), updates.select(IDENTITY), Action.UPDATE),
            _placed(target, those(Action.MOVE), Action.MOVE),
            _placed(target, those(Action.INSERT), Action.INSERT),
        ]
    )


def _checked(target: Target, sent: pa.Table) -> pa.Table:
    # Only whoever gave the verdicts knows which values are new, and has checked their years.
    rows = conform_rows(target, sent, stored=sent.column_names)
    check_ordering(target, rows)
    if (row_kinds(target, sent, rows) != VersionKind.ROW).any():
        raise InvalidRequestError("a row cannot be left marked as deleted; delete it")
    return rows


def _placed(target: Target, sent: pa.Table, action: Action) -> pa.Table:
    rows = _checked(target, sent)
    if not rows.num_rows:
        return _labelled(rows, sent.select(IDENTITY), action)
    batch = Batch.of(target, rows, VersionKind.ROW)
    paths = pa.array(batch.paths, pa.string()).take(batch.path_codes)
    identity = [batch.rows[RECORD_KEY], paths, pa.nulls(len(rows), pa.string())]
    return _labelled(rows, pa.table(identity, names=list(IDENTITY)), action)


def _labelled(rows: pa.Table, identity: pa.Table, action: Action) -> pa.Table:
    for name in IDENTITY:
        rows = rows.append_column(name, identity[name])
    return rows.append_column(ACTION, repeated(int(action), len(rows)))
