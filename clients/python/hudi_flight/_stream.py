"""Streams."""

import operator
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from hudi_flight._data import Data, rows_to_put
from hudi_flight._forks import check_not_inherited
from hudi_flight._results import Description
from hudi_flight._transport import OpenPut, Transport
from hudi_flight.errors import ConflictError, HudiFlightError, InvalidRequestError, TransportError
from hudi_flight.protocol.ipc import split_batch
from hudi_flight.protocol.requests import PutMetadata, PutRequest


class Stream:
    """Made by `Table.stream`. Batches are sent, and sent again if need be, in the background.

    A failure that retries do not cure ends the stream, and every later call raises it.
    """

    def __init__(
        self, transport: Transport, request: PutRequest, table: Description, buffer_bytes: int
    ) -> None:
        self._request = request
        self._table = table
        acknowledged = table.writers.get(request.writer_id or "")
        self._outbox = Outbox(acknowledged, buffer_bytes, transport.timeout)
        self._sender = threading.Thread(
            target=send_all,
            args=(transport, request, self._outbox),
            name="hudi-stream",
            daemon=True,
        )
        self._sender.start()

    def __repr__(self) -> str:
        return f"Stream({self._request.writer_id!r} on {self._request.table!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            self.close()
        elif issubclass(failure, Exception):
            with suppress(HudiFlightError):  # the first error matters more
                self.close()
        else:
            self._outbox.close()  # whoever interrupts does not want to wait

    @property
    def acknowledged(self) -> int | None:
        """The writer's last sequence that is known to be durable; None if it has none."""
        return self._outbox.acknowledged

    def write(self, data: Data, *, sequence: int | None = None) -> int:
        """Queue one batch, and return its sequence. Waits while the buffer is full.

        By default it gets the next number. One at or below the writer's last is skipped.
        """
        check_not_inherited()
        if sequence is not None and not 0 <= (sequence := operator.index(sequence)) < 2**63:
            raise InvalidRequestError(f"a sequence is from 0 to 2^63 - 1, not {sequence}")
        rows = rows_to_put(data, self._request, lambda: self._table)
        return self._outbox.put(_copied(rows), sequence)

    def flush(self) -> None:
        """Commit now, and wait until all that was written is acknowledged."""
        check_not_inherited()
        self._outbox.flush()

    def close(self) -> None:
        """Flush, and end the stream."""
        try:
            self.flush()
        finally:
            self._outbox.close()
        self._sender.join()


def _copied(rows: pa.Table | pa.RecordBatchReader) -> pa.Table:
    """Arrow shares memory with NumPy and pandas, which the caller may fill again at once."""
    batches = rows.to_batches() if isinstance(rows, pa.Table) else rows
    copies = [pa.concat_batches([batch]) for batch in batches]  # type: ignore[attr-defined]
    return pa.Table.from_batches(copies, rows.schema)


_BYTES_PER_COLUMN = 256
"""Arrow's own objects, which are most of a tiny batch."""


@dataclass(eq=False)
class Batch:
    rows: pa.Table
    nbytes: int
    sequence: int
    is_numbered_here: bool
    times_sent: int = 0


class Outbox:
    """The caller's threads fill it; a sender and a reader of replies empty it."""

    def __init__(self, acknowledged: int | None, most_bytes: int, timeout: float | None) -> None:
        self.acknowledged = acknowledged
        self._last = acknowledged
        self._most_bytes = most_bytes
        self._timeout = timeout
        self._changed = threading.Condition()
        self._sent: deque[Batch] = deque()
        self._unsent: deque[Batch] = deque()
        self._nbytes = 0
        self._num_waiting = 0
        self._failure: BaseException | None = None
        self._is_closed = False

    def put(self, rows: pa.Table, sequence: int | None) -> int:
        size = rows.nbytes + _BYTES_PER_COLUMN * (1 + rows.num_columns)
        with self._changed:
            self._wait(lambda: not self._nbytes or self._nbytes + size <= self._most_bytes)
            if self._is_closed:
                raise InvalidRequestError("the stream is closed")
            number = (self._last or 0) + 1 if sequence is None else sequence
            if self._last is None or number > self._last:
                self._unsent.append(Batch(rows, size, number, sequence is None))
                self._last, self._nbytes = number, self._nbytes + size
                self._changed.notify_all()
            return number

    def flush(self) -> None:
        with self._changed:
            last = self._last
            self._wait(lambda: last is None or self._is_acknowledged(last))

    def close(self, failure: BaseException | None = None) -> None:
        with self._changed:
            self._is_closed, self._failure = True, self._failure or failure
            self._changed.notify_all()

    def rewind(self) -> Batch | None:
        """For a new call: waits for the first batch to send on it. None once closed."""
        with self._changed:
            self._unsent.extendleft(reversed(self._sent))
            self._sent.clear()
            self._changed.wait_for(lambda: self._unsent or self._is_closed)
            return None if self._is_closed else self._unsent[0]

    def next(self, is_over: Callable[[], bool], *, may_hurry: bool) -> Batch | bool:
        """A batch to send; or True to ask for a commit, since a caller waits; or False to end."""
        with self._changed:
            while not (self._is_closed or is_over()):
                if self._unsent:
                    return self._unsent[0]
                if may_hurry and self._num_waiting and self._sent:
                    return True
                self._changed.wait()
            return False

    def note_sending(self) -> None:
        with self._changed:
            self._sent.append(self._unsent.popleft())
            self._sent[-1].times_sent += 1

    def acknowledge(self, result: Mapping[str, Any]) -> None:
        with self._changed:
            skipped = result["num_skipped"]
            while self._sent and self._sent[0].sequence <= result["sequence"]:
                batch = self._sent[0]
                if skipped > 0 and batch.is_numbered_here and batch.times_sent == 1:
                    self.close(_taken(batch))
                    return
                self._sent.popleft()
                self.acknowledged, self._nbytes = batch.sequence, self._nbytes - batch.nbytes
                skipped -= 1
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _is_acknowledged(self, sequence: int) -> bool:
        return self.acknowledged is not None and self.acknowledged >= sequence

    def _wait(self, is_done: Callable[[], bool]) -> None:
        def may_go_on() -> bool:
            return self._is_closed or is_done()

        if not may_go_on():
            self._num_waiting += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(may_go_on, self._timeout)
            finally:
                self._num_waiting -= 1
        if self._failure:
            raise self._failure
        if not is_done():
            if self._is_closed:
                raise InvalidRequestError("the stream is closed")
            raise TransportError(f"no acknowledgement came within {self._timeout} s")


def _taken(batch: Batch) -> ConflictError:
    return ConflictError(
        f"another stream with this writer_id has used the sequence {batch.sequence}, so this "
        "stream's batch of that number was not written, though later ones may have been"
    )


def send_all(transport: Transport, request: PutRequest, outbox: Outbox) -> None:
    """Until the outbox is closed. A failure that retries do not cure closes it."""

    def attempt(_: object) -> None:
        if first := outbox.rewind():
            _Call(transport.open_put(request, first.rows.schema), outbox).run(first.rows.schema)

    try:
        while outbox.rewind():
            transport.stream_retries.run(attempt)
    except BaseException as error:
        outbox.close(error)


class _Call:
    def __init__(self, put: OpenPut, outbox: Outbox) -> None:
        self._put = put
        self._outbox = outbox
        self._is_over = False
        self._failure: BaseException | None = None

    def run(self, schema: pa.Schema) -> None:
        """A call that got something acknowledged does not count against the retries."""
        before = self._outbox.acknowledged
        reader = threading.Thread(target=self._read_replies, name="hudi-replies", daemon=True)
        reader.start()
        try:
            try:
                self._send(schema)
            finally:
                with suppress(HudiFlightError):  # closing tells why
                    self._put.done_writing()
                reader.join()
                self._put.close()
            if self._failure:
                raise self._failure
        except HudiFlightError as error:
            if not error.retryable or self._outbox.acknowledged == before:
                raise

    def _send(self, schema: pa.Schema) -> None:
        may_hurry = False
        while work := self._outbox.next(lambda: self._is_over, may_hurry=may_hurry):
            may_hurry = isinstance(work, Batch)
            if not isinstance(work, Batch):
                self._put.send(None, PutMetadata(commit=True))
                continue
            rows = _as(schema, work.rows)
            if rows is None:
                return  # a call has one schema, and its end commits what it has brought
            self._outbox.note_sending()
            pieces = [piece for batch in rows.to_batches() for piece in split_batch(batch)]
            for piece in pieces[:-1]:
                self._put.send(piece, PutMetadata(more=True))
            self._put.send(pieces[-1] if pieces else None, PutMetadata(sequence=work.sequence))

    def _read_replies(self) -> None:
        try:
            while result := self._put.reply():
                self._outbox.acknowledge(result)
        except BaseException as error:
            self._failure = error
        self._is_over = True
        self._outbox.wake()


def _as(schema: pa.Schema, rows: pa.Table) -> pa.Table | None:
    """Rows from Python objects have no type for a column that is all None."""
    if rows.schema.equals(schema):
        return rows
    if rows.schema.names != schema.names:
        return None
    pairs = zip(rows.schema, schema, strict=True)
    if not all(a == b or (pa.types.is_null(a.type) and b.nullable) for a, b in pairs):
        return None
    return pa.concat_tables([schema.empty_table(), rows], promote_options="default")
