"""Structured Streaming."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceStreamArrowWriter, DataSourceStreamReader
from pyspark.sql.streaming.datasource import ReadLimit, SupportsTriggerAvailableNow

from hudi_flight.errors import InvalidRequestError, SchemaMismatchError, UnsupportedError
from hudi_flight.spark._batch import Endpoint, EndpointReader, Parts, StagedWrite

Offset = dict[str, str]
"""`{"checkpoint": …}`, the time of a commit; or at first `{"start": …}`, which is any time."""


class StreamReader(EndpointReader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    _stop_at: str | None = None

    def initialOffset(self) -> Offset:
        # The checkpoint of a feed that has not begun is its start, spelled as checkpoints are.
        schema = self._servers.plan(replace(self._request, follow=True)).schema
        return {"start": (schema.metadata or {})[b"hudi.checkpoint"].decode()}

    def prepareForTriggerAvailableNow(self) -> None:
        self._stop_at = self._latest()

    def latestOffset(self, start: Offset, limit: ReadLimit) -> Offset:
        latest = self._stop_at or self._latest()
        if latest < _time(start):
            self._check_history(start)
        return {"checkpoint": latest} if latest > _time(start) else start

    def partitions(self, start: Offset, end: Offset) -> list[Endpoint]:
        if start == end:
            return []
        self._check_history(start)
        plan = self._servers.plan(replace(self._request, start=_time(start), end=_time(end)))
        self._check_columns(set(plan.schema.names))
        return self._endpoints(plan)

    def _check_columns(self, sent: set[str]) -> None:
        """A batch that runs again after a restart may be older than the stream's schema."""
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

    def _latest(self) -> str:
        return self._servers.describe(self._request.table).checkpoint

    def _check_history(self, offset: Offset) -> None:
        """Refuses a checkpoint of another table, or of one that was dropped or rolled back."""
        if "checkpoint" in offset:
            self._servers.plan(
                replace(self._request, start=_time(offset), follow=True, resume=True)
            )


def _time(offset: Offset) -> str:
    (time,) = offset.values()
    return time


_QUERY_ID = "sql.streaming.queryId"


@dataclass
class BatchParts(Parts):
    transaction: str
    query_id: str
    """It is kept in the checkpoint. So when batch ids begin again, it is another writer's."""


class StreamWriter(DataSourceStreamArrowWriter):
    """For each micro-batch, Spark makes one for the tasks, and another to commit or abort.

    Nothing says which is which, so both begin a transaction, and the second discards its own.
    """

    def __init__(self, write: StagedWrite) -> None:
        self._write = write

    def write(self, iterator: Iterator[pa.RecordBatch]) -> BatchParts:
        task = TaskContext.get()
        if not (query_id := task and task.getLocalProperty(_QUERY_ID)):
            raise UnsupportedError("this Spark does not tell its tasks the streaming query's id")
        return BatchParts(self._write.stage(iterator), self._write.transaction, query_id)

    def commit(self, messages: list[BatchParts], batchId: int) -> None:
        self._write.abort()
        first = messages[0]  # Spark runs a task even for a batch with no partitions
        write = replace(self._write, transaction=first.transaction)
        if write.operation != "overwrite_table" and not any(one.names for one in messages):
            write.abort()  # recording the sequence would take an empty commit
            return
        writer = f"{write.target.commit.get('writer_id', 'spark')}/{first.query_id}"
        if write.commit(messages, writer_id=writer, sequence=batchId).duplicate:
            self._check_is_last(writer, batchId)

    def abort(self, messages: list[BatchParts | None], batchId: int) -> None:
        self._write.abort()
        for transaction in {message.transaction for message in messages if message}:
            replace(self._write, transaction=transaction).abort()

    def _check_is_last(self, writer: str, batch_id: int) -> None:
        """Spark runs only its last batch again. An earlier id may be that of other rows."""
        table = self._write.target.table
        last = self._write.servers.describe(table).writers[writer]
        if last > batch_id:
            raise InvalidRequestError(
                f'the table "{table}" has batch {last} of this query, which is now at batch '
                f"{batch_id}: its checkpoint was copied, restored or partly deleted. Nothing was "
                "written; start from a new checkpoint location"
            )
