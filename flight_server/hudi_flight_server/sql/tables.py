"""The one door from SQL to the catalog, and the snapshots that a statement has pinned."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.requests import PutRequest, TableSettings
from hudi_flight_engine import Scan, Table, WriteResult
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError, NotFoundError
from hudi_flight_engine.spi import CHANGE_COLUMN, RowData
from hudi_flight_server.core import actions
from hudi_flight_server.core.auth import DeniedError
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.warehouse import check_table_name
from hudi_flight_server.core.write import create_with_first_rows, write_rows
from hudi_flight_server.sql.request_id import RequestId

CATALOG = "hudi"
DEFAULT_SCHEMA = "default"
"""Where SQL tools find the tables whose names have no dot."""


@dataclass(frozen=True)
class TableRead:
    """Which rows of a table a reference stands for."""

    table: str
    query: str = "snapshot"
    as_of: str | None = None
    start: str | None = None
    end: str | None = None

    @property
    def key(self) -> str:
        return json.dumps(astuple(self))


@dataclass(frozen=True)
class TableSnapshot:
    """Rows that later commits do not change."""

    table: Table
    reading: TableRead
    part: str
    whole: Scan
    """With no filter, and with the meta columns."""

    @property
    def schema(self) -> pa.Schema:
        return self.whole.schema.remove_metadata()

    def scan(self, columns: Sequence[str] | None = None, filter: str | None = None) -> Scan:
        """Changes have their last column, `_change`, whatever the columns."""
        reading = self.reading
        if reading.query == "changes" and columns is not None:
            columns = [name for name in columns if name != CHANGE_COLUMN]
        return self.table.scan(
            query=reading.query, start=reading.start, part=self.part, columns=columns, filter=filter
        )


class StatementTables:
    """For one statement. `parts` are the snapshots and times that its ticket has pinned."""

    def __init__(self, catalog: Session, parts: Mapping[str, str] | None = None) -> None:
        self.session = catalog
        self.parts = dict(parts or {})
        self._pinned: dict[TableRead, TableSnapshot] = {}
        self._names: dict[str, str] = {}
        self._found: dict[str, Table] = {}
        self._is_ticket = bool(parts)

    def names(self) -> list[str]:
        return self.session.table_names()

    def find(self, name: str) -> str:
        """The table's own name. Case is ignored unless it tells two tables apart."""
        if name not in self._names:
            self._names[name] = self._look_up(name)
        return self._names[name]

    def open(self, name: str) -> Table:
        return self.session.table(self.find(name))

    def changing(self, name: str) -> AbstractContextManager[Table]:
        return self.session.writing(self.find(name))

    def run_action(self, action: str, body: bytes) -> dict[str, Any]:
        return actions.run_action(self.session, action, actions.decode_action(action, body))

    def create_with_rows(
        self, name: str, rows: RowData, settings: TableSettings, request: RequestId
    ) -> WriteResult:
        """The rows are checked before there is a table."""
        put = PutRequest(
            table=name, operation="upsert" if settings.key else "append", request_id=request.id
        )
        create_with_first_rows(self.session, put, rows, settings)
        with self.session.writing(name) as table:
            return write_rows(table, put.operation, rows, put, request.fingerprint)

    def has_read(self, name: str) -> bool:
        return any(reading.table == name for reading in self._pinned)

    def snapshot(self, reading: TableRead) -> TableSnapshot:
        """The same rows whenever this statement asks."""
        if reading not in self._pinned:
            self._pinned[reading] = self._pin(reading)
        return self._pinned[reading]

    def _pin(self, reading: TableRead) -> TableSnapshot:
        table = self._found.pop(reading.table, None) or self.open(reading.table)
        part = self.parts.get(reading.key)
        if part is None and self._is_ticket:  # each endpoint would give all of the rows
            raise HistoryExpiredError(f'this ticket was not planned for "{reading.table}"')
        latest = TableRead(reading.table)
        if part is None and reading != latest and reading.as_of is None and reading.end is None:
            part = self.snapshot(latest).part
        whole = table.scan(
            query=reading.query,
            as_of=reading.as_of,
            start=reading.start,
            end=reading.end,
            meta_fields=True,
            part=part,
        )
        self.parts[reading.key] = part = part or str(whole.plan.whole_split())
        return TableSnapshot(table, reading, part, whole)

    def _look_up(self, name: str) -> str:
        try:
            self._found[name] = self.session.table(name)  # a pin follows, and need not look again
            return name
        except (NotFoundError, DeniedError) as error:
            spellings = name.lower(), f"{DEFAULT_SCHEMA}.{name.lower()}"
            alike = [other for other in self.names() if other.lower() in spellings]
            if len(alike) == 1:
                return alike[0]
            if self._is_ticket and isinstance(error, NotFoundError):
                raise HistoryExpiredError(f'the table "{name}" of this ticket is gone') from None
            raise


def to_table_name(table: exp.Table) -> str:
    """The catalog's spelling of a reference, whether or not there is such a table."""
    if not all(isinstance(part, exp.Identifier) for part in table.parts):
        raise InvalidRequestError("expected the name of a table")
    return join_table_name([part.name for part in table.parts])


def join_table_name(parts: Sequence[str]) -> str:
    if len(parts) > 2 and parts[0].lower() == CATALOG:
        parts = parts[1:]
    if len(parts) == 2 and parts[0].lower() == DEFAULT_SCHEMA:
        parts = parts[1:]
    name = ".".join(parts)
    check_table_name(name)
    return name


def split_table_name(name: str) -> tuple[str, str]:
    """The schema and the table, as SQL tools see them."""
    schema, _, table = name.rpartition(".")
    return schema or DEFAULT_SCHEMA, table
