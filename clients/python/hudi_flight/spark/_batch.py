"""Batch reads and writes."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
from pyarrow import flight
from pyspark import TaskContext
from pyspark.sql.datasource import (
    DataSourceArrowWriter,
    DataSourceReader,
    InputPartition,
    WriterCommitMessage,
)
from pyspark.sql.types import StructType

from hudi_flight._results import Description, WriteResult
from hudi_flight.errors import (
    HudiFlightError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
)
from hudi_flight.protocol import requests
from hudi_flight.protocol.ipc import encode_schema
from hudi_flight.protocol.requests import ReadRequest
from hudi_flight.spark._servers import ServerPool, WriteTarget
from hudi_flight.spark._types import arrange, check_readable, to_arrow

_CHANGE = "_change"


@dataclass
class Endpoint(InputPartition):
    ticket: bytes
    turn: int


class EndpointReader:
    """What batch and streaming reads share."""

    def __init__(self, servers: ServerPool, request: ReadRequest, schema: StructType) -> None:
        self._servers, self._request, self._schema = servers, request, schema

    def read(self, partition: Endpoint) -> Iterator[pa.RecordBatch]:
        task, schema = TaskContext.get(), to_arrow(self._schema)
        # A server may have failed the last attempt halfway, so each begins at another.
        turn = partition.turn + (task.attemptNumber() if task else 0)
        for batch in self._servers.read(partition.ticket, turn):
            yield arrange(batch, schema)

    def _endpoints(self, plan: flight.FlightInfo) -> list[Endpoint]:
        check_readable(plan.schema, self._schema)
        turns = enumerate(plan.endpoints, self._servers.any_turn())
        return [Endpoint(endpoint.ticket.ticket, turn) for turn, endpoint in turns]


class BatchReader(EndpointReader, DataSourceReader):
    """It has no `pushFilters` on purpose.

    Spark keeps the reader that was last given filters, and uses it for later scans of the same
    DataFrame that have none, which then silently lack rows.
    """

    def partitions(self) -> list[Endpoint]:
        request, names = self._request, self._schema.fieldNames()
        if request.columns is None:  # the caller may have given a schema with fewer
            added = _CHANGE if request.query == "changes" else None
            request = replace(request, columns=[name for name in names if name != added])
        plan = self._servers.plan(request)
        if missing := [name for name in names if name not in plan.schema.names]:
            raise SchemaMismatchError(f'the option "columns" lacks "{missing[0]}" of the schema')
        return self._endpoints(plan)


_PART_BYTES = 64 << 20
"""A task holds this much, so that it can send a part again to another server."""
_MUST_MATCH = ("key", "partition_by", "ordering", "type", "global_keys")
_OWN_TO_HUDI = "_hoodie_"


@dataclass
class Parts(WriterCommitMessage):
    names: list[str]


@dataclass(frozen=True)
class StagedWrite:
    servers: ServerPool
    target: WriteTarget
    operation: requests.Operation
    schema: pa.Schema
    transaction: str

    @classmethod
    def begin(cls, servers: ServerPool, target: WriteTarget, spark_schema: StructType) -> Self:
        schema = to_arrow(spark_schema)
        table = _find_or_create(servers, target, schema)
        _check_settings(table, target)
        operation = target.put.get("operation", "upsert" if table.key else "append")
        transaction = f"spark-{uuid.uuid4()}"
        servers.act("begin", requests.BeginRequest(table=target.table, transaction=transaction))
        return cls(servers, target, operation, schema, transaction)

    def stage(self, batches: Iterable[pa.RecordBatch]) -> list[str]:
        task = TaskContext.get()
        turns = enumerate(_gathered(batches), task.partitionId() if task else 0)
        return [self._stage(rows, turn) for turn, rows in turns]

    def commit(self, messages: Sequence[Parts], **overrides: Any) -> WriteResult:
        parts = [name for message in messages for name in message.names]
        if not parts and self.operation == "overwrite_table":  # only a part names the operation
            parts = [self._stage(self.schema.empty_table(), self.servers.any_turn())]
        request = requests.CommitRequest(
            table=self.target.table,
            transaction=self.transaction,
            parts=parts,
            **{**self.target.commit, **overrides},
        )
        return WriteResult._from_json(self.servers.act("commit", request))

    def abort(self) -> None:
        request = requests.AbortRequest(table=self.target.table, transaction=self.transaction)
        with suppress(HudiFlightError):  # the parts expire anyway; the first error matters more
            self.servers.act("abort", request)

    def _stage(self, rows: pa.Table, turn: int) -> str:
        fields: dict[str, Any] = {**self.target.put, "operation": self.operation}
        request = requests.PutRequest(
            table=self.target.table, transaction=self.transaction, **fields
        )
        return self.servers.stage(request, rows, turn)


class BatchWriter(DataSourceArrowWriter):
    def __init__(self, write: StagedWrite) -> None:
        self._write = write

    def write(self, iterator: Iterator[pa.RecordBatch]) -> Parts:
        return Parts(self._write.stage(iterator))

    def commit(self, messages: list[Parts]) -> None:
        self._write.commit(messages)

    def abort(self, messages: list[Parts | None]) -> None:
        self._write.abort()


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in filter(len, batches):
        held.append(batch)
        size += batch.nbytes
        if size >= _PART_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _find_or_create(servers: ServerPool, target: WriteTarget, schema: pa.Schema) -> Description:
    """Looks first, since creating takes more rights than writing."""
    try:
        return servers.describe(target.table)
    except NotFoundError as missing:
        operation = target.put.get("operation")
        if operation == "delete":
            raise
        if operation == "upsert" and not target.settings.get("key"):
            raise NotFoundError(f'{missing} (to create it, give the option "key")') from None
    columns = pa.schema([field for field in schema if not field.name.startswith(_OWN_TO_HUDI)])
    create = requests.CreateTableRequest(
        table=target.table, schema=encode_schema(columns), if_not_exists=True, **target.settings
    )
    return Description._from_json(servers.act("create_table", create))


def _check_settings(table: Description, target: WriteTarget) -> None:
    for name in filter(target.settings.__contains__, _MUST_MATCH):
        given, actual = _as_option(target.settings[name]), _as_option(getattr(table, name))
        if given != actual:
            raise InvalidRequestError(
                f'the option "{name}" is "{given}", but the table "{target.table}" has "{actual}"'
            )


def _as_option(value: object) -> str:
    return ",".join(value) if isinstance(value, list | tuple) else str(value).lower()
