"""`hudi-flight ddl`. Real Spark runs its statement in tests/spark."""

import pyarrow as pa
import pytest
import sqlglot
from sqlglot import exp
from typer.testing import CliRunner

from hudi_flight_engine import Table
from hudi_flight_engine.schema.column_types import parse_type
from hudi_flight_tools.cli import app
from hudi_flight_tools.cli.ddl import find_table_location
from tests.support.foreign import unpack
from tests.support.server import name, warehouse, wire

__all__ = ["name", "warehouse", "wire"]

HIVE = "--dialect", "hive"


@pytest.fixture
def ddl(wire, name):
    def run(*options, table=name, location="s3://lake/t"):
        line = ["ddl", table, "--url", wire.url, "--location", location, *options]
        return CliRunner().invoke(app, line, catch_exceptions=False)

    return run


def test_spark_gets_the_folder_of_the_warehouse(tmp_path):
    Table.create(tmp_path / "sales" / "trips", pa.schema({"id": "int64"}))
    result = CliRunner().invoke(app, ["ddl", "sales.trips", "--warehouse", str(tmp_path)])
    assert result.stdout == (
        "CREATE TABLE IF NOT EXISTS `sales`.`trips` USING hudi\n"
        f"LOCATION 'file://{tmp_path}/sales/trips';\n"
    )


@pytest.mark.parametrize(
    ("root", "dialect", "expected"),
    [
        ("s3://lake/", "spark", "s3a://lake/a/b"),
        ("s3a://lake/w", "athena", "s3://lake/w/a/b"),
        ("gs://lake", "hive", "gs://lake/a/b"),
        ("abfs://c@x.dfs.core.windows.net", "spark", "abfss://c@x.dfs.core.windows.net/a/b"),
    ],
)
def test_a_location_has_the_scheme_that_the_engine_knows(root, dialect, expected):
    assert find_table_location(root, "a.b", dialect) == expected


def test_athena_gets_columns_and_partitions(wire, name, ddl):
    wire.create_trips(name, (1, "a/b", 1, 1.0), (2, "O'Hare", 1, 1.0), table_version=6)
    create, add = ddl("--dialect", "athena", "--name", "db.t").stdout.split("\n\n")
    assert create.startswith("CREATE EXTERNAL TABLE IF NOT EXISTS `db`.`t` (\n  `_hoodie_commit_t")
    assert (
        "`id` bigint,\n  `ts` bigint,\n  `fare` double\n)\nPARTITIONED BY (\n  `city` s" in create
    )
    assert (
        "INPUTFORMAT 'org.apache.hudi.hadoop.realtime.HoodieParquetRealtimeInputFormat'" in create
    )
    assert add.splitlines() == [
        "ALTER TABLE `db`.`t` ADD IF NOT EXISTS",
        """  PARTITION (`city` = "O'Hare") LOCATION 's3://lake/t/city=O%27Hare'""",
        "  PARTITION (`city` = 'a/b') LOCATION 's3://lake/t/city=a%2Fb';",
    ]


def test_hive_gets_its_own_types(warehouse, name, ddl):
    nested = "struct<select:array<timestamp_ntz>,m:map<string,decimal(9,2)>>"
    Table.create(warehouse / name, pa.schema({"from": parse_type(nested)}), type="cow")
    text = ddl(*HIVE).stdout
    (create,) = sqlglot.parse(text, read="hive")
    assert isinstance(create, exp.Create)
    assert "`from` struct<`select`:array<timestamp>,`m`:map<string,decimal(9,2)>>" in text
    assert "INPUTFORMAT 'org.apache.hudi.hadoop.HoodieParquetInputFormat'" in text


def test_the_partition_of_nulls_comes_last_and_alone(wire, name, ddl):
    wire.create_trips(name, (0, None, 1, 1.0), *((n, f"c{n}", 1, 1.0) for n in range(1, 102)))
    result = ddl(*HIVE)
    _, *adds = result.stdout.split("\n\n")
    assert [add.count("  PARTITION (") for add in adds] == [100, 1, 1]
    assert "`city` = '__HIVE_DEFAULT_PARTITION__'" in adds[-1]
    assert "Hive refuses the last statement" in result.stderr


def test_a_location_stays_text(wire, name, ddl):
    wire.create_trips(name)
    text = ddl(*HIVE, location="/a';\n${b}\\").stdout
    assert text.endswith(r"LOCATION '/a\047\073\012\044{b}\134';" + "\n")


@pytest.mark.parametrize(
    ("city", "options", "words"),
    [
        ("sf", ["--name", "t`; DROP TABLE x"], "give --name"),
        ("sf", ["--dialect", "athena"], "cannot read table version 9"),
        ("a'\"", HIVE, "cannot spell the partition value"),
        ("${env:A}", HIVE, "cannot spell the partition value"),
        ("sf", ["--location", "/my tables/t"], "cannot find a folder with ' '"),
        ("sf", ["--location", ""], "a server does not tell its paths"),
    ],
)
def test_what_the_engine_would_misread_is_refused(wire, name, ddl, city, options, words):
    wire.create_trips(name, (1, city, 1, 1.0))
    result = ddl(*options)
    assert (result.exit_code > 0, result.stdout) == (True, "")
    assert words in result.stderr


def test_a_folder_that_rounds_its_column_is_refused(warehouse, ddl):
    unpack("day_partitions_v9", warehouse)
    assert "does not give the value of" in ddl(*HIVE, table="day_partitions_v9").stderr
