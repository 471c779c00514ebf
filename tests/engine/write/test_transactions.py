import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import HistoryExpiredError, InvalidRequestError, UnsupportedError
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.write.coordinator import TransactionConflictError
from hudi_flight_engine.write.request import (
    ACTION,
    ROW_IDENTITY,
    Author,
    MergeInto,
    RowAction,
    WriteRows,
)
from hudi_flight_engine.write.transaction import Transaction
from tests.support.tables import both_types, counts, create, read, rows

TIMEOUT = 60


def set_values(transaction, value):
    """Row actions that give every row of the snapshot this value."""
    stored = transaction.scan().to_arrow().select(["id", "ts", *ROW_IDENTITY])
    updated = stored.append_column("v", pa.repeat(value, len(stored)))
    return MergeInto(updated.append_column(ACTION, pa.repeat(int(RowAction.UPDATE), len(stored))))


@pytest.fixture
def table(tmp_path):
    table = create(tmp_path)
    table.upsert(rows((1, 1, "a")))
    return table


@pytest.mark.parametrize("exclusive", [False, True])
def test_only_an_explicit_commit_writes(table, exclusive):
    with table.transaction(exclusive=exclusive) as transaction:
        transaction.add(set_values(transaction, "lost"))
    with pytest.raises(InvalidRequestError, match="has ended"):
        transaction.commit()
    assert read(table) == [(1, 1, "a")]
    with table.transaction(exclusive=exclusive) as transaction:
        transaction.add(set_values(transaction, "b"))
        with pytest.raises(UnsupportedError, match="more than one change"):
            transaction.add(set_values(transaction, "c"))
        assert counts(transaction.commit()) == (0, 1, 0)
    assert read(table) == [(1, 1, "b")]


@pytest.mark.parametrize("same_object", [True, False])
@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.upsert(rows((1, 2, "theirs"))),
        lambda table: table.append(rows((2, 2, "theirs"))),
        lambda table: table.delete_where("id = 1"),
        lambda table: table.overwrite_table(rows()),
        lambda table: table.alter(add={"extra": pa.int64()}),
    ],
    ids=["update", "insert", "delete", "overwrite", "alter"],
)
def test_a_write_after_the_snapshot_is_a_conflict(tmp_path, table, write, same_object):
    with table.transaction() as transaction:
        write(table if same_object else Table.open(tmp_path / "t"))
        theirs = read(table)
        assert transaction.scan().to_arrow()["v"].to_pylist() == ["a"]
        transaction.add(set_values(transaction, "ours"))
        with pytest.raises(TransactionConflictError):
            transaction.commit()
    assert read(table) == theirs


@both_types
def test_table_services_after_the_snapshot_are_no_conflict(tmp_path, type):
    table = create(tmp_path, type=type, properties={"hoodie.parquet.small.file.limit": "0"})
    for row in [(1, 1, "a"), (2, 1, "b"), (1, 2, "c")]:
        table.upsert(rows(row))
    with table.transaction() as transaction:
        transaction.add(set_values(transaction, "ours"))
        if type == "mor":
            table.compact()
        table.cluster()
        assert len(table.file_slices()) == 1
        assert counts(transaction.commit()) == (0, 2, 0)
    assert read(table) == [(1, 2, "ours"), (2, 1, "ours")]


def test_a_snapshot_that_was_cleaned_is_a_conflict(tmp_path):
    table = create(tmp_path, type="cow")
    table.upsert(rows((1, 1, "a")))

    def read_after_a_clean():
        with Table.open(tmp_path / "t").transaction() as transaction:
            for ts in range(2, 6):
                table.upsert(rows((1, ts, "b")))
            table.clean(retain_commits=1)
            transaction.scan().to_arrow()

    with pytest.raises(TransactionConflictError):
        read_after_a_clean()


@pytest.mark.parametrize("exclusive", [False, True])
def test_an_error_after_the_commit_is_no_conflict(table, exclusive):
    """A conflict says that nothing was written, so its caller would write the change again."""

    def fail_after_committing():
        with table.transaction(exclusive=exclusive) as transaction:
            transaction.add(set_values(transaction, "b"))
            transaction.commit()
            raise HistoryExpiredError("a later read failed")

    with pytest.raises(HistoryExpiredError):
        fail_after_committing()
    assert read(table) == [(1, 1, "b")]


def test_a_write_that_waited_for_an_exclusive_transaction_is_not_blamed_for_its_error(
    table, monkeypatch
):
    close = Transaction.close

    def close_and_write(transaction):
        close(transaction)
        table.upsert(rows((2, 1, "theirs")))

    monkeypatch.setattr(Transaction, "close", close_and_write)
    with pytest.raises(HistoryExpiredError), table.transaction(exclusive=True):
        raise HistoryExpiredError("the statement reads a time that is too early")


def test_a_repeat_gets_the_first_result_although_the_table_has_changed(table):
    with (
        table.transaction(request_id="once") as first,
        table.transaction(request_id="once") as second,
    ):
        for transaction in (first, second):
            transaction.add(WriteRows("append", rows((2, 1, "b"))))
        result = first.commit()
        assert second.commit().requested_time == result.requested_time
    with table.transaction(request_id="once") as third:
        assert third.earlier_result().duplicate
    assert len(read(table)) == 2


class Cancellable(Author):
    def __init__(self):
        self.is_waiting, self.is_cancelled = threading.Event(), False

    def check_cancelled(self):
        self.is_waiting.set()
        if self.is_cancelled:
            raise InvalidRequestError("cancelled")


@pytest.mark.parametrize("position", range(3))
def test_a_write_that_is_cancelled_in_the_queue_joins_no_commit(table, position):
    authors, writes = [Cancellable() for _ in range(3)], []
    with ThreadPoolExecutor(3) as pool, table.transaction(exclusive=True):
        for key, author in enumerate(authors, 2):
            writes.append(pool.submit(table.on_behalf_of(author).append, rows((key, 1, "a"))))
            assert author.is_waiting.wait(TIMEOUT)
        authors[position].is_cancelled = True
    assert [bool(write.exception()) for write in writes] == [n == position for n in range(3)]
    assert {row[0] for row in read(table)} == {1, 2, 3, 4} - {position + 2}


def test_statements_that_wait_for_memory_leave_room_for_a_write():
    memory, author = MemoryBudget(1600, timeout_seconds=0), Cancellable()

    def reserve_for_statement():
        with memory.admit_statement(700, author.check_cancelled), memory.reserve(700):
            pass

    with (
        ThreadPoolExecutor(1) as pool,
        memory.admit_statement(700, Author().check_cancelled),
        memory.reserve(700),
    ):
        second = pool.submit(reserve_for_statement)
        assert author.is_waiting.wait(TIMEOUT)
        assert memory.try_hold(400)
        with memory.reserve(memory.working_bytes + memory.step_bytes):
            author.is_cancelled = True
            assert isinstance(second.exception(TIMEOUT), InvalidRequestError)


def test_a_commit_that_the_derivation_missed_makes_it_run_again(tmp_path):
    ours = Table.create(tmp_path, pa.schema({"n": pa.int64()}))
    theirs, seen = Table.open(tmp_path), []

    def count(part):
        if not seen:
            theirs.append(pa.table({"n": [7]}))
        seen.append(ours.scan(part=part).to_arrow().num_rows)
        return pa.table({"n": seen[-1:]})

    ours.write_derived(count)
    assert seen == [0, 1]
    assert sorted(ours.scan().to_arrow()["n"].to_pylist()) == [1, 7]


def test_derived_rows_are_upserted_once_for_a_request_id(table):
    def bump(part):
        stored = table.scan(part=part).to_arrow()
        return rows((1, stored["ts"][0].as_py() + 1, "b")).to_reader()

    assert counts(table.write_derived(bump, request_id="bump")) == (0, 1, 0)
    assert table.write_derived(bump, request_id="bump").duplicate
    assert read(table) == [(1, 2, "b")]
