"""Derived files as a cache: races, crashes, cleaning, erasure, and tables that are read-only."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import NotFoundError, StorageError
from hudi_flight_engine.spi import AccessDeniedError, clean_iceberg_folder
from hudi_flight_engine.storage.local import LocalStorage
from tests.engine.iceberg.reader import IcebergTable, local
from tests.support.clock import SimulatedClock
from tests.support.tables import create, records, rewrite, rows

ROOT = "t/.hoodie/.flight/iceberg"
WRITES = ("create", "replace", "touch", "swap", "delete", "delete_folder")


class InterceptedStorage(LocalStorage):
    """Calls `before` ahead of each write, with its kind and path."""

    def __init__(self, folder, before):
        super().__init__(folder)
        for kind in WRITES:
            setattr(self, kind, self._intercepted(kind, getattr(self, kind), before))

    @staticmethod
    def _intercepted(kind, write, before):
        def intercepted(path, *arguments, **options):
            before(kind, path)
            return write(path, *arguments, **options)

        return intercepted


def refuse(kind, path):
    raise AccessDeniedError(f"cannot write {path}: Read-only file system")


@pytest.fixture
def clock():
    with SimulatedClock(ago=timedelta(days=3)) as clock:
        yield clock


@pytest.fixture
def table(tmp_path, clock):
    table = create(tmp_path, runtime=clock.runtime())
    table.upsert(rows((1, 0, "a"), (2, 0, "b"), (3, 0, "c")))
    table.upsert(rows((2, 1, "secret")))
    return table


def parquet_files(folder):
    return sorted(folder.rglob("*.parquet"))


def has_secret(folder):
    files = (path for path in parquet_files(folder) if path.name.startswith("data-"))
    return any("secret" in pq.read_table(path)["v"].to_pylist() for path in files)


def check(table, **options):
    iceberg = IcebergTable(table.export_iceberg(**options))
    assert iceberg.rows() == records(table.scan())
    return iceberg


def clean_for(minutes, clock, table, **options):
    """Clean as a server does."""
    for _ in range(minutes // 10):
        clock.advance(minutes=10)
        table.clean_iceberg_files(**options)


def test_servers_that_race_agree(tmp_path):
    table = create(tmp_path)
    for ts in range(6):
        table.upsert(rows((ts, ts, "new"), (0, ts, "changed")))
    with ThreadPoolExecutor(4) as threads:
        found = set(threads.map(lambda _: Table.open(tmp_path / "t").export_iceberg(), range(4)))
    assert found == {table.export_iceberg()}
    check(table)


def test_a_crash_at_any_write_leaves_nothing_wrong(tmp_path, table, clock):
    for crash_at in count():
        writes = count()

        def crash(kind, path, writes=writes, crash_at=crash_at):
            if next(writes) >= crash_at:
                raise StorageError("the server died")

        shutil.rmtree(tmp_path / ROOT, ignore_errors=True)
        try:
            Table(InterceptedStorage(tmp_path / "t", crash), clock.runtime()).export_iceberg()
            break
        except StorageError:
            check(Table.open(tmp_path / "t", runtime=clock.runtime()))
    assert crash_at > 8


def test_a_reader_keeps_its_files_for_an_hour_and_then_they_go(table, clock):
    reader, expected = check(table), records(table.scan())
    for _ in range(6):
        rewrite(table, 4, start=len(table.timeline()))
        check(table)
        clean_for(10, clock, table)
        assert reader.rows() == expected
    for _ in range(5):
        check(table)
        clean_for(10, clock, table)
    assert not local(reader.snapshots[-1]["manifest-list"]).exists()
    iceberg = check(table)
    assert all(iceberg.rows(at) for at in range(10))


def test_a_file_that_comes_back_into_use_gets_a_new_hour(table, clock):
    table.compact()
    check(table)
    rewrite(table, 11, start=1)
    check(table)
    clean_for(70, clock, table)
    table.delete_where("id = 1")  # so only the base file has live rows, as at first
    reader, expected = check(table), records(table.scan())
    rewrite(table, 11, start=20)
    clean_for(60, clock, table)
    assert reader.rows() == expected


def test_a_static_file_lasts_until_an_hour_after_the_table_changes(tmp_path, table, clock):
    check(table)
    table.upsert(rows((3, 1, "d")))
    reader, expected = check(table, static=True), records(table.scan())
    other = Table.open(tmp_path / "t", runtime=clock.runtime())
    clean_for(300, clock, other)
    rewrite(table, 1, start=5)
    clean_for(60, clock, other)
    assert reader.rows() == expected
    clean_for(30, clock, other)
    assert not parquet_files(tmp_path / ROOT)
    check(table)


def test_files_that_someone_deleted_are_made_again(tmp_path, table):
    check(table)
    shutil.rmtree(tmp_path / ROOT)
    check(table)
    parquet_files(tmp_path / ROOT)[0].unlink()
    table.clean_iceberg_files()
    check(table)


def test_a_table_that_nobody_exports_gets_no_files(tmp_path, table):
    table.clean_iceberg_files()
    table.erase("id = 2")
    assert not (tmp_path / ROOT).exists()


def test_a_moved_table_gets_its_new_paths(tmp_path, table, clock):
    check(table)
    (tmp_path / "t").rename(tmp_path / "u")
    moved = Table.open(tmp_path / "u", runtime=clock.runtime())
    check(moved)
    with pytest.raises(NotFoundError):
        table.export_iceberg()
    assert not (tmp_path / "t").exists()
    clean_for(100, clock, moved)
    assert len(list((tmp_path / "u").rglob("*.metadata.json"))) == 1


def test_erase_reaches_the_files_and_every_server_notices(tmp_path, table, clock):
    other = Table.open(tmp_path / "t", runtime=clock.runtime())
    check(other)
    assert has_secret(tmp_path / ROOT)
    table.erase("id = 2")
    assert not parquet_files(tmp_path / ROOT)
    assert len(check(other).snapshots) == 1
    assert not has_secret(tmp_path / ROOT)


def test_an_export_that_an_erasure_overtakes_leaves_no_erased_row(tmp_path, table, clock):
    erased = []

    def erase_once(kind, path):
        if "/data-" in str(path) and not erased:
            erased.append(table.erase("id = 2"))

    check(Table(InterceptedStorage(tmp_path / "t", erase_once), clock.runtime()))
    assert erased
    assert not has_secret(tmp_path / ROOT)


def test_a_read_only_table_is_served_from_another_folder(tmp_path, table, clock):
    runtime, folder = clock.runtime(), tmp_path / "derived"
    read_only = Table(InterceptedStorage(tmp_path / "t", refuse), runtime)
    with pytest.raises(AccessDeniedError):
        read_only.export_iceberg()
    check(read_only, fallback=folder)
    assert has_secret(folder)
    assert not (tmp_path / ROOT).exists()

    table.erase("id = 2")
    clean_for(10, clock, read_only, fallback=folder)
    assert not has_secret(folder)

    table.upsert(rows((1, 1, "again")))
    check(read_only, fallback=folder)
    (folder / "the operator's").mkdir()
    clean_iceberg_folder(folder, None, runtime)
    assert parquet_files(folder)
    clock.advance(hours=25)
    clean_iceberg_folder(folder, None, runtime)
    assert not parquet_files(folder)
    assert (folder / "the operator's").exists()


def test_a_table_that_may_be_written_keeps_its_own_files(tmp_path, table):
    check(table, fallback=tmp_path / "derived")
    assert not (tmp_path / "derived").exists()
