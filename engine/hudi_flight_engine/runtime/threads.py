"""Threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hudi_flight_engine.storage.base import Storage

Item = TypeVar("Item")
Result = TypeVar("Result")
Other = TypeVar("Other")

_MAX_CONCURRENT_REQUESTS = 32


def concurrent_map(
    storage: Storage, request: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Results in order, for small requests. A disk serves them in turn.

    The threads are the call's own, so work on the runtime's threads may use this too.
    """
    waiting = list(items)
    if storage.is_local or len(waiting) < 2:
        return list(map(request, waiting))
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, thread_name_prefix="hudi-request") as pool:
        return list(pool.map(request, waiting))


def concurrent_pair(
    storage: Storage, first: Callable[[], Result], second: Callable[[], Other]
) -> tuple[Result, Other]:
    """As `at_once`. The first runs on the calling thread, and so has the locks that it holds."""
    if storage.is_local:
        return first(), second()
    with ThreadPoolExecutor(1, thread_name_prefix="hudi-request") as pool:
        other = pool.submit(second)
        return first(), other.result()
