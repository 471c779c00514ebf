"""The files in a table's folder, committed or not, and every version of a row that they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, with_column
from hudi_flight_engine.commit.pending import Group
from hudi_flight_engine.errors import CorruptError, as_corrupt
from hudi_flight_engine.expr import Predicate
from hudi_flight_engine.format.avro_reader import decode_data_block
from hudi_flight_engine.format.base_files import open_parquet
from hudi_flight_engine.format.file_names import BaseName, LogName, parse_file_name
from hudi_flight_engine.format.log_blocks import BlockType, Header, read_blocks
from hudi_flight_engine.read.decoder import LogFileBlock
from hudi_flight_engine.read.reader import SnapshotReader
from hudi_flight_engine.schema.meta import RECORD_KEY
from hudi_flight_engine.schema.projection import plan_projection
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline.files import DataFile, Listed
from hudi_flight_engine.write.target import WriteTarget

_CHANGE_LOG = ".cdc"


@dataclass(frozen=True)
class StoredFile:
    partition: str
    name: BaseName | LogName
    size: int
    is_change_log: bool

    @property
    def path(self) -> str:
        return join_path(self.partition, f"{self.name}{_CHANGE_LOG * self.is_change_log}")

    @property
    def group(self) -> Group:
        return self.partition, self.name.file_id


def stored_files(listed: Listed) -> list[StoredFile]:
    return [
        StoredFile(partition, name, size, text.endswith(_CHANGE_LOG))
        for partition, files in sorted(listed.items())
        for text, size in sorted(files.items())
        if (name := parse_file_name(text.removesuffix(_CHANGE_LOG)))
    ]


def rows_of(
    target: WriteTarget,
    file: StoredFile,
    columns: Sequence[str],
    predicate: Predicate | None = None,
) -> Iterator[pa.Table]:
    """Outdated and rolled back ones too. The predicate only skips chunks of a base file."""
    reader = target.reader
    if file.is_change_log:
        yield from _images(target, file)
    elif isinstance(file.name, BaseName):
        base = DataFile(file.partition, file.name, file.size)
        for chunk in reader.chunks(base, predicate):
            yield from reader.read_base_rows(base, chunk, columns)
    else:
        for block in _blocks(reader, file):
            if not block.holds_deletes:
                yield reader.read_block_rows(block, columns)


def keys_of(target: WriteTarget, file: StoredFile, among: Predicate) -> Iterator[AnyArray]:
    """Those of its rows and of its tombstones."""
    yield from (rows[RECORD_KEY] for rows in rows_of(target, file, [RECORD_KEY], among))
    for block in _blocks(target.reader, file):
        if block.holds_deletes:
            yield target.reader.decoder.block_deletes(block).keys


def as_stored(target: WriteTarget, rows: pa.Table, written_at: str) -> pa.Table:
    """Rows that lie outside the data files, with all of the table's columns and their keys."""
    names = target.reader.full_schema.names
    rows = plan_projection(target.schema, rows.schema, written_at, names).apply(rows)
    if not target.config.key:
        return rows
    return with_column(rows, RECORD_KEY, target.keys.record_keys(rows, strict=False))


def _blocks(reader: SnapshotReader, file: StoredFile) -> Iterator[LogFileBlock]:
    if isinstance(file.name, LogName) and not file.is_change_log:
        log = DataFile(file.partition, file.name, file.size)
        for block in reader.decoder.contents(log).blocks:
            if block.frame.type in (BlockType.AVRO, BlockType.PARQUET, BlockType.DELETE):
                yield block
            elif block.frame.type != BlockType.COMMAND:
                raise CorruptError(f"{file.path} is damaged at byte {block.frame.start}")


def _images(target: WriteTarget, file: StoredFile) -> Iterator[pa.Table]:
    """The rows before and after each change. Some modes keep only the key."""
    for instant, changes in _changes(target.context.storage, file):
        for side in {"before", "after"}.intersection(changes.column_names):
            images = pa.Table.from_struct_array(pc.drop_null(changes[side]))
            yield as_stored(target, images, instant)
        if "record_key" in changes.column_names:
            keys = pa.table({RECORD_KEY: changes["record_key"]})
            names = target.reader.full_schema.names
            yield plan_projection(target.schema, keys.schema, instant, names).apply(keys)


def _changes(storage: Storage, file: StoredFile) -> Iterator[tuple[str, pa.Table]]:
    data = storage.read(file.path)
    for block in read_blocks(data, file.path):
        content = data[block.start : block.end]
        with as_corrupt(f"{file.path} is damaged or cut short", ValueError, KeyError, OSError):
            if block.type == BlockType.PARQUET:
                yield block.instant, open_parquet(pa.BufferReader(content)).read(use_threads=False)
            else:
                yield block.instant, decode_data_block(content, block.header[Header.SCHEMA])
