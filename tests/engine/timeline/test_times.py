import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.timeline.times import BEGINNING, parse_time

DAY, SECOND, MILLISECOND = "20260315000000000", "20260315142530000", "20260315142530123"
NOW = datetime(2026, 12, 30, tzinfo=UTC)


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("20260315142530123", MILLISECOND),
        (20260315142530123, MILLISECOND),
        (" 20260315142530 ", SECOND),
        ("202603151425", "20260315142500000"),
        (202603150000, DAY),
        (1773584730, SECOND),
        ("1773584730123", MILLISECOND),
        (1773584730123999, MILLISECOND),
        (1773584730123999999, MILLISECOND),
        (999999999, "20010909014639000"),
        ("2026-03-15T14:25:30Z", SECOND),
        ("2026-03-15t14:25:30.123999999z", MILLISECOND),
        ("2026-03-15T19:55:30.123+05:30", MILLISECOND),
        ("2026-03-15 14:25:30", SECOND),
        ("2026-03-15 14:25:30.123", MILLISECOND),
        ("2026-03-15", DAY),
        (datetime(2026, 3, 15), DAY),
        (datetime(2026, 3, 14, 23, tzinfo=timezone(timedelta(hours=-1))), DAY),
        ("0001-01-01", "00010101000000000"),
        (0, BEGINNING),
        (BEGINNING, BEGINNING),
    ],
)
def test_every_form_of_time(in_tokyo, given, expected):
    assert parse_time(given, UTC, NOW) == expected


def test_a_local_timeline_shifts_only_times_that_have_a_zone(in_tokyo):
    assert parse_time("2026-03-15 14:25:30", None, NOW) == SECOND
    for given in ("2026-03-15T05:25:30Z", 1773552330, datetime(2026, 3, 15, 5, 25, 30, tzinfo=UTC)):
        assert parse_time(given, None, NOW) == SECOND


@pytest.mark.parametrize(
    "given",
    [
        *("", "now", "20260315", "2026-02-30", "20261315142530", "15/03/2026", "2026-03-15 14:25"),
        *("2026-03-15T14:25:30+25:00", "0001-01-01T00:00:00+01:00", "9" * 17, "9" * 5000),
        *(-1773584730, 1773584730.5, True, "202613150000", "202602300000", 202603152460, "9" * 12),
    ],
    ids=lambda given: str(given)[:30],
)
def test_anything_else_is_refused(given):
    with pytest.raises(InvalidRequestError, match="is not a time; use yyyyMMddHHmmss"):
        parse_time(given, UTC, NOW)


@pytest.mark.parametrize("digits", [9, 10, 13, 15, 16, 18, 19])
def test_a_date_with_too_few_or_too_many_digits_is_no_epoch_time(digits):
    with pytest.raises(InvalidRequestError, match="is ambiguous"):
        parse_time(f"{MILLISECOND}00"[:digits], UTC, NOW)


def test_an_epoch_time_that_has_passed_may_look_like_a_date():
    assert parse_time(2026031514, UTC, datetime(2035, 1, 1, tzinfo=UTC)) == "20340315103154000"
