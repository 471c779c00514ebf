"""Partition paths, in each format that Hudi writes."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from tests.engine.keygen.tables import (
    DEFAULT,
    HIVE_STYLE,
    OURS,
    URL_ENCODED,
    config,
    generator,
    paths_of,
)

AT = pa.array(
    [datetime(2024, 1, 2, 3, 4, 5, 123456, UTC), datetime(2024, 7, 1, 18, 30, tzinfo=UTC)],
    pa.timestamp("us", "UTC"),
)


def timed(output, **settings):
    settings["output_dateformat"] = output
    return {f"hoodie.keygen.timebased.{k.replace('_', '.')}": v for k, v in settings.items()}


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({}, ["a/b", "x y+é", "50%=", DEFAULT, DEFAULT]),
        (URL_ENCODED, ["a%2Fb", "x y+é", "50%25%3D", DEFAULT, DEFAULT]),
        (HIVE_STYLE, ["p=a/b", "p=x y+é", "p=50%=", f"p={DEFAULT}", f"p={DEFAULT}"]),
    ],
)
def test_styles(properties, expected):
    rows = pa.table({"p": pa.chunked_array([["a/b", "x y+é"], [], ["50%=", "", None]])})
    assert paths_of(config("", "p", properties), rows) == expected


def test_several_columns_make_nested_folders():
    rows = pa.table({"p": ["a", "b", "a", "a"], "n": [{"q": 1}, {"q": 1}, None, {"q": 1}]})
    table = config("", "p,n.q", HIVE_STYLE)
    assert paths_of(table, rows) == ["p=a/n.q=1", "p=b/n.q=1", f"p=a/n.q={DEFAULT}", "p=a/n.q=1"]
    assert paths_of(table, rows.slice(0, 0)) == []


@pytest.mark.parametrize("paths", [["2024-01-02", "1999-12-31"], ["2024/01/02", "1999/12/31"]])
def test_slashes_in_dates_follow_the_stored_rows(paths):
    rows = pa.table({"d": [date(2024, 1, 2), date(1999, 12, 31)]})
    assert paths_of(config("", "d"), rows, paths=paths[:1]) == paths


def test_no_partitions():
    assert paths_of(config(), pa.table({"p": [1, 2]})) == ["", ""]


@pytest.mark.parametrize(
    "value",
    ["..", ".", "a/../b", "/a", "a/", "a//b", ".hoodie", "a/.HOODIE_x", "a\0", "a\n", "é" * 128],
)
def test_unsafe_values_are_refused(value):
    with pytest.raises(InvalidRequestError, match='column "p" cannot hold'):
        paths_of(config("", "p"), pa.table({"p": ["fine", value]}))


def test_escaping_and_prefixes_make_values_safe():
    rows = pa.table({"p": ["..", "/a\0"]})
    assert paths_of(config("", "p", HIVE_STYLE | URL_ENCODED), rows) == ["p=..", "p=%2Fa%00"]


def test_only_the_outermost_folder_cannot_hold_a_colon():
    rows = pa.table({"p": ["a"], "clock": ["12:30"]})
    assert paths_of(config("", "p,clock"), rows) == ["a/12:30"]
    assert paths_of(config("", "clock", URL_ENCODED), rows) == ["12%3A30"]
    with pytest.raises(InvalidRequestError, match="colon"):
        paths_of(config("", "clock,p", HIVE_STYLE), rows)


def test_a_path_has_a_greatest_length():
    with pytest.raises(InvalidRequestError, match="bytes long"):
        paths_of(config("", "p"), pa.table({"p": ["a/" * 400 + "a"]}))


def test_stored_paths_that_contradict_the_properties_are_refused():
    with pytest.raises(UnsupportedError, match="p=a"):
        generator(config("", "p"), pa.table({"p": ["a"]}), paths=["p=a"])


@pytest.mark.parametrize(
    "paths",
    [
        ["1704164645123456", "1719858600000000"],
        ["2024-01-02 03%3A04%3A05", "2024-07-01 18%3A30%3A00"],
    ],
)
def test_timestamp_folders_follow_the_stored_rows(paths):
    assert paths_of(config("", "at"), pa.table({"at": AT}), paths=paths[:1]) == paths


@pytest.mark.parametrize(
    ("values", "settings", "paths"),
    [
        (AT, timed("yyyy/MM/dd"), ["2024/01/02", "2024/07/01"]),
        (AT, timed("yyyyMMdd", timezone="GMT+5:30"), ["20240102", "20240702"]),
        (AT, timed("MM-dd'T'HH", output_timezone="Europe/Paris"), ["01-02T04", "07-01T20"]),
        (AT, timed("hh-mm-ss.SSS"), ["03-04-05.123", "06-30-00.000"]),
        ([1704164645, -1, None], timed("yyyy/M/d"), ["2024/1/2", "1969/12/31", "1970/1/1"]),
        ([1704164645123, 1704164645124], timed("yyyy/MM"), ["2024/01", "2024/01"]),
        ([date(2024, 1, 2), None], timed("yyyyMMdd"), ["20240102", "19700102"]),
        (
            ["2024-01-02T23:00+02:00", "20240305", None],
            timed("dd/HH", input_dateformat="yyyy-MM-dd'T'HH:mmZ,yyyyMMdd", timezone="GMT+8"),
            ["03/05", "05/00", "01/08"],
        ),
    ],
)
def test_time_folders_are_learned_from_one_row(values, settings, paths):
    table = config("", "t", settings, kind="TIMESTAMP")
    assert paths_of(table, pa.table({"t": values}), paths=paths[:1]) == paths


@pytest.mark.parametrize(
    ("values", "settings", "paths", "message"),
    [
        (AT, timed("yyyy"), None, "no stored row"),
        ([0], timed("yyyy"), ["1970"], "no stored row"),
        (AT, timed("yyyy/MM/dd/HH"), ["2024/01/02/12"], "in an unknown form"),
        (AT, timed("yyyy/ww"), ["2024/01"], '"ww"'),
        (AT, timed("yyyy", timezone="Mars/Olympus"), ["2024"], "Mars"),
    ],
)
def test_time_folders_that_cannot_be_confirmed_are_refused(values, settings, paths, message):
    with pytest.raises(UnsupportedError, match=message):
        generator(config("", "t", settings, kind="TIMESTAMP"), pa.table({"t": values}), paths=paths)


@pytest.mark.parametrize("values", [["soon"], ["20241301"], [2**62]])
def test_a_value_that_is_no_time_is_refused(values):
    settings = OURS | timed("yyyy", input_dateformat="yyyyMMdd", timestamp_type="UNIX_TIMESTAMP")
    with pytest.raises(InvalidRequestError, match='"t"'):
        paths_of(config("", "t", settings, kind="TIMESTAMP"), pa.table({"t": values}))


@pytest.mark.parametrize("fields", ["p:SIMPLE,at:TIMESTAMP", "p,at"])
def test_a_custom_format_is_learned_only_where_the_hour_proves_the_zone(fields):
    table, rows = config("", fields, kind="CUSTOM"), pa.table({"p": ["a", "b"], "at": AT})
    assert paths_of(table, rows, paths=["a/2024/01/02/03"])[1] == "b/2024/07/01/18"
    with pytest.raises(UnsupportedError, match="timebased"):
        generator(table, rows, paths=["a/2024/01/02"])
    told = config("", fields, timed("yyyy/MM/dd"), kind="CUSTOM")
    assert paths_of(told, rows, paths=["a/2024/01/02"])[1] == "b/2024/07/01"
