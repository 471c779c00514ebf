"""`hudi-flight load` of a clean CSV file, against pyarrow's read plus our append. Needs Linux."""

import argparse
import os
import resource
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import pyarrow.csv

import hudi_flight
from benchmarks.timing import Timing, print_table
from benchmarks.trips import check_same, make_trips
from tests.support.server import COMMAND, serve_process

TARGET = 2.0
PIECE_ROWS = 100_000
CHECKED = "rider >= 'rider-49'"
"""About 2% of the rows, which are compared value by value."""
BASELINE = "pyarrow's read plus append"


def write_csv(path, megabytes):
    pieces = 0
    with pyarrow.csv.CSVWriter(path, make_trips(1).schema) as writer:
        while path.stat().st_size < megabytes * 1e6:
            writer.write_table(make_trips(PIECE_ROWS, seed=pieces))
            pieces += 1
    return pieces * PIECE_ROWS


def cpu_seconds(server):
    """Of this process, the commands that it ran, and the server."""
    ticks = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    own = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(sum(usage[:2]) for usage in own) + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def compare(folder, megabytes, repeats):
    path = folder / "trips.csv"
    count = write_csv(path, megabytes)
    schema = make_trips(1).schema
    walls, cpus = defaultdict(Timing), defaultdict(Timing)
    with (
        serve_process(folder / "warehouse", "--no-maintenance", "--log-level", "warning") as (
            server,
            url,
        ),
        hudi_flight.connect(url) as db,
    ):

        def command(*flags):
            line = [COMMAND, "load", "trips", path, "--url", url, *flags]
            subprocess.run(line, check=True, stdout=subprocess.DEVNULL)

        methods = {
            BASELINE: lambda: db.table("trips").append(pyarrow.csv.read_csv(path)),
            "load": command,
            "load --create": lambda: command("--create"),
        }
        expected = None
        for _ in range(repeats):
            for name, work in methods.items():
                if "--create" not in name:
                    db.create_table("trips", schema)
                before = cpu_seconds(server)
                walls[name].measure(work)
                cpus[name].seconds.append(cpu_seconds(server) - before)
                sample = db.table("trips").scan(filter=CHECKED).to_arrow()
                expected = sample if expected is None else expected
                check_same(sample, expected, "pyarrow")
                if db.table("trips").history()[-1].num_inserts != count:
                    raise SystemExit(f"{name} did not store {count:,} rows")
                db.drop_table("trips", purge=True)
    print(f"{path.stat().st_size / 1e6:,.0f} MB, {count:,} rows\n")
    return walls, cpus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        walls, cpus = compare(Path(folder), arguments.megabytes, arguments.repeats)
    ratios = {name: wall.median / walls[BASELINE].median for name, wall in walls.items()}
    rows = [[name, walls[name], cpus[name], f"{ratio:.2f}"] for name, ratio in ratios.items()]
    print_table(["", "Seconds", "CPU seconds", "Times the first"], rows)
    outcome = "met" if max(ratios.values()) <= TARGET else "missed"
    print(f"The target, at most {TARGET:g} times, is {outcome}. A load includes Python's start.")


if __name__ == "__main__":
    main()
