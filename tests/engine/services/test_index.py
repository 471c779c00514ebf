"""The `index` call, the properties that do the same, and what `verify` finds in indexes."""

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.errors import InvalidRequestError, UnsupportedError
from hudi_flight_engine.services.index import IndexBuilder
from tests.engine.index.scene import indexed, placed
from tests.support.indexes import (
    RECORD_INDEX,
    STATISTICS,
    assert_verifies,
    list_metadata_partitions,
    read_index_records,
)
from tests.support.tables import read

TWO_GROUPS = {"hoodie.metadata.record.index.min.filegroup.count": "2"}


def filled(folder, properties=TWO_GROUPS, **settings):
    table = indexed(folder, properties, **settings)
    table.upsert(placed((1, 1, "a", "x"), (2, 1, "b", "y"), (3, 1, "c", "y")))
    table.upsert(placed((2, 2, "B", "y")))
    return table


def test_indexes_are_built_and_dropped_by_name(tmp_path):
    table = filled(tmp_path)
    assert table.index().built == ("column_stats", "partition_stats")
    assert table.index("record_index").indexes == (
        "column_stats",
        "partition_stats",
        "record_index",
    )
    assert_verifies(table)
    places = {
        key: one["partitionName"] for key, one in read_index_records(tmp_path / "t", "record_index")
    }
    assert places == {"1": "p=x", "2": "p=y", "3": "p=y"}

    assert table.index(drop="column_stats").dropped == ("column_stats", "partition_stats")
    assert list_metadata_partitions(table) == ["files", "record_index"]
    assert not list((tmp_path / "t").glob(".hoodie/metadata/*_stats"))


def test_properties_build_and_drop_them_too(tmp_path):
    table = filled(tmp_path)
    table.alter(properties=STATISTICS | {"hoodie.metadata.index.column.stats.column.list": "v"})
    columns = {one["columnName"] for _, one in read_index_records(tmp_path / "t", "column_stats")}
    assert columns == {"_hoodie_commit_time", "_hoodie_partition_path", "_hoodie_record_key", "v"}
    table.alter(properties=RECORD_INDEX | dict.fromkeys(STATISTICS, "false"))
    assert list_metadata_partitions(table) == ["files", "record_index"]


@pytest.mark.parametrize("is_rebuild", [False, True])
@pytest.mark.parametrize("version", [6, 9])
def test_what_others_commit_during_a_build_is_in_it(tmp_path, monkeypatch, version, is_rebuild):
    table = filled(tmp_path, RECORD_INDEX if is_rebuild else TWO_GROUPS, table_version=version)
    write_bases, attempts = IndexBuilder.write_bases, []

    def interrupted(files):
        write_bases(files)
        attempts.append(files)
        if len(attempts) == 1:
            other = Table.open(tmp_path / "t")
            other.upsert(placed((1, 5, "moved", "y"), (9, 5, "new", "z")))
            other.delete_where("id = 3")

    monkeypatch.setattr(IndexBuilder, "write_bases", interrupted)
    table.index(["column_stats", "record_index"])
    assert len(attempts) == 1 + is_rebuild
    assert_verifies(table)
    assert read(Table.open(tmp_path / "t"), filter="id = 9") == [(9, 5, "new", "z")]


def test_bad_requests_are_refused_by_name(tmp_path):
    table = filled(tmp_path, global_keys=False, table_version=6)
    table.upsert(placed((1, 1, "a", "y")))
    for arguments, message in [
        ({"build": "record_indx"}, 'did you mean "record_index"'),
        ({"build": "partition_stats"}, "version 8 or later"),
        ({"build": "column_stats", "drop": "column_stats"}, "built and dropped"),
        ({"build": "record_index"}, 'the key "1" is in the table twice'),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            table.index(**arguments)
    assert not list((tmp_path / "t").glob(".hoodie/metadata/record_index/*"))
    with pytest.raises(InvalidRequestError, match='no column "w"'):
        table.alter(properties={"hoodie.metadata.index.column.stats.column.list": "w"})
    with pytest.raises(UnsupportedError, match="for each partition"):
        table.alter(properties={"hoodie.metadata.record.level.index.enable": "true"})


def test_verify_finds_what_an_index_lacks_and_a_build_mends_it(tmp_path):
    table = filled(tmp_path, STATISTICS | RECORD_INDEX)
    time = table.upsert(placed((1, 9, "a", "y"), (7, 9, "q", "y"))).requested_time
    later = table.delete_where("id = 3").requested_time
    for instant in (time, later):
        for file in (tmp_path / "t/.hoodie/metadata").glob(f"[cpr]*/.*{instant}.log*"):
            file.unlink()
    messages = {finding.message for finding in table.verify().findings}
    assert messages >= {
        'record_index lacks the key "7"',
        'record_index has the wrong file group for the key "1"',
        'record_index has the deleted key "3"',
        'partition_stats leaves out values that the column "ts" has in p=y',
    }
    assert any(message.startswith("column_stats leaves out") for message in messages)
    table.index()
    assert_verifies(table)
