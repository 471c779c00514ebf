"""Instant times: `yyyyMMddHHmmssSSS` in the zone of the table's timeline."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo

from hudi_flight_engine.errors import InvalidRequestError

Clock = Callable[[], datetime]
Moment = str | int | datetime
"""A time as a user gives it."""

BEGINNING = "0" * 17

GREATEST_SKEW = timedelta(minutes=5)
"""Clocks that differ by more than this are not both right."""

_MILLISECOND = timedelta(milliseconds=1)
_LONGEST_WAIT = timedelta(milliseconds=20)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_BEFORE_HUDI = datetime(2016, 1, 1, tzinfo=UTC)
_EPOCH_UNITS_PER_SECOND = {
    digits - shorter: 10 ** (digits - 10) for digits in (10, 13, 16, 19) for shorter in (0, 1)
}
_MINUTE_DIGITS = 12
_INSTANT = re.compile("[0-9]{14}([0-9]{3})?")
_STARTS_AS_DATE = re.compile("20[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
_CALENDAR = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)?)?")
_FORMS = (
    "yyyyMMddHHmmss[SSS], yyyyMMddHHmm, Unix epoch time in s, ms, µs or ns, RFC 3339, "
    "yyyy-MM-dd HH:mm:ss[.SSS] or yyyy-MM-dd"
)


def format_time(moment: datetime) -> str:
    """A date and a time of day in the timeline's zone, as an instant time."""
    return f"{moment.year:04}{moment:%m%d%H%M%S}{moment.microsecond // 1000:03}"


def wall_time(text: str) -> datetime:
    """An instant time as a date and a time of day, with no zone."""
    date_and_time = datetime.fromisoformat(f"{text[:8]}T{text[8:14]}")
    return date_and_time + timedelta(milliseconds=int(text[14:17] or 0))


def parse_time(given: Moment, zone: tzinfo | None, now: datetime) -> str:
    """Any form that a user may give, as an instant time in a zone. None is that of this process."""
    try:
        text = str(given).strip().upper()
        if text and not text.strip("0"):
            return BEGINNING
        moment = given if isinstance(given, datetime) else _parse_moment(text, now)
        if moment.tzinfo:
            moment = moment.astimezone(zone).replace(tzinfo=None)
        return format_time(moment)
    except (ValueError, OverflowError):
        raise InvalidRequestError(f'"{given}" is not a time; use {_FORMS}') from None


def is_instant_time(given: Moment) -> bool:
    """Whether it is spelled as the times of commits and checkpoints are."""
    return bool(_INSTANT.fullmatch(str(given).strip()))


def next_time(above: str, clock: Clock, sleep: Callable[[float], None] | None = None) -> str:
    """The time now by a clock in the timeline's zone, and in any case later than `above`."""
    now = format_time(clock())
    if now > above:
        return now
    following = wall_time(above) + _MILLISECOND
    # Spark overlooks instants from the future, so let the clock catch up where it soon will.
    wait = following - wall_time(now)
    if sleep and wait <= _LONGEST_WAIT:
        sleep(wait.total_seconds())
    return format_time(following)


def _parse_moment(text: str, now: datetime) -> datetime:
    if _CALENDAR.fullmatch(text):
        return datetime.fromisoformat(text)
    if _INSTANT.fullmatch(text):
        return wall_time(text)
    units = _EPOCH_UNITS_PER_SECOND.get(len(text))
    if not (units and text.isascii() and text.isdigit()):
        raise ValueError(text)
    if len(text) == _MINUTE_DIGITS:  # as milliseconds it would be years before the first table
        if not _STARTS_AS_DATE.match(text):
            raise ValueError(text)
        return wall_time(f"{text}00")
    moment = _EPOCH + timedelta(milliseconds=int(text) * 1000 // units)
    # A date with a digit too many or too few is an epoch time in the 1970s or the 2030s.
    if _STARTS_AS_DATE.match(text) and not _BEFORE_HUDI <= moment <= now + timedelta(days=1):
        raise InvalidRequestError(
            f'"{text}" is ambiguous: it begins as a date, and is also a Unix epoch time in '
            f"{moment.year}; use yyyyMMddHHmmss[SSS] or RFC 3339"
        )
    return moment
