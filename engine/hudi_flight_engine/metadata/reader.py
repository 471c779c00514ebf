"""Reading the indexes of the metadata table, which may be far larger than memory.

A file group of an index is a base file and some logs. `IndexReader.parts` turns them into *parts*,
oldest first: a `RecordRun` for each HFile, and `DeletedKeys` for each delete block. Only the HFile
blocks that a look-up needs are fetched.

Scans ask `IndexReader.with_keys` and `with_prefixes`, which return every version of a record.
Writers use `newest_records` and `live_entries`, which return the last.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hudi_flight_engine.arrow.arrays import AnyArray, filter_rows, group_positions, single_chunk
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.avro_fields import Fields, decode_fields
from hudi_flight_engine.format.delete_blocks import decode_deletes
from hudi_flight_engine.format.file_names import BaseName, LogName
from hudi_flight_engine.format.hfile import HFileCells, HFileIndex
from hudi_flight_engine.format.log_blocks import BlockType, Header, LogBlock, Sliceable, scan_blocks
from hudi_flight_engine.metadata.column_stats import merge_stats_records
from hudi_flight_engine.metadata.partitions import RECORD_INDEX, file_group_numbers
from hudi_flight_engine.metadata.payload import (
    binary_layout,
    decode_payload,
    encode_payload,
    make_entries,
)
from hudi_flight_engine.metadata.view import (
    MetadataFileGroup,
    MetadataView,
    list_file_groups,
    metadata_path,
)
from hudi_flight_engine.runtime.sorting import (
    count_keys_before,
    mark_last_of_each_key,
    merge_sorted,
    sort_by_key,
)
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import ByteRange, RangedFile, Storage
from hudi_flight_engine.timeline.file_system_view import AnyFile
from hudi_flight_engine.timeline.instants import ActiveTimeline

KEY = "key"

_SMALL_FILE_BYTES = 512 << 10
_HEAD_BYTES = 16 << 10
"""Enough for the header of a log's first block, which holds the schema."""
_TAIL_BYTES = 32 << 10
_BYTES_PER_INDEX_BYTE = 256
"""An HFile's block index takes less than one byte in this many, unless its keys are very long."""
_BATCH_BLOCKS = 64
_CHECKED_KEYS = 16
_KEYS_PER_BLOCK = 4
"""With more keys than this to find for each block, reading every block is quicker."""


class IndexReader:
    """Reads one index, as far as both tables have committed to it.

    `with_keys` and `with_prefixes` return a table of decoded records and their `KEY`. It has every
    version that the files hold, oldest first for each key, and ignores deletes. Damage raises
    `CorruptError`.
    """

    def __init__(
        self,
        view: MetadataView,
        data_timeline: ActiveTimeline,
        name: str,
        cached: _GetOrLoad = lambda _, load: load(),
    ) -> None:
        self.view = view
        self.name = name
        self.groups = list_file_groups(view, name)
        self._data_timeline = data_timeline
        self._cached = cached

    def counts(self, instant: str) -> bool:
        """Whether both tables have completed an instant. The metadata table commits first."""
        return instant in self.view.timeline.commits and instant not in self._data_timeline.pending

    def parts(self, groups: Sequence[MetadataFileGroup]) -> list[list[RecordRun | DeletedKeys]]:
        """Return the parts that count in each of these file groups."""
        files = [file for group in groups for file in group.files if self._may_count(group, file)]
        contents = dict(
            zip(files, concurrent_map(self.view.folder, self._read_file, files), strict=True)
        )
        return [
            self._counted_parts(
                group, [(file, contents[file]) for file in group.files if file in contents]
            )
            for group in groups
        ]

    def with_keys(self, keys: AnyArray, decode: _Decoder) -> pa.Table:
        """Return the records that have these keys."""
        wanted = pc.unique(keys.cast(pa.large_binary()))
        numbers = file_group_numbers(wanted, len(self.groups))
        keys_by_group: dict[int, Any] = {
            number: wanted.take(at) for number, at in group_positions(numbers)
        }
        key_lists = {number: group_keys.to_pylist() for number, group_keys in keys_by_group.items()}

        def pick(number: int, run: RecordRun) -> Iterator[HFileCells]:
            for cells in run.batches(run.index.blocks_with(key_lists[number])):
                self._check_file_group(number, cells)
                yield _filter_cells(cells, pc.is_in(cells.keys, keys_by_group[number]))

        return self._gather(list(keys_by_group), pick, decode)

    def with_prefixes(self, prefixes: Sequence[str], decode: _Decoder) -> pa.Table:
        """Return the records whose keys start with these prefixes, which are all of one length."""
        encoded = [prefix.encode() for prefix in prefixes]
        wanted = pa.array(encoded, pa.large_binary())

        def pick(_: int, run: RecordRun) -> Iterator[HFileCells]:
            for cells in run.batches(run.index.blocks_under(encoded)):
                starts = pc.binary_slice(cells.keys, 0, len(encoded[0]))
                yield _filter_cells(cells, pc.is_in(starts, wanted))

        return self._gather(range(len(self.groups)), pick, decode)

    def _gather(
        self,
        numbers: Sequence[int],
        pick: Callable[[int, RecordRun], Iterator[HFileCells]],
        decode: _Decoder,
    ) -> pa.Table:
        """Decode the cells that `pick` takes from each run of these file groups."""
        groups = [self.groups[number] for number in numbers]
        runs = [
            (number, part)
            for number, parts in zip(numbers, self.parts(groups), strict=True)
            for part in parts
            if isinstance(part, RecordRun)
        ]
        picked = concurrent_map(self.view.folder, lambda task: list(pick(*task)), runs)
        with_schemas = zip((run.schema for _, run in runs), picked, strict=True)
        tables = [self._decode_cells([], "", decode)]
        for schema, same_schema in groupby(with_schemas, key=lambda pair: pair[0]):
            cells = list(chain.from_iterable(batches for _, batches in same_schema))
            tables.append(self._decode_cells(cells, schema, decode))
        return pa.concat_tables(tables)

    def _decode_cells(self, cells: list[HFileCells], schema: str, decode: _Decoder) -> pa.Table:
        nothing = pa.array([], pa.large_binary())
        keys = pa.concat_arrays([nothing, *(one.keys for one in cells)])
        values = pa.concat_arrays([nothing, *(one.values for one in cells)])
        try:
            return decode(decode_fields(values, schema), len(keys)).append_column(KEY, keys)
        except ValueError as error:
            raise CorruptError(f"{metadata_path(self.name)} holds a damaged record") from error

    def _check_file_group(self, number: int, cells: HFileCells) -> None:
        """Detect a lost last file group, which would send every key's search to the wrong one."""
        if (file_group_numbers(cells.keys[:_CHECKED_KEYS], len(self.groups)) != number).any():
            raise CorruptError(f"{metadata_path(self.name)} holds keys in the wrong file group")

    def _may_count(self, group: MetadataFileGroup, file: AnyFile) -> bool:
        writer = self._log_writer(group, file)
        return not writer or self.counts(writer)

    def _log_writer(self, group: MetadataFileGroup, file: AnyFile) -> str:
        """Return the instant that wrote a log. Empty for a base file, or a log named after one."""
        is_own = self.view.config.version > 6 and file.name.instant != group.base_instant
        return file.name.instant if is_own and isinstance(file.name, LogName) else ""

    def _read_file(self, file: AnyFile) -> IndexFileContents:
        # An instant that is taken back and done again may use a name twice.
        key = "index file", file.path, file.size, self.view.slice_time(file.name.instant)
        return self._cached(key, partial(read_index_file, self.view.folder, file))

    def _counted_parts(
        self, group: MetadataFileGroup, files: list[tuple[AnyFile, IndexFileContents]]
    ) -> list[RecordRun | DeletedKeys]:
        """Drop the blocks of instants that do not count, or that a rollback block cancels."""
        counted: list[RecordRun | DeletedKeys | _DamagedBlock] = []
        for file, contents in files:
            all_count = file is group.base or bool(self._log_writer(group, file))
            for part in contents.parts:
                if isinstance(part, _RollbackBlock):
                    counted = [one for one in counted if one.instant != part.instant]
                elif all_count or not part.instant or self.counts(part.instant):
                    counted.append(part)
        for one in counted:
            if isinstance(one, _DamagedBlock):
                raise CorruptError(one.message)
        return [one for one in counted if not isinstance(one, _DamagedBlock)]


def _filter_cells(cells: HFileCells, wanted: Any) -> HFileCells:
    return HFileCells(cells.keys.filter(wanted), cells.values.filter(wanted))


# The parts of a file


@dataclass(frozen=True)
class RecordRun:
    """A sorted run of records: an HFile that is a base file, or a block of a log."""

    instant: str
    index: HFileIndex
    schema: str
    _source: _FileBytes
    _range: ByteRange

    def cells(self, blocks: Sequence[int]) -> HFileCells:
        """Return the records of some blocks, which are fetched together."""
        with _reporting_damage(self._source.file):
            data = self._source.fetch(self._block_ranges(blocks))
            return self.index.cells(_FileRegion(data, self._range), blocks)

    def raw_blocks(self, blocks: Sequence[int]) -> list[bytes]:
        """Return some blocks undecoded, as the file holds them."""
        ranges = self._block_ranges(blocks)
        with _reporting_damage(self._source.file):
            data = self._source.fetch(ranges)
            return [data[byte_range.start : byte_range.end] for byte_range in ranges]

    def batches(self, blocks: Sequence[int] | None = None) -> Iterator[HFileCells]:
        """Yield the records of some blocks, or of all, in key order and a few blocks at a time."""
        wanted = range(len(self.index.blocks)) if blocks is None else blocks
        for start in range(0, len(wanted), _BATCH_BLOCKS):
            yield self.cells(wanted[start : start + _BATCH_BLOCKS])

    def batches_near(self, sorted_keys: Iterable[bytes]) -> Iterator[HFileCells]:
        """Yield the records of the blocks that may hold these keys. New keys are mostly in none."""
        keys_by_block = list(self.index.keys_by_block(sorted_keys).items())
        if len(keys_by_block) == len(self.index.blocks):
            # When a file is read whole, its count of keys is checked too.
            yield from self.batches()
            return
        for start in range(0, len(keys_by_block), _BATCH_BLOCKS):
            batch = dict(keys_by_block[start : start + _BATCH_BLOCKS])
            with _reporting_damage(self._source.file):
                data = self._source.fetch(self._block_ranges(list(batch)))
                cells = self.index.cells_near(_FileRegion(data, self._range), batch)
            if len(cells.keys):
                yield cells

    def _block_ranges(self, blocks: Sequence[int]) -> list[ByteRange]:
        positions, start = (self.index.blocks[number] for number in blocks), self._range.start
        return [ByteRange(start + one.offset, start + one.offset + one.size) for one in positions]


@dataclass(frozen=True)
class DeletedKeys:
    """A delete block of a log."""

    instant: str
    _source: _FileBytes
    _range: ByteRange

    def keys(self) -> pa.Array[Any]:
        """Read the keys, as large binary and in any order."""
        file = self._source.file
        with _reporting_damage(file):
            content = self._source.fetch([self._range])[self._range.start : self._range.end]
            return decode_deletes(content, metadata_path(file.path)).keys.cast(pa.large_binary())


IndexParts = Sequence[RecordRun | DeletedKeys]
"""The parts of one file group, oldest first."""


@dataclass(frozen=True)
class _RollbackBlock:
    """A log block that cancels the earlier blocks of an instant."""

    instant: str
    """The instant that it cancels, not the one that wrote it."""


@dataclass(frozen=True)
class _DamagedBlock:
    """A log block that cannot be read. That matters only if its instant counts, or is unknown."""

    instant: str
    message: str


@dataclass(frozen=True)
class IndexFileContents:
    """The blocks of one file, and the memory that they take in a cache."""

    parts: list[RecordRun | DeletedKeys | _RollbackBlock | _DamagedBlock]
    nbytes: int


_GetOrLoad = Callable[[Hashable, Callable[[], IndexFileContents]], IndexFileContents]
"""The `get` method of a cache: takes a key, and a function that loads the value on a miss."""
_Decoder = Callable[[Fields, int], pa.Table]
"""Makes the columns of some records from their decoded Avro fields and their count."""


def read_index_file(folder: Storage, file: AnyFile) -> IndexFileContents:
    """Open a base file or a log. Of a large one, only the headers and block indexes are read."""
    is_base = isinstance(file.name, BaseName)
    with _reporting_damage(file):
        source = _FileBytes(
            folder, file, folder.read(file.path) if file.size <= _SMALL_FILE_BYTES else None
        )
        tail = ByteRange(file.size - _TAIL_BYTES - file.size // _BYTES_PER_INDEX_BYTE, file.size)
        data = source.fetch([tail] if is_base else [ByteRange(0, _HEAD_BYTES), tail])
        parts: list[RecordRun | DeletedKeys | _RollbackBlock | _DamagedBlock]
        if is_base:
            parts = [_open_run(file.name.instant, source, data, ByteRange(0, len(data)), "")]
        else:
            # A log compaction only repeats blocks that stay in the slice beside it.
            blocks = [
                one for one in scan_blocks(data) if Header.COMPACTED_INSTANTS not in one.header
            ]
            parts = [_read_log_block(source, data, block) for block in blocks]
    indexes = sum(part.index.nbytes for part in parts if isinstance(part, RecordRun))
    return IndexFileContents(parts, indexes + len(source.content or b""))


def _read_log_block(
    source: _FileBytes, data: Sliceable, block: LogBlock
) -> RecordRun | DeletedKeys | _RollbackBlock | _DamagedBlock:
    byte_range = ByteRange(block.start, block.end)
    if block.type == BlockType.COMMAND and Header.TARGET_INSTANT in block.header:
        return _RollbackBlock(block.header[Header.TARGET_INSTANT])
    if block.type == BlockType.DELETE and block.instant:
        return DeletedKeys(block.instant, source, byte_range)
    if block.type != BlockType.HFILE or not block.instant:
        path = metadata_path(source.file.path)
        return _DamagedBlock(block.instant, f"{path} is damaged or cut short at byte {block.start}")
    try:
        return _open_run(
            block.instant, source, data, byte_range, block.header.get(Header.SCHEMA, "")
        )
    except CorruptError as error:
        return _DamagedBlock(block.instant, str(error))


def _open_run(
    instant: str, source: _FileBytes, data: Sliceable, byte_range: ByteRange, schema: str
) -> RecordRun:
    index = HFileIndex(_FileRegion(data, byte_range), metadata_path(source.file.path))
    # The HFile's copy of the schema is under a checksum, and a header's is not.
    schema = index.info.get("schema", b"").decode("utf-8", "replace") or schema
    return RecordRun(instant, index, schema, source, byte_range)


@dataclass(frozen=True)
class _FileBytes:
    """The bytes of one file, fetched as they are needed."""

    folder: Storage
    file: AnyFile
    content: bytes | None
    """All of a small file, which one request fetches anyway."""

    def fetch(self, ranges: Sequence[ByteRange]) -> Sliceable:
        if self.content is not None:
            return self.content
        ranged = RangedFile(self.folder, self.file.path, self.file.size)
        ranged.prefetch(ranges)
        return ranged


@dataclass(frozen=True)
class _FileRegion:
    """A range of a file's bytes that behaves as a file of its own."""

    data: Sliceable
    byte_range: ByteRange

    def __len__(self) -> int:
        return self.byte_range.end - self.byte_range.start

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(len(self))
        return self.data[self.byte_range.start + start : self.byte_range.start + end]

    def find(self, wanted: bytes, start: int, /) -> int:
        return self[:].find(wanted, start)


@contextmanager
def _reporting_damage(file: AnyFile) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CorruptError(f"{metadata_path(file.path)} is missing") from None
    except (ValueError, struct.error) as error:
        raise CorruptError(f"{metadata_path(file.path)} is damaged or cut short") from error


# The last version of each record


def look_up_records(index: IndexReader, keys: Sequence[str]) -> dict[str, tuple[bytes, str]]:
    """Return the last record of each of a few keys, and its schema."""
    wanted = pa.array(sorted(key.encode() for key in keys), pa.large_binary())
    found: dict[str, tuple[bytes, str]] = {}
    for number, members in group_positions(file_group_numbers(wanted, len(index.groups))):
        (parts,) = index.parts([index.groups[number]])
        for schema, cells in newest_records(parts, wanted.take(members)):
            pairs = zip(cells.keys.to_pylist(), cells.values.to_pylist(), strict=True)
            found |= {key.decode(): (value, schema) for key, value in pairs if key and value}
    return found


def newest_records(parts: IndexParts, keys: Any) -> Iterator[tuple[str, HFileCells]]:
    """Yield the last record of each of these sorted keys, unless deleted, with its schema."""
    for part in reversed(parts):
        if len(keys) == 0:
            return
        if isinstance(part, DeletedKeys):
            keys = keys.filter(pc.invert(pc.is_in(keys, part.keys())))
            continue
        is_few = len(keys) < _KEYS_PER_BLOCK * len(part.index.blocks)
        found = [keys[:0]]
        for cells in part.batches_near(keys.to_pylist()) if is_few else part.batches():
            is_wanted = _is_among(cells.keys, keys)
            found.append(cells.keys.filter(is_wanted))
            if len(found[-1]):
                yield part.schema, HFileCells(found[-1], cells.values.filter(is_wanted))
        keys = keys.filter(pc.invert(pc.is_in(keys, pa.concat_arrays(found))))


def _is_among(sorted_keys: Any, sorted_wanted: Any) -> Any:
    """Mark the wanted keys. Only those within the range of `sorted_keys` are worth hashing."""
    wanted = pa.table([sorted_wanted], ["key"])
    start = count_keys_before(wanted, sorted_keys[0].as_py())
    end = count_keys_before(wanted, sorted_keys[-1].as_py()) + 1
    return pc.is_in(sorted_keys, sorted_wanted[start:end])


def widest_schema(parts: IndexParts, table_schema: str) -> str:
    """Return the schema that can hold every part's records. Hudi only ever added fields."""
    schemas = [table_schema, *(part.schema for part in parts if isinstance(part, RecordRun))]
    return max(schemas, key=lambda schema: len(binary_layout(schema)))


def live_entries(
    partition: str,
    parts: IndexParts,
    schema: str,
    blocks: Mapping[int, Sequence[int]] | None = None,
) -> Iterator[pa.Table]:
    """Merge the parts of a file group, and yield its live entries, sorted and in this schema.

    `blocks` limits some parts, given by their position in the list, to those HFile blocks.
    """
    runs = (_part_entries(part, schema, (blocks or {}).get(n)) for n, part in enumerate(parts))
    resolve = _keep_newest if partition == RECORD_INDEX else partial(_merge_stats, schema)
    for versions in merge_sorted(runs):
        entries = resolve(versions)
        yield filter_rows(entries, np.asarray(entries.column(1).is_valid()))


def _part_entries(
    part: RecordRun | DeletedKeys, schema: str, blocks: Sequence[int] | None
) -> Iterator[pa.Table]:
    if isinstance(part, DeletedKeys):
        keys = part.keys()
        yield sort_by_key(make_entries(keys, pa.nulls(len(keys), pa.large_binary())))
        return
    for keys, values in part.batches(blocks):
        is_same = binary_layout(part.schema) == binary_layout(schema)
        yield make_entries(
            keys, values if is_same else _convert_values(values, part.schema, schema)
        )


def _convert_values(values: Any, written: str, schema: str) -> Any:
    """Re-encode records from before an upgrade. The record index has few distinct values."""
    coded = values.dictionary_encode()
    distinct = [decode_payload(value, written) for value in coded.dictionary.to_pylist()]
    converted = [encode_payload(record, schema) for record in distinct]
    return pa.array(converted, pa.large_binary()).take(coded.indices)


def _keep_newest(versions: pa.Table) -> pa.Table:
    return filter_rows(versions, mark_last_of_each_key(versions))


def _merge_stats(schema: str, versions: pa.Table) -> pa.Table:
    """Merge the statistics of each key. A loop will do: there is a record per file, not per row."""
    is_last = mark_last_of_each_key(versions)
    if is_last.all():
        return versions
    values = single_chunk(versions.column(1)).to_pylist()
    for position in (np.flatnonzero(~is_last) + 1).tolist():
        if values[position - 1] and values[position]:
            values[position] = merge_stats_records(values[position - 1], values[position], schema)
    return filter_rows(
        make_entries(versions.column(0), pa.array(values, pa.large_binary())), is_last
    )
