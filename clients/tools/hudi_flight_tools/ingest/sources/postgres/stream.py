"""Receives the log from a replication slot, and cuts it into windows of whole transactions.

It talks to libpq directly. So no Python runs for each message, and the slot is confirmed only when
we say so: a driver that answers keepalives by itself can confirm what is not yet committed.
"""

import select
import struct
import time
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from operator import itemgetter
from typing import Any

import numpy as np
import psycopg
import pyarrow as pa
from psycopg.pq import ExecStatus

from hudi_flight_engine.spi import Indices, MemoryBudget, Spool, rebatch
from hudi_flight_tools.ingest.sources.postgres.pgoutput import BEGIN, COMMIT, KEEPALIVE, Messages
from hudi_flight_tools.ingest.sources.postgres.source import (
    SourceConnection,
    SourceUnavailableError,
    format_lsn,
)

WINDOW_BYTES = 32 << 20
"""The size at which a backlog is committed, and in which a larger transaction is decoded."""

_RECEIVE_BYTES = 4 << 20
_RECEIVE_SECONDS = 0.05
_FEEDBACK_SECONDS = 0.5
_TRICKLE_BYTES = 8 << 10
_TRICKLE_SECONDS = 0.0005
_SPOOL_BUDGET = 32 * WINDOW_BYTES
"""A spool keeps a small part of its budget in memory, and spills the rest."""
_MESSAGES = pa.schema({"message": pa.large_binary()})


class CopyOut:
    """The data that a command sends in the copy protocol: the rows of `COPY`, or the log."""

    def __init__(self, connection: SourceConnection, command: str) -> None:
        self.has_ended = False
        self._libpq = connection.pgconn
        self._check(self._libpq.exec_(command.encode()))

    def receive(self, max_bytes: int, seconds: float) -> Any:
        """Return an array of the messages that come in some time, up to about a size."""
        deadline, data, lengths = time.monotonic() + seconds, bytearray(), array("q", [0])
        while len(data) < max_bytes and not self.has_ended:
            self._libpq.consume_input()
            messages, size_before = self._take_buffered(), len(data)
            data += b"".join(messages)
            lengths.extend(map(len, messages))
            if (seconds_left := deadline - time.monotonic()) <= 0 or self.has_ended:
                break
            if not messages:
                select.select([self._libpq.socket], [], [], seconds_left)
            elif len(data) - size_before < _TRICKLE_BYTES:
                time.sleep(_TRICKLE_SECONDS)  # waking for each message would cost both sides more
        buffers: list[Any] = [None, pa.py_buffer(np.cumsum(lengths).data), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.large_binary(), len(lengths) - 1, buffers)

    def send(self, message: bytes) -> None:
        self._libpq.put_copy_data(message)
        self._libpq.flush()

    def finish(self) -> None:
        """End a copy in both directions, and wait until the server has read all that was sent."""
        self._libpq.put_copy_end()
        self._libpq.flush()
        while not self.has_ended:
            self.receive(_RECEIVE_BYTES, _RECEIVE_SECONDS)

    def _take_buffered(self) -> list[memoryview]:
        """Take the whole messages that libpq has read, in a loop that runs in C."""
        take = partial(self._libpq.get_copy_data, 1)
        try:
            messages = list(takewhile(len, map(itemgetter(1), iter(take, None))))
            if not messages:
                take()  # no data yet and the end look alike, but a call after the end fails
            return messages
        except psycopg.OperationalError:
            self.has_ended = True
        while (result := self._libpq.get_result()) and result.status != ExecStatus.COPY_IN:
            if result.status in (ExecStatus.COPY_OUT, ExecStatus.COPY_BOTH):
                raise SourceUnavailableError("the connection to PostgreSQL broke")
            self._check(result)
        return []

    @staticmethod
    def _check(result: Any) -> None:
        if result.status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)


class Window:
    """The messages for one commit, which end with a whole transaction. A large one spills."""

    def __init__(self, memory: MemoryBudget, start: int) -> None:
        self.end = start
        """The position before which every commit is in this window or an earlier one."""
        self.cut_time = 0.0
        self.first_commit_time: float | None = None
        self.transaction_ids: list[Indices] = []
        self._spool = Spool(_MESSAGES, memory)
        self._num_whole = 0

    @property
    def nbytes(self) -> int:
        return self._spool.nbytes

    @property
    def has_open_transaction(self) -> bool:
        return self._num_whole < self._spool.num_rows

    def end_transaction(self, position: int) -> None:
        """Note that the messages so far are whole transactions, and all those up to a position."""
        self.end, self._num_whole = position, self._spool.num_rows

    def add(self, messages: Messages) -> None:
        if self.first_commit_time is None and len(commits := messages.find(COMMIT)):
            self.first_commit_time = messages.commit_time(int(commits[0]))
        if (messages.kinds != KEEPALIVE).any():
            self.transaction_ids.append(messages.transaction_ids(messages.find(BEGIN)))
            self._spool.add(pa.table([messages.array], schema=_MESSAGES))

    def read(self) -> Iterator[Messages]:
        """Yield the whole transactions in pieces that fit in memory. A full window is one."""
        num_left = self._num_whole
        for piece in rebatch(self._spool.tables(), WINDOW_BYTES + 2 * _RECEIVE_BYTES):
            if num_left > 0:
                yield Messages(piece.column(0)[:num_left].combine_chunks())
            num_left -= len(piece)

    def close(self) -> None:
        self._spool.close()


class LogStream:
    """The stream of a slot, from the position that was last confirmed."""

    def __init__(self, connection: SourceConnection, slot: str, confirmed: int) -> None:
        self.position = confirmed
        """Every transaction that committed before this has been received whole."""
        self._confirmed = confirmed
        self._copy = CopyOut(
            connection,
            f'START_REPLICATION SLOT "{slot}" LOGICAL {format_lsn(confirmed)} '
            f"(proto_version '1', publication_names '\"{slot}\"')",
        )
        self._memory = MemoryBudget(_SPOOL_BUDGET)
        self._window = Window(self._memory, confirmed)
        self._is_in_transaction = False
        self._feedback_due = 0.0

    @property
    def is_window_full(self) -> bool:
        return self._window.nbytes >= WINDOW_BYTES

    def receive(self, cut_from: int | None) -> Window | None:
        """Receive for a moment. With `cut_from`, return the window if it can end there or later."""
        self.keep_alive()
        received = self._copy.receive(_RECEIVE_BYTES, _RECEIVE_SECONDS)
        if self._copy.has_ended:
            raise SourceUnavailableError("PostgreSQL has ended the stream")
        if len(received) and (num_whole := self._track_transactions(Messages(received))):
            self._window.add(Messages(received[:num_whole]))
            self._window.end_transaction(self.position)
            received = received[num_whole:]
        finished = None
        if cut_from is not None and not self._window.has_open_transaction:
            finished = self.cut(cut_from)
        if len(received):
            self._window.add(Messages(received))
        return finished

    def cut(self, earliest: int) -> Window | None:
        """Take the window, if it ends at a position or later. An open transaction is dropped."""
        if self.position < earliest:
            return None
        finished, self._window = self._window, Window(self._memory, self.position)
        finished.cut_time = time.monotonic()
        return finished

    def confirm(self, position: int) -> None:
        """Let PostgreSQL discard the log before a position, which the tables must have stored."""
        if position > self._confirmed:
            self._confirmed, self._feedback_due = position, 0.0
            self.keep_alive()

    def keep_alive(self) -> None:
        """Report our positions if that is due. The reply tells how far an idle log has gone."""
        if time.monotonic() >= self._feedback_due:
            self._feedback_due = time.monotonic() + _FEEDBACK_SECONDS
            positions = self.position, self._confirmed, self._confirmed
            self._copy.send(struct.pack(">cqqqq?", b"r", *positions, 0, True))

    def finish(self) -> None:
        """End the stream so that the last confirmation counts, unless that means a long wait."""
        if not self._is_in_transaction:
            self._copy.finish()

    def close(self) -> None:
        self._window.close()

    def _track_transactions(self, messages: Messages) -> int:
        """Move the position, and return how many of the messages precede an open transaction."""
        begins, commits = messages.find(BEGIN), messages.find(COMMIT)
        last_commit = int(commits[-1]) if len(commits) else -1
        if self._is_in_transaction and last_commit < 0:
            return 0
        self._is_in_transaction = bool(len(begins)) and begins[-1] > last_commit
        num_whole = int(begins[-1]) if self._is_in_transaction else len(messages)
        keepalives = messages.find(KEEPALIVE)
        for index in (*commits[-1:], *keepalives[keepalives < num_whole][-1:]):
            self.position = max(self.position, messages.position_after(int(index)))
        return num_whole
