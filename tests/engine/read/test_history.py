"""Incremental reads, time travel and splits."""

from datetime import UTC, datetime

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError
from tests.support.tables import all_versions, both_types, create, read, rows, stages


def after(table, result, **request):
    return read(table, query="incremental", start=result.completion_time, **request)


def hide_completion(folder, result):
    """Make a commit look inflight. Returns the way to complete it."""
    (file,) = (folder / "t/.hoodie").glob(f"**/{result.requested_time}*commit")
    hidden = file.rename(folder / "hidden")
    return lambda name=file.name: hidden.rename(file.with_name(name))


@both_types
def test_a_late_row_is_no_change(tmp_path, type):
    table = create(tmp_path, type=type)
    first = table.upsert(rows((1, 10, "new")))
    table.upsert(rows((1, 5, "old")))
    for stage in stages(table, tmp_path):
        assert after(stage, first) == []


@both_types
@all_versions
def test_rewrites_keep_each_rows_commit_time(tmp_path, type, version):
    table = create(tmp_path, type=type, table_version=version)
    first = table.upsert(rows((1, 1, "a"), (2, 1, "b"), (3, 1, "c")))
    second = table.upsert(rows((2, 2, "B")))
    for stage in stages(table, tmp_path):
        assert after(stage, second) == []
        changed = after(stage, first, columns=["id", "_hoodie_commit_time"])
        assert changed == [(2, second.requested_time)]


@all_versions
def test_a_slow_write_is_neither_missed_nor_repeated(tmp_path, version):
    settings = {"hoodie.parquet.small.file.limit": "0"}
    table = create(tmp_path, table_version=version, properties=settings)
    slow = table.append(rows((1, 1, "slow")))
    quick = table.append(rows((2, 1, "quick")))
    complete = hide_completion(tmp_path, slow)

    table = Table.open(tmp_path / "t")
    first = table.scan(query="incremental")
    completion = "" if version == 6 else f"_{int(quick.completion_time) + 1}"
    complete(f"{slow.requested_time}{completion}.deltacommit")
    second = table.scan(query="incremental", start=first.checkpoint)
    seen = [*first.to_arrow()["v"].to_pylist(), *second.to_arrow()["v"].to_pylist()]
    assert sorted(seen) == ["quick", "slow"]
    assert read(table, query="incremental", start=second.checkpoint) == []


@all_versions
def test_a_split_ignores_a_write_that_was_pending(tmp_path, version):
    table = create(tmp_path, table_version=version)
    table.append(rows((1, 1, "a"), (2, 1, "b")))
    slow = table.upsert(rows((1, 2, "slow")))
    table.upsert(rows((2, 2, "quick")))
    complete = hide_completion(tmp_path, slow)
    (part,) = Table.open(tmp_path / "t").scan().split()
    complete()
    table.compact()
    assert read(table, part=part) == [(1, 1, "a"), (2, 2, "quick")]


def test_time_travel_takes_every_form_of_time(tmp_path):
    table = create(tmp_path)
    first = table.upsert(rows((1, 1, "a")))
    table.upsert(rows((1, 2, "b")))
    moment = datetime.strptime(first.requested_time, "%Y%m%d%H%M%S%f").replace(tzinfo=UTC)
    for form in (first.requested_time, moment, moment.isoformat(), round(moment.timestamp() * 1e3)):
        assert read(table, as_of=form) == [(1, 1, "a")]
    assert read(table, as_of="2001-01-01") == []
    assert read(table, as_of="9999-01-01") == [(1, 2, "b")]


def test_a_part_from_a_dropped_table_has_expired(tmp_path):
    table = create(tmp_path)
    table.append(rows((1, 1, "old")))
    (part,) = table.scan().split()
    (tmp_path / "t").rename(tmp_path / "dropped")
    create(tmp_path).append(rows((1, 1, "new")))
    with pytest.raises(HistoryExpiredError):
        table.scan(part=part)
    assert read(table) == [(1, 1, "new")]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"query": "latest"}, 'no query "latest"'),
        ({"start": "2024-01-01"}, "need the query"),
        ({"query": "incremental", "as_of": "2024-01-01"}, "not as_of"),
        ({"query": "incremental", "start": "2025-01-01", "end": "2024-01-01"}, "is after end"),
        ({"as_of": "yesterday"}, "is not a time"),
        ({"columns": ["idd"]}, 'did you mean "id"'),
        ({"columns": ["id", "id"]}, "twice"),
        ({"columns": "id"}, "a list"),
        ({"limit": -1}, "negative"),
        ({"part": "[]"}, "malformed"),
        ({"part": '{"a": 1}'}, "malformed"),
    ],
)
def test_a_senseless_read_is_refused(tmp_path, request_, message):
    with pytest.raises(InvalidRequestError, match=message):
        create(tmp_path).scan(**request_)
