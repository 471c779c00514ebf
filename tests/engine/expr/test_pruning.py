import math
from datetime import date

import pyarrow as pa
import pytest

from hudi_flight_engine.expr.clauses import parse_filter
from hudi_flight_engine.expr.tree import ColumnRange

SCHEMA = pa.schema(
    {
        "n": pa.int32(),
        "x": pa.float64(),
        "city": pa.string(),
        "day": pa.date32(),
        "flag": pa.bool_(),
        "empty": pa.int32(),
        "other": pa.int32(),
        "point": pa.struct({"x": pa.int32()}),
    }
)


def between(low, high, type, has_null=False):
    return ColumnRange(pa.scalar(low, type), pa.scalar(high, type), has_null, has_value=True)


RANGES = {
    ("n",): between(10, 20, pa.int32()),
    ("x",): between(0.0, 1.0, pa.float64()),
    ("city",): between("oslo", "rome", pa.string(), has_null=True),
    ("day",): between(date(2024, 4, 1), date(2024, 4, 1), pa.date32()),
    ("flag",): between(False, False, pa.bool_()),
    ("empty",): ColumnRange(None, None, has_null=True, has_value=False),
    ("point", "x"): ColumnRange(None, pa.scalar(5, pa.int32()), has_null=True, has_value=True),
}


@pytest.mark.parametrize(
    ("ruled_out", "possible"),
    [
        ("n > 20", "n >= 20"),
        ("n < 9.5", "n < 10.5"),
        ("n = 15.5", "n <> 15.5"),
        ("n > 4 * 5", "n + 0 > 20"),
        ("n IN (9, 21)", "n IN (9, 15, 21)"),
        ("n NOT BETWEEN 10 AND 20", "n NOT BETWEEN 11 AND 20"),
        ("n IS NULL", "city IS NULL"),
        ("n = 1 AND other = 1", "n = 1 OR other = 1"),
        ("n = NULL", "(n = NULL) IS NOT TRUE"),
        ("x < 0", "x <= -0e0"),
        ("x = 2", "x > 2"),
        ("city LIKE 'sf%x'", "city LIKE 'ro%x'"),
        ("city < 'oslo'", "city NOT LIKE 'oslo%'"),
        ("day <> '2024-04-01'", "day NOT IN ('2024-04-02')"),
        ("year(day) = 2023", "month(day) = 4"),
        ("flag", "NOT flag"),
        ("empty <> 1", "coalesce(empty, 1) = 1"),
        ("empty IS NOT NULL", "empty IS NULL"),
        ("point.x > 5", "point.x < -1000"),
        ("FALSE", "1 / (day(day) - 1) > 0"),
    ],
)
def test_ranges_rule_out_only_what_cannot_match(ruled_out, possible):
    assert not parse_filter(ruled_out, SCHEMA).may_match(RANGES)
    assert parse_filter(possible, SCHEMA).may_match(RANGES)


def test_a_bound_of_nan_is_unknown():
    ranges = {("x",): between(math.nan, math.nan, pa.float64())}
    assert parse_filter("x = 1", SCHEMA).may_match(ranges)


def test_bounds_that_python_cannot_hold_still_prune():
    cut = pa.array([b"z\xc3"]).view(pa.string())[0]
    ranges = {
        ("city",): ColumnRange(cut, None, has_null=False, has_value=True),
        ("day",): between(2**30, 2**31 - 1, pa.date32()),
    }
    assert not parse_filter("city = 'z' OR day < '9999-12-31'", SCHEMA).may_match(ranges)
