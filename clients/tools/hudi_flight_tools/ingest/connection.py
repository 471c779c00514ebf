"""Keeps a streaming ingest going while its server or its brokers restart."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from hudi_flight import Connection, HudiFlightError
from hudi_flight.retries import backoff_delays, retry_call

_Result = TypeVar("_Result")

Connect = Callable[[], Connection]
"""Opens a connection that makes no retries of its own."""

_GIVE_UP_SECONDS = 10
_log = logging.getLogger(__name__)


class IngestLifecycle:
    """Whether an ingest is starting, running or stopping, which decides how long it retries."""

    def __init__(self) -> None:
        self.has_started = False
        self.is_stopping = False

    def stop(self) -> None:
        """Ask the ingest to commit what it has read and return. Safe in a signal handler."""
        self.is_stopping = True

    def retry_delays(self) -> Iterator[float]:
        """Yield the client's backoff delays, for ever while the ingest runs.

        They end after ten seconds at start-up, when the address may be wrong, and at shutdown.
        """
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        for delay in backoff_delays():
            if self.has_started and not self.is_stopping:
                yield delay
            elif (seconds_left := deadline - time.monotonic()) > 0:
                yield min(delay, seconds_left)
            else:
                return


class ReconnectingClient:
    """A connection to the server that is opened again, with backoff, when a call fails."""

    def __init__(self, connect: Connect, lifecycle: IngestLifecycle) -> None:
        self._connect, self._lifecycle = connect, lifecycle
        self._connection = connect()
        self._last_failure: str | None = None

    def close(self) -> None:
        self._connection.close()

    def call(self, work: Callable[[Connection], _Result]) -> _Result:
        """Run `work`, which must be safe to repeat, until it succeeds or the ingest gives up."""
        delays = self._lifecycle.retry_delays()
        return retry_call(lambda: self._attempt(work), delays, lambda error: error.retryable)

    def _attempt(self, work: Callable[[Connection], _Result]) -> _Result:
        try:
            if self._last_failure is not None:
                _log.warning("%s; trying again", self._last_failure)
                # The old channel would wait up to two minutes between its own attempts.
                self._connection.close()
                self._connection, self._last_failure = self._connect(), None
            return work(self._connection)
        except HudiFlightError as error:
            if error.retryable:
                self._last_failure = str(error)
            raise
