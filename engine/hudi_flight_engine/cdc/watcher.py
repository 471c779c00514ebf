"""One thread that looks at a table for all who follow it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hudi_flight_engine.cdc.sharing import SharedWindows
from hudi_flight_engine.forking import check_begun_here, in_each_process
from hudi_flight_engine.timeline.state import TableState

# The pauses between looks grow from the first to the second while a table is quiet.
_LOCAL_PAUSES = 0.05, 0.5
_REMOTE_PAUSES = 0.25, 1.0
_QUIET_SHARE = 0.1
_PATIENCE_SECONDS = 1.0
"""How long looks must fail before followers hear of it. One may catch a file half written."""


class Subscription:
    def __init__(self, state: TableState, until: Callable[[], bool]) -> None:
        self.until = until
        self._latest: TableState | Exception = state
        self._failure: Exception | None = None
        self._woken = threading.Event()
        self._process_id = os.getpid()

    def wait(self, seconds: float | None) -> TableState:
        """The newest state that is known, as soon as there is news or `until` holds."""
        check_begun_here(self._process_id)
        self._woken.wait(seconds)
        self._woken.clear()
        if isinstance(latest := self._failure or self._latest, Exception):
            raise latest
        return latest

    def tell(self, found: TableState | Exception | None) -> None:
        if found is not None and found is not self._latest:
            self._latest = found
            self._woken.set()
        elif self._failure or self._is_over():
            self._woken.set()

    def _is_over(self) -> bool:
        """A failure of `until` is its own follower's, and must not end the others' watcher."""
        try:
            return self.until()
        except Exception as error:
            self._failure = error
            return True


class Watcher:
    """It runs only while there are followers, who sleep until it wakes them."""

    def __init__(self, current: Callable[[], TableState], is_local: bool) -> None:
        self._current = current
        self._pauses = _LOCAL_PAUSES if is_local else _REMOTE_PAUSES
        in_each_process(self._start)

    def _start(self) -> None:
        self._subscriptions: set[Subscription] = set()
        self._windows = SharedWindows()
        self._is_running = False
        self._failing_since: float | None = None
        self._lock = threading.Lock()
        self._poked = threading.Event()

    @property
    def shared_windows(self) -> SharedWindows | None:
        """None while there is nobody to share with."""
        return self._windows if len(self._subscriptions) > 1 else None

    def poke(self) -> None:
        """Look now. It costs a writer the same however many follow."""
        self._poked.set()

    @contextmanager
    def subscribed(self, state: TableState, until: Callable[[], bool]) -> Iterator[Subscription]:
        """`until` is called on the watcher's thread, and never once the block has ended."""
        subscription = Subscription(state, until)
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._watch, name="hudi-watcher", daemon=True).start()
                self._is_running = True
            self._subscriptions.add(subscription)
        self.poke()
        try:
            yield subscription
        finally:
            with self._lock:
                self._subscriptions.discard(subscription)
                if not self._subscriptions:
                    self._windows = SharedWindows()
                    self.poke()

    def _watch(self) -> None:
        shortest, longest = self._pauses
        known, since = None, time.monotonic()
        while True:
            self._poked.wait(min(longest, max(shortest, _QUIET_SHARE * (time.monotonic() - since))))
            self._poked.clear()
            with self._lock:
                # One who joins during the look may know a newer state than it finds.
                waiting = self._subscriptions.copy()
                if not waiting:
                    self._is_running, self._failing_since = False, None
                    return
            found = self._look()
            if found is not known:
                known, since = found, time.monotonic()
            with self._lock:
                for subscription in waiting & self._subscriptions:
                    subscription.tell(found)

    def _look(self) -> TableState | Exception | None:
        try:
            state = self._current()
        except Exception as error:  # the followers raise it
            self._failing_since = self._failing_since or time.monotonic()
            return error if time.monotonic() - self._failing_since > _PATIENCE_SECONDS else None
        self._failing_since = None
        return state
