"""After each kind of write or service, the next query of an open session has the model's rows."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.iceberg.catalogs import list_files
from tests.iceberg.trips import TRIPS, create_trips, only, trips


@pytest.mark.parametrize(
    ("storage", "type", "version"),
    [("disk", "mor", 9), ("disk", "cow", 6), ("s3", "mor", 6), ("s3", "cow", 9)],
)
def test_every_kind_of_write(request, storage, type, version):
    catalog = request.getfixturevalue(storage)
    table = catalog.create(TRIPS, partition_by=["city"], type=type, table_version=version)
    table.check()

    table.write("upsert", trips(range(30), 10))
    table.check_rows()

    table.write("upsert", trips([1, 2, 3, 30, 31], 20) + trips([4, 5], 5))  # the last two are late
    table.write("upsert", trips([2, 6], 15))  # late for a row of a log, but not for the base file
    table.check()

    table.write("delete", trips([1, 7, 30], 25) + trips([3], 1))  # the last is late
    table.write("upsert", only(["id", "ts", "fare", "city"], trips([2, 8], 30)), partial=True)
    table.write("upsert", trips([7], 40))
    table.check()
    table.check_filters(("rider", "=", "rider 2@10"), ("ts", ">=", 20))
    table.engines.check_count(table.source, table.expected, where=("city", "=", "oslo"))
    table.engines.check_extremes(table.source, table.expected, ["id", "ts"])

    table.hudi.compact()
    table.hudi.update({"fare": "fare * 2"}, "id < 9")
    table.model.update(lambda row: {"fare": row["fare"] * 2}, lambda row: row["id"] < 9)
    table.write("overwrite", trips([0, 33, 36], 1))
    table.check_rows()

    assert table.hudi.cluster(sort_by="fare").requested_time
    table.hudi.delete_where("city = 'oslo'")
    table.model.delete_where(lambda row: row["city"] == "oslo")
    assert table.hudi.clean(retain_commits=1, retain_hours=0).num_files_deleted > 0
    table.check()

    table.write("overwrite_table", trips([1, 2, 40], 1))
    table.check_rows()


def test_seeded_writes_to_large_files(disk):
    """The base file has several row groups, and the logs fill more than one derived file."""
    chance = random.Random(7)
    schema = pa.schema({"id": pa.int64(), "ts": pa.int64(), "v": pa.int64()})
    table = disk.create(schema)
    latest = {key: (10, key) for key in range(300_000)}

    def to_table(rows):
        return pa.table([list(rows), *map(list, zip(*rows.values(), strict=True))], schema=schema)

    table.hudi.upsert(to_table(latest))
    (base_file,) = Path(table.location.uri).glob("*.parquet")
    assert pq.read_metadata(base_file).num_row_groups > 1
    for count in (40_000, 20_000, 50):
        keys = chance.sample(range(310_000), count)
        rows = {key: (chance.randrange(20), chance.getrandbits(40)) for key in keys}
        table.hudi.upsert(to_table(rows))
        latest |= {key: row for key, row in rows.items() if row[0] >= latest.get(key, row)[0]}
    table.hudi.delete_where("id % 11 = 0")
    expected = to_table({key: latest[key] for key in sorted(latest) if key % 11})

    def find_fault(engine, rows):
        return not rows.select(schema.names).cast(schema).sort_by("id").equals(expected)

    disk.engines.check(find_fault, "rows", table.source)
    disk.engines.check_count(table.source, expected)
    # A reader that skips row groups must still count positions from the start of the file.
    last = expected.slice(len(expected) - 20_000)
    disk.engines.check_rows(table.source, last, where=("id", ">=", 299_900))


def test_a_row_that_moves_to_another_partition(disk):
    table = create_trips(disk, global_keys=True)
    table.write("upsert", trips([0, 1], 30, city="pune"))
    table.check_rows()


def test_duplicates_in_a_table_with_no_key(disk):
    table = disk.create(TRIPS, key=(), ordering=())
    table.write("append", trips([1, 1, 2], 1))
    table.write("append", trips([1, 2, 3], 1))
    table.hudi.delete_where("id = 2")
    table.model.delete_where(lambda row: row["id"] == 2)
    table.check()


def test_a_table_whose_rows_are_all_deleted(disk):
    table = create_trips(disk)
    table.write("delete", trips(range(9), 30))
    assert len(table.expected) == 0
    table.check()


def test_erased_rows_leave_the_derived_files_and_every_snapshot(catalog):
    table = create_trips(catalog)
    table.write("upsert", trips([5], 30, rider="forget me"))
    table.check_rows()
    *_, (_, before) = table.snapshots()
    derived = {path for path in list_files(table.location) if "/iceberg/" in path}
    derived = {path for path in derived if path.endswith((".parquet", ".avro"))}
    assert derived

    table.hudi.erase("id = 5")
    table.model.erase(lambda row: row["id"] == 5)

    assert not derived & list_files(table.location)
    table.check_rows()
    table.engines.check_refused("(?i)snapshot", "rows", table.source, snapshot=before)
    for _, snapshot in table.snapshots():
        table.engines.only("duckdb").check_rows(table.source, table.expected, snapshot=snapshot)
    assert table.hudi.verify().findings == ()
