"""What one statement works with: its tables, its limits, and DuckDB for its queries."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.memory.spool import Spool
from hudi_flight_server.sql.control import Control
from hudi_flight_server.sql.query.plans import Plan, plan_query, share_plain_scan
from hudi_flight_server.sql.query.references import Relation, Resolved, resolve
from hudi_flight_server.sql.query.running import result_batches
from hudi_flight_server.sql.query.sandbox import Sandboxes
from hudi_flight_server.sql.query.schemas import known_schema
from hudi_flight_server.sql.query.times import time_text
from hudi_flight_server.sql.request import Request
from hudi_flight_server.sql.syntax import render
from hudi_flight_server.sql.tables import Tables

Given = Mapping[str, Relation]
"""Names that a query may use as tables, ahead of the catalog's."""


@dataclass(frozen=True)
class Execution:
    """Queries come as trees whose parameters are bound. The trees are not changed."""

    tables: Tables
    control: Control
    sandboxes: Sandboxes
    request: Request = field(default_factory=Request)
    is_change: bool = False
    """Whether the results of its queries decide what is written."""

    def schema_of(self, query: exp.Expr, given: Given | None = None) -> pa.Schema:
        """No row is read."""
        resolved = resolve(query, self.tables, given or {}, self.argument)
        return self._schema(resolved)

    def plan(self, query: exp.Expr) -> Plan:
        resolved = resolve(query, self.tables, {}, self.argument)
        return plan_query(resolved, self.sandboxes, self.control)

    def endpoints(self, query: exp.Expr) -> tuple[pa.Schema, list[dict[str, str]]]:
        """The schema, and for each endpoint the snapshots that its ticket pins."""
        resolved = resolve(query, self.tables, {}, self.argument)
        schema = self._schema(resolved)
        memory = self.tables.catalog.runtime.memory
        shares = share_plain_scan(resolved, self.sandboxes, self.control, memory)
        return schema, [self.tables.parts | share for share in shares]

    def batches(
        self, query: exp.Expr, given: Given | None = None
    ) -> Generator[pa.RecordBatch, None, None]:
        """At least one batch. Memory is reserved until it ends, so do not write meanwhile."""
        resolved = resolve(query, self.tables, given or {}, self.argument)
        runtime = self.tables.catalog.runtime
        return result_batches(resolved, self.sandboxes, self.control, runtime, self.is_change)

    def spool(self, query: exp.Expr, given: Given | None = None) -> Spool:
        """The whole result, on disk if it is large, as the engine's writes take it. Close it."""
        rows = Spool(pa.schema([]), self.tables.catalog.runtime.memory)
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
            text = time_text(self.constant(expression))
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
        cache = self.tables.catalog.runtime.memory.cache
        return known_schema(query, self.sandboxes, self.control, cache)
