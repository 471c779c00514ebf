"""Followers who ask for the same small window get the rows of one reading."""

import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile

import pyarrow as pa

from hudi_flight_engine.cdc.changes import open_scan
from hudi_flight_engine.errors import (
    HistoryExpiredError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
)
from hudi_flight_engine.read.plan import WINDOW_QUERIES, ReadRequest
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime.cache import Cache
from hudi_flight_engine.runtime.forking import check_same_process, init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.timeline.snapshot import InstantRange, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.time_travel import TimeTravel
from hudi_flight_engine.timeline.times import BEGINNING

_WINDOW_BYTES = 256 << 10
_WINDOWS = 16


class SharedWindows:
    def __init__(self) -> None:
        self._latest = Cache(_WINDOWS * _WINDOW_BYTES)

    def scan(self, key: Hashable, plan: Callable[[], Scan]) -> Scan:
        return self._latest.get(key, lambda: _Entry(_recorded(plan()))).scan


@dataclass(frozen=True)
class _Entry:
    scan: Scan
    nbytes = _WINDOW_BYTES
    """The same for all, since each also keeps a state of the table alive."""


class _Recording(Scan):
    def __init__(self, scan: Scan, rows: pa.Table) -> None:
        super().__init__(scan._plan, scan._runtime, scan._refresh)
        self.schema, self._original, self._rows = scan.schema, scan, rows

    def split(self) -> list[str]:
        return self._original.split()

    def _tables(self) -> Generator[pa.Table, None, None]:
        yield self._rows


def _recorded(scan: Scan) -> Scan:
    """A large window is left for each follower to read at its own pace."""
    batches, size = [], 0
    with closing(scan.batches()) as rest:
        for batch in rest:
            batches.append(batch)
            size += batch.get_total_buffer_size()
            if size > _WINDOW_BYTES:
                return scan
    return _Recording(scan, pa.Table.from_batches(batches, scan.schema))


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
        check_same_process(self._process_id)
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


class TableWatcher:
    """It runs only while there are followers, who sleep until it wakes them."""

    def __init__(self, current: Callable[[], TableState], is_local: bool) -> None:
        self._current = current
        self._pauses = _LOCAL_PAUSES if is_local else _REMOTE_PAUSES
        init_per_process(self._start)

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

    def wake(self) -> None:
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
        self.wake()
        try:
            yield subscription
        finally:
            with self._lock:
                self._subscriptions.discard(subscription)
                if not self._subscriptions:
                    self._windows = SharedWindows()
                    self.wake()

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


_LONGEST_LAG_SECONDS = 3
"""After trailing for this long, a follower takes all that waits as one window. Commit by commit,
it might never catch up, and be overtaken by the cleaner."""


class Feed:
    """The commits of a table from some time on, those still to come included."""

    def __init__(
        self,
        request: ReadRequest,
        resume: bool,
        runtime: Runtime,
        current: Callable[[], TableState],
        watcher: TableWatcher,
    ) -> None:
        """Use `Table.follow`."""
        if request.query not in WINDOW_QUERIES:
            raise InvalidRequestError('follow needs the query "incremental" or "changes"')
        self._request, self._runtime, self._current = request, runtime, current
        self._watcher = watcher
        self._state = state = current()
        self.checkpoint = TimeTravel(state, runtime.clock()).start(request.start)
        """Where the scans so far end."""
        self._last_commit = self.checkpoint if resume else _last_commit(state, self.checkpoint)
        self._check_history(state)
        self._latest = Snapshot(state).checkpoint
        schema = open_scan(state, request, runtime, current).schema
        self.schema = schema.with_metadata({"hudi.checkpoint": self.checkpoint})

    def scans(
        self, *, heartbeat: float | None = None, until: Callable[[], bool] = lambda: False
    ) -> Generator[Scan | None, None, None]:
        """A scan for each commit. With a `heartbeat`, also None that often while there is none.

        It ends soon after `until`, which another thread calls too, is true.
        """
        with self._watcher.subscribed(self._state, until) as subscription:
            next_beat = time.monotonic()
            while not until():
                for scan in self._backlog(subscription):
                    yield scan
                    next_beat = time.monotonic() + (heartbeat or 0)
                if heartbeat is not None and time.monotonic() >= next_beat and not until():
                    yield None
                    next_beat = time.monotonic() + heartbeat
                if not until():
                    seconds = None if heartbeat is None else next_beat - time.monotonic()
                    self._take_news(subscription, seconds)

    def _backlog(self, subscription: Subscription) -> Iterator[Scan]:
        deadline = time.monotonic() + _LONGEST_LAG_SECONDS
        while self.checkpoint < self._latest and not subscription.until():
            scan = None
            if self.checkpoint > BEGINNING and time.monotonic() < deadline:
                scan = self._next_commit()
            yield scan or self._advance(self._latest)
            self._take_news(subscription, 0)

    def _take_news(self, subscription: Subscription, seconds: float | None) -> None:
        try:
            state = subscription.wait(seconds)
        except NotFoundError:
            raise HistoryExpiredError("the table was dropped") from None
        if state is not self._state:
            self._check_history(state)
            self._state, self._latest = state, Snapshot(state).checkpoint

    def _next_commit(self) -> Scan | None:
        """None if it is cleaned or has an older schema: a longer window may yet be read."""
        times = (commit.effective for commit in self._state.history.newest_first())
        first = min(takewhile(lambda time: time > self.checkpoint, times), default=self._latest)
        try:
            return self._advance(first)
        except (HistoryExpiredError, InvalidRequestError, SchemaMismatchError):
            return None

    def _advance(self, end: str) -> Scan:
        request = replace(self._request, start=self.checkpoint, end=end)
        if (windows := self._watcher.shared_windows) and self.checkpoint > BEGINNING:
            key = self._state.incarnation, repr(request)
            scan = windows.scan(key, lambda: self._plan(request))
        else:
            scan = self._plan(request)
        if not scan.schema.equals(self.schema):
            raise SchemaMismatchError(
                "the table's schema has changed, and a stream has only one; "
                f'follow again with the start "{self.checkpoint}"'
            )
        self.checkpoint = self._last_commit = end
        return scan

    def _plan(self, request: ReadRequest) -> Scan:
        return open_scan(self._state, request, self._runtime, self._current)

    def _check_history(self, state: TableState) -> None:
        last = self._last_commit
        is_active = any(commit.effective == last for commit in state.timeline.commits.values())
        if not is_active and _last_commit(state, last) != last:
            raise HistoryExpiredError(
                f"the table has no commit at the checkpoint {last}, so it was dropped or rolled "
                "back; follow it from the beginning"
            )


def _last_commit(state: TableState, time: str) -> str:
    if time == BEGINNING:
        return time
    commit = Snapshot(state, InstantRange(completed=time)).last_commit
    return commit.effective if commit else BEGINNING
