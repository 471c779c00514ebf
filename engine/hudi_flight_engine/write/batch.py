"""Incoming rows, checked, with their keys and partitions."""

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
    type_at,
    with_column,
)
from hudi_flight_engine.arrow.hashing import factorize_strings
from hudi_flight_engine.config.table_config import TableConfig
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.index.lookup import (
    KeyLocations,
    KeySearch,
    StoredVersions,
    find_versions,
    narrow_searches,
)
from hudi_flight_engine.read.file_group_reader import read_slice
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.merger import (
    KEY,
    KIND,
    PartialUpdateMerger,
    RecordMerger,
    VersionKind,
    find_missing_values,
    marked_as_deleted,
)
from hudi_flight_engine.schema.coercion import cast_losslessly, coerce_rows
from hudi_flight_engine.schema.columns import COMMIT_TIME, IS_DELETED, RECORD_KEY, Chunked
from hudi_flight_engine.schema.infinity import keys_with_infinity_codes, tick_range
from hudi_flight_engine.write.target import WriteTarget


@dataclass(frozen=True)
class KeyedBatch:
    rows: pa.Table
    """The table's columns, then the record key, which is null if the table has none."""
    versions: pa.Table
    paths: list[str]
    path_codes: Numbers
    origins: Numbers
    """Each row's number as it was sent, for messages."""
    table_wide: bool
    """Whether a key means the same row in every partition."""

    @classmethod
    def of(
        cls, target: WriteTarget, rows: pa.Table, kinds: Any, *, placed: bool = True
    ) -> "KeyedBatch":
        """`rows` have the table's columns. Unless `placed`, their partition is not known."""
        count = rows.num_rows
        keys = target.keys.record_keys(rows) if target.config.key else pa.nulls(count, pa.string())
        paths, codes = (
            target.keys.partition_paths(rows) if placed else ([""], np.zeros(count, np.int32))
        )
        batch = cls(
            rows.append_column(RECORD_KEY, keys),
            target.reader.build_versions(rows, keys, kinds),
            paths,
            codes,
            np.arange(count, dtype=np.uint32),
            target.config.global_keys,
        )
        return batch._with_stored_keys(target)

    def _with_stored_keys(self, target: WriteTarget) -> "KeyedBatch":
        """A stored key may spell a timestamp by another system's code for infinity. It is kept."""
        is_end = np.zeros(self.rows.num_rows, np.bool_)
        for name in target.config.key:
            if pa.types.is_timestamp((column := column_at(self.rows, name)).type):
                is_end |= np.isin(np.asarray(column.cast(pa.int64())), tick_range(column.type))
        if not is_end.any():
            return self
        ends, keys = self.select_if(is_end), self.rows[RECORD_KEY]
        spellings, choices = list(keys.chunks), np.arange(len(keys))
        for number, coded in enumerate(keys_with_infinity_codes(ends.rows[RECORD_KEY])):
            probe = ends._with_keys(coded)
            live = np.flatnonzero(
                KeyLocations(probe.look_up(target), probe.versions).row_live_counts
            )
            choices[ends.origins[live]] = len(keys) + number * len(coded) + live
            spellings += coded.chunks
        return self._with_keys(pa.chunked_array(spellings).take(choices))

    def _with_keys(self, keys: Chunked) -> "KeyedBatch":
        rows = with_column(self.rows, RECORD_KEY, keys)
        return replace(self, rows=rows, versions=with_column(self.versions, KEY, keys))

    @classmethod
    def concat(cls, batches: Sequence["KeyedBatch"]) -> "KeyedBatch":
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
            np.concatenate([batch.origins for batch in batches]),
            batches[0].table_wide,
        )

    @property
    def partitions_read(self) -> frozenset[str] | None:
        """Where its keys are looked for. None is everywhere."""
        return None if self.table_wide else frozenset(self.paths)

    @property
    def is_row(self) -> Mask:
        """False for deletes."""
        is_row: Mask = np.asarray(self.versions[KIND]) == VersionKind.ROW
        return is_row

    def select(self, indices: Indices) -> "KeyedBatch":
        return replace(
            self,
            rows=take(self.rows, indices),
            versions=take(self.versions, indices),
            path_codes=self.path_codes[indices],
            origins=self.origins[indices],
        )

    def select_if(self, wanted: Mask) -> "KeyedBatch":
        return self if wanted.all() else self.select(np.flatnonzero(wanted))

    def ambiguous(self, target: WriteTarget) -> Mask:
        """The rows whose record key a different key could spell too."""
        found = target.keys.ambiguous(self.rows)
        return np.zeros(self.rows.num_rows, np.bool_) if found is None else to_mask(found)

    def identities(self) -> tuple[Indices, int]:
        """A number for each row, shared by those that mean the same stored row; and how many."""
        codes, count = factorize_strings(self.versions[KEY])
        if self.table_wide or len(self.paths) == 1 or count == len(codes):
            return codes, count
        path_of_key = np.empty(count, np.int64)
        path_of_key[codes] = self.path_codes
        if np.array_equal(path_of_key[codes], self.path_codes):
            return codes, count
        distinct, codes = np.unique(codes * len(self.paths) + self.path_codes, return_inverse=True)
        return codes, len(distinct)

    def reduced(
        self, target: WriteTarget, identities: tuple[Indices, int] | None = None
    ) -> "KeyedBatch":
        """One winner for each key, in the order sent."""
        codes, count = identities or self.identities()
        if count == len(codes):
            return self
        contest = RecordMerger.from_versions(self.versions, codes, count)
        if not target.config.merging.fill:
            return self.select(np.sort(contest.winners))
        lacking = find_missing_values(self.rows, target.config.merging, target.schema)
        blend = PartialUpdateMerger(contest, lacking).merge_log_versions()
        blend = blend[np.argsort(blend.winners)]
        return replace(self.select(blend.winners), rows=blend.gather(self.rows))

    def look_up(self, target: WriteTarget) -> StoredVersions:
        snapshot, versions = target.snapshot, self.versions
        if self.table_wide:
            searches = [KeySearch(versions, np.arange(versions.num_rows), snapshot.all_slices())]
        else:
            searches = [
                KeySearch(versions, rows, snapshot.slices(self.paths[code]))
                for code, rows in group_positions(self.path_codes)
            ]
        searches = narrow_searches(target.reader, versions, searches if len(versions) else [])
        return find_versions(target.reader, target.runtime, versions, searches)


def conform_rows(
    target: WriteTarget,
    sent: pa.Table,
    columns: Collection[str] | None = None,
    *,
    stored: Collection[str] = (),
) -> pa.Table:
    """Every column of the table. Given `columns`, the others are null, even if required."""
    arrow = target.schema.arrow
    names = None if columns is None else list(columns)
    known = coerce_rows(consolidate(sent), target.schema, names, stored=stored)
    filled = [
        known[field.name] if field.name in known.column_names else pa.nulls(len(sent), field.type)
        for field in arrow
    ]
    return pa.table(filled, schema=arrow)


def row_kinds(target: WriteTarget, sent: pa.Table, rows: pa.Table) -> Any:
    """Which rows are delete markers. The table need not have the column that says so."""
    deleted: Mask = marked_as_deleted(rows, target.config.merging)
    if IS_DELETED in sent.column_names and IS_DELETED not in rows.column_names:
        deleted |= to_mask(cast_losslessly(sent[IS_DELETED], pa.bool_(), IS_DELETED))
    return np.where(deleted, np.int8(VersionKind.DELETE), np.int8(VersionKind.ROW))


def check_ordering(target: WriteTarget, rows: pa.Table, origins: Numbers | None = None) -> None:
    for name in target.reader.ordering:
        values = column_at(rows, name)
        if values.null_count:
            row = int(np.argmax(np.asarray(values.is_null())))
            number = row if origins is None else origins[row]
            raise InvalidRequestError(f'the ordering column "{name}" is null in row {number}')


def require_columns(sent: pa.Schema, names: Sequence[str], role: str) -> None:
    for name in names:
        if type_at(sent, name) is None:
            raise SchemaMismatchError(f'the rows lack the {role} column "{name}"')


def parse_keys(
    config: TableConfig, keys: Sequence[tuple[str, str | None]]
) -> tuple[AnyArray, list[str], Indices]:
    """The record keys, the distinct partition paths, and each key's place among those."""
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


def stored_rows(
    target: WriteTarget, found: StoredVersions, wanted: Mask
) -> tuple[pa.Table, Indices]:
    """The live rows with the keys of the wanted batch rows, and for each its batch row."""

    def read(task: tuple[int, Indices]) -> list[tuple[pa.Table, Indices]]:
        place, members = task
        versions = chosen[members]
        keys = take(found.versions, versions)[KEY]
        parts = []
        for rows in read_slice(
            target.reader, found.slices[place], keys=KeyRun.from_keys(keys.unique())
        ):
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


def current_rows(
    target: WriteTarget, found: StoredVersions, wanted: Mask
) -> tuple[pa.Table, Indices]:
    """As `stored_rows`, in the batch's order, and with only the best of any duplicates."""
    rows, owners = stored_rows(target, found, wanted)
    by_age = np.asarray(pc.sort_indices(rows[COMMIT_TIME])).astype(np.int64)
    versions = take(target.reader.build_versions(rows, rows[RECORD_KEY], VersionKind.ROW), by_age)
    present, codes = np.unique(owners[by_age], return_inverse=True)
    best = by_age[RecordMerger.from_versions(versions, codes, len(present)).winners]
    return take(rows.select([*target.schema.arrow.names, RECORD_KEY]), best), present


def refuse_collisions(target: WriteTarget, batch: KeyedBatch, *, with_stored: bool = True) -> None:
    """Hudi does not escape composite keys, so two different ones can spell the same string."""
    ambiguous = batch.ambiguous(target)
    if not ambiguous.any():
        return
    # A delete by record key names the string itself, and has no key columns to compare.
    has_columns = to_mask(column_at(batch.rows, target.config.key[0]).is_valid())
    doubtful = batch.select(np.flatnonzero(ambiguous & has_columns))
    codes, _ = doubtful.identities()
    _, firsts = np.unique(codes, return_index=True)
    _compare(target, doubtful, take(doubtful.rows, firsts[codes]), "another row of the call")
    if with_stored:
        distinct = doubtful.select(firsts)
        everything = np.ones(len(firsts), np.bool_)
        rows, owners = stored_rows(target, distinct.look_up(target), everything)
        _compare(target, distinct.select(owners), rows, "a stored row")


def _compare(target: WriteTarget, batch: KeyedBatch, others: pa.Table, where: str) -> None:
    for name in target.config.key:
        same = to_mask(pc.equal(column_at(batch.rows, name), column_at(others, name)))
        if not same.all():
            row = int(np.argmin(same))
            raise InvalidRequestError(
                f'row {batch.origins[row]} differs from {where} in the key column "{name}", '
                f'but both spell the record key "{batch.rows[RECORD_KEY][row]}"'
            )
