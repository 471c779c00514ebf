"""One table's part of the cache, and when its entries go out of date."""

from collections.abc import Callable, Hashable
from itertools import product

import pyarrow as pa

from hudi_flight_engine.format.file_names import BaseName, parse_file_name
from hudi_flight_engine.runtime.cache import Measured, Value
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.timeline.commit_metadata import CommitMetadata
from hudi_flight_engine.timeline.file_system_view import AnyFile, FileSlice

_FILES, _SLICES = "files", "slices"


class TableCache:
    def __init__(self, memory: MemoryBudget, incarnation: object) -> None:
        self._memory = memory
        self._cache = memory.cache
        self._incarnation = incarnation

    @property
    def has_room(self) -> bool:
        """For a step's worth, without dropping anything."""
        return self._cache.has_room(self._memory.step_bytes)

    def get(self, key: Hashable, load: Callable[[], Value], of: AnyFile | None = None) -> Value:
        """What comes `of` a file is dropped once its file group has been rewritten."""
        return self._cache.get((self._incarnation, key), load, self._family(of) if of else None)

    def of_slice(self, key: Hashable, load: Callable[[], Value], file_slice: FileSlice) -> Value:
        """As `get`, but dropped at any commit to the file group."""
        family = self._incarnation, _SLICES, *file_slice.group
        return self._cache.get((self._incarnation, key), load, family)

    def latest(self, key: Hashable, load: Callable[[], Value]) -> Value:
        """As `get`, for what `replace` may renew."""
        return self._cache.get((self._incarnation, key), load, (self._incarnation, key))

    def replace(self, key: Hashable, value: Measured) -> None:
        self._cache.evict_family((self._incarnation, key))
        self.latest(key, lambda: value)

    def kept(
        self,
        of: AnyFile,
        key: Hashable,
        size: int,
        load: Callable[[], pa.Table],
        use: Callable[[pa.Table], Value],
    ) -> Value:
        """As `get`, but on disk if memory is short."""
        key = self._incarnation, key
        return self._memory.choose_cache(key, size).get(key, load, self._family(of), use)

    def has(self, key: Hashable) -> bool:
        return self._memory.is_cached((self._incarnation, key))

    def _family(self, file: AnyFile) -> Hashable:
        return self._incarnation, _FILES, file.partition, file.name.file_id


def forget_outdated(memory: MemoryBudget, incarnation: object, commit: CommitMetadata) -> None:
    """Drop what the latest snapshot no longer needs, so that memory follows the live files."""
    ended = [(path, one) for path, file_ids in (commit.replaced or {}).items() for one in file_ids]
    for stat in commit.stats:
        memory.evict_family((incarnation, _SLICES, stat.partition, stat.file_id))
        if isinstance(parse_file_name(stat.name), BaseName):
            ended.append((stat.partition, stat.file_id))
    for kind, group in product((_FILES, _SLICES), ended):
        memory.evict_family((incarnation, kind, *group))
