"""Tables in an object store, through the disk cache. A new `Runtime` stands for a restart."""

import errno
import os
import random
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pytest

import hudi_flight
from hudi_flight_engine import Runtime
from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.errors import CorruptError, StorageError
from hudi_flight_engine.format.file_names import LogName
from hudi_flight_engine.read import cached_file, key_index
from hudi_flight_engine.read.cached_file import CachedFile
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from hudi_flight_engine.read.table_cache import TableCache
from hudi_flight_engine.runtime.disk_cache import DiskCache
from hudi_flight_engine.runtime.memory import MemoryBudget
from hudi_flight_engine.services import cache_trimming
from hudi_flight_engine.storage.base import ByteRange
from hudi_flight_engine.storage.cached import CachedStorage, TableDiskCache, cache_location
from hudi_flight_engine.timeline.file_system_view import DataFile
from hudi_flight_engine.timeline.snapshot import Snapshot
from tests.processes.control import wait_until
from tests.support.proxy import s3_error
from tests.support.server import serving
from tests.support.tables import PARTITIONED, SCHEMA, counts, create, data_files, read, rows

pytestmark = pytest.mark.stores

SECRET = "a-private-key"
PEOPLE = pa.schema({"id": pa.string(), "ts": pa.int64()})
SIX = rows(*((n, 1, "old", f"p{n % 3}") for n in range(6)), schema=PARTITIONED)


class Machine:
    """A cache folder, and one table that its processes reach through a proxy."""

    def __init__(self, folder, proxy, location, resources):
        self.folder, self.proxy, self.location = folder, proxy, location
        self._resources = resources

    def runtime(self, **settings):
        return self._resources.enter_context(Runtime(**{"cache_dir": self.folder} | settings))

    def create(self, data, **settings):
        settings = {"key": "id", "ordering": "ts"} | settings
        table = self.location.create(data.schema, runtime=self.runtime(), **settings)
        table.append(data)
        return table

    def restart(self, **settings):
        return self.location.open(runtime=self.runtime(**settings))

    def data_requests(self, action, *arguments):
        return [one for one in self.proxy.during(action, *arguments) if one.reads_data]

    def entries(self):
        return list(self.folder.glob("table-*/*/*"))

    def holds(self, text):
        try:
            return any(text.encode() in file.read_bytes() for file in self.entries())
        except FileNotFoundError:  # it is being trimmed
            return True

    def serving(self, **settings):
        options = {"storage_options": self.location.options, "cache_dir": self.folder} | settings
        return serving(self.location.uri, **options)


@pytest.fixture
def here(proxied_s3, tmp_path):
    with ExitStack() as resources:
        yield Machine(tmp_path / "cache", *proxied_s3, resources)


def people(*ids):
    return rows(*((id, 1) for id in ids), schema=PEOPLE)


def large_table():
    rng = random.Random(0)
    return rows(*((n, 1, rng.randbytes(150).hex()) for n in range(20_000)))


# What it saves


@pytest.mark.parametrize(("type", "version"), [("cow", 9), ("mor", 9), ("mor", 6)])
def test_after_a_restart_one_request_checks_each_partition_that_was_written(here, type, version):
    table = here.create(SIX, type=type, table_version=version, partition_by="p")
    table.upsert(SIX.set_column(2, "v", pa.repeat("new", 6)))
    expected = read(here.location.open())

    def scan():
        assert read(here.restart()) == expected

    def look_up():
        assert read(here.restart(), filter="id = 4") == [(4, 1, "new", "p1")]

    def upsert():
        assert counts(here.restart().upsert(SIX)) == (0, 6, 0)

    assert [len(here.data_requests(call)) for call in (scan, look_up, upsert, upsert)] == [3] * 4


def test_a_cold_read_fetches_what_it_would_with_no_cache_and_keeps_it(here):
    data = large_table()
    here.location.create(SCHEMA, key="id").append(data)

    def fetched(columns, **settings):
        def scan():
            assert here.restart(**settings).scan(columns=columns).to_arrow() == data.select(columns)

        return sorted(str(one.headers.get("range")) for one in here.data_requests(scan))

    assert fetched(["id"]) == fetched(["id"], cache_dir="off")
    assert sum(file.stat().st_size for file in here.entries()) < data.nbytes / 4
    assert len(fetched(["id"])) == 1
    assert len(fetched(SCHEMA.names)) <= len(fetched(SCHEMA.names, cache_dir="off"))
    assert len(fetched(["v"])) == 1


def test_a_connection_takes_the_folder_and_the_size(here):
    connect = partial(hudi_flight.connect, storage_options=here.location.options)
    for name, size in [("none", 0), ("some", "1GiB")]:
        with connect(here.location.uri, cache_dir=here.folder, cache_size=size) as db:
            db.create_table(name, people(SECRET))
        assert here.holds(SECRET) == bool(size)
    with pytest.raises(hudi_flight.errors.InvalidRequestError, match="cache_size"):
        connect(here.location.uri, cache_size="large")


def test_keys_are_indexed_once_for_each_version_of_the_code(here, monkeypatch):
    here.create(SIX)
    built, build = [], key_index._index_segment
    monkeypatch.setattr(key_index, "_index_segment", lambda *one: built.append(1) or build(*one))
    for _ in range(2):
        assert counts(here.restart().upsert(SIX)) == (0, 6, 0)
    assert len(built) == 1

    hash_strings = key_index.hash_strings
    monkeypatch.setattr(key_index, "hash_strings", lambda keys: ~hash_strings(keys))
    monkeypatch.setattr(cached_file, "_CODE_VERSION", "another")
    assert counts(here.restart().upsert(SIX)) == (0, 6, 0)
    assert len(built) == 2


# It never gives wrong rows


def cached_log(here, size, *writers):
    """A version 6 log, as a new process reads it."""
    disk = DiskCache(here.folder)
    disk.scheduler.close()
    storage = CachedStorage(here.location.uri, here.location.options, disk)
    log = DataFile("", LogName("id", "100"), size, writers)
    return log.path, CachedFile(log, storage, storage.cache, TableCache(MemoryBudget(1 << 20), 1))


def test_any_ranges_come_back_as_the_store_has_them(here):
    rng = random.Random(3)
    data = rng.randbytes(700_000)
    path, file = cached_log(here, len(data))
    here.location.storage().replace(path, data)
    for _ in range(40):
        starts = rng.sample(range(len(data)), 3)
        ranges = [ByteRange(start, start + rng.randrange(1, 300_000)) for start in starts]
        assert file.read_ranges(path, ranges) == [data[start:end] for start, end in ranges]
        if entries := here.entries():
            rng.choice(entries).write_bytes(b"torn")


def test_a_log_that_grows_is_fetched_again(here):
    first = bytes(100)
    for data, size, writers in [
        (first, 100, ["101"]),
        (first + b"more", 104, ["101", "102"]),
        (first + b"more" * 2, 104, ["101", "102", "103"]),  # a commit may state only what it added
    ]:
        path, file = cached_log(here, size, *writers)
        here.location.storage().replace(path, data)
        assert file.read(path) == data


def test_a_file_with_other_bytes_under_the_same_name_clears_the_cache(here):
    for data in (b"one table", b"the other"):
        path, file = cached_log(here, len(data))
        here.location.storage().replace(path, data)
        assert file.read(path) == data


def test_a_table_that_was_dropped_and_made_again_has_its_own_rows(here):
    running = here.create(people(SECRET))
    assert read(running) == [(SECRET, 1)]
    here.location.storage().delete_folder("")
    here.location.create(PEOPLE, key="id", ordering="ts").append(people("b"))
    assert read(running) == read(here.restart()) == [("b", 1)]
    wait_until(lambda: not here.holds(SECRET))


def test_a_restore_gives_the_old_rows(here):
    table = here.create(SIX, type="cow")
    before, then = read(table), table.scan().checkpoint
    table.delete_where("id > 1")
    table.restore(then)
    assert read(table) == read(here.restart()) == before


@pytest.mark.parametrize("other", ["option", "variable"])
def test_another_endpoint_or_account_is_given_no_entry(here, monkeypatch, other):
    here.create(SIX, partition_by="p")
    if other == "option":
        options = here.location.options | {"client_kwargs.region_name": "us-east-1"}
        here.location = replace(here.location, options=options)
    else:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    assert len(here.data_requests(lambda: read(here.restart()))) >= 3


def test_the_same_uri_at_another_endpoint_is_left_to_its_own_servers_but_is_erased(here):
    table = here.create(people("a", SECRET))
    disk = table._context.runtime.disk_cache
    options = here.location.options | {"endpoint_url": "http://127.0.0.1:1"}
    other = TableDiskCache(disk, here.location.uri, options)
    other.add(other.entry("other.parquet", "key"), b"its own file", other.num_clears)
    table.trim_caches()
    assert here.holds("its own file")
    assert other.files() == {other.file_name("other.parquet")}
    table.erase(f"id = '{SECRET}'")
    assert here.entries() == []


@pytest.mark.parametrize(
    ("uri", "name", "value"),
    [
        ("s3://b/t", "client_kwargs.endpoint_url", "http://{store}:1"),
        ("s3://b/t", "client_kwargs", '{{"endpoint_url": "http://{store}", "token": "{key}"}}'),
        ("az://b/t", "account_name", "{store}"),
        ("az://b/t", "connection_string", "AccountName={store};AccountKey={key}"),
    ],
)
def test_a_location_follows_the_endpoint_and_not_the_credentials(uri, name, value):
    def location(store, key):
        return cache_location(uri, {name: value.format(store=store, key=key), "secret": key})

    assert location("one", "a") == location("one", "b") != location("two", "a")


def test_a_column_of_a_stored_key_index_does_not_keep_the_others_in_memory(here):
    _, file = cached_log(here, 1)
    built = pa.table({"large": ["x" * 1_000_000], "small": [1]})
    file.derive("key", lambda: built)
    before = pa.total_allocated_bytes()
    small = file.derive("key", pytest.fail)["small"]
    assert small.to_pylist() == [1]
    assert pa.total_allocated_bytes() - before < 100_000


def test_the_files_of_a_failed_write_are_never_read_and_are_dropped(here, monkeypatch):
    def fail(*_, **__):
        raise StorageError("refused")

    table = here.create(people("a"), type="cow")
    monkeypatch.setattr(InflightCommit, "commit", fail)
    before = set(here.entries())
    with pytest.raises(StorageError):
        table.append(people(SECRET))
    holders = [one for one in set(here.entries()) - before if SECRET.encode() in one.read_bytes()]
    assert [one.name[:6] for one in holders] == ["draft-"]
    table.trim_caches()
    assert not here.holds(SECRET)


def test_a_file_that_is_read_before_its_commit_is_not_kept(here):
    table = here.create(people("a"), type="cow")
    before = SnapshotReader(Snapshot(table._context.current()), MemoryBudget(1 << 20))
    other = here.location.open()
    other.upsert(people("a"))
    (written,) = Snapshot(other._context.current()).all_slices()
    entries = here.entries()
    assert before.decoder.footer(written.base).num_rows == 1
    assert here.entries() == entries


def test_damaged_entries_are_fetched_again(here):
    table = here.create(SIX, partition_by="p")
    table.upsert(SIX)
    here.restart().upsert(SIX)
    for file in here.entries():
        file.write_bytes(file.read_bytes().replace(b"old", b"bad").replace(b"\0\0", b"\0\1"))
    assert read(here.restart()) == read(table)
    assert counts(here.restart().upsert(SIX)) == (0, 6, 0)


@pytest.mark.parametrize("number", [0, 1])
def test_a_file_that_was_damaged_in_the_store_is_read_again_once_repaired(here, tmp_path, number):
    local = create(tmp_path, PARTITIONED)
    local.append(SIX)
    local.upsert(SIX)
    here.location.fill_from(tmp_path / "t")
    file = data_files(tmp_path)[number]
    here.location.storage().replace(file.name, bytes(file.stat().st_size))
    with pytest.raises(CorruptError):
        read(here.restart())
    assert not any(bytes(file.stat().st_size) in one.read_bytes() for one in here.entries())
    here.location.fill_from(tmp_path / "t")
    assert read(here.restart()) == read(local)


def test_verify_and_the_search_of_an_erasure_read_the_store(here):
    table = here.create(people("a"))
    assert read(table) == [("a", 1)]
    (one,), storage = table.file_slices(), here.location.storage()
    storage.replace(one.base_file, bytes(len(storage.read(one.base_file))))
    assert one.base_file in str(table.verify())
    with pytest.raises(CorruptError):
        table.erase("id = 'b'", dry_run=True)


def test_a_failing_disk_fails_no_call_and_an_erasure_says_so(here, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    table = here.create(people("a", SECRET))
    shutil.rmtree(here.folder, ignore_errors=True)
    assert counts(here.restart().upsert(people("a"))) == (0, 1, 0)
    monkeypatch.setattr(os, "rename", fail)
    assert counts(table.upsert(people("a"))) == (0, 1, 0)
    assert "this server's disk cache" in " ".join(table.erase(f"id = '{SECRET}'").warnings)
    assert read(here.restart()) == [("a", 1)]


# It leaks nothing


@pytest.mark.parametrize(
    "is_refused",
    [
        lambda one: True,
        lambda one: one.reads_data,
        *(lambda one, n=n: one.reads_data and f"p{n}/" in one.target for n in range(3)),
    ],
)
def test_no_rows_are_given_once_the_store_refuses_them(here, is_refused):
    here.create(SIX, partition_by="p")
    table = here.restart()
    here.proxy.intercept = lambda one: (
        s3_error(403, "AccessDenied") if is_refused(one) else here.proxy.forward(one)
    )
    with pytest.raises(StorageError, match="403"):
        read(table)


def test_an_erasure_empties_this_cache_and_others_follow_unasked(here, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_trimming, "TRIM_SECONDS", 0.05)
    table = here.create(people("a", SECRET))
    other = Machine(tmp_path / "other", here.proxy, here.location, here._resources)
    running = other.restart()
    assert counts(running.upsert(people("a"))) == (0, 1, 0)
    assert here.holds(SECRET)
    assert other.holds(SECRET)

    table.erase(f"id = '{SECRET}'")
    assert here.entries() == []
    wait_until(lambda: not other.holds(SECRET))
    assert read(running) == read(here.restart()) == [("a", 1)]


def test_what_was_fetched_before_an_erasure_is_not_kept_after_it(here):
    path, file = cached_log(here, len(SECRET))
    here.location.storage().replace(path, SECRET.encode())
    here.proxy.intercept = lambda one: file._cache.clear() and here.proxy.forward(one)
    assert file.read(path) == SECRET.encode()
    assert here.entries() == []


@pytest.mark.parametrize("action", ["erase", "purge", "rename"])
def test_a_server_that_was_stopped_drops_its_copies_when_it_starts(here, action):
    with here.serving() as wire:
        wire.create_trips("t", (1, SECRET, 1, 1.0), partition_by=[])
        wire.create_trips("kept", (1, "still-wanted", 1, 1.0), partition_by=[])
    assert here.holds(SECRET)
    with here.serving(cache_dir="off") as wire:
        if action == "erase":
            wire.act("erase", table="t", filter="id = 1")
        elif action == "purge":
            wire.act("drop_table", table="t", purge=True)
        else:
            wire.act("rename_table", table="t", to="u")
    with here.serving():
        wait_until(lambda: not here.holds(SECRET))
    assert here.holds("still-wanted")


@pytest.mark.parametrize("action", ["drop", "purge", "empty_trash"])
def test_dropping_a_table_removes_its_copies_before_it_returns(here, action):
    with here.serving() as wire:
        wire.create_trips("t", (1, SECRET, 1, 1.0), partition_by=[])
        assert here.holds(SECRET)
        if action == "empty_trash":
            with here.serving(cache_dir="off") as other:
                other.act("drop_table", table="t")
            wire.act("empty_trash", all=True)
        else:
            wire.act("drop_table", table="t", purge=action == "purge")
        assert here.entries() == []


def test_a_trim_keeps_the_files_of_a_commit_that_ends_meanwhile(here, monkeypatch):
    table, commit = here.create(people("a"), type="cow"), InflightCommit.commit
    context, results = table._context, []

    def commit_amid_trim(*arguments, **options):
        def load_and_commit():
            patch.undo()
            before = context.current()
            results.append(commit(*arguments, **options))
            return before

        with monkeypatch.context() as patch:
            patch.setattr(context, "current", load_and_commit)
            table.trim_caches()
        return results[0]

    monkeypatch.setattr(InflightCommit, "commit", commit_amid_trim)
    table.append(people(SECRET))
    assert here.holds(SECRET)


def test_files_that_a_compaction_superseded_are_dropped(here):
    table = here.create(SIX)
    table.upsert(SIX)
    table.compact()
    table.trim_caches()
    assert len({file.parent for file in here.entries()}) == 1
