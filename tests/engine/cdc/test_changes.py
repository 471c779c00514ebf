from contextlib import closing

import fastavro
import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.cdc.matching import serialize_rows
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError, UnsupportedError
from tests.support.changes import FILE, apply_changes, check_window, same_rows, versions
from tests.support.foreign import NAMES, unpack
from tests.support.tables import (
    PARTITIONED,
    SCHEMA,
    both_types,
    create,
    data_files,
    make_inflight,
    read,
    rows,
)

NEW_GROUPS = {"hoodie.parquet.small.file.limit": "0"}


def changes(table, start, **request):
    return read(table, query="changes", start=start, **request)


@both_types
def test_changes_are_net_and_a_delete_carries_its_row(tmp_path, type):
    table = create(tmp_path, type=type)
    table.upsert(rows((1, 1, "stays"), (2, 1, "old"), (3, 1, "first"), (4, 1, "in base")))
    start = table.upsert(rows((3, 2, "in a log"))).completion_time
    table.upsert(rows((2, 2, "between"), (5, 1, "brief"), (6, 1, "new")))
    table.upsert(rows((2, 3, "last"), (1, 0, "late")))
    table.delete_where("id IN (3, 4, 5)")
    expected = [
        (2, 3, "last", "update"),
        (3, 2, "in a log", "delete"),
        (4, 1, "in base", "delete"),
        (6, 1, "new", "insert"),
    ]
    for service in (table.describe, table.compact, table.cluster):
        before = table.scan().checkpoint
        service()
        assert changes(table, start) == expected
        assert changes(table, before) == []


def test_a_few_changes_among_the_many_rows_of_a_rewritten_file(tmp_path):
    table = create(tmp_path, type="cow")
    start = table.append(rows(*((n, 1, "v") for n in range(99)), (7, 1, "twin"))).completion_time
    table.upsert(rows((5, 2, "v"), (7, 2, "v"), (100, 1, "v")))
    expected = [(100, "insert"), (5, "update"), (7, "delete"), (7, "delete"), (7, "insert")]
    assert changes(table, start, columns=["id"]) == expected
    table.delete_where("id = 9")
    assert changes(table, start, columns=["id"]) == [*expected, (9, "delete")]


@pytest.mark.parametrize("global_keys", [True, False])
def test_a_key_that_moves_is_one_row_only_with_global_keys(tmp_path, global_keys):
    table = create(tmp_path, PARTITIONED, partition_by="p", global_keys=global_keys)
    start = table.upsert(rows((1, 1, "v", "a"), schema=PARTITIONED)).completion_time
    table.overwrite_table(rows((1, 2, "v", "b"), schema=PARTITIONED))
    moved = [("b", "update")] if global_keys else [("a", "delete"), ("b", "insert")]
    assert changes(table, start, columns=["p"]) == moved


@both_types
def test_a_duplicated_key_that_loses_a_row_is_sent_whole(tmp_path, type):
    table = create(tmp_path, type=type, properties=NEW_GROUPS)
    first = table.append(rows((1, 1, "a"), (2, 1, "other"))).completion_time
    both = table.append(rows((1, 1, "b"))).completion_time
    assert changes(table, first, columns=["v"]) == [("b", "insert")]
    table.update({"v": "'c'"}, "v = 'b'")
    whole = [("a", "delete"), ("a", "insert"), ("b", "delete"), ("c", "insert")]
    assert changes(table, both, columns=["v"]) == whole


@both_types
def test_rows_enter_and_leave_a_filter(tmp_path, type):
    table = create(tmp_path, type=type)
    start = table.upsert(rows((1, 1, "in"), (2, 1, "out"), (3, 1, "in"), (4, 1, "out")))
    table.upsert(rows((1, 2, "out"), (2, 2, "in"), (3, 2, "in"), (4, 2, "out")))
    found = changes(table, start.completion_time, filter="v = 'in'", columns=["id", "ts"])
    assert found == [(1, 1, "delete"), (2, 2, "insert"), (3, 2, "update")]


@pytest.mark.parametrize("query", ["changes", "incremental"])
def test_a_limit_that_leaves_rows_out_keeps_the_checkpoint(tmp_path, query):
    table = create(tmp_path)
    start = table.describe().checkpoint
    table.upsert(rows((1, 1, "a"), (2, 1, "b")))
    end = table.describe().checkpoint
    for limit, expected in {0: start, 1: start, 2: end, 3: end}.items():
        request = {"query": query, "start": start, "limit": limit}
        scan = table.scan(**request)
        (part,) = scan.split()
        assert scan.checkpoint == table.scan(**request, part=part).checkpoint == expected
        assert scan.to_arrow().num_rows == min(limit, 2)
    assert table.scan(query=query, start=start, limit=1, filter="id = 2").checkpoint == end


def test_columns_limits_and_refusals(tmp_path):
    table = create(tmp_path)
    table.upsert(rows((1, 1, "a"), (2, 1, "b")))
    assert changes(table, None, columns=["_change", "id"]) == [(1, "insert"), (2, "insert")]
    assert changes(table, None, columns=[], limit=1) == [("insert",)]
    with pytest.raises(InvalidRequestError, match="current time"):
        changes(table, None, filter="ts < year(current_date)")
    table.alter(add={"_change": pa.string()})
    with pytest.raises(InvalidRequestError, match="of its own"):
        changes(table, None)


def test_old_rows_come_in_the_schema_of_the_end(tmp_path):
    table = create(tmp_path)
    start = table.upsert(rows((1, 1, "a"), (2, 1, "b"))).completion_time
    table.alter(rename={"v": "w"}, add={"n": pa.int32()})
    table.delete_where("id = 2")
    found = table.scan(query="changes", start=start).to_arrow().to_pylist()
    assert found == [{"id": 2, "ts": 1, "w": "b", "n": None, "_change": "delete"}]


@both_types
def test_with_a_fill_mode_values_decide(tmp_path, type):
    schema = SCHEMA.append(pa.field("tags", pa.list_(pa.string())))
    properties = {"hoodie.table.partial.update.mode": "IGNORE_DEFAULTS"}
    table = create(tmp_path, schema, type=type, properties=properties)
    start = table.upsert(rows((1, 5, None, ["x"]), (2, 5, "v", []), schema=schema)).completion_time
    table.upsert(rows((1, 4, "late", None), schema=schema))
    table.compact()
    assert changes(table, start) == [(1, 5, "late", ["x"], "update")]


def test_only_equal_rows_are_serialized_alike():
    inner = pa.struct({"a": pa.string(), "b": pa.map_(pa.string(), pa.float64())})
    texts = [None, "", "-", "1:a"]
    maps = [None, [], [("", None)], [("", 0.0)], [("", -0.0)], [("", 0.0), ("", 0.0)]]
    structs = [None, *({"a": a, "b": b} for a in texts for b in maps)]
    lists = [None, [], *([one] for one in structs), *([None, one] for one in structs)]
    column = pa.array([[None], *lists, *lists], pa.list_(inner)).slice(1)
    found = serialize_rows(pa.table({"c": column})).to_pylist()
    assert found[: len(lists)] == found[len(lists) :]
    assert len(set(found)) == len(lists)


def test_an_update_reads_its_logs_alone_once_the_index_is_warm(tmp_path):
    table = create(tmp_path, properties=NEW_GROUPS)
    table.append(rows((1, 1, "a"), (2, 1, "a")))
    start = table.append(rows((3, 1, "elsewhere"))).completion_time
    table.upsert(rows((1, 2, "b")))
    touched, untouched = (file for file in data_files(tmp_path) if file.suffix == ".parquet")
    untouched.write_bytes(b"")
    with Runtime() as runtime:
        cold = Table.open(tmp_path / "t", runtime=runtime)
        assert changes(cold, start) == [(1, 2, "b", "update")]
        touched.write_bytes(b"")
        assert changes(cold, start) == [(1, 2, "b", "update")]


def test_cleaned_history_is_refused_before_and_during_a_read(tmp_path):
    table = create(tmp_path, type="cow")
    start = table.upsert(rows((1, 1, "a"), (2, 1, "a"))).completion_time
    table.delete_where("id = 2")
    planned = table.scan(query="changes", start=start)
    table.upsert(rows((1, 2, "b")))
    earliest = table.clean(retain_commits=1).earliest_retained
    for attempt in (planned.to_arrow, lambda: table.scan(query="changes", start=start)):
        with pytest.raises(HistoryExpiredError, match=earliest):
            attempt()


def test_a_restore_by_spark_expires_the_commits_that_it_undid(tmp_path):
    table = create(tmp_path, table_version=6, type="cow")
    kept, undone = (table.upsert(rows((n, 1, "v"))).requested_time for n in (1, 2))
    scans = table.follow(start=undone).scans(heartbeat=60)
    assert next(scans) is None
    timeline = tmp_path / "t/.hoodie"
    for file in timeline.glob(f"{undone}*"):
        file.unlink()
    with pytest.raises(HistoryExpiredError, match="rolled back"):
        next(scans)

    times = {"name": "instantsToRollback", "type": {"type": "array", "items": "string"}}
    schema = {"type": "record", "name": "HoodieRestoreMetadata", "fields": [times]}
    with (timeline / f"{int(undone) + 1}.restore").open("wb") as file:
        fastavro.writer(file, schema, [{"instantsToRollback": [undone]}])
    assert changes(table, kept) == []
    with pytest.raises(HistoryExpiredError):
        changes(table, undone)


def test_a_follower_outlasts_a_commit_that_is_half_written(tmp_path, monkeypatch):
    monkeypatch.setattr("hudi_flight_engine.cdc.feed._FAILURE_GRACE_SECONDS", 600)
    table = create(tmp_path, table_version=6)
    start = table.describe().checkpoint
    completed = tmp_path / f"t/.hoodie/{table.append(rows((1, 1, 'v'))).requested_time}.deltacommit"
    content = completed.read_bytes()
    completed.unlink()
    with closing(Table.open(tmp_path / "t").follow(start=start).scans(heartbeat=0.2)) as scans:
        assert next(scans) is None
        completed.touch()
        assert next(scans) is None
        completed.write_bytes(content)
        assert next(filter(None, scans)).to_arrow().num_rows == 1


def test_version_6_stops_before_a_pending_write(tmp_path):
    table = create(tmp_path, table_version=6, properties=NEW_GROUPS)
    times = [table.append(rows((n, 1, "v"))).requested_time for n in range(3)]
    completed = tmp_path / f"t/.hoodie/{times[1]}.deltacommit"
    content = completed.read_bytes()
    make_inflight(tmp_path, times[1])
    feed = Table.open(tmp_path / "t").follow(columns=["id"])
    scans = feed.scans(heartbeat=60)
    assert next(scans).to_arrow()["id"].to_pylist() == [0]
    assert feed.checkpoint == table.scan(query="changes").checkpoint == times[0]
    (tmp_path / "whole").write_bytes(content)
    (tmp_path / "whole").rename(completed)
    assert [next(scans).to_arrow()["id"].to_pylist() for _ in range(2)] == [[1], [2]]
    scans.close()


@pytest.mark.parametrize("name", NAMES)
def test_changes_lead_from_commit_to_commit_of_a_spark_table(tmp_path, name):
    foreign = unpack(name, tmp_path)
    table = Table.open(foreign.path)
    if name == "virtual_keys_v9":
        with pytest.raises(UnsupportedError, match=r"populate\.meta\.fields"):
            table.scan(query="changes")
        return
    commits = (one for one in table.timeline(archived=True) if one.action.endswith("commit"))
    retained = table.describe().earliest_retained or ""
    times = sorted(
        one.completion_time or one.requested_time
        for one in commits
        if one.state == "completed" and one.requested_time >= retained
    )
    copy, names = [], None
    for start, end in zip([None, *times], times, strict=False):
        schema = table.scan(query="incremental", end=end).schema
        if schema != names:  # the copy would have to change its schema too
            start, copy, names = None, [], schema
        copy = apply_changes(copy, check_window(table, start, end, copy))
    assert same_rows(copy, foreign.snapshot.drop_columns(FILE).select(list(copy[0])).to_pylist())
    if name != "schema_on_read_v9":
        first = versions(table.scan(query="incremental", end=times[0], meta_fields=True))
        check_window(table, times[0], None, first)
