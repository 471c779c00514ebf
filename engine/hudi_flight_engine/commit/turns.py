"""Fairness. A busy holder takes the lock again sooner than any waiter can see that it was free."""

from datetime import datetime

from hudi_flight_engine.commit.lock_file import epoch_ms
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.base import Storage

_WANTED_FILE = ".hoodie/.locks/wanted"
_TURN_MS = 1000
_GAP_MS = 500
"""Long enough for a waiter to wake, look and swap."""


class Turns:
    """Waiters touch a file, and a holder that has had a long turn looks at it."""

    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self._storage = storage
        self._runtime = runtime
        self._turn_began = self._released = self._asked = 0
        self._last_wanted: datetime | None = None

    def give_way(self) -> None:
        """Before taking the lock."""
        if self._now() - self._released > _GAP_MS:
            self._turn_began = self._now()
        elif self._now() - self._turn_began > _TURN_MS:
            wanted = self._storage.modified(_WANTED_FILE)
            if wanted != self._last_wanted:
                self._runtime.sleep(_GAP_MS / 1000)
            self._last_wanted, self._turn_began = wanted, self._now()
        self._asked = self._now()

    def ask(self) -> None:
        """While another of our servers has the lock."""
        if self._now() - self._asked > _TURN_MS:
            self._asked = self._now()
            self._storage.touch(_WANTED_FILE)

    def note_release(self) -> None:
        self._released = self._now()

    def _now(self) -> int:
        return epoch_ms(self._runtime.clock())
