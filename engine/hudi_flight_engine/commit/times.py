"""Choosing the time of a new instant."""

from datetime import timedelta

from hudi_flight_engine.commit.context import TableContext
from hudi_flight_engine.config.table import TIMELINE_ZONE
from hudi_flight_engine.errors import ConflictError
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import (
    GREATEST_SKEW,
    Clock,
    format_time,
    next_time,
    wall_time,
)
from hudi_flight_engine.timeline.travel import MADE_AT

_WIDEST_ZONE_GAP = timedelta(hours=26)
_NEGLIGIBLE = timedelta(seconds=1)


def new_time(context: TableContext, state: TableState, after: str = "") -> str:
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
