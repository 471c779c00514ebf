"""Many clients at once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from hudi_flight_engine import Table
from tests.support.server import command, serving, trips, tuples

CLIENTS = 8


def at_once(work):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(work, range(CLIENTS)))


@pytest.mark.parametrize("kind", ["mor", "cow"])
@pytest.mark.parametrize("servers", [1, 2])
def test_clients_upsert_the_same_new_keys(wire, warehouse, name, servers, kind):
    def rows(ts):
        return [(key, f"c{key % 3}", ts, float(ts)) for key in range(100)]

    wire.create_trips(name, type=kind)
    with serving(warehouse) as other:
        wires = [wire, other]
        results = at_once(
            lambda ts: wires[ts % servers].put(trips(*rows(ts)), table=name, operation="upsert")
        )
    assert sum(result["num_inserts"] for result in results) == 100
    assert wire.rows(name) == rows(CLIENTS - 1)


@pytest.mark.parametrize("create", [None, {}])
def test_calls_reach_the_engine_together_and_share_commits(wire, name, monkeypatch, create):
    def append_when_all_have_come(*arguments, **options):
        everyone.wait()
        return append(*arguments, **options)

    def put(key):
        request = {"operation": "append", "create": create, "request_id": f"call {key}"}
        return wire.put(trips((key, "sf", 1, 1.0)), table=name, **request)

    wire.create_trips(name)
    append, everyone = Table.append, Barrier(CLIENTS, timeout=60)
    monkeypatch.setattr(Table, "append", append_when_all_have_come)
    results = at_once(put)
    assert [result["num_inserts"] for result in results] == [1] * CLIENTS
    assert len({result["requested_time"] for result in results}) < CLIENTS
    assert len(wire.rows(name)) == CLIENTS


def test_two_servers_create_one_table_with_their_first_writes(wire, warehouse, name):
    rows = [(key, "sf", 1, 1.0) for key in range(CLIENTS)]
    request = {"table": name, "operation": "upsert", "create": {"key": ["id"]}}
    with serving(warehouse) as other:
        at_once(lambda key: [wire, other][key % 2].put(trips(rows[key]), **request))
    assert wire.rows(name) == rows


@pytest.mark.parametrize("version", [6, 9])
def test_a_held_upload_comes_after_the_checkpoint(wire, name, version):
    held, quick = (1, "sf", 1, 1.0), (2, "sf", 1, 2.0)
    wire.create_trips(name, table_version=version)
    writer, _ = wire.client.do_put(command(table=name, operation="upsert", rows=1), trips().schema)
    with writer:
        writer.write(trips(held))
        wire.put(trips(quick), table=name, operation="upsert")
        first = wire.get(table=name, query="incremental")
    checkpoint = first.schema.metadata[b"hudi.checkpoint"].decode()
    assert tuples(first) == [quick]
    assert wire.rows(name, query="incremental", start=checkpoint) == [held]


@pytest.mark.parametrize("version", [6, 9])
def test_an_inflight_write_is_never_read_and_goes_once_it_is_dead(wire, warehouse, name, version):
    folder, rows = warehouse / name, [(2, "sf", 1, 2.0), (3, "nyc", 1, 3.0)]
    failed = wire.create_trips(
        name, (0, "sf", 1, 0.0), (1, "nyc", 1, 1.0), type="cow", table_version=version
    )["requested_time"]
    next(folder.glob(f".hoodie/**/{failed}*.commit")).unlink()
    files = sorted(folder.glob("*/*.parquet"))
    files[0].write_bytes(b"PAR1")
    heartbeat = folder / ".hoodie" / ".heartbeat" / failed
    heartbeat.touch()

    with serving(warehouse) as restarted:
        for row in rows:
            restarted.put(trips(row), table=name, operation="upsert")
        for query in ("snapshot", "read_optimized"):
            assert restarted.rows(name, query=query) == rows
        # Version 6 holds back the commits that come after a pending one.
        assert restarted.rows(name, query="incremental") == ([] if version == 6 else rows)
        assert restarted.act("verify", table=name)["ok"]
    assert all(file.exists() for file in files)

    os.utime(heartbeat, (time.time() - 3600,) * 2)
    with serving(warehouse) as restarted:
        restarted.put(trips(rows[0]), table=name, operation="upsert")
        assert restarted.rows(name, query="incremental") == rows
    assert not any(file.exists() for file in files)
