"""Takes back the memory of calls whose clients have gone quiet.

gRPC cannot be made to end such a call, so it fails when its client next shows up.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hudi_flight_engine.errors import BusyError
from hudi_flight_engine.runtime.scheduler import log_failures

_CHECKS_PER_TIMEOUT = 10


@dataclass(eq=False)
class _Wait:
    deadline: float
    let_go: Callable[[], None]
    is_over: bool = False
    has_expired: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._waits: set[_Wait] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hudi-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    @contextmanager
    def waiting_for_client(self, let_go: Callable[[], None]) -> Iterator[None]:
        """If the block takes too long, `let_go` is called meanwhile, and leaving it raises."""
        wait = _Wait(time.monotonic() + self.seconds, let_go)
        self._waits.add(wait)
        try:
            yield
        finally:
            with wait.lock:
                wait.is_over = True
            self._waits.discard(wait)
        if wait.has_expired:
            raise BusyError(f"the call was idle for over {self.seconds:g} s and expired; try again")

    def _watch(self) -> None:
        while not self._closed.wait(self.seconds / _CHECKS_PER_TIMEOUT):
            for wait in self._waits.copy():
                with wait.lock:
                    if time.monotonic() > wait.deadline and not (wait.is_over or wait.has_expired):
                        wait.has_expired = True
                        with log_failures("freeing the memory of an idle call"):
                            wait.let_go()
