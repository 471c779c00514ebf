"""A condition that DuckDB offers to a scan, as a filter of the engine.

The two agree on nulls, NaN and the order of every type here. What is declined, DuckDB applies.
"""

import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
from duckdb._sources import ArrowScanSource
from duckdb._sources.nodes import Binary, Col, In, Lit, Node, Postfix, Unary, exact_value
from sqlglot import exp

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.spi import MemoryBudget, parse_filter
from hudi_flight_server.sql.cancellation import CancellationToken
from hudi_flight_server.sql.resolver import TableUse
from hudi_flight_server.sql.syntax import quoted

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


class _DeclinedError(Exception):
    pass


def engine_filter(conditions: Sequence[Node]) -> str | None:
    """All of the conditions; None if there are none, or one has no exact translation."""
    try:
        return _joined(exp.And, conditions).sql(copy=False) if conditions else None
    except (_DeclinedError, OverflowError, RecursionError):
        return None


def _condition(node: Node) -> exp.Expr:
    match node:
        case Binary(op=op) if op in _CONNECTORS:
            return exp.Paren(this=_joined(_CONNECTORS[op], _operands(node, op)))
        case Binary(op=op, left=Col() as column, right=value) if op in _COMPARISONS:
            return _COMPARISONS[op](this=_column(column), expression=_value(value))
        case In(operand=Col() as column, values=values):
            return exp.In(this=_column(column), expressions=list(map(_value, values)))
        case Unary(op="NOT", operand=operand):
            return exp.Not(this=exp.Paren(this=_condition(operand)))
        case Postfix(op="IS NULL", operand=Col() as column):
            return exp.Is(this=_column(column), expression=exp.null())
        case Postfix(op="IS NOT NULL", operand=operand):
            return _condition(Unary("NOT", Postfix("IS NULL", operand)))
    raise _DeclinedError


def _operands(chain: Node, op: str) -> list[Node]:
    """Without recursion, since a chain may be long."""
    found, waiting = [], [chain]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Binary) and node.op == op:
            waiting += [node.right, node.left]
        else:
            found.append(node)
    return found


def _joined(connector: type[exp.Connector], nodes: Sequence[Node]) -> exp.Expr:
    joined = _condition(nodes[0])
    for node in nodes[1:]:
        joined = connector(this=joined, expression=_condition(node))
    return joined


def _column(column: Col) -> exp.Expr:
    found: exp.Expr = exp.Column(this=quoted(column.parts[0]))
    for field in column.parts[1:]:
        found = exp.Dot(this=found, expression=quoted(field))
    return found


def _value(node: Node) -> exp.Expr:
    if not (isinstance(node, Lit) and exact_value(node)):
        raise _DeclinedError
    match node.value:
        case int(micros) if node.type == "TIMESTAMP WITH TIME ZONE":
            return _moment(_EPOCH + timedelta(microseconds=micros))
        case bool(value):
            return exp.Boolean(this=value)
        case int() | Decimal() as value:
            return exp.Literal(this=format(Decimal(value), "f"), is_string=False)
        case float(value) if math.isfinite(value):
            return exp.Literal(this=format(value, ".17e"), is_string=False)
        case str(value):
            return exp.Literal.string(value)
        case date() as value:
            return _moment(value)
    raise _DeclinedError


def _moment(value: date) -> exp.Expr:
    """The engine reads it as the column's type. Infinities arrive as the first and last days."""
    if not date.min.year < value.year < date.max.year:
        raise _DeclinedError
    return exp.Literal.string(value.isoformat())


# TODO fold into a docstring (sql.query.source):
# A pinned table as DuckDB scans it.
#
# `duckdb._sources` is private, so DuckDB is held to one minor release. Unlike a pyarrow dataset, a
# source can state its size, which joins are ordered by, and can decline a filter.


Open = Callable[[TableUse, list[str], str | None], Iterator[pa.RecordBatch]]
"""Starts a scan of these columns, with this filter."""


class TableSource(ArrowScanSource):
    schema_is_stable = True

    def __init__(self, use: TableUse, open_scan: Open, *, is_joined: bool) -> None:
        super().__init__(use)
        self.use = use
        self._accepted: dict[str, None] = {}
        self._open = open_scan
        self._rows = use.pinned.whole.plan.estimate_rows() if is_joined else None

    def __arrow_c_schema__(self) -> object:
        return self.use.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Only its presence counts: by it, DuckDB takes the object for Arrow data."""
        return self.stream(None, ())[0]

    @property
    def accepted_filter(self) -> str | None:
        """What DuckDB has left to this table while planning."""
        return " AND ".join(self._accepted) or None

    def rows(self) -> int | None:
        return self._rows

    def accepts(self, predicate: Node) -> bool:
        if self.use.pinned.reading.query == "changes":
            return False  # the engine would give the changes of the filtered table
        if (filter := engine_filter([predicate])) is None:
            return False
        try:
            parsed = parse_filter(filter, self.use.schema)
        except InvalidRequestError:
            return False
        if not self.use.pinned.whole.plan.is_worth_pushing(parsed):
            return False  # DuckDB is far quicker at testing rows
        self._accepted[filter] = None
        return True

    def stream(self, columns: Sequence[int] | None, filters: Sequence[Node]) -> tuple[object, bool]:
        schema = self.use.schema
        if columns is not None:
            schema = pa.schema([schema.field(number) for number in columns])
        filter = engine_filter(filters)
        if filters and filter is None:
            raise InvalidRequestError("the conditions are nested too deeply")
        batches = self._open(self.use, schema.names, filter)
        reader: Any = pa.RecordBatchReader.from_batches(schema, batches)
        return reader.__arrow_c_stream__(), True


class Feeds:
    """The scans of one query, which DuckDB's threads pull from. Close it to stop them."""

    def __init__(
        self, memory: MemoryBudget, control: CancellationToken, *, keeps_columns: bool
    ) -> None:
        self._memory = memory
        self._control = control
        self._keeps_columns = keeps_columns
        self._feeds: list[_Feed] = []
        self.failure: Exception | None = None
        """As it was raised. DuckDB passes on only its text."""

    def open(self, use: TableUse, columns: list[str], filter: str | None) -> "_Feed":
        feed = _Feed(self._batches(use, columns, filter), self._memory)
        self._feeds.append(feed)
        return feed

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _batches(
        self, use: TableUse, columns: list[str], filter: str | None
    ) -> Generator[pa.RecordBatch, None, None]:
        try:
            scan = use.pinned.scan(columns, filter)
            if self._keeps_columns:
                scan = scan.rescan(scan.plan.columns, scan.plan.predicate, cache_columns=True)
            with closing(scan.batches()) as batches:
                for batch in batches:
                    self._control.check()
                    yield batch.select(columns)
        except Exception as error:
            self.failure = self.failure or error
            raise


class _Feed(Iterator[pa.RecordBatch]):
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
