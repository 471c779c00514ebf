"""A table in an object store, with its part of the disk cache.

Its methods as a `Storage` always reach the store. The cache is offered beside them, and only
`read.cached_file` reads from it.

A table's entries are found by its endpoint and its folder, so that those of earlier credentials are
trimmed too. Their names depend on all options and credentials, so that no other account gets them.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy

import pyarrow as pa

from hudi_flight_engine.runtime.disk_cache import DiskCache, Entry, digest
from hudi_flight_engine.storage.base import ByteRange, Storage, TableStorage, join_path
from hudi_flight_engine.storage.clouds.connection import parse_uri
from hudi_flight_engine.storage.remote import RemoteStorage

_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "FSSPEC_", "STORAGE_EMULATOR_")
"""The prefixes of the variables that can choose an endpoint or an account."""
_PER_START_VARIABLES = "AWS_CONTAINER_"
_ENDPOINT = re.compile(r'(?:endpoint\w*|host|account_?name|profile)"?\s*[=:]\s*"?([^;"]+)', re.I)
"""Finds what chooses a store in `NAME=VALUE`, also inside JSON or a connection string."""


class CachedStorage(RemoteStorage):
    """A `RemoteStorage` that has a disk cache, and adds the data files that it writes to it."""

    def __init__(
        self,
        uri: str,
        options: Mapping[str, str] | None,
        disk: DiskCache,
        *,
        single_writer: bool = False,
    ) -> None:
        super().__init__(uri, options, single_writer=single_writer)
        self.cache: TableDiskCache | None = TableDiskCache(disk, uri, options or {})

    @contextmanager
    def output(self, path: str, *, durable: bool = True) -> Iterator[pa.NativeFile]:
        file = pa.BufferOutputStream()
        yield file
        data = memoryview(file.getvalue())
        self.replace(path, data)
        if self.cache and not path.startswith(".hoodie/"):
            self.cache.add_uncommitted(path, data)


class TableDiskCache:
    """What the disk cache holds of one table: ranges of its data files, and what derives from them.

    A `version` tells apart the contents that one path may have had.
    """

    def __init__(self, disk: DiskCache, uri: str, options: Mapping[str, str]) -> None:
        self.disk = disk
        self.num_clears = 0
        """What was fetched before this last changed must not be added, as it may be erased."""
        self._location = cache_location(uri, options)
        self._access = digest(_list_settings(uri, options))
        self._uncommitted: dict[str, tuple[Entry, Entry] | None] = {}
        """For each file that was written and is not committed yet, its draft and its entry."""

    def entry(self, path: str, key: object, suffix: str = "") -> Entry:
        """Name the entry that holds what `key` describes of a file."""
        return Entry(self._location, digest(path), digest(self._access, key) + suffix)

    def range_entry(self, path: str, version: object, byte_range: ByteRange) -> Entry:
        return self.entry(path, version, f"-{byte_range.start}-{byte_range.end}")

    def ranges(self, path: str, version: object) -> list[ByteRange]:
        """List the ranges of a file that have entries, in order. They may overlap."""
        _, file, prefix = self.entry(path, version)
        names = (name.split("-") for name in self.disk.names(self._location, file))
        return sorted(
            ByteRange(*map(int, bounds))
            for first, *bounds in names
            if first == prefix and len(bounds) == 2 and all(map(str.isdecimal, bounds))
        )

    def add(self, entry: Entry, data: bytes | memoryview, num_clears: int) -> None:
        """Store an entry, unless the cache has been cleared since `num_clears` was read."""
        if num_clears == self.num_clears:
            self.disk.write(entry, data)
            if num_clears != self.num_clears:
                self.disk.remove(self._location, [entry.file])

    # Files that this process writes

    def add_uncommitted(self, path: str, data: memoryview) -> None:
        """Keep a file where no read finds it, since the name of a failed write may come again."""
        entry = self.range_entry(path, file_version(len(data)), ByteRange(0, len(data)))
        self._uncommitted[path] = None  # so that a trim spares the draft while it is written
        if draft := self.disk.write_draft(entry, data):
            self._uncommitted[path] = draft, entry
        else:
            self._uncommitted.pop(path, None)

    def uncommitted(self) -> list[str]:
        return list(self._uncommitted)

    def commit(self, paths: Iterable[str]) -> None:
        """Let reads find the files of a commit that this process has made."""
        for path in paths:
            if written := self._uncommitted.pop(path, None):
                self.disk.publish(*written)

    # Removing

    def files(self) -> set[str]:
        """List the files that have entries, by the names that `file_name` gives them."""
        return set(self.disk.names(self._location))

    @staticmethod
    def file_name(path: str) -> str:
        return digest(path)

    def remove(self, files: set[str]) -> None:
        """Delete the entries of files, which are given as `files` lists them."""
        self.disk.remove(self._location, files)
        for path in self.uncommitted():
            if digest(path) in files:
                self._uncommitted.pop(path, None)

    def clear(self) -> bool:
        """Delete all the table's entries. Returns whether they are gone."""
        self.num_clears += 1
        self._uncommitted.clear()
        return clear_location(self.disk, self._location)


def file_version(size: int, appenders: Iterable[str] = ()) -> object:
    """`appenders` are the commits that wrote to the file, but for the one that it is named for."""
    return size, *appenders


def cache_location(uri: str, options: Mapping[str, str]) -> str:
    """Return the location by which the disk cache knows a folder: its endpoint, and its URI."""
    address, folder = parse_uri(uri, options)
    settings = (f"{name}={value}" for name, value in _list_settings(uri, options))
    endpoint = sorted({value for one in settings for value in _ENDPOINT.findall(one)})
    return f"{digest(endpoint)} {address.cloud}://{join_path(address.bucket, folder)}".rstrip("/")


def clear_location(disk: DiskCache, location: str) -> bool:
    """Delete a table's entries, and return whether they are gone.

    That takes those of its URI at any endpoint, since two addresses may lead to one store.
    """
    uri = location.partition(" ")[2]
    others = (one for one in disk.locations() if one.partition(" ")[2] == uri)
    outcomes = [disk.remove(one) for one in {location, *others}]
    return all(outcomes)


def _list_settings(uri: str, options: Mapping[str, str]) -> list[tuple[str, str]]:
    """List the options and the variables by which a bucket is reached."""
    variables = [
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(_CLOUD_VARIABLES) and not name.startswith(_PER_START_VARIABLES)
    ]
    return sorted([*parse_uri(uri, options)[0].options, *variables])


def disk_cache_of(storage: Storage) -> TableDiskCache | None:
    return storage.cache if isinstance(storage, CachedStorage) else None


def without_disk_cache(storage: TableStorage) -> TableStorage:
    """Return the same storage, for work that must neither read from the cache nor add to it."""
    if isinstance(storage, CachedStorage):
        storage = copy(storage)
        storage.cache = None
    return storage
