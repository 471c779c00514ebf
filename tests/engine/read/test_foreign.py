"""Tables that Spark wrote: read as Spark read them, and written to or refused by name."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import HistoryExpiredError, UnsupportedError
from hudi_flight_engine.schema.columns import META_COLUMNS
from hudi_flight_engine.services.check import check_tables
from tests.fixtures.rows import timed_trips, trips
from tests.support.foreign import NAMES, unpack
from tests.support.tables import counts, read, records

REFUSALS = {
    "bucketed_v9": "bucketed table",
    "dropped_partition_columns_v9": "drop.partition.columns",
    "orc_v9": "ORC",
    "virtual_keys_v9": "populate.meta.fields",
} | {name: "upgrade it to version 6" for name in NAMES if name.endswith(("v3", "v4", "v5"))}


def opened(name, folder):
    foreign = unpack(name, folder)
    return foreign, Table.open(foreign.path)


def with_values(rows, **values):
    for name, value in values.items():
        field = rows.schema.field(name)
        column = pa.array([value] * len(rows), field.type)
        rows = rows.set_column(rows.schema.get_field_index(name), field, column)
    return rows


@pytest.mark.parametrize("name", NAMES)
def test_reads_agree_with_spark(tmp_path, name):
    foreign, table = opened(name, tmp_path)
    columns = foreign.snapshot.column_names
    assert table.scan().schema.names == [name for name in columns if name not in META_COLUMNS]
    assert records(table.scan(columns=columns)) == records(foreign.snapshot)
    for time, expected in foreign.as_of.items():
        assert records(table.scan(as_of=time, columns=columns)) == records(expected)
    for condition, matching in [("ts > 10", pc.field("ts") > 10), ("id = 1", pc.field("id") == 1)]:
        scan = table.scan(filter=condition, columns=columns)
        assert records(scan) == records(foreign.snapshot.filter(matching))


@pytest.mark.parametrize("name", NAMES)
def test_writes_apply_or_are_refused_by_name(tmp_path, name):
    foreign, table = opened(name, tmp_path)
    before = table.scan().to_arrow().sort_by("id")
    changed = with_values(before.slice(0, 2), ts=1000)
    new = with_values(before.slice(0, 1), id=1000)

    def write():
        return table.upsert(pa.concat_tables([changed, new]))

    (check,) = check_tables(str(foreign.path))
    assert (check.read, check.write == "yes") == ("yes", name not in REFUSALS)
    if name in REFUSALS:
        assert REFUSALS[name] in check.obstacles[0]
        files = sorted(foreign.path.rglob("*.*"))
        with pytest.raises(UnsupportedError, match=REFUSALS[name]):
            write()
        assert sorted(foreign.path.rglob("*.parquet")) == [
            f for f in files if f.suffix == ".parquet"
        ]
        assert records(table.scan()) == records(before)
        return

    assert counts(write()) == (1, 2, 0)
    assert counts(table.delete(before.slice(2, 1))) == (0, 0, 1)
    expected = records(pa.concat_tables([changed, new, before.slice(3)]))
    assert records(table.scan()) == expected
    table.compact()
    assert records(Table.open(foreign.path).scan(query="read_optimized")) == expected


def test_a_bucketed_table_takes_new_keys_once_it_has_its_settings(tmp_path):
    _, table = opened("bucketed_v9", tmp_path)
    buckets = {"hoodie.bucket.index.num.buckets": "4", "hoodie.bucket.index.hash.field": "id"}
    table.alter(properties={"hoodie.index.type": "BUCKET", **buckets})
    assert counts(table.upsert(trips(range(40), 50))) == (33, 7, 0)
    assert records(table.scan()) == records(trips(range(40), 50))
    assert len(table.file_slices()) <= 2 * 4


@pytest.mark.parametrize(("version", "first_key"), [(8, "0"), (9, "id:0")])
def test_one_field_complex_keys_keep_their_stored_form(tmp_path, version, first_key):
    _, table = opened(f"complex_key_v{version}", tmp_path)
    assert counts(table.upsert(trips(range(100), 20))) == (0, 100, 0)
    assert counts(table.delete(trips([7], 20))) == (0, 0, 1)
    assert len(read(table)) == 99
    assert read(table, columns=["_hoodie_record_key"], filter="id = 0") == [(first_key,)]


def test_bulk_inserted_timestamp_keys_match_in_every_unit(tmp_path):
    _, table = opened("bulk_inserted_v9", tmp_path)
    keys = read(table, columns=["_hoodie_record_key"])
    for ts, unit in [(20, "ms"), (30, "ns")]:
        rows = timed_trips([1], ts)
        rows = rows.set_column(5, "at", rows["at"].cast(pa.timestamp(unit, "UTC")))
        assert counts(table.upsert(rows)) == (0, 1, 0)
    assert read(table, columns=["_hoodie_record_key"]) == keys
    assert read(table, columns=["ts"], filter="id = 1") == [(30,)]


@pytest.mark.parametrize(
    "condition",
    [
        "at = TIMESTAMP '2024-03-01 06:30:00'",
        "at BETWEEN TIMESTAMP '2024-03-01 06:00:00' AND TIMESTAMP '2024-03-01 07:00:00'",
        "at <> TIMESTAMP '2024-03-01 08:00:00' AND id = 0",
    ],
)
def test_day_partitions_keep_the_time_of_day(tmp_path, condition):
    _, table = opened("day_partitions_v9", tmp_path)
    assert records(table.scan(filter=condition)) == records(timed_trips([0], 10))


@pytest.mark.parametrize("version", [6, 8, 9])
def test_an_incremental_read_reaches_into_avro_logs(tmp_path, version):
    _, table = opened(f"all_types_v{version}", tmp_path)
    window = {"query": "incremental", "start": table.timeline()[0].completion_time}
    assert read(table, columns=["id", "ts"], **window) == [(1, 20), (3, 20), (8, 20)]
    assert read(table, columns=["id", "ts"], filter="id = 3", **window) == [(3, 20)]


def test_time_travel_shows_columns_that_spark_has_since_dropped_or_renamed(tmp_path):
    _, table = opened("schema_on_read_v9", tmp_path)
    first = table.scan(as_of=table.timeline()[0].requested_time)
    (part,) = first.split()
    for scan in (first, table.scan(part=part)):
        assert records(scan) == records(trips(range(6), 10))


@pytest.mark.parametrize("version", [6, 9])
def test_cleaned_history_has_expired_and_is_never_read_in_part(tmp_path, version):
    foreign, table = opened(f"archived_v{version}", tmp_path)
    commits = [one for one in table.timeline(archived=True) if one.action == "commit"]
    assert len(commits) == 8
    for commit in commits[:4]:
        with pytest.raises(HistoryExpiredError, match=r"earliest usable time is \d{17}"):
            table.scan(as_of=commit.requested_time)
        with pytest.raises(HistoryExpiredError):
            table.scan(query="incremental", end=commit.completion_time)
    assert len(read(table, as_of=commits[-2].requested_time)) == 6

    since = table.scan(query="incremental", start=commits[0].completion_time, meta_fields=True)
    assert records(since) == records(foreign.snapshot.filter(pc.field("ts") > 1))
