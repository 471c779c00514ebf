"""Counts of what this process has done since it started, which the server reports as metrics."""

import threading
from collections import Counter

from hudi_flight_engine.runtime.forking import init_per_process


class CounterSet:
    """Thread-safe counters by name. The names come from the code, so there are only a few."""

    def __init__(self, *names: str) -> None:
        self._names = names
        init_per_process(self._reset)

    def _reset(self) -> None:
        self._counts = Counter(dict.fromkeys(self._names, 0))
        self._lock = threading.Lock()

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[name] += amount

    def read(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


COMMITS = CounterSet("write", "service")
CHANGED_ROWS = CounterSet("insert", "update", "delete")
CONFLICTS = CounterSet("retried", "given_up")
STORE_REQUESTS = CounterSet("ok")
"""Each attempt at an object store, by its outcome."""
