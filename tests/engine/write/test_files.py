"""Which files a write makes, and which ones a read or a look-up leaves shut."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import CorruptError, InvalidRequestError
from tests.support.tables import PARTITIONED, both_types, counts, create, read, rows

MAX_FILE = "hoodie.parquet.max.file.size"
SMALL_FILE = "hoodie.parquet.small.file.limit"


def numbered(ids, ts=1):
    return rows(*[(id, ts, f"value {id:04}") for id in ids])


def spoil_pages(path):
    """The footer stays whole."""
    data = path.read_bytes()
    footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    path.write_bytes(data[:4] + b"\xff" * (footer_start - 4) + data[footer_start:])


@both_types
def test_small_writes_share_a_file(tmp_path, type):
    table = create(tmp_path, type=type)
    for id in range(4):
        table.append(numbered([id]))
    (only,) = table.file_slices()
    assert only.log_files == ()


def test_a_large_write_is_split_by_the_size_limit(tmp_path):
    table = create(tmp_path, properties={MAX_FILE: "200000"})
    noise = np.random.default_rng(0).bytes(500_000).hex()
    table.append(rows(*[(id, 1, noise[id * 1000 :][:1000]) for id in range(1000)]))
    sizes = [(tmp_path / "t" / one.base_file).stat().st_size for one in table.file_slices()]
    assert all(100_000 < size < 220_000 for size in sizes)
    assert len(read(table)) == 1000


def test_updates_go_to_logs_and_new_keys_to_base_files(tmp_path):
    table = create(tmp_path)
    table.append(numbered([1]))
    (before,) = table.file_slices()
    table.upsert(numbered([1, 2], ts=2))
    updated, new = sorted(table.file_slices(), key=lambda one: one.file_id != before.file_id)
    assert (updated.base_file, len(updated.log_files)) == (before.base_file, 1)
    assert new.log_files == ()
    assert read(table, query="read_optimized", columns=["id", "ts"]) == [(1, 1), (2, 2)]


def test_mixed_writes_do_not_pile_up_small_files(tmp_path):
    table = create(tmp_path)
    for ts in range(1, 10):
        table.upsert(numbered(range(ts), ts))
    assert len(table.file_slices()) <= 4
    assert read(table, columns=["ts"]) == [(9,)] * 9


@both_types
def test_partitions_that_cannot_match_are_not_opened(tmp_path, type):
    table = create(tmp_path, PARTITIONED, type=type, partition_by="p")
    for ts in (1, 2):
        table.upsert(rows((1, ts, "x", "a"), (2, ts, "y", "b"), schema=PARTITIONED))
    for file in (tmp_path / "t/p=b").iterdir():
        file.write_bytes(b"")

    table = Table.open(tmp_path / "t")
    for condition in ("p = 'a'", "p < 'b' AND id > 0", "_hoodie_partition_path = 'p=a'"):
        assert table.partitions(filter=condition) == ["p=a"]
        assert read(table, filter=condition) == [(1, 2, "x", "a")]
    assert counts(table.delete_where("p = 'a'")) == (0, 0, 1)
    with pytest.raises(CorruptError):
        read(table, filter="p = 'a' OR id = 1")


@both_types
def test_statistics_spare_reads_and_look_ups_the_pages_of_other_files(tmp_path, type):
    table = create(tmp_path, type=type, properties={SMALL_FILE: "0"})
    old = table.append(numbered(range(10, 20)))
    (spoiled,) = table.file_slices()
    table.append(numbered(range(20, 30)))
    spoil_pages(tmp_path / "t" / spoiled.base_file)

    assert counts(table.upsert(numbered([25], ts=2))) == (0, 1, 0)
    for condition in ("id = 25", "ts > 1", "v = 'value 0025'", "v IS NULL OR id IN (25, 99)"):
        assert read(table, filter=condition) == [(25, 2, "value 0025")]
    assert len(read(table, query="incremental", start=old.completion_time)) == 10
    with pytest.raises(CorruptError):
        read(table, filter="id = 15")


def test_parts_share_out_the_rows_and_a_limit_keeps_them_together(tmp_path):
    properties = {MAX_FILE: str(5 << 20), "hoodie.parquet.compression.codec": "uncompressed"}
    random = np.random.default_rng(0)
    data = pa.table(
        {"id": range(200), "ts": [1] * 200, "v": [random.bytes(10**5) for _ in range(200)]}
    )
    table = create(tmp_path, data.schema, properties=properties)
    table.append(data)
    parts = table.scan().split()
    table.delete_where("TRUE")
    shares = [read(table, columns=["id"], part=part) for part in parts]
    assert len(shares) > 1
    assert sorted(id for share in shares for (id,) in share) == list(range(200))

    first = table.timeline()[1].requested_time
    (part,) = table.scan(as_of=first, limit=150).split()
    assert len(read(table, columns=["id"], limit=150, part=part)) == 150


def test_only_columns_that_snappy_cannot_shrink_go_without_it(tmp_path):
    count, noise = 10_000, np.random.default_rng(0).bytes(120_000).hex()
    data = pa.table(
        {
            "id": [noise[24 * n :][:24] for n in range(count)],
            "ts": range(count),
            "v": [f"a value numbered {n}" for n in range(count)],
            "none": pa.nulls(count, pa.string()),
            "nested": [{"tags": ["a", "b"]}] * count,
        }
    )
    table = create(tmp_path, data.schema)
    table.append(data)
    group = pq.read_metadata(tmp_path / "t" / table.file_slices()[0].base_file).row_group(0)
    columns = map(group.column, range(group.num_columns))
    plain = [column.path_in_schema for column in columns if column.compression != "SNAPPY"]
    assert plain == ["_hoodie_record_key", "id"]
    assert table.scan().to_arrow().to_pylist() == data.to_pylist()


def test_each_of_many_new_partitions_is_marked(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p")
    table.append(rows(*[(id, 1, "v", str(id)) for id in range(20)], schema=PARTITIONED))
    assert len(list((tmp_path / "t").glob("*/.hoodie_partition_metadata"))) == 20
    assert len(read(table)) == 20


def test_many_partitions_are_all_synced_before_their_commit_and_each_only_twice(
    tmp_path, monkeypatch
):
    table, synced, fsync = create(tmp_path, partition_by=["ts", "v"]), [], os.fsync

    def record(descriptor):
        if table.file_slices() == []:
            synced.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", record)
        table.append(rows(*[(id, id % 2, f"v{id}") for id in range(100)]))
    made = [tmp_path / "t", *(tmp_path / "t").glob("ts=*"), *(tmp_path / "t").glob("ts=*/**/*")]
    assert len(made) == 303
    assert {path.stat().st_ino for path in made} <= set(synced)
    assert len(synced) < 230


def test_a_partition_cannot_lie_inside_one_that_a_failed_write_left(tmp_path):
    table = create(
        tmp_path,
        partition_by="v",
        properties={"hoodie.datasource.write.partitionpath.urlencode": "false"},
    )
    (tmp_path / "t" / "v=a").mkdir()
    (tmp_path / "t" / "v=a" / ".hoodie_partition_metadata").touch()
    with pytest.raises(InvalidRequestError, match='"v=a/b/c" would lie inside "v=a"'):
        table.append(rows((1, 1, "a/b/c"), (2, 1, "x/y/z")))
    assert table.partitions() == []
