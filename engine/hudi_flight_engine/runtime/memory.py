"""One budget for caches, reads, uploads and writes.

Work is cut into steps of a fixed share of it, and reserves what its steps need before it starts.
The cache lives on what is not reserved.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from hudi_flight_engine.errors import BusyError, InvalidRequestError
from hudi_flight_engine.runtime.cache import Cache, Value
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.spill import SpillFile

_STEPS = 16
_LARGEST_STEP = 512 << 20
_BYTES_PER_WORKER = 96 << 20
_PATIENCE_SECONDS = 30.0
_MOST_MAPPED_FILES = 256
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryBudget:
    def __init__(
        self, limit: int, workers: int = 1, timeout_seconds: float = _PATIENCE_SECONDS
    ) -> None:
        if limit < _STEPS:
            raise InvalidRequestError(f"a memory limit of {limit} bytes is too small")
        self.limit = limit
        self.step_bytes = min(limit // _STEPS, _LARGEST_STEP)
        """The most rows, in bytes, that are worked on as one."""
        self.working_bytes = min(3 * self.step_bytes, workers * _BYTES_PER_WORKER)
        """What the threads hold while they read or write files for one call."""
        self.cache = Cache(limit // 2)
        self._mapped = Cache(_MOST_MAPPED_FILES * _Mapped.nbytes)
        self._patience = timeout_seconds
        init_per_process(self._start)

    def _start(self) -> None:
        self.reserved_bytes = 0
        self._held = 0
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()
        self._this_thread = threading.local()
        self.cache.resize(self.limit // 2)

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Wait in turn until this much is free."""
        if getattr(self._this_thread, "is_prepaid", False):
            yield
            return
        size, ticket = min(size, self.limit * 3 // 4), object()

        def is_granted() -> bool:
            return self._waiting[0] is ticket and self.reserved_bytes + size <= self.limit

        with self._changed:
            self._waiting.append(ticket)
            try:
                if not self._changed.wait_for(is_granted, self._patience):
                    raise BusyError("other calls hold all the memory that is allowed; try again")
                self._add(size)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        process_id = os.getpid()
        try:
            yield
        finally:
            if process_id == os.getpid():  # a forked child starts with nothing reserved
                with self._changed:
                    self._add(-size)

    @contextmanager
    def reserve_once(self, size: int) -> Iterator[None]:
        """As `reserved`, unless this thread is inside one: waiting twice could deadlock."""
        if getattr(self._this_thread, "has_reserved", False):
            yield
            return
        with self.reserve(size):
            self._this_thread.has_reserved = True
            try:
                yield
            finally:
                self._this_thread.has_reserved = False

    @contextmanager
    def under_reservation(self) -> Iterator[None]:
        """For work that another thread has reserved for. This one reserves nothing meanwhile."""
        before = getattr(self._this_thread, "is_prepaid", False)
        self._this_thread.is_prepaid = True
        try:
            yield
        finally:
            self._this_thread.is_prepaid = before

    def try_hold(self, size: int) -> bool:
        """For uploads, which spill rather than wait. They leave room to be written in."""
        with self._changed:
            if self._held + size > self.limit // 4 or self.reserved_bytes + size > self.limit:
                return False
            self._held += size
            self._add(size)
            return True

    def release(self, size: int) -> None:
        with self._changed:
            self._held -= size
            self._add(-size)

    def cached(
        self,
        key: Hashable,
        size: int,
        load: Callable[[], pa.Table],
        use: Callable[[pa.Table], Value],
        family: Hashable = None,
    ) -> Value:
        """A table of about this size, in the cache while that has room, and else on disk."""
        fits = size < self.step_bytes // _STEPS or self.cache.has_room(size)
        if key in self.cache or (fits and key not in self._mapped):
            return self.cache.get(key, lambda: use(load()), family)
        return use(self._mapped.get(key, lambda: _Mapped.of(load()), family).file.mapped())

    def is_cached(self, key: Hashable) -> bool:
        return key in self.cache or key in self._mapped

    def evict_owner(self, owner: object) -> None:
        """Let go of what is cached for one table, in memory and on disk."""
        self.cache.evict_owner(owner)
        self._mapped.evict_owner(owner)

    def evict_family(self, family: Hashable) -> None:
        self.cache.evict_family(family)
        self._mapped.evict_family(family)

    def _add(self, size: int) -> None:
        self.reserved_bytes += size
        self.cache.resize(min(self.limit // 2, self.limit - self.reserved_bytes))
        self._changed.notify_all()


@dataclass(frozen=True)
class _Mapped:
    file: SpillFile
    nbytes = 1 << 20
    """The same for all, since it is the open files that are limited."""

    @classmethod
    def of(cls, rows: pa.Table) -> "_Mapped":
        file = SpillFile()
        file.put(rows)
        return cls(file)


def default_memory_limit() -> int:
    """Half of the machine's memory, or of the container's."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes) // 2


def max_workers(limit: int) -> int:
    return max(2, limit // (2 * _BYTES_PER_WORKER))
