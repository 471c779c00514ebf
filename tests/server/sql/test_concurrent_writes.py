"""Writes that meet a running statement. Each test decides when an evaluation ends."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyarrow import flight

from hudi_flight_engine.write.coordinator import WriteCoordinator, WriteQueue
from hudi_flight_server.server import Server
from hudi_flight_server.sql.dml.merge import MergeStatement
from tests.support.server import command, trips
from tests.support.sql import connected

TIMEOUT = 60


class SlowMerge:
    """A MERGE that adds 1 to the fare of row 1 and inserts row 9. Each evaluation pauses."""

    def __init__(self, wire, name, pool, monkeypatch):
        self._wire, self._name = wire, name
        self._evaluated, self._resume = threading.Semaphore(0), threading.Semaphore(0)
        evaluate = MergeStatement.evaluate

        def slowly(*arguments):
            change = evaluate(*arguments)
            self._evaluated.release()
            assert self._resume.acquire(timeout=TIMEOUT)
            return change

        monkeypatch.setattr(MergeStatement, "evaluate", slowly)
        self._count = pool.submit(self._run)
        assert self._evaluated.acquire(timeout=TIMEOUT)

    def _run(self):
        with connected(self._wire.url) as sql:
            return sql.update(
                f"MERGE INTO {self._name} t USING (VALUES (1), (9)) s(id) ON t.id = s.id "
                "WHEN MATCHED THEN UPDATE SET fare = fare + 1 "
                "WHEN NOT MATCHED THEN INSERT VALUES (s.id, 'sf', 1, 0)"
            )

    def expect_another_evaluation(self):
        self._resume.release()
        assert self._evaluated.acquire(timeout=TIMEOUT)

    def reach_last_attempt(self):
        for fare in (20.0, 30.0):
            self._wire.put(trips((1, "sf", 5, fare)), table=self._name, operation="upsert")
            self.expect_another_evaluation()

    def finish(self):
        self._resume.release()
        return self._count.result(TIMEOUT)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def merge(wire, name, pool, monkeypatch):
    wire.create_trips(name, (1, "sf", 5, 10.0))
    return SlowMerge(wire, name, pool, monkeypatch)


@pytest.fixture
def watch(monkeypatch):
    """From the call on: a queue that gets an item as each write begins to wait, and as it ends."""

    def start():
        events, wait, write = queue.Queue(), WriteQueue.wait, WriteCoordinator.write

        def waiting(*arguments):
            events.put("waits")
            wait(*arguments)

        def writing(*arguments):
            try:
                return write(*arguments)
            finally:
                events.put("ended")

        monkeypatch.setattr(WriteQueue, "wait", waiting)
        monkeypatch.setattr(WriteCoordinator, "write", writing)
        return events

    return start


def test_an_upsert_does_not_wait_for_a_merge_and_is_not_lost(wire, name, merge):
    wire.put(trips((1, "sf", 5, 20.0), (9, "sf", 5, 90.0)), table=name, operation="upsert")
    merge.expect_another_evaluation()
    assert merge.finish() == 2
    assert wire.rows(name) == [(1, "sf", 5, 21.0), (9, "sf", 5, 91.0)]


def test_another_statement_does_not_wait_for_a_merge(wire, sql, name, merge):
    assert sql.update(f"UPDATE {name} SET fare = fare * 2") == 1
    merge.expect_another_evaluation()
    assert merge.finish() == 2
    assert wire.rows(name) == [(1, "sf", 5, 21.0), (9, "sf", 1, 0.0)]


def test_a_last_attempt_makes_writes_wait_and_so_commits(wire, name, merge, pool, watch):
    merge.reach_last_attempt()
    events = watch()
    upsert = pool.submit(wire.put, trips((9, "sf", 5, 90.0)), table=name, operation="upsert")
    assert events.get(timeout=TIMEOUT) == "waits"
    assert merge.finish() == 2
    assert upsert.result(TIMEOUT)["num_updates"] == 1
    assert wire.rows(name) == [(1, "sf", 5, 31.0), (9, "sf", 5, 90.0)]


def upload(wire, name, options):
    rows = trips((2, "sf", 5, 2.0))
    descriptor = command(table=name, operation="upsert", rows=1)
    writer, replies = wire.client.do_put(descriptor, rows.schema, options)
    writer.write_table(rows)
    writer.done_writing()
    replies.read()
    writer.close()


def delete_all(wire, name, options):
    body = f'{{"table": "{name}", "filter": "id > 0"}}'.encode()
    list(wire.client.do_action(flight.Action("delete", body), options))


@pytest.mark.parametrize("write", [upload, delete_all])
def test_a_waiting_write_gives_up_at_its_deadline(wire, name, merge, watch, write):
    merge.reach_last_attempt()
    events, timeout = watch(), 0.25
    while events.empty():  # on a busy machine, the deadline may pass before the write has arrived
        with pytest.raises(flight.FlightTimedOutError):
            write(wire, name, flight.FlightCallOptions(timeout=timeout))
        timeout *= 2
    assert [events.get(timeout=TIMEOUT) for _ in range(2)] == ["waits", "ended"]
    assert merge.finish() == 2
    assert wire.rows(name) == [(1, "sf", 5, 31.0), (9, "sf", 1, 0.0)]


def test_a_waiting_statement_can_be_cancelled(wire, name, merge, pool, watch):
    merge.reach_last_attempt()
    events = watch()
    with connected(wire.url) as sql, sql.connection.cursor() as cursor:
        insert = pool.submit(cursor.execute, f"INSERT INTO {name} VALUES (2, 'sf', 5, 2)")
        assert events.get(timeout=TIMEOUT) == "waits"
        cursor.adbc_cancel()
        assert insert.exception(TIMEOUT)
        assert events.get(timeout=TIMEOUT) == "ended"
    assert merge.finish() == 2
    assert wire.rows(name) == [(1, "sf", 5, 31.0), (9, "sf", 1, 0.0)]


def test_statements_that_read_no_table_do_not_queue_behind_long_ones(tmp_path):
    with Server(tmp_path, sql_timeout=TIMEOUT) as server, connected(server.url) as sql:
        sql.update("CREATE TABLE small (id bigint PRIMARY KEY)")
        memory = server.manager.runtime.memory
        with memory.admit_statement(memory.limit, lambda: None):  # as long statements would
            assert sql.update("INSERT INTO small VALUES (1), (2)") == 2
            sql.update("CALL clean('small', retain_commits => 1 + 1)")  # its argument is a query
