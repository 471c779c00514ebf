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
        self._draft = BufferedStorage(storage)
        self.metadata = MetadataTable(self._draft, storage)
        """For use within `deciding`."""
        self.compacting = threading.Lock()
        self.clustering = threading.Lock()
        self.abandoned: set[str] = set()
        """Instants of ours that failed and could not be tidied up at the time."""

    def current(self) -> TableState:
        return self.loader.current()

    @contextmanager
    def deciding(self, state: TableState, reserve: str = "") -> Iterator[Storage]:
        """What the block writes is one decision. Needs the lock, and a state read under it.

        No other writer will be given the instant time `reserve`, or an earlier one.
        """
        try:
            try:
                with self.lock.checking_lease_on_damage():
                    yield self._draft
                steps = self._draft.steps()
            finally:
                self._draft.clear()
            if steps or reserve:
                self.lock.decide(CommitIntent.on(state.timeline, steps) if steps else None, reserve)
        except BaseException:
            # It may have read the draft's files, whose names another writer gives other contents.
            self.metadata.forget()
            raise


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
