"""What a statement has to work with while it runs, and what a change reports."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import Scan, WriteResult
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.spi import MemoryBudget, Spool
from hudi_flight_server.sql.cancellation import CancellationToken
from hudi_flight_server.sql.query import (
    QueryPlan,
    explain_query,
    find_result_schema,
    run_query,
    split_query,
)
from hudi_flight_server.sql.request_id import RequestId
from hudi_flight_server.sql.resolver import (
    ExtraTables,
    ResolvedQuery,
    format_time_argument,
    resolve_query,
)
from hudi_flight_server.sql.sandbox import SandboxPool
from hudi_flight_server.sql.syntax import render
from hudi_flight_server.sql.tables import QuerySnapshots, StatementTables, TableRead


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
        resolved = self._resolve(query, extra)
        return find_result_schema(resolved, self.sandboxes, self.cancellation, self._memory)

    def explain(self, query: exp.Expr) -> QueryPlan:
        return explain_query(self._resolve(query), self.sandboxes, self.cancellation)

    def plan_endpoints(self, query: exp.Expr) -> tuple[pa.Schema, list[QuerySnapshots]]:
        """Return a query's schema and, for each of its endpoints, the snapshots that it reads."""
        resolved, memory = self._resolve(query), self._memory
        schema = find_result_schema(resolved, self.sandboxes, self.cancellation, memory)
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
        return resolve_query(query, self.tables, extra or {}, self.evaluate_argument)

    @property
    def _memory(self) -> MemoryBudget:
        return self.tables.session.runtime.memory


@dataclass(frozen=True)
class RowsChanged:
    """The result of a statement that changes a table."""

    count: int = 0
    warnings: tuple[str, ...] = ()
    duplicate: bool = False
    """Whether it had run before under its request id, and this is the result of then."""

    @classmethod
    def from_result(cls, result: WriteResult, count: int | None = None) -> RowsChanged:
        total = result.num_inserts + result.num_updates + result.num_deletes
        return cls(total if count is None else count, result.warnings, result.duplicate)
