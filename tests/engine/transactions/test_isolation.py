"""What a transaction sees, what others see of it, and how it ends."""

from datetime import timedelta

import pyarrow as pa
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    StorageError,
    TooLargeError,
    UnsupportedError,
)
from hudi_flight_engine.storage.base import AccessDeniedError
from hudi_flight_engine.storage.local import LocalStorage
from hudi_flight_engine.transactions import log
from tests.engine.transactions.warehouses import Client, Warehouse
from tests.support.clock import SimulatedClock
from tests.support.tables import (
    SCHEMA,
    SHORT_TIMELINE,
    all_versions,
    both_types,
    counts,
    forget_origin,
    read,
    rows,
)

OLD = [(1, 1, "old"), (2, 1, "old")]


@pytest.fixture
def warehouse(tmp_path):
    with Runtime(workers=2) as runtime:
        yield Warehouse(tmp_path, runtime)


@pytest.fixture
def table(warehouse):
    return warehouse.create("t", rows(*OLD))


@both_types
@all_versions
def test_own_writes_are_read_and_others_see_them_as_one_commit(warehouse, type, version):
    table = warehouse.create("t", rows(*OLD), type=type, table_version=version)
    before, transaction = len(table.timeline()), warehouse.begin()
    assert counts(transaction["t"].upsert(rows((1, 2, "new"), (3, 1, "new")))) == (1, 1, 0)
    assert counts(transaction["t"].delete_where("id = 2")) == (0, 0, 1)
    assert counts(transaction["t"].update({"v": "v || '!'"}, "id = 3")) == (0, 1, 0)
    changed = [(1, 2, "new"), (3, 1, "new!")]
    assert read(transaction["t"]) == changed
    assert transaction["t"].get([3, 2])["v"].to_pylist() == ["new!"]
    assert read(table) == read(warehouse.begin()["t"]) == OLD

    transaction.commit()
    assert read(table) == read(Table.open(warehouse.folder / "t")) == changed
    (commit,) = table.timeline()[before:]
    assert counts(commit) == (1, 1, 1)
    assert set(table.scan(meta_fields=True).to_arrow()[0].to_pylist()) == {commit.requested_time}


def test_a_rollback_undoes_all_and_leaves_nothing(warehouse, table):
    transaction = warehouse.begin()
    transaction["t"].overwrite_table(rows((9, 1, "new")))
    transaction.roll_back()
    transaction.roll_back()
    with pytest.raises(InvalidRequestError, match="was rolled back"):
        transaction.commit()
    assert read(table) == OLD
    assert warehouse.leftovers() == []


@pytest.mark.parametrize("end", [Client.commit, Client.roll_back])
def test_a_write_after_its_end_is_refused(warehouse, table, end):
    end(transaction := warehouse.begin())
    with pytest.raises(InvalidRequestError, match="has ended"):
        transaction["t"].upsert(rows((3, 1, "late")))


@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("has_written", [False, True])
def test_its_snapshot_outlasts_writes_and_services(warehouse, version, has_written):
    table = warehouse.create("t", rows(*OLD), table_version=version)
    transaction, own = warehouse.begin(), [(5, 1, "own")] * has_written
    assert read(transaction["t"]) == OLD
    if has_written:
        transaction["t"].upsert(rows(*own))
    table.upsert(rows((1, 2, "other"), (3, 1, "other")))
    table.compact()
    table.delete(rows((2, 9, None)))
    table.cluster(sort_by="v")
    assert read(transaction["t"]) == OLD + own
    transaction.commit()
    assert read(table) == [(1, 2, "other"), (3, 1, "other"), *own]
    assert warehouse.leftovers() == []


def test_another_server_goes_on_with_it(warehouse, table):
    transaction = warehouse.begin()
    transaction["t"].upsert(rows((3, 1, "first")))
    with Runtime(workers=2) as runtime:
        elsewhere = Client(Warehouse(warehouse.folder, runtime), transaction.id)
        elsewhere["t"].update({"v": "v || ' and second'"}, "id = 3")
        assert read(transaction["t"]) == [*OLD, (3, 1, "first and second")]
        elsewhere.commit()
    assert read(table) == [*OLD, (3, 1, "first and second")]


WRITES = {
    "update": lambda table: table.update({"v": "'changed'"}, "id = 1"),
    "delete": lambda table: table.delete_where("id = 1"),
    "overwrite": lambda table: table.overwrite_table(rows((7, 1, "all"))),
}


@pytest.mark.parametrize("theirs", WRITES)
@pytest.mark.parametrize("ours", WRITES)
def test_the_first_to_commit_a_row_wins(warehouse, table, ours, theirs):
    second = warehouse.create("u")
    transaction = warehouse.begin()
    WRITES[ours](transaction["t"])
    transaction["u"].upsert(rows((1, 1, "with it")))
    WRITES[theirs](table)
    expected = read(table)
    for _ in range(2):
        with pytest.raises(ConflictError, match='changed the row of "t" with the record key'):
            transaction.commit()
    with pytest.raises(ConflictError, match="roll the transaction back"):
        read(transaction["t"])
    transaction.roll_back()
    assert (read(table), read(second), warehouse.leftovers()) == (expected, [], [])


@pytest.mark.parametrize("origin", ["made here", "adopted"])
@pytest.mark.parametrize("archives_past_it", [False, True])
def test_later_logs_stay_out_of_a_version_6_snapshot(warehouse, origin, archives_past_it):
    warehouse.create("t", rows(*OLD), table_version=6, properties=SHORT_TIMELINE)
    if origin == "adopted":
        forget_origin(warehouse.folder)
    table = warehouse.find("t")
    table.upsert(rows((2, 1, "old")), writer_id="w", sequence=1)
    for _ in range(5):
        table.upsert(rows((2, 1, "old")))
    table.archive()
    transaction = Warehouse(warehouse.folder, warehouse.runtime).begin()
    assert read(transaction["t"]) == OLD
    for _ in range(5):
        table.upsert(rows((1, 9, "other")))
    if archives_past_it:
        table.archive()
        transaction = Client(Warehouse(warehouse.folder, warehouse.runtime), transaction.id)

    assert transaction["t"].upsert(rows((2, 5, "again")), writer_id="w", sequence=1).duplicate
    assert counts(transaction["t"].upsert(rows((2, 2, "own")))) == (0, 1, 0)
    assert read(transaction["t"]) == [OLD[0], (2, 2, "own")]
    assert counts(transaction["t"].upsert(rows((1, 2, "own")))) == (0, 1, 0)
    with pytest.raises(ConflictError, match='record key "1"'):
        transaction.commit()


@pytest.mark.parametrize("has_rival", [False, True])
def test_typing_a_column_loses_no_update(warehouse, has_rival):
    first = pa.table({"id": [1], "ts": [1], "v": pa.nulls(1)})
    table, transaction = warehouse.create("t", first, first.schema), warehouse.begin()
    typed = pa.table({"id": [1], "ts": [5], "v": [7]})
    read(transaction["t"])
    if has_rival:
        table.update({"ts": "2"})
        for use in (lambda: transaction["t"].upsert(typed), transaction.commit):
            with pytest.raises(ConflictError, match="got its type"):
                use()
    else:
        transaction["t"].upsert(typed)
        transaction.commit()
    assert read(table) == [(1, 2, None) if has_rival else (1, 5, 7)]


def test_two_cannot_insert_one_key_in_different_partitions(warehouse):
    table = warehouse.create("t", partition_by="v", global_keys=True)
    first, second = warehouse.begin(), warehouse.begin()
    first["t"].upsert(rows((1, 1, "a")))
    second["t"].upsert(rows((1, 1, "b")))
    first.commit()
    with pytest.raises(ConflictError):
        second.commit()
    assert read(table) == [(1, 1, "a")]


def test_changes_to_different_rows_all_commit(warehouse, table):
    transactions = [warehouse.begin() for _ in range(3)]
    for key, transaction in enumerate(transactions, 1):
        transaction["t"].upsert(rows((key, 2, "new")))
    for transaction in transactions:
        transaction.commit()
    assert read(table) == [(key, 2, "new") for key in (1, 2, 3)]


def test_a_request_id_counts_once_within_it_and_after_it(warehouse, table):
    def add(target):
        return target.update({"ts": "ts + 1"}, "id = 1", request_id="add")

    transaction = warehouse.begin()
    assert [add(transaction["t"]).duplicate for _ in range(2)] == [False, True]
    transaction.commit()
    transaction.commit()
    assert add(table).duplicate
    assert add(warehouse.begin()["t"]).duplicate
    assert read(table) == [(1, 2, "old"), (2, 1, "old")]


def test_a_sequence_moves_with_the_commit(warehouse, table):
    transaction, rival = warehouse.begin(), warehouse.begin()
    transaction["t"].upsert(rows((3, 1, "a")), writer_id="w", sequence=5)
    assert transaction["t"].upsert(rows((4, 1, "a")), writer_id="w", sequence=5).duplicate
    rival["t"].upsert(rows((9, 1, "b")), writer_id="w", sequence=5)
    assert table.describe().writers == {}
    transaction.commit()
    with pytest.raises(ConflictError, match='moved the sequence of "w"'):
        rival.commit()
    assert (table.describe().writers, read(table)) == ({"w": 5}, [*OLD, (3, 1, "a")])


def test_a_write_may_add_a_column(warehouse, table):
    wider, transaction = SCHEMA.append(pa.field("more", pa.int64())), warehouse.begin()
    transaction["t"].upsert(rows((1, 2, "new", 7), schema=wider), schema_strategy="merge")
    assert transaction["t"].describe().schema.names == wider.names
    assert table.describe().schema.names == SCHEMA.names
    transaction.commit()
    assert read(table) == [(1, 2, "new", 7), (2, 1, "old", None)]


def test_it_cannot_commit_once_another_has_altered_the_table(warehouse, table):
    transaction = warehouse.begin()
    transaction["t"].upsert(rows((3, 1, "new")))
    table.alter(rename={"v": "w"})
    assert read(transaction["t"]) == [*OLD, (3, 1, "new")]
    with pytest.raises(ConflictError, match="columns or properties"):
        transaction.commit()


def test_it_alters_only_a_table_that_it_has_not_changed(warehouse, table):
    transaction = warehouse.begin()
    read(transaction["t"])
    transaction["t"].alter(drop=["v"])
    transaction["t"].upsert(pa.table({"id": [3], "ts": [1]}))
    with pytest.raises(InvalidRequestError, match="commit or roll back first"):
        transaction["t"].alter(add={"w": pa.int64()})
    transaction.commit()
    assert read(table) == [(1, 1), (2, 1), (3, 1)]


def test_what_cannot_be_rolled_back_is_refused(warehouse, table):
    with pytest.raises(InvalidRequestError, match="cannot be rolled back"):
        warehouse.begin()["t"].erase("id = 1")
    assert read(table) == OLD


def test_an_erasure_reaches_its_copies_of_the_rows(warehouse, table):
    transaction = warehouse.begin()
    transaction["t"].upsert(rows((3, 1, "new")))  # which copies the small file
    table.erase("id = 1")
    assert list(warehouse.folder.glob("t/.hoodie/.flight/staged/*")) == []
    with pytest.raises(ConflictError):
        transaction.commit()
    assert read(table) == OLD[1:]


def test_history_and_checkpoints_are_those_of_committed_rows(warehouse, table):
    transaction, checkpoint = warehouse.begin(), table.scan().checkpoint
    transaction["t"].upsert(rows((3, 1, "new")))
    assert transaction["t"].scan().checkpoint == checkpoint
    assert read(transaction["t"], query="incremental") == OLD
    assert read(transaction["t"], as_of=checkpoint) == OLD


def test_a_part_keeps_its_rows_after_later_writes(warehouse, table):
    transaction = warehouse.begin()
    transaction["t"].upsert(rows((1, 2, "first")))
    (part,) = transaction["t"].scan().split()
    transaction["t"].upsert(rows((1, 3, "second")))
    assert read(transaction["t"], part=part) == [(1, 2, "first"), OLD[1]]


@pytest.mark.parametrize("idle", [timedelta(hours=2), timedelta(days=30)])
def test_it_expires_and_can_then_never_commit(tmp_path, idle):
    with SimulatedClock() as clock:
        warehouse = Warehouse(tmp_path, clock.runtime())
        table, transaction = warehouse.create("t", rows(*OLD)), warehouse.begin()
        clock.advance(days=2)  # it has not been used yet
        for key in (3, 4, 5):
            transaction["t"].upsert(rows((key, 1, "new")))
            clock.advance(minutes=50)
        clock.advance(seconds=idle.total_seconds())
        warehouse.manager.logs.delete_old()
        with pytest.raises(ConflictError, match="expired"):
            transaction.commit()
        transaction.roll_back()
        table.upsert(rows(OLD[0]))
        assert (read(table), warehouse.leftovers()) == (OLD, [])


def test_it_belongs_to_its_user(warehouse, table):
    transaction = warehouse.begin()
    transaction["t"].upsert(rows((3, 1, "private")))
    other = Client(warehouse, transaction.id, "other")
    for use in (lambda: read(other["t"]), other.commit, other.roll_back):
        with pytest.raises(NotFoundError):
            use()
    with pytest.raises(NotFoundError):
        Client(warehouse, "../t").join()


def test_its_length_is_limited(warehouse, table, monkeypatch):
    monkeypatch.setattr(log, "_MAX_ENTRIES", 2)
    transaction = warehouse.begin()
    transaction["t"].upsert(rows((3, 1, "new")))
    with pytest.raises(TooLargeError):
        transaction["t"].upsert(rows((4, 1, "new")))
    transaction.commit()
    assert read(table) == [*OLD, (3, 1, "new")]


def test_it_can_read_a_warehouse_that_cannot_be_written(warehouse, table, monkeypatch):
    create = LocalStorage.create

    def refuse_logs(storage, path, *rest, **options):
        if path.startswith(".transactions"):
            raise AccessDeniedError("permission denied")
        create(storage, path, *rest, **options)

    monkeypatch.setattr(LocalStorage, "create", refuse_logs)
    transaction = warehouse.begin()
    assert read(transaction["t"]) == OLD
    table.delete_where("id = 1")
    assert read(transaction["t"]) == OLD
    with pytest.raises(StorageError, match="permission denied"):
        transaction["t"].upsert(rows((3, 1, "new")))
    transaction.commit()
    assert read(warehouse.begin()["t"]) == OLD[1:]


def test_a_table_outside_the_warehouse_commits_alone(tmp_path):
    (tmp_path / "inside").mkdir()
    warehouse = Warehouse(tmp_path / "inside")
    outside, transaction = warehouse.create("../t"), warehouse.begin()
    warehouse.create("u")
    transaction["../t"].upsert(rows(*OLD))
    with pytest.raises(UnsupportedError, match="outside the warehouse"):
        transaction["u"].upsert(rows(*OLD))
    transaction.commit()
    assert read(outside) == OLD
