"""Running a resolved query in DuckDB, or only planning it: for its schema, splits or EXPLAIN."""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from hudi_flight.protocol.ipc import empty_batch
from hudi_flight_engine.spi import (
    MemoryBudget,
    ScanSplit,
    child_fields,
    decoded_type,
    replace_infinities,
    with_child_fields,
)
from hudi_flight_server.core.limits import CancellationToken
from hudi_flight_server.sql.casts.comparisons import move_casts_to_constants
from hudi_flight_server.sql.casts.rewriting import may_need_rewriting, rewrite_casts
from hudi_flight_server.sql.catalog.information_source import InformationSource
from hudi_flight_server.sql.pushdown import QueryScans, TableSource
from hudi_flight_server.sql.resolver import InformationUse, ResolvedQuery, TableUse
from hudi_flight_server.sql.sandbox import Sandbox, SandboxPool
from hudi_flight_server.sql.syntax import render

_BATCH_ROWS = 32 * 1024
_BATCH_BYTES = 16 << 20
_MIN_DUCKDB_BYTES = 48 << 20
"""With less, DuckDB cannot even spill."""
_ROW_EXPANSION = 8
"""Hash tables and sorts take up to about this many times the stored size of their rows."""
_MAX_ENDPOINTS = 16


def run_query(
    query: ResolvedQuery,
    sandboxes: SandboxPool,
    cancellation: CancellationToken,
    memory: MemoryBudget,
    *,
    feeds_write: bool,
) -> Generator[pa.RecordBatch, None, None]:
    """Run a query, and yield its result as at least one batch.

    If the result `feeds_write`, every implicit cast in the query is checked.
    """
    with _running(query, sandboxes, cancellation, memory, feeds_write) as (sandbox, _):
        yield from _fetch_result(sandbox, query, feeds_write, _batch_rows(query, memory))


def analyze_query(
    query: ResolvedQuery,
    sandboxes: SandboxPool,
    cancellation: CancellationToken,
    memory: MemoryBudget,
) -> QueryPlan:
    """Run a query without keeping its rows, to learn what each of its steps and scans does."""
    with _running(query, sandboxes, cancellation, memory, False) as (sandbox, sources):
        return QueryPlan(_explain(sandbox, query, "ANALYZE, FORMAT JSON"), sources)


@contextmanager
def _running(
    query: ResolvedQuery,
    sandboxes: SandboxPool,
    cancellation: CancellationToken,
    memory: MemoryBudget,
    feeds_write: bool,
) -> Iterator[tuple[Sandbox, list[TableSource]]]:
    """Reserve a query's memory, and lend a sandbox in which its tables have their rows."""
    for_duckdb, for_scans = _estimate_memory(query, memory)
    scans = QueryScans(memory, cancellation)
    # One reservation for all: scans that waited for their own could wait for this very query.
    size = for_duckdb + for_scans
    # A query that reads no table, such as that of INSERT ... VALUES, need not wait for long ones.
    may_be_long = feeds_write and bool(query.snapshots)
    admission = memory.admit_statement(size, cancellation.check) if may_be_long else nullcontext()
    with admission, memory.reserve(size), closing(scans), sandboxes.borrow() as sandbox:
        sandbox.limit_memory(for_duckdb)
        try:
            with _registered_tables(sandbox, query, scans, cancellation) as sources:
                yield sandbox, sources
        except Exception as error:
            raise (scans.failure or error) from None


def max_duckdb_bytes(memory: MemoryBudget) -> int:
    """The most memory that DuckDB gets for any query, its scans apart."""
    return max(_MIN_DUCKDB_BYTES, memory.limit // 4)


@contextmanager
def _registered_tables(
    sandbox: Sandbox,
    query: ResolvedQuery,
    scans: QueryScans | None,
    cancellation: CancellationToken,
) -> Iterator[list[TableSource]]:
    """Check that the query is allowed, and register its tables for the length of the block.

    Inside, cancelling interrupts DuckDB, and DuckDB's errors become ours.
    """
    connection = sandbox.connection
    sources = {
        name: TableSource(rows, scans, is_joined=len(query.relations) > 1)
        for name, rows in query.relations.items()
        if isinstance(rows, TableUse)
    }
    cancellation.check()
    try:
        with cancellation.interrupting(connection.interrupt):
            sandbox.check_allowed(query.sql, query.relations)
            sandbox.set_caller(query.caller)
            for name, rows in query.relations.items():
                if isinstance(rows, InformationUse):
                    connection.register(name, InformationSource(rows, scans))
                else:
                    connection.register(name, sources.get(name, rows))
            yield list(sources.values())
    except (duckdb.Error, pa.ArrowException, OSError) as error:  # the last two, in mid-stream
        cancellation.check()
        if isinstance(error, duckdb.InternalException | duckdb.FatalException | MemoryError):
            raise
        raise sandbox.translate_error(error, query.names) from None
    for name in query.relations:
        connection.unregister(name)


def _fetch_result(
    sandbox: Sandbox, query: ResolvedQuery, feeds_write: bool, batch_rows: int
) -> Iterator[pa.RecordBatch]:
    connection = sandbox.connection
    relation, names = connection.sql(query.sql), None
    if rewritten := _rewrite(sandbox, query, feeds_write):
        # The columns keep the names that DuckDB gave the expressions as they were written.
        relation, names = connection.sql(rewritten), relation.columns
    with relation.to_arrow_reader(batch_rows) as reader:
        fields = zip(
            _without_dictionaries(reader.schema), names or reader.schema.names, strict=True
        )
        schema = pa.schema([field.with_name(name) for field, name in fields])
        is_empty = True
        for batch in reader:
            is_empty = False
            columns = [replace_infinities(column) for column in batch.columns]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
        if is_empty:
            yield empty_batch(schema)


def _rewrite(sandbox: Sandbox, query: ResolvedQuery, feeds_write: bool) -> str | None:
    """Return the SQL to run in place of a query that DuckDB has bound, if its casts need that."""
    connection, tree, is_changed = sandbox.connection, query.tree, False
    if feeds_write or may_need_rewriting(tree):
        is_changed = rewrite_casts(connection, tree, query.relations, feeds_write=feeds_write)
    if not (move_casts_to_constants(connection, tree, query.relations) or is_changed):
        return None
    sql = render(tree, copy=False)
    sandbox.check_allowed(sql, query.relations)
    return sql


def _explain(sandbox: Sandbox, query: ResolvedQuery, options: str) -> str:
    sandbox.connection.sql(query.sql)  # so that an error is about the query as it was written
    sql = _rewrite(sandbox, query, False) or query.sql
    ((_, steps),) = sandbox.connection.execute(f"EXPLAIN ({options}) {sql}").fetchall()
    return str(steps)


def _estimate_memory(query: ResolvedQuery, memory: MemoryBudget) -> tuple[int, int]:
    """Return the bytes for DuckDB, which spills what does not fit, and those for the scans."""
    size = _ROW_EXPANSION * sum(one.scan.plan.stored_bytes for one in query.snapshots)
    for_duckdb = 0 if query.plain_scan else min(max(size, memory.step_bytes), memory.limit // 4)
    return max(_MIN_DUCKDB_BYTES, for_duckdb), min(size, memory.working_bytes)


def _batch_rows(query: ResolvedQuery, memory: MemoryBudget) -> int:
    """Size the batches of the result, which DuckDB does not count against its limit."""
    stored = max((one.scan.plan.estimate_row_bytes() for one in query.snapshots), default=0)
    batch_bytes = min(memory.step_bytes, _BATCH_BYTES)
    return max(1, min(_BATCH_ROWS, batch_bytes // max(1, _ROW_EXPANSION * stored)))


def _without_dictionaries(schema: pa.Schema) -> pa.Schema:
    # The JDBC driver shows the index of a dictionary, and not its value.
    return pa.schema(map(_decoded_field, schema))


def _decoded_field(field: pa.Field[Any]) -> pa.Field[Any]:
    kind = decoded_type(field.type)
    children = child_fields(kind)
    if (plain := list(map(_decoded_field, children))) != children:
        kind = with_child_fields(kind, plain)
    return field.with_type(kind)


# Planning without running


def find_result_schema(
    query: ResolvedQuery,
    sandboxes: SandboxPool,
    cancellation: CancellationToken,
    memory: MemoryBudget,
) -> pa.Schema:
    """Find a query's schema. It is cached, since clients ask twice: to prepare and to plan."""

    def ask_duckdb() -> _CachedSchema:
        with sandboxes.borrow() as sandbox, _registered_tables(sandbox, query, None, cancellation):
            relation = sandbox.connection.sql(query.sql)
            # The limit would rename columns that share a name.
            empty = relation.limit(0).to_arrow_table().rename_columns(relation.columns)
            return _CachedSchema(_without_dictionaries(empty.schema))

    digest = hashlib.sha256(query.sql.encode())
    for rows in query.relations.values():
        digest.update(rows.schema.serialize().to_pybytes())
    key = "result schema", digest.digest()
    # Outside `get`, whose callers share a load: one client's cancelling must not fail another.
    asked = None if key in memory.cache else ask_duckdb()
    return memory.cache.get(key, lambda: asked or ask_duckdb()).schema


def split_query(
    query: ResolvedQuery,
    sandboxes: SandboxPool,
    cancellation: CancellationToken,
    memory: MemoryBudget,
) -> list[ScanSplit]:
    """Divide a large plain scan among endpoints. Any other query runs whole, and has no splits."""
    # ADBC opens all endpoints at once and reads them in order, so all must fit the budget at once.
    endpoint_bytes = _MIN_DUCKDB_BYTES + memory.working_bytes
    count = min(_MAX_ENDPOINTS, memory.limit // 2 // endpoint_bytes)
    if not query.plain_scan or count < 2 or len(query.plain_scan.scan.plan.splits(count)) < 2:
        return []
    (source,) = explain_query(query, sandboxes, cancellation).sources
    return source.planned.open().plan.splits(count)


def explain_query(
    query: ResolvedQuery, sandboxes: SandboxPool, cancellation: CancellationToken
) -> QueryPlan:
    """Have DuckDB plan a query, and so learn which filters it pushes down to each table."""
    with (
        sandboxes.borrow() as sandbox,
        _registered_tables(sandbox, query, None, cancellation) as sources,
    ):
        return QueryPlan(_explain(sandbox, query, "FORMAT JSON"), sources)


@dataclass(frozen=True)
class QueryPlan:
    """DuckDB's plan for a query, and the query's tables with the filters that they accepted."""

    steps: str
    """As JSON."""
    sources: list[TableSource]


@dataclass(frozen=True)
class _CachedSchema:
    """A schema with the size by which the cache counts it."""

    schema: pa.Schema

    @property
    def nbytes(self) -> int:
        return self.schema.serialize().size
