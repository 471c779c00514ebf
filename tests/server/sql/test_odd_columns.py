"""Frames with names that Avro does not allow, or with only nulls, on every route to a table."""

import pandas as pd
import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight_server.core import upload
from tests.support.server import tuples
from tests.support.sql import sql

__all__ = ["sql"]

FIRST = pd.DataFrame({"Sample Number": [1], "Mass (g)": [3.5], "Comments": [None]})
LATER = pd.DataFrame({"Comments": [7], "Mass (g)": [4.5], "Sample Number": [2]})
NAMES = ["sample_number", "mass_g", "Comments"]
BOTH = [(1, 3.5, None), (2, 4.5, 7)]
AS_FIRST = 'AS SELECT 1 AS "Sample Number", 3.5::DOUBLE AS "Mass (g)", NULL AS "Comments"'


@pytest.fixture(scope="module")
def db(wire):
    with hudi_flight.connect(wire.url) as connection:
        yield connection


@pytest.fixture
def made(sql, name):
    sql.update(f'CREATE TABLE {name} PRIMARY KEY ("Sample Number") {AS_FIRST}')
    return name


def stored(db, name):
    rows = db.table(name).scan().to_arrow()
    assert rows.column_names == NAMES
    return tuples(rows)


@pytest.mark.parametrize("is_large", [False, True])
def test_the_client(db, name, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(upload, "_PREPARED_UPLOAD_BYTES", 1)
    with pytest.warns(UserWarning, match='"Sample Number" is named sample_number'):
        table = db.create_table(name, FIRST, key="Sample Number")
    table.append(LATER, drop_unknown_columns=True)
    assert stored(db, name) == BOTH


def test_dicts_that_lack_a_partition_label_are_refused(db, name):
    schema = pa.schema({"id": pa.int64(), "Île Name": pa.string()})
    table = db.create_table(name, schema, key="id", partition_by="Île Name")
    with pytest.raises(hudi_flight.InvalidRequestError, match="lack the partition column"):
        table.upsert([{"id": 1, "Île Name": "a"}, {"id": 2}])


@pytest.mark.parametrize("first_mode", ["create", "replace"])
def test_bulk_ingest(db, sql, name, first_mode):
    if first_mode == "replace":
        db.create_table(name, {"other": [1]})
    with sql.connection.cursor() as cursor:
        for frame, mode in [(FIRST, first_mode), (LATER, "append")]:
            cursor.adbc_ingest(name, pa.Table.from_pandas(frame), mode)
    assert stored(db, name) == BOTH


@pytest.mark.parametrize(
    "statement",
    [
        'INSERT INTO {} ("Comments", "Mass (g)", "Sample Number") VALUES (7, 4.5, 2)',
        """MERGE INTO {} t USING (VALUES (2, 4.5, 7)) s("Sample Number", "Mass (g)", Comments)
        ON t."Sample Number" = s."Sample Number" WHEN NOT MATCHED THEN INSERT *""",
    ],
)
def test_statements(db, sql, made, statement):
    sql.update(f"INSERT INTO {made} VALUES (1, 3.5, NULL)")
    assert db.table(made).schema.field("Comments").type == pa.string()
    sql.update(statement.format(made))
    assert stored(db, made) == BOTH


def test_a_literal_gives_a_roomy_type(db, sql, made):
    sql.update(f'UPDATE {made} SET Comments = 1.5, "Mass (g)" = 0 WHERE "Sample Number" = 1')
    sql.update(f"INSERT INTO {made} VALUES (2, 0, 1234.125)")
    assert stored(db, made) == [(1, 0, 1.5), (2, 0, 1234.125)]


def test_column_definitions(db, sql, name):
    sql.update(f'CREATE TABLE {name} ("Sample Number" INT PRIMARY KEY, Comments BIGINT)')
    sql.update(f'ALTER TABLE {name} ADD COLUMN "Mass (g)" DOUBLE AFTER "Sample Number"')
    db.table(name).upsert(pd.concat([FIRST, LATER]))
    assert stored(db, name) == BOTH


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('SELECT "Mass (g)" FROM {0} WHERE "sample number" = 1 ORDER BY "Mass (g)"', 3.5),
        ('SELECT sum("Mass (g)") AS "Mass (g)" FROM {0}', 3.5),
        ('SELECT b."Mass (g)" FROM {0} a JOIN {0} b USING ("Sample Number")', 3.5),
        ('SELECT "Mass (g)" FROM (SELECT "Mass (g)" FROM {0})', 3.5),
        ('SELECT "Mass (g)" FROM (SELECT mass_g, "Mass (g)" * 2 AS "Mass (g)" FROM {0})', 7),
    ],
)
def test_a_query_may_use_labels(sql, made, query, expected):
    assert sql.table(query.format(made)).to_pylist() == [{"Mass (g)": expected}]


def test_a_label_does_not_take_the_place_of_a_views_column(sql, made):
    sql.update(f'CREATE VIEW {made}_v AS SELECT "Mass (g)" * 2 AS "Mass (g)" FROM {made}')
    doubled = f'SELECT max("Mass (g)") FROM {made}_v'
    assert sql.rows(f'SELECT t."Mass (g)", ({doubled}) FROM {made} t') == [(3.5, 7)]


@pytest.mark.parametrize(
    "query",
    [
        'SELECT t."Mass (g)" FROM (SELECT *, t."Mass (g)" * 2 AS "Mass (g)" FROM {} t) t',
        'WITH w AS (SELECT *, "Mass (g)" * 2 AS "Mass (g)" FROM {} t) SELECT t."Mass (g)" FROM w t',
    ],
)
def test_nor_that_of_a_subquery_with_the_tables_alias(sql, made, query):
    assert sql.rows(query.format(made)) == [(7,)]


def test_a_replacing_ingest_keeps_the_key_of_a_table_with_labels(db, sql, name):
    db.create_table(name, pa.Table.from_pandas(LATER[FIRST.columns]).schema, key="Sample Number")
    with sql.connection.cursor() as cursor:
        for frame in (LATER, FIRST):
            cursor.adbc_ingest(name, pa.Table.from_pandas(frame), "replace")
    sql.update(f"INSERT INTO {name} VALUES (2, 0, 0), (2, 4.5, 7)")
    assert stored(db, name) == BOTH


def test_a_partition_clause_takes_labels(sql, name):
    sql.update(f'CREATE TABLE {name} (id INT) PARTITIONED BY ("St. Name" STRING)')
    for street in "ab":
        sql.update(f"""INSERT INTO {name} PARTITION ("St. Name" = '{street}') VALUES (1)""")
    sql.update(f"""ALTER TABLE {name} DROP PARTITION ("St. Name" = 'a')""")
    assert sql.rows(f"FROM {name}") == [(1, "b")]


def test_a_description_has_the_label_of_each_column_and_field(db, name):
    site = pa.list_(pa.struct({"zip code": pa.string(), "city": pa.string()}))
    table = db.create_table(name, pa.schema({"id": pa.int64(), "Home Site": site}))
    labels = {"home_site": "Home Site", "home_site.element.zip_code": "zip code"}
    assert table.describe().labels == labels
