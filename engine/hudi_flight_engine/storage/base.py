"""The `Storage` protocol: all that the engine needs from a disk or an object store.

Two classes use it to read parts of a large file in few requests. `RangedFile` fetches on demand,
for log files and HFiles. `SparseFile` is filled beforehand, for the footer and the wanted columns
of a Parquet file.
"""

from __future__ import annotations

import mmap
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple, Protocol

import pyarrow as pa

from hudi_flight_engine.errors import CorruptError, StorageError

_WINDOW_BYTES = 64 << 10
"""The least that a `RangedFile` fetches, so that the next small slices need no request."""
_GAP_BYTES = 512 << 10
"""Ranges this close are joined: fetching the gap is quicker than one more request."""


class AccessDeniedError(StorageError):
    """The storage refuses by its permissions, or is read-only, so trying again will not help."""


class FolderListing(NamedTuple):
    """What lies directly in a folder."""

    files: dict[str, int]
    """The size of each file, by its name."""
    folders: list[str]


class ByteRange(NamedTuple):
    """The bytes from `start` up to, but not including, `end`."""

    start: int
    end: int


class TaggedBytes(NamedTuple):
    """The content of a file, with the tag that a compare-and-swap of it needs."""

    data: bytes
    tag: str
    """It changes when the bytes do. On S3, the same bytes written again get the same tag."""


class ReadableStorage(Protocol):
    """The part of `Storage` that reads the contents of files."""

    is_local: bool
    """Whether this is a disk, where Spark locks by a plain file and requests cost nothing."""

    def read(self, path: str) -> bytes:
        """Read a whole file."""

    def read_ranges(self, path: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        """Read several parts of a file together. Those that pass its end come back short."""

    def open(self, path: str) -> pa.NativeFile:
        """Open a file for random access. On an object store, this fetches all of it."""


class Storage(ReadableStorage, Protocol):
    """Access to the files in one table's folder. Paths are relative to it, with `/` between names.

    A missing file is `FileNotFoundError`, since only the caller knows what that means. Other
    failures are `StorageError`.
    """

    uri: str
    """How Spark names the folder. It must not reach a client."""

    def check_safe_to_write(self) -> None:
        """Refuse a store that ignores the conditions of `create` and `swap`."""

    def names(self, folder: str) -> list[str]:
        """Return the names of the files and folders in a folder; none if it is missing."""

    def listing(self, folder: str) -> FolderListing:
        """Like `names`, but with files apart from folders, and with their sizes."""

    def modified(self, path: str) -> datetime | None:
        """Return when a file was last written, by the store's clock; None if it is missing."""

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        """Write a new file atomically, or raise `FileExistsError`.

        When a reply is lost, the file that is in the way may be the caller's own.
        """

    def replace(self, path: str, data: bytes | memoryview) -> None:
        """Write a file atomically and durably, over any that is there."""

    def touch(self, path: str) -> None:
        """Write an empty file that need not survive a power cut."""

    def output(self, path: str) -> AbstractContextManager[pa.NativeFile]:
        """Open a new file to stream into. It may be seen half written, and ends up durable."""

    def delete(self, paths: Iterable[str]) -> None:
        """Remove files, in any order. Missing ones are fine."""

    def delete_folder(self, folder: str) -> None:
        """Remove a folder and all that is in it. A missing one is fine."""

    def load(self, path: str) -> TaggedBytes | None:
        """Read a file that is written only by `swap`. Returns None if there is none yet."""

    def swap(self, path: str, data: bytes, tag: str | None) -> str | None:
        """Compare-and-swap: replace a small file if it still has this tag, or with None, create it.

        Returns the new tag, or None if the condition failed. As with `create`, the write that made
        it fail may be the caller's own. The file need not survive a power cut.
        """


class TableStorage(Storage, Protocol):
    """The storage of a whole table, as opposed to a view of it or a buffer in front of it."""

    rewrite_seconds: float
    """How long the store makes a write wait after another write to the same path."""

    def output(self, path: str, *, durable: bool = True) -> AbstractContextManager[pa.NativeFile]:
        """As for any `Storage`, but the caller may choose to `sync` the file itself."""

    def swap(self, path: str, data: bytes, tag: str | None, *, durable: bool = False) -> str | None:
        """As for any `Storage`, but the caller may ask that the content survives a power cut."""

    def ancestor(self, levels: int) -> TableStorage | None:
        """Open the folder that lies so many levels above this one, if there is such a folder."""

    def create_copies(self, paths: Sequence[str], data: bytes) -> None:
        """Write the same small file atomically at each of these paths that has none yet.

        A copy is sure to survive a power cut only once a file in its folder has been synced.
        """

    def sync(self, paths: Iterable[str]) -> None:
        """Make files durable that were written without that."""

    def move(self, targets: Mapping[str, str]) -> None:
        """Move files, each given with its new path, in any order. Missing ones are fine.

        A file is at its new path before it is gone from the old one.
        """


def join_path(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def check_inside_table(path: str) -> None:
    """Refuse a path that leaves the table's folder.

    Paths also come from a table's own metadata, which anyone may have written.
    """
    if path.startswith("/") or ".." in path.split("/") or "\0" in path:
        raise CorruptError(f"the path {path!r} leaves the table's folder")


def is_checksum_file(name: str) -> bool:
    """Whether this is one of the `.crc` files that Hadoop keeps beside each file on a disk.

    Copies of a table bring them along to object stores too.
    """
    return name.startswith(".") and name.endswith(".crc")


# Reading parts of a file


class RangedFile:
    """A file that can be sliced like bytes, without being read whole.

    Reading raises `ValueError` if the file is shorter than it should be.
    """

    def __init__(self, storage: ReadableStorage, path: str, size: int) -> None:
        self._storage = storage
        self._path = path
        self._size = size
        self._window = ByteRange(0, 0), b""
        self._prefetched: list[tuple[ByteRange, bytes]] = []

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(self._size)
        if start >= end:
            return b""
        after = bisect_right(self._prefetched, start, key=lambda fetched: fetched[0].start)
        for byte_range, data in (*self._prefetched[after - 1 : after], self._window):
            if byte_range.start <= start and end <= byte_range.end:
                return data[start - byte_range.start : end - byte_range.start]
        (self._window,) = self._read([ByteRange(start, max(end, start + _WINDOW_BYTES))])
        return self._window[1][: end - start]

    def prefetch(self, ranges: Iterable[ByteRange]) -> None:
        """Fetch these ranges together, in place of any that were prefetched before."""
        self._prefetched = self._read(coalesce_ranges(ranges))

    def find(self, wanted: bytes, start: int, /) -> int:
        """Like `bytes.find`."""
        for first in range(start, self._size, _WINDOW_BYTES):
            found = self[first : first + _WINDOW_BYTES + len(wanted)].find(wanted)
            if found >= 0:
                return first + found
        return -1

    def _read(self, ranges: list[ByteRange]) -> list[tuple[ByteRange, bytes]]:
        ranges = [ByteRange(max(0, start), min(self._size, end)) for start, end in ranges]
        found = list(zip(ranges, self._storage.read_ranges(self._path, ranges), strict=True))
        if any(len(data) < byte_range.end - byte_range.start for byte_range, data in found):
            raise ValueError("cut short")
        return found


class SparseFile:
    """Some ranges of a remote file, in a form that Arrow reads with no call back into Python.

    What was not fetched reads as zeros, and takes no memory.
    """

    def __init__(self, storage: ReadableStorage, path: str, size: int) -> None:
        self._storage = storage
        self._path = path
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def fetch(self, ranges: Iterable[ByteRange]) -> None:
        """Fill in these ranges. Raises `ValueError` if the file does not have them."""
        wanted = coalesce_ranges(ranges)
        if any(start < 0 or end > len(self._memory) for start, end in wanted):
            raise ValueError("a range lies outside the file")
        fetched = self._storage.read_ranges(self._path, wanted)
        for (start, end), data in zip(wanted, fetched, strict=True):
            if len(data) != end - start:
                raise ValueError("cut short")
            self._memory[start:end] = data

    def open(self) -> pa.NativeFile:
        return pa.BufferReader(pa.py_buffer(self._memory))


def coalesce_ranges(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Sort ranges, join those that are close, and leave out empty ones."""
    joined: list[ByteRange] = []
    for byte_range in sorted(one for one in ranges if one.start < one.end):
        if joined and byte_range.start - joined[-1].end <= _GAP_BYTES:
            joined[-1] = ByteRange(joined[-1].start, max(joined[-1].end, byte_range.end))
        else:
            joined.append(byte_range)
    return joined
