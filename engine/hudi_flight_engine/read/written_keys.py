"""Filling the key index as files are written, so that the next look-up need not read them back.

A write only copies keys and ordering values. The first look-up hashes and sorts them, so a table
that is never searched does not pay for that. Until then they lie among the decoded columns, where
they displace nothing.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator

import pyarrow as pa

from hudi_flight_engine.format.log_blocks import BLOCK_TAIL_BYTES
from hudi_flight_engine.read.merger import VersionKind
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.schema.columns import RECORD_KEY
from hudi_flight_engine.timeline.file_system_view import AnyFile, BaseFile, LogFile

SMALL_LOG_BYTES = 32 << 10
"""Logs up to this size are indexed together, by `small_logs`."""
_MAX_UNCOPIED_BLOCKS = 64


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
        self._held_bytes = 0
        self._is_full = not reader.config.key
        self._lock = threading.Lock()

    def track_base_file(self, base: BaseFile, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Copy the versions of all the rows on their way to a file, and yield the rows."""
        parts = []
        for rows in tables:
            if rows.num_rows and (versions := self._copy_versions(rows, VersionKind.BASE)):
                parts.append(versions)
            yield rows
        if parts and not self._is_full:
            self._kept.append((base, None, pa.concat_tables(parts).combine_chunks()))

    def track_block(self, log: LogFile, extent: range, rows: pa.Table) -> None:
        """Copy the versions of a block of rows, which takes up these bytes of the log."""
        if extent.start and extent.stop <= SMALL_LOG_BYTES:
            return  # or `take_written_log` would take this block for all of the log
        end = extent.stop - BLOCK_TAIL_BYTES
        is_small = rows.get_total_buffer_size() <= SMALL_LOG_BYTES
        if is_small and len(self._uncopied) < _MAX_UNCOPIED_BLOCKS:
            self._uncopied.append((log, end, rows))
        elif versions := self._copy_versions(rows, VersionKind.ROW):
            self._kept.append((log, end, versions))

    def add_to_index(self) -> None:
        self._copy_small_blocks()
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
            self._kept, self._uncopied, self._held_bytes = [], [], 0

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


def _cache_key(reader: SnapshotReader, file: AnyFile, end: int | None) -> Hashable:
    return "written keys", file.path, end, reader.versions_cache_key
