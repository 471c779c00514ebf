"""Reading a remote data file through the disk cache.

A range that the cache lacks is fetched just as it would be with no cache, and then kept. The cache
gives nothing that the store would not: each call has read the table's properties and timeline from
the store, and once a minute some cached bytes of each partition are fetched again and compared.
"""

from __future__ import annotations

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from hudi_flight_engine.read.table_cache import CachedValue, TableCache
from hudi_flight_engine.runtime.spill import serialize_table
from hudi_flight_engine.storage.base import ByteRange, ReadableStorage
from hudi_flight_engine.storage.cached import TableDiskCache, file_version
from hudi_flight_engine.timeline.file_system_view import AnyFile

_CHECK_SECONDS = 60
_CHECKED_BYTES = 64 << 10


class CachedFile:
    """A `ReadableStorage` for one committed file, whose path its methods must be given."""

    is_local = False

    def __init__(
        self, file: AnyFile, storage: ReadableStorage, disk: TableDiskCache, memory: TableCache
    ) -> None:
        self._file = file
        self._storage = storage
        self._cache = disk
        self._memory = memory
        self._num_clears = disk.num_clears
        appenders = (one for one in file.writers if one != file.name.written_at)
        self._version = file_version(file.size, appenders)

    def read(self, path: str) -> bytes:
        whole = ByteRange(0, self._file.size)
        if whole in self._cached_ranges() and (data := self._read_entry(whole, whole)):
            return bytes(data)
        fetched = self._storage.read(path)
        self._keep(whole, fetched)
        return fetched

    def read_ranges(self, path: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        """Take the start of each range from the cache, and fetch the rest in one piece."""
        cached = self._cached_ranges()
        found = [self._read_start(one, cached) for one in ranges]
        missing = {
            number: ByteRange(start, one.end)
            for number, one in enumerate(ranges)
            if (start := one.start + sum(map(len, found[number]))) < one.end
        }
        fetched = self._storage.read_ranges(path, list(missing.values())) if missing else []
        for (number, rest), data in zip(missing.items(), fetched, strict=True):
            self._keep(rest, data)
            found[number].append(data)
        return [b"".join(parts) for parts in found]

    def open(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self.read(path))

    def derive(self, key: object, build: Callable[[], pa.Table]) -> pa.Table:
        """Return a table that follows from the file and the `key`, and build it only once."""
        entry = self._cache.entry(self._file.path, (self._version, key, _CODE_VERSION))
        if stored := self._cache.disk.read(entry):
            return _copy_columns(pa.ipc.open_stream(pa.py_buffer(stored)).read_all())
        table = build()
        self._cache.add(entry, memoryview(serialize_table(table)), self._num_clears)
        return table

    def _read_start(self, wanted: ByteRange, cached: list[ByteRange]) -> list[bytes | memoryview]:
        """Read from the start of a range for as long as entries hold it."""
        parts: list[bytes | memoryview] = []
        position = wanted.start
        for one in cached:
            part = ByteRange(position, min(one.end, wanted.end))
            if one.start <= part.start < part.end and (data := self._read_entry(one, part)):
                parts.append(data)
                position = part.end
        return parts

    def _read_entry(self, held: ByteRange, part: ByteRange) -> memoryview | None:
        entry = self._cache.range_entry(self._file.path, self._version, held)
        return self._cache.disk.read(entry, part.start - held.start, part.end - held.start)

    def _keep(self, byte_range: ByteRange, data: bytes) -> None:
        if data and len(data) == byte_range.end - byte_range.start:  # or it is cut short, or grew
            entry = self._cache.range_entry(self._file.path, self._version, byte_range)
            self._cache.add(entry, data, self._num_clears)

    def _cached_ranges(self) -> list[ByteRange]:
        """List the file's entries, once a check of its partition in this minute has passed."""
        began, was_empty = self._memory.get("first use of the disk", self._note_first_use).value
        period = int((time.monotonic() - began) // _CHECK_SECONDS)
        ranges = self._cache.ranges(self._file.path, self._version)
        if not ranges or (was_empty and period == 0):
            return ranges
        check = partial(self._check, ranges[-1])
        self._memory.get(("check of the disk", self._file.partition, period), check)
        return ranges if self._num_clears == self._cache.num_clears else []

    def _note_first_use(self) -> CachedValue[tuple[float, bool]]:
        return CachedValue((time.monotonic(), not self._cache.files()))

    def _check(self, held: ByteRange) -> CachedValue[None]:
        """Raise if the store refuses some cached bytes, and clear the cache if it has others."""
        sample = ByteRange(max(held.start, held.end - _CHECKED_BYTES), held.end)
        try:
            (stored,) = self._storage.read_ranges(self._file.path, [sample])
        except FileNotFoundError:
            stored = b""
        if self._read_entry(held, sample) not in (None, stored):
            self._cache.clear()
        return CachedValue(None)


def _copy_columns(table: pa.Table) -> pa.Table:
    """Copy each column, so that keeping one does not keep the whole entry in memory."""
    columns = [pa.concat_arrays(one.chunks) if one.num_chunks else one for one in table.columns]
    return pa.table(columns, schema=table.schema)


def _hash_code() -> str:
    code = hashlib.sha256(f"{pa.__version__} {np.__version__}".encode())
    modules = sorted(Path(__file__).parents[1].rglob("*.py"))
    for module in modules:
        code.update(module.read_bytes())
    return code.hexdigest() if modules else secrets.token_hex()


_CODE_VERSION = _hash_code()
"""What other code has derived, such as the hashes of keys, is a miss.

It is found at import, since an upgrade may replace the source while this process runs.
"""
