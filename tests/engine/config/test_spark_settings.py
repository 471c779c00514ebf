"""The properties that Spark's writer takes from a table, and those that Spark SQL removes."""

import shutil
from pathlib import Path

import pytest

from hudi_flight_engine import Table
from hudi_flight_engine.config.properties_file import parse_properties, render_properties
from hudi_flight_engine.config.property_rules import TableDefinition, non_default_properties
from hudi_flight_engine.config.table_config import TableConfig
from tests.support.foreign import unpack
from tests.support.tables import PARTITIONED, all_versions, create, read, rewrite, rows

RELEASED = Path(__file__).parents[2] / "fixtures" / "released" / "0.1.0.zip"
MODE, LOCK = "hoodie.write.concurrency.mode", "hoodie.write.lock.provider"
STATISTICS = "hoodie.metadata.index.column.stats.enable"
RETAINED = "hoodie.clean.commits.retained"
OPTIMISTIC = "optimistic_concurrency_control"
FILE_LOCK = "org.apache.hudi.client.transaction.lock.FileSystemBasedLockProvider"


def stored(path):
    return parse_properties((path / ".hoodie/hoodie.properties").read_bytes())


def register(path):
    """What `CREATE TABLE t USING hudi LOCATION` does with Hudi 0.15 and 1.0."""
    layout = "table", "timeline", "archivelog", "datasource", "record", "compaction", "populate"
    kept = {name: value for name, value in stored(path).items() if name.split(".")[1] in layout}
    kept["hoodie.database.name"] = "default"
    kept["hoodie.table.checksum"] = TableConfig(kept).checksum
    (path / ".hoodie/hoodie.properties").write_bytes(render_properties(kept))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (OPTIMISTIC, FILE_LOCK, "false")),
        ({MODE: OPTIMISTIC.upper()}, (OPTIMISTIC.upper(), FILE_LOCK, "false")),
        ({STATISTICS: "true"}, (OPTIMISTIC, FILE_LOCK, "true")),
        ({MODE: ""}, (None, None, None)),
        ({MODE: "single_writer"}, ("single_writer", None, None)),
        ({LOCK: "com.example.Lock"}, (None, "com.example.Lock", None)),
    ],
)
def test_a_new_table_tells_spark_to_lock_unless_its_creator_chose(tmp_path, given, expected):
    create(tmp_path, properties=given)
    assert tuple(map(stored(tmp_path / "t").get, (MODE, LOCK, STATISTICS))) == expected


@pytest.mark.parametrize(
    "given", [{}, {STATISTICS: "true"}, {MODE: OPTIMISTIC, LOCK: "com.example.Lock"}]
)
def test_a_tables_definition_names_only_the_settings_that_its_creator_chose(tmp_path, given):
    create(tmp_path, properties=given)
    layout = TableDefinition("t", "mor", 9, ["id"], [], ["ts"], False)
    chosen = non_default_properties(layout, stored(tmp_path / "t"))
    assert {name: chosen[name] for name in (MODE, LOCK, STATISTICS) if name in chosen} == given


@all_versions
@pytest.mark.parametrize("is_reopened", [False, True])
def test_settings_that_spark_sql_removed_still_hold_and_a_write_puts_them_back(
    tmp_path, version, is_reopened
):
    path = tmp_path / "t"
    table = create(tmp_path, PARTITIONED, partition_by="p", global_keys=True, table_version=version)
    table.upsert(rows((1, 1, "v", "a"), schema=PARTITIONED))
    table.alter(properties={RETAINED: "1000", STATISTICS: None})
    before = stored(path)
    register(path)
    registered = stored(path)
    table = Table.open(path) if is_reopened else table
    found = table.describe()
    assert (found.adopted, found.key_scope, found.properties[RETAINED]) == (True, "table", "1000")
    assert stored(path) == registered
    table.upsert(rows((1, 2, "v", "b"), schema=PARTITIONED))
    assert read(table) == [(1, 2, "v", "b")]
    assert stored(path) == before | registered


def test_settings_that_were_declared_for_sparks_table_hold_too(tmp_path):
    path = unpack("cdc_v9", tmp_path).path
    Table.open(path).alter(properties={"hoodie.index.type": "GLOBAL_SIMPLE"})
    register(path)
    found = Table.open(path).describe()
    assert (found.global_keys, found.adopted) == (True, False)
    Table.open(path).adopt()
    register(path)
    assert Table.open(path).describe().adopted


def test_a_released_versions_table_gets_the_copy_with_its_first_write(tmp_path):
    shutil.unpack_archive(RELEASED, tmp_path)
    path = tmp_path / "v8"
    before = stored(path)
    rewrite(Table.open(path), 1)
    assert stored(path) == before
    register(path)
    found = Table.open(path).describe()
    assert (found.adopted, found.properties[RETAINED]) == (True, "1")
