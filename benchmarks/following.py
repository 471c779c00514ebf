"""How soon a follower sees a commit, and what idle followers cost a writer."""

import argparse
import json
import multiprocessing
import queue
import statistics
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress

import numpy as np
import pyarrow as pa
from pyarrow import flight

import hudi_flight
from benchmarks.timing import print_table
from tests.support.server import serve_process

PARTITIONS = 4
BATCH = 100
PAUSE_SECONDS = 0.05
SETTLING_SECONDS = 0.6
ROUNDS = 2


def rows(ids, ts):
    fares = np.random.default_rng(ts).random(len(ids))
    cities = pa.array(ids % PARTITIONS).cast(pa.string())
    return pa.table({"id": ids, "city": cities, "ts": np.full(len(ids), ts), "fare": fares})


class Writer:
    """Each commit updates random rows of one partition, and may add or delete as many."""

    def __init__(self, db, name, size):
        self._size, self._ts = size, 0
        data = rows(np.arange(size), 0)
        self.table = db.create_table(name, data, key="id", partition_by="city", ordering="ts")

    def commit(self, also=None):
        self._ts += 1
        chosen = np.random.default_rng(self._ts).choice(self._size // PARTITIONS, BATCH, False)
        if also == "inserts":
            chosen[::2] = self._size + self._ts * BATCH + np.arange(BATCH // 2)
        data = rows(chosen * PARTITIONS + self._ts % PARTITIONS, self._ts)
        deleted = (np.arange(BATCH) % 2 == 0) & (also == "deletes")
        return self.table.upsert(data.append_column("_hoodie_is_deleted", pa.array(deleted)))


def delays(writer, query, also, commits):
    """Milliseconds from each acknowledgement until the follower has all the commit's rows."""
    arrivals = queue.SimpleQueue()
    start = writer.table.describe().checkpoint

    def follow():
        seen = 0
        with closing(writer.table.follow(start, query=query)) as increments:
            for increment in increments:
                arrivals.put((increment.checkpoint, time.perf_counter()))
                seen += increment.rows.num_rows > 0
                if seen > commits:
                    return

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    found = []
    for _ in range(commits + 1):
        time.sleep(PAUSE_SECONDS)
        committed, acknowledged = writer.commit(also).completion_time, time.perf_counter()
        checkpoint = ""
        while checkpoint < committed:
            checkpoint, arrived = arrivals.get(timeout=30)
        found.append(1000 * (arrived - acknowledged))
    follower.join()
    return found[1:]  # the first one includes connecting


def run_followers(url, pipe):
    """Followers are other programs, so they have a process of their own."""

    def drain(reader):
        with suppress(flight.FlightError):
            for _ in reader:
                pass

    client, readers = flight.connect(url), []
    while True:
        tickets = pipe.recv()
        for reader in readers:
            reader.cancel()
        readers = [client.do_get(flight.Ticket(ticket)) for ticket in tickets]
        for reader in readers:
            reader.read_chunk()
            threading.Thread(target=drain, args=[reader], daemon=True).start()
        pipe.send("following")


@contextmanager
def followers(url):
    """Gives a function that replaces the followers with so many of a table."""

    def follow(table, count):
        request = {"table": table.name, "query": "changes", "follow": True}
        pipe.send([json.dumps(request | {"start": table.describe().checkpoint})] * count)
        pipe.recv()
        time.sleep(SETTLING_SECONDS)

    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=run_followers, args=[url, theirs], daemon=True)
    process.start()
    theirs.close()
    try:
        yield follow
    finally:
        process.kill()
        process.join()


def rate(writer, seconds):
    began, commits = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        writer.commit()
        commits += 1
    return commits / (time.perf_counter() - began)


def print_delays(db, size, commits):
    lines = []
    for query in ("incremental", "changes"):
        for also in (None, "inserts", "deletes"):
            found = delays(Writer(db, f"{query}_{also}", size), query, also, commits)
            figures = (f"{one:.1f}" for one in np.percentile(found, [50, 95, 100]))
            lines.append([f"`{query}`", f"updates and {also}" if also else "updates", *figures])
    print_table(["Query", "Commits of 100 rows", "Median ms", "95th percentile", "Most"], lines)


def print_rates(db, url, count, seconds):
    """The cases take turns, each on a new table. A default turn holds one round of heartbeats."""
    quiet = Writer(db, "quiet", 1000).table
    rates = {"none": [], f"{count} idle": [], f"{count} of the written table": []}
    alone, idle, busy = rates.values()
    with followers(url) as follow:
        for number in range(ROUNDS):
            follow(quiet, 0)
            alone.append(rate(Writer(db, f"alone_{number}", 10_000), seconds))
            follow(quiet, count)
            idle.append(rate(Writer(db, f"idle_{number}", 10_000), seconds))
        writer = Writer(db, "followed", 10_000)
        follow(writer.table, count)
        busy.append(rate(writer, seconds))
    medians = {case: statistics.median(found) for case, found in rates.items()}
    lines = [[case, f"{one:.1f}", f"{one / medians['none']:.0%}"] for case, one in medians.items()]
    print_table(["Followers", "Commits a second", "Of the rate with none"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--commits", type=int, default=20)
    parser.add_argument("--followers", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=5, help="of a turn at writing")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        serve_process(folder) as (_, url),
        hudi_flight.connect(url) as db,
    ):
        print_delays(db, options.rows, options.commits)
        print_rates(db, url, options.followers, options.seconds)


if __name__ == "__main__":
    main()
