"""What a time means, also after a write from a wrong clock."""

import os
from datetime import UTC, datetime, timedelta

import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.config.property_rules import TableDefinition
from hudi_flight_engine.errors import ConflictError, InvalidRequestError, StorageError
from hudi_flight_engine.timeline.times import wall_time
from hudi_flight_engine.write.definition import create_table
from tests.engine.commit import servers
from tests.support.tables import (
    SCHEMA,
    SHORT_TIMELINE,
    all_versions,
    both_types,
    create,
    read,
    rows,
)

YEAR = timedelta(days=365)


def times_of(result):
    return {result.requested_time, result.completion_time}


def ids(table, **request):
    return [row[0] for row in read(table, **request)]


def write_from_next_year(folder, *data):
    runtime = Runtime(clock=lambda: datetime.now(UTC) + YEAR)
    return Table.open(folder / "t", runtime=runtime).upsert(rows(*data))


@both_types
@all_versions
@pytest.mark.parametrize("is_archived", [False, True])
def test_either_time_of_a_commit_means_that_commit(tmp_path, type, version, is_archived):
    table = create(tmp_path, type=type, table_version=version, properties=SHORT_TIMELINE)
    commits = [table.upsert(rows((n, 1, "v"))) for n in range(6)]
    if is_archived:
        table.archive()
    for start in times_of(commits[1]) - {None}:
        assert ids(table, as_of=start) == [0, 1]
        for end in times_of(commits[3]) - {None}:
            for query in ("changes", "incremental"):
                assert ids(table, query=query, start=int(start), end=end) == [2, 3]
        assert ids(table, query="changes", start=start, end=start) == []
        first = next(table.follow(query="changes", start=start, resume=True).scans())
        assert first.to_arrow()["id"].to_pylist() == [2]
        assert table.restore(start, dry_run=True).num_deletes == 4


@all_versions
def test_a_savepoint_goes_by_either_time(tmp_path, version):
    table = create(tmp_path, table_version=version)
    saved, _ = (table.upsert(rows((n, 1, "v"))) for n in range(2))
    for time in times_of(saved) - {None}:
        assert table.savepoint(time).savepoints == (saved.requested_time,)
        assert table.remove_savepoint(time).savepoints == ()


def test_a_moment_at_which_a_commit_began_is_before_that_commit(tmp_path):
    table = create(tmp_path)
    began = wall_time(table.upsert(rows((1, 1, "v"))).requested_time)
    assert ids(table, query="changes", start=began) == [1]
    first = next(table.follow(query="changes", start=began).scans())
    assert first.to_arrow()["id"].to_pylist() == [1]


@both_types
@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("before", [0, "2020-01-01", 1_600_000_000, "202001010000"])
def test_a_restore_to_before_the_table_is_refused(tmp_path, type, before, dry_run):
    table = create(tmp_path, type=type)
    table.upsert(rows((1, 1, "v")))
    with pytest.raises(InvalidRequestError, match="before the table's first commit"):
        table.restore(before, dry_run=dry_run)
    assert ids(table) == [1]


@all_versions
def test_now_has_every_row_after_a_write_from_next_year(tmp_path, version):
    table = create(tmp_path, table_version=version, properties=SHORT_TIMELINE)
    table.upsert(rows((0, 1, "v")))
    ahead = write_from_next_year(tmp_path, (1, 1, "v"))
    for n in range(2, 7):
        table.upsert(rows((n, 1, "v")))
        table.archive()
        now = datetime.now(UTC)
        for moment in (now, now.isoformat(), f"{now:%Y%m%d%H%M%S%f}"[:17], now + timedelta(days=1)):
            assert ids(table, as_of=moment) == list(range(n + 1))
            assert ids(table, query="incremental", end=moment) == list(range(n + 1))
    assert ids(table, as_of=ahead.requested_time) == [0, 1]
    assert table.restore(datetime.now(UTC)).num_deletes == 0
    assert table.savepoint(datetime.now(UTC)).requested_time > ahead.requested_time
    assert set(table.verify().totals) == {"future_commit"}


def test_now_has_every_row_though_the_files_are_from_next_year_too(tmp_path):
    table = create(tmp_path)
    ahead = write_from_next_year(tmp_path, (0, 1, "v")).requested_time
    for file in tmp_path.glob(f"t/.hoodie/timeline/{ahead}*"):
        os.utime(file, (file.stat().st_mtime + YEAR.total_seconds(),) * 2)
    assert ids(table, as_of=datetime.now(UTC)) == [0]
    table.upsert(rows((1, 1, "v")))
    assert ids(table, as_of=datetime.now(UTC)) == [0, 1]


def test_past_moments_keep_their_rows_after_a_write_from_next_year(tmp_path):
    moment = datetime.now(UTC)
    table = create(tmp_path, runtime=Runtime(clock=lambda: moment))
    write_from_next_year(tmp_path, (0, 1, "v"))
    start = moment
    for n in (1, 2, 3):
        moment = start + timedelta(hours=n)
        table.upsert(rows((n, 1, "v")))
    early, late = start + timedelta(minutes=90), start + timedelta(minutes=150)
    assert ids(table, as_of=early) == [0, 1]
    assert ids(table, query="changes", start=early, end=late) == [2]
    assert ids(table, as_of=start - timedelta(days=1)) == []


def test_another_engines_table_takes_no_commit_after_one_from_next_year(tmp_path):
    table = create(tmp_path)
    write_from_next_year(tmp_path, (0, 1, "v"))
    table.adopt(undo=True)
    with pytest.raises(ConflictError, match=r"in the future.*adopt it"):
        table.upsert(rows((1, 1, "v")))
    table.adopt()
    assert table.upsert(rows((1, 1, "v"))).num_inserts == 1


@pytest.mark.parametrize("skew", [600, -600, YEAR.total_seconds()])
def test_a_server_far_from_the_clock_of_storage_reads_and_changes_nothing(world, skew):
    table = servers.create(world)
    first = table.upsert(rows((1, 1, "v")), request_id="r").requested_time
    table.upsert(rows((1, 2, "v")))
    table.stage(table.begin(), "append", rows((5, 1, "v")))
    before = dict(world.store.files)
    wrong = world.server(skew=skew)
    for call in (
        lambda: wrong.upsert(rows((2, 1, "v"))),
        lambda: wrong.restore(first),
        lambda: wrong.alter(add={"w": "string"}),
        wrong.compact,
        wrong.savepoint,
    ):
        with pytest.raises(StorageError, match="nothing is written until they agree"):
            call()
    assert ids(wrong) == [1]
    after = world.store.files
    assert all("lock" in path for path in {*before, *after} if before.get(path) != after.get(path))
    assert table.upsert(rows((2, 1, "v"))).num_inserts == 1


def test_a_server_far_from_the_clock_of_storage_makes_no_table(world):
    layout = TableDefinition("t", "mor", 9, ["id"], [], ["ts"], False)
    with pytest.raises(StorageError, match="nothing is written until they agree"):
        create_table(world.server(skew=600)._context, layout, SCHEMA, {})
    assert not world.store.files
