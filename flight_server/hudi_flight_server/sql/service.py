"""Prepares, plans and runs SQL statements."""

import base64
import json
import uuid
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.flight_sql import IS_COUNT, IS_DUPLICATE, WARNINGS
from hudi_flight.protocol.ipc import check_utf8_names
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_server.core.limits import check_statement
from hudi_flight_server.sql.execution import Execution, RowsChanged, StatementHandler
from hudi_flight_server.sql.parameters import (
    NO_PARAMETERS,
    bind_parameters,
    check_parameters,
    parameter_schema,
    with_samples,
)
from hudi_flight_server.sql.request_id import EXAMPLE, explain_unknown_outcome, find_request_id
from hudi_flight_server.sql.statements import kind_of
from hudi_flight_server.sql.syntax import parse_statement


@dataclass(frozen=True)
class StatementHandle:
    sql: str = ""
    rows: pa.Table = field(default_factory=lambda: NO_PARAMETERS)
    """The parameters. With no SQL, the result of a statement that has run already."""
    parts: dict[str, str] = field(default_factory=dict)
    """The snapshots that a ticket pins, and the computed times that chose them."""
    run: str = ""
    """What the tickets of one GetFlightInfo share, and are cancelled by."""

    def encode(self) -> bytes:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema) as writer:
            writer.write_table(self.rows)
        rows = base64.b64encode(sink.getvalue().to_pybytes()).decode()
        return json.dumps([self.sql, rows, self.parts, self.run]).encode()

    @classmethod
    def decode(cls, raw: bytes) -> "StatementHandle":
        try:
            sql, encoded, parts, run = json.loads(raw)
            if not all(isinstance(text, str) for text in (sql, run, *parts.values())):
                raise ValueError("expected text")
            sql.encode()
            rows = pa.ipc.open_stream(base64.b64decode(encoded)).read_all()
            check_utf8_names(rows.schema)
            rows.validate(full=True)
        except (ValueError, TypeError, AttributeError, RecursionError, OSError, pa.ArrowException):
            raise InvalidRequestError("the statement handle is malformed") from None
        return cls(sql, rows, parts, run)


_COUNT = pa.schema({"count": pa.int64()}, {IS_COUNT: b"true"})


def describe(execution: Execution, sql: str) -> tuple[pa.Schema | None, pa.Schema]:
    """The schema of the result, or None for a count; and that of the parameters."""
    tree = _parse(execution, sql)
    kind = kind_of(tree)
    parameters = parameter_schema(execution, tree)
    sample = with_samples(tree, parameters) if parameters else tree
    return kind.schema(execution, sample) if kind else execution.result_schema(sample), parameters


def result_schema(execution: Execution, sql: str) -> pa.Schema:
    return describe(execution, sql)[0] or _COUNT


def plan(execution: Execution, handle: StatementHandle) -> tuple[pa.Schema, list[StatementHandle]]:
    """The schema and the tickets. All but queries run now, since a ticket may never be used."""
    tree = _parsed(execution, handle)
    if kind := kind_of(tree):
        result = _run(execution, kind, tree, handle)
        rows = _count_of(result) if isinstance(result, RowsChanged) else result
        return rows.schema, [StatementHandle(rows=rows)]
    schema, shares = execution.endpoints(_bound(tree, handle))
    run = uuid.uuid4().hex
    return schema, [replace(handle, parts=parts, run=run) for parts in shares]


def fetch(execution: Execution, ticket: StatementHandle) -> Generator[pa.RecordBatch, None, None]:
    """At least one batch. Whatever the ticket says, only a query runs."""
    if not ticket.sql:
        yield from ticket.rows.to_batches() or [pa.RecordBatch.from_pylist([], ticket.rows.schema)]
        return
    tree = _parsed(execution, ticket)
    if kind_of(tree):
        raise InvalidRequestError("the ticket is not that of a query")
    yield from execution.batches(_bound(tree, ticket))


def update(execution: Execution, handle: StatementHandle) -> int:
    """The count of rows. A result that was not asked for is thrown away."""
    tree = _parsed(execution, handle)
    if kind := kind_of(tree):
        result = _run(execution, kind, tree, handle)
        return result.count if isinstance(result, RowsChanged) else 0
    with closing(execution.batches(_bound(tree, handle))) as batches:
        for _ in batches:
            pass
    return 0


def _run(
    execution: Execution, kind: StatementHandler, tree: exp.Expr, handle: StatementHandle
) -> RowsChanged | pa.Table:
    request = find_request_id(handle.sql, handle.rows)
    with explain_unknown_outcome(request.id, f"begins with {EXAMPLE}"):
        return kind.run(replace(execution, request=request, is_change=True), tree, handle.rows)


def _count_of(changed: RowsChanged) -> pa.Table:
    notes = {IS_COUNT: b"true"}
    if changed.warnings:
        notes[WARNINGS] = json.dumps(changed.warnings).encode()
    if changed.duplicate:
        notes[IS_DUPLICATE] = b"true"
    return pa.table([[changed.count]], schema=_COUNT.with_metadata(notes))


def _bound(tree: exp.Expr, handle: StatementHandle) -> exp.Expr:
    return bind_parameters(tree, handle.rows) if handle.rows.num_columns else tree


def _parse(execution: Execution, sql: str) -> exp.Expr:
    check_statement(sql, execution.tables.session.settings)
    return parse_statement(sql)


def _parsed(execution: Execution, handle: StatementHandle) -> exp.Expr:
    tree = _parse(execution, handle.sql)
    check_parameters(tree, handle.rows)
    return tree
