"""Prepares, plans and runs SQL statements."""

import base64
import json
import uuid
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.flight_sql import IS_COUNT, IS_DUPLICATE, WARNINGS
from hudi_flight.protocol.ipc import check_utf8_names, split_batch
from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import InvalidRequestError, TooLargeError
from hudi_flight_engine.spi import read_whole
from hudi_flight_server.core.limits import check_statement
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.sql.cancellation import CancellationToken
from hudi_flight_server.sql.execution import Execution, RowsChanged, StatementHandler
from hudi_flight_server.sql.parameters import (
    NO_PARAMETERS,
    bind_parameters,
    check_parameters,
    normalize_parameters,
    parameter_schema,
    with_samples,
)
from hudi_flight_server.sql.request_id import EXAMPLE, explain_unknown_outcome, find_request_id
from hudi_flight_server.sql.sandbox import SandboxPool
from hudi_flight_server.sql.statements import kind_of
from hudi_flight_server.sql.syntax import parse_statement
from hudi_flight_server.sql.tables import StatementTables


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


_MAX_CANCELLED_RUNS = 1024
_COUNT = pa.schema({"count": pa.int64()}, {IS_COUNT: b"true"})


class SqlEngine:
    """Runs SQL for any transport. A server has one, which owns the DuckDB sandboxes."""

    def __init__(self, runtime: Runtime) -> None:
        self._sandboxes = SandboxPool(runtime.workers)
        self._cancelled: deque[str] = deque(maxlen=_MAX_CANCELLED_RUNS)

    def close(self) -> None:
        self._sandboxes.close()

    def describe(self, session: Session, sql: str) -> tuple[pa.Schema | None, pa.Schema]:
        """Return the schema of the result, or None for a count; and that of the parameters."""
        execution = self._execution(session)
        tree = _parse(execution, sql)
        kind = kind_of(tree)
        parameters = parameter_schema(execution, tree)
        sample = with_samples(tree, parameters) if parameters else tree
        result = kind.schema(execution, sample) if kind else execution.result_schema(sample)
        return result, parameters

    def result_schema(self, session: Session, sql: str) -> pa.Schema:
        return self.describe(session, sql)[0] or _COUNT

    def plan(
        self, session: Session, handle: StatementHandle
    ) -> tuple[pa.Schema, list[StatementHandle]]:
        """Return the schema and tickets. All but queries run now, as a ticket may go unused."""
        execution = self._execution(session)
        tree = _parsed(execution, handle)
        if kind := kind_of(tree):
            result = _run(execution, kind, tree, handle)
            rows = _count_of(result) if isinstance(result, RowsChanged) else result
            return rows.schema, [StatementHandle(rows=rows)]
        schema, shares = execution.endpoints(_bound(tree, handle))
        run = uuid.uuid4().hex
        return schema, [replace(handle, parts=parts, run=run) for parts in shares]

    def fetch(
        self, session: Session, ticket: StatementHandle
    ) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Return a ticket's schema, and its rows in batches that fit one message each."""
        execution = self._execution(session, ticket)
        batches = _ticket_batches(execution, ticket)
        first = next(batches)
        return first.schema, _send_batches(session, execution.cancellation, first, batches)

    def update(self, session: Session, handle: StatementHandle) -> int:
        """Run a statement and return its count of rows. Any other result is thrown away."""
        execution = self._execution(session)
        tree = _parsed(execution, handle)
        if kind := kind_of(tree):
            result = _run(execution, kind, tree, handle)
            return result.count if isinstance(result, RowsChanged) else 0
        with closing(execution.batches(_bound(tree, handle))) as batches:
            for _ in batches:
                pass
        return 0

    def cancel(self, ticket: StatementHandle) -> bool:
        """Stop all tickets that were planned with this one. Return False if it is no query's."""
        if ticket.run:
            self._cancelled.append(ticket.run)
        return bool(ticket.run)

    def _execution(self, session: Session, ticket: StatementHandle | None = None) -> Execution:
        run, parts = (ticket.run, ticket.parts) if ticket else ("", None)
        cancellation = CancellationToken(
            session.settings.sql_timeout, lambda: run in self._cancelled or session.is_cancelled()
        )
        return Execution(StatementTables(session, parts), cancellation, self._sandboxes)


def receive_parameters(session: Session, upload: Upload) -> pa.Table:
    """Receive a statement's rows of parameters, which must fit in memory."""
    rows = upload.receive_until_close()
    if rows.nbytes > session.runtime.memory.step_bytes:
        raise TooLargeError("the parameters are too large; send fewer rows, or use bulk ingest")
    return normalize_parameters(read_whole(rows))


def _ticket_batches(
    execution: Execution, ticket: StatementHandle
) -> Generator[pa.RecordBatch, None, None]:
    """Yield at least one batch. Whatever the ticket says, only a query runs."""
    if not ticket.sql:
        yield from ticket.rows.to_batches() or [pa.RecordBatch.from_pylist([], ticket.rows.schema)]
        return
    tree = _parsed(execution, ticket)
    if kind_of(tree):
        raise InvalidRequestError("the ticket is not that of a query")
    yield from execution.batches(_bound(tree, ticket))


def _send_batches(
    session: Session,
    cancellation: CancellationToken,
    first: pa.RecordBatch,
    rest: Generator[pa.RecordBatch, None, None],
) -> Iterator[pa.RecordBatch]:
    with closing(rest):
        for batch in chain.from_iterable(map(split_batch, chain([first], rest))):
            cancellation.check()
            session.context.count("sent", batch)
            with cancellation.paused(), session.watchdog.waiting_for_client(rest.close):
                yield batch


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
