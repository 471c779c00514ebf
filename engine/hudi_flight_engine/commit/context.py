"""`TableContext`, which every write and service is given, and the choice of new instant times."""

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
from hudi_flight_engine.metadata.metadata_table import MetadataTable
from hudi_flight_engine.read.table_cache import forget_outdated
from hudi_flight_engine.runtime.forking import init_per_process
from hudi_flight_engine.runtime.runtime import Runtime
from hudi_flight_engine.storage.base import TableStorage
from hudi_flight_engine.timeline.snapshot import MADE_AT
from hudi_flight_engine.timeline.state import StateLoader, TableState
from hudi_flight_engine.timeline.times import (
    MAX_CLOCK_SKEW,
    Clock,
    format_time,
    next_time,
    wall_time,
)

_WIDEST_ZONE_GAP = timedelta(hours=26)
_NEGLIGIBLE_DRIFT = timedelta(seconds=1)


class TableContext:
    """What an open table keeps between requests: its storage, its cached state and its lock."""

    def __init__(self, storage: TableStorage, runtime: Runtime) -> None:
        self.storage = storage
        self.runtime = runtime
        forget = partial(forget_outdated, runtime.memory)
        self.loader = StateLoader(storage, MetadataTable(storage).list_files, forget)
        self.watcher = TableWatcher(self.current, storage.is_local)
        init_per_process(self._init_writer_state)

    def _init_writer_state(self) -> None:
        """This runs again in a forked child, which is another writer, with a lock of its own."""
        storage = self.storage
        self.lock = TableLock(storage, self.runtime, self.current)
        self._listed_at_lock_version = -1
        self._buffer = BufferedStorage(storage)
        self.metadata = MetadataTable(self._buffer, storage)
        """It writes to the buffer, so change it only within `buffering`."""
        self.compaction_mutex = threading.Lock()
        self.clustering_mutex = threading.Lock()
        self.last_begun_time = ""
        """The time of the last instant that we began. It is not used again, even if that failed."""
        self.abandoned_instants: set[str] = set()
        """The times of our own writes that failed and could not be rolled back at once."""

    def current(self) -> TableState:
        """Read the table's state, with all that any writer has committed by now."""
        version = self.lock.version
        state = self.loader.current()
        self._listed_at_lock_version = version
        return state

    def current_since_lock(self) -> TableState:
        """Like `current`, but it reuses a state that was read at the lock's present `version`."""
        is_recent = self._listed_at_lock_version == self.lock.version
        return (is_recent and self.loader.last_seen) or self.current()

    def choose_commit_time(self, reserved: str) -> str:
        """Choose an instant time, for the swap that takes the lock to reserve."""
        return _next_instant_time(self, self.current_since_lock(), reserved)

    @contextmanager
    def buffering(self) -> Iterator[BufferedStorage]:
        """Collect changes to files, those made through `metadata` included. Needs the lock.

        Nothing is stored until the block calls `commit_buffered`, or logs and applies what
        `take_intent` returns. Leaving the block discards whatever is still in the buffer.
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
                self.metadata.clear_cache()

    def commit_buffered(self, state: TableState, reserve: str = "") -> None:
        """Store the buffered changes atomically, by logging them as an intent and applying that.

        `state` must have been read under the lock. No other writer will be given the instant
        time `reserve`, or an earlier one.
        """
        intent = self.take_intent(state) if self._buffer.operations() else None
        if intent or reserve:
            self.lock.log_intent(intent, reserve)
        if intent:
            self.lock.apply(intent)

    def take_intent(self, state: TableState) -> CommitIntent:
        """Empty the buffer into an intent."""
        operations = self._buffer.operations()
        self._buffer.clear()
        return CommitIntent.based_on(state.timeline, operations)


def new_instant_time(context: TableContext, state: TableState, after: str = "") -> str:
    """Choose a time later than `after` and than any that the table has used. Needs the lock."""
    time = _next_instant_time(context, state, max(context.lock.reserved_time, after))
    state.zone_finder.save_observation()
    return time


def _next_instant_time(context: TableContext, state: TableState, after: str) -> str:
    above = max(state.timeline.greatest_time, after)
    _check_not_in_future(context, state, above)
    return next_time(above, timeline_clock(context, state), context.runtime.sleep)


def timeline_clock(context: TableContext, state: TableState) -> Clock:
    """Return the clock that dates every instant of ours, the metadata table's included."""
    return state.zone.safe_clock(context.runtime.clock)


def true_time_metadata(context: TableContext, state: TableState, completion: str) -> dict[str, str]:
    """Build the extra metadata that says when a commit was made, if its instant time does not."""
    now = context.runtime.clock()
    is_accurate = abs(wall_time(completion) - state.zone.wall_time(now)) <= _NEGLIGIBLE_DRIFT
    return {} if is_accurate else {MADE_AT: now.isoformat()}


def _check_not_in_future(context: TableContext, state: TableState, last_time: str) -> None:
    """Refuse to follow an instant from the future, which would put our commit there too."""
    config, latest = state.config, state.zone.latest_wall_time(context.runtime.clock())
    if last_time <= format_time(latest + MAX_CLOCK_SKEW):
        return
    lead = wall_time(last_time) - latest
    if not config.utc_timeline and lead <= _WIDEST_ZONE_GAP:
        remedy = f"if that engine is now in another time zone, set {TIMELINE_ZONE}"
    elif not config.is_adopted:
        remedy = "if no other engine writes the table any more, adopt it"
    else:
        return
    raise ConflictError(
        f"the table's last instant, {last_time}, is {lead // timedelta(minutes=1)} minutes in the "
        f"future, so a commit now could hide another engine's next one; wait, or {remedy}"
    )
