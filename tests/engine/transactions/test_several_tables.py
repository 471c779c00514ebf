"""A commit over several tables. The simulation puts faults into every request of one."""

import json
import shutil

import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.commit.decision import Decision
from hudi_flight_engine.commit.lock import LOCK_FILE
from hudi_flight_engine.errors import ConflictError, CorruptError
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.transactions.snapshots import SnapshotsDisagreeError, SnapshotSet
from tests.engine.transactions.warehouses import Warehouse
from tests.support.tables import read, rows

NEW = [(1, 1, "new")]


class Death(BaseException):
    pass


@pytest.fixture
def warehouse(tmp_path):
    with Runtime(workers=2) as runtime:
        warehouse = Warehouse(tmp_path / "warehouse", runtime)
        warehouse.create("a")
        warehouse.create("sales/b", table_version=6, type="cow")
        warehouse.create("c")
        yield warehouse


def write_together(warehouse, *names, key=1):
    transaction = warehouse.begin()
    for name in names:
        transaction[name].upsert(rows((key, 1, "new")))
    return transaction


def die_at_the_decision(transaction, monkeypatch, *, after):
    def commit_and_die(decision, tables, commit=Decision.commit):
        if after:
            commit(decision, tables)
        raise Death

    with monkeypatch.context() as patches, pytest.raises(Death):  # noqa: PT012
        patches.setattr(Decision, "commit", commit_and_die)
        transaction.commit()


def test_the_tables_commit_at_one_time(warehouse):
    write_together(warehouse, "a", "sales/b").commit()
    a, b = warehouse.find("a"), warehouse.find("sales/b")
    assert read(a) == read(b) == NEW
    assert a.timeline()[-1].requested_time == b.timeline()[-1].requested_time
    assert warehouse.leftovers() == []


@pytest.mark.parametrize("is_decided", [False, True])
def test_each_table_follows_the_decision_wherever_the_warehouse_goes(
    warehouse, tmp_path, monkeypatch, is_decided
):
    die_at_the_decision(write_together(warehouse, "a", "sales/b"), monkeypatch, after=is_decided)
    moved = warehouse.folder.rename(tmp_path / "moved")
    for name in ("a", "sales/b"):
        table = Table.open(moved / name)
        table.upsert(rows((2, 1, "later")))
        assert read(table) == [*NEW * is_decided, (2, 1, "later")]


def test_a_prepared_table_is_not_written_without_its_warehouse(warehouse, tmp_path, monkeypatch):
    die_at_the_decision(write_together(warehouse, "a", "c"), monkeypatch, after=True)
    copy = shutil.copytree(warehouse.folder / "a", tmp_path / "copy")
    with pytest.raises(CorruptError, match="its warehouse is not above"):
        Table.open(copy).upsert(rows((2, 1, "later")))
    # Release 0.1.0 takes this field for an intent, fails to decode it, and so does not write.
    fields = json.loads(LocalStorage(copy).load(LOCK_FILE).data)
    assert fields["hudiFlight"]["decision"].startswith("@../")
    assert not fields["expired"]


def test_a_query_finishes_a_commit_that_it_finds_in_only_one_table(warehouse, monkeypatch):
    die_at_the_decision(write_together(warehouse, "a", "c"), monkeypatch, after=True)
    warehouse.find("a").upsert(rows((2, 1, "later")))

    def query():
        snapshots = SnapshotSet(warehouse.find, {})
        scans = {name: warehouse.find(name).scan(filter="id = 1") for name in "ca"}
        for name, scan in scans.items():
            snapshots.add(name, scan)
        return [scan.to_arrow().num_rows for scan in scans.values()]

    with pytest.raises(SnapshotsDisagreeError):
        query()
    assert query() == [1, 1]


def test_a_transaction_reads_a_later_table_as_it_was_before_such_a_commit(warehouse):
    reader = warehouse.begin()
    assert read(reader["a"]) == []
    warehouse.find("sales/b").upsert(rows((0, 1, "alone")))
    write_together(warehouse, "a", "sales/b").commit()
    write_together(warehouse, "a", "sales/b", key=2).commit()
    assert read(reader["sales/b"]) == [(0, 1, "alone")]


def test_a_transaction_is_refused_a_table_of_which_no_state_agrees(warehouse):
    reader = warehouse.begin()
    read(reader["a"])
    write_together(warehouse, "a", "sales/b").commit()
    write_together(warehouse, "sales/b", "c", key=2).commit()
    read(reader["c"])
    with pytest.raises(ConflictError, match="no state of"):
        read(reader["sales/b"])


def test_a_name_that_has_passed_to_an_older_table_holds_nothing_back(warehouse):
    write_together(warehouse, "a", "sales/b").commit()
    (warehouse.folder / "a").rename(warehouse.folder / "gone")
    (warehouse.folder / "c").rename(warehouse.folder / "a")
    reader = Warehouse(warehouse.folder, warehouse.runtime).begin()
    assert (read(reader["a"]), read(reader["sales/b"])) == ([], NEW)
