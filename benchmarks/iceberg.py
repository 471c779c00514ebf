"""What a load through the Iceberg catalog costs, and how fast DuckDB scans the table that it gets.

DuckDB runs in the environment of the Iceberg readers, which `make test-iceberg` installs.
"""

import argparse
import http.client
import json
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow.compute as pc
import pyarrow.parquet as pq

import hudi_flight
from benchmarks.timing import Timing, print_table
from benchmarks.trips import LAYOUT, make_trips, updates
from tests.support.server import serve_process

READERS = Path(__file__).parents[1] / ".venv-iceberg/bin/python"
LARGE_UPSERTS = 4
"""Together they put 10% of the rows in logs."""
SCANS = """
import importlib.resources, json, sys, time
import duckdb

endpoint, plain, columns, runs = sys.argv[1:]
db = duckdb.connect(config={"autoinstall_known_extensions": False})
db.sql("SET enable_progress_bar = false")
for name in ("avro", "httpfs", "iceberg"):
    folder = importlib.resources.files("duckdb_extension_" + name) / "extensions"
    db.load_extension(f"{folder}/v{duckdb.__version__}/{name}.duckdb_extension")
db.sql(f"ATTACH '' AS hudi (TYPE iceberg, ENDPOINT '{endpoint}', AUTHORIZATION_TYPE 'none')")
sources = {"catalog": 'hudi."default".trips', "plain": f"'{plain}/*.parquet'"}
results = {name: {"seconds": []} for name in sources}
for _ in range(int(runs) + 1):
    for name, source in sources.items():
        start = time.perf_counter()
        rows = db.sql(f"SELECT {columns} FROM {source}").to_arrow_table()
        results[name]["seconds"].append(time.perf_counter() - start)
        results[name]["sum"] = db.sql("SELECT sum(hash(rows))::VARCHAR FROM rows").fetchone()
        del rows
print(json.dumps(results))
"""


def load(connection):
    connection.request("GET", "/iceberg/v1/namespaces/default/tables/trips")
    reply = connection.getresponse()
    body = reply.read()
    if reply.status != 200:
        raise SystemExit(body.decode())


def count_derived_bytes(warehouse):
    files = (warehouse / "trips/.hoodie/.flight/iceberg").rglob("*")
    return sum(file.stat().st_size for file in files if file.is_file())


def time_loads(name, connection, warehouse, changes):
    """Time the load that follows each change."""
    timing, before = Timing(), count_derived_bytes(warehouse)
    for change in changes:
        change()
        timing.measure(load, connection)
    written = (count_derived_bytes(warehouse) - before) / len(timing.seconds)
    figures = (timing.median, min(timing.seconds), max(timing.seconds))
    return name, "{:.1f} ({:.1f} to {:.1f})".format(*(1000 * s for s in figures)), f"{written:,.0f}"


def time_scans(name, table, http_url, plain, runs):
    """Scan through the catalog, and the same rows as one Parquet file for each partition."""
    rows = table.scan().to_arrow()
    for city in pc.unique(rows["city"]).to_pylist():
        pq.write_table(rows.filter(pc.field("city") == city), plain / f"{city}.parquet")
    for label, columns in (("all columns", rows.column_names), ("`ts`, `fare`", ["ts", "fare"])):
        line = [READERS, "-c", SCANS, f"{http_url}/iceberg", plain, ", ".join(columns), str(runs)]
        results = json.loads(subprocess.check_output(line))
        if results["catalog"]["sum"] != results["plain"]["sum"]:
            raise SystemExit("DuckDB read other rows through the catalog")
        ours, theirs = (Timing(results[one]["seconds"][1:]) for one in ("catalog", "plain"))
        yield f"{name}, {label}", ours, theirs, f"{ours.median / theirs.median:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    trips, large = make_trips(options.rows), options.rows // 10 // LARGE_UPSERTS
    with tempfile.TemporaryDirectory() as folder:
        warehouse, plain = Path(folder, "warehouse"), Path(folder, "plain")
        plain.mkdir()
        flags = "--http-port=0", "--no-maintenance", "--log-level=error"
        with serve_process(warehouse, *flags) as (server, url), hudi_flight.connect(url) as db:
            http_url = server.stdout.readline().split()[-1]
            table = db.create_table("trips", trips, **LAYOUT)

            def upserts(count, versions):
                return [lambda n=n: table.upsert(updates(trips, count, n)) for n in versions]

            def loads(name, changes):
                with closing(http.client.HTTPConnection(urlsplit(http_url).netloc)) as connection:
                    return time_loads(name, connection, warehouse, changes)

            results = [loads("The load, with no logs", [lambda: None])]
            scans = list(time_scans("No logs", table, http_url, plain, options.runs))
            results += [
                loads(f"An upsert of {large:,}", upserts(large, range(1, 1 + LARGE_UPSERTS))),
                loads("An upsert of 10, with 10% in logs", upserts(10, range(10, 40))),
                loads("No change", [lambda: None] * 200),
            ]
            scans += time_scans("10% in logs", table, http_url, plain, options.runs)
    print_table(["A load after", "ms", "New bytes"], results)
    print_table(["DuckDB's scan", "Catalog, s", "Plain Parquet, s", "Ratio"], scans)


if __name__ == "__main__":
    main()
