"""Following a table: one window after another, with no gap and no overlap."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import takewhile

from hudi_flight_engine.cdc.scan import open_scan
from hudi_flight_engine.cdc.watcher import Subscription, Watcher
from hudi_flight_engine.errors import (
    HistoryExpiredError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
)
from hudi_flight_engine.read.plan import WINDOW_QUERIES, ReadRequest
from hudi_flight_engine.read.scan import Scan
from hudi_flight_engine.runtime import Runtime
from hudi_flight_engine.timeline.snapshot import Horizon, Snapshot
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import BEGINNING
from hudi_flight_engine.timeline.travel import TimeTravel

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
        watcher: Watcher,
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
    commit = Snapshot(state, Horizon(completed=time)).last_commit
    return commit.effective if commit else BEGINNING
