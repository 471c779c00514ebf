"""The source and the sink for Structured Streaming. They need PySpark 4.3 or newer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import (
    DataSourceStreamArrowWriter,
    DataSourceStreamReader,
    InputPartition,
)
from pyspark.sql.streaming.datasource import ReadLimit, SupportsTriggerAvailableNow
from pyspark.sql.types import StructType

from hudi_flight.errors import (
    HistoryExpiredError,
    InvalidRequestError,
    SchemaMismatchError,
    UnsupportedError,
)
from hudi_flight.protocol.ipc import read_checkpoint
from hudi_flight.protocol.requests import ReadRequest
from hudi_flight.spark._batch import (
    CHANGE_COLUMN,
    EndpointPartition,
    EndpointReader,
    SparkTransaction,
    StagedParts,
)
from hudi_flight.spark._servers import ServerPool
from hudi_flight.spark._types import conform_batch, to_arrow_schema

Offset = dict[str, str]
"""`{"checkpoint": …}`, the time of a commit; or at first `{"start": …}`, which is any time."""

_QUERY_ID_PROPERTY = "sql.streaming.queryId"


@dataclass
class ReloadPartition(InputPartition):
    """The one row that marks a micro-batch of `changes` as all of the table's rows."""


class SparkStreamReader(EndpointReader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    """The source. An offset is a checkpoint, and a micro-batch is the commits between two."""

    def __init__(
        self, servers: ServerPool, request: ReadRequest, schema: StructType, *, reload: bool
    ) -> None:
        super().__init__(servers, request, schema)
        if reload and request.query == "changes" and CHANGE_COLUMN not in schema.fieldNames():
            raise InvalidRequestError(f'the option "reload" needs "{CHANGE_COLUMN}" in the schema')
        self._may_reload = reload
        self._stop_at: str | None = None

    def initialOffset(self) -> Offset:
        # Planning to follow makes the server turn any form of `start` into a checkpoint.
        schema = self._servers.plan(replace(self._request, follow=True)).schema
        return {"start": read_checkpoint(schema)}

    def prepareForTriggerAvailableNow(self) -> None:
        self._stop_at = self._latest_checkpoint()

    def latestOffset(self, start: Offset, limit: ReadLimit) -> Offset:
        latest = self._stop_at or self._latest_checkpoint()
        if latest < _offset_time(start):
            self._check_history(start)
        return {"checkpoint": latest} if latest > _offset_time(start) else start

    def partitions(self, start: Offset, end: Offset) -> Sequence[InputPartition]:
        if start == end:
            return []
        self._check_history(start)
        try:
            return self._plan_window(_offset_time(start), _offset_time(end))
        except HistoryExpiredError as error:
            if not self._may_reload:
                raise HistoryExpiredError(
                    f'{error}. To go on from this checkpoint, restart with the option "reload"'
                ) from None
        return self._plan_reload(_offset_time(start), _offset_time(end))

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        if isinstance(partition, EndpointPartition):
            yield from super().read(partition)
        else:
            marker = pa.RecordBatch.from_pydict({CHANGE_COLUMN: ["reload"]})
            yield conform_batch(marker, to_arrow_schema(self._schema))

    def _plan_reload(self, start: str, end: str) -> Sequence[InputPartition]:
        """Plan a micro-batch whose history has expired.

        Its end has expired too if Spark chose it before a long stop. The batch then reaches to the
        present. The next one starts at that end, so it reloads again or repeats some rows.
        """
        if self._request.query == "incremental":  # which needs no history at its start
            return self._plan_window(start, None)
        try:
            return [ReloadPartition(), *self._plan_window(None, end)]
        except HistoryExpiredError:
            return [ReloadPartition(), *self._plan_window(None, None)]

    def _plan_window(self, start: str | None, end: str | None) -> list[EndpointPartition]:
        plan = self._servers.plan(replace(self._request, start=start, end=end))
        self._check_columns(set(plan.schema.names))
        return self._to_partitions(plan)

    def _check_columns(self, sent: set[str]) -> None:
        """Refuse a micro-batch whose columns cannot be read with the stream's schema.

        They may differ harmlessly: a batch that runs again after a restart may predate a change.
        """
        own = set(self._schema.fieldNames())
        if sent == own:
            return
        current = set(self._servers.plan(replace(self._request, start=None)).schema.names)
        if current != own:
            raise SchemaMismatchError(
                f"the table and the stream differ in the columns {sorted(current ^ own)}; load it "
                'again and restart the query from its checkpoint, or give the option "columns"'
            )
        if sent - own and own - sent:  # a renamed column must not turn into nulls
            raise SchemaMismatchError(
                f"an unfinished batch is from before the columns {sorted(sent ^ own)} changed; "
                "run the query once with the table's schema of that time"
            )

    def _latest_checkpoint(self) -> str:
        return self._servers.describe(self._request.table).checkpoint

    def _check_history(self, offset: Offset) -> None:
        """Refuse a checkpoint of another table, or of one that was dropped or rolled back."""
        if "checkpoint" in offset:
            # Unlike `changes`, this query is not refused for a start whose files have expired.
            request = ReadRequest(table=self._request.table, query="incremental", follow=True)
            self._servers.plan(replace(request, start=_offset_time(offset), resume=True))


def _offset_time(offset: Offset) -> str:
    (time,) = offset.values()
    return time


@dataclass
class MicroBatchParts(StagedParts):
    """A task's parts, with the transaction and the query that they belong to."""

    transaction: str
    query_id: str
    """Spark keeps this in its checkpoint, so a query whose batch ids restart is a new writer."""


class SparkStreamWriter(DataSourceStreamArrowWriter):
    """The sink. A micro-batch is one commit, whose writer sequence is the batch's id.

    For each micro-batch, Spark makes one writer for the tasks, and another to commit or abort.
    Nothing says which is which, so both begin a transaction, and the second discards its own.
    """

    def __init__(self, write: SparkTransaction) -> None:
        self._write = write

    def write(self, iterator: Iterator[pa.RecordBatch]) -> MicroBatchParts:
        task = TaskContext.get()
        if not (query_id := task and task.getLocalProperty(_QUERY_ID_PROPERTY)):
            raise UnsupportedError(
                "this Spark does not tell its tasks the streaming query's id; write each batch in "
                "foreachBatch"
            )
        return MicroBatchParts(self._write.stage(iterator), self._write.transaction, query_id)

    def commit(self, messages: list[MicroBatchParts], batchId: int) -> None:
        self._write.abort()
        first = messages[0]  # Spark runs a task even for a batch with no partitions
        write = replace(self._write, transaction=first.transaction)
        if write.operation != "overwrite_table" and not any(one.names for one in messages):
            write.abort()  # recording the sequence would take an empty commit
            return
        writer = f"{write.options.commit.get('writer_id', 'spark')}/{first.query_id}"
        if write.commit(messages, writer_id=writer, sequence=batchId).duplicate:
            self._check_is_last_batch(writer, batchId)

    def abort(self, messages: list[MicroBatchParts | None], batchId: int) -> None:
        self._write.abort()
        for transaction in {message.transaction for message in messages if message}:
            replace(self._write, transaction=transaction).abort()

    def _check_is_last_batch(self, writer: str, batch_id: int) -> None:
        """Refuse a duplicate of an earlier batch. Spark only ever repeats its last one."""
        table = self._write.options.table
        last = self._write.servers.describe(table).writers[writer]
        if last > batch_id:
            raise InvalidRequestError(
                f'the table "{table}" has batch {last} of this query, which is now at batch '
                f"{batch_id}: its checkpoint was copied, restored or partly deleted. Nothing was "
                "written; start from a new checkpoint location"
            )
