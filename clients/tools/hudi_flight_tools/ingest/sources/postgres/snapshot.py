"""Reads whole tables as they were at one position of the log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
import pyarrow as pa
from psycopg.sql import SQL, Identifier
from pyarrow import csv

from hudi_flight_tools.ingest.decoding.storable import LossPolicy
from hudi_flight_tools.ingest.errors import IngestError
from hudi_flight_tools.ingest.sources.postgres.catalog import SourceTable, describe_tables
from hudi_flight_tools.ingest.sources.postgres.source import (
    ENCODING_ERRORS,
    Source,
    SourceConnection,
    parse_lsn,
)
from hudi_flight_tools.ingest.sources.postgres.stream import CopyOut

_BATCH_BYTES = 2 << 20
_BATCH_SECONDS = 0.5


class DefinitionChangedError(Exception):
    """The source's tables are no longer as the ingest planned for, so it must plan again."""


class Snapshot:
    """A transaction that sees just the commits before `position`, where the log takes over."""

    def __init__(self, source: Source, connection: SourceConnection) -> None:
        """Take the snapshot on a replication connection. It lasts until that is closed."""
        self._source, self._connection = source, connection
        self._copy: CopyOut | None = None
        slot = f"hudi_flight_copy_{os.urandom(8).hex()}"
        connection.execute("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        create = f"CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput USE_SNAPSHOT"
        self.position = parse_lsn(connection.execute(create).fetchall()[0].consistent_point)

    @contextmanager
    def locking(self, table: SourceTable) -> Iterator[SourceTable]:
        """Keep a table from being altered, and give its definition in the snapshot."""
        self._connection.execute("SAVEPOINT copying")
        self._connection.execute(f"LOCK TABLE {_rows_of(table)} IN ACCESS SHARE MODE")
        then, now = (
            describe_tables(connection, [table.oid], self._source.name).tables.get(table.name)
            for connection in (self._connection, self._source.connection)
        )
        # A table that was rewritten or truncated after the snapshot looks empty in it.
        if then is None or then != now:
            raise DefinitionChangedError
        try:
            yield then
        except ENCODING_ERRORS as error:
            raise IngestError(
                f"a value of {table.name} is not UTF-8: {error.diag.message_primary}. "
                "Change that row in the source, or leave the table out of --tables"
            ) from None
        self._connection.execute("ROLLBACK TO SAVEPOINT copying")  # which releases the lock

    def cancel_read(self) -> None:
        """Give up the rest of a table's rows, so that it can be read again under the same lock."""
        if self._copy and not self._copy.has_ended:
            self._connection.cancel_safe()
            with suppress(psycopg.errors.QueryCanceled):
                while not self._copy.has_ended:
                    self._copy.receive(_BATCH_BYTES, _BATCH_SECONDS)
        self._connection.execute("ROLLBACK TO SAVEPOINT reading")

    def estimate_rows(self, table: SourceTable) -> int | None:
        """Return the planner's count of a table's rows, if it has one."""
        oids = ",".join(str(one.oid) for one in table.partitions)
        query = f"SELECT sum(greatest(reltuples, 0)) FROM pg_class WHERE oid = ANY ('{{{oids}}}')"
        return int(self._connection.execute(query).fetchall()[0].sum or 0) or None

    def read(self, table: SourceTable, policy: LossPolicy) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a table that is locked. Some batches may be empty."""
        names = SQL(", ").join(Identifier(one.name) for one in table.columns).as_string()
        command = f"COPY (SELECT {names} FROM {_rows_of(table)}) TO STDOUT (FORMAT csv)"
        self._connection.execute("SAVEPOINT reading")
        self._copy = copy = CopyOut(self._connection, command)
        schema = table.schema
        while not copy.has_ended:
            lines = copy.receive(_BATCH_BYTES, _BATCH_SECONDS)
            text = _parse_csv(lines.buffers()[2], len(table.columns))
            pairs = zip(table.columns, text.columns, strict=True)
            columns = [table.parse(one, values.combine_chunks(), policy) for one, values in pairs]
            yield pa.record_batch(columns, schema=schema)


def _rows_of(table: SourceTable) -> str:
    """A table that merely inherits from another is mirrored by itself."""
    return table.sql_name if table.is_partitioned else f"ONLY {table.sql_name}"


def _parse_csv(lines: Any, num_columns: int) -> pa.Table:
    """Split PostgreSQL's CSV into columns of text. A null is an empty value with no quotes."""
    names = [str(number) for number in range(num_columns)]
    # Without a header, Arrow would drop a byte order mark at the start of the first value.
    data = b"".join([",".join(names).encode(), b"\n", lines])
    file: Any = pa.BufferReader(data)
    return csv.read_csv(
        file,
        csv.ReadOptions(use_threads=False, block_size=len(data) + 1),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
