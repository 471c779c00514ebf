"""Batch and streaming writers, called as Spark calls them."""

import random
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyspark import TaskContext
from pyspark.sql import types

import hudi_flight
from hudi_flight.spark import _batch
from hudi_flight.spark._types import to_spark_schema
from tests.datasource.scene import TRIPS, dead_url, source, stored
from tests.support.server import trips

SCHEMA = to_spark_schema(trips().schema)
NEW, CHANGED = (5, "sf", 1, 50.0), (1, "sf", 2, 11.0)


def write(pair, name, *tasks, overwrite=False, **options):
    schema = to_spark_schema(tasks[0].schema) if tasks else SCHEMA
    writer = source(pair, name, **options).writer(schema, overwrite)
    writer.commit([writer.write(iter(rows.to_batches())) for rows in tasks])


@pytest.fixture
def micro_batch(pair, name, monkeypatch):
    def run(batch_id, *tasks, query="q", overwrite=False, ending="commit", **options):
        properties = {"sql.streaming.queryId": query}
        task = SimpleNamespace(partitionId=lambda: 0, getLocalProperty=properties.get)
        monkeypatch.setattr(TaskContext, "get", lambda: task)
        made = source(pair, name, **options)
        writer = made.streamWriter(SCHEMA, overwrite)
        messages = [writer.write(iter(rows.to_batches())) for rows in tasks]
        getattr(made.streamWriter(SCHEMA, overwrite), ending)(messages, batch_id)

    return run


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [CHANGED, *TRIPS[1:], NEW]),
        ({"operation": "append"}, [CHANGED, *TRIPS, NEW]),
        ({"operation": "delete"}, TRIPS[1:]),
        ({"overwrite": True}, [CHANGED, NEW]),
        ({"overwrite": True, "operation": "overwrite"}, [CHANGED, *TRIPS[2:], NEW]),
    ],
)
def test_all_tasks_make_one_commit(pair, table, name, options, expected):
    before = len(table.history())
    write(pair, name, trips(CHANGED), trips(), trips(NEW), message="job", **options)
    assert sorted(stored(table)) == sorted(expected)
    assert [instant.message for instant in table.history()[before:]] == ["job"]
    assert not pair.staged(name)


def test_no_rows_change_nothing_unless_they_overwrite_the_table(pair, table, name):
    write(pair, name, trips())
    write(pair, name, trips(), overwrite=True, operation="overwrite")
    assert stored(table) == TRIPS
    write(pair, name, trips(), overwrite=True)
    assert stored(table) == []


def test_parts_go_round_the_servers_and_a_failed_attempts_are_left_out(
    pair, table, name, monkeypatch
):
    def failing():
        yield from trips((9, "sf", 1, 0.0)).to_batches()
        raise RuntimeError("the task fails")

    monkeypatch.setattr(_batch, "_PART_BYTES", 1)
    with dead_url() as dead:
        url = ",".join([*pair.urls, dead])
        writer = source(pair, name, url=url, retries=0).writer(SCHEMA, False)
        with pytest.raises(RuntimeError):
            writer.write(failing())
        later = (5, "sf", 1, 51.0)
        message = writer.write(iter(trips(NEW, CHANGED, later).to_batches(max_chunksize=1)))
        assert stored(table) == TRIPS
        writer.commit([message])
    assert len(message.names) == 3
    assert pair.count("write", name)[1] == 1
    assert stored(table) == [CHANGED, *TRIPS[1:], later]


def test_a_refused_commit_is_aborted_whole(pair, table, name):
    writer = source(pair, name).writer(SCHEMA, False)
    messages = [writer.write(iter(trips(row).to_batches())) for row in (NEW, (None, "sf", 1, 0.0))]
    with pytest.raises(hudi_flight.HudiFlightError, match='"id"'):
        writer.commit(messages)
    writer.abort(messages)
    assert stored(table) == TRIPS
    assert not pair.staged(name)


def test_a_missing_table_is_created_with_its_settings(pair, db, name):
    settings = {"key": "id, city", "partition_by": "city", "ordering": "ts", "type": "cow"}
    properties = '{"hoodie.parquet.compression.codec": "zstd"}'
    write(pair, name, trips(NEW, NEW), **settings, table_version=8, properties=properties)
    write(pair, name, trips(CHANGED), **settings, global_keys="False")
    made = db.table(name).describe()
    assert (made.key, made.partition_by, made.ordering) == (("id", "city"), ("city",), ("ts",))
    assert (made.type, made.table_version) == ("cow", 8)
    assert made.properties["hoodie.parquet.compression.codec"] == "zstd"
    assert stored(db.table(name)) == [CHANGED, NEW]


@pytest.mark.parametrize("operation", ["upsert", "delete"])
def test_no_table_is_created_that_the_operation_could_not_use(pair, db, name, operation):
    with pytest.raises(hudi_flight.NotFoundError, match=name):
        write(pair, name, trips(NEW), operation=operation)
    assert name not in db.table_names()


def test_partial_rows_and_new_columns(pair, table, name):
    tips = pa.table({"id": [1], "city": ["sf"], "ts": [2], "tip": [1.5]})
    with pytest.raises(hudi_flight.SchemaMismatchError, match="tip"):
        write(pair, name, tips)
    write(pair, name, tips, partial=True, schema_strategy="merge")
    assert stored(table)[0] == (1, "sf", 2, 10.0, 1.5)


def test_a_job_with_a_sequence_can_run_again(pair, table, name):
    for _ in range(2):
        write(pair, name, trips(NEW), operation="append", writer_id="nightly", sequence=7)
    assert stored(table) == [*TRIPS, NEW]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keys": "id"}, 'no option "keys"; did you mean "key"'),
        ({"filter": "id = 1"}, 'a write has no option "filter"'),
        ({"key": "ts"}, '"key" is "ts", but the table .* has "id"'),
        ({"operation": "insert"}, '"operation" must be one of'),
        ({"operation": "overwrite"}, r'needs mode\("overwrite"\)'),
        ({"operation": "upsert", "overwrite": True}, r'does not go with mode\("overwrite"\)'),
        ({"writer_id": "nightly"}, '"writer_id" and "sequence"'),
        ({"properties": "a=b"}, '"properties" is a JSON object'),
        ({"properties": "[]"}, '"properties" must be an object'),
    ],
)
def test_a_bad_option_is_refused_before_any_task(pair, table, name, options, words):
    with pytest.raises(hudi_flight.InvalidRequestError, match=words):
        write(pair, name, **options)
    assert pair.count("begin", name) == [0, 0]


@pytest.mark.parametrize(
    "kind", [types.VariantType(), types.DayTimeIntervalType(), types.YearMonthIntervalType()]
)
def test_a_type_that_a_table_lacks_is_refused_by_column(pair, db, name, kind):
    schema = types.StructType().add("trip", types.StructType().add("odd", types.ArrayType(kind)))
    with pytest.raises(hudi_flight.UnsupportedError, match=r'column "trip\.odd"'):
        source(pair, name).writer(schema, False)
    assert name not in db.table_names()


def test_a_query_that_crashes_at_random_writes_each_batch_once(pair, db, name, micro_batch):
    dice, batch_id = random.Random(3), 0
    while batch_id < 6:
        ending = dice.choice(["commit", "commit", "abort"])
        micro_batch(batch_id, trips((batch_id, "sf", 1, 0.0)), trips(), ending=ending)
        batch_id += ending == "commit" and dice.random() < 0.6  # else Spark did not record it
    assert [row[0] for row in stored(db.table(name))] == list(range(6))
    assert db.table(name).describe().writers == {"spark/q": 5}
    assert not pair.staged(name)


def test_a_checkpoint_that_went_back_fails_and_a_new_one_writes(pair, db, name, micro_batch):
    micro_batch(4, trips(NEW), writer_id="etl")
    with pytest.raises(hudi_flight.InvalidRequestError, match=r"has batch 4 .* now at batch 0"):
        micro_batch(0, trips(CHANGED), writer_id="etl")
    micro_batch(0, trips(CHANGED), writer_id="etl", query="new")
    assert stored(db.table(name)) == [CHANGED, NEW]
    assert db.table(name).describe().writers == {"etl/q": 4, "etl/new": 0}


def test_an_empty_micro_batch_commits_only_to_overwrite(pair, table, name, micro_batch):
    before = table.history()
    micro_batch(0, trips(), writer_id="etl")
    assert table.history() == before
    micro_batch(1, trips(), overwrite=True)
    assert stored(table) == []
    assert not pair.staged(name)


@pytest.mark.parametrize("operation", ["upsert", "delete", "overwrite"])
def test_a_frame_that_lacks_the_partition_column_is_refused(pair, table, name, operation):
    rows = trips(CHANGED).drop_columns("city")
    with pytest.raises(hudi_flight.SchemaMismatchError, match='partition column "city"'):
        write(pair, name, rows, overwrite=operation == "overwrite", operation=operation)
    assert stored(table) == TRIPS


def test_with_global_keys_such_rows_stay_in_their_partitions(pair, db, name):
    table = db.create_table(name, trips(*TRIPS), key="id", partition_by="city", global_keys=True)
    write(pair, name, trips(CHANGED).drop_columns("city"))
    assert stored(table) == [CHANGED, *TRIPS[1:]]


def test_a_key_is_cast_only_if_it_stays_the_same(pair, table, name):
    rows = trips(CHANGED)
    with pytest.raises(hudi_flight.SchemaMismatchError, match='column "id"'):
        write(pair, name, rows.set_column(0, "id", pa.array([1.7])))
    write(pair, name, rows.set_column(0, "id", pa.array([1.0])))
    assert stored(table) == [CHANGED, *TRIPS[1:]]


def test_a_batch_that_is_run_again_in_other_parts_is_skipped(table, micro_batch):
    micro_batch(0, trips(CHANGED, NEW), operation="append")
    micro_batch(0, trips(NEW), trips(CHANGED), operation="append")
    assert sorted(stored(table)) == sorted([*TRIPS, CHANGED, NEW])
