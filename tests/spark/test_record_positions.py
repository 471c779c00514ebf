"""Spark merges our deletes and our blocks of one row by the record positions in their headers."""

from random import Random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from hudi_flight_engine.format.log_blocks import Header
from tests.spark.sharing import NO_METADATA, Shared, assert_same, listed, trips
from tests.support.positions import change_headers, log_files, shift_positions, stated_positions

BY_KEY = {"hoodie.merge.use.record.positions": False}
RECORD_FILTER = "spark.sql.parquet.recordLevelFilter.enabled"
"""Hudi's incremental query turns this on for the rest of the session."""


@pytest.fixture(params=[9, 8], ids=["1.2.0", "1.0.2"])
def shared(request, spark_for, tmp_path):
    properties = {"hoodie.write.record.positions": "true"} if request.param == 8 else {}
    shared = Shared(spark_for(request.param), tmp_path / "t", NO_METADATA)
    return shared.create(properties=properties)


def lima(ids, ts):
    ids = list(ids)
    Random(ts).shuffle(ids)
    return trips(ids, ts, "lima")


def latest(*tables, without=()):
    """The last row of each key."""
    rows = {row["id"]: row for table in tables for row in table.to_pylist()}
    return pa.Table.from_pylist([rows[id] for id in rows.keys() - set(without)], tables[0].schema)


@pytest.mark.parametrize("kind", ["rows", "deletes"])
def test_spark_goes_by_the_positions(shared, kind):
    base = trips(range(4), 1, "lima")
    shared.ours.append(base)
    changed = [trips([id], 2, "lima") for id in (0, 2) if kind == "rows"]
    for rows in changed:
        shared.ours.upsert(rows)
    if kind == "deletes":
        shared.ours.delete_where("id IN (0, 2)")
    right = trips([1, 3], 1, "lima"), *changed
    shared.check(*right, hudi_rs=True)

    for log in log_files(shared.path):
        shift_positions(log)
    misled = listed(trips([0, 2], 1, "lima"), *changed)
    assert_same("Spark", listed(shared.spark.read(shared.path)), misled)
    assert_same("Spark", listed(shared.spark.read(shared.path, options=BY_KEY)), listed(*right))


@pytest.mark.parametrize("last", [[39_998], range(0, 40_000, 2)], ids=["positions", "then keys"])
def test_filters_that_reach_into_the_files_give_the_right_rows(shared, last):
    """The base file has several row groups, and so has the large block."""
    writes = [trips(range(40_000), 1, "lima"), lima([7], 2), lima([39_000], 3), lima(last, 4)]
    shared.ours.append(writes[0])
    shared.ours.delete_where("id IN (9, 39001)")
    for rows in writes[1:]:
        shared.ours.upsert(rows)
    assert all(all(stated_positions(log)) for log in log_files(shared.path))
    expected = latest(*writes, without=[9, 39_001])

    id = pc.field("id")
    filters = {
        None: id >= 0,
        "id = 39000": id == 39_000,
        "id >= 38990": id >= 38_990,
        "_hoodie_record_key = '39998'": id == 39_998,
        "ts = 1 AND id > 38000": (pc.field("ts") == 1) & (id > 38_000),
        "rider = '7@1'": id < 0,
    }
    for where, matches in filters.items():
        found = shared.spark.read(shared.path, where=where, options={RECORD_FILTER: True})
        assert listed(found) == listed(expected.filter(matches)), where


def test_spark_compacts_and_upserts_on_top_of_our_positions(shared):
    ours, writes = shared.ours, [lima(range(20), 1)]

    def upsert(write, rows):
        write(rows)
        writes.append(rows)

    def check():
        shared.check(latest(*writes, without=[5]), hudi_rs=True)
        assert ours.verify().ok

    ours.append(writes[0])
    upsert(ours.upsert, lima([14], 2))
    ours.delete_where("id IN (4, 5)")
    upsert(ours.upsert, lima([4], 3))
    upsert(shared.spark_write, lima([3, 4, 10], 4))
    upsert(ours.upsert, lima([3], 5))
    check()

    # These positions are those of the old base file, and the rows of the new one lie elsewhere.
    shared.spark.schedule_compaction(shared.path)
    upsert(ours.upsert, lima([19], 6))
    check()
    shared.spark.compact(shared.path, NO_METADATA)
    upsert(ours.upsert, lima([0, 1, 19], 7))
    check()

    shared.spark.compact(shared.path, NO_METADATA)
    upsert(ours.upsert, lima([2], 8))
    upsert(shared.spark_write, lima([2, 17], 9))
    assert all(all(stated_positions(log)) for log in log_files(shared.path))
    check()


def test_why_a_block_of_several_rows_does_not_name_its_base_file(spark, tmp_path):
    """Named, its positions are right for a scan. A filter on the key leads Hudi 1.2 astray."""
    shared, last = Shared(spark, tmp_path / "t").create(), 5
    writes = [trips(range(6), 1, "lima"), lima([1, 3, last], 2)]
    time = shared.ours.append(writes[0]).requested_time
    shared.ours.upsert(writes[1])
    options = {RECORD_FILTER: True}

    def read_last():
        return listed(spark.read(shared.path, where=f"id = {last}", options=options))

    assert read_last() == listed(lima([last], 2))
    named = {Header.POSITIONS_BASE_INSTANT: time}
    change_headers(*log_files(shared.path), lambda header: header | named)
    assert listed(spark.read(shared.path)) == listed(latest(*writes))
    assert read_last() == listed(lima([last], 1), lima([last], 2))
