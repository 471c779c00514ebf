"""What an open table holds between requests."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from hudi_flight_engine.cdc.feed import TableWatcher
from hudi_flight_engine.commit.intent import BufferedStorage, CommitIntent
from hudi_flight_engine.commit.lock import TableLock
from hudi_flight_engine.config.table_config import TIMELINE_ZONE
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.metadata import MetadataTable
from hudi_flight_engine.read.table_cache import forget_outdated
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.state import StateLoader, TableState
from hudi_flight_engine.timeline.time_travel import MADE_AT
from hudi_flight_engine.timeline.times import (
    GREATEST_SKEW,
    Clock,
    format_time,
    next_time,
    wall_time,
)


class TableContext:
    def __init__(self, storage: Storage, runtime: Runtime) -> None:
        self.storage = storage
        self.runtime = runtime
        forget = partial(forget_outdated, runtime.memory)
        self.loader = StateLoader(storage, MetadataTable(storage).list_files, forget)
        self.watcher = TableWatcher(self.current, storage.is_local)
        init_per_process(self._start)

    def _start(self) -> None:
        """A forked child is another writer, with a lock owner of its own."""
        storage = self.storage
        self.lock = TableLock(storage, self.runtime, lambda: self.current().timeline)
        self._buffer = BufferedStorage(storage)
        self.metadata = MetadataTable(self._buffer, storage)
        """For use within `buffering`."""
        self.compacting = threading.Lock()
        self.clustering = threading.Lock()
        self.abandoned: set[str] = set()
        """Instants of ours that failed and could not be tidied up at the time."""

    def current(self) -> TableState:
        return self.loader.current()

    @contextmanager
    def buffering(self) -> Iterator[BufferedStorage]:
        """Collect changes to files, those made through `metadata` included. Needs the lock.

        Nothing is stored until the block calls `commit_buffered`, or `log_intent` and `apply`.
        Leaving the block discards whatever is still in the buffer.
        """
        is_stored = False
        try:
            with self.lock.checking_lease_on_damage():
                yield self._buffer
            is_stored = not self._buffer.operations()
        finally:
            self._buffer.clear()
            if not is_stored:
                # It may have cached buffered files, whose names another writer will use again.
                self.metadata.forget()

    def commit_buffered(self, state: TableState, reserve: str = "") -> None:
        """Store the buffered changes atomically: `log_intent`, and then `apply`."""
        if intent := self.log_intent(state, reserve):
            self.lock.apply(intent)

    def log_intent(self, state: TableState, reserve: str = "") -> CommitIntent | None:
        """Move the buffered changes into the lock file. Returns None if there are none.

        `state` must have been read under the lock. No other writer will be given the instant
        time `reserve`, or an earlier one.
        """
        operations = self._buffer.operations()
        self._buffer.clear()
        intent = CommitIntent.on(state.timeline, operations) if operations else None
        if intent or reserve:
            self.lock.log_intent(intent, reserve)
        return intent


_WIDEST_ZONE_GAP = timedelta(hours=26)
_NEGLIGIBLE = timedelta(seconds=1)


def new_instant_time(context: TableContext, state: TableState, after: str = "") -> str:
    """Above every time that the table has used. Needs the lock."""
    above = max(state.timeline.greatest_time, context.lock.floor, after)
    _check_not_ahead(context, state, above)
    state.zone_finder.keep()
    return next_time(above, timeline_clock(context, state), context.runtime.sleep)


def timeline_clock(context: TableContext, state: TableState) -> Clock:
    """What every instant of ours is dated by, the metadata table's included."""
    return state.zone.safe_clock(context.runtime.clock)


def time_metadata(context: TableContext, state: TableState, completion: str) -> dict[str, str]:
    """For a commit that could not be dated with the present time: when it was really made."""
    now = context.runtime.clock()
    is_true = abs(wall_time(completion) - state.zone.wall_time(now)) <= _NEGLIGIBLE
    return {} if is_true else {MADE_AT: now.isoformat()}


def _check_not_ahead(context: TableContext, state: TableState, above: str) -> None:
    """A commit must follow the last instant, so after one in the future it is in the future too."""
    config, latest = state.config, state.zone.latest_wall_time(context.runtime.clock())
    if above <= format_time(latest + GREATEST_SKEW):
        return
    lead = wall_time(above) - latest
    if not config.utc_timeline and lead <= _WIDEST_ZONE_GAP:
        remedy = f"if that engine is now in another time zone, set {TIMELINE_ZONE}"
    elif not config.is_adopted:
        remedy = "if no other engine writes the table any more, adopt it"
    else:
        return
    raise ConflictError(
        f"the table's last instant, {above}, is {lead // timedelta(minutes=1)} minutes in the "
        f"future, so a commit now could hide another engine's next one; wait, or {remedy}"
    )
