import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import hudi_flight
from tests.processes.control import lock_claim, pending, stop_when
from tests.support.server import serve_process
from tests.support.stores import StoreLocation

pytestmark = pytest.mark.processes

LAYOUT = {"key": "id", "partition_by": "city", "ordering": "ts"}


def rows(count, ts):
    ids = np.arange(count)
    return pa.table({"id": ids, "city": ids % 10, "ts": np.full(count, ts)})


def contents(table, **request):
    return table.scan(**request).to_arrow().sort_by("id")


def test_clients_upsert_the_same_new_keys_through_two_servers(location):
    def upsert(ts):
        with hudi_flight.connect([first, second][ts % 2]) as client:
            return client.table("trips").upsert(rows(100, ts)).num_inserts

    with (
        serve_process(*location.arguments()) as (_, first),
        serve_process(*location.arguments()) as (_, second),
        hudi_flight.connect(first) as db,
        ThreadPoolExecutor(8) as pool,
    ):
        table = db.create_table("trips", rows(0, 0).schema, **LAYOUT)
        assert sum(pool.map(upsert, range(8))) == 100
        assert contents(table) == rows(100, 7)


@pytest.mark.parametrize("version", [6, 9])
def test_a_compaction_that_was_killed_midway_needs_no_repair(tmp_path, version):
    count, folder = 50_000, StoreLocation(str(tmp_path / "trips"), {})

    def has_written_a_file():
        files = [tmp_path.glob(f"trips/*/*_{one.requested_time}.*") for one in pending(observer)]
        return any(map(list, files)) and not lock_claim(folder).until

    with (
        ThreadPoolExecutor(1) as pool,
        serve_process(tmp_path) as (process, url),
        hudi_flight.connect(url, retries=0) as db,
    ):
        table = db.create_table("trips", rows(count, 1), table_version=version, **LAYOUT)
        checkpoint = table.upsert(rows(count, 2)).completion_time
        observer, compacting = folder.open(), pool.submit(table.compact)
        stop_when(process, has_written_a_file)
        process.kill()
        assert isinstance(compacting.exception(), hudi_flight.TransportError)

    expected = pa.concat_tables([rows(1, 3), rows(count, 2)[1:]])
    with serve_process(tmp_path) as (_, url), hudi_flight.connect(url) as db:
        table = db.table("trips")
        table.upsert(rows(1, 3))
        assert contents(table) == expected
        assert contents(table, query="incremental", start=checkpoint) == rows(1, 3)
        table.compact()
        assert contents(table, query="read_optimized") == expected
        assert pending(observer) == []
        assert table.verify().findings == ()


@pytest.mark.parametrize("kind", ["mor", "cow"])
def test_a_full_disk_is_a_storage_error_that_loses_nothing_and_heals(tmp_path, kind):
    """A limit on the size of the server's files stops first the lock, then the data."""
    with (
        serve_process(tmp_path, "--no-maintenance") as (process, url),  # so only writes commit
        hudi_flight.connect(url, retries=0) as db,
    ):
        table = db.create_table("trips", rows(100, 0), type=kind, **LAYOUT)
        usual, hard = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        for ts, limit in enumerate([0, 100, 1000, 10_000], start=1):
            before = contents(table)
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, hard))
            with pytest.raises(hudi_flight.StorageError) as caught:
                table.upsert(rows(10_000, ts))
            assert str(tmp_path) not in str(caught.value)
            assert contents(table) == before

            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (usual, hard))
            table.upsert(rows(10_000, ts), request_id=caught.value.request_id)
            assert contents(table) == rows(10_000, ts)
        assert [one.state for one in table.history(pending=True)] == ["completed"] * 6
        assert table.verify().findings == ()
