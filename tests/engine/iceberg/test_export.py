"""The rows that an Iceberg reader gets, and the files that it gets them from."""

import json
import random
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import CorruptError
from hudi_flight_engine.iceberg import manifests, slices
from tests.engine.iceberg.reader import IcebergTable, local
from tests.support import foreign
from tests.support.histories import RandomWriter, TableShape
from tests.support.tables import PARTITIONED, SCHEMA, both_types, create, data_files, records, rows


def exported(table):
    return IcebergTable(table.export_iceberg())


def derived_files(folder):
    return {path for path in (folder / "t/.hoodie/.flight/iceberg").glob("*/*") if path.is_file()}


@both_types
@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("seed", range(4))
def test_every_snapshot_has_the_rows_of_the_model(tmp_path, monkeypatch, type, version, seed):
    chance = random.Random(f"{type} {version} {seed}")
    monkeypatch.setattr(slices, "_RUN_BYTES", chance.choice([1, 5000, 1 << 20]))
    monkeypatch.setattr(manifests, "_SLICES_PER_MANIFEST", chance.choice([1, 3, 64]))
    writer = RandomWriter(chance, TableShape.random(chance, type, version), tmp_path / "t")
    servers = [writer.table, Table.open(tmp_path / "t")]
    past = {writer.table.timeline()[0].requested_time: []}
    for _ in range(14):
        if chance.random() < 0.15:
            chance.choice([writer.table.compact, writer.table.cluster])()
        else:
            writer.choose()()
        past.setdefault(writer.table.timeline()[-1].requested_time, records(writer.model.rows()))
        if chance.random() < 0.7:
            assert exported(chance.choice(servers)).rows() == records(writer.model.rows())

    table = exported(servers[0])
    assert len(table.snapshots) == min(10, len(writer.table.timeline()))
    for at, snapshot in enumerate(table.snapshots):
        if (time := snapshot["summary"]["hudi.instant"]) in past:
            assert table.rows(at) == past[time]
    assert Table.open(tmp_path / "t").export_iceberg() == servers[0].export_iceberg()


@pytest.mark.parametrize("name", foreign.NAMES)
def test_sparks_tables(tmp_path, name):
    path = foreign.unpack(name, tmp_path).path
    table = Table.open(path)
    iceberg = exported(table)
    assert repr(iceberg.rows(meta_fields=True)) == repr(records(table.scan(meta_fields=True)))
    assert table.verify() == Table.open(foreign.unpack(name, tmp_path / "again").path).verify()


@pytest.mark.parametrize(
    ("name", "is_copied"),
    [("archived_v9", False), ("orc_v9", True), ("dropped_partition_columns_v9", True)],
)
def test_sparks_base_files_are_copied_only_if_they_must_be(tmp_path, name, is_copied):
    iceberg = exported(Table.open(foreign.unpack(name, tmp_path).path))
    assert (iceberg.copies() == iceberg.files()) is is_copied


def test_a_table_with_no_rows(tmp_path):
    iceberg = exported(create(tmp_path))
    assert iceberg.rows() == iceberg.files() == []
    assert [field["name"] for field in iceberg.fields()][-3:] == SCHEMA.names


def test_a_small_commit_writes_little(tmp_path):
    table, ids = create(tmp_path), range(50_000)
    table.upsert(rows(*((id, 0, f"v{id}") for id in ids)))
    table.upsert(rows(*((id, 1, f"w{id}") for id in ids[::2])))
    first = table.export_iceberg()
    before = derived_files(tmp_path)
    assert table.export_iceberg() is first
    table.upsert(rows((0, 2, "x"), (1, 2, "y")))
    iceberg = exported(table)
    new = derived_files(tmp_path) - before
    assert sum(path.stat().st_size for path in new) < sum(p.stat().st_size for p in before) / 10
    assert len(iceberg.files()) == 3
    assert iceberg.rows() == records(table.scan())


def test_a_partition_is_claimed_only_where_all_rows_share_it(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p")
    values = ["a b/c", "é", None, ""]
    table.upsert(rows(*((id, 0, "v", p) for id, p in enumerate(values)), schema=PARTITIONED))
    iceberg = exported(table)
    assert records([file["partition"] for file in iceberg.files()]) == records(
        [{"p": "a b/c"}, {"p": "é"}, {}]
    )
    assert iceberg.rows() == records(table.scan())


def test_floats_and_long_texts_have_no_bounds(tmp_path):
    data = pa.table({"id": [1, 2], "ts": [0, 0], "x": [1.0, float("nan")], "v": ["a", "z" * 999]})
    table = create(tmp_path, data.schema)
    table.upsert(data)
    iceberg = exported(table)
    names = {field["id"]: field["name"] for field in iceberg.fields()}
    assert [names[one["key"]] for one in iceberg.files()[0]["upper_bounds"]] == ["id", "ts"]


@pytest.mark.parametrize("footer_tells", [True, False])
@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_no_file_has_bounds_that_hide_a_nan(tmp_path, monkeypatch, footer_tells, value):
    if not footer_tells:  # as in the files of our first release
        monkeypatch.setattr("hudi_flight_engine.format.parquet_writer.HAS_NAN", "other")
    data = pa.table({"id": [1, 2], "ts": [0, 0], "s": [{"x": 2.0}, {"x": value}]})
    table = create(tmp_path, data.schema)
    table.upsert(data)
    iceberg = exported(table)
    (file,) = iceberg.files()
    stored = pq.read_metadata(local(file["file_path"]))
    assert stored.row_group(0).column(stored.num_columns - 1).is_stats_set is (value == 1.0)
    assert bool(iceberg.copies()) is (value != 1.0)


WIDE = pa.table(
    {
        "id": [1, 2],
        "ts": [0, 0],
        "a": ["a1", "a2"],
        "b": ["b1", None],
        "i": pa.array([-1, 2], pa.int32()),
        "f": pa.array([2.1, None], pa.float32()),
        "d": pa.array([Decimal("-1.50"), Decimal("1.28")], pa.decimal128(5, 2)),
        "s": [{"x": 1, "l": [{"y": "y"}]}, None],
        "m": pa.array([[("k", {"z": 1})], []], pa.map_(pa.string(), pa.struct({"z": pa.int64()}))),
    }
)
CHANGES = {
    "add": ([{"add": {"n": pa.string(), "s.n": pa.int64()}}], False),
    "move": ([{"move": {"b": None}}], False),
    "rename": ([{"rename": {"a": "c", "s.x": "w", "s.l.y": "v", "m.z": "u"}}], False),
    "add inside, then rename": ([{"add": {"s.n": pa.int64()}}, {"rename": {"m": "o"}}], False),
    "swap": ([{"rename": {"a": "b", "b": "a"}}], False),
    "rename, and add the old name": ([{"rename": {"a": "c"}}, {"add": {"a": pa.int64()}}], False),
    "bigint": ([{"retype": {"i": pa.int64()}}], False),
    "more digits": ([{"retype": {"d": pa.decimal128(12, 2)}}], False),
    "drop": ([{"drop": ["a"]}], True),
    "drop and add": (
        [{"drop": ["a", "s.x"]}, {"add": {"a": pa.string(), "s.x": pa.int64()}}],
        True,
    ),
    "double": ([{"retype": {"f": pa.float64()}}], True),
    "larger scale": ([{"retype": {"d": pa.decimal128(12, 3)}}], True),
    "int to double": ([{"retype": {"i": pa.float64()}}], True),
    "int to string": ([{"retype": {"i": pa.string()}}], True),
}


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_schema_changes(tmp_path, monkeypatch, name, has_ids):
    with monkeypatch.context() as patch:
        if not has_ids:  # as in Spark's files, and in those of our first release
            plain = property(lambda schema: _without_ids(schema.storage_schema))
            patch.setattr("hudi_flight_engine.schema.table_schema.TableSchema.file_schema", plain)
        table = create(tmp_path, WIDE.schema)
        table.upsert(WIDE)
    before, (changes, is_copied) = exported(table), CHANGES[name]
    for change in changes:
        table.alter(**change)
    after = exported(table)
    if not has_ids and name != "drop and add":
        is_copied = any("rename" in one for one in changes) or (is_copied and name != "drop")
    assert bool(after.copies()) is is_copied
    assert after.rows() == records(table.scan())
    ids = [snapshot["snapshot-id"] for snapshot in after.snapshots]
    if name in ("double", "larger scale", "int to double", "int to string"):
        assert len(ids) == 1  # a reader would take the earlier bounds to be of the new type
    elif name in ("swap", "rename, and add the old name", "drop and add"):
        assert before.metadata["current-snapshot-id"] not in ids  # a filter would mean the new one
    else:
        assert after.rows(ids.index(before.metadata["current-snapshot-id"])) == records(WIDE)


def _without_ids(schema):
    meta = ["commit_time", "commit_seqno", "record_key", "partition_path", "file_name"]
    return pa.schema([*((f"_hoodie_{name}", pa.string()) for name in meta), *schema])


def test_a_clone_after_a_rename_needs_no_copy(tmp_path):
    table = create(tmp_path, WIDE.schema)
    table.upsert(WIDE)
    table.alter(rename={"a": "b", "b": "a"})
    table.clone(tmp_path / "clone")
    iceberg = exported(Table.open(tmp_path / "clone"))
    assert iceberg.rows() == records(table.scan())
    assert not iceberg.copies()


def test_another_systems_infinity_is_copied_as_ours(tmp_path, monkeypatch):
    data = pa.table({"id": [1], "ts": [0], "day": [date(2020, 1, 1)]})
    table = create(tmp_path, data.schema)
    write_table = pq.ParquetWriter.write_table

    def write_infinity(writer, batch, *arguments):
        days = pa.array([2**31 - 1], pa.date32())
        write_table(writer, batch.set_column(batch.num_columns - 1, "day", days), *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetWriter, "write_table", write_infinity)
        table.append(data)
    assert exported(Table.open(tmp_path / "t")).rows() == [{"id": 1, "ts": 0, "day": date.max}]


def test_snapshots_end_where_a_clean_has_taken_files(tmp_path):
    table = create(tmp_path, type="cow")
    for ts in range(5):
        table.upsert(rows((1, ts, "v")))
    assert len(exported(table).snapshots) == 6
    table.clean(retain_commits=2)
    iceberg = exported(table)
    assert [iceberg.rows(at)[0]["ts"] for at in range(len(iceberg.snapshots))] == [3, 4]


def test_a_commit_that_is_rolled_back_behind_a_later_one_is_gone(tmp_path):
    table = create(tmp_path, PARTITIONED, partition_by="p", table_version=6)
    table.upsert(rows((1, 0, "a", "x"), (2, 0, "a", "y"), schema=PARTITIONED))
    undone = table.upsert(rows((1, 1, "b", "x"), schema=PARTITIONED)).requested_time
    table.upsert(rows((2, 1, "b", "y"), schema=PARTITIONED))
    exported(table)
    completed = tmp_path / f"t/.hoodie/{undone}.deltacommit"
    completed.rename(tmp_path / "aside")
    assert [row["v"] for row in exported(table).rows()] == ["a", "b"]
    (tmp_path / "aside").rename(completed)  # and now it comes late
    assert [row["v"] for row in exported(table).rows()] == ["b", "b"]


def test_a_comment_needs_no_new_copy(tmp_path):
    table = create(tmp_path)
    table.upsert(rows((1, 0, "v")))
    table.alter(drop=["v"])
    copies = exported(table).copies()
    table.alter(comments={"id": "The key"})
    assert exported(table).copies() == copies != []


def test_a_lost_base_file_is_an_error(tmp_path):
    create(tmp_path).upsert(rows((1, 0, "v")))
    data_files(tmp_path)[0].unlink()
    with pytest.raises(CorruptError, match="is missing"):
        Table.open(tmp_path / "t").export_iceberg()


def test_comments_reach_the_reader(tmp_path):
    table = create(tmp_path)
    table.alter(comment="Trips", comments={"v": 'A "value"'})
    metadata = json.loads(local(table.export_iceberg().location).read_text())
    assert metadata["properties"]["comment"] == "Trips"
    assert exported(table).fields()[-1]["doc"] == 'A "value"'
