"""The time zone of a table's timeline.

A `LOCAL` timeline is in the zone of whichever JVM writes it, and Hudi does not store that zone.
Spark dates a commit by its own clock even if the timeline has a later one, and the later one then
hides it. So our commits must never be dated ahead of the other writer's clock.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from hudi_flight_engine.config.table import CREATED_HERE, TableConfig
from hudi_flight_engine.storage.base import Storage
from hudi_flight_engine.timeline.history import History
from hudi_flight_engine.timeline.instants import Instant, State
from hudi_flight_engine.timeline.times import Clock, format_time, wall_time

_NOTE_FILE = ".hoodie/.flight/timeline_zone"
_OFFSET_STEP = timedelta(minutes=15)
_OFFSET_TOLERANCE = timedelta(minutes=1)
_CLOCK_CHANGE = timedelta(hours=1)
_FILE_TIME_RESOLUTION = timedelta(seconds=1)


@dataclass(frozen=True)
class TimelineZone:
    """A zone of None is that of this process."""

    likely: tzinfo | None
    """The one in which users' times are read."""
    possible: Sequence[tzinfo | None]
    """All that another writer may be in."""

    def wall_time(self, moment: datetime) -> datetime:
        """What the clocks of the likely zone show at a moment."""
        return moment.astimezone(self.likely).replace(tzinfo=None)

    def earliest_wall_time(self, moment: datetime) -> datetime:
        """No writer's clock shows less from this moment on, even if it is about to be put back."""
        offsets = [*self._offsets(moment), *self._offsets(moment + _CLOCK_CHANGE)]
        return _in_utc(moment) + min(offsets)

    def latest_wall_time(self, moment: datetime) -> datetime:
        return _in_utc(moment) + max(self._offsets(moment))

    def safe_clock(self, clock: Clock) -> Clock:
        """The clock that dates our instants."""
        return lambda: self.earliest_wall_time(clock())

    def safe_time(self, moment: datetime) -> str:
        """The earliest instant time that a commit of ours gets at this moment."""
        return format_time(self.earliest_wall_time(moment))

    def _offsets(self, moment: datetime) -> list[timedelta]:
        return [_offset(zone, moment) for zone in self.possible]


_UTC_ZONE = TimelineZone(UTC, [UTC])
_OWN_ZONE = TimelineZone(None, [None])
UNKNOWN_ZONE = TimelineZone(None, [timezone(timedelta(hours=hours)) for hours in (-12, 14)])


class ZoneFinder:
    """Works the zone out from storage's file times, and remembers it from state to state.

    A reading is the time of a commit, with its writer's offset if the file times show one. The
    last reading is noted in the table, since the commits that gave it will be archived or copied.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._last: tuple[list[Instant], TimelineZone] | None = None
        self._unnoted: datetime | None = None

    def find(self, config: TableConfig, history: History) -> TimelineZone:
        if config.utc_timeline:
            return _UTC_ZONE
        if named := config.timeline_zone:
            return TimelineZone(named, [named])
        writes = [one for one in history.timeline.commits.values() if _is_write(one, history)]
        foreign = [one for one in writes if not history.commit(one).is_ours][-2:]
        last = self._last
        if last is None or last[0] != foreign:
            last = self._last = foreign, self._work_out(config, history, foreign, writes[-2:])
        return last[1]

    def keep(self) -> None:
        """Note a new reading in the table. For a writer that holds the lock."""
        if reading := self._unnoted:
            self._storage.replace(_NOTE_FILE, reading.isoformat().encode())
            self._unnoted = None

    def _work_out(
        self, config: TableConfig, history: History, foreign: list[Instant], latest: list[Instant]
    ) -> TimelineZone:
        noted = self._read_note()
        if noted and not (foreign and _dated(foreign[-1]) > noted.replace(tzinfo=None)):
            return _zone_of(noted)
        if foreign:
            reading = self._read_files(history, foreign)
            self._unnoted = reading if reading.tzinfo or noted else None
            return _zone_of(reading)
        if not config.flag(CREATED_HERE):
            return UNKNOWN_ZONE
        # Its creator asked for a local timeline, and may have been a server in another zone.
        own = self._read_files(history, latest) if latest else None
        if own and own.tzinfo and _offset(None, own) != own.utcoffset():
            self._unnoted = own
            return _zone_of(own)
        return _OWN_ZONE

    def _read_note(self) -> datetime | None:
        with suppress(FileNotFoundError, ValueError):
            return datetime.fromisoformat(self._storage.read(_NOTE_FILE).decode())
        return None

    def _read_files(self, history: History, commits: list[Instant]) -> datetime:
        """A copy that passes for the original only seems further west, which is the safe side."""
        first, last = commits[0], commits[-1]
        # These are the files that were written just when the commits got their times.
        opening = first.in_state(State.REQUESTED)
        closing = last if history.has_completion_times else last.in_state(State.REQUESTED)
        opened = self._storage.modified(history.timeline.path(opening))
        closed = self._storage.modified(history.timeline.path(closing))
        dated = _dated(last)
        if opened is None or closed is None:
            return dated
        # Files that were made one after another are copied all at once.
        is_copy = closed - opened + _FILE_TIME_RESOLUTION < (dated - wall_time(first.requested)) / 4
        lead = dated - _in_utc(closed)
        offset = round(lead / _OFFSET_STEP) * _OFFSET_STEP
        if is_copy or abs(lead - offset) > _OFFSET_TOLERANCE or abs(offset) >= timedelta(days=1):
            return dated
        return dated.replace(tzinfo=timezone(offset))


def _is_write(commit: Instant, history: History) -> bool:
    """Services do not record whether they are ours."""
    return not history.commit(commit).is_service


def _zone_of(reading: datetime) -> TimelineZone:
    """An offset is shared by zones that change their clocks on other days, or never."""
    if reading.tzinfo is None:
        return UNKNOWN_ZONE
    offset = reading.utcoffset()
    is_own = _offset(None, reading) == offset
    if is_own and not offset:
        return TimelineZone(None, [None, UTC])
    possible = [zone for zone in _all_zones() if _offset(zone, reading) == offset]
    return TimelineZone(None if is_own else reading.tzinfo, possible) if possible else UNKNOWN_ZONE


@cache
def _all_zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]


def _dated(commit: Instant) -> datetime:
    return wall_time(commit.effective)


def _offset(zone: tzinfo | None, moment: datetime) -> timedelta:
    return moment.astimezone(zone).utcoffset() or timedelta()


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None)
