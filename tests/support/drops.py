"""Drops that race another server. The tests need the fixtures `wire`, `other` and `location`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.write import committer
from hudi_flight_engine.write.handles import WriteHandle
from hudi_flight_engine.write.staged_files import StagedFiles
from tests.support.server import refused, trips

OLD, LATE, NEW = (1, "oslo", 1, 1.0), (2, "lima", 1, 2.0), (3, "rome", 1, 3.0)
TIMEOUT_SECONDS = 60


def before_first(monkeypatch, owner, method, step):
    """Run `step` before the next call of the method."""
    original, steps = getattr(owner, method), [step]

    def preceded(*arguments, **options):
        if steps:
            steps.pop()()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, preceded)


class DropsAcrossServers:
    @pytest.mark.parametrize("purge", [False, True])
    def test_a_busy_writer_gets_not_found_and_the_name_is_free(self, wire, other, location, purge):
        wire.create_trips("t")
        stored, is_writing = [], threading.Event()

        def write(first):
            with refused("not_found"):
                for id in range(first, first + 1000):
                    other.put(trips((id, f"c{id}", 1, 1.0)), table="t", operation="upsert")
                    stored.append(id)
                    is_writing.set()

        with ThreadPoolExecutor(2) as pool:
            writers = [pool.submit(write, first) for first in (0, 1000)]
            assert is_writing.wait(TIMEOUT_SECONDS)
            wire.act("drop_table", table="t", purge=purge)
            for writer in writers:
                writer.result()
        if not purge:
            (trashed,) = location.storage().names(".trash")
            rows = (location / ".trash" / trashed).open().scan().to_arrow()
            assert sorted(rows["id"].to_pylist()) == sorted(stored)
        wire.create_trips("t", NEW)
        assert other.rows("t") == [NEW]

    def test_a_drop_waits_for_a_commit_under_way(self, wire, other, location, monkeypatch):
        wire.create_trips("t", OLD)
        with ThreadPoolExecutor(1) as pool:
            drops = []

            def begin_drop():
                drops.append(pool.submit(wire.act, "drop_table", table="t"))
                with pytest.raises(TimeoutError):
                    drops[0].result(0.3)

            before_first(monkeypatch, InflightCommit, "commit", begin_drop)
            other.put(trips(LATE), table="t", operation="upsert")
            drops[0].result()
        (trashed,) = location.storage().names(".trash")
        brought_back = location / ".trash" / trashed
        assert brought_back.open().scan().to_arrow().num_rows == 2
        assert brought_back.storage().load(".hoodie/.locks/table_lock.json") is None
        assert "lock" not in brought_back.storage().names(".hoodie")

    @pytest.mark.parametrize("is_made_again", [False, True])
    @pytest.mark.parametrize(
        "moment",
        [(committer, "_add_partitions"), (WriteHandle, "write"), (InflightCommit, "commit")],
    )
    def test_a_large_write_whose_table_is_dropped_meanwhile(
        self, wire, other, location, monkeypatch, moment, is_made_again
    ):
        def drop():
            wire.act("drop_table", table="t", purge=True)
            if is_made_again:
                wire.create_trips("t", NEW)

        wire.create_trips("t", OLD)
        monkeypatch.setattr(committer, "_SMALL_WRITE_BYTES", 0)
        before_first(monkeypatch, *moment, drop)
        if is_made_again:
            other.put(trips(LATE), table="t", operation="upsert")
            assert wire.rows("t") == [LATE, NEW]
            assert wire.act("verify", table="t")["findings"] == []
        else:
            with refused("not_found"):
                other.put(trips(LATE), table="t", operation="upsert")
            assert location.storage().names("t") == []

    def test_a_staged_part_does_not_outlast_its_table(self, wire, other, location, monkeypatch):
        wire.create_trips("t", OLD)
        transaction = other.act("begin", table="t")["transaction"]
        drop = partial(wire.act, "drop_table", table="t", purge=True)
        before_first(monkeypatch, StagedFiles, "write_part", drop)
        with refused("not_found"):
            other.put(trips(LATE), table="t", operation="upsert", transaction=transaction)
        assert location.storage().names("t") == []

    def test_a_table_whose_lock_is_damaged_can_be_dropped(self, wire, location):
        wire.create_trips("t", OLD)
        storage, lock = (location / "t").storage(), ".hoodie/.locks/table_lock.json"
        assert storage.swap(lock, b"not JSON", storage.load(lock).tag)
        wire.act("drop_table", table="t", purge=True)
        assert storage.names("") == []
