"""Restore: the rows of an earlier time, by one new commit."""

import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime, Table, WriteResult
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError
from tests.support.tables import PARTITIONED, both_types, counts, create, read, rows, stages

FIRST = [(1, 5, "one"), (2, 5, "two"), (3, 5, "three")]


def placed(*tuples):
    return rows(*tuples, schema=PARTITIONED)


@both_types
def test_a_bad_load_is_undone_and_stays_in_the_history(tmp_path, type):
    table = create(tmp_path, type=type)
    good = table.upsert(rows(*FIRST)).requested_time
    table.upsert(rows((1, 99, "bad"), (4, 99, "bad")))
    bad = table.delete_where("id = 2")
    timeline = table.timeline()

    assert table.restore(good, dry_run=True) == WriteResult(None, None, 1, 1, 1)
    assert table.timeline() == timeline
    assert counts(table.restore(good, message="undo")) == (1, 1, 1)
    assert [one.message for one in table.timeline()[len(timeline) :]] == ["undo"]
    for stage in stages(table, tmp_path):
        assert read(stage) == FIRST
        assert read(stage, query="incremental", start=bad.completion_time) == FIRST[:2]
    assert counts(table.upsert(rows((1, 6, "the bad ordering value is forgotten")))) == (0, 1, 0)
    assert counts(table.restore(bad.requested_time)) == (1, 1, 1)
    assert read(table) == [(1, 99, "bad"), (3, 5, "three"), (4, 99, "bad")]


def test_services_leave_nothing_to_restore(tmp_path):
    table = create(tmp_path)
    table.upsert(rows(*FIRST))
    then = table.upsert(rows((1, 6, "logged"))).requested_time
    table.compact()
    table.cluster(sort_by="v")
    assert table.restore(then) == WriteResult()


def test_only_the_file_groups_that_differ_are_touched(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p")
    then = table.upsert(placed((1, 1, "", "a"), (2, 1, "", "b"))).requested_time
    a, b = table.file_slices()
    table.delete_where("id = 2")
    table.restore(then)
    same, restored = table.file_slices()
    assert (same, restored.file_id, restored.log_files) == (a, b.file_id, ())


def test_a_key_leaves_the_base_file_that_a_log_deleted_it_from(tmp_path):
    """Or Spark, whose index reads only base files, would find it in two file groups."""
    table = create(tmp_path)
    then = table.upsert(rows(*FIRST)).requested_time
    table.cluster(sort_by="id")
    table.delete_where("id = 2")
    assert counts(table.restore(then)) == (1, 0, 0)
    assert read(table, query="read_optimized") == FIRST


def test_a_table_wide_key_moves_back(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p", global_keys=True)
    then = table.upsert(placed((1, 1, "", "a"))).requested_time
    table.upsert(placed((1, 2, "", "b")))
    assert counts(table.restore(then)) == (0, 1, 0)
    assert read(table) == [(1, 1, "", "a")]


def test_duplicates_come_back_and_go_one_by_one(tmp_path):
    table = create(tmp_path)
    one = table.append(rows((1, 1, "a"))).requested_time
    two = table.append(rows((1, 1, "b"))).requested_time
    assert counts(table.restore(one)) == (0, 0, 1)
    table.upsert(rows((1, 2, "c")))
    assert counts(table.restore(two)) == (1, 1, 0)
    assert read(table) == [(1, 1, "a"), (1, 1, "b")]


def test_rows_return_to_their_buckets_after_an_overwrite(tmp_path):
    table = create(tmp_path, properties={"hoodie.bucket.index.num.buckets": "3"})
    then = table.upsert(rows(*FIRST)).requested_time
    table.overwrite_table(rows((1, 9, "bad")))
    assert counts(table.restore(then)) == (2, 1, 0)
    assert sorted(int(one.file_id[:8]) for one in table.file_slices()) == [0, 1, 2]
    assert counts(table.upsert(rows(*FIRST))) == (0, 3, 0)


def test_rows_return_in_the_present_schema(tmp_path):
    table = create(tmp_path)
    then = table.upsert(rows(*FIRST)).requested_time
    table.delete_where("id < 3")
    table.alter(rename={"v": "name"}, add={"v": pa.int32()})
    table.restore(then)
    assert table.scan().schema.names == ["id", "ts", "name", "v"]
    assert read(table) == [(*row, None) for row in FIRST]


def test_more_rows_than_memory_holds(tmp_path):
    data = rows(*((n, 1, f"v{n}") for n in range(6000)))
    with Runtime(memory_limit=1 << 20) as runtime:
        table = create(tmp_path, runtime=runtime)
        then = table.upsert(data).requested_time
        table.cluster(sort_by="v")
        table.update({"v": "'bad'"}, "id % 3 = 0")
        table.delete_where("id % 3 = 1")
        assert counts(table.restore(then)) == (2000, 2000, 0)
        assert table.scan().to_arrow().sort_by("id").equals(data)


def test_a_repeat_with_the_same_id_changes_nothing(tmp_path):
    table = create(tmp_path)
    then = table.upsert(rows(*FIRST)).requested_time
    table.delete_where("id = 1")
    first = table.restore(then, request_id="undo")
    table.upsert(rows((4, 1, "later")))
    again = Table.open(tmp_path / "t").restore(then, request_id="undo")
    assert (again.duplicate, again.requested_time) == (True, first.requested_time)
    assert len(read(table)) == 4


def test_a_time_that_cannot_be_read_is_refused(tmp_path):
    table = create(tmp_path, type="cow")
    then = table.upsert(rows(*FIRST)).requested_time
    table.delete_where("id = 1")
    table.clean(retain_commits=1)
    with pytest.raises(HistoryExpiredError, match="earliest usable time"):
        table.restore(then)
    with pytest.raises(InvalidRequestError):
        table.restore("yesterday")
    assert read(table) == FIRST[1:]
