"""The catalog, which maps names to tables: those in the warehouse, and those mounted elsewhere.

It checks no roles, so operations reach it only through a `Session`.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from threading import Condition, Lock
from typing import Literal
from weakref import WeakValueDictionary

import pyarrow as pa

from hudi_flight.protocol.requests import TableSettings
from hudi_flight_engine import CloneResult, Runtime, Scan, Table, WriteResult
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    CorruptError,
    InvalidRequestError,
    NotFoundError,
    UnsupportedError,
)
from hudi_flight_engine.spi import (
    ICEBERG_CLEAN_SECONDS,
    PROPERTIES_FILE,
    TRIM_SECONDS,
    Author,
    TransactionManager,
    cache_location,
    clean_iceberg_folder,
    clear_location,
    log_failures,
)
from hudi_flight_server.core.catalog_file import CatalogContents
from hudi_flight_server.core.connections import ConnectionStore
from hudi_flight_server.core.disk_warehouse import DiskWarehouse
from hudi_flight_server.core.store_warehouse import StoreWarehouse
from hudi_flight_server.core.trash import Trash, TrashEntry, entry_folder, id_in, table_of
from hudi_flight_server.core.warehouse import (
    Move,
    Warehouse,
    check_table_name,
    folder_of,
    is_object_store,
    is_temporary,
    last_part,
    local_folder,
    name_of,
)
from hudi_flight_server.settings import Settings

_TIME_FOR_EARLIER_READS = timedelta(minutes=10)
"""How long after a swap the reads that were planned before it still get the old table."""
_TIDY_SECONDS = 60


class NoSuchTableError(NotFoundError):
    """A name is no table. The session adds the similar names that its user may see."""

    def __init__(self, name: str) -> None:
        super().__init__(f'no table "{name}"')


@dataclass(frozen=True)
class Restored:
    """A table that is back from the trash."""

    table: str
    id: str
    duplicate: bool
    """Whether an earlier request had restored it."""


@dataclass(frozen=True)
class Cloned:
    """A clone in the warehouse."""

    result: CloneResult | None
    """None if an earlier request had made it."""
    duplicate: bool


class Catalog:
    """Finds, opens, creates, renames, clones, drops and restores a server's tables.

    Storage alone decides which tables exist, since other servers may share the warehouse. Open
    tables are cached only because they hold what makes later requests fast.
    """

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self.settings = settings
        self.runtime = runtime
        self._options = settings.storage_options
        self.iceberg_dir = _resolve_location(settings.iceberg_dir) if settings.iceberg_dir else None
        self._mounts = {name: self._mount(name, uri) for name, uri in settings.tables.items()}
        self._warehouse = _open_warehouse(settings, runtime)
        self.trash = Trash(
            self._warehouse, settings, runtime, lambda location: location in self._mounts.values()
        )
        self.connections = ConnectionStore(self._warehouse, runtime, partial(self.drop, purge=True))
        self._open: dict[str, Table] = {}
        """The open tables, by location."""
        self._table_locks: WeakValueDictionary[str, _ReadWriteLock] = WeakValueDictionary()
        """Writes share a table's lock. Creating, renaming and dropping it take it exclusively."""
        self._table_locks_lock = Lock()
        timeout = timedelta(seconds=settings.transaction_timeout)
        self.transactions = TransactionManager(
            self._warehouse.storage(""), runtime, self.find_table, timeout
        )

    def names(self) -> set[str]:
        return {*self._mounts, *self._warehouse.names()}

    def exists(self, name: str) -> bool:
        return self._find_in_storage(name) is not None

    def is_mounted(self, name: str) -> bool:
        return name in self._mounts

    def locate(self, name: str) -> str | None:
        """Return the table's location, or None if there is no such table.

        An object store is not asked about a table that is open. That would cost a request, and
        the table notices by itself when it is gone. A disk gets a quick check, for a better error.
        """
        location = self._mounts.get(name) or self._warehouse.location(name)
        if location in self._open and (
            is_object_store(location) or os.access(f"{location}/{PROPERTIES_FILE}", os.R_OK)
        ):
            return location
        return self._find_in_storage(name)

    def open(self, location: str) -> Table:
        """Return the table at a location that `locate` gave."""
        if table := self._open.get(location):
            return table
        table = Table.open(location, storage_options=self._options, runtime=self.runtime)
        return self._open.setdefault(location, table)

    def find_table(self, name: str) -> Table | None:
        """Open the table of this name, if storage has one now."""
        location = self._find_in_storage(name)
        return self.open(location) if location else None

    def open_tables(self) -> list[Table]:
        return list(self._open.copy().values())

    def preventing_drop(self, name: str) -> AbstractContextManager[None]:
        """Keep this server from creating, renaming or dropping the table during the block."""
        return self._table_lock(name).shared()

    def create(self, name: str, schema: pa.Schema, settings: TableSettings, author: Author) -> None:
        with self._table_lock(name).exclusive():
            if name in self._mounts or self.exists(name):
                raise _already_exists(name)
            with self._warehouse.reserving(folder_of(name)):
                location = self._warehouse.vacant_location(name)
                self._open[location] = create_table_at(
                    location, schema, settings, self.runtime, author, self._options
                )

    def drop(self, name: str, *, purge: bool) -> TrashEntry | None:
        """Drop or unmount a table. Returns its entry in the trash, if it went there."""
        with self._table_lock(name).exclusive():
            if name not in self._mounts:
                return self._drop_from_warehouse(name, purge=purge or is_temporary(name))
            if purge:
                raise InvalidRequestError(
                    f'"{name}" is mounted, so its files are not the server\'s to delete; '
                    'drop it without "purge" to unmount it'
                )
            self._close(self._mounts.pop(name))
            return None

    def swap(
        self,
        name: str,
        schema: pa.Schema,
        settings: TableSettings,
        author: Author,
        fill: Callable[[Table], WriteResult],
        read: Scan | None,
    ) -> WriteResult:
        """Create a table out of sight, `fill` it, and swap it with the one of this name."""

        def write(scratch: str) -> WriteResult:
            table = create_table_at(scratch, schema, settings, self.runtime, author, self._options)
            try:
                result = fill(table.on_behalf_of(author))
            finally:
                table.stop_maintenance()
                table.clear_caches()
            author.check_cancelled()
            # Only now, since rows that are refused must not end the old table's followers.
            leaving.enter_context(self._closing(location))
            return result

        with self._table_lock(name).exclusive(), ExitStack() as leaving:
            if name in self._mounts:
                raise InvalidRequestError(
                    f'"{name}" is mounted, so a table with other settings cannot take its place; '
                    "use INSERT OVERWRITE, or repeat the settings that SHOW CREATE TABLE gives"
                )
            location = self._find_in_warehouse(name)
            result = self._warehouse.swap(drop := self.trash.new_drop(name), write, read)
        if is_temporary(name):
            self.trash.delete(id_in(drop.target))
        return result

    def open_swapped_out(self, name: str) -> Table | None:
        """Open the table that had this name until a swap a moment ago, if it is in the trash."""
        move = self._warehouse.last_move(folder_of(name))
        if move and move.operation == "swap" and name not in self._mounts:
            age = self.runtime.clock() - datetime.fromisoformat(move.time)
            with suppress(NotFoundError):
                if age < _TIME_FOR_EARLIER_READS and table_of(id_in(move.source)) == name:
                    location = self._warehouse.folder_location(move.source)
                    return Table.open(location, storage_options=self._options, runtime=self.runtime)
        return None

    def rename(self, name: str, new_name: str, request_id: str | None) -> bool:
        """Give a table another name. Returns whether an earlier request had done that."""
        move = self._new_move("rename", folder_of(name), new_name, request_id)

        def rename() -> None:
            if name in self._mounts:
                raise InvalidRequestError(
                    f'"{name}" is mounted, so its name is set by the server\'s --table; '
                    "change that, or clone the table"
                )
            self._warehouse.settle(name)
            location = self._find_in_warehouse(name)
            self._check_vacant(new_name)  # a refusal must not end the table's followers
            with self._closing(location):
                self._warehouse.move(move)

        with self._table_lock(name).exclusive():
            return self._once(move, rename) is not None

    def restore(self, name: str, id: str | None, new_name: str, request_id: str | None) -> Restored:
        """Bring an entry of the trash back: that with the id, or else the last of the name."""

        def is_wanted(one: str) -> bool:
            return one == id if id else table_of(one) == name

        move = self._new_move("restore", "", new_name, request_id)
        chosen: list[str] = []

        def restore() -> None:
            self._warehouse.settle(name, in_trash=True)
            if not (entries := self.trash.entries(is_wanted)):
                wanted = f'entry "{id}"' if id else f'table "{name}"'
                raise NotFoundError(f"the trash has no {wanted}; list it for what it holds")
            chosen.append(entries[0].id)
            self._check_vacant(new_name, "; restore the dropped one under another name")
            source = entry_folder(entries[0].id)
            # A table that goes back keeps Hudi's name for it, unless a failed restore changed that.
            earlier = self._warehouse.last_move(source)
            keeps_name = name == new_name and not (earlier and earlier.source == source)
            table_name = None if keeps_name else move.table_name
            self._warehouse.move(replace(move, source=source, table_name=table_name))

        if done := self._once(move, restore, lambda source: is_wanted(id_in(source))):
            return Restored(new_name, id_in(done.source), duplicate=True)
        return Restored(new_name, chosen[0], duplicate=False)

    def clone(
        self,
        name: str,
        open_source: Callable[[], Table],
        new_name: str,
        as_of: str | None,
        request_id: str | None,
    ) -> Cloned:
        """Copy a table to a new name. It can be written, and even dropped, meanwhile."""
        move = replace(self._new_move("clone", folder_of(name), new_name, request_id), as_of=as_of)
        results: list[CloneResult] = []

        def clone() -> None:
            write = partial(open_source().clone, as_of=as_of, storage_options=self._options)
            self._check_vacant(new_name)
            results.append(self._warehouse.build(move, write))

        if self._once(move, clone):
            return Cloned(None, duplicate=True)
        return Cloned(results[0], duplicate=False)

    def empty_trash(self, wanted: Callable[[str], bool], id: str | None) -> list[TrashEntry]:
        """Delete the entries whose ids are wanted, and return them. A given `id` must exist."""
        deleting = [id_in(one.source) for one in self._warehouse.transfers() if one.move is None]
        unfinished = [one for one in deleting if table_of(one) and wanted(one)]
        for one in unfinished:
            self._warehouse.settle(str(table_of(one)), in_trash=True)
        self._warehouse.tidy()
        entries = self.trash.with_sizes(self.trash.entries(wanted))
        deleted = [entry for entry in entries if self.trash.delete(entry.id)]
        former = {self._warehouse.location(entry.table) for entry in deleted}
        for location in former & self._with_caches():  # another server may have dropped them
            self._trim_caches(location)
        if id and not (deleted or unfinished):
            raise NotFoundError(f'the trash has no entry "{id}"')
        return deleted

    def read_file(self) -> CatalogContents:
        """Return the views, and the schemas that were created."""
        return self._warehouse.catalog_file.read()

    def change_file(
        self, name: str, change: Callable[[CatalogContents], None], id: str | None
    ) -> bool:
        """Change those while no table can take this name. Returns whether the id is a repeat."""
        with self._warehouse.reserving(folder_of(name)):
            return self._warehouse.catalog_file.update(change, id)

    def is_moving(self, name: str) -> bool:
        """Whether a table is missing because a rename or a restore of it has not finished."""
        moves = (transfer.move for transfer in self._warehouse.transfers())
        return any(
            folder_of(name) in (move.source, move.target)
            for move in moves
            if move and move.operation in ("rename", "restore")
        )

    def keep_tidying_transactions(self) -> None:
        """Finish the transactions of servers that died, now and then every minute."""
        self.runtime.scheduler.schedule(self.keep_tidying_transactions, _TIDY_SECONDS)
        with log_failures("tidying up after transactions"):
            self.transactions.tidy()

    def keep_cleaning_iceberg_files(self) -> None:
        """Delete the derived files that Iceberg's readers are done with, now and then regularly."""
        scheduler, folder = self.runtime.scheduler, self.iceberg_dir
        scheduler.schedule(self.keep_cleaning_iceberg_files, ICEBERG_CLEAN_SECONDS)
        for table in self.open_tables():
            if scheduler.is_closed:
                return
            with log_failures("cleaning a table's Iceberg files"):
                table.clean_iceberg_files(fallback=folder, storage_options=self._options)
        if folder:
            with log_failures("cleaning the --iceberg-dir"):
                clean_iceberg_folder(folder, self._options, self.runtime)

    def keep_trimming_caches(self) -> None:
        """Drop what is cached of files and tables that are gone, now and then every minute.

        A table that has a disk cache sees to that itself once it is open.
        """
        disk_cache = self.runtime.disk_cache
        disk_cache.scheduler.schedule(self.keep_trimming_caches, TRIM_SECONDS)
        if self._remote_roots():
            disk_cache.start()
        for location in self._with_caches():
            if disk_cache.scheduler.is_closed:
                return
            if not (disk_cache.folder and is_object_store(location) and location in self._open):
                self._trim_caches(location)

    def _with_caches(self) -> set[str]:
        """Find the tables that are open, and those of ours that an earlier process has cached."""
        roots = {root: cache_location(root, self._options) for root in self._remote_roots()}
        return set(self._open.copy()) | {
            root + cached.removeprefix(prefix)
            for cached in (self.runtime.disk_cache.locations() if roots else ())
            for root, prefix in roots.items()
            if f"{cached}/".startswith(f"{prefix}/")
        }

    def _remote_roots(self) -> list[str]:
        roots = self._warehouse.folder_location(""), *self._mounts.copy().values()
        return list(filter(is_object_store, roots))

    def _trim_caches(self, location: str) -> None:
        with log_failures("trimming the disk cache"):
            try:
                self.open(location).trim_caches()
            except (NotFoundError, CorruptError, UnsupportedError):
                self._close(location)

    def _drop_from_warehouse(self, name: str, *, purge: bool) -> TrashEntry | None:
        folder = folder_of(name)
        unfinished = [one.move for one in self._warehouse.settle(name) if one.source == folder]
        drops = [move for move in unfinished if move is None or move.operation == "drop"]
        if drops and not self.exists(name):
            self._close(self._warehouse.location(name))
            entry = self.trash.entry_for(drops[-1]) if drops[-1] else None
            if entry and purge:
                self.trash.delete(entry.id)
            return None if purge else entry
        with self._closing(self._find_in_warehouse(name)):
            if purge:
                self._warehouse.delete(folder)
                return None
            self._warehouse.move(move := self.trash.new_drop(name))
            return self.trash.entry_for(move)

    def _new_move(
        self,
        operation: Literal["restore", "rename", "clone"],
        source: str,
        new_name: str,
        request_id: str | None,
    ) -> Move:
        return Move(
            operation=operation,
            source=source,
            target=folder_of(new_name),
            time=self.runtime.clock().isoformat(),
            table_name=last_part(new_name),
            request=request_id and hashlib.sha256(request_id.encode()).hexdigest()[:32],
        )

    def _once(
        self, move: Move, work: Callable[[], None], is_source: Callable[[str], bool] | None = None
    ) -> Move | None:
        """Run the work of a move, unless the request is a repeat. Then return the earlier move.

        A repeat has the same request id, or else finds the same move running or interrupted.
        """
        new_name = name_of(move.target)
        unfinished = [transfer.move for transfer in self._warehouse.settle(new_name)]

        def find_earlier() -> Move | None:
            done = self._warehouse.last_move(move.target)
            if done is None or new_name in self._mounts:
                return None
            is_same = (
                (done.operation, done.target, done.as_of)
                == (move.operation, move.target, move.as_of)
                and (is_source(done.source) if is_source else done.source == move.source)
                and (done in unfinished or (move.request and done.request == move.request))
            )
            return done if is_same and self.exists(new_name) else None

        if earlier := find_earlier():
            return earlier
        try:
            work()
        except (AlreadyExistsError, NotFoundError):
            if earlier := find_earlier():  # it was still running, on another server
                return earlier
            raise
        return None

    def _find_in_warehouse(self, name: str) -> str:
        if (location := self._warehouse.find(name)) is None:
            raise NoSuchTableError(name)
        return location

    def _check_vacant(self, name: str, advice: str = "") -> None:
        if name in self._mounts or self.exists(name):
            raise _already_exists(name, advice)
        self._close(self._warehouse.vacant_location(name))  # another server may have dropped it

    @contextmanager
    def _closing(self, location: str) -> Iterator[None]:
        """Stop the maintenance and the followers of a table that leaves during the block."""
        self._close(location)
        try:
            yield
        finally:
            self._close(location)  # a read may have opened it meanwhile

    def _close(self, location: str) -> None:
        if table := self._open.pop(location, None):
            table.stop_maintenance()
            table.clear_caches()
        elif is_object_store(location):
            clear_location(self.runtime.disk_cache, cache_location(location, self._options))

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
        location = _resolve_location(uri)
        if not Table.exists(location, storage_options=self._options):
            raise NotFoundError(f'cannot mount "{name}": there is no Hudi table in {uri}')
        return location


def _resolve_location(uri: str) -> str:
    return str(uri if is_object_store(uri) else local_folder(uri)).rstrip("/")


def _open_warehouse(settings: Settings, runtime: Runtime) -> Warehouse:
    kind = StoreWarehouse if is_object_store(settings.warehouse) else DiskWarehouse
    return kind(settings, runtime)


def _already_exists(name: str, advice: str = "") -> AlreadyExistsError:
    return AlreadyExistsError(f'there is a table "{name}" already{advice}')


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
