"""Runs a resolved query in a sandbox, within the memory budget and the time limit."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass

import duckdb
import pyarrow as pa

from hudi_flight_engine import Runtime, Scan
from hudi_flight_engine.spi import Cache, MemoryBudget, decoded_type, replace_infinities
from hudi_flight_server.sql.cancellation import CancellationToken
from hudi_flight_server.sql.casts.rewriting import may_need_rewriting, rewritten
from hudi_flight_server.sql.pushdown import Feeds, Open, TableSource
from hudi_flight_server.sql.resolver import Resolved, TableUse
from hudi_flight_server.sql.sandbox import Sandbox, SandboxPool, admit
from hudi_flight_server.sql.tables import TableSnapshot

_BATCH_ROWS = 32 * 1024
_BATCH_BYTES = 16 << 20
_LEAST_BYTES = 48 << 20
"""With less, DuckDB cannot even spill."""
_GROWTH = 8
"""Hash tables and sorts take up to about this many times the stored size of their rows."""


def result_schema(query: Resolved, sandboxes: SandboxPool, control: CancellationToken) -> pa.Schema:
    with sandboxes.borrowed() as sandbox, loaded(sandbox, query, no_rows, control):
        relation = sandbox.connection.sql(query.sql)
        # The limit would rename columns that share a name.
        empty = relation.limit(0).to_arrow_table().rename_columns(relation.columns)
        return _portable(empty.schema)


def result_batches(
    query: Resolved,
    sandboxes: SandboxPool,
    control: CancellationToken,
    runtime: Runtime,
    is_written: bool,
) -> Generator[pa.RecordBatch, None, None]:
    memory = runtime.memory
    for_duckdb, for_scans = _needs(query, memory)
    feeds = Feeds(memory, control, keeps_columns=not query.plain_scan)
    # One reservation for all: scans that waited for their own could wait for this very query.
    size = for_duckdb + for_scans
    admission = memory.admit_statement(size, control.check) if is_written else nullcontext()
    with admission, memory.reserve(size), closing(feeds), sandboxes.borrowed() as sandbox:
        sandbox.limit_memory(for_duckdb)
        try:
            with loaded(sandbox, query, feeds.open, control):
                yield from _read(sandbox.connection, query, is_written, _batch_rows(query, memory))
        except Exception as error:
            raise (feeds.failure or error) from None


@contextmanager
def loaded(
    sandbox: Sandbox, query: Resolved, open_scan: Open, control: CancellationToken
) -> Iterator[list[TableSource]]:
    """The query is admitted and its tables are in place. DuckDB's errors become ours."""
    connection = sandbox.connection
    sources = {
        name: TableSource(rows, open_scan, is_joined=len(query.relations) > 1)
        for name, rows in query.relations.items()
        if isinstance(rows, TableUse)
    }
    control.check()
    try:
        with control.interrupting(connection.interrupt):
            admit(connection, query.sql, query.relations)
            for name, rows in query.relations.items():
                connection.register(name, sources.get(name, rows))
            yield list(sources.values())
    except (duckdb.Error, pa.ArrowException, OSError) as error:  # the last two, in mid-stream
        control.check()
        if isinstance(error, duckdb.InternalException | duckdb.FatalException | MemoryError):
            raise
        raise sandbox.explain(error, query.names) from None
    for name in query.relations:
        connection.unregister(name)


def max_duckdb_bytes(memory: MemoryBudget) -> int:
    """By DuckDB for any query, its scans apart."""
    return max(_LEAST_BYTES, memory.limit // 4)


def most_bytes_of_plain_scan(memory: MemoryBudget) -> int:
    return _LEAST_BYTES + memory.working_bytes


def _read(
    connection: duckdb.DuckDBPyConnection, query: Resolved, is_written: bool, rows: int
) -> Iterator[pa.RecordBatch]:
    relation = connection.sql(query.sql)
    names = None
    if (is_written or may_need_rewriting(query.tree)) and (
        sql := rewritten(connection, query.tree, query.relations, is_written=is_written)
    ):
        admit(connection, sql, query.relations)
        relation, names = connection.sql(sql), relation.columns
    with relation.to_arrow_reader(rows) as reader:
        fields = zip(_portable(reader.schema), names or reader.schema.names, strict=True)
        schema = pa.schema([field.with_name(name) for field, name in fields])
        is_empty = True
        for batch in reader:
            is_empty = False
            columns = [replace_infinities(column) for column in batch.columns]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
        if is_empty:
            yield pa.RecordBatch.from_pylist([], schema)


def _batch_rows(query: Resolved, memory: MemoryBudget) -> int:
    """DuckDB does not count a batch of the result against its limit."""
    row_bytes = _GROWTH * max(
        (use.pinned.whole.plan.estimate_row_bytes() for use in query.uses), default=0
    )
    return max(1, min(_BATCH_ROWS, min(memory.step_bytes, _BATCH_BYTES) // max(1, row_bytes)))


def _needs(query: Resolved, memory: MemoryBudget) -> tuple[int, int]:
    """The bytes for DuckDB, which spills what does not fit, and those for the scans."""
    size = _GROWTH * sum(use.pinned.whole.plan.stored_bytes for use in query.uses)
    for_duckdb = 0 if query.plain_scan else min(max(size, memory.step_bytes), memory.limit // 4)
    return max(_LEAST_BYTES, for_duckdb), min(size, memory.working_bytes)


def _portable(schema: pa.Schema) -> pa.Schema:
    """The JDBC driver shows the index of a dictionary, and not its value."""
    return pa.schema([field.with_type(decoded_type(field.type)) for field in schema])


def no_rows(use: TableUse, columns: list[str], filter: str | None) -> Iterator[pa.RecordBatch]:
    return iter(())


_MOST_ENDPOINTS = 16


@dataclass(frozen=True)
class PlannedScan:
    pinned: TableSnapshot
    filter: str | None

    def pruned(self) -> Scan:
        return self.pinned.scan(filter=self.filter)


@dataclass(frozen=True)
class Plan:
    text: str
    scans: list[PlannedScan]


def plan_query(query: Resolved, sandboxes: SandboxPool, control: CancellationToken) -> Plan:
    with sandboxes.borrowed() as sandbox, loaded(sandbox, query, no_rows, control) as sources:
        rows = sandbox.connection.execute(f"EXPLAIN {query.sql}").fetchall()
    scans = [PlannedScan(one.use.pinned, one.accepted_filter) for one in sources]
    return Plan("\n".join(text for _, text in rows), scans)


def share_plain_scan(
    query: Resolved, sandboxes: SandboxPool, control: CancellationToken, memory: MemoryBudget
) -> list[dict[str, str]]:
    """For each endpoint, the part of the table that it reads. Other queries are not shared out."""
    # ADBC opens all endpoints at once and reads them in order, so all must fit the budget at once.
    most = min(_MOST_ENDPOINTS, memory.limit // 2 // most_bytes_of_plain_scan(memory))
    if not (pinned := query.plain_scan) or most < 2 or len(pinned.whole.plan.splits(most)) < 2:
        return [{}]
    (scan,) = plan_query(query, sandboxes, control).scans
    return [{pinned.reading.key: str(part)} for part in scan.pruned().plan.splits(most)]


@dataclass(frozen=True)
class _Known:
    schema: pa.Schema

    @property
    def nbytes(self) -> int:
        return self.schema.serialize().size


def known_schema(
    query: Resolved, sandboxes: SandboxPool, control: CancellationToken, cache: Cache
) -> pa.Schema:
    def describe() -> _Known:
        return _Known(result_schema(query, sandboxes, control))

    key = "result schema", _digest(query)
    # Outside `get`, whose callers share a load: one client's cancelling must not fail another.
    fresh = None if key in cache else describe()
    return cache.get(key, lambda: fresh or describe()).schema


def _digest(query: Resolved) -> bytes:
    """Of all that the result's schema depends on."""
    digest = hashlib.sha256(query.sql.encode())
    for rows in query.relations.values():
        digest.update(rows.schema.serialize().to_pybytes())
    return digest.digest()
