from dataclasses import replace

import pyarrow as pa
import pytest

from hudi_flight_engine.errors import (
    AlreadyExistsError,
    CorruptError,
    InvalidRequestError,
    NotFoundError,
    SchemaMismatchError,
)
from tests.engine.commit.servers import HOUR, at_commit_point, at_completed_instant, create, once
from tests.simulation.store import Crash, Fault
from tests.support.tables import counts, read, rows

ROW = (1, 1, "a")
STAGED = ".hoodie/.flight/staged"


@pytest.fixture
def table(world):
    table = create(world)
    table.begin("t")
    return table


@pytest.fixture
def part(table):
    return table.stage("t", "upsert", rows(ROW))


def test_parts_from_any_server_land_as_one_commit_in_the_order_given(world, table, part):
    earlier = world.server().stage("t", "upsert", rows((1, 1, "loses"), (2, 1, "b")))
    table.stage("t", "upsert", rows((3, 1, "left out")))
    assert read(table) == []
    assert counts(world.server().commit("t", [earlier, part])) == (2, 0, 0)
    assert (read(table), len(table.timeline())) == ([ROW, (2, 1, "b")], 2)
    assert world.store.under(STAGED) == []


@pytest.mark.parametrize("count", [0, 1])
def test_a_committed_transaction_can_only_be_repeated(world, table, part, count):
    first = table.commit("t", [part][:count])
    assert world.server().commit("t", [part][:count]) == replace(first, duplicate=True)
    for call in (table.abort, table.begin):
        with pytest.raises(AlreadyExistsError):
            call("t")
    assert len(read(table)) == count


def test_beginning_again_keeps_the_parts(table, part):
    table.begin("t")
    assert table.commit("t", [part]).num_inserts == 1


def test_abort_ends_it_and_may_be_repeated(world, table, part):
    table.abort("t")
    world.server().abort("t")
    with pytest.raises(NotFoundError):
        table.commit("t", [part])
    with pytest.raises(NotFoundError):
        table.stage("t", "upsert", rows(ROW))
    assert (read(table), world.store.under(STAGED)) == ([], [])


def test_an_abort_that_overtakes_a_commit_wins(world, table, part):
    slow = world.server(faults=once(Fault.PAUSE, at_commit_point()))

    def abort():
        world.scheduler.sleep(1)
        table.abort("t")

    with pytest.raises(NotFoundError):
        world.scheduler.run(lambda: slow.commit("t", [part]), abort)
    assert read(table) == []


def test_a_logged_commit_outlives_its_transaction(world, table, part):
    with pytest.raises(Crash):
        world.server(faults=once(Fault.CRASH, at_completed_instant)).commit("t", [part])
    del world.store.files[f"{STAGED}/t/deadline"]
    assert table.commit("t", [part]).duplicate
    assert read(table) == [ROW]


def test_it_expires_and_a_later_write_removes_its_parts(world, table, part):
    world.scheduler.sleep(25 * HOUR)
    with pytest.raises(NotFoundError, match="expired"):
        table.commit("t", [part])
    table.upsert(rows((2, 1, "b")))
    assert world.store.under(STAGED) == []


@pytest.mark.parametrize(
    ("other", "error"), [("missing", NotFoundError), ("../x", InvalidRequestError)]
)
def test_a_wrong_part_fails_the_commit_and_leaves_it_open(table, part, other, error):
    with pytest.raises(error):
        table.commit("t", [part, other])
    assert read(table) == []
    assert table.commit("t", [part]).num_inserts == 1


def test_a_part_cannot_be_named_twice(table, part):
    with pytest.raises(InvalidRequestError, match="twice"):
        table.commit("t", [part, part])


def test_a_part_cut_short_is_reported(world, table, part):
    path = f"{STAGED}/t/{part}.arrow"
    world.store.put(path, world.store.files[path].data[:-20])
    with pytest.raises(CorruptError, match=part):
        table.commit("t", [part])


@pytest.mark.parametrize(("operation", "options"), [("append", {}), ("upsert", {"partial": True})])
def test_parts_need_one_operation_and_one_set_of_options(table, part, operation, options):
    other = table.stage("t", operation, rows((2, 1, "b")), **options)
    with pytest.raises(InvalidRequestError, match="one operation"):
        table.commit("t", [part, other])


def test_parts_may_differ_in_columns_and_in_narrower_types(table, part):
    other = table.stage("t", "upsert", pa.table({"ts": pa.array([1], pa.int8()), "id": [2]}))
    table.commit("t", [part, other])
    assert read(table) == [ROW, (2, 1, None)]


def test_rows_that_do_not_fit_are_refused_when_staged(table):
    with pytest.raises(SchemaMismatchError):
        table.stage("t", "upsert", pa.table({"id": [1], "ts": [1], "unknown": [1]}))
