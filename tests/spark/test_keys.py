"""Our key strings, partition paths and buckets are the ones that Spark writes."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine.config.table_config import CREATED_HERE, TableConfig
from hudi_flight_engine.keygen.buckets import Buckets, bucket_of_file
from hudi_flight_engine.keygen.generator import KeyGenerator
from hudi_flight_engine.keygen.generator_types import generator_properties
from tests.spark.harness import WRITE, layout, table_properties

MOMENTS = [
    datetime(2024, 1, 2, 3, 4, 5, 123456, UTC),
    datetime(2024, 7, 1, 23, 30, 0, 0, UTC),
    datetime(1969, 12, 31, 23, 59, 58, 499_999, UTC),
    datetime(2031, 11, 2, 6, 0, 0, 120_000, UTC),
]
ROWS = pa.table(
    {
        "id": pa.array([1, -2, 30, 4], pa.int32()),
        "long": [12345678901, 0, -1, 2**63 - 1],
        "name": ["plain", "é😀,x:y", "", "a,b"],
        "label": ["x y+é", "50%/a=b", "", None],
        "flag": [True, False, True, False],
        "day": [date(2024, 1, 2), date(1969, 12, 31), date(9999, 12, 31), date(1900, 3, 1)],
        "at": pa.array(MOMENTS, pa.timestamp("us", "UTC")),
        "price": pa.array(map(Decimal, ["1.5", "0", "-0.00000012", "7"]), pa.decimal128(20, 10)),
        "single": pa.array([1.1, 100.0, 1e-4, -0.0], pa.float32()),
        "double": [1e7, 0.001, -12345.678, float("nan")],
        "blob": [b"ab", b"\xff\x00", b"\x1a", b"z"],
        "nested": [{"n": 7}, {"n": 8}, {"n": None}, {"n": 7}],
        "millis": [1704164645123, 1719876600000, -1, None],
        "stamp": ["2024-01-02T23:04:05+02:00", "2024-07-01T01:00:00Z", "20240305", None],
        "ts": [1, 1, 1, 1],
    }
)
TIME = "hoodie.keygen.timebased."
CONSISTENT = {WRITE + "keygenerator.consistent.logical.timestamp.enabled": True}


def by_time(column, kind, output, **settings):
    named = {name.replace("_", "."): value for name, value in settings.items()}
    named |= {"timestamp.type": kind, "output.dateformat": output}
    options = layout("id", column, "ts", generator="TimestampBased")
    return options | {TIME + name: value for name, value in named.items()}


CASES = {
    "every type": layout("id,long,name,flag,day,at,price,single,double,blob,nested.n", "flag,day"),
    "hive style": layout("long", "label,nested.n,price", hive_style=True, url_encoded=True),
    "consistent timestamps": layout("at", "id") | CONSISTENT,
    "timestamp partitions": layout("id", "at"),
    "slashed dates": layout("id", "day") | {WRITE + "slash.separated.date.partitioning": True},
    "hours of a named zone": by_time(
        "millis", "EPOCHMILLISECONDS", "yyyy/MM/dd/HH", timezone="America/New_York"
    ),
    "days of a timestamp": by_time("at", "EPOCHMICROSECONDS", "yyyyMMdd", timezone="GMT+5:30"),
    "date strings": by_time(
        "stamp",
        "DATE_STRING",
        "yyyy-MM-dd'h'hh",
        input_dateformat="yyyy-MM-dd'T'HH:mm:ssZ,yyyyMMdd",
        output_timezone="GMT-8",
    ),
    "custom": by_time("millis", "EPOCHMILLISECONDS", "yyyy/MM/dd/HH")
    | layout("id,name", "flag:SIMPLE,millis:TIMESTAMP", hive_style=True, generator="Custom"),
}


def written(spark, path, options, operation="upsert"):
    quick = {"hoodie.metadata.enable": False, WRITE + "precombine.field": "ts"}
    spark.write(path, ROWS, operation, options | quick)
    return with_meta_columns(path)


def with_meta_columns(path):
    """Taken from the files, since Spark's own reader alters some partition columns."""
    meta = ["_hoodie_record_key", "_hoodie_partition_path", "_hoodie_file_name"]
    stored = pa.concat_tables(
        pq.ParquetFile(file).read(["id", *meta]) for file in path.rglob("*.parquet")
    ).sort_by("id")
    rows = ROWS.sort_by("id")
    for name in meta:
        rows = rows.append_column(name, stored[name])
    return rows


def assert_spelled_alike(generator, rows):
    paths, codes = generator.partition_paths(rows)
    assert [paths[code] for code in codes] == rows["_hoodie_partition_path"].to_pylist()
    keys = generator.record_keys(rows, strict=False)
    assert keys.to_pylist() == rows["_hoodie_record_key"].to_pylist()


def learned_from_one_row(path, rows):
    sample = rows.filter(pc.field("id") == 1)
    return KeyGenerator.for_table(TableConfig(table_properties(path)), ROWS.schema, lambda: sample)


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_one_stored_row_is_enough_to_spell_the_rest(spark, tmp_path, options):
    rows = written(spark, tmp_path / "t", options)
    assert_spelled_alike(learned_from_one_row(tmp_path / "t", rows), rows)


def test_timestamp_partitions_written_through_sql(spark, tmp_path):
    spark.sql(
        "CREATE TABLE by_moment (id int, at timestamp) USING hudi PARTITIONED BY (at) "
        f"TBLPROPERTIES (primaryKey = 'id') LOCATION '{tmp_path / 't'}'"
    )
    spark.sql("INSERT INTO by_moment SELECT id, at FROM s", s=ROWS)
    rows = with_meta_columns(tmp_path / "t")
    assert_spelled_alike(learned_from_one_row(tmp_path / "t", rows), rows)


def test_bulk_inserts_are_spelled_alike(each_spark, tmp_path):
    options = layout("id,at,day,price,name", "flag,day")
    rows = written(each_spark, tmp_path / "t", options, "bulk_insert")
    assert_spelled_alike(learned_from_one_row(tmp_path / "t", rows), rows)


@pytest.mark.parametrize(("key", "partition_by"), [("id", "flag,day"), ("at,price", "label")])
def test_a_table_of_ours_starts_as_its_release_would(each_spark, tmp_path, key, partition_by):
    rows = written(each_spark, tmp_path / "t", layout(key, partition_by, url_encoded=True))
    properties = table_properties(tmp_path / "t")
    ours = generator_properties(key.split(","), partition_by.split(","), each_spark.version)
    assert ours.items() <= properties.items()
    config = TableConfig(properties | {CREATED_HERE: "true"})
    assert_spelled_alike(KeyGenerator.for_table(config, ROWS.schema, lambda: None), rows)


@pytest.mark.parametrize(
    ("key", "partition_by", "hashed"),
    [
        ("long", None, "long"),
        ("id", "flag,day", "id"),
        ("id,name,day", None, "day,name"),
        ("stamp,name,id", None, "stamp,name,id"),
    ],
)
def test_buckets_agree(spark, tmp_path, key, partition_by, hashed):
    index = {
        "hoodie.index.type": "BUCKET",
        "hoodie.bucket.index.num.buckets": "97",
        "hoodie.bucket.index.hash.field": hashed,
    }
    rows = written(spark, tmp_path / "t", layout(key, partition_by) | index)
    buckets = Buckets.for_table(TableConfig(table_properties(tmp_path / "t") | index))
    expected = [bucket_of_file(name) for name in rows["_hoodie_file_name"].to_pylist()]
    assert buckets.assign(rows["_hoodie_record_key"]).tolist() == expected
