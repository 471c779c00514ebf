"""Maintenance that nobody asks for."""

import queue
import threading
from datetime import UTC, datetime, timedelta

import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import CorruptError, InvalidRequestError
from hudi_flight_engine.runtime.threads import Scheduler
from hudi_flight_engine.services import compact, scheduling
from hudi_flight_engine.services.cluster import MAX_SMALL_GROUPS
from hudi_flight_engine.services.scheduling import MAINTENANCE_LEASE_SECONDS, MaintenanceLease
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.timeline.snapshot import Snapshot
from hudi_flight_engine.write import compactor, coordinator, upsert
from tests.support.tables import SHORT_TIMELINE, create, data_files, read, rewrite, rows

DELTAS = "hoodie.compact.inline.max.delta.commits"


@pytest.fixture
def runtime():
    with Runtime(maintenance=True) as one:
        yield one


def logs(table):
    table.await_compaction()
    return table.describe().backlog["log_files"]


def test_a_table_that_is_written_looks_after_itself(tmp_path, runtime):
    properties = SHORT_TIMELINE | {
        "hoodie.keep.max.commits": "4",
        "hoodie.clean.commits.retained": "1",
        "hoodie.clean.hours.retained": "0",
    }
    table = create(tmp_path, properties=properties, runtime=runtime)
    times = rewrite(table, 12)
    assert logs(table) < 5
    found = table.describe()
    assert found.last_error is None
    assert found.earliest_retained > times[5]
    assert len(data_files(tmp_path)) == 1 + found.backlog["log_files"]
    assert sum(entry.action != "clean" for entry in table.timeline()) <= 5
    assert read(table, columns=["ts", "_hoodie_commit_time"]) == [(11, times[-1])]


def test_neither_a_read_nor_the_library_starts_it(tmp_path, runtime):
    writer = create(tmp_path)
    rewrite(writer, 7)
    reader = Table.open(tmp_path / "t", runtime=runtime)
    read(reader)
    assert (logs(writer), logs(reader)) == (6, 6)


@pytest.mark.parametrize(
    ("properties", "left"),
    [
        ({}, 0),
        ({DELTAS: "9"}, 4),
        ({"hoodie.datasource.compaction.async.enable": "false"}, 4),
    ],
)
def test_the_table_says_when_to_compact(tmp_path, runtime, properties, left):
    rewrite(create(tmp_path, properties=properties), 4)
    table = Table.open(tmp_path / "t", runtime=runtime)
    rewrite(table, 1, start=4)
    assert logs(table) == left


def test_inline_compaction_is_done_when_the_write_returns(tmp_path, runtime):
    properties = {"hoodie.compact.inline": "true", DELTAS: "3"}
    table = create(tmp_path, properties=properties, runtime=runtime)
    rewrite(table, 2)
    assert read(table, query="read_optimized") == [(1, 1, "v")]


@pytest.mark.parametrize(("properties", "left"), [({}, 5), ({DELTAS: "5"}, 0)])
def test_cheap_logs_stay_unless_the_table_counts(tmp_path, runtime, monkeypatch, properties, left):
    monkeypatch.setattr(compact, "_TOLERABLE_SHARE", 1e6)
    rewrite(create(tmp_path, properties=properties), 5)
    table = Table.open(tmp_path / "t", runtime=runtime)
    rewrite(table, 1, start=5)
    assert logs(table) == left


def test_new_rows_start_no_more_groups_while_the_others_are_compacted(tmp_path):
    table = create(tmp_path, properties={"hoodie.parquet.max.file.size": "1"})
    table.append(rows(*((id, 0, "v") for id in range(5))))
    table.alter(properties={"hoodie.parquet.max.file.size": None, DELTAS: "1"})
    table.upsert(rows(*((id, 1, "v") for id in range(5))))

    def insert(_plan):
        Table.open(tmp_path / "t").upsert(rows(*((id, 2, "v") for id in range(6))))

    merged = compact._plan_and_execute(table._context, compact._due_slices, insert)
    assert (merged.num_file_groups, len(table.file_slices())) == (4, 5)
    assert read(table) == [(id, 2, "v") for id in range(6)]


@pytest.mark.parametrize(("num_new", "num_groups"), [(1, 2), (500, 1)])
def test_only_many_new_rows_join_a_small_group_that_has_logs(tmp_path, num_new, num_groups):
    table = create(tmp_path, properties={"hoodie.parquet.small.file.limit": "40000"})
    table.append(rows((0, 0, "v")))
    table.upsert(rows(*((id, 1, "v") for id in range(1 + num_new))))
    assert len(table.file_slices()) == num_groups
    assert sorted(read(table)) == [(id, 1, "v") for id in range(1 + num_new)]


def test_a_crowd_of_small_files_is_clustered(tmp_path, runtime):
    writer = create(tmp_path, properties={"hoodie.parquet.max.file.size": "1"})
    writer.append(rows(*((id, 0, "v") for id in range(MAX_SMALL_GROUPS))))
    writer.alter(properties={"hoodie.parquet.max.file.size": None})
    table = Table.open(tmp_path / "t", runtime=runtime)
    table.append(rows((-1, 0, "v")))
    table.await_compaction()
    assert (len(table.file_slices()), len(read(table))) == (1, MAX_SMALL_GROUPS + 1)


def test_groups_of_like_size_are_joined_once_updates_hit_them_all(tmp_path, runtime):
    writer = create(tmp_path, properties={"hoodie.parquet.small.file.limit": "0"})
    for id in range(6):
        writer.append(rows((id, 0, "v")))
    writer.alter(properties={"hoodie.parquet.small.file.limit": "3000"})
    table = Table.open(tmp_path / "t", runtime=runtime)
    table.upsert(rows((0, 1, "v")))
    table.await_compaction()
    assert len(table.file_slices()) == 6

    updated = table.upsert(rows(*((id, 2, "new") for id in range(6))))
    table.await_compaction()
    assert len(table.file_slices()) == 1
    assert read(table, columns=["id", "v", "_hoodie_commit_time"]) == [
        (id, "new", updated.requested_time) for id in range(6)
    ]


def test_writes_go_on_beside_a_compaction_that_is_not_waited_for(tmp_path, monkeypatch):
    may_finish, write = threading.Event(), compactor.write_file_groups
    monkeypatch.setattr(
        compactor,
        "write_file_groups",
        lambda *given, **how: may_finish.wait() and write(*given, **how),
    )
    with Runtime() as runtime:
        table = create(tmp_path, runtime=runtime)
        assert table.compact(wait=False).requested_time is None
        rewrite(table, 3)
        try:
            planned = table.compact(wait=False)
            assert (planned.num_file_groups, planned.num_log_files) == (1, 2)
            table.upsert(rows((1, 9, "later")))
            assert table.describe().backlog["pending_instants"] == 1
        finally:
            may_finish.set()
        assert logs(table) == 1
        assert read(table) == [(1, 9, "later")]


def slices_with_logs(tmp_path, counts):
    """A table that is due for compaction, with a slice for each of these numbers of logs."""
    table = create(tmp_path, properties={"hoodie.parquet.small.file.limit": "0"})
    for id in range(len(counts)):
        table.append(rows((id, 0, "v")))
    for ts in range(1, 1 + max(counts)):
        table.upsert(rows(*((id, ts, "v") for id, count in enumerate(counts) if ts <= count)))


def test_a_backlog_is_compacted_in_steps_with_no_further_write(tmp_path, runtime, monkeypatch):
    slices_with_logs(tmp_path, [2, 5, 3])
    steps, execute = queue.Queue(), compact.execute_compaction
    monkeypatch.setattr(scheduling, "_COMPACTION_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(compact, "execute_compaction", lambda *a, **k: steps.put(execute(*a, **k)))
    table = Table.open(tmp_path / "t", runtime=runtime)
    table.append(rows((9, 0, "v")))
    assert [steps.get(timeout=60).num_log_files for _ in range(3)] == [5, 3, 2]
    assert logs(table) == 0


def test_a_slice_that_falls_due_between_steps_joins_the_backlog(tmp_path):
    slices_with_logs(tmp_path, [5, 3, 0])
    table, backlog = Table.open(tmp_path / "t"), compact.CompactionBacklog()

    def compact_one_slice():
        step = backlog.take_step(Snapshot(table._context.current()), max_bytes=1)
        compact.compact_step(table._context, step, coordinator.WriteQueue())

    compact_one_slice()
    for ts in range(1, 6):
        table.upsert(rows((2, ts, "v")))
    while backlog:
        compact_one_slice()
    assert logs(table) == 0


def test_a_compaction_is_planned_after_the_write_that_is_under_way(tmp_path, runtime, monkeypatch):
    slices_with_logs(tmp_path, [5])
    table, is_waiting = Table.open(tmp_path / "t", runtime=runtime), threading.Event()
    wait, commit, snapshots = coordinator.WriteQueue.wait, upsert.commit_plan, []

    def wait_and_tell(self, turn, **until):
        if until:
            is_waiting.set()
        wait(self, turn, **until)

    def commit_once_a_service_waits(target, *others):
        table.writers.scheduler.start()
        assert is_waiting.wait(60)
        snapshots.append(target.snapshot)
        return commit(target, *others)

    monkeypatch.setattr(coordinator.WriteQueue, "wait", wait_and_tell)
    monkeypatch.setattr(upsert, "commit_plan", commit_once_a_service_waits)
    table.upsert(rows((0, 9, "new")))
    assert (len(snapshots), logs(table), read(table)) == (1, 0, [(0, 9, "new")])


def test_a_service_does_not_wait_for_a_write_for_ever(monkeypatch):
    monkeypatch.setattr(coordinator, "_MAX_SERVICE_WAIT_SECONDS", 0)
    writes = coordinator.WriteQueue()
    with writes.between_writes(), writes.between_writes():
        assert len(writes._turns) == 2
    assert not writes._turns


def test_a_failure_is_shown_until_the_service_succeeds(tmp_path):
    rewrite(create(tmp_path), 2)
    (log,) = (tmp_path / "t").glob(".*.log.*")
    content = log.read_bytes()
    log.write_bytes(content[:-30])
    with Runtime() as runtime:
        table = Table.open(tmp_path / "t", runtime=runtime)
        table.compact(wait=False)
        with pytest.raises(CorruptError):
            table.await_compaction()
        assert log.name in table.describe().last_error
        log.write_bytes(content)
        table.compact(wait=False)
        assert logs(table) == 0
        assert table.describe().last_error is None


def test_one_server_maintains_and_another_takes_over(tmp_path):
    rewrite(create(tmp_path), 5)
    ahead = [timedelta()]
    lease = MaintenanceLease(LocalStorage(tmp_path / "t"), Runtime())
    with (
        Runtime(maintenance=True, clock=lambda: datetime.now(UTC) + ahead[0]) as runtime,
        lease.attempt() as is_held,
    ):
        table = Table.open(tmp_path / "t", runtime=runtime)
        rewrite(table, 1, start=5)
        assert (is_held, logs(table)) == (True, 5)
        ahead[0] = timedelta(seconds=2 * MAINTENANCE_LEASE_SECONDS)
        assert logs(table) == 0


def test_it_stops_when_told_and_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with Runtime(maintenance=True) as runtime:
        table = create(tmp_path, runtime=runtime)
        rewrite(table, 1)
        table.stop_maintenance()
        rewrite(table, 6, start=1)
        assert logs(table) == 6
    assert set(threading.enumerate()) <= before


def test_a_senseless_setting_is_refused_when_it_is_set(tmp_path):
    with pytest.raises(InvalidRequestError, match="whole number"):
        create(tmp_path).alter(properties={"hoodie.keep.min.commits": "few"})


def test_a_job_runs_when_it_is_first_due_and_outlives_a_failing_one():
    scheduler, ran = Scheduler(), threading.Event()
    scheduler.schedule(lambda: 1 / 0)
    scheduler.schedule(ran.set, 3600)
    scheduler.schedule(ran.set)
    scheduler.schedule(ran.set, 3600)
    assert ran.wait(60)
    scheduler.close()
