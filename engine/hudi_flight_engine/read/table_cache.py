"""One table's part of the shared cache, and when its entries go out of date.

Files never change, so no entry is ever wrong. Entries are evicted when a commit makes them useless,
so that the memory in use follows the live files.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import product
from typing import Any, Generic, TypeVar

import pyarrow as pa

from hudi_flight_engine.format.file_names import BaseName, parse_file_name
from hudi_flight_engine.runtime.cache import Measured, Value
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import AnyFile, FileSlice

Content = TypeVar("Content")

# A file group has two families of entries: those derived from one file, and from a whole slice.
_FILES, _SLICES = "files", "slices"


@dataclass(frozen=True)
class CachedValue(Generic[Content]):
    """Makes a value cacheable that cannot state its own size."""

    value: Content
    nbytes: int = 0


class TableCache:
    """The cache, with each key prefixed by the table's `incarnation`.

    A table that is dropped and created again has a new incarnation, and so shares no entries.
    """

    def __init__(self, memory: MemoryBudget, incarnation: object) -> None:
        self._memory = memory
        self._cache = memory.cache
        self._incarnation = incarnation

    def has(self, key: Hashable) -> bool:
        return self._memory.is_cached((self._incarnation, key))

    def get(self, key: Hashable, load: Callable[[], Value], file: AnyFile | None = None) -> Value:
        """Return the entry, loading it on a miss.

        An entry that is derived from a `file` is evicted once its file group is rewritten.
        """
        family = self._file_family(file) if file else None
        return self._cache.get((self._incarnation, key), load, family)

    def find(self, key: Hashable) -> Any:
        return self._cache.find((self._incarnation, key))

    def put(self, key: Hashable, value: Measured, file: AnyFile) -> None:
        """Store or replace an entry that is derived from a `file`."""
        self._cache.put((self._incarnation, key), value, self._file_family(file))

    def get_for_slice(
        self, key: Hashable, load: Callable[[], Value], file_slice: FileSlice
    ) -> Value:
        """Like `get`, for an entry that any commit to the slice's file group evicts."""
        family = self._incarnation, _SLICES, *file_slice.group
        return self._cache.get((self._incarnation, key), load, family)

    def get_or_spill(
        self,
        key: Hashable,
        load: Callable[[], pa.Table],
        file: AnyFile,
        size: int,
        wrap: Callable[[pa.Table], Value],
    ) -> Value:
        """Like `get`, for a table of about `size` bytes that goes to disk if memory is short."""
        key = self._incarnation, key
        cache, family = self._memory.choose_cache(key, size), self._file_family(file)
        return cache.get(key, load, family, wrap, file.path)

    def evict(self, key: Hashable) -> None:
        self._memory.evict((self._incarnation, key))

    def find_decoded(self, key: Hashable) -> tuple[Any, int]:
        """Return cached decoded columns or None, and when they were last asked for."""
        return self._cache.decoded.find((self._incarnation, key))

    def peek_decoded(self, key: Hashable) -> Any:
        return self._cache.decoded.peek((self._incarnation, key))

    def admits_decoded(self, size: int, last_use: int) -> bool:
        return self._cache.decoded.admits(size, last_use)

    def offer_decoded(self, key: Hashable, value: Measured, file: AnyFile, last_use: int) -> None:
        family = self._file_family(file)
        self._cache.decoded.offer((self._incarnation, key), value, family, last_use)

    def pop_decoded(self, key: Hashable) -> Any:
        return self._cache.decoded.pop((self._incarnation, key))

    def get_replaceable(self, key: Hashable, load: Callable[[], Value]) -> Value:
        """Like `get`, for an entry that `replace` may update."""
        return self._cache.get((self._incarnation, key), load, (self._incarnation, key))

    def replace(self, key: Hashable, value: Measured) -> None:
        self._cache.evict_family((self._incarnation, key))
        self.get_replaceable(key, lambda: value)

    def _file_family(self, file: AnyFile) -> Hashable:
        return self._incarnation, _FILES, file.partition, file.name.file_id


def forget_outdated(memory: MemoryBudget, incarnation: object, commit: CommitMetadata) -> None:
    """Evict the entries that the latest snapshot no longer needs after this commit."""
    replaced = commit.replaced or {}
    rewritten = [(partition, one) for partition, file_ids in replaced.items() for one in file_ids]
    for stat in commit.stats:
        memory.evict_family((incarnation, _SLICES, stat.partition, stat.file_id))
        if isinstance(parse_file_name(stat.name), BaseName):
            rewritten.append((stat.partition, stat.file_id))
    for kind, group in product((_FILES, _SLICES), rewritten):
        memory.evict_family((incarnation, kind, *group))
