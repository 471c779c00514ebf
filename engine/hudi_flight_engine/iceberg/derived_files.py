"""Derived files: all that is written for Iceberg's readers. They are a cache.

    .hoodie/.flight/iceberg/
        folders.json          which folders are in use; changed by compare-and-swap
        FOLDER/KIND-HASH.*    data files, deletes, manifests and metadata
        FOLDER/unused.json    since when a clean has found each file unused

A file is named by a hash of what it is made from, and is created atomically. So any server can make
it, the first one wins, and a crash leaves it whole or missing. Files hold absolute paths, so each
location of a table, as before and after a rename, has its own folder.

Files are deleted in two ways. One that the latest commits do not need goes an hour after a clean
first notices. A whole folder goes when nobody has loaded the table since an hour after it last
changed, or when rows are erased. It is struck from `folders.json` first, which every load reads.

The files of a table that is read-only lie in the operator's folder, which an erasure on another
server cannot reach. So each erasure leaves a mark in the table, which voids the folders before it.
"""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import xxhash

from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.base import Storage, TableStorage, join_path
from hudi_flight_engine.storage.locations import Location, open_storage
from hudi_flight_engine.timeline.times import MAX_CLOCK_SKEW

_FOLDER_IN_TABLE = ".hoodie/.flight/iceberg"
ICEBERG_CLEAN_SECONDS = 600

_READER_SECONDS = (timedelta(hours=1) + MAX_CLOCK_SKEW).total_seconds()
"""How long the files stay for a reader that has loaded the table."""
_RENEW_SECONDS = 600
_ABANDONED_SECONDS = 86_400
"""How long the operator's folder keeps the files of a table that nobody loads."""
_ERASURE_FILE = ".hoodie/.flight/last_erasure"
_REGISTRY_FILE, _UNUSED_FILE = "folders.json", "unused.json"
_ATTEMPTS = 10


class FolderUse(NamedTuple):
    """An entry of `folders.json`."""

    name: str
    used_at: float
    """In seconds since 1970. A later load may go unrecorded for `_RENEW_SECONDS`."""
    last_change: str = ""
    """The folder stays while this is the table's last change. Once a clean has seen a later one,
    this is empty, and the folder stays only for a while after `used_at`.
    """
    erasure: str = ""
    """In the operator's folder: the mark of the last erasure before the folder was added."""


_Uses = dict[str, FolderUse]
"""By a hash of the table's location."""


class FolderRegistry:
    """The folders of one table's derived files, in the table or else in the operator's folder."""

    def __init__(
        self, table: TableStorage, runtime: Runtime, operators: TableStorage | None = None
    ) -> None:
        self._table = table
        self._runtime = runtime
        self._key = digest(iceberg_uri(table))
        self._storage = operators or table
        self._root = f"table-{self._key}" if operators else _FOLDER_IN_TABLE

    def find(self) -> FolderUse | None:
        """Return the folder of the table's present location, if it has one."""
        use = _load_uses(self._storage, self._root)[0].get(self._key)
        return use if use and use.erasure == self._read_erasure() else None

    def add(self, last_change: str) -> FolderUse:
        """Give the table's location a folder, unless another server just has."""
        name = self._runtime.new_uuid().replace("-", "")
        new = FolderUse(name, self._now(), last_change, self._read_erasure())

        def add(uses: _Uses) -> _Uses:
            use = uses.get(self._key)
            return uses if use and use.erasure == new.erasure else uses | {self._key: new}

        if self._storage.is_local:
            self._storage.touch(self._path(".keep"))  # a swap does not make the folders above
        return _change_uses(self._storage, self._root, add)[self._key]

    def open(self, name: str) -> DerivedFolder:
        return DerivedFolder(self._storage, self._path(name))

    def is_fresh(self, use: FolderUse) -> bool:
        """Whether a load now would leave the folder's files for long enough with no `renew`."""
        return abs(self._now() - use.used_at) < _RENEW_SECONDS

    def renew(self, name: str, last_change: str) -> bool:
        """Record a load. Returns False if the folder has been struck."""

        def renew(uses: _Uses) -> _Uses:
            use = uses.get(self._key)
            if use is None or use.name != name:
                return uses
            return uses | {self._key: use._replace(used_at=self._now(), last_change=last_change)}

        return name in (use.name for use in _change_uses(self._storage, self._root, renew).values())

    def delete_idle(self, find_last_change: Callable[[], str]) -> None:
        """Delete the folders that no reader can need any more."""

        def keep(key: str, use: FolderUse) -> FolderUse | None:
            if use.erasure != self._read_erasure():
                return None
            if use.last_change and (key, use.last_change) != (self._key, find_last_change()):
                # A static file may have had a reader just now.
                return use._replace(used_at=self._now(), last_change="")
            is_recent = self._now() - use.used_at <= _RENEW_SECONDS + _READER_SECONDS
            return use if use.last_change or is_recent else None

        _delete_folders(self._storage, self._root, keep)

    def delete_after_erasure(self) -> None:
        """Mark the table as erased, and delete all folders, whoever may be reading them."""
        self._table.replace(_ERASURE_FILE, self._runtime.new_uuid().encode())
        _delete_folders(self._storage, self._root, lambda key, use: None)

    def _read_erasure(self) -> str:
        with suppress(FileNotFoundError):
            if self._storage is not self._table:
                return digest(self._table.read(_ERASURE_FILE))
        return ""

    def _path(self, name: str) -> str:
        return join_path(self._root, name)

    def _now(self) -> float:
        return self._runtime.clock().timestamp()


class DerivedFolder:
    """A folder of derived files, for the length of one export or clean. Threads share it."""

    def __init__(self, storage: TableStorage, path: str) -> None:
        self.storage = storage
        self.name = path.rpartition("/")[2]
        self._path = path
        self._uri = f"{iceberg_uri(storage)}/{path}"
        self._sizes: Mapping[str, int] = {}
        self._unused_since: dict[str, float] = {}
        self._listing_lock = threading.Lock()

    def path(self, name: str) -> str:
        return join_path(self._path, name)

    def uri(self, name: str) -> str:
        return f"{self._uri}/{name}"

    def ensure(self, name: str, encode: Callable[[], bytes]) -> int:
        """Create a file unless it is there, and return its size.

        Another server's file has the same rows, but maybe other bytes, so none is ever replaced.
        """
        if name not in self._sizes and self.storage.modified(self.path(name)) is None:
            with suppress(FileExistsError):
                self.storage.create(self.path(name), data := encode())
                return len(data)
        with self._listing_lock:
            if name not in self._sizes and name not in self.list_files():
                raise FileNotFoundError(self.path(name))
            # A name can come back into use, as when a change is undone.
            if name in self._unused_since:
                del self._unused_since[name]
                self._store_unused(self._unused_since)
            return self._sizes[name]

    def list_files(self) -> Collection[str]:
        self._sizes = self.storage.listing(self._path).files
        self._unused_since = self._read_unused() if _UNUSED_FILE in self._sizes else {}
        return self._sizes.keys()

    def delete_unused(self, unused: Iterable[str], now: float) -> None:
        """Record these files as unused, and delete those that were so an hour ago too."""
        before = self._read_unused()
        since = {name: before.get(name, now) for name in unused if name != _UNUSED_FILE}
        waiting = {name: time for name, time in since.items() if now - time <= _READER_SECONDS}
        self.storage.delete(map(self.path, since.keys() - waiting.keys()))
        if waiting != before:
            self._store_unused(waiting)

    def delete(self) -> None:
        self.storage.delete_folder(self._path)

    def _read_unused(self) -> dict[str, float]:
        with suppress(FileNotFoundError, TypeError, ValueError):
            return dict(json.loads(self.storage.read(self.path(_UNUSED_FILE))))
        return {}

    def _store_unused(self, since: Mapping[str, float]) -> None:
        self.storage.replace(self.path(_UNUSED_FILE), json.dumps(since).encode())


def clean_iceberg_folder(
    folder: Location, options: Mapping[str, str] | None, runtime: Runtime
) -> None:
    """Delete from the operator's folder the files of tables that nobody loads any more."""
    storage = open_storage(folder, options, single_writer=runtime.single_writer)
    since = runtime.clock().timestamp() - _ABANDONED_SECONDS
    for root in storage.listing("").folders:
        if re.fullmatch("table-[0-9a-f]{32}", root):
            _delete_folders(storage, root, lambda _, use: use if use.used_at > since else None)


def _delete_folders(
    storage: TableStorage, root: str, keep: Callable[[str, FolderUse], FolderUse | None]
) -> None:
    """Replace or strike each entry as `keep` says, and delete the folders that have none."""

    def change(uses: _Uses) -> _Uses:
        return {key: new for key, use in uses.items() if (new := keep(key, use))}

    # Listed first, since a folder has its entry before it has any file.
    listed = storage.listing(root)
    if listed.files or listed.folders:
        in_use = {use.name for use in _change_uses(storage, root, change).values()}
        for name in set(listed.folders) - in_use:
            if name.isalnum():  # on a disk, `folders.json` is a folder too
                storage.delete_folder(join_path(root, name))


def _load_uses(storage: Storage, root: str) -> tuple[_Uses, str | None]:
    """Read `folders.json` and its tag. If it is damaged, all files are made anew."""
    found = storage.load(join_path(root, _REGISTRY_FILE))
    if found is None:
        return {}, None
    with suppress(AttributeError, TypeError, ValueError):
        return {key: FolderUse(*use) for key, use in json.loads(found.data).items()}, found.tag
    return {}, found.tag


def _change_uses(storage: TableStorage, root: str, change: Callable[[_Uses], _Uses]) -> _Uses:
    path = join_path(root, _REGISTRY_FILE)
    for _ in range(_ATTEMPTS):
        uses, tag = _load_uses(storage, root)
        changed = change(uses)
        if changed == uses or storage.swap(path, json.dumps(changed).encode(), tag, durable=True):
            return changed
    raise ConflictError(f"other servers keep changing {path}; try again")


def iceberg_uri(storage: Storage) -> str:
    """Spell a folder's URI as all of Iceberg's readers take it: with three slashes, unescaped."""
    if storage.is_local:
        return f"file://{os.path.normpath(storage.uri.removeprefix('file:'))}"
    return storage.uri


def digest(*parts: object) -> str:
    """Hash some plain values, alike in every process."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
