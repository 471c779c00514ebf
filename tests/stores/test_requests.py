"""What calls cost, counted at a proxy."""

import json
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import flight

from hudi_flight_engine import Runtime
from hudi_flight_engine.commit.lock import LOCK_FILE
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.format.file_names import MARKER_FOLDER
from hudi_flight_engine.read import decoder
from tests.support.deferred import finish_deferred_work
from tests.support.proxy import OneWriteASecond
from tests.support.server import command, serving, trips
from tests.support.tables import PARTITIONED, SCHEMA, read, rows

pytestmark = pytest.mark.stores


def beyond_data(requests):
    return [str(request) for request in requests if not request.reads_data]


def in_partitions(count, value):
    return rows(*((n, 1, value, f"p{n}") for n in range(count)), schema=PARTITIONED)


@pytest.fixture
def cold():
    with Runtime(workers=2) as runtime:
        yield runtime


@pytest.mark.parametrize("type", ["cow", "mor"])
def test_warm_calls_through_a_server(proxied, type):
    proxy, location = proxied
    with serving(location.uri, storage_options=location.options) as wire:
        wire.create_trips("a.t", *((n, f"city{n}", 1, 1.0) for n in range(12)), type=type)

        def upsert():
            wire.put(trips((1, "city1", 2, 2.0)), table="a.t", operation="upsert")

        upsert()
        writing = list(map(str, proxy.during(upsert)))
        assert len(writing) <= 25, "\n".join(writing)

        (endpoint,) = wire.client.get_flight_info(command(table="a.t")).endpoints
        for ticket in (flight.Ticket("a.t"), endpoint.ticket):
            reading = proxy.during(lambda one: wire.client.do_get(one).read_all(), ticket)
            assert len(beyond_data(reading)) <= 2, beyond_data(reading)


def test_a_warm_upsert_is_six_round_trips_deep(proxied):
    proxy, location = proxied
    table = location.create(PARTITIONED, key="id", partition_by="p")
    table.upsert(in_partitions(3, "a"))

    def count(value):
        upsert = partial(table.upsert, in_partitions(3, value), request_id=value)
        return proxy.count_round_trips(upsert, delay=0.2)

    # On a busy machine, a request may start so late that it seems to wait for another.
    assert any(count(value) <= 6 for value in "bcde")


def test_writers_share_a_store_that_allows_one_write_a_second(fake_gcs):
    def write(table, key):
        for ts in (2, 3):
            table.upsert(rows((key, ts, "new")))

    with fake_gcs.proxied() as (proxy, location), Runtime() as runtime:
        location.create(SCHEMA, key="id", runtime=runtime)
        tables = [location.open(runtime=runtime) for _ in range(3)]
        for key, table in enumerate(tables):
            table.upsert(rows((key, 1, "old")))
        proxy.intercept = limit = OneWriteASecond(proxy)
        with ThreadPoolExecutor() as pool:
            list(pool.map(write, tables, range(3)))
        assert read(tables[0]) == [(key, 3, "new") for key in range(3)]
        assert sum(name.endswith(LOCK_FILE) for name in limit.written) < 2 * 6


def test_the_proxy_and_the_location_wait_for_what_follows_a_reply(proxied):
    proxy, location = proxied
    table = location.create(SCHEMA, key="id")
    table.upsert(rows((1, 1, "a")))
    table.upsert(rows((1, 2, "b")))
    assert proxy.during(finish_deferred_work) == []
    table.upsert(rows((1, 3, "c")))
    storage = location.storage()
    assert json.loads(storage.read(LOCK_FILE))["expired"]
    assert storage.paths_under(MARKER_FOLDER) == []


def test_a_process_that_ends_after_a_write_releases_the_lock(emulator):
    location = emulator.location()
    location.create(SCHEMA, key="id")
    program = f"""
import pyarrow as pa
from hudi_flight_engine import Table
table = Table.open({location.uri!r}, storage_options={location.options!r})
for ts in (1, 2):
    table.upsert(pa.table({{"id": [1], "ts": [ts], "v": ["a"]}}))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert json.loads(location.storage().read(LOCK_FILE))["expired"]
    assert location.storage().paths_under(MARKER_FOLDER) == []


def test_tables_of_one_store_share_one_probe(proxied):
    proxy, location = proxied
    (location / "a").storage().check_safe_to_write()
    assert proxy.requests
    assert proxy.during((location / "b").storage().check_safe_to_write) == []


def test_deletes_go_in_bulk(proxied):
    proxy, location = proxied
    assert len(proxy.during(lambda: location.storage().delete(map(str, range(100))))) == 1


def test_each_small_file_is_fetched_once(proxied, cold):
    proxy, location = proxied
    table = location.create(PARTITIONED, key="id", partition_by="p")
    for value in "abc":
        table.upsert(in_partitions(3, value))
    requests = proxy.during(lambda: read(location.open(runtime=cold)))
    fetches = Counter(request.target for request in requests if request.reads_data)
    assert list(fetches.values()) == [1] * 9
    assert "HEAD" not in {request.method for request in requests}


def test_logs_are_read_with_no_cache_at_all(minio):
    location = minio.location()
    table = location.create(SCHEMA, key="id")
    table.upsert(rows((1, 1, "a"), (2, 1, "a")))
    table.upsert(rows((1, 2, "b")))
    with Runtime(memory_limit=16) as runtime:
        assert read(location.open(runtime=runtime)) == [(1, 2, "b"), (2, 1, "a")]


def large_rows():
    noise = np.random.default_rng(0).random((4, 140_000))
    nested = pa.StructArray.from_arrays([pa.array(noise[2]), pa.array(noise[3])], ["x", "y"])
    return pa.table({"a": noise[0], "ab": noise[1], "s": nested})


@pytest.mark.parametrize("columns", [["a"], ["s"], ["a", "ab", "s"]])
def test_a_large_file_is_read_by_ranges(proxied, cold, columns):
    proxy, location = proxied
    data = large_rows()
    location.create(data.schema, type="cow").append(data)
    scan = location.open(runtime=cold).scan(columns=columns)
    requests = proxy.during(scan.to_arrow)
    assert len(requests) == 3  # the footer, and one for each row group
    assert sum(request.received for request in requests) < 1.3 * data.select(columns).nbytes
    order = pc.sort_indices
    found, wanted = scan.to_arrow().flatten(), data.select(columns).flatten()
    assert found.take(order(found[0])) == wanted.take(order(wanted[0]))


def test_a_footer_longer_than_the_first_fetch(minio, cold, monkeypatch):
    location, data = minio.location(), large_rows()
    location.create(data.schema, type="cow").append(data)
    monkeypatch.setattr(decoder, "_FOOTER_GUESS_BYTES", 100)
    assert location.open(runtime=cold).scan().to_arrow().num_rows == data.num_rows


def test_a_large_file_that_is_cut_short_or_missing(minio, cold):
    location, data = minio.location(), large_rows()
    location.create(data.schema, type="cow").append(data)
    storage = location.storage()
    (name,) = (name for name in storage.names("") if name.endswith(".parquet"))
    storage.replace(name, storage.read(name)[:1000])
    with pytest.raises(CorruptError, match="cut short"):
        location.open(runtime=cold).scan().to_arrow()
    storage.delete([name])
    with pytest.raises(CorruptError, match="missing"):
        location.open(runtime=cold).scan().to_arrow()


def meet_at(proxy, count, is_wanted):
    """Holds the first wanted requests until `count` are there at once."""
    meeting, met = threading.Barrier(count, timeout=8), threading.Event()

    def intercept(request):
        if is_wanted(request) and not met.is_set():
            meeting.wait()
            met.set()
        return proxy.forward(request)

    proxy.intercept = intercept
    return met


@pytest.mark.parametrize("call", [read, lambda table: table.upsert(in_partitions(16, "b"))])
def test_many_slices_are_fetched_at_once(proxied_s3, cold, call):
    proxy, location = proxied_s3
    location.create(PARTITIONED, key="id", partition_by="p").upsert(in_partitions(16, "a"))
    # A write looks at the first file alone, to learn how keys are spelled.
    met = meet_at(proxy, 15, lambda request: request.reads_data and "p0/" not in request.target)
    call(location.open(runtime=cold))
    assert met.is_set()


def test_many_files_are_written_at_once(proxied_s3, cold):
    proxy, location = proxied_s3
    table = location.create(PARTITIONED, key="id", partition_by="p", runtime=cold)
    met = meet_at(proxy, 16, lambda request: request.body.startswith(b"PAR1"))
    table.upsert(in_partitions(16, "a"))
    assert met.is_set()


@pytest.mark.parametrize("kind", [".deltacommit", ".log."])
def test_the_commits_and_logs_of_a_cold_table_are_fetched_at_once(proxied_s3, cold, kind):
    proxy, location = proxied_s3
    table = location.create(SCHEMA, key="id")
    for ts in range(5):
        table.upsert(rows((1, ts, "a")))
    met = meet_at(proxy, 4, lambda request: kind in request.target)
    assert read(location.open(runtime=cold)) == [(1, 4, "a")]
    assert met.is_set()
