"""Decoding base files and log blocks, with what was decoded kept in the cache."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

import pyarrow as pa

from hudi_flight_engine.errors import CorruptError, UnsupportedError, as_corrupt
from hudi_flight_engine.format.avro_reader import decode_data_block
from hudi_flight_engine.format.base_files import (
    Footer,
    OrcFooter,
    ParquetFooter,
    open_parquet,
    parquet_footer_start,
)
from hudi_flight_engine.format.delete_blocks import DeleteBlock, decode_deletes
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.format.log_blocks import BlockType, Header, LogBlock, Sliceable, scan_blocks
from hudi_flight_engine.read.table_cache import TableCache
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.schema.projection import Projection
from hudi_flight_engine.storage.base import ByteRange, Storage
from hudi_flight_engine.storage.ranges import RangedFile, SparseFile
from hudi_flight_engine.timeline.commit_metadata import WriteStat
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, FileSlice, LogFile
from hudi_flight_engine.timeline.history import TableHistory
from hudi_flight_engine.timeline.instants import RESTORE, ROLLBACK
from hudi_flight_engine.timeline.snapshot import Snapshot

SMALL_FILE_BYTES = 1 << 20
"""From an object store, a base file up to this size comes whole, in one request."""

READABLE_BLOCKS = (BlockType.AVRO, BlockType.PARQUET, BlockType.DELETE)

_WHOLE_LOG_BYTES = 8 << 20
_TAIL_BYTES = 256 << 10
_GROWTH = 3
"""Log blocks take about this many times their stored size once decoded."""
_FOOTERS: dict[str, Callable[[pa.NativeFile], Footer]] = {
    "parquet": ParquetFooter,
    "orc": OrcFooter,
}
_DAMAGE = (ValueError, KeyError, TypeError, OSError, struct.error, pa.ArrowNotImplementedError)


class MissingFileError(CorruptError):
    """Whether that is damage or the cleaner's work takes a fresh look at the table."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} is missing, though a completed commit wrote it")
        self.path = path


@dataclass(frozen=True)
class LogFileBlock:
    file: LogFile
    frame: LogBlock

    @cached_property
    def identity(self) -> Hashable:
        return self.file.path, self.frame.start, self.frame.end

    @property
    def size(self) -> int:
        return self.frame.end - self.frame.start

    @property
    def decoded_size(self) -> int:
        return _GROWTH * self.size

    @property
    def holds_deletes(self) -> bool:
        return self.frame.type == BlockType.DELETE

    @property
    def is_partial(self) -> bool:
        return self.frame.header.get(Header.PARTIAL, "").lower() == "true"


@dataclass(frozen=True)
class LogContents:
    file: LogFile
    blocks: list[LogFileBlock]

    @property
    def nbytes(self) -> int:
        return sum(len(text) for block in self.blocks for text in block.frame.header.values())

    @cached_property
    def is_plain(self) -> bool:
        """Whether it has nothing but the rows and deletes of the one commit that wrote it."""
        frames = [block.frame for block in self.blocks]
        return (
            len(self.file.writers) == 1
            and {frame.instant for frame in frames} == set(self.file.writers)
            and all(frame.type in READABLE_BLOCKS for frame in frames)
            and not any(Header.COMPACTED_INSTANTS in frame.header for frame in frames)
        )


@dataclass(frozen=True)
class _Bytes:
    data: bytes

    @property
    def nbytes(self) -> int:
        return len(self.data)


class FileDecoder:
    def __init__(self, storage: Storage, cache: TableCache) -> None:
        self._storage = storage
        self._cache = cache

    def footer(self, base: BaseFile) -> Footer:
        def load() -> Footer:
            if base.name.extension not in _FOOTERS:
                raise UnsupportedError(f"{base.name.extension} base files, such as {base.path}")
            with _decoding(base), self._open_footer(base) as file:
                return _FOOTERS[base.name.extension](file)

        return self._cache.get(("footer", base.path, base.size), load, base)

    def has_footer(self, base: BaseFile) -> bool:
        return self._cache.has(("footer", base.path, base.size))

    def base_rows(
        self, base: BaseFile, chunk: range, columns: Sequence[str], batch_bytes: int
    ) -> Iterator[pa.Table]:
        footer = self.footer(base)
        # With no column at all, the readers lose count of the rows.
        columns = columns or footer.schema.names[:1]
        count = 0
        with _decoding(base), self._open_chunk(base, footer, chunk, columns) as file:
            for rows in footer.read(file, chunk, columns, batch_bytes):
                count += rows.num_rows
                yield rows
            if count != len(footer.rows_of(chunk)):
                raise ValueError("rows are missing")

    def contents_of(self, logs: Sequence[LogFile]) -> list[LogContents]:
        """Those not yet known are fetched together."""
        if self._storage.is_local:
            return list(map(self.contents, logs))
        unknown = [log for log in logs if not self._cache.has(_key("frames", log))]
        fetched = dict(
            zip(unknown, concurrent_map(self._storage, self.contents, unknown), strict=True)
        )
        return [fetched.get(log) or self.contents(log) for log in logs]

    def contents(self, log: LogFile) -> LogContents:
        return self._cache.get(_key("frames", log), partial(self._scan, log), log)

    def _scan(self, log: LogFile) -> LogContents:
        with _decoding(log):
            data: Sliceable = RangedFile(self._storage, log.path, log.size)
            if log.size <= _WHOLE_LOG_BYTES:
                data = self._read(log) if self._storage.is_local else self._whole(log)
            return LogContents(log, [LogFileBlock(log, frame) for frame in scan_blocks(data)])

    def block_rows(self, block: LogFileBlock, plan: Callable[[pa.Schema], Projection]) -> pa.Table:
        """`plan` is given the schema that the block was written in."""
        if block.frame.type == BlockType.AVRO or not self._storage.is_local:
            rows = self._whole_block(block)
            return plan(rows.schema).apply(rows)
        with _decoding(block.file):
            parquet = open_parquet(pa.BufferReader(self._content(block)))
            schema = parquet.schema_arrow
        projection = plan(schema)
        columns = list(projection.file_columns or schema.names[:1])
        with _decoding(block.file):
            rows = parquet.read(columns, use_threads=False)
        return projection.apply(rows)

    def block_schema(self, block: LogFileBlock) -> pa.Schema:
        return self._whole_block(block).schema

    def _whole_block(self, block: LogFileBlock) -> pa.Table:
        """Kept, since its columns cannot be had one by one, or only by another request."""

        def load() -> pa.Table:
            with _decoding(block.file):
                content = self._content(block)
                if block.frame.type == BlockType.AVRO:
                    return decode_data_block(content, block.frame.header[Header.SCHEMA])
                return open_parquet(pa.BufferReader(content)).read(use_threads=False)

        return self._cache.get(("rows", block.identity), load, block.file)

    def block_deletes(self, block: LogFileBlock) -> DeleteBlock:
        def load() -> DeleteBlock:
            with _decoding(block.file):
                return decode_deletes(self._content(block), block.file.path)

        return self._cache.get(("deletes", block.identity), load, block.file)

    def _content(self, block: LogFileBlock) -> bytes:
        span = ByteRange(block.frame.start, block.frame.end)
        if self._cache.has(_key("bytes", block.file)):
            return self._whole(block.file)[span.start : span.end]
        return self._storage.read_ranges(block.file.path, [span])[0]

    def _open_footer(self, base: BaseFile) -> pa.NativeFile:
        if not self._is_read_by_ranges(base):
            return self._open_whole(base)
        file = SparseFile(self._storage, base.path, base.size)
        tail = ByteRange(base.size - _TAIL_BYTES, base.size)
        file.fetch([tail])
        file.fetch([ByteRange(parquet_footer_start(file.open()), tail.start)])  # mostly nothing
        return file.open()

    def _open_chunk(
        self, base: BaseFile, footer: Footer, chunk: range, columns: Sequence[str]
    ) -> pa.NativeFile:
        if not (self._is_read_by_ranges(base) and isinstance(footer, ParquetFooter)):
            return self._open_whole(base)
        file = SparseFile(self._storage, base.path, base.size)
        file.fetch(ByteRange(*extent) for extent in footer.extents(chunk, columns))
        return file.open()

    def _is_read_by_ranges(self, base: BaseFile) -> bool:
        """pyarrow does not tell where the columns of an ORC file lie."""
        is_large_parquet = base.name.extension == "parquet" and base.size > SMALL_FILE_BYTES
        return is_large_parquet and not self._storage.is_local

    def _open_whole(self, base: BaseFile) -> pa.NativeFile:
        if self._storage.is_local:
            return self._storage.open(base.path)
        return pa.BufferReader(self._whole(base))

    def _whole(self, file: AnyFile) -> bytes:
        """Kept, since the steps of a read each come back to the file."""
        return self._cache.get(_key("bytes", file), lambda: _Bytes(self._read(file)), file).data

    def _read(self, file: AnyFile) -> bytes:
        data = self._storage.read(file.path)
        if len(data) < file.size:
            raise ValueError("cut short")
        return data


def _key(kind: str, file: AnyFile) -> Hashable:
    """On HDFS, a log grows under the same name."""
    return kind, file.path, file.size, file.writers


@contextmanager
def _decoding(file: AnyFile) -> Iterator[None]:
    try:
        with as_corrupt(f"{file.path} is damaged or cut short", *_DAMAGE):
            yield
    except FileNotFoundError:
        raise MissingFileError(file.path) from None


def effective_blocks(
    file_slice: FileSlice, snapshot: Snapshot, sources: FileDecoder
) -> list[LogFileBlock]:
    logs = sources.contents_of(file_slice.logs)
    if all(log.is_plain for log in logs):
        return [block for log in logs if snapshot.sees(log.file.writers[0]) for block in log.blocks]

    found: list[LogFileBlock] = []
    for log in logs:
        _check_writers(log.file, log.blocks, snapshot.state.history)
        for block in log.blocks:
            frame = block.frame
            if frame.type == BlockType.COMMAND:
                rolled_back = frame.header.get(Header.TARGET_INSTANT)
                if not rolled_back:
                    raise _damaged(block)
                found = [one for one in found if one.frame.instant != rolled_back]
            elif not frame.instant or snapshot.sees(frame.instant):
                found.append(block)

    for block in found:
        if block.frame.type == BlockType.DAMAGED or not block.frame.instant:
            raise _damaged(block)
        if block.frame.type not in READABLE_BLOCKS:
            raise UnsupportedError(f"log blocks of type {block.frame.type}, in {block.file.path}")
    return _apply_log_compactions(found)


def _check_writers(log: LogFile, blocks: list[LogFileBlock], history: TableHistory) -> None:
    """Headers have no checksum, and a damaged time would hide a block."""
    if log.size and not set(log.writers) <= {block.frame.instant for block in blocks}:
        raise CorruptError(f"{log.path} lacks the blocks of a commit that wrote to it")
    for block in blocks if log.writers else ():
        time = block.frame.instant
        is_stranger = time not in log.writers and block.frame.type != BlockType.COMMAND
        if is_stranger and block.frame.start < log.size and not _may_share(log, time, history):
            raise _damaged(block)


def _may_share(log: LogFile, time: str, history: TableHistory) -> bool:
    """Whether an archived or failed write may have appended to the log, as in version 6."""
    if history.has_completion_times and log.writers == (log.name.instant,):
        return False
    timeline = history.timeline
    if timeline.is_archived(time) or time in timeline.pending:
        return True
    instants = chain(timeline.instants, history.archive.instants)
    return any(instant.action in (ROLLBACK, RESTORE) for instant in instants)


def _damaged(block: LogFileBlock) -> CorruptError:
    return CorruptError(f"{block.file.path} is damaged at byte {block.frame.start}")


def _apply_log_compactions(blocks: list[LogFileBlock]) -> list[LogFileBlock]:
    """The blocks of a log compaction stand in the place of those that they sum up."""
    for time in dict.fromkeys(block.frame.instant for block in blocks if _summed_up(block)):
        summary = [block for block in blocks if block.frame.instant == time]
        replaced = {time}.union(*map(_summed_up, summary))
        place = next(n for n, block in enumerate(blocks) if block.frame.instant in replaced)
        rest = [block for block in blocks[place:] if block.frame.instant not in replaced]
        blocks = [*blocks[:place], *summary, *rest]
    return blocks


def _summed_up(block: LogFileBlock) -> list[str]:
    times = block.frame.header.get(Header.COMPACTED_INSTANTS)
    return times.split(",") if times else []


class LogCounts:
    def __init__(self, history: TableHistory) -> None:
        self._history = history
        self._stats: dict[str, dict[str, WriteStat]] = {}

    def rows(self, log: AnyFile) -> int | None:
        stat = self._stat(log)
        return stat.num_writes if stat else None

    def only_deletes(self, file: AnyFile) -> bool:
        stat = self._stat(file)
        return stat is not None and stat.num_writes == 0 < stat.num_deletes

    def may_delete(self, log: AnyFile) -> bool:
        stat = self._stat(log)
        return stat is None or stat.num_deletes > 0 or stat.num_writes == 0

    def _stat(self, file: AnyFile) -> WriteStat | None:
        """Only if one active commit wrote all of it. In version 6, Spark may append to a log."""
        if not isinstance(file.name, LogName) or len(file.writers) != 1:
            return None
        (time,) = file.writers
        instant = self._history.timeline.commits.get(time)
        if instant is None:
            return None
        commit = self._history.commit(instant)
        if time not in self._stats:
            self._stats[time] = {stat.path: stat for stat in commit.stats}
        return (
            self._stats[time].get(file.path)
            if commit.is_ours or time == file.name.instant
            else None
        )
