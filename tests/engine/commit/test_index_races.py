"""Indexes stay true, and calls succeed, while another server changes the table."""

import pyarrow as pa
import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.commit.inflight import InflightCommit
from hudi_flight_engine.errors import InvalidRequestError
from hudi_flight_engine.read import index_access
from hudi_flight_engine.write import committer
from tests.engine.index.scene import MANY_FILES, indexed, placed
from tests.support.indexes import ALL_INDEXES, RECORD_INDEX, STATISTICS, assert_verifies
from tests.support.tables import read
from tests.support.watching import ColdTable, eager  # noqa: F401

COLUMN_LIST = "hoodie.metadata.index.column.stats.column.list"


def before(monkeypatch, owner, name, work):
    """Do the work once, just before the next call of a function."""
    original = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        work()
        return original(*arguments, **options)

    monkeypatch.setattr(committer, "_SMALL_WRITE_BYTES", 0)  # or a write would keep the lock
    monkeypatch.setattr(owner, name, interrupted)


def meanwhile(monkeypatch, work):
    """After the next write has made its files, and before it commits."""
    before(monkeypatch, InflightCommit, "commit", work)


def before_files(monkeypatch, work):
    before(monkeypatch, committer, "_add_partitions", work)


def test_two_writers_cannot_both_append_a_key(tmp_path, monkeypatch):
    table = indexed(tmp_path, RECORD_INDEX)
    meanwhile(monkeypatch, lambda: Table.open(tmp_path / "t").append(placed((1, 1, "a", "y"))))
    with pytest.raises(InvalidRequestError, match="twice"):
        table.append(placed((1, 1, "b", "x")))
    assert read(table) == [(1, 1, "a", "y")]


def test_a_write_that_began_first_and_ends_last_still_widens_its_partition(tmp_path, monkeypatch):
    properties = STATISTICS | {"hoodie.parquet.small.file.limit": "0"}
    table = indexed(tmp_path, properties)
    table.append(placed((5, 5, "m", "x")))
    meanwhile(monkeypatch, lambda: Table.open(tmp_path / "t").append(placed((1, 1, "a", "x"))))
    table.append(placed((9, 9, "z", "x")))
    assert_verifies(table)
    assert read(table, filter="id = 9") == [(9, 9, "z", "x")]


def test_a_key_that_clustering_moves_is_still_not_appended_twice(tmp_path, monkeypatch):
    table = indexed(tmp_path, ALL_INDEXES | MANY_FILES)
    table.append(placed((1, 1, "a", "x")))
    table.append(placed((2, 1, "a", "x")))
    before_files(monkeypatch, Table.open(tmp_path / "t").cluster)
    with pytest.raises(InvalidRequestError, match="twice"):
        table.append(placed((1, 1, "b", "y")))
    assert read(table) == [(1, 1, "a", "x"), (2, 1, "a", "x")]


@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("when", [before_files, meanwhile])
@pytest.mark.parametrize("drop", [(), "record_index", "column_stats"])
def test_a_write_outlasts_a_rebuild_or_a_drop(tmp_path, monkeypatch, version, when, drop):
    table = indexed(tmp_path, table_version=version)
    table.append(placed((1, 1, "a", "x")))
    when(monkeypatch, lambda: Table.open(tmp_path / "t").index(drop=drop))
    table.append(placed((3, 1, "b", "y")))
    assert read(table) == [(1, 1, "a", "x"), (3, 1, "b", "y")]
    assert_verifies(table)


def test_a_write_measures_the_columns_that_a_build_took_on_meanwhile(tmp_path, monkeypatch):
    table = indexed(tmp_path, STATISTICS | {COLUMN_LIST: "id"})
    table.append(placed((1, 1, "a", "x")))
    with monkeypatch.context() as unbuilt:
        unbuilt.setattr("hudi_flight_engine.services.index._build", lambda *_: None)
        table.alter(properties={COLUMN_LIST: "id,ts"})
    meanwhile(monkeypatch, Table.open(tmp_path / "t").index)
    table.append(placed((3, 9, "a", "x")))
    assert_verifies(table)


def test_a_read_is_not_misled_by_a_name_that_changes_hands(tmp_path, monkeypatch, eager):  # noqa: F811
    table = indexed(tmp_path, STATISTICS)
    then = table.upsert(placed((1, 1, "a", "x"))).requested_time

    def reuse_the_name():
        table.alter(rename={"v": "w"})
        table.alter(add={"v": pa.string()})

    before(monkeypatch, index_access, "open_view", reuse_the_name)
    assert read(ColdTable(tmp_path / "t"), filter="v = 'a'") == [(1, 1, "a", "x")]
    assert "w" in table.describe().schema.names
    assert read(ColdTable(tmp_path / "t"), filter="v = 'a'", as_of=then) == [(1, 1, "a", "x")]
