"""Stopping a statement when it is cancelled, its client leaves or its time is up."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from hudi_flight_engine.errors import HudiError, TooLargeError
from hudi_flight_engine.spi import run_periodically
from hudi_flight_server.core.session import CancelledError

_POLL_SECONDS = 0.05


class CancellationToken:
    """Tells a statement whether it must stop. Its time limit runs from when the token is made."""

    def __init__(self, seconds: float, is_cancelled: Callable[[], bool]) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._is_cancelled = is_cancelled
        self._is_paused = False

    def check(self) -> None:
        """Raise if the statement must stop. Call it between steps, and before a commit."""
        if reason := self._find_reason_to_stop():
            raise reason

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock, since time spent waiting for the client does not count."""
        start, self._is_paused = time.monotonic(), True
        try:
            yield
        finally:
            self._deadline += time.monotonic() - start
            self._is_paused = False

    def interrupting(self, interrupt: Callable[[], None]) -> AbstractContextManager[None]:
        """Watch over work that cannot call `check`, such as DuckDB's.

        Once the statement must stop, another thread calls `interrupt` until the block ends.
        """

        def poll() -> None:
            if self._find_reason_to_stop():
                interrupt()

        return run_periodically(_POLL_SECONDS, poll, "stopping a query")

    def _find_reason_to_stop(self) -> HudiError | None:
        if self._is_cancelled():
            return CancelledError("the statement was cancelled")
        if not self._is_paused and time.monotonic() > self._deadline:
            return TooLargeError(
                f"the statement ran for over {self._seconds:g} s, the server's --sql-timeout"
            )
        return None
