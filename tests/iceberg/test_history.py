"""Time travel, and Spark's incremental read, which these snapshots cannot serve."""

import pyarrow as pa
import pytest

from tests.iceberg.trips import TRIPS, create_trips, trips


@pytest.mark.parametrize(("storage", "version"), [("disk", 9), ("s3", 6)])
def test_time_travel_across_schema_changes(request, storage, version):
    catalog = request.getfixturevalue(storage)
    table = catalog.create(TRIPS, partition_by=["city"], table_version=version)
    past = []

    def remember():
        past.append((*table.snapshots()[-1], table.expected))

    table.write("upsert", trips(range(6), 10))
    table.write("upsert", trips([1, 6], 20))
    table.write("delete", trips([2], 20))
    remember()

    def convert(row):
        return {name: row[name] for name in ("id", "ts", "city")} | {"guest": row["rider"]}

    kept = {"id": pa.int64(), "ts": pa.int64(), "guest": pa.string(), "city": pa.string()}
    table.alter(pa.schema(kept), convert, rename={"rider": "guest"}, drop=["fare"])
    table.write("upsert", [{"id": 0, "ts": 30, "guest": "renamed", "city": "lima"}])
    remember()

    added = {"tip": pa.int32()}
    table.alter(pa.schema(kept | added), lambda row: row | {"tip": None}, add=added)
    table.hudi.compact()
    table.write("upsert", [{"id": 3, "ts": 40, "guest": "last", "city": "lima", "tip": 4}])

    for milliseconds, snapshot, expected in past:
        table.engines.check_rows(table.source, expected, snapshot=snapshot)
        table.engines.check_rows(table.source, expected, milliseconds=milliseconds)
    table.check_rows()


def test_only_the_last_ten_commits_are_snapshots(disk):
    table = create_trips(disk)
    milliseconds, expired = table.snapshots()[-1]
    states = []
    for ts in range(30, 40):
        table.write("upsert", trips([ts % 4], ts))
        states.append(table.expected)

    snapshots = [snapshot for _, snapshot in table.snapshots()]
    assert len(snapshots) == 10
    disk.engines.check_rows(table.source, states[0], snapshot=snapshots[0])
    disk.engines.check_refused("(?i)snapshot", "rows", table.source, snapshot=expired)
    others, duckdb = disk.engines.without("duckdb"), disk.engines["duckdb"]
    others.check_refused("(?i)snapshot", "rows", table.source, milliseconds=milliseconds)
    # A fault that the manual lists: DuckDB takes the oldest snapshot for the table's first.
    assert duckdb.call("count", table.source, milliseconds=milliseconds) == 0


def test_no_snapshot_names_a_file_that_was_cleaned(disk):
    table = create_trips(disk, type="cow")
    states = {table.snapshots()[-1][1]: table.expected}
    for ts in (30, 40, 50):
        table.write("upsert", trips([0, 1], ts))
        states[table.snapshots()[-1][1]] = table.expected
    assert table.hudi.clean(retain_commits=1, retain_hours=0).num_files_deleted > 0

    snapshots = [snapshot for _, snapshot in table.snapshots()]
    assert 0 < len(snapshots) < len(states)
    for snapshot in snapshots:
        disk.engines.check_rows(table.source, states[snapshot], snapshot=snapshot)


def test_an_incremental_read_fails_rather_than_find_no_rows(disk):
    table = create_trips(disk)
    *_, (_, start), _, (_, end) = table.snapshots()
    readers = disk.engines.only("spark", "polars")
    readers.check_refused("ancestor", "incremental", table.source, start)
    readers.check_refused("ancestor", "incremental", table.source, start, end)
