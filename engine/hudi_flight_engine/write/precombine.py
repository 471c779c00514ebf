"""Checking incoming rows, and precombining them: keeping one row for each key.

The winner of a key is the row with the highest ordering value, and among equals the last one sent.

A *step* is as many rows as a write may hold at once, `MemoryBudget.step_bytes`. A larger write is
checked a step at a time, and shuffled to disk by key. It is then planned in batches that each have
all the rows of their keys.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import (
    Indices,
    Mask,
    group_positions,
    join_chunks,
    top_level_columns,
)
from hudi_flight_engine.arrow.binary import factorize_strings
from hudi_flight_engine.config.property_rules import TableDefinition, new_config
from hudi_flight_engine.config.table_config import ATTRIBUTES_COPY, TableConfig
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.keygen.generator import check_key_columns, possible_key_formats
from hudi_flight_engine.keygen.generator_types import generator_properties
from hudi_flight_engine.keygen.partition_paths import possible_path_formats
from hudi_flight_engine.read.file_group_reader import check_mergeable
from hudi_flight_engine.read.merger import (
    KIND,
    LOWEST_RANK,
    NONE,
    PartialUpdateMerger,
    RecordMerger,
    VersionKind,
    find_missing_values,
    rank_versions,
)
from hudi_flight_engine.runtime.sorting import Shuffle
from hudi_flight_engine.runtime.spool import RowData, read_in_steps, read_whole
from hudi_flight_engine.schema.attributes_copy import with_copied_attributes
from hudi_flight_engine.schema.coercion import coerce_rows
from hudi_flight_engine.schema.columns import IS_DELETED, RECORD_KEY
from hudi_flight_engine.schema.evolution import evolve_schema
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.timeline.instants import END_OF_TIME
from hudi_flight_engine.write.batch import (
    KeyedBatch,
    check_ordering,
    find_row_kinds,
    parse_keys,
    refuse_key_collisions,
    tag_batch,
    to_table_columns,
)
from hudi_flight_engine.write.column_rules import (
    check_not_null,
    evaluate_defaults,
    with_defaults,
)
from hudi_flight_engine.write.plan import WriteTarget, repeated_key_warnings
from hudi_flight_engine.write.request import (
    DeleteByKey,
    StaticOverwrite,
    TableChange,
    WriteRows,
    require_columns,
)

# A batch that goes to disk gets these columns too. No column of a table has a space in its name.
_KIND, _PATH, _NUMBER = "the kind", "the path", "the row number"
_ROW_NUMBER_IN_MESSAGE = re.compile(r"(?:^|(?<= in ))row (\d+)")
_INPUT_BYTES_PER_BUCKET = 16 << 20
"""The keys of this much input, which may be compressed, are counted in memory at a time."""
_JOINED_BYTES = 64 << 20
"""Up to this, rows are joined into one chunk, from which each file's are gathered in one pass."""

Checked = TypeVar("Checked")


def precombine(target: WriteTarget, change: WriteRows | DeleteByKey) -> Iterable[KeyedBatch]:
    """Return the checked rows of an upsert or delete, in batches with one row for each key."""
    if isinstance(change, DeleteByKey):
        return [keep_winners(target, _check_keys(target, change.keys))]
    if change.batch_sizes:
        return [_precombine_stream(target, change)]
    if not needs_steps(target, change):
        rows = read_whole(change.data)
        rows = join_chunks(rows) if change.data.nbytes <= _JOINED_BYTES else rows
        return [check_rows(target, change, rows)]
    return batches_in_steps(target, change.data, partial(check_rows, target, change))


def needs_steps(target: WriteTarget, change: TableChange) -> bool:
    """Whether a change brings too many rows to plan at once."""
    if not isinstance(change, WriteRows | StaticOverwrite):
        return False
    return change.data.nbytes > target.runtime.memory.step_bytes


def keep_winners(
    target: WriteTarget, batch: KeyedBatch, key_numbers: tuple[Indices, int] | None = None
) -> KeyedBatch:
    """Keep each key's winner, in the order sent.

    In a table with a partial update mode, the losers fill its gaps.
    """
    codes, count = key_numbers or batch.number_keys()
    if count == len(codes):
        return batch
    merger = RecordMerger.from_versions(batch.versions, codes, count)
    num_repeats = len(codes) - count
    if not target.config.merge_rules.partial_update_mode:
        return replace(batch.select(np.sort(merger.winners)), num_repeats=num_repeats)
    missing = find_missing_values(batch.rows, target.config.merge_rules, target.schema)
    merged = PartialUpdateMerger(merger, missing).merge_log_versions()
    merged = merged[np.argsort(merged.winners)]
    return replace(
        batch.select(merged.winners), rows=merged.gather(batch.rows), num_repeats=num_repeats
    )


# Checking rows


def check_rows(target: WriteTarget, change: WriteRows, sent: pa.Table) -> KeyedBatch:
    """Check some rows of an append, upsert or delete. All but an append's are precombined."""
    if change.operation == "append":
        return _check_appended_rows(target, sent)
    if change.operation == "delete":
        return keep_winners(target, _check_deleted_rows(target, sent))
    return keep_winners(target, _check_upserted_rows(target, sent, change.partial_columns(target)))


def check_whole_rows(target: WriteTarget, sent: pa.Table) -> KeyedBatch:
    """Check rows that are written with all their columns."""
    rows = to_table_columns(target, with_defaults(sent, target.defaults))
    batch = KeyedBatch.from_rows(target, rows, find_row_kinds(target, sent, rows))
    check_ordering(target, rows)
    check_not_null(target.schema, rows, batch.is_row)
    target.check_partitions(batch.paths)  # the commit does too, but planning them all takes long
    return batch


def _check_appended_rows(target: WriteTarget, sent: pa.Table) -> KeyedBatch:
    batch = check_whole_rows(target, sent)
    markers = np.flatnonzero(~batch.is_row)
    if len(markers):
        raise InvalidRequestError(f"row {markers[0]} is a delete marker, which needs an upsert")
    refuse_key_collisions(target, batch)
    return batch


def _check_upserted_rows(
    target: WriteTarget, sent: pa.Table, partial_columns: pa.Schema | None
) -> KeyedBatch:
    config = target.config
    if not config.key:
        raise InvalidRequestError("an upsert needs a table with a key; append the rows instead")
    if partial_columns is None:
        return _check_can_merge(target, check_whole_rows(target, sent))
    require_columns(sent.schema, config.key, "key")
    # Only new keys keep these defaults. Stored rows put their own values in their place.
    sent_names = {*partial_columns.names, *target.defaults}
    names = [name for name in target.schema.arrow.names if name in sent_names]
    rows = to_table_columns(target, with_defaults(sent, target.defaults), names)
    if set(top_level_columns(*target.reader.ordering)) <= set(names):
        check_ordering(target, rows)
    kinds = find_row_kinds(target, sent, rows)
    batch = KeyedBatch.from_rows(target, rows, kinds, has_partition=not config.global_keys)
    return _check_can_merge(target, batch)


def _check_deleted_rows(target: WriteTarget, sent: pa.Table) -> KeyedBatch:
    config, ordering = target.config, target.reader.ordering
    if not config.key:
        raise InvalidRequestError(
            "a delete by rows needs a table with a key; delete by filter instead"
        )
    if not any(name in sent.column_names for name in top_level_columns(*ordering)):
        ordering = ()
    partition_by = () if config.global_keys else config.partition_by
    require_columns(sent.schema, config.key, "key")
    require_columns(sent.schema, ordering, "ordering")

    names = top_level_columns(*config.key, *partition_by, *ordering)
    rows = to_table_columns(target, sent, names, stored=names)
    if ordering:
        check_ordering(target, rows)
    kind = VersionKind.DELETE if ordering else VersionKind.UNORDERED_DELETE
    batch = KeyedBatch.from_rows(target, rows, kind, has_partition=not config.global_keys)
    return _check_can_merge(target, batch)


def _check_keys(target: WriteTarget, keys: Sequence[tuple[str, str | None]]) -> KeyedBatch:
    record_keys, paths, codes = parse_keys(target.config, keys)
    rows = to_table_columns(target, pa.table({RECORD_KEY: record_keys}), ())
    batch = KeyedBatch(
        rows.append_column(RECORD_KEY, record_keys),
        target.reader.build_versions(rows, record_keys, VersionKind.UNORDERED_DELETE),
        paths,
        codes,
        np.arange(len(keys)),
        target.config.global_keys,
    )
    return _check_can_merge(target, batch)


def _check_can_merge(target: WriteTarget, batch: KeyedBatch) -> KeyedBatch:
    check_mergeable(target.reader)
    refuse_key_collisions(target, batch)
    return batch


# Writes that take several steps


def batches_in_steps(
    target: WriteTarget,
    data: RowData,
    check: Callable[[pa.Table], KeyedBatch],
    *,
    one_per_key: bool = True,
) -> Iterator[KeyedBatch]:
    """Check rows a step at a time, and yield batches that each have all the rows of their keys.

    Without `one_per_key`, as for an append, rows keep their order, and only those whose keys may
    collide are brought together.
    """
    step_bytes = target.runtime.memory.step_bytes
    if data.nbytes <= step_bytes:
        yield check(read_whole(data))
        return
    shuffle, num_repeats = None, 0
    for first, batch in check_in_steps(data, step_bytes, check):
        batch = replace(batch, row_numbers=batch.row_numbers + np.int64(first))
        num_repeats += batch.num_repeats
        if not target.config.key:
            yield batch
            continue
        if not one_per_key:
            is_ambiguous = batch.has_ambiguous_key(target)
            yield batch.select_if(~is_ambiguous)
            batch = batch.select_if(is_ambiguous)
        if batch.num_rows:
            shuffle = shuffle or Shuffle(data.nbytes, step_bytes * 3 // 4)
            shuffle.add(_pack(batch), batch.rows[RECORD_KEY])
    for rows in shuffle or ():
        batch = _unpack(target, rows)
        refuse_key_collisions(target, batch, with_stored=False)
        batch = keep_winners(target, batch) if one_per_key else batch
        yield replace(batch, num_repeats=batch.num_repeats + num_repeats)
        num_repeats = 0


def check_in_steps(
    data: RowData, step: int, check: Callable[[pa.Table], Checked]
) -> Iterator[tuple[int, Checked]]:
    """Yield each step's first row number and checked rows. Errors count rows from the start."""
    first = 0
    for rows in read_in_steps(data, step):
        try:
            checked = check(rows)
        except (InvalidRequestError, SchemaMismatchError) as error:
            raise type(error)(shift_row_number(str(error), first)) from error
        yield first, checked
        first += rows.num_rows


def find_row_number(message: str) -> int | None:
    """Return the number of the row that an error message names, if it names one."""
    match = _ROW_NUMBER_IN_MESSAGE.search(message)
    return int(match[1]) if match else None


def shift_row_number(message: str, first: int) -> str:
    """Add `first` to the number of the row that an error message names."""
    return _ROW_NUMBER_IN_MESSAGE.sub(
        lambda match: f"row {first + int(match[1])}", message, count=1
    )


def _pack(batch: KeyedBatch) -> pa.Table:
    rows = batch.rows.append_column(_KIND, batch.versions[KIND])
    rows = rows.append_column(_PATH, pa.array(batch.paths, pa.string()).take(batch.path_codes))
    return rows.append_column(_NUMBER, pa.array(batch.row_numbers))


def _unpack(target: WriteTarget, packed: pa.Table) -> KeyedBatch:
    rows = packed.drop_columns([_KIND, _PATH, _NUMBER])
    kinds, row_numbers = np.asarray(packed[_KIND]), np.asarray(packed[_NUMBER])
    return KeyedBatch.from_keyed_rows(target, rows, kinds, packed[_PATH], row_numbers)


# Several batches of a stream in one commit


class DependentBatchesError(Exception):
    """Some batches take values from the rows that earlier ones leave, so need commits between."""

    def __init__(self, starts: list[int]) -> None:
        self.starts = starts
        """The batches, after the first, that must begin a commit."""


def _precombine_stream(target: WriteTarget, change: WriteRows) -> KeyedBatch:
    """Reduce a stream's batches to the outcome of upserting them one after another.

    For most keys that is the winner of all their rows. But a delete leaves no tombstone, so a row
    in a later batch applies even if its ordering value is lower.
    """
    partial_columns = change.partial_columns(target)
    rows = read_whole(change.data)
    rows = rows if needs_steps(target, change) else join_chunks(rows)
    batch = _check_upserted_rows(target, rows, partial_columns)
    owners = np.repeat(np.arange(len(change.batch_sizes)), change.batch_sizes)
    codes, count = batch.number_keys()
    if count == len(codes):
        return batch
    is_repeated = np.bincount(codes)[codes] > 1
    meets_delete = is_repeated & np.isin(codes, codes[~batch.is_row])
    # A null struct drops the stored fields that a partial upsert does not send.
    has_struct = partial_columns is not None and any(map(pa.types.is_struct, partial_columns.types))
    if target.config.merge_rules.partial_update_mode or has_struct:
        _check_independent(codes[is_repeated], owners[is_repeated])
    elif partial_columns is not None:
        _check_independent(codes[meets_delete], owners[meets_delete])
    elif meets_delete.any():
        return _replay_batches(target, batch, codes, owners)
    return keep_winners(target, batch, (codes, count))


def _replay_batches(
    target: WriteTarget, batch: KeyedBatch, codes: Indices, owners: Indices
) -> KeyedBatch:
    """Apply the batches in turn to the stored ordering values, and keep each key's last change.

    `codes` number the keys of the rows, and `owners` their batches.
    """
    distinct, pairs = np.unique(owners * len(codes) + codes, return_inverse=True)
    winners = np.sort(RecordMerger.from_versions(batch.versions, pairs, len(distinct)).winners)
    batch, codes, owners = batch.select(winners), codes[winners], owners[winners]
    is_row = batch.is_row

    _, chosen = np.unique(codes, return_index=True)
    locations = tag_batch(target, batch.select(chosen)).locations
    stored, is_live = locations.found, locations.version_is_live
    all_ranks = rank_versions(pa.concat_tables([stored.versions, batch.versions]))
    stored_ranks, ranks = np.split(all_ranks, [stored.versions.num_rows])
    to_beat = np.full(len(chosen), LOWEST_RANK)
    np.maximum.at(to_beat, stored.rows[is_live], stored_ranks[is_live])

    chosen[codes[is_row]] = np.flatnonzero(is_row)  # even a late row folds duplicates into one
    was_deleted: Mask = np.zeros(len(chosen), np.bool_)
    for _, members in group_positions(owners):
        applied = members[ranks[members] >= to_beat[codes[members]]]
        keys = codes[applied]
        chosen[keys] = applied
        to_beat[keys] = np.where(is_row[applied], ranks[applied], LOWEST_RANK)
        was_deleted[keys] |= ~is_row[applied]
    return replace(batch.select(chosen), stored=stored, never_late=was_deleted)


def _check_independent(codes: Indices, owners: Indices) -> None:
    """Raise `DependentBatchesError` if one of these keys is in two batches."""
    order = np.argsort(codes, kind="stable")
    codes, owners = codes[order], owners[order]
    follows = np.flatnonzero((codes[1:] == codes[:-1]) & (owners[1:] != owners[:-1]))
    depends_on = np.full(owners.max(initial=0) + 1, NONE)
    np.maximum.at(depends_on, owners[follows + 1], owners[follows])
    starts = [0]
    for number, earlier in enumerate(depends_on.tolist()):
        if earlier >= starts[-1]:
            starts.append(number)
    if len(starts) > 1:
        raise DependentBatchesError(starts[1:])


# Checking rows with no table at hand


class RowChecker:
    """Takes the rows of one write piece by piece, and raises what the write would refuse.

    It needs no storage, so it serves a client that cannot open the table, as in
    `hudi-flight load --dry-run`.

    `table` is the properties of a table that exists, or the definition of one that the write
    would create. `input_bytes` is roughly the size of all the rows.
    """

    def __init__(
        self,
        table: Mapping[str, str] | TableDefinition,
        table_columns: pa.Schema,
        row_columns: pa.Schema,
        *,
        operation: str,
        merge_schema: bool,
        drop_unknown_columns: bool,
        input_bytes: int,
    ) -> None:
        if isinstance(table, TableDefinition):
            config = _new_table_config(table, row_columns)
        else:
            config = TableConfig(table)
        schema = TableSchema.from_arrow(table_columns, "table")
        if copy := config.text(ATTRIBUTES_COPY):
            schema = with_copied_attributes(schema, copy, END_OF_TIME)
        self._defaults = evaluate_defaults(schema, datetime.now(UTC))
        self._schema = evolve_schema(
            schema,
            row_columns,
            merge=merge_schema,
            drop_unknown=drop_unknown_columns,
            protected=[*config.key, *config.partition_by],
            allow_on_read=True,
        ).schema
        self._may_delete = operation == "delete" or IS_DELETED in row_columns.names
        self._repeats: _RepeatedKeyCounter | None = None
        if config.key and operation != "append":
            self._repeats = _RepeatedKeyCounter(config, self._schema.arrow, input_bytes)

    def add(self, rows: pa.Table) -> None:
        rows = coerce_rows(with_defaults(rows, self._defaults), self._schema)
        if not self._may_delete:
            check_not_null(self._schema, rows)
        if self._repeats and rows.num_rows:
            self._repeats.add(rows)

    def warnings(self) -> tuple[str, ...]:
        """Return the warnings that the write would give. Call it once, after the last rows."""
        return repeated_key_warnings(self._repeats.count() if self._repeats else 0)


def _new_table_config(definition: TableDefinition, columns: pa.Schema) -> TableConfig:
    """Return the configuration of a new table, or refuse it as creating the table would."""
    defaults = generator_properties(definition.key, definition.partition_by, definition.version)
    config = new_config(definition, defaults, {})
    check_key_columns(config, TableSchema.from_arrow(columns, "table").arrow)
    return config


class _RepeatedKeyCounter:
    """Counts the rows that repeat the key of another. The keys are spilled to disk."""

    def __init__(self, config: TableConfig, schema: pa.Schema, input_bytes: int) -> None:
        # Every format that a table may give its keys and paths tells the same ones apart.
        self._key_format = possible_key_formats(config, schema)[0]
        self._path_format = None if config.global_keys else possible_path_formats(config, schema)[0]
        self._shuffle = Shuffle(input_bytes, _INPUT_BYTES_PER_BUCKET)
        self._num_rows = 0

    def add(self, rows: pa.Table) -> None:
        try:
            keys = self._key_format.format(rows, strict=True)
        except InvalidRequestError as error:
            raise InvalidRequestError(shift_row_number(str(error), self._num_rows)) from None
        if self._path_format:
            paths, codes = self._path_format.format(rows, strict=False)
            folders = pa.array(paths, pa.string()).take(codes)
            keys = pc.call_function("binary_join_element_wise", [folders, keys, "\0"])
        self._shuffle.add(pa.table({"key": keys}), keys)
        self._num_rows += rows.num_rows

    def count(self) -> int:
        num_distinct = sum(factorize_strings(bucket["key"])[1] for bucket in self._shuffle)
        return self._num_rows - num_distinct
