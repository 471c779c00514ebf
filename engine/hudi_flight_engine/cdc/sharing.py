"""Followers who ask for the same small window get the rows of one reading."""

from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from hudi_flight_engine.memory.cache import Cache
from hudi_flight_engine.read.scan import Scan

_WINDOW_BYTES = 256 << 10
_WINDOWS = 16


class SharedWindows:
    def __init__(self) -> None:
        self._latest = Cache(_WINDOWS * _WINDOW_BYTES)

    def scan(self, key: Hashable, plan: Callable[[], Scan]) -> Scan:
        return self._latest.get(key, lambda: _Entry(_recorded(plan()))).scan


@dataclass(frozen=True)
class _Entry:
    scan: Scan
    nbytes = _WINDOW_BYTES
    """The same for all, since each also keeps a state of the table alive."""


class _Recording(Scan):
    def __init__(self, scan: Scan, rows: pa.Table) -> None:
        super().__init__(scan._plan, scan._runtime, scan._refresh)
        self.schema, self._original, self._rows = scan.schema, scan, rows

    def split(self) -> list[str]:
        return self._original.split()

    def _tables(self) -> Generator[pa.Table, None, None]:
        yield self._rows


def _recorded(scan: Scan) -> Scan:
    """A large window is left for each follower to read at its own pace."""
    batches, size = [], 0
    with closing(scan.batches()) as rest:
        for batch in rest:
            batches.append(batch)
            size += batch.get_total_buffer_size()
            if size > _WINDOW_BYTES:
                return scan
    return _Recording(scan, pa.Table.from_batches(batches, scan.schema))
