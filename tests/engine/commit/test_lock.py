import json

import pyarrow as pa
import pytest

from hudi_flight_engine.commit.lock import LEASE_SECONDS, LOCK_FILE, SPARK_LOCK_FILE, LeaseLostError
from hudi_flight_engine.errors import (
    ConflictError,
    CorruptError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from hudi_flight_engine.timeline.times import epoch_ms
from tests.engine.commit.servers import at_commit_point, at_completed_instant, create, once, pending
from tests.simulation.store import Crash, Fault
from tests.support.tables import read, rewrite, rows

ROW = (1, 1, "a")


def spark_locks(world, seconds, *, expired=False):
    until = epoch_ms(world.scheduler.now()) + 1000 * seconds
    body = {"expired": expired, "validUntil": until, "owner": "spark"}
    world.store.put(LOCK_FILE, json.dumps(body).encode())


def keeps_spark_out(world):
    body = json.loads(world.store.files[LOCK_FILE].data)
    return not body["expired"] and body["validUntil"] > epoch_ms(world.scheduler.now())


def virtual_seconds_to_write(world, table):
    start = world.scheduler.elapsed
    table.upsert(rows((2, 1, "b")))
    return world.scheduler.elapsed - start


@pytest.mark.parametrize(("seconds", "expired"), [(300, True), (-1, False)])
def test_a_lock_that_spark_released_or_let_lapse_is_free(world, seconds, expired):
    table = create(world)
    spark_locks(world, seconds, expired=expired)
    assert virtual_seconds_to_write(world, table) < 1


def test_sparks_lease_is_waited_out_though_it_is_longer_than_ours(world):
    table = create(world)
    spark_locks(world, 90)
    assert 90.4 < virtual_seconds_to_write(world, table) < 92


def test_a_timeout_ends_in_a_conflict_and_leaves_the_lock_alone(world):
    table = create(world)
    spark_locks(world, 300)
    before = dict(world.store.files)
    with pytest.raises(ConflictError, match="too long"):
        table.upsert(rows(ROW))
    assert world.store.files == before


def test_spark_is_kept_out_only_while_we_hold_the_lock(world):
    with create(world)._context.lock.held():
        assert keeps_spark_out(world)
    assert not keeps_spark_out(world)


def test_sparks_lock_on_a_disk_is_honoured(world):
    world.is_local = True
    table = create(world)
    world.store.put(SPARK_LOCK_FILE, b"")
    with pytest.raises(ConflictError, match=SPARK_LOCK_FILE):
        table.upsert(rows(ROW))
    del world.store.files[SPARK_LOCK_FILE]
    assert table.upsert(rows(ROW)).num_inserts == 1
    assert SPARK_LOCK_FILE not in world.store.files


@pytest.mark.parametrize("skew", [0, 290])
def test_another_server_writes_soon_after_a_holders_death(world, skew):
    table = create(world)
    doomed = world.server(faults=once(Fault.CRASH, at_commit_point()), skew=skew)
    with pytest.raises(Crash):
        doomed.upsert(rows(ROW))
    assert LEASE_SECONDS - 1 < virtual_seconds_to_write(world, table) < 30
    assert read(table) == [(2, 1, "b")]


def test_a_holder_that_renews_keeps_the_lock_past_a_lease(world):
    holder, order = create(world), []

    def hold():
        with holder._context.lock.held(verify_on_exit=True):
            for _ in range(LEASE_SECONDS):
                world.scheduler.sleep(3)
                holder.describe()
            order.append("released")

    def write():
        world.scheduler.sleep(1)
        world.server().upsert(rows(ROW))
        order.append("written")

    world.scheduler.run(hold, write)
    assert order == ["released", "written"]


def test_a_holder_that_keeps_coming_back_gives_a_waiter_a_turn(world):
    busy, waits = create(world), []

    def hold_back_to_back():
        while not waits and world.scheduler.elapsed < 60:
            with busy._context.lock.held():
                world.scheduler.sleep(0.037)

    def write():
        world.scheduler.sleep(1)
        waits.append(virtual_seconds_to_write(world, world.server()))

    world.scheduler.run(hold_back_to_back, write)
    assert waits[0] < 4


def test_the_next_holder_applies_a_logged_intent(world):
    table = create(world)
    with pytest.raises(Crash):
        world.server(faults=once(Fault.CRASH, at_completed_instant)).upsert(rows(ROW))
    assert read(table) == []
    world.scheduler.sleep(2 * LEASE_SECONDS)
    assert keeps_spark_out(world)
    table.upsert(rows((2, 1, "b")))
    assert read(table) == [ROW, (2, 1, "b")]


def test_an_intent_is_void_once_spark_has_begun_to_roll_it_back(world):
    table = create(world)
    with pytest.raises(Crash):
        world.server(faults=once(Fault.CRASH, at_completed_instant)).upsert(rows(ROW))
    world.store.put(f".hoodie/timeline/{int(pending(table)[0]) + 5}.rollback.requested", b"")
    with table._context.lock.held():
        assert read(table) == []


@pytest.mark.parametrize("step", ["removed", "put back"])
def test_an_intent_outlasts_what_a_stalled_archiver_does_late(world, step):
    table = create(world, properties={"hoodie.keep.min.commits": "2"})
    rewrite(table, 4)
    before = dict(world.store.files)
    assert table.archive().num_instants > 0
    oldest = min(path for path in before if path.endswith("commit"))
    if step == "removed":
        world.store.files[oldest] = before[oldest]
    with pytest.raises(Crash):
        world.server(faults=once(Fault.CRASH, at_completed_instant)).upsert(rows((1, 9, "logged")))
    if not world.store.files.pop(oldest, None):
        world.store.files[oldest] = before[oldest]
    with table._context.lock.held():
        assert read(table) == [(1, 9, "logged")]


def test_a_void_intent_leaves_nothing_in_the_metadata_table(world):
    def overtaken(verb, path):
        if (fault := fail(verb, path)) is not None:
            void.extend(pending(table))
            later = int(void[0]) + 5
            world.store.put(f".hoodie/timeline/{later}_{later}.savepoint", b"")
        return fault

    table = create(world, properties={"hoodie.metadata.enable": "true"})
    fail, void = once(Fault.FAILURE, at_completed_instant), []
    with pytest.raises(StorageError):
        world.server(faults=overtaken).upsert(rows(ROW))
    assert [path for path in world.store.files if void[0] in path] == []


def test_metadata_files_that_were_read_from_a_lost_intent_are_forgotten(world):
    """Another server may write other contents under the same names."""
    context = create(world, properties={"hoodie.metadata.enable": "true"})._context
    with context.lock.held():
        state = context.current()
        world.store.put(LOCK_FILE, b"")
        with pytest.raises(LeaseLostError), context.buffering() as buffer:  # noqa: PT012
            assert context.metadata.open(state.config)
            buffer.touch(".hoodie/metadata/files/new")
            context.commit_buffered(state)
    assert context.metadata._last_view is None


@pytest.mark.parametrize("fault", [Fault.FAILURE, Fault.LOST_REPLY, Fault.DUPLICATE, Fault.PAUSE])
@pytest.mark.parametrize("place", [at_commit_point, lambda: at_completed_instant])
def test_one_fault_at_the_commit_is_not_the_callers_concern(world, fault, place):
    create(world)
    table = world.server(faults=once(fault, place()))
    assert table.append(rows(ROW)).num_inserts == 1
    assert (read(table), pending(table)) == ([ROW], [])


def test_a_commit_that_the_metadata_table_refuses_blocks_nobody(world, monkeypatch):
    def refuse(*_):
        raise UnsupportedError("this commit")

    table = create(world, properties={"hoodie.metadata.enable": "true"})
    with monkeypatch.context() as patches:
        patches.setattr("hudi_flight_engine.metadata.metadata_table.write_delta_commit", refuse)
        with pytest.raises(UnsupportedError):
            table.upsert(rows(ROW))
    table.upsert(rows((2, 1, "b")))
    assert (read(table), pending(table)) == ([(2, 1, "b")], [])


def test_times_stay_in_order_under_skew_without_waiting_for_the_clock(world):
    create(world)
    ahead = world.server(skew=0.9).upsert(rows(ROW))
    assert virtual_seconds_to_write(world, world.server()) < 0.1
    assert world.server().timeline()[-1].requested_time > ahead.completion_time


@pytest.mark.parametrize("body", [b"[]", b"{", b'{"owner": "x"}'])
def test_a_damaged_lock_file_is_reported(world, body):
    table = create(world)
    world.store.put(LOCK_FILE, body)
    with pytest.raises(CorruptError, match=f"{LOCK_FILE} is damaged"):
        table.upsert(rows(ROW))


def test_what_a_later_holder_changed_is_not_reported_as_damage(world):
    table = create(world, properties={"hoodie.metadata.enable": "true"})
    table.index(["column_stats"])
    table.upsert(rows(ROW))

    def at_statistics(verb, path):
        return verb == "read" and "/column_stats/" in path

    def build_anew():
        world.scheduler.sleep(30)
        world.server().index(["column_stats"])

    victim = world.server(faults=once(Fault.PAUSE, at_statistics))
    world.scheduler.run(lambda: victim.alter(add={"n": pa.int64()}), build_anew)
    assert read(table) == [(*ROW, None)]


def test_an_exclusive_transaction_leaves_no_lock_file_of_a_dropped_table(world, monkeypatch):
    table, store = create(world), world.store
    put_if = store.put_if

    def put_as_minio_does(path, data, tag):
        return put_if(path, data, tag if path in store.files else None)

    monkeypatch.setattr(store, "put_if", put_as_minio_does)
    store.files.clear()
    with pytest.raises(NotFoundError):
        table.transaction(exclusive=True)
    assert LOCK_FILE not in store.files
