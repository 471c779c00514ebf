"""A request's context, and the session through which its user reaches tables.

Operations get a `Session` and never the `Catalog` behind it. The session checks the user's role
whenever it opens, lists, creates or moves a table, so a new operation cannot leave the check out.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, Protocol

import pyarrow as pa

from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol.ipc import split_batch
from hudi_flight.protocol.requests import TableSettings
from hudi_flight_engine import Scan, Table, WriteResult
from hudi_flight_engine.errors import (
    CorruptError,
    HudiError,
    InvalidRequestError,
    NotFoundError,
    did_you_mean,
    to_resource_error,
)
from hudi_flight_engine.spi import Author, SnapshotSet, WarehouseTransaction
from hudi_flight_server.core.auth import Principal, Role
from hudi_flight_server.core.catalog import Catalog, Cloned, NoSuchTableError, Restored
from hudi_flight_server.core.connections import TEMPORARY_SCHEMA, Client, Connection
from hudi_flight_server.core.limits import CancelledError, Watchdog
from hudi_flight_server.core.schemas import Schemas
from hudi_flight_server.core.trash import TrashEntry, table_of
from hudi_flight_server.core.views import IsViewError, Views
from hudi_flight_server.core.warehouse import TEMPORARY_SCHEMA_NAME, check_table_name, is_temporary

TRAFFIC_COUNTERS = ("rows_sent", "bytes_sent", "rows_received", "bytes_received")
_MAX_ERROR_BYTES = 1400
"""gRPC carries a message twice, once percent-encoded, and clients refuse 8 KiB of trailers."""

_request_ids = random.Random()  # its own generator, since a program may seed the global one
_log = logging.getLogger(__name__)


class RequestContext:
    """What logs and metrics know about one request. It exists even if the request is refused."""

    part_bytes: int | None = None
    """About the stored size of each part of a read, if the transport gains nothing from many."""
    client = Client()
    """What the request says about its connection. A transport sets it from the headers."""

    def __init__(self, kind: str = "other") -> None:
        self.id = f"{_request_ids.getrandbits(64):016x}"
        self.started = time.monotonic()
        self.kind = kind
        """`read`, `sql`, an action's name and so on. It is a metric's label: no client's text."""
        self.user: str | None = None
        self.tables: list[str] = []
        """The valid table names that the request asked for, whether or not it got the tables."""
        self.code = "ok"
        """The outcome: `ok`, `cancelled`, or the code of the error."""
        self.error: str | None = None
        """The message of the error, as the client may see it."""
        self.traffic = dict.fromkeys(TRAFFIC_COUNTERS, 0)

    def is_cancelled(self) -> bool:
        """Whether the client has left. A transport that can tell overrides this."""
        return False

    def split_batch(self, batch: pa.RecordBatch, max_rows: int | None) -> Iterator[pa.RecordBatch]:
        """Yield a batch in the non-empty pieces that the request's transport can send."""
        return split_batch(batch, max_rows)

    def count(self, direction: Literal["sent", "received"], batch: pa.RecordBatch) -> None:
        """Add a batch to the request's traffic."""
        self.traffic[f"rows_{direction}"] += batch.num_rows
        self.traffic[f"bytes_{direction}"] += pa.ipc.get_record_batch_size(batch)

    def record_failure(self, error: Exception) -> None:
        """Make an error the request's outcome."""
        self.code, self.error = self.explain(error)

    def explain(self, error: Exception) -> tuple[str, str]:
        """Return the error's code, and a message that is safe to show to the client."""
        known = (
            error if isinstance(error, HudiError | HudiFlightError) else to_resource_error(error)
        )
        if known:
            message = TEMPORARY_SCHEMA_NAME.sub(TEMPORARY_SCHEMA, str(known))
            return known.code, f"[{known.code}] {_shorten(message)}"
        # The text of an unexpected error may hold paths or data, so only the log gets it.
        _log.error("internal error %s", self.id, exc_info=error)
        return "internal", f"[internal] the server failed; its log has the details under {self.id}"


class RequestObserver(Protocol):
    """Is told of every request, on the request's own thread. Logs and metrics are observers."""

    def began(self, context: RequestContext) -> None:
        """Called once the user is known. Raising a coded error refuses the request."""

    def ended(self, context: RequestContext) -> None:
        """Called once for every request, also for one that was refused before `began`."""


class Session:
    """One user's access to the server's tables, for the length of one request.

    Roles are checked against the token file as it is at that moment, so a request that runs for
    long loses its access when the token is revoked.
    """

    def __init__(
        self,
        context: RequestContext,
        principal: Principal,
        catalog: Catalog,
        watchdog: Watchdog,
        stopping: threading.Event,
    ) -> None:
        """Use `SessionManager`, which authenticates the user and applies the limits."""
        self.context = context
        self.settings = catalog.settings
        self.runtime = catalog.runtime
        self.iceberg_dir = catalog.iceberg_dir
        self.watchdog = watchdog
        self.connection = Connection(catalog.connections, principal.name, context.client)
        self._principal = principal
        self._catalog = catalog
        self._stopping = stopping
        self._opened_names: set[str] = set()
        self._transaction: WarehouseTransaction | None = None

    def is_cancelled(self) -> bool:
        """Whether the client has left."""
        return self.context.is_cancelled()

    def is_server_stopping(self) -> bool:
        """Whether an operation that has no end of its own should end now."""
        return self._stopping.is_set()

    def has_role(self, role: Role, name: str) -> bool:
        return self._principal.has_role(role, name)

    def require(self, role: Role, name: str, purpose: str = "") -> None:
        """Raise unless the user has the role on the table. `purpose` ends the error's message.

        The methods below check for themselves. Call this to refuse early, or to ask for more.
        """
        check_table_name(name)
        if is_temporary(name) and not self.connection.allows_temporary_tables:
            raise InvalidRequestError(f'"{name}" is a temporary table, which only SQL can use')
        if name not in self.context.tables:
            self.context.tables.append(name)
        self._principal.require(role, name, purpose)

    @property
    def views(self) -> Views:
        return Views(self._catalog, self._principal, self.require)

    @property
    def schemas(self) -> Schemas:
        return Schemas(self._catalog, self._principal, self.require)

    def table_names(self) -> list[str]:
        """List the tables that the user may read."""
        return sorted(name for name in self._catalog.names() if self.has_role(Role.READ, name))

    def table_exists(self, name: str) -> bool:
        """Whether there is such a table. It is False for one that the user may not read."""
        check_table_name(name)
        return self.has_role(Role.READ, name) and self._catalog.exists(name)

    def is_mounted(self, name: str) -> bool:
        return self._catalog.is_mounted(name)

    def is_served(self, table: Table) -> bool:
        """False once this server has moved or unmounted the table. No storage is asked."""
        return any(table.writers is one.writers for one in self._catalog.open_tables())

    def table(self, name: str) -> Table:
        """Open a table for reading. In a transaction, it is the table as that sees it."""
        self.require(Role.READ, name)
        location = self._catalog.locate(name)
        if location is None:
            raise self._no_such_table(name)
        self._opened_names.add(name)
        table = self._catalog.open(location)
        return self._transaction.table(name, table) if self._transaction else table

    @contextmanager
    def writing(self, name: str, check: Callable[[], None] | None = None) -> Iterator[Table]:
        """Open a table for writing as this user. This server does not drop it during the block.

        A write that waits in the table's queue gives up if the client leaves or `check` raises.
        """
        self.require(Role.WRITE, name)
        author = _SessionAuthor(self._principal, self.context, name, check)
        with self._catalog.preventing_drop(name):
            yield self.table(name).on_behalf_of(author)

    def create_table(self, name: str, schema: pa.Schema, settings: TableSettings) -> None:
        self.require(Role.ADMIN, name, " to create it")
        author = _SessionAuthor(self._principal, self.context, name)
        exists = self._transaction and self._catalog.exists(name)  # which has its own error
        with nullcontext() if exists else self.redefining(name):
            self._catalog.create(name, schema, settings, author)

    def drop_table(self, name: str, *, purge: bool) -> TrashEntry | None:
        """Move a table to the trash, or delete it with `purge`. A mounted one is unmounted.

        Returns its entry in the trash, if it has one.
        """
        self.require(Role.ADMIN, name)
        try:
            with self.redefining(name, drops=True):
                return self._catalog.drop(name, purge=purge)
        except NoSuchTableError:
            raise self._no_such_table(name) from None

    def swap_table(
        self,
        name: str,
        schema: pa.Schema,
        settings: TableSettings,
        fill: Callable[[Table], WriteResult],
        *,
        read: Scan | None = None,
        check: Callable[[], None] | None = None,
    ) -> WriteResult:
        """Put a new table, with the rows that `fill` writes, in the place of one that is dropped.

        It is refused if the old one was written to since the `read`.
        """
        self.require(Role.ADMIN, name, " to replace it")
        author = _SessionAuthor(self._principal, self.context, name, check)
        with self.redefining(name):
            return self._catalog.swap(name, schema, settings, author, fill, read)

    def swapped_out_table(self, name: str) -> Table | None:
        """Open the table that a swap has just dropped, for a read that was planned on it."""
        self.require(Role.READ, name)
        return self._catalog.open_swapped_out(name)

    def rename_table(self, name: str, new_name: str, *, request_id: str | None = None) -> bool:
        """Give a table another name. Returns whether the request is a repeat.

        Roles go by name, so this is a drop and a create, and needs the roles of both.
        """
        self.require(Role.ADMIN, name)
        self.require(Role.ADMIN, new_name, " to create it")
        try:
            with self.redefining(name, new_name):
                return self._catalog.rename(name, new_name, request_id)
        except NoSuchTableError:
            raise self._no_such_table(name) from None

    def clone_table(
        self, name: str, new_name: str, *, as_of: str | None = None, request_id: str | None = None
    ) -> Cloned:
        """Copy a table, as it is or as it was, to a new name."""
        self.require(Role.READ, name)
        self.require(Role.ADMIN, new_name, " to create it")
        with self.redefining(new_name):
            return self._catalog.clone(
                name, lambda: self.table_to_clone(name), new_name, as_of, request_id
            )

    def table_to_clone(self, name: str) -> Table:
        """Open a table whose clones are made as this user, and given up if the client leaves."""
        return self.table(name).on_behalf_of(_SessionAuthor(self._principal, self.context, name))

    # Transactions. Each belongs to the user who first uses it.

    @property
    def transaction_id(self) -> str | None:
        return self._transaction.id if self._transaction else None

    def begin_transaction(self) -> str:
        """Return the id of a new transaction, which any server of the warehouse takes."""
        return self._catalog.transactions.begin()

    def join_transaction(self, id: str) -> None:
        """Make the rest of the request part of a transaction."""
        if id != self.transaction_id:
            self._transaction = self._catalog.transactions.join(id, self._principal.name)

    def commit_transaction(self, id: str) -> None:
        """Commit a transaction, and leave it. The user must still have the role for its writes."""
        self._transaction = None
        self._catalog.transactions.join(id, self._principal.name).commit(self.writing)

    def rollback_transaction(self, id: str) -> None:
        self._transaction = None
        self._catalog.transactions.join(id, self._principal.name).roll_back()

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        """Make the reads and writes of a block no part of the transaction, if there is one."""
        transaction, self._transaction = self._transaction, None
        try:
            yield
        finally:
            self._transaction = transaction

    def redefining(self, *names: str, drops: bool = False) -> AbstractContextManager[None]:
        """Run a block that creates, alters, renames or `drops` tables. That takes effect at once.

        A transaction then reads them anew. Only a drop may follow its own writes to them.
        """
        transaction = self._transaction
        return transaction.redefining(*names, drops=drops) if transaction else nullcontext()

    def new_snapshot_set(self) -> SnapshotSet:
        """Return what keeps one query from seeing a part of a commit over several tables."""
        return SnapshotSet(self._catalog.find_table, {})

    # The trash. An entry is for those who could have dropped it: the admins of its name.

    def list_trash(self, name: str | None = None) -> list[TrashEntry]:
        """List the dropped tables of a name, or of all names, newest first."""
        trash = self._catalog.trash
        return trash.with_sizes(trash.entries(self._select_entries(name, None)))

    def restore_table(
        self,
        name: str | None = None,
        *,
        id: str | None = None,
        new_name: str | None = None,
        request_id: str | None = None,
    ) -> Restored:
        """Bring back the entry with this id, or else the last dropped table of this name."""
        if (name := self._name_in_trash(name, id)) is None:
            raise InvalidRequestError("give the name or the id of the table to restore")
        new_name = name if new_name is None else new_name
        self.require(Role.ADMIN, new_name, " to create it")
        with self.redefining(new_name):
            return self._catalog.restore(name, id, new_name, request_id)

    def empty_trash(self, name: str | None = None, *, id: str | None = None) -> list[TrashEntry]:
        """Delete one entry for good, or those of a name, or all. Returns the deleted ones."""
        return self._catalog.empty_trash(self._select_entries(name, id), id)

    def _select_entries(self, name: str | None, id: str | None) -> Callable[[str], bool]:
        name = self._name_in_trash(name, id)

        def is_selected(one: str) -> bool:
            table = str(table_of(one))
            return id in (None, one) and name in (None, table) and self.has_role(Role.ADMIN, table)

        return is_selected

    def _name_in_trash(self, name: str | None, id: str | None) -> str | None:
        """Return the name that a request about the trash means, if the user has the role on it."""
        if id is not None:
            if (table := table_of(id)) is None:
                raise NotFoundError(f"the trash has no entry {id!r}; list the trash for the ids")
            if name not in (None, table):
                raise InvalidRequestError(f'the entry "{id}" is not one of the table "{name}"')
            name = table
        if name is not None:
            self.require(Role.ADMIN, name)
        return name

    @contextmanager
    def detecting_drops(self) -> Iterator[None]:
        """Report files that vanished with a dropped table as `not_found`, and not as damage."""
        try:
            yield
        except (CorruptError, NotFoundError, FileNotFoundError):
            for name in self._opened_names:
                if not self._catalog.exists(name):
                    raise NotFoundError(f'the table "{name}" was dropped or renamed') from None
            raise

    def _no_such_table(self, name: str) -> HudiError:
        if name in (views := self.views.readable()):
            return IsViewError(name)
        if self._catalog.is_moving(name):
            return NotFoundError(
                f'no table "{name}": it is being renamed or restored; '
                "if that was interrupted, repeat it"
            )
        others = (other for other in (*self.table_names(), *views) if other != name)
        return NotFoundError(f'no table "{name}"{did_you_mean(name, others)}')


class _SessionAuthor(Author):
    """A session's user, as the engine sees the author of writes to one table."""

    def __init__(
        self,
        principal: Principal,
        context: RequestContext,
        table: str,
        check: Callable[[], None] | None = None,
    ) -> None:
        self.name = principal.name
        self._principal = principal
        self._context = context
        self._table = table
        self._check = check

    def check_may_alter(self) -> None:
        self._principal.require(Role.ADMIN, self._table, " to change its schema")

    def check_cancelled(self) -> None:
        if self._check:
            self._check()
        if self._context.is_cancelled():
            raise CancelledError("the request was cancelled; nothing was written")


def _shorten(message: str) -> str:
    """Cut out the middle, since the cause tends to come first and the advice last."""
    raw = message.replace("\0", "\\0").encode(errors="replace")
    if len(raw) > _MAX_ERROR_BYTES:
        half = _MAX_ERROR_BYTES // 2
        raw = raw[:half] + b" ... " + raw[-half:]
    return raw.decode(errors="ignore")
