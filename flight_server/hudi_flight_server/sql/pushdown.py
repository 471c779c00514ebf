"""Feeding DuckDB from the engine's scans, with columns and filters pushed down to them.

While it plans a query, DuckDB offers each condition on a table to its `TableSource`. The source
takes those that the engine evaluates exactly as DuckDB would, and that let it read less. DuckDB
applies the rest.

`duckdb._sources` is private, so DuckDB is held to one minor release. Unlike a pyarrow dataset, such
a source can decline a filter, and can state its size, by which joins are ordered.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Binary, Col, In, Lit, Node, Postfix, Unary, exact_value
from sqlglot import exp

from hudi_flight_engine import Scan
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.spi import MemoryBudget, bind_filter
from hudi_flight_server.core.limits import CancellationToken
from hudi_flight_server.sql.resolver import TableUse
from hudi_flight_server.sql.syntax import quoted
from hudi_flight_server.sql.tables import TableSnapshot

_COMPARISONS: dict[str, type[exp.Binary]] = {
    "=": exp.EQ,
    "!=": exp.NEQ,
    "<": exp.LT,
    "<=": exp.LTE,
    ">": exp.GT,
    ">=": exp.GTE,
}
_CONNECTORS: dict[str, type[exp.Connector]] = {"AND": exp.And, "OR": exp.Or}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass
class FilteredScan:
    """One scan of a table with the conditions that were pushed down, and what it has read."""

    snapshot: TableSnapshot
    schema: pa.Schema
    conditions: list[exp.Expr] = field(default_factory=list)
    num_rows: int = 0
    seconds: float = 0.0
    """How long DuckDB has waited for those rows."""
    is_finished: bool = False

    def open(self, columns: list[str] | None = None) -> Scan:
        predicate = bind_filter(self.conditions, self.schema) if self.conditions else None
        return self.snapshot.scan.rescan(columns, predicate)

    def describe_filter(self) -> str:
        """Write the conditions as SQL, for EXPLAIN. Empty if there are none."""
        return " AND ".join(dict.fromkeys(one.sql(copy=False) for one in self.conditions))


class TableSource(ArrowScanSource):
    """A table's snapshot as DuckDB scans it. The overridden methods are DuckDB's interface.

    With no `scans`, the query is only being planned, and the source has no rows.
    """

    schema_is_stable = True

    def __init__(self, use: TableUse, scans: QueryScans | None, *, is_joined: bool) -> None:
        super().__init__(use)
        self.snapshot = use.snapshot
        self._schema = use.schema
        self._scans = scans
        self._num_rows = use.snapshot.scan.plan.estimate_rows() if is_joined else None
        self.planned = FilteredScan(use.snapshot, use.schema)
        """Has all the conditions that were accepted while DuckDB planned."""
        self.started: list[FilteredScan] = []

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Only its presence counts: by it, DuckDB takes the object for Arrow data."""
        return self.stream(None, ())[0]

    def rows(self) -> int | None:
        return self._num_rows

    def accepts(self, predicate: Node) -> bool:
        """Decide whether the scan will apply a condition, so that DuckDB need not."""
        if self.snapshot.read.query == "changes":
            return False  # the engine would give the changes of the filtered table
        if (conditions := _translate([predicate])) is None:
            return False
        try:
            bound = bind_filter(conditions, self._schema)
        except InvalidRequestError:
            return False
        if not self.snapshot.scan.plan.is_worth_pushing(bound):
            return False  # DuckDB is far quicker at testing rows
        self.planned.conditions += conditions
        return True

    def stream(self, columns: Sequence[int] | None, filters: Sequence[Node]) -> tuple[object, bool]:
        """Start a scan of these columns, with conditions that `accepts` took."""
        schema = self._schema
        if columns is not None:
            schema = pa.schema([schema.field(number) for number in columns])
        if (conditions := _translate(filters)) is None:
            raise InvalidRequestError("the conditions are nested too deeply")
        batches: Iterator[pa.RecordBatch] = iter(())
        if self._scans:
            self.started.append(scan := FilteredScan(self.snapshot, self._schema, conditions))
            batches = self._scans.start(scan, schema.names)
        reader: Any = pa.RecordBatchReader.from_batches(schema, batches)
        return reader.__arrow_c_stream__(), True


class QueryScans:
    """The running scans of one query, which DuckDB's threads pull from. Close it to stop them."""

    def __init__(self, memory: MemoryBudget, cancellation: CancellationToken) -> None:
        self._memory = memory
        self._cancellation = cancellation
        self._streams: list[_ScanStream] = []
        self.failure: Exception | None = None
        """The first error of a scan, as it was raised. DuckDB passes on only its text."""

    def start(self, scan: FilteredScan, columns: list[str]) -> Iterator[pa.RecordBatch]:
        stream = _ScanStream(self._read(scan, columns), self._memory)
        self._streams.append(stream)
        return stream

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def _read(
        self, scan: FilteredScan, columns: list[str]
    ) -> Generator[pa.RecordBatch, None, None]:
        try:
            asked = time.perf_counter()
            with closing(scan.open(columns).batches()) as batches:
                for batch in batches:
                    self._cancellation.check()
                    scan.num_rows += batch.num_rows
                    scan.seconds += time.perf_counter() - asked
                    yield batch.select(columns)  # changes always come with `_change`
                    asked = time.perf_counter()
            scan.seconds += time.perf_counter() - asked
            scan.is_finished = True
        except Exception as error:
            self.failure = self.failure or error
            raise


class _ScanStream(Iterator[pa.RecordBatch]):
    """Lets any thread pull from a scan or close it, under the query's memory reservation."""

    def __init__(
        self, batches: Generator[pa.RecordBatch, None, None], memory: MemoryBudget
    ) -> None:
        self._batches = batches
        self._memory = memory
        self._lock = threading.Lock()

    def __next__(self) -> pa.RecordBatch:
        with self._lock, self._memory.under_reservation():
            return next(self._batches)

    def close(self) -> None:
        with self._lock:
            self._batches.close()


# From DuckDB's conditions to the syntax trees that the engine binds. The two agree on nulls, NaN
# and the order of every type that is translated here.


class _NoTranslationError(Exception):
    """The engine has no exact equivalent of a condition."""


def _translate(conditions: Sequence[Node]) -> list[exp.Expr] | None:
    """Translate all of the conditions, or return None if any has no exact translation."""
    try:
        return list(map(_translate_condition, conditions))
    except (_NoTranslationError, OverflowError, RecursionError):
        return None


def _translate_condition(node: Node) -> exp.Expr:
    match node:
        case Binary(op=op) if op in _CONNECTORS:
            first, *others = map(_translate_condition, _flatten_chain(node, op))
            for other in others:
                first = _CONNECTORS[op](this=first, expression=other)
            return exp.Paren(this=first)
        case Binary(op=op, left=Col() as column, right=value) if op in _COMPARISONS:
            left, right = _translate_column(column), _translate_value(value)
            return _COMPARISONS[op](this=left, expression=right)
        case In(operand=Col() as column, values=values):
            members = list(map(_translate_value, values))
            return exp.In(this=_translate_column(column), expressions=members)
        case Unary(op="NOT", operand=operand):
            return exp.Not(this=exp.Paren(this=_translate_condition(operand)))
        case Postfix(op="IS NULL", operand=Col() as column):
            return exp.Is(this=_translate_column(column), expression=exp.null())
        case Postfix(op="IS NOT NULL", operand=operand):
            return _translate_condition(Unary("NOT", Postfix("IS NULL", operand)))
    raise _NoTranslationError


def _flatten_chain(chain: Node, op: str) -> list[Node]:
    """List the operands of `a AND b AND ...`, without recursion, since a chain may be long."""
    operands, waiting = [], [chain]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Binary) and node.op == op:
            waiting += [node.right, node.left]
        else:
            operands.append(node)
    return operands


def _translate_column(column: Col) -> exp.Expr:
    translated: exp.Expr = exp.Column(this=quoted(column.parts[0]))
    for name in column.parts[1:]:
        translated = exp.Dot(this=translated, expression=quoted(name))
    return translated


def _translate_value(node: Node) -> exp.Expr:
    if not (isinstance(node, Lit) and exact_value(node)):
        raise _NoTranslationError
    match node.value:
        case int(micros) if node.type == "TIMESTAMP WITH TIME ZONE":
            return _translate_time(_EPOCH + timedelta(microseconds=micros))
        case bool(value):
            return exp.Boolean(this=value)
        case int() | Decimal() as value:
            return exp.Literal(this=format(Decimal(value), "f"), is_string=False)
        case float(value) if math.isfinite(value):
            return exp.Literal(this=format(value, ".17e"), is_string=False)
        case str(value):
            return exp.Literal.string(value)
        case date() as value:
            return _translate_time(value)
    raise _NoTranslationError


def _translate_time(value: date) -> exp.Expr:
    """Give a date or time as a string, which the engine reads as its column's type."""
    # DuckDB's infinities arrive as the first and the last day.
    if not date.min.year < value.year < date.max.year:
        raise _NoTranslationError
    return exp.Literal.string(value.isoformat())
