"""No implicit cast changes a value, whatever the types and wherever the value sits."""

import datetime as dt
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi

from tests.support.sql import fails

DAY = dt.datetime(2026, 3, 15)
BIG = 2**53 + 1
NUMBERS = {
    "TINYINT": [0, 1, 5, -128],
    "INT": [0, 6, 2**24, 2**24 + 1, 123456790],
    "BIGINT": [5, 2**31, 2**53, BIG, 2**60],
    "DECIMAL(9,2)": [Decimal(text) for text in ("5.00", "5.70", "0.25", "-0.01")],
    "DECIMAL(38,20)": [Decimal(text) for text in ("6", "0.1", "1.005", "5.00000000000000000001")],
    "FLOAT": [5.0, 0.5, 2.0**24],
    "DOUBLE": [5.0, 5.5, 0.1, 1.005, 1e-30, 2.0**53, 1e30],
    "STRING": ["5", "5.0", "5.7", "1e2", "55e-1", " 6 ", "0.1", "1.005", str(BIG), "1e-999"],
}
TIMES = {
    "DATE": [DAY.date()],
    "TIMESTAMP_NTZ": [DAY, DAY.replace(hour=10), DAY.replace(microsecond=1)],
    "TIMESTAMP": [DAY.replace(tzinfo=dt.UTC), DAY.replace(hour=10, tzinfo=dt.UTC)],
    "STRING": ["2026-03-15", "2026-03-15 00:00", "2026-03-15 10:00", "2026-03-15 00:00+02:00"],
}
PLACES = [
    "INSERT INTO {t} (id, v) VALUES (1, {x})",
    "INSERT INTO {t} (id, v) VALUES (2, NULL::{to}), (1, {x})",
    "INSERT INTO {t} (id, v) SELECT 1, {x}",
    "INSERT INTO {t} (id, v) SELECT 1, x FROM (SELECT {x} x)",
    "INSERT INTO {t} (id, v) FROM (VALUES (2, NULL::{to}), (1, {x}))",
    "INSERT INTO {t} (id, v) SELECT 2, NULL::{to} UNION ALL SELECT 1, {x}",
    "UPDATE {t} SET v = {x}",
    "UPDATE {t} SET v = CASE WHEN id = 1 THEN {x} ELSE v END",
    "UPDATE {t} SET v = coalesce({x}, v)",
    "UPDATE {t} SET s.v = {x}",
    "UPDATE {t} SET s = {{'v': {x}}}",
    "UPDATE {t} SET l = [{x}]",
    "UPDATE {t} SET l = [{x}, v]",
    "INSERT INTO {t} (id, m) VALUES (1, MAP {{'k': [{{'v': {x}}}]}})",
    "MERGE INTO {t} USING (SELECT 1 id, {x} v) USING (id) WHEN MATCHED THEN UPDATE SET *",
    "MERGE INTO {t} USING range(1) ON false WHEN NOT MATCHED THEN INSERT (id, v) VALUES (1, {x})",
]
STORED = "SELECT coalesce(v, s.v, l[1], m['k'][1].v) FROM {} WHERE id = 1"


def meaning(value, type):
    """A number or a moment. A float with a fraction means the digits that it prints as."""
    if isinstance(value, str):
        value = dt.datetime.fromisoformat(value) if value.startswith("2026") else Decimal(value)
    if isinstance(value, dt.date):
        moment = dt.datetime.fromisoformat(value.isoformat())
        return moment if moment.tzinfo else moment.replace(tzinfo=dt.UTC)
    if isinstance(value, float) and not (value.is_integer() and value < 1e20):
        return Fraction(str(np.float32(value) if type == "FLOAT" else value))
    return Fraction(value)


def duckdb_name(type):
    return {"TIMESTAMP": "TIMESTAMPTZ", "TIMESTAMP_NTZ": "TIMESTAMP"}.get(type, type)


def spellings(value, type):
    """As a constant of its type, as a bare one, and as a parameter."""
    typed = f"CAST('{value}' AS {duckdb_name(type)})", ()
    bare = f"'{value}'" if isinstance(value, str | dt.date) else str(value), ()
    return [typed, bare, ("?", (value,))]


TARGETS = [(family, to) for family in (NUMBERS, TIMES) for to in family if to != "STRING"]


@pytest.mark.parametrize(("family", "to"), TARGETS, ids=[to for _, to in TARGETS])
def test_a_value_is_stored_as_it_is_or_refused(sql, name, family, to):
    choose = random.Random(to)
    sql.update(
        f"CREATE TABLE {name} (id INT PRIMARY KEY, v {to}, s STRUCT<v: {to}>, l ARRAY<{to}>, "
        f"m MAP<STRING, ARRAY<STRUCT<v: {to}>>>) WITH (type = cow)"
    )
    clear = f"INSERT OVERWRITE {name} (id) VALUES (1)"
    sql.update(clear)
    own = {meaning(value, to) for value in family[to]}
    for type, value in [(type, one) for type, values in family.items() for one in values]:
        spelled, parameters = choose.choice(spellings(value, type))
        place = choose.choice(PLACES)
        text = place.format(t=name, x=spelled, to=duckdb_name(to))
        try:
            sql.update(text, *parameters)
        except dbapi.ProgrammingError:
            assert sql.rows(STORED.format(name)) == [(None,)], text
            is_direct = (
                "NULL::" not in place
                and "v]" not in place
                and "CASE" not in place
                and "coalesce" not in place
            )
            assert not (is_direct and meaning(value, type) in own), (text, value)
            continue
        ((stored,),) = sql.rows(STORED.format(name))
        assert meaning(stored, to) == meaning(value, type), (text, value)
        sql.update(clear)


CONDITIONS = [
    "DELETE FROM {t} WHERE v = {x}",
    "DELETE FROM {t} WHERE v IN ({x}, NULL)",
    "DELETE FROM {t} WHERE v BETWEEN {x} AND (SELECT max(v) FROM {t}) AND v <= {x}",
    "DELETE FROM {t} WHERE v IN (SELECT {x})",
    "DELETE FROM {t} WHERE list_contains([v], {x})",
    "DELETE FROM {t} WHERE (v, 1) = ({x}, 1)",
    "DELETE FROM {t} USING (SELECT {x} x) WHERE v = x",
    "MERGE INTO {t} USING (SELECT {x} x) ON v = x WHEN MATCHED THEN DELETE",
    "MERGE INTO {t} USING (SELECT {x} v) USING (v) WHEN MATCHED THEN DELETE",
]


@pytest.mark.parametrize(("family", "to"), TARGETS, ids=[to for _, to in TARGETS])
def test_a_comparison_chooses_the_equal_rows_or_is_refused(sql, name, family, to):
    choose = random.Random(to)
    sql.update(f"CREATE TABLE {name} (v {to}) WITH (type = cow)")
    fill = f"INSERT OVERWRITE {name} VALUES " + ", ".join(f"('{value}')" for value in family[to])
    sql.update(fill)
    for type, value in [(type, one) for type, values in family.items() for one in values]:
        spelled, parameters = choose.choice(spellings(value, type))
        place = choose.choice(CONDITIONS)
        text = place.format(t=name, x=spelled)
        try:
            count = sql.update(text, *parameters * place.count("{x}"))
        except dbapi.ProgrammingError:
            assert type != to or spelled[0] not in "C?", text
            continue
        assert count == sum(meaning(one, to) == meaning(value, type) for one in family[to]), text
        if count:
            sql.update(fill)


@pytest.fixture(scope="module")
def table(sql):
    sql.update(
        "CREATE TABLE casts (id INT PRIMARY KEY, code STRING, big BIGINT, ok BOOLEAN, "
        "at TIMESTAMP, l ARRAY<INT>, p INT) PARTITIONED BY (p)"
    )
    sql.update(f"INSERT INTO casts VALUES (6, '007', {BIG}, true, NULL, [6], 6)")
    rows = sql.rows("FROM casts")
    yield "casts"
    assert sql.rows("FROM casts") == rows


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("INSERT INTO casts (id, code) VALUES ('5.7', 'x')", "5.7"),
        ("INSERT INTO casts (id) VALUES (1), (2), (3), (4), (5), (7), (8), (9), ('5.7')", "5.7"),
        ("INSERT INTO casts (id) VALUES (5.00000000000000000000000000000000000000001)", "5.000"),
        ("INSERT OVERWRITE casts PARTITION (p = '5.7') (id) SELECT 1 WHERE false", "5.7"),
        ("INSERT INTO casts PARTITION (p = 5.7) (id) VALUES (6)", "5.7"),
        ("UPDATE casts SET ok = 2", "2"),
        ("UPDATE casts SET big = true", "true"),
        ("UPDATE casts SET l = '[5.7]'", "[5.7]"),
        ("UPDATE casts SET at = '2026-03-15 00:00:00.0000001'", "0000001"),
        (r"UPDATE casts SET code = '\xff'::BLOB", "xFF"),
    ],
)
def test_a_refused_value_is_named_with_its_column(sql, table, text, value):
    with fails("schema_mismatch", 'column "', value, "CAST"):
        sql.update(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("SELECT * FROM casts WHERE id = '5.7'", "5.7"),
        ("DELETE FROM casts WHERE code = 7", "007"),
        ("DELETE FROM casts WHERE big - 0 = 9007199254740992e0", str(BIG)),
        ("DELETE FROM casts WHERE [big][1]::BIGINT = 9007199254740992e0", str(BIG)),
        ("DELETE FROM casts WHERE id = 'é5.'[2:] || 7", "5.7"),
        ("""DELETE FROM casts WHERE '{"a": 5.7}'->>'a' = id""", "5.7"),
        ("DELETE FROM casts WHERE id IN (1, 2, 3, 4, 5, '7', '8', '9', '5.7')", "5.7"),
        ("DELETE FROM casts WHERE (id, code) IN (('1', 'x'), ('5.7', '007'))", "5.7"),
        ("DELETE FROM casts WHERE l != ['06']", "as text"),
        ("UPDATE casts SET big = (SELECT max(big) FILTER (WHERE ok) / 1 FROM casts)", str(BIG)),
        ("DELETE FROM casts WHERE MAP {1: big}[1] = 9007199254740992e0", str(BIG)),
        ("DELETE FROM casts WHERE COLUMNS('^big$') = 9007199254740992e0", "BIGINT to DOUBLE"),
        ("UPDATE casts SET big = big / 1", str(BIG)),
        ("UPDATE casts SET code = CASE WHEN true THEN '007' ELSE 8 END", "007"),
        (
            "INSERT INTO casts (id) SELECT 1 FROM casts GROUP BY big / 2 HAVING big / 2 > 0",
            str(BIG),
        ),
        ("CREATE TABLE made AS SELECT big FROM casts UNION SELECT 0.5e0", str(BIG)),
        (
            "CREATE TABLE made AS FROM (SELECT big FROM casts) UNION SELECT 0.5e0",
            "BIGINT to DOUBLE",
        ),
    ],
)
def test_a_cast_inside_a_statement_is_refused_with_its_value(sql, table, text, value):
    with fails("invalid_request", "implicit cast", value, "CAST"):
        sql.table(text)


def test_parameters_are_never_cut(sql, table):
    with sql.connection.cursor() as cursor:
        with fails("schema_mismatch", "5.7"):
            cursor.executemany("INSERT INTO casts (id) VALUES (?)", [("1",), ("5.7",)])
        with fails("invalid_request", "5.7"):
            cursor.executemany("DELETE FROM casts WHERE id = ?", [("01",), ("5.7",)])
        for count in (1, 2):
            moments = pa.table({"at": pa.array([1] * count, pa.timestamp("ns", "UTC"))})
            with fails("schema_mismatch", '"$1"'):
                cursor.executemany("UPDATE casts SET at = ?", moments)


def test_explicit_and_exact_casts_go_through(sql, name):
    sql.update(f"CREATE TABLE {name} (n INT, f FLOAT, day DATE)")
    sql.update(f"INSERT INTO {name} VALUES (CAST('5.7' AS INT), ?::FLOAT, '2026-03-15')", 0.5)
    assert sql.update(f"UPDATE {name} SET n = (n / 4)::INT WHERE n = '06' AND n & 2") == 1
    assert sql.update(f"DELETE FROM {name} WHERE day >= '2026-03-15 10:00'") == 0
    assert sql.rows(f"FROM {name} WHERE day <= '2026-03-15 23:59:59'") == [(2, 0.5, DAY.date())]
    assert sql.update(f"UPDATE {name} SET f = f WHERE (n, day) = ('2', '2026-03-15')") == 1
    halves = "SELECT range / 2 AS half, range FROM range(2) GROUP BY range / 2, range"
    sql.update(f"CREATE TABLE {name}_new AS {halves} UNION ALL SELECT 7, 0.5e0")
    assert sql.table(f"FROM {name}_new ORDER BY half").to_pydict() == {
        "half": [0, 0.5, 7],
        "range": [0, 1, 0.5],
    }


@pytest.mark.parametrize("value", ["'2026-03-15'", "s", "s::TIMESTAMP", "date(s)"])
def test_the_function_date_is_an_explicit_cast(sql, name, value):
    sql.update(f"CREATE TABLE {name} (d DATE)")
    sql.update(f"INSERT INTO {name} SELECT date({value}) FROM (SELECT '2026-03-15 10:00:00' s)")
    assert sql.rows(f"FROM {name}") == [(DAY.date(),)]


def test_a_cast_takes_a_type_as_describe_writes_it(sql):
    type = "struct<date:date,`a b`:array<struct<order:decimal(9,2)>>>"
    assert sql.table(f"DESCRIBE SELECT CAST(NULL AS {type})")["type"].to_pylist() == [type]


@pytest.mark.parametrize("type", ["DATE", "TIMESTAMP", "TIMESTAMP_NTZ"])
def test_infinity_is_the_last_time_and_the_first(sql, name, type):
    own = duckdb_name(type)
    first, last = (
        (dt.date.min, dt.date.max) if type == "DATE" else (dt.datetime.min, dt.datetime.max)
    )
    if type == "TIMESTAMP":
        first, last = first.replace(tzinfo=dt.UTC), last.replace(tzinfo=dt.UTC)
    sql.update(f"CREATE TABLE {name} (id INT PRIMARY KEY, t {type}, l ARRAY<{type}>)")
    sql.update(
        f"INSERT INTO {name} VALUES (1, 'infinity', ['-infinity']), (2, '2026-03-15', NULL), "
        f"(3, '-Infinity', NULL), (4, 'infinity'::TIMESTAMP, NULL), (5, NULL, NULL)"
    )

    def ids(condition, *parameters):
        return sql.table(f"FROM {name} WHERE {condition} ORDER BY t, id", *parameters)[
            "id"
        ].to_pylist()

    assert sql.rows(f"SELECT t, l FROM {name} WHERE id = 1") == [(last, [first])]
    assert ids("t IS NOT NULL") == [3, 2, 1, 4]
    for spelled in (
        "'infinity'",
        f"{own} 'infinity'",
        f"'{last}'",
        f"concat('inf', 'inity')::{own}",
    ):
        assert ids(f"t = {spelled}") == [1, 4]
    assert ids("t > '-infinity' AND t < ?", "infinity") == ids("isfinite(t)") == [2]
    assert ids("isinf(t) AND isinf('inf'::DOUBLE) AND isfinite(id)") == [3, 1, 4]
    assert sql.rows(f"SELECT 'infinity'::{own}, ['-infinity']::{own}[]") == [(last, [first])]
    with sql.connection.cursor() as cursor:
        cursor.executemany(f"DELETE FROM {name} WHERE t = ?", [("infinity",), ("-infinity",)])
    assert ids("true") == [2, 5]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT rank() OVER (ORDER BY range / 2) FROM range(3)",
        "SELECT r.range / 2 FROM range(3) r GROUP BY ROLLUP ((range) / 2) HAVING RANGE / 2 > 0",
        "SELECT range / 2 AS h FROM range(3) GROUP BY h ORDER BY range / 2",
        "SELECT unnest([x / 2 FOR x IN range(3)]) + 1",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT n + 1 FROM r WHERE n / 2 < 2) FROM r",
        f"SELECT ({' + '.join(['range'] * 200)}) / 2 FROM range(3)",
    ],
    ids=range(6),
)
def test_the_checks_leave_a_query_s_meaning_alone(sql, name, query):
    sql.update(f"CREATE TABLE {name} AS FROM ({query}) q(n)")
    assert sorted(sql.rows(f"FROM {name}")) == sorted(sql.rows(query))


@pytest.mark.parametrize("day", ["CAST(s AS DATE)", "s::DATE + 0", "TRY_CAST(s AS DATE)"])
def test_a_query_may_group_by_text_that_it_casts_to_a_date(sql, day):
    texts = "(VALUES ('2026-03-15'), ('infinity'), ('2026-03-15')) t(s)"
    query = f"SELECT {day}, count(*), max(CAST(s AS TIMESTAMP)) FROM {texts} GROUP BY {day}"
    assert sql.rows(f"{query} HAVING {day} > '2000-01-01' ORDER BY {day}") == [
        (DAY.date(), 2, DAY),
        (dt.date.max, 1, dt.datetime.max),
    ]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT s::DATE FROM t UNION SELECT DATE '2026-03-15' ORDER BY s::DATE DESC",
        "SELECT DATE '2026-03-15' UNION (SELECT s::DATE AS day FROM t) ORDER BY s::DATE DESC",
        "SELECT DISTINCT s::DATE FROM t ORDER BY s::DATE DESC",
        "SELECT DISTINCT ON (s::DATE) s::DATE FROM t ORDER BY s::DATE DESC",
        "SELECT s::DATE AS day FROM t GROUP BY ALL ORDER BY day DESC",
        "SELECT s::DATE FROM t GROUP BY 1 QUALIFY rank() OVER (ORDER BY s::DATE) < 3"
        " ORDER BY 1 DESC",
    ],
)
def test_a_query_may_order_by_text_that_it_casts_to_a_date(sql, query):
    texts = "WITH t(s) AS (VALUES ('2026-03-15'), ('infinity'), ('2026-03-15'))"
    assert sql.rows(f"{texts} {query}") == [(dt.date.max,), (DAY.date(),)]
