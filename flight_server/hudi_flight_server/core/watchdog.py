"""The watchdog, which frees the memory of requests whose clients have gone idle.

gRPC cannot be made to end such a call, so the request fails when its client next shows up.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hudi_flight_engine.errors import BusyError

_CHECKS_PER_TIMEOUT = 10
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _ClientWait:
    """One wait for a client. Its lock keeps the request from going on during `release`."""

    deadline: float
    release: Callable[[], None]
    is_over: bool = False
    has_expired: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Watchdog:
    """A thread that expires the waits for a client that last longer than `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._waits: set[_ClientWait] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hudi-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    @contextmanager
    def waiting_for_client(self, release: Callable[[], None]) -> Iterator[None]:
        """Watch a block that waits for the client to send or to read.

        If it takes too long, the watchdog's thread calls `release`, and leaving the block raises.
        """
        wait = _ClientWait(time.monotonic() + self._timeout, release)
        self._waits.add(wait)
        try:
            yield
        finally:
            with wait.lock:
                wait.is_over = True
            self._waits.discard(wait)
        if wait.has_expired:
            raise BusyError(
                f"the call was idle for over {self._timeout:g} s and expired; try again"
            )

    def _watch(self) -> None:
        while not self._closed.wait(self._timeout / _CHECKS_PER_TIMEOUT):
            for wait in self._waits.copy():
                with wait.lock:
                    if time.monotonic() > wait.deadline and not (wait.is_over or wait.has_expired):
                        wait.has_expired = True
                        try:
                            wait.release()
                        except Exception:  # the thread must go on for the other requests
                            _log.exception("freeing the memory of an idle call failed")
