"""CREATE OR REPLACE TABLE in one commit, UNDROP TABLE, and the statements that dbt sends."""

import pytest

from tests.support.sql import connected, fails


def operations(wire, name):
    return [one["operation"] for one in wire.act("timeline", table=name)["instants"]]


@pytest.mark.parametrize("settings", ["type = 'mor'", "type = 'cow'", "table_version = 6"])
def test_new_rows_and_columns_are_one_commit(sql, wire, name, settings):
    replace = f"CREATE OR REPLACE TABLE {name} PRIMARY KEY (id) WITH ({settings}) AS"
    assert sql.update(f"{replace} SELECT range AS id, 'x' AS a, 1 AS b FROM range(?)", 2) == 2
    sql.update(f"UPDATE {name} SET a = 'y' WHERE id = 1")
    before, commits = wire.act("describe", table=name)["checkpoint"], operations(wire, name)

    assert (
        sql.update(f"{replace} (SELECT [a] AS c, id, id / 2 AS a FROM {name} WHERE id = 1);") == 1
    )
    assert operations(wire, name) == [*commits, "insert_overwrite_table"]
    sql.update(f"INSERT INTO {name} VALUES (['z'], 1, 2), (NULL, 2, 3)")
    sql.update(f"ALTER TABLE {name} RENAME COLUMN a TO b")
    assert sql.rows(f"FROM {name} ORDER BY id") == [(["z"], 1, 2.0), (None, 2, 3.0)]
    assert wire.act("list_trash", table=name) == {"entries": []}
    assert wire.act("verify", table=name)["findings"] == []

    sql.update(f"{replace} FROM {name} TIMESTAMP AS OF '{before}'")
    assert wire.rows(name) == [(0, "x", 1), (1, "y", 1)]


def test_a_list_of_columns_replaces_the_rows_and_what_was_declared(sql, wire, name):
    sql.update(f"CREATE TABLE {name} (a INT NOT NULL COMMENT 'x', b INT DEFAULT 1) COMMENT 'old'")
    sql.update(f"INSERT INTO {name} (a) VALUES (1)")
    sql.update(f"CREATE OR REPLACE TABLE {name.upper()} (a INT, b INT DEFAULT 2)")
    sql.update(f"INSERT INTO {name} (a) VALUES (NULL)")
    found = wire.act("describe", table=name)
    assert (found["comment"], found["schema"][0]) == (None, {"name": "a", "type": "int"})
    assert sql.rows(f"FROM {name}") == [(None, 2)]


@pytest.mark.parametrize(
    "definition",
    [
        "(id INT, v INT)",
        "(id BIGINT PRIMARY KEY, v INT)",
        "(id INT PRIMARY KEY, v INT) WITH (type = 'cow')",
        "(id INT PRIMARY KEY, v INT) WITH (hoodie.flight.history.days = 1)",
    ],
)
def test_the_result_is_the_table_that_create_would_make(sql, wire, name, definition):
    sql.update(f"CREATE TABLE {name}.a (id INT PRIMARY KEY, v INT)")
    sql.update(f"CREATE OR REPLACE TABLE {name}.a {definition}")
    sql.update(f"CREATE TABLE {name}.b {definition}")
    a, b = (sql.rows(f"SHOW CREATE TABLE {name}.{one}")[0][0] for one in "ab")
    assert a.replace('"a"', '"b"') == b
    assert len(wire.act("list_trash", table=f"{name}.a")["entries"]) == 1


def test_a_failure_or_a_repeat_changes_nothing(sql, name):
    statement = f"/* hudi_request_id = 'x' */ CREATE OR REPLACE TABLE {name} AS SELECT 1 AS n"
    sql.update(statement)
    sql.update(f"INSERT INTO {name} VALUES (2)")
    assert sql.update(statement) == 1
    with fails("invalid_request"):
        sql.update(f"CREATE OR REPLACE TABLE {name} AS SELECT error('no')::INT AS n")
    with fails("invalid_request", "IF NOT EXISTS"):
        sql.update(f"CREATE OR REPLACE TABLE IF NOT EXISTS {name} (n INT)")
    assert sql.rows(f"FROM {name} ORDER BY n") == [(1,), (2,)]


@pytest.mark.parametrize("clause", ["", "PRIMARY KEY (b)"])
def test_a_repeat_succeeds_although_its_query_no_longer_would(sql, name, clause):
    sql.update(f"CREATE TABLE {name} AS SELECT 1 AS a")
    replace = f"/* hudi_request_id = 'x' */ CREATE OR REPLACE TABLE {name} {clause} AS"
    for _ in range(2):
        assert sql.update(f"{replace} SELECT a + 1 AS b FROM {name}") == 1
    with fails("invalid_request", "request"):
        sql.update(f"{replace} SELECT 5 AS b")
    assert sql.rows(f"FROM {name}") == [(2,)]


@pytest.mark.parametrize("kind", ["mor", "cow"])
def test_changes_can_be_read_across_a_new_type(sql, wire, name, kind):
    replace = f"CREATE OR REPLACE TABLE {name} PRIMARY KEY (id) WITH (type = '{kind}') AS"
    sql.update(f"{replace} SELECT range AS id, 'x' AS a, 1 AS b, [1.5] AS c FROM range(2)")
    sql.update(f"UPDATE {name} SET a = 'y'")
    start = wire.act("describe", table=name)["checkpoint"]
    sql.update(f"{replace} SELECT 1::BIGINT AS id, 5 AS a, 2::BIGINT AS b, true AS c")
    assert sql.rows(f"FROM hudi_changes('{name}', '{start}') ORDER BY id") == [
        (0, None, 1, None, "delete"),
        (1, 5, 2, True, "update"),
    ]
    assert sql.rows(f"SELECT DISTINCT a FROM {name} TIMESTAMP AS OF '{start}'") == [("y",)]


def test_a_restore_brings_back_no_rows_without_their_columns(sql, wire, name):
    sql.update(f"CREATE TABLE {name} AS SELECT 1 AS a")
    first = wire.act("describe", table=name)["checkpoint"]
    sql.update(f"CREATE OR REPLACE TABLE {name} AS SELECT 2 AS b")
    second = wire.act("describe", table=name)["checkpoint"]
    sql.update(f"CREATE OR REPLACE TABLE {name} AS SELECT 3 AS b, 4 AS c")
    with fails("schema_mismatch", 'column "a"', "CREATE OR REPLACE"):
        wire.act("restore", table=name, as_of=first)
    wire.act("restore", table=name, as_of=second)
    assert sql.rows(f"FROM {name}") == [(2, None)]


@pytest.mark.parametrize("clause", ["", "PRIMARY KEY (n)"])
def test_a_transaction_does_not_replace_rows_that_it_has_not_seen(sql, wire, name, clause):
    sql.update(f"CREATE TABLE {name} AS SELECT 1 AS n")
    with connected(wire.url) as own:
        own.update("BEGIN")
        assert own.rows(f"FROM {name}") == [(1,)]
        sql.update(f"INSERT INTO {name} VALUES (2)")
        with fails("conflict", "roll the transaction back"):
            own.update(f"CREATE OR REPLACE TABLE {name} {clause} AS FROM {name}")
    assert sql.rows(f"FROM {name} ORDER BY n") == [(1,), (2,)]


def test_undrop(sql, name):
    for number in (1, 2):
        sql.update(f"CREATE TABLE {name}.t AS SELECT {number} AS n")
        sql.update(f"DROP TABLE {name}.t")
    sql.update(f"UNDROP TABLE {name}.T")
    with fails("already_exists", "another name"):
        sql.update(f"UNDROP TABLE {name}.t")
    with fails("already_exists"):
        sql.update(f"UNDROP TABLE {name}.t AS T")
    sql.update(f"UNDROP TABLE {name}.t AS older")
    assert sql.rows(f"SELECT t.n, older.n FROM {name}.t, {name}.older") == [(2, 1)]
    with fails("not_found", "the trash"):
        sql.update(f"UNDROP TABLE {name}.t AS oldest")


def test_what_dbt_sends_for_a_table_model(sql, name):
    def table(suffix=""):
        return f'"hudi"."{name}"."model{suffix}"'

    def send(statement):
        sql.update(f'/* {{"app": "dbt", "node_id": "model.p.model"}} */\n  {statement}\n  ')

    for run in (1, 2):
        send(f"drop table if exists {table('__dbt_tmp')} cascade")
        send(f"create table\n {table('__dbt_tmp')}\n as (\n -- a model\n select {run} as n\n );")
        if run > 1:
            send(f'alter table {table()} rename to "model__dbt_backup"')
        send(f'alter table {table("__dbt_tmp")} rename to "model"')
        send(f"drop table if exists {table('__dbt_backup')} cascade")
    send(f'alter table {table()} add column "n__dbt_alter" bigint')
    send(f'update {table()} set "n__dbt_alter" = "n"')
    send(f'alter table {table()} drop column "n" cascade')
    send(f'alter table {table()} rename column "n__dbt_alter" to "n"')
    send(f'comment on column {table()}."n" is $dbt$it\'s n$dbt$')
    assert sql.rows(f"SHOW TABLES FROM {name}") == [(f"{name}.model",)]
    assert sql.rows(f"FROM {table()}") == [(2,)]
    assert sql.table(f"DESCRIBE {table()}")["comment"].to_pylist() == ["it's n"]


def test_a_table_with_indexes_is_swapped_only_for_other_columns(sql, wire, name):
    replace = f"CREATE OR REPLACE TABLE {name} WITH (hoodie.metadata.enable = true) AS SELECT"
    for value, num_dropped in ((1, 0), (2, 0), ("'3'", 1)):
        sql.update(f"{replace} {value} AS n")
        assert len(wire.act("list_trash", table=name)["entries"]) == num_dropped
    assert sql.rows(f"FROM {name} WHERE n = '3'") == [("3",)]
