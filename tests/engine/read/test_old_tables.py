"""Tables of Hudi 0.10 to 0.13. `test_foreign.py` compares their rows with those releases' own."""

from random import Random

import numpy as np
import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import UnsupportedError
from hudi_flight_engine.read.merger import RecordMerger, VersionKind, versions_table
from tests.fixtures.rows import trips
from tests.support.foreign import unpack
from tests.support.tables import counts, records

CHANGES = {
    "append": lambda table: table.append(trips([9], 50)),
    "overwrite_table": lambda table: table.overwrite_table(trips([9], 50)),
    "delete_where": lambda table: table.delete_where("id = 1"),
    "update": lambda table: table.update({"fare": "0"}),
    "alter": lambda table: table.alter(add={"tip": pa.int32()}),
    "adopt": lambda table: table.adopt(),
    "restore": lambda table: table.restore(table.timeline()[0].requested_time),
    "erase": lambda table: table.erase("id = 1"),
    "compact": lambda table: table.compact(),
    "start_compaction": lambda table: table.compact(wait=False),
    "cluster": lambda table: table.cluster(),
    "clean": lambda table: table.clean(),
    "archive": lambda table: table.archive(),
    "savepoint": lambda table: table.savepoint(),
    "index": lambda table: table.index(),
    "transaction": lambda table: table.transaction().__enter__(),
    "begin": lambda table: table.begin(),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_refused_with_the_way_to_upgrade(tmp_path, change):
    table = Table.open(unpack("late_rows_v5", tmp_path).path)
    before = contents(tmp_path)
    with pytest.raises(UnsupportedError, match=r"version 5 can be read.*Hudi 0\.14"):
        CHANGES[change](table)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["late_rows_v3", "rewritten_v5"])
def test_a_clone_has_version_6_and_takes_writes(tmp_path, name):
    old = unpack(name, tmp_path)
    Table.open(old.path).clone(tmp_path / "copy")
    copy = Table.open(tmp_path / "copy")
    copy.upsert(trips([0], 50))
    unchanged = Table.open(old.path).scan(filter="id != 0").to_arrow()
    assert copy.describe().table_version == 6
    assert records(copy.scan()) == records(pa.concat_tables([trips([0], 50), unchanged]))


@pytest.mark.parametrize("name", ["late_rows_v3", "deletes_by_number_v5"])
def test_changes_and_increments_follow_the_old_merge_rules(tmp_path, name):
    table = Table.open(unpack(name, tmp_path).path)
    start = table.timeline()[1].requested_time
    before = {row["id"]: row for row in table.scan(as_of=start).to_arrow().to_pylist()}
    after = {row["id"]: row for row in table.scan().to_arrow().to_pylist()}
    written = {key for key, row in after.items() if row != before[key]}
    for query, keys in [("incremental", written), ("changes", written | before.keys() - after)]:
        assert set(table.scan(query=query, start=start).to_arrow()["id"].to_pylist()) == keys


def test_a_key_that_an_old_release_deleted_is_new_to_a_write(tmp_path):
    path = unpack("upgraded_deletes_v6", tmp_path).path
    early = trips([1, 2, 3], 2).append_column("_hoodie_is_deleted", pa.array([False] * 3))
    assert counts(Table.open(path).upsert(early)) == (2, 0, 0)
    assert Table.open(path).get([1, 2, 3])["ts"].to_pylist() == [2, 20, 2]


def test_the_partition_default_also_holds_nulls(tmp_path):
    table = Table.open(unpack("null_partition_v3", tmp_path).path)
    assert table.partitions() == ["default", "lima", "oslo"]
    for condition, key in [("city IS NULL", 4), ("city = ''", 5), ("city = 'default'", 6)]:
        assert table.scan(filter=condition).to_arrow()["id"].to_pylist() == [key]
    with pytest.raises(UnsupportedError, match='partition "default" cannot be cloned'):
        table.clone(tmp_path / "copy")


def test_logs_with_another_payload_class_are_refused(tmp_path):
    path = unpack("late_rows_v5", tmp_path).path
    file = path / ".hoodie/hoodie.properties"
    file.write_text(file.read_text().replace("OverwriteWith", "OverwriteNonDefaultsWith"))
    with pytest.raises(UnsupportedError, match="OverwriteNonDefaultsWithLatestAvroPayload"):
        Table.open(path).scan().to_arrow()
    assert Table.open(path).scan(query="read_optimized").to_arrow().num_rows == 4


def merge_one_by_one(versions):
    """The positions of the live versions of a key whose first version is its base row."""
    (_, base_rank), *logs = versions
    winner = None
    for position, (kind, rank) in enumerate(logs, start=1):
        is_late = winner is not None and rank < versions[winner][1]
        if kind == VersionKind.UNORDERED_DELETE or not is_late:
            winner = position if kind == VersionKind.ROW else None
    return [] if winner is None else [winner if versions[winner][1] >= base_rank else 0]


def test_old_deletes_merge_as_they_would_one_by_one():
    random = Random(5)
    in_logs = [VersionKind.ROW, VersionKind.OLD_DELETE] * 3 + [VersionKind.UNORDERED_DELETE]
    keys = [
        [(kind, random.randrange(5)) for kind in [VersionKind.BASE, *random.choices(in_logs, k=6)]]
        for _ in range(500)
    ]
    kinds, ranks = np.array(keys).reshape(-1, 2).T
    codes = np.repeat(np.arange(len(keys)), 7)
    versions = versions_table(pa.array(codes), kinds, [pa.array(ranks)])
    live = RecordMerger.from_versions(versions, codes, len(keys)).live.reshape(-1, 7)
    assert [np.flatnonzero(one).tolist() for one in live] == list(map(merge_one_by_one, keys))
