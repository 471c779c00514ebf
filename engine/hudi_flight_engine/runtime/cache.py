"""Caches for what is derived from files. Files never change, so no entry needs to be refreshed."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, Protocol, TypeVar, overload

import pyarrow as pa

from hudi_flight_engine.runtime.disk_cache import MAX_AGE_SECONDS
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.spill import SpillFile

_ENTRY_OVERHEAD_BYTES = 1024
_MAX_FILES_ON_DISK = 256
_MAX_REMEMBERED_KEYS = 32_768
_FIRST_USE_BYTES = 64 << 20
"""Beyond this, memory is not worth filling with what may never be asked for again."""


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

    Decoded columns are large and cheap to get again, so they lie apart, in `decoded`, and have
    the room that the other entries leave. That is at least `decoded_share`, or else the key index
    of one large table would keep them out for good.
    """

    def __init__(self, capacity: int, decoded_share: float = 0.25) -> None:
        self._capacity = capacity
        self._decoded_share = decoded_share
        self.num_hits = self.num_misses = 0
        self.decoded = ScanResistantCache(capacity)
        self._entries = _Entries()
        self._lock = threading.Lock()
        init_per_process(self._reset)

    def _reset(self) -> None:
        if self._lock.locked():  # the fork came in the middle of a change
            self._entries = _Entries()
        self._lock = threading.Lock()
        self._loading: dict[Hashable, Future[Any]] = {}

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes + self.decoded.nbytes

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries.by_key

    @overload
    def get(self, key: Hashable, load: Callable[[], Value], family: Hashable = None) -> Value: ...

    @overload
    def get(
        self,
        key: Hashable,
        load: Callable[[], Computed],
        family: Hashable,
        wrap: Callable[[Computed], Value],
        source: str = "",
    ) -> Value: ...

    def get(
        self,
        key: Hashable,
        load: Callable[[], Any],
        family: Hashable = None,
        wrap: Callable[[Any], Any] | None = None,
        source: str = "",
    ) -> Any:
        """Return the cached value, or else store and return `load()`, passed through any `wrap`.

        Callers that miss at the same time share one load. The arguments are those of
        `SpillCache.get`, so that either can serve; only a copy on disk needs to know its `source`.
        """
        with self._lock:
            if entry := self._entries.use(key):
                self.num_hits += 1
                return entry.value
            self.num_misses += 1
            is_first = key not in self._loading
            loading = self._loading.setdefault(key, Future())
        try:
            if not is_first:
                return loading.result()
            value = wrap(load()) if wrap else load()
            self.put(key, value, family)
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

    def find(self, key: Hashable) -> Any:
        """Return the cached value, or None."""
        with self._lock:
            entry = self._entries.use(key)
            return entry and entry.value

    def has_room(self, size: int) -> bool:
        """Whether this many bytes more would fit without dropping more than decoded columns."""
        return self._entries.nbytes + size <= self._own_capacity

    def resize(self, capacity: int) -> None:
        with self._lock:
            self._capacity = capacity
            self._shrink_to_capacity()

    def evict_owner(self, owner: object) -> None:
        """Drop the entries whose keys are tuples that begin with `owner`."""
        self.decoded.evict_owner(owner)
        with self._lock:
            self._entries.drop_owner(owner)
            self._shrink_to_capacity()

    def evict_family(self, family: Hashable) -> None:
        self.decoded.evict_family(family)
        with self._lock:
            self._entries.drop_family(family)
            self._shrink_to_capacity()

    def items(self) -> list[tuple[Hashable, Any]]:
        with self._lock:
            return [(key, entry.value) for key, entry in self._entries.by_key.items()]

    def evict(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries.by_key:
                self._entries.pop(key)
                self._shrink_to_capacity()

    def put(self, key: Hashable, value: Measured, family: Hashable) -> None:
        """Store a value, in the place of any that the key has."""
        entry = _Entry.of(value, family)
        if entry.size <= self._own_capacity:
            with self._lock:
                self._entries.put(key, entry)
                self._shrink_to_capacity()

    @property
    def _own_capacity(self) -> int:
        return int(self._capacity * (1 - self._decoded_share))

    def _shrink_to_capacity(self) -> None:
        self._entries.shrink_to(self._own_capacity)
        self.decoded.resize(self._capacity - self._entries.nbytes)


class ScanResistantCache:
    """A cache that one pass over more than it can hold does not flush.

    While there is room it takes any offer. Once it is full, a value displaces only those entries
    that have not been used since the value was last asked for, and one that is asked for the first
    time displaces none. So repeated scans of a large table keep the same part of it cached, and a
    table that is read twice takes the place of an idle one.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.num_hits = self.num_misses = 0
        self._entries = _Entries()
        self._missed: OrderedDict[Hashable, int] = OrderedDict()
        """The last use of keys that have no entry."""
        self._uses = count(1)
        self._lock = threading.Lock()
        init_per_process(self._reset)

    def _reset(self) -> None:
        if self._lock.locked():  # the fork came in the middle of a change
            self._entries, self._missed = _Entries(), OrderedDict()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes

    def find(self, key: Hashable) -> tuple[Any, int]:
        """Return the value or None, and the key's last use before this one, or 0 if it had none."""
        with self._lock:
            use = next(self._uses)
            if entry := self._entries.use(key):
                self.num_hits += 1
                last_use, entry.last_use = entry.last_use, use
                return entry.value, last_use
            self.num_misses += 1
            last_use = self._missed.pop(key, 0)
            self._missed[key] = use
            if len(self._missed) > _MAX_REMEMBERED_KEYS:
                self._missed.popitem(last=False)
            return None, last_use

    def peek(self, key: Hashable) -> Any:
        """Return the value or None. That counts as no use of the key."""
        entry = self._entries.by_key.get(key)
        return entry and entry.value

    def pop(self, key: Hashable) -> Any:
        """Remove an entry and return its value, or None. That counts as neither hit nor miss."""
        with self._lock:
            return self._entries.pop(key).value if key in self._entries.by_key else None

    def admits(self, size: int, last_use: int) -> bool:
        """Whether a value of this size is worth making, and `offer` would now take it.

        Unless the cache is nearly empty, that needs a key that has been asked for before.
        """
        with self._lock:
            is_wanted = last_use or self._entries.nbytes + size <= _FIRST_USE_BYTES
            return bool(is_wanted) and self._can_free(size, last_use)

    def offer(self, key: Hashable, value: Measured, family: Hashable, last_use: int) -> None:
        """Store or replace a value, if it is admitted. `last_use` comes from `find`."""
        entry = _Entry.of(value, family)
        with self._lock:
            replaced = self._entries.by_key.get(key)
            if self._can_free(entry.size - (replaced.size if replaced else 0), last_use):
                entry.last_use = next(self._uses)
                self._missed.pop(key, None)
                self._entries.put(key, entry)
                self._entries.shrink_to(self._capacity)

    def resize(self, capacity: int) -> None:
        with self._lock:
            self._capacity = capacity
            self._entries.shrink_to(capacity)

    def evict_owner(self, owner: object) -> None:
        with self._lock:
            self._entries.drop_owner(owner)
            for key in [key for key in self._missed if _is_owned_by(key, owner)]:
                del self._missed[key]

    def evict_family(self, family: Hashable) -> None:
        with self._lock:
            self._entries.drop_family(family)

    def _can_free(self, size: int, last_use: int) -> bool:
        room = self._capacity - self._entries.nbytes
        for entry in self._entries.by_key.values():
            if room >= size or entry.last_use >= last_use:
                break
            room += entry.size
        return room >= size


@dataclass(slots=True)
class _Entry:
    value: Any
    size: int
    family: Hashable
    last_use: int = 0

    @classmethod
    def of(cls, value: Measured, family: Hashable) -> _Entry:
        return cls(value, value.nbytes + _ENTRY_OVERHEAD_BYTES, family)


class _Entries:
    """The entries of a cache, least recently used first. The cache does the locking."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.nbytes = 0
        self._families: dict[Hashable, set[Hashable]] = {}

    def use(self, key: Hashable) -> _Entry | None:
        if entry := self.by_key.get(key):
            self.by_key.move_to_end(key)
        return entry

    def put(self, key: Hashable, entry: _Entry) -> None:
        if key in self.by_key:
            self.pop(key)
        self.by_key[key] = entry
        self._families.setdefault(entry.family, set()).add(key)
        self.nbytes += entry.size

    def shrink_to(self, capacity: int) -> None:
        while self.nbytes > capacity:
            self.pop(next(iter(self.by_key)))

    def drop_owner(self, owner: object) -> None:
        for key in [key for key in self.by_key if _is_owned_by(key, owner)]:
            self.pop(key)

    def drop_family(self, family: Hashable) -> None:
        for key in list(self._families.get(family, ())):
            self.pop(key)

    def pop(self, key: Hashable) -> _Entry:
        entry = self.by_key.pop(key)
        self.nbytes -= entry.size
        self._families[entry.family].remove(key)
        if not self._families[entry.family]:
            del self._families[entry.family]
        return entry


def _is_owned_by(key: Hashable, owner: object) -> bool:
    return isinstance(key, tuple) and key[0] is owner


class SpillCache:
    """A cache of tables in temporary files, for those that the memory has no room for.

    Unlike the `DiskCache`, it serves local tables too, is never off, and ends with the process.
    """

    def __init__(self) -> None:
        self._files = Cache(_MAX_FILES_ON_DISK * _TableOnDisk.nbytes, decoded_share=0)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._files

    def get(
        self,
        key: Hashable,
        load: Callable[[], pa.Table],
        family: Hashable,
        wrap: Callable[[pa.Table], Value],
        source: str = "",
    ) -> Value:
        """Like `Cache.get`. The table is memory-mapped and wrapped anew for each call.

        `source` is the path of the data file that the table comes from.
        """
        spilled = self._files.get(key, load, family, partial(_TableOnDisk, source))
        return wrap(spilled.file.memory_map())

    def sources(self, owner: object) -> set[str]:
        return {one.source for key, one in self._files.items() if _is_owned_by(key, owner)}

    def evict(self, key: Hashable) -> None:
        self._files.evict(key)

    def evict_sources(self, owner: object, sources: Container[str]) -> None:
        for key, one in self._files.items():
            if _is_owned_by(key, owner) and one.source in sources:
                self._files.evict(key)

    def evict_expired(self) -> None:
        for key, one in self._files.items():
            if time.monotonic() - one.written > MAX_AGE_SECONDS:
                self._files.evict(key)

    def evict_owner(self, owner: object) -> None:
        self._files.evict_owner(owner)

    def evict_family(self, family: Hashable) -> None:
        self._files.evict_family(family)


class _TableOnDisk:
    """An entry of the `SpillCache`: one table in a temporary file of its own."""

    nbytes = 1 << 20
    """The same for all, since it is the number of open files that is limited."""

    def __init__(self, source: str, rows: pa.Table) -> None:
        self.source = source
        self.written = time.monotonic()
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
