"""The entry point of SQL: `SqlRunner`, which a transport calls to plan and run statements.

A query takes two calls. `plan` chooses its snapshots and returns tickets, and `fetch` runs one of
those. A ticket holds the text, the parameters and the snapshots, so any server can take it. Every
other statement runs at once. To add a kind of statement, add its function to `_HANDLERS`.
"""

from __future__ import annotations

import base64
import json
import uuid
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, field, replace
from functools import wraps
from itertools import chain
from typing import Any, ParamSpec, TypeVar

import pyarrow as pa
from sqlglot import exp

from hudi_flight.protocol.connections import parse_transaction_statement
from hudi_flight.protocol.ipc import check_utf8_names, empty_batch
from hudi_flight.protocol.requests import BY_NAME, IS_COUNT, IS_DUPLICATE, WARNINGS
from hudi_flight_engine import Runtime
from hudi_flight_engine.errors import (
    HistoryExpiredError,
    InvalidRequestError,
    TooLargeError,
    UnsupportedError,
)
from hudi_flight_engine.spi import ScanSplit, SnapshotsDisagreeError, Spool, read_whole
from hudi_flight_server.core.catalog_file import View
from hudi_flight_server.core.connections import Scope
from hudi_flight_server.core.limits import CancellationToken, check_statement
from hudi_flight_server.core.session import Session
from hudi_flight_server.core.upload import Upload
from hudi_flight_server.core.warehouse import DEFAULT_SCHEMA
from hudi_flight_server.sql import grammar, utility
from hudi_flight_server.sql.catalog import statements as catalog
from hudi_flight_server.sql.catalog.listing import CatalogListing
from hudi_flight_server.sql.ddl.alter import run_alter_table, run_rename_table
from hudi_flight_server.sql.ddl.create import run_create_table
from hudi_flight_server.sql.ddl.drop import run_drop_table, run_undrop_table
from hudi_flight_server.sql.dml.statement import run_dml, run_truncate
from hudi_flight_server.sql.execution import (
    REQUEST_ID_EXAMPLE,
    Execution,
    RowsChanged,
    explain_unknown_outcome,
    find_request_id,
)
from hudi_flight_server.sql.explain import run_explain
from hudi_flight_server.sql.parameters import (
    NO_PARAMETERS,
    bind_nulls,
    bind_parameters,
    check_parameter_count,
    infer_parameter_schema,
    normalize_parameters,
)
from hudi_flight_server.sql.sandbox import SandboxPool
from hudi_flight_server.sql.scope import name_temporary_table, qualify_names, run_use
from hudi_flight_server.sql.syntax import Explain, is_query, parameter_names, parse_statement
from hudi_flight_server.sql.tables import QuerySnapshots, StatementTables, TableRead
from hudi_flight_server.sql.transactions import (
    TransactionStatement,
    join_transaction,
    run_transaction_statement,
)

_HANDLERS: dict[type[exp.Expr], Callable[[Execution, Any, pa.Table], RowsChanged | pa.Table]] = {
    exp.Insert: run_dml,
    exp.Update: run_dml,
    exp.Delete: run_dml,
    exp.Merge: run_dml,
    grammar.DropPartition: run_dml,
    exp.TruncateTable: run_truncate,
    grammar.Create: run_create_table,
    grammar.Alter: run_alter_table,
    grammar.Rename: run_rename_table,
    exp.Drop: run_drop_table,
    grammar.Undrop: run_undrop_table,
    exp.Use: run_use,
    TransactionStatement: run_transaction_statement,
    grammar.CallProcedure: utility.run_call,
    grammar.ShowCreate: utility.run_show_create,
    exp.Describe: utility.run_describe,
    Explain: run_explain,
    **catalog.HANDLERS,
}
"""What runs each statement that is not a query, given its tree and its rows of parameters.

A result with rows must be small, since it travels in a ticket.
"""

_COUNT_SCHEMA = pa.schema({"count": pa.int64()}, {IS_COUNT: b"true"})
_MAX_CANCELLED_RUNS = 1024
_ARGUMENT_PREFIX = "value of "
_VIEW_PREFIX = "view "
_MAX_RESTARTS = 20

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _starting_over(run: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a statement start over when its snapshots disagree, which shows before it writes."""

    @wraps(run)
    def run_until_they_agree(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        for _ in range(_MAX_RESTARTS):
            with suppress(SnapshotsDisagreeError):
                return run(*arguments, **options)
        return run(*arguments, **options)

    return run_until_they_agree


class SqlRunner:
    """Runs SQL for any transport. A server has one, which owns the DuckDB sandboxes."""

    def __init__(self, runtime: Runtime) -> None:
        self._sandboxes = SandboxPool(runtime.workers)
        self._cancelled: deque[str] = deque(maxlen=_MAX_CANCELLED_RUNS)

    def close(self) -> None:
        self._sandboxes.close()

    @_starting_over
    def describe(
        self, session: Session, handle: StatementHandle
    ) -> tuple[pa.Schema | None, pa.Schema]:
        """Return a statement's result schema, or None for a count, and that of its parameters."""
        execution, tree = self._begin(session), _parse(session, handle)
        _check_supported(tree)
        parameters = infer_parameter_schema(execution, tree)
        if is_query(tree):
            query = bind_nulls(tree, parameters) if parameters else tree
            return execution.result_schema(query), parameters
        if isinstance(tree, grammar.CallProcedure):
            return utility.call_schema(tree), parameters
        return (utility.RESULT_SCHEMAS | catalog.RESULT_SCHEMAS).get(type(tree)), parameters

    def result_schema(self, session: Session, handle: StatementHandle) -> pa.Schema:
        """Return the schema of what `fetch` would give for a statement."""
        return self.describe(session, handle)[0] or _COUNT_SCHEMA

    @_starting_over
    def plan(
        self, session: Session, handle: StatementHandle
    ) -> tuple[pa.Schema, list[StatementHandle]]:
        """Return a statement's result schema, and the tickets by which to fetch the result.

        Anything but a query runs now, since its ticket may never be used.
        """
        execution, tree = self._begin(session), _parse_handle(session, handle)
        if not is_query(tree):
            result = _run_statement(execution, tree, handle)
            rows = _count_table(result) if isinstance(result, RowsChanged) else result
            return rows.schema, [StatementHandle(rows=rows)]
        schema, endpoints = execution.plan_endpoints(_bind_query(tree, handle))
        ticket = replace(
            handle,
            run=uuid.uuid4().hex,
            scope=session.connection.scope,
            transaction_id=session.transaction_id,
        )
        return schema, [replace(ticket, snapshots=one) for one in endpoints]

    def fetch(
        self, session: Session, ticket: StatementHandle
    ) -> tuple[pa.Schema, Generator[pa.RecordBatch, None, None]]:
        """Return a ticket's schema, and its rows in batches that fit one message each."""
        execution = self._begin(session, ticket)
        try:
            first = next(batches := _read_ticket(execution, ticket))
        except HistoryExpiredError:  # a table that was swapped out just now is found in the trash
            execution = self._begin(session, ticket)
            first = next(batches := _read_ticket(execution, ticket))
        return first.schema, _send_batches(session, execution.cancellation, first, batches)

    @_starting_over
    def update(self, session: Session, handle: StatementHandle) -> int:
        """Run a statement and return its count of rows. Any other result is thrown away."""
        execution, tree = self._begin(session), _parse_handle(session, handle)
        if not is_query(tree):
            result = _run_statement(execution, tree, handle)
            return result.count if isinstance(result, RowsChanged) else 0
        with closing(execution.batches(_bind_query(tree, handle))) as batches:
            for _ in batches:
                pass
        return 0

    def list_catalog(self, session: Session) -> CatalogListing:
        return self._begin(session).listing

    def cancel(self, ticket: StatementHandle) -> bool:
        """Stop all tickets that were planned with this one. Return False if it is no query's."""
        if ticket.run:
            self._cancelled.append(ticket.run)
        return bool(ticket.run)

    def _begin(self, session: Session, ticket: StatementHandle | None = None) -> Execution:
        session.connection.allows_temporary_tables = True
        run, planned = (ticket.run, ticket.snapshots) if ticket else ("", None)
        cancellation = CancellationToken(
            session.settings.sql_timeout, lambda: run in self._cancelled or session.is_cancelled()
        )
        return Execution(StatementTables(session, planned), cancellation, self._sandboxes)


def receive_parameters(session: Session, upload: Upload) -> pa.Table:
    """Receive a statement's rows of parameters, which must fit in memory."""
    return _load_parameters(session, upload.receive_until_close())


def bind_upload(session: Session, handle: StatementHandle, upload: Upload) -> StatementHandle:
    """Bind the parameters of an upload that states its own end, by name if they have names."""
    check_statement(handle.sql, session.settings)
    names = parameter_names(parse_statement(handle.sql))
    sent = upload.receive_until_end(None)
    rows = _load_parameters(session, sent)
    if not names and BY_NAME in (sent.schema.metadata or {}):
        raise InvalidRequestError("the values have names, but the statement has no $name")
    for name in names:
        if rows.column_names.count(name) != 1:
            raise InvalidRequestError(f'the parameter ${name} needs one value named "{name}"')
    return replace(handle, rows=rows.select(names) if names else rows)


def _load_parameters(session: Session, rows: Spool) -> pa.Table:
    if rows.nbytes > session.runtime.memory.step_bytes:
        raise TooLargeError("the parameters are too large; send fewer rows, or use bulk ingest")
    return normalize_parameters(read_whole(rows))


def _parse(session: Session, handle: StatementHandle, *, is_ticket: bool = False) -> exp.Expr:
    """Parse a statement, qualify its names, and join its transaction."""
    check_statement(handle.sql, session.settings)
    if handle.transaction_id:
        session.join_transaction(handle.transaction_id)
    if verb := parse_transaction_statement(handle.sql):
        return TransactionStatement(this=exp.Var(this=verb))
    if not is_ticket:  # which is read as it was planned, whatever its connection has begun
        join_transaction(session)
    tree, connection = parse_statement(handle.sql), session.connection
    if handle.scope is not None:
        connection.scope = handle.scope
    qualify_names(tree, connection.scope)
    return tree


def _parse_handle(
    session: Session, handle: StatementHandle, *, is_ticket: bool = False
) -> exp.Expr:
    tree = _parse(session, handle, is_ticket=is_ticket)
    check_parameter_count(tree, handle.rows)
    _check_supported(tree)
    return tree


def _check_supported(tree: exp.Expr) -> None:
    if is_query(tree) or type(tree) in _HANDLERS:
        return
    if isinstance(tree, exp.Condition | exp.Alias):
        raise InvalidRequestError("syntax error: expected a statement, such as SELECT")
    word = tree.name if isinstance(tree, exp.Command) else tree.key
    raise UnsupportedError(
        f"this server does not support this {word.upper()} statement; "
        "use one that the SQL reference lists"
    )


def _bind_query(tree: exp.Expr, handle: StatementHandle) -> exp.Expr:
    return bind_parameters(tree, handle.rows) if handle.rows.num_columns else tree


def _run_statement(
    execution: Execution, tree: exp.Expr, handle: StatementHandle
) -> RowsChanged | pa.Table:
    if tree.meta.get(grammar.IS_TEMPORARY):  # not when it is prepared, which may be a first call
        name_temporary_table(execution.tables.session, tree)
    request = find_request_id(handle.sql, handle.rows)
    execution = replace(execution, request=request, feeds_write=True)
    with explain_unknown_outcome(request.id, f"begins with {REQUEST_ID_EXAMPLE}"):
        return _HANDLERS[type(tree)](execution, tree, handle.rows)


def _count_table(changed: RowsChanged) -> pa.Table:
    metadata = {IS_COUNT: b"true"}
    if changed.warnings:
        metadata[WARNINGS] = json.dumps(changed.warnings).encode()
    if changed.duplicate:
        metadata[IS_DUPLICATE] = b"true"
    return pa.table([[changed.count]], schema=_COUNT_SCHEMA.with_metadata(metadata))


def _read_ticket(
    execution: Execution, ticket: StatementHandle
) -> Generator[pa.RecordBatch, None, None]:
    """Yield at least one batch. Whatever the ticket says, only a query runs."""
    if not ticket.sql:
        yield from ticket.rows.to_batches() or [empty_batch(ticket.rows.schema)]
        return
    tree = _parse_handle(execution.tables.session, ticket, is_ticket=True)
    if not is_query(tree):
        raise InvalidRequestError("the ticket is not that of a query")
    yield from execution.batches(_bind_query(tree, ticket))


def _send_batches(
    session: Session,
    cancellation: CancellationToken,
    first: pa.RecordBatch,
    rest: Generator[pa.RecordBatch, None, None],
) -> Generator[pa.RecordBatch, None, None]:
    """Hand out a result. While the client holds it up, only the watchdog's clock runs."""
    with closing(rest):
        pieces = (session.context.split_batch(batch, None) for batch in chain([first], rest))
        for batch in chain.from_iterable(pieces):
            cancellation.check()
            session.context.count("sent", batch)
            with cancellation.paused(), session.watchdog.waiting_for_client(rest.close):
                yield batch


@dataclass(frozen=True)
class StatementHandle:
    """A prepared statement or a ticket. It holds all that it stands for, so any server will do."""

    sql: str = ""
    rows: pa.Table = field(default_factory=lambda: NO_PARAMETERS)
    """The parameters. With no SQL, the result of a statement that has run already."""
    snapshots: QuerySnapshots = field(default_factory=QuerySnapshots)
    """What a ticket's query was planned on."""
    run: str = ""
    """A prepared statement's id, or that which the tickets of one `plan` are cancelled by."""
    scope: Scope | None = None
    """What its names meant when it was prepared or planned. None for a statement's bare text."""
    transaction_id: str | None = None

    def encode(self) -> bytes:
        """Serialise it for a client. This is the only place where a query's snapshots are text."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema) as writer:
            writer.write_table(self.rows)
        rows = base64.b64encode(sink.getvalue().to_pybytes()).decode()
        fields = [self.sql, rows, _encode_snapshots(self.snapshots), self.run]
        # An earlier release refuses further fields, as it must if they matter.
        if (scope := self.scope or Scope()) != Scope() or self.transaction_id:
            fields += [self.transaction_id or "", scope.schema, *scope.temporary_tables]
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, raw: bytes) -> StatementHandle:
        """Read what `encode` gave. It comes from a client, so nothing in it is trusted."""
        try:
            sql, encoded_rows, texts, run, *names = json.loads(raw)
            if not all(isinstance(text, str) for text in (sql, run, *texts.values(), *names)):
                raise ValueError("expected text")
            "".join([sql, *names]).encode()  # fails for a lone surrogate
            rows = pa.ipc.open_stream(base64.b64decode(encoded_rows)).read_all()
            check_utf8_names(rows.schema)
            rows.validate(full=True)
            snapshots = _decode_snapshots(texts)
            transaction_id, schema, *tables = names or ("", DEFAULT_SCHEMA)
        except (ValueError, TypeError, AttributeError, RecursionError, OSError, pa.ArrowException):
            raise InvalidRequestError("the statement handle is malformed") from None
        return cls(sql, rows, snapshots, run, Scope(schema, tuple(tables)), transaction_id or None)


def _encode_snapshots(snapshots: QuerySnapshots) -> dict[str, str]:
    splits = {json.dumps(astuple(read)): str(split) for read, split in snapshots.splits.items()}
    arguments = {_ARGUMENT_PREFIX + sql: value for sql, value in snapshots.arguments.items()}
    views = {_VIEW_PREFIX + name: json.dumps(vars(one)) for name, one in snapshots.views.items()}
    return splits | arguments | views


def _decode_snapshots(texts: dict[str, str]) -> QuerySnapshots:
    snapshots = QuerySnapshots()
    for key, text in texts.items():
        if key.startswith(_ARGUMENT_PREFIX):
            snapshots.arguments[key.removeprefix(_ARGUMENT_PREFIX)] = text
        elif key.startswith(_VIEW_PREFIX):
            snapshots.views[key.removeprefix(_VIEW_PREFIX)] = View.from_fields(json.loads(text))
        else:
            snapshots.splits[TableRead(*json.loads(key))] = ScanSplit.parse(text)
    return snapshots
