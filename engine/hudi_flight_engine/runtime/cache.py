"""Caches for what is derived from files. Files never change, so no entry needs to be refreshed."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, overload

import pyarrow as pa

from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.spill import SpillFile

_ENTRY_OVERHEAD_BYTES = 1024
_MAX_FILES_ON_DISK = 256


class Measured(Protocol):
    """A value that knows how much memory it takes."""

    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Measured)
Computed = TypeVar("Computed")


class Cache:
    """A cache in memory that holds up to `capacity` bytes, and drops what was used least recently.

    An entry may belong to a family, such as all that comes from one file group, so that entries
    which are no longer needed can be dropped together.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self.num_hits = self.num_misses = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._families: dict[Hashable, set[Hashable]] = {}
        self._lock = threading.Lock()
        init_per_process(self._reset)

    def _reset(self) -> None:
        if self._lock.locked():  # the fork came in the middle of a change
            self._entries, self._families, self._used = OrderedDict(), {}, 0
        self._lock = threading.Lock()
        self._loading: dict[Hashable, Future[Any]] = {}

    @property
    def nbytes(self) -> int:
        return self._used

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    @overload
    def get(self, key: Hashable, load: Callable[[], Value], family: Hashable = None) -> Value: ...

    @overload
    def get(
        self,
        key: Hashable,
        load: Callable[[], Computed],
        family: Hashable,
        wrap: Callable[[Computed], Value],
    ) -> Value: ...

    def get(
        self,
        key: Hashable,
        load: Callable[[], Any],
        family: Hashable = None,
        wrap: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Return the cached value, or else store and return `load()`, passed through any `wrap`.

        Callers that miss at the same time share one load.
        """
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                self.num_hits += 1
                return entry.value
            self.num_misses += 1
            is_first = key not in self._loading
            loading = self._loading.setdefault(key, Future())
        try:
            if not is_first:
                return loading.result()
            value = wrap(load()) if wrap else load()
            self._store(key, value, family)
            loading.set_result(value)
            return value
        except BaseException as error:
            if is_first:
                loading.set_exception(error)
            raise
        finally:
            # The future holds the error, and so this frame. That cycle would keep the rows of
            # every caller in memory until the next garbage collection.
            del loading
            if is_first:
                with self._lock:
                    del self._loading[key]

    def has_room(self, size: int) -> bool:
        """Whether this many bytes more would fit without dropping anything."""
        return self._used + size <= self._capacity

    def resize(self, capacity: int) -> None:
        with self._lock:
            self._capacity = capacity
            self._shrink_to_capacity()

    def evict_owner(self, owner: object) -> None:
        """Drop the entries whose keys are tuples that begin with `owner`."""
        with self._lock:
            for key in [key for key in self._entries if isinstance(key, tuple) and key[0] is owner]:
                self._drop(key)

    def evict_family(self, family: Hashable) -> None:
        with self._lock:
            for key in list(self._families.get(family, ())):
                self._drop(key)

    def _store(self, key: Hashable, value: Measured, family: Hashable) -> None:
        size = value.nbytes + _ENTRY_OVERHEAD_BYTES
        if size > self._capacity:
            return
        with self._lock:
            self._entries[key] = _Entry(value, size, family)
            self._families.setdefault(family, set()).add(key)
            self._used += size
            self._shrink_to_capacity()

    def _shrink_to_capacity(self) -> None:
        while self._used > self._capacity:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        entry = self._entries.pop(key)
        self._used -= entry.size
        self._families[entry.family].remove(key)
        if not self._families[entry.family]:
            del self._families[entry.family]


class _Entry(NamedTuple):
    value: Any
    size: int
    family: Hashable


class DiskCache:
    """A cache of tables in temporary files, for those that the memory has no room for."""

    def __init__(self) -> None:
        self._files = Cache(_MAX_FILES_ON_DISK * _TableOnDisk.nbytes)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._files

    def get(
        self,
        key: Hashable,
        load: Callable[[], pa.Table],
        family: Hashable,
        wrap: Callable[[pa.Table], Value],
    ) -> Value:
        """Like `Cache.get`. The table is memory-mapped and wrapped anew for each call."""
        return wrap(self._files.get(key, load, family, _TableOnDisk).file.memory_map())

    def evict_owner(self, owner: object) -> None:
        self._files.evict_owner(owner)

    def evict_family(self, family: Hashable) -> None:
        self._files.evict_family(family)


class _TableOnDisk:
    """An entry of the `DiskCache`: one table in a temporary file of its own."""

    nbytes = 1 << 20
    """The same for all, since it is the number of open files that is limited."""

    def __init__(self, rows: pa.Table) -> None:
        self.file = SpillFile()
        self.file.put(rows)


class cached_property(Generic[Computed]):  # noqa: N801
    """`functools.cached_property` without the lock that Python 3.11 shares among all instances.

    With that lock, one table's slow store would hold up every table, and merges would run in turn.
    Threads that ask at the same time may each compute the value; all get the one stored first.
    """

    def __init__(self, compute: Callable[[Any], Computed]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Computed:
        if instance is None:
            return self  # type: ignore[return-value]  # as any descriptor, on the class
        value: Computed = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
