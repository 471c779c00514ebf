"""The client's connection in the shape that dbt expects, which is a small part of the DB-API."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar

import pyarrow as pa
from dbt.adapters.events.logging import AdapterLogger
from sqlglot import TokenType
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import TokenError

from hudi_flight import Connection
from hudi_flight.protocol.requests import IS_COUNT, WARNINGS

_logger = AdapterLogger("hudi_flight")


class Handle:
    """The connection of one model, or of any other node. Closing it drops its temporary tables."""

    def __init__(self, db: Connection) -> None:
        self.db = db
        self.after_commit: list[str] = []
        """The statements to run once the model has succeeded."""

    def cursor(self) -> "Cursor":
        return Cursor(self.db)

    def rollback(self) -> None:
        self.after_commit.clear()
        if self.db.in_transaction:
            self.db.sql("ROLLBACK")

    def close(self) -> None:
        self.db.close()


class Cursor:
    """Runs a script, and holds the result of its last statement."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._rows: Iterator[tuple[Any, ...]] = iter(())
        self.description: list[tuple[str, str]] | None = None
        self.rows_changed: int | None = None

    def execute(self, script: str, parameters: Any = None) -> None:
        for statement in split_statements(script):
            # Read to the end, or the error of a query whose rows nobody wants would be lost.
            result = self._db.sql(statement, parameters).read_all()
            metadata = result.schema.metadata or {}
            for warning in json.loads(metadata.get(WARNINGS, b"[]")):
                _logger.warning("{}", warning)
            self.rows_changed = result[0][0].as_py() if IS_COUNT in metadata else None
            self.description = [(field.name, str(field.type)) for field in result.schema]
            self._rows = _to_tuples(result)

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchmany(self, size: int) -> list[tuple[Any, ...]]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)


def _to_tuples(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches():
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


class _Tokenizer(DuckDB.Tokenizer):
    IDENTIFIERS: ClassVar = ['"', "`"]


def split_statements(script: str) -> list[str]:
    """Split a script at its semicolons, since the server takes one statement at a time."""
    try:
        tokens = _Tokenizer(dialect="duckdb").tokenize(script)
    except TokenError:
        return [script]  # the server says what is wrong with it
    statements, start, is_empty = [], 0, True
    for token in tokens:
        is_end = token.token_type == TokenType.SEMICOLON
        if is_end:
            statements += [] if is_empty else [script[start : token.start]]
            start = token.end + 1
        is_empty = is_end
    return statements if is_empty else [*statements, script[start:]]
