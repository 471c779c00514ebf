"""Retries of a streaming ingest."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from hudi_flight import Connection, HudiFlightError

_BRIEF_SECONDS = 10
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 3.0


class IngestLifecycle:
    """Endless once the ingest runs. Before, an address may be wrong; after, someone is waiting."""

    def __init__(self) -> None:
        self.has_started = False
        self.is_stopping = False

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.is_stopping = True

    def pauses(self) -> Iterator[float]:
        started, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        while (
            self.has_started and not self.is_stopping
        ) or time.monotonic() - started < _BRIEF_SECONDS:
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


Result = TypeVar("Result")
Connect = Callable[[], Connection]
"""Its connections make no retries of their own."""

_log = logging.getLogger(__name__)


class ReconnectingClient:
    def __init__(self, connect: Connect, patience: IngestLifecycle) -> None:
        self._connect, self._patience = connect, patience
        self._connection = connect()
        self._is_stale = False

    def close(self) -> None:
        self._connection.close()

    def call(self, work: Callable[[Connection], Result]) -> Result:
        """`work` must be safe to repeat."""
        pauses = self._patience.pauses()
        while True:
            try:
                self._renew()
                return work(self._connection)
            except HudiFlightError as error:
                pause = next(pauses, None) if error.retryable else None
                if pause is None:
                    raise
                _log.warning("%s; trying again", error)
            time.sleep(pause)
            self._is_stale = True

    def _renew(self) -> None:
        """An old connection would wait up to two minutes between attempts of its own."""
        if self._is_stale:
            self._connection.close()
            self._connection, self._is_stale = self._connect(), False
