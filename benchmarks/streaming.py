"""A stream of upserts, half of them new keys, with 1 s commits and maintenance on.

It needs Linux, and about 50 GB in the temporary directory, since an hour of history stays in place.
"""

import argparse
import os
import re
import tempfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import hudi_flight
from benchmarks.timing import print_table
from benchmarks.trips import LAYOUT, make_trips
from tests.support.server import serve_process

HALF = 10_000
"""A batch has this many new keys, and as many updates."""
TEMPLATE = make_trips(2 * HALF)
_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
_SCRAMBLERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)


def row_numbers(number):
    """The rows of a batch. Updates go to keys from the whole table."""
    first = number * HALF
    old = np.random.default_rng(number).integers(0, first + HALF, HALF)
    return np.concatenate([old, np.arange(first, first + HALF)])


def batch(number):
    """A key follows from its row's number."""
    rows = row_numbers(number)
    digests = (rows.astype(np.uint64)[:, None] * _SCRAMBLERS).byteswap().view(np.uint8)[:, :12]
    text = pa.py_buffer(np.ascontiguousarray(_HEX_PAIRS[digests]))
    keys = pa.FixedSizeBinaryArray.from_buffers(pa.binary(24), len(rows), [None, text])
    changed = {
        "id": keys.cast(pa.binary()).cast(pa.string()),
        "ts": pa.array(np.full(len(rows), number)),
        "city": TEMPLATE["city"].take(rows % HALF),
    }
    columns = dict(zip(TEMPLATE.column_names, TEMPLATE.columns, strict=True))
    return pa.table(columns | changed)


def check(table, count):
    """Each key is there once, from the last batch that had it."""
    versions = np.zeros(count * HALF, np.int32)
    for number in range(count):
        versions[row_numbers(number)] = number
    found = np.zeros(count, np.int64)
    for rows in table.scan(columns=["ts"]).to_batches():
        found += np.bincount(pc.cast(rows["ts"], pa.int64()), minlength=count)
    if not np.array_equal(found, np.bincount(versions, minlength=count)):
        raise SystemExit(f"the table's {found.sum():,} rows are not those that were sent")


class Meter:
    def __init__(self, process):
        self._folder = Path("/proc", str(process.pid))
        self.start = self._last = time.monotonic()
        self._rows, self._commits, self._cpu = 0, 0, self._cpu_seconds()
        self.lines = []
        self.peak_mib = 0

    @property
    def seconds_since_sample(self):
        return time.monotonic() - self._last

    def sample(self, rows, commits, backlog):
        now, cpu, status = time.monotonic(), self._cpu_seconds(), self._read("status")
        memory = [
            int(re.search(rf"{name}:\s*(\d+)", status)[1]) // 1024 for name in ("VmRSS", "VmHWM")
        ]
        (self._folder / "clear_refs").write_text("5")  # resets the peak
        self.peak_mib = max(self.peak_mib, *memory)
        seconds = now - self._last
        rate, cores = (rows - self._rows) / seconds, (cpu - self._cpu) / seconds
        gap = seconds / max(1, commits - self._commits)
        figures = f"{now - self.start:.0f}", f"{rate:,.0f}", f"{gap:.2f}", f"{cores:.2f}"
        self.lines.append([*figures, *memory, backlog])
        self._last, self._rows, self._commits, self._cpu = now, rows, commits, cpu

    def _cpu_seconds(self):
        return sum(map(int, self._read("stat").split()[13:15])) / os.sysconf("SC_CLK_TCK")

    def _read(self, name):
        return (self._folder / name).read_text()


def run(table, meter, seconds, rate):
    """Returns the number of batches, once all are acknowledged."""

    def sample():
        rows = (stream.acknowledged or 0) * 2 * HALF
        meter.sample(rows, len(acknowledgements) - 1, table.describe().backlog["log_files"])

    count, acknowledgements = 0, {None}
    with table.stream("benchmark", commit_interval_ms=1000) as stream:
        while (elapsed := time.monotonic() - meter.start) < seconds:
            if rate:
                time.sleep(max(0, count * 2 * HALF / rate - elapsed))
            stream.write(batch(count))
            count += 1
            acknowledgements.add(stream.acknowledged)
            if meter.seconds_since_sample >= 60 and elapsed < seconds - 10:
                sample()
    sample()
    return count


def commit_gaps(table):
    """The seconds from each commit of the stream to the next."""
    upserts = (one for one in table.history(archived=True) if one.operation == "upsert")
    times = [datetime.strptime(f"{one.completion_time}Z", "%Y%m%d%H%M%S%f%z") for one in upserts]
    return np.diff([one.timestamp() for one in times])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--rate", type=int, default=200_000, help="rows a second; 0 for no limit")
    parser.add_argument("--memory-limit", type=int, default=2048, help="in MiB")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as warehouse,
        serve_process(warehouse, "--memory-limit", f"{options.memory_limit}MiB") as (process, url),
        hudi_flight.connect(url) as connection,
    ):
        table = connection.create_table("trips", TEMPLATE.schema, **LAYOUT)
        meter = Meter(process)
        count = run(table, meter, options.seconds, options.rate)
        seconds = time.monotonic() - meter.start
        gaps = commit_gaps(table)
        check(table, count)
    header = ["Until second", "Rows a second", "Seconds a commit", "Server cores"]
    print_table([*header, "Resident MiB", "Peak MiB", "Logs"], meter.lines)
    rows, (median, high, most) = count * 2 * HALF, np.percentile(gaps, [50, 95, 100])
    print(f"{rows:,} rows in {seconds:.1f} s: {rows / seconds:,.0f} a second")
    print(f"Seconds between commits: median {median:.2f}, 95% {high:.2f}, most {most:.2f}")
    share = meter.peak_mib / options.memory_limit
    print(f"Peak memory: {meter.peak_mib:,} MiB, {share:.2f} times the limit; the target is 1.25")
    print(f"The table's {count * HALF:,} rows are right.")


if __name__ == "__main__":
    main()
