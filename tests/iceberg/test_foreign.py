"""Tables that Spark's Hudi wrote, against what it read back. Their files have no field ids."""

import os
from pathlib import Path

import pytest

from tests.iceberg.catalogs import new_name
from tests.iceberg.engines import NO_FIELD_IDS
from tests.support.foreign import NAMES, unpack

COPIED = {
    "all_types_v3",  # lists of two levels
    "all_types_v5",
    "all_types_v6",
    "all_types_v8",
    "all_types_v9",
    "dropped_partition_columns_v9",
    "orc_v9",
    "schema_on_read_v9",  # a column was renamed, and one was dropped and added again
}


def readers(catalog, fixture):
    return catalog.engines if fixture in COPIED else catalog.engines.expecting(daft=NO_FIELD_IDS)


def serve(catalog, fixture, folder):
    name, table = new_name(fixture), unpack(fixture, folder)
    (catalog.warehouse / name).fill_from(table.path)
    return (catalog.name, name), table


@pytest.mark.parametrize("fixture", NAMES)
def test_the_snapshot(disk, fixture, tmp_path):
    source, table = serve(disk, fixture, tmp_path)
    readers(disk, fixture).check_rows(source, table.snapshot)


@pytest.mark.parametrize(
    "fixture", ["all_types_v9", "dropped_partition_columns_v9", "pending_compaction_v6"]
)
def test_a_filter_on_the_partition_column(s3, fixture, tmp_path):
    source, table = serve(s3, fixture, tmp_path)
    readers(s3, fixture).check_rows(source, table.snapshot, where=("city", "=", "lima"))


def test_daft_reads_the_files_that_a_compaction_wrote(disk, tmp_path):
    source, table = serve(disk, "bucketed_v9", tmp_path)
    hudi = (disk.warehouse / source[1]).open()
    hudi.update({"fare": "fare"})
    hudi.compact()
    disk.engines.check_rows(source, table.snapshot)


def test_spark_may_not_delete_base_files_that_it_takes_for_orphans(disk, tmp_path):
    """No manifest names a base file that was copied."""
    (catalog, name), _ = serve(disk, "all_types_v9", tmp_path)
    location = disk.warehouse / name
    for file in Path(location.uri).rglob("*"):
        os.utime(file, (0, 0))
    call = f"CALL {catalog}.system.remove_orphan_files(table => 'default.{name}')"
    disk.engines.only("spark").check_refused("GC is disabled", "execute", call)
    assert location.open().verify().findings == ()
