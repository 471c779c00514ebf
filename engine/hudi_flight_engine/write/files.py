"""Carrying out one edit: a new base file, or a log."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrays import Column, Mask, filtered, regroup, repeated, take
from hudi_flight_engine.commit.indexing.keys import Event
from hudi_flight_engine.commit.transaction import Transaction
from hudi_flight_engine.config.bloom import bloom_settings
from hudi_flight_engine.config.table import MIB
from hudi_flight_engine.format.avro_writer import encode_data_block
from hudi_flight_engine.format.bloom import BloomBuilder
from hudi_flight_engine.format.deletes import encode_deletes
from hudi_flight_engine.format.log_blocks import BlockType, Header, frame_block
from hudi_flight_engine.format.names import BaseName, LogName, log_token
from hudi_flight_engine.format.parquet_writer import FileShape, write_parquet
from hudi_flight_engine.lazy import cached_property
from hudi_flight_engine.read.file_group_reader import open_slice
from hudi_flight_engine.read.key_index import KeyRun
from hudi_flight_engine.read.merger import KEY, select_ordering
from hudi_flight_engine.schema.meta import (
    COMMIT_TIME,
    FILE_NAME,
    META_FIELDS,
    PARTITION_PATH,
    RECORD_KEY,
)
from hudi_flight_engine.schema.storing import for_storage
from hudi_flight_engine.timeline.commits import WriteStat
from hudi_flight_engine.timeline.slices import FileSlice
from hudi_flight_engine.write.change_logs import write_change_log
from hudi_flight_engine.write.edits import Edit
from hudi_flight_engine.write.target import Target

_BLOCK_BYTES = 24 * MIB
"""A reader decodes a block whole."""


@dataclass
class EditWriter:
    target: Target
    transaction: Transaction
    edit: Edit
    number: int
    """Its place among the commit's edits, which keeps sequence numbers apart."""
    _num_outdated: int = 0
    _outdated: list[pa.Table] = field(default_factory=list)

    def write(self) -> WriteStat:
        current = self.edit.current
        if self.transaction.indexes:
            for removals in self.edit.removals:
                self._note(removals[KEY], Event.LEFT)
        return self._log(current) if current and not self.edit.rewrite else self._base_file()

    def _base_file(self) -> WriteStat:
        edit = self.edit
        name = BaseName(edit.file_id, self.transaction.time, self.transaction.token)
        rows = self._measured(name, chain(self._kept_rows(), self._new_rows()))
        with self.transaction.output(edit.partition, name) as file:
            count = write_rows(self.target, file, self._constants(str(name)), rows)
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
        for rows in regroup(self._measured(name, self._new_rows()), _BLOCK_BYTES):
            yield self._data_block(rows, header)
        for removals in regroup(edit.removals, _BLOCK_BYTES):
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
                rows = rows.append_column(name, repeated(value, rows.num_rows))
            rows = rows.select(self.target.reader.full_schema.names)
            records = encode_data_block(for_storage(rows, schema), schema.avro_with_meta)
            return frame_block(BlockType.AVRO, header, records)
        content = pa.BufferOutputStream()
        write_rows(self.target, content, constants, [rows])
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
                self._outdated.append(filtered(rows, outdated))
            if self.edit.outdated and self.transaction.indexes:
                self._note(rows[RECORD_KEY].filter(pa.array(outdated)), Event.LEFT)
                self._note(rows[RECORD_KEY].filter(pa.array(~outdated)), Event.STAYED)
            yield filtered(rows.select(written), ~outdated)

    def _new_rows(self) -> Iterator[pa.Table]:
        time, first = self.transaction.time, 0
        for rows in self.edit.updates + self.edit.inserts:
            count = rows.num_rows
            numbers = pa.array(np.arange(first, first + count)).cast(pa.string())
            sequence = pc.binary_replace_slice(numbers, 0, 0, f"{time}_{self.number}_")
            # In a table with no key, a row is known by where it was first written.
            keys = sequence if rows[RECORD_KEY].null_count else rows[RECORD_KEY]
            self._note(keys, Event.STAYED if first < len(self.edit.updates) else Event.CAME)
            meta = [sequence, keys]
            if self._keeps_rows:
                meta.insert(0, repeated(pa.scalar(time, pa.string()), count))
            own = rows.select(self.target.schema.arrow.names).columns
            yield pa.Table.from_arrays([*meta, *own], schema=self._written_schema)
            first += count

    def _measured(self, name: BaseName | LogName, tables: Iterable[pa.Table]) -> Iterable[pa.Table]:
        partition, indexes = self.edit.partition, self.transaction.indexes
        constants = self._constants(str(name) if isinstance(name, BaseName) else name.file_id)
        return indexes.measured((partition, str(name)), constants, tables) if indexes else tables

    def _note(self, keys: Column, event: Event) -> None:
        if self.transaction.indexes:
            self.transaction.indexes.note(keys, event, self.edit.group)

    def _constants(self, file_name: str) -> dict[str, str]:
        """The columns that have one value in the whole file."""
        place = whereabouts(self.edit.partition, file_name)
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


def write_rows(
    target: Target, sink: pa.NativeFile, constants: dict[str, str], tables: Iterable[pa.Table]
) -> int:
    """As Parquet. Returns their number."""
    schema = pa.schema([*META_FIELDS, *target.schema.storage_schema])
    shape = FileShape(schema, target.config.codec, constants, target.context.storage.is_local)
    bloom = bloom_settings(target.config) if constants[FILE_NAME].endswith(".parquet") else None
    stored = (for_storage(rows, target.schema) for rows in tables)
    return write_parquet(sink, shape, stored, bloom and BloomBuilder(*bloom))


def whereabouts(partition: str, file_name: str) -> dict[str, str]:
    return {PARTITION_PATH: partition, FILE_NAME: file_name}


def outdated_by_key(edit: Edit) -> Callable[[pa.Table], Mask]:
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
    changed = KeyRun.of(pa.chunked_array(chunks, pa.string()))
    return outdated
