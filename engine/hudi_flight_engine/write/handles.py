"""Write handles, which make the data files."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    Mask,
    filter_rows,
    positions_in,
    rebatch,
    repeat_value,
    take,
)
from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.config.table_config import MIB, bloom_settings
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.format.avro_writer import encode_data_block
from hudi_flight_engine.format.bloom import BloomBuilder
from hudi_flight_engine.format.delete_blocks import encode_deletes
from hudi_flight_engine.format.file_names import BaseName, LogName, log_token
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block
from hudi_flight_engine.format.parquet_writer import ParquetOptions, write_parquet
from hudi_flight_engine.metadata.record_index import KeyEvent
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.merger import KEY, select_ordering
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.schema.coercion import to_storage_types
from hudi_flight_engine.schema.columns import (
    COMMIT_TIME,
    FILE_NAME,
    META_FIELDS,
    PARTITION_PATH,
    RECORD_KEY,
)
from hudi_flight_engine.schema.table_schema import TableSchema
from hudi_flight_engine.storage.base import join_path
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.file_system_view import FileSlice
from hudi_flight_engine.write.plan import FileGroupEdit
from hudi_flight_engine.write.target import WriteTarget

# TODO fold into a docstring (write.change_logs):
# The files from which Spark's change query learns what a rewrite changed.
#
# It works out the changes of new file groups and of logs by itself.


_MODE = "hoodie.table.cdc.supplemental.logging.mode"
_COLUMNS = {
    "DATA_BEFORE_AFTER": ["op", "ts_ms", "before", "after"],
    "DATA_BEFORE": ["op", "record_key", "before"],
    "OP_KEY_ONLY": ["op", "record_key"],
}


def write_change_log(
    target: WriteTarget, transaction: InflightCommit, edit: FileGroupEdit, outdated: pa.Table
) -> dict[str, int]:
    """`outdated` are the stored rows that the rewrite left out. Returns the path and size."""
    mode = target.config.text(_MODE, "DATA_BEFORE_AFTER").upper()
    if mode not in _COLUMNS:
        raise UnsupportedError(f"{_MODE}={mode}")
    if edit.current and not _spark_finds_the_rest(mode, edit.current, outdated):
        raise UnsupportedError(f"this write with {_MODE}={mode}; compact the table first")
    changes = _changes(target.schema, edit, outdated, transaction.time).select(_COLUMNS[mode])
    content = pa.BufferOutputStream()
    pq.write_table(changes, content, store_schema=False)
    header = {Header.INSTANT: transaction.time, Header.SCHEMA: _avro(target.schema, _COLUMNS[mode])}
    block = frame_block(BlockType.PARQUET, header, memoryview(content.getvalue()))

    name = f"{LogName(edit.file_id, transaction.time)}.cdc"
    with transaction.output(edit.partition, name) as file:
        file.write(block)
    return {join_path(edit.partition, name): len(block)}


def _spark_finds_the_rest(mode: str, current: FileSlice, outdated: pa.Table) -> bool:
    """What a mode leaves out, Spark looks for in base files, and never in logs."""
    if mode == "DATA_BEFORE_AFTER":
        return True
    if current.base is None:
        return False
    return mode == "DATA_BEFORE" or not (current.logs and outdated.num_rows)


def _changes(schema: TableSchema, edit: FileGroupEdit, outdated: pa.Table, time: str) -> pa.Table:
    inserted, updated = (
        edit.inserts.to_table(outdated.schema),
        edit.updates.to_table(outdated.schema),
    )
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


def _avro(schema: TableSchema, columns: list[str]) -> str:
    row = json.loads(schema.avro)
    row_name = ".".join(filter(None, [row.get("namespace"), row["name"]]))
    types = {"before": row, "after": row_name}
    fields = [
        {"name": name, "type": ["null", types.get(name, "string")], "default": None}
        for name in columns
    ]
    return json.dumps({"type": "record", "name": "CDC", "fields": fields})


_BLOCK_BYTES = 24 * MIB
"""A reader decodes a block whole."""


@dataclass
class WriteHandle:
    target: WriteTarget
    transaction: InflightCommit
    edit: FileGroupEdit
    number: int
    """Its place among the commit's edits, which keeps sequence numbers apart."""
    _num_outdated: int = 0
    _outdated: list[pa.Table] = field(default_factory=list)

    def write(self) -> WriteStat:
        current = self.edit.current
        if self.transaction.indexes:
            for removals in self.edit.removals:
                self._note(removals[KEY], KeyEvent.LEFT)
        return self._log(current) if current and not self.edit.rewrite else self._base_file()

    def _base_file(self) -> WriteStat:
        edit = self.edit
        name = BaseName(edit.file_id, self.transaction.time, self.transaction.token)
        rows = self._measured(name, chain(self._kept_rows(), self._new_rows()))
        with self.transaction.output(edit.partition, name) as file:
            count = write_parquet_rows(self.target, file, self._constants(str(name)), rows)
            size = file.tell()
        stat = replace(
            self._stat(name, size, count),
            num_deletes=self._num_outdated - len(edit.updates),
            previous=edit.current.base_instant if edit.current else "",
            base_file=str(edit.current.base.name) if edit.current and edit.current.base else "",
        )
        if not (self._captures_changes and edit.current and self._changes_rows):
            return stat
        before = pa.concat_tables([self.target.reader.full_schema.empty_table(), *self._outdated])
        return replace(
            stat, change_logs=write_change_log(self.target, self.transaction, edit, before)
        )

    def _log(self, current: FileSlice) -> WriteStat:
        edit, time = self.edit, self.transaction.time
        compaction = self.target.pending.compactions.get(current.group)
        base_instant = compaction or current.base_instant
        # A pending compaction has already begun the next slice, which has no base file yet.
        completion = self.target.snapshot.state.history.completion
        earlier = [log.name for log in current.logs if completion(log.name.instant) >= base_instant]
        name = LogName(edit.file_id, time)
        if self.target.config.version == 6:
            version = 1 + max((log.version for log in earlier), default=0)
            name = LogName(edit.file_id, base_instant, version, log_token(time))

        with self.transaction.output(edit.partition, name) as file:
            for block in self._blocks(name):
                file.write(block)
            size = file.tell()
        return replace(
            self._stat(name, size, len(edit.inserts) + len(edit.updates)),
            num_deletes=len(edit.removals),
            previous=base_instant,
            base_file=str(current.base.name) if current.base and not compaction else "",
            log_files=tuple(map(str, [*earlier, name])),
        )

    def _blocks(self, name: LogName) -> Iterator[bytes]:
        edit, target = self.edit, self.target
        header = {
            Header.INSTANT: self.transaction.time,
            Header.SCHEMA: target.schema.avro_with_meta,
        }
        for rows in rebatch(self._measured(name, self._new_rows()), _BLOCK_BYTES):
            yield self._data_block(rows, header)
        for removals in rebatch(edit.removals, _BLOCK_BYTES):
            # Carrying the stored ordering value, a delete beats that row and no later one.
            ordering = select_ordering(removals)
            values = None
            if ordering.num_columns == 1:
                values = ordering.column(0).cast(target.reader.stored_ordering_types[0])
            deletes = encode_deletes(removals[KEY], edit.partition, values)
            yield frame_block(BlockType.DELETE, header, deletes)

    def _data_block(self, rows: pa.Table, header: dict[Header, str]) -> bytes:
        schema, constants = self.target.schema, self._constants(self.edit.file_id)
        # Hudi 0.15 cannot read a Parquet block once one of its columns has a wider type.
        if self.target.config.version == 6:
            for name, value in constants.items():
                rows = rows.append_column(name, repeat_value(value, rows.num_rows))
            rows = rows.select(self.target.reader.full_schema.names)
            records = encode_data_block(to_storage_types(rows, schema), schema.avro_with_meta)
            return frame_block(BlockType.AVRO, header, records)
        content = pa.BufferOutputStream()
        write_parquet_rows(self.target, content, constants, [rows])
        return frame_block(BlockType.PARQUET, header, memoryview(content.getvalue()))

    def _kept_rows(self) -> Iterator[pa.Table]:
        """They keep their commit time, so incremental reads do not see them again."""
        if self.edit.current is None:
            return
        reader, written = self.target.reader, self._written_schema.names
        is_outdated = self.edit.outdated or outdated_by_key(self.edit)
        needs_all = self.edit.outdated or self._captures_changes
        columns = reader.full_schema.names if needs_all else written
        for rows in chain.from_iterable(open_slice(reader, self.edit.current, columns)):
            outdated = is_outdated(rows)
            self._num_outdated += int(outdated.sum())
            if self._captures_changes and outdated.any():
                self._outdated.append(filter_rows(rows, outdated))
            if self.edit.outdated and self.transaction.indexes:
                self._note(rows[RECORD_KEY].filter(pa.array(outdated)), KeyEvent.LEFT)
                self._note(rows[RECORD_KEY].filter(pa.array(~outdated)), KeyEvent.STAYED)
            yield filter_rows(rows.select(written), ~outdated)

    def _new_rows(self) -> Iterator[pa.Table]:
        time, first = self.transaction.time, 0
        for rows in self.edit.updates + self.edit.inserts:
            count = rows.num_rows
            numbers = pa.array(np.arange(first, first + count)).cast(pa.string())
            sequence = pc.binary_replace_slice(numbers, 0, 0, f"{time}_{self.number}_")
            # In a table with no key, a row is known by where it was first written.
            keys = sequence if rows[RECORD_KEY].null_count else rows[RECORD_KEY]
            self._note(keys, KeyEvent.STAYED if first < len(self.edit.updates) else KeyEvent.CAME)
            meta = [sequence, keys]
            if self._keeps_rows:
                meta.insert(0, repeat_value(pa.scalar(time, pa.string()), count))
            own = rows.select(self.target.schema.arrow.names).columns
            yield pa.Table.from_arrays([*meta, *own], schema=self._written_schema)
            first += count

    def _measured(self, name: BaseName | LogName, tables: Iterable[pa.Table]) -> Iterable[pa.Table]:
        partition, indexes = self.edit.partition, self.transaction.indexes
        constants = self._constants(str(name) if isinstance(name, BaseName) else name.file_id)
        return indexes.measured((partition, str(name)), constants, tables) if indexes else tables

    def _note(self, keys: AnyArray, event: KeyEvent) -> None:
        if self.transaction.indexes:
            self.transaction.indexes.note(keys, event, self.edit.group)

    def _constants(self, file_name: str) -> dict[str, str]:
        """The columns that have one value in the whole file."""
        place = location_columns(self.edit.partition, file_name)
        return place if self._keeps_rows else place | {COMMIT_TIME: self.transaction.time}

    @cached_property
    def _written_schema(self) -> pa.Schema:
        constants = self._constants("")
        return pa.schema(one for one in self.target.reader.full_schema if one.name not in constants)

    def _stat(self, name: BaseName | LogName, size: int, count: int) -> WriteStat:
        edit = self.edit
        return WriteStat(
            *edit.group,
            str(name),
            size,
            num_writes=count,
            num_inserts=len(edit.inserts),
            num_updates=len(edit.updates),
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


def write_parquet_rows(
    target: WriteTarget, sink: pa.NativeFile, constants: dict[str, str], tables: Iterable[pa.Table]
) -> int:
    """As Parquet. Returns their number."""
    schema = pa.schema([*META_FIELDS, *target.schema.storage_schema])
    shape = ParquetOptions(schema, target.config.codec, constants, target.context.storage.is_local)
    bloom = bloom_settings(target.config) if constants[FILE_NAME].endswith(".parquet") else None
    stored = (to_storage_types(rows, target.schema) for rows in tables)
    return write_parquet(sink, shape, stored, bloom and BloomBuilder(*bloom))


def location_columns(partition: str, file_name: str) -> dict[str, str]:
    return {PARTITION_PATH: partition, FILE_NAME: file_name}


def outdated_by_key(edit: FileGroupEdit) -> Callable[[pa.Table], Mask]:
    """A test for the stored rows whose keys the edit updates or removes."""

    def outdated(rows: pa.Table) -> Mask:
        found = np.zeros(rows.num_rows, np.bool_)
        if len(changed):
            found[changed.matches_in(rows[RECORD_KEY])[0]] = True
        return found

    # The copy lets go of the other columns, which share a buffer when they come from disk.
    updated = [take(rows.select([RECORD_KEY]), np.arange(len(rows)))[0] for rows in edit.updates]
    columns = [*updated, *(versions[KEY] for versions in edit.removals)]
    chunks = [chunk for column in columns for chunk in column.chunks]
    changed = KeyRun.from_keys(pa.chunked_array(chunks, pa.string()))
    return outdated
