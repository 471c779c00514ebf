"""Spark goes on using the indexes that we kept up, and takes those that we built."""

import math
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.spark.harness import layout
from tests.spark.sharing import Shared, listed, trips
from tests.support.indexes import ALL_INDEXES, list_metadata_partitions

SKIPPING = {
    "hoodie.metadata.enable": True,
    "hoodie.enable.data.skipping": True,
    "hoodie.metadata.index.column.stats.enable": True,
}
BY_RECORD_INDEX = {
    "hoodie.index.type": "RECORD_INDEX",
    "hoodie.record.index.update.partition.path": "true",
    "hoodie.metadata.record.index.enable": "true",
    "hoodie.metadata.record.index.min.filegroup.count": "2",
    "hoodie.metadata.record.index.max.filegroup.count": "2",
}
SIX_GROUPS = {f"hoodie.metadata.record.index.{end}.filegroup.count": "6" for end in ("min", "max")}
"""The last stays empty until Spark looks the key 5 up."""
OFTEN = {"hoodie.keep.min.commits": "4", "hoodie.metadata.compact.max.delta.commits": "7"}


def assert_filters_agree(shared, *conditions):
    everything = shared.ours.scan().to_arrow()
    for condition in conditions:
        expected = shared.ours.scan(filter=condition).to_arrow()
        assert 0 < len(expected) < len(everything), condition
        found = shared.spark.read(shared.path, where=condition, options=shared.options | SKIPPING)
        assert sorted(found["id"].to_pylist()) == sorted(expected["id"].to_pylist()), condition


def thirty_commits_and_services(table):
    for ts in range(20, 25):
        table.upsert(trips([1, 2, ts], ts))
        table.append(trips([100 + ts], ts, "bern"))
        table.delete_where(f"id = {ts - 1} OR id = 3")
        table.update({"rider": "'updated'"}, f"id = {100 + ts}")
        [table.compact, table.cluster][ts % 2]()
        table.clean(retain_commits=2)
        table.archive()
    table.erase("id = 0")
    table.alter(add={"tip": pa.int64()})
    table.overwrite(trips([120, 130], 30, "bern"))
    table.upsert(trips([3, 4], 31).append_column("tip", [[7, None]]))


@pytest.mark.parametrize("options", [{}, BY_RECORD_INDEX], ids=["defaults", "record_index"])
def test_sparks_indexes_outlast_our_commits(spark, tmp_path, options):
    shared = Shared(spark, tmp_path / "t", options)
    shared.spark_write(trips(range(6), 10), options=layout("id", "city", "ts", merge_on_read=True))
    before = list_metadata_partitions(shared.ours)
    shared.ours.alter(properties=OFTEN)
    thirty_commits_and_services(shared.ours)

    assert list_metadata_partitions(shared.ours) == before
    assert_filters_agree(shared, "ts = 31", "tip IS NULL AND id > 100", "id = 24")
    sent = trips([0, 3, 24, 23], 40).append_column("tip", [[1, 2, 3, 4]])
    untouched = shared.ours.scan(filter="id NOT IN (0, 3, 24, 23)").to_arrow()
    shared.spark_write(sent)
    shared.check(untouched, sent)
    assert list_metadata_partitions(shared.ours) == before
    assert shared.ours.verify().findings == ()


def awkward(ids, city, **values):
    usual = {
        "fare": pa.scalar(1.0),
        "price": pa.scalar(Decimal("1.50"), pa.decimal128(9, 2)),
        "day": pa.scalar(date(2024, 1, 1)),
        "at": pa.scalar(datetime(2024, 1, 1, tzinfo=UTC)),
        "note": pa.scalar("k\uffee"),
    }
    rows = trips(ids, 10, city)
    for name, value in usual.items():
        value = pa.scalar(values[name], value.type) if name in values else value
        rows = rows.append_column(name, pa.repeat(value, len(rows)))
    return rows


def test_spark_uses_the_indexes_that_we_built(each_spark, tmp_path):
    first = awkward([0, 1], "lima")
    properties = {"hoodie.parquet.small.file.limit": "0", "hoodie.index.type": "RECORD_INDEX"}
    shared = Shared(each_spark, tmp_path / "t", BY_RECORD_INDEX | SIX_GROUPS)
    table = shared.create(first.schema, type="cow", global_keys=True, properties=properties).ours
    table.upsert(first)
    often = {"hoodie.metadata.compact.max.delta.commits": "2"}
    table.alter(properties=ALL_INDEXES | SIX_GROUPS | often)
    odd = {"fare": math.nan, "price": Decimal("-9.99"), "day": date(2030, 1, 1), "note": "k😀"}
    table.upsert(awkward([2], "lima", at=datetime(2030, 1, 1, tzinfo=UTC), **odd))
    table.upsert(awkward([3], "oslo", note=None))
    table.upsert(awkward([4], "oslo", note="z" * 99))
    before = list_metadata_partitions(table)

    everything_odd = "fare > 5 AND price < 0 AND day > DATE '2025-01-01' AND note = 'k😀'"
    assert_filters_agree(
        shared,
        f"{everything_odd} AND at > TIMESTAMP '2025-01-01 00:00:00'",
        f"note IS NULL OR note = '{'z' * 99}'",
    )
    # It can only answer without this file if the statistics let it skip the file.
    (hidden,) = (shared.path / one.base_file for one in table.file_slices() if _has(shared, one, 3))
    content = hidden.read_bytes()
    hidden.write_bytes(bytes(len(content)))
    assert len(each_spark.read(shared.path, where="price < 0", options=SKIPPING)) == 1
    hidden.write_bytes(content)

    moved = awkward([1, 2, 5], "oslo").set_column(1, "ts", [[20] * 3])
    shared.spark_write(moved, options=SKIPPING)
    assert listed(table.scan(filter="ts = 20").to_arrow()) == listed(moved)
    assert sorted(each_spark.read(shared.path)["id"].to_pylist()) == list(range(6))
    assert list_metadata_partitions(table) == before
    assert table.verify().findings == ()


def _has(shared, file_slice, key):
    return key in pq.ParquetFile(shared.path / file_slice.base_file).read()["id"].to_pylist()
