"""The memory budget, which caches, reads, uploads and writes all share.

Work is cut into steps of a fixed share of the budget, and reserves what its steps need before it
starts. The cache lives on what is not reserved.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hudi_flight_engine.errors import BusyError, InvalidRequestError
from hudi_flight_engine.runtime.cache import Cache, SpillCache
from hudi_flight_engine.runtime.forking import init_per_process

_STEPS_PER_BUDGET = 16
_MAX_STEP_BYTES = 512 << 20
_BYTES_PER_WORKER = 96 << 20
_TIMEOUT_SECONDS = 30.0
_CANCELLATION_POLL_SECONDS = 0.05
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryBudget:
    """Accounts for `limit` bytes. It allocates nothing: callers declare what they will use."""

    def __init__(
        self, limit: int, workers: int = 1, timeout_seconds: float = _TIMEOUT_SECONDS
    ) -> None:
        if limit < _STEPS_PER_BUDGET:
            raise InvalidRequestError(f"a memory limit of {limit} bytes is too small")
        self.limit = limit
        self.step_bytes = min(limit // _STEPS_PER_BUDGET, _MAX_STEP_BYTES)
        """The size of the most rows that are worked on in one piece."""
        self.working_bytes = min(3 * self.step_bytes, workers * _BYTES_PER_WORKER)
        """What the workers hold while they read or write files for one call."""
        self.cache = Cache(limit // 2)
        self.spill_cache = SpillCache()
        self._timeout_seconds = timeout_seconds
        init_per_process(self._reset)

    def _reset(self) -> None:
        self.reserved_bytes = 0
        self._held_bytes = 0
        self._waiting: deque[object] = deque()
        self._statement_bytes = 0
        self._waiting_statements: deque[object] = deque()
        self._changed = threading.Condition()
        self._this_thread = _ThreadState()
        self.cache.resize(self.limit // 2)

    @contextmanager
    def reserve(self, size: int, *, wait: bool = True) -> Iterator[None]:
        """Hold this many bytes during the block, after waiting in turn until they are free.

        Raises `BusyError` if the wait takes too long, or if there must be one and `wait` is false.
        """
        if self._this_thread.is_under_reservation:
            yield
            return
        size, ticket = min(size, self.limit * 3 // 4), object()

        def is_granted() -> bool:
            return self._waiting[0] is ticket and self.reserved_bytes + size <= self.limit

        with self._changed:
            self._waiting.append(ticket)
            try:
                if not self._changed.wait_for(is_granted, self._timeout_seconds if wait else 0):
                    raise BusyError("other calls hold all the memory that is allowed; try again")
                self._add_reserved(size)
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
        process_id = os.getpid()
        try:
            yield
        finally:
            if process_id == os.getpid():  # a forked child starts with nothing reserved
                with self._changed:
                    self._add_reserved(-size)

    @contextmanager
    def reserve_once(self, size: int) -> Iterator[None]:
        """Like `reserve`, but a nested call reserves nothing: waiting twice could deadlock."""
        if self._this_thread.has_reserved:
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
        """Make this thread reserve nothing, because its work has been reserved for elsewhere."""
        before = self._this_thread.is_under_reservation
        self._this_thread.is_under_reservation = True
        try:
            yield
        finally:
            self._this_thread.is_under_reservation = before

    @contextmanager
    def admit_statement(self, size: int, check_cancelled: Callable[[], None]) -> Iterator[None]:
        """Wait in turn until a statement that changes a table may go on to reserve this much.

        Such statements can run for minutes, so together they leave room for uploads and for a
        small write. They wait here, since in `reserve` they would hold up all who came later.
        """
        if self._this_thread.is_under_reservation:
            yield
            return
        room, ticket = self.limit * 3 // 4 - self.working_bytes - self.step_bytes, object()
        size = min(size, room)

        def is_admitted() -> bool:
            return self._waiting_statements[0] is ticket and self._statement_bytes + size <= room

        with self._changed:
            self._waiting_statements.append(ticket)
            try:
                while not self._changed.wait_for(is_admitted, _CANCELLATION_POLL_SECONDS):
                    check_cancelled()
                self._statement_bytes += size
            finally:
                self._waiting_statements.remove(ticket)
                self._changed.notify_all()
        process_id = os.getpid()
        try:
            yield
        finally:
            if process_id == os.getpid():
                with self._changed:
                    self._statement_bytes -= size
                    self._changed.notify_all()

    def try_hold(self, size: int) -> bool:
        """Take this many bytes until `release`, if they are free now.

        This is for uploads, which spill rather than wait. Together they get a quarter of the
        budget at most, so that there is room left to write them.
        """
        with self._changed:
            if self._held_bytes + size > self.limit // 4 or self.reserved_bytes + size > self.limit:
                return False
            self._held_bytes += size
            self._add_reserved(size)
            return True

    def release(self, size: int) -> None:
        """Give back bytes that `try_hold` took."""
        with self._changed:
            self._held_bytes -= size
            self._add_reserved(-size)

    def choose_cache(self, key: Hashable, size: int) -> Cache | SpillCache:
        """Return the cache for a table of about this size: in memory while there is room.

        A large one leaves a step free, or the next small entries would push out one like it.
        """
        is_small = size < self.step_bytes // _STEPS_PER_BUDGET
        fits = is_small or self.cache.has_room(size + self.step_bytes)
        if key in self.cache or (fits and key not in self.spill_cache):
            return self.cache
        return self.spill_cache

    def is_cached(self, key: Hashable) -> bool:
        return key in self.cache or key in self.spill_cache

    def evict(self, key: Hashable) -> None:
        """Drop one cache entry, in memory or on disk."""
        self.cache.evict(key)
        self.spill_cache.evict(key)

    def evict_owner(self, owner: object) -> None:
        """Drop what is cached for one table, in memory and on disk."""
        self.cache.evict_owner(owner)
        self.spill_cache.evict_owner(owner)

    def evict_family(self, family: Hashable) -> None:
        """Drop a family of cache entries, in memory and on disk."""
        self.cache.evict_family(family)
        self.spill_cache.evict_family(family)

    def _add_reserved(self, size: int) -> None:
        self.reserved_bytes += size
        self.cache.resize(min(self.limit // 2, self.limit - self.reserved_bytes))
        self._changed.notify_all()


class _ThreadState(threading.local):
    """Whether the current thread is inside `reserve_once`, or inside `under_reservation`."""

    has_reserved = False
    is_under_reservation = False


def default_memory_limit() -> int:
    """Return half of the machine's memory, or of the container's."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes) // 2


def max_workers(memory_limit: int) -> int:
    """Return how many workers a budget of this size can keep supplied."""
    return max(2, memory_limit // (2 * _BYTES_PER_WORKER))
