"""The driver under the dialect: as much of PEP 249 as SQLAlchemy uses, over the Python client."""

from __future__ import annotations

import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa

import hudi_flight
from hudi_flight._sql import SqlResult, convert_parameters
from hudi_flight.errors import HudiFlightError
from hudi_flight.protocol.requests import IS_COUNT, WARNINGS

apilevel = "2.0"
threadsafety = 1
paramstyle = "qmark"
Binary = bytes

Row = tuple[Any, ...]


class Error(Exception):
    """The base class of the driver's errors. `code` is the protocol's, such as `conflict`."""

    code: str | None = None


class InterfaceError(Error):
    """The driver was misused."""


class DatabaseError(Error):
    """A call to the server failed."""


class DataError(DatabaseError):
    """A value does not fit its column."""


class IntegrityError(DatabaseError):
    """A row breaks a primary key or a NOT NULL."""


class InternalError(DatabaseError):
    """The server or a table is at fault."""


class NotSupportedError(DatabaseError):
    """The statement needs a feature that the server lacks."""


class OperationalError(DatabaseError):
    """The statement may be right, but could not be run: a conflict, a limit or a lost server."""


class ProgrammingError(DatabaseError):
    """The statement is wrong."""


_ERROR_CLASSES: dict[str, type[DatabaseError]] = {
    "invalid_request": ProgrammingError,
    "already_exists": ProgrammingError,
    "not_found": ProgrammingError,
    "schema_mismatch": DataError,
    "unsupported": NotSupportedError,
    "corrupt": InternalError,
    "internal": InternalError,
}
"""By the protocol's code. All others are an `OperationalError`."""
_BROKEN_CONSTRAINT = re.compile(
    r'duplicate key |the key column "\w+" is null|the rows lack the key column '
    r'|row \d+: column "\w+" is NOT NULL'
)
"""The protocol has no code for these, so they are known by their messages."""


def connect(url: str, schema: str | None = None, **options: Any) -> Connection:
    """Connect to a server, and choose a schema. The options are those of `hudi_flight.connect`."""
    with _translated_errors():
        client = hudi_flight.connect(url, **{"progress": False, **options})
        try:
            if schema:
                quoted = schema.replace('"', '""')
                client.sql(f'USE "{quoted}"').close()
        except BaseException:
            client.close()
            raise
    return Connection(client)


class Connection:
    """A connection, whose first statement after a commit or a rollback begins a transaction."""

    def __init__(self, client: hudi_flight.Connection) -> None:
        self._client = client
        self._autocommit = False
        self.is_closed = False
        self.failure: Error | None = None
        """The error of the last statement, if that failed."""

    @property
    def autocommit(self) -> bool:
        """Whether each statement commits by itself. Turning it on commits, as in sqlite3."""
        return self._autocommit

    @autocommit.setter
    def autocommit(self, is_on: bool) -> None:
        if is_on:
            self.commit()
        self._autocommit = is_on

    def cursor(self, *, streams: bool = False) -> Cursor:
        return Cursor(self, streams)

    def commit(self) -> None:
        """Commit. If that fails, the transaction is over all the same, as SQLAlchemy assumes."""
        try:
            if self._is_in_transaction():
                self._check_not_failing()
                self._run_command("COMMIT")
        except BaseException:
            with suppress(Error):
                self.rollback()
            raise

    def rollback(self) -> None:
        """Roll back. If that fails, close, so that no later commit can take those writes in."""
        self.failure = None
        try:
            if self._is_in_transaction():
                self._run_command("ROLLBACK")
        except BaseException:
            self.close()
            raise

    def ping(self) -> None:
        """Raise unless the server answers. It begins no transaction."""
        self._check_open()
        self._run_command("SELECT 1")

    def close(self) -> None:
        """Roll back, drop the temporary tables, and disconnect."""
        if not self.is_closed:
            self.is_closed = True
            self._client.close()

    def run(self, sql: str, parameters: pa.Table | None) -> SqlResult:
        """Run a cursor's statement."""
        if not (self._is_in_transaction() or self._autocommit):
            self._run_command("BEGIN")
        return self._client.sql(sql, parameters)

    def _check_not_failing(self) -> None:
        """Refuse a commit that is made while a statement's error is still being raised.

        pandas' `to_sql` commits on its way out, and so would keep a DELETE whose INSERT failed.
        """
        raised = sys.exception()
        while raised is not None and raised is not self.failure:
            raised = raised.__context__
        if self.failure is not None and raised is not None:
            self.failure.add_note("The transaction was rolled back.")
            raise self.failure

    def _is_in_transaction(self) -> bool:
        self._check_open()
        return self._client.in_transaction

    def _check_open(self) -> None:
        if self.is_closed:
            raise InterfaceError("the connection is closed")

    def _run_command(self, sql: str) -> None:
        with _translated_errors():
            self._client.sql(sql).close()


class Cursor:
    """Runs statements. It holds a whole result in Arrow's form, unless it `streams`."""

    def __init__(self, connection: Connection, streams: bool) -> None:
        self.connection = connection
        self.streams = streams
        self.arraysize = 1
        self.rowcount = -1
        self.description: list[Row] | None = None
        """A column's type code is its Arrow type."""
        self._result: SqlResult | None = None
        self._rows: Iterator[Row] = iter(())

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self.executemany(sql, [parameters])

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Run a statement for all the rows of parameters at once. An empty one does nothing."""
        self.close()
        self.description, self.rowcount = None, 0
        rows = list(rows)
        if not (sql and rows):
            return
        self.connection.failure = None
        try:
            with _translated_errors():
                # A table with no columns could not say how many rows it has.
                for parameters in [_to_parameters(rows)] if any(rows) else [None] * len(rows):
                    self._run(sql, parameters)
        except Error as error:
            self.connection.failure = error
            raise

    def fetchone(self) -> Row | None:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Row]:
        with _translated_errors():
            return list(islice(self._rows, self.arraysize if size is None else size))

    def fetchall(self) -> list[Row]:
        with _translated_errors():
            return list(self._rows)

    def close(self) -> None:
        """Let go of the result, and cancel its query if that still runs."""
        if self._result is not None:
            self._result.close()
        self._result, self._rows = None, iter(())

    def _run(self, sql: str, parameters: pa.Table | None) -> None:
        self._result = result = self.connection.run(sql, parameters)
        metadata = result.schema.metadata or {}
        if IS_COUNT in metadata:
            self.rowcount += result.read_all()["count"][0].as_py()
            for warning in json.loads(metadata.get(WARNINGS, b"[]")):
                warnings.warn(warning, stacklevel=2)
            return
        batches = result if self.streams else result.read_all().to_batches()
        self._rows = chain.from_iterable(map(_to_rows, batches))
        self.description = [(one.name, one.type, *[None] * 5) for one in result.schema]
        self.rowcount = -1


def _to_parameters(rows: Sequence[Sequence[Any]]) -> pa.Table | None:
    """Send integers as INT where they fit, as literals are. `round(x, ?)` takes no BIGINT."""
    if isinstance(rows[0], dict):
        return convert_parameters(list(rows))
    table: Any = convert_parameters(list(map(tuple, rows)))
    for number, field in enumerate(table.schema):
        if field.type == pa.int64():
            with suppress(pa.ArrowInvalid):
                table = table.set_column(number, field.name, table[number].cast(pa.int32()))
    narrowed: pa.Table = table
    return narrowed


def _to_rows(batch: Any) -> Iterator[Row]:
    columns = (column.to_pylist(maps_as_pydicts="strict") for column in batch.columns)
    return zip(*columns, strict=True)


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except HudiFlightError as error:
        kind = _ERROR_CLASSES.get(error.code, OperationalError)
        translated = (IntegrityError if _BROKEN_CONSTRAINT.match(str(error)) else kind)(str(error))
        translated.code = error.code
        raise translated from error
