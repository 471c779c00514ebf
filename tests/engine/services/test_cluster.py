"""Clustering: fewer files, the same rows, and writers that never wait for it to finish."""

import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import ClusteringResult, Runtime, Table
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.services import cluster
from tests.support.tables import (
    PARTITIONED,
    all_versions,
    both_types,
    counts,
    create,
    read,
    records,
    rows,
)

APART = {"hoodie.parquet.small.file.limit": "0"}
TARGET = "hoodie.clustering.plan.strategy.target.file.max.bytes"


def scattered(folder, count=4, properties=None, **settings):
    """A file group for each row."""
    table = create(folder, properties=APART | (properties or {}), **settings)
    for n in range(count):
        table.append(rows((n, 1, f"v{count - n}")))
    return table


def stored(folder, table, column):
    files = [folder / "t" / one.base_file for one in table.file_slices()]
    return [pq.ParquetFile(file).read([column])[0].to_pylist() for file in files]


@both_types
@all_versions
def test_rows_keep_their_meta_columns_and_their_past(tmp_path, type, version):
    table = scattered(tmp_path, type=type, table_version=version)
    table.upsert(rows((1, 2, "new")))
    last = table.delete_where("id = 2")
    columns = ["_hoodie_commit_time", "_hoodie_commit_seqno", "_hoodie_record_key", "id", "v"]
    before = records(table.scan(columns=columns))

    result = table.cluster()
    assert (result.num_file_groups, result.num_files_written) == (4, 1)
    entry = table.timeline()[-1]
    assert (entry.action, entry.operation) == ("replacecommit", "cluster")
    (only,) = table.file_slices()
    assert read(table, columns=["_hoodie_file_name"]) == [(only.base_file,)] * 3
    assert records(table.scan(columns=columns)) == before
    assert records(table.scan(columns=columns, as_of=last.requested_time)) == before
    assert read(table, query="incremental", start=last.completion_time) == []
    assert table.cluster() == ClusteringResult()
    assert counts(table.upsert(rows((0, 2, "again"), (2, 0, "back")))) == (1, 1, 0)
    assert table.verify().ok


def test_partitions_stay_apart_and_a_lone_file_group_stays(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p", properties=APART)
    for n, partition in enumerate("aabbc"):
        table.append(rows((n, 1, "", partition), schema=PARTITIONED))
    lone = table.file_slices(filter="p = 'c'")
    assert table.cluster().num_files_written == 2
    assert stored(tmp_path, table, "id") == [[0, 1], [2, 3], [4]]
    assert table.file_slices(filter="p = 'c'") == lone


def test_a_bin_holds_one_target_file_and_a_step_is_bounded(tmp_path, monkeypatch):
    table = scattered(tmp_path, 6)
    size = max(file.stat().st_size for file in tmp_path.glob("t/*.parquet"))
    table.alter(properties={TARGET: str(2 * size)})
    monkeypatch.setattr(cluster, "_STEP_BYTES", 4 * size)
    assert table.cluster().num_files_written == 3
    assert sorted(stored(tmp_path, table, "id")) == [[0, 1], [2, 3], [4, 5]]
    assert [one.operation for one in table.timeline()].count("cluster") == 2


def test_the_sort_comes_from_the_call_or_else_from_the_table(tmp_path):
    table = scattered(tmp_path, properties={"hoodie.clustering.plan.strategy.sort.columns": "v"})
    table.cluster()
    assert stored(tmp_path, table, "id") == [[3, 2, 1, 0]]
    table.cluster(sort_by=["ts", "id"])
    assert stored(tmp_path, table, "id") == [[0, 1, 2, 3]]


def test_a_sort_larger_than_memory_puts_nan_and_then_null_last(tmp_path):
    numbers = [float(n * 7919 % 5000) for n in range(5000)]
    data = pa.table({"point": [{"x": x} for x in [None, math.nan, *numbers]]})
    with Runtime(memory_limit=1 << 20) as runtime:
        table = Table.create(tmp_path / "t", data.schema, runtime=runtime)
        table.append(data)
        table.cluster(sort_by="point.x")
        (points,) = stored(tmp_path, table, "point")
    *ordinary, nan, null = (point["x"] for point in points)
    assert (ordinary, math.isnan(nan), null) == (sorted(numbers), True, None)


@all_versions
def test_it_gives_way_to_a_write_and_then_gets_its_turn(tmp_path, monkeypatch, version):
    table = scattered(tmp_path, table_version=version)
    write, results = cluster._write_bin, []

    def interrupted(*arguments):
        if not results:
            results.append(Table.open(tmp_path / "t").upsert(rows((0, 2, "meanwhile"))))
        return write(*arguments)

    monkeypatch.setattr(cluster, "_write_bin", interrupted)
    assert table.cluster().num_file_groups == 4
    assert counts(results[0]) == (0, 1, 0)
    assert read(table, filter="id = 0") == [(0, 2, "meanwhile")]
    assert table.timeline(pending=True) == table.timeline()
    assert len(list(tmp_path.glob("t/*.parquet"))) == 5


def test_what_cannot_be_clustered_is_refused(tmp_path):
    table = create(
        tmp_path, pa.schema({"id": pa.int64(), "ts": pa.int64(), "l": pa.list_(pa.int8())})
    )
    with pytest.raises(InvalidRequestError, match='did you mean "id"'):
        table.cluster(sort_by="idd")
    with pytest.raises(InvalidRequestError, match="have no order"):
        table.cluster(sort_by="l")
    table.alter(properties={"hoodie.bucket.index.num.buckets": "2"})
    with pytest.raises(UnsupportedError, match="bucketed"):
        table.cluster()
