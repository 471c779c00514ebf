"""What ADBC, pandas and Polars do beyond plain queries: bulk ingest and metadata."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from hudi_flight.protocol.requests import INGEST_ID_HEADER
from tests.support.server import trips
from tests.support.sql import fails

pytestmark = pytest.mark.sql


def ingest(sql, name, rows, mode, **options):
    with sql.connection.cursor() as cursor:
        return cursor.adbc_ingest(name, rows, mode=mode, **options)


def numbers(*values):
    return pa.table({"n": pa.array(values, pa.int64())})


def test_each_mode_of_ingest(sql, name):
    with fails("not_found"):
        ingest(sql, name, numbers(0), "append")
    assert ingest(sql, name, numbers(1, 2), "create") == 2
    with fails("already_exists"):
        ingest(sql, name, numbers(0), "create")
    ingest(sql, name, numbers(3), "append")
    ingest(sql, name, numbers(4), "create_append")
    with fails("schema_mismatch"):
        ingest(sql, name, pa.table({"other": [1]}), "append")
    assert sql.rows(f"SELECT list(n ORDER BY n) FROM {name}") == [([1, 2, 3, 4],)]

    ingest(sql, name, pa.table({"n": ["text"]}), "replace")
    assert sql.rows(f"FROM {name}") == [("text",)]


@pytest.mark.parametrize("mode", ["create", "create_append", "replace"])
def test_ingest_makes_a_table_in_a_schema_even_from_no_rows(sql, wire, name, mode):
    no_rows = pa.record_batch({"n": pa.array([], pa.int64())})
    assert ingest(sql, name, no_rows, mode, db_schema_name="sales") == 0
    assert wire.get(table=f"sales.{name}").equals(numbers())


def test_ingest_into_a_keyed_table_upserts_and_replacing_keeps_its_history(sql, wire, name):
    first = wire.create_trips(name, (1, "sf", 1, 1.0))["requested_time"]
    ingest(sql, name, trips((1, "sf", 2, 2.0)), "append")
    assert wire.rows(name) == [(1, "sf", 2, 2.0)]
    ingest(sql, name, trips((5, "oslo", 1, 5.0)), "replace")
    with fails("schema_mismatch", "CREATE OR REPLACE TABLE first"):
        ingest(sql, name, numbers(1), "replace")
    assert wire.rows(name) == [(5, "oslo", 1, 5.0)]
    assert wire.rows(name, as_of=first) == [(1, "sf", 1, 1.0)]


def test_a_failed_ingest_changes_nothing(sql, name):
    def failing():
        yield from numbers(2).to_batches()
        raise RuntimeError("the source failed")

    ingest(sql, name, numbers(1), "create")
    with pytest.raises(Exception, match="the source failed"):
        ingest(sql, name, pa.RecordBatchReader.from_batches(numbers().schema, failing()), "append")
    with pytest.raises(Exception, match=r"\[(unsupported|schema_mismatch|invalid_request)\]"):
        ingest(sql, name, pa.table({"n": [pa.MonthDayNano([1, 1, 1])]}), "replace")
    with fails("not_found", f'"temp.{name}"'):
        ingest(sql, name, numbers(3), "append", temporary=True)
    assert sql.rows(f"FROM {name}") == [(1,)]


def test_a_replace_with_other_columns_is_one_commit(sql, wire, name):
    ingest(sql, name, numbers(1), "create")
    commits = wire.act("timeline", table=name)["instants"]
    with sql.connection.cursor() as cursor:
        cursor.adbc_statement.set_options(
            **{f"adbc.flight.sql.rpc.call_header.{INGEST_ID_HEADER}": "once"}
        )
        for _ in range(2):
            cursor.adbc_ingest(name, pa.table({"n": ["text"]}), mode="replace")
    assert wire.act("timeline", table=name)["instants"][:-1] == commits
    assert sql.rows(f"FROM {name}") == [("text",)]
    assert wire.rows(name, as_of=commits[-1]["requested_time"]) == [(1,)]


def test_pandas_writes_and_reads(sql, name):
    frame = pd.DataFrame({"n": [1, 2], "city": ["sf", "oslo"]})
    frame.to_sql(name, sql.connection, index=False)
    frame.to_sql(name, sql.connection, index=False, if_exists="append")
    found = pd.read_sql(f"SELECT DISTINCT * FROM {name} ORDER BY n", sql.connection)
    pd.testing.assert_frame_equal(found, frame)
    assert len(pd.read_sql_table(name, sql.connection)) == 4


def test_polars_writes_and_reads(sql, name):
    frame = pl.DataFrame({"n": [1, 2], "city": ["sf", None]})
    frame.write_database(name, sql.connection, engine="adbc")
    assert pl.read_database(f"SELECT * FROM {name} ORDER BY n", sql.connection).equals(frame)


def test_the_driver_finds_tables_and_columns(sql, wire):
    for table in ("crm.eu.a_1", "crm.eu.ab1", "crm.us.a_1"):
        wire.create_trips(table)
    connection = sql.connection
    found = connection.adbc_get_objects(db_schema_filter="%.eu", table_name_filter=r"a\_%")
    (catalog,) = found.read_all().to_pylist()
    (schema,) = catalog["catalog_db_schemas"]
    (table,) = schema["db_schema_tables"]
    names = catalog["catalog_name"], schema["db_schema_name"], table["table_name"]
    assert names == ("hudi", "crm.eu", "a_1")
    assert [column["column_name"] for column in table["table_columns"]] == trips().column_names
    assert sql.rows('SELECT count(*) FROM "hudi"."crm.eu"."a_1"') == [(0,)]
    assert connection.adbc_get_table_schema("ab1", db_schema_filter="crm.eu") == trips().schema
    assert connection.adbc_get_table_types() == ["LOCAL TEMPORARY", "TABLE", "VIEW"]
    assert connection.adbc_get_info()["vendor_name"] == "hudi-flight"
    assert (connection.adbc_current_catalog, connection.adbc_current_db_schema) == (
        "hudi",
        "default",
    )
