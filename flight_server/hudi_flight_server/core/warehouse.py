"""The warehouse."""

import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from hudi_flight_engine import Table
from hudi_flight_engine.config.table_config import PROPERTIES_FILE
from hudi_flight_engine.errors import (
    InvalidRequestError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.services.drop import remove_locks, split_by_deletion_order
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.storage.remote import RemoteStorage

_MAX_PARTS = 8
_MAX_NAME_BYTES = 200
_PART = re.compile(r"\w[\w-]*")


def _is_table_name(name: str) -> bool:
    parts = name.split(".")
    return (
        all(_PART.fullmatch(part) for part in parts)
        and len(parts) <= _MAX_PARTS
        and len(name.encode()) <= _MAX_NAME_BYTES
    )


def check_table_name(name: str) -> None:
    if not _is_table_name(name):
        raise InvalidRequestError(
            f"{name!r} is not a table name; use letters, digits, _ and -, in up to {_MAX_PARTS} "
            f"parts joined by dots, and at most {_MAX_NAME_BYTES} bytes"
        )


class Warehouse(ABC):
    """The rules of the layout. Subclasses know the storage, and take table names for folders."""

    def names(self) -> list[str]:
        found: list[str] = []
        level = [""]
        while level:
            names = [
                name
                for parent in level
                for child in self._subfolders(parent)
                if "." not in child
                and _is_table_name(name := f"{parent}.{child}".removeprefix("."))
            ]
            tables = self._tables_among(names)
            found += tables
            level = sorted(set(names) - set(tables))
        return found

    def find(self, name: str) -> str | None:
        """The table's location, if there is a table of that name."""
        location = self.location(name)
        return location if self._tables_among([*_parents(name), name]) == [name] else None

    def vacant_folder(self, name: str) -> str:
        """A place for a new table, which must own its folder since a drop takes all of it."""
        location = self.location(name)
        for outer in self._tables_among(_parents(name)):
            raise InvalidRequestError(f'"{name}" would lie inside the table "{outer}"')
        for outer in filter(self.is_half_removed, _parents(name)):
            raise InvalidRequestError(
                f'"{name}" would lie inside "{outer}", which is being dropped'
            )
        if self._is_occupied(name):
            raise InvalidRequestError(f'the folder of "{name}" holds other tables or files')
        return location

    def is_half_removed(self, name: str) -> bool:
        """Whether a drop was interrupted, and should be run again."""
        return False

    @abstractmethod
    def location(self, name: str) -> str:
        """Where a table of that name would be."""

    @abstractmethod
    def end(self, name: str, *, purge: bool) -> str:
        """The quick step of a drop, after which nobody finds the table or its lock.

        Returns its place in the trash.
        """

    @abstractmethod
    def clear(self, name: str, trash: str, *, purge: bool) -> None:
        """The rest of a drop, which takes time in proportion to the table."""

    @abstractmethod
    def _subfolders(self, name: str) -> list[str]:
        """With an empty name, those of the warehouse itself."""

    @abstractmethod
    def _tables_among(self, names: Iterable[str]) -> list[str]: ...

    @abstractmethod
    def _is_occupied(self, name: str) -> bool:
        """`.hoodie` alone does not count, since an interrupted create leaves it."""


def trash_folder(name: str) -> str:
    """A new place for a dropped table, relative to the warehouse."""
    return f".trash/{name}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}"


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def local_folder(location: str | Path) -> Path:
    """The folder that a path or a `file://` URI names."""
    if isinstance(location, str) and location.startswith("file://"):
        uri = urlsplit(location)
        if uri.netloc not in ("", "localhost"):
            raise UnsupportedError("file:// locations on another host; use a local folder")
        location = unquote(uri.path)
    return Path(location).expanduser().resolve()


class DiskWarehouse(Warehouse):
    def __init__(self, location: str | Path) -> None:
        self._root = local_folder(location)
        with _failures("make the warehouse folder"):
            self._root.mkdir(parents=True, exist_ok=True)

    def location(self, name: str) -> str:
        check_table_name(name)
        folder = str(self._folder(name))
        if os.path.realpath(folder) != folder:
            raise InvalidRequestError(f'"{name}" is a link; mount its target with --table')
        return folder

    def end(self, name: str, *, purge: bool) -> str:
        """Even a purge moves the folder first."""
        folder, trash = Path(self.location(name)), trash_folder(name)
        trashed = self._root / trash
        with _failures(f'remove "{name}"'):
            trashed.parent.mkdir(exist_ok=True)
            folder.rename(trashed)
        with suppress(OSError):  # the first that is not empty ends it
            for parent in folder.relative_to(self._root).parents[:-1]:
                (self._root / parent).rmdir()
        return trash

    def clear(self, name: str, trash: str, *, purge: bool) -> None:
        if purge:
            with _failures(f'remove "{name}"'):
                shutil.rmtree(self._root / trash)
        else:
            remove_locks(LocalStorage(self._root / trash))

    def _subfolders(self, name: str) -> list[str]:
        """Those that the server may enter, so that a stray `lost+found` hides no other table."""
        with (
            _failures("list the warehouse"),
            suppress(FileNotFoundError, PermissionError),
            os.scandir(self._folder(name)) as entries,
        ):
            found = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
            return [child.name for child in found if os.access(child, os.X_OK)]
        return []

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if Table.exists(self._folder(name))]

    def _is_occupied(self, name: str) -> bool:
        with _failures(f'look at the folder of "{name}"'):
            try:
                return bool(set(os.listdir(self._folder(name))) - {".hoodie"})
            except FileNotFoundError:
                return False
            except NotADirectoryError:
                return True

    def _folder(self, name: str) -> Path:
        return self._root.joinpath(*name.split("."))


@contextmanager
def _failures(task: str) -> Iterator[None]:
    """Report what the disk refused, without the path that `OSError` carries."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {task}: {error.strerror or 'input/output error'}") from error


_REMOVING = ".dropping"
"""Keeps a new table out of a folder until all of the old one is gone."""


def is_object_store(location: object) -> bool:
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


class StoreWarehouse(Warehouse):
    def __init__(self, uri: str, options: Mapping[str, str], *, single_writer: bool) -> None:
        self._uri = uri.rstrip("/")
        self._options = options
        self._storage = RemoteStorage(uri, options, single_writer=single_writer)
        self._storage.names("")  # a wrong bucket or key shows at the start, not at the first call

    def location(self, name: str) -> str:
        check_table_name(name)
        return f"{self._uri}/{_folder(name)}"

    def is_half_removed(self, name: str) -> bool:
        check_table_name(name)
        return self._storage.modified(f"{_folder(name)}/{_REMOVING}") is not None

    def end(self, name: str, *, purge: bool) -> str:
        """A store cannot rename a folder. The table ends when its properties go."""
        storage, folder = self._storage, _folder(name)
        storage.check_safe_to_write()
        marker, properties = f"{folder}/{_REMOVING}", f"{folder}/{PROPERTIES_FILE}"
        trash = trash_folder(name)
        if not storage.swap(marker, trash.encode(), None):
            if (earlier := storage.load(marker)) is None:
                raise NotFoundError(f'"{name}" has just been dropped by another server')
            trash = earlier.data.decode()
        self._discard(name, [properties, f"{properties}.backup"], None if purge else trash)
        remove_locks(RemoteStorage(self.location(name), self._options))
        return trash

    def clear(self, name: str, trash: str, *, purge: bool) -> None:
        storage, folder = self._storage, _folder(name)
        marker = f"{folder}/{_REMOVING}"

        def is_unfinished() -> bool:
            """Once another server has finished this drop, a listing may show a new table."""
            found = storage.load(marker)
            return found is not None and found.data.decode() == trash

        files = set(storage.paths_under(folder)) - {marker}
        if not is_unfinished():
            return
        for paths in split_by_deletion_order(files):
            self._discard(name, paths, None if purge else trash)
        folders = storage.listing(folder).folders  # real directories outlast their files
        if not is_unfinished():
            return
        for left in folders:
            storage.delete_folder(f"{folder}/{left}")
        storage.delete([marker])

    def _discard(self, name: str, paths: list[str], trash: str | None) -> None:
        def keep(path: str) -> None:
            with suppress(FileNotFoundError):
                self._storage.copy(path, f"{trash}{path.removeprefix(_folder(name))}")

        if trash:
            concurrent_map(self._storage, keep, paths)
        self._storage.delete(paths)

    def _subfolders(self, name: str) -> list[str]:
        return self._storage.listing(_folder(name)).folders

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        def if_table(name: str) -> str | None:
            return (
                name if Table.exists(self.location(name), storage_options=self._options) else None
            )

        return list(filter(None, concurrent_map(self._storage, if_table, names)))

    def _is_occupied(self, name: str) -> bool:
        found = set(self._storage.names(_folder(name)))
        if _REMOVING in found:
            raise InvalidRequestError(
                f'"{name}" is still being dropped; if that was interrupted, drop it again'
            )
        return bool(found - {".hoodie"})


def _folder(name: str) -> str:
    return name.replace(".", "/")
