"""Calls to the server that outlast its restarts."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from hudi_flight import Connection, HudiFlightError
from hudi_flight_tools.ingest.patience import Patience

Result = TypeVar("Result")
Connect = Callable[[], Connection]
"""Its connections make no retries of their own."""

_log = logging.getLogger(__name__)


class Link:
    def __init__(self, connect: Connect, patience: Patience) -> None:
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
