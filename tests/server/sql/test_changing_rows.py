import datetime as dt
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from tests.support.server import serving, trips
from tests.support.sql import connected, fails

ROWS = [(1, "sf", 5, 10.0), (2, "sf", 5, 20.0), (3, "oslo", 5, None)]
ONE, TWO, THREE = ROWS
SOURCE = "(VALUES (1, 'sf', 1, 11.0), (4, 'rome', 1, 44.0)) s(id, city, ts, fare)"
MERGE = f"MERGE INTO t USING {SOURCE} ON t.id = s.id"
MERGED = [(1, "sf", 1, 11.0), TWO, THREE, (4, "rome", 1, 44.0)]


class Trips:
    """A fresh table, which statements call `t`."""

    def __init__(self, sql, wire, name, *rows, **settings):
        self.sql, self.wire, self.name = sql, wire, f"{name}.t"
        wire.create_trips(self.name, *rows, **settings)

    def spelled(self, text):
        for word in ("INTO", "UPDATE", "FROM", "OVERWRITE", "TABLE"):
            text = text.replace(f"{word} t ", f"{word} {self.name} ")
        return text

    def run(self, text, *parameters):
        return self.sql.update(self.spelled(text), *parameters)

    def run_many(self, text, rows):
        with self.sql.connection.cursor() as cursor:
            cursor.executemany(self.spelled(text), rows)
            return cursor.rowcount

    def rows(self):
        return sorted(self.wire.rows(self.name), key=str)

    def commits(self):
        return len(self.wire.act("timeline", table=self.name)["instants"])


@pytest.fixture
def table(sql, wire, name):
    return Trips(sql, wire, name, *ROWS)


@pytest.fixture(scope="module")
def unchanged(sql, wire):
    return Trips(sql, wire, "unchanged", *ROWS)


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        (
            "INSERT INTO t VALUES (1, 'sf', 6, 'nan'), (1, 'sf', 7, 1), (2, 'sf', 4, DEFAULT)",
            1,
            [(1, "sf", 7, 1.0), TWO, THREE],
        ),
        ("INSERT INTO t (TS, id, city) VALUES (1, '4', 'x')", 1, [*ROWS, (4, "x", 1, None)]),
        (
            "INSERT INTO t BY NAME SELECT max(id) + 1 id, 'x' city, 0 ts FROM t ",
            1,
            [*ROWS, (4, "x", 0, None)],
        ),
        (
            "WITH n AS (SELECT 9) INSERT OVERWRITE t PARTITION (city = 'sf') SELECT *, 0, 1 FROM n",
            1,
            [THREE, (9, "sf", 0, 1.0)],
        ),
        ("INSERT OVERWRITE TABLE t SELECT * FROM t WHERE id = 2", 1, [TWO, THREE]),
        ("UPDATE t SET ts = 0, fare = fare + ts WHERE id = 1", 1, [(1, "sf", 0, 15.0), TWO, THREE]),
        ("UPDATE t SET city = 'x' WHERE id = 3", 1, [ONE, TWO, (3, "x", 5, None)]),
        (
            "UPDATE t SET id = 3 - id WHERE city = 'sf'",
            2,
            [(1, "sf", 5, 20.0), (2, "sf", 5, 10.0), THREE],
        ),
        (
            f"UPDATE t a SET (a.ts, fare) = (6, s.fare) FROM {SOURCE} WHERE a.id = s.id",
            1,
            [(1, "sf", 6, 11.0), TWO, THREE],
        ),
        (
            "UPDATE t SET fare = (SELECT max(fare) FROM t ) WHERE fare IS NULL",
            1,
            [ONE, TWO, (3, "oslo", 5, 20.0)],
        ),
        (
            "DELETE FROM t WHERE id IN (SELECT id FROM (FROM t EXCEPT SELECT 1, 'sf', 5, 10))",
            2,
            [ONE],
        ),
        ("DELETE FROM t USING range(9) r WHERE r.range > id * 3", 2, [THREE]),
        ("TRUNCATE TABLE t ", 3, []),
        (
            "MERGE INTO t USING (SELECT NULL::DOUBLE fare) s ON t.fare <=> s.fare "
            "WHEN MATCHED THEN DELETE",
            1,
            [ONE, TWO],
        ),
        (f"{MERGE} WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *", 2, MERGED),
        (
            f"MERGE INTO t USING {SOURCE} USING (id) WHEN MATCHED THEN UPDATE "
            "WHEN NOT MATCHED AND id < 0 THEN DO NOTHING WHEN NOT MATCHED THEN INSERT",
            2,
            MERGED,
        ),
        (
            f"{MERGE} WHEN MATCHED AND s.fare < 0 THEN UPDATE SET ts = CAST(s.city AS INT) "
            "WHEN MATCHED THEN DELETE "
            "WHEN NOT MATCHED THEN INSERT (id, city, ts) VALUES (id, city, 7) "
            "WHEN NOT MATCHED BY SOURCE AND fare IS NULL THEN UPDATE SET fare = 0",
            3,
            [TWO, (3, "oslo", 5, 0.0), (4, "rome", 7, None)],
        ),
        (
            f"{MERGE} AND t.fare = s.fare WHEN NOT MATCHED THEN INSERT * "
            "WHEN NOT MATCHED BY SOURCE THEN DELETE",
            5,
            [MERGED[0], MERGED[3]],
        ),
        (
            "MERGE INTO t USING (SELECT 1 id, 'd' op UNION SELECT 2, 'u') s ON t.id = s.id "
            "WHEN MATCHED AND op = 'd' THEN DELETE WHEN MATCHED THEN UPDATE SET *",
            2,
            [TWO, THREE],
        ),
    ],
)
def test_a_statement_is_one_commit(table, text, count, expected):
    before = table.commits()
    assert table.run(text) == count
    assert table.rows() == expected
    assert table.commits() == before + 1


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("INSERT INTO t VALUES (1, 'sf')", "schema_mismatch", "needs 4 columns"),
        ("INSERT INTO t (id, cty) VALUES (1, 'sf')", "schema_mismatch", 'mean "city"'),
        ("INSERT INTO t (id, id) VALUES (1, 1)", "invalid_request", "twice"),
        ("INSERT INTO t VALUES (1.5, 'sf', 1, 1)", "schema_mismatch", '"id"'),
        ("INSERT INTO t VALUES (NULL, 'sf', 1, 1)", "invalid_request", '"id"'),
        ("INSERT OR FAIL INTO t SELECT * FROM t ", "unsupported", "use OR REPLACE"),
        ("INSERT OR ABORT INTO t SELECT * FROM t ", "already_exists", "duplicate key"),
        ("INSERT OR ABORT INTO t SELECT 9, 'sf', 1, 1 FROM range(2)", "already_exists", "twice"),
        ("INSERT INTO t FROM t ORDER BY ts FETCH FIRST 1 ROW WITH TIES", "unsupported", "rank()"),
        ("INSERT INTO t FROM t FETCH FIRST 50 PERCENT ROWS ONLY", "unsupported", "PERCENT"),
        ("INSERT INTO t SELECT * FROM read_csv('x')", "unsupported", "read_csv"),
        ("UPDATE t SET ts = NULL", "invalid_request", "ordering"),
        ("UPDATE t SET ts = ts / 2", "schema_mismatch", '"ts"'),
        ("UPDATE t SET ts = 1, TS = 2", "invalid_request", "twice"),
        ("UPDATE t SET fare = 'x'", "invalid_request", "'x'"),
        ("UPDATE t SET _hoodie_record_key = 'x'", "invalid_request", "meta column"),
        ("UPDATE t SET id = 2 WHERE id = 1", "invalid_request", 'record key "2"'),
        ("UPDATE t SET id = 9", "invalid_request", 'record key "9"'),
        ("UPDATE t SET ts = range FROM range(2)", "invalid_request", "more than one source row"),
        ("UPDATE t SET ts = 1 RETURNING *", "unsupported", "RETURNING is not supported; select"),
        ("DELETE FROM t LIMIT 1", "unsupported", "LIMIT"),
        ("DELETE FROM t TIMESTAMP AS OF '2020-01-01'", "invalid_request", "AS OF"),
        (
            "MERGE INTO t USING (SELECT 1 id, 2 tip) s USING (id) WHEN MATCHED THEN UPDATE SET *",
            "schema_mismatch",
            '"tip"',
        ),
        (f"{MERGE} WHEN NOT MATCHED THEN DELETE", "invalid_request", "takes INSERT"),
    ],
)
@pytest.mark.sql
def test_a_refused_statement_changes_nothing(unchanged, text, code, words):
    with fails(code, words):
        unchanged.run(text)
    assert unchanged.commits() == 2


def test_no_match_makes_no_commit(unchanged):
    assert unchanged.run("UPDATE t SET fare = 1 WHERE id = ?", 9) == 0
    assert unchanged.run("DELETE FROM t WHERE false") == 0
    assert unchanged.commits() == 2


@pytest.mark.sql
def test_many_rows_of_parameters_apply_in_order_in_one_commit(table):
    before = table.commits()
    assert table.run_many("INSERT INTO t VALUES (?, 'x', 1, ?)", [(4, 1), (5, 2), (4, 3)]) == 2
    assert table.run_many("INSERT INTO t SELECT ?, 'x', 1, 0", [(6,), (7,)]) == 2
    add = "UPDATE t SET fare = fare + ? WHERE id = ?"
    assert table.run_many(add, [(1, 1), (1, 2), (2, 1), (1, 99)]) == 3
    assert table.run_many("UPDATE t SET id = ? WHERE id = ?", [(8, 7), (9, 8), (9, 9), (0, 8)]) == 3
    assert table.run_many("DELETE FROM t WHERE id = ?", [(3,), (3,), (6,)]) == 2
    merge = (
        "MERGE INTO t USING (SELECT ? AS id) s ON t.id = s.id "
        "WHEN MATCHED THEN UPDATE SET fare = ? WHEN NOT MATCHED THEN INSERT VALUES (id, 'y', 0, 0)"
    )
    assert table.run_many(merge, [(5, 50), (6, 60)]) == 2
    fares = {row[0]: row[3] for row in table.rows()}
    assert fares == {1: 13, 2: 21, 4: 3, 5: 50, 6: 0, 9: 0}
    assert table.commits() == before + 6


@pytest.mark.parametrize("type", ["mor", "cow"])
@pytest.mark.parametrize("key", [["id"], []])
@pytest.mark.sql
def test_rows_that_share_a_key_are_changed_apart(sql, wire, name, type, key):
    table = Trips(sql, wire, name, ONE, (1, "sf", 5, 11.0), TWO, type=type, key=key)
    wire.put(trips((1, "sf", 5, 12.0)), table=table.name, operation="append")
    assert table.run("UPDATE t SET ts = 1 WHERE fare IN (11, 20)") == 2
    assert table.run("DELETE FROM t WHERE fare = 12") == 1
    assert table.rows() == [(1, "sf", 1, 11.0), ONE, (2, "sf", 1, 20.0)]
    assert table.run("DELETE FROM t WHERE id = 1") == 2
    assert table.rows() == [(2, "sf", 1, 20.0)]


@pytest.mark.sql
def test_the_change_feed_shows_what_a_statement_did(wire, table):
    start = wire.put(trips((1, "sf", 5, 11.0)), table=table.name, operation="append")
    table.run("UPDATE t SET ts = 1 WHERE fare = 11")
    table.run("UPDATE t SET city = 'x' WHERE id = 3")
    changes = wire.rows(table.name, query="changes", start=start["completion_time"])
    assert [row for row in changes if row[0] == 3] == [
        (*THREE, "delete"),
        (3, "x", 5, None, "insert"),
    ]
    assert (1, "sf", 1, 11.0) in [row[:4] for row in changes if row[4] != "delete"]
    assert wire.act("verify", table=table.name)["num_rows"] == 4


def test_a_null_that_is_set_stays_under_a_fill_mode(sql, wire, name):
    fill = {"hoodie.table.partial.update.mode": "IGNORE_DEFAULTS"}
    table = Trips(sql, wire, name, ONE, properties=fill)
    assert table.run("UPDATE t SET fare = NULL") == 1
    assert table.rows() == [(1, "sf", 5, None)]


def test_merge_follows_the_schema_strategy(sql, wire, name):
    table = Trips(
        sql, wire, name, ONE, TWO, properties={"hoodie.schema.evolution.strategy": "merge"}
    )
    table.run(
        "MERGE INTO t USING (VALUES (1, 'sf', 1, 'a'), (3, NULL, 1, 'b')) s(id, city, ts, note) "
        "ON t.id = s.id WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    )
    table.run("INSERT INTO t (id, city, ts, stars) VALUES (4, NULL, 1, 5)")
    assert table.rows() == [
        (1, "sf", 1, 10.0, "a", None),
        (*TWO, None, None),
        (3, None, 1, None, "b", None),
        (4, None, 1, None, None, 5),
    ]


@pytest.mark.sql
def test_values_take_the_types_of_their_columns(sql, wire, name):
    sql.update(
        f"CREATE TABLE {name} (id INT PRIMARY KEY, d DATE, at TIMESTAMP, m DECIMAL(5, 2), b BINARY,"
        " s STRUCT<a: INT, b: STRING>, l ARRAY<BIGINT>, p MAP<STRING, DOUBLE>, n INT)"
    )
    sql.update(
        f"INSERT INTO {name} VALUES "
        "(1, '2026-01-02', '2026-01-02 03:04:05', 1.010, 'x', {'b': 'y'}, [1], MAP {'k': 1}, 0),"
        "(2, NULL, NULL, NULL, NULL, NULL, [], NULL, 0)"
    )
    assert sql.update(f"UPDATE {name} SET s.a = id, m = round(m * 1.5, 2)") == 2
    assert sql.update(f"DELETE FROM {name} WHERE s.a = 2") == 1
    moment = dt.datetime(2026, 1, 2, 3, 4, 5, tzinfo=dt.UTC)
    assert wire.rows(name) == [
        (1, moment.date(), moment, Decimal("1.52"), b"x", {"a": 1, "b": "y"}, [1], [("k", 1.0)], 0)
    ]
    with fails("schema_mismatch", '"s.c"'):
        sql.update(f"UPDATE {name} SET s = {{'a': 1, 'c': 2}}")


@pytest.mark.sql
def test_statements_on_two_servers_lose_no_update(wire, warehouse, table):
    statements = [
        "UPDATE t SET fare = fare + 1 WHERE id = 1",
        f"{MERGE} WHEN MATCHED THEN UPDATE SET fare = t.fare + 1",
        "INSERT INTO t SELECT id, city, ts, fare + 1 FROM t WHERE id = 1",
    ]

    def increment(url):
        with connected(url) as sql:
            return sum(sql.update(table.spelled(text)) for text in statements * 2)

    with serving(warehouse) as other, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(increment, [wire.url, other.url] * 2)) == [6] * 4
    assert table.rows()[0] == (1, "sf", 5, 34.0)


@pytest.mark.sql
def test_more_rows_than_a_step_of_memory(tmp_path):
    with serving(tmp_path, memory_limit=16 << 20) as wire, connected(wire.url) as sql:
        sql.update("CREATE TABLE t PRIMARY KEY (id) AS SELECT range id, 0 n FROM range(40000)")
        assert sql.update("UPDATE t SET id = id + 1, n = 1") == 40000
        assert sql.rows("SELECT count(*), min(id), max(id), min(n) FROM t") == [
            (40000, 1, 40000, 1)
        ]


def test_delete_refuses_a_column_that_both_tables_have(sql, wire, name):
    wire.create_trips(name, (1, "sf", 1, 1.0), (2, "sf", 1, 2.0))
    text = f"WITH s AS (SELECT 1 AS id) DELETE FROM {name} t USING s WHERE {{}} = s.id"
    with fails("invalid_request", "Ambiguous"):
        sql.update(text.format("id"))
    assert sql.update(text.format("t.id")) == 1
