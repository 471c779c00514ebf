"""Ingest from a real PostgreSQL: the first copy, a backlog, and the lag under a steady load.

python -m benchmarks.postgres [--rows N] [--runs N] [--only copy|backlog|lag]

Run `make postgresql` first.
"""

import argparse
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psycopg

import hudi_flight
from benchmarks.timing import Timing, print_table
from tests.support.postgres import program, running_postgres
from tests.support.server import COMMAND, serve_process

COLUMNS = """id bigint PRIMARY KEY, rider text, driver text, city text, fare numeric(10,2),
    distance float8, passengers int, began timestamptz, is_paid boolean"""
INSERT = """INSERT INTO {} SELECT i, md5(i::text), 'driver-' || i % 5000, 'city-' || i % 20,
    i % 9000 / 100.0, i % 777 / 7.0, i % 5, clock_timestamp(), i % 2 = 0
    FROM generate_series({}::bigint, {}) i"""
CHECKSUM = "SELECT count(*), sum(id), sum(fare), sum(passengers), max(rider) FROM public.{}"
TRANSACTION_ROWS = 1_000
STEADY_RATE, STEADY_SECONDS, STEADY_TRANSACTION_ROWS = 5_000, 20, 10


class Database:
    """A new database with some empty tables, and its mirror."""

    def __init__(self, postgres, url, num_tables):
        self.url, self.uri = url, postgres.uri(postgres.create_database())
        self.source = psycopg.connect(self.uri, autocommit=True)
        self.db = hudi_flight.connect(url)
        self.tables = [f"trips{number}" for number in range(num_tables)]
        for table in self.tables:
            self.source.execute(f"CREATE TABLE {table} ({COLUMNS})")

    def command(self, *options):
        return [COMMAND, "ingest", "postgres", self.uri, "--url", self.url, *options]

    def ingest(self, words):
        """The seconds that the command reports after some words, which leave out its start."""
        done = subprocess.run(self.command("--stop-at-end"), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        for table in self.tables:
            (ours,) = self.db.sql(CHECKSUM.format(table)).to_arrow().to_pylist()
            assert tuple(ours.values()) == self.source.execute(CHECKSUM.format(table)).fetchone()
        return float(re.search(rf"{words} in ([\d.]+) s", done.stderr)[1])

    def change(self, rows, statement):
        """Run a statement on consecutive ranges of ids, each in the next table."""
        for number, first in enumerate(range(0, rows, TRANSACTION_ROWS)):
            table = self.tables[number % len(self.tables)]
            self.source.execute(statement.format(table, first, first + TRANSACTION_ROWS - 1))

    def receive_only(self):
        """Time PostgreSQL's own client as it throws away what the ingest is about to get."""
        slot = f"hudi_flight_{self.source.info.dbname}"
        self.source.execute("SELECT pg_copy_logical_replication_slot(%s, 'rival')", [slot])
        (end,) = self.source.execute("SELECT pg_current_wal_lsn()").fetchone()
        line = [program("pg_recvlogical"), "-d", self.uri, "--slot=rival", "--start", "--file=-"]
        line += [f"--endpos={end}", "-o", "proto_version=1", "-o", f"publication_names={slot}"]
        started = time.perf_counter()
        subprocess.run([*line, "--fsync-interval=0"], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        subprocess.run([*line[:4], "--drop-slot"], check=True)
        return seconds

    def close(self):
        for name in self.db.table_names():
            self.db.drop_table(name, purge=True)
        self.db.close()
        self.source.close()


def measure_copy(open_database, rows):
    with open_database(1) as database:
        database.source.execute(INSERT.format("trips0", 1, rows))
        database.source.execute("VACUUM ANALYZE")
        ours = database.ingest("rows of public.trips0")
        nowhere, load = Timing(), Timing()
        line = [program("psql"), database.uri, "-c", "COPY trips0 TO STDOUT"]
        nowhere.measure(lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL))
        data = database.db.table("public.trips0").scan().to_arrow()
        load.measure(database.db.create_table("loaded", data.schema, key="id").append, data)
        return ours, nowhere.median, load.median


def measure_backlog(open_database, rows, num_tables):
    update = "UPDATE {} SET fare = fare + 1 WHERE id BETWEEN {} AND {}"
    with open_database(num_tables) as database:
        database.ingest("done")
        seconds = []
        for statement in (INSERT, update):
            database.change(rows, statement)
            seconds += [database.receive_only(), database.ingest("done")]
        return seconds


def measure_lag(open_database, num_tables):
    """Return the rate reached, and for each transaction the seconds until a reader could see it."""
    with open_database(num_tables) as database, following(database), ThreadPoolExecutor() as pool:
        writing, seen = pool.submit(write_steadily, database), [(-1, 0.0)]
        newest = "SELECT coalesce(max(id), -1) FROM public.trips0"
        while seen[-1][0] < STEADY_RATE * STEADY_SECONDS - 1:
            seen.append((database.db.sql(newest).to_arrow()[0][0].as_py(), time.perf_counter()))
            time.sleep(0.05)
        (ids, commits), (seen_ids, times) = np.array(writing.result()).T, np.array(seen).T
        rate = STEADY_RATE * STEADY_SECONDS / (commits[-1] - commits[0])
        return rate, times[np.searchsorted(seen_ids, ids)] - commits


@contextmanager
def following(database):
    database.ingest("done")
    with subprocess.Popen(database.command(), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "following" in process.stderr.readline()
            yield
        finally:
            process.terminate()


def write_steadily(database):
    """Each transaction inserts into every table. Returns its last id, and when it committed."""
    started, commits = time.perf_counter(), []
    step = STEADY_TRANSACTION_ROWS * len(database.tables)
    for first in range(0, STEADY_RATE * STEADY_SECONDS, step):
        time.sleep(max(started + first / STEADY_RATE - time.perf_counter(), 0))
        last = first + step - 1
        inserts = (
            INSERT.format(t, last + 1 - STEADY_TRANSACTION_ROWS, last) for t in database.tables
        )
        database.source.execute("; ".join(inserts))
        commits.append((last, time.perf_counter()))
    return commits


def report_copy(open_database, rows, runs):
    ours, nowhere, load = np.median([measure_copy(open_database, rows) for _ in range(runs)], 0)
    header = ["First copy of rows", "Seconds", "COPY to nowhere", "Load", "Ratio to their sum"]
    figures = [f"{one:.2f}" for one in (ours, nowhere, load, ours / (nowhere + load))]
    print_table(header, [[f"{rows:,}", *figures]])


def report_backlog(open_database, rows, runs):
    lines = []
    for tables in (1, 4):
        seconds = np.median([measure_backlog(open_database, rows, tables) for _ in range(runs)], 0)
        for kind, (rival, ours) in zip(("Inserts", "Updates"), seconds.reshape(2, 2), strict=True):
            lines.append(
                [kind, tables, f"{rows / ours:,.0f}", f"{rows / rival:,.0f}", f"{rival / ours:.2f}"]
            )
    print_table(["Backlog", "Tables", "Ingested a second", "Only received", "Ratio"], lines)


def report_lag(open_database, _rows, _runs):
    lines = []
    for tables in (1, 4):
        rate, lags = measure_lag(open_database, tables)
        lines.append(
            [tables, f"{rate:,.0f}", *(f"{x:.2f}" for x in np.percentile(lags, [50, 99, 100]))]
        )
    print_table(
        ["Tables", "Changes a second", "Median lag, s", "99th percentile", "Longest"], lines
    )


def main():
    reports = {"copy": report_copy, "backlog": report_backlog, "lag": report_lag}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--only", choices=reports)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_postgres(autovacuum="off", max_wal_size="8GB") as postgres,
        serve_process(Path(folder, "warehouse"), stderr=subprocess.DEVNULL) as (_, url),
    ):
        for name in [arguments.only] if arguments.only else reports:
            reports[name](
                lambda tables: closing(Database(postgres, url, tables)),
                arguments.rows,
                arguments.runs,
            )


if __name__ == "__main__":
    main()
