"""INSERT … ON CONFLICT, and the other statements whose source repeats a key."""

import random

import duckdb
import pyarrow as pa
import pytest
from adbc_driver_flightsql import dbapi

from hudi_flight_server.sql.pushdown import QueryScans
from tests.support.server import serving
from tests.support.sql import Sql, connected, fails

COLUMNS = "id BIGINT PRIMARY KEY, part VARCHAR, ts BIGINT, n BIGINT"
LAYOUTS = {
    "mor": "WITH (ordering = ts)",
    "global": "PARTITIONED BY (part) WITH (ordering = ts, type = cow)",
}
STORED = [(1, "a", 5, 10), (2, "b", 5, 20)]
ONE, TWO = STORED
NEW = (3, "c", 1, 30)
INSERT = "INSERT INTO {t} AS t VALUES (1, 'x', 1, 11), (3, 'c', 1, 30)"


def create(sql, name, clauses=LAYOUTS["global"], columns=COLUMNS):
    sql.update(f"CREATE TABLE {name} ({columns}) {clauses}")
    sql.update(f"INSERT INTO {name} VALUES {', '.join(map(str, STORED))}")


def rows(sql, name):
    return sql.rows(f"FROM {name} ORDER BY ALL")


def run_many(sql, text, parameters):
    with sql.connection.cursor() as cursor:
        cursor.executemany(text, parameters)
        return cursor.rowcount


def merge(source, clauses):
    return f"MERGE INTO {{t}} t USING (VALUES {source}) s(id, v) ON t.id = s.id {clauses}"


@pytest.fixture(scope="module")
def unchanged(sql):
    create(sql, "unchanged")
    yield "unchanged"
    assert rows(sql, "unchanged") == STORED


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        (f"{INSERT}, (3, 'd', 9, 0) ON CONFLICT DO NOTHING", 1, [*STORED, NEW]),
        (
            f"{INSERT} ON CONFLICT (ID) DO UPDATE SET n = n + EXCLUDED.n, part = excluded.part",
            2,
            [(1, "x", 5, 21), TWO, NEW],
        ),
        (merge("(1, 0), (1, 0)", "WHEN MATCHED THEN DELETE"), 1, [TWO]),
        (f"INSERT OR ABORT INTO {{t}} VALUES {NEW}", 1, [*STORED, NEW]),
        *(
            pytest.param(*case, marks=pytest.mark.sql)
            for case in [
                (INSERT.replace("INTO", "OR IGNORE INTO"), 1, [*STORED, NEW]),
                (
                    "INSERT OR REPLACE INTO {t} (id, part, ts) VALUES (1, 'x', 9), (1, 'y', 1)",
                    1,
                    [(1, "y", 1, 10), TWO],
                ),
                (
                    f"{INSERT} ON CONFLICT DO UPDATE SET n = 0 WHERE excluded.ts > t.ts",
                    1,
                    [*STORED, NEW],
                ),
                (
                    "INSERT INTO {t} (id) VALUES (1) "
                    "ON CONFLICT DO UPDATE SET n = excluded.n, id = 7",
                    1,
                    [TWO, (7, "a", 5, None)],
                ),
                (
                    "WITH m AS (SELECT max(n) top FROM {t}) INSERT INTO {t} FROM {t} WHERE id = 1 "
                    "ON CONFLICT DO UPDATE SET n = (SELECT top FROM m)",
                    1,
                    [(1, "a", 5, 20), TWO],
                ),
                ("INSERT INTO {t} FROM {t} WHERE false ON CONFLICT DO UPDATE SET n = 0", 0, STORED),
                (
                    merge(
                        "(1, 0), (1, 1), (1, 2), (2, 3), (2, 3)",
                        "WHEN MATCHED AND v = 0 THEN DELETE WHEN MATCHED AND v = 1 THEN DELETE "
                        "WHEN MATCHED AND v = 3 THEN UPDATE SET n = v + t.ts",
                    ),
                    2,
                    [(2, "b", 5, 8)],
                ),
                (
                    "UPDATE {t} SET part = 'z' FROM range(3) WHERE id = 1",
                    1,
                    [(1, "z", 5, 10), TWO],
                ),
            ]
        ),
    ],
)
def test_a_statement(sql, name, text, count, expected):
    create(sql, name)
    assert sql.update(text.format(t=name)) == count
    assert rows(sql, name) == expected


@pytest.mark.sql
@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        (f"{INSERT}, (3, 'd', 1, 0) ON CONFLICT DO UPDATE SET n = 0", "invalid_request", 'key "3"'),
        (f"{INSERT} ON CONFLICT (id, n) DO NOTHING", "invalid_request", "which are (id)"),
        (f"{INSERT} ON CONFLICT DO UPDATE SET n = excluded.nn", "schema_mismatch", 'mean "n"'),
        (f"{INSERT} ON CONFLICT DO UPDATE SET n = n / 3", "schema_mismatch", '"n"'),
        (f"{INSERT} ON CONFLICT DO UPDATE SET id = 2", "invalid_request", 'record key "2"'),
        (f"{INSERT} ON CONFLICT ON CONSTRAINT c DO NOTHING", "unsupported", "list the key's"),
        (f"{INSERT} ON DUPLICATE KEY UPDATE n = 1", "unsupported", "use ON CONFLICT"),
        ("INSERT OR IGNORE INTO {t} (part) VALUES ('a')", "schema_mismatch", 'key column "id"'),
        ("INSERT OR IGNORE INTO {t} (id) VALUES (NULL)", "invalid_request", '"id"'),
        ("INSERT OR IGNORE INTO {t} FROM {t} ON CONFLICT DO NOTHING", "invalid_request", "one of"),
        *(
            (merge(source, clauses), "invalid_request", "ambiguous")
            for source, clauses in [
                ("(1, 0), (1, 1)", "WHEN MATCHED THEN UPDATE SET n = v"),
                ("(1, 5), (1, 5)", "WHEN MATCHED THEN UPDATE SET n = t.n + v"),
                ("(1, 5), (1, 5)", "WHEN MATCHED THEN UPDATE SET n = n + 1"),
                (
                    "(1, 0), (1, 1)",
                    "WHEN MATCHED AND v = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET id = 9",
                ),
            ]
        ),
    ],
)
def test_a_refused_statement_changes_nothing(sql, unchanged, text, code, words):
    with fails(code, words):
        sql.update(text.format(t=unchanged))


@pytest.mark.sql
def test_runs_whose_order_would_matter_are_refused(sql, unchanged):
    clause = "WHEN MATCHED AND t.n = v THEN UPDATE SET n = v + 1"
    with fails("invalid_request", "ambiguous"):
        run_many(sql, merge("(1, ?)", clause).format(t=unchanged), [(10,), (11,)])
    moving = f"INSERT INTO {unchanged} VALUES (?, 'a', 1, 1) ON CONFLICT DO UPDATE SET id = 9"
    with fails("unsupported", 'key column "id"'):
        run_many(sql, moving, [(1,), (1,)])


@pytest.mark.sql
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_parameters_act_as_one_statement_after_another(sql, wire, name, layout):
    pick, judge = random.Random(layout), duckdb.connect()
    create(sql, name, LAYOUTS[layout])
    judge.execute(f"CREATE TABLE {name} ({COLUMNS})")
    judge.executemany(f"INSERT INTO {name} VALUES (?, ?, ?, ?)", STORED)
    insert = f"INSERT INTO {name} AS t VALUES ($1, $2, $3, $4) ON CONFLICT (id) DO"
    statements = [
        f"{insert} UPDATE SET n = t.n * 2 + excluded.n",
        f"{insert} UPDATE SET part = excluded.part, ts = $3, n = n + $4 WHERE t.ts < excluded.ts",
        f"{insert} NOTHING",
        f"INSERT OR REPLACE INTO {name} (id, part, ts) SELECT $1, $2, $3 + $4",
    ]
    for step, text in enumerate(statements * 2):
        parameters = [
            (pick.randrange(4 + step), pick.choice("abc"), pick.randrange(9), pick.randrange(9))
            for _ in range(12)
        ]
        before = len(wire.act("timeline", table=name)["instants"])
        run_many(sql, text, parameters)
        judge.executemany(text, parameters)
        assert rows(sql, name) == judge.sql(f"FROM {name} ORDER BY ALL").fetchall(), text
        assert len(wire.act("timeline", table=name)["instants"]) <= before + 1


@pytest.mark.sql
def test_a_key_of_hudi_conflicts_only_in_its_folder(sql, name):
    create(sql, name, "PARTITIONED BY (part) WITH (key = id)", COLUMNS.replace("PRIMARY KEY", ""))
    insert = f"INSERT INTO {name} VALUES (1, ?, 0, 1) ON CONFLICT"
    with fails("invalid_request", "which are (id, part)"):
        sql.update(f"{insert} (id) DO NOTHING", "a")
    counting = f"{insert} (part, id) DO UPDATE SET n = n + 1"
    assert run_many(sql, counting, [("a",), ("b",), (None,), ("b",), (None,)]) == 3
    assert sql.update(f"{insert} DO NOTHING", "") == 0  # it shares the folder of null
    assert rows(sql, name) == [(1, "a", 5, 11), (1, "b", 0, 2), (1, None, 0, 2), TWO]


@pytest.mark.sql
def test_nothing_conflicts_without_a_key(sql, name):
    create(sql, name, "", COLUMNS.replace("PRIMARY KEY", ""))
    assert sql.update(f"INSERT INTO {name} FROM {name} ON CONFLICT DO NOTHING") == 2
    with fails("invalid_request", "has no key", "MERGE"):
        sql.update(f"INSERT INTO {name} FROM {name} ON CONFLICT (id) DO NOTHING")
    merging = merge("(1, 0), (1, 0), (9, 0), (9, 0)", "WHEN MATCHED THEN DELETE")
    inserting = " WHEN NOT MATCHED THEN INSERT (id) VALUES (s.id)"
    assert sql.update(merging.format(t=name) + inserting) == 4
    assert [row[0] for row in rows(sql, name)] == [2, 2, 9, 9]


@pytest.mark.sql
def test_later_runs_know_a_table_by_its_schema(sql, name):
    table = f"{name}.t"
    create(sql, table, "WITH ('hoodie.schema.evolution.strategy' = 'merge')")
    counting = f"ON CONFLICT DO UPDATE SET n = {table}.n + 1"
    run_many(sql, f"INSERT INTO {table} (id) VALUES (?) {counting}", [(1,), (1,)])
    run_many(sql, f"UPDATE {table} SET n = n + 1 WHERE {table}.id = ?", [(2,), (2,)])
    adding = f"INSERT INTO {table} (id, tip) VALUES (?, 'x') {counting}"
    with fails("unsupported", "ALTER TABLE"):
        run_many(sql, adding, [(3,), (3,)])
    assert sql.update(adding, 3) == 1
    assert sql.rows(f"SELECT n, tip FROM {table} ORDER BY id") == [
        (12, None),
        (22, None),
        (None, "x"),
    ]


@pytest.mark.sql
def test_columns_go_by_their_labels(sql, wire, name):
    frame = pa.table({"My Id": [1], "My N": [10], "note": [None]})
    wire.put(frame, table=name, operation="upsert", create={"key": ["My Id"]})
    insert = f'INSERT INTO {name} AS t VALUES (1, 5, NULL) ON CONFLICT ("My Id") DO UPDATE'
    assert sql.update(f'{insert} SET "My N" = t."My N" + excluded."My N", note = 7') == 1
    assert rows(sql, name) == [(1, 15, 7)]
    with fails("invalid_request", "ambiguous"):
        sql.update(f'UPDATE {name} SET "My N" = "My N" + 1 FROM range(2)')


@pytest.mark.sql
def test_a_transaction_conflicts_with_its_own_rows(sql, wire, name):
    create(sql, name)
    counting = f"INSERT INTO {name} VALUES (?, 'c', 1, 29) ON CONFLICT DO UPDATE SET n = n + 1"
    with dbapi.connect(wire.url) as connection:
        for _ in range(2):
            assert run_many(Sql(connection), counting, [(3,), (1,)]) == 2
        assert rows(sql, name) == STORED
        connection.commit()
    assert rows(sql, name) == [(1, "a", 5, 12), TWO, NEW]


@pytest.mark.sql
def test_a_few_keys_are_looked_up(sql, name, monkeypatch):
    create(sql, name)
    scans, start = [], QueryScans.start
    monkeypatch.setattr(QueryScans, "start", lambda *args: scans.append(args[1]) or start(*args))
    sql.update(f"{INSERT} ON CONFLICT DO UPDATE SET n = 0".format(t=name))
    assert [scan.num_rows for scan in scans] == [1]


@pytest.mark.sql
def test_more_rows_than_a_step_of_memory(tmp_path):
    with serving(tmp_path, memory_limit=16 << 20) as wire, connected(wire.url) as sql:
        sql.update("CREATE TABLE t PRIMARY KEY (id) AS SELECT range id, '' s FROM range(10000)")
        source = "SELECT range % 20000, lpad(range::TEXT, 60, '0') FROM range(40000)"
        assert sql.update(f"INSERT OR REPLACE INTO t {source}") == 20000
        assert sql.rows("SELECT count(*) FROM t WHERE s::INT = id + 20000") == [(20000,)]
