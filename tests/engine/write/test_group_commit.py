import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pytest

from hudi_flight_engine import WriteResult
from hudi_flight_engine.commit import inflight
from hudi_flight_engine.commit.inflight import InflightCommit, OutcomeUnknownError
from hudi_flight_engine.commit.intent import CommitIntent
from hudi_flight_engine.commit.lock import TableLock
from hudi_flight_engine.errors import InvalidRequestError, SchemaMismatchError
from hudi_flight_engine.write import committer, group_commit
from hudi_flight_engine.write.request import Author
from tests.support.tables import both_types, counts, create, read, rows


def together(table, *calls):
    """The results or errors of calls that all wait in the queue, in this order."""
    queue, has_queued = table.writers.coordinator._queue, threading.Semaphore(0)

    class Turns(type(queue._turns)):
        def append(self, turn):
            super().append(turn)
            has_queued.release()

    queue._turns = Turns()
    # A call with a message goes alone, and this one waits for the lock while the rest queue up.
    head = partial(table.upsert, rows((0, 0, None)), message="head")
    with ThreadPoolExecutor(len(calls) + 1) as pool, table._context.lock.held():
        futures = []
        for call in (head, *calls):
            futures.append(pool.submit(call))
            has_queued.acquire()
    table.delete(rows((0, 0, None)))
    return [future.exception() or future.result() for future in futures[1:]]


def commits_of(results):
    """For each result, the number of its commit among theirs."""
    times = sorted({result.requested_time for result in results})
    return [times.index(result.requested_time) for result in results]


@both_types
def test_calls_share_a_commit_and_keep_their_own_counts(tmp_path, type):
    table = create(tmp_path, type=type)
    table.upsert(rows((1, 5, "a"), (2, 5, "b"), (3, 5, "c")))
    results = together(
        table,
        partial(table.upsert, rows((1, 6, "new"), (4, 1, "d"), (4, 2, "e"))),
        partial(table.delete, rows((2, 6, None), (9, 6, None))),
        partial(table.upsert, rows((3, 4, "late"))),
    )
    assert list(map(counts, results)) == [(1, 1, 0), (0, 0, 1), (0, 0, 0)]
    assert [len(result.warnings) for result in results] == [1, 0, 0]  # of the key sent twice
    assert commits_of(results) == [0, 0, 0]
    assert read(table) == [(1, 6, "new"), (3, 5, "c"), (4, 2, "e")]


def test_calls_that_are_alike_are_checked_at_once(tmp_path, monkeypatch):
    table, check, sizes = create(tmp_path), group_commit.check_rows, []
    table.upsert(rows((1, 5, "a"), (2, 5, "b")))

    def check_and_count(target, change, sent):
        sizes.append(sent.num_rows)
        return check(target, change, sent)

    monkeypatch.setattr(group_commit, "check_rows", check_and_count)
    sent = [rows((1, 6, "new"), (3, 1, "c")), rows((2, 4, "late")), rows((4, 1, "d"), (5, 1, "e"))]
    results = together(table, *(partial(table.upsert, one) for one in sent))
    assert list(map(counts, results)) == [(1, 1, 0), (0, 0, 0), (2, 0, 0)]
    assert (commits_of(results), sizes) == ([0, 0, 0], [5])


def test_a_shared_commit_keeps_the_values_in_each_calls_dictionary(tmp_path):
    table = create(tmp_path, pa.schema({"id": pa.int64(), "ts": pa.int64(), "v": pa.float64()}))
    sent = [
        pa.table({"id": [id], "ts": [1], "v": pa.array([value]).dictionary_encode()})
        for id, value in ((1, 0.0), (2, -0.0))
    ]
    results = together(table, *(partial(table.upsert, one) for one in sent))
    assert commits_of(results) == [0, 0]
    assert repr(read(table)) == "[(1, 1, 0.0), (2, 1, -0.0)]"


def test_a_prepared_append_shares_a_commit_with_a_plain_one(tmp_path):
    table, data = create(tmp_path), rows((1, 1, "a"), (2, 1, "b"))
    data = data.set_column(2, "v", data["v"].dictionary_encode())
    with table.append_spool(data.schema) as spool:
        spool.add(data[1:])
        results = together(table, partial(table.append, data[:1]), partial(table.append, spool))
    assert commits_of(results) == [0, 0]
    assert read(table) == [(1, 1, "a"), (2, 1, "b")]


def test_a_shared_commit_names_all_its_users(tmp_path):
    table = create(tmp_path)

    def upsert_as(user, id):
        author = Author()
        author.name = user
        return table.on_behalf_of(author).upsert(rows((id, 1, "a")))

    users = ["loader", "etl", "loader", None]
    results = together(table, *(partial(upsert_as, one, id) for id, one in enumerate(users, 1)))
    assert commits_of(results) == [0, 0, 0, 0]
    assert [entry.user for entry in table.timeline()] == [None, None, "etl,loader", None]


def test_calls_on_one_key_apply_in_queue_order(tmp_path):
    table = create(tmp_path)
    results = together(
        table,
        partial(table.upsert, rows((1, 9, "first"))),
        partial(table.upsert, rows((2, 1, "other"))),
        partial(table.delete, rows((1, 9, None))),
        partial(table.upsert, rows((1, 1, "again"))),
        partial(table.update, {"v": "v || '!'"}, "id = 1"),
    )
    assert list(map(counts, results)) == [(1, 0, 0), (1, 0, 0), (0, 0, 1), (1, 0, 0), (0, 1, 0)]
    assert commits_of(results) == [0, 0, 1, 2, 3]
    assert read(table) == [(1, 1, "again!"), (2, 1, "other")]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (rows((None, 1, "x")), InvalidRequestError),
        (pa.table({"id": [7], "ts": [1], "unknown": [1]}), SchemaMismatchError),
    ],
)
def test_a_call_fails_alone(tmp_path, bad, error):
    table = create(tmp_path)
    sent = rows((1, 1, "a")), rows((2, 1, "b")), bad, rows((3, 1, "c"))
    results = together(table, *(partial(table.upsert, data) for data in sent))
    assert isinstance(results.pop(2), error)
    assert list(map(counts, results)) == [(1, 0, 0)] * 3
    assert [row[0] for row in read(table)] == [1, 2, 3]


def test_each_id_of_a_shared_commit_has_its_own_result(tmp_path):
    table = create(tmp_path)
    one = partial(table.append, rows((1, 1, "a")), request_id="one")
    two = partial(table.append, rows((2, 1, "b"), (3, 1, "c")), request_id="two")
    results = together(table, one, two, one, two)
    assert [result.num_inserts for result in results] == [1, 2, 1, 2]
    assert [result.duplicate for result in results] == [False, False, True, True]
    assert commits_of(results) == [0, 0, 0, 0]
    assert len(read(table)) == 3


def test_a_repeat_of_a_call_that_changed_nothing_does_not_join_a_commit(tmp_path):
    table = create(tmp_path)
    delete = partial(table.delete, rows((1, 9, None)), request_id="idle")
    delete()
    table.upsert(rows((1, 1, "a")))
    _, repeat = together(table, partial(table.upsert, rows((2, 1, "b"))), delete)
    assert repeat.duplicate
    assert len(read(table)) == 2


def test_another_request_under_a_used_id_fails_alone(tmp_path):
    table = create(tmp_path)
    sent = [(1, "one"), (2, "one"), (3, "three")]
    calls = [partial(table.append, rows((key, 1, "a")), request_id=id) for key, id in sent]
    results = together(table, *calls)
    assert isinstance(results[1], InvalidRequestError)
    assert [row[0] for row in read(table)] == [1, 3]


def four_appends(table):
    return together(table, *(partial(table.append, rows((key, 1, "a"))) for key in range(1, 5)))


def raise_once_for_a_group(monkeypatch, table, owner, name, error):
    """Lets the function run first, and raises only while several calls share a commit."""
    real, errors = getattr(owner, name), [error]

    def failing(*arguments, **options):
        result = real(*arguments, **options)
        if errors and len(table.writers.coordinator._queue._turns) == 4:
            raise errors.pop()
        return result

    monkeypatch.setattr(owner, name, failing)
    return errors


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (committer, "write_file_groups"),
        (TableLock, "log_intent"),
        (CommitIntent, "apply"),
        (inflight, "maintain_metadata"),
        (InflightCommit, "close"),
        (group_commit, "build_write_result"),
    ],
)
@pytest.mark.parametrize("error", [MemoryError(), KeyboardInterrupt()], ids=repr)
def test_an_unexpected_exception_doubles_no_row(tmp_path, monkeypatch, owner, name, error):
    table = create(tmp_path)
    unraised = raise_once_for_a_group(monkeypatch, table, owner, name, error)
    results = four_appends(table)
    assert not unraised
    stored = [row[0] for row in read(table)]
    for key, result in enumerate(results, 1):
        if isinstance(result, WriteResult):
            assert stored.count(key) == 1
        else:
            assert isinstance(result, OutcomeUnknownError) or (key == 1 and result is error)
            assert stored.count(key) <= 1


def test_a_failure_of_upkeep_after_a_commit_does_not_fail_its_calls(tmp_path, monkeypatch):
    table = create(tmp_path)
    raise_once_for_a_group(monkeypatch, table, inflight, "maintain_metadata", MemoryError())
    assert commits_of(four_appends(table)) == [0, 0, 0, 0]
    assert [row[0] for row in read(table)] == [1, 2, 3, 4]
