"""Filling the key index as files are written, so that the next look-up need not read them back.

A write only copies keys and ordering values. The first look-up hashes and sorts them, so a table
that is never searched does not pay for that. Until then they lie among the decoded columns, where
they displace nothing.

Of a small base file all the rows are kept, since the next few new rows will have it rewritten.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator

import pyarrow as pa

from hudi_flight_engine.arrow.arrays import repeat_value
from hudi_flight_engine.format.log_blocks import BLOCK_TAIL_BYTES
from hudi_flight_engine.read.merger import VersionKind
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.schema.columns import COMMIT_TIME, RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, LogFile

SMALL_LOG_BYTES = 32 << 10
"""Logs up to this size are indexed together, by `small_logs`."""
_SMALL_BASE_BYTES = 1 << 20
"""The most that the rows of a small base file take in memory."""
_MAX_SMALL_FILES = 64
"""How many small blocks, and how many small base files, a commit holds the rows of."""


class WrittenKeys:
    """The versions of the rows in one commit's files, up to one step of the memory budget.

    They reach the cache only through `add_to_index`, once the commit has succeeded. Whoever writes
    files must `close` it in any case. Several threads may write at once.
    """

    def __init__(self, reader: SnapshotReader) -> None:
        self._reader = reader
        self._memory = reader.memory
        self._kept: list[tuple[AnyFile, int | None, pa.Table]] = []
        self._uncopied: list[tuple[LogFile, int, pa.Table]] = []
        """Small blocks with their rows, whose versions are copied after the commit."""
        self._small_bases: list[tuple[BaseFile, list[pa.Table]]] = []
        self._small_base_bytes = min(_SMALL_BASE_BYTES, self._memory.step_bytes // _MAX_SMALL_FILES)
        self._held_bytes = 0
        self._is_full = not reader.config.key
        self._lock = threading.Lock()

    def track_base_file(self, base: BaseFile, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Copy the versions of all the rows on their way to a file, and yield the rows."""
        parts, held = list[pa.Table](), list[pa.Table]()
        room = self._small_base_bytes if len(self._small_bases) < _MAX_SMALL_FILES else 0
        for rows in filter(len, tables):
            held.append(rows)
            room -= rows.get_total_buffer_size()
            if room < 0:
                parts += filter(None, (self._copy_versions(one, VersionKind.BASE) for one in held))
                held = []
            yield rows
        if held:
            self._small_bases.append((base, held))
        elif parts and not self._is_full:
            self._kept.append((base, None, pa.concat_tables(parts).combine_chunks()))

    def track_block(self, log: LogFile, extent: range, rows: pa.Table) -> None:
        """Copy the versions of a block of rows, which takes up these bytes of the log."""
        if extent.start and extent.stop <= SMALL_LOG_BYTES:
            return  # or `take_written_log` would take this block for all of the log
        end = extent.stop - BLOCK_TAIL_BYTES
        is_small = rows.get_total_buffer_size() <= SMALL_LOG_BYTES
        if is_small and len(self._uncopied) < _MAX_SMALL_FILES:
            self._uncopied.append((log, end, rows))
        elif versions := self._copy_versions(rows, VersionKind.ROW):
            self._kept.append((log, end, versions))

    def add_to_index(self) -> None:
        self._copy_small_blocks()
        for base, tables in self._small_bases:
            self._offer_rows(base, tables)
        kept = self._kept
        self.close()
        for file, end, versions in kept:
            value = CachedValue(versions, versions.get_total_buffer_size())
            self._reader.cache.offer_decoded(_cache_key(self._reader, file, end), value, file, 0)

    def close(self) -> None:
        """Give back the memory."""
        with self._lock:
            if self._held_bytes:
                self._memory.release(self._held_bytes)
            self._kept, self._uncopied, self._small_bases, self._held_bytes = [], [], [], 0

    def _offer_rows(self, base: BaseFile, tables: list[pa.Table]) -> None:
        """Copy all the rows of a small base file into the cache, and keep their versions."""
        reader, batches = self._reader, pa.concat_tables(tables).to_batches()
        copy = pa.Table.from_batches([pa.concat_batches(batches)])  # type: ignore[attr-defined]
        if copy.schema.get_field_index(COMMIT_TIME) < 0:
            copy = copy.add_column(0, COMMIT_TIME, repeat_value(base.name.instant, copy.num_rows))
        value = CachedValue(copy, copy.get_total_buffer_size())
        reader.cache.offer_decoded(_rows_key(reader, base), value, base, 0)
        if reader.config.key:
            versions = reader.build_versions(copy, copy[RECORD_KEY], VersionKind.BASE)
            self._kept.append((base, None, versions))

    def _copy_small_blocks(self) -> None:
        """Copy the versions of all small blocks at once, which costs no more than for one."""
        if not self._uncopied:
            return
        all_rows, start = pa.concat_tables(rows for *_, rows in self._uncopied), 0
        if versions := self._copy_versions(all_rows, VersionKind.ROW):
            for log, end, rows in self._uncopied:
                self._kept.append((log, end, versions.slice(start, rows.num_rows)))
                start += rows.num_rows

    def _copy_versions(self, rows: pa.Table, kind: VersionKind) -> pa.Table | None:
        """None once there is no room. The buffers of `rows` may be a caller's, so none is kept."""
        if self._is_full:
            return None
        versions = self._reader.build_versions(rows, rows[RECORD_KEY], kind)
        columns = [pa.concat_arrays(column.chunks) for column in versions.columns]
        copy = pa.Table.from_arrays(columns, schema=versions.schema)
        size = copy.get_total_buffer_size()
        with self._lock:
            if self._held_bytes + size > self._memory.step_bytes or not self._memory.try_hold(size):
                self._is_full = True
                return None
            self._held_bytes += size
        return copy


def take_written_versions(
    reader: SnapshotReader, file: AnyFile, end: int | None = None
) -> pa.Table | None:
    """Take the versions of a base file, or of the block with this `end`, out of the cache."""
    kept: CachedValue[pa.Table] | None = reader.cache.pop_decoded(_cache_key(reader, file, end))
    return kept.value if kept else None


def take_written_log(reader: SnapshotReader, log: LogFile) -> pa.Table | None:
    """Take the versions of a small log out of the cache, if it is a single block of rows."""
    return take_written_versions(reader, log, log.size - BLOCK_TAIL_BYTES)


def take_written_rows(reader: SnapshotReader, base: BaseFile) -> pa.Table | None:
    """Take a small base file's rows out of the cache. They lack the columns that name the file."""
    kept: CachedValue[pa.Table] | None = reader.cache.pop_decoded(_rows_key(reader, base))
    return kept.value if kept else None


def _rows_key(reader: SnapshotReader, base: BaseFile) -> Hashable:
    return "written rows", base.path, reader.schema


def _cache_key(reader: SnapshotReader, file: AnyFile, end: int | None) -> Hashable:
    return "written keys", file.path, end, reader.versions_cache_key
