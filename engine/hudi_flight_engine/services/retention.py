"""Which history must stay readable."""

from datetime import datetime, timedelta
from itertools import dropwhile, islice

from hudi_flight_engine.config.maintenance import Retention
from hudi_flight_engine.timeline.instants import CLEAN, Instant
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.travel import recorded_moment


def earliest_to_retain(state: TableState, retention: Retention, now: datetime) -> Instant | None:
    """None if all of history must stay."""
    since = now - timedelta(hours=retention.hours)
    limit = state.zone.safe_time(since)
    # Unfinished work reads the table as it was when it began.
    pending = [time for time, one in state.timeline.pending.items() if one.action != CLEAN]

    def is_recent(commit: Instant) -> bool:
        if commit.effective > limit:
            return True
        # On a local timeline it may have been dated early, while the zone was unknown.
        made = None if state.config.utc_timeline else recorded_moment(state, commit)
        return made is not None and made > since

    def is_too_new(commit: Instant) -> bool:
        is_awaited = any(commit.effective > time for time in pending)
        return is_awaited or (retention.hours > 0 and is_recent(commit))

    older = islice(state.history.newest_first(), retention.commits - 1, None)
    return next(dropwhile(is_too_new, older), None)
