"""Reads that use the indexes and Bloom filters which Spark wrote."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.expr.clauses import parse_filter
from hudi_flight_engine.read.snapshot_reader import SnapshotReader
from tests.support.foreign import unpack
from tests.support.tables import records
from tests.support.watching import ColdTable

pytestmark = pytest.mark.usefixtures("eager")


def filters_on(rows):
    """At and just past both ends of each plain column."""
    for field in rows.schema:
        if pa.types.is_nested(field.type) or field.name.startswith("_hoodie"):
            continue
        yield f'"{field.name}" IS NULL'
        least, greatest = (end.as_py() for end in pc.min_max(rows[field.name]).values())
        yield [[field.name, "<=", least]]
        yield [[field.name, ">=", greatest]]
        yield [[field.name, ">", greatest]]


def matching(rows, condition):
    return rows.filter(parse_filter(condition, rows.schema).evaluate(rows))


@pytest.mark.parametrize("name", ["all_types_v8", "all_types_v9", "pending_compaction_v9"])
def test_no_file_with_a_match_is_skipped(name, tmp_path):
    foreign = unpack(name, tmp_path)
    table, skipped = ColdTable(foreign.path), 0
    everything = Table.open(foreign.path).scan(meta_fields=True).to_arrow()
    for condition in filters_on(everything):
        planned = {one.file_id for one in table.scan(filter=condition).plan.list_files()}
        names = matching(everything, condition)["_hoodie_file_name"].to_pylist()
        assert planned >= {name.partition("_")[0] for name in names}, condition
        skipped += not planned
    assert skipped >= 3
    assert not table.groups_read()


def test_the_past_is_pruned_by_its_own_files(tmp_path):
    foreign = unpack("record_index_v9", tmp_path)
    for entry in Table.open(foreign.path).timeline():
        past = {"as_of": entry.requested_time, "meta_fields": True}
        then = Table.open(foreign.path).scan(**past).to_arrow()
        for condition in ("id = 2", "id = 8", "_hoodie_record_key = '5'", "ts > 1"):
            found = ColdTable(foreign.path).scan(filter=condition, **past)
            assert records(found) == records(matching(then, condition))


def test_a_record_key_opens_only_its_file(tmp_path):
    table = ColdTable(unpack("record_index_v9", tmp_path).path)
    assert table.scan(filter="_hoodie_record_key = '4'").to_arrow()["id"].to_pylist() == [4]
    assert len(table.groups_read()) == 1


@pytest.mark.parametrize("index", ["record_index", "column_stats", "partition_stats"])
@pytest.mark.parametrize("harm", ["lose", "cut", "flip"])
def test_a_damaged_index_is_not_used(index, harm, tmp_path):
    path = unpack("record_index_v9", tmp_path).path
    for file in (path / ".hoodie/metadata" / index).glob(".*-0_2*.log.*[0-9]"):
        data = file.read_bytes()
        file.write_bytes(data[:-50] if harm == "cut" else data[:9030] + b"\xaa" + data[9031:])
        if harm == "lose":
            file.unlink()
        for condition in ("_hoodie_record_key IN ('4', '8')", "id IN (4, 8)"):
            found = ColdTable(path).scan(filter=condition).to_arrow()
            assert sorted(found["id"].to_pylist()) == [4, 8]
        file.write_bytes(data)


def test_a_bloom_filter_spares_reading_keys(tmp_path, monkeypatch):
    foreign = unpack("cdc_v9", tmp_path)
    read = []
    versions = SnapshotReader.read_base_versions
    monkeypatch.setattr(
        SnapshotReader,
        "read_base_versions",
        lambda *given: read.append(given[1]) or versions(*given),
    )
    keys = sorted(
        (row["_hoodie_record_key"], row["_hoodie_partition_path"])
        for row in foreign.snapshot.to_pylist()
    )
    key, partition = keys[0]
    table = Table.open(foreign.path)
    assert table.delete_keys([(key + "x", partition)]).num_deletes == 0
    assert read == []
    assert table.delete_keys([(key, partition)]).num_deletes == 1
