import json
import re
from pathlib import Path

import pytest

from tests.support.sql import fails


def described(wire, name, *fields):
    found = wire.act("describe", table=name)
    found["schema"] = {column["name"]: column["type"] for column in found["schema"]}
    return [found[field] for field in fields]


@pytest.mark.parametrize(
    "definition",
    [
        "(id BIGINT, ts LONG COMMENT 'x') USING hudi PARTITIONED BY (city STRING) TBLPROPERTIES "
        "(primaryKey = 'id', preCombineField = 'ts', type = 'cow', 'hoodie.note' = 'x')",
        "(id BIGINT NOT NULL PRIMARY KEY, ts BIGINT, city VARCHAR(9)) PARTITIONED BY (CITY) "
        "WITH (ordering = ['ts'], type = COPY_ON_WRITE, hoodie.note = 'x')",
        "(id BIGINT, ts BIGINT, city TEXT, PRIMARY KEY (id) NOT ENFORCED) "
        "OPTIONS (partition_by 'city', ordering 'ts', type 'cow', hoodie.note 'x', "
        "table_version 8)",
        "PRIMARY KEY (id) PARTITIONED BY (city) WITH (ordering = ts, type = cow, hoodie.note = x) "
        "AS SELECT range id, range ts, 'sf' city FROM range(0)",
    ],
)
def test_spellings_of_create(sql, wire, name, definition):
    sql.update(f"CREATE TABLE {name} {definition}")
    *layout, properties = described(
        wire, name, "schema", "key", "partition_by", "ordering", "type", "properties"
    )
    schema = {"id": "bigint", "ts": "bigint", "city": "string"}
    assert layout == [schema, ["id"], ["city"], ["ts"], "cow"]
    assert properties["hoodie.note"] == "x"


def test_create_as_and_drop(sql, wire, name):
    assert sql.update(f"CREATE TABLE {name} AS SELECT range + ? AS id FROM range(2)", 5) == 2
    assert sql.update(f"CREATE TABLE IF NOT EXISTS {name} AS SELECT 1 id") == 0
    with fails("already_exists"):
        sql.update(f"CREATE TABLE {name.upper()} (id INT)")
    assert wire.rows(name) == [(5,), (6,)]
    sql.update(f"DROP TABLE {name} PURGE")
    sql.update(f"DROP TABLE IF EXISTS {name}")
    with fails("not_found"):
        sql.update(f"DROP TABLE {name}")


@pytest.mark.parametrize(
    ("definition", "code", "words"),
    [
        ("(id BIGNIT)", "invalid_request", '"bigint"'),
        ("(id INT DEFAULT 1.5)", "invalid_request", "default"),
        ("(id INT, UNIQUE (id))", "invalid_request", ""),
        ("(id INT CHECK (id > 0))", "unsupported", "CHECK"),
        ("(id INT) USING delta", "unsupported", "delta"),
        ("(id INT) LOCATION 'elsewhere'", "unsupported", "LOCATION"),
        ("(id INT) WITH (primarykye = 'id')", "invalid_request", '"primarykey"'),
        ("(id INT) WITH (type = 'heap')", "invalid_request", "cow"),
        pytest.param(
            f"(id INT) WITH (table_version = {'9' * 5000})",
            "invalid_request",
            "table_version",
            id="a number too long for Python",
        ),
        ("(a INT PRIMARY KEY, b INT PRIMARY KEY)", "invalid_request", "twice"),
        ("(id INT", "invalid_request", "syntax error"),
        ("PRIMARY KEY (id) AS SELECT NULL::INT id", "invalid_request", '"id"'),
    ],
)
@pytest.mark.sql
def test_a_refused_create_leaves_no_table(sql, warehouse, name, definition, code, words):
    with fails(code, words):
        sql.update(f"CREATE TABLE {name} {definition}")
    assert not (warehouse / name).exists()


def test_the_example_in_the_docs(sql):
    page = (Path(__file__).parents[3] / "docs/reference/sql.md").read_text()
    example = re.search(r"## Changing tables\s+```sql(.*?);\s*```", page, re.DOTALL)[1]
    assert [sql.update(statement) for statement in example.split(";")] == [0, 2, 2]
    assert sql.rows("SELECT fare FROM trips ORDER BY id") == [(12,), (20,), (30,)]


def test_alter(sql, wire, name):
    sql.update(f"CREATE TABLE {name} (a INT, b INT, c INT, s STRUCT(x INT))")
    sql.update(f"INSERT INTO {name} VALUES (1, 2, 3, {{'x': 4}})")
    sql.update(f"ALTER TABLE {name} ADD COLUMNS (d DATE FIRST, s.y INT[])")
    sql.update(
        f"ALTER TABLE {name} DROP COLUMN b, RENAME COLUMN C TO e, ALTER COLUMN a TYPE BIGINT, "
        "SET TBLPROPERTIES ('hoodie.one' = 1, 'hoodie.two' = true)"
    )
    sql.update(f"ALTER TABLE {name} UNSET TBLPROPERTIES ('hoodie.one')")
    schema, properties = described(wire, name, "schema", "properties")
    assert schema == {"d": "date", "a": "bigint", "e": "int", "s": "struct<x:int,y:array<int>>"}
    assert (properties.get("hoodie.one"), properties["hoodie.two"]) == (None, "true")
    assert sql.rows(f"FROM {name}") == [(None, 1, 3, {"x": 4, "y": None})]
    with fails("unsupported", "RENAME TO together"):
        sql.update(f"ALTER TABLE {name} DROP COLUMN d, RENAME TO other")


def test_rename(sql, wire, name):
    sql.update(f"CREATE TABLE {name}.a AS SELECT 1 AS id")
    sql.update(f"CREATE TABLE {name}.taken (id INT)")
    for taken in ("taken", "TAKEN"):
        with fails("already_exists", "taken"):
            sql.update(f"ALTER TABLE {name}.a RENAME TO {taken}")
    with fails("invalid_request"):
        sql.update(f"ALTER TABLE {name}.a RENAME TO b, DROP COLUMN id")
    for _ in range(2):
        sql.update(f"/* hudi_request_id = 'once' */ ALTER TABLE {name}.a RENAME TO b")
    assert wire.rows(f"{name}.b") == [(1,)]
    sql.update(f"ALTER TABLE {name}.b RENAME TO default.{name}_c")
    assert wire.rows(f"{name}_c") == [(1,)]
    with fails("not_found"):
        sql.update(f"ALTER TABLE {name}.b RENAME TO c")


@pytest.mark.sql
def test_call(sql, wire, name):
    def call(procedure, arguments="", *parameters):
        text = f"CALL {procedure}('{name}'{arguments})"
        return sql.table(text, *parameters).to_pylist()[0]

    first = wire.create_trips(name, (1, "sf", 1, 1.0), (2, "sf", 1, 2.0))["requested_time"]
    sql.update(f"UPDATE {name} SET fare = 0")
    assert sql.table(f"CALL compact(table => '{name}')")["num_log_files"].to_pylist() == [1]
    assert call("savepoint", ", as_of => ?", first)["savepoints"] == [first]
    assert call("restore", f", as_of => '{first}'")["num_updates"] == 2
    call("savepoint", ", as_of => ?, remove => true", first)
    assert call("erase", ", filter => 'id = 2'")["num_deletes"] == 1
    assert call("cluster", ", sort_by => ['id']")["num_file_groups"] <= 1
    assert call("clean", ", retain_hours => 1.5, dry_run => true")["num_files_deleted"] == 0
    assert call("archive")["num_instants"] == 0
    verified = call("verify")
    assert (verified["ok"], json.loads(verified["findings"])) == (True, [])
    assert wire.rows(name) == [(1, "sf", 1, 1.0)]
    with fails("invalid_request", '"compact"'):
        call("compcat")
    with fails("invalid_request", "dry_run"):
        call("clean", ", dryrun => true")
