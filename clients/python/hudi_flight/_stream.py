"""A stream of writes, each of which lands exactly once."""

import operator
import threading
from contextlib import suppress
from typing import Self

import pyarrow as pa

from hudi_flight._data import Data, rows_to_put
from hudi_flight._forks import check_not_inherited
from hudi_flight._outbox import Outbox
from hudi_flight._results import Description
from hudi_flight._sender import send_all
from hudi_flight._transport import Transport
from hudi_flight.errors import HudiFlightError, InvalidRequestError
from hudi_flight.protocol.requests import Put


class Stream:
    """Made by `Table.stream`. Batches are sent, and sent again if need be, in the background.

    A failure that retries do not cure ends the stream, and every later call raises it.
    """

    def __init__(
        self, transport: Transport, request: Put, table: Description, buffer_bytes: int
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
