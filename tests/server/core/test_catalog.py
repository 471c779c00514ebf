"""Table names, mounts, and dropping tables, also beside another server."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from hudi_flight_engine.storage.local import LocalCasFile
from hudi_flight_engine.timeline.state import StateLoader
from tests.support.drops import DropsAcrossServers, before_first
from tests.support.server import refused, serving, trips
from tests.support.stores import StoreLocation

ROW = (1, "sf", 1, 10.0)


@pytest.fixture
def warehouse(tmp_path):
    return tmp_path / "warehouse"


@pytest.fixture
def wire(warehouse):
    with serving(warehouse) as connected:
        yield connected


@pytest.fixture
def outside(tmp_path):
    """A table's folder that is not in the warehouse."""
    with serving(tmp_path / "elsewhere") as other:
        other.create_trips("trips", ROW)
    return tmp_path / "elsewhere" / "trips"


def names(wire):
    return [info.descriptor.path[0].decode() for info in wire.client.list_flights()]


def test_tables_come_and_go_with_their_folders(wire, warehouse, outside):
    assert names(wire) == []
    shutil.copytree(outside, warehouse / "sales" / "trips")
    assert names(wire) == ["sales.trips"]
    assert wire.rows("sales.trips") == [ROW]
    shutil.rmtree(warehouse / "sales")
    with refused("not_found"):
        wire.rows("sales.trips")


def test_a_broken_table_does_not_hide_the_others(wire, warehouse):
    wire.create_trips("good")
    (warehouse / "bad" / ".hoodie").mkdir(parents=True)
    (warehouse / "bad" / ".hoodie" / "hoodie.properties").write_text("hoodie.table.version=2")
    assert names(wire) == ["bad", "good"]


@pytest.mark.parametrize(
    "name", ["../elsewhere/trips", "..", ".trash", "a/b", "a\\b", "a..b", "a\0", "a\n", "x" * 300]
)
def test_a_name_is_never_a_path(wire, warehouse, outside, name):
    for call in (wire.rows, wire.create_trips, lambda table: wire.act("drop_table", table=table)):
        with refused("invalid_request", "not a table name"):
            call(name)
    assert list(warehouse.iterdir()) == []


def test_a_link_does_not_lead_out_of_the_warehouse(wire, warehouse, outside):
    (warehouse / "link").symlink_to(outside.parent)
    assert names(wire) == []
    with refused("invalid_request", "--table"):
        wire.rows("link.trips")


def test_a_table_owns_its_folder(wire, warehouse):
    wire.create_trips("sales.trips")
    (warehouse / "notes").write_text("not a table")
    with refused("invalid_request", 'inside the table "sales.trips"'):
        wire.create_trips("sales.trips.old")
    for name in ("sales", "notes", "notes.trips"):
        with refused("invalid_request", "other tables or files"):
            wire.create_trips(name)


def test_drop_keeps_the_files_in_the_trash(wire, warehouse):
    wire.create_trips("sales.trips", ROW)
    wire.act("drop_table", table="sales.trips")
    assert names(wire) == []
    (trashed,) = (warehouse / ".trash").iterdir()
    trashed.rename(warehouse / "sales")
    assert wire.rows("sales") == [ROW]


def test_purge_deletes_the_files(wire, warehouse):
    wire.create_trips("trips", ROW)
    wire.act("drop_table", table="trips", purge=True)
    assert [path for path in warehouse.rglob("*") if path.is_file()] == []
    wire.create_trips("trips")
    assert wire.rows("trips") == []


def test_a_mounted_table_is_only_ever_unmounted(warehouse, outside):
    with serving(warehouse, tables={"ext.trips": outside.as_uri()}) as wire:
        assert names(wire) == ["ext.trips"]
        wire.put(trips((2, "sf", 1, 1.0)), table="ext.trips", operation="upsert")
        with refused("already_exists"):
            wire.create_trips("ext.trips")
        with refused("invalid_request", "mounted"):
            wire.act("drop_table", table="ext.trips", purge=True)
        wire.act("drop_table", table="ext.trips")
        assert names(wire) == []
    with serving(outside.parent) as wire:
        assert len(wire.rows("trips")) == 2


def test_writers_may_race_to_create_a_table(wire):
    def write(id):
        wire.put(trips((id, "sf", 1, 1.0)), table="t", operation="upsert", create={"key": ["id"]})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    assert [row[0] for row in wire.rows("t")] == list(range(6))


def test_writes_that_race_a_drop_leave_nothing_behind(wire, warehouse):
    wire.create_trips("trips")
    with ThreadPoolExecutor(4) as pool:
        writes = [
            pool.submit(wire.put, trips((id, f"c{id}", 1, 1.0)), table="trips", operation="upsert")
            for id in range(12)
        ]
        writes[0].result()
        wire.act("drop_table", table="trips", purge=True)
    assert all(isinstance(write.exception(), pa.ArrowKeyError | None) for write in writes)
    assert not (warehouse / "trips").exists()


class TestDrops(DropsAcrossServers):
    @pytest.fixture
    def other(self, warehouse):
        with serving(warehouse) as connected:
            yield connected

    @pytest.fixture
    def location(self, warehouse):
        return StoreLocation(str(warehouse), {})

    def test_a_purge_makes_room_on_a_full_disk(self, wire, warehouse, monkeypatch):
        def refuse(*_):
            raise OSError(errno.ENOSPC, "full")

        wire.create_trips("t", ROW)
        monkeypatch.setattr(LocalCasFile, "swap", refuse)
        wire.act("drop_table", table="t", purge=True)
        assert not (warehouse / "t").exists()

    @pytest.mark.parametrize("action", ["describe", "timeline", "verify", "compact", "clean"])
    def test_an_action_that_is_overtaken_gets_not_found(self, wire, other, monkeypatch, action):
        wire.create_trips("t", ROW)
        before_first(
            monkeypatch, StateLoader, "_read_commits", lambda: wire.act("drop_table", table="t")
        )
        with refused("not_found"):
            other.act(action, table="t")
