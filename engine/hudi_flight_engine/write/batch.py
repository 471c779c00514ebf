"""Incoming rows with their record keys and partition paths, and where those keys are stored.

A `KeyedBatch` is what the steps of a write pass on. `tag_batch` looks its keys up in the key
index, at a cost that follows the size of the batch and not that of the table.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    Mask,
    Numbers,
    column_at,
    consolidate,
    dictionary_encode,
    group_positions,
    positions_in,
    take,
    to_mask,
    with_column,
)
from hudi_flight_engine.arrow.binary import factorize_strings
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.index.lookup import (
    KeyLocations,
    KeySearch,
    StoredVersions,
    tag_location,
)
from hudi_flight_engine.read.file_group_reader import read_slice
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.merger import KEY, KIND, VersionKind, marked_as_deleted
from hudi_flight_engine.schema.coercion import cast_losslessly, coerce_rows
from hudi_flight_engine.schema.columns import IS_DELETED, RECORD_KEY, Chunked
from hudi_flight_engine.schema.infinity import keys_with_infinity_codes, tick_range
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write.plan import WriteTarget


@dataclass(frozen=True)
class KeyedBatch:
    """Rows in the table's types, each with its record key, ordering values and partition path."""

    rows: pa.Table
    """The table's columns, then the record key, which is null if the table has none."""
    versions: pa.Table
    """For each row: its key, whether it is a delete, and its ordering values."""
    paths: list[str]
    """The distinct partition paths."""
    path_codes: Numbers
    """For each row, the position of its path in `paths`."""
    row_numbers: Numbers
    """Each row's number as it was sent, for messages."""
    has_global_keys: bool
    """Whether a key means the same row in every partition."""
    num_repeats: int = 0
    """How many rows precombining has left out."""
    stored: StoredVersions | None = None
    """The stored versions of its keys, if precombining had to look them up already."""
    never_late: Mask | None = None
    """Rows that apply whatever their ordering value, since an earlier batch deleted their key."""

    @classmethod
    def from_rows(
        cls, target: WriteTarget, rows: pa.Table, kinds: Any, *, has_partition: bool = True
    ) -> KeyedBatch:
        """Generate the keys and paths of rows that have the table's columns.

        `kinds` is one `VersionKind`, or an array with one for each row.
        """
        count = rows.num_rows
        keys = target.keys.record_keys(rows) if target.config.key else pa.nulls(count, pa.string())
        paths, codes = (
            target.keys.partition_paths(rows)
            if has_partition
            else ([""], np.zeros(count, np.int32))
        )
        batch = cls(
            rows.append_column(RECORD_KEY, keys),
            target.reader.build_versions(rows, keys, kinds),
            paths,
            codes,
            np.arange(count, dtype=np.uint32),
            target.config.global_keys,
        )
        return _keep_stored_key_spellings(target, batch)

    @classmethod
    def from_keyed_rows(
        cls, target: WriteTarget, rows: pa.Table, kinds: Any, paths: Chunked, row_numbers: Numbers
    ) -> KeyedBatch:
        """Wrap rows that have their record keys already, given the path of each."""
        codes, distinct = dictionary_encode(paths)
        versions = target.reader.build_versions(rows, rows[RECORD_KEY], kinds)
        names = [str(path) for path in distinct.to_pylist()]
        return cls(rows, versions, names, codes, row_numbers, target.config.global_keys)

    @classmethod
    def concat(cls, batches: Sequence[KeyedBatch]) -> KeyedBatch:
        paths = list(dict.fromkeys(path for batch in batches for path in batch.paths))
        numbers = {path: number for number, path in enumerate(paths)}
        codes = [
            np.array([numbers[p] for p in one.paths], np.int64)[one.path_codes] for one in batches
        ]
        return cls(
            consolidate(pa.concat_tables(batch.rows for batch in batches)),
            consolidate(pa.concat_tables(batch.versions for batch in batches)),
            paths,
            np.concatenate(codes),
            np.concatenate([batch.row_numbers for batch in batches]),
            batches[0].has_global_keys,
        )

    @property
    def num_rows(self) -> int:
        return len(self.row_numbers)

    @property
    def is_row(self) -> Mask:
        """True for rows to write, and false for deletes."""
        is_row: Mask = np.asarray(self.versions[KIND]) == VersionKind.ROW
        return is_row

    @property
    def partitions_read(self) -> frozenset[str] | None:
        """The partitions in which its keys are looked for. None is all."""
        return None if self.has_global_keys else frozenset(self.paths)

    def select(self, indices: Indices) -> KeyedBatch:
        return KeyedBatch(
            take(self.rows, indices),
            take(self.versions, indices),
            self.paths,
            self.path_codes[indices],
            self.row_numbers[indices],
            self.has_global_keys,
        )

    def select_if(self, wanted: Mask) -> KeyedBatch:
        return self if wanted.all() else self.select(np.flatnonzero(wanted))

    def number_keys(self) -> tuple[Indices, int]:
        """Give rows that mean the same stored row one number. Returns the numbers, and how many."""
        codes, count = factorize_strings(self.versions[KEY])
        if self.has_global_keys or len(self.paths) == 1 or count == len(codes):
            return codes, count
        path_of_key = np.empty(count, np.int64)
        path_of_key[codes] = self.path_codes
        if np.array_equal(path_of_key[codes], self.path_codes):
            return codes, count
        distinct, codes = np.unique(codes * len(self.paths) + self.path_codes, return_inverse=True)
        return codes, len(distinct)

    def choose_outcomes(self, codes: Indices, count: int) -> Indices:
        """For each key of `number_keys`, pick the row that it is given, or else its delete."""
        outcomes, is_row = np.empty(count, np.int64), self.is_row
        outcomes[codes] = np.arange(len(codes))
        outcomes[codes[is_row]] = np.flatnonzero(is_row)
        return outcomes

    def has_ambiguous_key(self, target: WriteTarget) -> Mask:
        """Mark the rows whose record key could also be spelled by different key values."""
        found = target.keys.mark_ambiguous(self.rows)
        return np.zeros(self.num_rows, np.bool_) if found is None else to_mask(found)


@dataclass(frozen=True)
class TaggedBatch:
    """A batch with one row for each key, and the file slices that hold or held those keys."""

    batch: KeyedBatch
    locations: KeyLocations
    applies: Mask
    """For each row, whether it is to take effect. `drop_late_rows` clears it."""


def tag_batch(target: WriteTarget, batch: KeyedBatch) -> TaggedBatch:
    """Find the file groups that store each row's key, and the ordering values stored there."""
    if batch.stored:
        locations = KeyLocations(batch.stored, batch.versions, batch.never_late)
    else:
        searches = _plan_key_searches(target.snapshot, batch) if batch.num_rows else []
        locations = tag_location(target.reader, target.runtime, batch.versions, searches)
    return TaggedBatch(batch, locations, np.ones(batch.num_rows, np.bool_))


def _plan_key_searches(snapshot: Snapshot, batch: KeyedBatch) -> list[KeySearch]:
    """A key is looked for in its own partition or, if keys are global, in all."""
    if batch.has_global_keys:
        return [KeySearch(np.arange(batch.num_rows), snapshot.all_slices())]
    return [
        KeySearch(rows, snapshot.slices(batch.paths[code]))
        for code, rows in group_positions(batch.path_codes)
    ]


def read_stored_rows(
    target: WriteTarget, found: StoredVersions, wanted: Mask
) -> tuple[pa.Table, Indices]:
    """Read the live rows that have the keys of the wanted batch rows, for writes that need values.

    Returns them, and for each the batch row that has its key.
    """

    def read(task: tuple[int, Indices]) -> list[tuple[pa.Table, Indices]]:
        slice_number, members = task
        versions = chosen[members]
        keys = take(found.versions, versions)[KEY]
        run, parts = KeyRun.from_keys(keys.unique()), []
        for rows in read_slice(target.reader, found.slices[slice_number], keys=run):
            matches = positions_in(rows[RECORD_KEY], keys)
            hits = np.flatnonzero(matches >= 0)
            parts.append((take(rows, hits), found.rows[versions[matches[hits]]]))
        return parts

    chosen = np.flatnonzero(wanted[found.rows])
    parts = [(target.reader.full_schema.empty_table(), np.empty(0, np.int64))]
    tasks, storage = group_positions(found.slice_numbers[chosen]), target.context.storage
    for more in target.runtime.map(read, tasks, storage, lambda task: found.slices[task[0]].size):
        parts += more
    return pa.concat_tables(rows for rows, _ in parts), np.concatenate([own for _, own in parts])


def refuse_key_collisions(
    target: WriteTarget, batch: KeyedBatch, *, with_stored: bool = True
) -> None:
    """Raise if rows with different key values spell the same record key.

    Hudi does not escape the parts of a composite key, so one row would silently replace the other.
    """
    is_ambiguous = batch.has_ambiguous_key(target)
    if not is_ambiguous.any():
        return
    # A delete by record key names the string itself, and has no key columns to compare.
    has_columns = to_mask(column_at(batch.rows, target.config.key[0]).is_valid())
    ambiguous = batch.select(np.flatnonzero(is_ambiguous & has_columns))
    codes, _ = ambiguous.number_keys()
    _, firsts = np.unique(codes, return_index=True)
    _check_same_keys(
        target, ambiguous, take(ambiguous.rows, firsts[codes]), "another row of the call"
    )
    if with_stored:
        distinct = ambiguous.select(firsts)
        found = tag_batch(target, distinct).locations.found
        rows, owners = read_stored_rows(target, found, np.ones(len(firsts), np.bool_))
        _check_same_keys(target, distinct.select(owners), rows, "a stored row")


def _check_same_keys(target: WriteTarget, batch: KeyedBatch, others: pa.Table, where: str) -> None:
    for name in target.config.key:
        same = to_mask(pc.equal(column_at(batch.rows, name), column_at(others, name)))
        if not same.all():
            row = int(np.argmin(same))
            raise InvalidRequestError(
                f'row {batch.row_numbers[row]} differs from {where} in the key column "{name}", '
                f'but both spell the record key "{batch.rows[RECORD_KEY][row]}"'
            )


def has_infinite_key(target: WriteTarget, rows: pa.Table) -> Mask:
    """Mark the rows that have an infinite timestamp in their key."""
    is_infinite = np.zeros(rows.num_rows, np.bool_)
    for name in target.config.key:
        if pa.types.is_timestamp((column := column_at(rows, name)).type):
            is_infinite |= np.isin(np.asarray(column.cast(pa.int64())), tick_range(column.type))
    return is_infinite


def _keep_stored_key_spellings(target: WriteTarget, batch: KeyedBatch) -> KeyedBatch:
    """Use the stored record key where it spells an infinite timestamp by another system's code."""
    is_infinite = has_infinite_key(target, batch.rows)
    if not is_infinite.any():
        return batch
    infinite, keys = batch.select_if(is_infinite), batch.rows[RECORD_KEY]
    spellings, choices = list(keys.chunks), np.arange(len(keys))
    for number, coded in enumerate(keys_with_infinity_codes(infinite.rows[RECORD_KEY])):
        locations = tag_batch(target, _with_keys(infinite, coded)).locations
        live = np.flatnonzero(locations.row_live_counts)
        choices[infinite.row_numbers[live]] = len(keys) + number * len(coded) + live
        spellings += coded.chunks
    return _with_keys(batch, pa.chunked_array(spellings).take(choices))


def _with_keys(batch: KeyedBatch, keys: Chunked) -> KeyedBatch:
    rows = with_column(batch.rows, RECORD_KEY, keys)
    return replace(batch, rows=rows, versions=with_column(batch.versions, KEY, keys))


def to_table_columns(
    target: WriteTarget,
    sent: pa.Table,
    columns: Collection[str] | None = None,
    *,
    stored: Collection[str] = (),
) -> pa.Table:
    """Give the rows every column of the table, in the table's types and order.

    Given `columns`, the others are null, even if required. The values of the `stored` columns
    come from the table, or only name its rows, so they are spared the checks for new values.
    """
    arrow = target.schema.arrow
    names = None if columns is None else list(columns)
    known = coerce_rows(consolidate(sent), target.schema, names, stored=stored)
    if columns is None:
        return known
    given = dict(zip(known.column_names, known.columns, strict=True))
    filled = [
        given[field.name] if field.name in given else pa.nulls(len(sent), field.type)
        for field in arrow
    ]
    return pa.table(filled, schema=arrow)


def find_row_kinds(target: WriteTarget, sent: pa.Table, rows: pa.Table) -> Any:
    """Return each row's `VersionKind`. The table need not have the column that marks deletes."""
    deleted: Mask = marked_as_deleted(rows, target.config.merge_rules)
    if IS_DELETED in sent.column_names and IS_DELETED not in rows.column_names:
        deleted |= to_mask(cast_losslessly(sent[IS_DELETED], pa.bool_(), IS_DELETED))
    return np.where(deleted, np.int8(VersionKind.DELETE), np.int8(VersionKind.ROW))


def check_ordering(target: WriteTarget, rows: pa.Table, row_numbers: Numbers | None = None) -> None:
    """Raise if a row has no ordering value."""
    for name in target.reader.ordering:
        values = column_at(rows, name)
        if values.null_count:
            row = int(np.argmax(np.asarray(values.is_null())))
            number = row if row_numbers is None else row_numbers[row]
            raise InvalidRequestError(f'the ordering column "{name}" is null in row {number}')


def parse_keys(
    config: TableConfig, keys: Sequence[tuple[str, str | None]]
) -> tuple[AnyArray, list[str], Indices]:
    """Return the record keys, the distinct partition paths, and each key's position in those."""
    try:
        record_keys, paths = (pa.array([key[n] for key in keys], pa.string()) for n in (0, 1))
    except (TypeError, ValueError, IndexError):
        raise InvalidRequestError("each key must be a record key and a partition path") from None
    if record_keys.null_count:
        raise InvalidRequestError("a record key cannot be null")
    if paths.null_count and config.partition_by and not config.global_keys:
        raise InvalidRequestError("keys are unique within a partition, so each needs its path")
    codes, distinct = dictionary_encode(pa.table({"path": paths.fill_null("")})["path"])
    return record_keys, [str(path) for path in distinct.to_pylist()], codes
