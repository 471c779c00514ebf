"""A cache for what was derived from files, which never change."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from hudi_flight_engine.runtime.forking import init_per_process

_ENTRY_OVERHEAD = 1024


class Measured(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Measured)


class _Entry(NamedTuple):
    value: Any
    size: int
    family: Hashable


class Cache:
    """Holds up to `capacity` bytes, and drops what was used least recently."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self.num_hits = self.num_misses = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._families: dict[Hashable, set[Hashable]] = {}
        self._lock = threading.Lock()
        init_per_process(self._start)

    def _start(self) -> None:
        if self._lock.locked():  # the fork came in the middle of a change
            self._entries, self._families, self._used = OrderedDict(), {}, 0
        self._lock = threading.Lock()
        self._loading: dict[Hashable, Future[Any]] = {}

    @property
    def nbytes(self) -> int:
        return self._used

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def has_room(self, size: int) -> bool:
        return self._used + size <= self._capacity

    def resize(self, capacity: int) -> None:
        with self._lock:
            self._capacity = capacity
            self._evict()

    def evict_owner(self, owner: object) -> None:
        """Drop the entries whose keys are tuples that begin with this."""
        with self._lock:
            for key in [key for key in self._entries if isinstance(key, tuple) and key[0] is owner]:
                self._drop(key)

    def evict_family(self, family: Hashable) -> None:
        with self._lock:
            for key in list(self._families.get(family, ())):
                self._drop(key)

    def get(self, key: Hashable, load: Callable[[], Value], family: Hashable = None) -> Value:
        """Callers that miss at the same time share one load. A family goes out of date as one."""
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                self.num_hits += 1
                return cast(Value, entry.value)
            self.num_misses += 1
            under_way = self._loading.get(key)
            if under_way is None:
                ours = self._loading[key] = Future()
        if under_way is not None:
            return cast(Value, under_way.result())

        try:
            value = load()
            self._store(key, value, family)
        except BaseException as error:
            ours.set_exception(error)
            raise
        else:
            ours.set_result(value)
            return value
        finally:
            with self._lock:
                del self._loading[key]

    def _store(self, key: Hashable, value: Measured, family: Hashable) -> None:
        size = value.nbytes + _ENTRY_OVERHEAD
        if size > self._capacity:
            return
        with self._lock:
            self._entries[key] = _Entry(value, size, family)
            self._families.setdefault(family, set()).add(key)
            self._used += size
            self._evict()

    def _evict(self) -> None:
        while self._used > self._capacity:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        entry = self._entries.pop(key)
        self._used -= entry.size
        self._families[entry.family].remove(key)
        if not self._families[entry.family]:
            del self._families[entry.family]


# TODO fold into a docstring (lazy):
# `functools.cached_property` without the lock that Python 3.11 shares among all instances.
#
# With that lock, one table's slow store would hold up every table, and merges would run in turn.


Computed = TypeVar("Value")


class cached_property(Generic[Computed]):  # noqa: N801
    """Threads that ask at once may each compute the value; all get the one stored first."""

    def __init__(self, compute: Callable[[Any], Computed]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Computed:
        if instance is None:
            return self  # type: ignore[return-value]  # as any descriptor, on the class
        value: Computed = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
