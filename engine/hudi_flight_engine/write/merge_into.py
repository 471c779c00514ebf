"""Applying row actions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    Mask,
    dictionary_encode,
    filter_rows,
    group_positions,
    positions_in,
    repeat_value,
    take,
    to_mask,
)
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.index.lookup import KeyLocations
from hudi_flight_engine.read.file_group_reader import check_mergeable, open_slice
from hudi_flight_engine.read.merger import KEY, VersionKind
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spill import RowPicker
from hudi_flight_engine.runtime.spool import RowData, read_in_steps
from hudi_flight_engine.schema.columns import PARTITION_PATH, RECORD_KEY, SEQUENCE_NUMBER
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.write.batch import (
    KeyedBatch,
    check_ordering,
    conform_rows,
    refuse_collisions,
    row_kinds,
)
from hudi_flight_engine.write.handles import outdated_by_key
from hudi_flight_engine.write.partitioner import place
from hudi_flight_engine.write.plan import FileGroupEdit, WritePlan, combine_plans
from hudi_flight_engine.write.target import WriteTarget
from hudi_flight_engine.write.upsert import plan_insert, plan_merge

ACTION = "the action"
"""No column of a table can have a space in its name."""
IDENTITY = (RECORD_KEY, PARTITION_PATH, SEQUENCE_NUMBER)
"""Tells a stored row from all others, even from one with the same key. Null for an insert."""


class RowAction(IntEnum):
    KEEP = 0
    """Changes nothing, but claims the row: no other verdict may name it."""
    DELETE = 1
    UPDATE = 2
    """Applies whatever its ordering value. The key and partition columns must be as they were."""
    MOVE = 3
    """An update of key or partition columns. The new key must be free."""
    INSERT = 4
    """As an upsert, or an append if the table has no key."""


class CardinalityViolationError(InvalidRequestError):
    def __init__(self, record_key: str) -> None:
        super().__init__(f'the row with the record key "{record_key}" is named twice')
        self.record_key = record_key


@dataclass(frozen=True)
class RowActions:
    """Those from `spelled_out`, so a move is its arrival alone."""

    batch: KeyedBatch
    actions: Indices
    seqnos: "pa.ChunkedArray[pa.StringScalar]"

    @classmethod
    def of(cls, target: WriteTarget, spelled: pa.Table) -> "RowActions":
        rows = spelled.select([*target.schema.arrow.names, RECORD_KEY])
        actions = np.asarray(spelled[ACTION]).astype(np.int64)
        kinds = np.where(actions >= RowAction.UPDATE, VersionKind.ROW, VersionKind.UNORDERED_DELETE)
        codes, paths = dictionary_encode(spelled[PARTITION_PATH])
        batch = KeyedBatch(
            rows,
            target.reader.build_versions(rows, rows[RECORD_KEY], kinds),
            [str(path) for path in paths.to_pylist()],
            codes,
            np.arange(len(actions)),
            target.config.global_keys,
        )
        return cls(batch, actions, spelled[SEQUENCE_NUMBER])

    def select_if(self, wanted: Mask) -> "RowActions":
        seqnos = self.seqnos.filter(pa.array(wanted))
        return RowActions(self.batch.select_if(wanted), self.actions[wanted], seqnos)

    def key_at(self, mask: Mask) -> str:
        """Of the first such row."""
        return str(self.batch.rows[RECORD_KEY][int(np.argmax(mask))])


def row_ids(rows: pa.Table) -> "pa.ChunkedArray[pa.StringScalar]":
    """A text for each stored row, from its key and its sequence number."""
    join: Any = pc.binary_join_element_wise
    names: pa.ChunkedArray[pa.StringScalar] = join(
        rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " ", null_handling="replace"
    )
    return names


def spelled_out(target: WriteTarget, sent: pa.Table) -> pa.Table:
    """Checked, with the key and path that each row is to have. A move also becomes a delete."""
    actions = np.asarray(sent[ACTION])

    def those(*wanted: RowAction) -> pa.Table:
        return take(sent, np.flatnonzero(np.isin(actions, wanted)))

    def without_values(rows: pa.Table, action: RowAction) -> pa.Table:
        return _labelled(conform_rows(target, rows, ()), rows.select(IDENTITY), action)

    updates = those(RowAction.UPDATE)
    return pa.concat_tables(
        [
            without_values(those(RowAction.KEEP), RowAction.KEEP),
            without_values(those(RowAction.DELETE, RowAction.MOVE), RowAction.DELETE),
            _labelled(_checked(target, updates), updates.select(IDENTITY), RowAction.UPDATE),
            _placed(target, those(RowAction.MOVE), RowAction.MOVE),
            _placed(target, those(RowAction.INSERT), RowAction.INSERT),
        ]
    )


def _checked(target: WriteTarget, sent: pa.Table) -> pa.Table:
    # Only whoever gave the verdicts knows which values are new, and has checked their years.
    rows = conform_rows(target, sent, stored=sent.column_names)
    check_ordering(target, rows)
    if (row_kinds(target, sent, rows) != VersionKind.ROW).any():
        raise InvalidRequestError("a row cannot be left marked as deleted; delete it")
    return rows


def _placed(target: WriteTarget, sent: pa.Table, action: RowAction) -> pa.Table:
    rows = _checked(target, sent)
    if not rows.num_rows:
        return _labelled(rows, sent.select(IDENTITY), action)
    batch = KeyedBatch.of(target, rows, VersionKind.ROW)
    paths = pa.array(batch.paths, pa.string()).take(batch.path_codes)
    identity = [batch.rows[RECORD_KEY], paths, pa.nulls(len(rows), pa.string())]
    return _labelled(rows, pa.table(identity, names=list(IDENTITY)), action)


def _labelled(rows: pa.Table, identity: pa.Table, action: RowAction) -> pa.Table:
    for name in IDENTITY:
        rows = rows.append_column(name, identity[name])
    return rows.append_column(ACTION, repeat_value(int(action), len(rows)))


class Duplicates:
    """Rewrites go by key, so this remembers the rows that they must spare."""

    def __init__(self, target: WriteTarget) -> None:
        self._target = target
        self._spared: defaultdict[tuple[str, str], list[pa.Table]] = defaultdict(list)

    def plan(self, verdicts: RowActions) -> WritePlan:
        """For updates and deletes. The counts are left to the caller."""
        batch, edits = verdicts.batch, []
        wanted = row_ids(
            pa.table({RECORD_KEY: batch.rows[RECORD_KEY], SEQUENCE_NUMBER: verdicts.seqnos})
        )
        times_found = np.zeros(len(wanted), np.int64)
        found = batch.look_up(self._target)
        for number, versions in group_positions(found.slice_numbers):
            current = found.slices[number]
            stored = self._with_keys(current, take(found.versions, versions)[KEY])
            positions = positions_in(row_ids(stored), wanted)
            if not len(hits := positions[positions >= 0]):
                continue
            np.add.at(times_found, hits, 1)
            updates = RowPicker(batch.rows)(hits[batch.is_row[hits]])
            removals = RowPicker(batch.versions)(hits[~batch.is_row[hits]])
            edits.append(FileGroupEdit(*current.group, current, updates=updates, removals=removals))
            self._spared[current.group].append(filter_rows(stored, positions < 0))
        if (times_found != 1).any():
            raise UnsupportedError(
                f'the rows with the record key "{verdicts.key_at(times_found != 1)}" '
                f"cannot be told apart by {SEQUENCE_NUMBER}; upsert that key to leave one"
            )
        return WritePlan("UPSERT", edits, RowCounts())

    def sparing(self, edit: FileGroupEdit) -> FileGroupEdit:
        """The group's whole edit, made to leave the other rows of a key alone."""
        if edit.group not in self._spared:
            return edit
        spared = row_ids(pa.concat_tables(self._spared[edit.group]))
        has_key = outdated_by_key(edit)

        def outdated(rows: pa.Table) -> Mask:
            return has_key(rows) & (positions_in(row_ids(rows), spared) < 0)

        return replace(edit, outdated=outdated)

    def _with_keys(self, current: FileSlice, keys: AnyArray) -> pa.Table:
        reader, columns = self._target.reader, [RECORD_KEY, SEQUENCE_NUMBER]
        found = [
            filter_rows(stored, positions_in(stored[RECORD_KEY], keys) >= 0)
            for piece in open_slice(reader, current, columns)
            for stored in piece
        ]
        return pa.concat_tables([reader.full_schema.empty_table().select(columns), *found])


def plan_merge_into(target: WriteTarget, data: RowData) -> WritePlan:
    """`data` has the table's columns, the `IDENTITY` of a row of the snapshot, and an `ACTION`."""
    if not data.num_rows:
        return WritePlan("UPSERT", (), RowCounts())
    check_mergeable(target.reader)
    duplicates = Duplicates(target)
    plans = (
        plan
        for share in _shares(target, data)
        if share.num_rows
        for plan in _plan_share(target, RowActions.of(target, share), duplicates)
    )
    plan = combine_plans("UPSERT", plans, target.runtime)
    return replace(
        plan,
        operation="UPSERT" if plan.counts.inserts or plan.counts.updates else "DELETE",
        edits=list(map(duplicates.sparing, plan.edits)),
        by_row=True,
    )


def _shares(target: WriteTarget, data: RowData) -> Iterator[pa.Table]:
    """New rows of a table with no key come apart from the others."""
    step = target.runtime.memory.step_bytes
    shuffle = Shuffle(data.nbytes, step * 3 // 4) if data.nbytes > step else None
    for sent in read_in_steps(data, step):
        rows = spelled_out(target, sent)
        has_key = to_mask(rows[RECORD_KEY].is_valid())
        yield filter_rows(rows, ~has_key)
        rows = filter_rows(rows, has_key)
        if shuffle:
            shuffle.add(rows, rows[RECORD_KEY])
        else:
            yield rows
    yield from shuffle or ()


def _plan_share(
    target: WriteTarget, verdicts: RowActions, duplicates: Duplicates
) -> Iterator[WritePlan]:
    if verdicts.batch.rows[RECORD_KEY].null_count:
        if (verdicts.actions < RowAction.MOVE).any():
            raise UnsupportedError(f"changing a stored row whose {RECORD_KEY} is null")
        plan = plan_insert(target, verdicts.batch)
        yield replace(plan, counts=_counts(verdicts.actions))
        return
    _refuse_repeats(verdicts)
    verdicts = verdicts.select_if(verdicts.actions != RowAction.KEEP)
    batch, actions = verdicts.batch, verdicts.actions
    if (actions >= RowAction.MOVE).any():
        refuse_collisions(target, batch.select_if(actions >= RowAction.MOVE))
    codes, count = batch.identities()
    is_revised = np.bincount(codes[actions != RowAction.INSERT], minlength=count)[codes] > 0
    if not is_revised.all():
        inserts = batch.select_if(~is_revised)
        winners = inserts.reduced(target)
        repeats = len(inserts.origins) - len(winners.origins)
        yield replace(plan_merge(target, winners, "UPSERT"), num_repeats=repeats)
    if is_revised.any():
        yield from _plan_revised(target, verdicts.select_if(is_revised), duplicates)


def _plan_revised(
    target: WriteTarget, verdicts: RowActions, duplicates: Duplicates
) -> Iterator[WritePlan]:
    batch, actions = verdicts.batch, verdicts.actions
    codes, count = batch.identities()

    def tally(*wanted: RowAction) -> Indices:
        return np.bincount(codes[np.isin(actions, wanted)], minlength=count)

    # A key's outcome is the row that it is given, or else its delete.
    outcomes = np.empty(count, np.int64)
    outcomes[codes] = np.arange(len(codes))
    outcomes[codes[batch.is_row]] = np.flatnonzero(batch.is_row)
    chosen = batch.select(outcomes)
    standing = KeyLocations(chosen.look_up(target), chosen.versions, np.ones(count, np.bool_))

    if (lost := standing.row_live_counts < tally(RowAction.DELETE, RowAction.UPDATE)).any():
        raise UnsupportedError(
            f'changing the row with the record key "{verdicts.key_at(lost[codes])}", '
            "which is not where its meta columns say"
        )
    remaining = standing.row_live_counts - tally(RowAction.DELETE)
    arriving = tally(RowAction.MOVE, RowAction.INSERT)
    if (clashes := (arriving > 0) & (arriving + remaining > 1)).any():
        key = verdicts.key_at(clashes[codes])
        raise InvalidRequestError(f'two rows would have the record key "{key}"')

    is_duplicated: Mask = (standing.row_live_counts > 1) & (remaining > 0)
    if is_duplicated.any():
        yield duplicates.plan(verdicts.select_if(is_duplicated[codes]))
        chosen = chosen.select_if(~is_duplicated)
        standing = KeyLocations(chosen.look_up(target), chosen.versions, np.ones(1, np.bool_))
    plan = place(target, chosen, standing, "UPSERT")
    if target.config.merging.fill:  # a reader would put old values in place of the nulls set here
        edits = [replace(edit, rewrite=True) if edit.updates else edit for edit in plan.edits]
        plan = replace(plan, edits=edits)
    yield replace(plan, counts=_counts(actions))


def _refuse_repeats(verdicts: RowActions) -> None:
    codes, count = verdicts.batch.identities()
    if count == len(codes):
        return
    seqnos, distinct = dictionary_encode(verdicts.seqnos)
    _, rows, times = np.unique(
        codes * len(distinct) + seqnos, return_inverse=True, return_counts=True
    )
    if (repeats := (times[rows] > 1) & (verdicts.actions < RowAction.MOVE)).any():
        raise CardinalityViolationError(verdicts.key_at(repeats))


def _counts(actions: Indices) -> RowCounts:
    """A move is one update. That makes up for its delete, which may be in another share."""
    _, deletes, updates, moves, inserts = np.bincount(actions, minlength=len(RowAction)).tolist()
    return RowCounts(inserts, updates + moves, deletes - moves)
