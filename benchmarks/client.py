"""What the client adds to Arrow: `to_pandas` against a stock Flight read and Arrow's conversion."""

import argparse
import json
import subprocess
import tempfile

from pyarrow import flight

import hudi_flight
from benchmarks.timing import Timing, print_table
from benchmarks.trips import LAYOUT, make_trips
from tests.support.server import serve_process

MAX_OVERHEAD = 0.2
STOCK, OURS = "Stock `DoGet`, then `Table.to_pandas`", "`scan().to_pandas()`"
FETCH, CONVERT = "`scan().to_arrow()`", "`Table.to_pandas` alone"


def measure(url, table, count, rounds):
    """Time the methods in turn, so that a change in the machine's load touches all of them."""
    ticket, rows = flight.Ticket(json.dumps({"table": table.name})), table.scan().to_arrow()
    with flight.connect(url) as stock:
        methods = {
            STOCK: lambda: len(stock.do_get(ticket).read_all().to_pandas()),
            OURS: lambda: len(table.scan().to_pandas()),
            FETCH: lambda: len(table.scan().to_arrow()),
            CONVERT: lambda: len(rows.to_pandas()),
            "`scan().to_batches()`": lambda: sum(map(len, table.scan().to_batches())),
        }
        timings = {name: Timing() for name in methods}
        for is_warm in [False] + [True] * rounds:
            for name, method in methods.items():
                if (found := timings[name].measure(method) if is_warm else method()) != count:
                    raise SystemExit(f"{name} gave {found} rows, not {count}")
    return timings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        serve_process(folder, "--no-maintenance", stderr=subprocess.DEVNULL) as (_, url),
        hudi_flight.connect(url, progress=False) as db,
    ):
        table = db.create_table("trips", make_trips(arguments.rows), **LAYOUT)
        timings = measure(url, table, arguments.rows, arguments.rounds)
    print_table([f"{arguments.rows:,} rows", "Seconds"], timings.items())
    ours, own = timings[OURS].median, timings[FETCH].median + timings[CONVERT].median
    for name, base in [("a stock read and", timings[STOCK].median), ("`to_arrow` and", own)]:
        outcome = "met" if ours / base - 1 < MAX_OVERHEAD else "MISSED"
        print(f"`to_pandas` adds {ours / base - 1:+.0%} to {name} Arrow's conversion: {outcome}")


if __name__ == "__main__":
    main()
