"""What a user may see of the catalog: schemas, tables and views, with their columns and keys.

SHOW, `information_schema` and Flight SQL's metadata commands all draw on it, and so they agree.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from hudi_flight_engine import ColumnAttributes, Description
from hudi_flight_engine.errors import BusyError, ConflictError, HudiError, StorageError
from hudi_flight_server.core.auth import UnauthenticatedError
from hudi_flight_server.core.catalog_file import View
from hudi_flight_server.core.connections import TEMPORARY_SCHEMA
from hudi_flight_server.core.limits import CancellationToken
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.warehouse import DEFAULT_SCHEMA, is_table_name, is_temporary, last_part
from hudi_flight_server.sql.tables import split_table_name

_DIGITS: dict[pa.DataType, int] = {
    pa.int8(): 3,
    pa.int16(): 5,
    pa.int32(): 10,
    pa.int64(): 19,
    pa.float32(): 7,
    pa.float64(): 15,
}


@dataclass(frozen=True)
class CatalogEntry:
    """A table or a view, as far as it is known without opening it."""

    name: str
    schema: str
    table: str
    view: View | None = None

    @property
    def is_temporary(self) -> bool:
        return is_temporary(self.name)

    @property
    def shown_name(self) -> str:
        return f"{self.schema}.{self.table}" if self.is_temporary else self.name

    @property
    def type(self) -> str:
        """As JDBC calls it."""
        return "VIEW" if self.view else "LOCAL TEMPORARY" if self.is_temporary else "TABLE"

    @property
    def key_name(self) -> str:
        """What its primary key is called, if it has one."""
        return f"{self.table}_pkey"


@dataclass(frozen=True)
class Column:
    """A column of a table or a view."""

    name: str
    type: pa.DataType
    attributes: ColumnAttributes

    @property
    def precision(self) -> int | None:
        """How many decimal digits a number has."""
        return self.type.precision if pa.types.is_decimal(self.type) else _DIGITS.get(self.type)

    @property
    def scale(self) -> int | None:
        """How many digits an exact number has after the point."""
        if pa.types.is_decimal(self.type):
            return int(self.type.scale)
        return 0 if pa.types.is_integer(self.type) else None


@dataclass(frozen=True)
class EntryDetails:
    """What is learnt by opening a table, or by planning a view's query."""

    columns: Sequence[Column] = ()
    primary_key: Sequence[str] = ()
    comment: str | None = None
    error: str | None = None
    """Why the user cannot read it. It then has no columns."""


class CatalogListing:
    """Lists and describes what a session's user may read. Only describing opens a table."""

    def __init__(
        self,
        session: Session,
        cancellation: CancellationToken,
        find_view_schema: Callable[[View], pa.Schema],
    ) -> None:
        self._session = session
        self._cancellation = cancellation
        self._find_view_schema = find_view_schema
        self._lock = threading.Lock()

    @contextmanager
    def during_query(self) -> Iterator[None]:
        """Let one of a query's threads at a time use the listing, within the query's memory."""
        with self._lock, self._session.runtime.memory.under_reservation():
            yield

    def schemas(self) -> list[str]:
        temporary = [TEMPORARY_SCHEMA] if self._session.connection.scope.temporary_tables else []
        return sorted({*self._session.schemas.names(), *temporary})

    def views(self) -> list[CatalogEntry]:
        views = self._session.views.readable()
        return [CatalogEntry(name, *split_table_name(name), views[name]) for name in sorted(views)]

    def entries(self) -> list[CatalogEntry]:
        """List the tables and the views, in the order of their schemas and names."""
        entries = {view.name: view for view in self.views()}
        for name in self._session.table_names():  # as in a query, a table hides a view of its name
            entries[name] = CatalogEntry(name, *split_table_name(name))
        for name in self._session.connection.scope.temporary_tables:
            entry = CatalogEntry(name, TEMPORARY_SCHEMA, last_part(name))
            entries[entry.shown_name] = entry
        return sorted(entries.values(), key=lambda entry: (entry.schema, entry.table))

    def find_tables(self, schema: str | None, table: str) -> list[CatalogEntry]:
        """Find the tables of a name, in one schema or in any. Case counts only if it must."""
        name = table if schema == DEFAULT_SCHEMA else f"{schema}.{table}"
        if schema and is_table_name(name) and self._session.table_exists(name):
            return [CatalogEntry(name, *split_table_name(name))]
        similar = [
            entry
            for entry in self.entries()
            if entry.table.lower() == table.lower()
            and (schema or entry.schema).lower() == entry.schema.lower()
            and not entry.view
        ]
        return [entry for entry in similar if entry.table == table] or similar

    def describe(self, entry: CatalogEntry) -> EntryDetails:
        """Describe an entry. One that is damaged gets an `error`, so that it hides no other."""
        self._cancellation.check()
        try:
            if entry.view:
                return _describe_view(entry.view, self._find_view_schema(entry.view))
            return _describe_table(self._session.table(entry.name).describe())
        except (BusyError, ConflictError, StorageError, UnauthenticatedError):
            raise  # these say nothing about the entry
        except HudiError as error:
            self._cancellation.check()
            _, message = self._session.context.explain(error)
            return EntryDetails(comment=entry.view.comment if entry.view else None, error=message)


def _describe_table(table: Description) -> EntryDetails:
    columns = [
        Column(one.name, one.type, table.column_attributes[one.name]) for one in table.schema
    ]
    # A key is unique only within its partition, unless keys are global.
    scope = table.partition_by if table.key and not table.global_keys else ()
    return EntryDetails(columns, list(dict.fromkeys([*table.key, *scope])), table.comment)


def _describe_view(view: View, schema: pa.Schema) -> EntryDetails:
    columns = [
        Column(one.name, one.type, ColumnAttributes(comment=view.column_comments.get(one.name)))
        for one in schema
    ]
    return EntryDetails(columns, comment=view.comment)
