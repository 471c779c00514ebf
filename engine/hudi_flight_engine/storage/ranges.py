"""A large file that can be sliced like bytes, without being read whole."""

import mmap
from bisect import bisect_right
from collections.abc import Iterable

import pyarrow as pa

from hudi_flight_engine.storage.base import ByteRange, Storage

_WINDOW_BYTES = 64 << 10


class RangedFile:
    """Reading raises `ValueError` if the file is shorter than it should be."""

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage = storage
        self._path = path
        self._size = size
        self._window = ByteRange(0, 0), b""
        self._held: list[tuple[ByteRange, bytes]] = []

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(self._size)
        if start >= end:
            return b""
        after = bisect_right(self._held, start, key=lambda held: held[0].start)
        for span, data in (*self._held[after - 1 : after], self._window):
            if span.start <= start and end <= span.end:
                return data[start - span.start : end - span.start]
        (self._window,) = self._read([ByteRange(start, max(end, start + _WINDOW_BYTES))])
        return self._window[1][: end - start]

    def hold(self, spans: Iterable[ByteRange]) -> None:
        """Fetch these together, in place of any held before, since they will soon be wanted."""
        self._held = self._read(coalesce(spans))

    def find(self, wanted: bytes, start: int, /) -> int:
        for first in range(start, self._size, _WINDOW_BYTES):
            found = self[first : first + _WINDOW_BYTES + len(wanted)].find(wanted)
            if found >= 0:
                return first + found
        return -1

    def _read(self, spans: list[ByteRange]) -> list[tuple[ByteRange, bytes]]:
        spans = [ByteRange(max(0, start), min(self._size, end)) for start, end in spans]
        found = list(zip(spans, self._storage.read_ranges(self._path, spans), strict=True))
        if any(len(data) < span.end - span.start for span, data in found):
            raise ValueError("cut short")
        return found


_GAP_BYTES = 512 << 10
"""Fetching this much that nobody wants is quicker than one more request."""


class SparseFile:
    """What was not fetched reads as zeros, and takes no memory."""

    def __init__(self, storage: Storage, path: str, size: int) -> None:
        self._storage = storage
        self._path = path
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def fetch(self, spans: Iterable[ByteRange]) -> None:
        wanted = coalesce(spans)
        if any(span.start < 0 or span.end > len(self._memory) for span in wanted):
            raise ValueError("a range lies outside the file")
        for span, data in zip(wanted, self._storage.read_ranges(self._path, wanted), strict=True):
            if len(data) != span.end - span.start:
                raise ValueError("cut short")
            self._memory[span.start : span.end] = data

    def open(self) -> pa.NativeFile:
        return pa.BufferReader(pa.py_buffer(self._memory))


def coalesce(spans: Iterable[ByteRange]) -> list[ByteRange]:
    """In order, with near neighbours joined and empty ones left out."""
    joined: list[ByteRange] = []
    for span in sorted(span for span in spans if span.start < span.end):
        if joined and span.start - joined[-1].end <= _GAP_BYTES:
            joined[-1] = ByteRange(joined[-1].start, max(joined[-1].end, span.end))
        else:
            joined.append(span)
    return joined
