"""The 22 TPC-H queries through Flight SQL, against DuckDB on plain Parquet: `make bench-tpch`.

The queries are read from Trino's `tpch` library (Apache-2.0), and `tpchgen-cli` makes the data.
These are not audited TPC-H results.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import sqlglot
from sqlglot import exp

import hudi_flight
from benchmarks.timing import Timing, print_table
from tests.support.server import serve_process
from tests.support.sql import connected

QUERIES_JAR = Path(__file__).parents[1] / ".venv-jars" / "tpch-1.2.jar"
KEYS = {
    "customer": ["c_custkey"],
    "lineitem": ["l_orderkey", "l_linenumber"],
    "nation": ["n_nationkey"],
    "orders": ["o_orderkey"],
    "part": ["p_partkey"],
    "partsupp": ["ps_partkey", "ps_suppkey"],
    "region": ["r_regionkey"],
    "supplier": ["s_suppkey"],
}
SHARE_IN_LOGS = 0.1
TARGETS = {"base files": 2.0, "10% in logs": 2.5}


def read_queries():
    with zipfile.ZipFile(QUERIES_JAR) as jar:
        texts = [jar.read(f"io/trino/tpch/queries/q{n}.sql").decode() for n in range(1, 23)]
    return [as_one_statement(text) for text in texts]


def as_one_statement(text):
    """Query 15 makes a view first, which becomes a WITH clause."""
    *views, query = (
        t for t in sqlglot.parse(text, "duckdb") if isinstance(t, exp.Create | exp.Query)
    )
    for view in views:
        query = query.with_(view.this.name, as_=view.expression)
    return query.sql("duckdb", comments=False)


def generate(folder, scale):
    command = [Path(sys.executable).with_name("tpchgen-cli"), "parquet", "-s", str(scale)]
    subprocess.run([*command, f"--output-dir={folder}"], check=True, capture_output=True)


def read(folder, name):
    rows = pq.read_table(folder / f"{name}.parquet")
    plain = [f.with_type(pa.string()) if f.type == pa.string_view() else f for f in rows.schema]
    return rows.cast(pa.schema(plain))


def load(connection, folder):
    for name, key in KEYS.items():
        rows = read(folder, name)
        connection.create_table(name, rows.schema, key=key).append(rows)


def update_lineitem(connection, folder):
    """Gives random rows the quantities of others. Returns all rows as they are then."""
    rows = read(folder, "lineitem")
    chosen = pa.array(np.random.default_rng(0).random(len(rows)) < SHARE_IN_LOGS)
    changed = rows.filter(chosen)
    column = rows.schema.get_field_index("l_quantity")
    field = rows.schema.field(column)
    changed = changed.set_column(column, field, changed[column][::-1])
    connection.table("lineitem").upsert(changed)
    return pa.concat_tables([rows.filter(pc.invert(chosen)), changed])


def same_rows(ours, theirs):
    """Sums of floats depend on their order, and so does the order of rows that tie."""
    left, right = (sorted(map(row_values, t.to_pylist()), key=str) for t in (ours, theirs))
    return len(left) == len(right) and all(
        math.isclose(a, b, rel_tol=1e-9) if isinstance(a, float) else a == b
        for one, other in zip(left, right, strict=True)
        for a, b in zip(one, other, strict=True)
    )


def row_values(row):
    return tuple(row.values())


@dataclass
class QueryTimings:
    seconds: list[float]
    """Of each query, once the caches are warm."""
    first_seconds: float
    cpu_seconds: float
    answers: list[pa.Table]


def measure(run, queries, runs, server):
    first = Timing()
    answers = [first.measure(run, query) for query in queries]
    timings, start = [Timing() for _ in queries], cpu_time(server)
    for _ in range(runs):
        for query, timing in zip(queries, timings, strict=True):
            timing.measure(run, query)
    cpu = (cpu_time(server) - start) / runs
    return QueryTimings([timing.median for timing in timings], sum(first.seconds), cpu, answers)


def cpu_time(server):
    """Of this process and the server. Needs Linux."""
    user, system = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return time.process_time() + (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def check(ours, theirs):
    for number, pair in enumerate(zip(ours, theirs, strict=True), 1):
        if not same_rows(*pair):
            raise AssertionError(f"query {number} gave other rows than DuckDB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    queries, found = read_queries(), {}
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with (
        tempfile.TemporaryDirectory() as scratch,
        serve_process(Path(scratch, "warehouse"), "--no-maintenance") as (server, url),
        hudi_flight.connect(url) as connection,
        connected(url) as sql,
        duckdb.connect(config=settings) as plain,
    ):
        folder = Path(scratch, "parquet")
        generate(folder, options.scale)
        load(connection, folder)
        for name in KEYS:
            plain.read_parquet(str(folder / f"{name}.parquet")).create_view(name)

        def in_duckdb(query):
            return plain.sql(query).to_arrow_table()

        found["DuckDB"] = measure(in_duckdb, queries, options.runs, server)
        found["base files"] = measure(sql.table, queries, options.runs, server)
        check(found["base files"].answers, found["DuckDB"].answers)

        updated = update_lineitem(connection, folder)
        found["10% in logs"] = measure(sql.table, queries, options.runs, server)
        plain.execute("DROP VIEW lineitem").fetchall()
        plain.register("lineitem", updated)
        check(found["10% in logs"].answers, map(in_duckdb, queries))
    report(found)


def report(found):
    names = [*range(1, 23), "Total", "Total CPU", "Total of the first run"]
    columns = [[*m.seconds, sum(m.seconds), m.cpu_seconds, m.first_seconds] for m in found.values()]
    rows = [[name, *(f"{t:.3f}" for t in row)] for name, *row in zip(names, *columns, strict=True)]
    print_table(["Query", *found], rows)
    for name, target in TARGETS.items():
        ratio = sum(found[name].seconds) / sum(found["DuckDB"].seconds)
        outcome = "met" if ratio <= target else "missed"
        print(f"{name}: {ratio:.2f} times DuckDB's time; the target of {target:g} is {outcome}")


if __name__ == "__main__":
    main()
