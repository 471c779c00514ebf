"""Spark runs what `hudi-flight ddl` prints."""

from typer.testing import CliRunner

from hudi_flight_tools.cli import app
from tests.support.tables import PARTITIONED, create, rows


def test_spark_reads_the_table_that_the_statement_registers(spark, tmp_path):
    warehouse = tmp_path / "it's;$5"
    table = create(warehouse, PARTITIONED, partition_by="p")
    table.upsert(rows((1, 1, "a", "x"), (2, 1, "b", "y"), schema=PARTITIONED))
    table.upsert(rows((1, 2, "c", "x"), schema=PARTITIONED))

    line = ["ddl", "t", "--warehouse", str(warehouse), "--name", "default.registered"]
    spark.sql(CliRunner().invoke(app, line).stdout)
    found = spark.sql("SELECT v || p AS both FROM registered")
    spark.sql("DROP TABLE registered")

    assert sorted(found["both"].to_pylist()) == ["by", "cx"]
    assert table.scan().to_arrow().num_rows == 2
