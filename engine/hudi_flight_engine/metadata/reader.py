"""Reading the indexes of the metadata table."""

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

from hudi_flight_engine.arrow.arrays import (
    AnyArray,
    dictionary_encode,
    filter_rows,
    group_positions,
    single_chunk,
    take,
)
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.avro_fields import Fields, decode_fields
from hudi_flight_engine.format.delete_blocks import decode_deletes
from hudi_flight_engine.format.file_names import BaseName, LogName
from hudi_flight_engine.format.hfile.reader import HFileCells, HFileIndex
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
from hudi_flight_engine.storage.base import ByteRange, Storage
from hudi_flight_engine.storage.ranges import RangedFile
from hudi_flight_engine.timeline.file_system_view import AnyFile
from hudi_flight_engine.timeline.instants import ActiveTimeline

_WHOLE_BYTES = 512 << 10
_HEAD_BYTES = 16 << 10
"""A log block's header holds the schema."""
_TAIL_BYTES = 32 << 10
_INDEX_SHARE = 256
"""A file's index takes less than one byte in this many, unless its keys are very long."""
_BATCH_BLOCKS = 64


@dataclass(frozen=True)
class _Source:
    folder: Storage
    file: AnyFile
    whole: bytes | None
    """A small file is kept, since its one request brought all of it."""

    def holding(self, spans: Sequence[ByteRange]) -> Sliceable:
        if self.whole is not None:
            return self.whole
        ranged = RangedFile(self.folder, self.file.path, self.file.size)
        ranged.hold(spans)
        return ranged


@dataclass(frozen=True)
class _Within:
    """A part of a file, as if it were the whole."""

    data: Sliceable
    span: ByteRange

    def __len__(self) -> int:
        return self.span.end - self.span.start

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(len(self))
        return self.data[self.span.start + start : self.span.start + end]

    def find(self, wanted: bytes, start: int, /) -> int:
        return self[:].find(wanted, start)


@dataclass(frozen=True)
class RecordRun:
    """An HFile: a base file, or a block of a log."""

    instant: str
    index: HFileIndex
    schema: str
    _source: _Source
    _span: ByteRange

    def cells(self, blocks: Sequence[int]) -> HFileCells:
        """The records of some blocks, which are fetched together."""
        with _reading(self._source.file):
            data = self._source.holding(self._spans(blocks))
            return self.index.cells(_Within(data, self._span), blocks)

    def stored(self, blocks: Sequence[int]) -> list[bytes]:
        """Some blocks as the file holds them."""
        spans = self._spans(blocks)
        with _reading(self._source.file):
            data = self._source.holding(spans)
            return [data[span.start : span.end] for span in spans]

    def batches(self, blocks: Sequence[int] | None = None) -> Iterator[HFileCells]:
        """Likewise, or all records, in key order and a few blocks at a time."""
        wanted = range(len(self.index.blocks)) if blocks is None else blocks
        for start in range(0, len(wanted), _BATCH_BLOCKS):
            yield self.cells(wanted[start : start + _BATCH_BLOCKS])

    def batches_near(self, sorted_keys: Iterable[bytes]) -> Iterator[HFileCells]:
        """Likewise for the blocks that may hold these keys. New keys are mostly in none."""
        sought = list(self.index.keys_by_block(sorted_keys).items())
        if len(sought) == len(self.index.blocks):  # read whole, its count of keys is checked too
            yield from self.batches()
            return
        for start in range(0, len(sought), _BATCH_BLOCKS):
            batch = dict(sought[start : start + _BATCH_BLOCKS])
            with _reading(self._source.file):
                data = self._source.holding(self._spans(list(batch)))
                cells = self.index.cells_near(_Within(data, self._span), batch)
            if len(cells.keys):
                yield cells

    def _spans(self, blocks: Sequence[int]) -> list[ByteRange]:
        places, start = (self.index.blocks[number] for number in blocks), self._span.start
        return [ByteRange(start + one.offset, start + one.offset + one.size) for one in places]


@dataclass(frozen=True)
class DeletedKeys:
    """A delete block."""

    instant: str
    _source: _Source
    _span: ByteRange

    def keys(self) -> "pa.Array[Any]":
        """Large binary, in any order."""
        file = self._source.file
        with _reading(file):
            content = self._source.holding([self._span])[self._span.start : self._span.end]
            return decode_deletes(content, metadata_path(file.path)).keys.cast(pa.large_binary())


@dataclass(frozen=True)
class _RollbackBlock:
    instant: str
    """Whose earlier blocks it cancels."""


@dataclass(frozen=True)
class _DamagedBlock:
    """It matters only if the instant counts, or is not known."""

    instant: str
    message: str


@dataclass(frozen=True)
class IndexFileContents:
    parts: list[RecordRun | DeletedKeys | _RollbackBlock | _DamagedBlock]
    nbytes: int


def read_index_file(folder: Storage, file: AnyFile) -> IndexFileContents:
    """Of a large file, only the headers and indexes are read."""
    is_base = isinstance(file.name, BaseName)
    with _reading(file):
        source = _Source(
            folder, file, folder.read(file.path) if file.size <= _WHOLE_BYTES else None
        )
        tail = ByteRange(file.size - _TAIL_BYTES - file.size // _INDEX_SHARE, file.size)
        data = source.holding([tail] if is_base else [ByteRange(0, _HEAD_BYTES), tail])
        parts: list[RecordRun | DeletedKeys | _RollbackBlock | _DamagedBlock]
        if is_base:
            parts = [_run(file.name.instant, source, data, ByteRange(0, len(data)), "")]
        else:
            # A log compaction only sums up blocks that stay in the slice beside it.
            blocks = [
                one for one in scan_blocks(data) if Header.COMPACTED_INSTANTS not in one.header
            ]
            parts = [_part(source, data, block) for block in blocks]
    indexes = sum(part.index.nbytes for part in parts if isinstance(part, RecordRun))
    return IndexFileContents(parts, indexes + len(source.whole or b""))


def _part(
    source: _Source, data: Sliceable, block: LogBlock
) -> RecordRun | DeletedKeys | _RollbackBlock | _DamagedBlock:
    span = ByteRange(block.start, block.end)
    if block.type == BlockType.COMMAND and Header.TARGET_INSTANT in block.header:
        return _RollbackBlock(block.header[Header.TARGET_INSTANT])
    if block.type == BlockType.DELETE and block.instant:
        return DeletedKeys(block.instant, source, span)
    if block.type != BlockType.HFILE or not block.instant:
        path = metadata_path(source.file.path)
        return _DamagedBlock(block.instant, f"{path} is damaged or cut short at byte {block.start}")
    try:
        return _run(block.instant, source, data, span, block.header.get(Header.SCHEMA, ""))
    except CorruptError as error:
        return _DamagedBlock(block.instant, str(error))


def _run(instant: str, source: _Source, data: Sliceable, span: ByteRange, schema: str) -> RecordRun:
    index = HFileIndex(_Within(data, span), metadata_path(source.file.path))
    # The HFile's copy of the schema is under a checksum, and a header's is not.
    schema = index.info.get("schema", b"").decode("utf-8", "replace") or schema
    return RecordRun(instant, index, schema, source, span)


@contextmanager
def _reading(file: AnyFile) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CorruptError(f"{metadata_path(file.path)} is missing") from None
    except (ValueError, struct.error) as error:
        raise CorruptError(f"{metadata_path(file.path)} is damaged or cut short") from error


KEY = "key"

Keep = Callable[[Hashable, Callable[[], IndexFileContents]], IndexFileContents]
"""A cache."""
Shape = Callable[[Fields, int], pa.Table]
"""Makes the columns of so many records from their decoded fields."""

_CHECKED_KEYS = 16


class IndexReader:
    """Records come as tables with their `KEY`. Damage raises `CorruptError`.

    `with_keys` and `under` give every version that the files hold, oldest first for each key,
    and pay no heed to removals.
    """

    def __init__(
        self,
        view: MetadataView,
        data: ActiveTimeline,
        name: str,
        keep: Keep = lambda _, load: load(),
    ) -> None:
        self.view = view
        self.name = name
        self.groups = list_file_groups(view, name)
        self._data = data
        self._keep = keep

    def counts(self, instant: str) -> bool:
        """The metadata table commits first, so an instant counts once the data table follows."""
        return instant in self.view.timeline.commits and instant not in self._data.pending

    def parts(self, groups: Sequence[MetadataFileGroup]) -> list[list[RecordRun | DeletedKeys]]:
        """What counts in each of these groups, oldest first."""
        files = [file for group in groups for file in group.files if self._may_count(group, file)]
        contents = dict(
            zip(files, concurrent_map(self.view.folder, self._contents, files), strict=True)
        )
        return [
            self._counted(
                group, [(file, contents[file]) for file in group.files if file in contents]
            )
            for group in groups
        ]

    def with_keys(self, keys: AnyArray, shape: Shape) -> pa.Table:
        wanted = pc.unique(keys.cast(pa.large_binary()))
        numbers = file_group_numbers(wanted, len(self.groups))
        shares: dict[int, Any] = {
            number: wanted.take(at) for number, at in group_positions(numbers)
        }
        listed = {number: share.to_pylist() for number, share in shares.items()}

        def pick(number: int, run: RecordRun) -> Iterator[HFileCells]:
            for cells in run.batches(run.index.blocks_with(listed[number])):
                self._check_placed(number, cells)
                yield _chosen(cells, pc.is_in(cells.keys, shares[number]))

        return self._gather(list(shares), pick, shape)

    def under(self, prefixes: Sequence[str], shape: Shape) -> pa.Table:
        """The prefixes are all of one length."""
        encoded = [prefix.encode() for prefix in prefixes]
        wanted = pa.array(encoded, pa.large_binary())

        def pick(_: int, run: RecordRun) -> Iterator[HFileCells]:
            for cells in run.batches(run.index.blocks_under(encoded)):
                starts = pc.binary_slice(cells.keys, 0, len(encoded[0]))
                yield _chosen(cells, pc.is_in(starts, wanted))

        return self._gather(range(len(self.groups)), pick, shape)

    def merged(self, group: MetadataFileGroup, shape: Shape) -> pa.Table:
        """The newest version of each key in a group, unless it was removed since."""
        tables, keys, is_record = [self._shaped([], "", shape)], [], [np.zeros(0, np.bool_)]
        for part in self.parts([group])[0]:
            if isinstance(part, RecordRun):
                tables.append(self._shaped(list(part.batches()), part.schema, shape))
            keys.append(
                tables[-1][KEY].combine_chunks() if isinstance(part, RecordRun) else part.keys()
            )
            is_record.append(np.full(len(keys[-1]), isinstance(part, RecordRun)))
        codes, distinct = dictionary_encode(pa.chunked_array(keys, pa.large_binary()))
        newest = np.zeros(len(distinct), np.int64)
        np.maximum.at(newest, codes, np.arange(len(codes)))
        stands = np.zeros(len(codes), np.bool_)
        stands[newest] = True
        return take(pa.concat_tables(tables), np.flatnonzero(stands[np.concatenate(is_record)]))

    def _gather(
        self,
        numbers: Sequence[int],
        pick: Callable[[int, RecordRun], Iterator[HFileCells]],
        shape: Shape,
    ) -> pa.Table:
        parts = zip(numbers, self.parts([self.groups[number] for number in numbers]), strict=True)
        runs = [
            (number, one) for number, some in parts for one in some if isinstance(one, RecordRun)
        ]
        picked = concurrent_map(self.view.folder, lambda task: list(pick(*task)), runs)
        tables = [self._shaped([], "", shape)]
        for schema, alike in groupby(zip(runs, picked, strict=True), lambda one: one[0][1].schema):
            cells = list(chain.from_iterable(some for _, some in alike))
            tables.append(self._shaped(cells, schema, shape))
        return pa.concat_tables(tables)

    def _shaped(self, cells: list[HFileCells], schema: str, shape: Shape) -> pa.Table:
        nothing = pa.array([], pa.large_binary())
        keys = pa.concat_arrays([nothing, *(one.keys for one in cells)])
        values = pa.concat_arrays([nothing, *(one.values for one in cells)])
        try:
            return shape(decode_fields(values, schema), len(keys)).append_column(KEY, keys)
        except ValueError as error:
            raise CorruptError(f"{metadata_path(self.name)} holds a damaged record") from error

    def _check_placed(self, number: int, cells: HFileCells) -> None:
        """Had the last file group been lost, every key would be sought in the wrong one."""
        if (file_group_numbers(cells.keys[:_CHECKED_KEYS], len(self.groups)) != number).any():
            raise CorruptError(f"{metadata_path(self.name)} holds keys in the wrong file group")

    def _may_count(self, group: MetadataFileGroup, file: AnyFile) -> bool:
        writer = self._writer_of(group, file)
        return not writer or self.counts(writer)

    def _writer_of(self, group: MetadataFileGroup, file: AnyFile) -> str:
        """Empty for a base file, and for a log that is named after one."""
        is_own = self.view.config.version > 6 and file.name.instant != group.base_instant
        return file.name.instant if is_own and isinstance(file.name, LogName) else ""

    def _contents(self, file: AnyFile) -> IndexFileContents:
        # An instant that is taken back and done again may use a name twice.
        key = "index file", file.path, file.size, self.view.joins_at(file.name.instant)
        return self._keep(key, partial(read_index_file, self.view.folder, file))

    def _counted(
        self, group: MetadataFileGroup, files: list[tuple[AnyFile, IndexFileContents]]
    ) -> list[RecordRun | DeletedKeys]:
        counted: list[RecordRun | DeletedKeys | _DamagedBlock] = []
        for file, contents in files:
            all_count = file is group.base or bool(self._writer_of(group, file))
            for part in contents.parts:
                if isinstance(part, _RollbackBlock):
                    counted = [one for one in counted if one.instant != part.instant]
                elif all_count or not part.instant or self.counts(part.instant):
                    counted.append(part)
        for one in counted:
            if isinstance(one, _DamagedBlock):
                raise CorruptError(one.message)
        return [one for one in counted if not isinstance(one, _DamagedBlock)]


def _chosen(cells: HFileCells, wanted: Any) -> HFileCells:
    return HFileCells(cells.keys.filter(wanted), cells.values.filter(wanted))


IndexParts = Sequence[RecordRun | DeletedKeys]
"""Oldest first."""

_KEYS_PER_BLOCK = 4
"""With more keys than this to seek, nearly every block is needed."""


def widest_schema(parts: IndexParts, least: str) -> str:
    """Hudi's releases only ever added fields."""
    schemas = [least, *(part.schema for part in parts if isinstance(part, RecordRun))]
    return max(schemas, key=lambda schema: len(binary_layout(schema)))


def live_entries(
    partition: str,
    parts: IndexParts,
    schema: str,
    blocks: Mapping[int, Sequence[int]] | None = None,
) -> Iterator[pa.Table]:
    """Sorted entries in this schema. `blocks` limits some parts, by their place in the list."""
    runs = (_entries(part, schema, (blocks or {}).get(n)) for n, part in enumerate(parts))
    resolve = _newest if partition == RECORD_INDEX else partial(_combined, schema)
    for versions in merge_sorted(runs):
        entries = resolve(versions)
        yield filter_rows(entries, np.asarray(entries.column(1).is_valid()))


def newest_records(parts: IndexParts, keys: Any) -> Iterator[tuple[str, HFileCells]]:
    """The last record of each of these sorted keys that was not removed since, with its schema."""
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


def look_up_records(index: IndexReader, keys: Sequence[str]) -> dict[str, tuple[bytes, str]]:
    """For few keys: the last record of each, and its schema."""
    wanted = pa.array(sorted(key.encode() for key in keys), pa.large_binary())
    found: dict[str, tuple[bytes, str]] = {}
    for number, members in group_positions(file_group_numbers(wanted, len(index.groups))):
        (parts,) = index.parts([index.groups[number]])
        for schema, cells in newest_records(parts, wanted.take(members)):
            pairs = zip(cells.keys.to_pylist(), cells.values.to_pylist(), strict=True)
            found |= {key.decode(): (value, schema) for key, value in pairs if key and value}
    return found


def _is_among(sorted_keys: Any, sorted_wanted: Any) -> Any:
    """Only the wanted keys within their range are worth hashing."""
    wanted = pa.table([sorted_wanted], ["key"])
    start = count_keys_before(wanted, sorted_keys[0].as_py())
    end = count_keys_before(wanted, sorted_keys[-1].as_py()) + 1
    return pc.is_in(sorted_keys, sorted_wanted[start:end])


def _entries(
    part: RecordRun | DeletedKeys, schema: str, blocks: Sequence[int] | None
) -> Iterator[pa.Table]:
    if isinstance(part, DeletedKeys):
        keys = part.keys()
        yield sort_by_key(make_entries(keys, pa.nulls(len(keys), pa.large_binary())))
        return
    for keys, values in part.batches(blocks):
        is_same = binary_layout(part.schema) == binary_layout(schema)
        yield make_entries(keys, values if is_same else _converted(values, part.schema, schema))


def _converted(values: Any, written: str, schema: str) -> Any:
    """For what was written before an upgrade. The record index has few distinct values."""
    coded = values.dictionary_encode()
    distinct = [decode_payload(value, written) for value in coded.dictionary.to_pylist()]
    converted = [encode_payload(record, schema) for record in distinct]
    return pa.array(converted, pa.large_binary()).take(coded.indices)


def _newest(versions: pa.Table) -> pa.Table:
    return filter_rows(versions, mark_last_of_each_key(versions))


def _combined(schema: str, versions: pa.Table) -> pa.Table:
    """Statistics may add to earlier ones. There is a record for each file, not for each row."""
    is_last = mark_last_of_each_key(versions)
    if is_last.all():
        return versions
    values = single_chunk(versions.column(1)).to_pylist()
    for place in (np.flatnonzero(~is_last) + 1).tolist():
        if values[place - 1] and values[place]:
            values[place] = merge_stats_records(values[place - 1], values[place], schema)
    return filter_rows(
        make_entries(versions.column(0), pa.array(values, pa.large_binary())), is_last
    )
