"""How a statement reaches tables: their names in SQL, and the snapshots and views that it reads.

A statement sees one snapshot of each table, however often it asks. Everything goes through the
request's `Session`, which checks the user's role.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import methodcaller

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import Scan, Table
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import ScanSplit
from hudi_flight_server.core.auth import DeniedError, Role
from hudi_flight_server.core.catalog_file import View
from hudi_flight_server.core.read import read_despite_swap
from hudi_flight_server.core.schemas import schema_of
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.views import IsViewError
from hudi_flight_server.core.warehouse import DEFAULT_SCHEMA, check_table_name

CATALOG = "hudi"


class StatementTables:
    """The tables of one statement.

    `planned` is given for the query of a ticket, which must read just what it was planned on.
    """

    def __init__(self, session: Session, planned: QuerySnapshots | None = None) -> None:
        self.session = session
        self.chosen = planned or QuerySnapshots()
        """What the statement has read so far, in the form that a ticket holds."""
        self.view_path: list[str] = []
        """The views that are being expanded, the outermost first."""
        self._is_planned = bool(self.chosen.splits or self.chosen.arguments or self.chosen.views)
        self._views: dict[str, View] = {}
        """All views, as they were when the statement met its first."""
        self._snapshots: dict[TableRead, TableSnapshot] = {}
        self._snapshot_set = session.new_snapshot_set()
        self._names: dict[str, str] = {}
        self._just_found: dict[str, Table] = {}

    def find(self, name: str) -> str:
        """Return a table's name in the catalog. Case is ignored unless it tells two apart."""
        if name not in self._names:
            self._names[name] = self._look_up(name)
        return self._names[name]

    def find_view(self, name: str) -> View | None:
        """Return the view of this name, or None for a table. A ticket has its own copy."""
        if not (self._is_planned or name in self.chosen.views):
            view = self._views.get(name) or self._look_up_view(name)
            self.chosen.views.update({name: view} if view else {})
        if view := self.chosen.views.get(name):
            self.session.require(Role.READ, view.name)
        return view

    def qualify(self, text: str) -> str:
        """Return the name that a string stands for, as in `hudi_changes('trips')`."""
        return join_table_name(self.session.connection.scope.qualify(text.split(".")))

    def open(self, name: str) -> Table:
        return self.session.table(self.find(name))

    def snapshot(self, read: TableRead) -> TableSnapshot:
        """Return the rows of a read, which are the same whenever this statement asks."""
        if read not in self._snapshots:
            self.add_snapshot(read, self._open_scan(read))
        return self._snapshots[read]

    def add_snapshot(self, read: TableRead, scan: Scan) -> None:
        """Raises `SnapshotsDisagreeError` if the statement would see a part of a transaction."""
        if scan.plan.request.split is None:  # or else its snapshot was chosen before
            self._snapshot_set.add(read.table, scan)
        self._snapshots[read] = TableSnapshot(read, scan)
        self.chosen.splits[read] = scan.plan.request.split or scan.plan.whole_split()

    def has_read(self, name: str) -> bool:
        return any(read.table == name for read in self._snapshots)

    def _open_scan(self, read: TableRead) -> Scan:
        table = self._just_found.pop(read.table, None) or self.open(read.table)
        split = self.chosen.splits.get(read)
        if split is None and self._is_planned:  # each endpoint would give all of the rows
            raise HistoryExpiredError(f'this ticket was not planned for "{read.table}"')
        # All reads of a table that have no end of their own end at the same snapshot.
        latest = TableRead(read.table)
        if split is None and read != latest and read.as_of is None and read.end is None:
            self.snapshot(latest)
            split = self.chosen.splits[latest]
        plan: Callable[[Table], Scan] = methodcaller(
            "scan",
            query=read.query,
            as_of=read.as_of,
            start=read.start,
            end=read.end,
            meta_fields=True,
            part=split,
        )
        return read_despite_swap(self.session, read.table, plan, table, is_pinned=bool(split))

    def _look_up(self, name: str) -> str:
        try:
            self._just_found[name] = self.session.table(name)  # spares the scan a second look
            return name
        except IsViewError:
            if self._is_planned:
                raise _gone_from_ticket(name) from None
            raise
        except (NotFoundError, DeniedError) as error:
            wanted = name.lower(), f"{DEFAULT_SCHEMA}.{name.lower()}"
            similar = [other for other in self.session.table_names() if other.lower() in wanted]
            if len(similar) == 1:
                return similar[0]
            if self._is_planned and isinstance(error, NotFoundError):
                raise _gone_from_ticket(name) from None
            views = [other for other in self.session.views.readable() if other.lower() in wanted]
            if len(views) == 1:
                raise IsViewError(views[0]) from None
            raise

    def _look_up_view(self, name: str) -> View | None:
        try:
            self.find(name)
        except IsViewError as error:
            if error.name not in self._views:
                self._views = self.session.views.readable()
            if error.name not in self._views:  # it was dropped just now
                raise self.session.views.not_found(name) from None
            return self._views[error.name]
        return None


def _gone_from_ticket(name: str) -> HistoryExpiredError:
    return HistoryExpiredError(f'the table "{name}" of this ticket is gone')


@dataclass(frozen=True)
class TableRead:
    """Which rows of a table a reference asks for, in the terms of `Table.scan`."""

    table: str
    query: str = "snapshot"
    as_of: str | None = None
    start: str | None = None
    end: str | None = None


@dataclass(frozen=True)
class TableSnapshot:
    """The rows of a read, which later commits do not change."""

    read: TableRead
    scan: Scan
    """Of all the rows, with the meta columns. DuckDB's own scans come from its `rescan`."""

    @property
    def schema(self) -> pa.Schema:
        return self.scan.schema.remove_metadata()


@dataclass(frozen=True)
class QuerySnapshots:
    """All that any server needs to run a query on the rows that it was planned on."""

    splits: dict[TableRead, ScanSplit] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    """The values of the expressions, such as `now()`, that chose those reads, by their SQL."""
    views: dict[str, View] = field(default_factory=dict)
    """The views that the query reads, by the names that it calls them."""


def to_table_name(table: exp.Table) -> str:
    """Return the name that a reference would have in the catalog, whether or not it is there."""
    if not all(isinstance(part, exp.Identifier) for part in table.parts):
        raise InvalidRequestError("expected the name of a table")
    return join_table_name([part.name for part in table.parts])


def join_table_name(parts: Sequence[str]) -> str:
    """Join `[catalog.][schema.]table` into one name, without the catalog and the default schema."""
    if len(parts) > 2 and parts[0].lower() == CATALOG:
        parts = parts[1:]
    if len(parts) == 2 and parts[0].lower() == DEFAULT_SCHEMA:
        parts = parts[1:]
    name = ".".join(parts)
    check_table_name(name)
    return name


def split_table_name(name: str) -> tuple[str, str]:
    """Split a name into its schema and its table, as SQL tools see them."""
    return schema_of(name), name.rpartition(".")[2]
