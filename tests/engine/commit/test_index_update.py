"""Every write and service keeps the indexes true. `SEEDS=50 pytest …` tries more histories."""

import math
import os
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Runtime, Table
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.format.bloom import BloomFilter, KeyHashes
from hudi_flight_engine.metadata.compaction import IndexCompaction
from tests.engine.index.scene import indexed, placed
from tests.support.foreign import unpack
from tests.support.indexes import (
    ALL_INDEXES,
    RECORD_INDEX,
    STATISTICS,
    assert_verifies,
    list_metadata_partitions,
    read_index_records,
)
from tests.support.tables import SHORT_TIMELINE, create, read, rows

SEEDS = range(int(os.environ.get("SEEDS", "1")))
SHAPES = [("mor", 6), ("cow", 8), ("mor", 9)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("type", "version"), SHAPES)
def test_every_kind_of_commit_keeps_them_true(tmp_path, type, version, seed):
    random, clock = Random(f"{type} {version} {seed}"), iter(range(1000))
    table = indexed(tmp_path, ALL_INDEXES | SHORT_TIMELINE, type=type, table_version=version)
    before = list_metadata_partitions(table)
    assert len(before) == (3 if version == 6 else 4)

    def some(ids=range(12)):
        ts, values = next(clock), [None, "a", "z" * 99, "k😀", "k\uffee"]
        chosen = random.sample(ids, 5)
        return placed(*((n, ts, random.choice(values), random.choice("xy")) for n in chosen))

    def restore():
        time = table.upsert(some()).requested_time
        table.upsert(some())
        table.delete_where("id < 3")
        table.restore(time)

    steps = [
        lambda: table.upsert(some()),
        lambda: table.append(some(range(100, 110))),
        lambda: table.delete(some()),
        lambda: table.update({"v": "'b'"}, "id > 5"),
        lambda: table.overwrite(some()),
        lambda: table.overwrite_table(some()),
        lambda: table.alter(add={"extra": pa.int32()}),
        lambda: table.cluster(sort_by="v"),
        lambda: (table.clean(retain_commits=1), table.archive()),
        lambda: table.erase("id = 4"),
        table.compact,
        restore,
    ]
    table.upsert(some())
    for step in random.sample(steps, len(steps)):
        step()
        assert_verifies(table)
    assert list_metadata_partitions(table) == before


@pytest.mark.parametrize("name", ["all_types_v8", "pending_compaction_v9", "record_index_v9"])
def test_a_table_of_sparks_keeps_the_indexes_it_came_with(tmp_path, name):
    table = Table.open(unpack(name, tmp_path).path)
    before, data = list_metadata_partitions(table), table.scan().to_arrow()
    table.alter(properties=SHORT_TIMELINE)
    table.delete(data[:2])
    table.upsert(data[1:].set_column(1, "ts", pa.repeat(999, len(data) - 1)))
    table.compact()
    assert list_metadata_partitions(table) == before
    assert table.verify().findings == ()
    assert table.scan(filter="ts = 999").to_arrow().num_rows == len(data) - 1


def test_a_key_never_comes_to_be_in_two_places(tmp_path):
    table = indexed(tmp_path, RECORD_INDEX, global_keys=False)
    table.append(placed((1, 1, "a", "x")))
    for write, data in [
        (table.append, placed((1, 2, "b", "x"))),
        (table.upsert, placed((1, 2, "b", "y"))),
        (table.append, placed((1, 2, "b", "z"), (3, 2, "b", "z"))),
        (table.overwrite, placed((1, 2, "b", "x"), (1, 2, "b", "y"))),
    ]:
        with pytest.raises(InvalidRequestError, match='the key "1" would be in the table twice'):
            write(data)
    table.overwrite_table(placed((1, 3, "c", "y")))
    assert read(table) == [(1, 3, "c", "y")]
    assert_verifies(table)


@pytest.mark.parametrize("version", [6, 9])
def test_statistics_follow_their_columns_through_changes(tmp_path, version):
    table = indexed(tmp_path, STATISTICS, table_version=version)
    table.alter(add={"n": pa.int32()})
    table.upsert(
        placed((1, 1, "a", "x"), (2, 1, "b", "y")).append_column("n", [pa.array([7, 8], "int32")])
    )
    for change in (
        {"retype": {"n": pa.int64()}},
        {"rename": {"v": "w"}},
        {"add": {"v": pa.float64()}},
        {"drop": "n"},
    ):
        table.alter(**change)
        assert_verifies(table)
    assert "column_stats" in list_metadata_partitions(table)
    assert [row[0] for row in read(table, filter="w = 'b' AND v IS NULL")] == [2]


def test_a_filter_finds_nan_whatever_the_bounds(tmp_path):
    data = pa.table({"id": [1, 2], "ts": [1, 1], "x": [math.nan, 1.0], "p": ["a", "b"]})
    create(tmp_path, data.schema, partition_by="p", properties=STATISTICS).upsert(data)
    for condition in ("x > 5", "x = CAST('NaN' AS DOUBLE)", "x > CAST('inf' AS DOUBLE)", "x != 1"):
        assert read(Table.open(tmp_path / "t"), filter=condition, columns=["id"]) == [(1,)]


def test_statistics_that_cannot_be_kept_true_are_refused_by_name(tmp_path):
    fill = {"hoodie.table.partial.update.mode": "IGNORE_DEFAULTS"}
    with pytest.raises(UnsupportedError, match="filled in"):
        indexed(tmp_path, STATISTICS | fill)
    table = indexed(tmp_path, STATISTICS, table_version=6)
    table.alter(add={"huge": pa.decimal128(38, 2)})
    assert list_metadata_partitions(table) == ["files"]
    with pytest.raises(UnsupportedError, match='"huge"'):
        table.index()


@pytest.mark.parametrize("version", [6, 9])
def test_an_erased_key_or_value_is_in_no_metadata_file(tmp_path, version):
    table = indexed(tmp_path, table_version=version)
    table.upsert(placed((1, 1, "a", "x"), (777, 1, "secret", "x"), (888, 1, "zecret", "x")))
    table.delete_where("id = 888")
    table.compact()
    table.clean(retain_commits=1)  # so that only the indexes still know the second

    def everything():
        indexes = [name for name in list_metadata_partitions(table) if name != "files"]
        records = [one for name in indexes for one in read_index_records(tmp_path / "t", name)]
        values = [(r or {}).get(end) for _, r in records for end in ("minValue", "maxValue")]
        return {key for key, _ in records} | {str(one[1]["value"]) for one in values if one}

    assert {"777", "secret", "888"} <= everything()
    table.erase("id > 700")
    assert everything().isdisjoint({"777", "secret", "888", "zecret"})
    assert "1" in everything()
    assert_verifies(table)


def test_many_keys_are_sorted_through_disk_and_merged_by_copying_blocks(tmp_path, monkeypatch):
    def numbered(ids):
        return pa.table(
            {"id": ids, "ts": pa.repeat(1, len(ids)), "v": pa.nulls(len(ids), "string")}
        )

    with Runtime(workers=2) as runtime:
        runtime.memory.step_bytes = 256 << 10
        table = create(tmp_path, properties=RECORD_INDEX | SHORT_TIMELINE, runtime=runtime)
        table.append(numbered(range(0, 40_000, 2)))
        for ids in ([1], [20_001, 7], [39_999], [-5]):
            table.upsert(numbered(ids))
            table.delete(numbered([ids[0] + 10_001]))
        assert_verifies(table)
    assert len(list((tmp_path / "t/.hoodie/metadata/record_index").glob("*.hfile"))) == 4


def test_a_compaction_in_version_6_has_the_time_that_spark_would_give_it(tmp_path):
    often = {"hoodie.metadata.compact.max.delta.commits": "2"}
    table = indexed(tmp_path, ALL_INDEXES | often, table_version=6)
    times = [table.upsert(placed((n, 1, "a", "x"))).requested_time for n in range(4)]
    compactions = {one.stem for one in (tmp_path / "t/.hoodie/metadata/.hoodie").glob("*.commit")}
    assert compactions
    assert compactions <= {f"{time}001" for time in times}
    assert_verifies(table)


def test_a_long_compaction_is_left_to_maintenance_and_runs_beside_writers(tmp_path, monkeypatch):
    monkeypatch.setattr("hudi_flight_engine.commit.metadata_maintenance._INLINE_BYTES", 0)
    run, writes = IndexCompaction.run, iter([placed((9, 1, "z", "x"))])

    def interrupted(merge):
        for data in writes:
            other.upsert(data)
        return run(merge)

    with Runtime(maintenance=True) as runtime, Runtime(maintenance=True) as others:
        table = indexed(tmp_path, ALL_INDEXES | SHORT_TIMELINE, runtime=runtime)
        other = Table.open(tmp_path / "t", runtime=others)
        other.stop_maintenance()
        monkeypatch.setattr(IndexCompaction, "run", interrupted)
        table.upsert(placed((1, 1, "a", "x")))
        table.writers.scheduler.catch_up()
        assert table.describe().last_error is None
        assert list((tmp_path / "t/.hoodie/metadata/.hoodie/timeline").glob("*_*.commit"))
        assert [row[0] for row in read(table)] == [1, 9]
        assert_verifies(table)


def test_a_table_that_asks_for_bloom_filters_gets_real_ones(tmp_path):
    properties = {"hoodie.index.type": "BLOOM", "hoodie.index.bloom.num_entries": "100"}
    table = create(tmp_path, properties=properties)
    table.upsert(rows((1, 1, "a"), (3, 1, "b")))
    footer = pq.read_metadata(tmp_path / "t" / table.file_slices()[0].base_file).metadata
    keys = KeyHashes(pa.array(["1", "2", "3"]))
    assert BloomFilter.in_footer(footer).may_hold(keys).tolist() == [True, False, True]
    with pytest.raises(InvalidRequestError, match="fpp"):
        table.alter(properties={"hoodie.index.bloom.fpp": "2"})


def test_a_record_index_for_each_partition_is_refused_until_it_is_dropped(tmp_path):
    path = unpack("record_index_v9", tmp_path).path
    definitions = path / ".hoodie/.index_defs/index.json"
    definitions.write_text(definitions.read_text().replace('"false"', '"true"'))
    table = Table.open(path)
    with pytest.raises(UnsupportedError, match="partitioned or unfinished record index"):
        table.delete_where("id = 0")
    assert table.index(drop="record_index").indexes == ("column_stats", "partition_stats")
    assert table.delete_where("id = 0").num_deletes == 1
    assert "record_index" not in definitions.read_text()
