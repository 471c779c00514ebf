import math
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.expr.clauses import parse_filter

NOON = datetime(2024, 4, 1, 12)
TIMES = [datetime(2024, 4, 1), NOON, datetime(1969, 12, 31, 23), None]
ROWS = pa.table(
    {
        "small": pa.array([1, 2, -(2**31), None], pa.int32()),
        "large": [2**53, 2**53 + 1, 0, None],
        "single": pa.array([0.1, 2.0, math.inf, None], pa.float32()),
        "level": [-0.0, math.nan, 1.5, None],
        "price": pa.array(
            [Decimal("19.99"), Decimal(2), Decimal("-0.01"), None], pa.decimal128(9, 2)
        ),
        "text": ["100%", "it's\né", "", None],
        "raw": [b"a", b"\xff", b"", None],
        "fixed": pa.array([b"ab", b"cd", b"ab", None], pa.binary(2)),
        "flag": [True, False, True, None],
        "day": [date(2024, 4, 1), date(2024, 4, 2), date(1969, 12, 31), None],
        "timestamp": pa.array(TIMES, pa.timestamp("us", "UTC")),
        "local": TIMES,
        "point": [{"x": 1, "tag": {"name": "a"}}, {"x": 20, "tag": None}, None, None],
        "tags": [["a"], [], None, None],
        "odd.name": [1, 2, 3, 4],
        "show": [1, 2, 3, 4],
    }
)


def matching(filter, rows=ROWS):
    mask = parse_filter(filter, rows.schema).evaluate(rows)
    assert (len(mask), mask.null_count) == (rows.num_rows, 0)
    return [index for index, matches in enumerate(mask.to_pylist()) if matches]


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ("small > 1.5", [1]),
        ("1.5 >= small", [0, 2]),
        ("small <> 1.5", [0, 1, 2]),
        ("small < 99999999999999999999", [0, 1, 2]),
        ("small <= -2147483649", []),
        ("small = -2147483648", [2]),
        ("SMALL = '2'", [1]),
        ("large = 9007199254740993", [1]),
        ("large = 9007199254740993e0", [1]),
        ("large < 1e999", [0, 1, 2]),
        ("price = 19.990", [0]),
        ("price > 19.989999999999999999999999999999999999999999", [0]),
        ("price = small", [1]),
        ("single = 0.1", [0]),
        ("single = 0.1e0", []),
        ("single = small", [1]),
        ("single > 1e300", [2]),
        ("level = 0", [0]),
        ("level > 1e308", [1]),
        ("level = level", [0, 1, 2]),
        ("level > single", [1]),
        ("level IN (0, 'NaN')", [0, 1]),
        ("small IN (1, 1.5, 99999999999, NULL)", [0]),
        ("small NOT IN (1, NULL)", []),
        ("small NOT IN (1, price)", [2]),
        ("small NOT BETWEEN 1 AND 1.5", [1, 2]),
        ("NOT (small = 1 OR small = NULL)", []),
        ("small <=> NULL", [3]),
        ("small IS DISTINCT FROM 1", [1, 2, 3]),
        ("flag", [0, 2]),
        ("NOT flag", [1]),
        ("flag IS NOT TRUE", [1, 3]),
        ("flag IS FALSE", [1]),
        ("text = ''", [2]),
        ("text LIKE 'it''s__'", [1]),
        (r"text LIKE '%\%'", [0]),
        ("text NOT LIKE '1%!%' ESCAPE '!'", [1, 2]),
        ("text LIKE '1.0%'", []),
        ("text ILIKE 'IT%É'", [1]),
        ("text RLIKE '^[0-9]+'", [0]),
        ("raw > 'a'", [1]),
        ("raw = X'ff'", [1]),
        ("fixed IN ('ab', 'abc')", [0, 2]),
        ("day >= DATE '2024-04-02'", [1]),
        ("day < '2024-04-01 00:00:01'", [0, 2]),
        ("day = timestamp", [0]),
        ("timestamp = TIMESTAMP '2024-04-01 12:00:00'", [1]),
        ("timestamp = '2024-04-01T14:00:00+02:00'", [1]),
        ("timestamp > DATE '2024-04-01'", [1]),
        ("local = TIMESTAMP_NTZ '2024-04-01 12:00:00'", [1]),
        ("local = timestamp", [0, 1, 2]),
        ("point.x > 10", [1]),
        ("point.tag.name IS NULL", [1, 2, 3]),
        ("tags IS NOT NULL", [0, 1]),
        ('"odd.name" = 1 OR `odd.name` = 2', [0, 1]),
        ("show = 4", [3]),
        ("large <> 0 AND 1 / large > 0", [0, 1]),
        ("large = 0 OR 1 / large < 0", [2]),
        ("1 = 1", [0, 1, 2, 3]),
        ("NULL", []),
        ([], [0, 1, 2, 3]),
        ([["price", "=", 19.99], ["point.x", "<", 2]], [0]),
        ([["single", "=", 0.10000000149011612]], [0]),
        ([["odd.name", "NOT IN", [1, 2]]], [2, 3]),
        ([["small", "not in", []]], [0, 1, 2]),
        ([["small", "<", math.nan]], [0, 1, 2]),
        ([["level", "<", 1e-300]], [0]),
        ([["text", "like", "1%"]], [0]),
        ([["day", "=", "2024-04-02"]], [1]),
        ([["day", "=", date(2024, 4, 2)], ["timestamp", "=", NOON.replace(tzinfo=UTC)]], [1]),
    ],
)
def test_filter_selects_rows(filter, expected):
    assert matching(filter) == expected


@pytest.mark.parametrize(
    ("filter", "cause"),
    [
        ("smal = 1", 'no column "smal"; did you mean "small"?'),
        ("point.tg IS NULL", 'no field "tg" in "point"; did you mean "tag"?'),
        ("small.x = 1", '"small" is int and has no field "x"'),
        ("small", "must be boolean, not int"),
        ("text > 1", "cannot mix string and int"),
        ("small = 'x'", "'x' is not a usable number"),
        ("small = 1e999999999", "not a usable number"),
        ("day = '2024-02-30'", "2024-02-30"),
        ("day = DATE 'soon'", "soon"),
        ("tags = tags", "cannot compare values of type array<string>"),
        ("uper(text) = 'A'", 'no function "uper"; did you mean "upper"?'),
        ("upper(text, text) = 'A'", "upper cannot take 2"),
        ("text LIKE text", "must be a constant string"),
        ("text RLIKE '('", "regular expression"),
        ("small IN (SELECT 1)", "IN takes a list"),
        ("(SELECT 1) = 1", "not supported"),
        ("tags[0] = 'a'", "not supported"),
        ("small = 1 flag", "syntax error near 'flag'"),
        ("small = 1; flag", "one SQL expression"),
        ("small =", "syntax error"),
        ("text = 'a", "unclosed quote"),
        ("", "''"),
        ([["small", "~", 1]], 'no operator "~"'),
        ([["small", "in", 1]], "takes a list"),
        ([["small", "=", [1]]], "cannot use a list"),
        ([["small", "=", None]], "use IS NULL"),
        ([["text", "=", "\ud800"]], "not valid Unicode"),
        (["small", "=", 1], "[column, operator, value]"),
    ],
)
def test_bad_filter_is_refused_when_parsed(filter, cause):
    with pytest.raises(InvalidRequestError, match=re.escape(cause)):
        parse_filter(filter, ROWS.schema)


def test_long_filters_work():
    values = range(2, 2002)
    assert matching(" OR ".join(f"small = {value}" for value in values)) == [1]
    assert matching(f"small IN ({', '.join(map(str, values))})") == [1]


@pytest.mark.parametrize(
    "filter",
    [
        "(" * 2000 + "flag" + ")" * 2000,
        "NOT " * 2000 + "flag",
        "small" + " + 1" * 2000 + " > 0",
        "nullif(" * 25 + "small" + ", 1)" * 25 + " > 0",
    ],
    ids=["brackets", "negations", "sums", "repeated operands"],
)
def test_deep_filters_are_refused(filter):
    with pytest.raises(InvalidRequestError, match=r"too deeply|too large"):
        parse_filter(filter, ROWS.schema)


def test_only_the_named_columns_are_needed():
    predicate = parse_filter("point.x > small AND tags IS NOT NULL", ROWS.schema)
    assert predicate.columns == {"point", "small", "tags"}
    assert predicate.paths == {("point", "x"), ("small",)}
    mask = predicate.evaluate(ROWS.select(["tags", "small", "point"]))
    assert mask.to_pylist() == [False, True, False, False]


def test_chunked_empty_and_columnless_tables():
    chunked = pa.concat_tables([ROWS.slice(1), ROWS.slice(0, 0), ROWS])
    assert matching("point.x = 20", chunked) == [0, 4]
    assert matching("small + 1 > 0", ROWS.schema.empty_table()) == []
    assert matching("TRUE", ROWS.select([])) == [0, 1, 2, 3]


def test_the_current_time_can_be_given():
    now = datetime(2024, 4, 2, 6, tzinfo=UTC)
    filter = "timestamp > now() - INTERVAL 1 DAY AND day = current_date"
    mask = parse_filter(filter, ROWS.schema, now=now).evaluate(ROWS)
    assert mask.to_pylist() == [False, True, False, False]
