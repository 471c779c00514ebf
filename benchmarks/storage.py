"""Requests for each call, and what a slow store costs: `python -m benchmarks.storage`.

It runs against MinIO and the GCS emulator on loopback, which `make test-stores` installs, through a
counting proxy. Give `commits` to measure only what small commits cost.
"""

import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.timing import Timing, print_table
from benchmarks.trips import LAYOUT, make_trips, updates
from tests.support.isolation import isolate_from_clouds
from tests.support.proxy import OneWriteASecond
from tests.support.server import serving, trips
from tests.support.stores import running_fake_gcs, running_minio

SLICES = 200
ROWS_PER_SLICE = 100
DELAY_SECONDS = 0.03
ROUNDS = 5
LARGE_ROWS = 1_000_000
RESTARTS = 3
GCS_UPSERTS = 40


def main():
    isolate_from_clouds()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_minio(Path(folder)) as minio,
        minio.proxied() as (proxy, location),
    ):
        cache = Path(folder) / "cache"
        print_table(["Warm upsert", "Round trips", "Requests"], round_trips(proxy, location, cache))
        with running_fake_gcs(Path(folder)) as gcs:
            print_table(["Upserts on GCS", "s", "Lock writes each"], gcs_upserts(gcs))
        if sys.argv[1:] == ["commits"]:
            return
        with serving(location.uri, storage_options=location.options) as wire:
            for type in ("cow", "mor"):
                fill(wire, type)
        print_table(
            ["Cold read of 200 slices", "s", "s at +30 ms", "More"], slow_reads(proxy, location)
        )
        print_table(
            ["Call", "Requests", "Data files", "By method"], request_counts(proxy, location)
        )
        print_table(
            ["First call after a restart", "Disk cache", "Requests", "Data files", "MB", "s"],
            restarts(proxy, location, cache),
        )


def round_trips(proxy, location, cache):
    lines = []
    for type in ("cow", "mor"):
        with serving(location.uri, storage_options=location.options, cache_dir=cache) as wire:
            table = f"small_{type}"
            wire.create_trips(table, (1, "city1", 1, 1.0), type=type)
            upsert(wire, table)
            time.sleep(1)  # the lock's release follows the reply
            before = len(proxy.requests)
            depth = proxy.count_round_trips(partial(upsert, wire, table), 5 * DELAY_SECONDS)
            time.sleep(1)
            lines.append([type, depth, len(proxy.requests) - before])
    return lines


def gcs_upserts(gcs):
    """Servers upsert one row each, on a store that allows one write a second to a name."""

    def keep_upserting(pause, timing, wire, number):
        time.sleep(number * pause / 3)
        for _ in range(GCS_UPSERTS):
            timing.measure(upsert, wire, "t")
            time.sleep(pause)

    lines = []
    for num_servers, pause in [(1, 0), (1, 1.3), (3, 4), (3, 0)]:
        with gcs.proxied() as (proxy, location), ExitStack() as servers:
            start = partial(
                serving, location.uri, storage_options=location.options, maintenance=True
            )
            wires = [servers.enter_context(start()) for _ in range(num_servers)]
            wires[0].create_trips("t", (1, "city1", 1, 1.0))
            for wire in wires:
                upsert(wire, "t")
            proxy.intercept, timing = (limit := OneWriteASecond(proxy)), Timing()
            with ThreadPoolExecutor() as pool:
                list(pool.map(partial(keep_upserting, pause, timing), wires, count()))
            writes = sum(name.endswith("table_lock.json") for name in limit.written)
            label = f"{num_servers} at once, pausing {pause} s"
            lines.append([label, timing, f"{writes / (num_servers * GCS_UPSERTS):.1f}"])
    return lines


def fill(wire, type):
    """On merge-on-read, each slice gets a log too."""
    rows = [(n, f"city{n % SLICES}", 1, 1.0) for n in range(SLICES * ROWS_PER_SLICE)]
    wire.create_trips(type, *rows, type=type)
    wire.put(trips(*rows[:SLICES]), table=type, operation="upsert")


def delayed(proxy, request):
    time.sleep(DELAY_SECONDS)
    return proxy.forward(request)


def slow_reads(proxy, location):
    lines = []
    for type in ("cow", "mor"):
        quick, slow = Timing(), Timing()
        for timing, intercept in [(slow, partial(delayed, proxy)), (quick, proxy.forward)] * ROUNDS:
            proxy.intercept = intercept
            with serving(location.uri, storage_options=location.options) as wire:
                found = timing.measure(read, wire, type)
            assert found.num_rows == SLICES * ROWS_PER_SLICE
        lines.append([type, quick, slow, f"{slow.median - quick.median:.3f}"])
    return lines


def request_counts(proxy, location):
    calls = {"cold read": read, "warm read": read, "first upsert": upsert, "warm upsert": upsert}
    lines = []
    for type in ("cow", "mor"):
        with serving(location.uri, storage_options=location.options) as wire:
            for name, call in calls.items():
                requests = proxy.during(call, wire, type)
                data = sum(request.reads_data for request in requests)
                kinds = Counter(
                    "LIST" if "list-type" in one.target else one.method for one in requests
                )
                by_method = ", ".join(f"{number} {kind}" for kind, number in kinds.most_common())
                lines.append([f"{type}, {name}", len(requests), data, by_method])
    return lines


def restarts(proxy, location, cache):
    """The first calls of new servers on a slow store. An earlier one has made them all."""
    large = make_trips(LARGE_ROWS)
    (location / "large").create(large.schema, **LAYOUT).append(large)
    versions = count(1)

    def upsert_large(wire):
        wire.put(updates(large, 10, next(versions)), table="large", operation="upsert")

    calls = {
        "200 slices, read": lambda wire: read(wire, "mor"),
        "1M rows, read": lambda wire: read(wire, "large"),
        "1M rows, look up 1": lambda wire: wire.get(table="large", filter=f"id = '{large[0][7]}'"),
        "1M rows, upsert 10": upsert_large,
    }
    start = partial(serving, location.uri, storage_options=location.options)
    with start(cache_dir=cache) as wire:
        for call in calls.values():
            call(wire)
    proxy.intercept, lines = partial(delayed, proxy), []
    # With the cache first, or it would lack the logs that the other servers write.
    for label, folder in (("on", cache), ("off", "off")):
        for name, call in calls.items():
            timing = Timing()
            for _ in range(RESTARTS):
                before = len(proxy.requests)
                with start(cache_dir=folder) as wire:
                    timing.measure(call, wire)
            requests = proxy.requests[before:]
            data = [request.received for request in requests if request.reads_data]
            lines.append([name, label, len(requests), len(data), f"{sum(data) / 1e6:.1f}", timing])
    return sorted(lines, key=lambda line: line[:2])


def read(wire, table):
    return wire.get(table=table)


def upsert(wire, table):
    options = {"table": table, "operation": "upsert", "request_id": str(uuid.uuid4())}
    wire.put(trips((1, "city1", 2, 2.0)), **options)


if __name__ == "__main__":
    main()
