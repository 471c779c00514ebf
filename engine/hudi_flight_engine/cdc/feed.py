"""Following a table: reading one window after another, with no gap and no overlap.

Each follower has a `Feed`, and sleeps between commits. One `TableWatcher` thread for each table
polls the timeline and wakes them all. A commit of this process wakes the watcher at once.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile

from hudi_flight_engine.cdc.changes import open_changes
from hudi_flight_engine.errors import (
    HistoryExpiredError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
)
from hudi_flight_engine.read.plan import WINDOW_QUERIES, ScanRequest
from hudi_flight_engine.read.scan import Scan, open_scan
from hudi_flight_engine.read.table_cache import CachedValue
from hudi_flight_engine.runtime.cache import Cache
from hudi_flight_engine.runtime.forking import check_same_process, init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot, TimeTravel
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING

_LONGEST_LAG_SECONDS = 3
"""After trailing for this long, a follower takes all that waits as one window.

Commit by commit, it might never catch up, and be overtaken by the cleaner.
"""

_SHARED_WINDOW_BYTES = 256 << 10
"""Followers with the same request share one reading of a window up to this size."""
_SHARED_WINDOWS = 16

# The pause between polls is a fraction of how long the table has been quiet, within these bounds.
_PAUSE_PER_QUIET_SECOND = 0.1
_LOCAL_PAUSE_SECONDS = 0.05, 0.5
_REMOTE_PAUSE_SECONDS = 0.25, 1.0
_FAILURE_GRACE_SECONDS = 1.0
"""How long polls must fail before followers hear of it. One may catch a file half written."""


class Feed:
    """The commits of a table from some time on, those still to come included.

    Get one from `Table.follow`.
    """

    def __init__(
        self,
        request: ScanRequest,
        resume: bool,
        runtime: Runtime,
        refresh: Callable[[], TableState],
        watcher: TableWatcher,
    ) -> None:
        if request.query not in WINDOW_QUERIES:
            raise InvalidRequestError('follow needs the query "incremental" or "changes"')
        self._request, self._runtime, self._refresh = request, runtime, refresh
        self._watcher = watcher
        self._state = state = refresh()
        self.checkpoint = TimeTravel(state, runtime.clock()).start(request.start)
        """Where the scans so far end."""
        self._last_commit = self.checkpoint if resume else _find_last_commit(state, self.checkpoint)
        self._check_history(state)
        self._latest = Snapshot(state).checkpoint
        schema = self._open_window(request).schema
        self.schema = schema.with_metadata({"hudi.checkpoint": self.checkpoint})

    def scans(
        self, *, heartbeat: float | None = None, until: Callable[[], bool] = lambda: False
    ) -> Generator[Scan | None, None, None]:
        """Yield a scan for each commit, and None every `heartbeat` seconds while there is none.

        It ends soon after `until`, which another thread calls too, is true.
        """
        with self._watcher.subscribe(self._state, until) as subscription:
            next_beat = time.monotonic()
            while not until():
                for scan in self._catch_up(subscription):
                    yield scan
                    next_beat = time.monotonic() + (heartbeat or 0)
                if heartbeat is not None and time.monotonic() >= next_beat and not until():
                    yield None
                    next_beat = time.monotonic() + heartbeat
                if not until():
                    seconds = None if heartbeat is None else next_beat - time.monotonic()
                    self._await_new_state(subscription, seconds)

    def _catch_up(self, subscription: Subscription) -> Iterator[Scan]:
        deadline = time.monotonic() + _LONGEST_LAG_SECONDS
        while self.checkpoint < self._latest and not subscription.until():
            scan = None
            if self.checkpoint > BEGINNING and time.monotonic() < deadline:
                scan = self._try_next_commit()
            yield scan or self._advance_to(self._latest)
            self._await_new_state(subscription, 0)

    def _await_new_state(self, subscription: Subscription, seconds: float | None) -> None:
        try:
            state = subscription.wait(seconds)
        except NotFoundError:
            raise HistoryExpiredError("the table was dropped") from None
        if state is not self._state:
            self._check_history(state)
            self._state, self._latest = state, Snapshot(state).checkpoint

    def _try_next_commit(self) -> Scan | None:
        """Advance by one commit, or return None if that is cleaned or has an older schema.

        A longer window may still be readable.
        """
        times = (commit.effective for commit in self._state.history.newest_first())
        first = min(takewhile(lambda time: time > self.checkpoint, times), default=self._latest)
        try:
            return self._advance_to(first)
        except (HistoryExpiredError, InvalidRequestError, SchemaMismatchError):
            return None

    def _advance_to(self, end: str) -> Scan:
        request = replace(self._request, start=self.checkpoint, end=end)
        shared = self._watcher.shared_windows
        if shared is not None and self.checkpoint > BEGINNING:
            key = self._state.incarnation, repr(request)
            scan = shared.get(key, partial(self._open_shared_window, request)).value
        else:
            scan = self._open_window(request)
        if not scan.schema.equals(self.schema):
            raise SchemaMismatchError(
                "the table's schema has changed, and a stream has only one; "
                f'follow again with the start "{self.checkpoint}"'
            )
        self.checkpoint = self._last_commit = end
        return scan

    def _open_window(self, request: ScanRequest) -> Scan:
        open_query = open_changes if request.query == "changes" else open_scan
        return open_query(self._state, request, self._runtime, self._refresh)

    def _open_shared_window(self, request: ScanRequest) -> CachedValue[Scan]:
        """Read a small window once for all. A large one is left to each follower's own pace."""
        scan = self._open_window(request)
        scan.buffer_rows(_SHARED_WINDOW_BYTES)
        # All count as the same size, since each also keeps a state of the table alive.
        return CachedValue(scan, _SHARED_WINDOW_BYTES)

    def _check_history(self, state: TableState) -> None:
        """Check that this is still the table that was followed so far."""
        last = self._last_commit
        is_active = any(commit.effective == last for commit in state.timeline.commits.values())
        if not is_active and _find_last_commit(state, last) != last:
            raise HistoryExpiredError(
                f"the table has no commit at the checkpoint {last}, so it was dropped or rolled "
                "back; follow it from the beginning"
            )


def _find_last_commit(state: TableState, until: str) -> str:
    if until == BEGINNING:
        return until
    commit = Snapshot(state, InstantRange(completed=until)).last_commit
    return commit.effective if commit else BEGINNING


class TableWatcher:
    """Polls a table for all who follow it, on a thread that runs only while there are any."""

    def __init__(self, refresh: Callable[[], TableState], is_local: bool) -> None:
        self._refresh = refresh
        self._pause_seconds = _LOCAL_PAUSE_SECONDS if is_local else _REMOTE_PAUSE_SECONDS
        init_per_process(self._reset)

    def _reset(self) -> None:
        self._subscriptions: set[Subscription] = set()
        self._windows = Cache(_SHARED_WINDOWS * _SHARED_WINDOW_BYTES)
        self._is_running = False
        self._failing_since: float | None = None
        self._lock = threading.Lock()
        self._woken = threading.Event()

    @property
    def shared_windows(self) -> Cache | None:
        """The latest windows that followers have read. None while there is nobody to share with."""
        return self._windows if len(self._subscriptions) > 1 else None

    def wake(self) -> None:
        """Poll now. This costs a writer the same however many follow."""
        self._woken.set()

    @contextmanager
    def subscribe(self, state: TableState, until: Callable[[], bool]) -> Iterator[Subscription]:
        """Hear of the states that follow this one, for as long as the block lasts.

        `until` is called on the watcher's thread, and never once the block has ended.
        """
        subscription = Subscription(state, until)
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._watch, name="hudi-watcher", daemon=True).start()
                self._is_running = True
            self._subscriptions.add(subscription)
        self.wake()
        try:
            yield subscription
        finally:
            with self._lock:
                self._subscriptions.discard(subscription)
                if not self._subscriptions:
                    self._windows = Cache(_SHARED_WINDOWS * _SHARED_WINDOW_BYTES)
                    self.wake()

    def _watch(self) -> None:
        shortest, longest = self._pause_seconds
        known, quiet_since = None, time.monotonic()
        while True:
            pause = _PAUSE_PER_QUIET_SECOND * (time.monotonic() - quiet_since)
            self._woken.wait(min(longest, max(shortest, pause)))
            self._woken.clear()
            with self._lock:
                # One who joins during the poll may know a newer state than it finds.
                waiting = self._subscriptions.copy()
                if not waiting:
                    self._is_running, self._failing_since = False, None
                    return
            found = self._poll()
            if found is not known:
                known, quiet_since = found, time.monotonic()
            with self._lock:
                for subscription in waiting & self._subscriptions:
                    subscription.notify(found)

    def _poll(self) -> TableState | Exception | None:
        """Return the table's state, or the error for followers to raise, or None to try again."""
        try:
            state = self._refresh()
        except Exception as error:
            self._failing_since = self._failing_since or time.monotonic()
            has_lasted = time.monotonic() - self._failing_since > _FAILURE_GRACE_SECONDS
            return error if has_lasted else None
        self._failing_since = None
        return state


class Subscription:
    """Where one follower waits for news from the watcher."""

    def __init__(self, state: TableState, until: Callable[[], bool]) -> None:
        self.until = until
        self._latest: TableState | Exception = state
        self._failure: Exception | None = None
        self._woken = threading.Event()
        self._process_id = os.getpid()

    def wait(self, seconds: float | None) -> TableState:
        """Return the newest known state, as soon as there is news or `until` holds."""
        check_same_process(self._process_id)
        self._woken.wait(seconds)
        self._woken.clear()
        if isinstance(latest := self._failure or self._latest, Exception):
            raise latest
        return latest

    def notify(self, found: TableState | Exception | None) -> None:
        """Take the result of a poll, and wake the follower if it has anything to do."""
        if found is not None and found is not self._latest:
            self._latest = found
            self._woken.set()
        elif self._failure or self._has_ended():
            self._woken.set()

    def _has_ended(self) -> bool:
        # A failure of `until` is its own follower's, and must not end the others' watcher.
        try:
            return self.until()
        except Exception as error:
            self._failure = error
            return True
