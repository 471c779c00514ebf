"""Fetching and decoding base files and log blocks, in the schemas that they were written in.

This is where a read meets storage. It makes as few requests as it can, caches what would be costly
to get again, and turns a missing or damaged file into an error that names it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from hudi_flight_engine.errors import CorruptError, UnsupportedError, as_corrupt
from hudi_flight_engine.format.avro_blocks import decode_data_block
from hudi_flight_engine.format.base_files import (
    Footer,
    OrcFooter,
    ParquetFooter,
    open_parquet,
    parquet_footer_start,
)
from hudi_flight_engine.format.delete_blocks import DeleteBlock, decode_deletes
from hudi_flight_engine.format.log_blocks import BlockType, Header, LogBlock, Sliceable, scan_blocks
from hudi_flight_engine.read.cached_file import CachedFile
from hudi_flight_engine.read.table_cache import CachedValue, TableCache
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.storage.base import ByteRange, RangedFile, ReadableStorage, SparseFile
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, LogFile
from hudi_flight_engine.timeline.snapshot import Snapshot, describe_lost_file

SMALL_FILE_BYTES = 1 << 20
"""From an object store, a base file up to this size comes whole, in one request."""
READABLE_BLOCKS = (BlockType.AVRO, BlockType.PARQUET, BlockType.DELETE)

_SMALL_LOG_BYTES = 8 << 20
"""A log file up to this size is read whole. Of a larger one, only the block headers are."""
_FOOTER_GUESS_BYTES = 256 << 10
_BLOCK_EXPANSION = 3
"""Log blocks take about this many times their stored size once decoded."""
_FOOTER_TYPES: dict[str, Callable[[pa.NativeFile], Footer]] = {
    "parquet": ParquetFooter,
    "orc": OrcFooter,
}
_DAMAGE = (ValueError, KeyError, TypeError, OSError, struct.error, pa.ArrowNotImplementedError)
"""What decoders raise for bad bytes."""


class FileDecoder:
    """Decodes the files of one table, through the disk cache if the `snapshot` has one."""

    def __init__(
        self, storage: ReadableStorage, cache: TableCache, snapshot: Snapshot | None = None
    ) -> None:
        self._storage = storage
        self._cache = cache
        self._snapshot = snapshot
        self._disk_cache = snapshot.disk_cache if snapshot else None

    # Base files

    def footer(self, base: BaseFile) -> Footer:
        key = "footer", base.path, base.size
        return self._cache.get(key, partial(self._read_footer, base), base)

    def has_footer(self, base: BaseFile) -> bool:
        """Whether `footer` would answer from the cache."""
        return self._cache.has(("footer", base.path, base.size))

    def read_chunk(
        self, base: BaseFile, chunk: range, columns: Sequence[str], batch_bytes: int
    ) -> Iterator[pa.Table]:
        """Decode some columns of a range of row groups, in tables of about `batch_bytes`."""
        footer = self.footer(base)
        # With no column at all, the readers lose count of the rows.
        columns = columns or footer.schema.names[:1]
        count = 0
        with self._reading(base), self._open_chunk(base, footer, chunk, columns) as file:
            for rows in footer.read(file, chunk, columns, batch_bytes):
                count += rows.num_rows
                yield rows
            if count != len(footer.rows_of(chunk)):
                raise ValueError("rows are missing")

    def _read_footer(self, base: BaseFile) -> Footer:
        if base.name.extension not in _FOOTER_TYPES:
            raise UnsupportedError(
                f"{base.name.extension} base files, such as {base.path}, cannot be read; use Spark "
                "to copy the rows to a table of Parquet files"
            )
        with self._reading(base), self._open_footer(base) as file:
            return _FOOTER_TYPES[base.name.extension](file)

    def _open_footer(self, base: BaseFile) -> pa.NativeFile:
        if not self._is_read_by_ranges(base):
            return self._open_whole(base)
        return fetch_parquet_footer(self._source(base), base.path, base.size)

    def _open_chunk(
        self, base: BaseFile, footer: Footer, chunk: range, columns: Sequence[str]
    ) -> pa.NativeFile:
        if not (self._is_read_by_ranges(base) and isinstance(footer, ParquetFooter)):
            return self._open_whole(base)
        file = SparseFile(self._source(base), base.path, base.size)
        file.fetch(ByteRange(*extent) for extent in footer.extents(chunk, columns))
        return file.open()

    def _is_read_by_ranges(self, base: BaseFile) -> bool:
        # Only Parquet: pyarrow does not tell where the columns of an ORC file lie.
        is_large_parquet = base.name.extension == "parquet" and base.size > SMALL_FILE_BYTES
        return is_large_parquet and not self._storage.is_local

    def _open_whole(self, base: BaseFile) -> pa.NativeFile:
        if self._storage.is_local:
            return self._storage.open(base.path)
        return pa.BufferReader(self._cached_bytes(base))

    # Log files

    def contents(self, log: LogFile) -> LogContents:
        """List the blocks of a log file, without decoding them."""
        return self._cache.get(_file_key("frames", log), partial(self._list_blocks, log), log)

    def has_contents(self, log: LogFile) -> bool:
        """Whether `contents` would answer from the cache."""
        return self._cache.has(_file_key("frames", log))

    def fetch_contents(self, logs: Sequence[LogFile]) -> list[LogContents]:
        """List the blocks of several log files. Those not yet cached are fetched concurrently."""
        if self._storage.is_local:
            return list(map(self.contents, logs))
        uncached = [log for log in logs if not self.has_contents(log)]
        fetched = {one.file: one for one in concurrent_map(self._storage, self.contents, uncached)}
        return [fetched.get(log) or self.contents(log) for log in logs]

    def open_block(self, block: LogFileBlock) -> OpenBlock:
        """Open a block of rows, so that its schema is known and its columns can be read."""
        if block.frame.type == BlockType.AVRO or not self._storage.is_local:
            rows = self._cached_block_rows(block)
            return OpenBlock(block.file, rows.schema, rows)
        with _reporting_damage(block.file):
            parquet = open_parquet(pa.BufferReader(self._block_bytes(block)))
            return OpenBlock(block.file, parquet.schema_arrow, parquet)

    def block_schema(self, block: LogFileBlock) -> pa.Schema:
        return self._cached_block_rows(block).schema

    def block_deletes(self, block: LogFileBlock) -> DeleteBlock:
        key = "deletes", block.identity
        return self._cache.get(key, partial(self._decode_deletes, block), block.file)

    def _list_blocks(self, log: LogFile) -> LogContents:
        with self._reading(log):
            data: Sliceable = RangedFile(self._source(log), log.path, log.size)
            if log.size <= _SMALL_LOG_BYTES:
                data = self._read(log).value if self._storage.is_local else self._cached_bytes(log)
            contents = LogContents(log, [LogFileBlock(log, frame) for frame in scan_blocks(data)])
        if self._disk_cache and contents.may_be_damaged:
            self._discard(log)
        return contents

    def _cached_block_rows(self, block: LogFileBlock) -> pa.Table:
        """Decode all columns: Avro cannot give just some, and a store would need more requests."""
        key = "rows", block.identity
        return self._cache.get(key, partial(self._decode_rows, block), block.file)

    def _decode_rows(self, block: LogFileBlock) -> pa.Table:
        with self._reading(block.file):
            data = self._block_bytes(block)
            if block.frame.type == BlockType.AVRO:
                return decode_data_block(data, block.frame.header[Header.SCHEMA])
            return open_parquet(pa.BufferReader(data)).read(use_threads=False)

    def _decode_deletes(self, block: LogFileBlock) -> DeleteBlock:
        with self._reading(block.file):
            return decode_deletes(self._block_bytes(block), block.file.path)

    def _block_bytes(self, block: LogFileBlock) -> bytes:
        start, end = block.frame.start, block.frame.end
        if self._cache.has(_file_key("bytes", block.file)):
            return self._cached_bytes(block.file)[start:end]
        return self._source(block.file).read_ranges(block.file.path, [ByteRange(start, end)])[0]

    # Whole files

    def _cached_bytes(self, file: AnyFile) -> bytes:
        """Fetch a whole file once, since each step of a read comes back to it."""
        return self._cache.get(_file_key("bytes", file), partial(self._read, file), file).value

    def _read(self, file: AnyFile) -> CachedValue[bytes]:
        data = self._source(file).read(file.path)
        if len(data) < file.size:
            raise ValueError("cut short")
        return CachedValue(data, len(data))

    # The disk cache

    def derive(self, file: AnyFile, key: object, build: Callable[[], pa.Table]) -> pa.Table:
        """Build a table from a file, or take it from the disk cache, where it outlives a restart.

        The `repr` of `key` must tell all else that the table depends on.
        """
        source = self._source(file)
        return source.derive(key, build) if isinstance(source, CachedFile) else build()

    def _source(self, file: AnyFile) -> ReadableStorage:
        if not (self._snapshot and self._disk_cache):
            return self._storage
        # A commit may read its own files before it completes. If it fails, their names are free.
        if not self._snapshot.state.timeline.is_committed(file.name.written_at):
            return self._storage
        return CachedFile(file, self._storage, self._disk_cache, self._cache)

    @contextmanager
    def _reading(self, file: AnyFile) -> Iterator[None]:
        try:
            with _reporting_damage(file):
                yield
        except CorruptError:
            self._discard(file)
            raise

    def _discard(self, file: AnyFile) -> None:
        """Keep no copy of a damaged file, which would outlast its repair."""
        if self._disk_cache:
            self._disk_cache.remove({self._disk_cache.file_name(file.path)})


@dataclass(frozen=True)
class LogFileBlock:
    """A log block, with the file that holds it."""

    file: LogFile
    frame: LogBlock
    """Its type, its header and where its content lies."""

    @cached_property
    def identity(self) -> Hashable:
        """Names the block in the cache. In version 6, a log may take the name of an undone one."""
        return self.file.path, self.frame.instant, self.frame.start, self.frame.end

    @property
    def size(self) -> int:
        return self.frame.end - self.frame.start

    @property
    def decoded_size(self) -> int:
        """An estimate of its size in memory."""
        return _BLOCK_EXPANSION * self.size

    @property
    def holds_deletes(self) -> bool:
        return self.frame.type == BlockType.DELETE

    @property
    def is_partial(self) -> bool:
        """Whether it holds partial updates, which have only some of the table's columns."""
        return self.frame.header.get(Header.PARTIAL, "").lower() == "true"


@dataclass(frozen=True)
class LogContents:
    """All the blocks of a log file, whether or not a snapshot counts them."""

    file: LogFile
    blocks: list[LogFileBlock]

    @property
    def nbytes(self) -> int:
        return sum(len(text) for block in self.blocks for text in block.frame.header.values())

    @property
    def may_be_damaged(self) -> bool:
        """Headers have no checksum, so any block that no known commit explains may be damage."""
        if self.file.writers:
            return not self.is_plain
        return any(block.frame.type not in READABLE_BLOCKS for block in self.blocks)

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
class OpenBlock:
    """A block of rows that is decoded already, or is ready to decode some of its columns."""

    file: LogFile
    schema: pa.Schema
    content: pa.Table | pq.ParquetFile

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Return the rows, with at least these columns."""
        if isinstance(self.content, pa.Table):
            return self.content
        with _reporting_damage(self.file):
            return self.content.read(list(columns or self.schema.names[:1]), use_threads=False)


class MissingFileError(CorruptError):
    """A file of the snapshot is gone.

    Only a new look at the table can tell whether that is damage or the cleaner's work, so callers
    catch it and ask `Snapshot.explain_missing`.
    """

    def __init__(self, path: str) -> None:
        super().__init__(describe_lost_file(path))
        self.path = path


def fetch_parquet_footer(storage: ReadableStorage, path: str, size: int) -> pa.NativeFile:
    """Open a Parquet file of which only the footer is fetched."""
    file = SparseFile(storage, path, size)
    tail = ByteRange(max(0, size - _FOOTER_GUESS_BYTES), size)
    file.fetch([tail])
    # The rest of the footer, if the guess was too small.
    file.fetch([ByteRange(parquet_footer_start(file.open()), tail.start)])
    return file.open()


def _file_key(kind: str, file: AnyFile) -> Hashable:
    # The path is not enough: on HDFS, a log grows under the same name.
    return kind, file.path, file.size, file.writers


@contextmanager
def _reporting_damage(file: AnyFile) -> Iterator[None]:
    try:
        with as_corrupt(f"{file.path} is damaged or cut short", *_DAMAGE):
            yield
    except FileNotFoundError:
        raise MissingFileError(file.path) from None
