"""Which history must stay readable."""

from datetime import datetime, timedelta
from itertools import dropwhile, islice

from hudi_flight_engine.config.maintenance import Retention
from hudi_flight_engine.timeline.instants import CLEAN, Instant
from hudi_flight_engine.timeline.state import TableState


def earliest_to_retain(state: TableState, retention: Retention, now: datetime) -> Instant | None:
    """None if all of history must stay."""
    limit = state.zone.safe_time(now - timedelta(hours=retention.hours))
    # Unfinished work reads the table as it was when it began.
    pending = [time for time, one in state.timeline.pending.items() if one.action != CLEAN]

    def is_too_new(commit: Instant) -> bool:
        is_recent = retention.hours > 0 and commit.effective > limit
        return is_recent or any(commit.effective > time for time in pending)

    older = islice(state.history.newest_first(), retention.commits - 1, None)
    return next(dropwhile(is_too_new, older), None)
