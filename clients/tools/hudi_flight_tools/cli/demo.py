"""The `demo` command: writes, reads and compacts a table through a real server."""

import tempfile
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table as Grid

import hudi_flight
from hudi_flight_server.server import Server

_NUM_TRIPS = 500_000
_CITIES = pa.array(["amsterdam", "chennai", "san_francisco", "sao_paulo"])
_SAMPLE_IDS = [0, 1, 2, 100, _NUM_TRIPS]

_Step = tuple[str, int, str]
"""A step's name, how many rows it touched, and what happened."""


def run_demo() -> None:
    """Run the steps on a temporary warehouse, and print each with its time."""
    console = Console(highlight=False, markup=False)
    with (
        tempfile.TemporaryDirectory(prefix="hudi-flight-demo-") as warehouse,
        Server(warehouse) as server,
        hudi_flight.connect(server.url) as db,
    ):
        console.print(f"Serving a temporary warehouse on {server.url}\n")
        started = time.perf_counter()
        for name, rows, outcome in _run_steps(db):
            milliseconds = (time.perf_counter() - started) * 1000
            console.print(f"{name:<12}", style="bold", end="")
            console.print(f"{rows:>8,} rows {milliseconds:>6,.0f} ms  ", style="cyan", end="")
            console.print(outcome)
            started = time.perf_counter()
        _show_table(console, db.table("trips"))
    console.print("To serve tables of your own: hudi-flight serve FOLDER")


def _run_steps(db: hudi_flight.Connection) -> Iterator[_Step]:
    first = _make_trips(np.arange(_NUM_TRIPS), ts=1)
    trips = db.create_table(
        "trips", first.schema, key="id", global_keys=True, partition_by="city", ordering="ts"
    )
    yield "create", 0, '"trips": merge-on-read, keyed by id'

    load = trips.append(first)
    yield "load", load.num_inserts, f"into {len(trips.partitions())} partitions"

    changes = _make_trips(np.r_[0:_NUM_TRIPS:50, 1, _NUM_TRIPS : _NUM_TRIPS + 1000], ts=2)
    upsert = trips.upsert(changes)
    counts = f"{upsert.num_updates:,} updated, {upsert.num_inserts:,} inserted"
    yield "upsert", upsert.num_updates + upsert.num_inserts, counts

    condition = "city = 'chennai' AND fare < 6"
    yield "delete", trips.delete(condition).num_deletes, f"where {condition}"

    yield "snapshot", trips.scan().to_arrow().num_rows, "base files merged with their logs"

    before = trips.scan(as_of=load.requested_time).to_arrow()
    yield "time travel", before.num_rows, f"as of the load, {load.requested_time}"

    since = trips.scan(query="incremental", start=load.completion_time).to_arrow()
    yield "incremental", since.num_rows, "written since the load, and still there"

    compaction = trips.compact()
    merged = f"{compaction.num_log_files} log files into {compaction.num_file_groups} base files"
    in_new_files = f"_hoodie_file_name LIKE '%{compaction.requested_time}%'"
    yield "compact", trips.scan(columns="id", filter=in_new_files).to_arrow().num_rows, merged

    compacted = trips.scan(query="read_optimized").to_arrow()
    yield "read again", compacted.num_rows, "from base files alone"


def _make_trips(ids: np.ndarray, *, ts: int) -> pa.Table:
    fares = np.random.default_rng(ts).uniform(5, 80, len(ids)).round(2)
    cities = _CITIES.take(pa.array(ids % len(_CITIES)))
    return pa.table({"id": ids, "city": cities, "ts": np.full(len(ids), ts), "fare": fares})


def _show_table(console: Console, trips: hudi_flight.Table) -> None:
    sample = trips.scan(filter=[("id", "in", _SAMPLE_IDS)]).to_arrow().sort_by("id")
    rows = Grid(*sample.column_names, title="Some rows", title_justify="left", box=box.SIMPLE)
    for row in sample.to_pylist():
        rows.add_row(*map(str, row.values()))
    history = Grid(
        "instant", "action", "operation", title="Timeline", title_justify="left", box=box.SIMPLE
    )
    for instant in trips.history():
        history.add_row(instant.requested_time, instant.action, instant.operation)
    console.print("", rows, history)
