"""Whether the scan or DuckDB applies a condition, the rows are those of DuckDB alone."""

import datetime as dt
import random
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from hudi_flight_server.sql.casts.comparisons import VOLATILE_FUNCTIONS

pytestmark = pytest.mark.sql

MOMENT = dt.datetime(2026, 3, 1, 12, 0, 0, 5)
NAN = float("nan")
COLUMNS = {
    "i": (pa.int64(), [-(2**63), 0, 5, 2**63 - 1]),
    "n": (pa.int32(), [-2, 1, 2, 2**31 - 1]),
    "big": (pa.int64(), [2**53 - 1, 2**53, 2**53 + 1, 2]),
    "d": (pa.float64(), [NAN, -0.0, 0.1, float("inf")]),
    "f": (pa.float32(), [NAN, 0.0, 0.1, -1.5]),
    "m": (pa.decimal128(38, 2), [Decimal(t) for t in ("-0.01", "0", "0.10", "9" * 36)]),
    "s": (pa.string(), ["", "it's", "a\\b", "é"]),
    "b": (pa.binary(), [b"", b"\0", b"a", b"\xff"]),
    "flag": (pa.bool_(), [True, False, True, False]),
    "day": (pa.date32(), [dt.date.min, dt.date(1969, 1, 1), MOMENT.date(), dt.date.max]),
    "moment": (pa.timestamp("us", "UTC"), [-1, 0, MOMENT, 1]),
    "wall": (pa.timestamp("us"), [-1, 0, MOMENT, 1]),
    "select": (pa.struct({"from": pa.int32()}), [{"from": n} for n in (None, 1, 2, 3)]),
    "items": (pa.list_(pa.int32()), [[], [None], [1], [1, 2]]),
    "tags": (pa.map_(pa.string(), pa.int32()), [[], [("a", None)], [("a", 1)], [("b", 1)]]),
}
ROWS = pa.table(
    {"id": range(5)} | {name: pa.array([*some, None], t) for name, (t, some) in COLUMNS.items()}
)
PUSHED = [
    "i = 9223372036854775807",
    "i < -5",
    "i NOT IN (0, 7)",
    "i = 0 OR s = 'é'",
    "d > 0.1",
    "d = 0",
    "d != 0.1",
    "d IN (0, 7)",
    "f = 0.1",
    "f >= 0.1",
    "m BETWEEN -0.01 AND 0.1",
    "m > 99999999999999999999999999999999999.99",
    "s IN ('it''s', 'a\\b')",
    "s > 'z'",
    "s IS NOT NULL",
    "day < '2026-03-01'",
    "moment = '2026-03-01 14:00:00.000005+02'",
    "moment < '1970-01-01'",
    "wall >= '2026-03-01 12:00:00.000005'",
    "day >= now() - INTERVAL 7 DAY",
    "now() > day",
    "day BETWEEN '1969-01-01' AND TIMESTAMPTZ '1969-01-01 01:00:00'",
    "wall > TIMESTAMPTZ '2026-03-01 14:00:00+02'",
    "n > 1.5",
    "n BETWEEN 1 AND year(now())",
    "n IN (year(now()), 2)",
    "i > epoch(now())",
    '"select"."from" > 1',
    '"select"."from" IS NULL',
]
OTHERS = [
    '"select" IS NULL',
    "i NOT IN (0, NULL)",
    "i IS DISTINCT FROM 5",
    "d = 'nan'",
    "d < 'inf'",
    "f = 0.1e0",
    "NOT (d <= 0.1)",
    "s LIKE 'it%'",
    "s COLLATE NOCASE = 'IT''S'",
    "b = 'a'",
    "b > 'a' OR i = 0",
    "flag",
    "flag = false",
    "day < 'infinity'",
    "day > '-infinity'",
    "day >= '0001-01-01 (BC)'",
    "moment < 'infinity'",
    "wall < '20000-01-01'",
    "moment::DATE = day",
    "items = [1]",
    "tags['a'] = 1",
]


@pytest.fixture(scope="module")
def plain(wire):
    create = {"key": ["id"]}
    for row in range(len(ROWS)):  # a file each, so that statistics can rule rows out
        no_small_files = {"properties": {"hoodie.parquet.small.file.limit": "0"}}
        wire.put(ROWS.slice(row, 1), table="t", operation="append", create=create | no_small_files)
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=settings) as connection:
        connection.execute("SET TimeZone = 'UTC'").fetchall()
        connection.from_arrow(ROWS).create("t")
        yield connection


def test_every_type_comes_back_as_it_was_written(sql, plain):
    found = sql.table("SELECT * FROM t ORDER BY id")
    assert found.schema.types == ROWS.schema.types
    assert repr(found.to_pylist()) == repr(ROWS.to_pylist())


@pytest.mark.parametrize("condition", PUSHED + OTHERS)
def test_a_condition_keeps_the_same_rows(sql, plain, condition):
    query = f"SELECT id FROM t WHERE {condition} ORDER BY id"
    # DuckDB's own infinities lie beyond the days that stand for them in a table.
    with_ends = query.replace("day < 'infinity'", "day < '9999-12-31'")
    with_ends = with_ends.replace("day > '-infinity'", "day > '0001-01-01'")
    assert sql.rows(query) == plain.sql(with_ends).fetchall()


def test_simple_conditions_reach_the_scan(sql, plain):
    query = " UNION ALL ".join(f"SELECT id FROM t WHERE {condition}" for condition in PUSHED)
    filters = [line for (line,) in sql.rows(f"EXPLAIN {query}") if line.startswith("  filter: ")]
    assert len(filters) == len(PUSHED)
    assert "  filter: none" not in filters


NUMBERS = [
    *("0", "2", "-2", "1.5", "-1.5", "2.0", "0.105", "0.1", "5 / 2", "4 / 2", "2::BIGINT", "NULL"),
    *("2147483647.4", "2147483648", "9007199254740992e0", "1e30", "'nan'::DOUBLE", "0.1::FLOAT"),
]
TIMES = [
    f"{type} '{text}'"
    for type in ("DATE", "TIMESTAMP", "TIMESTAMPTZ")
    for text in ("1969-01-01", "1969-01-01 12:00:00", "2026-03-01", f"{MOMENT}", "1970-01-01")
]
CONSTANTS = {
    **dict.fromkeys(("n", "i", "big", "d", "f", '"select"."from"'), NUMBERS),
    **dict.fromkeys(("day", "moment", "wall"), (*TIMES, "NULL::TIMESTAMPTZ")),
    "m": NUMBERS[:13],
    "s": ("''", "'a'", "'é'", "'a\\b'", "lower('IT''S')", "NULL"),
}


def random_condition(pick, depth=2):
    if depth and pick([True, False]):
        shape = pick(["NOT ({} AND {})", "({} AND {})", "({} OR {})", "NOT ({})"])
        return shape.format(random_condition(pick, depth - 1), random_condition(pick, depth - 1))
    column = pick(list(CONSTANTS))
    one, other = pick(CONSTANTS[column]), pick(CONSTANTS[column])
    operator = pick(["=", "!=", "<", "<=", ">", ">="])
    return pick(
        [
            f"{column} {operator} {one}",
            f"{one} {operator} {column}",
            f"{column} {pick(['', 'NOT'])} BETWEEN {one} AND {other}",
            f"{column} {pick(['', 'NOT'])} IN ({one}, {other})",
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_conditions_keep_the_same_rows(sql, plain, seed):
    pick = random.Random(seed).choice
    for _ in range(40):
        condition = random_condition(pick)
        try:  # with no WHERE, so that not even DuckDB can take a shortcut
            judged = plain.sql(f"SELECT id, {condition} FROM t ORDER BY id").fetchall()
        except duckdb.ConversionException:
            continue
        found = sql.rows(f"SELECT id FROM t WHERE {condition} ORDER BY id")
        assert found == [(id,) for id, holds in judged if holds], condition


@pytest.mark.parametrize(
    ("condition", "days_ago"),
    [("day >= now() - INTERVAL 7 DAY", [0, 3]), ("day <= '2000-01-01 23:59:59'", [20000])],
)
def test_an_expression_of_constants_prunes_partitions(sql, name, condition, days_ago):
    source = "SELECT ago, current_date - ago AS day FROM (VALUES (0), (3), (9), (20000)) v(ago)"
    sql.update(f"CREATE TABLE {name} PARTITIONED BY (day) AS {source}")
    query = f"SELECT ago FROM (FROM {name}) WHERE {condition} ORDER BY ago"
    assert sql.rows(query) == [(ago,) for ago in days_ago]
    for explain in ("EXPLAIN", "EXPLAIN ANALYZE"):
        assert (f"  partitions: {len(days_ago)} of 4",) in sql.rows(f"{explain} {query}")
    assert sql.update(f"DELETE FROM {name} WHERE {condition}") == len(days_ago)


def test_no_volatile_function_is_taken_for_a_constant(plain):
    query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
    assert {name for (name,) in plain.sql(query).fetchall()} == VOLATILE_FUNCTIONS


def test_joins_are_planned_with_the_sizes_of_the_tables(sql, plain):
    assert any("~5 rows" in line for (line,) in sql.rows("EXPLAIN FROM t a JOIN t b USING (id)"))


@pytest.mark.parametrize(
    ("condition", "values", "filter"),
    [
        ("id = ?", [7], '"id" = 7'),
        ("id IN (?, ?)", [-1, 7], '"id" IN (-1, 7)'),
        ("id = ANY(?)", [[-1, 7]], '"id" IN (-1, 7)'),
        ("id = ANY(?)", [[7, None]], "none"),
    ],
)
def test_keys_sent_as_wider_integers_reach_the_scan(sql, wire, name, condition, values, filter):
    rows = pa.table({"id": pa.array(range(9), pa.int32())})
    wire.put(rows, table=name, operation="upsert", create={"key": ["id"]})
    query = f"SELECT id FROM {name} WHERE {condition}"
    assert sql.rows(query, *values) == [(7,)]
    assert (f"  filter: {filter}",) in sql.rows(f"EXPLAIN {query}", *values)
