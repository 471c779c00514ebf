"""Planning row-level writes, which update or delete particular stored rows.

Unlike an upsert, such a write can change one row among the duplicates of a key, and applies
whatever its ordering value. It names its rows in one of two ways:

- By row actions (`plan_merge_into`), which is how SQL's UPDATE, DELETE and MERGE are written. Each
  row is found again by its key.
- By a filter (`plan_delete_where`, `plan_update`). The filter is evaluated slice by slice, so each
  row's file group is known, and a rewrite just evaluates it again. That needs no shuffle, and on
  copy-on-write no index look-up. It also works where keys do not: in a copy-on-write table whose
  merger is Java code, and among rows that are alike in every meta column.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import starmap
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
    rebatch,
    repeat_value,
    take,
    to_mask,
    top_level_columns,
)
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.expr.clauses import Predicate, parse_assignments, parse_filter
from hudi_flight_engine.index.lookup import KeyLocations, KeySearch, find_versions
from hudi_flight_engine.read.file_group_reader import check_mergeable, open_slice
from hudi_flight_engine.read.merger import KEY, VersionKind, marked_as_deleted
from hudi_flight_engine.read.plan import Filter
from hudi_flight_engine.read.pruning import list_matching_slices, prune_slices
from hudi_flight_engine.read.record_positions import with_positions
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spill import RowPicker, RowSet
from hudi_flight_engine.runtime.spool import RowData, read_in_steps
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import (
    META_COLUMNS,
    PARTITION_PATH,
    RECORD_KEY,
    SEQUENCE_NUMBER,
)
from hudi_flight_engine.timeline.commit_metadata import RowCounts
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.write.batch import (
    KeyedBatch,
    TaggedBatch,
    check_ordering,
    find_row_kinds,
    refuse_key_collisions,
    tag_batch,
    to_table_columns,
)
from hudi_flight_engine.write.column_rules import check_not_null
from hudi_flight_engine.write.handles import match_changed_keys
from hudi_flight_engine.write.partitioner import assign_file_groups
from hudi_flight_engine.write.plan import (
    FileGroupEdit,
    PlanBuilder,
    WritePlan,
    WriteTarget,
    combine_plans,
)
from hudi_flight_engine.write.precombine import keep_winners
from hudi_flight_engine.write.request import ACTION, ROW_IDENTITY, RowAction, require_columns
from hudi_flight_engine.write.upsert import plan_insert, plan_upsert


class CardinalityViolationError(InvalidRequestError):
    """Two actions name one stored row, as when two source rows of a MERGE match it."""

    def __init__(self, record_key: str) -> None:
        super().__init__(f'the row with the record key "{record_key}" is named twice')
        self.record_key = record_key


def plan_merge_into(target: WriteTarget, data: RowData) -> WritePlan:
    """Plan row actions of any number. All the actions on one key are planned together."""
    if not data.num_rows:
        return WritePlan("UPSERT", (), RowCounts())
    check_mergeable(target.reader)
    builder, duplicates = PlanBuilder("UPSERT", target.runtime), _DuplicateKeys(target)
    for rows in _group_by_key(target, data):
        if rows.num_rows:
            for plan in _plan_batch(target, _ActionBatch.from_checked(target, rows), duplicates):
                builder.add(plan)
                del plan  # its rows may be on disk now
    plan = builder.build()
    return replace(
        plan,
        operation="UPSERT" if plan.counts.inserts or plan.counts.updates else "DELETE",
        edits=list(map(duplicates.spare_other_rows, plan.edits)),
        by_row=True,
    )


def row_ids(rows: pa.Table) -> pa.ChunkedArray[pa.StringScalar]:
    """Return a text that identifies each stored row, from its key and its sequence number."""
    join: Any = pc.binary_join_element_wise
    names: pa.ChunkedArray[pa.StringScalar] = join(
        rows[SEQUENCE_NUMBER], rows[RECORD_KEY], " ", null_handling="replace"
    )
    return names


def identify_rows(target: WriteTarget, sent: pa.Table) -> pa.Table:
    """Generate the record keys of rows and, unless keys are global, their partition paths."""
    config = target.config
    partition_by = () if config.global_keys else config.partition_by
    require_columns(sent.schema, config.key, "key")
    require_columns(sent.schema, partition_by, "partition")
    rows = to_table_columns(target, sent, top_level_columns(*config.key, *partition_by))
    batch = KeyedBatch.from_rows(
        target, rows, VersionKind.UNORDERED_DELETE, has_partition=not config.global_keys
    )
    refuse_key_collisions(target, batch)
    identity = {RECORD_KEY: batch.rows[RECORD_KEY]}
    if not config.global_keys:
        paths = pa.array(batch.paths, pa.string()).take(batch.path_codes)
        identity[PARTITION_PATH] = pa.chunked_array([paths])
    return pa.table(identity)


def _group_by_key(target: WriteTarget, data: RowData) -> Iterator[pa.Table]:
    """Yield checked actions in tables that fit in memory, with all those on a key together.

    New rows of a table with no key have no record key yet, and come in separate tables.
    """
    step = target.runtime.memory.step_bytes
    shuffle = Shuffle(data.nbytes, step * 3 // 4) if data.nbytes > step else None
    for sent in read_in_steps(data, step):
        rows = _check_actions(target, sent)
        has_key = to_mask(rows[RECORD_KEY].is_valid())
        yield filter_rows(rows, ~has_key)
        rows = filter_rows(rows, has_key)
        if shuffle:
            shuffle.add(rows, rows[RECORD_KEY])
        else:
            yield rows
    yield from shuffle or ()


def _plan_batch(
    target: WriteTarget, row_actions: _ActionBatch, duplicates: _DuplicateKeys
) -> Iterator[WritePlan]:
    """Plan one table from `_group_by_key`: as an append, an upsert, or changes to stored rows."""
    if row_actions.batch.rows[RECORD_KEY].null_count:
        if (row_actions.actions < RowAction.MOVE).any():
            raise UnsupportedError(
                f"a stored row whose {RECORD_KEY} is null cannot be changed by SQL; use update or "
                "delete with a filter"
            )
        plan = plan_insert(target, row_actions.batch)
        yield replace(plan, counts=_count_actions(row_actions.actions))
        return
    _check_cardinality(row_actions)
    row_actions = row_actions.select_if(row_actions.actions != RowAction.KEEP)
    batch, actions = row_actions.batch, row_actions.actions
    if (actions >= RowAction.MOVE).any():
        refuse_key_collisions(target, batch.select_if(actions >= RowAction.MOVE))

    # A key that only has inserts is upserted, so there a late row is dropped.
    codes, count = batch.number_keys()
    only_inserts = np.bincount(codes[actions != RowAction.INSERT], minlength=count)[codes] == 0
    if only_inserts.any():
        yield plan_upsert(target, keep_winners(target, batch.select_if(only_inserts)))
    if not only_inserts.all():
        yield from _plan_changed_keys(target, row_actions.select_if(~only_inserts), duplicates)


def _plan_changed_keys(
    target: WriteTarget, row_actions: _ActionBatch, duplicates: _DuplicateKeys
) -> Iterator[WritePlan]:
    """Plan the keys that have an update, a move or a delete. None of their rows is late."""
    batch, actions = row_actions.batch, row_actions.actions
    codes, count = batch.number_keys()

    def tally(*wanted: RowAction) -> Indices:
        return np.bincount(codes[np.isin(actions, wanted)], minlength=count)

    tagged = tag_batch(target, batch.select(batch.choose_outcomes(codes, count)))
    num_stored = tagged.locations.row_live_counts

    if (lost := num_stored < tally(RowAction.DELETE, RowAction.UPDATE)).any():
        raise UnsupportedError(
            f'the row with the record key "{row_actions.first_key(lost[codes])}" is not where its '
            "meta columns say, so SQL cannot change it; use update or delete with a filter"
        )
    remaining = num_stored - tally(RowAction.DELETE)
    arriving = tally(RowAction.MOVE, RowAction.INSERT)
    if (clashes := (arriving > 0) & (arriving + remaining > 1)).any():
        key = row_actions.first_key(clashes[codes])
        raise InvalidRequestError(f'two rows would have the record key "{key}"')

    is_duplicated: Mask = (num_stored > 1) & (remaining > 0)
    if is_duplicated.any():
        yield duplicates.plan(row_actions.select_if(is_duplicated[codes]))
        tagged = tag_batch(target, tagged.batch.select_if(~is_duplicated))
    yield replace(plan_exact_rows(target, tagged), counts=_count_actions(actions))


def plan_exact_rows(target: WriteTarget, tagged: TaggedBatch) -> WritePlan:
    """Plan rows that must be read back exactly as they are, whatever was stored for their keys."""
    plan = assign_file_groups(target, tagged)
    if not target.config.merge_rules.partial_update_mode:
        return plan
    # Merging a log, a reader would put old values in place of the nulls of these rows.
    edits = [replace(edit, rewrite=True) if edit.updates else edit for edit in plan.edits]
    return replace(plan, edits=edits)


def _check_cardinality(row_actions: _ActionBatch) -> None:
    """Raise if two actions name the same stored row."""
    codes, count = row_actions.batch.number_keys()
    if count == len(codes):
        return
    sequence_numbers, distinct = dictionary_encode(row_actions.sequence_numbers)
    _, rows, times = np.unique(
        codes * len(distinct) + sequence_numbers, return_inverse=True, return_counts=True
    )
    if (repeats := (times[rows] > 1) & (row_actions.actions < RowAction.MOVE)).any():
        raise CardinalityViolationError(row_actions.first_key(repeats))


def _count_actions(actions: Indices) -> RowCounts:
    """Count a move as one update. That makes up for its delete, which may be in another batch."""
    _, deletes, updates, moves, inserts = np.bincount(actions, minlength=len(RowAction)).tolist()
    return RowCounts(inserts, updates + moves, deletes - moves)


# Checking the actions


@dataclass(frozen=True)
class _ActionBatch:
    """Checked actions. Here a move is only the arrival of a row, and has a delete beside it."""

    batch: KeyedBatch
    actions: Indices
    sequence_numbers: pa.ChunkedArray[pa.StringScalar]

    @classmethod
    def from_checked(cls, target: WriteTarget, checked: pa.Table) -> _ActionBatch:
        rows = checked.select([*target.schema.arrow.names, RECORD_KEY])
        actions = np.asarray(checked[ACTION]).astype(np.int64)
        kinds = np.where(actions >= RowAction.UPDATE, VersionKind.ROW, VersionKind.UNORDERED_DELETE)
        paths, row_numbers = checked[PARTITION_PATH], np.arange(len(actions))
        batch = KeyedBatch.from_keyed_rows(target, rows, kinds, paths, row_numbers)
        return cls(batch, actions, checked[SEQUENCE_NUMBER])

    def select_if(self, wanted: Mask) -> _ActionBatch:
        sequence_numbers = self.sequence_numbers.filter(pa.array(wanted))
        return _ActionBatch(self.batch.select_if(wanted), self.actions[wanted], sequence_numbers)

    def first_key(self, mask: Mask) -> str:
        """The record key of the first marked row, for a message."""
        return str(self.batch.rows[RECORD_KEY][int(np.argmax(mask))])


def _check_actions(target: WriteTarget, sent: pa.Table) -> pa.Table:
    """Check the values, and give each row the key and path it is to have. A move adds a delete."""
    actions = np.asarray(sent[ACTION])

    def having(*wanted: RowAction) -> pa.Table:
        return take(sent, np.flatnonzero(np.isin(actions, wanted)))

    def without_values(rows: pa.Table, action: RowAction) -> pa.Table:
        return _with_identity(to_table_columns(target, rows, ()), rows.select(ROW_IDENTITY), action)

    updates = having(RowAction.UPDATE)
    return pa.concat_tables(
        [
            without_values(having(RowAction.KEEP), RowAction.KEEP),
            without_values(having(RowAction.DELETE, RowAction.MOVE), RowAction.DELETE),
            _with_identity(
                _check_values(target, updates), updates.select(ROW_IDENTITY), RowAction.UPDATE
            ),
            _with_new_identity(target, having(RowAction.MOVE), RowAction.MOVE),
            _with_new_identity(target, having(RowAction.INSERT), RowAction.INSERT),
        ]
    )


def _check_values(target: WriteTarget, sent: pa.Table) -> pa.Table:
    # Only the caller knows which values are new, and has checked their years.
    rows = to_table_columns(target, sent, stored=sent.column_names)
    check_ordering(target, rows)
    check_not_null(target.schema, rows)
    if (find_row_kinds(target, sent, rows) != VersionKind.ROW).any():
        raise InvalidRequestError("a row cannot be left marked as deleted; delete it")
    return rows


def _with_new_identity(target: WriteTarget, sent: pa.Table, action: RowAction) -> pa.Table:
    """Check rows that arrive under a new key, and generate that key and their partition path."""
    rows = _check_values(target, sent)
    if not rows.num_rows:
        return _with_identity(rows, sent.select(ROW_IDENTITY), action)
    batch = KeyedBatch.from_rows(target, rows, VersionKind.ROW)
    paths = pa.array(batch.paths, pa.string()).take(batch.path_codes)
    identity = [batch.rows[RECORD_KEY], paths, pa.nulls(len(rows), pa.string())]
    return _with_identity(rows, pa.table(identity, names=list(ROW_IDENTITY)), action)


def _with_identity(rows: pa.Table, identity: pa.Table, action: RowAction) -> pa.Table:
    for name in ROW_IDENTITY:
        rows = rows.append_column(name, identity[name])
    return rows.append_column(ACTION, repeat_value(int(action), len(rows)))


# Keys that are stored more than once


class _DuplicateKeys:
    """Changes some of the rows that share a key, as appends leave them, and spares the others.

    A log cannot say which of them it means, so their file groups are rewritten.
    """

    def __init__(self, target: WriteTarget) -> None:
        self._target = target
        self._spared: defaultdict[tuple[str, str], list[pa.Table]] = defaultdict(list)

    def plan(self, row_actions: _ActionBatch) -> WritePlan:
        """Plan updates and deletes of such rows. The counts are left to the caller."""
        batch, edits = row_actions.batch, []
        wanted = row_ids(
            pa.table(
                {RECORD_KEY: batch.rows[RECORD_KEY], SEQUENCE_NUMBER: row_actions.sequence_numbers}
            )
        )
        times_found = np.zeros(len(wanted), np.int64)
        found = tag_batch(self._target, batch).locations.found
        for number, versions in group_positions(found.slice_numbers):
            current = found.slices[number]
            stored = self._read_row_ids(current, take(found.versions, versions)[KEY])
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
                f'the rows with the record key "{row_actions.first_key(times_found != 1)}" '
                f"cannot be told apart by {SEQUENCE_NUMBER}; upsert that key to leave one"
            )
        return WritePlan("UPSERT", edits, RowCounts())

    def spare_other_rows(self, edit: FileGroupEdit) -> FileGroupEdit:
        """Make a file group's finished edit leave the rows alone that no action named."""
        if edit.group not in self._spared:
            return edit
        spared = row_ids(pa.concat_tables(self._spared[edit.group]))
        has_key = match_changed_keys(edit)

        def outdated(rows: pa.Table) -> Mask:
            return has_key(rows) & (positions_in(row_ids(rows), spared) < 0)

        return replace(edit, outdated=outdated)

    def _read_row_ids(self, current: FileSlice, keys: AnyArray) -> pa.Table:
        reader, columns = self._target.reader, [RECORD_KEY, SEQUENCE_NUMBER]
        found = [
            filter_rows(stored, positions_in(stored[RECORD_KEY], keys) >= 0)
            for piece in open_slice(reader, current, columns)
            for stored in piece
        ]
        return pa.concat_tables([reader.full_schema.empty_table().select(columns), *found])


# Deletes and updates by filter


def plan_delete_where(target: WriteTarget, condition: Filter) -> WritePlan:
    """Plan to delete the rows that match a filter."""
    predicate = parse_filter(condition, target.reader.full_schema, now=target.runtime.clock())

    def plan(current: FileSlice, rows: pa.Table) -> WritePlan:
        versions = target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW)
        locations = _locate_keys(target, current, versions)
        rewrite = locations is None or bool(locations.is_duplicated.any())
        edit = replace(
            _start_edit(current, predicate, rewrite), removals=_located(versions, locations)
        )
        return WritePlan("DELETE", [edit], RowCounts(deletes=rows.num_rows))

    columns = top_level_columns(RECORD_KEY, *target.reader.ordering, *sorted(predicate.columns))
    plans = starmap(plan, _read_matches(target, predicate, columns))
    return replace(combine_plans("DELETE", plans, target.runtime), reads=None, by_row=True)


def plan_update(
    target: WriteTarget, values: Mapping[str, str], condition: Filter | None
) -> WritePlan:
    """Plan to give columns the values of SQL expressions, in the rows that match a filter."""
    schema, rules = target.reader.full_schema, target.config.merge_rules
    now = target.runtime.clock()
    predicate = parse_filter("TRUE" if condition is None else condition, schema, now=now)
    assignments = parse_assignments(values, schema, now=now)
    _check_settable(target, assignments.targets)
    unchanged = set(schema.names) - set(top_level_columns(*assignments.targets))

    def plan(current: FileSlice, old: pa.Table) -> WritePlan:
        columns = [*target.schema.arrow.names, RECORD_KEY]
        rows = coerce_rows(assignments.apply(old), target.schema, columns, stored=unchanged)
        check_ordering(target, rows)
        check_not_null(target.schema, rows)
        if marked_as_deleted(rows, rules).any():
            raise InvalidRequestError("an update cannot leave a row marked as deleted; delete it")
        versions = target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW)
        # In a partial update mode, a reader would put old values back in place of these nulls.
        locations = None if rules.partial_update_mode else _locate_keys(target, current, versions)
        rewrite = locations is None or bool(
            (locations.is_duplicated | locations.log_would_lose).any()
        )
        edit = replace(_start_edit(current, predicate, rewrite), updates=_located(rows, locations))
        return WritePlan("UPSERT", [edit], RowCounts(updates=rows.num_rows))

    plans = starmap(plan, _read_matches(target, predicate, schema.names))
    return replace(combine_plans("UPSERT", plans, target.runtime), reads=None, by_row=True)


def _start_edit(current: FileSlice, predicate: Predicate, rewrite: bool) -> FileGroupEdit:
    """Start the edit of a file group whose matching rows go."""

    def outdated(rows: pa.Table) -> Mask:
        return to_mask(predicate.evaluate(rows))

    return FileGroupEdit(*current.group, current, rewrite=rewrite, outdated=outdated)


def _read_matches(
    target: WriteTarget, predicate: Predicate, columns: list[str]
) -> Iterator[tuple[FileSlice, pa.Table]]:
    """Yield the matching rows, a batch at a time. Those of a slice come in their stored order."""

    def read(one: FileSlice) -> Iterator[tuple[FileSlice, pa.Table]]:
        pieces = open_slice(target.reader, one, columns, predicate)
        matching = (rows.filter(predicate.evaluate(rows)) for piece in pieces for rows in piece)
        for rows in rebatch(matching, target.reader.batch_bytes):
            yield one, rows

    slices = prune_slices(target.reader, predicate, list_matching_slices(target.reader, predicate))
    sources = {read(one): one.size for one in slices}
    storage = target.context.storage
    with closing(target.runtime.interleave(sources, storage, sources.__getitem__)) as matches:
        yield from matches


def _locate_keys(
    target: WriteTarget, current: FileSlice, versions: pa.Table
) -> KeyLocations | None:
    """Look keys up in one slice, to learn whether a log can change them. None on copy-on-write."""
    if not target.config.merge_on_read:
        return None
    check_mergeable(target.reader)
    search = KeySearch(np.arange(versions.num_rows), [current])
    return KeyLocations(find_versions(target.reader, target.runtime, versions, [search]), versions)


def _located(rows: pa.Table, locations: KeyLocations | None) -> RowSet:
    """Give the rows of an edit the positions that `_locate_keys` has found."""
    return RowSet.from_table(with_positions(rows, locations.row_positions()) if locations else rows)


def _check_settable(target: WriteTarget, names: frozenset[str]) -> None:
    """Refuse to set a column that decides a row's identity or its file group."""
    config = target.config
    roles = {"meta": META_COLUMNS, "key": config.key, "partition": config.partition_by}
    for role, fixed in roles.items():
        for column in fixed:
            if any(f"{column}.".startswith(f"{name}.") for name in names):
                raise InvalidRequestError(
                    f'an update cannot set the {role} column "{column}"; '
                    "delete the rows and write them again"
                )
