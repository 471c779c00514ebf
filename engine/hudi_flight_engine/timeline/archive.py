"""Completed instants that were moved off the active timeline, in both of Hudi's formats."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from hudi_flight_engine.config.table import TableConfig
from hudi_flight_engine.errors import as_corrupt
from hudi_flight_engine.format.timeline_records import Record, decode_record
from hudi_flight_engine.runtime.cache import cached_property
from hudi_flight_engine.storage.base import Storage, join_path
from hudi_flight_engine.timeline import archive_files as files
from hudi_flight_engine.timeline.active import MissingInstantError, Timeline
from hudi_flight_engine.timeline.instants import SAVEPOINT, Instant

Decoded = TypeVar("Decoded")

_ATTEMPTS = 5


class Catalog(NamedTuple):
    number: int
    """That of the manifest, or in version 6, of the last log."""
    sizes: dict[str, int]
    """Of the files, oldest first."""


class Archive:
    """Read on first use and newest file first, since most requests need little or none of it.

    Threads share it; at worst two decode the same file.
    """

    def __init__(
        self, storage: Storage, config: TableConfig, earlier: "Archive | None" = None
    ) -> None:
        """Files that `earlier` has decoded are not read again."""
        self.storage = storage
        self.folder = config.archive_folder
        self.in_logs = config.version == 6
        self._catalog: Catalog | None = None
        self._indexes: dict[tuple[str, int], dict[str, Instant]] = {}
        if earlier and earlier.folder == self.folder:
            self._indexes = earlier._indexes
        self._opened: Mapping[Instant, Record | bytes] = {}
        """The contents of the last file that any were asked from."""

    @property
    def catalog(self) -> Catalog:
        catalog = self._catalog
        if catalog is None:
            catalog = self._catalog = self._surviving_merges(self._list)
            for key in set(self._indexes).difference(catalog.sizes.items()):
                self._indexes.pop(key, None)
        return catalog

    @cached_property
    def instants(self) -> list[Instant]:
        return sorted(self.newest_first(), key=lambda instant: instant.requested)

    def newest_first(self) -> Iterator[Instant]:
        """By completion, the order in which archivers take them."""
        given: set[str] = set()  # a crash can leave an instant in two files
        for _, index in self._newest_files():
            yield from (instant for time, instant in index.items() if time not in given)
            given.update(index)

    def find(self, time: str) -> Instant | None:
        return next((index[time] for _, index in self._newest_files() if time in index), None)

    def stale_files(self, timeline: Timeline) -> set[str]:
        """Requested and inflight files that a writer, long paused, made for archived instants."""
        old = (time for time in timeline.pending if time < timeline.start)
        archived = tuple(f"{time}." for time in old if self.find(time))
        return {name for name in timeline.names if name.startswith(archived)}

    def left_behind(self, timeline: Timeline) -> list[Instant]:
        """Archived commits whose completed files are yet to go, or were published again.

        They must not count as active, since what superseded their files may be archived too.
        """
        unsaved = (one for time, one in timeline.commits.items() if time not in timeline.savepoints)
        return [
            one for one in unsaved if one.requested < timeline.start and self.find(one.requested)
        ]

    def record(self, instant: Instant) -> Record | None:
        content = self._opened.get(instant)
        if content is None:
            self._opened = opened = self._surviving_merges(lambda: self._contents_around(instant))
            content = opened.get(instant)
        return decode_record(content, self.folder) if isinstance(content, bytes) else content

    def read(self, name: str, decode: Callable[[bytes], Decoded]) -> Decoded:
        path = join_path(self.folder, name)
        try:
            data = self.storage.read(path)
        except FileNotFoundError:
            raise MissingInstantError(f"{path} is missing") from None
        # Three parsers, each with errors of its own.
        with as_corrupt(f"{path} is damaged", Exception):
            return decode(data)

    def _list(self) -> Catalog:
        sizes = self.storage.listing(self.folder).files
        if self.in_logs:
            numbers = files.numbers_after(files.LOG, sizes)
            logs = {name: sizes[name] for name in sorted(numbers, key=numbers.__getitem__)}
            return Catalog(max(numbers.values(), default=0), logs)
        # A manifest counts from the moment it is there; the version file may lag behind.
        number = max(files.numbers_after(files.MANIFEST, sizes).values(), default=0)
        if not number and files.VERSION_FILE in sizes:
            number = self.read(files.VERSION_FILE, int)
        if not number:
            return Catalog(0, {})
        return Catalog(number, self.read(f"{files.MANIFEST}{number}", files.decode_manifest))

    def _newest_files(self) -> Iterator[tuple[str, dict[str, Instant]]]:
        """After a merge it starts again, so instants may come twice."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                for name, size in reversed(self.catalog.sizes.items()):
                    yield name, self._index(name, size)
                return
            except MissingInstantError:
                self._catalog = None
                if not attempts_left:
                    raise

    def _index(self, name: str, size: int) -> dict[str, Instant]:
        index = self._indexes.get((name, size))
        if index is None:
            found = self.read(name, files.log_records if self.in_logs else files.history_instants)
            ordered = sorted(found, key=lambda instant: instant.effective, reverse=True)
            index = {one.requested: one for one in ordered if one.action != SAVEPOINT}
            self._indexes[name, size] = index
        return index

    def _contents_around(self, instant: Instant) -> Mapping[Instant, Record | bytes]:
        for name, index in self._newest_files():
            if instant.requested in index:
                if self.in_logs:
                    return self.read(name, files.log_records)
                return {one.instant: one.content for one in self.read(name, files.history_entries)}
        return {}

    def _surviving_merges(self, read: Callable[[], Decoded]) -> Decoded:
        for _ in range(_ATTEMPTS - 1):
            try:
                return read()
            except MissingInstantError:
                self._catalog = None
        return read()
