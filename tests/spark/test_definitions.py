"""Spark shares a table that has comments, NOT NULL and defaults, and that was replaced."""

import pyarrow as pa

from hudi_flight_engine import Table
from tests.support.access import query
from tests.support.server import refused, serving, tuples


def test_what_a_table_declares_outlasts_the_writes_of_spark(spark, tmp_path):
    path = tmp_path / "t"
    with serving(tmp_path) as wire:
        for statement in (
            "CREATE TABLE t PRIMARY KEY (id) AS SELECT 0::BIGINT AS id, 1 AS name, 2 AS gone",
            """CREATE OR REPLACE TABLE t (
                id BIGINT PRIMARY KEY, name STRING NOT NULL COMMENT 'who', level BIGINT DEFAULT 7
            ) COMMENT 'people'""",
            "INSERT INTO t (id, name) VALUES (1, 'a')",
            "ALTER TABLE t ADD COLUMN tag STRING DEFAULT 'x'",
        ):
            query(wire, statement)
        assert len(Table.open(path).timeline()) == 5, "the table was replaced in place"
        declared = Table.open(path).describe()

        assert tuples(spark.read(path)) == [(1, "a", 7, "x")]
        columns = spark.sql("DESCRIBE t", t=path).to_pylist()
        assert {one["col_name"]: one["comment"] for one in columns}["name"] == "who"
        spark.write(path, pa.table({"id": [2], "name": ["b"], "level": [1], "tag": ["y"]}))

        found = Table.open(path).describe()
        assert (found.comment, found.column_attributes) == ("people", declared.column_attributes)
        with refused("schema_mismatch", "NOT NULL"):
            query(wire, "INSERT INTO t (id) VALUES (3)")
        query(wire, "INSERT INTO t (id, name) VALUES (3, 'c')")
    assert tuples(spark.read(path)) == [(1, "a", 7, "x"), (2, "b", 1, "y"), (3, "c", 7, "x")]
