"""`with db.transaction():`, and BEGIN, COMMIT and ROLLBACK through the client."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from hudi_flight import (
    ConflictError,
    InvalidRequestError,
    SchemaMismatchError,
    TransportError,
)
from tests.support.server import trips


class UndoError(Exception):
    pass


@pytest.fixture(scope="module")
def other(connect):
    with connect() as connection:
        yield connection


def ids(rows):
    return sorted(rows["id"].to_pylist())


def seen_by(db, name):
    return ids(db.table(name).scan().to_arrow())


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("commits", [True, False])
def test_every_read_and_write_takes_part(db, other, table, name, commits, small_endpoints):
    own = [3, 4, 5, 6]
    with suppress(UndoError), db.transaction():
        table.upsert(trips((4, "sf", 1, 1.0)))
        table.append(trips((5, "rome", 1, 1.0)))
        db.sql(f"INSERT INTO {name} VALUES (?, 'oslo', 1, 1)", [6])
        table.delete("id = 1")
        table.delete_rows(trips((2, "sf", 1, 0.0)))
        assert table.update({"fare": "7"}).num_updates == 4
        assert ids(table.scan().to_arrow()) == ids(table.get(list(range(9)))) == own
        assert ids(table.scan(filter="fare = 7").to_arrow()) == own
        assert ids(table.scan(filter="id = 4").to_arrow()) == [4]
        assert ids(table.scan().to_polars(lazy=True).collect().to_arrow()) == own
        assert ids(db.sql(f"FROM {name}").read_all()) == own
        assert db.in_transaction
        assert seen_by(other, name) == [1, 2, 3]
        if not commits:
            raise UndoError
    assert not db.in_transaction
    assert seen_by(db, name) == seen_by(other, name) == (own if commits else [1, 2, 3])


def test_a_failed_write_leaves_the_transaction_open(db, table, name):
    with db.transaction():
        table.delete("id = 1")
        with pytest.raises(SchemaMismatchError):
            table.upsert([{"id": 4, "city": "sf", "ts": 1, "unknown": 1}])
    assert seen_by(db, name) == [2, 3]


def test_a_lost_update_is_a_conflict_that_is_not_retried(db, other, table, name, monkeypatch):
    monkeypatch.setattr("hudi_flight.retries.backoff_delays", lambda: map(pytest.fail, ["retried"]))
    with pytest.raises(ConflictError), db.transaction():  # noqa: PT012
        table.update({"fare": "fare + 1"}, "id = 1")
        other.table(name).update({"fare": "0"}, "id = 1")
    assert not db.in_transaction
    assert table.get(1)["fare"].to_pylist() == [0]


def test_another_thread_takes_part_only_through_the_blocks_connection(db, table, name):
    with suppress(UndoError), db.transaction() as transaction:
        in_thread(lambda: table.upsert(trips((4, "sf", 1, 1.0))))
        in_thread(lambda: transaction.table(name).delete("id = 1"))
        assert in_thread(lambda: seen_by(db, name)) == [1, 2, 3, 4]
        assert 1 not in ids(in_thread(table.scan().to_arrow))
        transaction.close()
        raise UndoError
    assert seen_by(db, name) == [1, 2, 3, 4]
    with pytest.raises(InvalidRequestError, match="has ended"):
        transaction.sql(f"DELETE FROM {name}")


def test_another_task_does_not_take_part(db, table, name):
    async def undone():
        with suppress(UndoError), db.transaction():
            table.delete("id = 1")
            await asyncio.sleep(0)
            raise UndoError

    async def kept():
        table.delete("id = 2")

    async def both():
        await asyncio.gather(undone(), kept())

    asyncio.run(both())
    assert seen_by(db, name) == [1, 3]


def test_a_scan_reads_where_it_was_first_used(db, table):
    early, unused = table.scan(), table.scan()
    assert early.schema
    with db.transaction():
        table.delete("id = 1")
        late = table.scan()
        assert (ids(early.to_arrow()), ids(unused.to_arrow())) == ([1, 2, 3], [2, 3])
    table.delete("id = 2")
    assert ids(late.to_arrow()) == [3]


def test_rows_that_were_rolled_back_cannot_be_read_later(db, table, name):
    with suppress(UndoError), db.transaction():
        table.delete("id = 1")
        result = db.sql(f"FROM {name}")
        raise UndoError
    with pytest.raises(InvalidRequestError, match="has ended"):
        result.read_all()


def test_calls_whose_replies_are_lost_take_effect_once(db, table, name, monkeypatch):
    channel, sent = type(db._transport._channel), set()

    def losing_first_reply(real):
        def call(self, *arguments):
            reply, request = real(self, *arguments), str(arguments[:2])
            if request not in sent:
                sent.add(request)
                raise TransportError("the reply was lost")
            return reply

        return call

    monkeypatch.setattr("hudi_flight.retries._FIRST_DELAY_SECONDS", 0.001)
    for method in ("run_action", "run_sql"):
        monkeypatch.setattr(channel, method, losing_first_reply(getattr(channel, method)))
    with db.transaction():
        table.update({"fare": "fare + 1"})
        db.sql(f"UPDATE {name} SET fare = fare + 1")
    assert table.get(1)["fare"].to_pylist() == [12]


def test_what_cannot_be_part_of_a_block_is_refused(db, table):
    with db.transaction():
        with pytest.raises(InvalidRequestError, match="do not nest"), db.transaction():
            pass
        for statement in ("BEGIN", "COMMIT", "ROLLBACK"):
            with pytest.raises(InvalidRequestError, match="transaction"):
                db.sql(statement)
        with pytest.raises(InvalidRequestError, match="stream"):
            table.stream("writer")
        assert db.in_transaction


def test_begin_opens_a_transaction_for_the_whole_connection(connect, db, table, name):
    with connect() as own:
        for id, end in (1, "ROLLBACK"), (2, "/* done */ commit;"):
            own.sql("BEGIN")
            in_thread(lambda id=id: own.table(name).delete(f"id = {id}"))
            assert seen_by(db, name) == [1, 2, 3]
            own.sql(end)
        assert b"hudi.warnings" in own.sql("COMMIT").schema.metadata
        own.sql("BEGIN")
        own.sql(f"DELETE FROM {name}")
    assert seen_by(db, name) == [1, 3]
