"""Reading parts of a large file, in few requests.

`RangedFile` fetches on demand, for log files and HFiles. `SparseFile` is filled beforehand, for the
footer and the wanted columns of a Parquet file.
"""

from __future__ import annotations

import mmap
from bisect import bisect_right
from collections.abc import Iterable

import pyarrow as pa

from hudi_flight_engine.storage.base import ByteRange, Storage

_WINDOW_BYTES = 64 << 10
"""The least that a `RangedFile` fetches, so that the next small slices need no request."""
_GAP_BYTES = 512 << 10
"""Ranges this close are joined: fetching the gap is quicker than one more request."""


class RangedFile:
    """A file that can be sliced like bytes, without being read whole.

    Reading raises `ValueError` if the file is shorter than it should be.
    """

    def __init__(self, storage: Storage, path: str, size: int) -> None:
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

    def hold(self, ranges: Iterable[ByteRange]) -> None:
        """Prefetch these ranges together, in place of any that were prefetched before."""
        self._prefetched = self._read(coalesce(ranges))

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

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage = storage
        self._path = path
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def fetch(self, ranges: Iterable[ByteRange]) -> None:
        """Fill in these ranges. Raises `ValueError` if the file does not have them."""
        wanted = coalesce(ranges)
        if any(start < 0 or end > len(self._memory) for start, end in wanted):
            raise ValueError("a range lies outside the file")
        fetched = self._storage.read_ranges(self._path, wanted)
        for (start, end), data in zip(wanted, fetched, strict=True):
            if len(data) != end - start:
                raise ValueError("cut short")
            self._memory[start:end] = data

    def open(self) -> pa.NativeFile:
        return pa.BufferReader(pa.py_buffer(self._memory))


def coalesce(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Sort ranges, join those that are close, and leave out empty ones."""
    joined: list[ByteRange] = []
    for byte_range in sorted(one for one in ranges if one.start < one.end):
        if joined and byte_range.start - joined[-1].end <= _GAP_BYTES:
            joined[-1] = ByteRange(joined[-1].start, max(joined[-1].end, byte_range.end))
        else:
            joined.append(byte_range)
    return joined
