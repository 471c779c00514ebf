"""What a time that a user gives means on one table's timeline.

Either time of a commit, requested or completion, means that commit. Any other time is a moment, and
means the commits that had been made by then. Those are the ones dated up to it, unless a wrong
clock dated some ahead, or we held some back: dated them early, so as not to hide the commits of a
writer whose time zone we do not know.
"""

from datetime import datetime, timedelta
from itertools import takewhile

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.timeline.instants import Instant
from hudi_flight_engine.timeline.snapshot import InstantRange
from hudi_flight_engine.timeline.state import TableState
from hudi_flight_engine.timeline.times import (
    BEGINNING,
    MAX_CLOCK_SKEW,
    TimeLike,
    format_time,
    is_instant_time,
    parse_time,
    wall_time,
)

MADE_AT = "hudi.flight.made.at"
"""The key in a commit's extra metadata for when it was made, if its instant time differs."""


def recorded_moment(state: TableState, commit: Instant) -> datetime | None:
    """When a commit was really made, if it records that."""
    text = state.history.commit(commit).extra.get(MADE_AT)
    return datetime.fromisoformat(text) if text else None


class TimeTravel:
    """Turns the times of one request into instant times, on one state of the table."""

    def __init__(self, state: TableState, now: datetime) -> None:
        self._state = state
        self._now = now

    def instant_range(self, as_of: TimeLike) -> InstantRange:
        """Choose the commits that a read `as_of` a time sees."""
        time = self._parse(as_of)
        named = self._commits_named(as_of)
        if any(commit.requested == time for commit in named):
            return InstantRange(requested=time)
        if named:  # a commit that was still running at this completion time does not count
            return InstantRange(completed=time)
        return InstantRange(requested=self._resolve_moment(as_of))

    def requested_time(self, as_of: TimeLike) -> str:
        """Resolve a time for savepoints, which go by requested times alone."""
        instant_range = self.instant_range(as_of)
        for commit in self._commits_named(as_of):
            if commit.effective == instant_range.completed:
                return commit.requested
        return instant_range.requested

    def start(self, given: TimeLike | None) -> str:
        """Resolve the start of an incremental window, in the order in which commits took effect."""
        if given is None:
            return BEGINNING
        if completion := self._completion_time(given):
            return completion
        # A checkpoint keeps its meaning, whatever is committed later.
        if is_instant_time(given):
            return self._parse(given)
        time = self._resolve_moment(given, is_start=True)
        # It is returned as a checkpoint, and must not then name a commit that had only begun.
        if time in self._state.timeline.pending or self._completion_time(time) not in (None, time):
            return format_time(wall_time(time) - timedelta(milliseconds=1))
        return time

    def end(self, given: TimeLike) -> str:
        """Resolve the end of an incremental window, in the order in which commits took effect."""
        return self._completion_time(given) or self._resolve_moment(given)

    def _completion_time(self, given: TimeLike) -> str | None:
        """When the commit that a time names took effect; None if it names no commit."""
        time, state = self._parse(given), self._state
        if named := self._commits_named(given):
            return min(commit.effective for commit in named)
        is_pending = is_instant_time(given) and time in state.timeline.pending
        if is_pending and state.history.has_completion_times:
            raise InvalidRequestError(f"a window cannot begin or end at {time}, which is pending")
        return None

    def _commits_named(self, given: TimeLike) -> list[Instant]:
        """The commits that have this time as their requested or completion time.

        There are two if Spark completed one commit and requested the next within a millisecond.
        """
        time = self._parse(given)
        if time == BEGINNING or not is_instant_time(given):
            return []
        since = takewhile(lambda one: one.effective >= time, self._state.history.newest_first())
        return [one for one in since if time in (one.requested, one.effective)]

    def _parse(self, given: TimeLike) -> str:
        """Turn a time into an instant time as it stands, with no regard for misdated commits."""
        zone = None if is_instant_time(given) else self._state.zone.likely
        return parse_time(given, zone, self._now)

    def _resolve_moment(self, given: TimeLike, *, is_start: bool = False) -> str:
        """Find the instant time that separates the commits made by a moment from the later ones."""
        state, time, now = self._state, self._parse(given), self._parse(self._now)
        dates = [commit.effective for commit in state.timeline.commits.values()]
        is_ahead = max(dates, default="") > now
        may_be_held_back = not state.config.utc_timeline and not is_instant_time(given)
        if time == BEGINNING or not (is_ahead or may_be_held_back):
            return time
        if any(now < date <= time for date in dates):
            return time  # it points in among the commits that are dated ahead

        made_by, first_later = self._split_commits(
            time, may_be_held_back, count_undated=not is_start
        )
        if first_later <= time:
            return made_by
        if is_start and may_be_held_back:  # and so may be those that are yet to come
            lag = state.zone.wall_time(self._now) - state.zone.earliest_wall_time(self._now)
            time = self._parse(max(wall_time(time), datetime.min + lag) - lag)
        return max(time, made_by)

    def _split_commits(self, time: str, held_back: bool, *, count_undated: bool) -> tuple[str, str]:
        """The dates of the last commit that was made by a time, and of the first made after it.

        A commit whose true time nothing shows came at some point after the one before it. With
        `count_undated` that is taken to be at once, so that no acknowledged row is missed.
        """
        undated, first_later = "", "9" * len(BEGINNING)
        for commit in self._state.history.newest_first():
            made = self._time_made(commit, held_back and commit.effective <= time)
            if made is None:
                undated = undated or (commit.effective if count_undated else "")
            elif made <= time:
                return undated or commit.effective, first_later
            else:
                undated, first_later = "", commit.effective
        # Nothing shows when the table was made, only that it is there now.
        is_present = time >= self._parse(self._now - MAX_CLOCK_SKEW)
        return undated if undated and is_present else BEGINNING, first_later

    def _time_made(self, commit: Instant, held_back: bool) -> str | None:
        """When a commit was really made, as an instant time. None if nothing shows it."""
        state = self._state
        is_ahead = commit.effective > self._parse(self._now)
        if not is_ahead and not held_back:
            return commit.effective
        made = recorded_moment(state, commit)
        if made is None and not is_ahead:
            return commit.effective
        made = made or state.storage.modified(state.timeline.path(commit))
        if made is None or made > self._now + MAX_CLOCK_SKEW:
            return None
        return self._parse(made)
