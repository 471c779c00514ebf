"""Spark's Hudi takes no notice of the files that are derived for Iceberg's readers."""

from tests.spark.sharing import Shared, trips


def test_spark_reads_and_writes_a_table_that_has_derived_files(spark, tmp_path):
    table = Shared(spark, tmp_path / "trips").create()
    table.ours.upsert(trips(range(6), 1))
    table.ours.upsert(trips([0, 1], 2))
    table.ours.export_iceberg()
    folder = table.path / ".hoodie/.flight/iceberg"
    derived = {file: file.read_bytes() for file in folder.rglob("*.parquet")}
    assert {file.name.partition("-")[0] for file in derived} == {"data", "deletes"}

    before = trips([0, 1], 2), trips(range(2, 6), 1)
    table.check(*before)
    table.options = {"hoodie.metadata.enable": False}  # so that it lists the folders itself
    table.check(*before)
    table.options = {}

    table.spark_write(trips([1, 2, 6], 3))
    table.check(trips([0], 2), trips([1, 2, 6], 3), trips([3, 4, 5], 1))
    assert {file: file.read_bytes() for file in folder.rglob("*.parquet")} == derived
    assert table.ours.verify().findings == ()
