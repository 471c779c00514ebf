import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.support.server import trips
from tests.support.sql import fails

ROWS = [(1, "sf", 1, 10.0), (2, "sf", 1, 20.0), (3, "oslo", 1, None)]


@pytest.fixture(scope="module", autouse=True)
def _tables(wire):
    wire.create_trips("trips", (1, "sf", 0, 5.0), *ROWS[1:])
    wire.put(trips(ROWS[0]), table="trips", operation="upsert")
    wire.create_trips("sales.Trips", (7, "rome", 1, 70.0))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SELECT * FROM trips ORDER BY id;", ROWS),
        ("SELECT count(*), sum(fare) FROM trips -- all", [(3, 30.0)]),
        ("SELECT `id` FROM TRIPS WHERE \"city\" = 'oslo'", [(3,)]),
        ("SELECT id FROM trips WHERE id > 9", []),
        ("SELECT id FROM trips WHERE fare <=> NULL OR id <=> 0 + 1 ORDER BY id", [(1,), (3,)]),
        ("SELECT typeof(1::FLOAT(53)), typeof(1::FLOAT(24))", [("DOUBLE", "FLOAT")]),
        ("SELECT a.id, b.id FROM trips a JOIN trips b ON a.fare * 2 = b.fare", [(1, 2)]),
        ("SELECT id FROM trips WHERE fare > (SELECT avg(fare) FROM trips)", [(2,)]),
        ("SELECT id FROM trips QUALIFY rank() OVER (ORDER BY fare DESC) = 1", [(2,)]),
        ("SELECT sales.trips.id, trips.city FROM hudi.sales.trips", [(7, "rome")]),
        ('SELECT max(id) FROM "hudi"."default"."trips"', [(3,)]),
        ("WITH trips AS (SELECT max(id) m FROM trips) SELECT * FROM trips", [(3,)]),
        ("WITH a AS (FROM trips), trips AS (SELECT 9) SELECT count(*) FROM a, trips", [(3,)]),
        (
            "WITH RECURSIVE r(n) AS (SELECT min(id) FROM trips UNION ALL "
            "SELECT n + 1 FROM r WHERE n < 2) SELECT * FROM r",
            [(1,), (2,)],
        ),
        ("SELECT id FROM trips EXCEPT SELECT * FROM range(3)", [(3,)]),
        ("SELECT list(id ORDER BY id DESC), count(DISTINCT city) FROM trips", [([3, 2, 1], 2)]),
        ("SELECT _hoodie_partition_path FROM trips WHERE id = 3", [("city=oslo",)]),
        ("SELECT u FROM trips, unnest([id, -id]) t(u) WHERE id = 2 ORDER BY u", [(-2,), (2,)]),
        ("PIVOT (SELECT city FROM trips) ON city IN ('sf', 'oslo')", [(2, 1)]),
        ("SELECT last_value(fare IGNORE NULLS) OVER (ORDER BY id) FROM trips OFFSET 2", [(20.0,)]),
        (
            "SELECT first_value(fare RESPECT NULLS) OVER (ORDER BY -id) FROM trips LIMIT 1",
            [(None,)],
        ),
        ("SELECT percentile_cont(0.25) WITHIN GROUP (ORDER BY fare DESC) FROM trips", [(17.5,)]),
        ("SELECT mode() WITHIN GROUP (ORDER BY city) FROM trips", [("sf",)]),
        ("SELECT arg_max(city, id), min_by(id, fare, 2) FROM trips", [("oslo", [1, 2])]),
        ("SELECT string_agg(DISTINCT city, '-' ORDER BY city) FROM trips", [("oslo-sf",)]),
        (
            "SELECT sales.trips.id FROM sales.trips WHERE EXISTS "
            "(FROM trips t WHERE t.id + 4 = sales.trips.id)",
            [(7,)],
        ),
        ("VALUES (1, 'a')", [(1, "a")]),
    ],
)
def test_a_query_gives_its_rows(sql, text, expected):
    assert sql.rows(text) == expected


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("SELECT * FROM trip", "not_found", 'did you mean "trips"'),
        ("SELECT fair FROM trips", "invalid_request", "fare"),
        ("SELECT * FROM trips WHERE", "invalid_request", "syntax error"),
        ("SELECT 'open", "invalid_request", "unclosed quote"),
        ("SELEC 1", "invalid_request", "syntax error"),
        ("SELECT 1; SELECT 2", "invalid_request", "one SQL statement"),
        ("SELECT city::INT FROM trips", "invalid_request", "Could not convert"),
        ("SELECT " + "(" * 2000 + "1" + ")" * 2000, "invalid_request", "too deeply"),
        ("SELECT " + "date(" * 25 + "1" + ")" * 25, "invalid_request", "too deeply"),
        ("SELECT '" + "x" * 2**20 + "'", "too_large", "characters"),
        (
            "FROM sales.trips WHERE EXISTS (FROM trips WHERE trips.id = sales.trips.id)",
            "invalid_request",
            "give them aliases",
        ),
        ("SELECT ?", "invalid_request", "1 parameters, but 0"),
        ("SELECT $2", "invalid_request", "no gap"),
        ("SAVEPOINT a", "unsupported", "savepoints"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_query_names_the_cause(sql, text, code, words):
    with fails(code, words):
        sql.rows(text)


def test_parameters_count_in_the_order_of_the_text(sql):
    text = "WITH c AS (SELECT ? AS city) SELECT id + ? FROM trips JOIN c USING (city) "
    assert sql.rows(text + "WHERE fare > ? ORDER BY 1 LIMIT ?", "sf", 100, 5.5, 1) == [(101,)]
    assert sql.rows("SELECT $2, $1, $2", 1, "x") == [("x", 1, "x")]


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        -(2**63),
        0.1 + 0.2,
        float("inf"),
        Decimal("-0.00000001"),
        "it's \\ a '); -- \0 é",
        b"\x00\xff",
        dt.date(1, 2, 3),
        dt.time(1, 2, 3, 4),
        dt.datetime(2026, 1, 2, 3, 4, 5, 6),
        dt.datetime(2026, 1, 2, 3, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        [1, None],
        {"a b": ["x"], "c": 1.5},
    ],
    ids=repr,
)
def test_a_parameter_keeps_its_value(sql, value):
    assert sql.rows("SELECT ?", value) == [(value,)]


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("SELECT DATE '2026-01-01' + ?::INT", 1, dt.date(2026, 1, 2)),
        ("SELECT hour(TIMESTAMP '2026-01-01' + ?)", dt.timedelta(hours=2), 2),
        ("SELECT day(DATE '2026-01-01' + INTERVAL (?) DAY)", 2, 3),
        ("SELECT count(*) FROM range(?)", 3, 3),
        ("SELECT round(1.25::DOUBLE, ?::INT)", 1, 1.3),
        ("SELECT count(*) FROM trips WHERE id = ANY(?)", [1, 3], 2),
        ("SELECT count(*) FROM trips WHERE upper(?) = 'SF' AND city = 'sf'", "sf", 2),
    ],
)
def test_a_parameter_may_stand_anywhere(sql, text, value, expected):
    assert sql.rows(text, value) == [(expected,)]


def test_a_prepared_statement_states_its_types(sql):
    text = (
        "SELECT id FROM trips t WHERE ? < fare AND city LIKE ? AND id IN (?, 2) "
        "AND length(city) BETWEEN 1 AND ? AND ?::DATE < now() AND now() > ? "
        "AND EXISTS (SELECT 1 WHERE t.ts = ?) LIMIT ?"
    )
    with sql.connection.cursor() as cursor:
        assert cursor.adbc_execute_schema("SELECT id FROM trips") == pa.schema({"id": "int64"})
        types = cursor.adbc_prepare(text).types
    moment = "timestamp[ms, tz=UTC]"
    expected = ["double", "string", "int64", "int64", "date32[day]", moment, "int64", "int64"]
    assert list(map(str, types)) == expected


def test_the_same_text_follows_a_change_of_columns(sql, wire, name):
    wire.put(pa.table({"a": [1]}), table=name, operation="append", create={})
    assert sql.rows(f"FROM {name}") == [(1,)]
    sql.update(f"ALTER TABLE {name} ADD COLUMN b STRING")
    assert sql.rows(f"FROM {name}") == [(1, None)]
