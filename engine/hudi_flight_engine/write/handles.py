"""Write handles, which turn the edit of one file group into a base file or a log file.

A log file has Parquet data blocks (Avro in table version 6) and delete blocks, with the record
positions of their entries where those are known. In a table with change data capture, a rewrite
also leaves a change log, from which Spark's change query learns what it changed. Spark works out
the changes of new file groups and of log files by itself.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Indices,
    Mask,
    filter_rows,
    positions_in,
    rebatch,
    repeat_value,
    take,
)
from hudi_flight_engine.arrow.binary import numbered_strings
from hudi_flight_engine.commit.index_update import IndexUpdate
from hudi_flight_engine.commit.markers import NewFile
from hudi_flight_engine.config.table_config import MIB, bloom_settings
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.avro_blocks import encode_data_block
from hudi_flight_engine.format.bloom import BloomBuilder
from hudi_flight_engine.format.delete_blocks import encode_deletes
from hudi_flight_engine.format.file_names import BaseName, LogName, log_token
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block
from hudi_flight_engine.format.parquet_writer import (
    ParquetOptions,
    encode_parquet_block,
    write_parquet,
)
from hudi_flight_engine.metadata.record_index import KeyEvent
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.merger import KEY, marked_as_deleted, select_ordering
from hudi_flight_engine.read.record_positions import (
    positions_header,
    positions_of,
    sort_by_position,
    with_positions,
)
from hudi_flight_engine.read.written_keys import take_written_rows
from hudi_flight_engine.runtime.spill import RowSet
from hudi_flight_engine.schema.coercion import select_fields, to_storage_types
from hudi_flight_engine.schema.columns import (
    COMMIT_TIME,
    FILE_NAME,
    META_FIELDS,
    PARTITION_PATH,
    RECORD_KEY,
    SEQUENCE_NUMBER,
)
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.file_system_view import DataFile, FileSlice, LogFile
from hudi_flight_engine.write.plan import FileGroupEdit, WriteTarget

_BLOCK_BYTES = 24 * MIB
"""The most rows in a log block, which a reader decodes whole."""
_CDC_MODE = "hoodie.table.cdc.supplemental.logging.mode"
_CDC_COLUMNS = {
    "DATA_BEFORE_AFTER": ["op", "ts_ms", "before", "after"],
    "DATA_BEFORE": ["op", "record_key", "before"],
    "OP_KEY_ONLY": ["op", "record_key"],
}


class FileSink(Protocol):
    """What takes the files of a write: an `InflightCommit`, or a transaction's workspace."""

    time: str
    token: str
    indexes: IndexUpdate | None

    def output(
        self, partition: str, name: BaseName | LogName | str
    ) -> AbstractContextManager[pa.NativeFile]: ...


@dataclass
class WriteHandle:
    """Writes the one data file of an edit, and tells the indexes of its rows and keys."""

    target: WriteTarget
    sink: FileSink
    edit: FileGroupEdit
    number: int
    """Its position among the commit's edits, which keeps sequence numbers apart."""
    _num_outdated: int = 0
    """How many stored rows a rewrite has left out, because they are updated or deleted."""
    _outdated_rows: list[pa.Table] = field(default_factory=list)
    """Those rows themselves, if a change log needs them."""
    _rows: list[pa.Table] | None = None
    """The rows of the file, if `prepare_together` has gathered them."""
    _content: pa.Buffer | None = None
    """The whole file, if `prepare_together` has encoded it."""
    _num_rows: int = 0

    def __post_init__(self) -> None:
        self._name = _name_data_file(self.target, self.edit, self.sink)

    @staticmethod
    def prepare_together(handles: Sequence["WriteHandle"]) -> None:
        """Encode small files in memory, taking each step for all of them before the next.

        With a row or two in each file, much of the time goes into loading a step's code into the
        processor's cache. In this order that happens only once.
        """
        for handle in handles:
            if not handle._keeps_rows:  # the stored rows may be large once they are decoded
                handle._rows = list(handle._gather_rows())
        for handle in handles:
            content = pa.BufferOutputStream()
            handle._encode(content)
            handle._content = content.getvalue()

    def write(self) -> WriteStat:
        """Write the file, and return its entry for the commit metadata."""
        edit = self.edit
        with self.sink.output(edit.partition, self._name) as file:
            if self._content is None:
                self._encode(file)
            else:
                file.write(self._content)
            size = file.tell()
        if edit.current and not edit.rewrite:
            return self._build_log_stat(edit.current, size)
        return self._finish_base_file(size)

    def _gather_rows(self) -> Iterable[pa.Table]:
        """Return the rows of the file, with their meta columns. They are loaded lazily."""
        edit, name = self.edit, self._name
        if self.sink.indexes:
            for removals in edit.removals:
                self._record_key_event(removals[KEY], KeyEvent.REMOVED)
        if isinstance(name, LogName):
            return self._collect_statistics(self._stamp_new_rows(keep_positions=True))
        rows = self._collect_statistics(chain(self._carry_over_rows(), self._stamp_new_rows()))
        return self.target.written_keys.track_base_file(DataFile(edit.partition, name, 0), rows)

    def _encode(self, file: pa.NativeFile) -> None:
        edit, name = self.edit, self._name
        rows = self._gather_rows() if self._rows is None else self._rows
        if isinstance(name, BaseName):
            self._num_rows = write_parquet_rows(self.target, file, self._constants(str(name)), rows)
        elif edit.current:
            self._write_data_blocks(file, DataFile(edit.partition, name, 0), edit.current, rows)
            if edit.removals.parts:
                self._write_delete_blocks(file, edit.current)

    def _finish_base_file(self, size: int) -> WriteStat:
        """Write the change log, if the file needs one, and describe both."""
        edit = self.edit
        stat = self._build_stat(
            size,
            num_writes=self._num_rows,
            num_deletes=self._num_outdated - len(edit.updates),
            previous=edit.current.base_instant if edit.current else "",
            base_file=str(edit.current.base.name) if edit.current and edit.current.base else "",
        )
        if not (self._captures_changes and edit.current and self._changes_rows):
            return stat
        before = pa.concat_tables(
            [self.target.reader.full_schema.empty_table(), *self._outdated_rows]
        )
        return replace(stat, change_logs=_write_change_log(self.target, self.sink, edit, before))

    def _build_log_stat(self, current: FileSlice, size: int) -> WriteStat:
        edit, is_compacting = self.edit, current.group in self.target.pending.compactions
        return self._build_stat(
            size,
            num_writes=len(edit.inserts) + len(edit.updates),
            num_deletes=len(edit.removals),
            previous=_base_instant(self.target, current),
            base_file=str(current.base.name) if current.base and not is_compacting else "",
            log_files=tuple(map(str, [*_list_earlier_logs(self.target, current), self._name])),
        )

    def _write_data_blocks(
        self, file: pa.NativeFile, log: LogFile, current: FileSlice, tables: Iterable[pa.Table]
    ) -> None:
        parts = self.edit.updates.parts + self.edit.inserts.parts
        if len(parts) != 1 or parts[0].nbytes > _BLOCK_BYTES:
            tables = rebatch(tables, _BLOCK_BYTES)
        for rows, positions in map(sort_by_position, tables):
            kind, content = self._encode_rows(rows)
            # A stored delete marker that a partial upsert has kept makes a delete of the row.
            are_rows = not marked_as_deleted(rows, self.target.config.merge_rules).any()
            header = self._build_header(current, kind, positions if are_rows else None)
            start = file.tell()
            file.write(frame_block(kind, header, content))
            if are_rows:
                self.target.written_keys.track_block(log, range(start, file.tell()), rows)

    def _write_delete_blocks(self, file: pa.NativeFile, current: FileSlice) -> None:
        for removals, positions in map(sort_by_position, rebatch(self.edit.removals, _BLOCK_BYTES)):
            # Carrying the stored ordering value, a delete beats that row and no later one.
            ordering = select_ordering(removals)
            values = None
            if ordering.num_columns == 1:
                values = ordering.column(0).cast(self.target.reader.stored_ordering_types[0])
            deletes = encode_deletes(removals[KEY], self.edit.partition, values)
            header = self._build_header(current, BlockType.DELETE, positions)
            file.write(frame_block(BlockType.DELETE, header, deletes))

    def _build_header(
        self, current: FileSlice, kind: BlockType, positions: Indices | None
    ) -> dict[Header, str]:
        time = self.sink.time
        header = {Header.INSTANT: time, Header.SCHEMA: self.target.schema.avro_with_meta}
        if positions is not None:
            header |= positions_header(self.target.reader, current, kind, time, positions)
        return header

    def _encode_rows(self, rows: pa.Table) -> tuple[BlockType, bytes | memoryview]:
        schema, constants = self.target.schema, self._constants(self.edit.file_id)
        # Hudi 0.15 cannot read a Parquet block once one of its columns has a wider type.
        if self.target.config.version == 6:
            for name, value in constants.items():
                rows = rows.append_column(name, repeat_value(value, rows.num_rows))
            rows = to_storage_types(rows.select(self.target.reader.full_schema.names), schema)
            return BlockType.AVRO, encode_data_block(rows, schema.avro_with_meta)
        options = _parquet_options(self.target, constants)
        content = encode_parquet_block(options, to_storage_types(rows, schema))
        return BlockType.PARQUET, memoryview(content)

    def _carry_over_rows(self) -> Iterator[pa.Table]:
        """Yield the stored rows that a rewrite keeps.

        They keep their commit time too, so incremental reads do not see them again.
        """
        if self.edit.current is None:
            return
        written = self._written_schema.names
        needs_all = bool(self.edit.outdated or self._captures_changes)
        stored = self._read_stored_rows(self.edit.current, needs_all)
        if not (self.edit.may_remove or self.edit.updates.parts):
            yield from (rows.select(written) for rows in stored)
            return
        is_outdated = self.edit.outdated or match_changed_keys(self.edit)
        for rows in stored:
            outdated = is_outdated(rows)
            self._num_outdated += int(outdated.sum())
            if self._captures_changes and outdated.any():
                self._outdated_rows.append(filter_rows(rows, outdated))
            if self.edit.outdated and self.sink.indexes:
                self._record_key_event(
                    rows[RECORD_KEY].filter(pa.array(outdated)), KeyEvent.REMOVED
                )
                self._record_key_event(rows[RECORD_KEY].filter(pa.array(~outdated)), KeyEvent.KEPT)
            yield filter_rows(rows.select(written), ~outdated)

    def _read_stored_rows(self, current: FileSlice, needs_all: bool) -> Iterable[pa.Table]:
        """Read the live rows, with the columns that a rewrite copies or else with all."""
        reader, base = self.target.reader, current.base
        if base and not (current.logs or needs_all) and (kept := take_written_rows(reader, base)):
            return [kept]
        columns = reader.full_schema if needs_all else self._written_schema
        return chain.from_iterable(open_slice(reader, current, columns.names))

    def _stamp_new_rows(self, *, keep_positions: bool = False) -> Iterator[pa.Table]:
        """Yield the updated and inserted rows, with their meta columns."""
        time, first = self.sink.time, 0
        own_names = self.target.schema.arrow.names
        for rows in self.edit.updates + self.edit.inserts:
            count = rows.num_rows
            sequence = numbered_strings(f"{time}_{self.number}_", first, count)
            # In a table with no key, a row is known by where it was first written.
            given = rows[RECORD_KEY]
            keys = sequence if given.null_count else given
            self._record_key_event(
                keys, KeyEvent.KEPT if first < len(self.edit.updates) else KeyEvent.ADDED
            )
            stamped = rows.select(own_names).add_column(0, RECORD_KEY, keys)
            stamped = stamped.add_column(0, SEQUENCE_NUMBER, sequence)
            if self._keeps_rows:
                times = repeat_value(pa.scalar(time, pa.string()), count)
                stamped = stamped.add_column(0, COMMIT_TIME, times)
            if not stamped.schema.equals(self._written_schema):
                stamped = select_fields(stamped, self._written_schema)
            yield with_positions(stamped, positions_of(rows)) if keep_positions else stamped
            first += count

    def _collect_statistics(self, tables: Iterable[pa.Table]) -> Iterable[pa.Table]:
        name, indexes = self._name, self.sink.indexes
        if not indexes:
            return tables
        constants = self._constants(str(name) if isinstance(name, BaseName) else name.file_id)
        return indexes.track_ranges((self.edit.partition, str(name)), constants, tables)

    def _record_key_event(self, keys: AnyArray, event: KeyEvent) -> None:
        if self.sink.indexes:
            self.sink.indexes.track_keys(keys, event, self.edit.group)

    def _constants(self, file_name: str) -> dict[str, str]:
        """The columns that have one value in the whole file."""
        location = location_columns(self.edit.partition, file_name)
        return location if self._keeps_rows else location | {COMMIT_TIME: self.sink.time}

    @property
    def _written_schema(self) -> pa.Schema:
        return _schema_without(self.target.schema, tuple(self._constants("")))

    def _build_stat(self, size: int, **details: Any) -> WriteStat:
        edit = self.edit
        return WriteStat(
            *edit.group,
            str(self._name),
            size,
            num_inserts=len(edit.inserts),
            num_updates=len(edit.updates),
            **details,
        )

    @property
    def _keeps_rows(self) -> bool:
        return self.edit.current is not None and self.edit.rewrite

    @property
    def _captures_changes(self) -> bool:
        return self.target.config.captures_changes and self.edit.logs_changes

    @property
    def _changes_rows(self) -> bool:
        return bool(self._num_outdated or len(self.edit.inserts))


def name_data_files(
    target: WriteTarget, edits: Iterable[FileGroupEdit], sink: FileSink
) -> Iterator[NewFile]:
    """Yield the files that the handles of these edits will write, apart from change logs."""
    return ((edit.partition, _name_data_file(target, edit, sink)) for edit in edits)


def _name_data_file(target: WriteTarget, edit: FileGroupEdit, sink: FileSink) -> BaseName | LogName:
    current, time = edit.current, sink.time
    if current is None or edit.rewrite:
        return BaseName(edit.file_id, time, sink.token)
    if target.config.version > 6:
        return LogName(current.file_id, time)
    version = 1 + max((log.version for log in _list_earlier_logs(target, current)), default=0)
    return LogName(current.file_id, _base_instant(target, current), version, log_token(time))


def _list_earlier_logs(target: WriteTarget, current: FileSlice) -> list[LogName]:
    """The slice's logs, where the commit names them: in version 6, and for change capture."""
    if target.config.version > 6 and not target.config.captures_changes:
        return []
    completion, since = target.snapshot.state.history.completion, _base_instant(target, current)
    return [log.name for log in current.logs if completion(log.name.instant) >= since]


def _base_instant(target: WriteTarget, current: FileSlice) -> str:
    """The base instant of the slice that a new log joins: that of a pending compaction, if any."""
    since = target.pending.compactions.get(current.group) or current.base_instant
    # A workspace does not know of a compaction that was pending at its snapshot and is done now.
    return max(since, current.files[-1].name.instant) if target.config.version == 6 else since


def write_parquet_rows(
    target: WriteTarget, sink: pa.NativeFile, constants: dict[str, str], tables: Iterable[pa.Table]
) -> int:
    """Write a base file, adding the columns in `constants`. Returns the number of rows."""
    options, bloom = _parquet_options(target, constants), bloom_settings(target.config)
    stored = (to_storage_types(rows, target.schema) for rows in tables)
    return write_parquet(sink, options, stored, bloom and BloomBuilder(*bloom))


def _parquet_options(target: WriteTarget, constants: dict[str, str]) -> ParquetOptions:
    is_local = target.context.storage.is_local
    return ParquetOptions(target.schema.file_schema, target.config.codec, constants, is_local)


@lru_cache(maxsize=64)
def _schema_without(schema: TableSchema, constants: tuple[str, ...]) -> pa.Schema:
    return pa.schema(one for one in (*META_FIELDS, *schema.arrow) if one.name not in constants)


def location_columns(partition: str, file_name: str) -> dict[str, str]:
    """The values of the meta columns that say which file a row is in."""
    return {PARTITION_PATH: partition, FILE_NAME: file_name}


def match_changed_keys(edit: FileGroupEdit) -> Callable[[pa.Table], Mask]:
    """Return a test for the stored rows whose keys the edit updates or removes."""

    def outdated(rows: pa.Table) -> Mask:
        found = np.zeros(rows.num_rows, np.bool_)
        if len(changed):
            found[changed.matches_in(rows[RECORD_KEY])[0]] = True
        return found

    # The copy frees the other columns, which share a buffer when they come from disk.
    updated = [take(rows.select([RECORD_KEY]), np.arange(len(rows)))[0] for rows in edit.updates]
    columns = [*updated, *(versions[KEY] for versions in edit.removals)]
    chunks = [chunk for column in columns for chunk in column.chunks]
    changed = KeyRun.from_keys(pa.chunked_array(chunks, pa.string()))
    return outdated


# Change logs


def _write_change_log(
    target: WriteTarget, sink: FileSink, edit: FileGroupEdit, outdated: pa.Table
) -> dict[str, int]:
    """Log a rewrite that left the `outdated` rows out. Returns the path and size of the log."""
    mode = target.config.text(_CDC_MODE, "DATA_BEFORE_AFTER").upper()
    if mode not in _CDC_COLUMNS:
        raise UnsupportedError(
            f"{_CDC_MODE}={mode} is not supported; use {' or '.join(_CDC_COLUMNS)}"
        )
    if edit.current and not _can_spark_complete_log(mode, edit.current, outdated):
        raise UnsupportedError(
            f"this write cannot be logged with {_CDC_MODE}={mode}; compact the table first"
        )
    changes = _build_change_rows(target.schema, edit, outdated, sink.time).select(
        _CDC_COLUMNS[mode]
    )
    content = pa.BufferOutputStream()
    pq.write_table(changes, content, store_schema=False)
    header = {
        Header.INSTANT: sink.time,
        Header.SCHEMA: _change_log_schema(target.schema, _CDC_COLUMNS[mode]),
    }
    block = frame_block(BlockType.PARQUET, header, memoryview(content.getvalue()))

    name = f"{LogName(edit.file_id, sink.time)}.cdc"
    with sink.output(edit.partition, name) as file:
        file.write(block)
    return {join_path(edit.partition, name): len(block)}


def _can_spark_complete_log(mode: str, current: FileSlice, outdated: pa.Table) -> bool:
    """Whether Spark finds what this mode leaves out. It looks in base files, never in logs."""
    if mode == "DATA_BEFORE_AFTER":
        return True
    if current.base is None:
        return False
    return mode == "DATA_BEFORE" or not (current.logs and outdated.num_rows)


def _build_change_rows(
    schema: TableSchema, edit: FileGroupEdit, outdated: pa.Table, time: str
) -> pa.Table:
    def load(tables: RowSet) -> pa.Table:
        columns = [*schema.arrow.names, RECORD_KEY]
        parts = [rows.select(columns) for rows in tables]
        return pa.concat_tables(parts) if parts else outdated.schema.empty_table()

    inserted, updated = load(edit.inserts), load(edit.updates)
    if updated[RECORD_KEY].equals(outdated[RECORD_KEY]):  # also pairs up duplicate keys
        replaced = np.arange(updated.num_rows)
    else:
        replaced = positions_in(updated[RECORD_KEY], outdated[RECORD_KEY])
    deleted = take(outdated, np.setdiff1d(np.arange(outdated.num_rows), replaced))

    def image(rows: pa.Table | None, count: int) -> Any:
        kind = pa.struct(list(schema.storage_schema))
        if rows is None or count == 0:
            return pa.nulls(count, kind)
        return to_storage_types(rows.select(schema.arrow.names), schema).to_struct_array()

    def part(op: str, rows: pa.Table, before: pa.Table | None, after: pa.Table | None) -> pa.Table:
        count = rows.num_rows
        columns = {
            "op": pa.repeat(pa.scalar(op), count),
            "ts_ms": pa.repeat(pa.scalar(time), count),
            "record_key": rows[RECORD_KEY],
            "before": image(before, count),
            "after": image(after, count),
        }
        return pa.table(columns)

    return pa.concat_tables(
        [
            part("i", inserted, None, inserted),
            part("u", updated, take(outdated, replaced), updated),
            part("d", deleted, deleted, None),
        ]
    )


def _change_log_schema(schema: TableSchema, columns: list[str]) -> str:
    row = json.loads(schema.avro)
    row_name = ".".join(filter(None, [row.get("namespace"), row["name"]]))
    types = {"before": row, "after": row_name}
    fields = [
        {"name": name, "type": ["null", types.get(name, "string")], "default": None}
        for name in columns
    ]
    return json.dumps({"type": "record", "name": "CDC", "fields": fields})
