"""The `Runtime`: the threads, memory, clock, randomness and limits that tables work with."""

from __future__ import annotations

import os
import random
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Container, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from math import inf
from typing import Any, Generic, Self, TypeVar

import pyarrow as pa

from hudi_flight_engine.errors import TooLargeError
from hudi_flight_engine.runtime.disk_cache import DiskCache
from hudi_flight_engine.runtime.forking import check_same_process, init_per_process
from hudi_flight_engine.runtime.memory import MemoryBudget, default_memory_limit, max_workers
from hudi_flight_engine.runtime.threads import (
    BoundedExecutor,
    LocalOrRemote,
    Scheduler,
    stop_idle_threads,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

_CLOSE_TIMEOUT_SECONDS = 3
_ITEMS_PER_WORKER = 8
_MAX_REMOTE_TASKS = 64
_REMOTE_READ_AHEAD_ITEMS = 32
_REMOTE_READ_AHEAD_BYTES = 32 << 20
"""How far one call runs ahead on an object store, in items and in bytes as stored."""


class Runtime:
    """The resources that any number of tables share.

    `workers` is how many files are decoded or encoded at a time, and `memory_limit` is the budget
    in bytes for caches and calls. Tables in object stores keep up to `cache_size` bytes of their
    files in the folder `cache_dir`, unless that is "off". Tests replace the `clock`, `randomness`
    and `sleep`.
    """

    def __init__(
        self,
        *,
        workers: int | None = None,
        memory_limit: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
        randomness: random.Random | None = None,
        sleep: Callable[[float], None] = time.sleep,
        single_writer: bool = False,
        maintenance: bool = False,
        limits: Limits | None = None,
    ) -> None:
        limit = default_memory_limit() if memory_limit is None else memory_limit
        self.workers = workers or min(_count_usable_cores(), max_workers(limit))
        self.memory = MemoryBudget(limit, self.workers)
        self.disk_cache = DiskCache(cache_dir, cache_size)
        self.clock = clock
        self.sleep = sleep
        self.single_writer = single_writer
        """Whether this process is the only writer, so that a store need not honour conditions."""
        self.maintenance = maintenance
        """Whether tables that are written are also compacted, cleaned and archived."""
        self.limits = limits or Limits()
        self.scheduler = Scheduler()
        # Work on a disk keeps a core busy. Work on an object store mostly waits.
        self._local_executor = BoundedExecutor(self.workers, "worker")
        self._background_executor = BoundedExecutor(max(1, self.workers // 2), "background")
        self._remote_executor = BoundedExecutor(max(_MAX_REMOTE_TASKS, self.workers), "remote")
        self._randomness = randomness or random.SystemRandom()
        self._process_id = os.getpid()
        init_per_process(self._reseed_in_child)

    def _reseed_in_child(self) -> None:
        if self._process_id != os.getpid():  # a seeded source would repeat the parent's ids
            self._randomness = random.SystemRandom()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop all background work. A long service is cut short, and the next writer resumes it."""
        self.disk_cache.scheduler.close(_CLOSE_TIMEOUT_SECONDS)
        self.scheduler.close(_CLOSE_TIMEOUT_SECONDS)
        for executor in self._local_executor, self._background_executor, self._remote_executor:
            executor.shutdown(cancel_futures=True)
        self.scheduler.close()
        stop_idle_threads()

    def new_uuid(self) -> str:
        return str(uuid.UUID(int=self._randomness.getrandbits(128), version=4))

    def map(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        on: LocalOrRemote | None = None,
        size: Callable[[Item], int] = lambda _: 0,
        *,
        inline: bool = False,
        is_quick: Callable[[Item], bool] = lambda _: False,
        background: bool = False,
        has_small_results: bool = False,
    ) -> Generator[Result, None, None]:
        """Yield `work(item)` for each item in order, computed in parallel a little ahead.

        on: The storage that the work uses.
        size: The bytes of an item. On an object store, the work runs as far ahead as they allow.
        inline: Keep all the work on the calling thread.
        is_quick: Keep there the items that take less time than a change of threads would.
        background: On a disk, use the background workers, so that no call queues behind the work.
        has_small_results: Run ahead by `size` on a disk too, so that one slow item leaves no
            worker idle. It has no effect on `background` work.

        The workers are few, so `work` must never wait for other work on them, nor for a consumer.
        Once the generator has ended or is closed, no work is left running.
        """
        if inline:
            yield from map(work, items)
            return
        min_items = max(1, self.workers // 2) if background else self.workers + 1
        ahead: _ReadAhead[Item, Result] = self._read_ahead(
            min_items,
            on,
            size,
            is_quick,
            background=background,
            has_small_results=has_small_results,
        )
        waiting = iter(items)
        with closing(ahead):
            while ahead.fill(work, waiting):
                yield ahead.take()[1]

    def interleave(
        self,
        sources: Iterable[Iterator[Item]],
        on: LocalOrRemote | None = None,
        size: Callable[[Iterator[Item]], int] = lambda _: 0,
        *,
        inline: bool = False,
        is_quick: Callable[[Any], bool] = lambda _: False,
    ) -> Generator[Item, None, None]:
        """Yield the items of several sources in turns, while each source runs one item ahead.

        The other arguments are those of `map`. The order does not depend on `is_quick`.
        """
        if inline:
            yield from chain.from_iterable(sources)
            return
        ahead: _ReadAhead[Iterator[Item], Item | None]
        ahead = self._read_ahead(3 * self.workers, on, size, is_quick)
        waiting = iter(sources)
        with closing(ahead):
            while ahead.fill(_next_or_none, waiting):
                source, item = ahead.take()
                if item is not None:
                    ahead.start(_next_or_none, source)
                    yield item

    def _read_ahead(
        self,
        min_items: int,
        on: LocalOrRemote | None,
        size: Callable[[Item], int],
        is_quick: Callable[[Item], bool],
        *,
        background: bool = False,
        has_small_results: bool = False,
    ) -> _ReadAhead[Item, Result]:
        if on is not None and not on.is_local:
            executor, max_items = self._remote_executor, _REMOTE_READ_AHEAD_ITEMS
        elif has_small_results and not background:
            executor, max_items = self._local_executor, _ITEMS_PER_WORKER * self.workers
        else:
            executor = self._background_executor if background else self._local_executor
            return _ReadAhead(executor, min_items, min_items, lambda _: 0, is_quick)
        return _ReadAhead(executor, min_items, max_items, size, is_quick)


class _ReadAhead(Generic[Item, Result]):
    """The items that one call of `map` or `interleave` has started and not yet yielded.

    There is room for `min_items` of any size, and for up to `max_items` if they are small. A quick
    item keeps its place among them, and is worked on only when it is taken.
    """

    def __init__(
        self,
        executor: Executor,
        min_items: int,
        max_items: int,
        size: Callable[[Item], int],
        is_quick: Callable[[Item], bool],
    ) -> None:
        self._executor = executor
        self._min_items = min_items
        self._max_items = max_items
        self._size = size
        self._is_quick = is_quick
        self._running: deque[tuple[Item, Future[Result] | Callable[[Item], Result], int]] = deque()
        self._bytes = 0
        self._process_id = os.getpid()

    def fill(self, work: Callable[[Item], Result], waiting: Iterator[Item]) -> bool:
        """Start as many items as there is room for. Returns whether any are under way."""
        check_same_process(self._process_id)
        if self._has_room():
            for item in waiting:
                self.start(work, item)
                if not self._has_room():
                    break
        return bool(self._running)

    def start(self, work: Callable[[Item], Result], item: Item) -> None:
        size = self._size(item)
        task = work if self._is_quick(item) else self._executor.submit(work, item)
        self._running.append((item, task, size))
        self._bytes += size

    def take(self) -> tuple[Item, Result]:
        """Wait for the oldest item, and return it with its result."""
        item, task, size = self._running[0]  # if Ctrl-C ends the wait, `close` must still find it
        result = task.result() if isinstance(task, Future) else task(item)
        self._running.popleft()
        self._bytes -= size
        return item, result

    def close(self) -> None:
        """Cancel the work that has not started, and wait for the rest."""
        if self._process_id == os.getpid():
            futures = [task for _, task, _ in self._running if isinstance(task, Future)]
            wait([future for future in futures if not future.cancel()])

    def _has_room(self) -> bool:
        count = len(self._running)
        is_small = self._bytes < _REMOTE_READ_AHEAD_BYTES
        return count < self._min_items or (count < self._max_items and is_small)


def _next_or_none(source: Iterator[Item]) -> Item | None:
    return next(source, None)


def _count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class Limits:
    """The most columns, levels of nesting and new partitions that a write may bring.

    What a table already holds stays readable. The library sets no limits. A server gives its own,
    which is why the messages name its flags.
    """

    columns: float = inf
    nesting: float = inf
    new_partitions: float = inf

    def check_columns(self, count: int) -> None:
        if count > self.columns:
            raise TooLargeError(
                f"there are over {self.columns:,} columns and nested fields, "
                "the server's --max-columns"
            )

    def check_schema(self, schema: pa.Schema) -> None:
        """Refuse a schema that is too wide or too deep. Nested fields count as columns."""
        self.check_columns(count := len(schema))
        level, depth = schema.types, 0
        while level := [inner for kind in level for inner in _inner_types(kind)]:
            self.check_columns(count := count + len(level))
            if (depth := depth + 1) > self.nesting:
                raise TooLargeError(
                    f"a column's type nests over {self.nesting} deep, the server's --max-nesting"
                )

    def check_partitions(self, written: Collection[str], existing: Container[str]) -> None:
        most = self.new_partitions
        if len(written) > most and sum(path not in existing for path in written) > most:
            raise TooLargeError(
                f"the write would add over {most:,} partitions, the server's --max-new-partitions; "
                "partition by a coarser column, or write in parts"
            )


def _inner_types(kind: pa.DataType) -> list[pa.DataType]:
    if isinstance(kind, pa.BaseExtensionType):
        return _inner_types(kind.storage_type)
    if isinstance(kind, pa.DictionaryType):
        return _inner_types(kind.value_type)
    if isinstance(kind, pa.MapType):
        return [kind.key_type, kind.item_type]
    return [kind.field(index).type for index in range(kind.num_fields)]
