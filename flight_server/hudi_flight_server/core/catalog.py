"""The catalog, which maps names to tables: those in the warehouse, and those mounted elsewhere.

It checks no roles, so operations reach it only through a `Session`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from threading import Condition, Lock
from weakref import WeakValueDictionary

import pyarrow as pa

from hudi_flight.protocol.requests import TableSettings
from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import AlreadyExistsError, InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import Author, locked_for_drop, open_storage
from hudi_flight_server.core.warehouse import (
    check_table_name,
    is_object_store,
    local_folder,
    open_warehouse,
)
from hudi_flight_server.settings import Settings


class Catalog:
    """Finds, opens, creates and drops a server's tables.

    Storage alone decides which tables exist, since other servers may share the warehouse. Open
    tables are cached only because they hold what makes later requests fast.
    """

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self.settings = settings
        self.runtime = runtime
        self._options = settings.storage_options
        self._mounts = {name: self._mount(name, uri) for name, uri in settings.tables.items()}
        self._warehouse = open_warehouse(settings)
        self._open: dict[str, Table] = {}
        """The open tables, by location."""
        self._table_locks: WeakValueDictionary[str, _ReadWriteLock] = WeakValueDictionary()
        """Writes share a table's lock. Creating and dropping the table take it exclusively."""
        self._table_locks_lock = Lock()
        self._layout_lock = Lock()  # `a` and `a.b` must not both find their folders vacant

    def names(self) -> set[str]:
        return {*self._mounts, *self._warehouse.names()}

    def exists(self, name: str) -> bool:
        return self._find_in_storage(name) is not None

    def is_mounted(self, name: str) -> bool:
        return name in self._mounts

    def locate(self, name: str) -> str | None:
        """Return the table's location, or None if there is no such table.

        An object store is not asked about a table that is open. That would cost a request, and
        the table notices by itself when it is gone.
        """
        location = self._mounts.get(name)
        if location is None and is_object_store(self.settings.warehouse):
            location = self._warehouse.location(name)
        if is_object_store(location) and location in self._open:
            return location
        return self._find_in_storage(name)

    def open(self, location: str) -> Table:
        """Return the table at a location that `locate` gave."""
        if table := self._open.get(location):
            return table
        table = Table.open(location, storage_options=self._options, runtime=self.runtime)
        return self._open.setdefault(location, table)

    def open_tables(self) -> list[Table]:
        return list(self._open.copy().values())

    def preventing_drop(self, name: str) -> AbstractContextManager[None]:
        """Keep this server from dropping or creating the table during the block."""
        return self._table_lock(name).shared()

    def create(self, name: str, schema: pa.Schema, settings: TableSettings, author: Author) -> None:
        with self._table_lock(name).exclusive(), self._layout_lock:
            if name in self._mounts or self.exists(name):
                raise AlreadyExistsError(f'there is a table "{name}" already')
            try:
                location = self._warehouse.vacant_location(name)
            except InvalidRequestError:
                if self.exists(name):  # another server was quicker, and has written to it
                    raise AlreadyExistsError(f'there is a table "{name}" already') from None
                raise
            self._open[location] = create_table_at(
                location, schema, settings, self.runtime, author, self._options
            )

    def drop(self, name: str, *, purge: bool) -> bool:
        """Drop or unmount a table, and return whether there was one."""
        with self._table_lock(name).exclusive():
            if name not in self._mounts:
                return self._drop_from_warehouse(name, purge=purge)
            if purge:
                raise InvalidRequestError(
                    f'"{name}" is mounted, so its files are not the server\'s to delete; '
                    'drop it without "purge" to unmount it'
                )
            self._close(self._mounts.pop(name))
            return True

    def _drop_from_warehouse(self, name: str, *, purge: bool) -> bool:
        was_interrupted = self._warehouse.is_being_dropped(name) and not self.exists(name)
        location = self._warehouse.location(name) if was_interrupted else self._warehouse.find(name)
        if location is None:
            return False
        storage = open_storage(location, self._options, single_writer=self.runtime.single_writer)
        self._close(location)
        with (
            nullcontext() if was_interrupted else locked_for_drop(storage, self.runtime),
            self._layout_lock,
        ):
            trash = self._warehouse.begin_drop(name, purge=purge)
        self._close(location)  # a read may have opened it meanwhile
        self._warehouse.finish_drop(name, trash, purge=purge)
        return True

    def _close(self, location: str) -> None:
        if table := self._open.pop(location, None):
            table.stop_maintenance()

    def _find_in_storage(self, name: str) -> str | None:
        if location := self._mounts.get(name):
            return location if Table.exists(location, storage_options=self._options) else None
        return self._warehouse.find(name)

    def _table_lock(self, name: str) -> _ReadWriteLock:
        with self._table_locks_lock:
            return self._table_locks.setdefault(name, _ReadWriteLock())

    def _mount(self, name: str, uri: str) -> str:
        """Check a `--table` setting, and return the table's location."""
        check_table_name(name)
        location = str(uri if is_object_store(uri) else local_folder(uri)).rstrip("/")
        if not Table.exists(location, storage_options=self._options):
            raise NotFoundError(f'cannot mount "{name}": there is no Hudi table in {uri}')
        return location


def create_table_at(
    location: str | Path,
    schema: pa.Schema,
    settings: TableSettings,
    runtime: Runtime,
    author: Author,
    storage_options: Mapping[str, str] | None = None,
) -> Table:
    """Create a table with the settings of a request."""
    return Table.create(
        location,
        schema,
        type=settings.type,
        key=settings.key,
        partition_by=settings.partition_by,
        ordering=settings.ordering,
        global_keys=settings.global_keys,
        table_version=settings.table_version,
        properties=settings.properties,
        storage_options=storage_options,
        runtime=runtime,
        author=author,
    )


class _ReadWriteLock:
    """A lock for many shared holders or one exclusive one, who goes before new shared ones."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._num_shared = 0
        self._is_exclusive = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_exclusive)
            self._num_shared += 1
        try:
            yield
        finally:
            with self._changed:
                self._num_shared -= 1
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_exclusive)
            self._is_exclusive = True
            self._changed.wait_for(lambda: self._num_shared == 0)
        try:
            yield
        finally:
            with self._changed:
                self._is_exclusive = False
                self._changed.notify_all()
