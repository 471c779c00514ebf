"""How few swaps of the lock a small commit makes on an object store, and that it stays fenced."""

import json

import pytest

from hudi_flight_engine.commit.inflight import OutcomeUnknownError
from hudi_flight_engine.commit.intent import CommitIntent
from hudi_flight_engine.commit.lock import LEASE_SECONDS, LOCK_FILE, load_lock
from hudi_flight_engine.errors import NotFoundError
from hudi_flight_engine.format.file_names import MARKER_FOLDER
from tests.engine.commit.servers import at_completed_instant, create, once, pending
from tests.simulation.store import Crash, Fault
from tests.support.tables import read, rows

ROW = (1, 1, "a")
LIKE_S3, LIKE_GCS = 0, 1


@pytest.fixture
def later(monkeypatch):
    """The releases that wait for their time. None runs unless the test calls it."""
    waiting = []

    class Release:
        def __init__(self, _seconds, work, _purpose):
            self.run = work
            waiting.append(self)

        def cancel(self):
            if self in waiting:
                waiting.remove(self)

    monkeypatch.setattr("hudi_flight_engine.commit.lock.run_later", Release)
    yield waiting
    monkeypatch.undo()


def warm_server(world, faults=lambda verb, path: None, **options):
    """A server that has written once, and so has checked its clock. Only then do faults begin."""
    is_warm = []
    table = world.server(faults=lambda *request: faults(*request) if is_warm else None, **options)
    table.upsert(rows((0, 1, "first")))
    is_warm.append(True)
    return table


def count_swaps(world, work):
    before = len(world.trace)
    work()
    return sum(f"swap {LOCK_FILE}" in line for line in world.trace[before:])


def at_intent_file(verb, path):
    return verb == "swap" and path.startswith(MARKER_FOLDER)


@pytest.mark.parametrize(("store", "swaps"), [(LIKE_S3, 2), (LIKE_GCS, 1)])
def test_servers_that_take_turns_need_not_wait_for_a_release(world, later, store, swaps):
    world.rewrite_seconds = store
    create(world)
    while later:
        later.pop().run()
    first = warm_server(world)
    while later:
        later.pop().run()
    second = warm_server(world)
    while later:
        later.pop().run()
    first.upsert(rows(ROW))
    assert count_swaps(world, lambda: first.upsert(rows(ROW))) == swaps
    start = world.scheduler.elapsed
    # Its first swap is on a tag that is out of date, and writes nothing.
    assert count_swaps(world, lambda: second.upsert(rows((1, 2, "b")))) == 1 + swaps
    assert world.scheduler.elapsed - start < 1
    assert read(first)[1:] == [(1, 2, "b")]


@pytest.mark.parametrize("store", [LIKE_S3, LIKE_GCS])
def test_the_release_lets_spark_in_and_nothing_is_left(world, later, store):
    world.rewrite_seconds = store
    table = create(world)
    table.upsert(rows(ROW))
    assert not json.loads(world.store.files[LOCK_FILE].data)["expired"]
    later.pop().run()
    assert json.loads(world.store.files[LOCK_FILE].data)["expired"]
    assert (later, world.store.under(MARKER_FOLDER)) == ([], [])


def test_a_write_that_fails_before_it_has_the_lock_leaves_the_release_due(world, later):
    world.rewrite_seconds = LIKE_GCS
    table = create(world)
    with pytest.raises(KeyError), table._context.lock.held(choose_time={}.__getitem__):
        pass
    later.pop().run()
    assert json.loads(world.store.files[LOCK_FILE].data)["expired"]


def test_the_next_holder_applies_an_intent_file(world):
    world.rewrite_seconds = LIKE_GCS
    table = create(world)
    with pytest.raises(Crash):
        warm_server(world, once(Fault.CRASH, at_completed_instant)).upsert(rows(ROW))
    assert read(table)[1:] == []
    table.upsert(rows((2, 1, "b")))
    assert read(table)[1:] == [ROW, (2, 1, "b")]


def test_a_holder_that_trusts_its_lease_is_fenced_off_by_the_empty_intent_file(world):
    def stall(verb, path):
        if at_intent_file(verb, path) and not overtaken:
            overtaken.append(True)
            ahead.update({"v": "v || 'x'"}, "id = 0")

    world.rewrite_seconds, overtaken = LIKE_GCS, []
    create(world)
    ahead, slow = world.server(skew=2 * LEASE_SECONDS), warm_server(world, stall)
    slow.update({"v": "v || 'y'"}, "id = 0")
    assert (read(slow), pending(slow)) == ([(0, 1, "firstxy")], [])


def test_a_server_that_knows_no_intent_files_cannot_take_the_lock_for_free_of_one(world):
    world.rewrite_seconds = LIKE_GCS
    create(world)
    with pytest.raises(Crash):
        warm_server(world, once(Fault.CRASH, at_intent_file)).upsert(rows(ROW))
    decision = json.loads(world.store.files[LOCK_FILE].data)["hudiFlight"]["decision"]
    assert decision
    with pytest.raises(ValueError, match=r"intent|padding|base64"):
        CommitIntent.parse(decision)


@pytest.mark.parametrize("is_lock_taken_first", [False, True])
def test_an_instant_that_came_without_its_heartbeat_is_rolled_back(world, is_lock_taken_first):
    table = create(world)
    doomed = warm_server(world, once(Fault.CRASH, lambda verb, _: verb == "touch"))
    with pytest.raises(Crash):
        doomed.upsert(rows(ROW))
    assert pending(table) == [load_lock(table._context.storage)[0].commit_time]
    if is_lock_taken_first:
        table.upsert(rows((2, 1, "b")))
    world.scheduler.sleep(130)
    table.upsert(rows((2, 1, "b")))
    assert (read(table)[1:], pending(table)) == ([(2, 1, "b")], [])


def test_the_heartbeat_comes_first_once_any_server_has_met_spark(world):
    """Spark rolls back an instant that it finds with no heartbeat, however young."""

    def note(verb, path):
        if verb == "touch" or path.endswith(".requested"):
            verbs.append(verb)

    table, verbs = create(world), []
    other = warm_server(world, note)
    spark = {"expired": True, "validUntil": 0, "owner": "spark"}
    world.store.put(LOCK_FILE, json.dumps(spark).encode())
    table.upsert(rows(ROW))
    other.upsert(rows((2, 1, "b")))
    assert verbs == ["touch", "create"]


@pytest.mark.parametrize("has_metadata_table", ["false", "true"])
def test_a_write_leaves_nothing_of_a_table_that_was_dropped_as_it_planned(
    world, monkeypatch, has_metadata_table
):
    """On MinIO, a swap of the lock succeeds though the file has gone."""

    def drop_before_lock(verb, path):
        if (verb, path) == ("swap", LOCK_FILE) and not dropped:
            dropped.append(True)
            store.files.clear()

    def put_as_minio_does(path, data, tag):
        return put_if(path, data, tag if path in store.files else None)

    store, put_if, dropped = world.store, world.store.put_if, []
    monkeypatch.setattr(store, "put_if", put_as_minio_does)
    create(world, properties={"hoodie.metadata.enable": has_metadata_table})
    with pytest.raises(NotFoundError):
        warm_server(world, drop_before_lock).upsert(rows(ROW))
    assert list(store.files) == []


def test_a_busy_server_leaves_spark_a_gap_every_minute(world):
    table, pauses = create(world), []
    while world.scheduler.elapsed < 130:
        start = world.scheduler.elapsed
        with table._context.lock.held():
            pauses.append(world.scheduler.elapsed - start)
            world.scheduler.sleep(0.3)
    assert sum(pause > 1 for pause in pauses) == 2


def test_a_holder_that_loses_the_lock_while_it_recovers_keeps_the_files_of_its_intent(world):
    storage = create(world)._context.storage
    table = world.server(faults=once(Fault.FAILURE, at_completed_instant))
    lock, recover = table._context.lock, table._context.lock._recover_intent

    def lose_the_lock_and_recover():
        if lock._record.has_intent:  # another server takes over, and has yet to apply it
            found = storage.load(LOCK_FILE)
            storage.swap(LOCK_FILE, found.data, found.tag)
            lock._renew()
        recover()

    lock._recover_intent = lose_the_lock_and_recover
    with pytest.raises(OutcomeUnknownError):
        table.upsert(rows(ROW))
    world.scheduler.sleep(2 * LEASE_SECONDS)
    other = world.server()
    other.upsert(rows((2, 1, "b")))
    assert read(other) == [ROW, (2, 1, "b")]
