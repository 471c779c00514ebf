"""Requests for each call, and what a slow store costs: `python -m benchmarks.storage`.

It runs against MinIO on loopback, which `make test-stores` installs, through a counting proxy.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.timing import Timing, print_table
from tests.support.isolation import isolate_from_clouds
from tests.support.server import serving, trips
from tests.support.stores import running_minio

SLICES = 200
ROWS_PER_SLICE = 100
DELAY_SECONDS = 0.03
ROUNDS = 5


def main():
    isolate_from_clouds()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_minio(Path(folder)) as minio,
        minio.proxied() as (proxy, location),
    ):
        with serving(location.uri, storage_options=location.options) as wire:
            for type in ("cow", "mor"):
                fill(wire, type)
        print_table(
            ["Cold read of 200 slices", "s", "s at +30 ms", "More"], slow_reads(proxy, location)
        )
        print_table(
            ["Call", "Requests", "Data files", "By method"], request_counts(proxy, location)
        )


def fill(wire, type):
    """On merge-on-read, each slice gets a log too."""
    rows = [(n, f"city{n % SLICES}", 1, 1.0) for n in range(SLICES * ROWS_PER_SLICE)]
    wire.create_trips(type, *rows, type=type)
    wire.put(trips(*rows[:SLICES]), table=type, operation="upsert")


def slow_reads(proxy, location):
    def delayed(request):
        time.sleep(DELAY_SECONDS)
        return proxy.forward(request)

    lines = []
    for type in ("cow", "mor"):
        quick, slow = Timing(), Timing()
        for timing, intercept in [(slow, delayed), (quick, proxy.forward)] * ROUNDS:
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
                by_method = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
                lines.append([f"{type}, {name}", len(requests), data, by_method])
    return lines


def read(wire, table):
    return wire.get(table=table)


def upsert(wire, table):
    wire.put(trips((1, "city1", 2, 2.0)), table=table, operation="upsert")


if __name__ == "__main__":
    main()
