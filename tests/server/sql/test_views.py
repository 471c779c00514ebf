"""Views: what they give, how they change, and what they refuse."""

import random
from dataclasses import replace

import duckdb
import pytest
from pyarrow import flight

from hudi_flight_server.flight.sql_messages import pack, unpack
from hudi_flight_server.server import Server
from hudi_flight_server.sql.catalog.expansion import MAX_DEPTH
from hudi_flight_server.sql.runner import StatementHandle
from tests.support.access import ingest, query, sql_command, wire_as, write_users
from tests.support.server import refused, trips, tuples
from tests.support.sql import fails

ROWS = [(1, "sf", 1, 10.0), (2, "oslo", 1, 20.0), (3, "oslo", 2, None)]


@pytest.fixture
def t(wire, name):
    wire.create_trips(name, *ROWS)
    return name


@pytest.fixture
def v(name):
    return f"{name}_v"


def plan(wire, text):
    info = wire.client.get_flight_info(sql_command("CommandStatementQuery", query=text))
    return info.endpoints[0].ticket


def test_a_view_gives_the_present_rows_of_its_query(sql, t, v):
    sql.update(f"CREATE VIEW {v} (town, total) AS SELECT city, sum(fare) FROM {t} GROUP BY 1")
    sql.update(f"INSERT INTO {t} VALUES (4, 'sf', 1, 5)")
    assert sql.rows(f"FROM {v.upper()} ORDER BY town") == [("oslo", 20), ("sf", 15)]
    assert sql.rows(
        f"SELECT hudi.default.{v}.total FROM hudi.default.{v} WHERE town = ?", "sf"
    ) == [(15,)]
    assert sql.rows(f"SELECT a.x FROM {v} a(x) JOIN {v} b ON a.x < b.town") == [("oslo",)]
    assert [row[:2] for row in sql.rows(f"DESCRIBE {v}")] == [
        ("town", "string"),
        ("total", "double"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "(\n  SELECT id FROM {t} -- all; of them\n)",
        "VALUES (1), (2), (3)",
        "WITH {t} AS (FROM {t} WHERE id < 3) SELECT id FROM {t} UNION SELECT 3",
        "SELECT /* 😀 */ id + (SELECT min(id) - 1 FROM '{t}') FROM `{t}` AS é",
        "SELECT id FROM hudi_incremental(table_name => '{t}')",
        "SELECT id FROM {t} TIMESTAMP AS OF now() + INTERVAL 1 DAY",
    ],
)
def test_any_query_can_be_a_view(sql, t, v, text):
    sql.update(f"CREATE VIEW {v} AS {text.format(t=t)};")
    assert sql.rows(f"SELECT (SELECT 0 FROM {t} LIMIT 1), * FROM {v} ORDER BY 2") == [
        (0, 1),
        (0, 2),
        (0, 3),
    ]


def test_nested_views_agree_with_duckdb(sql, t, v):
    shapes = [
        "SELECT * FROM {a} WHERE id <> {n}",
        "SELECT id + {n} AS id, city FROM {a}",
        "SELECT id, city FROM {a} UNION ALL SELECT id, city FROM {b}",
        "SELECT x.id, y.city FROM {a} x LEFT JOIN {b} y ON x.id = y.id + {n}",
        "SELECT count(*) AS id, city FROM {a} GROUP BY city",
        "SELECT id, city FROM {a} ORDER BY ALL LIMIT {n}",
        "WITH c AS (FROM {a}) SELECT id, city FROM c WHERE id IN (SELECT id FROM {b})",
    ]
    choose, names = random.Random(7), [t]
    with duckdb.connect() as judge:
        judge.register(t, trips(*ROWS))
        for number in range(10):
            a, b, n = choose.choice(names), choose.choice(names), choose.randint(1, 3)
            names.append(f"{v}{number}")
            statement = f"CREATE VIEW {names[-1]} AS {shapes[number % 7].format(a=a, b=b, n=n)}"
            sql.update(statement)
            judge.execute(statement).fetchall()
            text = f"FROM {names[-1]} WHERE city = 'oslo' OR id = {n} ORDER BY ALL"
            assert sql.rows(text) == judge.execute(text).fetchall(), statement


def test_a_filter_on_a_view_prunes(sql, t, v):
    sql.update(f"CREATE VIEW {v}0 AS SELECT id, city AS town FROM {t}")
    sql.update(f"CREATE VIEW {v} AS SELECT town, count(*) AS n FROM {v}0 GROUP BY town")
    assert ("  partitions: 1 of 2",) in sql.rows(f"EXPLAIN FROM {v} WHERE town = 'sf'")


def test_nothing_around_a_view_changes_its_meaning(sql, t, v):
    sql.update(f"CREATE VIEW {v} AS SELECT DISTINCT * EXCLUDE (id, ts, fare) FROM {t}")
    assert len(sql.rows(f"WITH {t} AS (SELECT 'rome' AS city) FROM {v}")) == 2
    assert sql.rows(f"SELECT count(*), 1 AS _hoodie_record_key FROM {v}") == [(2, 1)]
    sql.update(f"CREATE OR REPLACE VIEW {v} AS SELECT _hoodie_record_key AS k, fare FROM {t}")
    assert sql.table(f"SELECT t.* FROM {t} t, {v}").num_columns == 4
    sql.update(f"ALTER TABLE {t} DROP COLUMN fare")
    with fails("invalid_request", f'in the view "{v}"', "fare"):
        sql.rows(f"FROM (SELECT 1 AS fare), {v}")


def test_a_star_keeps_the_columns_that_it_had(sql, t, v):
    sql.update(f"CREATE VIEW {v} (a, b, c, d) AS SELECT * FROM {t}")
    sql.update(f"ALTER TABLE {t} ADD COLUMN tip DOUBLE FIRST, ALTER COLUMN fare AFTER id")
    assert sql.rows(f"FROM {v} ORDER BY a") == ROWS
    sql.update(f"ALTER TABLE {t} RENAME COLUMN fare TO price")
    with fails("invalid_request", 'no longer has the column "fare"'):
        sql.rows(f"FROM {v}")


def test_a_write_can_read_a_view(sql, t, v):
    sql.update(f"CREATE VIEW {v} AS SELECT id + 10 AS id, city, ts, fare / 3 AS fare FROM {t}")
    assert sql.update(f"INSERT INTO {t} FROM {v} WHERE city = 'sf'") == 1
    assert sql.update(f"DELETE FROM {t} WHERE id IN (SELECT id FROM {v})") == 1
    with fails("schema_mismatch", "would change the value"):
        sql.update(f"INSERT INTO {t} SELECT 9, city, fare, 0 FROM {v}")


def test_a_view_is_swapped_as_dbt_does_it(sql, t, v):
    sql.update(f"CREATE VIEW {v}.model AS SELECT 1 AS n")
    sql.update(f"CREATE VIEW {v}.reader AS FROM {v}.model")
    sql.update(f'CREATE VIEW "hudi"."{v}"."tmp" AS (SELECT count(*) AS n FROM {t})')
    sql.update(f"ALTER VIEW {v}.model RENAME TO backup")
    sql.update(f"ALTER TABLE {v}.tmp RENAME TO model")
    sql.update(f"DROP VIEW IF EXISTS {v}.backup CASCADE")
    assert sql.rows(f"FROM {v}.reader") == [(3,)]
    assert sql.rows(f"SHOW VIEWS FROM hudi.{v}") == [(f"{v}.model",), (f"{v}.reader",)]
    with fails("invalid_request", "CASCADE"):
        sql.update(f"DROP VIEW {v}.model RESTRICT")
    sql.update(f"DROP VIEW {v}.model CASCADE")
    assert sql.rows(f"SHOW TABLES IN {v}") == []


def test_existing_and_missing_views(sql, t, v):
    once = f"/* hudi_request_id = 'a' */ CREATE VIEW {v} AS SELECT id FROM {t}"
    for statement in (once, once, f"CREATE VIEW IF NOT EXISTS {v} AS FROM absent"):
        sql.update(statement)
    with fails("already_exists", f'a view "{v}"'):
        sql.update(f"CREATE VIEW {v.upper()} AS SELECT 1")
    sql.update(f"DROP TABLE {t}")
    with fails("not_found", f'in the view "{v}": no table "{t}"'):
        sql.rows(f"FROM {v}")
    sql.update(f"DROP VIEW {v}")
    for statement in ("DROP VIEW {}" + v, "ALTER VIEW {}" + f"{v} RENAME TO w"):
        sql.update(statement.format("IF EXISTS "))
        with fails("not_found", f'no view "{v}"'):
            sql.update(statement.format(""))


def test_the_definition_makes_the_same_view(sql, t, v):
    sql.update(f"CREATE VIEW {v} (\"a b\" COMMENT 'it''s', c) AS select id,  id from {t.upper()} x")
    sql.update(f"COMMENT ON VIEW {v} IS $doc$Trips' ids$doc$")
    sql.update(f"COMMENT ON COLUMN {v}.C IS 'again'")
    assert sql.table(f"DESCRIBE {v}")["comment"].to_pylist() == ["it's", "again"]
    ((statement,),) = sql.rows(f"SHOW CREATE VIEW {v}")
    assert statement == (
        f'CREATE VIEW hudi."default"."{v}" ("a b" COMMENT \'it\'\'s\', "c" COMMENT \'again\') '
        f"COMMENT 'Trips'' ids' AS\nselect id,  id from hudi.\"default\".\"{t}\" x"
    )
    sql.update(f"DROP VIEW {v}")
    sql.update(statement)
    assert sql.rows(f"SHOW CREATE VIEW {v}") == [(statement,)]
    sql.update(f"COMMENT ON TABLE {v} IS NULL")
    assert "Trips" not in sql.rows(f"SHOW CREATE VIEW {v}")[0][0]


def test_wrong_statements_say_what_to_do(sql, t, v):
    sql.update(f"CREATE VIEW {v} AS FROM {t}")
    for statement, code, words in [
        ("CREATE VIEW w AS SELECT 1 AS a, 2 AS A", "invalid_request", "alias"),
        ("CREATE VIEW w (a) AS SELECT 1, 2", "invalid_request", "lists 1 columns"),
        ("CREATE VIEW w AS SELECT ?", "invalid_request", "no parameters"),
        ("CREATE VIEW w AS DELETE FROM {t}", "invalid_request", "syntax error"),
        ("CREATE VIEW w AS FROM absent", "not_found", "absent"),
        ("CREATE VIEW w AS FROM read_csv('x')", "unsupported", "read_csv"),
        ("CREATE VIEW w AS FROM hudi_timeline('a' || 'b')", "invalid_request", "plain string"),
        ("CREATE VIEW information_schema.w AS SELECT 1", "invalid_request", "another schema"),
        ("CREATE TEMP VIEW w AS SELECT 1", "unsupported", "WITH"),
        ("CREATE MATERIALIZED VIEW w AS SELECT 1", "unsupported", "CREATE TABLE"),
        ("CREATE OR REPLACE VIEW {t} AS SELECT 1", "already_exists", "a table"),
        ("CREATE TABLE {V} (id INT)", "already_exists", "a view"),
        ("CREATE OR REPLACE TABLE {v} AS SELECT 1 AS id", "already_exists", "a view"),
        ("ALTER TABLE {v} ADD COLUMN c INT COMMENT 'x'", "invalid_request", "is a view"),
        ("COMMENT ON COLUMN {v}.nothing IS 'x'", "invalid_request", "no column"),
        ("ALTER TABLE {t} RENAME TO {V}", "already_exists", "a view"),
        ("ALTER VIEW {v} RENAME TO {t}", "already_exists", "a table"),
        ("DROP VIEW IF EXISTS {t}", "invalid_request", "is a table"),
        ("DROP TABLE IF EXISTS {v}", "invalid_request", "DROP VIEW"),
        ("INSERT INTO {v} VALUES (1, 'sf', 1, 1)", "invalid_request", "write to the tables"),
        ("UPDATE {v} SET fare = 1", "invalid_request", "is a view"),
        ("TRUNCATE {V}", "invalid_request", "is a view"),
        ("FROM hudi_changes('{v}')", "invalid_request", "is a view"),
        ("FROM {v} TIMESTAMP AS OF now()", "invalid_request", "after the name of a table"),
    ]:
        with fails(code, words):
            sql.rows(statement.format(t=t, v=v, V=v.upper()))


def test_plain_flight_calls_are_sent_to_sql(wire, t, v):
    query(wire, f"CREATE VIEW {v} AS FROM {t}")
    for call in (
        lambda: wire.rows(v),
        lambda: wire.put(trips(*ROWS), table=v, operation="upsert"),
        lambda: ingest(wire, v, trips(*ROWS), if_exists=3),
        lambda: wire.act("drop_table", table=v),
        lambda: wire.act("clone", table=v, to="copy"),
    ):
        with refused("invalid_request", f'"{v}" is a view', "SELECT"):
            call()


def test_cycles_are_refused(sql, v):
    sql.update(f"CREATE VIEW {v}0 AS SELECT 1 AS n")
    sql.update(f"CREATE VIEW {v}1 AS FROM {v}0")
    with fails("invalid_request", "would read itself"):
        sql.update(f"CREATE OR REPLACE VIEW {v}0 AS FROM {v}1")
    sql.update(f"DROP VIEW {v}0")
    with fails("invalid_request", "would read itself"):
        sql.update(f"ALTER VIEW {v}1 RENAME TO {v}0")


def test_nesting_is_limited(sql, t, v):
    def create(level, source):
        sql.update(f"CREATE VIEW {v}{level} AS WITH a AS (FROM {source}) SELECT id FROM a")

    for level in range(MAX_DEPTH):
        create(level, f"{v}{level - 1}" if level else t)
    deepest = f"{v}{MAX_DEPTH - 1}"
    assert sql.update(f"DELETE FROM {t} WHERE id IN (FROM {deepest} WHERE id > 1)") == 2
    with fails("too_large", f"{MAX_DEPTH} deep"):
        create(MAX_DEPTH, deepest)
    with fails("too_large", "256 times"):
        sql.rows(" UNION ALL ".join([f"FROM {deepest}"] * 17))


def test_a_ticket_keeps_the_view_that_it_was_planned_on(wire, t, v):
    query(wire, f"CREATE VIEW {v}0 AS SELECT id FROM {t} WHERE city = 'sf'")
    query(wire, f"CREATE VIEW {v} AS FROM {v}0")
    of_view, of_table = plan(wire, f"FROM {v}"), plan(wire, f"FROM {t}")
    query(wire, f"CREATE OR REPLACE VIEW {v}0 AS SELECT 7 AS id")
    query(wire, f"DROP VIEW {v}")
    wire.create_trips(v, *ROWS)
    assert tuples(wire.client.do_get(of_view).read_all()) == [(1,)]
    query(wire, f"DROP TABLE {t}")
    query(wire, f"CREATE VIEW {t} AS SELECT 1 AS id")
    with refused("history_expired"):
        wire.client.do_get(of_table).read_all()


def test_a_view_gives_no_rows_that_the_reader_could_not_read(tmp_path):
    access = {"root": {"*": "admin"}, "ann": {"ann.*": "admin", "open*": "read"}}
    users = write_users(tmp_path / "users.toml", **access)
    with Server(tmp_path / "lake", token_file=users, maintenance=False) as server:
        root, ann = wire_as(server.url, "root"), wire_as(server.url, "ann")
        with root.client, ann.client:
            root.create_trips("secret", *ROWS)
            root.create_trips("open", *ROWS)
            query(root, "CREATE VIEW open_secret AS FROM secret")
            query(root, "CREATE VIEW open_ids AS SELECT id FROM open")
            query(ann, "CREATE VIEW ann.ids AS FROM open_ids")
            query(root, "CREATE VIEW hidden AS FROM ann.ids")

            assert tuples(query(ann, "FROM ann.ids")) == [(1,), (2,), (3,)]
            assert tuples(query(ann, "SHOW VIEWS")) == [
                ("ann.ids",),
                ("open_ids",),
                ("open_secret",),
            ]
            listed = "SELECT DISTINCT table_name FROM information_schema.columns"
            assert tuples(query(ann, listed)) == [("ids",), ("open",), ("open_ids",)]
            for statement in (
                *("FROM open_secret", "DESCRIBE open_secret", "EXPLAIN FROM open_secret"),
                *("FROM hidden", "FROM HIDDEN", "SHOW CREATE VIEW hidden", "DROP VIEW open_ids"),
                *("CREATE VIEW ann.leak AS FROM secret", "ALTER VIEW ann.ids RENAME TO default.x"),
                *(
                    "DROP VIEW ann.ids CASCADE",
                    "CREATE SCHEMA other",
                    "DROP SCHEMA IF EXISTS other",
                ),
            ):
                with refused("denied"):
                    query(ann, statement)
            for ticket in (plan(root, "FROM open_secret"), plan(root, "FROM hidden")):
                with refused("denied"):
                    ann.client.do_get(ticket).read_all()


def test_the_view_in_a_ticket_is_not_trusted(wire, t, v):
    query(wire, f"CREATE VIEW {v} AS SELECT id FROM {t}")
    handle = StatementHandle.decode(unpack(plan(wire, f"FROM {v}").ticket)[1].handle)
    view = handle.snapshots.views[v]
    for change in ({"sql": f"DELETE FROM {t}"}, {"sql": f"FROM {v}"}, {"columns": [1]}):
        handle.snapshots.views[v] = replace(view, **change)
        ticket = flight.Ticket(pack("TicketStatementQuery", handle=handle.encode()))
        with refused("invalid_request"):
            wire.client.do_get(ticket).read_all()
    assert wire.rows(t) == ROWS
