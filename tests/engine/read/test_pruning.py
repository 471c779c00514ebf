"""Which files a new server opens for a filter."""

import shutil
from datetime import date
from random import Random

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.expr.clauses import parse_filter
from hudi_flight_engine.keygen.partition_paths import DEFAULT_PARTITION
from hudi_flight_engine.read import pruning
from tests.engine.index.scene import create
from tests.support.tables import PARTITIONED, counts, read, rows
from tests.support.watching import ColdTable

FILES = 12


def spread(count=FILES):
    """Row n is alone in its partition."""
    return rows(*((n, 10 * n, f"v{n:02}", f"p{n}") for n in range(count)), schema=PARTITIONED)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("skipping") / "t"
    create(path, PARTITIONED).upsert(spread())
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "t")


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("ts = 30", [3]),
        ("v > 'v09'", [10, 11]),
        ("ts = 30 OR v = 'v07'", [3, 7]),
        ("v IS NULL", []),
    ],
)
def test_only_files_that_may_match_are_opened(original, condition, ids):
    table = ColdTable(original)
    assert sorted(row[0] for row in read(table, filter=condition)) == ids
    assert len(table.groups_read()) == len(ids)


def test_fetched_statistics_are_cached(original):
    table = ColdTable(original)
    read(table, filter="ts = 30")
    table.paths_read()
    assert len(read(table, filter="ts = 40")) == 1
    assert not [path for path in table.paths_read() if "metadata" in path]


def test_changes_by_filter_skip_too(path):
    table = ColdTable(path)
    assert counts(table.update({"v": "'new'"}, "ts = 30")) == (0, 1, 0)
    assert counts(table.delete_where("ts = 40")) == (0, 0, 1)
    assert len(table.groups_read()) == 2


def test_a_slice_counts_by_all_its_files(path):
    Table.open(path).upsert(rows((3, 1000, "zz", "p3"), schema=PARTITIONED))
    Table.open(path).delete_keys([("4", "p=p4")])
    for condition, ids, opened in [("ts = 1000", [3], 1), ("ts = 30", [], 1), ("ts = 500", [], 0)]:
        table = ColdTable(path)
        assert [row[0] for row in read(table, filter=condition)] == ids
        assert len(table.groups_read()) == opened


def test_a_merge_may_take_each_column_from_another_file(path):
    """As Spark's partial updates do."""
    Table.open(path).upsert(rows((3, 1000, "zz", "p3"), schema=PARTITIONED))
    table = ColdTable(path)
    assert len(table.scan(filter="ts = 1000 AND v = 'v03'").plan.list_files()) == 1
    assert table.scan(filter="ts = 1000 AND v = 'v04'").plan.list_files() == []


def test_whole_partitions_are_ruled_out_first(original, eager):
    table = ColdTable(original)
    assert read(table, filter="ts > 1000") == []
    folders = {path.split("/")[2] for path in table.paths_read() if "_stats/" in path}
    assert folders == {"partition_stats"}


def test_columns_that_changed_are_not_pruned_by_old_statistics(tmp_path, eager):
    schema = PARTITIONED.append(pa.field("a", pa.int32())).append(pa.field("b", pa.int32()))
    table = create(tmp_path / "t", schema)
    table.upsert(rows((1, 1, "v", "p1", 9, 100), (2, 1, "v", "p2", 10, 200), schema=schema))

    def ids(condition):
        return [row[0] for row in read(ColdTable(tmp_path / "t"), filter=condition)]

    table.alter(rename={"a": "c"})
    table.alter(rename={"b": "a"})
    assert (ids("a = 100"), ids("c = 10"), ids("a = 9")) == ([1], [2], [])
    table.alter(retype={"c": pa.string()}, drop=["a"])
    table.alter(add={"a": pa.int32()})
    assert (ids("c < '2'"), ids("a IS NULL")) == ([2], [1, 2])


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (pa.string(), str),
        (pa.int64(), str),
        (pa.date32(), lambda n: str(date.fromordinal(730_000 + n))),
    ],
)
def test_many_partitions_are_ruled_out_in_runs(tmp_path, monkeypatch, kind, text):
    schema = pa.schema([("id", pa.int64()), ("ts", pa.int64()), ("p", kind)])
    reader = Table.create(tmp_path, schema, key="id", partition_by="p").scan().plan.reader
    paths = [f"p={text(n)}" for n in range(-300, 700)] + [f"p={DEFAULT_PARTITION}", "other", ""]
    parsed, parse = [], pruning.partition_ranges
    monkeypatch.setattr(pruning, "partition_ranges", lambda *a: parsed.append(a) or parse(*a))

    def prune(condition, paths):
        return pruning.prune_partitions(reader, parse_filter(condition, schema), paths)

    assert prune(f"p = '{text(5)}'", paths[:-3]) == [f"p={text(5)}"]
    assert len(parsed) < 40
    choose = Random(0)
    for form in ["p < {}", "p >= {} AND p <= {}", "p IN ({}, {})", "p != {}", "p IS NULL"]:
        for rest in ["", " AND ts = 1", " OR ts = 1"]:
            values = (f"'{text(choose.randrange(-300, 700))}'" for _ in range(2))
            condition, some = form.format(*values) + rest, choose.sample(paths, 100) + paths[-3:]
            some += choose.choice([[], ["p=007"]])
            assert prune(condition, some) == [one for one in some if prune(condition, [one])]
