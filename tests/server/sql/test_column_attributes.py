"""Comments, NOT NULL and defaults, in SQL and in the actions."""

import pytest

from tests.support.docs import blocks
from tests.support.server import refused
from tests.support.sql import fails


@pytest.fixture
def table(sql, name):
    sql.update(f"""
        CREATE TABLE {name} (
            id INT NOT NULL PRIMARY KEY COMMENT 'it''s
                the key',
            who STRING DEFAULT 'NOT' || ', NULL)' NOT NULL,
            n DOUBLE DEFAULT -(1 + 0.5) COMMENT 'a \\ and a "',
            made TIMESTAMP NULL DEFAULT NULL
        ) PARTITIONED BY (city STRING DEFAULT CASE WHEN 1 IS NOT NULL THEN 'sf' END) COMMENT 'é'
    """)
    return name


def declared(sql, name):
    found = sql.table(f"DESCRIBE {name}").to_pylist()
    return {one["name"]: (one["nullable"], one["default"], one["comment"]) for one in found}


def test_show_create_table_gives_the_same_table(sql, wire, table):
    ((statement,),) = sql.rows(f"SHOW CREATE TABLE {table}")
    sql.update(statement.replace(table, f"{table}_2"))
    assert sql.rows(f"SHOW CREATE TABLE {table}_2") == [(statement.replace(table, f"{table}_2"),)]
    found = declared(sql, f"{table}_2")
    assert found["who"] == (False, "'NOT' || ', NULL)'", None)
    assert found["n"] == (True, "-(1 + 0.5)", 'a \\ and a "')
    assert found["made"] == (True, None, None)
    assert wire.act("describe", table=f"{table}_2")["comment"] == "é"


def test_alter_and_comment_on(sql, wire, table):
    def comment_after(statement):
        sql.update(statement)
        return wire.act("describe", table=table)["comment"]

    sql.update(f"INSERT INTO {table} (id) VALUES (1)")
    sql.update(f"""
        ALTER TABLE {table} ALTER COLUMN WHO DROP NOT NULL, ALTER who DROP DEFAULT,
        ALTER n SET NOT NULL, ALTER n SET DEFAULT 3, ALTER n COMMENT NULL,
        ADD COLUMN k INT NOT NULL DEFAULT 9 COMMENT 'new' FIRST
    """)
    sql.update(f"COMMENT ON COLUMN hudi.default.{table}.MADE IS 'when'")
    found = declared(sql, table)
    assert [found[name] for name in ("k", "who", "n", "made")] == [
        (False, "9", "new"),
        (True, None, None),
        (False, "3", None),
        (True, None, "when"),
    ]
    assert sql.rows(f"SELECT k, n FROM {table}") == [(9, -1.5)]
    assert comment_after(f"COMMENT ON TABLE {table} IS 'a'") == "a"
    assert comment_after(f"ALTER TABLE {table} SET TBLPROPERTIES ('comment' = 'b')") == "b"
    assert comment_after(f"COMMENT ON TABLE {table} IS NULL") is None
    assert comment_after(f"CREATE OR REPLACE TABLE {table} COMMENT 'c' AS SELECT 1 AS n") == "c"
    with fails("invalid_request", 'no column "nn"'):
        sql.update(f"COMMENT ON COLUMN {table}.nn IS 'x'")


def test_every_statement_gives_defaults(sql, table):
    sql.update(f"ALTER TABLE {table} ALTER who SET DEFAULT 'x', ALTER made SET DEFAULT now()")
    sql.update(f"INSERT INTO {table} (id, made) VALUES (1, DEFAULT), (2, NULL)")
    sql.update(f"INSERT INTO {table} VALUES (3, DEFAULT, NULL, DEFAULT, DEFAULT)")
    sql.update(f"INSERT INTO {table} BY NAME SELECT 4 AS id, 'y' AS who")
    sql.update(f"UPDATE {table} SET who = DEFAULT, n = 0 WHERE id = 4")
    sql.update(f"""
        MERGE INTO {table} USING (VALUES (2), (5)) s(id) USING (id)
        WHEN MATCHED THEN UPDATE SET who = 'z' WHEN NOT MATCHED THEN INSERT *
    """)
    sql.update(f"INSERT INTO {table} (id) VALUES (5), (6) ON CONFLICT DO NOTHING")
    sql.update(f"INSERT INTO {table} (id) VALUES (4) ON CONFLICT DO UPDATE SET n = excluded.n * 2")
    assert sql.rows(f"SELECT id, who, n, made <= now(), city FROM {table} ORDER BY id") == [
        (1, "x", -1.5, True, "sf"),
        (2, "z", -1.5, None, "sf"),
        (3, "x", None, True, "sf"),
        (4, "x", -3, True, "sf"),
        (5, "x", -1.5, True, "sf"),
        (6, "x", -1.5, True, "sf"),
    ]


def test_every_statement_refuses_nulls(sql, table):
    sql.update(f"INSERT INTO {table} (id) VALUES (1)")
    merge = f"MERGE INTO {table} USING (VALUES (1), (2)) s(id) USING (id) WHEN"
    for statement in (
        f"INSERT INTO {table} (id, who) VALUES (2, 'a'), (3, NULL)",
        f"INSERT OVERWRITE {table} (id, who) SELECT 2, NULL",
        f"UPDATE {table} SET who = NULL",
        f"{merge} MATCHED THEN UPDATE SET who = NULL",
        f"{merge} NOT MATCHED THEN INSERT (id, who) VALUES (s.id, NULL)",
        f"ALTER TABLE {table} ALTER made SET NOT NULL",
    ):
        with fails("schema_mismatch", "NOT NULL"):
            sql.update(statement)
    assert sql.rows(f"SELECT id, who FROM {table}") == [(1, "NOT, NULL)")]
    assert sql.update(f"DELETE FROM {table}") == 1


def test_the_actions(wire, name):
    level = {"name": "level", "type": "int", "default": "7", "comment": "x"}
    schema = [{"name": "id", "type": "int", "not_null": True}, level]
    assert wire.act("create_table", table=name, schema=schema)["schema"] == schema
    records = [{"id": 1}, {"id": 2, "level": None}, {"id": 3, "level": 3}]
    wire.act("append", table=name, records=records)
    assert wire.rows(name) == [(1, 7), (2, None), (3, 3)]
    with refused("schema_mismatch", 'row 1: column "id" is NOT NULL'):
        wire.act("append", table=name, records=[{"id": 4}, {"level": 1}])
    with refused("invalid_request", "comment"):
        wire.act("alter_table", table=name, defaults={"level": "1 --"})


def test_default_values(sql, name):
    sql.update(f"CREATE TABLE {name} (a INT, b DATE DEFAULT '2024-01-02', c INT[])")
    assert sql.update(f"INSERT INTO {name} DEFAULT VALUES") == 1
    assert sql.rows(f"SELECT a, b::TEXT, c FROM {name}") == [(None, "2024-01-02", None)]


def test_the_examples_in_the_docs(sql):
    for block in blocks("defining-tables.md"):
        for statement in filter(str.strip, block.text.split(";")):
            sql.update(statement)
    assert sql.rows("FROM users") == [(1, "ann@example.com")]
