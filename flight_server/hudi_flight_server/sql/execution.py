"""What a statement runs with (its request id, tables and time limit), and what a change reports."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.requests import REQUEST_ID
from hudi_flight_engine import Scan, WriteResult
from hudi_flight_engine.errors import InvalidRequestError, StorageError, UnsupportedError
from hudi_flight_engine.spi import MemoryBudget, OutcomeUnknownError, Spool, compute_fingerprint
from hudi_flight_server.core.catalog_file import View
from hudi_flight_server.core.limits import CancellationToken
from hudi_flight_server.sql.catalog.listing import CatalogListing
from hudi_flight_server.sql.query import (
    QueryPlan,
    analyze_query,
    explain_query,
    find_result_schema,
    run_query,
    split_query,
)
from hudi_flight_server.sql.resolver import (
    ExtraTables,
    QueryResolver,
    ResolvedQuery,
    format_time_argument,
)
from hudi_flight_server.sql.sandbox import SandboxPool
from hudi_flight_server.sql.syntax import relation, render, select, tokenize
from hudi_flight_server.sql.tables import QuerySnapshots, StatementTables, TableRead

REQUEST_ID_EXAMPLE = f"/* {REQUEST_ID} = 'a-unique-text' */"
_REQUEST_ID_COMMENT = re.compile(rf"{REQUEST_ID}\s*=\s*'([^']+)'", re.IGNORECASE)


@dataclass(frozen=True)
class RequestId:
    """A statement's request id, if it has one, and the fingerprint that a repeat must match.

    The id makes a write safe to repeat. It is a comment in the statement. A header would not do:
    JDBC sets headers only for a whole connection, where a second statement with the same text could
    not be told from a repeat.
    """

    id: str | None = None
    fingerprint: str = ""
    """A hash of the statement and its parameters. Comments and white space are no part of it."""

    def refuse_id(self, statement: str) -> None:
        """Refuse an id for a change that keeps no record. To ignore it would break its promise."""
        if self.id is not None:
            raise UnsupportedError(f"{statement} takes no request id; run it without one")


@dataclass(frozen=True)
class Execution:
    """One statement's tables and time limit, and the means to run queries within them.

    Queries come as trees whose parameters are bound. The trees are not changed.
    """

    tables: StatementTables
    cancellation: CancellationToken
    sandboxes: SandboxPool
    request: RequestId = field(default_factory=RequestId)
    feeds_write: bool = False
    """Whether the results of its queries decide what is written, so that casts must be exact."""

    def batches(
        self, query: exp.Expr, extra: ExtraTables | None = None
    ) -> Generator[pa.RecordBatch, None, None]:
        """Run a query, and return its result as at least one batch.

        Memory stays reserved until the generator ends, so do not write meanwhile.
        """
        resolved, memory = self._resolve(query, extra), self._memory
        return run_query(
            resolved, self.sandboxes, self.cancellation, memory, feeds_write=self.feeds_write
        )

    def spool(self, query: exp.Expr, extra: ExtraTables | None = None) -> Spool:
        """Run a query to its end, and hold the result for a write: on disk if it is large.

        The caller must close the spool.
        """
        rows = Spool(pa.schema([]), self._memory)
        try:
            with closing(self.batches(query, extra)) as batches:
                for batch in batches:
                    rows.schema = batch.schema
                    rows.add(pa.Table.from_batches([batch]))
        except BaseException:
            rows.close()
            raise
        return rows

    def constant(self, expression: exp.Expr) -> pa.Scalar[Any]:
        """Evaluate an expression that needs no row."""
        if expression.is_string:
            return pa.scalar(expression.name)
        query = exp.Select(expressions=[expression.copy()])
        values = pa.Table.from_batches(list(self.batches(query))).column(0)
        if len(values) != 1:
            raise InvalidRequestError(f"expected one value, not {len(values)}")
        value: pa.Scalar[Any] = values[0]
        return value

    def evaluate_argument(self, expression: exp.Expr) -> str | None:
        """Evaluate a time or another argument that picks a table's rows, as text.

        The value is stored with the snapshots, and so in tickets, or `now()` would move on.
        """
        if expression.is_string:
            return expression.name
        arguments, sql = self.tables.chosen.arguments, render(expression)
        if sql not in arguments:
            text = format_time_argument(self.constant(expression))
            if text is None:
                return None
            arguments[sql] = text
        return arguments[sql]

    def result_schema(self, query: exp.Expr, extra: ExtraTables | None = None) -> pa.Schema:
        """Find a query's schema, without reading any row."""
        return self._find_schema(self._resolve(query, extra))

    def view_schema(self, view: View) -> pa.Schema:
        """Find the columns that a view has now. Its tables do not join those of the statement."""
        tables = StatementTables(self.tables.session)
        tables.chosen.views[view.name] = view
        return replace(self, tables=tables).result_schema(select([exp.Star()], relation(view.name)))

    @property
    def listing(self) -> CatalogListing:
        return CatalogListing(self.tables.session, self.cancellation, self.view_schema)

    def explain(self, query: exp.Expr) -> QueryPlan:
        return explain_query(self._resolve(query), self.sandboxes, self.cancellation)

    def analyze(self, query: exp.Expr) -> QueryPlan:
        return analyze_query(self._resolve(query), self.sandboxes, self.cancellation, self._memory)

    def plan_endpoints(self, query: exp.Expr) -> tuple[pa.Schema, list[QuerySnapshots]]:
        """Return a query's schema and, for each of its endpoints, the snapshots that it reads."""
        resolved, memory = self._resolve(query), self._memory
        schema = self._find_schema(resolved)
        splits = split_query(resolved, self.sandboxes, self.cancellation, memory)
        chosen, table = self.tables.chosen, resolved.plain_scan
        if not (table and splits):
            return schema, [chosen]
        return schema, [replace(chosen, splits=chosen.splits | {table.read: one}) for one in splits]

    def with_snapshot(self, name: str, scan: Scan) -> Execution:
        """Start afresh, with a table fixed to the snapshot of a scan, such as a transaction's.

        The scan must be of all rows, with their meta columns.
        """
        tables = StatementTables(self.tables.session)
        tables.add_snapshot(TableRead(name), scan)
        return replace(self, tables=tables)

    def _resolve(self, query: exp.Expr, extra: ExtraTables | None = None) -> ResolvedQuery:
        resolver = QueryResolver(
            self.tables, self.listing, self.evaluate_argument, self._find_schema
        )
        return resolver.resolve(query, extra or {})

    def _find_schema(self, query: ResolvedQuery) -> pa.Schema:
        return find_result_schema(query, self.sandboxes, self.cancellation, self._memory)

    @property
    def _memory(self) -> MemoryBudget:
        return self.tables.session.runtime.memory


@dataclass(frozen=True)
class RowsChanged:
    """The result of a statement that changes a table."""

    count: int = 0
    warnings: tuple[str, ...] = ()
    duplicate: bool = False
    """Whether it had run before under its request id, and this is the first result."""

    @classmethod
    def from_result(cls, result: WriteResult, count: int | None = None) -> RowsChanged:
        total = result.num_inserts + result.num_updates + result.num_deletes
        return cls(total if count is None else count, result.warnings, result.duplicate)


def find_request_id(sql: str, parameters: pa.Table) -> RequestId:
    """Read the request id from a statement's comments."""
    if REQUEST_ID not in sql.lower():
        return RequestId()
    tokens = tokenize(sql)
    comments = [text for token in tokens for text in token.comments if REQUEST_ID in text.lower()]
    if not comments:
        return RequestId()
    if len(comments) > 1 or not (found := _REQUEST_ID_COMMENT.fullmatch(comments[0].strip())):
        raise InvalidRequestError(
            f"a statement takes one request id, written as {REQUEST_ID_EXAMPLE}"
        )
    words = [
        (one.token_type.name, one.text) for one in tokens if one.token_type.name != "SEMICOLON"
    ]
    # Drivers name the columns of parameters as they like.
    values = parameters.rename_columns([str(number) for number in range(parameters.num_columns)])
    return RequestId(unquote(found[1]), compute_fingerprint(words, values))


@contextmanager
def explain_unknown_outcome(request_id: str | None, how: str) -> Iterator[None]:
    """Reword the error of a commit whose outcome is unknown, if the write had no request id.

    The engine says to repeat with the same id. `how` tells the user how to give a write one.
    """
    try:
        yield
    except OutcomeUnknownError as error:
        if request_id is not None:
            raise
        raise StorageError(
            "the commit failed but may yet take effect, so look at the table before you write "
            f"again; a write is safe to repeat if it {how}"
        ) from error
