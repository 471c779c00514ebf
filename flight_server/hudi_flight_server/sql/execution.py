"""What one statement works with: its tables, its limits, and DuckDB for its queries."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine import WriteResult
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.spi import Spool
from hudi_flight_server.sql.cancellation import CancellationToken
from hudi_flight_server.sql.query import (
    Plan,
    known_schema,
    plan_query,
    result_batches,
    share_plain_scan,
)
from hudi_flight_server.sql.request_id import RequestId
from hudi_flight_server.sql.resolver import Relation, Resolved, format_time_argument, resolve
from hudi_flight_server.sql.sandbox import SandboxPool
from hudi_flight_server.sql.syntax import render
from hudi_flight_server.sql.tables import StatementTables

ExtraTables = Mapping[str, Relation]
"""Names that a query may use as tables, ahead of the catalog's."""


@dataclass(frozen=True)
class Execution:
    """Queries come as trees whose parameters are bound. The trees are not changed."""

    tables: StatementTables
    cancellation: CancellationToken
    sandboxes: SandboxPool
    request: RequestId = field(default_factory=RequestId)
    is_change: bool = False
    """Whether the results of its queries decide what is written."""

    def result_schema(self, query: exp.Expr, given: ExtraTables | None = None) -> pa.Schema:
        """No row is read."""
        resolved = resolve(query, self.tables, given or {}, self.argument)
        return self._schema(resolved)

    def plan(self, query: exp.Expr) -> Plan:
        resolved = resolve(query, self.tables, {}, self.argument)
        return plan_query(resolved, self.sandboxes, self.cancellation)

    def endpoints(self, query: exp.Expr) -> tuple[pa.Schema, list[dict[str, str]]]:
        """The schema, and for each endpoint the snapshots that its ticket pins."""
        resolved = resolve(query, self.tables, {}, self.argument)
        schema = self._schema(resolved)
        memory = self.tables.session.runtime.memory
        shares = share_plain_scan(resolved, self.sandboxes, self.cancellation, memory)
        return schema, [self.tables.parts | share for share in shares]

    def batches(
        self, query: exp.Expr, given: ExtraTables | None = None
    ) -> Generator[pa.RecordBatch, None, None]:
        """At least one batch. Memory is reserved until it ends, so do not write meanwhile."""
        resolved = resolve(query, self.tables, given or {}, self.argument)
        runtime = self.tables.session.runtime
        return result_batches(resolved, self.sandboxes, self.cancellation, runtime, self.is_change)

    def spool(self, query: exp.Expr, given: ExtraTables | None = None) -> Spool:
        """The whole result, on disk if it is large, as the engine's writes take it. Close it."""
        rows = Spool(pa.schema([]), self.tables.session.runtime.memory)
        try:
            with closing(self.batches(query, given)) as batches:
                for batch in batches:
                    rows.schema = batch.schema
                    rows.add(pa.Table.from_batches([batch]))
        except BaseException:
            rows.close()
            raise
        return rows

    def argument(self, expression: exp.Expr) -> str | None:
        """What picks a table's rows. It is pinned with them, or `now()` would move on."""
        if expression.is_string:
            return expression.name
        pins, key = self.tables.parts, f"value of {render(expression)}"
        if key not in pins:
            text = format_time_argument(self.constant(expression))
            if text is None:
                return None
            pins[key] = text
        return pins[key]

    def constant(self, expression: exp.Expr) -> "pa.Scalar[Any]":
        """The value of an expression that needs no row."""
        if expression.is_string:
            return pa.scalar(expression.name)
        query = exp.Select(expressions=[expression.copy()])
        values = pa.Table.from_batches(list(self.batches(query))).column(0)
        if len(values) != 1:
            raise InvalidRequestError(f"expected one value, not {len(values)}")
        value: pa.Scalar[Any] = values[0]
        return value

    def _schema(self, query: Resolved) -> pa.Schema:
        cache = self.tables.session.runtime.memory.cache
        return known_schema(query, self.sandboxes, self.cancellation, cache)


@dataclass(frozen=True)
class RowsChanged:
    """The result of a statement that changes a table."""

    count: int = 0
    warnings: tuple[str, ...] = ()
    duplicate: bool = False
    """Whether it had run before under its request id, and this is the result of then."""

    @classmethod
    def from_result(cls, result: WriteResult, count: int | None = None) -> "RowsChanged":
        total = result.num_inserts + result.num_updates + result.num_deletes
        return cls(total if count is None else count, result.warnings, result.duplicate)


@dataclass(frozen=True)
class StatementHandler:
    """A statement other than a query. It runs once, in the call that asks for it."""

    run: Callable[[Execution, Any, pa.Table], RowsChanged | pa.Table]
    """Takes the tree and the rows of parameters. A result with rows must be small."""
    schema: Callable[[Execution, Any], pa.Schema | None] = lambda execution, tree: None
    """That of the result, without running anything; None for a count."""
