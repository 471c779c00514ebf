"""Where a key is unique, and writes that leave the partition column out."""

import json

import pyarrow as pa
import pytest

import hudi_flight
from tests.support.sql import fails

CITY = "PARTITIONED BY (city)"


@pytest.mark.parametrize(
    ("definition", "scope", "primary_key"),
    [
        (f"(id BIGINT PRIMARY KEY, city STRING) {CITY}", "table", ["id"]),
        (f"(id BIGINT, city STRING, CONSTRAINT k PRIMARY KEY (ID)) {CITY}", "table", ["id"]),
        (f"(id BIGINT, city STRING) PRIMARY KEY (id) {CITY} WITH (type = cow)", "table", ["id"]),
        (f"PRIMARY KEY (id) {CITY} AS SELECT 1::BIGINT id, 'x' city LIMIT 0", "table", ["id"]),
        (f"(id BIGINT, city STRING, PRIMARY KEY (id, city)) {CITY}", "table", ["id", "city"]),
        (f"(id BIGINT, city STRING) {CITY} WITH (primaryKey = 'id')", "partition", ["id", "city"]),
        (f"(id BIGINT, city STRING) {CITY} WITH (key = id)", "partition", ["id", "city"]),
        (f"(id BIGINT, city STRING) {CITY} WITH (key = id, global_keys = true)", "table", ["id"]),
    ],
)
def test_only_sql_s_primary_key_is_unique_in_the_whole_table(
    sql, name, definition, scope, primary_key
):
    sql.update(f"CREATE TABLE {name} {definition}")
    ((statement,),) = sql.rows(f"SHOW CREATE TABLE {name}")
    sql.update(statement.replace(name, f"{name}_copy"))

    for table in (name, f"{name}_copy"):
        sql.update(f"INSERT INTO {table} VALUES (1, 'sf')")
        sql.update(f"INSERT INTO {table} VALUES (1, 'oslo')")
        expected = [(1, "oslo"), (1, "sf")][: len(primary_key)]
        assert sql.rows(f"FROM {table} ORDER BY city") == expected
        assert sql.table(f"DESCRIBE {table}")["key_scope"][0].as_py() == scope
    assert ("PRIMARY KEY" in statement) == (scope == "table")


@pytest.mark.parametrize("setting", ["global_keys = false", "hoodie.index.type = 'BLOOM'"])
def test_a_setting_cannot_weaken_a_primary_key(sql, name, setting):
    with fails("invalid_request", "unique in the whole table", "primaryKey"):
        sql.update(f"CREATE TABLE {name} (id INT PRIMARY KEY, city STRING) {CITY} WITH ({setting})")


@pytest.mark.parametrize("version", [6, 8, 9])
def test_show_create_table_makes_the_same_table(sql, wire, name, version):
    with hudi_flight.connect(wire.url) as db:
        db.sql(
            f'CREATE TABLE {name}.a (s STRUCT<`from`: INT, l: ARRAY<DECIMAL(9,2)>>, "order" INT, '
            "at TIMESTAMP_NTZ, m MAP<STRING, TIMESTAMP>, city STRING, PRIMARY KEY (s.from)) "
            f"{CITY} WITH (type = cow, ordering = 'order', table_version = {version}, "
            "hoodie.note = 'it''s \\', hoodie.datasource.write.hive_style_partitioning = false)"
        )
    ((statement,),) = sql.rows(f"SHOW CREATE TABLE {name}.A")
    sql.update(statement.replace('."a"', '."b"'))

    first, second = (wire.act("describe", table=f"{name}.{one}") for one in "ab")
    for field in (
        "schema",
        "type",
        "table_version",
        "key",
        "partition_by",
        "ordering",
        "key_scope",
    ):
        assert first[field] == second[field]
    differing = {name for name, _ in first["properties"].items() ^ second["properties"].items()}
    assert differing == {
        *("hoodie.table.name", "hoodie.table.checksum", "hoodie.table.create.schema"),
        *("hoodie.flight.creating.request", "hoodie.flight.creating.fingerprint"),
    }


MERGE = "MERGE INTO {} t USING (SELECT 1 id, 7 fare) s ON false WHEN NOT MATCHED THEN INSERT "
WITHOUT_CITY = [
    "INSERT INTO {} (id, fare) VALUES (1, 7)",
    "INSERT INTO {} BY NAME SELECT 1 id, 7 fare",
    None,  # bulk ingest
    MERGE + "*",
    MERGE + "(id, fare) VALUES (s.id, s.fare)",
    "INSERT OVERWRITE {} (id, fare) VALUES (1, 7)",
]


@pytest.mark.parametrize("text", WITHOUT_CITY)
@pytest.mark.parametrize("is_global", [False, True])
def test_a_write_without_the_partition_column_never_goes_to_the_null_partition(
    sql, name, text, is_global
):
    columns = "(id INT, city STRING, fare INT)"
    sql.update(f"CREATE TABLE {name} {columns} {CITY} WITH (key = id, global_keys = {is_global})")
    sql.update(f"INSERT INTO {name} VALUES (1, 'sf', 5), (2, NULL, 5)")

    def write():
        if text:
            return sql.update(text.format(name))
        with sql.connection.cursor() as cursor:
            return cursor.adbc_ingest(name, pa.table({"id": [1], "fare": [7]}), mode="append")

    if is_kept := is_global and text in WITHOUT_CITY[:3]:
        assert write() == 1
    else:
        with fails("schema_mismatch", 'partition column "city"'):
            write()
    assert sql.rows(f"FROM {name} ORDER BY id") == [(1, "sf", 7 if is_kept else 5), (2, None, 5)]


@pytest.mark.parametrize(
    "text",
    [
        "INSERT INTO {} VALUES (1), (1), (1)",
        "INSERT OVERWRITE {} VALUES (1), (1), (1)",
        "CREATE TABLE {}_new PRIMARY KEY (id) AS SELECT 1 id FROM range(3)",
        "MERGE INTO {} USING (SELECT 1 id FROM range(3)) ON false WHEN NOT MATCHED THEN INSERT *",
    ],
)
def test_a_count_says_how_many_keys_came_twice(wire, name, text):
    with hudi_flight.connect(wire.url) as db:
        db.sql(f"CREATE TABLE {name} (id INT PRIMARY KEY)")
        result = db.sql(text.format(name)).read_all()
    assert result.to_pylist() == [{"count": 1}]
    (warning,) = json.loads(result.schema.metadata[b"hudi.warnings"])
    assert warning.startswith("2 rows repeat the key")
