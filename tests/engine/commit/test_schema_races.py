"""In each race, the first call is held up while the second runs from start to end."""

import pyarrow as pa
import pytest

from hudi_flight_engine.config.table_config import PROPERTIES_FILE
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from tests.engine.commit.servers import create, once
from tests.simulation.store import Fault
from tests.support.tables import read, records, rows


@pytest.fixture(params=[6, 9])
def table(world, request):
    table = create(world, version=request.param)
    for ts in (1, 2):
        table.upsert(rows((1, ts, "7")))
    return table


def race(world, first, second, held_up_at="swap"):
    def overtake():
        world.scheduler.sleep(1)
        second(world.server())

    slow = world.server(faults=once(Fault.PAUSE, lambda verb, _: verb == held_up_at))
    world.scheduler.run(lambda: first(slow), overtake)


def widen(key, **columns):
    data = pa.table({"id": [key], "ts": [1]} | {name: [value] for name, value in columns.items()})
    return lambda table: table.upsert(data, schema_strategy="merge")


def alter(**change):
    return lambda table: table.alter(**change)


@pytest.mark.parametrize("held_up_at", ["swap", "output"])
def test_two_writes_each_keep_the_column_that_they_add(world, table, held_up_at):
    race(world, widen(2, x=20), widen(3, y=30), held_up_at)
    assert read(table, columns=["id", "x", "y"]) == [(1, None, None), (2, 20, None), (3, None, 30)]


def test_two_writes_cannot_give_one_column_two_types(world, table):
    with pytest.raises(SchemaMismatchError):
        race(world, widen(2, x=True), widen(3, x=30), "output")
    assert read(table, columns=["id", "x"]) == [(1, None), (3, 30)]


def test_two_alterations_both_take_effect(world, table):
    race(world, alter(rename={"v": "w"}), alter(add={"x": pa.int64()}))
    assert records(table.scan()) == [{"id": 1, "ts": 2, "w": "7", "x": None}]


def test_a_column_is_renamed_only_once(world, table):
    with pytest.raises((InvalidRequestError, SchemaMismatchError)):
        race(world, alter(rename={"v": "w"}), alter(rename={"v": "u"}))
    assert records(table.scan()) == [{"id": 1, "ts": 2, "u": "7"}]


def test_a_write_does_not_bring_back_a_column_dropped_meanwhile(world, table):
    with pytest.raises(SchemaMismatchError):
        race(world, lambda slow: slow.upsert(rows((2, 1, "b"))), alter(drop=["v"]), "output")
    assert records(table.scan()) == [{"id": 1, "ts": 2}]


def test_a_compaction_does_not_undo_a_rename_made_meanwhile(world, table):
    table.alter(rename={"v": "w"})
    race(world, lambda slow: slow.compact(), alter(rename={"w": "u"}), "output")
    table.upsert(pa.table({"id": [2], "ts": [1], "u": ["8"]}))
    table.alter(rename={"u": "last"})
    assert read(world.server(), columns=["id", "last"]) == [(1, "7"), (2, "8")]


def test_spark_is_told_to_go_by_column_ids_once_they_are_needed(table):
    table.alter(add={"x": pa.int64()})
    assert "hoodie.schema.on.read.enable" not in table.describe().properties
    table.alter(rename={"v": "w"})
    assert table.describe().properties["hoodie.schema.on.read.enable"] == "true"


def test_a_change_of_properties_that_is_stored_late_undoes_no_other(world, table):
    def held_up(verb, path):
        return (verb, path) == ("swap", PROPERTIES_FILE)

    def overtake():
        world.scheduler.sleep(1)
        table.alter(properties={"hoodie.b": "2"})

    slow = world.server(faults=once(Fault.PAUSE, held_up))
    world.scheduler.run(lambda: slow.alter(properties={"hoodie.a": "1"}), overtake)
    assert table.describe().properties.keys() >= {"hoodie.a", "hoodie.b"}


def test_two_changes_of_properties_both_take_effect(world, table):
    race(world, alter(properties={"hoodie.a": "1"}), alter(properties={"hoodie.b": "2"}))
    assert table.describe().properties.keys() >= {"hoodie.a", "hoodie.b"}
