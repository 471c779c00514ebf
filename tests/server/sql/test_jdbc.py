"""Apache Arrow's JDBC driver, without ours, against a real server. Tour.java does the talking."""

import datetime as dt
import subprocess
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from tests.support.access import query
from tests.support.server import serving

pytestmark = pytest.mark.sql

DRIVER = Path(__file__).parents[3] / ".venv-jars" / "flight-sql-jdbc-driver-18.3.0.jar"
SEEN = dt.datetime(2026, 3, 1, 12, 0, 0, 5000, dt.UTC)
TRIPS = pa.table(
    {
        "id": [1, 2],
        "city": ["sf", "oslo"],
        "fare": pa.array([Decimal("10.50"), None], pa.decimal128(9, 2)),
        "day": [SEEN.date()] * 2,
        "seen": [SEEN] * 2,
    }
)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("warehouse")) as wire:
        wire.put(TRIPS, table="trips", operation="append", create={"key": ["id"]})
        wire.create_trips("sales.trams")
        query(wire, "CREATE SCHEMA empty")
        query(wire, "CREATE TABLE shop.items (id INT PRIMARY KEY NOT NULL, price DECIMAL(9, 2))")
        query(wire, "CREATE VIEW shop.labels (label COMMENT 'A tag') AS SELECT 'x'")
        url = wire.url.replace("grpc:", "jdbc:arrow-flight-sql:") + "/?useEncryption=false"
        options = ["--add-opens=java.base/java.nio=ALL-UNNAMED", "-XX:TieredStopAtLevel=1"]
        tour = Path(__file__).with_name("Tour.java")
        command = ["java", *options, "-Duser.timezone=UTC", "-cp", DRIVER, tour, url]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr
    return dict(line.split("=", 1) for line in run.stdout.splitlines())


def test_queries(found):
    assert found["query"] == "1,sf,10.50,2026-03-01;2,oslo,null,2026-03-01"
    assert found["enum"] == "b,3"
    assert found["show"] == "sales.trams;shop.items;shop.labels;trips"
    assert '[not_found] no table "trip"' in found["error"]


def test_parameters(found):
    assert (found["parameters s%"], found["parameters x%"]) == ("1", "")


def test_updates(found):
    assert (found["inserted"], found["updated"], found["deleted"]) == ("3", "2", "2")
    assert found["repeated"] == "11"
    assert found["left"] == "3,2.00;4,2.50;5,2.50"


def test_database_metadata(found):
    expected = {
        "product": "hudi-flight",
        "outer joins": "true",
        "transactions": "false",
        "catalogs": "hudi",
        "schemas": "default,hudi;empty,hudi;sales,hudi;shop,hudi",
        "table types": "LOCAL TEMPORARY;TABLE;VIEW",
        "views": "labels",
        "tables": "default,trips;sales,trams",
        "columns": "id,-5;city,12;fare,3;day,91;seen,2014",
        "fare": "9,2",
        "described": "items,id,INT,10,NO,null;items,price,DECIMAL,9,YES,null;"
        "labels,label,STRING,2147483647,YES,A tag",
        "key of any schema": "shop,items_pkey",
        "keywords": "true",
        "keys": "id,1",
        "imported": "",
        "exported": "",
        "crossed": "",
        "failed getters": "[]",
    }
    assert {name: found[name] for name in expected} == expected
