"""What the tables of one process share: threads, memory, the clock and randomness."""

import os
import random
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from datetime import UTC, datetime
from itertools import chain
from typing import Generic, Self, TypeVar

from hudi_flight_engine.runtime.forking import check_same_process, init_per_process
from hudi_flight_engine.runtime.limits import Limits
from hudi_flight_engine.runtime.memory import MemoryBudget, default_memory_limit, max_workers
from hudi_flight_engine.runtime.scheduler import Scheduler
from hudi_flight_engine.storage.base import Storage

Item = TypeVar("Item")
Result = TypeVar("Result")

_CLOSE_TIMEOUT_SECONDS = 3
_REMOTE_THREADS = 64
_REMOTE_ITEMS = 32
_REMOTE_BYTES = 32 << 20
"""How far one call runs ahead on an object store, in items and in bytes as stored."""


class Runtime:
    """Resources for any number of tables.

    Work on the threads never waits for other work on them, nor for a consumer.
    """

    def __init__(
        self,
        *,
        workers: int | None = None,
        memory_limit: int | None = None,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
        randomness: random.Random | None = None,
        sleep: Callable[[float], None] = time.sleep,
        single_writer: bool = False,
        maintenance: bool = False,
        limits: Limits | None = None,
    ) -> None:
        limit = default_memory_limit() if memory_limit is None else memory_limit
        self.workers = workers or min(_usable_cores(), max_workers(limit))
        self.memory = MemoryBudget(limit, self.workers)
        self.clock = clock
        self.sleep = sleep
        self.single_writer = single_writer
        """That no other process writes these tables, so a store need not honour conditions."""
        self.maintenance = maintenance
        """That tables which are written are also compacted, cleaned and archived."""
        self.limits = limits or Limits()
        self.scheduler = Scheduler()
        self._randomness = randomness or random.SystemRandom()
        self._process_id = os.getpid()
        init_per_process(self._start)

    def _start(self) -> None:
        if self._process_id != os.getpid():  # a seeded source would repeat the parent's ids
            self._randomness = random.SystemRandom()
        self._pool = ThreadPoolExecutor(self.workers, thread_name_prefix="hudi-worker")
        self._remote_pool = ThreadPoolExecutor(
            max(_REMOTE_THREADS, self.workers), thread_name_prefix="hudi-remote"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A service that takes long is cut short, and taken up again by the next writer."""
        self.scheduler.close(_CLOSE_TIMEOUT_SECONDS)
        self._pool.shutdown(cancel_futures=True)
        self._remote_pool.shutdown(cancel_futures=True)
        self.scheduler.close()

    def new_uuid(self) -> str:
        return str(uuid.UUID(int=self._randomness.getrandbits(128), version=4))

    def map(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        on: Storage | None = None,
        size: Callable[[Item], int] = lambda _: 0,
        *,
        inline: bool = False,
        background: bool = False,
    ) -> Generator[Result, None, None]:
        """Results in order, worked out a little ahead. Once it ends, no work is left running.

        Work `on` an object store mostly waits, so it runs as far ahead as the `size` of the
        items, in bytes, allows. `here` keeps it on the calling thread, and `gently` leaves half
        of the threads to others.
        """
        if inline:
            yield from map(work, items)
            return
        least = max(1, self.workers // 2) if background else self.workers + 1
        ahead: _Ahead[Item, Result] = self._ahead(least, on, size)
        waiting = iter(items)
        with closing(ahead):
            while ahead.fill(work, waiting):
                yield ahead.take()[1]

    def interleave(
        self,
        sources: Iterable[Iterator[Item]],
        on: Storage | None = None,
        size: Callable[[Iterator[Item]], int] = lambda _: 0,
        *,
        inline: bool = False,
    ) -> Generator[Item, None, None]:
        """The items of several sources, in turns. Each source runs one item ahead."""
        if inline:
            yield from chain.from_iterable(sources)
            return
        ahead: _Ahead[Iterator[Item], Item | None] = self._ahead(3 * self.workers, on, size)
        waiting = iter(sources)
        with closing(ahead):
            while ahead.fill(_step, waiting):
                source, item = ahead.take()
                if item is not None:
                    ahead.start(_step, source)
                    yield item

    def _ahead(
        self, least: int, on: Storage | None, size: Callable[[Item], int]
    ) -> "_Ahead[Item, Result]":
        if on is None or on.is_local:
            return _Ahead(self._pool, least, least, lambda _: 0)
        return _Ahead(self._remote_pool, least, _REMOTE_ITEMS, size)


class _Ahead(Generic[Item, Result]):
    """Work under way: `least` items whatever their size, and up to `most` small ones."""

    def __init__(
        self, pool: ThreadPoolExecutor, least: int, most: int, size: Callable[[Item], int]
    ) -> None:
        self._pool = pool
        self._least = least
        self._most = most
        self._size = size
        self._running: deque[tuple[Item, Future[Result], int]] = deque()
        self._bytes = 0
        self._process_id = os.getpid()

    def fill(self, work: Callable[[Item], Result], waiting: Iterator[Item]) -> bool:
        """Start what there is room for. Returns whether anything is under way."""
        check_same_process(self._process_id)
        if self._has_room():
            for item in waiting:
                self.start(work, item)
                if not self._has_room():
                    break
        return bool(self._running)

    def start(self, work: Callable[[Item], Result], item: Item) -> None:
        size = self._size(item)
        self._running.append((item, self._pool.submit(work, item), size))
        self._bytes += size

    def take(self) -> tuple[Item, Result]:
        item, future, size = self._running.popleft()
        self._bytes -= size
        return item, future.result()

    def close(self) -> None:
        if self._process_id == os.getpid():
            wait([future for _, future, _ in self._running if not future.cancel()])

    def _has_room(self) -> bool:
        count = len(self._running)
        return count < self._least or (count < self._most and self._bytes < _REMOTE_BYTES)


def _step(source: Iterator[Item]) -> Item | None:
    return next(source, None)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
