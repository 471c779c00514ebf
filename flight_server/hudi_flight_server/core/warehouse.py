"""The warehouse: the folder, on a disk or in an object store, that holds a server's tables.

Clients name tables and never paths. The table `sales.trips` lies in the folder `sales/trips`, and
dropped tables go to `.trash`.
"""

from __future__ import annotations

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
from hudi_flight_engine.errors import (
    InvalidRequestError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from hudi_flight_engine.spi import (
    PROPERTIES_FILE,
    RemoteStorage,
    concurrent_map,
    open_storage,
    remove_locks,
    split_by_deletion_order,
)
from hudi_flight_server.settings import Settings

_MAX_NAME_PARTS = 8
_MAX_NAME_BYTES = 200
_NAME_PART = re.compile(r"\w[\w-]*")
_DROP_MARKER = ".dropping"
"""In an object store, this file keeps a new table out of a folder until the old one is gone."""


def open_warehouse(settings: Settings) -> Warehouse:
    if not is_object_store(settings.warehouse):
        return _DiskWarehouse(settings.warehouse)
    return _ObjectStoreWarehouse(
        settings.warehouse, settings.storage_options, single_writer=settings.single_writer
    )


def check_table_name(name: str) -> None:
    """Refuse a name that could not safely become a path in the warehouse."""
    if not _is_table_name(name):
        raise InvalidRequestError(
            f"{name!r} is not a table name; use letters, digits, _ and -, in up to "
            f"{_MAX_NAME_PARTS} parts joined by dots, and at most {_MAX_NAME_BYTES} bytes"
        )


def is_object_store(location: object) -> bool:
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


def local_folder(location: str | Path) -> Path:
    """Resolve a path or a `file://` URI to an absolute folder."""
    if isinstance(location, str) and location.startswith("file://"):
        uri = urlsplit(location)
        if uri.netloc not in ("", "localhost"):
            raise UnsupportedError("file:// locations on another host; use a local folder")
        location = unquote(uri.path)
    return Path(location).expanduser().resolve()


class Warehouse(ABC):
    """The rules of the layout. A subclass supplies the storage.

    Folders are named as tables are, with dots, whether or not they hold a table.
    """

    def names(self) -> list[str]:
        """List the tables, one level of folders at a time. No table is searched for others."""
        tables: list[str] = []
        parents = [""]
        while parents:
            folders = [
                name
                for parent in parents
                for child in self._subfolders(parent)
                if "." not in child
                and _is_table_name(name := f"{parent}.{child}".removeprefix("."))
            ]
            found = self._tables_among(folders)
            tables += found
            parents = sorted(set(folders) - set(found))
        return tables

    def find(self, name: str) -> str | None:
        """Return the table's location, if there is a table of that name."""
        location = self.location(name)
        return location if self._tables_among([*_ancestors(name), name]) == [name] else None

    def vacant_location(self, name: str) -> str:
        """Return the location for a new table. It must own its folder, as a drop takes it all."""
        location = self.location(name)
        for outer in self._tables_among(_ancestors(name)):
            raise InvalidRequestError(f'"{name}" would lie inside the table "{outer}"')
        for outer in filter(self.is_being_dropped, _ancestors(name)):
            raise InvalidRequestError(
                f'"{name}" would lie inside "{outer}", which is being dropped'
            )
        if self._is_occupied(name):
            raise InvalidRequestError(f'the folder of "{name}" holds other tables or files')
        return location

    def is_being_dropped(self, name: str) -> bool:
        """Whether a drop has begun and not finished. If it was interrupted, it can be run again."""
        return False

    @abstractmethod
    def location(self, name: str) -> str:
        """Return where a table of that name is, or would be."""

    @abstractmethod
    def begin_drop(self, name: str, *, purge: bool) -> str:
        """Take the quick step of a drop, after which nobody finds the table or its lock.

        Returns the table's folder in the trash.
        """

    @abstractmethod
    def finish_drop(self, name: str, trash: str, *, purge: bool) -> None:
        """Do the rest of a drop, which takes time in proportion to the table."""

    @abstractmethod
    def _subfolders(self, name: str) -> list[str]:
        """List the folders in a folder. The empty name stands for the warehouse itself."""

    @abstractmethod
    def _tables_among(self, names: Iterable[str]) -> list[str]:
        """Return those of the folders that hold a table."""

    @abstractmethod
    def _is_occupied(self, name: str) -> bool:
        """Whether a folder holds anything but `.hoodie`, which an interrupted create leaves."""


class _DiskWarehouse(Warehouse):
    """A warehouse on a local disk, where a drop is one atomic rename into the trash."""

    def __init__(self, location: str) -> None:
        self._root = local_folder(location)
        with _reporting_os_errors("make the warehouse folder"):
            self._root.mkdir(parents=True, exist_ok=True)

    def location(self, name: str) -> str:
        check_table_name(name)
        folder = str(self._folder(name))
        if os.path.realpath(folder) != folder:
            raise InvalidRequestError(f'"{name}" is a link; mount its target with --table')
        return folder

    def begin_drop(self, name: str, *, purge: bool) -> str:
        folder, trash = Path(self.location(name)), _new_trash_folder(name)
        destination = self._root / trash
        with _reporting_os_errors(f'remove "{name}"'):
            destination.parent.mkdir(exist_ok=True)
            folder.rename(destination)
        with suppress(OSError):  # raised by the first parent that is not empty
            for parent in folder.relative_to(self._root).parents[:-1]:
                (self._root / parent).rmdir()
        return trash

    def finish_drop(self, name: str, trash: str, *, purge: bool) -> None:
        if purge:
            with _reporting_os_errors(f'remove "{name}"'):
                shutil.rmtree(self._root / trash)
        else:
            remove_locks(open_storage(self._root / trash))

    def _subfolders(self, name: str) -> list[str]:
        # Only those that the server may enter, so that a stray `lost+found` hides no table.
        with (
            _reporting_os_errors("list the warehouse"),
            suppress(FileNotFoundError, PermissionError),
            os.scandir(self._folder(name)) as entries,
        ):
            folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
            return [folder.name for folder in folders if os.access(folder, os.X_OK)]
        return []

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if Table.exists(self._folder(name))]

    def _is_occupied(self, name: str) -> bool:
        with _reporting_os_errors(f'look at the folder of "{name}"'):
            try:
                return bool(set(os.listdir(self._folder(name))) - {".hoodie"})
            except FileNotFoundError:
                return False
            except NotADirectoryError:
                return True

    def _folder(self, name: str) -> Path:
        return self._root / _relative_folder(name)


class _ObjectStoreWarehouse(Warehouse):
    """A warehouse in an object store, which cannot rename a folder.

    A drop writes a marker and removes the table's properties, after which it is no table. The
    other files follow one by one, and the marker goes last.
    """

    def __init__(self, uri: str, options: Mapping[str, str], *, single_writer: bool) -> None:
        self._uri = uri.rstrip("/")
        self._options = options
        self._storage = RemoteStorage(uri, options, single_writer=single_writer)
        self._storage.names("")  # a wrong bucket or key shows at start-up, not at the first request

    def location(self, name: str) -> str:
        check_table_name(name)
        return f"{self._uri}/{_relative_folder(name)}"

    def is_being_dropped(self, name: str) -> bool:
        check_table_name(name)
        return self._storage.modified(f"{_relative_folder(name)}/{_DROP_MARKER}") is not None

    def begin_drop(self, name: str, *, purge: bool) -> str:
        storage, folder = self._storage, _relative_folder(name)
        storage.check_safe_to_write()
        marker, properties = f"{folder}/{_DROP_MARKER}", f"{folder}/{PROPERTIES_FILE}"
        trash = _new_trash_folder(name)
        if not storage.swap(marker, trash.encode(), None):
            if (earlier := storage.load(marker)) is None:
                raise NotFoundError(f'"{name}" has just been dropped by another server')
            trash = earlier.data.decode()
        self._remove_files(folder, [properties, f"{properties}.backup"], None if purge else trash)
        remove_locks(open_storage(self.location(name), self._options))
        return trash

    def finish_drop(self, name: str, trash: str, *, purge: bool) -> None:
        storage, folder = self._storage, _relative_folder(name)
        marker = f"{folder}/{_DROP_MARKER}"

        def is_unfinished() -> bool:
            # Once another server has finished this drop, a listing may show a new table.
            stored = storage.load(marker)
            return stored is not None and stored.data.decode() == trash

        files = set(storage.paths_under(folder)) - {marker}
        if not is_unfinished():
            return
        for paths in split_by_deletion_order(files):
            self._remove_files(folder, paths, None if purge else trash)
        empty_folders = storage.listing(folder).folders  # some stores have real directories
        if not is_unfinished():
            return
        for empty_folder in empty_folders:
            storage.delete_folder(f"{folder}/{empty_folder}")
        storage.delete([marker])

    def _remove_files(self, folder: str, paths: list[str], trash: str | None) -> None:
        """Delete files of a table's folder, after copying them to the trash if one is given."""

        def copy_to_trash(path: str) -> None:
            with suppress(FileNotFoundError):
                self._storage.copy(path, f"{trash}{path.removeprefix(folder)}")

        if trash:
            concurrent_map(self._storage, copy_to_trash, paths)
        self._storage.delete(paths)

    def _subfolders(self, name: str) -> list[str]:
        return self._storage.listing(_relative_folder(name)).folders

    def _tables_among(self, names: Iterable[str]) -> list[str]:
        def name_if_table(name: str) -> str | None:
            exists = Table.exists(self.location(name), storage_options=self._options)
            return name if exists else None

        return list(filter(None, concurrent_map(self._storage, name_if_table, names)))

    def _is_occupied(self, name: str) -> bool:
        entries = set(self._storage.names(_relative_folder(name)))
        if _DROP_MARKER in entries:
            raise InvalidRequestError(
                f'"{name}" is still being dropped; if that was interrupted, drop it again'
            )
        return bool(entries - {".hoodie"})


def _is_table_name(name: str) -> bool:
    parts = name.split(".")
    return (
        all(_NAME_PART.fullmatch(part) for part in parts)
        and len(parts) <= _MAX_NAME_PARTS
        and len(name.encode()) <= _MAX_NAME_BYTES
    )


def _relative_folder(name: str) -> str:
    return name.replace(".", "/")


def _ancestors(name: str) -> list[str]:
    """For `a.b.c`, they are `a` and `a.b`."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def _new_trash_folder(name: str) -> str:
    """Choose a folder for a dropped table, relative to the warehouse."""
    return f".trash/{name}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}"


@contextmanager
def _reporting_os_errors(task: str) -> Iterator[None]:
    """Report what the disk refused, without the server's path that an `OSError` carries."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {task}: {error.strerror or 'input/output error'}") from error
