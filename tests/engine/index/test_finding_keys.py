"""Which files a new server opens to find keys."""

import shutil

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.metadata import record_index
from hudi_flight_engine.timeline.table_properties import load_config, store_config
from tests.engine.index.scene import create
from tests.support.indexes import ALL_INDEXES, STATISTICS
from tests.support.tables import PARTITIONED, counts, read, rows
from tests.support.watching import ColdTable

FILES = 40


def row(key, ts, partition=None):
    return rows((key, ts, "v", partition or f"p{key % FILES}"), schema=PARTITIONED)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Each file's keys span those of nearly all others."""
    path = tmp_path_factory.mktemp("keys") / "t"
    keys = [*range(120, 120 + FILES), *range(520, 520 + FILES), *range(920, 920 + FILES)]
    table = create(
        path, PARTITIONED, ALL_INDEXES | {"hoodie.metadata.compact.max.delta.commits": "3"}
    )
    table.upsert(rows(*((key, 5, "v", f"p{key % FILES}") for key in keys), schema=PARTITIONED))
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "t")


def group_of(path, key):
    found = Table.open(path).scan(filter=f"id = {key}", meta_fields=True).to_arrow()
    return [name.partition("_")[0] for name in found["_hoodie_file_name"].to_pylist()]


def test_an_upsert_opens_only_the_file_of_its_key(path):
    for data, expected in [(row(525, 6), (0, 1, 0)), (row(526, 4), (0, 0, 0))]:
        table = ColdTable(path)
        assert counts(table.upsert(data)) == expected
        assert len(table.groups_read()) <= 2  # and a sample, to see how keys are spelled


@pytest.mark.parametrize("condition", ["id = 525", "_hoodie_record_key = '525'"])
def test_a_read_by_key_opens_one_file(original, condition):
    table = ColdTable(original)
    assert read(table, filter=condition) == [(525, 5, "v", "p5")]
    assert len(table.groups_read()) == 1


@pytest.mark.parametrize("condition", ["id = 7", "id IN (NULL)", "id = 525 AND id = 526"])
def test_a_key_that_is_nowhere_opens_nothing(original, condition):
    table = ColdTable(original)
    assert read(table, filter=condition) == []
    assert not table.groups_read()


def test_a_deleted_key_returns_to_its_file_group_after_the_index_forgot_it(path):
    home = group_of(path, 525)
    Table.open(path).delete_keys([("525", None)])
    for ts in range(6, 9):
        Table.open(path).upsert(row(530, ts))
    assert read(ColdTable(path), filter="id = 525", query="read_optimized") == [(525, 5, "v", "p5")]
    table = ColdTable(path)
    assert counts(table.upsert(row(525, 9))) == (1, 0, 0)
    assert len(table.groups_read()) <= 2
    assert group_of(path, 525) == home


def test_the_files_take_over_once_asking_has_cost_as_much(path):
    table = ColdTable(path)
    for key in range(520, 524):
        assert counts(table.upsert(row(key, 0))) == (0, 0, 0)
    assert len(table.groups_read()) == FILES
    assert counts(table.upsert(row(530, 0))) == (0, 0, 0)
    assert table.paths_read() == [".hoodie/hoodie.properties"]


def test_a_commit_that_ignored_the_indexes_is_not_missed(path):
    storage = Table.open(path)._context.storage
    properties = load_config(storage).properties
    store_config(
        storage, {name: properties[name] for name in properties if "metadata." not in name}
    )
    Table.open(path).append(row(525, 7, "p6"))
    store_config(storage, properties)
    assert read(ColdTable(path), filter="id = 525") == [(525, 5, "v", "p5"), (525, 7, "v", "p6")]


def test_a_compaction_that_vouches_for_nothing_ends_the_use_of_the_index(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(record_index, "_keeps_keys_distinct", lambda *_: False)
        for ts in range(6, 9):
            Table.open(path).upsert(row(530, ts))
    for opened in (FILES, 1):
        table = ColdTable(path)
        assert len(read(table, filter="id = 525")) == 1
        assert len(table.groups_read()) == opened
        table.alter(properties={record_index.TRUSTED: "true"})


def test_ranges_of_keys_serve_where_there_is_no_record_index(tmp_path):
    table = create(tmp_path / "t", PARTITIONED, STATISTICS)
    table.upsert(rows(*((key, 1, "v", f"p{key}") for key in range(20)), schema=PARTITIONED))
    table = ColdTable(tmp_path / "t")
    assert counts(table.upsert(row(7, 2))) == (0, 1, 0)
    assert len(table.groups_read()) <= 2
