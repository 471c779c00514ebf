"""Sessions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import Lock
from typing import Self
from weakref import WeakValueDictionary

import pyarrow as pa

from hudi_flight.protocol.requests import TableSettings
from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import (
    AlreadyExistsError,
    InvalidRequestError,
    NotFoundError,
    did_you_mean,
)
from hudi_flight_engine.services.drop import locked_for_drop
from hudi_flight_engine.storage.locations import open_storage
from hudi_flight_engine.write.request import Author
from hudi_flight_server.core.auth import ANONYMOUS, Caller, Role
from hudi_flight_server.core.catalog import ReadWriteLock, new_table
from hudi_flight_server.core.warehouse import (
    DiskWarehouse,
    StoreWarehouse,
    Warehouse,
    check_table_name,
    is_object_store,
    local_folder,
)
from hudi_flight_server.settings import Settings


class Session:
    """Storage decides which tables exist. Open tables are kept only for their warm state.

    This is where access is checked: a call gets a view, which yields only what its user may have.
    """

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self.settings = settings
        self.runtime = runtime
        self.caller = ANONYMOUS
        self.is_cancelled: Callable[[], bool] = lambda: False
        """Whether the client of this view's call has left."""
        self._asked: list[str] | None = None
        self._used: set[str] = set()
        self._options = settings.storage_options
        self._mounts = {name: self._mount(name, place) for name, place in settings.tables.items()}
        self._warehouse = self._warehouse_at(settings.warehouse)
        self._open: dict[str, Table] = {}
        self._gates: WeakValueDictionary[str, ReadWriteLock] = WeakValueDictionary()
        self._gates_lock = Lock()
        self._layout_lock = Lock()  # `a` and `a.b` must not both find their folders vacant

    def seen_by(self, caller: Caller, asked: list[str], is_cancelled: Callable[[], bool]) -> Self:
        """The same tables, for one call. The names that it asks for are added to `asked`."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))  # several times quicker than `copy`
        view.caller, view._asked, view.is_cancelled = caller, asked, is_cancelled
        view._used = set()
        return view

    def require(self, role: Role, name: str, purpose: str = "") -> None:
        """Each method asks for what it needs itself. Call this to refuse early, or to ask more."""
        check_table_name(name)
        if self._asked is not None and name not in self._asked:
            self._asked.append(name)
        self.caller.require(role, name, purpose)

    def names(self) -> list[str]:
        names = {*self._mounts, *self._warehouse.names()}
        return sorted(name for name in names if self.caller.has(Role.READ, name))

    def exists(self, name: str) -> bool:
        """False for a table that the user may not see."""
        check_table_name(name)
        return self.caller.has(Role.READ, name) and self._find(name) is not None

    def is_mounted(self, name: str) -> bool:
        return name in self._mounts

    def table(self, name: str) -> Table:
        """The table, for reading."""
        self.require(Role.READ, name)
        folder = self._open_in_store(name) or self._folder(name)
        self._used.add(name)
        if table := self._open.get(folder):
            return table
        table = Table.open(folder, storage_options=self._options, runtime=self.runtime)
        return self._open.setdefault(folder, table)

    def open_tables(self) -> list[Table]:
        """For metrics, so whoever the caller is."""
        return list(self._open.copy().values())

    def holds(self, table: Table) -> bool:
        """False once this server has dropped or unmounted the table. It asks no storage."""
        return table in self._open.copy().values()

    @contextmanager
    def changing(self, name: str, check: Callable[[], None] | None = None) -> Iterator[Table]:
        """The table, for this user's writes. It is not dropped meanwhile.

        A write that waits for its turn gives up if the client leaves, or if `check` raises.
        """
        self.require(Role.WRITE, name)
        with self._gate(name).shared():
            yield self.table(name).on_behalf_of(_SessionAuthor(self, name, check))

    def create(self, name: str, schema: pa.Schema, settings: TableSettings) -> None:
        self.require(Role.ADMIN, name, " to create it")
        with self._gate(name).alone(), self._layout_lock:
            if name in self._mounts or self.exists(name):
                raise AlreadyExistsError(f'there is a table "{name}" already')
            try:
                folder = self._warehouse.vacant_folder(name)
            except InvalidRequestError:
                if self.exists(name):  # another server was quicker, and has written to it
                    raise AlreadyExistsError(f'there is a table "{name}" already') from None
                raise
            author = _SessionAuthor(self, name)
            table = new_table(folder, schema, settings, self.runtime, self._options, author)
            self._open[folder] = table

    def drop(self, name: str, *, purge: bool) -> None:
        self.require(Role.ADMIN, name)
        with self._gate(name).alone():
            if name not in self._mounts:
                self._remove(name, purge=purge)
            elif purge:
                raise InvalidRequestError(
                    f'"{name}" is mounted, so its files are not the server\'s to delete; '
                    'drop it without "purge" to unmount it'
                )
            else:
                self._forget(self._mounts.pop(name))

    def check_not_dropped(self) -> None:
        """Files that vanish with a table that this view gave out are no sign of damage."""
        for name in self._used:
            if not self._find(name):
                raise NotFoundError(f'the table "{name}" was dropped') from None

    def _remove(self, name: str, *, purge: bool) -> None:
        has_ended = self._warehouse.is_half_removed(name) and not self._find(name)
        folder = self._warehouse.location(name) if has_ended else self._folder(name)
        storage = open_storage(folder, self._options, single_writer=self.runtime.single_writer)
        self._forget(folder)
        with (
            nullcontext() if has_ended else locked_for_drop(storage, self.runtime),
            self._layout_lock,
        ):
            trash = self._warehouse.end(name, purge=purge)
        self._forget(folder)  # a read may have opened it meanwhile
        self._warehouse.clear(name, trash, purge=purge)

    def _forget(self, folder: str) -> None:
        if table := self._open.pop(folder, None):
            table.stop_maintenance()

    def _open_in_store(self, name: str) -> str | None:
        """Looking would cost a request, and an open table notices by itself that it is gone."""
        folder = self._mounts.get(name)
        if folder is None and is_object_store(self.settings.warehouse):
            folder = self._warehouse.location(name)
        return folder if is_object_store(folder) and folder in self._open else None

    def _find(self, name: str) -> str | None:
        if folder := self._mounts.get(name):
            return folder if Table.exists(folder, storage_options=self._options) else None
        return self._warehouse.find(name)

    def _folder(self, name: str) -> str:
        if folder := self._find(name):
            return folder
        others = (other for other in self.names() if other != name)
        raise NotFoundError(f'no table "{name}"{did_you_mean(name, others)}')

    def _gate(self, name: str) -> ReadWriteLock:
        with self._gates_lock:
            return self._gates.setdefault(name, ReadWriteLock())

    def _mount(self, name: str, location: str) -> str:
        check_table_name(name)
        folder = str(location if is_object_store(location) else local_folder(location)).rstrip("/")
        if not Table.exists(folder, storage_options=self._options):
            raise NotFoundError(f'cannot mount "{name}": there is no Hudi table in {location}')
        return folder

    def _warehouse_at(self, location: str) -> Warehouse:
        if not is_object_store(location):
            return DiskWarehouse(location)
        single_writer = self.runtime.single_writer
        return StoreWarehouse(location, self._options, single_writer=single_writer)


class _SessionAuthor(Author):
    """A session's user, as the author of writes to one table."""

    def __init__(
        self, session: Session, table: str, check: Callable[[], None] | None = None
    ) -> None:
        self.name = session.caller.name
        self._session = session
        self._table = table
        self._check = check

    def check_may_alter(self) -> None:
        self._session.caller.require(Role.ADMIN, self._table, " to change its schema")

    def check_cancelled(self) -> None:
        if self._check:
            self._check()
        if self._session.is_cancelled():
            raise CancelledError("the write was cancelled while it waited; nothing was written")


class CancelledError(InvalidRequestError):
    """The client cancelled the statement, or left.

    It does not travel as gRPC's CANCELLED, which pyarrow turns into a KeyboardInterrupt.
    """
