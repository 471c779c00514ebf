"""What the metadata table's indexes save a new server: `python -m benchmarks.indexes`.

It runs against MinIO on loopback, which `make test-stores` installs, through a proxy that delays
each request. Both sides read the same data files: without the indexes, the table's properties
name no metadata table, so its commits have none to keep up either.
"""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.timing import Timing, print_table
from benchmarks.trips import make_trips, updates
from hudi_flight_engine import Table
from hudi_flight_engine.runtime.threads import concurrent_map
from hudi_flight_engine.timeline.table_properties import load_config, store_config
from tests.support.isolation import isolate_from_clouds
from tests.support.proxy import Proxy
from tests.support.server import Wire, serve_process
from tests.support.stores import running_minio

STATISTICS = {
    "hoodie.metadata.enable": "true",
    "hoodie.metadata.index.column.stats.enable": "true",
    "hoodie.metadata.index.partition.stats.enable": "true",
    "hoodie.parquet.small.file.limit": "0",
}
RECORD_INDEX = {"hoodie.metadata.record.index.enable": "true"}
ROWS_PER_FILE = 100
COMMITS = 10
STEP_ROWS = 1_000_000
UPSERTED_ROWS = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000, help="of the table that is filtered")
    parser.add_argument(
        "--rows", type=int, default=20_000_000, help="of the table that is upserted"
    )
    parser.add_argument(
        "--row-files", type=int, default=1000, help="the fewest files that hold them"
    )
    parser.add_argument("--delay", type=float, default=0.03, help="seconds for each request")
    parser.add_argument("--rounds", type=int, default=3, help="with the indexes; one without")
    parser.add_argument("--only", choices=["filter", "upsert"])
    parser.add_argument("--trace", action="store_true", help="list the requests with the indexes")
    options = parser.parse_args()

    isolate_from_clouds()
    lines = []
    with tempfile.TemporaryDirectory() as folder, running_minio(Path(folder)) as minio:
        for name, build in {"filter": prepare_filter, "upsert": prepare_upsert}.items():
            if options.only in (None, name):
                local, location = Path(folder, "t"), minio.location()
                title, call = build(local, options)
                move_to_store(local, location / "t")
                lines += compare(title, call, minio, location, options)
    print_table(["First call", "Indexes", "s", "Requests", "In sequence", "MB", "Speed-up"], lines)


def prepare_filter(folder, options):
    """Each commit gives each partition a file, and each file has its own stretch of `ts`."""
    partitions = options.files // COMMITS
    count = partitions * ROWS_PER_FILE
    cities = pa.array(np.arange(count) // ROWS_PER_FILE).cast(pa.string())
    schema = pa.schema({"ts": pa.int64(), "fare": pa.float64(), "city": pa.string()})
    table = Table.create(folder, schema, key="ts", partition_by="city", properties=STATISTICS)
    for commit in range(COMMITS):
        fares = np.random.default_rng(commit).random(count)
        table.append(pa.table([np.arange(count) + commit * count, fares, cities], schema=schema))
    first = count * COMMITS // 2 + ROWS_PER_FILE // 2

    def call(wire, _):
        found = wire.get(table="t", filter=f"ts BETWEEN {first} AND {first + ROWS_PER_FILE}")
        if sorted(found["ts"].to_pylist()) != list(range(first, first + ROWS_PER_FILE + 1)):
            raise SystemExit("the filter gave the wrong rows")

    return f"Filter on {len(table.file_slices()):,} files", call


def prepare_upsert(folder, options):
    """Keys are random, so that their ranges rule out no file."""
    sizes = [min(STEP_ROWS, options.rows - start) for start in range(0, options.rows, STEP_ROWS)]
    some = make_trips(sizes[0])
    file_bytes = some.nbytes * options.rows // some.num_rows // options.row_files
    properties = STATISTICS | RECORD_INDEX | {"hoodie.parquet.max.file.size": str(file_bytes)}
    table = Table.create(folder, some.schema, key="id", ordering="ts", properties=properties)
    steps = (make_trips(size, seed) for seed, size in enumerate(sizes))
    batches = (batch for step in steps for batch in step.to_batches())
    table.append(pa.RecordBatchReader.from_batches(some.schema, batches))

    def call(wire, number):
        rows = updates(some, UPSERTED_ROWS, number + 1)
        if wire.put(rows, table="t", operation="upsert")["num_updates"] != UPSERTED_ROWS:
            raise SystemExit("the upsert did not find its keys")

    return (
        f"Upsert {UPSERTED_ROWS} of {options.rows:,} rows in {len(table.file_slices()):,} files",
        call,
    )


def move_to_store(folder, location):
    storage = location.storage()

    def copy(file):
        storage.replace(file.relative_to(folder).as_posix(), file.read_bytes())

    files = [file for file in folder.rglob("*") if file.is_file() and "lock" not in file.name]
    concurrent_map(storage, copy, files)
    shutil.rmtree(folder)


def compare(title, call, minio, location, options):
    quick, slow = Timing(), Timing()
    for number in range(options.rounds):
        requests = first_call(quick, call, number, minio, location, options.delay)
    if options.trace:
        for start, end, request in sorted(requests, key=lambda one: one[0]):
            print(f"{start:.3f} {end:.3f} {request.received:8} {request}")

    storage = (location / "t").storage()
    properties = load_config(storage).properties
    store_config(
        storage, {name: properties[name] for name in properties if "metadata." not in name}
    )
    without = first_call(slow, call, options.rounds, minio, location, options.delay)
    return [
        [title, "without", slow, *traffic(without), ""],
        ["", "with", quick, *traffic(requests), f"{slow.median / quick.median:.1f}"],
    ]


def first_call(timing, call, number, minio, location, delay):
    """Returns each request with the seconds at which it began and ended."""
    requests = []

    def delayed(request):
        start = time.perf_counter()
        time.sleep(delay)
        reply = proxy.forward(request)
        requests.append((start - began, time.perf_counter() - began, request))
        return reply

    with Proxy(minio.port) as proxy:
        slowed = replace(location, options=replace(minio, port=proxy.port).options)
        with serve_process(*slowed.arguments(), "--no-maintenance", "--log-level=warning") as (
            _,
            url,
        ):
            wire = Wire(url)
            with wire.client:
                proxy.intercept, began = delayed, time.perf_counter()
                timing.measure(call, wire, number)
                return list(requests)


def traffic(requests):
    """How many there were, the most of them that did not overlap, and what they fetched."""
    in_sequence, free_at = 0, 0.0
    for start, end, _ in sorted(requests, key=lambda one: one[1]):
        if start >= free_at:
            in_sequence, free_at = in_sequence + 1, end
    fetched = sum(request.received for _, _, request in requests)
    return len(requests), in_sequence, f"{fetched / 1e6:.1f}"


if __name__ == "__main__":
    main()
