"""Time travel, the table functions, and the statements that inspect."""

import re
from datetime import UTC, datetime

import pytest

from tests.support.server import trips
from tests.support.sql import fails


@pytest.fixture(scope="module")
def first(wire):
    """The result of the first write. Later, 1 was updated, 2 deleted and 3 inserted."""
    result = wire.create_trips("trips", (1, "sf", 1, 10.0), (2, "oslo", 1, 20.0))
    wire.put(trips((1, "sf", 2, 11.0), (3, "rome", 1, 30.0)), table="trips", operation="upsert")
    wire.act("delete", table="trips", filter="id = 2")
    return result


@pytest.mark.parametrize(
    "clause",
    [
        "FOR TIME AS OF '{instant}'",
        "TIMESTAMP AS OF '{text}'",
        "FOR TIMESTAMP AS OF {instant}",
        "FOR SYSTEM_TIME AS OF TIMESTAMP '{text}'",
        "AT (TIMESTAMP => '{text}')",
    ],
)
def test_each_reference_has_its_own_time(sql, first, clause):
    instant = first["requested_time"]
    text = datetime.strptime(instant, "%Y%m%d%H%M%S%f").isoformat(" ", "milliseconds")
    then = f"(SELECT * FROM trips {clause.format(instant=instant, text=text)})"
    query = f"SELECT id, old.fare, trips.fare FROM {then} old FULL JOIN trips USING (id) ORDER BY 1"
    assert sql.rows(query) == [(1, 10.0, 11.0), (2, 20.0, None), (3, None, 30.0)]


def test_a_time_may_be_a_day_an_expression_or_a_parameter(sql, first):
    count = "SELECT count(t.id), min(t.fare) FROM trips FOR TIME AS OF {} AS t"
    assert sql.rows(count.format("'2001-01-01'")) == [(0, None)]
    assert sql.rows(count.format("'29990101000000'")) == [(2, 11.0)]
    assert sql.rows(count.format("now() + INTERVAL 1 HOUR")) == [(2, 11.0)]
    moment = datetime.strptime(first["requested_time"], "%Y%m%d%H%M%S%f").replace(tzinfo=UTC)
    assert sql.rows(count.format("?"), moment) == [(2, 10.0)]


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("trips FOR VERSION AS OF 1", "unsupported", "only supports timestamp as snapshot ID"),
        ("trips VERSION AS OF 1", "unsupported", "only supports timestamp as snapshot ID"),
        ("trips FOR TIME AS OF 'soon'", "invalid_request", "is not a time"),
        ("trips FOR TIME AS OF NULL", "invalid_request", "null"),
        ("trips FOR SYSTEM_TIME ALL", "unsupported", "AS OF"),
        ("hudi_change('trips')", "invalid_request", 'did you mean "hudi_changes"'),
        ("hudi_changes('trips', since => 1)", "invalid_request", "start_time"),
        ("hudi_timeline()", "invalid_request", "name of a table"),
        ("hudi_timeline('../trips')", "invalid_request", "not a table name"),
    ],
)
def test_a_bad_reference_names_the_cause(sql, first, source, code, words):
    with fails(code, words):
        sql.rows(f"SELECT * FROM {source}")


def test_incremental_reads_and_changes(sql, first):
    start = first["completion_time"]
    assert sql.rows("SELECT id FROM hudi_incremental('trips', ?) ORDER BY 1", start) == [(1,), (3,)]
    until = f"SELECT sum(fare) FROM hudi_incremental('trips', end_time => '{start}')"
    assert sql.rows(until) == [(30.0,)]
    changes = f"hudi_changes('trips', '{start}')"
    assert sql.rows(f"SELECT * FROM {changes} ORDER BY id") == [
        (1, "sf", 2, 11.0, "update"),
        (2, "oslo", 1, 20.0, "delete"),
        (3, "rome", 1, 30.0, "insert"),
    ]
    assert sql.rows(f"SELECT id FROM {changes} c WHERE c._change = 'delete'") == [(2,)]
    # The condition sees the changes; it does not turn the update of 1 into an insert or a delete.
    assert sql.rows(f"SELECT _change FROM {changes} WHERE fare = 11") == [("update",)]
    assert sql.rows(f"SELECT _change FROM {changes} WHERE fare = 10") == []
    assert sql.rows("SELECT fare FROM hudi_read_optimized('trips') WHERE id = 1") == [(10.0,)]


def test_the_timeline_partitions_and_files(sql, first):
    operations = sql.rows("SELECT operation, num_inserts FROM hudi_timeline('trips')")
    assert operations == [("create", 0), ("insert", 2), ("upsert", 1), ("delete", 0)]
    then = sql.rows("FROM hudi_partitions('trips', ?)", first["requested_time"])
    assert then == [("city=oslo",), ("city=sf",)]
    logs = "SELECT partition_path, len(log_files) FROM hudi_file_slices('trips') ORDER BY 1"
    assert sql.rows(logs) == [("city=oslo", 1), ("city=rome", 0), ("city=sf", 1)]


def test_show_and_describe(sql, wire, first):
    wire.create_trips("sales.orders")
    assert sql.rows("SHOW TABLES") == [("sales.orders",), ("trips",)]
    assert sql.rows("SHOW TABLES FROM sales") == [("sales.orders",)]
    assert sql.rows("DESCRIBE trips")[:3] == [
        ("id", "bigint", True, True, False, False, "partition", None, None),
        ("city", "string", True, False, True, False, None, None, None),
        ("ts", "bigint", True, False, False, True, None, None, None),
    ]
    assert sql.rows("DESCRIBE SELECT fare AS f FROM trips")[0][:2] == ("f", "double")


def test_describe_history_lists_the_newest_commit_first(sql, first):
    history = sql.table("DESCRIBE HISTORY trips").to_pylist()
    assert [one["operation"] for one in history] == ["delete", "upsert", "insert", "create"]
    assert (history[1]["num_inserts"], history[1]["num_updates"]) == (1, 1)
    assert history[2]["completion_time"] == first["completion_time"]
    assert sql.table("DESC HISTORY hudi.default.TRIPS LIMIT ?", 1).to_pylist() == history[:1]
    for name in ("history", "history.trips"):
        with fails("not_found", f'"{name}"'):
            sql.rows(f"DESCRIBE {name}")


def test_explain_analyze_shows_what_was_read(sql, first):
    query = "SELECT count(*) FROM trips a, trips b WHERE a.city = ? AND a.ts < b.fare GROUP BY a.id"
    text = "\n".join(line for (line,) in sql.rows(f"EXPLAIN ANALYZE {query}", "sf"))
    _, filtered, whole = text.split("Scan trips: snapshot at ")
    assert re.search(r"partitions: 1 of 3.*rows: 1\n  time: [\d.]+ ms", filtered, re.DOTALL)
    assert re.search(r"filter: none.*partitions: 3 of 3.*rows: 2\n", whole, re.DOTALL)
    assert re.search(r"join \(2 rows, [\d.]+ ms\).*Table scan .*\nTotal time: ", whole, re.DOTALL)
    assert not re.search("#|/|PYTHON", text)
    with fails("unsupported", "only a query"):
        sql.rows("EXPLAIN ANALYZE DELETE FROM trips")


def test_explain_shows_what_was_pruned(sql, first):
    def plan(condition):
        return [line.strip() for (line,) in sql.rows(f"EXPLAIN SELECT ts FROM trips {condition}")]

    assert {"partitions: 3 of 3", "filter: none"} <= set(plan(""))
    assert {"partitions: 1 of 3", "filter: \"city\" = 'sf'"} <= set(plan("WHERE city = 'sf'"))
    assert "row groups: 1 of 3" in plan("WHERE fare < 15")
    assert "filter: none" in plan("WHERE fare < 99")  # it would prune nothing
    assert 'filter: "id" IN (1, 7)' in plan("WHERE id IN (1, 7)")
